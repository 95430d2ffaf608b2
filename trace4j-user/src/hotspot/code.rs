//! Compiled methods and the debug information in them.

use std::ops::Range;

use bytemuck::Zeroable;
use trace4j_ebpf::blob::{Blob, BlobKind};

use super::leaked_scopes::leaked_scopes;
use super::offsets::{Metadata, Scopes};
use super::{Fields, Hotspot, read_unsigned5};

const NMETHOD_HEADER_BYTES: usize = 400;
const PC_DESC_BYTES: u64 = 16;
/// Reading a page costs little more than reading a word.
const PC_DESCS_AT_ONCE: u64 = 256;
const MAX_SCOPE_BYTES: usize = 15;
const MAX_METADATA_BYTES: usize = 32 << 10;
const MAX_RECORDS: usize = 20_000;
const IN_USE: u8 = 0;
const INVOCATION_ENTRY_BCI: i32 = -1;

/// The compilers inline some 15 levels, and method handles add to that.
const MAX_INLINE_DEPTH: usize = 128;

/// A `Method`, and a bytecode index in it.
pub type Scope = (u64, i32);

#[derive(Clone, Debug)]
pub struct Nmethod {
    pub address: u64,
    pub compile_id: u32,
    pub method: u64,
    /// 0 for a native wrapper, 1 to 3 for C1, and 4 for C2.
    pub level: u8,
    pub osr: bool,
    /// Whether new calls still enter it.
    pub in_use: bool,
    /// The instructions, without the stubs after them.
    pub code: Range<u64>,
    /// Where calls through an inline cache enter, to have the receiver checked.
    pub entry: u64,
    pub verified_entry: u64,
    pub frame_bytes: u32,
    pc_descs: Range<u64>,
    scopes: u64,
    metadata: u64,
}

impl Hotspot {
    /// `None` if the memory no longer holds a compiled method.
    pub fn nmethod(&self, address: u64) -> Option<Nmethod> {
        let (at, blob) = (&self.offsets.code, &self.layout.blob);
        let block = address.checked_sub(blob.block_bytes.into())?;
        let header = Fields(self.memory.up_to(block, NMETHOD_HEADER_BYTES));
        if header.get::<u8>(blob.used.into())? == 0 {
            return None;
        }
        let in_block = |offset: u64| offset.saturating_add(blob.block_bytes.into());
        let int = |offset| header.get::<u32>(in_block(offset));
        let word = |offset| header.get::<u64>(in_block(offset));
        let from = |base: u64, offset| base.checked_add(int(offset)?.into());
        let short = |offset| header.get::<u16>(in_block(offset)).map(u64::from);
        let start = match blob.holds_pointers {
            0 => address.checked_add(header.get::<u32>(blob.code_begin.into())?.into())?,
            _ => header.get(blob.code_begin.into())?,
        };
        let entry = |offset| match at.entries_are_offsets {
            true => start.checked_add(short(offset)?),
            false => word(offset),
        };
        let tables = at.immutable_data.map_or(Some(address), word)?;
        Some(Nmethod {
            address,
            compile_id: header.get(blob.compile_id.into())?,
            method: word(at.method)?,
            level: header.get(in_block(at.level))?,
            osr: int(at.entry_bci)? as i32 != INVOCATION_ENTRY_BCI,
            in_use: header.get::<u8>(in_block(at.state))? == IN_USE,
            code: start..from(address, at.stubs)?.max(start),
            entry: entry(at.entry)?,
            verified_entry: entry(at.verified_entry)?,
            frame_bytes: header.get::<u32>(blob.frame_words.into())?.checked_mul(8)?,
            pc_descs: from(tables, at.pcs)?..from(tables, at.pcs_end)?,
            scopes: match at.scopes {
                Scopes::Offset(offset) => from(tables, offset)?,
                Scopes::Pointer(offset) => word(offset)?,
            },
            metadata: match at.metadata {
                Metadata::InBlob(offset) => from(address, offset)?,
                Metadata::AfterData { data, offset } => {
                    from(address, data)?.checked_add(short(offset)?)?
                }
                Metadata::Mutable { data, relocation_bytes } => {
                    from(word(data)?, relocation_bytes)?
                }
            },
        })
    }

    /// The nmethod, if it is still the one that had this compile id. Up to JDK 19 it outlives its
    /// classes until the sweeper comes, but has no method then.
    pub fn nmethod_with_id(&self, address: u64, compile_id: u32) -> Option<Nmethod> {
        self.nmethod(address).filter(|found| found.compile_id == compile_id && found.method != 0)
    }

    pub fn compile_id_address(&self, nmethod: &Nmethod) -> u64 {
        let blob = &self.layout.blob;
        nmethod.address.wrapping_add((blob.compile_id - blob.block_bytes).into())
    }

    fn blob_at(&self, pc: u64) -> Blob {
        let mut blob = Blob::zeroed();
        blob.find(&self.memory, &self.layout, pc);
        blob
    }

    pub fn nmethod_at(&self, pc: u64) -> Option<Nmethod> {
        let blob = self.blob_at(pc);
        (blob.kind == BlobKind::METHOD).then(|| self.nmethod(blob.address))?
    }

    /// The name of the blob of generated code that holds a pc.
    pub fn stub_name(&self, pc: u64) -> Option<String> {
        let blob = self.blob_at(pc);
        (blob.kind != BlobKind::NONE)
            .then(|| self.memory.c_string(blob.pointer(self.layout.blob.name)))?
    }

    /// The methods that are running at a pc, outermost first; empty where the compiler left no
    /// record. A return address needs its call's own record, and any other pc takes the next one.
    pub fn scopes_at(&self, nmethod: &Nmethod, pc: u64, is_return: bool) -> Option<Vec<Scope>> {
        self.scopes_past(nmethod, pc, is_return, &[])
    }

    /// The scopes that C2 wrongly gave to instructions all over this code.
    pub(crate) fn leaked_scopes(&self, nmethod: &Nmethod) -> Vec<u32> {
        let records = self.pc_descs(nmethod).unwrap_or_default();
        leaked_scopes(&Vec::from_iter(records.iter().map(|[_, scope, ..]| *scope)))
    }

    /// An instruction of a `leaked` scope counts as one that has no record, and so takes the next.
    pub(crate) fn scopes_past(
        &self,
        nmethod: &Nmethod,
        pc: u64,
        is_return: bool,
        leaked: &[u32],
    ) -> Option<Vec<Scope>> {
        let offset = i64::try_from(pc.checked_sub(nmethod.code.start)?).ok()?;
        let is_before = |found: i32| i64::from(found) < offset + i64::from(!is_return);
        let pc_desc = |index: u64| nmethod.pc_descs.start.checked_add(index * PC_DESC_BYTES);
        let count = nmethod.pc_descs.end.checked_sub(nmethod.pc_descs.start)? / PC_DESC_BYTES;
        let (mut low, mut high) = (0, count);
        while high - low > PC_DESCS_AT_ONCE {
            let middle = low.midpoint(high);
            if is_before(self.memory.read(pc_desc(middle)?)?) {
                low = middle + 1;
            } else {
                high = middle + 1;
            }
        }
        let high = if leaked.is_empty() { high } else { count.min(high + PC_DESCS_AT_ONCE) };
        let records = self.memory.array::<[i32; 4]>(pc_desc(low)?, (high - low) as usize)?;
        let later = &records[records.partition_point(|[found, ..]| is_before(*found))..];
        let next = later.iter().find(|[_, scope, ..]| !leaked.contains(&(*scope as u32)));
        let Some([found, scope, ..]) = next else { return Some(Vec::new()) };
        let found_pc = nmethod.code.start.wrapping_add(*found as u64);
        let bytes =
            |at: u32| self.memory.up_to(nmethod.scopes.wrapping_add(at.into()), MAX_SCOPE_BYTES);
        let method_at = |slot| self.pointer(nmethod.metadata, slot);
        let scopes = scope_chain(*scope as u32, |at| self.decode_scope(&bytes(at)), method_at)?;
        Some(match is_return && found_pc != pc {
            true => self.leaf_call_scopes(nmethod, pc, (found_pc, scopes)).unwrap_or_default(),
            false => scopes,
        })
    }

    /// Every record of an nmethod: its offset in the code, and its scopes.
    pub fn all_scopes(&self, nmethod: &Nmethod) -> Option<Vec<(u32, Vec<Scope>)>> {
        self.all_scopes_but(nmethod, &[])
    }

    pub(crate) fn all_scopes_but(
        &self,
        nmethod: &Nmethod,
        leaked: &[u32],
    ) -> Option<Vec<(u32, Vec<Scope>)>> {
        let mut records = self.pc_descs(nmethod)?;
        records.retain(|[_, scope, ..]| *scope != 0 && !leaked.contains(scope));
        let last = records.iter().map(|[_, scope, ..]| *scope as usize).max().unwrap_or(0);
        let scopes = self.memory.up_to(nmethod.scopes, last + MAX_SCOPE_BYTES);
        let metadata = Fields(self.memory.up_to(nmethod.metadata, MAX_METADATA_BYTES));
        let scope_at = |offset: u32| self.decode_scope(scopes.get(offset as usize..)?);
        let chain = |[offset, scope, ..]: &[u32; 4]| {
            Some((*offset, scope_chain(*scope, scope_at, |slot| metadata.get(slot))?))
        };
        records.iter().take(MAX_RECORDS).map(chain).collect()
    }

    /// The addresses that have a record, in ascending order.
    pub(super) fn recorded_pcs(&self, nmethod: &Nmethod) -> Option<Vec<u64>> {
        let records = self.pc_descs(nmethod)?.into_iter().filter(|[_, scope, ..]| *scope != 0);
        Some(records.map(|[offset, ..]| nmethod.code.start + u64::from(offset)).collect())
    }

    fn pc_descs(&self, nmethod: &Nmethod) -> Option<Vec<[u32; 4]>> {
        let count = nmethod.pc_descs.end.checked_sub(nmethod.pc_descs.start)? / PC_DESC_BYTES;
        self.memory.array(nmethod.pc_descs.start, count as usize)
    }

    /// Whether its first record is provably no safepoint's: those list every local variable, and
    /// none is at a method's entry but to lock it.
    pub(super) fn records_non_safepoints(&self, nmethod: &Nmethod) -> Option<bool> {
        // The array starts with a sentinel.
        let [_, mut offset]: [u32; 2] = self.field(nmethod.pc_descs.start, PC_DESC_BYTES)?;
        for _ in 0..MAX_INLINE_DEPTH {
            let bytes: [u8; 2 * MAX_SCOPE_BYTES] = self.field(nmethod.scopes, offset.into())?;
            let mut rest = &bytes[..];
            let mut next = || read_unsigned5(&mut rest, self.offsets.unsigned5_excluded);
            let [caller, _method, bci_plus_one, locals, stack, locks] = [(); 6].map(|()| next());
            offset = caller?;
            if offset == 0 {
                let max_locals = self.method_state(nmethod.method)?.max_locals_address;
                let would_show = bci_plus_one? == 0 || self.memory.read::<u16>(max_locals)? > 0;
                return Some(would_show && [locals?, stack?, locks?] == [0; 3]);
            }
        }
        None
    }

    /// The wanted methods that were inlined into the code. `None` if it refers to none at all.
    pub(crate) fn inlined_among(
        &self,
        nmethod: &Nmethod,
        is_wanted: impl Fn(u64) -> bool,
    ) -> Option<Vec<u64>> {
        // The table's length is not exported. A position seldom adds over four methods to it.
        let scopes = nmethod.pc_descs.end.checked_sub(nmethod.pc_descs.start)? / PC_DESC_BYTES;
        let bytes = (8 * (4 * scopes as usize + 16)).min(MAX_METADATA_BYTES);
        let metadata = self.memory.up_to(nmethod.metadata, bytes);
        metadata.as_chunks().0.iter().find(|word| is_wanted(u64::from_le_bytes(**word)))?;
        let chains = self.all_scopes(nmethod)?;
        let methods = chains.iter().flat_map(|(_, chain)| chain).map(|(method, _)| *method);
        let mut inlined = Vec::from_iter(methods.filter(|method| is_wanted(*method)));
        inlined.sort_unstable();
        inlined.dedup();
        Some(inlined)
    }

    /// The offset of the caller's scope, the slot of the method in the metadata, and the bci.
    fn decode_scope(&self, mut bytes: &[u8]) -> Option<(u32, u64, i32)> {
        let mut next = || read_unsigned5(&mut bytes, self.offsets.unsigned5_excluded);
        Some((next()?, 8 * u64::from(next()?.checked_sub(1)?), (next()? as i32).wrapping_sub(1)))
    }
}

/// The scope that begins at `offset` of the debug information, after its callers.
fn scope_chain(
    mut offset: u32,
    scope_at: impl Fn(u32) -> Option<(u32, u64, i32)>,
    method_at: impl Fn(u64) -> Option<u64>,
) -> Option<Vec<Scope>> {
    let mut scopes = Vec::new();
    while offset != 0 {
        let (caller, slot, bci) = scope_at(offset).filter(|_| scopes.len() < MAX_INLINE_DEPTH)?;
        scopes.push((method_at(slot)?, bci));
        offset = caller;
    }
    scopes.reverse();
    Some(scopes)
}
