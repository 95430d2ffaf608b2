//! The programs in `xtask/bench`, and how each is run.

use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use super::Bench;
use crate::{host, jdk};

const JAVAC_INPUT: [&str; 4] =
    ["demo/Shop.java", "bench/Harness.java", "bench/Javac.java", "bench/Workload.java"];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Workload {
    H2,
    Rhino,
    Javac,
    Lucene,
    Sablecc,
    Tomcat,
    Spring,
    Kafka,
    /// At half the rate that saturates it, as are the next two
    TomcatHalf,
    SpringHalf,
    KafkaHalf,
    /// A stress case, as are the next three
    Ring,
    NewThreads,
    ManyClasses,
    Churn,
    #[value(skip)]
    Gaps,
    #[value(skip)]
    Stalls,
}

/// What keeps a workload busy.
#[derive(Clone, Copy, PartialEq)]
pub enum Drive {
    /// The harness, which repeats its step.
    Steps,
    Wrk,
    /// `Load.java` with this protocol.
    Load(&'static str),
}

impl Workload {
    pub fn class(self) -> &'static str {
        match self {
            Self::H2 => "H2",
            Self::Rhino => "Rhino",
            Self::Javac => "Javac",
            Self::Lucene => "Lucene",
            Self::Sablecc => "SableCc",
            Self::Tomcat | Self::TomcatHalf => "Tomcat",
            Self::Spring | Self::SpringHalf => "Spring",
            Self::Kafka | Self::KafkaHalf => "Kafka",
            Self::Ring => "Ring",
            Self::NewThreads => "NewThreads",
            Self::ManyClasses => "ManyClasses",
            Self::Churn => "Churn",
            Self::Gaps => "Gaps",
            Self::Stalls => "Stalls",
        }
    }

    pub fn title(self) -> String {
        format!("{}{}", self.class(), if self.is_paced() { ", half load" } else { "" })
    }

    /// What a user would name: called all the time, and compiled out of line.
    pub fn hot_method(self) -> &'static str {
        match self {
            Self::H2 => "org.h2.expression.condition.Comparison.getValue",
            Self::Rhino => "org.mozilla.javascript.IdScriptableObject.get",
            Self::Javac => "com.sun.tools.javac.comp.Attr.attribTree",
            Self::Lucene => "org.apache.lucene.search.BooleanWeight.scorerSupplier",
            Self::Sablecc => "java.util.TreeMap.put",
            Self::Tomcat | Self::TomcatHalf | Self::Spring | Self::SpringHalf => {
                "org.apache.catalina.connector.CoyoteAdapter.service"
            }
            Self::Kafka | Self::KafkaHalf => "kafka.server.KafkaApis.handleProduceRequest",
            Self::Ring | Self::NewThreads => "Spin.work",
            Self::ManyClasses | Self::Churn => "Plugin*.applyAsLong",
            Self::Gaps => "Gaps.watch",
            Self::Stalls => "Stalls.serve",
        }
    }

    pub fn drive(self) -> Drive {
        match self {
            Self::Tomcat => Drive::Wrk,
            Self::TomcatHalf | Self::Spring | Self::SpringHalf => Drive::Load("http"),
            Self::Kafka | Self::KafkaHalf => Drive::Load("kafka"),
            _ => Drive::Steps,
        }
    }

    /// Its rate is fixed, so only its latency can change.
    pub fn is_paced(self) -> bool {
        matches!(self, Self::TomcatHalf | Self::SpringHalf | Self::KafkaHalf)
    }

    pub fn is_stress(self) -> bool {
        matches!(self, Self::Ring | Self::NewThreads | Self::ManyClasses | Self::Churn)
    }

    /// Resuming a recording has a cost of its own. On a server, which leaves no core idle, that
    /// doubles the slowdown of 40 ms periods.
    pub fn period_ms(self) -> u32 {
        if self.drive() == Drive::Steps { 40 } else { 300 }
    }

    /// As a share of `--seconds`.
    pub fn warm_up(self) -> f64 {
        match self {
            Self::Spring | Self::SpringHalf | Self::Kafka | Self::KafkaHalf => 1.0,
            Self::Javac | Self::TomcatHalf => 0.4,
            Self::H2 | Self::Lucene | Self::Tomcat => 0.2,
            Self::Rhino | Self::Sablecc => 0.1,
            _ => 0.04,
        }
    }

    /// The command that starts it. It ends when its standard input does.
    pub fn command(self, bench: &Bench, flags: &[String]) -> Result<Command> {
        let mut java = self.java(bench)?;
        java.args(flags);
        if bench.jdk.version >= 21 {
            java.arg("-XX:+EnableDynamicAgentLoading");
        }
        if matches!(self, Self::Gaps | Self::Ring | Self::NewThreads) {
            let out_of_line = format!("-XX:CompileCommand=dontinline,{}", self.hot_method());
            java.args(["-XX:CompileCommand=quiet", &out_of_line]);
        }
        java.args(["Harness", self.class()]);
        if self == Self::Javac {
            java.args(JAVAC_INPUT.map(|file| host::workspace().join("xtask").join(file)));
        } else if self == Self::Sablecc {
            java.args(&bench.sablecc_grammar);
        }
        Ok(java)
    }

    /// With its libraries, and with no class to run yet.
    pub fn java(self, bench: &Bench) -> Result<Command> {
        let libraries = match self {
            Self::Lucene => jdk::maven_class_path(bench.sh, &["lucene"])?,
            Self::Spring | Self::SpringHalf => jdk::maven_class_path(bench.sh, &["spring"])?,
            Self::Kafka | Self::KafkaHalf => jdk::maven_class_path(bench.sh, &["kafka"])?,
            _ => jdk::debian_class_path(),
        };
        let class_path = format!("{}:{libraries}", bench.path("classes").display());
        let mut java = Command::new(bench.jdk.tool("java"));
        // A heap that resizes would change the speed from one period to the next.
        java.args(["-Xms512m", "-Xmx512m", "-cp", &class_path]).current_dir(bench.scratch.path());
        Ok(java)
    }
}
