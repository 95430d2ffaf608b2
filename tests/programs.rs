//! The Java programs themselves: a wrong ground truth would make every other test worthless.

use std::time::Duration;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;

use crate::support::{Jdk, Jdks, Suite, median, monotonic_ns, read_call_log};

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("programs");
    suite.per_jdk(Jdks::All, "log_their_calls_on_the_monotonic_clock", log_their_calls);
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
