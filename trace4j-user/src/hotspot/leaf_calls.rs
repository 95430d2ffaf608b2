//! Which inlined methods made a leaf call: one to a stub or library that reaches no safepoint.
//!
//! HotSpot must describe the return address of any other call. It describes a leaf call only with
//! `DebugNonSafepoints`, which the agent turns on for new code. Even then C2 may leave out the call
//! that it makes for `System.arraycopy`, and the next record may belong to unrelated code.

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::code::Scope;
use super::exits::decode;
use super::offsets::CallEntries;
use super::{Hotspot, Nmethod};

/// From JDK 19 on each call ends in this 8-byte `nop`, and a leaf call's record comes after it.
const POST_CALL_NOP: [u8; 4] = [0x0F, 0x1F, 0x84, 0x00];
const POST_CALL_NOP_BYTES: u64 = 8;

const INVOKESTATIC: u8 = 0xB8;

/// The methods of `System` that both compilers replace with a leaf call.
const LEAF_METHODS: [&str; 3] = ["arraycopy", "nanoTime", "currentTimeMillis"];

/// Between the checks of a copy and its call there is only the arithmetic for the arguments.
const MAX_LEADING_INSTRUCTIONS: usize = 48;

impl Hotspot {
    /// The scopes of a call with no record at its return address, if a record near it can be shown
    /// to be its own. `next` is the first record after it.
    pub(super) fn leaf_call_scopes(
        &self,
        nmethod: &Nmethod,
        return_pc: u64,
        (next_pc, next): (u64, Vec<Scope>),
    ) -> Option<Vec<Scope>> {
        if next_pc.wrapping_sub(return_pc) == POST_CALL_NOP_BYTES
            && self.memory.read(return_pc) == Some(POST_CALL_NOP)
        {
            return Some(next);
        }
        // Where only safepoints have records, the nearest could be that of any other such call.
        self.records_non_safepoints(nmethod).filter(|does| *does)?;
        let start = nmethod.code.start;
        let bytes = self.memory.array(start, (nmethod.code.end - start) as usize)?;
        let code = decode(&bytes, start);
        let call = code.binary_search_by_key(&return_pc, Instruction::next_ip).ok()?;
        let records = self.all_scopes(nmethod)?;
        // A record at a `nop` is that of the call before it.
        let mut leading = leading_to(&code, call).take_while(|it| it.mnemonic() != Mnemonic::Nop);
        let before = leading.find_map(|instruction| {
            let end = instruction.next_ip().wrapping_sub(start);
            let index = records.binary_search_by_key(&end, |(at, _)| u64::from(*at)).ok()?;
            Some(&records[index].1)
        });
        let callee = |scopes: &[Scope]| self.static_callee(*scopes.last()?);
        // Neighbouring instructions from one bytecode share the last one's record.
        let is_next_a_leaf = callee(&next).is_some_and(|name| LEAF_METHODS.contains(&&*name));
        let mut between = code[call + 1..].iter().take_while(|it| it.ip() < next_pc);
        let runs_on = is_next_a_leaf && between.all(|it| it.flow_control() == FlowControl::Next);
        match before {
            _ if runs_on => Some(next),
            Some(before) if callee(before).as_deref() == Some("arraycopy") => Some(before.clone()),
            Some(before) if is_next_a_leaf && in_same_frame(before, &next) => Some(next),
            _ => None,
        }
    }

    /// The name of the method that an `invokestatic` calls; `None` for any other bytecode.
    fn static_callee(&self, (method, bci): Scope) -> Option<String> {
        let at = &self.offsets.method;
        let const_method = self.pointer(method, at.const_method)?;
        let bytecode = at.const_bytes as u64 + u64::try_from(bci).ok()?;
        let [INVOKESTATIC, low, high] = self.field::<[u8; 3]>(const_method, bytecode)? else {
            return None;
        };
        // Linking has replaced the operand with an index into the pool's cache.
        let CallEntries { cache, array, first, bytes, pool_index } = at.call_entries.as_ref()?;
        let pool = self.pointer(const_method, at.constants)?;
        let cache = self.pointer(pool, *cache)?;
        let entries = array.map_or(Some(cache), |array| self.pointer(cache, array))?;
        let entry = first + bytes * u64::from(u16::from_le_bytes([low, high]));
        let pair = |index: u16| self.field::<[u16; 2]>(pool, at.pool_bytes + 8 * u64::from(index));
        let [_class, name_and_type] = pair(self.field(entries, entry.checked_add(*pool_index)?)?)?;
        let [name, _descriptor] = pair(name_and_type)?;
        self.constant(pool, name)
    }
}

fn in_same_frame(a: &[Scope], b: &[Scope]) -> bool {
    let frame = |(innermost, callers): (&Scope, &[Scope])| (innermost.0, callers.to_vec());
    a.split_last().map(frame) == b.split_last().map(frame)
}

/// The instructions that run before one, latest first, back to the previous call.
fn leading_to(code: &[Instruction], index: usize) -> impl Iterator<Item = &Instruction> {
    let previous = |index: &usize| {
        let is_branch = |it: &Instruction| it.is_jcc_short_or_near() || it.is_jmp_short_or_near();
        let jumps_here = |it: &_| is_branch(it) && it.near_branch_target() == code[*index].ip();
        let above = index.checked_sub(1)?;
        match code[above].flow_control() {
            FlowControl::Next | FlowControl::ConditionalBranch => Some(above),
            FlowControl::UnconditionalBranch | FlowControl::Return => {
                code.iter().position(jumps_here)
            }
            _ => None,
        }
    };
    let indexes = std::iter::successors(Some(index), previous).skip(1);
    indexes.take(MAX_LEADING_INSTRUCTIONS).map(|index| &code[index])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_out_of_line_is_led_to_by_its_branch() {
        let bytes = [
            &[0x41, 0xFF, 0xD2][..], // 0: call r10
            &[0x85, 0xD2, 0x77, 3],  // 3: test edx, edx; ja 10
            &[0x31, 0xC0, 0xC3],     // 7: xor eax, eax; ret
            &[0x89, 0xD7],           // 10: mov edi, edx
            &[0x41, 0xFF, 0xD2],     // 12: call r10
        ]
        .concat();
        let code = decode(&bytes, 0);
        let leading: Vec<_> = leading_to(&code, code.len() - 1).map(Instruction::ip).collect();
        assert_eq!(leading, [10, 5, 3]);
    }
}
