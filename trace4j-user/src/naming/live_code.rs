//! Methods and compiled code as the JVM's memory has them now.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use trace4j_ebpf::records::{Frame, FrameKind};

use super::{CodeSource, JavaMethod, Paths, Scopes, Written};
use crate::hotspot::{Exits, Heap, Hotspot, Nmethod};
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
    short_loops: OnceCell<Vec<Range<u64>>>,
    has_inlined: OnceCell<bool>,
    leaked_scopes: OnceCell<Vec<u32>>,
}

impl Code {
    pub fn note_sample(&self, pc: u64) {
        let mut pcs = self.recent_pcs.borrow_mut();
        pcs.truncate(RECENT_PCS - 1);
        pcs.push_front(pc);
    }

    pub(crate) fn short_loops(&self, jvm: &Hotspot) -> &[Range<u64>] {
        self.short_loops.get_or_init(|| jvm.short_loops(&self.nmethod).unwrap_or_default())
    }

    pub fn exits(&self, jvm: &Hotspot) -> Option<&Exits> {
        self.exits.get_or_init(|| jvm.exits(&self.nmethod)).as_ref()
    }

    pub(super) fn leaked_scopes(&self, jvm: &Hotspot) -> &[u32] {
        match self.tier {
            Tier::C2 => self.leaked_scopes.get_or_init(|| jvm.leaked_scopes(&self.nmethod)),
            _ => &[],
        }
    }

    pub(super) fn has_inlined(&self, jvm: &Hotspot) -> bool {
        *self.has_inlined.get_or_init(|| {
            let records = jvm.all_scopes(&self.nmethod);
            records.is_none_or(|records| records.iter().any(|(_, chain)| chain.len() > 1))
        })
    }
}

/// When a `Method` was at an address. Another may have the address before and after.
#[derive(Clone, Copy)]
pub(super) enum Seen {
    /// When the kernel saw this id there.
    WithId(u32),
    /// While the code with this compile id refers to it.
    InCode(u32),
    Now,
}

struct KnownMethod {
    method: Rc<JavaMethod>,
    /// The compiled code for which it was last seen to be this method.
    checked_for: Option<u32>,
}

pub(super) struct LiveCode {
    pub jvm: Rc<Hotspot>,
    pid: u32,
    heap: Heap,
    methods: FxHashMap<u64, KnownMethod>,
    method_bytes: usize,
    /// A method has taken the place of a known one.
    pub saw_unloading: bool,
    codes: FxHashMap<u32, Rc<Code>>,
}

pub(super) fn tier_of(nmethod: &Nmethod) -> Tier {
    match nmethod.level {
        0 => Tier::Native,
        1..=3 => Tier::C1,
        _ => Tier::C2,
    }
}

impl LiveCode {
    pub fn new(pid: u32, jvm: Rc<Hotspot>) -> Self {
        Self {
            pid,
            heap: Heap::new(jvm.clone()),
            jvm,
            methods: FxHashMap::default(),
            method_bytes: 0,
            saw_unloading: false,
            codes: FxHashMap::default(),
        }
    }

    pub fn method(
        &mut self,
        address: u64,
        seen: Seen,
        paths: &mut Paths,
    ) -> Option<Rc<JavaMethod>> {
        let (id, checked_for) = match seen {
            Seen::WithId(id) => (Some(id), None),
            Seen::InCode(compile_id) => (None, Some(compile_id)),
            Seen::Now => (None, None),
        };
        if let Some(known) = self.methods.get_mut(&address) {
            let is_there = |state| self.jvm.method_id(&state) == known.method.id;
            let is_same = match id {
                Some(id) => id == known.method.id,
                None if checked_for.is_some() && known.checked_for == checked_for => true,
                None => {
                    let stalls = self.jvm.memory.stalls();
                    // Where nothing can be read now, the last method stands. But code may refer
                    // to a later one, which came and went unseen.
                    let state = self.jvm.method_state(address);
                    let is_same = state.map_or(checked_for.is_none(), is_there);
                    (self.jvm.memory.stalls() == stalls).then_some(is_same)?
                }
            };
            if is_same {
                known.checked_for = checked_for.or(known.checked_for);
                return Some(known.method.clone());
            }
            self.saw_unloading = true;
        }
        let state = self.jvm.method_state(address)?;
        let info = self.jvm.method_info(&state)?;
        // Read after the name, so that it also validates the name.
        let id =
            Some(self.jvm.method_id(&state)).filter(|found| id.is_none_or(|id| id == *found))?;
        let text_bytes = info.class.len() + info.name.len() + info.descriptor.len();
        self.method_bytes += METHOD_ENTRY_BYTES + text_bytes + size_of_val(&info.lines[..]);
        let method = JavaMethod::new(info, id, paths);
        let name = &method.symbol.method.name;
        if paths.origins.lacks(name)
            && let Some(class) = self.jvm.method_holder(state.const_method)
            && let Some(path) = self.heap.origin(class)
        {
            paths.origins.add(name, self.pid, &path);
        }
        if self.method_bytes >= MAX_METHOD_BYTES {
            self.method_bytes = 0;
            self.methods.clear();
        }
        let known = KnownMethod { method: method.clone(), checked_for };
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
            method: self.method(nmethod.method, Seen::InCode(compile_id), paths)?,
            tier: tier_of(&nmethod),
            nmethod,
            recent_pcs: RefCell::default(),
            compilation_written: Written::default(),
            samples_written: Written::default(),
            exits: OnceCell::new(),
            short_loops: OnceCell::new(),
            has_inlined: OnceCell::new(),
            leaked_scopes: OnceCell::new(),
        });
        // The method counts only if the code was not freed while it was read.
        self.jvm.nmethod_with_id(address, compile_id)?;
        if self.codes.len() >= MAX_CODES {
            self.codes.clear();
        }
        self.codes.insert(compile_id, code.clone());
        Some(code)
    }

    /// Keeps what `file` names, and what is in use.
    pub fn forget_unused(&mut self, file: u32) {
        let is_named = |method: &JavaMethod| method.symbol.written.get(file).is_some();
        self.codes.retain(|_, code| is_named(&code.method) || Rc::strong_count(code) > 1);
        let before = self.methods.len().max(1);
        self.methods.retain(|_, it| is_named(&it.method) || Rc::strong_count(&it.method) > 1);
        self.method_bytes = self.method_bytes * self.methods.len() / before;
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
            methods
                .push((self.method(*method, Seen::InCode(code.nmethod.compile_id), paths)?, *bci));
        }
        Some(Scopes { tier: code.tier, methods, is_unrecorded: false })
    }
}

impl CodeSource for LiveCode {
    fn scopes(&mut self, frame: &Frame, paths: &mut Paths) -> Option<Scopes> {
        let code = self.code(frame.target, frame.id, paths)?;
        let pc = frame.target.wrapping_add(frame.offset.into());
        let is_return = frame.kind == FrameKind::COMPILED;
        let leaked = if is_return { &[] } else { code.leaked_scopes(&self.jvm) };
        let around_loop = (!is_return).then(|| self.jvm.scopes_around_loop(&code.nmethod, pc));
        let (chain, is_in_loop) = match around_loop.flatten() {
            Some(chain) => (chain, true),
            None => (self.jvm.scopes_past(&code.nmethod, pc, is_return, leaked)?, false),
        };
        let mut scopes = self.name_scopes(&code, &chain, paths)?;
        scopes.is_unrecorded = is_in_loop || is_return && chain.is_empty();
        // What was read counts only if the code was not freed meanwhile.
        self.jvm.nmethod_with_id(frame.target, frame.id).map(|_| scopes)
    }
}
