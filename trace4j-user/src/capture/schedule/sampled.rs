//! Chooses a method to time from the stack of a sample, so that the budget is shared among methods
//! by the time they take, and is not wasted on those that are never called again.

use rustc_hash::FxHashMap;
use trace4j_ebpf::window::{Role, Status};

use super::plan::{Aim, WindowPlan};
use super::{Catch, DEFAULT_LENGTH};
use crate::capture::Options;
use crate::capture::threads::Watchable;
use crate::hotspot::Hotspot;
use crate::naming::{Namer, Paths, PhysicalFrame};
use crate::recording::{Flags, RESOLUTION_NS};

/// What a sample in a callee counts for, against one in the method itself.
const CALLEE_SAMPLE_WEIGHT: f32 = 0.25;

/// Until a method has this many timed calls, it goes first.
const CALLS_FOR_A_FIRST_LOOK: u32 = 32;

/// A window that has seen no call gives up after so much of its thread's CPU time; one that has,
/// after `MAX_CPU_NS`.
const PATIENCE_NS: u64 = 15_000_000;
const MAX_CPU_NS: u64 = 400_000_000;

/// A call in progress may use this much before it is given up. The first call of a method gets
/// less, since it may well be a whole phase of the program.
const MAX_TAIL_CPU_NS: u64 = 5_000_000_000;
const MAX_FIRST_CALL_CPU_NS: u64 = 1_500_000_000;

/// After each window that stays empty, the rest and the patience for the next one triple.
const FIRST_REST_NS: u64 = 300_000_000;
const MAX_EMPTY_STREAK: u32 = 4;

/// A thread has one window at a time, so one that waits in vain keeps all others out. Methods whose
/// last window stayed empty may together wait for only this share of the samples.
const WAITING_SHARE: f32 = 0.1;
const MAX_WAITING_SAMPLES: f32 = 50.0;

/// By default one window in this many also times callees, if the calls are long enough to bear it.
const NEST_EVERY: u32 = 5;
const MIN_NESTING_CALL_NS: u64 = 100_000;

/// Slower calls cost little of the budget to watch, so their windows are up to four times longer.
const SLOW_CALL_NS: u64 = 250_000;

/// Keeping a thread's registers for this long counts as a further window.
const OCCUPANCY_PER_WINDOW_NS: u64 = 60_000_000;

const HALF_LIFE_NS: u64 = 30_000_000_000;

#[derive(Default)]
struct Interest {
    samples: f32,
    windows: f32,
    calls: u32,
    mean_ns: u64,
    empty_streak: u32,
    rest_until_ns: u64,
    windows_since_nested: u32,
    fruitless_nestings: u32,
    /// Data watchpoints would slow it.
    does_io: bool,
    last_sample: u32,
}

impl Interest {
    /// How many samples of its thread a window waits for a first call.
    fn patience(&self, sample_period_ns: u64) -> u32 {
        let patience_ns = (PATIENCE_NS * 3u64.pow(self.empty_streak)).max(3 * self.mean_ns);
        samples_in(patience_ns.min(MAX_CPU_NS), sample_period_ns)
    }

    fn score(&self) -> f32 {
        let factor = match self.calls {
            ..CALLS_FOR_A_FIRST_LOOK => 4.0,
            _ if self.mean_ns < RESOLUTION_NS / 2 => 0.3,
            _ => 1.0,
        };
        factor * self.samples / (self.windows + 0.5)
    }
}

fn samples_in(cpu_ns: u64, sample_period_ns: u64) -> u32 {
    cpu_ns.div_ceil(sample_period_ns).max(2) as u32
}

pub struct Sampled {
    interests: FxHashMap<u64, Interest>,
    /// By thread with an open window: its target, and the target's callers.
    lineages: FxHashMap<u32, Vec<u64>>,
    length: Option<u32>,
    longest: u32,
    depth: Option<u8>,
    sample_period_ns: u64,
    samples: u32,
    waiting_samples: f32,
    halved_ns: u64,
}

impl Sampled {
    pub fn new(options: &Options, longest: u32, sample_period_ns: u64, now_ns: u64) -> Self {
        Self {
            interests: FxHashMap::default(),
            lineages: FxHashMap::default(),
            length: options.length,
            longest,
            depth: options.depth,
            sample_period_ns,
            samples: 0,
            waiting_samples: 0.0,
            halved_ns: now_ns,
        }
    }

    pub fn note_sample(&mut self, frames: &[PhysicalFrame], now_ns: u64) {
        self.samples = self.samples.wrapping_add(1);
        self.waiting_samples = (self.waiting_samples + WAITING_SHARE).min(MAX_WAITING_SAMPLES);
        for (index, frame) in frames.iter().enumerate() {
            let interest = self.interests.entry(frame.method).or_default();
            if std::mem::replace(&mut interest.last_sample, self.samples) != self.samples {
                interest.samples += if index == 0 { 1.0 } else { CALLEE_SAMPLE_WEIGHT };
            }
        }
        if now_ns > self.halved_ns + HALF_LIFE_NS {
            self.halved_ns = now_ns;
            self.interests.retain(|_, interest| {
                (interest.samples, interest.windows) =
                    (interest.samples / 2.0, interest.windows / 2.0);
                interest.samples > CALLEE_SAMPLE_WEIGHT / 4.0
            });
        }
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
                self.interests.get(&frame.method).filter(|known| known.rest_until_ns <= now_ns)?;
            // A frame with too few below it cannot show the levels that were asked for.
            let shallow = if index + 1 < levels { 0.01 } else { 1.0 };
            let patience = interest.patience(self.sample_period_ns) as f32;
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
        let interest = self.interests.get_mut(&address)?;
        interest.windows += 1.0;
        let (state, method) = (jvm.method_state(address)?, namer.method(address, paths)?);
        let code = namer.current_code(state.code, paths);
        let usual = DEFAULT_LENGTH * (interest.mean_ns / SLOW_CALL_NS).clamp(1, 4) as u32;
        let length = self.length.unwrap_or(usual.min(self.longest));
        let aim = Aim { jvm, thread, address, method: &method, state, code: code.as_ref(), length };
        let Some(mut plan) =
            plan_window(&aim, &frames[..=index], &frames[index + 1..], self.depth, interest)
        else {
            rest(interest, now_ns);
            return None;
        };
        plan.kernel.idle_ticks = interest.patience(self.sample_period_ns);
        plan.kernel.max_ticks = samples_in(MAX_CPU_NS, self.sample_period_ns);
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
        interest.does_io |= catch.slowed_io;
        let occupied_ns = catch.status.totals.ticks * self.sample_period_ns;
        interest.windows += (occupied_ns / OCCUPANCY_PER_WINDOW_NS) as f32;
        if plan.has(Role::INNER_SLOT) {
            let fruitful = catch.calls > 0 && catch.other_calls > 0;
            interest.fruitless_nestings =
                if fruitful { 0 } else { (interest.fruitless_nestings + 1).min(8) };
        }
        if catch.calls == 0 && interest.empty_streak > 0 {
            self.waiting_samples =
                (self.waiting_samples - catch.status.totals.ticks as f32).max(0.0);
        }
        if catch.calls > 0 {
            interest.calls = interest.calls.saturating_add(catch.calls);
            interest.mean_ns = catch.wall_ns / u64::from(catch.calls);
            interest.empty_streak = 0;
        } else if !plan.has(Role::INNER_SLOT) || self.depth.is_some() {
            // One that has been timed before is just called in bursts.
            let proven =
                interest.calls >= CALLS_FOR_A_FIRST_LOOK && catch.status.unpaired_exits > 0;
            if !proven {
                rest(interest, now_ns);
            }
            // If the call outlasted the window, so did the calls around it.
            let outlasted = catch.status.taken == 0 && catch.status.unpaired_exits == 0;
            if outlasted && interest.calls == 0 {
                for caller in lineage.iter().skip(1) {
                    if let Some(caller) = self.interests.get_mut(caller)
                        && caller.calls == 0
                        && caller.rest_until_ns <= now_ns
                    {
                        rest(caller, now_ns);
                    }
                }
            }
        }
    }
}

fn rest(interest: &mut Interest, now_ns: u64) {
    interest.rest_until_ns = now_ns + FIRST_REST_NS * 3u64.pow(interest.empty_streak);
    interest.empty_streak = (interest.empty_streak + 1).min(MAX_EMPTY_STREAK);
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
    let slot_window = |levels: usize| {
        let (outer, inner) = slots.split_at_checked(1)?;
        aim.slot_window(outer, &inner[..inner.len().min(levels - 1)], !recursive)
    };
    interest.windows_since_nested += 1;
    // Without a Java callee in sight, the inner slot would only trap on calls into the VM.
    let may_nest = inner.len() > 1 && interest.mean_ns >= MIN_NESTING_CALL_NS && !interest.does_io;
    let nests =
        may_nest && interest.windows_since_nested >= NEST_EVERY << interest.fruitless_nestings;
    let levels = depth.map_or(if nests { 2 } else { 1 }, usize::from);
    // A slot cannot tell the callee behind a method handle, so such a target needs its own watches.
    let slots_miss_it = interest.calls == 0 && interest.fruitless_nestings % 2 == 1;
    if levels > 1 && !slots_miss_it {
        interest.windows_since_nested = 0;
        if let Some(plan) = slot_window(levels) {
            return Some(plan);
        }
    }
    let direct = if aim.code.is_some() { aim.code_window(None) } else { aim.interpreter_window() };
    // A recursion would spend a window's traps on its way down; one slot sees one level of it.
    let suits = |plan: &WindowPlan| {
        interest.does_io || !recursive && !plan.flags.contains(Flags::SLOWED_LOOP)
    };
    match direct {
        Some(plan) if suits(&plan) => Some(plan),
        direct => slot_window(1).or(direct),
    }
}
