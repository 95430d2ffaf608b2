//! `cargo xtask run`: builds trace4j and runs it as root.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use crate::jdk::Jdk;
use crate::{cargo, host};

const SECONDS: u32 = 10;

#[derive(clap::Args)]
pub struct Options {
    /// Arguments for trace4j. With none, it traces every JVM on this host for 10 s, or else a demo
    /// program, and prints the report
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let trace4j = cargo::release(sh)?;
    if options.arguments.is_empty() {
        return record_and_report(sh, &trace4j);
    }
    // Its signals and its exit status become ours.
    let error = host::as_root(&trace4j)?.args(&options.arguments).exec();
    Err(error).context("cannot run trace4j")
}

fn record_and_report(sh: &Shell, trace4j: &Path) -> Result<()> {
    let recording = host::target_dir().join("run.t4j");
    sh.remove_path(&recording)?;
    let mut record = host::as_root(trace4j)?;
    record.arg("record").arg("-o").arg(&recording);
    if is_any_jvm_running()? {
        eprintln!("Tracing every JVM on this host for {SECONDS} s.");
        record.args(["--all", "-d", &format!("{SECONDS}s")]);
    } else {
        eprintln!("No JVM is running, so this traces xtask/demo/Shop.java for {SECONDS} s.");
        record.arg("--").args(demo_command(sh, &host::target_dir().join("demo"), SECONDS)?);
    }
    host::run(&mut record)?;
    host::run(Command::new(trace4j).arg("report").arg(&recording))?;
    eprintln!("\nFor the timeline: {} view {}", trace4j.display(), recording.display());
    Ok(())
}

/// Compiles the demo program, and returns the words that run it.
pub fn demo_command(sh: &Shell, classes: &Path, seconds: u32) -> Result<Vec<OsString>> {
    let jdk = Jdk::any(sh)?;
    jdk.compile(sh, "xtask/demo", classes, &[])?;
    let java = jdk.tool("java").into();
    Ok(vec![java, "-cp".into(), classes.into(), "Shop".into(), seconds.to_string().into()])
}

/// Only root sees what other users' processes map.
fn is_any_jvm_running() -> Result<bool> {
    let search = r"grep -ls '/libjvm\.so' /proc/[0-9]*/maps; true";
    let mut shell = host::as_root("sh")?;
    let output = shell.args(["-c", search]).stderr(std::io::stderr()).output()?;
    ensure!(output.status.success(), "tracing needs root, and sudo refused");
    Ok(!output.stdout.is_empty())
}
