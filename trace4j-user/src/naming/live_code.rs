//! Methods and compiled code as the JVM's memory has them now.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::rc::Rc;

use rustc_hash::{FxBuildHasher, FxHashMap};
use trace4j_ebpf::records::{Frame, FrameKind};

use super::{CodeSource, JavaMethod, Paths, Scopes, Written};
use crate::hotspot::{Exits, Hotspot, Nmethod};
use crate::recording::Tier;

const MAX_METHOD_BYTES: usize = 6 << 20;
const METHOD_ENTRY_BYTES: usize = 200;
const MAX_CODES: usize = 8_192;
const RECENT_PCS: usize = 32;

/// One compiled version of a method.
pub struct Code {
    pub nmethod: Nmethod,
    pub method: Rc<JavaMethod>,
    pub tier: Tier,
    /// Where the latest samples found threads in it.
    pub recent_pcs: RefCell<VecDeque<u64>>,
    pub compilation_written: Written<()>,
    pub samples_written: Written<u32>,
    exits: OnceCell<Option<Exits>>,
}

impl Code {
    pub fn note_sample(&self, pc: u64) {
        let mut pcs = self.recent_pcs.borrow_mut();
        pcs.truncate(RECENT_PCS - 1);
        pcs.push_front(pc);
    }

    pub fn exits(&self, jvm: &Hotspot) -> Option<&Exits> {
        self.exits.get_or_init(|| jvm.exits(&self.nmethod)).as_ref()
    }
}

struct KnownMethod {
    method: Rc<JavaMethod>,
    const_method: u64,
    name_hash: u64,
    /// The count of collections when it was last seen to be this method.
    checked_at: Option<u32>,
}

pub(super) struct LiveCode {
    pub jvm: Rc<Hotspot>,
    methods: FxHashMap<u64, KnownMethod>,
    method_bytes: usize,
    codes: FxHashMap<u32, Rc<Code>>,
    /// The count before the last: a record is older than the count that is read after it.
    collections: [Option<u32>; 2],
}

pub(super) fn tier_of(nmethod: &Nmethod) -> Tier {
    match nmethod.level {
        0 => Tier::Native,
        1..=3 => Tier::C1,
        _ => Tier::C2,
    }
}

impl LiveCode {
    pub fn new(jvm: Rc<Hotspot>) -> Self {
        let collections = [jvm.collections(); 2];
        Self {
            jvm,
            methods: FxHashMap::default(),
            method_bytes: 0,
            codes: FxHashMap::default(),
            collections,
        }
    }

    pub fn refresh(&mut self) {
        self.collections = [self.collections[1], self.jvm.collections().or(self.collections[1])];
    }

    /// `id` is the low half of its `ConstMethod`, if the kernel saw that. After a collection
    /// another method may have the same addresses, so a known name is checked again.
    pub fn method(
        &mut self,
        address: u64,
        id: Option<u32>,
        paths: &mut Paths,
    ) -> Option<Rc<JavaMethod>> {
        let [settled, latest] = self.collections;
        if let Some(known) = self.methods.get_mut(&address)
            && id.is_none_or(|id| id == known.const_method as u32)
        {
            let still_there = known.checked_at == latest
                || self.jvm.method_state(address).is_none_or(|state| {
                    let name = self.jvm.method_name(state.const_method);
                    name.is_some_and(|name| FxBuildHasher.hash_one(name) == known.name_hash)
                        && state.const_method == known.const_method
                });
            if still_there {
                known.checked_at = if known.checked_at == latest { latest } else { settled };
                return Some(known.method.clone());
            }
        }
        let state = self.jvm.method_state(address)?;
        if id.is_some_and(|id| id != state.const_method as u32) {
            return None;
        }
        let info = self.jvm.method_info(&state)?;
        let name_hash = FxBuildHasher.hash_one((&info.class, &info.name));
        let text_bytes = info.class.len() + info.name.len() + info.descriptor.len();
        self.method_bytes += METHOD_ENTRY_BYTES + text_bytes + size_of_val(&info.lines[..]);
        let method = JavaMethod::new(info, paths);
        if self.method_bytes >= MAX_METHOD_BYTES {
            self.method_bytes = 0;
            self.methods.clear();
        }
        let const_method = state.const_method;
        let known =
            KnownMethod { method: method.clone(), const_method, name_hash, checked_at: settled };
        self.methods.insert(address, known);
        Some(method)
    }

    /// Compile ids are never reused, unlike addresses.
    pub fn code(&mut self, address: u64, compile_id: u32, paths: &mut Paths) -> Option<Rc<Code>> {
        if let Some(code) =
            self.codes.get(&compile_id).filter(|code| code.nmethod.address == address)
        {
            return Some(code.clone());
        }
        let nmethod = self.jvm.nmethod_with_id(address, compile_id)?;
        let code = Rc::new(Code {
            method: self.method(nmethod.method, None, paths)?,
            tier: tier_of(&nmethod),
            nmethod,
            recent_pcs: RefCell::default(),
            compilation_written: Written::default(),
            samples_written: Written::default(),
            exits: OnceCell::new(),
        });
        if self.codes.len() >= MAX_CODES {
            self.codes.clear();
        }
        self.codes.insert(compile_id, code.clone());
        Some(code)
    }

    /// Names a chain of scopes; an empty one stands for the compiled method alone.
    pub fn name_scopes(
        &mut self,
        code: &Code,
        chain: &[(u64, i32)],
        paths: &mut Paths,
    ) -> Option<Scopes> {
        let mut methods = vec![(code.method.clone(), chain.first().map_or(0, |(_, bci)| *bci))];
        for (method, bci) in chain.iter().skip(1) {
            methods.push((self.method(*method, None, paths)?, *bci));
        }
        Some(Scopes { tier: code.tier, methods })
    }
}

impl CodeSource for LiveCode {
    fn scopes(&mut self, frame: &Frame, paths: &mut Paths) -> Option<Scopes> {
        let code = self.code(frame.target, frame.id, paths)?;
        let pc = frame.target.wrapping_add(frame.offset.into());
        let chain = self.jvm.scopes_at(&code.nmethod, pc, frame.kind == FrameKind::COMPILED)?;
        let scopes = self.name_scopes(&code, &chain, paths)?;
        // What was read counts only if the code was not freed meanwhile.
        self.jvm.nmethod_with_id(frame.target, frame.id).map(|_| scopes)
    }
}
