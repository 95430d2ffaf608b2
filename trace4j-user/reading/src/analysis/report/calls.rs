//! Adds up the timed calls, by method.

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::analysis::estimate::{AllCalls, Timed};
use crate::analysis::profile::ratio;
use crate::analysis::ranges::Count;
use crate::analysis::shape::{Reach, Trend};
use crate::analysis::timeline::Timeline;
use crate::analysis::{Bounds, Interval, Metric, Summary, View};
use crate::recording::*;

/// The finished calls of a method, or of a method on one call path.
#[derive(Default)]
pub(super) struct Calls {
    pub timed: Timed,
    pub wall_ns: f64,
    pub cpu_ns: f64,
    /// Of the timed calls alone: what was really seen.
    pub unweighted_wall_ns: f64,
    pub unweighted_off_cpu_ns: f64,
    alloc: Timed,
    unresolved_weight: f64,
}

/// What the timed calls say about all calls. Unfinished ones are left out.
#[derive(Clone, Debug, Default, Serialize)]
pub struct CallFigures {
    /// How many were timed.
    pub invocations: u64,
    pub estimated_calls: f64,
    /// There may have been many more: the mean call is below the resolution, none was timed, or
    /// the method is partly inlined.
    pub calls_are_lower_bound: bool,
    /// The share of the calls that were shorter than the resolution.
    pub unresolved_share: f64,
    /// Of the report's metric; `None` if no call has it, or if the method has unmounted calls.
    #[serde(flatten)]
    pub summary: Option<Summary>,
    #[serde(flatten)]
    pub bounds: Bounds,
    pub mean_wall_ns: Option<f64>,
    pub mean_cpu_ns: Option<f64>,
    pub mean_alloc_bytes: Option<f64>,
    pub mean_alloc_interval: Option<Interval>,
}

impl CallFigures {
    pub(crate) fn count(&self) -> Count {
        Count {
            estimate: self.estimated_calls,
            interval: self.bounds.calls,
            is_lower_bound: self.calls_are_lower_bound,
        }
    }
}

impl Calls {
    pub(super) fn add(&mut self, call: &Call<'_>, value: Option<u64>) {
        let Call { invocation, weight, .. } = *call;
        self.timed.add(call, value);
        self.unweighted_wall_ns += invocation.wall_ns as f64;
        self.wall_ns += weight * invocation.wall_ns as f64;
        self.cpu_ns += weight * invocation.cpu_ns as f64;
        self.unweighted_off_cpu_ns += invocation.wall_ns.saturating_sub(invocation.cpu_ns) as f64;
        self.alloc.add(call, invocation.alloc_bytes);
        if invocation.wall_ns < RESOLUTION_NS {
            self.unresolved_weight += weight;
        }
    }

    pub(super) fn off_cpu_ns(&self) -> f64 {
        (self.wall_ns - self.cpu_ns).max(0.0)
    }

    pub(super) fn figures(&self, view: &View, method: MethodId, estimate: AllCalls) -> CallFigures {
        let Timed { count, weight, .. } = self.timed;
        let added = estimate.added_by_slow_calls;
        let mean = |sum: f64| {
            (count > 0 && !estimate.is_withheld).then(|| ratio(sum, weight + added.calls))
        };
        let alloc = self.alloc.estimate_part(view, method, Metric::Alloc);
        CallFigures {
            invocations: count,
            estimated_calls: estimate.calls,
            calls_are_lower_bound: self.wall_ns < weight * RESOLUTION_NS as f64
                || count == 0 && estimate.calls > 0.0,
            unresolved_share: ratio(self.unresolved_weight, weight),
            summary: estimate.summary,
            bounds: estimate.bounds,
            mean_wall_ns: mean(self.wall_ns + added.wall_ns),
            mean_cpu_ns: mean(self.cpu_ns + added.cpu_ns),
            mean_alloc_bytes: alloc.summary.map(|summary| summary.mean),
            mean_alloc_interval: alloc.bounds.mean,
        }
    }
}

#[derive(Default)]
pub(super) struct MethodCalls {
    pub all: Calls,
    /// The weighted sum of the metric under each whole path. Calls that have no path are missing.
    pub totals: FxHashMap<StackId, f64>,
    pub trend: Trend,
    pub reach: Reach,
    /// Only for a named method, whose waiting counts as its cost.
    pub off_cpu: Timed,
    /// Weighted, like the sums in `all`.
    pub preempted_ns: f64,
    pub unweighted_preempted_ns: f64,
    pub unfinished: u64,
    pub longest_unfinished_ns: u64,
    pub exceptions: u64,
    pub slowed: u64,
    pub without_path: u64,
    /// The calls that `--method` windows did not see, and that the samples could not check.
    pub unchecked_calls: f64,
    pub is_count_lowered: bool,
}

/// How many calls of its target a window stands for, beyond those that it saw.
fn unseen(window: &Window, calls: &[Call<'_>]) -> f64 {
    let counts = |call: &Invocation| call.method == window.target && call.exit != Exit::Unfinished;
    let others = calls.iter().filter(|call| counts(call.invocation)).map(|call| call.weight - 1.0);
    (others.sum::<f64>() - f64::from(window.untimed_calls)).max(0.0)
}

pub(super) fn gather(
    view: &View,
    metric: Metric,
    named: &FxHashSet<MethodId>,
) -> Result<FxHashMap<MethodId, MethodCalls>> {
    let mut methods: FxHashMap<MethodId, MethodCalls> = FxHashMap::default();
    let waits = Timeline::of_waits(&view.trace);
    let (start_ns, end_ns) = (view.start_ns(), view.end_ns());
    view.for_each_window(|window, calls| {
        if matches!(window.selection, Selection::Named { .. }) && view.has_method(window.target) {
            let method = methods.entry(window.target).or_default();
            match view.trace.count_check(window.target, window.thread) {
                Some(CountCheck::Unchecked) => method.unchecked_calls += unseen(window, calls),
                Some(CountCheck::Lowered(_)) => method.is_count_lowered = true,
                Some(CountCheck::Passed) | None => {}
            }
        }
        for call in calls {
            let invocation = call.invocation;
            let method = methods.entry(invocation.method).or_default();
            if invocation.exit == Exit::Unfinished {
                method.unfinished += 1;
                method.longest_unfinished_ns = method.longest_unfinished_ns.max(invocation.wall_ns);
                continue;
            }
            let value = metric.of(invocation);
            method.all.add(call, value);
            if named.contains(&invocation.method) {
                method.off_cpu.add(call, Metric::OffCpu.of(invocation));
            }
            let preempted_ns = waits.preempted_ns(invocation) as f64;
            method.preempted_ns += call.weight * preempted_ns;
            method.unweighted_preempted_ns += preempted_ns;
            method.exceptions += u64::from(invocation.exit == Exit::Exception);
            method.slowed += u64::from(invocation.flags.intersects(Flags::SLOWED));
            if let Some(value) = value {
                let since_ns = invocation.start_ns.saturating_sub(start_ns) as f64;
                let position = ratio(since_ns, (end_ns - start_ns) as f64);
                method.reach.add(window.id, value as f64);
                method.trend.add(position, metric.floor().max(value as f64));
            }
            if invocation.flags.contains(Flags::STATISTICS_ONLY) {
                method.without_path += 1;
            } else {
                *method.totals.entry(invocation.stack).or_default() +=
                    call.weight * value.unwrap_or(0) as f64;
            }
        }
    })?;
    Ok(methods)
}
