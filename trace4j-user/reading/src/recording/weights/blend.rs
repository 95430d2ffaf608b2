//! Joins a method's two counts, and shares the calls that no window saw among the timed ones.

use super::by_samples::BySamples;
use super::by_time::ByTime;
use super::estimate::{Count, CountCheck, Estimate, join};
use super::evidence::{Evidence, Load, Part, Source, total};
use super::samples::Samples;
use super::{Summary, by_samples, by_time, long_calls};
use crate::recording::MAX_WALKED_FRAMES;

/// Fewer timed calls stand only for themselves.
pub(super) const LEAST_TO_GO_BY: f64 = 3.0;

/// The samples check a count if they would notice this much too many, and lower it if by this much.
const CHECKED_WITHIN: f64 = 0.25;
const LOWERED_BY: f64 = 0.1;

/// No interval is wider than this logarithm to either side, so that all stay finite.
const WIDEST: f64 = 25.0;

pub(super) fn weigh(
    evidence: &mut Evidence,
    jvm: &Samples,
    by_allocation: Option<Count>,
) -> Summary {
    let by_time = by_time::count(evidence, jvm);
    let by_samples = by_samples::count(evidence, jvm);
    let timed_count = by_time.as_ref().and_then(|it| it.count);
    let joined = match (timed_count, by_samples.count) {
        (Some(a), Some(b)) => Some(join(a, b)),
        (a, b) => a.or(b),
    };
    // Long calls may allocate much, and few are in a window.
    let by_allocation = by_allocation.map(|it| it.widened(by_samples.long_odds.ln_1p(), 0.0));
    let count = joined.map(|joined| by_allocation.map_or(joined, |it| it.pulls(joined)));
    let seen = total(&evidence.parts, Part::seen);
    let most_wall_ns = match evidence.sampled.is_recursive {
        true => jvm.thread_ns * MAX_WALKED_FRAMES as f64,
        false => jvm.thread_ns,
    }
    .max(seen.wall_ns);
    let proven = evidence.sampled.proven_calls;
    let wanted = count.map_or(0.0, |count| count.calls).max(proven) - seen.calls;
    let unseen = if seen.calls < LEAST_TO_GO_BY { 0.0 } else { wanted.max(0.0) };
    share_out(&mut evidence.parts, unseen);
    let count_error = count.map_or(0.0, |count| (count.down + count.up) / 2.0 / 1.96);
    let drawn = total(&evidence.parts, Part::all);
    let most_long_wall_ns = long_calls::weigh(evidence, &by_samples, count_error);
    let parts = &mut evidence.parts[..];
    scale_others_to(parts, unseen);
    fit(parts, by_samples.most_cpu_ns, |load| load.cpu_ns);
    fit(parts, most_wall_ns, |load| load.wall_ns);

    let all = total(&*parts, Part::all);
    let finished_share = if all.calls > 0.0 { all.finished / all.calls } else { 1.0 };
    let (low, high) = bounds(evidence, count, by_time.as_ref(), &by_samples);
    let (hidden_cpu_ns, hidden_off_cpu_ns) =
        long_calls::hidden_ns(evidence, &by_samples, most_long_wall_ns, low);
    let borrowed_cpu_ns = (all.long_cpu_ns - drawn.long_cpu_ns).max(0.0);
    let estimate = Estimate {
        timed: seen.finished,
        windows: evidence.parts.len() as f64,
        calls: all.finished,
        low: (low.max(proven) * finished_share).max(seen.finished).min(match unseen > 0.0 {
            true => all.finished,
            false => f64::MAX,
        }),
        high: high.max(proven).max(all.finished),
        unmounted: all.unmounted,
        cpu_ns: all.cpu_ns,
        hidden_cpu_ns,
        hidden_off_cpu_ns,
        borrowed_cpu_ns,
        borrowed_off_cpu_ns: (all.long_wall_ns - drawn.long_wall_ns - borrowed_cpu_ns).max(0.0),
        kernel_error_ns: all.finished * by_samples.kernel_error_ns,
        most_cpu_ns: by_samples.most_cpu_ns,
        most_wall_ns,
    };
    // The check is of what the samples did, and not of what allocation did.
    let pulled_down = joined.zip(count).map_or(1.0, |(was, is)| (is.calls / was.calls).min(1.0));
    let check = |timed: Count| match by_samples.count {
        _ if all.calls / pulled_down < timed.calls * (1.0 - LOWERED_BY) && unseen > 0.0 => {
            CountCheck::Lowered(((all.calls - seen.calls) / (timed.calls - seen.calls)) as f32)
        }
        Some(sampled) if sampled.up < CHECKED_WITHIN.ln_1p() => CountCheck::Passed,
        _ => CountCheck::Unchecked,
    };
    Summary {
        estimate,
        watched_share: by_time.filter(|_| evidence.is_named).map(|it| it.watched_share),
        check: timed_count.filter(|_| evidence.is_named).map(check),
    }
}

fn bounds(
    evidence: &Evidence,
    count: Option<Count>,
    by_time: Option<&ByTime>,
    by_samples: &BySamples,
) -> (f64, f64) {
    let unnoticed_calls = by_time.map_or(0.0, |it| it.unnoticed_calls);
    match count {
        Some(Count { calls, down, up, unnoticed, .. }) => (
            calls / down.hypot(unnoticed).min(WIDEST).exp(),
            calls * up.min(WIDEST).exp() + unnoticed_calls,
        ),
        None if by_time.is_some() && evidence.sampled.frames <= evidence.reached_samples => {
            (0.0, unnoticed_calls)
        }
        // All that is known is that a call takes a nanosecond.
        None => (0.0, by_samples.most_cpu_ns),
    }
}

/// The timers' parts and the samples' each stand for all calls, and count by how many they timed.
fn share_out(parts: &mut [Part], unseen: f64) {
    let sums = |is_timer: bool| {
        let own = || {
            parts
                .iter()
                .filter(move |it| (it.source == Source::Timer) == is_timer && it.scale > 0.0)
        };
        let unseen = total(own(), Part::unseen).calls;
        (if unseen > 0.0 { total(own(), Part::seen).calls } else { 0.0 }, unseen)
    };
    let (of_samples, of_timers) = (sums(false), sums(true));
    for part in &mut *parts {
        let (timed, own_unseen) = if part.source == Source::Timer { of_timers } else { of_samples };
        part.scale *= if timed > 0.0 { timed / own_unseen } else { 0.0 };
    }
    let factor = unseen / (of_samples.0 + of_timers.0).max(1.0);
    parts.iter_mut().for_each(|part| part.scale *= factor);
}

/// The calls that are not long make up the count.
fn scale_others_to(parts: &mut [Part], unseen: f64) {
    let sum = |is_long| total(parts.iter().filter(|it| it.is_long == is_long), Part::unseen).calls;
    let (left, now) = ((unseen - sum(true)).max(0.0), sum(false));
    for part in parts.iter_mut().filter(|part| !part.is_long && now > 0.0) {
        part.scale *= left / now;
    }
}

/// Lowers weights until a total is within its limit: first those of long calls.
fn fit(parts: &mut [Part], limit_ns: f64, time_ns: fn(Load) -> f64) {
    for only_long in [true, false] {
        let yields = |part: &Part| !only_long || part.is_long;
        let excess_ns = time_ns(total(&*parts, Part::all)) - limit_ns;
        let unseen_ns = time_ns(total(parts.iter().filter(|it| yields(it)), Part::unseen));
        if excess_ns > 0.0 && unseen_ns > 0.0 {
            let factor = (1.0 - excess_ns / unseen_ns).max(0.0);
            parts.iter_mut().filter(|it| yields(it)).for_each(|part| part.scale *= factor);
        }
    }
}
