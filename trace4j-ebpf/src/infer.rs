//! Inferred call paths: a stack height and a return address nearly always identify the path
//! (Mytkowicz, Coughlin and Diwan), so a trap can look it up instead of walking.
//!
//! "Nearly" is not enough, so a look-up also confirms one word of each frame. That is still far
//! cheaper than a walk: the stack is in the cache, and the JVM's code tables are not.

use bytemuck::{Pod, Zeroable};

use crate::hash::mix;
use crate::machine::{Machine, index_below};
use crate::records::WalkEnd;
use crate::walk::Walker;

/// Deeper paths are always walked.
pub const MAX_CHECKS: usize = 128;

/// For each CPU.
pub const KNOWN_PATHS: u32 = 128;

const COPY_WORDS: usize = 512;
const COPY_BYTES: u32 = 4 * COPY_WORDS as u32 - 8;

const CHECKS_AT_ONCE: u32 = 6;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Check {
    pub height_bytes: u32,
    pub low_half: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct KnownPath {
    key: u64,
    hash: u64,
    pub path: u64,
    frame_count: u32,
    _padding: u32,
    /// A check found this key with another path, so it is walked from then on.
    ambiguous: u32,
    confirmed: u32,
    checks: [Check; MAX_CHECKS],
}

/// Reads the words to check. One copy of a stretch of stack costs about as much as two single words.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct StackReader {
    base: u64,
    /// Nonzero if a data watchpoint is armed: a copy would trap on it, or be slowed by it.
    by_word: u32,
    /// How far below the base the copy starts.
    height_bytes: u32,
    copy: [u32; COPY_WORDS],
}

impl StackReader {
    #[inline(always)]
    pub fn start(&mut self, base: u64, by_word: bool) {
        (self.base, self.by_word, self.height_bytes) = (base, by_word.into(), 0);
    }

    #[inline(always)]
    fn low_half(&mut self, machine: impl Machine, height_bytes: u32) -> u32 {
        let slot = self.base.wrapping_sub(u64::from(height_bytes));
        if self.by_word != 0 || height_bytes == 0 {
            return machine.value(slot);
        }
        if self.height_bytes.wrapping_sub(height_bytes) >= COPY_BYTES {
            self.height_bytes = height_bytes;
            let words = index_below::<COPY_WORDS>(height_bytes.min(COPY_BYTES) / 4);
            machine.read(slot, bytemuck::cast_slice_mut(&mut self.copy[..words]));
        }
        self.copy[index_below::<COPY_WORDS>(self.height_bytes.wrapping_sub(height_bytes) / 4)]
    }
}

/// A collection may free classes and code, and others may take their addresses: it ends every key.
#[inline(always)]
pub fn key(jvm_serial: u32, collections: u32, height_bytes: u64, return_pc: u64) -> u64 {
    mix(mix(u64::from(jvm_serial) << 32 | u64::from(collections), height_bytes), return_pc) | 1
}

#[inline(always)]
pub fn table_index(key: u64) -> u32 {
    (key >> 48) as u32 % KNOWN_PATHS
}

impl KnownPath {
    #[inline(always)]
    pub fn fits(&mut self, machine: impl Machine, key: u64, stack: &mut StackReader) -> bool {
        if self.key != key || self.ambiguous != 0 {
            return false;
        }
        self.confirmed = 0;
        machine.repeat(self.frame_count, |_| {
            let check = &self.checks[index_below::<MAX_CHECKS>(self.confirmed)];
            if stack.low_half(machine, check.height_bytes) != check.low_half {
                return false;
            }
            self.confirm_copied(stack);
            self.confirmed < self.frame_count
        });
        self.confirmed == self.frame_count
    }

    /// Confirms the frame that was just checked, and the next ones if the copy has them all. A
    /// step of the loop costs more than a comparison, and a branch for each would tire the verifier.
    #[inline(always)]
    fn confirm_copied(&mut self, stack: &StackReader) {
        let next = self.confirmed.wrapping_add(1);
        self.confirmed = next;
        if stack.by_word != 0 || next.wrapping_add(CHECKS_AT_ONCE) > self.frame_count {
            return;
        }
        let mut differences = 0;
        for step in 0..CHECKS_AT_ONCE {
            let check = &self.checks[index_below::<MAX_CHECKS>(next.wrapping_add(step))];
            let offset = stack.height_bytes.wrapping_sub(check.height_bytes);
            let is_outside = offset | COPY_BYTES.wrapping_sub(1).wrapping_sub(offset);
            let has_no_slot = check.height_bytes.wrapping_sub(1);
            differences |= (is_outside | has_no_slot) >> 31;
            differences |= stack.copy[index_below::<COPY_WORDS>(offset / 4)] ^ check.low_half;
        }
        if differences == 0 {
            self.confirmed = next.wrapping_add(CHECKS_AT_ONCE);
        }
    }

    /// Whether a walk of a stack that it fits found the same path.
    #[inline(always)]
    pub fn agrees_with(&mut self, walker: &Walker) -> bool {
        self.ambiguous = u32::from(self.hash != walker.hash);
        self.ambiguous == 0
    }

    #[inline(always)]
    pub fn learn(&mut self, machine: impl Machine, key: u64, walker: &Walker) {
        let head = &walker.stack.head;
        if head.end != WalkEnd::WHOLE || head.frame_count as usize > MAX_CHECKS {
            return;
        }
        if self.key != key {
            (self.key, self.ambiguous) = (key, 0);
        }
        (self.hash, self.path, self.frame_count) = (walker.hash, head.path, head.frame_count);
        machine.repeat(head.frame_count, |index| {
            let index = index_below::<MAX_CHECKS>(index);
            self.checks[index] = walker.checks[index];
            true
        });
    }
}
