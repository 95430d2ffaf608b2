//! Finds loops in which the compiler recorded no scope at all.
//!
//! Without `DebugNonSafepoints`, only calls and safepoints have records, and a counted loop may have
//! neither. The next record can then be that of any method that was inlined after the loop's.

use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::code::Scope;
use super::exits::decode;
use super::{Hotspot, Nmethod};

/// C2 unrolls a loop to some hundreds of bytes.
const MAX_LOOP_BYTES: usize = 512;
const MAX_INSTRUCTION_BYTES: usize = 15;

/// Records that are further apart say nothing of what lies between them.
const MAX_GAP_BYTES: u64 = 4096;

impl Hotspot {
    /// If `pc` is in such a loop, the scopes that it is known to be in.
    pub(crate) fn scopes_around_loop(&self, nmethod: &Nmethod, pc: u64) -> Option<Vec<Scope>> {
        let body = loop_without_poll(&self.instructions(pc, MAX_LOOP_BYTES), pc)?;
        self.records_non_safepoints(nmethod).filter(|does| !does)?;
        let pcs = self.recorded_pcs(nmethod)?;
        // A call's record is at its return address, which may be where the loop starts.
        let (before, after) = pcs.split_at(pcs.partition_point(|pc| *pc <= body.start));
        if after.first().is_some_and(|next| *next < body.end) {
            return None;
        }
        let shared = before.last().zip(after.first()).and_then(|(&from, &to)| {
            // Past a jump or a return, the next record is that of some rare path.
            let gap_bytes = Some(to - from).filter(|bytes| *bytes <= MAX_GAP_BYTES)?;
            let ends_path = |it: &Instruction| {
                matches!(it.flow_control(), FlowControl::Return)
                    || it.is_jmp_short_or_near() && !(from..to).contains(&it.near_branch_target())
            };
            if self.instructions(from, gap_bytes as usize).iter().any(ends_path) {
                return None;
            }
            let [before, after] = [from, to].map(|pc| self.scopes_at(nmethod, pc, true));
            Some(shared_scopes(&before?, &after?))
        });
        Some(shared.unwrap_or_default())
    }

    /// The same for all instructions between two records, if one of their `loops` is such a one
    /// and the second record is not a poll.
    pub(crate) fn scopes_in_gap(
        &self,
        nmethod: &Nmethod,
        gap: Range<u64>,
        loops: &[Range<u64>],
    ) -> Option<Vec<Scope>> {
        let mut inside = loops.iter().filter(|body| gap.contains(&body.start));
        let scopes = inside.find_map(|body| self.scopes_around_loop(nmethod, body.start))?;
        let next = self.instructions(gap.end, MAX_INSTRUCTION_BYTES);
        (!next.first().is_some_and(is_poll)).then_some(scopes)
    }

    fn instructions(&self, pc: u64, most_bytes: usize) -> Vec<Instruction> {
        decode(&self.memory.up_to(pc, most_bytes), pc)
    }
}

fn is_poll(instruction: &Instruction) -> bool {
    (instruction.mnemonic(), instruction.op0_kind(), instruction.op1_register())
        == (Mnemonic::Test, OpKind::Memory, Register::EAX)
}

/// The innermost loop around `pc`, given the instructions from there on. `None` also if a safepoint
/// poll follows it, as one does where C2 splits a long loop in two levels: that poll is the loop's
/// own, or its caller's.
fn loop_without_poll(code: &[Instruction], pc: u64) -> Option<Range<u64>> {
    let goes_on = |it: &Instruction| it.flow_control() == FlowControl::Next;
    let goes_back = |it: &Instruction| it.is_jcc_short_or_near() && it.near_branch_target() <= pc;
    let mut straight = code.iter().take_while(|it| goes_on(it) || it.is_jcc_short_or_near());
    let (back, after) = code[straight.position(goes_back)?..].split_first()?;
    // Before JDK 16 a return has such a poll too, but no record.
    let is_its_poll = |[test, next]: &[Instruction; 2]| {
        is_poll(test) && next.flow_control() != FlowControl::Return
    };
    let is_polled = after.array_windows().take_while(|[it, _]| goes_on(it)).any(is_its_poll);
    (!is_polled).then(|| back.near_branch_target()..back.next_ip())
}

/// The frames in which both lie. In the last of them they may be at different bytecodes.
fn shared_scopes(a: &[Scope], b: &[Scope]) -> Vec<Scope> {
    let same_calls = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let same_methods = a.iter().zip(b).take_while(|(a, b)| a.0 == b.0).count();
    b[..same_methods.min(same_calls + 1)].to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_is_found_unless_it_calls_or_a_poll_follows_it() {
        let found = |before_branch: &[u8], after: &[u8]| {
            let back = [0x75, (-4 - before_branch.len() as i8) as u8]; // jne 0
            let bytes = [before_branch, &back, after].concat();
            loop_without_poll(&decode(&bytes, 2), 2)
        };
        let (decrement, call) = ([0xFF, 0xC9], [0x41, 0xFF, 0xD2]);
        let (loop_poll, return_poll) = ([0x41, 0x85, 0x02, 0x90], [0x41, 0x85, 0x02, 0xC3]);
        assert_eq!(
            [found(&decrement, &call), found(&decrement, &return_poll)],
            [Some(0..6), Some(0..6)]
        );
        assert_eq!([found(&call, &[]), found(&decrement, &loop_poll)], [None, None]);
    }

    #[test]
    fn two_calls_of_one_method_share_only_their_caller() {
        assert_eq!(shared_scopes(&[(1, 4), (2, 0)], &[(1, 9), (2, 7)]), [(1, 9)]);
        assert_eq!(shared_scopes(&[(1, 4), (2, 0), (3, 0)], &[(1, 4), (2, 7)]), [(1, 4), (2, 7)]);
        assert_eq!(shared_scopes(&[(1, 4), (2, 0)], &[(1, 4), (5, 0)]), [(1, 4)]);
    }
}
