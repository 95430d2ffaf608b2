//! The ground truth and the checks against it: a fault here would make the other tests worthless.

use std::time::Duration;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;

use crate::support::{
    Call, Jdk, Jdks, LoggedCall, Suite, ensure_accurate, median, monotonic_ns, pair_with_log,
    read_call_log,
};

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("programs");
    suite.per_jdk(Jdks::All, "log_their_calls_on_the_monotonic_clock", log_their_calls);
    suite.test("a_false_pair_is_noticed", false_pair);
    suite.test("probe_cost_left_in_is_noticed", probe_cost);
    suite.into_trials()
}

fn log_their_calls(jdk: &Jdk) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let log = folder.path().join("calls");
    let before_ns = monotonic_ns();
    let java = jdk.program("Durations")?.args(["200"]).call_log(&log);
    let program = java.start()?;
    std::thread::sleep(Duration::from_millis(100));
    program.finish()?.success()?;
    let lifetime_ns = before_ns..monotonic_ns();

    let calls = read_call_log(&log)?;
    ensure!(calls.iter().all(|call| lifetime_ns.contains(&call.start_ns)), "another clock");
    let median_ns =
        median(calls.iter().filter(|call| call.kind == 0).map(|call| call.duration_ns() as f64))?;
    ensure!((200e3..210e3).contains(&median_ns), "a spin of 200 µs took {median_ns} ns");
    Ok(())
}

fn logged(start_ns: u64, end_ns: u64) -> LoggedCall {
    LoggedCall { kind: 0, start_ns, end_ns, value: 0 }
}

fn timed(start_ns: u64, end_ns: u64, wall_ns: u64) -> Result<Call> {
    Ok(serde_json::from_value(serde_json::json!({
        "pid": 1, "tid": 1, "thread": "main", "method": "A.b", "descriptor": "()V", "tier": "c2",
        "start_ns": start_ns, "end_ns": end_ns, "wall_ns": wall_ns, "cpu_ns": wall_ns,
        "counters": {}, "window": 1, "weight": 1, "exit": "return", "stack": [],
        "stack_inferred": false, "stack_truncated": false, "flags": [], "gc_pause_ns": 0,
    }))?)
}

fn false_pair() -> Result<()> {
    // A call, its recursive callee, and the next call.
    let log = [logged(100, 400), logged(200, 300), logged(500, 600)];
    for start_ns in [110, 210, 510] {
        for end_ns in [290, 390, 590, 700].into_iter().filter(|end_ns| *end_ns > start_ns) {
            let is_true = [(110, 390), (210, 290), (510, 590)].contains(&(start_ns, end_ns));
            let accepted = pair_with_log(&[timed(start_ns, end_ns, 0)?], &log).is_ok();
            ensure!(accepted == is_true, "{start_ns} to {end_ns} was judged {accepted}");
        }
    }
    Ok(())
}

fn probe_cost() -> Result<()> {
    // Calls of 20 µs, of which one was timed, and took 10 µs longer for it.
    let call = |start_ns| logged(start_ns, start_ns + 20_000);
    let mut log: Vec<_> = (0..40).map(|index| call(index * 50_000)).collect();
    log[20].end_ns += 10_000;
    for (wall_ns, is_right) in [(20_900, true), (21_100, false), (18_900, false), (30_000, false)] {
        let calls = [timed(1_002_500, 1_027_500, wall_ns)?];
        let accepted = ensure_accurate("20 µs", &calls, &log).is_ok();
        ensure!(accepted == is_right, "{wall_ns} ns was judged {accepted}");
    }
    Ok(())
}
