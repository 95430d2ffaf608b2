//! Walks a Java stack by HotSpot's own tables.
//!
//! A walk counts as whole only if it arrives at the frame through which the thread entered Java,
//! so a wrong guess about the innermost frame shows up as a broken stack, not as a wrong one.

mod known;
mod native;
mod top;

use bytemuck::{Pod, Zeroable};

use self::known::{KNOWN_CALLERS, KnownCaller};
use crate::blob::{Blob, BlobKind};
use crate::infer::{Check, MAX_CHECKS};
use crate::layout::{JvmLayout, Span};
use crate::machine::{Machine, Registers, at, index_below};
use crate::records::{Frame, FrameKind, MAX_FRAMES, Stack, WalkEnd};

/// Bytes from an interpreted frame's fp down to its fields.
pub const SENDER_SP_BELOW_FP: u64 = 8;
pub const METHOD_BELOW_FP: u64 = 24;
const FIXED_FRAME_BELOW_FP: u64 = 64;

/// Bytes from an entry frame's fp down to its `JavaCallWrapper`.
const CALL_WRAPPER_BELOW_FP: u64 = 48;

const MAX_PUSHED_WORDS: u32 = 6;
const MAX_BYTECODES: u64 = 1 << 16;

/// Whose stack it is.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct JavaThread {
    /// 0 for a thread that is not a Java thread.
    pub address: u64,
    pub stack: Span,
}

impl JavaThread {
    /// The JVM's count, and the used part of the present buffer. It can be anything while the JVM
    /// replaces that buffer.
    #[inline(always)]
    pub fn allocated_bytes(&self, machine: impl Machine, jvm: &JvmLayout) -> u64 {
        let [start, top]: [u64; 2] = machine.value(at(self.address, jvm.thread.tlab_start));
        let retired_bytes: u64 = machine.value(at(self.address, jvm.thread.allocated_bytes));
        retired_bytes.wrapping_add(top.wrapping_sub(start))
    }

    /// Its `java.lang.Thread`, and whether a virtual thread is running on it.
    #[inline(always)]
    pub fn object(&self, machine: impl Machine, jvm: &JvmLayout) -> (u64, bool) {
        let layout = &jvm.thread;
        let [own, next]: [u64; 2] = machine.value(at(self.address, layout.object));
        let object = if layout.object_is_handle != 0 { machine.value(own) } else { own };
        let mounted = match layout.mounted {
            0 => return (object, false),
            offset if offset == layout.object.wrapping_add(8) => next,
            offset => machine.value(at(self.address, offset)),
        };
        (object, machine.value::<u64>(mounted) != object)
    }

    #[inline(always)]
    pub fn is_carrying(&self, machine: impl Machine, jvm: &JvmLayout) -> bool {
        self.object(machine, jvm).1
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Walker {
    pub thread: JavaThread,
    pub registers: Registers,
    pub blob: Blob,
    /// The frame to visit next, and where on the stack its pc was found.
    pc: u64,
    sp: u64,
    fp: u64,
    pc_slot: u64,
    /// The live bytecode pointer, if that frame is the innermost.
    live_bcp: u64,
    /// Nonzero if that frame was found as the caller of a leaf.
    called_leaf: u64,
    /// While the caller of a leaf is looked for: the leaf's stub if it is one, and its frame.
    stub: Span,
    leaf_sp: u64,
    leaf_fp: u64,
    words: [u64; 10],
    code: [u8; top::SLOW_PATH_BYTES + 8],
    /// Tells apart JVMs, and the times between their collections; 0 where nothing can be remembered.
    era: u64,
    known: [KnownCaller; KNOWN_CALLERS],
    /// Of the frames so far.
    pub hash: u64,
    /// One word for each frame that, while it stays the same, shows that the frame is there.
    pub checks: [Check; MAX_CHECKS],
    pub stack: Stack,
}

impl Walker {
    /// Walks `thread` from `registers`, wherever it was interrupted.
    #[inline(always)]
    pub fn walk_interrupted(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        self.begin();
        if jvm.code_cache.contains(self.registers.pc) {
            self.start_in_code_cache(machine, jvm);
        } else {
            self.start_in_library(machine, jvm);
        }
        let deoptimising = at(self.thread.address, jvm.thread.deoptimising);
        if self.is_walking() && machine.value::<u64>(deoptimising) != 0 {
            self.stop(WalkEnd::BROKEN);
        }
        self.walk_on(machine, jvm);
    }

    /// Walks the callers of a method that is being entered.
    #[inline(always)]
    pub fn walk_callers(&mut self, machine: impl Machine, jvm: &JvmLayout, sender_sp: u64) {
        self.begin();
        self.return_through(machine, self.registers.sp);
        self.sp = sender_sp;
        self.walk_on(machine, jvm);
    }

    #[inline(always)]
    pub fn has_java_frames(&self) -> bool {
        !matches!(self.stack.head.end, WalkEnd::NOT_JAVA | WalkEnd::BROKEN)
    }

    #[inline(always)]
    fn begin(&mut self) {
        self.blob.forget();
        self.stack.head.frame_count = 0;
        self.stack.head.end = WalkEnd::WALKING;
        self.hash = 0;
        self.live_bcp = 0;
        self.called_leaf = 0;
        self.pc_slot = 0;
        (self.pc, self.sp, self.fp) = (self.registers.pc, self.registers.sp, self.registers.rbp);
    }

    #[inline(always)]
    fn is_walking(&self) -> bool {
        self.stack.head.end == WalkEnd::WALKING
    }

    #[inline(always)]
    fn stop(&mut self, end: WalkEnd) {
        if self.is_walking() {
            self.stack.head.end = end;
        }
    }

    #[inline(always)]
    fn walk_on(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        self.read_era(machine, jvm);
        // Entry frames take a step but add no frame.
        machine.repeat(2 * MAX_FRAMES as u32, |_| {
            if self.is_walking() {
                self.step(machine, jvm);
            }
            self.is_walking()
        });
        self.stop(WalkEnd::TOO_DEEP);
    }

    #[inline(always)]
    fn step(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        if !self.thread.stack.contains(self.sp) {
            self.stop(WalkEnd::BROKEN);
        } else if self.pc == jvm.call_stub_return {
            self.step_over_entry(machine, jvm);
        } else if jvm.interpreter.contains(self.pc) {
            self.step_over_interpreted(machine, jvm);
        } else if !self.step_over_known(machine) {
            self.step_over_blob(machine, jvm);
        }
    }

    #[inline(always)]
    fn step_over_entry(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        let wrapper = machine.stack_pointer(self.fp.wrapping_sub(CALL_WRAPPER_BELOW_FP));
        if self.fp < self.sp || wrapper <= self.fp || !self.thread.stack.contains(wrapper) {
            return self.stop(WalkEnd::BROKEN);
        }
        if !self.resume_at_anchor(machine, at(wrapper, jvm.call_wrapper_anchor)) {
            self.stop(WalkEnd::WHOLE);
        } else if self.sp <= wrapper {
            self.stop(WalkEnd::BROKEN);
        }
    }

    /// Goes to the frame that a `JavaFrameAnchor` holds, if it holds one.
    #[inline(always)]
    fn resume_at_anchor(&mut self, machine: impl Machine, anchor: u64) -> bool {
        machine.read(anchor, bytemuck::cast_slice_mut(&mut self.words[..3]));
        if self.words[0] == 0 {
            return false;
        }
        (self.sp, self.pc, self.fp) = (self.words[0], self.words[1], self.words[2]);
        self.pc_slot = at(anchor, 8);
        if self.pc == 0 {
            self.return_through(machine, self.sp.wrapping_sub(8));
        }
        true
    }

    #[inline(always)]
    fn step_over_interpreted(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        let fp = self.fp;
        self.called_leaf = 0;
        if fp < self.sp || !self.thread.stack.contains(fp) {
            return self.stop(WalkEnd::BROKEN);
        }
        // All but the top two bytes of the return address, for the sake of slot windows.
        self.words[9] = 0;
        let bytes = &mut bytemuck::bytes_of_mut(&mut self.words)[..78];
        machine.read(fp.wrapping_sub(FIXED_FRAME_BELOW_FP), bytes);
        let (method, sender_sp) = (self.words[5], self.words[7]);
        let saved_bcp = if jvm.bcp_below_fp == 64 { self.words[0] } else { self.words[1] };
        let const_method: u64 = machine.value(at(method, jvm.method_const_method));
        let bytecodes = at(const_method, jvm.const_method_bytes);
        // A native method has no bytecodes to point at.
        let mut bci = if saved_bcp == 0 { 0 } else { saved_bcp.wrapping_sub(bytecodes) };
        if self.live_bcp != 0 {
            let size: u16 = machine.value(at(const_method, jvm.const_method_code_size));
            if self.live_bcp.wrapping_sub(bytecodes) < u64::from(size) {
                bci = self.live_bcp.wrapping_sub(bytecodes);
            }
            self.live_bcp = 0;
        }
        if const_method == 0 || bci >= MAX_BYTECODES || sender_sp <= fp {
            return self.stop(WalkEnd::BROKEN);
        }
        // Native methods share a null bcp, so the method itself has to tell them apart.
        if saved_bcp == 0 {
            self.set_check(fp.wrapping_sub(METHOD_BELOW_FP), method);
        } else {
            self.set_check(fp.wrapping_sub(u64::from(jvm.bcp_below_fp)), saved_bcp);
        }
        self.pc_slot = at(fp, 8);
        (self.pc, self.sp, self.fp) = (self.words[9], sender_sp, self.words[8]);
        self.push(FrameKind::INTERPRETED, method, jvm.method_id(machine, const_method), bci as u32);
    }

    #[inline(always)]
    fn step_over_blob(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        self.blob.find(machine, jvm, self.pc);
        let frame_bytes = self.blob.frame_bytes(&jvm.blob);
        if self.blob.kind == BlobKind::NONE {
            return self.stop(WalkEnd::BROKEN);
        }
        if frame_bytes == 0 {
            let at_barrier =
                self.blob.kind == BlobKind::STUB && self.thread.is_carrying(machine, jvm);
            return self.stop(if at_barrier { WalkEnd::IN_HEAP } else { WalkEnd::BROKEN });
        }
        let mut pc = self.pc;
        if self.blob.kind == BlobKind::METHOD && self.blob.is_deopt_handler(&jvm.blob, pc) {
            self.pc_slot = at(self.sp, self.blob.field(jvm.blob.original_pc));
            pc = machine.stack_pointer(self.pc_slot);
        } else if self.blob.kind == BlobKind::METHOD && self.era != 0 {
            self.remember_caller(jvm);
        }
        self.set_check(self.pc_slot, pc);
        if self.called_leaf != 0 {
            self.skip_spills(machine, pc);
        }
        self.pop_frame(machine, frame_bytes);
        if core::mem::take(&mut self.called_leaf) != 0 {
            self.skip_pushed_words(machine, jvm);
        }
        if self.blob.kind == BlobKind::METHOD {
            self.push_compiled(jvm, FrameKind::COMPILED, pc);
        } else {
            self.push(FrameKind::STUB, pc, 0, 0);
        }
    }

    /// Leaves a frame that ends in a saved rbp and a return address.
    #[inline(always)]
    fn pop_frame(&mut self, machine: impl Machine, frame_bytes: u32) {
        self.sp = at(self.sp, frame_bytes);
        self.pc_slot = self.sp.wrapping_sub(8);
        self.words[1] = 0;
        let bytes = &mut bytemuck::bytes_of_mut(&mut self.words)[..14];
        machine.read(self.sp.wrapping_sub(16), bytes);
        (self.fp, self.pc) = (self.words[0], self.words[1]);
    }

    /// Compiled code pushes a few words around some instructions, and as arguments for stubs.
    #[inline(always)]
    fn skip_pushed_words(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        machine.repeat(MAX_PUSHED_WORDS, |_| {
            let found = jvm.code_cache.contains(self.pc);
            if !found {
                self.pop_frame(machine, 8);
            }
            !found
        });
    }

    /// Does what `ret` would do with the stack pointer at `slot`.
    #[inline(always)]
    fn return_through(&mut self, machine: impl Machine, slot: u64) {
        self.pc = machine.stack_pointer(slot);
        self.pc_slot = slot;
        self.sp = at(slot, 8);
    }

    #[inline(always)]
    fn height_bytes(&self, slot: u64) -> u32 {
        if self.thread.stack.contains(slot) {
            self.thread.stack.end().wrapping_sub(slot) as u32
        } else {
            0
        }
    }

    #[inline(always)]
    fn set_check(&mut self, slot: u64, value: u64) {
        let check = Check { height_bytes: self.height_bytes(slot), low_half: value as u32 };
        self.checks[self.stack.head.frame_count as usize % MAX_CHECKS] = check;
    }

    #[inline(always)]
    fn push_compiled(&mut self, jvm: &JvmLayout, kind: FrameKind, pc: u64) {
        let offset = pc.wrapping_sub(self.blob.address);
        if offset >= u64::from(self.blob.field(jvm.blob.size)) {
            return self.stop(WalkEnd::BROKEN);
        }
        self.push(kind, self.blob.address, self.blob.field(jvm.blob.compile_id), offset as u32);
    }

    /// Adds the frame that was just left, so `pc_slot` is that of its return address.
    #[inline(never)]
    fn push(&mut self, kind: FrameKind, target: u64, id: u32, offset: u32) {
        let height_bytes = self.height_bytes(self.pc_slot);
        let count = self.stack.head.frame_count;
        if count as usize >= MAX_FRAMES {
            return self.stop(WalkEnd::TOO_DEEP);
        }
        self.stack.frames[index_below::<MAX_FRAMES>(count)] =
            Frame { target, id, offset, kind, height_bytes };
        self.stack.head.frame_count = count + 1;
        self.hash = crate::hash::mix(self.hash, target ^ u64::from(offset) << 40);
    }
}
