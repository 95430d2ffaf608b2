//! Weights for windows that samples opened: their calls share the CPU time that the samples show.

use std::panic::resume_unwind;
use std::thread;

use rustc_hash::FxHashMap;

use crate::recording::model::*;
use crate::recording::trace::Trace;

/// Windows are pooled until they hold this many calls, so that their mean is a steady divisor.
const STRATUM_CALLS: u32 = 256;

/// A pool also ends where the typical call doubles or halves between windows of so many calls.
const CALLS_TO_SHOW_A_PACE: u32 = 8;

type CodeKey = (JvmId, MethodId, Tier);

/// The calls of one method and tier in one sampled window.
#[derive(Default)]
struct Part {
    open_ns: u64,
    calls: u32,
    is_target: bool,
    cpu_ns: f64,
    log_cpu: f64,
    shares: f64,
    shared_cpu_ns: f64,
}

#[derive(Clone)]
struct Stratum {
    from_ns: u64,
    targets_only: bool,
    scale: f64,
}

type Strata = FxHashMap<CodeKey, Vec<Stratum>>;

#[derive(Default)]
pub struct Builder(FxHashMap<CodeKey, Vec<Part>>);

#[derive(Default)]
pub struct Weights(Strata);

fn same_code(a: &Invocation, b: &Invocation) -> bool {
    (a.method, a.tier) == (b.method, b.tier)
}

impl Builder {
    pub fn add(&mut self, window: &Window, jvm: JvmId, follows_time: bool) {
        let (mut shares, speaker) = (shares(window, follows_time).into_iter(), speaker(window));
        for run in window.invocations.chunk_by(same_code) {
            let Invocation { method, tier, .. } = run[0];
            let parts = self.0.entry((jvm, method, tier)).or_default();
            let mut part = parts.pop_if(|part| part.open_ns == window.open_ns).unwrap_or(Part {
                open_ns: window.open_ns,
                is_target: Some(method) == speaker,
                ..Part::default()
            });
            for (call, share) in run.iter().zip(&mut shares) {
                part.calls = part.calls.saturating_add(1);
                // Samples that fall due during its two traps are taken inside the call.
                part.cpu_ns += call.cpu_ns as f64 + 2.0 * f64::from(window.trap_cost_ns);
                part.log_cpu += f64::from((call.cpu_ns.max(RESOLUTION_NS) as f32).log2());
                part.shares += share;
                part.shared_cpu_ns += share * call.cpu_ns as f64;
            }
            parts.push(part);
        }
    }

    pub fn finish(mut self, trace: &Trace) -> Weights {
        let strata: Strata =
            self.0.iter_mut().map(|(key, parts)| (*key, stratify(parts))).collect();
        // Following each sample's frames is a sixth of a report's time, so two threads share it.
        let (early, late) = trace.samples.split_at(trace.samples.len() / 2);
        let (mut strata, late) = thread::scope(|scope| {
            let late = scope.spawn(|| with_sampled_time(&strata, late, trace));
            (with_sampled_time(&strata, early, trace), late.join())
        });
        let late = late.unwrap_or_else(|panic| resume_unwind(panic));
        for (key, strata) in &mut strata {
            strata.iter_mut().zip(&late[key]).for_each(|(both, late)| both.scale += late.scale);
            scale_to_samples(strata, &self.0[key]);
        }
        Weights(strata)
    }
}

/// `scale` first collects the sampled time, and is then divided among the calls.
fn with_sampled_time(strata: &Strata, samples: &[Sample], trace: &Trace) -> Strata {
    // With each, the stratum of the latest sample: the next one is nearly always in it too.
    let mut strata: FxHashMap<_, _> =
        strata.iter().map(|(key, strata)| (*key, (strata.clone(), 0))).collect();
    for sample in samples {
        let jvm = trace.thread(sample.thread).jvm;
        let period_ns = trace.header(jvm).sample_period_ns as f64;
        for frame in trace.frames_leaf_first(sample.stack) {
            if let FrameKind::Java(tier) = frame.kind
                && let Some((strata, latest)) = strata.get_mut(&(jvm, frame.method, tier))
            {
                let has_begun =
                    |index: usize| strata.get(index).is_some_and(|it| it.from_ns <= sample.time_ns);
                if !has_begun(*latest) || has_begun(*latest + 1) {
                    *latest = stratum_at(strata, sample.time_ns);
                }
                strata[*latest].scale += period_ns;
            }
        }
    }
    strata.into_iter().map(|(key, (strata, _))| (key, strata)).collect()
}

impl Weights {
    pub fn of(&self, window: &Window, jvm: JvmId, follows_time: bool) -> Vec<f64> {
        let (mut weights, speaker) = (shares(window, follows_time), speaker(window));
        let mut shares = weights.iter_mut();
        for run in window.invocations.chunk_by(same_code) {
            let Invocation { method, tier, .. } = run[0];
            let strata = self.0.get(&(jvm, method, tier));
            let stratum = strata.map(|strata| &strata[stratum_at(strata, window.open_ns)]);
            let speaks = |stratum: &&Stratum| Some(method) == speaker || !stratum.targets_only;
            let scale = stratum.filter(speaks).map_or(0.0, |stratum| stratum.scale);
            shares.by_ref().take(run.len()).for_each(|share| *share = 1.0 + scale * *share);
        }
        weights
    }
}

/// Calls that a window caught on the side come from one caller only. They speak for the others
/// only where no window aimed at their method.
fn stratify(parts: &mut [Part]) -> Vec<Stratum> {
    parts.sort_by_key(|part| part.open_ns);
    let targets_only = parts.iter().any(|part| part.is_target);
    let speaking = || parts.iter().filter(|part| part.is_target || !targets_only);
    let mut calls_left: u64 = speaking().map(|part| u64::from(part.calls)).sum();
    let mut strata = vec![Stratum { from_ns: 0, targets_only, scale: 0.0 }];
    let (mut calls, mut previous_ns) = (0u32, 0);
    let mut previous_pace = None::<f64>;
    for part in speaking() {
        // By the geometric mean, which a few slow calls do not move.
        let pace =
            (part.calls >= CALLS_TO_SHOW_A_PACE).then(|| part.log_cpu / f64::from(part.calls));
        let has_changed =
            pace.zip(previous_pace).is_some_and(|(now, before)| (now - before).abs() > 1.0);
        previous_pace = pace.or(previous_pace);
        if has_changed || calls >= STRATUM_CALLS && calls_left >= u64::from(STRATUM_CALLS) {
            let from_ns = part.open_ns.midpoint(previous_ns).saturating_add(1).min(part.open_ns);
            strata.push(Stratum { from_ns, targets_only, scale: 0.0 });
            calls = 0;
        }
        calls = calls.saturating_add(part.calls);
        calls_left -= u64::from(part.calls);
        previous_ns = part.open_ns;
    }
    strata
}

fn stratum_at(strata: &[Stratum], time_ns: u64) -> usize {
    strata.partition_point(|stratum| stratum.from_ns <= time_ns) - 1
}

/// Makes the weighted CPU time of each stratum's calls equal to what its samples show.
fn scale_to_samples(strata: &mut [Stratum], parts: &[Part]) {
    let mut sums = vec![(0.0, 0.0); strata.len()];
    for part in parts {
        let index = stratum_at(strata, part.open_ns);
        strata[index].scale -= part.cpu_ns;
        if part.is_target || !strata[index].targets_only {
            sums[index].0 += part.shares;
            sums[index].1 += part.shared_cpu_ns;
        }
    }
    for (stratum, (shares, shared_cpu_ns)) in strata.iter_mut().zip(sums) {
        // Calls below the resolution are counted as if they took that long: a lower bound.
        let divisor = f64::max(shared_cpu_ns, shares * RESOLUTION_NS as f64);
        stratum.scale = if divisor > 0.0 { stratum.scale.max(0.0) / divisor } else { 0.0 };
    }
}

/// The method that a sampled window speaks for: its target, unless its times are in doubt.
fn speaker(window: &Window) -> Option<MethodId> {
    let is_sure = |call: &Invocation| !call.flags.contains(Flags::MANY_PROBES);
    window.invocations.iter().all(is_sure).then_some(window.target)
}

/// For each call, the inverse of its method's CPU time in the window, as the other calls show it.
fn shares(window: &Window, follows_time: bool) -> Vec<f64> {
    let calls = &window.invocations;
    if !follows_time {
        return vec![1.0; calls.len()];
    }
    let mut totals: FxHashMap<(MethodId, Tier), [f64; 3]> = FxHashMap::default();
    for call in calls {
        let [count, cpu_ns, wall_ns] = totals.entry((call.method, call.tier)).or_default();
        *count += 1.0;
        *cpu_ns += call.cpu_ns as f64;
        *wall_ns += call.wall_ns as f64;
    }
    let since_open_ns = |time_ns: u64| time_ns.saturating_sub(window.open_ns).max(1) as f64;
    let taking_ns = since_open_ns(window.close_ns);
    let span_ns = calls.iter().map(|call| since_open_ns(call.end_ns)).fold(taking_ns, f64::max);
    // A later part of a window may have no length, and hold only calls that began before it.
    let began_here = calls.first().is_some_and(|first| first.start_ns >= window.open_ns);
    let ran_out_of_time = window.end == WindowEnd::Deadline && began_here;
    let share = |call: &Invocation| {
        let [count, cpu_ns, wall_ns] = totals[&(call.method, call.tier)];
        if count < 2.0 {
            return 1.0 / cpu_ns.max(RESOLUTION_NS as f64);
        }
        let mean_ns = (cpu_ns - call.cpu_ns as f64) / (count - 1.0);
        let share = 1.0 / (count * mean_ns.max(RESOLUTION_NS as f64));
        if !ran_out_of_time {
            return share;
        }
        // Where time ran out, a slow call left less of it to the others, and the last one overran.
        let left_ns = |taken_ns: f64| (span_ns - taken_ns).max(RESOLUTION_NS as f64);
        share * left_ns(call.wall_ns as f64) / left_ns(wall_ns / count) * span_ns / taking_ns
    };
    calls.iter().map(share).collect()
}
