//! How many of a program's slow calls each tracer catches.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::cmd;

use super::jvm::Jvm;
use super::recording::Recording;
use super::tracer::{Tracer, Tracing};
use super::workload::Workload;
use super::{Bench, print_heading, print_row};

const THRESHOLD: &str = "50ms";
const THRESHOLD_SECONDS: f64 = 0.05;

/// The program is idle for this long after a tracer starts, and before it stops.
const MARGIN: Duration = Duration::from_secs(1);

pub fn caught(bench: &Bench) -> Result<()> {
    print_heading("Slow calls", &["Tracer", "Needs the method's name", "Caught", "Slow"]);
    let mut jvm = Jvm::warm(bench, Workload::Stalls)?;
    let method = jvm.workload.hot_method();
    let file = format!("filename={}", Tracing::peer_file(bench));
    let tracers = [Tracer::Trace4j, Tracer::Jfr, Tracer::JfrTiming, Tracer::AsprofTrace];
    for tracer in bench.tracers(&tracers) {
        let before = jvm.idle()?[0];
        let tracing = match tracer {
            Tracer::Jfr => Tracing::jfr(bench, &jvm, &[&file])?,
            Tracer::JfrTiming => {
                let filter = format!("jdk.MethodTrace#filter={}", method.replace('.', "::"));
                let threshold = format!("jdk.MethodTrace#threshold={THRESHOLD}");
                Tracing::jfr(bench, &jvm, &[&file, &filter, &threshold])?
            }
            Tracer::AsprofTrace => Tracing::async_profiler(
                bench,
                &jvm,
                &["--trace", &format!("{method}:{THRESHOLD}")],
            )?,
            _ => Tracing::Trace4j(tracer.record(bench, &jvm, &[])?),
        };
        sleep(MARGIN);
        jvm.measure(bench.time(0.5))?;
        let slow = jvm.idle()?[0] - before;
        sleep(MARGIN);
        tracing.stop()?;
        let (needs_name, caught) = match tracer {
            Tracer::Trace4j => ("no", listed(bench)?),
            Tracer::Jfr => ("no", long_events(bench, "jdk.ThreadSleep,jdk.ThreadPark", method)?),
            _ => ("yes", long_events(bench, "jdk.MethodTrace", method)?),
        };
        print_row(&[&tracer.title(), &needs_name, &caught, &slow]);
    }
    Ok(())
}

/// Those of the pool's threads. The harness's steps are slow too.
fn listed(bench: &Bench) -> Result<usize> {
    let (trace4j, path) = (&bench.trace4j, Recording::path(bench));
    let text = cmd!(bench.sh, "{trace4j} slow {path} --json --thread pool-*").read()?;
    Ok(serde_json::from_str::<Value>(&text)?["calls"].as_array().context("no calls")?.len())
}

/// The peer's events that last the threshold, and that are of the method or inside it.
fn long_events(bench: &Bench, types: &str, method: &str) -> Result<usize> {
    let (jfr, file) = (bench.jdk.tool("jfr"), Tracing::peer_file(bench));
    let text =
        cmd!(bench.sh, "{jfr} print --json --stack-depth 8 --events {types} {file}").read()?;
    let recording: Value = serde_json::from_str(&text)?;
    let name = format!("\"name\":\"{}\"", method.rsplit('.').next().unwrap_or(method));
    let is_long = |event: &&Value| {
        let duration = event["values"]["duration"].as_str().unwrap_or_default();
        let seconds = duration.trim_start_matches("PT").trim_end_matches('S').parse();
        seconds.is_ok_and(|seconds: f64| seconds >= THRESHOLD_SECONDS)
    };
    let events = recording["recording"]["events"].as_array().context("no events")?;
    Ok(events.iter().filter(is_long).filter(|it| it.to_string().contains(&name)).count())
}
