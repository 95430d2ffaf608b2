//! `cargo xtask bench`: what tracing costs, beside the peers, as Markdown tables.
//!
//! `docs/development.md` has the method.

mod counts;
mod footprint;
mod jvm;
mod period;
mod recording;
mod rounds;
mod slow_calls;
mod slowdown;
mod startup;
mod statistics;
mod tracer;
mod workload;

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;
use xshell::{Shell, cmd};

use self::tracer::Tracer;
use self::workload::Workload;
use crate::jdk::{self, Jdk};
use crate::{cargo, host};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Section {
    /// Throughput and latency, traced against untraced
    Slowdown,
    /// The same on programs that switch, start threads or load classes all the time
    Stress,
    /// The slowdown with each of its causes switched off
    Causes,
    /// How many slow calls each tracer catches
    SlowCalls,
    /// trace4j's own account of its cost, against the gaps in a thread's clock
    Account,
    /// The loader's CPU and memory, the yield, and the size of the recording
    Footprint,
    /// The estimated count of Tomcat's requests, against the servlet's own
    Counts,
    /// Memory added to the JVM
    Memory,
    /// Time added to a JVM's start
    Startup,
    /// Time from `record -p` to the first timed call
    Attach,
}

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: all]
    sections: Vec<Section>,
    /// The workloads [default: all; for `footprint` h2, and for `causes` tomcat]
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// What to compare with an untraced JVM [default: all]
    #[arg(long, value_delimiter = ',')]
    tracers: Vec<Tracer>,
    /// The time for each workload and tracer in `slowdown`; the other sections scale with it
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// The mean length of trace4j's traced and untraced periods [default: 40; servers: 300]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    period_ms: Option<u32>,
    /// More options for `trace4j record`
    #[arg(last = true)]
    record: Vec<String>,
    /// The JDK to run on, 17 or later. JFR's method timing needs 25
    #[arg(long, default_value_t = jdk::NEWEST, value_parser = clap::value_parser!(u32).range(17..))]
    jdk: u32,
    /// A grammar for SableCC, such as its Java 1.5 one
    #[arg(long, value_name = "FILE")]
    sablecc_grammar: Option<PathBuf>,
    /// A build of async-profiler: the folder that holds bin/asprof
    #[arg(long, value_name = "FOLDER")]
    async_profiler: Option<PathBuf>,
    /// Measure this trace4j instead of building one
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

/// What all sections work with.
struct Bench<'a> {
    sh: &'a Shell,
    options: &'a Options,
    trace4j: PathBuf,
    jdk: Jdk,
    sablecc_grammar: Option<PathBuf>,
    async_profiler: Option<PathBuf>,
    scratch: TempDir,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let trace4j = existing(&options.binary)?.map_or_else(|| cargo::release(sh), Ok)?;
    let jdk = Jdk::get(sh, options.jdk)?;
    if !host::is_root() {
        // Built as the user, measured as root: sudo's own start must not count as the tracer's.
        let mut again = host::as_root(env::current_exe()?)?;
        again.args(env::args_os().skip(1));
        if options.binary.is_none() {
            again.arg("--binary").arg(trace4j);
        }
        return Err(again.exec()).context("cannot run sudo");
    }
    let bench = Bench {
        sh,
        options,
        trace4j,
        jdk,
        sablecc_grammar: existing(&options.sablecc_grammar)?,
        async_profiler: existing(&options.async_profiler)?,
        scratch: tempfile::tempdir()?,
    };
    bench.prepare()?;

    let mut failures = 0;
    for section in chosen(&options.sections) {
        let started = Instant::now();
        let result = match section {
            Section::Slowdown => slowdown::of_workloads(&bench, false),
            Section::Stress => slowdown::of_workloads(&bench, true),
            Section::Causes => slowdown::by_cause(&bench),
            Section::SlowCalls => slow_calls::caught(&bench),
            Section::Account => slowdown::against_clock_gaps(&bench),
            Section::Footprint => footprint::of_loader(&bench),
            Section::Counts => counts::of_requests(&bench),
            Section::Memory => footprint::in_jvm(&bench),
            Section::Startup => startup::of_launch(&bench),
            Section::Attach => startup::of_attach(&bench),
        };
        eprintln!("{section:?} took {} s", started.elapsed().as_secs());
        if let Err(error) = result {
            println!("\n**{section:?} failed:** {error:#}");
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} of the sections failed");
    Ok(())
}

fn existing(path: &Option<PathBuf>) -> Result<Option<PathBuf>> {
    let resolve = |path: &PathBuf| path.canonicalize().with_context(|| path.display().to_string());
    path.as_ref().map(resolve).transpose()
}

fn chosen<T: ValueEnum>(named: &[T]) -> Vec<T> {
    if named.is_empty() { T::value_variants() } else { named }.to_vec()
}

impl Bench<'_> {
    /// Fails now for what would fail minutes later, and says where the figures come from.
    fn prepare(&self) -> Result<()> {
        let lacks_grammar = self.sablecc_grammar.is_none();
        let wants_sablecc = self.options.workloads.contains(&Workload::Sablecc);
        ensure!(!(wants_sablecc && lacks_grammar), "sablecc needs --sablecc-grammar");
        for tracer in &self.options.tracers {
            ensure!(
                tracer.is_available(self),
                "{} needs --async-profiler or JDK 25",
                tracer.title()
            );
        }
        host::require_program("wrk", "wrk")?;
        cmd!(self.sh, "tests/install-libraries").quiet().run().context("install maven")?;
        let fetched = jdk::maven_class_path(self.sh, &["spring", "kafka", "lucene"])?;
        let flags = ["-proc:none", "-cp", &format!("{}:{fetched}", jdk::debian_class_path())];
        self.jdk.compile(self.sh, "xtask/bench", &self.path("classes"), &flags).context(
            "the workloads need `sudo apt-get install libh2-java rhino sablecc \
             libtomcat10-embed-java libjakarta-annotation-api-java`",
        )?;

        let cpus = self.sh.read_file("/proc/cpuinfo")?;
        let models: Vec<_> =
            cpus.lines().filter_map(|it| it.strip_prefix("model name\t: ")).collect();
        let kernel = self.sh.read_file("/proc/sys/kernel/osrelease")?;
        let trace4j = &self.trace4j;
        println!(
            "{} on {} × {}, Linux {}, JDK {}. Ranges are 95% confidence intervals.",
            cmd!(self.sh, "{trace4j} --version").read()?,
            models.len(),
            models.first().unwrap_or(&"CPU"),
            kernel.trim(),
            self.jdk.version,
        );
        Ok(())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// A share of `--seconds`.
    fn time(&self, share: f64) -> Duration {
        Duration::from_secs(self.options.seconds.into()).mul_f64(share)
    }

    fn workloads(&self) -> Vec<Workload> {
        let mut workloads = chosen(&self.options.workloads);
        workloads.retain(|it| *it != Workload::Sablecc || self.sablecc_grammar.is_some());
        workloads
    }

    fn workloads_or(&self, usual: Workload) -> Vec<Workload> {
        if self.options.workloads.is_empty() { vec![usual] } else { self.workloads() }
    }

    /// Those of `candidates` that were asked for and can run here.
    fn tracers(&self, candidates: &[Tracer]) -> Vec<Tracer> {
        let mut tracers = chosen(&self.options.tracers);
        tracers.retain(|tracer| candidates.contains(tracer) && tracer.is_available(self));
        tracers
    }
}

fn print_heading(title: &str, columns: &[&str]) {
    println!("\n## {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

fn print_row(cells: &[&dyn std::fmt::Display]) {
    println!("|{}", cells.iter().map(|cell| format!(" {cell} |")).collect::<String>());
}
