//! The few things in a recording that deserve a look, each with its evidence.

mod hot;
mod locks;
mod waits;

use serde::Serialize;

use super::gain::above_median;
use super::{Facts, MIN_CALLS, MethodRow};
use crate::analysis::Metric;
use crate::analysis::names::short_name;
use crate::analysis::paths::{chain, java_frames};
use crate::analysis::profile::{most_first, ratio};
use crate::analysis::shape::{MIN_WINDOWS, two_modes};
use crate::recording::{MethodId, Owner};
use crate::text::{duration, percent};

const MAX_FINDINGS: usize = 6;
const MAX_OF_A_KIND: usize = 2;
const MAX_HOT: usize = 3;

/// A method with less of the whole cost than this is not worth a finding.
const MIN_SHARE: f64 = 0.03;

/// A share of fewer samples than this is mostly chance.
const MIN_SAMPLES: f64 = 10.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    Hot,
    Dispersion,
    TwoModes,
    Growth,
    Interpreted,
    Waiting,
    Preempted,
    GcPauses,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    #[serde(skip)]
    pub id: Option<MethodId>,
    pub method: Option<String>,
    pub headline: String,
    pub evidence: String,
    /// Roughly the share of the whole cost that is at stake.
    pub importance: f64,
}

struct Finder<'a> {
    facts: &'a Facts<'a>,
    /// The whole cost in the report's metric.
    whole: f64,
    found: Vec<Finding>,
}

pub(super) fn find(facts: &Facts<'_>, rows: &[MethodRow]) -> Vec<Finding> {
    let largest = rows.iter().map(|row| facts.total(row.id)).fold(0.0, f64::max);
    let is_sampled = matches!(facts.metric, Metric::Wall | Metric::Cpu);
    let whole = match is_sampled {
        true => facts.profile.split.application_ns,
        false => rows.iter().map(|row| row.gain).sum(),
    };
    let mut finder = Finder { facts, whole: whole.max(largest), found: Vec::new() };
    for row in rows {
        finder.variation(row);
        finder.growth(row);
        if !is_sampled {
            finder.costly(row);
        }
    }
    if is_sampled {
        finder.hot(rows);
        finder.interpreted(rows);
    }
    if matches!(facts.metric, Metric::Wall | Metric::OffCpu) {
        finder.waiting(rows);
        finder.locks(rows);
        finder.preempted();
    }
    finder.gc_pauses();
    finder.found.sort_by(|a, b| b.importance.total_cmp(&a.importance));
    let mut chosen: Vec<Finding> = Vec::new();
    for finding in finder.found {
        let alike = chosen.iter().filter(|other| other.kind == finding.kind).count();
        let most = if finding.kind == FindingKind::Hot { MAX_HOT } else { MAX_OF_A_KIND };
        if alike < most
            && chosen.len() < MAX_FINDINGS
            && !chosen.iter().any(|other| has_same_cause(facts, other, &finding))
        {
            chosen.push(finding);
        }
    }
    chosen
}

/// A method's calls vary, or grow, with those of the callee that has most of its time.
fn has_same_cause(facts: &Facts<'_>, a: &Finding, b: &Finding) -> bool {
    use FindingKind::{Dispersion, Growth, TwoModes};
    let (Some(first), Some(second)) = (a.id, b.id) else { return false };
    if !matches!(
        (a.kind, b.kind),
        (Dispersion | TwoModes, Dispersion | TwoModes) | (Growth, Growth)
    ) {
        return false;
    }
    let has = |stack, id| java_frames(&facts.view.trace, stack).any(|frame| frame.method == id);
    let shared = facts.profile.stacks.iter().filter(|it| has(it.0, first) && has(it.0, second));
    let larger_ns = facts.profile.of(first).total_ns.max(facts.profile.of(second).total_ns);
    shared.map(|(_, time_ns)| time_ns).sum::<f64>() > larger_ns / 2.0
}

/// Then what the timed calls show needs no extrapolating, however few their windows.
fn is_mostly_timed(row: &MethodRow) -> bool {
    let calls = &row.figures.calls;
    2.0 * calls.invocations as f64 >= calls.bounds.calls.high
}

impl Finder<'_> {
    fn add(
        &mut self,
        kind: FindingKind,
        row: Option<&MethodRow>,
        importance: f64,
        words: [String; 2],
    ) {
        let [headline, evidence] = words;
        let (id, method) = row.map(|row| (row.id, row.method.clone())).unzip();
        self.found.push(Finding { kind, id, method, headline, evidence, importance });
    }

    fn samples_in(&self, time_ns: f64) -> f64 {
        self.facts.profile.samples_in(time_ns)
    }

    /// Whether there are enough calls, and enough at stake, to say how they vary.
    fn matters(&self, row: &MethodRow) -> bool {
        let timed = row.figures.calls.invocations;
        let is_enough = match row.coverage {
            Some(_) => timed >= MIN_CALLS,
            None => timed >= 2 * MIN_CALLS && self.facts.total(row.id) >= MIN_SHARE * self.whole,
        };
        is_enough
            && row.unmounted == 0
            && (is_mostly_timed(row)
                || self.facts.calls[&row.id].all.timed.windows() >= MIN_WINDOWS)
    }

    /// A sentence on where the samples put most of a method's time, if they agree.
    fn main_step(&self, row: &MethodRow) -> String {
        let is_sampled = self.samples_in(row.figures.total_ns) >= MIN_SAMPLES;
        match self.facts.profile.main_step(row.id).filter(|step| is_sampled && step.1 >= 0.4) {
            Some((path, share)) => {
                format!(" {} of its CPU time is in {}.", percent(share), chain(&path))
            }
            None => String::new(),
        }
    }

    fn costly(&mut self, row: &MethodRow) {
        let (metric, calls) = (self.facts.metric, &row.figures.calls);
        let share = ratio(row.gain, self.whole);
        let Some(summary) = calls.summary.filter(|_| share >= 0.2 && self.matters(row)) else {
            return;
        };
        let Some(total) = calls.bounds.total else { return };
        let (total, noun) =
            (metric.show_total(summary.total, total), metric.noun(&self.facts.view.trace));
        let headline = format!("{} accounts for {total} of {noun}", row.method);
        let mean = metric.show_within(summary.mean, calls.bounds.mean);
        let evidence = format!(
            "It had {} calls{}, callees included; {} were timed.",
            calls.count().words(),
            mean.map(|mean| format!(" of {mean} each")).unwrap_or_default(),
            calls.invocations
        );
        self.add(FindingKind::Hot, Some(row), share, [headline, evidence]);
    }

    fn variation(&mut self, row: &MethodRow) {
        let Some(summary) = row.figures.calls.summary.filter(|_| self.matters(row)) else { return };
        // A library's calls differ with what is asked of it, and that is no fault of the reader's.
        if row.coverage.is_none() && self.facts.view.trace.owner(row.id) != Owner::Application {
            return;
        }
        let (metric, calls) = (self.facts.metric, &self.facts.calls[&row.id]);
        let (values, bounds) = (&calls.all.timed.values, row.figures.calls.bounds);
        let (importance, timed) = (ratio(row.excess, self.whole), row.figures.calls.invocations);
        let noun = metric.noun(&self.facts.view.trace);
        let excess = above_median(values, metric.floor(), 0.0);
        // The finding on preemption covers it, and the method is not to blame.
        if matches!(metric, Metric::Wall | Metric::OffCpu) && calls.preempted_ns > excess / 2.0 {
            return;
        }
        let excess = percent(ratio(excess, values.moments().total()));
        let modes = two_modes(values, metric.floor())
            .filter(|modes| is_mostly_timed(row) || calls.reach.straddles(modes.boundary));
        // Where the slow mode is the usual one, the median hides what the fast one shows.
        let slow_usually = modes.is_some_and(|modes| modes.slow_share >= 0.5);
        if importance < MIN_SHARE && row.coverage.is_none() && !slow_usually {
            return;
        }
        if let Some(modes) = modes {
            let headline = format!(
                "{} has two modes: {} and {} a call",
                row.method,
                metric.show(modes.fast),
                metric.show(modes.slow)
            );
            // The share of the costly calls is what the mean is most sensitive to.
            let evidence = match metric.is_known(bounds.mean) {
                true => format!(
                    "{} of its calls are of the costly kind, with few in between ({timed} timed).",
                    percent(modes.slow_share)
                ),
                false => format!(
                    "Its {timed} timed calls have few in between, but do not show how common each \
                     kind is."
                ),
            };
            let importance = importance.max(ratio(row.gain, self.whole) / 2.0);
            let evidence = evidence + &self.main_step(row);
            self.add(FindingKind::TwoModes, Some(row), importance, [headline, evidence]);
            return;
        }
        let (label, tail, tail_bounds) = match metric.show_within(summary.p99, bounds.p99) {
            Some(_) => ("p99", summary.p99, bounds.p99),
            None => ("p90", summary.p90, bounds.p90),
        };
        if summary.cov >= 0.75
            && tail >= 3.0 * summary.p50.max(metric.floor())
            && tail_bounds.zip(bounds.p50).is_some_and(|(tail, p50)| tail.low > p50.high)
            && let Some(p50) = metric.show_within(summary.p50, bounds.p50)
            && let Some(tail) = metric.show_within(tail, tail_bounds)
        {
            let headline = format!("{} varies widely: p50 {p50}, {label} {tail}", row.method);
            let spread = match metric.cov(&summary, timed) {
                Some(cov) => format!("CoV {cov} over {timed} timed calls."),
                None => format!("Most of its {timed} timed calls are too short to resolve."),
            };
            let evidence = match metric.is_known(bounds.mean) {
                true => format!(
                    "{spread} {excess} of its {noun} would go if no call cost more than the median."
                ),
                false => spread,
            };
            let evidence = evidence + &self.main_step(row);
            self.add(FindingKind::Dispersion, Some(row), importance, [headline, evidence]);
        }
    }

    fn growth(&mut self, row: &MethodRow) {
        let calls = self.facts.calls.get(&row.id).filter(|_| self.matters(row));
        let Some(growth) = calls.and_then(|calls| calls.trend.growth()) else { return };
        let (metric, view) = (self.facts.metric, self.facts.view);
        let skipped_ns = view.start_ns().saturating_sub(view.trace.start_ns) as f64;
        let at = |position: f64| duration(skipped_ns + position * view.duration_ns() as f64);
        let headline = format!("{} costs more and more per call", row.method);
        let evidence = format!(
            "A typical call rose steadily from {} near {} to {} near {} ({} timed).",
            metric.show(growth.early),
            at(growth.early_at),
            metric.show(growth.late),
            at(growth.late_at),
            row.figures.calls.invocations
        );
        // It will get worse, so it weighs more than the spread that it causes.
        let importance = 2.0 * ratio(row.gain, self.whole) * (1.0 - growth.early / growth.late);
        self.found
            .retain(|other| other.id != Some(row.id) || other.kind != FindingKind::Dispersion);
        let evidence = evidence + &self.main_step(row);
        self.add(FindingKind::Growth, Some(row), importance, [headline, evidence]);
    }

    fn interpreted(&mut self, rows: &[MethodRow]) {
        let profile = &self.facts.profile;
        let times =
            rows.iter().enumerate().map(|(at, row)| (at, profile.of(row.id).interpreted_ns));
        let times = most_first(times.filter(|(_, time_ns)| *time_ns > 0.0));
        let time_ns: f64 = times.iter().map(|(_, time_ns)| time_ns).sum();
        let share = profile.share(time_ns);
        if share < 0.1 || self.samples_in(time_ns) < MIN_SAMPLES {
            return;
        }
        let part = |&(at, time_ns): &(usize, f64)| {
            format!("{} {}", short_name(&rows[at].method), percent(profile.share(time_ns)))
        };
        let parts: Vec<_> = times.iter().take(3).map(part).collect();
        let is_one = times[0].1 > time_ns / 2.0;
        let advice = match is_one {
            true => {
                "A method that stays interpreted may be too large to compile, or be deoptimised \
                 again and again."
            }
            false => "It is spread over many methods, as in a JVM that is warming up.",
        };
        let headline = format!("{} of the CPU time is spent interpreted", percent(share));
        let evidence = format!("Most in {}. {advice}", parts.join(", "));
        let row = is_one.then(|| &rows[times[0].0]);
        self.add(FindingKind::Interpreted, row, share, [headline, evidence]);
    }
}
