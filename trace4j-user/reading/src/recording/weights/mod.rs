//! Derives how many real calls each timed call stands for. `docs/accuracy.md` has the reasoning.
//!
//! A method's calls are counted in two independent ways: by the time that windows watched
//! (`by_time`), and by the CPU time that samples show (`by_samples`). `blend` weighs the two by
//! their errors, and shares the calls that no window saw among those that one did. Where
//! both are unsure, what its threads allocate (`by_allocation`) places the count in their interval.

mod blend;
mod by_allocation;
mod by_samples;
mod by_time;
mod draws;
mod estimate;
mod evidence;
mod lasting;
mod long_calls;
mod long_share;
mod samples;
mod shares;

use rustc_hash::FxHashMap;

use self::draws::Draws;
pub use self::estimate::CountCheck;
pub(crate) use self::estimate::{Estimate, student_95};
use self::evidence::Evidence;
pub(crate) use self::lasting::LastingFrame;
use self::samples::Samples;
use self::shares::Share;
use super::model::*;
use super::sampling::{Draw, Reach, SampleContext, pool_of};
use super::slow::SlowCall;
use super::stacks::Stacks;

/// What the weights rest on, besides the windows.
pub(super) struct Recorded<'a> {
    pub duration_ns: u64,
    /// One for each JVM.
    pub headers: Vec<&'a Header>,
    pub threads: &'a [Thread],
    pub methods: &'a [Method],
    pub stacks: &'a Stacks,
    pub samples: &'a [Sample],
    /// One for each sample.
    pub contexts: &'a [SampleContext],
    pub slow_calls: &'a [SlowCall],
    pub losses: &'a [Loss],
}

impl Recorded<'_> {
    fn sample(&self, index: u32) -> (&Sample, SampleContext) {
        (&self.samples[index as usize], self.contexts[index as usize])
    }
}

type MethodKey = (JvmId, MethodId);

/// The time of a JVM's Java threads, and of those among them that could not be armed.
#[derive(Clone, Copy, Default)]
struct ThreadTime {
    all_ns: f64,
    unarmed_ns: f64,
}

/// Gathers what the weights depend on during the first pass over the windows.
#[derive(Default)]
pub(super) struct WeightsBuilder {
    methods: FxHashMap<MethodKey, Evidence>,
    thread_times: FxHashMap<JvmId, ThreadTime>,
    draws: Draws,
    windows: usize,
}

/// A call's weight is `1 + scale * (share + offset)`, with its share from [`shares::of`].
#[derive(Clone, Copy)]
struct Factors {
    ordinal: usize,
    method: MethodId,
    tier: Tier,
    is_long: bool,
    scale: f32,
    offset: f32,
}

/// What is known of one method in one JVM.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    pub estimate: Estimate,
    /// These two only for a target of `--method`.
    pub watched_share: Option<f64>,
    pub check: Option<CountCheck>,
}

#[derive(Default)]
pub(super) struct Weights {
    /// In the order of the windows.
    factors: Vec<Factors>,
    draws: Draws,
    summaries: FxHashMap<MethodKey, Summary>,
    slow_calls: FxHashMap<MethodKey, Vec<LastingFrame>>,
}

impl WeightsBuilder {
    pub(super) fn add(
        &mut self,
        window: &Window,
        draw: Option<Draw>,
        thread: &Thread,
        header: &Header,
        start_ns: u64,
    ) {
        let follows_time = header.event_follows_time;
        if draw.is_none() {
            self.draws.add(self.windows, window, thread, start_ns);
        }
        let draw = self.draws.of(self.windows, window, draw);
        let target = self.methods.entry((thread.jvm, window.target)).or_default();
        target.add_window(window, &draw, (thread.tid, pool_of(&thread.name)), follows_time);
        let shares = shares::of(window, &draw, follows_time);
        let mut calls = Vec::from_iter(window.invocations.iter().zip(shares));
        // Any other callee of a named method stands for as many calls as its caller does.
        calls.retain(|(call, _)| {
            call.method == window.target || window.selection == Selection::Sampled
        });
        let key = |(call, share): &(&Invocation, Share)| (call.method, call.tier, share.is_long());
        calls.sort_by_key(key);
        for same in calls.chunk_by(|a, b| key(a) == key(b)) {
            let evidence = self.methods.entry((thread.jvm, same[0].0.method)).or_default();
            evidence.add_calls(self.windows, window, &draw, pool_of(&thread.name), same);
        }
        self.windows += 1;
    }

    pub(super) fn add_reach(&mut self, reach: &Reach) {
        let time = self.thread_times.entry(reach.jvm).or_default();
        time.all_ns += reach.thread_ns as f64;
        time.unarmed_ns += reach.unarmed_thread_ns.min(reach.thread_ns) as f64;
        for (method, count) in &reach.samples {
            self.methods.entry((reach.jvm, *method)).or_default().reached_samples +=
                f64::from(*count);
        }
    }

    pub(super) fn finish(mut self, recorded: &Recorded<'_>) -> Weights {
        lasting::add_to(&mut self.methods, recorded);
        let by_thread = samples::by_thread(recorded);
        let samples = Samples::add_to(&mut self.methods, &self.thread_times, &by_thread, recorded);
        let by_allocation = by_allocation::counts(&self.methods, &by_thread, recorded);
        let mut weights = Weights { draws: self.draws, ..Weights::default() };
        for (key, mut evidence) in self.methods {
            let summary = blend::weigh(
                &mut evidence,
                &samples[key.0.index()],
                by_allocation.get(&key).copied(),
            );
            weights.summaries.insert(key, summary);
            weights.factors.extend(evidence.parts.iter().map(|part| Factors {
                ordinal: part.ordinal,
                method: key.1,
                tier: part.tier,
                is_long: part.is_long,
                scale: part.scale as f32,
                offset: part.offset as f32,
            }));
            if !evidence.slow_calls.is_empty() {
                weights.slow_calls.insert(key, evidence.slow_calls);
            }
        }
        weights.factors.sort_unstable_by_key(|factors| factors.ordinal);
        weights
    }
}

impl Weights {
    pub(super) fn summary(&self, jvm: JvmId, method: MethodId) -> Option<&Summary> {
        self.summaries.get(&(jvm, method))
    }

    pub(super) fn slow_calls(&self, jvm: JvmId, method: MethodId) -> &[LastingFrame] {
        self.slow_calls.get(&(jvm, method)).map_or(&[], Vec::as_slice)
    }

    /// The weight of each invocation of the `ordinal`th window.
    pub(super) fn of(
        &self,
        ordinal: usize,
        window: &Window,
        draw: Option<Draw>,
        (jvm, follows_time): (JvmId, bool),
    ) -> Vec<f64> {
        let own = &self.factors[self.factors.partition_point(|it| it.ordinal < ordinal)..];
        let own = &own[..own.iter().take_while(|it| it.ordinal == ordinal).count()];
        let shares = shares::of(window, &self.draws.of(ordinal, window, draw), follows_time);
        let mut caller_weight = 1.0;
        let weigh = |(call, share): (&Invocation, Share)| {
            let key = (call.method, call.tier, share.is_long());
            match own.iter().find(|it| (it.method, it.tier, it.is_long) == key) {
                Some(it) => {
                    caller_weight = 1.0 + f64::from(it.scale) * (share.share + f64::from(it.offset))
                }
                // Its own windows stand for it.
                None if self
                    .summary(jvm, call.method)
                    .is_some_and(|it| it.estimate.timed > 0.0) =>
                {
                    return 1.0;
                }
                None => {}
            }
            caller_weight
        };
        window.invocations.iter().zip(shares).map(weigh).collect()
    }
}
