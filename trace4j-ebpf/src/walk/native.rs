//! From a thread in the VM, a library or a stub to its innermost Java frame.

use super::Walker;
use crate::blob::BlobKind;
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
        (self.pc, self.sp, self.fp) = (self.registers.pc, self.registers.sp, self.registers.rbp);
        let thread = self.thread.address;
        if thread == 0 {
            return self.stop(WalkEnd::NOT_JAVA);
        }
        if self.resume_at_anchor(machine, at(thread, jvm.thread.anchor)) {
            return;
        }
        // Leaf calls into the VM, such as System.nanoTime, set no anchor.
        if !self.is_in_java(machine, jvm) {
            return self.stop(WalkEnd::NOT_JAVA);
        }
        self.stub = Span::default();
        self.return_from_leaf(machine, jvm);
        // Barriers are stubs that call the VM in turn.
        self.blob.find(machine, jvm, self.pc);
        if self.is_walking()
            && self.blob.kind == BlobKind::STUB
            && !jvm.interpreter.contains(self.pc)
        {
            self.return_from_stub(machine, jvm);
        }
    }

    #[inline(always)]
    pub(super) fn is_in_java(&self, machine: impl Machine, jvm: &JvmLayout) -> bool {
        machine.value::<u32>(at(self.thread.address, jvm.thread.state)) == jvm.thread.in_java_state
    }

    /// Leaves the stub in `blob`, whose frame may have any shape.
    #[inline(always)]
    pub(super) fn return_from_stub(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        self.push(FrameKind::STUB, self.pc, 0, 0);
        let length = u64::from(self.blob.field(jvm.blob.size));
        self.stub = Span { start: self.blob.address, length };
        self.return_from_leaf(machine, jvm);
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
    fn return_from_leaf(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        self.called_leaf = 1;
        (self.leaf_sp, self.leaf_fp) = (self.sp, self.fp);
        // Only at these is the top of the stack a return address, and not one left from before.
        let frameless = matches!(machine.code_at(self.pc), [0x55 | 0xC3, ..]);
        self.return_through(machine, self.leaf_sp);
        if !frameless || !self.follows_leaf_call(machine, jvm) {
            (self.pc, self.sp) = (0, self.leaf_sp);
            machine.repeat(MAX_LEAF_FRAMES, |_| {
                self.follow_frame_pointer(machine) && !jvm.code_cache.contains(self.pc)
            });
            if !self.follows_leaf_call(machine, jvm) {
                self.scan_for_leaf_call(machine, jvm);
            }
        }
        // C1 pushes the two arguments of its subtype check, and pops them after the call.
        if self.stub.length != 0
            && matches!(machine.code_at(self.pc), [0x58..=0x5F, ..] | [0x41, 0x58..=0x5F, ..])
        {
            self.sp = at(self.sp, 16);
        }
    }

    #[inline(always)]
    fn scan_for_leaf_call(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        self.sp = self.leaf_sp;
        machine.repeat(MAX_LEAF_WORDS, |_| {
            self.return_through(machine, self.sp);
            !self.follows_leaf_call(machine, jvm)
        });
        if !self.follows_leaf_call(machine, jvm) {
            return self.stop(WalkEnd::BROKEN);
        }
        // Only the interpreter needs its fp: what the callee saved first, or else still in rbp.
        self.fp = machine.stack_pointer(self.pc_slot.wrapping_sub(8));
        if self.leaf_fp > self.pc_slot || !self.thread.stack.contains(self.fp) {
            self.fp = self.leaf_fp;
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
