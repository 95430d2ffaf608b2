//! The code map that the agent streams.
//!
//! Addresses are reused, so each piece of code is filed under its compile id, which the kernel
//! records with every frame. Unloaded code is kept until all records of it must have been read.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use rustc_hash::FxHashMap;
use trace4j_agent::message::PackedScopes;
use trace4j_ebpf::records::{Frame, FrameKind};

use super::{CodeSource, JavaMethod, Paths, Scopes};
use crate::hotspot::{Memory, MethodInfo, Nmethod};
use crate::recording::Tier;

/// Past these the oldest code is forgotten, and is named from the JVM's memory alone.
const MAX_CODE_BYTES: usize = 3 << 20;
const MAX_METHOD_BYTES: usize = 4 << 20;
const ENTRY_BYTES: usize = 128;
const MAX_STUBS: usize = 8_192;

const KEEP_UNLOADED_NS: u64 = 2_000_000_000;

struct Loaded {
    address: u64,
    method: u64,
    tier: Tier,
    scopes: PackedScopes,
}

#[derive(Default)]
pub(super) struct AgentCode {
    /// Packed, since few of them are ever needed.
    methods: FxHashMap<u64, Box<[u8]>>,
    method_bytes: usize,
    methods_after_sweep: usize,
    codes: BTreeMap<u32, Loaded>,
    code_bytes: usize,
    compile_ids: FxHashMap<u64, u32>,
    unloaded: VecDeque<(u64, u32)>,
    /// By start: the end and the name.
    stubs: BTreeMap<u64, (u64, String)>,
}

impl AgentCode {
    pub fn add_method(&mut self, id: u64, info: &MethodInfo) {
        let Ok(packed) = postcard::to_stdvec(info) else { return };
        self.method_bytes += packed.len() + ENTRY_BYTES / 4;
        if self.method_bytes > MAX_METHOD_BYTES {
            self.methods.clear();
            self.method_bytes = packed.len();
        }
        self.methods.insert(id, packed.into());
    }

    /// The agent announces a method only once, so only those of unloaded classes can go. An id is
    /// the address of a pointer that HotSpot then clears.
    pub fn forget_unloaded(&mut self, memory: &Memory) {
        // Each takes a read, so it waits until a quarter are new.
        if self.methods.len().abs_diff(self.methods_after_sweep) > self.methods_after_sweep / 4 {
            self.methods.retain(|id, _| memory.read(*id) != Some(0u64));
            self.method_bytes = self.methods.values().map(|it| it.len() + ENTRY_BYTES / 4).sum();
            self.methods_after_sweep = self.methods.len();
        }
    }

    pub fn method(&self, id: u64, paths: &mut Paths) -> Option<Rc<JavaMethod>> {
        Some(JavaMethod::new(postcard::from_bytes(self.methods.get(&id)?).ok()?, 0, paths))
    }

    pub fn add_code(&mut self, nmethod: &Nmethod, tier: Tier, method: u64, scopes: PackedScopes) {
        self.remove(nmethod.compile_id);
        self.code_bytes += scopes.len_bytes() + ENTRY_BYTES;
        self.compile_ids.insert(nmethod.code.start, nmethod.compile_id);
        self.codes.insert(
            nmethod.compile_id,
            Loaded { address: nmethod.code.start, method, tier, scopes },
        );
        while self.code_bytes > MAX_CODE_BYTES
            && let Some((&oldest, _)) = self.codes.first_key_value()
        {
            self.remove(oldest);
        }
    }

    pub fn unload(&mut self, address: u64, now_ns: u64) {
        self.unloaded.extend(self.compile_ids.remove(&address).map(|id| (now_ns, id)));
        while let Some((_, id)) =
            self.unloaded.pop_front_if(|(at_ns, _)| *at_ns + KEEP_UNLOADED_NS < now_ns)
        {
            self.remove(id);
        }
    }

    fn remove(&mut self, compile_id: u32) {
        let Some(code) = self.codes.remove(&compile_id) else { return };
        self.code_bytes -= code.scopes.len_bytes() + ENTRY_BYTES;
        if self.compile_ids.get(&code.address) == Some(&compile_id) {
            self.compile_ids.remove(&code.address);
        }
    }

    pub fn add_stub(&mut self, address: u64, size_bytes: u32, mut name: String) {
        if self.stubs.len() < MAX_STUBS {
            name.truncate(name.floor_char_boundary(ENTRY_BYTES));
            self.stubs.insert(address, (address.saturating_add(size_bytes.into()), name));
        }
    }

    /// Finer than the name of the blob, which holds many stubs.
    pub fn stub_name(&self, pc: u64) -> Option<&str> {
        let (_, (end, name)) = self.stubs.range(..=pc).next_back()?;
        (pc < *end).then_some(name)
    }
}

impl CodeSource for AgentCode {
    fn scopes(&mut self, frame: &Frame, paths: &mut Paths) -> Option<Scopes> {
        let code = self.codes.get(&frame.id)?;
        let pc = frame.target.checked_add(frame.offset.into())?;
        let offset = u32::try_from(pc.checked_sub(code.address)?).ok()?;
        let mut chain = code.scopes.at(offset, frame.kind == FrameKind::COMPILED);
        if chain.is_empty() {
            chain.push((code.method, 0));
        }
        let methods = chain.into_iter().map(|(id, bci)| Some((self.method(id, paths)?, bci)));
        let methods = methods.collect::<Option<_>>()?;
        Some(Scopes { tier: code.tier, methods, is_unrecorded: false })
    }
}
