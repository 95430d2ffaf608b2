//! `record --pausable`, on which the benchmark's figures rest.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use nix::sys::signal::Signal;
use trace4j::recording::Tier;

use crate::accuracy::durations;
use crate::support::{Jdk, Jdks, Recorder, Suite, monotonic_ns};

const METHOD: &str = "Durations.work";

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("pausing");
    suite.per_jdk(Jdks::Main, "sampled", |jdk| nothing_fires_in_a_pause(jdk, &[]));
    suite.per_jdk(Jdks::Main, "named", |jdk| nothing_fires_in_a_pause(jdk, &["--method", METHOD]));
    suite.into_trials()
}

fn nothing_fires_in_a_pause(jdk: &Jdk, options: &[&str]) -> Result<()> {
    // So slow a method leaves a window open across the pause.
    let recorder = Recorder::attached(durations(jdk, Tier::C2, 2_000)?);
    let mut session = recorder.options(["--pausable"]).options(options).begin()?;
    session.wait_for_calls(METHOD, 10, None)?;
    session.tracer.signal(Signal::SIGUSR1)?;
    session.tracer.wait_for_stdout("paused\n")?;
    let paused_ns = monotonic_ns();
    sleep(Duration::from_millis(500));
    let pause = paused_ns..monotonic_ns();
    session.tracer.signal(Signal::SIGUSR1)?;
    session.tracer.wait_for_stdout("resumed\n")?;
    session.wait_for_trace(|trace| {
        let mut calls_since = 0;
        trace
            .for_each_call(|call| calls_since += u32::from(call.invocation.start_ns > pause.end))?;
        Ok(calls_since > 300 && trace.samples.iter().any(|sample| sample.time_ns > pause.end))
    })?;

    let recording = session.finish()?;
    ensure!(recording.tracer.stderr.contains("not to be trusted"), "it gave no warning");
    let samples = recording.trace()?.samples;
    ensure!(!samples.iter().any(|sample| pause.contains(&sample.time_ns)), "it took a sample");
    for call in recording.calls()? {
        ensure!(!pause.contains(&call.start_ns) && !pause.contains(&call.end_ns), "{call:?} fired");
    }
    Ok(())
}
