//! A method's mean call in one recording, and how uncertain it is.

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

use super::crowding::{Load, LoadSums, TierTimes, jit_lag, running_tiers};
use crate::analysis::estimate::unmounted_calls;
use crate::analysis::profile::{Profile, ratio};
use crate::analysis::report::named_methods;
use crate::analysis::timeline::Timeline;
use crate::analysis::{Metric, View};
use crate::recording::{Exit, MethodId, Selection};

/// Fewer clusters than this give no usable variance.
const MIN_CLUSTERS: usize = 3;

/// A window on a named method may last the whole run, so its calls are divided this many ways.
const NAMED_RUNS: usize = 5;

/// Neighbouring windows are alike too, so the variance is also taken between this many stretches.
const STRETCHES: usize = 10;

/// With fewer samples inside a method, only its own calls say in which tiers it ran.
const MIN_TIER_SAMPLES: f64 = 10.0;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Estimate {
    pub invocations: u64,
    pub windows: usize,
    pub estimated_calls: f64,
    pub mean: f64,
    /// Of the application's CPU time, callees included.
    pub share: f64,
    #[serde(skip)]
    pub(super) error: Option<Error>,
    #[serde(skip)]
    pub(super) named: bool,
    /// Named, or chosen by a filter.
    #[serde(skip)]
    pub(super) asked_for: bool,
    /// `None` if the recording does not have the method.
    #[serde(skip)]
    pub(super) id: Option<MethodId>,
    #[serde(skip)]
    pub(super) inlined_share: f64,
    #[serde(skip)]
    pub(super) mean_cpu_ns: f64,
    /// The part of the mean in which the thread was blocked.
    #[serde(skip)]
    pub(super) blocked_share: f64,
    /// What a trap cost beside its calls.
    #[serde(skip)]
    pub(super) trap_ns: f64,
    /// Each tier's share of the timed cost.
    #[serde(skip)]
    tiers: TierTimes,
    /// See [`jit_lag`].
    #[serde(skip)]
    pub(super) jit_lag: f64,
}

/// The uncertainty of a mean, in shares of it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Error {
    standard: f64,
    freedom: f64,
    /// The mean of the lowest cluster.
    lowest: f64,
}

impl Error {
    /// How far the logarithm of the true mean may lie below the estimate's, and how far above.
    ///
    /// Costs are skewed. One huge call may be all that raised a mean, and a tail may have been missed.
    pub(super) fn margins(self, level: f64) -> (f64, f64) {
        let student = StudentsT::new(0.0, 1.0, self.freedom).expect("the freedom is at least 2");
        let step = student.inverse_cdf(level) * self.standard;
        (-(1.0 - step).max(self.lowest / 2.0).min(1.0).ln(), step)
    }
}

impl Estimate {
    /// Of all its calls.
    pub(super) fn cost(&self) -> f64 {
        self.mean * self.estimated_calls
    }

    pub(crate) fn was_seen(&self) -> bool {
        self.invocations > 0 || self.share > 0.0
    }

    /// From 0 to 1: how unlike each other two methods' tiers, or their shares of inlining, are.
    pub(super) fn code_distance(&self, other: &Self) -> f64 {
        let tiers: f64 = self.tiers.iter().zip(other.tiers).map(|(a, b)| (a - b).abs()).sum();
        f64::max(tiers / 2.0, self.inlining_distance(other))
    }

    pub(super) fn inlining_distance(&self, other: &Self) -> f64 {
        (self.inlined_share - other.inlined_share).abs()
    }
}

/// Consecutive calls of one method in one window.
#[derive(Clone, Copy)]
struct Run {
    window: u64,
    start_ns: u64,
    weight: f64,
    sum: f64,
}

#[derive(Default)]
struct Gathered {
    invocations: u64,
    runs: Vec<Run>,
    tiers: TierTimes,
    /// Weighted sums.
    blocked_ns: f64,
    trap_ns: f64,
}

/// One of the two recordings.
pub(super) struct Side<'a> {
    pub view: &'a View,
    pub profile: Profile<'a>,
    pub methods: Vec<Estimate>,
    /// Those of the application.
    pub samples: f64,
    pub load: Load,
}

pub(super) fn estimates(view: &View, metric: Metric) -> Result<Side<'_>> {
    let (profile, named, waits) =
        (Profile::new(view), named_methods(view), Timeline::of_waits(&view.trace));
    let mut gathered: FxHashMap<MethodId, Gathered> = FxHashMap::default();
    let mut load = LoadSums::default();
    view.for_each_window(|window, calls| {
        let is_long = matches!(window.selection, Selection::Named { .. });
        let run_calls = if is_long { calls.len().div_ceil(NAMED_RUNS) } else { calls.len() };
        for run in calls.chunks(run_calls.max(1)) {
            let start_ns = run[0].invocation.start_ns;
            for call in run.iter().filter(|call| call.invocation.exit != Exit::Unfinished) {
                if unmounted_calls(view, call.invocation.method) > 0 {
                    continue;
                }
                let Some(mut value) = metric.of(call.invocation) else { continue };
                let preempted_ns = waits.preempted_ns(call.invocation);
                load.add(call, preempted_ns, waits.inside(call.invocation));
                let own = gathered.entry(call.invocation.method).or_default();
                if matches!(metric, Metric::Wall | Metric::OffCpu) {
                    // Waiting for a CPU measures the host's load, not the program.
                    value -= preempted_ns;
                    let off_cpu_ns = call.invocation.wall_ns.saturating_sub(call.invocation.cpu_ns);
                    own.blocked_ns += call.weight * (off_cpu_ns - preempted_ns) as f64;
                }
                if own
                    .runs
                    .last()
                    .is_none_or(|last| (last.window, last.start_ns) != (window.id, start_ns))
                {
                    own.runs.push(Run { window: window.id, start_ns, weight: 0.0, sum: 0.0 });
                }
                let last = own.runs.last_mut().expect("just made sure of one");
                last.weight += call.weight;
                last.sum += call.weight * value as f64;
                own.invocations += 1;
                own.trap_ns += call.weight * f64::from(window.trap_cost_ns);
                own.tiers[call.invocation.tier as usize] +=
                    call.weight * call.invocation.cpu_ns as f64;
            }
        }
    })?;
    let ids: FxHashSet<_> = gathered.keys().chain(profile.methods.keys()).copied().collect();
    let samples = profile.samples_in(profile.split.application_ns);
    let running = running_tiers(&view.trace, &profile);
    let estimate = |id: MethodId| {
        let Gathered { invocations, runs, tiers, blocked_ns, trap_ns } =
            gathered.remove(&id).unwrap_or_default();
        let (sampled, (weight, sum)) = (profile.of(id), total(&runs));
        let (clusters, share) = (clusters(runs), profile.share(sampled.total_ns));
        let running = running.get(&id).filter(|_| share * samples >= MIN_TIER_SAMPLES);
        Estimate {
            invocations,
            windows: clusters.windows,
            estimated_calls: weight,
            mean: ratio(sum, weight),
            share,
            error: error(&clusters.sums, metric.floor()),
            named: named.contains(&id),
            asked_for: named.contains(&id) || !view.filter.methods.is_empty(),
            id: Some(id),
            mean_cpu_ns: ratio(tiers.iter().sum(), weight),
            blocked_share: ratio(blocked_ns, sum),
            trap_ns: ratio(trap_ns, weight),
            inlined_share: ratio(sampled.inlined_ns, sampled.total_ns),
            tiers: tiers.map(|own| ratio(own, tiers.iter().sum())),
            jit_lag: jit_lag(*running.unwrap_or(&tiers)),
        }
    };
    let methods = ids.into_iter().filter(|id| view.has_method(*id)).map(estimate).collect();
    Ok(Side { view, profile, methods, samples, load: load.load() })
}

fn total(runs: &[Run]) -> (f64, f64) {
    runs.iter().fold((0.0, 0.0), |(weight, sum), run| (weight + run.weight, sum + run.sum))
}

struct Clusters {
    windows: usize,
    /// The weight and the weighted sum of each, in time order.
    sums: Vec<(f64, f64)>,
}

/// Whole windows where there are enough of them, and otherwise their runs of calls.
fn clusters(mut runs: Vec<Run>) -> Clusters {
    runs.sort_by_key(|run| (run.window, run.start_ns));
    let by_window = runs.chunk_by(|a, b| a.window == b.window);
    let windows = by_window.clone().count();
    let mut groups: Vec<_> =
        if windows >= NAMED_RUNS { by_window.collect() } else { runs.chunks(1).collect() };
    groups.sort_by_key(|group| group[0].start_ns);
    Clusters { windows, sums: groups.into_iter().map(total).collect() }
}

/// The larger of the errors between clusters and between stretches of them.
fn error(clusters: &[(f64, f64)], floor: f64) -> Option<Error> {
    let add =
        |part: &[(f64, f64)]| part.iter().fold((0.0, 0.0), |all, it| (all.0 + it.0, all.1 + it.1));
    let (weight, sum) = add(clusters);
    let lowest = clusters.iter().map(|part| part.1 / part.0).fold(f64::MAX, f64::min);
    let lowest = lowest.max(floor) / (sum / weight).max(floor);
    let between = |parts: &[(f64, f64)]| {
        let count = parts.len() as f64;
        // The jackknife: how far the mean moves without each part. A part that has most of the
        // weight lies close to the mean whatever it holds, so its own distance would say nothing.
        let step = |part: &(f64, f64)| ratio(part.1 - part.0 * sum / weight, weight - part.0);
        let squares: f64 = parts.iter().map(|part| step(part).powi(2)).sum();
        let variance = squares * (count - 1.0) / count / (sum / weight).max(floor).powi(2);
        // A few heavy parts carry as little information as a few parts.
        let effective = weight * weight / parts.iter().map(|part| part.0 * part.0).sum::<f64>();
        Error { standard: variance.sqrt(), freedom: (effective - 1.0).max(2.0), lowest }
    };
    (clusters.len() >= MIN_CLUSTERS).then(|| {
        let stretches: Vec<_> =
            clusters.chunks(clusters.len().div_ceil(STRETCHES)).map(add).collect();
        let (fine, coarse) = (between(clusters), between(&stretches));
        if coarse.standard > fine.standard { coarse } else { fine }
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cluster_with_most_of_the_weight_makes_a_mean_uncertain() {
        let mut clusters = [(1.0, 100.0); 8];
        clusters[4] = (1000.0, 300_000.0);
        let error = super::error(&clusters, 1.0).unwrap();
        assert!(error.standard > 0.5, "{error:?}");
    }
}
