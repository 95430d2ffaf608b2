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

/// trace4j's budget covers everything from 10 s after it has found a JVM, at its next flush.
pub const START_UP: Duration = Duration::from_secs(12);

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
    /// trace4j with some causes of overhead switched off
    #[value(skip)]
    Without(&'static str),
}

impl Tracer {
    pub fn title(self) -> String {
        let title = match self {
            Self::Without(causes) => return format!("trace4j without {causes}"),
            Self::Control => "untraced (control)",
            Self::Trace4j => "trace4j",
            Self::Named => "trace4j, one method",
            Self::Jfr => "JFR, default settings",
            Self::JfrTiming => "JFR, timing one method",
            Self::Asprof => "async-profiler, CPU samples",
            Self::AsprofTrace => "async-profiler, tracing one method",
        };
        title.into()
    }

    pub fn is_available(self, bench: &Bench) -> bool {
        match self {
            Self::JfrTiming => bench.jdk.version >= 25,
            Self::Asprof | Self::AsprofTrace => bench.async_profiler.is_some(),
            _ => true,
        }
    }

    pub fn is_peer(self) -> bool {
        matches!(self, Self::Jfr | Self::JfrTiming | Self::Asprof | Self::AsprofTrace)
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
        let (pid, method) = (jvm.process().pid().to_string(), jvm.workload.hot_method());
        let named: &[_] = if self == Self::Named { &["--method", method] } else { &[] };
        let mut record = Loader::command(bench)?;
        record.args(["-p", &pid]).args(named).args(options);
        if let Self::Without(causes) = self {
            record.env("TRACE4J_WITHOUT", causes);
        }
        Loader::spawn(bench, record)
    }

    pub fn start<'a>(self, bench: &'a Bench, jvm: &Jvm) -> Result<Tracing<'a>> {
        let method = jvm.workload.hot_method();
        let jfr = |settings: &[&str]| Tracing::jfr(bench, jvm, settings);
        let asprof = |what: &[&str]| Tracing::async_profiler(bench, jvm, what);
        match self {
            Self::Control => Ok(Tracing::Nothing),
            Self::Trace4j | Self::Named | Self::Without(_) => {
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

impl<'a> Tracing<'a> {
    /// Where a peer's events are once it has stopped.
    pub fn peer_file(bench: &Bench) -> String {
        bench.path("peer.jfr").display().to_string()
    }

    pub fn jfr(bench: &'a Bench, jvm: &Jvm, settings: &[&str]) -> Result<Self> {
        let (program, pid) = (bench.jdk.tool("jcmd"), jvm.process().pid().to_string());
        let start = cmd!(bench.sh, "{program} {pid} JFR.start name=bench {settings...}");
        let answer = start.ignore_stderr().read()?;
        // jcmd succeeds whatever the JVM answers.
        ensure!(answer.contains("Started recording"), "JFR did not start: {answer}");
        let stop = vec![pid, "JFR.stop".into(), "name=bench".into()];
        Ok(Self::Peer { bench, program, stop })
    }

    pub fn async_profiler(bench: &'a Bench, jvm: &Jvm, what: &[&str]) -> Result<Self> {
        let folder = bench.async_profiler.as_ref().context("no --async-profiler")?;
        let (program, pid) = (folder.join("bin/asprof"), jvm.process().pid().to_string());
        let file = Self::peer_file(bench);
        cmd!(bench.sh, "{program} start -f {file} {what...} {pid}").ignore_stderr().read()?;
        Ok(Self::Peer { bench, program, stop: vec!["stop".into(), pid] })
    }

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

    pub fn start(bench: &'a Bench, arguments: &[&str]) -> Result<Self> {
        let mut record = Self::command(bench)?;
        record.args(arguments);
        Self::spawn(bench, record)
    }

    /// Returns when it has opened its first perf event.
    fn spawn(bench: &'a Bench, mut record: Command) -> Result<Self> {
        let mut process = Process::start(record.stdout(Stdio::piped()))?;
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
