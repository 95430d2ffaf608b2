//! What the report says of all calls on servers with many threads, against their own logs.
//!
//! The simulator judges bias and how often intervals hold. These show that the loader and the kernel
//! give the estimator what the simulator does.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use serde_json::Value;
use trace4j::recording::Trace;

use crate::support::{
    Java, Jdk, Jdks, Recorder, Recording, Suite, ensure_close, median_of_runs, read_call_log,
    require_kernel, require_program, run, show_figures, trace4j_path,
};

const HANDLE: &str = "Server.handle";
const NAMED: [&str; 2] = ["--method", HANDLE];
const RUNS: usize = 3;
/// A pool's count rests on some 30 windows, and one that opens in a burst can lift it.
const POOL_RUNS: usize = 5;

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("counts");
    suite.per_jdk(Jdks::Newest, "a_pool", |jdk| counted(jdk, "pool", &["--budget", "3%"], 0.15));
    suite.per_jdk(Jdks::Newest, "a_pool_with_a_rare_long_request", |jdk| {
        counted(jdk, "tail", &[NAMED[0], HANDLE, "--budget", "3%"], 0.15)
    });
    suite.per_jdk(Jdks::Newest, "a_request_that_timing_slows", slowed_request);
    suite.per_jdk(Jdks::Newest, "a_thousand_idle_threads", idle_threads);
    suite.per_jdk(Jdks::Newest, "a_thread_for_each_request", fresh_threads);
    suite.per_jdk(Jdks::Newest, "an_incident", incident);
    suite.per_jdk(Jdks::Newest, "too_few_descriptors", few_descriptors);
    suite.per_jdk(Jdks::Main, "two_methods_after_an_idle_start", two_methods);
    suite.per_jdk(Jdks::All, "an_overload_that_is_never_called", unused_overload);
    suite.into_trials()
}

fn server(jdk: &Jdk, kind: &str) -> Result<Java> {
    Ok(jdk.program("Server")?.args([kind]).out_of_line("Server::*"))
}

fn row_in(report: &str, method: &str) -> Result<Value> {
    let report: Value = serde_json::from_str(report)?;
    let rows = report["methods"].as_array().context("no methods")?.iter();
    let own = rows.filter(|row| row["method"] == method);
    own.max_by_key(|row| row["invocations"].as_u64()).cloned().context("it has no row")
}

fn row(recording: &Recording, method: &str) -> Result<Value> {
    row_in(&recording.read_with("report", &["--json", "--method", method])?, method)
}

/// A figure of a row with its interval, each over the truth.
fn over_truth(row: &Value, figure: &str, interval: &str, truth: f64) -> Result<[f64; 3]> {
    let values = [&row[figure], &row[interval][0], &row[interval][1]];
    let [Some(value), Some(low), Some(high)] = values.map(Value::as_f64) else {
        anyhow::bail!("no {figure} with its interval in {row:#}");
    };
    show_figures(&format!("{figure}: {value:.0} ({low:.0} to {high:.0}) against {truth:.0}"));
    Ok([value, low, high].map(|value| value / truth))
}

/// The count and the total time of the requests since the JVM was found.
fn requests(recording: &Recording) -> Result<(f64, f64)> {
    let attached_ns = recording.trace()?.jvms[0].attached_ns;
    let mut log = recording.logged_calls()?;
    log.retain(|logged| logged.start_ns >= attached_ns);
    Ok((log.len() as f64, log.iter().map(|logged| logged.duration_ns() as f64).sum()))
}

fn count(recording: &Recording) -> Result<[f64; 3]> {
    over_truth(
        &row(recording, HANDLE)?,
        "estimated_calls",
        "calls_interval",
        requests(recording)?.0,
    )
}

fn ensure_held([_, low, high]: [f64; 3]) -> Result<()> {
    ensure!(low <= 1.0 && high >= 1.0, "the interval is from {low:.3} to {high:.3} of the truth");
    Ok(())
}

fn counted(jdk: &Jdk, kind: &str, options: &[&str], tolerance: f64) -> Result<()> {
    let recorder = Recorder::attached(server(jdk, kind)?).options(options).seconds(5.0);
    let [count, low, high] = median_of_runs(POOL_RUNS, || count(&recorder.record()?))?;
    ensure!(high < 2.0 * low, "the count is known only from {low:.2} to {high:.2} of the truth");
    ensure_close("count in %", 100.0 * count, 100.0, tolerance)
}

/// Only what the workers allocate can count it well.
fn slowed_request(jdk: &Jdk) -> Result<()> {
    const ANSWER: &str = "Echo.answer";
    let java = jdk.program("Echo")?.out_of_line("Echo::answer");
    let recorder = Recorder::attached(java).options(["--method", ANSWER]).seconds(5.0);
    let figures = median_of_runs(POOL_RUNS, || {
        let recording = recorder.record()?;
        let (row, truth) = (row(&recording, ANSWER)?, requests(&recording)?.0);
        over_truth(&row, "estimated_calls", "calls_interval", truth)
    })?;
    ensure_close("count in %", 100.0 * figures[0], 100.0, 0.15)?;
    ensure_held(figures)
}

fn idle_threads(jdk: &Jdk) -> Result<()> {
    let recording =
        Recorder::attached(server(jdk, "idle")?).options(NAMED).seconds(6.0).record()?;
    ensure_close("count in %", 100.0 * count(&recording)?[0], 100.0, 0.1)
}

fn fresh_threads(jdk: &Jdk) -> Result<()> {
    let recorder = Recorder::attached(server(jdk, "fresh")?).options(NAMED).seconds(5.0);
    let recording = recorder.until_windows(HANDLE, 12).record()?;
    let said = &recording.tracer.stderr;
    ensure!(said.contains("end before they can be watched"), "it said:\n{said}");
    let coverage = &row(&recording, HANDLE)?["coverage"];
    ensure!(coverage["time"].as_f64().is_some_and(|share| share < 0.5), "{coverage}");
    let figures = count(&recording)?;
    ensure!((0.4..2.0).contains(&figures[0]), "the count is {:.2} of the truth", figures[0]);
    ensure_held(figures)
}

fn incident(jdk: &Jdk) -> Result<()> {
    let recorder = Recorder::attached(server(jdk, "incident")?).options(NAMED).seconds(6.5);
    ensure_held(median_of_runs(RUNS, || {
        let recording = recorder.record()?;
        let figures = over_truth(
            &row(&recording, HANDLE)?,
            "total",
            "total_interval",
            requests(&recording)?.1,
        )?;
        // The clients wait for a third of the time, so all of theirs is under four times the truth.
        ensure!(figures[0] < 4.0, "the total is {:.1} times the truth", figures[0]);
        Ok(figures)
    })?)
}

fn few_descriptors(jdk: &Jdk) -> Result<()> {
    require_kernel()?;
    let folder = tempfile::tempdir()?;
    let (log, path) = (folder.path().join("calls.log"), folder.path().join("out.t4j"));
    let program = server(jdk, "idle")?.call_log(&log).start()?;
    let mut record = Command::new(require_program("prlimit", "util-linux")?);
    record.arg("--nofile=1024").arg(trace4j_path()).args(["record", "-d", "8s"]).args(NAMED);
    let said =
        run(record.args(["-p", &program.pid().to_string(), "-o"]).arg(&path))?.success()?.stderr;
    program.finish()?.success()?;
    ensure!(said.contains("ulimit -n"), "it said:\n{said}");

    let trace = Trace::open(&[&path])?;
    let recorded = trace.jvms[0].attached_ns..trace.end_ns;
    let truth = read_call_log(&log)?.iter().filter(|it| recorded.contains(&it.start_ns)).count();
    let report = run(Command::new(trace4j_path()).args(["report", "--json"]).arg(&path))?;
    let row = row_in(&report.success()?.stdout, HANDLE)?;
    ensure!(row["coverage"]["time"].as_f64().is_some_and(|share| share < 0.5), "{row:#}");
    ensure_held(over_truth(&row, "estimated_calls", "calls_interval", truth as f64)?)
}

fn late_start(jdk: &Jdk, methods: &[&str]) -> Result<Recording> {
    let options = methods.iter().flat_map(|method| ["--method", method]);
    let java = jdk.program("LateStart")?.out_of_line("LateStart::*").out_of_line("Driver::*");
    Recorder::launched(java).options(options).record_to_end()
}

fn two_methods(jdk: &Jdk) -> Result<()> {
    let methods = ["LateStart.fetch", "LateStart.store"];
    let counts = median_of_runs(RUNS, || {
        let recording = late_start(jdk, &methods)?;
        let said = &recording.tracer.stderr;
        ensure!(said.contains("take turns"), "it said:\n{said}");
        let count = |method| {
            over_truth(&row(&recording, method)?, "estimated_calls", "calls_interval", 200.0)
        };
        Ok([count(methods[0])?[0], count(methods[1])?[0]])
    })?;
    counts.into_iter().try_for_each(|count| ensure_close("count in %", 100.0 * count, 100.0, 0.3))
}

fn unused_overload(jdk: &Jdk) -> Result<()> {
    let recording = late_start(jdk, &["LateStart.fetch"])?;
    recording.calls_of("LateStart.fetch", 180)?;
    let [count, ..] = over_truth(
        &row(&recording, "LateStart.fetch")?,
        "estimated_calls",
        "calls_interval",
        200.0,
    )?;
    ensure_close("count in %", 100.0 * count, 100.0, 0.1)
}
