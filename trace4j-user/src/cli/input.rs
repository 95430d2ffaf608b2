//! The arguments that all reading commands share.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::page::quoted;
use crate::analysis::{Filter, Metric, Moment, View};
use crate::recording::Trace;
use crate::text::say;

#[derive(clap::Args)]
pub struct Input {
    /// Recordings, or folders of them, read as one
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,

    #[command(flatten)]
    pub filters: Filters,
}

impl Input {
    pub fn load(&self) -> Result<View> {
        self.filters.load(&self.files)
    }

    /// The files and what narrows them, as they go in a command that is suggested for one method.
    pub fn as_typed(&self) -> String {
        let files = match &self.files[..] {
            [one] => quoted(&one.to_string_lossy()),
            _ => "FILE...".into(),
        };
        let Filters { jvms, threads, from, to, .. } = &self.filters;
        let jvms = jvms.iter().map(|jvm| format!(" --jvm={}", quoted(jvm)));
        let threads = threads.iter().map(|thread| format!(" --thread={}", quoted(thread)));
        let times = [from.map(|it| format!(" --from {it}")), to.map(|it| format!(" --to {it}"))];
        files + &jvms.chain(threads).chain(times.into_iter().flatten()).collect::<String>()
    }
}

#[derive(clap::Args)]
pub struct Filters {
    /// Only this JVM: a pid, main class, service, container or host; * matches anything
    #[arg(long = "jvm", value_name = "JVM", help_heading = "Filters")]
    pub jvms: Vec<String>,

    /// Only this thread: a name or an id; * matches anything
    #[arg(long = "thread", value_name = "THREAD", help_heading = "Filters")]
    pub threads: Vec<String>,

    /// Only the calls of this method, and the samples inside it; * matches anything
    #[arg(long = "method", value_name = "METHOD", help_heading = "Filters")]
    pub methods: Vec<String>,

    /// Only from this time: 10s after the start, or 2026-03-01T14:30:00Z
    #[arg(long, value_name = "TIME", help_heading = "Filters")]
    pub from: Option<Moment>,

    /// Only up to this time
    #[arg(long, value_name = "TIME", help_heading = "Filters")]
    pub to: Option<Moment>,
}

impl Filters {
    /// Opens recordings, and says on standard error what is wrong with them.
    pub fn load(&self, files: &[impl AsRef<Path>]) -> Result<View> {
        let trace = Trace::open(files)?;
        for warning in &trace.warnings {
            say(&format!("warning: {warning}"));
        }
        let (jvms, threads) = (self.jvms.clone(), self.threads.clone());
        let (methods, from, to) = (self.methods.clone(), self.from, self.to);
        View::new(trace, Filter { jvms, threads, methods, from, to })
    }
}

#[derive(clap::Args)]
pub struct MetricChoice {
    /// What to measure and rank by: wall, cpu, off-cpu, alloc, or a recorded counter
    #[arg(long, default_value = "wall")]
    pub metric: String,
}

impl MetricChoice {
    pub fn resolve(&self, view: &View) -> Result<Metric> {
        Metric::parse(&self.metric, &view.trace)
    }
}
