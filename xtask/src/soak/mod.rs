//! `cargo xtask soak`: the daemon among JVMs, classes and threads that come and go.
//!
//! It runs as the first process of a pid namespace. So the daemon sees no other JVM, and nothing
//! outlives the run.

mod idle;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::jdk::{self, Jdk};
use crate::process::Process;
use crate::{cargo, host};

/// In each, one JVM starts and the daemon is measured.
const TICK: Duration = Duration::from_secs(2);
const TICKS_PER_LINE: usize = 30;
const LIFETIMES_SECONDS: [u64; 5] = [1, 2, 1, 12, 3];

/// By how much the last quarter of the run may exceed the second.
const ALLOWED_GROWTH: f64 = 1.1;

const CONFIGURATION: &str = "prometheus.listen = '127.0.0.1:0'\nspool.folder = 'spool'\n";

/// So that the cap is reached.
const SMALL_SPOOL: &str = "spool.cap = '1MB'\nspool.file_age = '10s'\n";

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    minutes: u64,
    /// How many classes each JVM loads, heats and discards in a second
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=1000))]
    classes: u64,
    /// Instead, measure an idle daemon's CPU time, and how soon it finds a new JVM
    #[arg(long, conflicts_with = "minutes")]
    idle: bool,
    /// Run this trace4j instead of building one
    #[arg(long)]
    binary: Option<PathBuf>,
    /// Add this file's tables, such as [clickhouse], to the daemon's configuration
    #[arg(long, value_name = "FILE")]
    more_config: Option<PathBuf>,
    /// The homes of the JDKs, which the run outside the namespace finds
    #[arg(long, hide = true)]
    jdk: Vec<PathBuf>,
}

impl Options {
    /// The JDKs take turns.
    fn start_jvm(&self, folder: &Path, number: usize, seconds: u64) -> Result<Logged> {
        let mut java = Command::new(self.jdk[number % self.jdk.len()].join("bin/java"));
        java.args(["-Xmx64m", "-XX:+EnableDynamicAgentLoading", "-cp"]).arg(folder);
        Logged::start(java.arg("Soak").args([seconds, self.classes].map(|it| it.to_string())))
    }
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    if let (1, Some(binary), false) = (process::id(), &options.binary, options.jdk.is_empty()) {
        return run_inside(sh, options, binary);
    }
    let mut command = host::as_root(host::require_program("unshare", "util-linux")?)?;
    command.args(["--pid", "--fork", "--mount-proc", "--kill-child"]);
    command.arg(env::current_exe()?).args(env::args_os().skip(1));
    if options.binary.is_none() {
        command.arg("--binary").arg(cargo::release(sh)?);
    }
    for version in jdk::MAIN_VERSIONS {
        command.arg("--jdk").arg(Jdk::get(sh, *version)?.home);
    }
    host::run(&mut command)
}

fn run_inside(sh: &Shell, options: &Options, binary: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in("/var/tmp")?;
    let folder = scratch.path();
    let oldest = Jdk::at(sh, &options.jdk[0]).context("the JDK does not run")?;
    oldest.compile(sh, "xtask/soak", folder, &[])?;
    let more = options.more_config.as_ref().map(fs::read_to_string).transpose()?;
    let spool = if options.idle { "" } else { SMALL_SPOOL };
    let configuration = [CONFIGURATION, spool, &more.unwrap_or_default()].concat();
    fs::write(folder.join("daemon.toml"), configuration)?;
    fs::copy(binary, folder.join("trace4j"))?;
    // Attach sockets are named by pid, and those of this namespace are in use elsewhere too.
    cmd!(sh, "mount -t tmpfs none /tmp").quiet().run()?;
    let mut command = Command::new(folder.join("trace4j"));
    let daemon =
        Logged::start(command.args(["daemon", "--config"]).arg(folder.join("daemon.toml")))?;
    let scenario = if options.idle { idle::measure } else { soak };
    scenario(sh, options, folder, daemon)
}

fn soak(sh: &Shell, options: &Options, folder: &Path, mut daemon: Logged) -> Result<()> {
    let (start, total_seconds) = (Instant::now(), options.minutes * 60);
    let java = |number, seconds| options.start_jvm(folder, number, seconds);
    let mut jvms = vec![java(0, total_seconds)?, java(1, total_seconds)?];
    let (mut readings, mut started, mut classes) = (Vec::new(), jvms.len(), 0);
    while !jvms.is_empty() {
        thread::sleep(TICK);
        if start.elapsed().as_secs() < total_seconds {
            ensure!(
                daemon.process.0.try_wait()?.is_none(),
                "the daemon ended:\n{}",
                daemon.output()
            );
            match Reading::take(&daemon) {
                Ok(reading) => {
                    if readings.len() % TICKS_PER_LINE == 0 {
                        println!("{:>4} s  {reading:.1?}", start.elapsed().as_secs());
                    }
                    readings.push(reading);
                }
                // On an overloaded host a scrape can pass its deadline.
                Err(error) => println!("a reading was missed: {error:#}"),
            }
            jvms.push(java(started, LIFETIMES_SECONDS[started % LIFETIMES_SECONDS.len()])?);
            started += 1;
        }
        ensure!(start.elapsed().as_secs() < total_seconds + 300, "a JVM hangs");
        for mut jvm in jvms.extract_if(.., |jvm| !matches!(jvm.process.0.try_wait(), Ok(None))) {
            let output = jvm.finish()?;
            let loaded = output.strip_prefix("classes ").and_then(|n| n.trim().parse::<u64>().ok());
            classes += loaded.with_context(|| format!("a JVM was disturbed:\n{output}"))?;
        }
    }
    ensure!(2 * readings.len() >= started, "most readings were missed");
    let last = &readings[readings.len() - 1];
    stop(sh, daemon)?.lines().rev().take(5).for_each(|line| println!("{line}"));
    println!("{started} JVMs loaded {classes} classes, and all ended unharmed");
    println!(
        "The daemon took {:.0} samples, timed {:.0} calls, and used {:.2}% of a core",
        last.samples,
        last.invocations,
        100.0 * last.cpu_seconds / total_seconds as f64,
    );
    ensure!(last.samples > 0.0 && last.invocations > 0.0, "the daemon traced nothing");
    ensure_level(&readings)
}

/// Returns its log.
fn stop(sh: &Shell, mut daemon: Logged) -> Result<String> {
    let pid = daemon.process.pid().to_string();
    cmd!(sh, "kill {pid}").quiet().run()?;
    daemon.finish()
}

fn ensure_level(readings: &[Reading]) -> Result<()> {
    let mut grown = Vec::new();
    let mut compare = |name, figure: fn(&Reading) -> f64| {
        let [_, early, _, late] = [0, 1, 2, 3].map(|quarter| {
            let part = &readings[quarter * readings.len() / 4..(quarter + 1) * readings.len() / 4];
            let mut figures: Vec<_> = part.iter().map(figure).collect();
            figures.sort_by(f64::total_cmp);
            figures[figures.len() / 2]
        });
        println!("{name}: median {early:.1} in the second quarter, and {late:.1} in the last");
        // The count of JVMs at the moment of a reading varies.
        grown.extend((late > early * ALLOWED_GROWTH + 2.0).then_some(name));
    };
    compare("JVMs at once", |reading| reading.jvms);
    compare("Memory (MB)", |reading| reading.memory_mb);
    compare("Anonymous memory (MB)", |reading| reading.anonymous_mb);
    compare("Descriptors", |reading| reading.descriptors as f64);
    compare("Threads", |reading| reading.threads as f64);
    ensure!(grown.is_empty(), "the daemon grows: {}", grown.join(", "));
    Ok(())
}

#[derive(Debug)]
struct Reading {
    jvms: f64,
    memory_mb: f64,
    /// Without pages of files, which the kernel takes and gives back as it likes.
    anonymous_mb: f64,
    descriptors: usize,
    threads: usize,
    cpu_seconds: f64,
    samples: f64,
    invocations: f64,
}

impl Reading {
    fn take(daemon: &Logged) -> Result<Self> {
        let log = daemon.output();
        let address =
            log.split("metrics are at http://").nth(1).and_then(|it| it.split('/').next());
        let mut stream = TcpStream::connect(address.context("the daemon serves no metrics")?)?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        let mut page = String::new();
        stream.read_to_string(&mut page)?;
        let metric = |name: &str| {
            let value = page.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
            value.with_context(|| format!("there is no metric {name}"))
        };
        let count = |what| fs::read_dir(format!("/proc/{}/{what}", daemon.process.pid()));
        let memory_bytes: f64 = metric("process_resident_memory_bytes")?;
        Ok(Self {
            jvms: metric("trace4j_jvms")?,
            memory_mb: memory_bytes / 1e6,
            anonymous_mb: daemon.process.megabytes("RssAnon")?,
            descriptors: count("fd")?.count(),
            threads: count("task")?.count(),
            cpu_seconds: metric("process_cpu_seconds_total")?,
            samples: metric("trace4j_samples_total")?,
            invocations: metric("trace4j_invocations_total")?,
        })
    }
}

/// A child whose standard output and error go to one file.
struct Logged {
    process: Process,
    log: tempfile::NamedTempFile,
}

impl Logged {
    fn start(command: &mut Command) -> Result<Self> {
        let log = tempfile::NamedTempFile::new()?;
        let append = || File::options().append(true).open(&log);
        Ok(Self { process: Process::start(command.stdout(append()?).stderr(append()?))?, log })
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    fn finish(&mut self) -> Result<String> {
        let status = self.process.0.wait()?;
        ensure!(status.success(), "a process ended with {status}:\n{}", self.output());
        Ok(self.output())
    }
}
