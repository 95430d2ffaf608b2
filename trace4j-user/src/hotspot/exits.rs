//! Finds where a compiled method leaves, by decoding it.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::{Hotspot, Nmethod};

const TOP_LEVEL: u8 = 4;

/// A longer loop spends too little of its time in any one cache line to be slowed by much.
const MAX_TIGHT_LOOP_BYTES: u64 = 512;

/// Between the frame's removal and the end there is at most a poll or a test for an exception, and
/// in Graal's code padding and `vzeroupper`.
const MAX_EPILOGUE_INSTRUCTIONS: usize = 7;

/// At each of these the stack pointer is at the return address, as it was on entry.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Exits {
    /// The first instruction that is sure to run, since a slow poll skips the `ret`; and the `ret`.
    pub returns: Vec<(u64, u64)>,
    /// The jumps that pass an exception on to the caller.
    pub throws: Vec<u64>,
    /// Short loops without calls, which a breakpoint in the same cache line slows.
    pub tight_loops: Vec<Range<u64>>,
}

impl Hotspot {
    /// `None` if the code cannot be decoded, or has no frame of its own.
    pub fn exits(&self, nmethod: &Nmethod) -> Option<Exits> {
        let length = nmethod.code.end.checked_sub(nmethod.verified_entry)?;
        let bytes = self.memory.array(nmethod.verified_entry, length as usize)?;
        let is_graal = self.compiles_with_graal && nmethod.level == TOP_LEVEL;
        find_exits(&bytes, nmethod.verified_entry, nmethod.frame_bytes.checked_sub(16)?, is_graal)
    }

    /// Short loops, with calls too. Those to very short methods leave a loop hot enough to be
    /// slowed.
    pub(crate) fn short_loops(&self, nmethod: &Nmethod) -> Option<Vec<Range<u64>>> {
        let length = nmethod.code.end.checked_sub(nmethod.verified_entry)?;
        let bytes = self.memory.array(nmethod.verified_entry, length as usize)?;
        Some(find_loops(&decode(&bytes, nmethod.verified_entry), &[FlowControl::Return]))
    }

    /// The instruction that always runs right after the one at `pc`.
    pub fn next_instruction(&self, pc: u64) -> Option<u64> {
        let bytes: [u8; 16] = self.memory.read(pc)?;
        let instruction = Decoder::with_ip(64, &bytes, pc, DecoderOptions::NONE).decode();
        (instruction.flow_control() == FlowControl::Next).then(|| instruction.next_ip())
    }
}

pub(super) fn decode(bytes: &[u8], address: u64) -> Vec<Instruction> {
    Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter().collect()
}

fn find_exits(bytes: &[u8], address: u64, locals_bytes: u32, is_graal: bool) -> Option<Exits> {
    let code = decode(bytes, address);
    let leaving = [FlowControl::Call, FlowControl::IndirectCall, FlowControl::Return];
    let mut exits = Exits { tight_loops: find_loops(&code, &leaving), ..Exits::default() };
    for (index, instruction) in code.iter().enumerate() {
        if instruction.is_invalid() && index + 1 < code.len() {
            return None;
        }
        if removes_frame(&code[..=index], locals_bytes, is_graal) {
            add_exit(&mut exits, instruction, &code[index + 1..]);
        }
    }
    Some(exits)
}

/// The short loops that hold no instruction of these kinds.
fn find_loops(code: &[Instruction], excluded: &[FlowControl]) -> Vec<Range<u64>> {
    let (mut loops, mut from) = (Vec::new(), code.first().map_or(0, Instruction::ip));
    for instruction in code {
        match instruction.flow_control() {
            kind if excluded.contains(&kind) => from = instruction.next_ip(),
            FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch => {
                let body = instruction.near_branch_target()..instruction.next_ip();
                let is_loop = (from..instruction.ip()).contains(&body.start);
                if is_loop && body.end - body.start <= MAX_TIGHT_LOOP_BYTES {
                    loops.push(body);
                }
            }
            _ => {}
        }
    }
    loops
}

fn removes_frame(code: &[Instruction], locals_bytes: u32, is_graal: bool) -> bool {
    let works_on = |instruction: &Instruction, mnemonic, register| {
        instruction.mnemonic() == mnemonic && instruction.op0_register() == register
    };
    let frees = |instruction: &Instruction, bytes: u32| {
        let is_constant =
            matches!(instruction.op1_kind(), OpKind::Immediate8to64 | OpKind::Immediate32to64);
        works_on(instruction, Mnemonic::Add, Register::RSP)
            && is_constant
            && instruction.immediate(1) == u64::from(bytes)
    };
    match code {
        [.., last] if last.mnemonic() == Mnemonic::Leave => true,
        [.., before, last] if works_on(last, Mnemonic::Pop, Register::RBP) => {
            // Graal keeps a frame pointer only with -XX:+PreserveFramePointer.
            let resets = works_on(before, Mnemonic::Mov, Register::RSP)
                && before.op1_register() == Register::RBP;
            locals_bytes == 0 || frees(before, locals_bytes) || resets
        }
        // Otherwise it reloads rbp first, and frees its word with the others.
        [.., last] => is_graal && frees(last, locals_bytes + 8),
        _ => false,
    }
}

/// An epilogue may first branch over a path that is hardly ever taken: the check of the reserved
/// stack where a lock is inlined, and from JDK 25 on the poll of a native wrapper.
fn past_rare_path(code: &[Instruction]) -> &[Instruction] {
    let [test, branch, ..] = code else { return code };
    let is_guard = match (test.mnemonic(), branch.mnemonic()) {
        (Mnemonic::Cmp, Mnemonic::Jb) => test.op0_register() == Register::RSP,
        (Mnemonic::Test, Mnemonic::Je) => true,
        _ => false,
    };
    let target = code.binary_search_by_key(&branch.near_branch_target(), Instruction::ip).ok();
    &code[target.filter(|_| is_guard && test.memory_base() == Register::R15).unwrap_or(0)..]
}

fn add_exit(exits: &mut Exits, removal: &Instruction, after: &[Instruction]) {
    let (after, mut pending_exception) = (past_rare_path(after), None);
    for instruction in after.iter().take(MAX_EPILOGUE_INSTRUCTIONS) {
        match instruction.flow_control() {
            // A native wrapper decides between its two ends only after it has left its frame.
            FlowControl::ConditionalBranch if removal.mnemonic() == Mnemonic::Leave => {
                pending_exception = Some(instruction.near_branch_target());
            }
            FlowControl::Return => {
                let sure =
                    if pending_exception.is_some() { instruction.ip() } else { after[0].ip() };
                exits.returns.push((sure, instruction.ip()));
                exits.throws.extend(pending_exception);
                return;
            }
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
                return exits.throws.push(instruction.ip());
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_poll_the_rethrow_and_the_loop_of_a_c2_method() {
        let code = [
            &[0x55, 0x48, 0x83, 0xEC, 0x10][..], // 0: push rbp; sub rsp, 16
            &[0xFF, 0xC8, 0x75, 0xFC],           // 5: dec eax; jne 5
            &[0x55, 0x5D],                       // 9: push rbp; pop rbp, as a barrier might
            &[0x48, 0x83, 0xC4, 0x10, 0x5D],     // 11: add rsp, 16; pop rbp
            &[0x49, 0x3B, 0xA7, 0x40, 3, 0, 0],  // 16: cmp rsp, [r15+0x340]
            &[0x0F, 0x87, 0x20, 0, 0, 0, 0xC3],  // 23: ja; ret
            &[0x48, 0x83, 0xC4, 0x10, 0x5D],     // 30: add rsp, 16; pop rbp
            &[0xE9, 0x00, 0x00, 0xF0, 0xFF],     // 35: jmp
        ];
        let at = 0x1000_0000;
        let exits = find_exits(&code.concat(), at, 16, false).unwrap();
        assert_eq!(exits.returns, [(at + 16, at + 29)]);
        assert_eq!(exits.throws, [at + 35]);
        assert_eq!(exits.tight_loops.first(), Some(&(at + 5..at + 9)));
    }

    #[test]
    fn finds_the_poll_and_the_rethrow_of_a_graal_method() {
        let leave = [0x48, 0x8B, 0x6C, 0x24, 0x10, 0x48, 0x83, 0xC4, 0x18]; // mov rbp; add rsp, 24
        let code = [
            &[0x48, 0x83, 0xEC, 0x18][..],               // 0: sub rsp, 24
            &leave,                                      // 4
            &[0x49, 0x3B, 0x67, 0x28],                   // 13: cmp rsp, [r15+0x28]
            &[0x0F, 0x87, 0x20, 0, 0, 0],                // 17: ja
            &[0xC5, 0xF8, 0x77, 0xC3],                   // 23: vzeroupper; ret
            &leave,                                      // 27
            &[0x48, 0x8B, 0x14, 0x24, 0xE9, 0, 0, 1, 0], // 36: mov rdx, [rsp]; jmp
        ];
        let exits = find_exits(&code.concat(), 100, 16, true).unwrap();
        assert_eq!((exits.returns, exits.throws), (vec![(113, 126)], vec![140]));
    }

    #[test]
    fn a_loop_with_a_call_is_short_but_not_tight() {
        // call; dec eax; jne 0; ret
        let code = [0xE8, 0, 0, 1, 0, 0xFF, 0xC8, 0x75, 0xF7, 0xC3];
        assert_eq!(find_exits(&code, 100, 0, false).unwrap().tight_loops, []);
        let loops = find_loops(&decode(&code, 100), &[FlowControl::Return]);
        assert_eq!((loops.len(), &loops[0]), (1, &(100..109)));
    }

    #[test]
    fn a_native_wrapper_returns_only_without_a_pending_exception() {
        // leave; cmp [r15+8], 0; jne +1; ret; jmp
        let code = [0xC9, 0x49, 0x83, 0x7F, 8, 0, 0x75, 1, 0xC3, 0xE9, 0, 0, 1, 0];
        let exits = find_exits(&code, 100, 64, false).unwrap();
        assert_eq!((exits.returns, exits.throws), (vec![(108, 108)], vec![109]));
        // test byte [r15+0x28], 1; je +5; jmp
        let poll = [0x41, 0xF6, 0x47, 0x28, 1, 0x74, 5, 0xE9, 0, 0, 2, 0];
        let exits = find_exits(&[&code[..1], &poll, &code[1..]].concat(), 100, 64, false).unwrap();
        assert_eq!((exits.returns, exits.throws), (vec![(120, 120)], vec![121]));
    }

    #[test]
    fn the_check_of_the_reserved_stack_is_no_exit() {
        let code = [
            &[0x48, 0x83, 0xC4, 0x10, 0x5D][..],   // 0: add rsp, 16; pop rbp
            &[0x49, 0x3B, 0xA7, 0xB8, 5, 0, 0],    // 5: cmp rsp, [r15+0x5b8]
            &[0x72, 13, 0x4C, 0x89, 0xFF],         // 12: jb 27; mov rdi, r15
            &[0xE8, 0, 0, 1, 0, 0xE9, 0, 0, 2, 0], // 17: call; jmp
            &[0x49, 0x3B, 0x67, 0x28],             // 27: cmp rsp, [r15+0x28]
            &[0x0F, 0x87, 0x20, 0, 0, 0, 0xC3],    // 31: ja; ret
        ];
        let exits = find_exits(&code.concat(), 100, 16, false).unwrap();
        assert_eq!((exits.returns, exits.throws), (vec![(127, 137)], vec![]));
    }
}
