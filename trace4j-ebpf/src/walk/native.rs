//! From a thread in the VM, a library or a stub to its innermost Java frame.

use super::Walker;
use crate::layout::{JvmLayout, Span};
use crate::machine::{Machine, at, direct_call_target};
use crate::records::{FrameKind, WalkEnd};

const MAX_LIBRARY_FRAMES: u32 = 24;
const MAX_LIBRARY_FRAME_BYTES: u64 = 64 << 10;

/// How far up the stack the return address of a leaf call is looked for.
const MAX_LEAF_WORDS: u32 = 160;
const MAX_LEAF_FRAMES: u32 = 8;

impl Walker {
    #[inline(never)]
    pub(super) fn start_in_library(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        self.push_library_frames(machine, jvm);
        (self.sp, self.fp) = (self.registers.sp, self.registers.rbp);
        let thread = self.thread.address;
        if thread == 0 {
            return self.stop(WalkEnd::NOT_JAVA);
        }
        if self.resume_at_anchor(machine, at(thread, jvm.thread.anchor)) {
            return;
        }
        // Leaf calls into the VM, such as System.nanoTime, set no anchor.
        if machine.value::<u32>(at(thread, jvm.thread.state)) == jvm.thread.in_java_state {
            self.stub = Span::default();
            self.return_from_leaf(machine, jvm);
        } else {
            self.stop(WalkEnd::NOT_JAVA);
        }
    }

    /// libjvm keeps frame pointers. Where another library does not, the chain just ends.
    #[inline(always)]
    fn push_library_frames(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        self.push(FrameKind::LIBRARY, self.pc, 0, 0);
        machine.repeat(MAX_LIBRARY_FRAMES, |_| {
            if !self.follow_frame_pointer(machine) || jvm.code_cache.contains(self.pc) {
                return false;
            }
            let called = ends_in_call(machine.code_before(self.pc));
            if called {
                // One byte back is inside the call, and so inside the right function.
                self.push(FrameKind::LIBRARY, self.pc.wrapping_sub(1), 0, 0);
            }
            called
        });
    }

    #[inline(always)]
    fn follow_frame_pointer(&mut self, machine: impl Machine) -> bool {
        let plausible = self.fp.wrapping_sub(self.sp) < MAX_LIBRARY_FRAME_BYTES;
        if plausible {
            self.sp = self.fp;
            self.pop_frame(machine, 16);
        }
        plausible
    }

    /// Finds the Java frame that called the library or `stub`: by frame pointers if they lead
    /// there, else as the nearest return address on the stack that follows such a call.
    #[inline(never)]
    pub(super) fn return_from_leaf(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        self.called_leaf = 1;
        self.return_through(machine, self.registers.sp);
        // Only at these is the top of the stack a return address, and not one left from before.
        let frameless = matches!(machine.code_at(self.registers.pc), [0x55 | 0xC3, ..]);
        if frameless && self.follows_leaf_call(machine, jvm) {
            return;
        }
        (self.pc, self.sp) = (0, self.registers.sp);
        machine.repeat(MAX_LEAF_FRAMES, |_| {
            self.follow_frame_pointer(machine) && !jvm.code_cache.contains(self.pc)
        });
        if self.follows_leaf_call(machine, jvm) {
            return;
        }
        self.sp = self.registers.sp;
        machine.repeat(MAX_LEAF_WORDS, |_| {
            self.return_through(machine, self.sp);
            !self.follows_leaf_call(machine, jvm)
        });
        if !self.follows_leaf_call(machine, jvm) {
            return self.stop(WalkEnd::BROKEN);
        }
        // Only the interpreter needs its fp: what the callee saved first, or else still in rbp.
        self.fp = machine.stack_pointer(self.pc_slot.wrapping_sub(8));
        if self.registers.rbp > self.pc_slot || !self.thread.stack.contains(self.fp) {
            self.fp = self.registers.rbp;
        }
    }

    #[inline(never)]
    fn follows_leaf_call(&self, machine: impl Machine, jvm: &JvmLayout) -> bool {
        if !jvm.code_cache.contains(self.pc) || self.pc == jvm.call_stub_return {
            return false;
        }
        let before = machine.code_before(self.pc);
        match (before, direct_call_target(before, self.pc)) {
            // call r10, as compiled code reaches what may be far away; call rax in others
            ([.., 0x41, 0xFF, 0xD2] | [.., 0xFF, 0xD0], _) => true,
            (_, Some(target)) if self.stub.length != 0 => self.stub.contains(target),
            (_, Some(target)) => !jvm.code_cache.contains(target),
            _ => false,
        }
    }
}

/// Whether these may be the last bytes of any form of `call`.
#[inline(always)]
fn ends_in_call(before: [u8; 8]) -> bool {
    let indirect = |opcode: u8, operand: u8| opcode == 0xFF && operand & 0x38 == 0x10;
    before[3] == 0xE8
        || indirect(before[6], before[7])
        || indirect(before[5], before[6])
        || indirect(before[4], before[5])
        || indirect(before[2], before[3])
        || indirect(before[1], before[2])
}
