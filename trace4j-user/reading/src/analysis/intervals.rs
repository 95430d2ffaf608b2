//! 95% intervals for what the timed calls say about all calls. `docs/accuracy.md` has the method.
//!
//! The calls of one window are too alike to count as separate evidence, so errors are taken from
//! the differences between windows.

use serde::{Serialize, Serializer};

use super::profile::ratio;
use super::{Distribution, Metric, View};
use crate::recording::{Call, Estimate, INTERPRETER_SLOWDOWN, MethodId, Tier, student_95};

/// How far the calibrated cost of a trap may be from the real one, as a share of it.
const CALIBRATION_ERROR: f64 = 0.15;

/// A throttled cgroup still runs for some of each period.
const MOST_STOPPED_SHARE: f64 = 0.99;

/// The range that holds the true figure 95 times in 100. In JSON it is `[low, high]`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Interval {
    /// Whether the figure is known to a factor of two.
    pub fn is_tight(self) -> bool {
        self.high <= 2.0 * self.low
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self { low: self.low * factor, high: self.high * factor }
    }
}

impl Serialize for Interval {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        [self.low, self.high].serialize(serializer)
    }
}

/// All but `calls` are in the unit of the metric, and `None` if no call has it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Intervals {
    pub calls: Interval,
    pub mean: Option<Interval>,
    pub total: Option<Interval>,
    /// Also `None` where too few independent calls lie beyond the percentile.
    pub p50: Option<Interval>,
    pub p90: Option<Interval>,
    pub p99: Option<Interval>,
}

/// Gives the variance of a weighted mean from the groups that its values came in.
#[derive(Clone, Copy, Debug, Default)]
struct Groups {
    count: usize,
    weight: f64,
    sum: f64,
    /// Products of each group's weight and sum, less the part that was seen and so is certain.
    weight_squares: f64,
    sum_squares: f64,
    products: f64,
}

impl Groups {
    fn add(&mut self, Group { calls, weight, sum }: Group) {
        if calls == 0.0 {
            return;
        }
        let unseen_share = (1.0 - calls / weight).max(0.0);
        self.count += 1;
        self.weight += weight;
        self.sum += sum;
        self.weight_squares += unseen_share * weight * weight;
        self.sum_squares += unseen_share * sum * sum;
        self.products += unseen_share * weight * sum;
    }

    fn with(mut self, group: Group) -> Self {
        self.add(group);
        self
    }

    fn variance_of_mean(&self) -> f64 {
        let mean = ratio(self.sum, self.weight);
        let squares =
            self.sum_squares - 2.0 * mean * self.products + mean * mean * self.weight_squares;
        let groups = self.count as f64;
        ratio(squares.max(0.0), self.weight * self.weight) * groups / (groups - 1.0).max(1.0)
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Group {
    calls: f64,
    weight: f64,
    sum: f64,
}

/// One figure of each call, grouped by window and taken singly.
#[derive(Clone, Copy, Debug, Default)]
struct Figure {
    window: Group,
    by_window: Groups,
    by_call: Groups,
}

impl Figure {
    fn add(&mut self, value: f64, weight: f64, begins_window: bool) {
        if begins_window {
            self.by_window.add(std::mem::take(&mut self.window));
        }
        self.window.calls += 1.0;
        self.window.weight += weight;
        self.window.sum += weight * value;
        self.by_call.add(Group { calls: 1.0, weight, sum: weight * value });
    }

    fn windows(&self) -> Groups {
        self.by_window.with(self.window)
    }

    /// A few windows may agree by chance, so it is never less than independent calls would give.
    fn variance_of_mean(&self) -> f64 {
        self.windows().variance_of_mean().max(self.by_call.variance_of_mean())
    }
}

/// What the intervals of one method's finished calls need. It takes them in the order of the trace.
#[derive(Clone, Debug, Default)]
pub(super) struct Evidence {
    window_id: Option<u64>,
    weights: Figure,
    values: Figure,
    log_values: Figure,
    trap_ns: f64,
    interpreted_weight: f64,
}

/// What one call brings to the figures of its method.
#[derive(Clone, Copy)]
pub(super) struct Observation {
    window_id: u64,
    pub weight: f64,
    trap_cost_ns: f64,
    /// The share of its time in which the interpreter may have run.
    interpreted: f64,
    value: Option<u64>,
}

impl Observation {
    pub fn of(call: &Call<'_>, value: Option<u64>) -> Self {
        let trap_cost_ns = call.window.trap_cost_ns.into();
        let interpreted = match call.invocation.tier {
            Tier::Interpreted => {
                ratio(call.invocation.cpu_ns as f64, call.invocation.wall_ns as f64)
            }
            _ => 0.0,
        };
        Self { window_id: call.window.id, weight: call.weight, trap_cost_ns, interpreted, value }
    }

    /// A call that was bound to be seen, under an id that no window has.
    pub fn certain(id: u64, value: u64) -> Self {
        Self { window_id: id, weight: 1.0, trap_cost_ns: 0.0, interpreted: 0.0, value: Some(value) }
    }

    pub fn add_to(self, evidence: &mut Evidence, values: &mut Distribution) {
        let Self { window_id, weight, trap_cost_ns, interpreted, value } = self;
        let begins_window = evidence.window_id.replace(window_id) != Some(window_id);
        evidence.weights.add(1.0, weight, begins_window);
        evidence.trap_ns += weight * trap_cost_ns;
        evidence.interpreted_weight += weight * interpreted;
        if let Some(value) = value {
            evidence.values.add(value as f64, weight, begins_window);
            evidence.log_values.add(f64::from((value as f32).ln_1p()), weight, begins_window);
            values.add(value, weight);
        }
    }
}

impl Evidence {
    pub fn windows(&self) -> usize {
        self.weights.windows().count
    }

    /// For all of a method's calls in view.
    pub fn intervals(
        &self,
        view: &View,
        method: MethodId,
        metric: Metric,
        values: &Distribution,
    ) -> Intervals {
        let all = self.with_throttling(view, estimate_in(view, method), metric, values);
        self.with_estimate(all, is_whole(view), metric, values)
    }

    /// For some of them, such as those on one call path.
    pub fn path_intervals(
        &self,
        view: &View,
        method: MethodId,
        metric: Metric,
        values: &Distribution,
    ) -> Intervals {
        let all = self.with_throttling(view, estimate_in(view, method), metric, values);
        self.with_estimate(all, false, metric, values)
    }

    /// A CPU quota stops few calls, each for long, so the windows may have met none of them.
    fn with_throttling(
        &self,
        view: &View,
        mut all: Estimate,
        metric: Metric,
        values: &Distribution,
    ) -> Estimate {
        let Groups { count, weight, .. } = self.weights.by_call;
        if metric == Metric::Wall && !values.is_empty() && !view.trace.throttled.is_empty() {
            let ((stopped, stops), untimed) = (stops_in(view), 1.0 - ratio(count as f64, weight));
            let stopped_ns = all.calls * values.summary().mean * stopped / (1.0 - stopped);
            // That is the expected time. How many calls the stops catch is a matter of chance.
            let stop_ns = ratio(stopped * view.duration_ns() as f64, stops);
            all.hidden_off_cpu_ns +=
                untimed.max(0.0) * (stopped_ns + 2.0 * (stopped_ns * stop_ns).sqrt());
        }
        all
    }

    pub fn with_estimate(
        &self,
        all: Estimate,
        is_whole: bool,
        metric: Metric,
        values: &Distribution,
    ) -> Intervals {
        let share = if is_whole { 1.0 } else { ratio(self.weights.by_call.weight, all.calls) };
        let calls = self.calls_interval(&all, share.min(1.0));
        if values.is_empty() {
            return Intervals { calls, ..Intervals::default() };
        }
        let summary = values.summary();
        // One or two calls stand only for themselves, but say no more of the others for that.
        let is_unweighted = self.weights.by_call.weight_squares == 0.0;
        let least_calls = calls.low.max(if is_unweighted { calls.high / 2.0 - 1.0 } else { 0.0 });
        let unweighted_share = 1.0 - ratio(self.weights.by_call.weight, least_calls).min(1.0);
        let (slowdown, kernel_error) = match metric {
            Metric::Wall | Metric::Cpu => (
                INTERPRETER_SLOWDOWN * ratio(self.interpreted_weight, self.weights.by_call.weight),
                ratio(all.kernel_error_ns, all.calls),
            ),
            _ => (0.0, 0.0),
        };
        let probe_error = match metric.is_time() {
            true => CALIBRATION_ERROR * ratio(self.trap_ns, self.weights.by_call.weight),
            false => 0.0,
        };
        let around = |low: f64, high: f64| Interval {
            low: (low / (1.0 + slowdown) - probe_error.max(kernel_error)).max(0.0),
            high: high + probe_error,
        };
        let windows = self.values.windows().count as f64;
        let margin = student_95(windows - 1.0);
        let error = ratio(self.values.variance_of_mean().sqrt(), summary.mean);
        // A few windows with most of the weight count as few.
        let Groups { weight, weight_squares, .. } = self.values.windows();
        let freedom = (weight * weight / weight_squares).min(windows) - 1.0;
        let spread =
            (student_95(freedom) * error.hypot(unweighted_share / windows)).min(f64::from(u8::MAX));
        let hidden = match metric {
            Metric::Wall => all.hidden_cpu_ns + all.hidden_off_cpu_ns,
            Metric::Cpu => all.hidden_cpu_ns,
            Metric::OffCpu => all.hidden_off_cpu_ns,
            // Where calls differ in it, unseen long ones may have as much of it for their time.
            _ => {
                let by_time = summary.mean * all.calls * ratio(all.hidden_cpu_ns, all.cpu_ns);
                by_time * summary.cov.min(1.0)
            }
        };
        let hidden_in_each = ratio(hidden, all.calls);
        let mean =
            around(summary.mean / (1.0 + spread), summary.mean * (1.0 + spread) + hidden_in_each);
        let most = match metric {
            Metric::Cpu => all.most_cpu_ns,
            Metric::Wall | Metric::OffCpu => all.most_wall_ns,
            _ => f64::MAX,
        };
        let total = Interval {
            low: (calls.low * mean.low).min(summary.total),
            high: (calls.high * mean.high).min(most).max(summary.total),
        };
        let doubt = self.share_error().max(unweighted_share / windows.sqrt());
        let [p50, p90, p99] = [0.5, 0.9, 0.99].map(|share: f64| {
            let reach = margin * doubt * (share * (1.0 - share)).sqrt();
            let [low, high] = values.quantiles([share - reach, share + reach]);
            (share + reach < 1.0).then(|| around(low, high))
        });
        Intervals { calls, mean: Some(mean), total: Some(total), p50, p90, p99 }
    }

    /// One over the root of the number of independent calls that these are worth; 0 if all were timed.
    fn share_error(&self) -> f64 {
        let Figure { by_call, .. } = &self.log_values;
        let alikeness = ratio(self.log_values.variance_of_mean(), by_call.variance_of_mean());
        ratio((by_call.weight_squares * alikeness.max(1.0)).sqrt(), by_call.weight)
    }

    /// These calls are `share` of all the method's.
    fn calls_interval(&self, all: &Estimate, share: f64) -> Interval {
        let (timed, windows) = (self.weights.by_call.count as f64, self.weights.windows());
        if share == 1.0 && all.calls >= windows.weight * (1.0 - 1e-3) {
            let (low, high) = (all.low.max(timed), all.high.max(windows.weight));
            return Interval { low, high };
        }
        if timed == 0.0 {
            // Three windows' worth of calls would hardly have gone unnoticed.
            let unseen = (all.high - all.timed) * (3.0 / all.windows.max(3.0));
            return Interval { low: 0.0, high: unseen };
        }
        // Calls that stand only for themselves say no more of the others for that.
        let unseen_share = 1.0 - ratio(all.timed, all.low.max(all.calls)).min(1.0);
        let by_weights = windows.weight_squares / windows.weight.powi(2);
        let by_number = if all.timed > 0.0 { unseen_share / windows.count as f64 } else { 0.0 };
        let share_variance = (1.0 - share % 1.0) * by_weights.max(by_number);
        let share_error = student_95(windows.count as f64) * share_variance.sqrt();
        let factor = |bound: f64| {
            let method_error = if all.calls > 0.0 { (bound / all.calls).ln() } else { 0.0 };
            method_error.hypot(share_error).exp()
        };
        let low = (windows.weight / factor(all.low.min(all.calls).max(1.0))).max(timed);
        // A named method's callee is seen under that method alone.
        let elsewhere = if all.timed == 0.0 { all.high } else { 0.0 };
        // The view may have had any share of the calls, if it has few of the windows.
        let unlucky = (all.high - all.timed) * (1.0 - share) / all.windows.max(1.0);
        Interval { low, high: (windows.weight * factor(all.high) + unlucky).max(elsewhere) }
    }
}

/// Whether the view has all the calls of its JVMs' methods.
pub(super) fn is_whole(view: &View) -> bool {
    view.filter.threads.is_empty()
        && view.filter.from.is_none()
        && view.filter.to.is_none()
        && view.requests.is_none()
}

pub(super) fn estimate_in(view: &View, method: MethodId) -> Estimate {
    view.jvms().map(|(jvm, _)| view.trace.estimate(jvm, method)).sum()
}

/// The most of its time for which a CPU quota can have stopped any JVM in view, and how often.
fn stops_in(view: &View) -> (f64, f64) {
    let of_jvm = |(jvm, _)| {
        let all = view.throttled(jvm);
        let of_periods = ratio(all.throttled_periods as f64, all.periods as f64);
        let share = of_periods.min(ratio(all.throttled_ns as f64, view.duration_ns() as f64));
        (share.min(MOST_STOPPED_SHARE), all.throttled_periods as f64)
    };
    view.jvms().map(of_jvm).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default()
}
