//! Compares short traced and untraced periods of one warm JVM.
//!
//! Whole runs differ by 20% on a shared host. Here each round has one untraced period and one for
//! each tracer, in random order, and gives each tracer one ratio: slow drift cancels out.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::jvm::{Jvm, Period, Workload};
use super::recording::Recording;
use super::statistics::Estimate;
use super::tracer::Tracer;
use super::{Bench, print_heading, print_row};

const OURS: &[Tracer] = &[Tracer::Control, Tracer::Trace4j, Tracer::Named, Tracer::Amplified];
/// They run last, as rewritten bytecode leaves the JIT in another state.
const PEERS: &[Tracer] = &[Tracer::Jfr, Tracer::JfrTiming, Tracer::Asprof, Tracer::AsprofTrace];
const PEERS_SHARE_OF_TIME: f64 = 0.3;
/// With two, an interval is three times as wide.
const MIN_ROUNDS: usize = 3;

struct Pair {
    untraced: Period,
    traced: Period,
    recording: Option<Recording>,
}

struct Comparison {
    tracer: Tracer,
    pairs: Vec<Pair>,
}

impl Comparison {
    fn estimate(&self, figure: impl Fn(&Pair) -> Option<f64>) -> Option<Estimate> {
        self.pairs.iter().map(figure).collect::<Option<Vec<_>>>().map(Estimate::of)
    }

    /// The logarithm of the time for the same work, traced over untraced.
    fn slowdown(&self) -> Estimate {
        Estimate::of(
            self.pairs.iter().map(|it| (it.untraced.per_second / it.traced.per_second).ln()),
        )
    }

    fn own_account(&self) -> String {
        let account = self.estimate(|pair| Some(pair.recording.as_ref()?.own_account()? * 100.0));
        account.map_or_else(String::new, |account| account.in_unit("%", 2))
    }

    fn calls_per_second(&self) -> String {
        let rate = self.estimate(|pair| Some(pair.recording.as_ref()?.calls_per_second()));
        rate.map_or_else(String::new, |rate| format!("{:.0}", rate.mean))
    }

    /// A period in which trace4j had not begun to time calls would flatter it, so the row says so.
    fn rounds(&self) -> String {
        let began_late = |pair: &&Pair| {
            let is_late =
                |it: &Recording| it.first_call_ns.is_none_or(|ns| ns > pair.traced.start_ns);
            pair.recording.as_ref().is_some_and(is_late)
        };
        match self.pairs.iter().filter(began_late).count() {
            0 => self.pairs.len().to_string(),
            late => format!("{} ({late} began before any call was timed)", self.pairs.len()),
        }
    }
}

fn alternate(
    bench: &Bench,
    jvm: &mut Jvm,
    tracers: &[Tracer],
    period: Duration,
    time: Duration,
) -> Result<Vec<Comparison>> {
    let mut comparisons: Vec<_> =
        tracers.iter().map(|&tracer| Comparison { tracer, pairs: Vec::new() }).collect();
    let turns = [&[Tracer::Control], tracers].concat();
    let started = Instant::now();
    let mut rounds = 0;
    while !tracers.is_empty() && (rounds < MIN_ROUNDS || started.elapsed() < time) {
        let mut order: Vec<_> = turns.iter().enumerate().collect();
        fastrand::shuffle(&mut order);
        let mut results = Vec::new();
        for (index, tracer) in order {
            let (after_start, after_stop) = tracer.settling();
            let tracing = tracer.start(bench, jvm)?;
            sleep(after_start);
            results.push((index, jvm.measure(period)?, tracing.stop()?));
            sleep(after_stop);
        }
        results.sort_by_key(|(index, ..)| *index);
        let (_, untraced, _) = results.remove(0);
        for (comparison, (_, traced, recording)) in comparisons.iter_mut().zip(results) {
            comparison.pairs.push(Pair { untraced: untraced.clone(), traced, recording });
        }
        rounds += 1;
    }
    Ok(comparisons)
}

fn compare_on(bench: &Bench, workload: Workload) -> Result<Vec<Comparison>> {
    let (ours, peers) = (bench.tracers(OURS), bench.tracers(PEERS));
    let peers_share = match (ours.is_empty(), peers.is_empty()) {
        (_, true) => 0.0,
        (true, _) => 1.0,
        _ => PEERS_SHARE_OF_TIME,
    };
    let period = Duration::from_secs(bench.options.period.into());
    let mut jvm = Jvm::warm(bench, workload)?;
    let mut comparisons = alternate(bench, &mut jvm, &ours, period, bench.time(1.0 - peers_share))?;
    if peers.iter().any(|peer| matches!(peer, Tracer::Jfr | Tracer::JfrTiming)) {
        // JFR's first start loads and compiles much of JFR itself.
        Tracer::Jfr.start(bench, &jvm)?.stop()?;
        sleep(Tracer::JfrTiming.settling().1);
    }
    comparisons.extend(alternate(bench, &mut jvm, &peers, period, bench.time(peers_share))?);
    Ok(comparisons)
}

pub fn of_workloads(bench: &Bench) -> Result<()> {
    let columns =
        ["Workload", "Tracer", "Slowdown", "p99", "Own account", "Calls timed a second", "Rounds"];
    print_heading("Slowdown", &columns);
    let (mut slowdowns, mut failures) = (Vec::new(), Vec::new());
    for workload in bench.workloads() {
        let comparisons = compare_on(bench, workload).unwrap_or_else(|error| {
            failures.push(format!("{}: {error:#}", workload.class()));
            Vec::new()
        });
        for comparison in comparisons {
            let p99 =
                comparison.estimate(|it| Some((it.traced.p99_ns? / it.untraced.p99_ns?).ln()));
            print_row(&[
                &workload.class(),
                &comparison.tracer.title(),
                &comparison.slowdown().as_change(),
                &p99.map_or_else(String::new, Estimate::as_change),
                &comparison.own_account(),
                &comparison.calls_per_second(),
                &comparison.rounds(),
            ]);
            slowdowns.push((comparison.tracer, comparison.slowdown()));
        }
    }
    for tracer in [OURS, PEERS].concat() {
        let own: Vec<_> = slowdowns.iter().filter(|it| it.0 == tracer).map(|it| it.1).collect();
        if own.len() > 1 {
            let mean = Estimate::mean_of(&own).as_change();
            print_row(&[&"Geometric mean", &tracer.title(), &mean, &"", &"", &"", &""]);
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

/// Adding up the gaps resolves far smaller costs than throughput does, but sees only time in which
/// the thread stood still, and not the caches that a probe disturbs.
pub fn against_clock_gaps(bench: &Bench) -> Result<()> {
    let mut jvm = Jvm::warm(bench, Workload::Gaps)?;
    let period = Duration::from_secs(bench.options.period.into());
    let comparisons = alternate(bench, &mut jvm, &bench.tracers(OURS), period, bench.time(0.5))?;
    let columns =
        ["Tracer", "Own account", "Added gaps under 100 µs", "Added longer gaps", "Rounds"];
    print_heading("The tracer's account against a thread's own clock", &columns);
    for comparison in comparisons {
        let [short, long] = [0, 1].map(|counter| {
            let added =
                |it: &Pair| it.traced.counter_rates[counter] - it.untraced.counter_rates[counter];
            Estimate::of(comparison.pairs.iter().map(|pair| added(pair) * 100.0)).in_unit("%", 2)
        });
        let title = comparison.tracer.title();
        print_row(&[&title, &comparison.own_account(), &short, &long, &comparison.rounds()]);
    }
    Ok(())
}
