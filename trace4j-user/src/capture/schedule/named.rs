//! Keeps the methods that the user named under watch, on every thread.
//!
//! The four debug registers of a thread can watch one method, so several take turns.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use trace4j_ebpf::window::{MAX_WATCHES, Role, Stop};

use super::matcher::Matcher;
use super::plan::{Aim, WindowPlan};
use super::{Catch, DEFAULT_LENGTH};
use crate::capture::Options;
use crate::capture::losses::{self, Losses};
use crate::capture::threads::Watchable;
use crate::hotspot::{Hotspot, MethodState};
use crate::naming::{Code, JavaMethod, Namer, Paths, PhysicalFrame, Symbol};
use crate::recording::{Flags, WindowKind};

const MAX_TARGETS: usize = 4096;
const TARGETS_PER_REFRESH: usize = 64;

/// A longer window would be worth too much of the budget; a shorter one is moved too often.
const MAX_LENGTH: u32 = 256;

/// A method that a thread was lately seen to call gets so many times the turns of the others.
const FAVOUR: f64 = 50.0;
const FAVOUR_NS: u64 = 10_000_000_000;

const SAMPLES_BEFORE_SLOTS_EXPIRE: u32 = 100;

/// How often a target is checked for having been redefined.
const HOLDER_CHECK_NS: u64 = 1_000_000_000;

struct Target {
    method: Rc<JavaMethod>,
    state: MethodState,
    code: Option<Rc<Code>>,
    /// No call of it can have been missed before this.
    watchable_since_ns: u64,
    holder_checked_ns: u64,
}

/// One target on one thread.
#[derive(Default)]
struct History {
    watched_until_ns: u64,
    called_ns: u64,
    /// The slots that its calls returned through, latest first, in the code with `compile_id`.
    slots: Vec<u64>,
    compile_id: u32,
    /// Watching only the slots caught mostly other methods.
    slots_are_crowded: bool,
    /// Its last window was full before the budget allowed another.
    outruns_budget: bool,
}

impl History {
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
    /// The targets that have run, or all if none is known to have.
    lively: Vec<u64>,
    refreshed: usize,
    histories: FxHashMap<u32, FxHashMap<u64, History>>,
    length: Option<u32>,
    longest: u32,
    nests: bool,
}

impl Named {
    pub fn new(options: &Options, longest: u32) -> Self {
        Self {
            matcher: Matcher::new(&options.methods),
            targets: FxHashMap::default(),
            lively: Vec::new(),
            refreshed: 0,
            histories: FxHashMap::default(),
            length: options.length,
            longest,
            nests: options.depth.is_some_and(|depth| depth > 1),
        }
    }

    /// Finds new targets, and follows the known ones through compilation and unloading.
    pub fn refresh(
        &mut self,
        (jvm, namer, paths): (&Hotspot, &mut Namer, &mut Paths),
        losses: &mut Losses,
        now_ns: u64,
    ) {
        let full_name = |address| {
            let method = namer.method(address, paths)?.symbol.method.clone();
            Some((method.name, method.descriptor))
        };
        for address in self.matcher.new_matches(jvm, full_name) {
            if self.targets.len() >= MAX_TARGETS {
                losses.add(losses::TOO_MANY_TARGETS, 1);
            } else if let Some(state) = jvm.method_state(address).filter(|state| !state.is_abstract)
                && let Some(method) = namer.method(address, paths)
            {
                let code = namer.current_code(state.code, paths);
                self.targets.entry(address).or_insert(Target {
                    method,
                    state,
                    code,
                    watchable_since_ns: now_ns,
                    holder_checked_ns: now_ns,
                });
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
        let any_has_run = self.targets.values().any(|target| target.state.has_run);
        self.lively.clear();
        for (address, target) in &mut self.targets {
            if target.state.has_run || !any_has_run {
                self.lively.push(*address);
            } else {
                target.watchable_since_ns = now_ns;
            }
        }
    }

    fn refresh_target(
        &mut self,
        address: u64,
        (jvm, namer, paths): (&Hotspot, &mut Namer, &mut Paths),
    ) {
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
            self.matcher.look_again(class);
        }
        Some(())
    }

    fn remove_target(&mut self, address: u64) {
        self.targets.remove(&address);
        self.histories.values_mut().for_each(|histories| drop(histories.remove(&address)));
    }

    pub fn has_targets(&self) -> bool {
        !self.lively.is_empty()
    }

    pub fn takes_turns(&self) -> bool {
        self.lively.len() > 1
    }

    /// No other method is expected to need a turn.
    pub fn has_sole_target(&self) -> bool {
        self.targets.len() == 1 && !self.matcher.may_match_more()
    }

    pub fn is_behind(&self) -> bool {
        self.matcher.is_behind()
    }

    pub fn unmatched(&self) -> impl Iterator<Item = (&str, Vec<&str>)> {
        self.matcher.unmatched()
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
        now_ns: u64,
    ) {
        for frame in frames {
            let Some(target) = self.targets.get(&frame.method) else { continue };
            let history = self.histories.entry(tid).or_default().entry(frame.method).or_default();
            history.called_ns = now_ns;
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

    pub fn was_called_lately(&self, tid: u32, now_ns: u64) -> bool {
        let mut histories = self.histories.get(&tid).into_iter().flat_map(FxHashMap::values);
        histories.any(|history| history.called_ns + FAVOUR_NS > now_ns)
    }

    /// When the thread's last window ceased to take calls; `None` if it has had none.
    pub fn watched_until_ns(&self, tid: u32) -> Option<u64> {
        self.histories
            .get(&tid)?
            .values()
            .map(|history| history.watched_until_ns)
            .max()
            .filter(|ns| *ns != 0)
    }

    /// The next window for a thread, and since when its target has gone unwatched there.
    pub fn choose(
        &mut self,
        (jvm, namer, paths): (&Hotspot, &mut Namer, &mut Paths),
        (tid, thread): (u32, &Watchable),
        affordable_calls: u32,
        now_ns: u64,
    ) -> Option<(WindowPlan, u64)> {
        let histories = self.histories.entry(tid).or_default();
        let since_ns = |address: &u64, target: &Target| {
            let watched_ns = histories.get(address).map_or(0, |history| history.watched_until_ns);
            watched_ns.max(target.watchable_since_ns).max(thread.found_ns)
        };
        let urgency = |address: &u64| {
            let waited_ns =
                now_ns.saturating_sub(since_ns(address, self.targets.get(address)?)) as f64;
            let favoured = histories
                .get(address)
                .is_some_and(|history| history.called_ns + FAVOUR_NS > now_ns);
            Some((if favoured { FAVOUR * (waited_ns + 1e7) } else { waited_ns }, *address))
        };
        let (_, address) =
            self.lively.iter().filter_map(urgency).max_by(|a, b| a.0.total_cmp(&b.0))?;
        let since_ns = since_ns(&address, &self.targets[&address]);
        self.refresh_target(address, (jvm, namer, paths));
        let target = self.targets.get(&address)?;
        let history = self.histories.entry(tid).or_default().entry(address).or_default();
        let least = DEFAULT_LENGTH * if history.outruns_budget { 2 } else { 1 };
        let length =
            self.length.unwrap_or(affordable_calls.clamp(least, MAX_LENGTH).min(self.longest));
        let (method, state, code) = (&target.method, target.state, target.code.as_ref());
        let mount_cell = thread.mount_cell(jvm);
        let plan = plan_window(
            &Aim { jvm, thread, mount_cell, address, method, state, code, length },
            history,
            self.nests,
        );
        if plan.is_none() {
            history.watched_until_ns = now_ns;
        }
        let is_promising = history.called_ns + FAVOUR_NS > now_ns;
        Some((WindowPlan { is_promising, ..plan? }, since_ns))
    }

    pub fn learn(&mut self, tid: u32, plan: &WindowPlan, catch: &Catch, now_ns: u64) {
        let history = self.histories.entry(tid).or_default().entry(plan.kernel.method).or_default();
        let status = &catch.status;
        history.watched_until_ns = catch.closed_ns;
        history.outruns_budget = status.done != 0 && status.woke_loader == 0;
        if catch.calls > 0 || status.stop == Stop::NEEDS_SLOT {
            history.called_ns = now_ns;
        }
        if status.stop == Stop::DEADLINE {
            history.slots.clear();
        } else if plan.kind == WindowKind::Slot {
            history.slots_are_crowded |= status.totals.traps > 16 * u64::from(catch.calls + 4);
        } else if plan.kind == WindowKind::Code {
            for slot in [status.last_slot, status.missed_slot].into_iter().filter(|slot| *slot != 0)
            {
                history.note_slot(slot, plan.kernel.code_id);
            }
        }
    }

    /// The targets that a thread has called, each with the time since which it has gone unwatched.
    pub fn unwatched_since(&self, tid: u32) -> impl Iterator<Item = (Rc<Symbol>, u64)> {
        let histories = self.histories.get(&tid).into_iter().flatten();
        histories
            .filter(|(_, history)| history.called_ns != 0 && history.watched_until_ns != 0)
            .filter_map(|(address, history)| {
                Some((self.targets.get(address)?.method.symbol.clone(), history.watched_until_ns))
            })
    }

    /// Puts a thread on which no window could be armed at the end of the queue.
    pub fn defer(&mut self, tid: u32, now_ns: u64) {
        self.histories.entry(tid).or_default().entry(0).or_default().watched_until_ns = now_ns;
    }

    pub fn forget_thread(&mut self, tid: u32) {
        self.histories.remove(&tid);
    }
}

/// The first of these that slows no loop: the code, its entry with known slots, the slots alone.
fn plan_window(aim: &Aim<'_>, history: &History, nests: bool) -> Option<WindowPlan> {
    let Some(code) = aim.code else { return aim.interpreter_window() };
    let slots =
        if history.compile_id == code.nmethod.compile_id { &history.slots[..] } else { &[] };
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
        plan.kernel.length = 1;
    }
    Some(plan)
}
