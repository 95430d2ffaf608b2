//! A JVM that runs one of the workloads in `xtask/bench`, and measures periods of it.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::Bench;
use super::process::{Process, monotonic_ns};
use crate::{host, jdk};

const JAVAC_INPUT: [&str; 4] =
    ["demo/Shop.java", "bench/Harness.java", "bench/Javac.java", "bench/Workload.java"];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Workload {
    H2,
    Rhino,
    Javac,
    Tomcat,
    Sablecc,
    #[value(skip)]
    Gaps,
}

impl Workload {
    /// Its title, and its class in `xtask/bench`.
    pub fn class(self) -> &'static str {
        match self {
            Self::H2 => "H2",
            Self::Rhino => "Rhino",
            Self::Javac => "Javac",
            Self::Tomcat => "Tomcat",
            Self::Sablecc => "SableCc",
            Self::Gaps => "Gaps",
        }
    }

    /// What a user would name: called all the time, and compiled out of line.
    pub fn hot_method(self) -> &'static str {
        match self {
            Self::H2 => "org.h2.expression.condition.Comparison.getValue",
            Self::Rhino => "org.mozilla.javascript.IdScriptableObject.get",
            Self::Javac => "com.sun.tools.javac.comp.Attr.attribTree",
            Self::Tomcat => "org.apache.catalina.connector.CoyoteAdapter.service",
            Self::Sablecc => "java.util.TreeMap.put",
            Self::Gaps => "Gaps.watch",
        }
    }

    /// The command that starts it. It ends when its standard input does.
    pub fn command(self, bench: &Bench, flags: &[String]) -> Command {
        let class_path =
            format!("{}:{}", bench.path("classes").display(), jdk::debian_class_path());
        let mut java = Command::new(bench.jdk.tool("java"));
        // A heap that resizes would change the speed from one period to the next.
        java.args(["-Xms512m", "-Xmx512m"]).args(flags);
        if bench.jdk.version >= 21 {
            java.arg("-XX:+EnableDynamicAgentLoading");
        }
        if self == Self::Gaps {
            java.args(["-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,Gaps::watch"]);
        }
        java.args(["-cp", &class_path, "Harness", self.class()]);
        if self == Self::Javac {
            java.args(JAVAC_INPUT.map(|file| host::workspace().join("xtask").join(file)));
        } else if self == Self::Sablecc {
            java.args(&bench.sablecc_grammar);
        }
        java.current_dir(bench.scratch.path());
        java
    }
}

/// One measured stretch of a workload.
#[derive(Clone, Debug, Default)]
pub struct Period {
    pub start_ns: u64,
    /// Steps, or requests.
    pub per_second: f64,
    pub p99_ns: Option<f64>,
    /// The growth of the workload's counters, for each nanosecond.
    pub counter_rates: Vec<f64>,
}

pub struct Jvm {
    pub workload: Workload,
    /// Keeps Tomcat busy between the measured periods.
    load: Option<Process>,
    pub process: Process,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Jvm {
    /// Idle, and ready for commands.
    pub fn start(bench: &Bench, workload: Workload) -> Result<Self> {
        let mut java = workload.command(bench, &["-XX:+AlwaysPreTouch".into()]);
        let mut process = Process::start(java.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let answers = BufReader::new(process.0.stdout.take().context("no pipe")?).lines();
        let mut jvm = Self { workload, load: None, process, answers };
        jvm.ask("idle")?;
        Ok(jvm)
    }

    /// Working, and compiled for the most part.
    pub fn warm(bench: &Bench, workload: Workload) -> Result<Self> {
        let mut jvm = Self::start(bench, workload)?;
        jvm.work()?;
        let share = match workload {
            Workload::Gaps => 0.02,
            Workload::Rhino | Workload::Sablecc => 0.1,
            Workload::H2 | Workload::Tomcat => 0.2,
            Workload::Javac => 0.4,
        };
        sleep(bench.time(share).min(Duration::from_secs(60)));
        Ok(jvm)
    }

    /// Returns the harness's clock, its steps, and the workload's counters.
    fn ask(&mut self, command: &str) -> Result<Vec<u64>> {
        let ended = || format!("{} has ended", self.workload.class());
        let input = self.process.0.stdin.as_mut().context("no pipe")?;
        input.write_all(format!("{command}\n").as_bytes()).with_context(ended)?;
        // The JVM and the peers write here too.
        let numbers = |line: String| line.split_whitespace().map(|it| it.parse().ok()).collect();
        let mut answers = self.answers.by_ref().map_while(Result::ok).filter_map(numbers);
        answers.find(|numbers: &Vec<u64>| numbers.len() >= 2).with_context(ended)
    }

    pub fn work(&mut self) -> Result<()> {
        if self.workload == Workload::Tomcat {
            self.load =
                Some(Process::start(self.wrk(Duration::from_secs(3600))?.stdout(Stdio::null()))?);
        } else {
            self.ask("work")?;
        }
        Ok(())
    }

    pub fn idle(&mut self) -> Result<()> {
        self.load = None;
        self.ask("idle").map(drop)
    }

    pub fn measure(&mut self, length: Duration) -> Result<Period> {
        if self.workload == Workload::Tomcat {
            self.idle()?;
            let start_ns = monotonic_ns();
            let output = self.wrk(length)?.arg("--latency").output()?;
            self.work()?;
            let text = String::from_utf8_lossy(&output.stdout);
            let (per_second, p99_ns) =
                parse_wrk(&text).with_context(|| format!("wrk said: {text}"))?;
            return Ok(Period { start_ns, per_second, p99_ns: Some(p99_ns), ..Period::default() });
        }
        let before = self.ask("work")?;
        sleep(length);
        let after = self.ask("work")?;
        let growth: Vec<_> =
            after.iter().zip(&before).map(|(to, from)| (to - from) as f64).collect();
        ensure!(growth[1] > 0.0, "{} made no step: use a longer --period", self.workload.class());
        Ok(Period {
            start_ns: before[0],
            per_second: growth[1] / growth[0] * 1e9,
            p99_ns: None,
            counter_rates: growth[2..].iter().map(|count| count / growth[0]).collect(),
        })
    }

    fn wrk(&mut self, length: Duration) -> Result<Command> {
        let port = *self.ask("idle")?.get(2).context("Tomcat named no port")?;
        let mut wrk = Command::new("wrk");
        wrk.args(["-t1", "-c4", &format!("-d{}s", length.as_secs())]);
        wrk.arg(format!("http://127.0.0.1:{port}/"));
        Ok(wrk)
    }
}

/// Requests a second and the 99th percentile, unless a request failed.
fn parse_wrk(output: &str) -> Option<(f64, f64)> {
    let field = |name: &str| output.lines().find_map(|line| line.trim().strip_prefix(name));
    if field("Non-2xx").or(field("Socket errors")).is_some() {
        return None;
    }
    let p99 = field("99%")?.trim();
    let units = [("us", 1e3), ("ms", 1e6), ("s", 1e9)];
    let (number, unit_ns) =
        units.iter().find_map(|(unit, ns)| Some((p99.strip_suffix(unit)?, ns)))?;
    Some((field("Requests/sec:")?.trim().parse().ok()?, number.parse::<f64>().ok()? * unit_ns))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrk_figures_count_only_if_all_requests_succeeded() {
        let output = "     90%  310.00us\n     99%    1.25ms\nRequests/sec:  20123.50\n";
        assert_eq!(parse_wrk(output), Some((20123.5, 1.25e6)));
        assert_eq!(parse_wrk(&format!("{output}  Non-2xx or 3xx responses: 3\n")), None);
    }
}
