//! What trace4j's last recording says, read through its own command line.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde::Deserialize;
use xshell::cmd;

use super::Bench;
use super::tracer::START_UP;
use crate::process::Process;

/// Part of `report --json`.
#[derive(Deserialize)]
pub struct Recording {
    pub duration_ns: f64,
    pub invocations: u64,
    pub methods: Vec<Method>,
    quality: Quality,
    pub whole_overhead: Option<WholeOverhead>,
    #[serde(skip)]
    pub size_bytes: u64,
    /// The end of the first call that was timed.
    #[serde(skip)]
    pub first_call_ns: Option<u64>,
}

#[derive(Deserialize)]
pub struct Method {
    pub method: String,
    /// Empty for all but Java methods.
    pub descriptor: String,
    pub self_ns: f64,
    pub inlined_share: f64,
    pub invocations: u64,
    pub estimated_calls: f64,
    pub calls_interval: [f64; 2],
}

#[derive(Deserialize)]
struct Quality {
    overhead: Option<Overhead>,
}

#[derive(Deserialize)]
pub struct Overhead {
    pub share: f64,
    pub samples_share: f64,
    pub traps_share: f64,
    pub arming_share: f64,
    pub switches_share: f64,
}

#[derive(Deserialize)]
pub struct WholeOverhead {
    pub after_start_up: Option<Shares>,
}

#[derive(Deserialize)]
pub struct Shares {
    pub share: f64,
    pub probes_share: f64,
    pub loader_share: f64,
    pub tracepoints_share: f64,
    pub agent_share: f64,
}

/// Part of a line of `export --format jsonl`.
#[derive(Deserialize)]
struct Call {
    start_ns: u64,
    end_ns: u64,
    wall_ns: u64,
    trap_ns: u64,
    stack_inferred: bool,
}

impl Recording {
    pub fn path(bench: &Bench) -> PathBuf {
        bench.path("bench.t4j")
    }

    pub fn read(bench: &Bench) -> Result<Self> {
        let (report, path) = (Self::report(bench, &[])?, Self::path(bench));
        Ok(Self {
            size_bytes: path.metadata()?.len(),
            // Windows are written as they close, so the earliest call is among the first.
            first_call_ns: calls(bench, 200)?.iter().map(|call| call.end_ns).min(),
            ..report
        })
    }

    pub fn after_start_up(bench: &Bench) -> Result<Self> {
        Self::report(bench, &["--from", &format!("{}s", START_UP.as_secs())])
    }

    fn report(bench: &Bench, filters: &[&str]) -> Result<Self> {
        let (trace4j, path) = (&bench.trace4j, Self::path(bench));
        let report =
            cmd!(bench.sh, "{trace4j} report {path} --json --paths 0 {filters...}").read()?;
        serde_json::from_str(&report).context("cannot read the report")
    }

    pub fn overhead(&self) -> Option<&Overhead> {
        self.quality.overhead.as_ref()
    }

    pub fn calls_per_second(&self) -> f64 {
        self.invocations as f64 / self.duration_ns * 1e9
    }
}

fn calls(bench: &Bench, most: usize) -> Result<Vec<Call>> {
    let mut export = Command::new(&bench.trace4j);
    export.arg("export").arg(Recording::path(bench)).args(["--format", "jsonl"]);
    let mut export = Process::start(export.stdout(Stdio::piped()))?;
    let lines = BufReader::new(export.0.stdout.take().context("no pipe")?).lines();
    lines.take(most).map(|line| Ok(serde_json::from_str(&line?)?)).collect()
}

/// The medians of an entry trap that inferred its path, and of a trap without a program.
pub fn trap_costs_ns(bench: &Bench) -> Result<[u64; 2]> {
    let mut calls = calls(bench, usize::MAX)?;
    // What is taken out of a call of no length may have been cut short.
    calls.retain(|call| call.stack_inferred && call.wall_ns > 0);
    let mut median = |figure: fn(&Call) -> u64| {
        calls.sort_unstable_by_key(figure);
        calls.get(calls.len() / 2).map(figure).context("no path was inferred")
    };
    Ok([median(|call| call.end_ns - call.start_ns - call.wall_ns)?, median(|call| call.trap_ns)?])
}
