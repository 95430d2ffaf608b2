//! Which methods take the time, and how their calls vary.

mod calls;
mod charges;
mod findings;
mod gain;
mod paths;
mod quality;
mod whole_overhead;

#[cfg(test)]
mod interval_tests;
#[cfg(test)]
mod own_code_tests;
#[cfg(test)]
mod tests;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

pub use self::calls::CallFigures;
use self::calls::MethodCalls;
pub(crate) use self::charges::ChargeRow;
use self::charges::{Charge, charges};
pub use self::findings::{Finding, FindingKind};
use self::gain::Gain;
pub use self::paths::{PathChoice, PathRow};
pub use self::quality::{Cost, Inference, Quality, Stacks};
pub(crate) use self::whole_overhead::Shares;
use self::whole_overhead::WholeOverhead;
use super::estimate::{nearest, unmounted_calls};
use super::profile::{Profile, Sampled, TimeSplit, ratio};
use super::{Interval, Metric, View, find_methods};
use crate::recording::{Jvm, MethodId, StackId};

/// Fewer timed calls say little about how calls vary.
pub const MIN_CALLS: u64 = 20;

#[derive(Debug, Serialize)]
pub struct Report {
    pub metric: String,
    /// The unit of `gain`, `excess`, and each row's `mean` to `total`.
    pub unit: &'static str,
    pub duration_ns: u64,
    pub jvms: Vec<HostedJvm>,
    pub samples: u64,
    pub invocations: u64,
    /// Shares of time are shares of its `application_ns`.
    pub cpu: TimeSplit,
    pub gc_pauses: usize,
    pub gc_pause_ns: f64,
    /// The most important first.
    pub findings: Vec<Finding>,
    /// The CPU time by the application's lines, the most first.
    pub(crate) lines: Vec<ChargeRow>,
    /// The most to gain first.
    pub methods: Vec<MethodRow>,
    pub quality: Quality,
    pub(crate) whole_overhead: Option<WholeOverhead>,
    /// For each timed method, the metric's sum under each whole path.
    #[serde(skip)]
    path_totals: FxHashMap<MethodId, FxHashMap<StackId, f64>>,
}

#[derive(Debug, Serialize)]
pub struct HostedJvm {
    pub host: String,
    #[serde(flatten)]
    pub jvm: Jvm,
}

#[derive(Debug, Serialize)]
pub struct MethodRow {
    #[serde(skip)]
    pub id: MethodId,
    pub method: String,
    pub descriptor: String,
    /// The method's own cost or its `excess`, whichever is more.
    pub gain: f64,
    /// `None` where the gain comes from the samples alone.
    pub gain_interval: Option<Interval>,
    /// What its calls cost beyond the median one, less what timed callees explain.
    pub excess: f64,
    #[serde(flatten)]
    pub figures: Figures,
    /// The estimated time that all its calls spent off the CPU.
    pub off_cpu_ns: f64,
    /// Only for a named method with timed calls.
    pub off_cpu_interval: Option<Interval>,
    /// The share of its total time in which it was inlined, and so had no calls to time.
    pub inlined_share: f64,
    pub inlined_into: Vec<Host>,
    /// The share of its self time that was interpreted.
    pub interpreted_share: f64,
    pub exceptions: u64,
    pub unfinished: u64,
    pub longest_unfinished_ns: u64,
    /// Calls whose virtual thread left its carrier. With any, it has no mean and no percentiles.
    pub(crate) unmounted: u64,
    /// Timed calls that measuring may have lengthened.
    pub slowed: u64,
    /// Timed calls that `--slower-than` left without a path.
    pub without_path: u64,
    /// It has timed calls, but its count is not known to a factor of two.
    pub count_is_rough: bool,
    /// Only for a method that `record --method` named.
    pub coverage: Option<Coverage>,
    /// How many call paths it has, listed or not; 0 unless its paths were asked for.
    pub path_count: usize,
    pub paths: Vec<PathRow>,
}

/// What methods and call paths both have.
#[derive(Debug, Serialize)]
pub struct Figures {
    pub self_share: f64,
    pub total_share: f64,
    pub self_ns: f64,
    pub total_ns: f64,
    #[serde(flatten)]
    pub calls: CallFigures,
}

impl Figures {
    fn new(profile: &Profile<'_>, sampled: Sampled, mut calls: CallFigures) -> Self {
        calls.calls_are_lower_bound |= calls.invocations > 0 && sampled.is_partly_inlined();
        Self {
            self_share: profile.share(sampled.self_ns),
            total_share: profile.share(sampled.total_ns),
            self_ns: sampled.self_ns,
            total_ns: sampled.total_ns,
            calls,
        }
    }
}

/// A method that another was compiled into, and the other's share of the time there.
#[derive(Debug, Serialize)]
pub struct Host {
    pub method: String,
    pub share: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Coverage {
    /// Timed calls over estimated calls.
    pub calls: f64,
    /// Watched time over the time of every thread that could have made a call.
    pub time: f64,
    /// The share of the estimated calls that was neither seen nor checked against the samples.
    pub unchecked_share: f64,
    /// The rates in the windows gave more calls than the samples allow.
    pub is_count_lowered: bool,
}

/// What the rows and the findings are made from.
struct Facts<'a> {
    view: &'a View,
    metric: Metric,
    profile: Profile<'a>,
    charges: Vec<Charge>,
    calls: FxHashMap<MethodId, MethodCalls>,
    named: FxHashSet<MethodId>,
}

impl Report {
    /// A report without call paths: [`Self::add_paths`] adds those that are wanted.
    pub fn new(view: &View, metric: Metric) -> Result<Self> {
        let trace = &view.trace;
        let named = named_methods(view);
        let calls = calls::gather(view, metric, &named)?;
        let profile = Profile::new(view);
        let charges = charges(view, &profile);
        let facts = Facts { view, metric, profile, charges, calls, named };
        let methods = facts.method_rows();
        let hosted = |(id, jvm): (_, &Jvm)| HostedJvm {
            host: trace.header(id).host.clone(),
            jvm: jvm.clone(),
        };
        Ok(Self {
            metric: metric.name(trace).into(),
            unit: metric.unit(),
            duration_ns: view.duration_ns(),
            jvms: view.jvms().map(hosted).collect(),
            samples: facts.profile.samples.all,
            invocations: methods.iter().map(|row| row.figures.calls.invocations).sum(),
            cpu: facts.profile.split,
            gc_pauses: view.gc_pauses().count(),
            gc_pause_ns: view.gc_pauses().fold(0.0, |sum, pause| sum + pause.duration_ns as f64),
            findings: findings::find(&facts, &methods),
            lines: facts.charges.iter().map(|it| it.row(trace, &facts.profile)).collect(),
            quality: Quality::new(view),
            whole_overhead: WholeOverhead::new(view),
            methods,
            path_totals: facts.calls.into_iter().map(|(id, calls)| (id, calls.totals)).collect(),
        })
    }
}

/// The methods in view that `record --method` named, and those that it watched in their place.
pub(super) fn named_methods(view: &View) -> FxHashSet<MethodId> {
    let trace = &view.trace;
    let patterns: FxHashSet<_> =
        view.jvms().flat_map(|(id, _)| &trace.header(id).named_methods).collect();
    let named = patterns.into_iter().filter_map(|pattern| find_methods(trace, pattern).ok());
    named.flatten().chain(watched_methods(view)).filter(|id| view.has_method(*id)).collect()
}

/// The targets of `record --method` in the JVMs in view.
pub(super) fn watched_methods(view: &View) -> impl Iterator<Item = MethodId> {
    let methods = (0..view.trace.methods.len() as u32).map(MethodId);
    methods.filter(|id| watched_share(view, *id).is_some())
}

/// The mean over the JVMs in view in which the method was a target.
fn watched_share(view: &View, method: MethodId) -> Option<f64> {
    let jvms = view.jvms().filter(|(jvm, _)| !view.trace.header(*jvm).named_methods.is_empty());
    let shares = jvms.filter_map(|(jvm, _)| view.trace.watched_share(jvm, method));
    let (jvms, sum) = shares.fold((0.0, 0.0), |(jvms, sum), share| (jvms + 1.0, sum + share));
    (jvms > 0.0).then(|| sum / jvms)
}

impl Facts<'_> {
    /// Off-CPU time counts only where the user asked about the method: anywhere else it is most
    /// often a thread that has nothing to do.
    fn waiting_ns(&self, id: MethodId) -> f64 {
        let counts = self.metric == Metric::Wall && self.named.contains(&id);
        self.calls.get(&id).filter(|_| counts).map_or(0.0, |calls| calls.all.off_cpu_ns())
    }

    /// A method's whole cost, callees included.
    fn total(&self, id: MethodId) -> f64 {
        let timed =
            self.calls.get(&id).map_or(0.0, |calls| calls.all.timed.values.moments().total());
        match self.metric {
            Metric::Wall | Metric::Cpu if self.named.contains(&id) => {
                timed.max(self.profile.of(id).total_ns)
            }
            Metric::Wall | Metric::Cpu => self.profile.of(id).total_ns,
            _ => timed,
        }
    }

    fn method_rows(&self) -> Vec<MethodRow> {
        let (gains, hosts) = (gain::gains(self), self.profile.hosts());
        let ids = self.profile.methods.keys().chain(self.calls.keys()).chain(&self.named);
        let ids: FxHashSet<_> = ids.copied().filter(|id| self.view.has_method(*id)).collect();
        let row = |id| {
            let hosts = hosts.get(&id).map_or(&[][..], Vec::as_slice);
            self.method_row(id, gains.get(&id).copied().unwrap_or_default(), hosts)
        };
        let mut rows: Vec<_> = ids.into_iter().map(row).collect();
        rows.sort_by(|a, b| {
            let by_total = || b.figures.total_ns.total_cmp(&a.figures.total_ns);
            b.gain.total_cmp(&a.gain).then_with(by_total).then(b.id.cmp(&a.id))
        });
        rows
    }

    /// A gain that comes from timed calls is as uncertain as their total.
    fn gain_interval(
        &self,
        id: MethodId,
        gain: Gain,
        total: Option<Interval>,
        off_cpu: Option<Interval>,
    ) -> Option<Interval> {
        let is_sampled = matches!(self.metric, Metric::Wall | Metric::Cpu);
        let Sampled { self_ns, total_ns, .. } = self.profile.of(id);
        if gain.excess > gain.own || !is_sampled {
            let weighted = self.calls.get(&id)?.all.timed.values.moments().total();
            let total = total?;
            let like = total.scaled(ratio(gain.own.max(gain.excess), nearest(weighted, total)));
            // Without waiting, it is a part of what the samples show.
            let shown = Interval { low: self_ns, high: total_ns };
            return Some(match is_sampled && !self.named.contains(&id) {
                true => Interval { low: nearest(like.low, shown), high: nearest(like.high, shown) },
                false => like,
            });
        }
        let Interval { low, high } = off_cpu.filter(|_| self.waiting_ns(id) > 0.0)?;
        Some(Interval { low: self_ns + low, high: self_ns + high })
    }

    fn method_row(&self, id: MethodId, gain: Gain, hosts: &[(MethodId, f64)]) -> MethodRow {
        let (trace, sampled, none) =
            (&self.view.trace, self.profile.of(id), MethodCalls::default());
        let calls = self.calls.get(&id).unwrap_or(&none);
        let host = |&(host, time_ns): &(MethodId, f64)| Host {
            method: trace.method(host).name.clone(),
            share: self.profile.share(time_ns),
        };
        let estimate = calls.all.timed.estimate(self.view, id, self.metric);
        let (figures, added) =
            (calls.all.figures(self.view, id, estimate), estimate.added_by_slow_calls);
        let off_cpu_interval = (calls.off_cpu.count > 0)
            .then(|| calls.off_cpu.estimate(self.view, id, Metric::OffCpu).bounds.total)
            .flatten();
        let off_cpu_ns = (calls.all.off_cpu_ns() + added.wall_ns - added.cpu_ns).max(0.0);
        let coverage = self.named.contains(&id).then(|| Coverage {
            calls: ratio(figures.invocations as f64, figures.estimated_calls),
            time: watched_share(self.view, id).unwrap_or(0.0),
            unchecked_share: ratio(calls.unchecked_calls, calls.all.timed.weight),
            is_count_lowered: calls.is_count_lowered,
        });
        MethodRow {
            id,
            method: trace.method(id).name.clone(),
            descriptor: trace.method(id).descriptor.clone(),
            gain: gain.own.max(gain.excess),
            gain_interval: self.gain_interval(id, gain, figures.bounds.total, off_cpu_interval),
            excess: gain.excess,
            count_is_rough: figures.invocations > 0 && !figures.bounds.calls.is_tight(),
            figures: Figures::new(&self.profile, sampled, figures),
            off_cpu_ns: off_cpu_interval.map_or(off_cpu_ns, |it| nearest(off_cpu_ns, it)),
            off_cpu_interval,
            inlined_share: ratio(sampled.inlined_ns, sampled.total_ns),
            inlined_into: hosts.iter().map(host).collect(),
            interpreted_share: ratio(sampled.interpreted_ns, sampled.self_ns),
            exceptions: calls.exceptions,
            unfinished: calls.unfinished,
            longest_unfinished_ns: calls.longest_unfinished_ns,
            unmounted: unmounted_calls(self.view, id),
            slowed: calls.slowed,
            without_path: calls.without_path,
            coverage,
            path_count: 0,
            paths: Vec::new(),
        }
    }
}
