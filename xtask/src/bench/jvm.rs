//! A JVM that runs one of the workloads in `xtask/bench`, and measures periods of it.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Bench;
use super::period::Period;
use super::workload::{Drive, Workload};
use crate::process::Process;

const MAX_WARM_UP: Duration = Duration::from_secs(60);
const SATURATED_PERIOD: Duration = Duration::from_secs(2);

/// A running `Harness.java`.
struct Harness {
    process: Process,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Harness {
    fn start(mut java: Command) -> Result<Self> {
        let mut process = Process::start(java.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let answers = BufReader::new(process.0.stdout.take().context("no pipe")?).lines();
        Ok(Self { process, answers })
    }

    /// Returns its clock, its steps, and the workload's counters.
    fn ask(&mut self, command: &str) -> Result<Vec<u64>> {
        const ENDED: &str = "the JVM has ended";
        let input = self.process.0.stdin.as_mut().context("no pipe")?;
        input.write_all(format!("{command}\n").as_bytes()).context(ENDED)?;
        // The JVM and the peers write here too.
        let numbers = |line: String| line.split_whitespace().map(|it| it.parse().ok()).collect();
        let mut answers = self.answers.by_ref().map_while(Result::ok).filter_map(numbers);
        answers.find(|numbers: &Vec<u64>| numbers.len() >= 2).context(ENDED)
    }
}

pub struct Jvm {
    pub workload: Workload,
    /// Dropped before the server.
    wrk: Option<Process>,
    load: Option<Harness>,
    harness: Harness,
}

impl Jvm {
    /// Idle, and ready for commands.
    pub fn start(bench: &Bench, workload: Workload) -> Result<Self> {
        let harness = Harness::start(workload.command(bench, &["-XX:+AlwaysPreTouch".into()])?)?;
        let mut jvm = Self { workload, wrk: None, load: None, harness };
        jvm.idle()?;
        Ok(jvm)
    }

    /// Working, and compiled for the most part.
    pub fn warm(bench: &Bench, workload: Workload) -> Result<Self> {
        let mut jvm = Self::start(bench, workload)?;
        jvm.work(bench)?;
        sleep(bench.time(workload.warm_up()).min(MAX_WARM_UP));
        if workload.is_paced() {
            let half_rate = 0.5e9 / jvm.measure(SATURATED_PERIOD)?.step_ns();
            jvm.load.as_mut().context("no load")?.ask(&format!("{half_rate:.0}"))?;
        }
        Ok(jvm)
    }

    pub fn process(&self) -> &Process {
        &self.harness.process
    }

    pub fn work(&mut self, bench: &Bench) -> Result<()> {
        let drive = self.workload.drive();
        let answer = self.harness.ask(if drive == Drive::Steps { "work" } else { "idle" })?;
        let port = answer.get(2).context("the server named no port");
        match drive {
            Drive::Steps => {}
            Drive::Wrk => {
                let mut wrk = Command::new("wrk");
                wrk.args(["-t1", "-c4", "-d1000m", &format!("http://127.0.0.1:{}/", port?)]);
                self.wrk = Some(Process::start(wrk.stdout(Stdio::null()))?);
            }
            Drive::Load(protocol) => {
                let mut java = self.workload.java(bench)?;
                java.args(["Harness", "Load", protocol, &port?.to_string()]);
                self.load = Some(Harness::start(java)?);
            }
        }
        Ok(())
    }

    /// Returns the workload's counters.
    pub fn idle(&mut self) -> Result<Vec<u64>> {
        (self.wrk, self.load) = (None, None);
        Ok(self.harness.ask("idle")?.split_off(2))
    }

    /// From the end of the present step, to the end of the one that runs `length` later.
    pub fn measure(&mut self, length: Duration) -> Result<Period> {
        let drive = self.workload.drive();
        let command = if drive == Drive::Steps { "work" } else { "idle" };
        let harness = self.load.as_mut().unwrap_or(&mut self.harness);
        let before = harness.ask(command)?;
        sleep(length);
        let after = harness.ask(command)?;
        let growth: Vec<_> = after.iter().zip(&before).map(|(to, from)| to - from).collect();
        let (length_ns, steps, counters) = (growth[0], growth[1], growth[2..].to_vec());
        Ok(match drive {
            Drive::Steps => Period { length_ns, steps, counters, ..Period::default() },
            Drive::Wrk => Period::of_requests(length_ns, counters[1..].to_vec()),
            Drive::Load(_) => Period::of_requests(length_ns, counters),
        })
    }
}
