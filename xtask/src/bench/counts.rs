//! The estimated count of Tomcat's requests, against the servlet's own.

use anyhow::{Context, Result};

use super::jvm::Jvm;
use super::tracer::Tracer;
use super::workload::Workload;
use super::{Bench, print_heading, print_row};

const RECORDINGS: usize = 5;

pub fn of_requests(bench: &Bench) -> Result<()> {
    let length = bench.time(0.5);
    let title = format!("Requests counted in {} s, against the servlet's count", length.as_secs());
    print_heading(&title, &["Tracer", "Error in each recording"]);
    let mut jvm = Jvm::warm(bench, Workload::Tomcat)?;
    let method = jvm.workload.hot_method();
    for tracer in bench.tracers(&[Tracer::Trace4j, Tracer::Named]) {
        let mut errors = Vec::new();
        for _ in 0..RECORDINGS {
            let loader = tracer.record(bench, &jvm, &[])?;
            let request_ns = jvm.measure(length)?.step_ns();
            let recording = loader.stop()?;
            let row = recording.methods.iter().find(|row| row.method == method);
            let row = row.with_context(|| format!("{method} was not seen"))?;
            let [error, low, high] =
                [row.estimated_calls, row.calls_interval[0], row.calls_interval[1]]
                    .map(|calls| 100.0 * (calls * request_ns / recording.duration_ns - 1.0));
            errors.push(format!("{error:+.0}% ({low:+.0} to {high:+.0})"));
        }
        print_row(&[&tracer.title(), &errors.join(", ")]);
    }
    Ok(())
}
