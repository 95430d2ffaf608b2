//! What trace4j's last recording says, read through its own command line.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde::Deserialize;
use xshell::cmd;

use super::Bench;
use super::process::Process;

/// Part of `report --json`.
#[derive(Deserialize)]
pub struct Recording {
    pub duration_ns: f64,
    pub invocations: u64,
    pub methods: Vec<Method>,
    quality: Quality,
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
}

#[derive(Deserialize)]
struct Quality {
    overhead: Option<Overhead>,
}

#[derive(Deserialize)]
struct Overhead {
    share: f64,
}

impl Recording {
    pub fn path(bench: &Bench) -> PathBuf {
        bench.path("bench.t4j")
    }

    pub fn read(bench: &Bench) -> Result<Self> {
        let (trace4j, path) = (&bench.trace4j, Self::path(bench));
        let report = cmd!(bench.sh, "{trace4j} report {path} --json --paths 0").read()?;
        let report = serde_json::from_str(&report).context("cannot read the report")?;
        Ok(Self {
            size_bytes: path.metadata()?.len(),
            first_call_ns: first_call_ns(bench)?,
            ..report
        })
    }

    /// The share of the JVM's time that trace4j says it took.
    pub fn own_account(&self) -> Option<f64> {
        self.quality.overhead.as_ref().map(|overhead| overhead.share)
    }

    pub fn calls_per_second(&self) -> f64 {
        self.invocations as f64 / self.duration_ns * 1e9
    }
}

fn first_call_ns(bench: &Bench) -> Result<Option<u64>> {
    #[derive(Deserialize)]
    struct Call {
        end_ns: u64,
    }
    let mut export = Command::new(&bench.trace4j);
    export.arg("export").arg(Recording::path(bench)).args(["--format", "jsonl"]);
    let mut export = Process::start(export.stdout(Stdio::piped()))?;
    let lines = BufReader::new(export.0.stdout.take().context("no pipe")?).lines();
    // Windows are written as they close, so the earliest call is among the first.
    let ends = lines.take(200).map(|line| Ok(serde_json::from_str::<Call>(&line?)?.end_ns));
    Ok(ends.collect::<Result<Vec<_>>>()?.into_iter().min())
}
