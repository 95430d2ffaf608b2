//! Chooses a method to time from the stack of a sample, so that the budget is shared among methods
//! by the time they take, and is not wasted on those that are never called again.

use rustc_hash::FxHashMap;
use trace4j_ebpf::tables::MAX_SOUGHT;
use trace4j_ebpf::window::{Role, Status, Stop};

use super::Catch;
use super::interest::{Interest, MAX_CPU_NS};
use super::plan::{Aim, WindowPlan};
use crate::capture::Options;
use crate::capture::threads::Watchable;
use crate::hotspot::Hotspot;
use crate::naming::{Namer, Paths, PhysicalFrame};
use crate::recording::{Flags, WindowKind};

/// A sample counts 1 for its innermost method, this much for its caller, and less further out.
const CALLER_WEIGHT: f32 = 0.25;

/// A call in progress may use this much before it is given up. The first call of a method gets
/// less, since it may well be a whole phase of the program.
const MAX_TAIL_CPU_NS: u64 = 5_000_000_000;
const MAX_FIRST_CALL_CPU_NS: u64 = 1_500_000_000;

/// A window takes calls for this much CPU time, or more if they are few and no window has lately
/// filled in less.
const SHORT_TURN_NS: u64 = 80_000_000;
const QUICK_WINDOWS_MEMORY_NS: u64 = 2_000_000_000;

/// A thread has one window at a time, so one that waits in vain keeps all others out. Methods whose
/// last window stayed empty may together wait for only this share of the samples.
const WAITING_SHARE: f32 = 0.06;
const MAX_WAITING_SAMPLES: f32 = 50.0;

/// What the default budget earns in a sample's time, so that waiting gets the same share of that.
const COST_PER_WAITING_SAMPLE_NS: f32 = 100e3;

/// A method that has yet to be timed is sought once it has this many samples of its own.
const SAMPLES_TO_SEEK: f32 = 1.5;

/// By default one window in this many also times callees, if the calls are long enough to bear it.
const NEST_EVERY: u32 = 5;
const MIN_NESTING_CALL_NS: u64 = 100_000;

/// Other frames use its slots too, and their traps are wasted, so such a window is short.
const NESTED_LENGTH: u32 = 16;

const HALF_LIFE_NS: u64 = 30_000_000_000;
const SAMPLES_TO_KEEP: f32 = 0.05;

fn samples_in(cpu_ns: u64, sample_period_ns: u64) -> u32 {
    cpu_ns.div_ceil(sample_period_ns).max(2) as u32
}

pub struct Sampled {
    interests: FxHashMap<u64, Interest>,
    /// By thread with an open window: its target, and the target's callers.
    lineages: FxHashMap<u32, Vec<u64>>,
    /// Few samples open a window, so a method with few samples has to be looked out for. Each is
    /// here with the address by which the kernel knows its frames.
    sought: Vec<(u64, u64)>,
    length: Option<u32>,
    longest: u32,
    depth: Option<u8>,
    sample_period_ns: u64,
    samples: u32,
    waiting_samples: f32,
    halved_ns: u64,
    filled_quickly_ns: u64,
}

impl Sampled {
    pub fn new(options: &Options, longest: u32, sample_period_ns: u64, now_ns: u64) -> Self {
        Self {
            interests: FxHashMap::default(),
            lineages: FxHashMap::default(),
            sought: Vec::new(),
            length: options.length,
            longest,
            depth: options.depth,
            sample_period_ns,
            samples: 0,
            waiting_samples: 0.0,
            halved_ns: now_ns,
            filled_quickly_ns: 0,
        }
    }

    pub fn note_sample(&mut self, frames: &[PhysicalFrame], now_ns: u64) {
        self.samples = self.samples.wrapping_add(1);
        self.waiting_samples = (self.waiting_samples + WAITING_SHARE).min(MAX_WAITING_SAMPLES);
        let caller_weight = |index: usize| {
            (CALLER_WEIGHT / index as f32 + 1.0 / frames.len() as f32).min(CALLER_WEIGHT)
        };
        for (index, frame) in frames.iter().enumerate() {
            let interest = self.interests.entry(frame.method).or_default();
            if std::mem::replace(&mut interest.last_sample, self.samples) != self.samples {
                interest.samples += if index == 0 { 1.0 } else { caller_weight(index) };
                interest.own_samples += f32::from(index == 0);
            }
        }
        if let Some(innermost) = frames.first() {
            self.consider_seeking(innermost, now_ns);
        }
        if now_ns > self.halved_ns + HALF_LIFE_NS {
            self.halved_ns = now_ns;
            self.interests.retain(|_, interest| {
                interest.halve();
                interest.samples > SAMPLES_TO_KEEP
            });
        }
    }

    fn consider_seeking(&mut self, frame: &PhysicalFrame, now_ns: u64) {
        let interest = &self.interests[&frame.method];
        self.sought.retain(|(method, _)| *method != frame.method);
        let is_resting = interest.is_resting(now_ns);
        if interest.has_had_first_look() || is_resting || interest.own_samples < SAMPLES_TO_SEEK {
            return;
        }
        let target = frame.code.as_ref().map_or(frame.method, |code| code.nmethod.address);
        self.sought.push((frame.method, target));
        let samples = |method| self.interests.get(&method).map_or(0.0, |known| known.own_samples);
        self.sought.sort_by(|a, b| samples(b.0).total_cmp(&samples(a.0)));
        self.sought.truncate(MAX_SOUGHT);
    }

    pub fn sought(&self) -> [u32; MAX_SOUGHT] {
        std::array::from_fn(|index| self.sought.get(index).map_or(0, |(_, target)| *target as u32))
    }

    pub fn seeks(&self, frames: &[PhysicalFrame]) -> bool {
        let innermost = frames.first().map(|frame| frame.method);
        self.sought.iter().any(|(method, _)| Some(*method) == innermost)
    }

    /// `frames` are innermost first, and have been through [`Sampled::note_sample`].
    pub fn choose(
        &mut self,
        (jvm, namer, paths): (&Hotspot, &mut Namer, &mut Paths),
        (tid, thread): (u32, &Watchable),
        frames: &[PhysicalFrame],
        now_ns: u64,
    ) -> Option<WindowPlan> {
        let levels = usize::from(self.depth.unwrap_or(1));
        let score = |(index, frame): (usize, &PhysicalFrame)| {
            let interest =
                self.interests.get(&frame.method).filter(|known| !known.is_resting(now_ns))?;
            // A frame with too few below it cannot show the levels that were asked for.
            let shallow = if index + 1 < levels { 0.01 } else { 1.0 };
            let patience = samples_in(interest.patience_ns(), self.sample_period_ns) as f32;
            let may_wait = interest.empty_streak == 0 || patience <= self.waiting_samples;
            // The jitter also picks at random among the frames of a recursion.
            let score = interest.score() * shallow * (1.0 + fastrand::f32() / 4.0);
            // Without leave to wait, it is only worth trying for the time that it takes itself.
            (may_wait || index == 0)
                .then_some((if may_wait { score } else { score / 100.0 }, index))
        };
        let (_, index) =
            frames.iter().enumerate().filter_map(score).max_by(|a, b| a.0.total_cmp(&b.0))?;
        let address = frames[index].method;
        self.sought.retain(|(method, _)| *method != address);
        let keeps_others_waiting = now_ns < self.filled_quickly_ns + QUICK_WINDOWS_MEMORY_NS;
        let interest = self.interests.get_mut(&address)?;
        interest.begin_turn();
        let (state, method) = (jvm.method_state(address)?, namer.method(address, paths)?);
        let code = namer.current_code(state.code, paths);
        let length = self.length.unwrap_or(interest.usual_length().min(self.longest));
        let (mount_cell, method, code) = (thread.mount_cell(jvm), &method, code.as_ref());
        let aim = Aim { jvm, thread, mount_cell, address, method, state, code, length };
        // Windows of a length that the user chose nest only if asked to.
        let depth = self.depth.or(self.length.map(|_| 1));
        let Some(mut plan) =
            plan_window(&aim, &frames[..=index], &frames[index + 1..], depth, interest)
        else {
            interest.rest(now_ns);
            return None;
        };
        plan.kernel.idle_ticks = samples_in(interest.patience_ns(), self.sample_period_ns);
        let cpu_ns = match self.length {
            Some(_) => MAX_CPU_NS,
            None if keeps_others_waiting => SHORT_TURN_NS,
            None => interest.cpu_ns_for_a_look().clamp(SHORT_TURN_NS, MAX_CPU_NS),
        };
        plan.kernel.max_ticks = samples_in(cpu_ns, self.sample_period_ns);
        self.lineages.insert(tid, frames[index..].iter().map(|frame| frame.method).collect());
        Some(plan)
    }

    /// Whether a call in progress has kept all other methods from its thread for too long.
    pub fn has_overstayed(&self, plan: &WindowPlan, status: &Status) -> bool {
        let is_timed = self.interests.get(&plan.kernel.method).is_some_and(|known| known.calls > 0);
        let limit_ns = if is_timed { MAX_TAIL_CPU_NS } else { MAX_FIRST_CALL_CPU_NS };
        status.totals.ticks * self.sample_period_ns > limit_ns
    }

    pub fn learn(&mut self, tid: u32, plan: &WindowPlan, catch: &Catch, now_ns: u64) {
        let lineage = self.lineages.remove(&tid).unwrap_or_default();
        let Some(interest) = self.interests.get_mut(&plan.kernel.method) else { return };
        let was_first_try = !interest.needs_own_watches();
        interest.end_turn(catch, catch.status.totals.ticks * self.sample_period_ns);
        if catch.status.stop == Stop::FULL && catch.status.totals.ticks < 2 {
            self.filled_quickly_ns = now_ns;
        }
        if plan.kind == WindowKind::Slot && !plan.has(Role::INNER_SLOT) {
            interest.eludes_slots = catch.calls == 0;
        }
        if plan.has(Role::INNER_SLOT) {
            let fruitful = catch.calls > 0 && catch.other_calls > 0;
            interest.fruitless_nestings =
                if fruitful { 0 } else { (interest.fruitless_nestings + 1).min(8) };
        }
        if catch.calls == 0 && interest.empty_streak > 0 {
            let cost = catch.cost_ns as f32 / COST_PER_WAITING_SAMPLE_NS;
            let waited = cost.max(catch.status.totals.ticks as f32);
            self.waiting_samples = (self.waiting_samples - waited).max(-MAX_WAITING_SAMPLES);
        }
        let gets_another_try = match self.depth {
            Some(_) => was_first_try && interest.needs_own_watches(),
            None => plan.has(Role::INNER_SLOT),
        };
        if catch.calls == 0 && !gets_another_try {
            // One that has been timed before is just called in bursts.
            let proven = interest.has_had_first_look() && catch.status.unpaired_exits > 0;
            if !proven {
                interest.rest(now_ns);
            }
            // If the call outlasted the window, so did the calls around it.
            let outlasted = catch.status.taken == 0 && catch.status.unpaired_exits == 0;
            if outlasted && interest.calls == 0 {
                for caller in lineage.iter().skip(1) {
                    if let Some(caller) = self.interests.get_mut(caller)
                        && caller.calls == 0
                        && !caller.is_resting(now_ns)
                    {
                        caller.rest(now_ns);
                    }
                }
            }
        }
    }
}

/// `inner` runs from the innermost frame to the target's.
fn plan_window(
    aim: &Aim<'_>,
    inner: &[PhysicalFrame],
    callers: &[PhysicalFrame],
    depth: Option<u8>,
    interest: &mut Interest,
) -> Option<WindowPlan> {
    let frame = inner.last()?;
    let recursive =
        inner.iter().chain(callers).filter(|other| other.method == frame.method).count() > 1;
    // The next call returns through the same slot only if it runs the same kind of frame.
    let is_current = frame.code.as_ref().map(|code| code.nmethod.osr) == aim.code.map(|_| false);
    let slot_of = |frame: &PhysicalFrame| {
        (frame.height_bytes != 0)
            .then(|| aim.thread.java.stack.end() - u64::from(frame.height_bytes))
    };
    let mut slots: Vec<u64> =
        inner.iter().rev().map_while(slot_of).filter(|_| is_current).collect();
    if let (Some(leaf), Some(slot)) = (&inner[0].code, slots.get(inner.len() - 1)) {
        slots.push(slot.wrapping_sub(leaf.nmethod.frame_bytes.into()));
    }
    let slot_window = |aim: &Aim<'_>, levels: usize| {
        let (outer, inner) = slots.split_at_checked(1)?;
        aim.slot_window(outer, &inner[..inner.len().min(levels - 1)], !recursive)
    };
    interest.windows_since_nested += 1;
    // Without a Java callee in sight, the inner slot would only trap on calls into the VM.
    let may_nest = inner.len() > 1 && interest.mean_ns >= MIN_NESTING_CALL_NS && !interest.does_io;
    let nests =
        may_nest && interest.windows_since_nested >= NEST_EVERY << interest.fruitless_nestings;
    let levels = depth.map_or(if nests { 2 } else { 1 }, usize::from);
    if levels > 1 && !interest.needs_own_watches() {
        interest.windows_since_nested = 0;
        let length = if depth.is_some() { aim.length } else { aim.length.min(NESTED_LENGTH) };
        if let Some(plan) = slot_window(&Aim { length, ..*aim }, levels) {
            return Some(plan);
        }
    }
    let direct = if aim.code.is_some() { aim.code_window(None) } else { aim.interpreter_window() };
    // A recursion would spend a window's traps on its way down; one slot sees one level of it.
    let suits = |plan: &WindowPlan| {
        interest.does_io
            || (!recursive || interest.eludes_slots) && !plan.flags.contains(Flags::SLOWED_LOOP)
    };
    match direct {
        Some(plan) if suits(&plan) => Some(plan),
        direct => slot_window(aim, 1).or(direct),
    }
}

#[cfg(test)]
mod tests {
    use trace4j_ebpf::window::Plan;

    use super::*;
    use crate::naming::ResolvedCallee;
    use crate::recording::{FrameKind, Tier};

    const METHOD: u64 = 0x1000;

    fn plan(kind: WindowKind, roles: &[Role]) -> WindowPlan {
        let symbol = Paths::default().location("A.work", FrameKind::Marker).symbol;
        let target = ResolvedCallee { symbol, tier: Tier::Interpreted, code: None };
        let mut kernel = Plan { method: METHOD, ..Plan::default() };
        kernel.watches.iter_mut().zip(roles).for_each(|(watch, role)| watch.role = *role);
        let (watch_count, flags) = (roles.len(), Flags::empty());
        WindowPlan { kind, kernel, watch_count, target, flags, is_promising: true }
    }

    #[test]
    fn with_depth_a_method_rests_only_after_its_own_watches_missed_too() {
        for slots in [&[Role::SLOT, Role::INNER_SLOT][..], &[Role::SLOT]] {
            let options = Options { depth: Some(2), ..Options::default() };
            let mut sampled = Sampled::new(&options, 32, 10_000_000, 0);
            sampled.interests.insert(METHOD, Interest::default());
            sampled.learn(1, &plan(WindowKind::Slot, slots), &Catch::default(), 0);
            let interest = &sampled.interests[&METHOD];
            assert!(interest.needs_own_watches() && !interest.is_resting(1));
            let own = plan(WindowKind::Interpreter, &[Role::INTERPRETER_ENTRY]);
            sampled.learn(1, &own, &Catch::default(), 0);
            assert!(sampled.interests[&METHOD].is_resting(1));
        }
    }
}
