//! What each call of a window stands for, as far as that window alone can tell.
//!
//! A window of a fixed number of calls stays open longer when they are slow or few, so a call's
//! share follows the pace of its window. That is measured on the *other* calls: a weight that
//! depended on a call's own duration would thin out the tail.

use rustc_hash::FxHashMap;

use crate::recording::model::*;
use crate::recording::sampling::{Draw, EARLY_NS, Trigger};

/// More than both of these was a preemption that began in a trap, and would have come without it too.
const MAX_PROBE_PER_CALL_NS: u64 = 200_000;
const MAX_TRAPS_PER_CALL: u64 = 16;

/// How far the time of the probes may be from what was taken out, as a share of it.
pub(super) const PROBE_ERROR: f64 = 0.25;

/// With their programs. Such windows have an echo, which keeps the cost of a trap well known.
const USUAL_TRAPS_PER_CALL: f64 = 3.0;

/// A call is long from so many times the usual one, and so much time. The loader takes less than
/// that to open a window, so one that a sample opens shows whether the sampled call was long.
const LONG_FACTOR: f64 = 8.0;
const MIN_LONG_NS: f64 = EARLY_NS as f64;

pub(super) fn long_from_ns(usual_ns: f64) -> f64 {
    (LONG_FACTOR * usual_ns).max(MIN_LONG_NS)
}

/// Where calls count as long among these times.
pub(super) fn long_among_ns(times_ns: impl Iterator<Item = u64>) -> f64 {
    let mut times_ns = Vec::from_iter(times_ns);
    let middle = times_ns.len().saturating_sub(1) / 2;
    long_from_ns(*times_ns.select_nth_unstable(middle).1 as f64)
}

/// What one call stands for, and whether it is long among those of its method in its window.
#[derive(Clone, Copy, Default)]
pub(super) struct Share {
    pub share: f64,
    /// Its time past the point from which it is long.
    pub long_cpu_ns: f64,
    pub long_wall_ns: f64,
}

impl Share {
    pub fn is_long(&self) -> bool {
        self.long_cpu_ns + self.long_wall_ns > 0.0
    }
}

pub(super) fn targets(window: &Window) -> impl Iterator<Item = &Invocation> {
    window.invocations.iter().filter(|call| call.method == window.target)
}

pub(super) fn watched_ns(window: &Window) -> f64 {
    window.close_ns.saturating_sub(window.open_ns) as f64
}

/// The unwatched time that a timer's window represents.
pub(super) fn unwatched_ns(window: &Window, draw: &Draw) -> f64 {
    let watched_ns = watched_ns(window);
    watched_ns.max(draw.planned_ns as f64) / f64::from(draw.probability) - watched_ns
}

pub(super) fn probe_ns(window: &Window) -> f64 {
    let calls = window.invocations.len() as u64 + u64::from(window.untimed_calls);
    let most_ns = MAX_PROBE_PER_CALL_NS.max(MAX_TRAPS_PER_CALL * u64::from(window.trap_cost_ns));
    window.probe_ns.min(calls * most_ns) as f64
}

/// How many unseen calls a timer's window stands for with each one that it saw, if its time ran out.
pub(super) fn unseen_per_seen(window: &Window, draw: &Draw) -> f64 {
    // Calls come faster without the probes. A part that holds only a call's end has no time to go by.
    let probe_share = probe_ns(window) / watched_ns(window);
    let speed_up = if probe_share < 0.9 { 1.0 / (1.0 - probe_share) } else { 1.0 };
    (1.0 / f64::from(draw.probability) - 1.0) * speed_up
}

/// For a timer's window, the unseen calls that each call of the target stands for. For a sample's,
/// a number in proportion to that.
pub(super) fn of(window: &Window, draw: &Draw, follows_time: bool) -> Vec<Share> {
    let calls = &window.invocations;
    let mut indices: FxHashMap<_, Vec<usize>> = FxHashMap::default();
    for (index, call) in calls.iter().enumerate() {
        let is_counted = draw.trigger == Trigger::Timer && call.method == window.target;
        indices.entry((!is_counted).then_some((call.method, call.tier))).or_default().push(index);
    }
    let mut shares = vec![Share::default(); calls.len()];
    for (code, indices) in indices {
        let same = Vec::from_iter(indices.iter().map(|index| &calls[*index]));
        let own = match code {
            None => of_time(window, draw, &same),
            Some(_) if follows_time => of_cpu_time(window, draw, &same),
            Some(_) => vec![1.0 / same.len() as f64; same.len()],
        };
        let long_cpu_ns = long_among_ns(same.iter().map(|call| call.cpu_ns));
        let long_wall_ns = long_among_ns(same.iter().map(|call| call.wall_ns));
        for (index, share) in indices.into_iter().zip(own) {
            let long_cpu_ns = (calls[index].cpu_ns as f64 - long_cpu_ns).max(0.0);
            let long_wall_ns = (calls[index].wall_ns as f64 - long_wall_ns).max(0.0);
            shares[index] = Share { share, long_cpu_ns, long_wall_ns };
        }
    }
    shares
}

fn of_time(window: &Window, draw: &Draw, calls: &[&Invocation]) -> Vec<f64> {
    let untimed = f64::from(window.untimed_calls) / calls.len() as f64;
    let drawn_ns = watched_ns(window) - probe_ns(window) + unwatched_ns(window, draw);
    let unseen = match draw.planned_ns != 0 && calls.len() >= Draw::CALLS_FOR_A_RATE {
        true => call_rates(window, calls).map(|rate| (rate * drawn_ns - 1.0).max(0.0)).collect(),
        false => vec![unseen_per_seen(window, draw); calls.len()],
    };
    unseen.into_iter().map(|unseen| untimed + (1.0 + untimed) * unseen).collect()
}

/// For each call, its part of the rate of calls when the window opened, estimated without its own gap.
///
/// A window that opens at a random moment waits `r` for its first call and then sees `k` gaps
/// that add up to `s`. Averaged over that moment, `(k + 1) s / (r + s)²` is the true rate, for
/// steady, random and bursty arrivals alike.
fn call_rates(window: &Window, calls: &[&Invocation]) -> impl Iterator<Item = f64> {
    let count = calls.len() as f64;
    let probe_ns = probe_ns(window) / count;
    // Over many traps an error in their cost adds up. A gap is taken to be no shorter than that
    // error, nor than the call in it.
    let doubt_ns = PROBE_ERROR * (probe_ns - USUAL_TRAPS_PER_CALL * f64::from(window.trap_cost_ns));
    let gap_ns = |pair: &[&Invocation]| {
        let gap_ns = pair[1].start_ns.saturating_sub(pair[0].start_ns) as f64 - probe_ns;
        let is_nested = pair[1].start_ns < pair[0].end_ns;
        if is_nested { gap_ns } else { gap_ns.max(doubt_ns).max(pair[0].wall_ns as f64) }
    };
    let gaps_ns = Vec::from_iter(calls.windows(2).map(gap_ns));
    let all_gaps_ns: f64 = gaps_ns.iter().sum();
    // The probes of the call that was in progress stretch the wait as the others do the gaps.
    let since_ns = |from_ns, call: &Invocation| call.start_ns.saturating_sub(from_ns) as f64;
    let shrinking = all_gaps_ns / since_ns(calls[0].start_ns, calls[calls.len() - 1]).max(1.0);
    let waited_ns = since_ns(window.open_ns, calls[0]);
    let wait_ns = (waited_ns * shrinking.max(0.0)).max(waited_ns - probe_ns);
    (0..calls.len()).map(move |index| {
        let (gaps, sum_ns) = match gaps_ns.get(index) {
            Some(own_ns) => (count - 2.0, all_gaps_ns - own_ns),
            None => (count - 1.0, all_gaps_ns),
        };
        let sum_ns = sum_ns.max(gaps * RESOLUTION_NS as f64);
        (gaps + 1.0) * sum_ns / (wait_ns + sum_ns).powi(2) / count
    })
}

/// One over the method's CPU time in the window, and over the probability of the window.
fn of_cpu_time(window: &Window, draw: &Draw, calls: &[&Invocation]) -> Vec<f64> {
    let is_target = calls[0].method == window.target;
    let probability = if is_target { f64::from(draw.probability) } else { 1.0 };
    let (count, long_ns) = (calls.len() as f64, long_among_ns(calls.iter().map(|it| it.cpu_ns)));
    let share = |cpu_ns: f64| 1.0 / (probability * cpu_ns.max(count * RESOLUTION_NS as f64));
    // Where time ran out, a slow call left less of it to the others, so their number is no guide.
    if window.end == WindowEnd::Deadline && calls[0].start_ns >= window.open_ns {
        let before_close = |call: &&Invocation| {
            call.cpu_ns.min(window.close_ns.saturating_sub(call.start_ns)) as f64
        };
        let earlier_ns = draw.in_progress.filter(|_| is_target).map_or(0, |call| call.cpu_ns);
        let cpu_ns = calls.iter().map(before_close).sum::<f64>() + earlier_ns as f64;
        let least_ns = calls.iter().map(|call| call.cpu_ns).min().unwrap_or(0) as f64;
        return vec![share(cpu_ns.max(least_ns / 2.0)); calls.len()];
    }
    let body_ns = |call: &&Invocation| (call.cpu_ns as f64).min(long_ns);
    let all_ns: f64 = calls.iter().map(body_ns).sum();
    let by_others =
        |call| if count < 2.0 { all_ns } else { (all_ns - body_ns(call)) * count / (count - 1.0) };
    calls.iter().map(|call| share(by_others(call))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::synthetic::{START_NS, Synthetic, US};

    #[test]
    fn a_rate_is_that_without_the_probes_however_dear_they_are() {
        // Calls of 100 µs with no gap, which 13 traps of 19 µs each stretch to 350 µs.
        let mut made = Synthetic::new();
        let starts_ns = (0..5).map(|index| START_NS + (175 + index * 350) * US);
        let call = |start_ns| made.call("A.b", start_ns, 350 * US);
        let calls = starts_ns.map(call).map(|it| Invocation { wall_ns: 100 * US, ..it }).collect();
        let (open_ns, probe_ns, trap_cost_ns) = (START_NS, 1_375 * US, 19_000);
        let window = Window { open_ns, probe_ns, trap_cost_ns, ..made.window_of(calls) };
        let rate: f64 = call_rates(&window, &Vec::from_iter(&window.invocations)).sum();
        assert!((rate * 100e3 - 1.0).abs() < 0.03, "{rate} calls a nanosecond");
    }
}
