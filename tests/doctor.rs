//! `trace4j doctor` tells a host that can record from one that cannot, and says what to change.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use trace4j::text::parse_duration;

use crate::support::{
    Jdk, Jdks, Suite, median_of_runs, require_kernel, require_program, run, trace4j, trace4j_path,
};

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("doctor");
    suite.test("passes_as_root", passes_as_root);
    suite.test("names_missing_capabilities", names_missing_capabilities);
    suite.test("notes_a_low_descriptor_limit", notes_a_low_descriptor_limit);
    suite.per_jdk(Jdks::Newest, "times_a_tick_alike_on_a_saturated_host", tick_under_load);
    suite.into_trials()
}

fn ensure_verdict(output: &str, subject: &str, verdict: &str) -> Result<()> {
    let line = output.lines().find(|line| line.get(6..).is_some_and(|it| it.starts_with(subject)));
    let line = line.with_context(|| format!("nothing on {subject}:\n{output}"))?;
    ensure!(line.starts_with(verdict), "{subject} is not {verdict}:\n{output}");
    Ok(())
}

fn passes_as_root() -> Result<()> {
    require_kernel()?;
    let output = run(trace4j().arg("doctor"))?.success()?.stdout;
    for subject in ["Privileges", "eBPF", "Breakpoints", "Process memory", "Probes"] {
        ensure_verdict(&output, subject, "ok")?;
    }
    Ok(())
}

/// The sample rate and the reported overhead both follow from this figure.
fn tick_under_load(jdk: &Jdk) -> Result<()> {
    require_kernel()?;
    let tick_ns = || {
        let output = run(trace4j().arg("doctor"))?.success()?.stdout;
        let tick = output.lines().find_map(|line| line.split_once("a tick of the clock "));
        let tick = tick.with_context(|| format!("no tick in:\n{output}"))?.1.replace(' ', "");
        Ok([parse_duration(&tick).map_err(anyhow::Error::msg)?.as_nanos() as f64])
    };
    let [quiet_ns] = median_of_runs(3, tick_ns)?;
    let _load = jdk.program("Wakers")?.start()?;
    let [loaded_ns] = median_of_runs(3, tick_ns)?;
    ensure!(loaded_ns < 2.0 * quiet_ns, "{loaded_ns} ns under load, and {quiet_ns} ns without");
    Ok(())
}

fn names_missing_capabilities() -> Result<()> {
    require_kernel()?;
    let mut command = Command::new(require_program("setpriv", "util-linux")?);
    command.arg("--bounding-set=-bpf,-sys_admin,-sys_ptrace").arg(trace4j_path()).arg("doctor");
    let finished = run(&mut command)?;
    let output = &finished.stdout;
    ensure!(finished.status.code() == Some(1), "it ended with {}", finished.status);
    ensure!(
        output.contains("missing CAP_BPF, CAP_SYS_PTRACE") && output.contains("sudo"),
        "{output}"
    );
    ["eBPF", "Process memory"]
        .iter()
        .try_for_each(|subject| ensure_verdict(output, subject, "FAIL"))
}

fn notes_a_low_descriptor_limit() -> Result<()> {
    require_kernel()?;
    let mut command = Command::new(require_program("prlimit", "util-linux")?);
    command.arg("--nofile=1024").arg(trace4j_path()).arg("doctor");
    ensure_verdict(&run(&mut command)?.success()?.stdout, "Descriptors", "note")
}
