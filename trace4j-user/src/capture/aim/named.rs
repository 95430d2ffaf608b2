//! Follows the methods that the user named through loading, compilation and inlining, and plans
//! windows on them.

use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use trace4j_ebpf::window::{MAX_WATCHES, Role, SLOT_WATCH_OFFSET, Status, Stop};

use super::Sources;
use super::descent::{Descent, MAX_CALLEES, MAX_INNER_TRAPS, parks};
use super::inlining::Inlining;
use super::matcher::Matcher;
use super::plan::{Aim, WindowPlan};
use crate::capture::Options;
use crate::capture::losses::{self, Losses};
use crate::capture::schedule::Order;
use crate::capture::threads::Watchable;
use crate::hotspot::{Hotspot, MethodState};
use crate::naming::{Code, JavaMethod, Path, PhysicalFrame};
use crate::recording::{Flags, WindowKind};

const MAX_TARGETS: usize = 4096;
const TARGETS_PER_REFRESH: usize = 64;

/// An inlined target that has had no call of its own for this long is timed through its hosts.
const SILENCE_NS: u64 = 1_000_000_000;

const MAX_INLINING_WARNINGS: usize = 20;

const SAMPLES_BEFORE_SLOTS_EXPIRE: u32 = 100;

/// After so many calls in a row at one slot, the others are taken to be out of use.
const CALLS_AT_SOLE_SLOT: u32 = 32;

/// How often a target is checked for having been redefined.
const HOLDER_CHECK_NS: u64 = 1_000_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Named,
    /// A named method was inlined into it.
    Host,
    /// It was seen below one of the others.
    Callee,
}

struct Target {
    method: Rc<JavaMethod>,
    state: MethodState,
    code: Option<Rc<Code>>,
    /// When a window last timed it, or else when it was found.
    timed_ns: u64,
    origin: Origin,
    holder_checked_ns: u64,
    /// A virtual thread has unmounted during a call of this method.
    unmounts: bool,
}

/// One target on one thread.
#[derive(Default)]
struct History {
    /// The slots that its calls returned through, latest first, in the code with `compile_id`.
    slots: Vec<u64>,
    compile_id: u32,
    /// Windows on the slots alone trapped mostly on incidental calls of other methods.
    slots_are_crowded: bool,
}

impl History {
    fn slots_in(&self, code: Option<&Rc<Code>>) -> &[u64] {
        let is_same = code.is_some_and(|code| code.nmethod.compile_id == self.compile_id);
        if is_same { &self.slots } else { &[] }
    }

    fn note_slot(&mut self, slot: u64, compile_id: u32) {
        if std::mem::replace(&mut self.compile_id, compile_id) != compile_id {
            self.slots.clear();
        }
        self.slots.retain(|known| *known != slot);
        self.slots.truncate(MAX_WATCHES);
        self.slots.insert(0, slot);
    }
}

pub struct Named {
    matcher: Matcher,
    targets: FxHashMap<u64, Target>,
    /// The targets that have run, or all if none is known to have; ascending.
    active: Vec<u64>,
    refreshed: usize,
    histories: FxHashMap<u32, FxHashMap<u64, History>>,
    inlining: Inlining,
    /// The inlined targets that the user has been told of, each with the host that is timed
    /// instead, or 0.
    told: FxHashSet<(u64, u64)>,
    has_hit_limit: bool,
    nests: bool,
    descent: Option<Descent>,
    has_told_of_callees: bool,
    has_hit_callee_limit: bool,
}

impl Named {
    pub fn new(options: &Options) -> Self {
        Self {
            matcher: Matcher::new(&options.methods),
            targets: FxHashMap::default(),
            active: Vec::new(),
            refreshed: 0,
            histories: FxHashMap::default(),
            inlining: Inlining::default(),
            told: FxHashSet::default(),
            has_hit_limit: false,
            nests: options.depth.is_some_and(|depth| depth > 1),
            descent: Descent::new(options.depth),
            has_told_of_callees: false,
            has_hit_callee_limit: false,
        }
    }

    /// Finds new targets, and follows the known ones. Returns what the user should know.
    pub fn refresh(
        &mut self,
        (jvm, namer, paths): Sources<'_>,
        losses: &mut Losses,
        now_ns: u64,
    ) -> Vec<String> {
        let full_name = |address| {
            let method = namer.method(address, paths)?.symbol.method.clone();
            Some((method.name, method.descriptor))
        };
        let mut is_over_limit = false;
        let matches = if self.has_hit_limit && self.targets.len() >= MAX_TARGETS {
            losses.add(losses::CLASSES_UNSEARCHED, self.matcher.skip_new_classes(jvm) as u64);
            Vec::new()
        } else {
            self.matcher.new_matches(jvm, full_name)
        };
        for address in matches {
            if self.targets.len() >= MAX_TARGETS {
                losses.add(losses::TOO_MANY_TARGETS, 1);
                is_over_limit = true;
            } else if self.add_target(address, Origin::Named, (jvm, namer, paths), now_ns).is_some()
            {
                self.inlining.rescan();
            }
        }
        self.refreshed = (self.refreshed + TARGETS_PER_REFRESH) % self.targets.len().max(1);
        let due = self.targets.keys().cycle().skip(self.refreshed);
        let due: Vec<u64> =
            due.take(TARGETS_PER_REFRESH.min(self.targets.len())).copied().collect();
        for address in due {
            self.refresh_target(address, (jvm, namer, paths));
            self.follow_redefinition(address, jvm, now_ns);
        }
        let mut warnings = self.follow_inlining((jvm, namer, paths), now_ns);
        warnings.extend(self.descend((jvm, namer, paths), now_ns));
        if is_over_limit && !std::mem::replace(&mut self.has_hit_limit, true) {
            warnings.push(format!(
                "warning: --method matches over {MAX_TARGETS} methods, and the rest go unwatched; \
                 narrow the pattern"
            ));
        }
        let any_has_run = self.targets.values().any(|target| target.state.has_run);
        let is_active =
            |it: &Target| it.state.has_run || !any_has_run || it.origin == Origin::Callee;
        let active = self.targets.iter().filter(|(_, it)| is_active(it));
        self.active = active.map(|(address, _)| *address).collect();
        self.active.sort_unstable();
        warnings
    }

    fn add_target(
        &mut self,
        address: u64,
        origin: Origin,
        (jvm, namer, paths): Sources<'_>,
        now_ns: u64,
    ) -> Option<()> {
        let state = jvm.method_state(address).filter(|state| !state.is_abstract)?;
        let (method, code) = (namer.method(address, paths)?, namer.current_code(state.code, paths));
        let name = &method.symbol.method;
        match (origin, &mut self.descent) {
            (Origin::Callee, _) if parks(&name.name) => return None,
            (Origin::Named | Origin::Host, Some(descent)) => descent.add_root(address, name),
            _ => {}
        }
        let (timed_ns, holder_checked_ns) = (now_ns, now_ns);
        let target =
            Target { method, state, code, timed_ns, origin, holder_checked_ns, unmounts: false };
        self.targets.entry(address).or_insert(target).origin = origin;
        Some(())
    }

    /// Makes targets of the methods that were seen below the others.
    fn descend(&mut self, (jvm, namer, paths): Sources<'_>, now_ns: u64) -> Vec<String> {
        let Some(mut descent) = self.descent.take() else { return Vec::new() };
        let (mut has_new, mut warnings) = (false, Vec::new());
        let adopt = |address| {
            let added = self.add_target(address, Origin::Callee, (jvm, namer, paths), now_ns);
            has_new |= added.is_some();
            added.is_some()
        };
        let (replaced, is_over_limit) = descent.fill_places(adopt, now_ns);
        self.descent = Some(descent);
        replaced.into_iter().for_each(|address| self.remove_target(address));
        if has_new && !std::mem::replace(&mut self.has_told_of_callees, true) {
            warnings.push(
                "with --depth, a named method takes turns with its callees on each thread, so only \
                 some calls of each are timed"
                    .into(),
            );
        }
        if is_over_limit && !std::mem::replace(&mut self.has_hit_callee_limit, true) {
            warnings.push(format!(
                "warning: --depth reaches over {MAX_CALLEES} callees, and the rest go unwatched; \
                 lower it, or name a method further down"
            ));
        }
        warnings
    }

    /// If an inlined target no longer has calls of its own, makes targets of its hosts.
    fn follow_inlining(&mut self, (jvm, namer, paths): Sources<'_>, now_ns: u64) -> Vec<String> {
        let is_named =
            |address| self.targets.get(&address).is_some_and(|it| it.origin == Origin::Named);
        self.inlining.scan(jvm, is_named);
        let (mut hosts, mut warnings) = (FxHashSet::default(), Vec::new());
        for (address, code) in self.inlining.hosts() {
            let (target, host) = (&self.targets[&address], code.nmethod.method);
            // The code of a running loop is entered once, so there is nothing to time in it.
            let times_host = now_ns > target.timed_ns + SILENCE_NS && !code.nmethod.osr;
            hosts.extend(times_host.then_some(host));
            if self.told.len() < MAX_INLINING_WARNINGS
                && self.told.insert((address, if times_host { host } else { 0 }))
            {
                let (name, host) =
                    (&target.method.symbol.method.name, &code.method.symbol.method.name);
                warnings.push(match times_host {
                    true => format!("{host} is timed in place of {name}, which is inlined into it"),
                    false => format!(
                        "warning: {name} is inlined into {host}, where it has no calls to time; to \
                         time them, start the JVM with -XX:CompileCommand=dontinline,{name}"
                    ),
                });
            }
        }
        let stale =
            self.targets.iter().filter(|(at, it)| it.origin == Origin::Host && !hosts.contains(at));
        for address in Vec::from_iter(stale.map(|(address, _)| *address)) {
            self.remove_target(address);
        }
        hosts.retain(|host| !self.targets.contains_key(host));
        for host in hosts {
            self.add_target(host, Origin::Host, (jvm, namer, paths), now_ns);
        }
        warnings
    }

    fn refresh_target(&mut self, address: u64, (jvm, namer, paths): Sources<'_>) {
        let Some(target) = self.targets.get_mut(&address) else { return };
        let is_same = |method: Rc<JavaMethod>| method.id == target.method.id;
        let stalls = jvm.memory.stalls();
        match jvm
            .method_state(address)
            .filter(|_| namer.method(address, paths).is_some_and(is_same))
        {
            Some(state) if state.const_method == target.state.const_method => {
                (target.state, target.code) = (state, namer.current_code(state.code, paths));
            }
            _ if jvm.memory.stalls() != stalls => {}
            _ => self.remove_target(address),
        }
    }

    /// Another agent may give a class new methods. The old ones linger, but are never called.
    fn follow_redefinition(&mut self, address: u64, jvm: &Hotspot, now_ns: u64) -> Option<()> {
        let is_due = |target: &&mut Target| target.holder_checked_ns + HOLDER_CHECK_NS < now_ns;
        let target = self.targets.get_mut(&address).filter(is_due)?;
        target.holder_checked_ns = now_ns;
        let class = jvm.method_holder(target.state.const_method)?;
        if !jvm.class_methods(class)?.contains(&address) {
            self.remove_target(address);
            self.matcher.rescan(class);
        }
        Some(())
    }

    fn remove_target(&mut self, address: u64) {
        self.targets.remove(&address);
        self.descent.iter_mut().for_each(|descent| descent.forget(address));
        self.histories.values_mut().for_each(|histories| drop(histories.remove(&address)));
    }

    pub fn active(&self) -> &[u64] {
        &self.active
    }

    /// The active targets that `--depth` found below the named ones.
    pub fn callees(&self) -> Vec<u64> {
        let is_callee =
            |at: &u64| self.targets.get(at).is_some_and(|it| it.origin == Origin::Callee);
        self.active.iter().copied().filter(is_callee).collect()
    }

    pub fn several_have_run(&self) -> bool {
        let has_run = |address| self.targets.get(address).is_some_and(|it| it.state.has_run);
        // With callees, naming fewer methods would not end the turns.
        self.descent.is_none() && self.active.get(1).is_some_and(has_run)
    }

    /// No other method is expected to need a turn.
    pub fn has_sole_target(&self) -> bool {
        self.targets.len() == 1 && !self.matcher.may_match_more()
    }

    pub fn is_behind(&self) -> bool {
        self.matcher.is_behind()
    }

    pub fn unmatched(&self) -> impl Iterator<Item = (&str, Vec<&str>)> {
        // Past the limit, classes go unsearched.
        self.matcher.unmatched().filter(|_| !self.has_hit_limit)
    }

    /// Whether new calls of a window's target still run the code that it watches.
    pub fn is_current(&self, plan: &WindowPlan) -> bool {
        let id = |code: &Option<Rc<Code>>| code.as_ref().map(|code| code.nmethod.compile_id);
        self.targets
            .get(&plan.kernel.method)
            .is_some_and(|target| id(&target.code) == id(&plan.target.code))
    }

    /// Whether a window that sees only some slots has been shown a call at another.
    pub fn misses_calls(&self, tid: u32, plan: &WindowPlan) -> bool {
        let history =
            self.histories.get(&tid).and_then(|histories| histories.get(&plan.kernel.method));
        let watched = plan.watches().iter().filter(|watch| watch.role == Role::SLOT).count();
        plan.kind == WindowKind::Slot
            && history.is_some_and(|history| history.slots.len() > watched)
    }

    pub fn note_sample(
        &mut self,
        (tid, thread): (u32, &Watchable),
        frames: &[PhysicalFrame],
        time_ns: u64,
    ) {
        self.inlining.note_sample(frames);
        self.descent.iter_mut().for_each(|descent| descent.note_sample(frames, time_ns));
        for frame in frames {
            let Some(target) = self.targets.get(&frame.method) else { continue };
            let history = self.histories.entry(tid).or_default().entry(frame.method).or_default();
            if let (Some(code), Some(current)) = (&frame.code, &target.code)
                && code.nmethod.compile_id == current.nmethod.compile_id
                && frame.height_bytes != 0
            {
                history.note_slot(
                    thread.java.stack.end() - u64::from(frame.height_bytes),
                    code.nmethod.compile_id,
                );
            }
        }
    }

    pub fn plan(
        &mut self,
        (jvm, namer, paths): Sources<'_>,
        thread: &Watchable,
        &Order { tid, method: address, length, .. }: &Order,
    ) -> Option<WindowPlan> {
        self.refresh_target(address, (jvm, namer, paths));
        let target = self.targets.get(&address)?;
        let history = self.histories.entry(tid).or_default().entry(address).or_default();
        let (method, state, code) = (&target.method, target.state, target.code.as_ref());
        let mount_cell = thread.mount_cell(jvm);
        let aim = Aim { jvm, thread, mount_cell, address, method, state, code, length };
        let nests = self.descent.as_ref().map_or(self.nests, |descent| {
            // A turn that was cut short to find a slot would be missing from its method's count.
            descent.nests(address) && (self.active.len() == 1 || !history.slots_in(code).is_empty())
        });
        // A call that unmounts may resume at any stack height, so only breakpoints in its code see
        // the exit.
        let whole =
            aim.code_window(None).filter(|_| target.unmounts && mount_cell.is_some() && !nests);
        let mut plan = whole.or_else(|| plan_window(&aim, history, nests))?;
        plan.keeps_paths = target.origin == Origin::Callee;
        if self.descent.is_some() {
            plan.limit_inner_traps(MAX_INNER_TRAPS);
        }
        Some(plan)
    }

    pub fn note_wait(&mut self, frames: &[PhysicalFrame], time_ns: u64) {
        self.descent.iter_mut().for_each(|descent| descent.note_wait(frames, time_ns));
    }

    /// Call this for every timed call, including those of the window's own target.
    pub fn note_callee(&mut self, address: u64, callers: &Path, time_ns: u64) {
        self.descent.iter_mut().for_each(|descent| descent.note_call(address, callers, time_ns));
    }

    pub fn note_call(&mut self, address: u64, time_ns: u64) {
        if let Some(target) = self.targets.get_mut(&address) {
            target.timed_ns = target.timed_ns.max(time_ns);
        }
    }

    pub fn note_unmount(&mut self, address: u64) {
        self.targets.entry(address).and_modify(|target| target.unmounts = true);
    }

    pub fn learn(&mut self, tid: u32, plan: &WindowPlan, status: &Status, calls: u32) {
        let is_target = self.targets.contains_key(&plan.kernel.method);
        if let Some(descent) = self.descent.as_mut().filter(|_| is_target && calls != 0) {
            descent.note_window_with_calls(plan.kernel.method, plan.has(Role::INNER_SLOT));
        }
        let history = self.histories.entry(tid).or_default().entry(plan.kernel.method).or_default();
        let has_expired = status.totals.ticks >= u64::from(SAMPLES_BEFORE_SLOTS_EXPIRE);
        if status.stop == Stop::DEADLINE && status.taken == 0 && has_expired {
            history.slots.clear();
        } else if plan.kind == WindowKind::Slot {
            history.slots_are_crowded |= status.totals.traps > 16 * u64::from(calls + 4);
        } else if plan.kind == WindowKind::Code {
            // Once a caller is recompiled, other calls may return through an old slot all the time.
            for (watch, hits) in plan.watches().iter().zip(status.hits) {
                if watch.role == Role::EXIT_SLOT && hits >= watch.limit {
                    history.slots.retain(|slot| slot + SLOT_WATCH_OFFSET != watch.address);
                }
            }
            let saw_all_slots = plan.kernel.exits_by_slot == 0;
            if saw_all_slots && status.slot_changes == 1 && status.taken >= CALLS_AT_SOLE_SLOT {
                history.slots.clear();
            }
            for slot in [status.last_slot, status.missed_slot].into_iter().filter(|slot| *slot != 0)
            {
                history.note_slot(slot, plan.kernel.code_id);
            }
        }
    }

    pub fn forget_thread(&mut self, tid: u32) {
        self.histories.remove(&tid);
    }
}

/// Prefers the first kind of window that slows no loop: entry and exits, entry and known slots, or
/// slots alone.
fn plan_window(aim: &Aim<'_>, history: &History, nests: bool) -> Option<WindowPlan> {
    let Some(code) = aim.code else { return aim.interpreter_window() };
    let slots = history.slots_in(aim.code);
    let callee_slot = |slot: &u64| slot.wrapping_sub(code.nmethod.frame_bytes.into());
    let inner_slot = slots.first().filter(|_| nests).map(callee_slot);
    let is_exact = |plan: &WindowPlan| !plan.flags.contains(Flags::SLOWED_LOOP);
    let has_levels = |plan: &WindowPlan| inner_slot.is_none() || plan.has(Role::INNER_SLOT);
    let whole = aim.code_window(inner_slot).filter(has_levels);
    let few_slots = slots.len() < aim.registers();
    let by_entry = aim
        .entry_window(slots, inner_slot)
        .filter(|_| few_slots && !slots.is_empty() || whole.is_none());
    // Calls at other heights would go unseen, so samples have to be there to show them.
    let by_slots = (few_slots && !history.slots_are_crowded && aim.is_often_sampled())
        .then(|| aim.slot_window(slots, inner_slot.as_slice(), true))
        .flatten();
    let mut plans: Vec<_> = [whole, by_entry, by_slots].into_iter().flatten().collect();
    let best = plans.iter().position(is_exact).unwrap_or(0);
    let mut plan = (best < plans.len()).then(|| plans.swap_remove(best))?;
    // A slot that is no longer used may lie in a buffer, where the kernel would trap on it.
    if plan.has(Role::SLOT) || plan.has(Role::EXIT_SLOT) || plan.has(Role::INNER_SLOT) {
        plan.kernel.idle_ticks = SAMPLES_BEFORE_SLOTS_EXPIRE;
    }
    // A short first window shows where the calls return, which allows a better one.
    if slots.is_empty() && (nests || !is_exact(&plan)) {
        plan.shorten_to_one_call();
    }
    Some(plan)
}
