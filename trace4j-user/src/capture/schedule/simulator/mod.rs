//! The real scheduler and the real estimator, against simulated servers that know the truth.
//!
//! `TRACE4J_SIMULATIONS` sets the runs for each server and way of recording, and `--nocapture`
//! shows the figures.

mod servers;
mod tracer;

use fastrand::Rng;

use self::servers::*;
use self::tracer::Tracer;
use crate::analysis::synthetic::START_NS;
use crate::analysis::{Distribution, Metric, Timed, View, find_methods};
use crate::recording::START_UP_NS;

const RUNS: u64 = 40;

/// Making a server takes longer than tracing it.
const RUNS_PER_SERVER: u64 = 10;

const FIGURES: [&str; 5] = ["count", "mean", "p50", "p90", "p99"];
const LEAST_HELD: f64 = 0.9;
const LEAST_SHOWN: f64 = 0.25;
const MOST_BIAS: f64 = 0.05;

/// More than the whole budget, so that windows are down to their least after start-up.
const HIGH_UPKEEP: f64 = 0.02;

const MOST_SPENT: f64 = 0.01;

/// For two servers of which probes take over 0.7% without that upkeep.
const MOST_SPENT_BESIDE_UPKEEP: f64 = 0.0065;

/// The windows' least is three tenths of the budget at most. Savings from start-up add a little.
const MOST_FOR_LATE_WINDOWS: f64 = 0.0033;

/// What the runs have shown of one figure.
#[derive(Clone, Default)]
struct Tally {
    /// Each estimate over the truth.
    ratios: Vec<f64>,
    /// Those that text shows as a figure, and not as a range.
    tight_ratios: Vec<f64>,
    intervals: usize,
    held: usize,
    tight: usize,
}

fn figures(values: &Distribution) -> [f64; 5] {
    let summary = values.summary();
    [values.moments().weight(), summary.mean, summary.p50, summary.p90, summary.p99]
}

fn truth(server: &Server, method: u64) -> [f64; 5] {
    let tids = 0..server.threads.len() as u32;
    let calls = tids.flat_map(|tid| server.calls_from(tid, method, START_NS));
    let ended = calls.filter(|call| call.end_ns <= START_NS + RUN_NS);
    let mut walls_ns = Vec::from_iter(ended.map(|call| call.end_ns - call.start_ns));
    let count = walls_ns.len() as f64;
    let mean_ns = walls_ns.iter().sum::<u64>() as f64 / count;
    let mut at =
        |share: f64| *walls_ns.select_nth_unstable((share * count).ceil() as usize - 1).1 as f64;
    [count, mean_ns, at(0.5), at(0.9), at(0.99)]
}

fn judge(view: &View, method: u64, truth: [f64; 5], tallies: &mut [Tally; 5]) {
    let id = find_methods(&view.trace, METHODS[method as usize]).unwrap()[0];
    let mut timed = Timed::default();
    let add = |call: crate::recording::Call<'_>| {
        if call.invocation.exit != crate::recording::Exit::Unfinished {
            timed.add(&call, Some(call.invocation.wall_ns));
        }
    };
    view.for_each_call_of(|other| other == id, add).unwrap();
    let all = timed.estimate(view, id, Metric::Wall).bounds;
    let intervals = [Some(all.calls), all.mean, all.p50, all.p90, all.p99];
    for (index, estimate) in figures(&timed.values).into_iter().enumerate() {
        let (Some(interval), tally, truth) = (intervals[index], &mut tallies[index], truth[index])
        else {
            continue;
        };
        // A distribution keeps its values to within 0.4%, and no window has a trap's error here.
        let slack = if index == 0 { 1.0 } else { 1.004 };
        tally.held += usize::from((interval.low / slack..=interval.high * slack).contains(&truth));
        tally.tight += usize::from(interval.is_tight());
        tally.intervals += 1;
        // With fewer calls there is only a range.
        tally.ratios.extend((timed.count >= 3).then_some(estimate / truth));
        tally.tight_ratios.extend(interval.is_tight().then_some(estimate / truth));
    }
}

/// Returns what is wrong. With none named, the four methods of a request are judged.
fn simulate(
    servers: &[Server],
    named: &[u64],
    (upkeep, most_spent): (f64, f64),
    runs: u64,
) -> Vec<String> {
    let judged = if named.is_empty() { &[HANDLE, PARSE, QUERY, RENDER] } else { named };
    let (mut tallies, mut spent_ns, mut late_windows_ns) = (<[Tally; 5]>::default(), 0, 0);
    for (index, server) in servers.iter().enumerate() {
        let truths = Vec::from_iter(judged.iter().map(|method| truth(server, *method)));
        for run in 0..RUNS_PER_SERVER {
            let mut tracer = Tracer::new(server, named, index as u64 * RUNS_PER_SERVER + run);
            tracer.upkeep = upkeep;
            let view = tracer.record().open();
            spent_ns += tracer.spent_ns;
            late_windows_ns += tracer.late_windows_ns;
            for (method, truth) in judged.iter().zip(&truths) {
                judge(&view, *method, *truth, &mut tallies);
            }
        }
    }
    let spent = spent_ns as f64 / (runs * RUN_NS) as f64;
    let mut faults = Vec::from_iter((spent > most_spent).then(|| format!("it spent {spent:.4}")));
    if upkeep != 0.0 {
        let late = late_windows_ns as f64 / (runs * (RUN_NS - START_UP_NS)) as f64;
        faults.extend((late > MOST_FOR_LATE_WINDOWS).then(|| format!("windows took {late:.4}")));
        // Among few windows, three stalls can make the p99 a stall's length. Text then shows a range.
        let [_, _, percentiles @ ..] = &mut tallies;
        percentiles[2].ratios = percentiles[2].tight_ratios.clone();
        // And a percentile may be given in too few runs to judge.
        for tally in percentiles {
            if (tally.intervals as u64) < RUNS {
                *tally = Tally::default();
            }
        }
    }
    let mut line = format!("{named:?} spent {:.2}%", 100.0 * spent);
    for (name, tally) in FIGURES.into_iter().zip(tallies).filter(|(_, it)| it.intervals != 0) {
        let count = tally.ratios.len() as f64;
        let bias = tally.ratios.iter().sum::<f64>() / count - 1.0;
        let close =
            tally.ratios.iter().filter(|it| (*it - 1.0).abs() <= 0.15).count() as f64 / count;
        let share = |part: usize| part as f64 / tally.intervals as f64;
        let (held, tight) = (share(tally.held), share(tally.tight));
        line += &format!(
            " | {name} n={count} bias {:+.1} close {close:.2} held {held:.2} tight {tight:.2}",
            100.0 * bias
        );
        faults.extend((held < LEAST_HELD).then(|| format!("{named:?}: {name} held {held:.2}")));
        // One or two stalls are not extrapolated, so a mean that stalls dominate comes out low, and
        // is shown as a range.
        let is_judged = name != "mean" || tight >= LEAST_SHOWN;
        faults.extend(
            (is_judged && bias.abs() > MOST_BIAS)
                .then(|| format!("{named:?}: {name} is off by {bias:+.3}")),
        );
    }
    println!(
        "{} {line}",
        std::thread::current()
            .name()
            .unwrap_or_default()
            .rsplit("simulator::")
            .next()
            .unwrap_or_default()
    );
    faults
}

fn check(make: fn(&mut Rng) -> Server, upkeep: f64, most_spent: f64, runs: u64) {
    let runs = std::env::var("TRACE4J_SIMULATIONS").map_or(runs, |runs| runs.parse().unwrap());
    let seeds = 0..runs / RUNS_PER_SERVER;
    let servers = Vec::from_iter(seeds.map(|seed| make(&mut Rng::with_seed(seed))));
    let ways: [&[u64]; 3] = [&[], &[QUERY], &[HANDLE, RENDER]];
    let faults = Vec::from_iter(
        ways.into_iter().flat_map(|named| simulate(&servers, named, (upkeep, most_spent), runs)),
    );
    assert_eq!(faults, [""; 0]);
}

macro_rules! simulations {
    ($most_spent_beside_upkeep:expr, $runs_beside_upkeep:expr; $($server:ident),*) => {$(
        mod $server {
            use super::*;

            #[test]
            fn with_the_whole_budget() {
                check(servers::$server, 0.0, MOST_SPENT, RUNS);
            }

            #[test]
            fn with_high_upkeep() {
                check(servers::$server, HIGH_UPKEEP, $most_spent_beside_upkeep, $runs_beside_upkeep);
            }
        }
    )*};
}

// With few windows, runs are quicker and their figures scatter more: most where stalls are rare.
simulations!(MOST_SPENT, 6 * RUNS; incident);
simulations!(MOST_SPENT_BESIDE_UPKEEP, 2 * RUNS; steady, throttled);
simulations!(
    MOST_SPENT, 2 * RUNS;
    batching,
    bursty,
    heavy_tailed,
    periodic,
    idle_pool,
    thread_per_request,
    saturated,
    surging
);
