//! What changed between two recordings.
//!
//! A change must be larger than chance, allowing for the number of methods compared, and larger
//! than the drift by which two runs of one program differ.

mod crowding;
mod estimate;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, Normal};

use self::crowding::CROWDED_SHARE;
pub use self::estimate::Estimate;
use self::estimate::estimates;
use super::{Metric, View};
use crate::recording::Method;

/// The chance that any of the intervals misses, were there no drift.
const ERROR_RATE: f64 = 0.05;

/// A method with less of the time than this in both recordings is left out, unless it was named.
const MIN_SHARE: f64 = 0.01;

/// With this many methods, what they have in common is taken as the machine's doing.
const MIN_METHODS_FOR_DRIFT: usize = 5;

/// More than this, in every method, is more likely the program's doing.
const MAX_COMMON_DRIFT: f64 = 0.35;

/// Past this, the JIT treated a method differently in the two recordings.
const MAX_CODE_DISTANCE: f64 = 0.25;

#[derive(Debug, Serialize)]
pub struct Diff {
    pub metric: String,
    pub unit: &'static str,
    pub confidence: f64,
    /// The drift that every interval allows for: what was asked, what the methods show, or what a
    /// crowded host may cause.
    pub drift: f64,
    /// Set if the host was short of CPU: the share of their time for which calls waited for one,
    /// in the recording where that is more.
    pub preempted_share: Option<f64>,
    /// Changes first, each kind by the time at stake.
    pub methods: Vec<Comparison>,
    /// Methods whose share of the CPU time moved far, timed or not.
    pub shifts: Vec<Shift>,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub method: String,
    pub descriptor: String,
    pub verdict: Verdict,
    pub old: Estimate,
    pub new: Estimate,
    /// Of the mean call: 0.1 is 10% more.
    pub change: Option<f64>,
    pub interval: Option<Interval>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Worse,
    Better,
    /// The interval includes no change.
    Unchanged,
    /// The JIT inlined it or compiled it differently, so other calls were timed.
    CompiledDifferently,
    /// Its calls are shorter than the resolution in both.
    Unresolved,
    /// One recording has too few windows on it.
    TooFewCalls,
}

#[derive(Debug, Serialize)]
pub struct Shift {
    pub method: String,
    pub old_share: f64,
    pub new_share: f64,
}

impl Diff {
    /// `min_drift` is the share by which two runs of one program are taken to differ at least.
    pub fn new(old: &View, new: &View, metric: &str, min_drift: f64) -> Result<Self> {
        let (old_metric, metric) =
            (Metric::parse(metric, &old.trace)?, Metric::parse(metric, &new.trace)?);
        let (olds, news) = (estimates(old, old_metric)?, estimates(new, metric)?);
        let mut pairs: BTreeMap<_, (Estimate, Estimate)> = BTreeMap::new();
        let key = |method: &Method| (method.name.clone(), method.descriptor.clone());
        for (id, estimate) in olds.methods {
            pairs.entry(key(old.trace.method(id))).or_default().0 = estimate;
        }
        for (id, estimate) in news.methods {
            pairs.entry(key(new.trace.method(id))).or_default().1 = estimate;
        }
        ensure!(
            !pairs.is_empty(),
            "neither recording has a sample or a timed call of a Java method"
        );
        let is_asked_for = !old.filter.methods.is_empty();
        pairs.retain(|_, (old, new)| {
            is_asked_for || old.named || new.named || old.share.max(new.share) >= MIN_SHARE
        });
        let preempted_share = Some(olds.preempted_share.max(news.preempted_share))
            .filter(|share| *share >= CROWDED_SHARE);
        // A thread that shares its CPU also finds the caches cold, and its code compiled late.
        // What it allocates depends on neither.
        let crowding = preempted_share.filter(|_| metric != Metric::Alloc);
        let shifts = shifts(&pairs, [olds.samples, news.samples], preempted_share);
        pairs.retain(|_, (old, new)| old.invocations + new.invocations > 0);
        let compare = |(key, (old, new))| Comparison::new(key, old, new, metric);
        let mut methods: Vec<_> = pairs.into_iter().map(compare).collect();

        let mut compared: Vec<_> =
            methods.iter_mut().filter(|it| it.verdict == Verdict::Unchanged).collect();
        let changes = compared.iter().filter_map(|it| it.change);
        let drift = min_drift.max(common_drift(changes.map(f64::ln_1p).collect()));
        let drift = drift.max(crowding.unwrap_or(0.0));
        let level = 1.0 - ERROR_RATE / 2.0 / compared.len().max(1) as f64;
        compared.iter_mut().for_each(|it| it.judge(metric, level, drift, crowding.is_some()));
        let stake = |it: &Comparison| it.old.share.max(it.new.share);
        methods.sort_by(|a, b| a.verdict.cmp(&b.verdict).then(stake(b).total_cmp(&stake(a))));
        let (name, unit) = (metric.name(&new.trace).into(), metric.unit());
        let confidence = 1.0 - ERROR_RATE;
        Ok(Self { metric: name, unit, confidence, drift, preempted_share, methods, shifts })
    }

    /// The methods that have an interval.
    pub fn compared(&self) -> impl Iterator<Item = &Comparison> {
        self.methods.iter().filter(|it| it.interval.is_some())
    }

    /// The methods that are worse beyond doubt, and by more than `limit` at the best estimate.
    pub fn worse_than(&self, limit: f64) -> impl Iterator<Item = &Comparison> {
        self.methods
            .iter()
            .filter(move |it| it.verdict == Verdict::Worse && it.change > Some(limit))
    }
}

impl Comparison {
    fn new(
        (method, descriptor): (String, String),
        old: Estimate,
        new: Estimate,
        metric: Metric,
    ) -> Self {
        let floor = metric.floor();
        let verdict = if old.error.is_none() || new.error.is_none() {
            Verdict::TooFewCalls
        } else if metric.is_time() && old.mean.max(new.mean) < floor {
            Verdict::Unresolved
        } else if !(old.named && new.named) && old.code_distance(&new) > MAX_CODE_DISTANCE {
            Verdict::CompiledDifferently
        } else {
            Verdict::Unchanged
        };
        let has_both = old.invocations > 0 && new.invocations > 0 && verdict != Verdict::Unresolved;
        let change = has_both.then(|| new.mean.max(floor) / old.mean.max(floor) - 1.0);
        Self { method, descriptor, verdict, old, new, change, interval: None }
    }

    /// Works on the logarithm of the ratio of the means.
    fn judge(&mut self, metric: Metric, level: f64, drift: f64, is_crowded: bool) {
        let (Some(change), Some(old), Some(new)) = (self.change, self.old.error, self.new.error)
        else {
            return;
        };
        let ((old_below, old_above), (new_below, new_above)) =
            (old.margins(level), new.margins(level));
        // The probe's cost is known to about half the resolution, in each recording.
        let least = self.old.mean.min(self.new.mean).max(metric.floor());
        let allowance = drift.ln_1p() + (metric.floor() / 2.0 / least).ln_1p();
        let lag = if is_crowded { self.new.jit_lag - self.old.jit_lag } else { 0.0 };
        let steps = [
            -new_below.hypot(old_above) - allowance - lag.max(0.0),
            new_above.hypot(old_below) + allowance - lag.min(0.0),
        ];
        let [low, high] = steps.map(|step| (change.ln_1p() + step).min(50.0).exp_m1());
        self.interval = Some(Interval { low, high });
        if low > 0.0 {
            self.verdict = Verdict::Worse;
        } else if high < 0.0 {
            self.verdict = Verdict::Better;
        }
    }
}

/// How far most methods moved, from the logarithms of their ratios.
fn common_drift(mut logs: Vec<f64>) -> f64 {
    if logs.len() < MIN_METHODS_FOR_DRIFT {
        return 0.0;
    }
    logs.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
    logs[(logs.len() - 1) * 2 / 3].abs().exp_m1().min(MAX_COMMON_DRIFT)
}

/// Shares depend on the JIT and on each other, so only one that doubles or halves is told, and
/// on a crowded host only one that moves further.
fn shifts(
    pairs: &BTreeMap<(String, String), (Estimate, Estimate)>,
    samples: [f64; 2],
    preempted_share: Option<f64>,
) -> Vec<Shift> {
    let critical =
        Normal::standard().inverse_cdf(1.0 - ERROR_RATE / 2.0 / pairs.len().max(1) as f64);
    let moved = |(old, new): &(Estimate, Estimate)| {
        let (least, most) = (old.share.min(new.share), old.share.max(new.share));
        let pooled = (old.share * samples[0] + new.share * samples[1]) / (samples[0] + samples[1]);
        let error = (pooled * (1.0 - pooled) * (1.0 / samples[0] + 1.0 / samples[1])).sqrt();
        let lag = (new.jit_lag - old.jit_lag).abs().exp();
        let factor = 2.0 * preempted_share.map_or(1.0, |share| (1.0 + share) * lag);
        // The samples of inlined code may be laid to its neighbours, though not nearly all of them.
        let factor =
            if old.inlining_distance(new) > MAX_CODE_DISTANCE { 5.0 * factor } else { factor };
        most >= factor * least && most - least >= 0.1 + critical * error
    };
    let shift = |((method, _), (old, new)): (&(String, String), &(Estimate, Estimate))| Shift {
        method: method.clone(),
        old_share: old.share,
        new_share: new.share,
    };
    let mut shifts: Vec<_> = pairs.iter().filter(|(_, pair)| moved(pair)).map(shift).collect();
    let size = |shift: &Shift| (shift.new_share - shift.old_share).abs();
    shifts.sort_by(|a, b| size(b).total_cmp(&size(a)));
    shifts
}
