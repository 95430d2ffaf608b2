//! Starts and stops trace4j and its peers on a running JVM.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use xshell::cmd;

use super::Bench;
use super::jvm::Jvm;
use super::recording::Recording;
use crate::process::Process;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Tracer {
    /// Untraced too: it shows the noise
    Control,
    Trace4j,
    /// trace4j with the workload's hot method named
    Named,
    Jfr,
    /// JFR's method timing on the hot method
    JfrTiming,
    Asprof,
    /// async-profiler's --trace on the hot method
    AsprofTrace,
}

impl Tracer {
    pub fn title(self) -> &'static str {
        match self {
            Self::Control => "untraced (control)",
            Self::Trace4j => "trace4j",
            Self::Named => "trace4j, one method",
            Self::Jfr => "JFR, default settings",
            Self::JfrTiming => "JFR, timing one method",
            Self::Asprof => "async-profiler, CPU samples",
            Self::AsprofTrace => "async-profiler, tracing one method",
        }
    }

    pub fn is_available(self, bench: &Bench) -> bool {
        match self {
            Self::JfrTiming => bench.jdk.version >= 25,
            Self::Asprof | Self::AsprofTrace => bench.async_profiler.is_some(),
            _ => true,
        }
    }

    pub fn is_peer(self) -> bool {
        !matches!(self, Self::Control | Self::Trace4j | Self::Named)
    }

    /// For a peer, the time from its start until it is in its stride, and from its stop until the JVM is.
    pub fn settling(self) -> (Duration, Duration) {
        let (start_ms, stop_ms) = match self {
            // Rewriting a class discards compiled code, both ways.
            Self::JfrTiming | Self::AsprofTrace => (1000, 1000),
            _ => (300, 0),
        };
        (Duration::from_millis(start_ms), Duration::from_millis(stop_ms))
    }

    /// `record` on the JVM, with the hot method named if this tracer names it.
    pub fn record<'a>(self, bench: &'a Bench, jvm: &Jvm, options: &[&str]) -> Result<Loader<'a>> {
        let (pid, method) = (jvm.process.pid().to_string(), jvm.workload.hot_method());
        let named: &[_] = if self == Self::Named { &["--method", method] } else { &[] };
        Loader::start(bench, &[&["-p", &pid], named, options].concat())
    }

    pub fn start<'a>(self, bench: &'a Bench, jvm: &Jvm) -> Result<Tracing<'a>> {
        let (pid, method) = (jvm.process.pid().to_string(), jvm.workload.hot_method());
        let output = bench.path("peer.jfr").display().to_string();
        let peer = |program: PathBuf, start: &[&str], stop: &[&str]| {
            let (sh, stop) = (bench.sh, stop.iter().map(|word| word.to_string()).collect());
            let answer = cmd!(sh, "{program} {start...}").ignore_stderr().read()?;
            // jcmd succeeds whatever the JVM answers.
            let has_started = !program.ends_with("jcmd") || answer.contains("Started recording");
            ensure!(has_started, "JFR did not start: {answer}");
            Ok(Tracing::Peer { bench, program, stop })
        };
        let jfr = |setting: &[&str]| {
            let start = [&[&pid, "JFR.start", "name=bench"], setting].concat();
            peer(bench.jdk.tool("jcmd"), &start, &[&pid, "JFR.stop", "name=bench"])
        };
        let asprof = |what: &[&str]| {
            let folder = bench.async_profiler.as_ref().context("no --async-profiler")?;
            let start = [&["start", "-f", &output], what, &[&pid]].concat();
            peer(folder.join("bin/asprof"), &start, &["stop", &pid])
        };
        match self {
            Self::Control => Ok(Tracing::Nothing),
            Self::Trace4j | Self::Named => {
                self.record(bench, jvm, &["--pausable"]).map(Tracing::Trace4j)
            }
            Self::Jfr => jfr(&[]),
            Self::JfrTiming => {
                let (class, name) = method.rsplit_once('.').context("a method has no class")?;
                jfr(&[&format!("method-timing={class}::{name}")])
            }
            Self::Asprof => asprof(&["-e", "cpu"]),
            Self::AsprofTrace => asprof(&["--trace", &format!("{method}:1ms")]),
        }
    }
}

pub enum Tracing<'a> {
    Nothing,
    Trace4j(Loader<'a>),
    Peer { bench: &'a Bench<'a>, program: PathBuf, stop: Vec<String> },
}

impl Tracing<'_> {
    /// Returns when trace4j has done it.
    pub fn pause_or_resume(&mut self) -> Result<()> {
        let Self::Trace4j(Loader { bench, process }) = self else { return Ok(()) };
        process.signal(libc::SIGUSR1)?;
        let answers = process.0.stdout.as_mut().context("no pipe")?;
        let has_answered = BufReader::new(answers).skip_until(b'\n')? != 0;
        ensure!(has_answered, "trace4j has ended: {}", Loader::log(bench));
        Ok(())
    }

    /// Returns the recording, if it was trace4j's.
    pub fn stop(self) -> Result<Option<Recording>> {
        match self {
            Self::Nothing => Ok(None),
            Self::Trace4j(loader) => loader.stop().map(Some),
            Self::Peer { bench, program, stop } => {
                cmd!(bench.sh, "{program} {stop...}").ignore_stderr().read()?;
                Ok(None)
            }
        }
    }
}

/// A running `trace4j record`.
pub struct Loader<'a> {
    bench: &'a Bench<'a>,
    pub process: Process,
}

impl<'a> Loader<'a> {
    const PATIENCE: Duration = Duration::from_secs(30);

    pub fn command(bench: &Bench) -> Result<Command> {
        bench.sh.remove_path(Recording::path(bench))?;
        let mut record = Command::new(&bench.trace4j);
        record.args(["record", "-o"]).arg(Recording::path(bench)).env_remove("SUDO_UID");
        record.args(&bench.options.record);
        record.env_remove("SUDO_GID").env_remove("SUDO_USER").stdin(Stdio::null());
        record.stderr(File::create(bench.path("trace4j.log"))?);
        Ok(record)
    }

    /// Returns when it has opened its first perf event.
    pub fn start(bench: &'a Bench, arguments: &[&str]) -> Result<Self> {
        let mut process =
            Process::start(Self::command(bench)?.args(arguments).stdout(Stdio::piped()))?;
        let started = Instant::now();
        while !process.has_perf_event() {
            let is_starting = process.0.try_wait()?.is_none() && started.elapsed() < Self::PATIENCE;
            ensure!(is_starting, "trace4j did not start: {}", Self::log(bench));
            sleep(Duration::from_millis(10));
        }
        Ok(Self { bench, process })
    }

    pub fn stop(mut self) -> Result<Recording> {
        let was_running = self.process.0.try_wait()?.is_none();
        let status = self.process.interrupt()?;
        ensure!(
            was_running && status.success(),
            "trace4j ended with {status}: {}",
            Self::log(self.bench)
        );
        Recording::read(self.bench)
    }

    pub fn log(bench: &Bench) -> String {
        fs::read_to_string(bench.path("trace4j.log")).unwrap_or_default()
    }
}
