//! Finds loops in which the compiler recorded no scope at all.
//!
//! Without `DebugNonSafepoints`, only calls and safepoints have records, and a counted loop may have
//! neither. The next record can then be that of any method that was inlined after the loop's.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::code::Scope;
use super::{Hotspot, Nmethod};

/// C2 unrolls a loop to some hundreds of bytes.
const MAX_LOOP_BYTES: usize = 512;

impl Hotspot {
    /// If `pc` is in such a loop, the scopes that the records before and after it share.
    pub(crate) fn scopes_around_loop(&self, nmethod: &Nmethod, pc: u64) -> Option<Vec<Scope>> {
        let bytes = self.memory.up_to(pc, MAX_LOOP_BYTES);
        let mut decoder = Decoder::with_ip(64, &bytes, pc, DecoderOptions::NONE);
        let (start, end) = loop_without_poll(decoder.iter(), pc)?;
        self.records_non_safepoints(nmethod).filter(|does| !does)?;
        let records = self.all_scopes(nmethod)?;
        let pc_of = |(offset, _): &(u32, _)| nmethod.code.start + u64::from(*offset);
        // A call's record is at its return address, which may be where the loop starts.
        let (before, after) = records.split_at(records.partition_point(|it| pc_of(it) <= start));
        match (before.last(), after.first()) {
            (_, Some(next)) if pc_of(next) < end => None,
            (Some((_, before)), Some((_, after))) => Some(shared_scopes(before, after)),
            _ => Some(Vec::new()),
        }
    }
}

/// The start and the end of the innermost loop around `pc`, given the instructions from there on.
/// `None` also if a safepoint poll follows it, as one does where C2 splits a long loop in two
/// levels: that poll is the loop's own, or its caller's.
fn loop_without_poll(code: impl Iterator<Item = Instruction>, pc: u64) -> Option<(u64, u64)> {
    let stays = |it: &Instruction| {
        matches!(it.flow_control(), FlowControl::Next) || it.is_jcc_short_or_near()
    };
    let mut code = code.take_while(stays);
    let back = code.find(|it| it.is_jcc_short_or_near() && it.near_branch_target() <= pc)?;
    let is_poll = |it: Instruction| {
        (it.mnemonic(), it.op0_kind(), it.op1_register())
            == (Mnemonic::Test, OpKind::Memory, Register::EAX)
    };
    let is_polled = code.take_while(|it| !it.is_jcc_short_or_near()).any(is_poll);
    (!is_polled).then_some((back.near_branch_target(), back.next_ip()))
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
            loop_without_poll(Decoder::with_ip(64, &bytes, 2, DecoderOptions::NONE).into_iter(), 2)
        };
        let (decrement, call, poll) = ([0xFF, 0xC9], [0x41, 0xFF, 0xD2], [0x41, 0x85, 0x02]);
        assert_eq!(found(&decrement, &call), Some((0, 6)));
        assert_eq!([found(&call, &[]), found(&decrement, &poll)], [None; 2]);
    }

    #[test]
    fn two_calls_of_one_method_share_only_their_caller() {
        assert_eq!(shared_scopes(&[(1, 4), (2, 0)], &[(1, 9), (2, 7)]), [(1, 9)]);
        assert_eq!(shared_scopes(&[(1, 4), (2, 0), (3, 0)], &[(1, 4), (2, 7)]), [(1, 4), (2, 7)]);
        assert_eq!(shared_scopes(&[(1, 4), (2, 0)], &[(1, 4), (5, 0)]), [(1, 4)]);
    }
}
