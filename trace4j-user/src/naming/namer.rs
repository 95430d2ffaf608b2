//! Names the frames and callees of one JVM.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use trace4j_agent::message::PackedScopes;
use trace4j_ebpf::records::{self as kernel, Callee, CalleeKind, Frame, WalkEnd};

use super::agent_code::AgentCode;
use super::live_code::{LiveCode, Seen, tier_of};
use super::native::NativeSymbols;
use super::{Code, CodeSource, JavaMethod, Location, Path, Paths, Scopes, Symbol};
use crate::hotspot::{Hotspot, MethodInfo, Nmethod};
use crate::recording::{FrameKind, StackState, Tier};
use crate::text::UNKNOWN_INLINED;

const MAX_POSITIONS: usize = 32_768;

/// With inlined frames. Half of what a recording may hold.
const MAX_PATH_FRAMES: usize = 16_384;

/// One frame on the stack, with the methods that were inlined into it.
#[derive(Clone)]
struct Position {
    locations: Rc<[Location]>,
    code: Option<Rc<Code>>,
}

/// A frame of a Java method that a window could watch.
#[derive(Clone)]
pub struct PhysicalFrame {
    /// The address of its `Method`.
    pub method: u64,
    pub code: Option<Rc<Code>>,
    pub height_bytes: u32,
}

/// A Java frame of the last whole stack, with the path up to and including it.
struct OuterFrame {
    frame: Frame,
    path: Path,
    depth: usize,
    physical: PhysicalFrame,
}

pub struct NamedStack {
    pub path: Path,
    pub state: StackState,
    /// Innermost first.
    pub java_frames: Vec<PhysicalFrame>,
    pub unnamed_frames: u64,
}

#[derive(Clone)]
pub struct ResolvedCallee {
    pub symbol: Rc<Symbol>,
    pub tier: Tier,
    pub code: Option<Rc<Code>>,
}

pub struct Namer {
    pid: u32,
    live: LiveCode,
    agent: AgentCode,
    positions: FxHashMap<(kernel::FrameKind, u64, u32, u32), Position>,
    /// Root first. The next stack is likely to begin the same way.
    outer_frames: Vec<OuterFrame>,
}

impl Namer {
    pub fn new(pid: u32, jvm: Rc<Hotspot>) -> Self {
        Self {
            pid,
            live: LiveCode::new(pid, jvm),
            agent: AgentCode::default(),
            positions: FxHashMap::default(),
            outer_frames: Vec::new(),
        }
    }

    /// Whether classes have been seen to be unloaded since the last call.
    pub fn take_saw_unloading(&mut self) -> bool {
        std::mem::take(&mut self.live.saw_unloading)
    }

    /// For the end of a file: classes come and go, and a daemon would fill every cache with them.
    pub fn forget_unused(&mut self, file: u32) {
        let is_named = |at: &Location| at.symbol.written.get(file).is_some();
        self.positions.retain(|_, position| position.locations.iter().all(is_named));
        self.outer_frames.clear();
        self.live.forget_unused(file);
        self.agent.forget_unloaded(&self.live.jvm.memory);
    }

    pub fn method(&mut self, address: u64, paths: &mut Paths) -> Option<Rc<JavaMethod>> {
        self.live.method(address, Seen::Now, paths)
    }

    /// The code that new calls of a method enter.
    pub fn current_code(&mut self, nmethod: u64, paths: &mut Paths) -> Option<Rc<Code>> {
        let nmethod = self.live.jvm.nmethod(nmethod).filter(|nmethod| nmethod.in_use)?;
        self.live.code(nmethod.address, nmethod.compile_id, paths)
    }

    /// `frames` are innermost first.
    pub fn stack(
        &mut self,
        frames: &[Frame],
        end: WalkEnd,
        paths: &mut Paths,
        native: &mut NativeSymbols,
    ) -> NamedStack {
        let mut state = match end {
            WalkEnd::WHOLE => StackState::Whole,
            WalkEnd::NOT_JAVA => StackState::NotJava,
            WalkEnd::TOO_DEEP => StackState::Truncated,
            WalkEnd::IN_HEAP => StackState::VirtualThread,
            _ => StackState::Broken,
        };
        let pairs = frames.iter().rev().zip(&self.outer_frames);
        let reused = pairs.take_while(|(frame, known)| **frame == known.frame).count();
        self.outer_frames.truncate(if state == StackState::Whole { reused } else { 0 });
        let outer_depth = self.outer_frames.last().map_or(0, |known| known.depth);
        let new_frames = &frames[..frames.len() - self.outer_frames.len()];
        let (mut inner, mut depth, mut unnamed_frames) =
            (Vec::with_capacity(new_frames.len()), outer_depth, 0);
        for frame in new_frames {
            if depth >= MAX_PATH_FRAMES {
                state = StackState::Truncated;
                break;
            }
            let (locations, physical) = self.frame(frame, paths, native).unwrap_or_else(|| {
                (unnamed_frames, state) = (unnamed_frames + 1, StackState::Broken);
                (Rc::new([paths.location("[unnamed]", FrameKind::Marker)]), None)
            });
            depth += locations.len();
            inner.push((frame, locations, physical));
        }
        if state != StackState::Whole && outer_depth != 0 {
            // Its path begins with a marker, and so shares nothing with a whole one.
            self.outer_frames.clear();
            return self.stack(frames, end, paths, native);
        }
        let mut locations = inner.iter().flat_map(|(_, locations, _)| locations.iter());
        let has_java = outer_depth != 0 || locations.any(|at| at.kind.tier().is_some());
        if state == StackState::Whole && !has_java && !frames.is_empty() {
            state = StackState::NotJava;
        }
        let marker = match state {
            StackState::Whole | StackState::NotJava => None,
            StackState::Truncated => Some("[truncated]"),
            StackState::VirtualThread => Some("[virtual thread]"),
            StackState::Broken => Some("[broken stack]"),
        };
        let mut path = match marker.map(|name| paths.location(name, FrameKind::Marker)) {
            Some(marker) => paths.child(None, &marker),
            None => self.outer_frames.last().and_then(|known| known.path.clone()),
        };
        let mut java_frames = Vec::with_capacity(frames.len());
        java_frames.extend(inner.iter().filter_map(|(.., physical)| physical.clone()));
        java_frames.extend(self.outer_frames.iter().rev().map(|known| known.physical.clone()));
        let (mut is_kept, mut depth) = (state == StackState::Whole, outer_depth);
        for (frame, locations, physical) in inner.into_iter().rev() {
            path = locations.iter().fold(path, |path, location| paths.child(path, location));
            depth += locations.len();
            // Stubs and libraries may get better names later.
            is_kept &= physical.is_some();
            if let Some(physical) = physical.filter(|_| is_kept) {
                let path = path.clone();
                self.outer_frames.push(OuterFrame { frame: *frame, path, depth, physical });
            }
        }
        NamedStack { path, state, java_frames, unnamed_frames }
    }

    /// Its locations, outermost first.
    fn frame(
        &mut self,
        frame: &Frame,
        paths: &mut Paths,
        native: &mut NativeSymbols,
    ) -> Option<(Rc<[Location]>, Option<PhysicalFrame>)> {
        let physical =
            |method, code| PhysicalFrame { method, code, height_bytes: frame.height_bytes };
        if frame.kind == kernel::FrameKind::INTERPRETED {
            let method = self.live.method(frame.target, Seen::WithId(frame.id), paths)?;
            let kind = FrameKind::Java(method.tier(Tier::Interpreted));
            let location = method.location(frame.offset as i32, kind);
            return Some((Rc::new([location]), Some(physical(frame.target, None))));
        }
        let Position { locations, code } = self.position(frame, paths, native)?;
        Some((locations, code.map(|code| physical(code.nmethod.method, Some(code)))))
    }

    fn position(
        &mut self,
        frame: &Frame,
        paths: &mut Paths,
        native: &mut NativeSymbols,
    ) -> Option<Position> {
        // The agent's name for a stub is the better one, but may come after the first sample.
        let id = match frame.kind {
            kernel::FrameKind::STUB => self.agent.stub_name(frame.target).is_some().into(),
            _ => frame.id,
        };
        let key = (frame.kind, frame.target, id, frame.offset);
        if let Some(position) = self.positions.get(&key) {
            return Some(position.clone());
        }
        let plain = |location| Position { locations: Rc::new([location]), code: None };
        let position = match frame.kind {
            kernel::FrameKind::LIBRARY => {
                let Some(name) = native.name(self.pid, frame.target) else {
                    // Not remembered: the library may yet be read.
                    return Some(plain(paths.location("[library not read]", FrameKind::Library)));
                };
                plain(paths.location(name, FrameKind::Library))
            }
            kernel::FrameKind::STUB => {
                let name = self.agent.stub_name(frame.target).map(String::from);
                let name = name.or_else(|| self.live.jvm.stub_name(frame.target));
                plain(paths.location(name.unwrap_or_else(|| "[stub]".into()), FrameKind::Stub))
            }
            _ => {
                let sources: [&mut dyn CodeSource; 2] = [&mut self.live, &mut self.agent];
                let scopes = sources.into_iter().find_map(|source| source.scopes(frame, paths))?;
                let mut locations = locations(&scopes);
                let code = self.live.code(frame.target, frame.id, paths);
                if scopes.is_unrecorded
                    && code.as_ref().is_none_or(|code| code.has_inlined(&self.live.jvm))
                {
                    locations.push(paths.location(UNKNOWN_INLINED, FrameKind::Marker));
                }
                Position { locations: locations.into(), code }
            }
        };
        if self.positions.len() >= MAX_POSITIONS {
            self.positions.clear();
        }
        self.positions.insert(key, position.clone());
        Some(position)
    }

    /// The method that a call through a watched slot really ran, where that can be proven. Its
    /// `receiver_class` must have been through [`Hotspot::class_of`].
    pub fn callee(&mut self, callee: &Callee, paths: &mut Paths) -> Option<ResolvedCallee> {
        let jvm = self.live.jvm.clone();
        let code = match callee.kind {
            CalleeKind::INTERPRETED => {
                let method = self.live.method(callee.target, Seen::WithId(callee.id), paths)?;
                let tier = method.tier(Tier::Interpreted);
                return Some(ResolvedCallee { symbol: method.symbol.clone(), tier, code: None });
            }
            CalleeKind::ADAPTED => {
                self.current_code(jvm.method_state(callee.target)?.code, paths)?
            }
            CalleeKind::DISPATCHED => {
                let method =
                    jvm.dispatch(callee.target, callee.inline_cache, callee.receiver_class)?;
                self.current_code(jvm.method_state(method)?.code, paths)?
            }
            CalleeKind::COMPILED => {
                let code = self.live.code(callee.target, callee.id, paths)?;
                let pc = callee.target.wrapping_add(callee.offset.into());
                let checked = pc == code.nmethod.entry && pc != code.nmethod.verified_entry;
                let runs = match checked {
                    true => jvm.inline_cache_hit(callee.inline_cache, callee.receiver_class)?,
                    false => pc == code.nmethod.verified_entry,
                };
                runs.then_some(code)?
            }
            _ => return None,
        };
        // A method handle's linker has no frame: it jumps on to a method that cannot be told.
        let symbol = code.method.symbol.clone();
        (code.nmethod.frame_bytes != 0).then_some(ResolvedCallee {
            symbol,
            tier: code.tier,
            code: Some(code),
        })
    }

    /// The source of each run of instructions, as [`crate::recording::CodeBody::sources`] has it.
    pub fn sources(&mut self, code: &Code, paths: &mut Paths) -> Option<Vec<(u32, Path)>> {
        let jvm = self.live.jvm.clone();
        let mut sources: Vec<(u32, Path)> = Vec::new();
        let mut start = code.nmethod.code.start;
        for (offset_bytes, chain) in jvm.all_scopes_but(&code.nmethod, code.leaked_scopes(&jvm))? {
            let end = code.nmethod.code.start + u64::from(offset_bytes);
            let gap = std::mem::replace(&mut start, end)..end;
            let around = jvm.scopes_in_gap(&code.nmethod, gap, code.short_loops(&jvm));
            let is_unrecorded = around.is_some();
            let chain = around.unwrap_or(chain);
            let scopes = self.live.name_scopes(code, &chain, paths)?;
            let scopes = Scopes { is_unrecorded, ..scopes };
            let path = locations(&scopes).iter().fold(None, |path, at| paths.child(path, at));
            let node = |path: &Path| path.as_ref().map(Rc::as_ptr);
            sources.pop_if(|(_, previous)| node(previous) == node(&path));
            sources.push((offset_bytes, path));
        }
        jvm.nmethod_with_id(code.nmethod.address, code.nmethod.compile_id).map(|_| sources)
    }

    pub fn agent_method(&mut self, id: u64, info: &MethodInfo) {
        self.agent.add_method(id, info);
    }

    pub fn agent_stub(&mut self, address: u64, size_bytes: u32, name: String) {
        self.agent.add_stub(address, size_bytes, name);
    }

    pub fn agent_unloaded(&mut self, address: u64, now_ns: u64) {
        self.agent.unload(address, now_ns);
    }

    /// Files code that the agent announced, if it is still there to give its compile id.
    pub fn agent_loaded(
        &mut self,
        address: u64,
        method: u64,
        scopes: PackedScopes,
    ) -> Option<Nmethod> {
        let nmethod =
            self.live.jvm.nmethod_at(address).filter(|found| found.code.start == address)?;
        self.agent.add_code(&nmethod, tier_of(&nmethod), method, scopes);
        Some(nmethod)
    }

    pub fn agent_symbol(&self, id: u64, paths: &mut Paths) -> Option<Rc<Symbol>> {
        Some(self.agent.method(id, paths)?.symbol.clone())
    }

    /// A frame of a stack that the agent took. JVMTI tells no tier, so it passes for interpreted.
    pub(crate) fn agent_location(
        &mut self,
        id: u64,
        bci: i32,
        paths: &mut Paths,
    ) -> Option<Location> {
        let told = self.agent.method(id, paths);
        // Only the JVM's memory tells a class's lambdas apart, and where the class came from.
        let name = told.as_ref().map(|it| &it.symbol.method.name);
        let is_enough = name.is_some_and(|it| !it.contains("$$Lambda") && !paths.origins.lacks(it));
        let address = if is_enough { None } else { self.live.jvm.memory.pointer(id) };
        let method = address.and_then(|address| self.method(address, paths)).or(told)?;
        Some(method.location(bci, FrameKind::Java(method.tier(Tier::Interpreted))))
    }

    pub fn code(&mut self, nmethod: &Nmethod, paths: &mut Paths) -> Option<Rc<Code>> {
        self.live.code(nmethod.address, nmethod.compile_id, paths)
    }
}

/// Outermost first.
fn locations(scopes: &Scopes) -> Vec<Location> {
    let location = |(depth, (method, bci)): (usize, &(Rc<JavaMethod>, i32))| {
        let kind =
            if depth == 0 { FrameKind::Java(scopes.tier) } else { FrameKind::Inlined(scopes.tier) };
        method.location(*bci, kind)
    };
    let mut locations = Vec::from_iter(scopes.methods.iter().enumerate().map(location));
    if let Some(innermost) = locations.last_mut().filter(|_| scopes.is_unrecorded) {
        innermost.line = 0;
    }
    locations
}
