//! Remembers the compiled frames behind return addresses.
//!
//! Between two samples the program pushes the JVM's code tables out of the caches, and fetching
//! them again is most of a walk. Where only a collection frees code, and only code that it finds
//! unused, what was learnt of a running method holds until the next collection begins.

use bytemuck::{Pod, Zeroable};

use super::Walker;
use crate::hash::mix;
use crate::layout::JvmLayout;
use crate::machine::{Machine, index_below};
use crate::records::FrameKind;

pub(super) const KNOWN_CALLERS: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct KnownCaller {
    return_pc: u64,
    era: u64,
    offset: u32,
    compile_id: u32,
    frame_bytes: u64,
}

impl Walker {
    #[inline(always)]
    pub(super) fn read_era(&mut self, machine: impl Machine, jvm: &JvmLayout) {
        self.era = match jvm.code_key {
            0 => 0,
            key => key.wrapping_add(machine.value::<u32>(jvm.collections).into()),
        };
    }

    #[inline(always)]
    fn known_caller(&mut self, return_pc: u64) -> &mut KnownCaller {
        &mut self.known[index_below::<KNOWN_CALLERS>((mix(0, return_pc) >> 56) as u32)]
    }

    /// False if the frame at `pc` is not known.
    #[inline(never)]
    pub(super) fn step_over_known(&mut self, machine: impl Machine) -> bool {
        let (pc, era) = (self.pc, self.era);
        if era == 0 || self.called_leaf != 0 {
            return false;
        }
        let known = *self.known_caller(pc);
        if known.era != era || known.return_pc != pc {
            return false;
        }
        self.set_check(self.pc_slot, pc);
        self.pop_frame(machine, known.frame_bytes as u32);
        let blob = pc.wrapping_sub(known.offset.into());
        self.push(FrameKind::COMPILED, blob, known.compile_id, known.offset);
        true
    }

    /// `blob` must be the method that `pc` returns into.
    #[inline(never)]
    pub(super) fn remember_caller(&mut self, jvm: &JvmLayout) {
        let (return_pc, era) = (self.pc, self.era);
        let offset = return_pc.wrapping_sub(self.blob.address) as u32;
        let compile_id = self.blob.field(jvm.blob.compile_id);
        let frame_bytes = self.blob.frame_bytes(&jvm.blob).into();
        *self.known_caller(return_pc) =
            KnownCaller { return_pc, era, offset, compile_id, frame_bytes };
    }
}
