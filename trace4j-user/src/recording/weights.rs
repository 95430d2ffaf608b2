//! Derives how many real calls each timed call stands for. `docs/accuracy.md` has the reasoning.
//!
//! A call stands for itself plus a share of the calls that no window saw. Windows of a fixed
//! length favour times when calls are slow, so the share follows the pace of the call's window.
//! That pace is measured on the *other* calls of the window: a weight that depended on the call's
//! own duration would thin out the tail.

use rustc_hash::FxHashMap;

use super::model::*;
use super::trace::Trace;

/// Windows are pooled until they hold this many calls, so that their mean is a steady divisor.
const STRATUM_CALLS: u32 = 256;

/// A pool also ends where the typical call doubles or halves between windows of so many calls.
const CALLS_TO_SHOW_A_PACE: u32 = 8;

type CodeKey = (JvmId, MethodId, Tier);

/// The calls of one method and tier in one sampled window.
struct SampledPart {
    open_ns: u64,
    calls: u32,
    is_target: bool,
    cpu_ns: f64,
    log_cpu: f64,
    shares: f64,
    shared_cpu_ns: f64,
}

struct NamedPart {
    ordinal: usize,
    unwatched_before_ns: u64,
    watched: bool,
}

/// Gathers what the weights depend on during the first pass over the windows.
#[derive(Default)]
pub(super) struct WeightsBuilder {
    sampled: FxHashMap<CodeKey, Vec<SampledPart>>,
    named: FxHashMap<(JvmId, u32, MethodId), Vec<NamedPart>>,
    windows: usize,
}

struct Stratum {
    from_ns: u64,
    targets_only: bool,
    scale: f64,
}

#[derive(Default)]
pub(super) struct Weights {
    strata: FxHashMap<CodeKey, Vec<Stratum>>,
    /// By window ordinal: the unwatched time that a named window speaks for.
    unwatched_ns: Vec<f32>,
}

impl WeightsBuilder {
    pub(super) fn add(&mut self, window: &Window, thread: &Thread, follows_time: bool) {
        if let Selection::Named { unwatched_before_ns } = window.selection {
            // A window that saw calls but timed none has nothing to carry a weight: it is a gap.
            let is_gap = window.invocations.is_empty() && window.untimed_calls != 0;
            let open_ns = window.close_ns - window.open_ns;
            let watched = open_ns > 0 && !is_gap;
            let unwatched_before_ns =
                unwatched_before_ns.saturating_add(if is_gap { open_ns } else { 0 });
            let part = NamedPart { ordinal: self.windows, unwatched_before_ns, watched };
            self.named.entry((thread.jvm, thread.tid, window.target)).or_default().push(part);
        } else {
            let shares = sampled_shares(window, follows_time);
            let speaker = speaker(window);
            for (call, share) in window.invocations.iter().zip(shares) {
                let parts = self.sampled.entry((thread.jvm, call.method, call.tier)).or_default();
                if parts.last().is_none_or(|part| part.open_ns != window.open_ns) {
                    parts.push(SampledPart {
                        open_ns: window.open_ns,
                        calls: 0,
                        is_target: Some(call.method) == speaker,
                        cpu_ns: 0.0,
                        log_cpu: 0.0,
                        shares: 0.0,
                        shared_cpu_ns: 0.0,
                    });
                }
                let part = parts.last_mut().expect("just made sure of one");
                part.calls = part.calls.saturating_add(1);
                // Samples that fall due during its two traps are taken inside the call.
                part.cpu_ns += call.cpu_ns as f64 + 2.0 * f64::from(window.trap_cost_ns);
                part.log_cpu += (call.cpu_ns.max(RESOLUTION_NS) as f64).log2();
                part.shares += share;
                part.shared_cpu_ns += share * call.cpu_ns as f64;
            }
        }
        self.windows += 1;
    }

    pub(super) fn finish(mut self, trace: &Trace) -> Weights {
        let mut unwatched_ns = vec![0.0; self.windows];
        for parts in self.named.values() {
            share_gaps(parts, &mut unwatched_ns);
        }
        let mut strata: FxHashMap<_, _> =
            self.sampled.iter_mut().map(|(key, parts)| (*key, stratify(parts))).collect();
        // `scale` first collects the sampled time, and is then divided among the calls.
        for sample in &trace.samples {
            let jvm = trace.thread(sample.thread).jvm;
            let period_ns = trace.header(jvm).sample_period_ns as f64;
            for frame in trace.frames_leaf_first(sample.stack) {
                if let FrameKind::Java(tier) = frame.kind
                    && let Some(strata) = strata.get_mut(&(jvm, frame.method, tier))
                {
                    let index = stratum_at(strata, sample.time_ns);
                    strata[index].scale += period_ns;
                }
            }
        }
        for (key, strata) in &mut strata {
            scale_to_samples(strata, &self.sampled[key]);
        }
        Weights { strata, unwatched_ns }
    }
}

/// Gives each gap to the windows on both sides of the one that ends it, half each. That one gets
/// none: after a short gap it is still inside the last burst, so it would count bursts short.
fn share_gaps(parts: &[NamedPart], unwatched_ns: &mut [f32]) {
    let watched: Vec<_> = parts.iter().filter(|part| part.watched).collect();
    let Some(last) = watched.len().checked_sub(1) else { return };
    let mut next: usize = 0;
    for part in parts {
        for neighbour in [next.saturating_sub(1), last.min(next + 1)] {
            unwatched_ns[watched[neighbour].ordinal] += part.unwatched_before_ns as f32 / 2.0;
        }
        next += usize::from(part.watched);
    }
}

/// Calls that a window caught on the side come from one caller only. They speak for the others
/// only where no window aimed at their method.
fn stratify(parts: &mut [SampledPart]) -> Vec<Stratum> {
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
fn scale_to_samples(strata: &mut [Stratum], parts: &[SampledPart]) {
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

impl Weights {
    /// The weight of each invocation of the `ordinal`th window.
    pub(super) fn of(&self, ordinal: usize, window: &Window, jvm: JvmId, timely: bool) -> Vec<f64> {
        let calls = &window.invocations;
        if window.selection == Selection::Sampled {
            let speaker = speaker(window);
            let weight = |(call, share): (&Invocation, f64)| {
                let Some(strata) = self.strata.get(&(jvm, call.method, call.tier)) else {
                    return 1.0;
                };
                let stratum = &strata[stratum_at(strata, window.open_ns)];
                let speaks = Some(call.method) == speaker || !stratum.targets_only;
                if speaks { 1.0 + stratum.scale * share } else { 1.0 }
            };
            return calls.iter().zip(sampled_shares(window, timely)).map(weight).collect();
        }
        let unwatched_ns = f64::from(self.unwatched_ns.get(ordinal).copied().unwrap_or(0.0));
        let targets: Vec<_> = calls.iter().filter(|call| call.method == window.target).collect();
        let timed = targets.len() as f64;
        let seen_per_timed = (timed + f64::from(window.untimed_calls)) / timed;
        let mut rates = call_rates(window, &targets).into_iter();
        // A callee follows the call that it is part of, and stands for as many.
        let mut weight = 1.0;
        let weigh = |call: &Invocation| {
            if let Some(calls_per_ns) =
                (call.method == window.target).then(|| rates.next()).flatten()
            {
                weight = seen_per_timed * (1.0 + unwatched_ns * calls_per_ns / timed);
            }
            weight
        };
        calls.iter().map(weigh).collect()
    }
}

/// The method that a sampled window speaks for: its target, unless its times are in doubt.
fn speaker(window: &Window) -> Option<MethodId> {
    let is_sure = |call: &Invocation| !call.flags.contains(Flags::MANY_PROBES);
    window.invocations.iter().all(is_sure).then_some(window.target)
}

/// For each call, the inverse of its method's CPU time in the window, as the other calls show it.
fn sampled_shares(window: &Window, follows_time: bool) -> Vec<f64> {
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
    let share = |call: &Invocation| {
        let [count, cpu_ns, wall_ns] = totals[&(call.method, call.tier)];
        if count < 2.0 {
            return 1.0 / cpu_ns.max(RESOLUTION_NS as f64);
        }
        let mean_ns = (cpu_ns - call.cpu_ns as f64) / (count - 1.0);
        let share = 1.0 / (count * mean_ns.max(RESOLUTION_NS as f64));
        if window.end != WindowEnd::Deadline {
            return share;
        }
        // Where time ran out, a slow call left less of it to the others, and the last one overran.
        let left_ns = |taken_ns: f64| (span_ns - taken_ns).max(RESOLUTION_NS as f64);
        share * left_ns(call.wall_ns as f64) / left_ns(wall_ns / count) * span_ns / taking_ns
    };
    calls.iter().map(share).collect()
}

/// For each call, the rate of calls when the window opened, estimated without that call's gap.
///
/// A window that opens at a random moment waits `r` for its first call and then sees `k` gaps
/// that add up to `s`. Averaged over that moment, `(k + 1) s / (r + s)²` is the true rate, for
/// steady, random and bursty arrivals alike.
fn call_rates(window: &Window, calls: &[&Invocation]) -> Vec<f64> {
    let count = calls.len() as f64;
    let watched_ns = window.close_ns.saturating_sub(window.open_ns).saturating_sub(window.probe_ns);
    let floor_ns = RESOLUTION_NS as f64;
    let stopped_by_count = matches!(window.end, WindowEnd::Full | WindowEnd::TrapsSpent);
    if !stopped_by_count || calls.len() < 3 {
        return vec![count / (watched_ns as f64).max(count * floor_ns); calls.len()];
    }
    let probe_ns = window.probe_ns as f64 / count;
    let gaps_ns: Vec<f64> = calls
        .windows(2)
        .map(|pair| pair[1].start_ns.saturating_sub(pair[0].start_ns) as f64 - probe_ns)
        .collect();
    let all_gaps_ns: f64 = gaps_ns.iter().sum();
    let wait_ns = calls[0].start_ns.saturating_sub(window.open_ns) as f64;
    let rate = |index: usize| {
        let (gaps, sum_ns) = match gaps_ns.get(index) {
            Some(own_ns) => (count - 2.0, all_gaps_ns - own_ns),
            None => (count - 1.0, all_gaps_ns),
        };
        let sum_ns = sum_ns.max(gaps * floor_ns);
        (gaps + 1.0) * sum_ns / (wait_ns + sum_ns).powi(2)
    };
    (0..calls.len()).map(rate).collect()
}
