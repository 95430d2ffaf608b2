//! The costs that are paid once: at a JVM's start, and on attaching to it.

use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::jvm::Jvm;
use super::statistics::Estimate;
use super::tracer::{Loader, Tracer};
use super::workload::Workload;
use super::{Bench, print_heading, print_row};
use crate::process::monotonic_ns;

const ATTACHES: usize = 3;

/// Times a whole short run: Rhino starts, does one step and exits.
pub fn of_launch(bench: &Bench) -> Result<()> {
    let tracers = bench.tracers(&[Tracer::Control, Tracer::Trace4j, Tracer::Jfr, Tracer::Asprof]);
    let turns = [&[Tracer::Control], &tracers[..]].concat();
    let mut times_ms = vec![Vec::new(); turns.len()];
    let started = Instant::now();
    while times_ms[0].len() < 2 || started.elapsed() < bench.time(0.25) {
        let mut order: Vec<_> = turns.iter().enumerate().collect();
        fastrand::shuffle(&mut order);
        for (index, tracer) in order {
            let mut command = launch(bench, *tracer)?;
            let launched = Instant::now();
            let output = command.stdin(Stdio::null()).stderr(Stdio::piped()).output()?;
            times_ms[index].push(launched.elapsed().as_secs_f64() * 1e3);
            ensure!(
                output.status.success(),
                "{command:?}: {}",
                String::from_utf8_lossy(&output.stderr)
            );
        }
    }
    let untraced = times_ms.remove(0);
    let title =
        format!("A run of {:.0} ms, traced from its start", Estimate::of(untraced.clone()).mean);
    print_heading(&title, &["Tracer", "Added to the whole command", "Rounds"]);
    for (tracer, traced) in tracers.iter().zip(times_ms) {
        let added =
            Estimate::of(traced.iter().zip(&untraced).map(|(with, without)| with - without));
        print_row(&[&tracer.title(), &added.in_unit(" ms", 0), &traced.len()]);
    }
    Ok(())
}

fn launch(bench: &Bench, tracer: Tracer) -> Result<Command> {
    let output = bench.path("peer.jfr").display().to_string();
    let flag = match (tracer, &bench.async_profiler) {
        (Tracer::Jfr, _) => Some(format!("-XX:StartFlightRecording=filename={output}")),
        (Tracer::Asprof, Some(folder)) => Some(format!(
            "-agentpath:{}/lib/libasyncProfiler.so=start,event=cpu,file={output}",
            folder.display()
        )),
        _ => None,
    };
    let java = Workload::Rhino.command(bench, flag.as_slice())?;
    if tracer != Tracer::Trace4j {
        return Ok(java);
    }
    let mut record = Loader::command(bench)?;
    record.arg("--").arg(java.get_program()).args(java.get_args());
    Ok(record)
}

/// The first attach loads the agent; later ones find it there.
pub fn of_attach(bench: &Bench) -> Result<()> {
    let jvm = Jvm::warm(bench, Workload::Tomcat)?;
    print_heading(
        "From `record -p` to the first timed call, on a busy Tomcat",
        &["Attach", "Time", "Loader's CPU in its first 2 s", "Agent's thread"],
    );
    for attach in 1..=ATTACHES {
        let started_ns = monotonic_ns();
        let loader = Loader::start(bench, &["-p", &jvm.process().pid().to_string()])?;
        sleep(Duration::from_secs(2));
        let loader_ms = loader.process.cpu_time()?.as_millis();
        let agent_ms = jvm.process().thread_cpu_time("trace4j").as_millis();
        let first_call_ns = loader.stop()?.first_call_ns.context("no call was timed in 2 s")?;
        let first_call_ms = u128::from(first_call_ns - started_ns) / 1_000_000;
        let [time, loader, agent] =
            [first_call_ms, loader_ms, agent_ms].map(|ms| format!("{ms} ms"));
        print_row(&[&attach, &time, &loader, &agent]);
    }
    Ok(())
}
