//! Weighted figures describe all calls, and not just the timed ones.

use anyhow::{Context, Result};
use libtest_mimic::Trial;

use crate::support::{
    Java, Jdk, Jdks, Recorder, Suite, ensure_close, median_of_runs, weighted_quantile,
};

const TOLERANCE: f64 = 0.1;
const RUNS: usize = 3;
/// Half of that mean rests on some 60 long calls a run.
const RUNS_FOR_A_SAMPLED_TAIL: usize = 5;
const FIGURES: [&str; 4] = ["count", "mean", "p50", "p99"];

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("weights");
    for pattern in ["tail", "faster", "busier"] {
        // Five seconds at the default budget hold too few sampled windows for a steady mean.
        for (selection, options) in
            [("sampled", &["--budget", "5%"]), ("named", &["--method", "Tail.serve"])]
        {
            let name = format!("{pattern}_{selection}");
            suite.per_jdk(Jdks::Main, &name, move |jdk| all_calls(jdk, pattern, options));
        }
    }
    suite.per_jdk(Jdks::Main, "paced_named", paced_calls);
    suite.into_trials()
}

/// The probes do not slow these calls down, so rates that allow for the probes come out too high.
fn paced_calls(jdk: &Jdk) -> Result<()> {
    let java = jdk.program("Tail")?.args(["paced"]).out_of_line("Tail::*").out_of_line("Driver::*");
    let options = ["--method", "Tail.serve", "--frequency", "1000", "--budget", "10%"];
    let [count, ..] = shares_of_truth(&java, &options, RUNS)?;
    ensure_close("count in %", count, 100.0, 2.0 * TOLERANCE)
}

fn all_calls(jdk: &Jdk, pattern: &str, options: &[&str]) -> Result<()> {
    let java = jdk.program("Tail")?.args([pattern]).out_of_line("Tail::*").out_of_line("Driver::*");
    let rests_on_few = pattern == "tail" && !options.contains(&"--method");
    let runs = if rests_on_few { RUNS_FOR_A_SAMPLED_TAIL } else { RUNS };
    let figures = FIGURES.into_iter().zip(shares_of_truth(&java, options, runs)?);
    // All four are shown before any fails the test.
    let checks: Vec<_> = figures
        .map(|(name, percent)| ensure_close(&format!("{name} in %"), percent, 100.0, TOLERANCE))
        .collect();
    checks.into_iter().collect()
}

/// The median of each figure, as a percentage of the true one.
fn shares_of_truth(java: &Java, options: &[&str], runs: usize) -> Result<[f64; 4]> {
    median_of_runs(runs, || {
        let recorder = Recorder::launched(java.clone()).options(options);
        // Samples fall into the probes too, so a count from them alone rises with the budget.
        let is_named = options.contains(&"--method");
        let recording =
            if is_named { recorder } else { recorder.with_exact_budget() }.record_to_end()?;
        let calls = recording.calls_of("Tail.serve", 100)?;
        let timed: Vec<_> = calls.iter().map(|call| (call.wall_ns as f64, call.weight)).collect();
        let log = recording.logged_calls()?;
        let mut all: Vec<_> = log.iter().map(|logged| (logged.duration_ns() as f64, 1.0)).collect();
        for call in &calls {
            let own = log.partition_point(|logged| logged.start_ns <= call.start_ns).checked_sub(1);
            all[own.context("a call is not in the log")?].0 -= call.probes_ns();
        }
        let (measured, truth) = (summarise(&timed)?, summarise(&all)?);
        Ok(std::array::from_fn(|index| 100.0 * measured[index] / truth[index]))
    })
}

/// Takes (duration, weight) pairs.
fn summarise(calls: &[(f64, f64)]) -> Result<[f64; 4]> {
    let count: f64 = calls.iter().map(|(_, weight)| weight).sum();
    let total_ns: f64 = calls.iter().map(|(wall_ns, weight)| wall_ns * weight).sum();
    let quantile = |quantile| weighted_quantile(calls.iter().copied(), quantile);
    Ok([count, total_ns / count, quantile(0.5)?, quantile(0.99)?])
}
