//! A pool of similar threads: what watching them costs, and the slices of time that are drawn for
//! them.

use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::Progress;
use super::budget::LOADER_NS_PER_WINDOW;
use super::picker::{HALF_LIFE_NS, SAMPLES_TO_KEEP, draw_by_weight};

/// Estimates of cost and rate are moving averages over about this many calls, and this much time.
const MEMORY_CALLS: f64 = 16.0;
const MEMORY_NS: f64 = 1e9;

/// A window that fills early is extrapolated over the remainder of its slice, which a burst would
/// inflate. So a slice lasts as long as the usual number of calls takes, and has room for this many
/// times more.
const BURST_ROOM: u32 = 4;

/// If the usual calls take less than this, a thread would keep trapping until the loader closes the
/// window. Such a slice is made longer instead, so that the window fills and disarms itself.
const MIN_TIMED_SLICE_NS: f64 = 12e6;
const SLICE_MARGIN: f64 = 3.0;

/// The longest slice grows with the pool, whose threads each have fewer calls.
const SLICE_PER_THREAD_NS: f64 = 2e6;
const LONGEST_SLICES_NS: (f64, f64) = (100e6, 2e9);

/// A few expensive windows must not leave one slice to represent seconds, so the time between
/// slices grows by at most this factor a cycle.
const WAIT_GROWTH: f64 = 4.0;

/// A named method's weight is 1 / (1 + its empty turns in a row), with at most this many counted.
const MAX_EMPTY_TURNS: f32 = 15.0;

/// Every count of a callee is divided by that of the named method, so callees together get at most
/// so many turns for each of its own.
const CALLEE_TURNS: f64 = 3.0;

/// Without `--method`, so many of a pool's hottest methods get slices.
const COUNTED_METHODS: usize = 10;

/// A pool is idle once it has had no sample and no cost for this long.
const IDLE_NS: u64 = 2_000_000_000;

/// A low-discrepancy sequence from 0 to 1: each point is uniformly random, but together they spread
/// more evenly than independent draws.
#[derive(Clone, Copy)]
pub(super) struct EvenPoints {
    point: f64,
    step: f64,
}

impl EvenPoints {
    pub fn for_methods(random: &mut Rng) -> Self {
        Self { point: random.f64(), step: std::f64::consts::GOLDEN_RATIO }
    }

    fn for_threads(random: &mut Rng) -> Self {
        Self { point: random.f64(), step: std::f64::consts::SQRT_2 }
    }

    pub fn next(&mut self) -> f64 {
        self.point = (self.point + self.step).fract();
        self.point
    }
}

/// A stretch of time, cut into equal slices of which one is watched on some threads.
#[derive(Clone, Copy)]
pub(super) struct Cycle {
    pub slice_at_ns: u64,
    pub slice_ns: u64,
    slices: f64,
    threads: usize,
    pub ends_ns: u64,
    /// The most calls in a window.
    pub length: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Phase {
    /// Every thread is watched continuously from `from_ns` on. Without `--method`, none is.
    Census {
        from_ns: u64,
    },
    Slices(Cycle),
}

/// What a cycle may spend.
pub(super) struct Allowance {
    /// The share of wall time that tracing may cost.
    pub share: f64,
    /// Costs and rates change, so no cycle is planned further ahead than this.
    pub longest_wait_ns: f64,
    pub window_calls: u32,
    pub most_window_calls: u32,
    /// The share of each thread's time that windows may cover.
    pub most_watched: f64,
}

pub(super) struct Pool {
    pub tids: Vec<u32>,
    pub phase: Phase,
    /// Thread time for which no slice could be drawn, to go into the next one's record.
    pub undrawn_ns: f64,
    /// For each method, the thread time that its own slices should have covered and did not.
    unreached_ns: FxHashMap<u64, f64>,
    /// For each method, the thread time that has passed and that none of its slices represents yet.
    owed_ns: FxHashMap<u64, f64>,
    threads: EvenPoints,
    /// How long the budget took to earn the cost of the last slice.
    wait_ns: f64,
    cost_ns: f64,
    calls: f64,
    watched_ns: f64,
    noted_ns: u64,
    active_ns: Option<u64>,
    called_ns: Option<u64>,
    /// With `--method`, each target's empty turns in a row. Otherwise each method's samples.
    scores: FxHashMap<u64, f32>,
    halved_ns: u64,
    /// Without `--method`, the methods that its slices are drawn for, and its samples in them.
    pub counted: Vec<u64>,
    pub heat: f32,
}

impl Pool {
    pub fn new(random: &mut Rng) -> Self {
        Self {
            tids: Vec::new(),
            phase: Phase::Census { from_ns: 0 },
            undrawn_ns: 0.0,
            unreached_ns: FxHashMap::default(),
            owed_ns: FxHashMap::default(),
            threads: EvenPoints::for_threads(random),
            wait_ns: 0.0,
            cost_ns: 0.0,
            calls: 0.0,
            watched_ns: 0.0,
            noted_ns: 0,
            active_ns: None,
            called_ns: None,
            scores: FxHashMap::default(),
            halved_ns: 0,
            counted: Vec::new(),
            heat: 0.0,
        }
    }

    pub fn is_census(&self, now_ns: u64) -> bool {
        matches!(self.phase, Phase::Census { from_ns } if from_ns <= now_ns)
    }

    pub fn is_active(&self, now_ns: u64) -> bool {
        self.active_ns.is_some_and(|active_ns| now_ns < active_ns + IDLE_NS)
    }

    /// Whether a named method was seen on its threads lately.
    pub fn has_called(&self, within_ns: u64, now_ns: u64) -> bool {
        self.called_ns.is_some_and(|called_ns| now_ns < called_ns + within_ns)
    }

    pub fn note_progress(&mut self, new: Progress, now_ns: u64) {
        let passed_ns = now_ns.saturating_sub(std::mem::replace(&mut self.noted_ns, now_ns));
        if passed_ns != 0 || new.calls != 0 {
            let age = passed_ns as f64 / MEMORY_NS + f64::from(new.calls) / MEMORY_CALLS / 2.0;
            for sum in [&mut self.cost_ns, &mut self.calls, &mut self.watched_ns] {
                *sum *= (-age).exp();
            }
        }
        self.cost_ns += new.cost_ns as f64;
        self.calls += f64::from(new.calls);
        self.watched_ns += new.watched_ns as f64;
    }

    pub fn note_activity(&mut self, now_ns: u64) {
        self.active_ns = Some(now_ns);
    }

    /// The share of the time that watching all its threads would take.
    pub fn census_share(&self) -> f64 {
        self.tids.len() as f64 * self.cost_ns / self.watched_ns.max(1.0)
    }

    pub fn plan_cycle(&mut self, from_ns: u64, allowance: &Allowance, random: &mut Rng) {
        let size = self.tids.len() as f64;
        let filling_ns = f64::from(allowance.window_calls) * self.watched_ns / self.calls;
        let longest_ns =
            (size * SLICE_PER_THREAD_NS).clamp(LONGEST_SLICES_NS.0, LONGEST_SLICES_NS.1);
        // A thread that often sleeps is dear to watch even if it makes no call.
        let affordable_ns =
            allowance.share * allowance.longest_wait_ns * size / self.census_share();
        let longest_ns = longest_ns.min(affordable_ns.max(MIN_TIMED_SLICE_NS));
        let (wanted_ns, length) = match filling_ns < MIN_TIMED_SLICE_NS {
            true => ((SLICE_MARGIN * filling_ns).max(SLICE_PER_THREAD_NS), allowance.window_calls),
            false => (filling_ns.min(longest_ns), BURST_ROOM * allowance.window_calls),
        };
        let window_ns = self.census_share() / size * filling_ns.min(wanted_ns);
        // At random, so that cycles cannot fall into step with the program.
        let most_ns = allowance.longest_wait_ns;
        let most_ns = (WAIT_GROWTH * self.wait_ns).clamp(most_ns / WAIT_GROWTH.powi(2), most_ns);
        self.wait_ns = (window_ns.max(LOADER_NS_PER_WINDOW) / allowance.share).min(most_ns);
        let between_ns = self.wait_ns * (0.8 + 0.4 * random.f64());
        let between_ns = between_ns.max(wanted_ns / size * (1.0 / allowance.most_watched - 1.0));
        let threads = (wanted_ns / between_ns).floor().clamp(1.0, size);
        let slices = (threads * between_ns / wanted_ns).ceil();
        let slice_ns = (threads * between_ns / slices) as u64;
        self.phase = Phase::Slices(Cycle {
            slice_at_ns: from_ns + slice_ns * random.u64(..slices as u64),
            slice_ns,
            slices,
            threads: threads as usize,
            length: length.min(allowance.most_window_calls),
            ends_ns: from_ns + slice_ns * slices as u64,
        });
    }

    /// The threads for a cycle's slice, and the probability that one is watched at a given time.
    pub fn draw_threads(&mut self, cycle: &Cycle) -> (Vec<u32>, f64) {
        let size = self.tids.len();
        let (first, count) =
            ((self.threads.next() * size as f64) as usize, cycle.threads.min(size));
        let tids = (0..count).map(|index| self.tids[(first + index * size / count) % size]);
        (tids.collect(), count as f64 / size as f64 / cycle.slices)
    }

    /// `callees` are those of the targets that `--depth` added, in ascending order.
    fn weights_of(&self, targets: &[u64], callees: &[u64]) -> Vec<f64> {
        let empty_turns = |method| self.scores.get(method).copied().unwrap_or(0.0);
        let named = targets.len().saturating_sub(callees.len()).max(1) as f64;
        let of_callee = (CALLEE_TURNS * named / callees.len() as f64).min(1.0);
        let most = |method| if callees.binary_search(method).is_ok() { of_callee } else { 1.0 };
        targets.iter().map(|method| most(method) / f64::from(1.0 + empty_turns(method))).collect()
    }

    /// One of the named methods for a turn, and the probability of drawing it.
    pub fn draw_target(
        &self,
        (targets, callees): (&[u64], &[u64]),
        point: f64,
    ) -> Option<(u64, f64)> {
        let (index, probability) = draw_by_weight(&self.weights_of(targets, callees), point)?;
        Some((targets[index], probability))
    }

    /// Chooses the method for a slice that represents `time_ns` of thread time. The method that is
    /// owed the most time gets it, so that each method's slices represent all the time.
    pub fn draw_for_slice(
        &mut self,
        (targets, callees): (&[u64], &[u64]),
        time_ns: f64,
        random: &mut Rng,
    ) -> Option<(u64, f64)> {
        let (methods, weights) = match targets.is_empty() {
            true => (&self.counted[..], vec![1.0; self.counted.len()]),
            false => (targets, self.weights_of(targets, callees)),
        };
        if self.owed_ns.len() > 4 * methods.len() {
            self.owed_ns.retain(|method, _| methods.binary_search(method).is_ok());
            self.unreached_ns.retain(|method, _| methods.binary_search(method).is_ok());
        }
        let total: f64 = weights.iter().sum();
        let owed_slices = methods.iter().zip(weights).map(|(method, weight)| {
            // Under a nanosecond, to break ties. A larger start would stay in the method's total.
            let owed_ns = self.owed_ns.entry(*method).or_insert_with(|| random.f64());
            *owed_ns += time_ns;
            (*owed_ns * weight, *method, weight / total)
        });
        let (_, method, probability) = owed_slices.max_by(|a, b| a.0.total_cmp(&b.0))?;
        *self.owed_ns.get_mut(&method)? -= time_ns / probability;
        Some((method, probability))
    }

    /// A part of a slice that was drawn with `probability` has gone unwatched.
    pub fn note_unreached(&mut self, method: u64, time_ns: u64, probability: f64) {
        *self.unreached_ns.entry(method).or_default() += time_ns as f64 / probability;
    }

    pub fn take_unreached_ns(&mut self, method: u64, method_probability: f64) -> u64 {
        let own_ns = self.unreached_ns.remove(&method).unwrap_or(0.0);
        (own_ns + std::mem::take(&mut self.undrawn_ns) / method_probability) as u64
    }

    pub fn note_call_of_target(&mut self, method: u64, now_ns: u64) {
        self.scores.remove(&method);
        self.called_ns = Some(now_ns);
    }

    /// While no target is called at all, an empty turn says nothing of which one will be.
    pub fn note_empty_turn(&mut self, method: u64, now_ns: u64) {
        if self.has_called(IDLE_NS, now_ns) {
            let turns = self.scores.entry(method).or_default();
            *turns = MAX_EMPTY_TURNS.min(*turns + 1.0);
        }
    }

    pub fn note_countable_sample(&mut self, method: u64, weight: f32, now_ns: u64) {
        *self.scores.entry(method).or_default() += weight;
        self.note_activity(now_ns);
    }

    pub fn forget_method(&mut self, method: u64) {
        self.scores.remove(&method);
    }

    /// Chooses the hottest methods for slices. A pool of one thread gets none: the windows that its
    /// samples open count well enough, and slices would displace them.
    pub fn choose_counted_methods(&mut self, now_ns: u64) {
        if now_ns > self.halved_ns + HALF_LIFE_NS / 4 {
            self.halved_ns = now_ns;
            self.scores.values_mut().for_each(|samples| *samples /= 2.0);
            self.scores.retain(|_, samples| *samples > SAMPLES_TO_KEEP);
        }
        let mut hottest = Vec::from_iter(self.scores.iter().map(|(method, it)| (*method, *it)));
        hottest.sort_unstable_by(|a, b| b.1.total_cmp(&a.1));
        let is_wanted = self.tids.len() > 1 && self.is_active(now_ns);
        hottest.truncate(if is_wanted { COUNTED_METHODS } else { 0 });
        self.heat = hottest.iter().map(|(_, samples)| samples).sum();
        self.counted = hottest.into_iter().map(|(method, _)| method).collect();
        self.counted.sort_unstable();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_method_keeps_a_quarter_of_the_turns_among_its_callees() {
        let (pool, targets) = (Pool::new(&mut Rng::with_seed(1)), Vec::from_iter(0..13));
        assert_eq!(pool.draw_target((&targets, &targets[1..]), 0.1), Some((0, 0.25)));
        assert_eq!(pool.draw_target((&targets, &[]), 0.1), Some((1, 1.0 / 13.0)));
    }
}
