//! What tracing takes besides the JVM's time, and what it yields.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::jvm::Jvm;
use super::recording::{Method, Recording, trap_costs_ns};
use super::tracer::{Loader, START_UP, Tracer};
use super::workload::Workload;
use super::{Bench, print_heading, print_row};
use crate::process::Process;

const TOP_METHODS: usize = 20;
const ENOUGH_CALLS: u64 = 30;
const FREQUENT_CALLS_PER_SECOND: f64 = 1000.0;

/// The cores that each process keeps busy during a pause.
fn cores<const N: usize>(processes: [&Process; N], pause: Duration) -> Result<Vec<f64>> {
    let read = || processes.iter().map(|process| process.cpu_time()).collect::<Result<Vec<_>>>();
    let (before, started) = (read()?, Instant::now());
    sleep(pause);
    let used = read()?.into_iter().zip(before).map(|(after, before)| after - before);
    Ok(used.map(|time| time.div_duration_f64(started.elapsed())).collect())
}

pub fn of_loader(bench: &Bench) -> Result<()> {
    let length = bench.time(0.5);
    let columns = [
        "Workload",
        "Loader's CPU, of one core",
        "With the JVM idle",
        "Agent's thread",
        "Loader's peak RSS",
        "For a second JVM",
        "eBPF maps",
        "Calls a second and busy core",
        "Top methods with 30 calls",
        "Bytes a call",
        "Samples, traps, arming, switches",
        "Trap with an inferred path, and empty",
    ];
    print_heading(
        &format!("Footprint and yield in {} s after start-up", length.as_secs()),
        &columns,
    );
    let mut neglected = Vec::new();
    for workload in bench.workloads_or(Workload::H2) {
        let mut jvm = Jvm::warm(bench, workload)?;
        // The compilers go on for about a minute, and the loader takes in all that they make.
        sleep(bench.time(0.75));
        let pid = jvm.process().pid().to_string();
        let loader = Loader::start(bench, &["-p", &pid])?;
        sleep(START_UP);
        let agent_before = jvm.process().thread_cpu_time("trace4j");
        let busy = cores([&loader.process, jvm.process()], length)?;
        let agent = jvm.process().thread_cpu_time("trace4j").saturating_sub(agent_before);
        let (peak_mb, ebpf_mb) =
            (loader.process.megabytes("VmHWM")?, loader.process.ebpf_megabytes());
        let whole = loader.stop()?;
        let recording = Recording::after_start_up(bench)?;
        let [trap_ns, empty_ns] = trap_costs_ns(bench)?.map(|ns| ns as f64);
        let cost = recording.overhead().context("the recording has no account of its cost")?;
        let shares = [cost.samples_share, cost.traps_share, cost.arming_share, cost.switches_share];

        let (one_mb, loader) = rss_on(bench, &["-p", &pid])?;
        jvm.idle()?;
        sleep(bench.time(0.02));
        let idle = cores([&loader.process], bench.time(0.05))?;
        loader.stop()?;

        let mut second = Jvm::start(bench, workload)?;
        [&mut jvm, &mut second].into_iter().try_for_each(|it| it.work(bench))?;
        let (two_mb, loader) =
            rss_on(bench, &["-p", &pid, "-p", &second.process().pid().to_string()])?;
        loader.stop()?;

        let top = top_methods(&recording);
        let (timed, untimed): (Vec<&Method>, _) =
            top.iter().partition(|it| it.invocations >= ENOUGH_CALLS);
        neglected.extend(untimed.iter().map(|it| format!("`{}` ({})", it.method, it.invocations)));
        print_row(&[
            &workload.title(),
            &format!("{:.2}%", busy[0] * 100.0),
            &format!("{:.2}%", idle[0] * 100.0),
            &format!("{:.2}%", agent.div_duration_f64(length) * 100.0),
            &format!("{peak_mb:.1} MB"),
            &format!("{:+.1} MB", two_mb - one_mb),
            &format!("{ebpf_mb:.1} MB"),
            &format!("{:.0}", recording.calls_per_second() / busy[1]),
            &format!("{} of {}", timed.len(), top.len()),
            &format!("{:.1}", whole.size_bytes as f64 / whole.invocations as f64),
            &shares.map(|share| format!("{:.2}%", share * 100.0)).join(", "),
            &format!(
                "{:.1} µs, {:.1} µs: {:.2}×",
                trap_ns / 1e3,
                empty_ns / 1e3,
                trap_ns / empty_ns
            ),
        ]);
    }
    if !neglected.is_empty() {
        println!("\nTop methods with fewer calls: {}.", neglected.join(", "));
    }
    Ok(())
}

/// Starts a loader, and gives its peak RSS a little later.
fn rss_on<'a>(bench: &'a Bench, targets: &[&str]) -> Result<(f64, Loader<'a>)> {
    let loader = Loader::start(bench, targets)?;
    sleep(bench.time(0.06).max(Duration::from_secs(1)));
    Ok((loader.process.megabytes("VmHWM")?, loader))
}

/// The frequent out-of-line Java methods with the most self time. One that was never timed has no
/// known rate: it stays in, and counts against trace4j.
fn top_methods(recording: &Recording) -> Vec<&Method> {
    let few_calls = FREQUENT_CALLS_PER_SECOND * recording.duration_ns / 1e9;
    let is_rare = |it: &Method| it.invocations > 0 && it.estimated_calls < few_calls;
    let mut methods: Vec<_> = recording.methods.iter().collect();
    methods.retain(|it| !it.descriptor.is_empty() && it.inlined_share < 0.5 && !is_rare(it));
    methods.retain(|it| it.self_ns > 0.0);
    methods.sort_by(|a, b| b.self_ns.total_cmp(&a.self_ns));
    methods.truncate(TOP_METHODS);
    methods
}

/// Each tracer gets a fresh JVM with a touched heap, in which nothing else grows.
pub fn in_jvm(bench: &Bench) -> Result<()> {
    print_heading("Memory added to the JVM", &["Tracer", "RSS"]);
    for tracer in bench.tracers(&[Tracer::Control, Tracer::Trace4j, Tracer::Jfr, Tracer::Asprof]) {
        let jvm = Jvm::warm(bench, Workload::Gaps)?;
        let before_mb = jvm.process().megabytes("VmRSS")?;
        let tracing = tracer.start(bench, &jvm)?;
        sleep(bench.time(0.04).max(Duration::from_secs(1)));
        let added_mb = jvm.process().megabytes("VmRSS")? - before_mb;
        tracing.stop()?;
        print_row(&[&tracer.title(), &format!("{added_mb:+.1} MB")]);
    }
    Ok(())
}
