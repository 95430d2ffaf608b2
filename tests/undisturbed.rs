//! Tracing leaves the JVM as it was: its compilers' decisions, its signals and its speed.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use trace4j::recording::{Overhead, Tier, Trace};

use crate::accuracy::durations;
use crate::support::{
    Jdk, Jdks, Recorder, Recording, Running, Suite, Turns, budget_here, ensure_same_speed,
    median_of_runs, require_kernel, require_program, run, trace4j,
};

const DEFAULT_BUDGET_PERCENT: f64 = 1.0;

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("undisturbed");
    for (selection, options) in [("sampled", &[][..]), ("named", &["--method", "Decisions.*"])] {
        let name = format!("compilers_decide_the_same_{selection}");
        let jdks = Jdks::all_if(options.is_empty());
        suite.per_jdk(jdks, &name, move |jdk| same_decisions(jdk, options));
    }
    suite.per_jdk(Jdks::Main, "no_signal_while_tracing", no_signal);
    suite.per_jdk(Jdks::Main, "no_agent_loads_nothing", no_agent_loads_nothing);
    suite.per_jdk(Jdks::Main, "budget_on_a_5ns_method", |jdk| {
        within_budget(jdk, "5", "dontinline", &[], has_samples, |_| Ok(()))
    });
    for nanoseconds in ["5", "50"] {
        let name = format!("budget_on_a_named_{nanoseconds}ns_method");
        suite.per_jdk(Jdks::Main, &name, move |jdk| too_short_to_resolve(jdk, nanoseconds));
    }
    suite.per_jdk(Jdks::Main, "budget_on_a_named_inlined_method", inlined_target);
    suite.per_jdk(Jdks::Main, "a_window_of_one_call_traps_for_no_more", first_window);
    suite.into_trials()
}

fn same_decisions(jdk: &Jdk, options: &[&str]) -> Result<()> {
    let java = jdk.program("Decisions")?.compile_command("compileonly", "Decisions*::*").flags([
        "-Xbatch",
        "-XX:+UnlockDiagnosticVMOptions",
        "-XX:+PrintCompilation",
        "-XX:+PrintInlining",
    ]);
    let recorder = Recorder::launched(java.clone()).options(["--budget", "5%"]).options(options);
    let recording = recorder.record_to_end()?;
    recording.calls_of("Decisions.evaluate", 10)?;
    let untraced = run(&mut java.command())?.success()?;
    ensure!(untraced.fact("checksum")? == recording.program.fact("checksum")?, "another checksum");

    let (expected, found) = (decisions(&untraced.stdout), decisions(&recording.program.stdout));
    for word in ["inline", "made not entrant"] {
        ensure!(expected.contains(word), "the log has no {word:?}, so proves nothing:\n{expected}");
    }
    ensure!(found == expected, "untraced:\n{expected}\n\ntraced:\n{found}");
    Ok(())
}

/// A compilation log without its times and ids, and without the sweeper, which runs by the clock.
fn decisions(log: &str) -> String {
    let lines = log.lines().filter(|line| line.contains("Decisions") && !line.contains("zombie"));
    let without_numbers = |line: &str| {
        let numbers =
            if line.trim_start().starts_with(|c: char| c.is_ascii_digit()) { 2 } else { 0 };
        line.split_whitespace().skip(numbers).collect::<Vec<_>>().join(" ")
    };
    lines.map(without_numbers).collect::<Vec<_>>().join("\n")
}

fn no_signal(jdk: &Jdk) -> Result<()> {
    require_kernel()?;
    let folder = tempfile::tempdir()?;
    let (signals, recording) = (folder.path().join("signals"), folder.path().join("out.t4j"));
    let mut strace = Command::new(require_program("strace", "strace")?);
    strace.args(["-f", "-qq", "--seccomp-bpf", "-e", "trace=none", "-o"]).arg(&signals);
    let mut program = Running::start(strace.args(durations(jdk, Tier::C2, 200)?.words()))?;
    program.wait_for_stdout("ready\n")?;
    let pid = program.child_pid()?.to_string();
    let options = ["-d", "2s", "--budget", &budget_here("1%")?, "-p", &pid, "-o"];
    run(trace4j().arg("record").args(options).arg(&recording))?.success()?;
    program.finish()?.success()?;
    let timed = Trace::open(&[recording])?.invocation_count;
    ensure!(timed >= 50, "only {timed} calls were timed");

    // The JVM raises memory faults itself, and attaching takes one SIGQUIT.
    let log = fs::read_to_string(signals)?;
    let signals = log.lines().filter(|line| line.contains("--- SIG") && !line.contains("=SEGV_"));
    let signals: Vec<_> = signals.collect();
    ensure!(matches!(signals[..], [one] if one.contains("SIGQUIT")), "the JVM got {signals:#?}");
    Ok(())
}

fn no_agent_loads_nothing(jdk: &Jdk) -> Result<()> {
    let recorder = Recorder::attached(durations(jdk, Tier::C2, 200)?).options(["--no-agent"]);
    let mut session = recorder.begin()?;
    session.wait_for_calls("Durations.work", 10, None)?;
    let pid = session.program().pid();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    let is_agent =
        |line: &&str| line.rsplit('/').next().is_some_and(|name| name.contains("trace4j"));
    let agent = maps.lines().find(is_agent);
    ensure!(agent.is_none(), "the JVM maps {agent:?}");
    ensure!(!fs::exists(format!("/tmp/.java_pid{pid}"))?, "the JVM's attach listener was started");
    session.finish().map(drop)
}

fn has_samples(trace: &Trace) -> bool {
    !trace.samples.is_empty()
}

fn has_calls(trace: &Trace) -> bool {
    trace.invocation_count != 0
}

/// A host that stalls the CPU inside a probe can triple one run's account, so three are made.
fn within_budget(
    jdk: &Jdk,
    size_ns: &str,
    inlining: &str,
    options: &[&str],
    is_under_way: fn(&Trace) -> bool,
    check: fn(&Recording) -> Result<()>,
) -> Result<()> {
    let java = jdk.program("Tiny")?.args([size_ns]).only_tier(Tier::C2).out_of_line("Tiny::batch");
    let recorder = Recorder::attached(java.compile_command(inlining, "Tiny::mix"));
    let recorder = recorder.options(options).options(["--pausable"]).with_exact_budget();
    let [spent_percent, slowdown] = median_of_runs(3, || {
        let mut session = recorder.begin()?;
        session.wait_for_trace(|trace| Ok(is_under_way(trace)))?;
        let turns = Turns::take(&mut session.tracer)?;
        let recording = session.finish()?;
        check(&recording)?;
        let overheads = recording.trace()?.overheads;
        let total = |part: fn(&Overhead) -> u64| overheads.iter().map(part).sum::<u64>() as f64;
        let spent = total(Overhead::spent_ns) / total(Overhead::basis_ns);
        Ok([100.0 * spent, turns.slowdown(&recording.logged_calls()?)?])
    })?;
    let is_within = spent_percent > 0.0 && spent_percent <= DEFAULT_BUDGET_PERCENT;
    ensure!(is_within, "{spent_percent:.2}% was spent");
    // The program's own clock cannot resolve 1% on a shared host, but it does catch an account
    // that leaves traps out: a trap costs as much as a hundred of these calls.
    ensure_same_speed(slowdown)
}

fn too_short_to_resolve(jdk: &Jdk, size_ns: &str) -> Result<()> {
    within_budget(jdk, size_ns, "dontinline", &["--method", "Tiny.mix"], has_samples, |recording| {
        recording.calls_of("Tiny.mix", 30)?;
        let report = recording.read_with("report", &[])?;
        let says_so = report.contains("resol");
        ensure!(says_so, "the report does not say what it cannot resolve:\n{report}");
        Ok(())
    })
}

fn inlined_target(jdk: &Jdk) -> Result<()> {
    // The host is timed only after a second, and its first windows spend that second's savings.
    within_budget(jdk, "50", "inline", &["--method", "Tiny.mix"], has_calls, |recording| {
        ensure!(recording.calls_of("Tiny.mix", 0)?.is_empty(), "an inlined method has invocations");
        let report = recording.read_with("report", &[])?;
        let words = report.split_whitespace().collect::<Vec<_>>().join(" ");
        let says_where = words.contains("inlined into Tiny.batch") && words.contains("Tiny.mix");
        let said = &recording.tracer.stderr;
        let is_told = said.contains("Tiny.mix is inlined into Tiny.batch")
            && said.contains("Tiny.batch is timed in place of Tiny.mix");
        ensure!(is_told && words.contains("timed in place of"), "it said:\n{said}\n{report}");
        recording.calls_of("Tiny.batch", 1)?;
        ensure!(says_where, "the report does not say where the method went:\n{report}");
        Ok(())
    })
}

/// With `--depth`, a first window takes one call, to learn where calls return.
fn first_window(jdk: &Jdk) -> Result<()> {
    let java = jdk.program("Tiny")?.args(["50"]).only_tier(Tier::C2).out_of_line("Tiny::*");
    // A sample would show that too.
    let options = ["--method", "Tiny.mix", "--depth", "2", "--frequency", "1"];
    let recorder = Recorder::attached(java).options(options);
    let [traps] = median_of_runs(3, || {
        let mut session = recorder.begin()?;
        session.wait_for_trace(|trace| Ok(has_calls(trace)))?;
        let mut traps = None;
        session.finish()?.trace()?.for_each_window(|window, calls| {
            if calls.len() == 1 {
                traps.get_or_insert(window.probe_ns as f64 / f64::from(window.trap_cost_ns));
            }
        })?;
        Ok([traps.context("no window had one call")?])
    })?;
    ensure!(traps <= 30.0, "one call cost as much as {traps:.0} traps");
    Ok(())
}
