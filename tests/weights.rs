//! Weighted figures describe all calls, and not just the timed ones.

use anyhow::Result;
use libtest_mimic::Trial;

use crate::support::{Jdk, Jdks, Recorder, Suite, ensure_close, weighted_quantile};

const TOLERANCE: f64 = 0.1;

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
    let recording = Recorder::launched(java).options(options).record_to_end()?;
    let count = recording.calls_of("Tail.serve", 100)?.iter().map(|call| call.weight).sum();
    ensure_close("count", count, recording.logged_calls()?.len() as f64, 2.0 * TOLERANCE)
}

fn all_calls(jdk: &Jdk, pattern: &str, options: &[&str]) -> Result<()> {
    let java = jdk.program("Tail")?.args([pattern]).out_of_line("Tail::*").out_of_line("Driver::*");
    let recording = Recorder::launched(java).options(options).record_to_end()?;
    let calls = recording.calls_of("Tail.serve", 100)?;
    let timed: Vec<_> = calls.iter().map(|call| (call.wall_ns as f64, call.weight)).collect();
    let log = recording.logged_calls()?;
    let all: Vec<_> = log.iter().map(|logged| (logged.duration_ns() as f64, 1.0)).collect();

    let figures = summarise(&timed)?.into_iter().zip(summarise(&all)?);
    // All four are shown before any fails the test.
    let checks: Vec<_> = figures
        .map(|((name, measured), (_, truth))| ensure_close(name, measured, truth, TOLERANCE))
        .collect();
    checks.into_iter().collect()
}

/// Takes (duration, weight) pairs.
fn summarise(calls: &[(f64, f64)]) -> Result<[(&'static str, f64); 4]> {
    let count: f64 = calls.iter().map(|(_, weight)| weight).sum();
    let total_ns: f64 = calls.iter().map(|(wall_ns, weight)| wall_ns * weight).sum();
    let quantile = |quantile| weighted_quantile(calls.iter().copied(), quantile);
    Ok([
        ("count", count),
        ("mean", total_ns / count),
        ("p50", quantile(0.5)?),
        ("p99", quantile(0.99)?),
    ])
}
