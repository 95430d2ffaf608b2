//! Tells whether a sample shows Java code that no recent one did.
//!
//! The loader must name such code before a collection unloads it. It keeps the methods that it has
//! met, and the agent's copy of compiled code, so other samples can wait in the ring.

use trace4j_ebpf::hash::mix;
use trace4j_ebpf::machine::{Machine, index_below};
use trace4j_ebpf::records::{FrameKind, MAX_FRAMES, Stack};
use trace4j_ebpf::tables::SEEN_CODES;

use crate::kernel::Current;
use crate::maps;

/// Sets `has_new_code` in the head. Code that another has pushed out of the table is new again.
#[inline(never)]
pub fn mark(stack: &mut Stack) {
    Current.repeat(stack.head.frame_count.min(MAX_FRAMES as u32), |index| {
        let frame = &stack.frames[index_below::<MAX_FRAMES>(index)];
        let id = u64::from(frame.id.wrapping_add(stack.head.head.jvm_serial << 20));
        let key = mix(0, frame.target ^ id << 32);
        if !matches!(frame.kind, FrameKind::STUB | FrameKind::LIBRARY)
            && let Some(seen) = maps::seen_code((key >> (64 - SEEN_CODES.ilog2())) as u32)
            && *seen != key
        {
            (*seen, stack.head.has_new_code) = (key, 1);
        }
        true
    });
}
