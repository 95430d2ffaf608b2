//! `--method` and `--slower-than`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use serde_json::Value;
use trace4j::recording::{Flags, Selection, StackId, Tier};

use crate::support::{
    Call, Java, Jdk, Jdks, LoggedCall, Recorder, Recording, Suite, ensure_close, ensure_mostly,
    ensure_share, ensure_wall_time, median, median_of_runs, pair_with_log,
};
use crate::windows::nest;

/// A task follows a sleep, when traps are dearest: 1% buys hardly as many as there are.
const EVERY_TASK: [&str; 4] = ["--method", "Workers.task", "--budget", "3%"];

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("named");
    suite.per_jdk(Jdks::Main, "wildcards", wildcards);
    suite.per_jdk(Jdks::All, "a_sleeper_is_caught_every_time", |jdk| sleeper(jdk, &[]));
    suite.per_jdk(Jdks::Main, "a_sleeper_with_no_agent", |jdk| sleeper(jdk, &["--no-agent"]));
    suite.per_jdk(Jdks::All, "new_threads", new_threads);
    suite.per_jdk(Jdks::Main, "renamed_threads", renamed_threads);
    suite.per_jdk(Jdks::All, "across_recompilations", recompilations);
    suite.per_jdk(Jdks::Main, "a_misspelt_name_gets_near_matches", near_matches);
    suite.per_jdk(Jdks::Main, "slower_than_keeps_all_statistics", slower_than);
    suite.into_trials()
}

fn workers(jdk: &Jdk, mode: &str) -> Result<Java> {
    Ok(jdk.program("Workers")?.args([mode]).out_of_line("Workers::*").out_of_line("Driver::*"))
}

/// Checks that the calls are a large share of all that ran after the first of them.
fn ensure_coverage(recording: &Recording, calls: &[Call], share: f64) -> Result<Vec<LoggedCall>> {
    let log = recording.logged_calls()?;
    let timed = pair_with_log(calls, &log)?;
    let due = log.iter().filter(|logged| logged.start_ns >= timed[0].start_ns).count();
    ensure_share("coverage", timed.len(), due, share)?;
    Ok(timed)
}

fn wildcards(jdk: &Jdk) -> Result<()> {
    let expected = ["Nest.lookup", "Nest.render", "Nest.request"];
    let mut recorder = Recorder::attached(nest(jdk, Tier::C2, 100)?);
    for method in expected {
        recorder = recorder.until_calls(method, 30);
    }
    let recording =
        recorder.options(["--method", "Nest.re*", "--method", "N*t.lookup"]).record()?;
    for method in expected {
        recording.calls_of(method, 30)?;
    }
    let trace = recording.trace()?;
    let mut targets = BTreeSet::new();
    trace.for_each_window(|window, _| {
        if matches!(window.selection, Selection::Named { .. }) {
            targets.insert(trace.method(window.target).name.as_str());
        }
    })?;
    ensure!(targets == expected.into(), "the patterns matched {targets:?}");
    Ok(())
}

fn sleeper(jdk: &Jdk, options: &[&str]) -> Result<()> {
    let recorder = Recorder::attached(workers(jdk, "sleeper")?).options(options);
    let recorder = recorder.options(["--method", "Workers.sleeper"]);
    let recording = recorder.until_calls("Workers.sleeper", 100).record()?;
    let calls = recording.calls_of("Workers.sleeper", 100)?;
    let timed = ensure_coverage(&recording, &calls, 0.95)?;
    let truths_ns: Vec<_> = timed.iter().map(|own| own.duration_ns() as f64).collect();
    ensure_wall_time("sleeps", &calls, &truths_ns)?;
    let cpu_ns = median(calls.iter().map(|call| call.cpu_ns as f64))?;
    ensure!(cpu_ns < 500e3, "a sleep took {cpu_ns} ns of CPU time");
    let report = recording.read_with("report", &[])?;
    ensure!(report.to_lowercase().contains("coverage"), "no coverage in:\n{report}");
    Ok(())
}

/// Records `Workers.task`, whose thread has a new name every 100 calls, and checks those names.
fn tasks(jdk: &Jdk, mode: &str) -> Result<Vec<Call>> {
    let recorder = Recorder::attached(workers(jdk, mode)?).options(EVERY_TASK);
    let recording = recorder.until_calls("Workers.task", 800).record()?;
    let calls = recording.calls_of("Workers.task", 800)?;
    let timed = ensure_coverage(&recording, &calls, 0.85)?;
    let names: Vec<_> = calls.iter().map(|call| &call.thread).zip(timed).collect();
    ensure_mostly("right thread names", &names, 0.99, |(name, own)| {
        **name == format!("worker for customer {}", own.value)
    })?;
    Ok(calls)
}

fn new_threads(jdk: &Jdk) -> Result<()> {
    let calls = tasks(jdk, "newThreads")?;
    let threads: BTreeSet<_> = calls.iter().map(|call| (call.tid, &call.thread)).collect();
    let tids: BTreeSet<_> = calls.iter().map(|call| call.tid).collect();
    ensure!(tids.len() >= 8 && tids.len() == threads.len(), "the threads were {threads:?}");
    Ok(())
}

fn renamed_threads(jdk: &Jdk) -> Result<()> {
    let calls = tasks(jdk, "renames")?;
    ensure_mostly("calls on the one thread", &calls, 1.0, |call| call.tid == calls[0].tid)
}

fn recompilations(jdk: &Jdk) -> Result<()> {
    // At under 300 calls a second, these thresholds give each tier a second or so.
    let java = workers(jdk, "task")?.flags([
        "-XX:Tier4InvocationThreshold=450",
        "-XX:Tier4MinInvocationThreshold=450",
        "-XX:Tier3InvokeNotifyFreqLog=6",
    ]);
    let recorder = Recorder::launched(java).options(EVERY_TASK);
    let recorder = recorder.until_distinct("Workers.task", 3, |call| call.invocation.tier as u64);
    let recording = recorder.until_calls("Workers.task", 800).record()?;
    let calls = recording.calls_of("Workers.task", 800)?;
    let mut tiers: Vec<_> = calls.iter().map(|call| call.tier).collect();
    tiers.dedup();
    ensure!(tiers.is_sorted(), "the tiers were {tiers:?}");
    let has_all = tiers == [Tier::Interpreted, Tier::C1, Tier::C2];
    ensure!(has_all, "only the tiers {tiers:?} were timed");
    ensure_coverage(&recording, &calls, 0.9).map(drop)
}

fn near_matches(jdk: &Jdk) -> Result<()> {
    let recorder = Recorder::attached(workers(jdk, "sleeper")?);
    let said =
        recorder.options(["--method", "Workers.slepper"]).seconds(2.0).record()?.tracer.stderr;
    let warning =
        said.split_once("Workers.slepper").with_context(|| format!("it said {said:?}"))?;
    ensure!(warning.1.contains("Workers.sleeper"), "no near match in {said:?}");
    Ok(())
}

fn slower_than(jdk: &Jdk) -> Result<()> {
    // Where the budget cannot pay for every call, both figures rest on a few random windows.
    let [count_percent, kept_percent] = median_of_runs(3, || counted_and_kept(jdk))?;
    ensure_close("count in %", count_percent, 100.0, 0.1)?;
    ensure!(kept_percent >= 90.0, "{kept_percent:.1}% of the slow calls were kept, not 90%");
    Ok(())
}

/// The estimated count, and the slow calls that were kept, as percentages of the true ones.
fn counted_and_kept(jdk: &Jdk) -> Result<[f64; 2]> {
    let java = jdk.program("Tail")?.args(["tail"]).out_of_line("Tail::*").out_of_line("Driver::*");
    let options = ["--method", "Tail.serve", "--slower-than", "10ms", "--budget", "3%"];
    let recording = Recorder::launched(java).options(options).record_to_end()?;
    let trace = recording.trace()?;
    let (mut calls, mut count) = (Vec::new(), 0.0);
    trace.for_each_call(|call| {
        if trace.method(call.invocation.method).name == "Tail.serve" {
            calls.push(call.invocation.clone());
            count += call.weight;
        }
    })?;
    ensure_mostly("calls with detail only if slow", &calls, 1.0, |call| {
        let has_detail = call.stack != StackId::EMPTY;
        has_detail == (call.wall_ns >= 10_000_000)
            && has_detail != call.flags.contains(Flags::STATISTICS_ONLY)
    })?;
    let log = recording.logged_calls()?;
    let timed = calls.iter().filter(|call| call.stack != StackId::EMPTY);
    let mut ends_ns = Vec::from_iter(timed.map(|call| call.start_ns + call.wall_ns));
    // In some layouts of its code a call takes 13 traps, not 3, and the budget cannot pay for all.
    // Then the slow ones have to be caught as those of any other method are.
    if recording.tracer.stderr.contains("watching for every named call would exceed") {
        let listed: Value = serde_json::from_str(&recording.read_with("slow", &["--json"])?)?;
        let listed = listed["calls"].as_array().into_iter().flatten();
        ends_ns.extend(listed.filter_map(|call| call["end_ns"].as_u64()));
    }
    let slow = Vec::from_iter(log.iter().filter(|logged| logged.duration_ns() >= 10_000_000));
    ensure!(!slow.is_empty(), "the program logged no slow call");
    let kept = slow
        .iter()
        .filter(|logged| ends_ns.iter().any(|end_ns| end_ns.abs_diff(logged.end_ns) < 1_000_000));
    Ok([100.0 * count / log.len() as f64, 100.0 * kept.count() as f64 / slow.len() as f64])
}
