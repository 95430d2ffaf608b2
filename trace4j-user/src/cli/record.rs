//! `trace4j record`

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::output::is_standard_output;
use crate::analysis::phases::read_method_names;
use crate::attach::{PodSelector, Selector, Targets, create_private};
use crate::capture::{self, ContextKeys, Next, Options, Output, Status};
use crate::text::{self, say};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("targets").required(true).args(["pids", "all", "command"]))]
pub struct Args {
    /// The recording to write
    #[arg(short, long, value_name = "FILE", default_value = "trace4j.t4j")]
    output: PathBuf,
    /// Stop after this long [default: when the JVMs end, or at Ctrl-C]
    #[arg(short, long, value_name = "TIME", value_parser = text::parse_duration)]
    duration: Option<Duration>,
    /// Trace running JVMs
    #[arg(short, long = "pid", value_name = "PID", num_args = 1.., value_delimiter = ',')]
    pids: Vec<u32>,
    /// Trace every JVM on the host, and those that start later
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    context: ContextKeys,
    /// Time the phases that `phases --json` printed, or those of a recording
    #[arg(long, value_name = "FILE")]
    phases: Option<PathBuf>,
    #[command(flatten)]
    selector: Selector,
    #[command(flatten)]
    pods: PodSelector,
    /// Run a command, and trace every JVM that it starts
    #[arg(last = true, value_name = "COMMAND", help_heading = "Arguments")]
    command: Vec<OsString>,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    if let Some(phases) = &args.phases {
        args.options.methods.extend(read_method_names(phases)?);
    }
    ensure!(args.duration != Some(Duration::ZERO), "the duration must be above 0");
    ensure!(!is_standard_output(&args.output), "a recording is read twice, so it needs a file");
    ensure!(
        args.all || args.selector == Selector::default() && args.pods == PodSelector::default(),
        "JVMs can be selected only with --all"
    );
    let launches = !args.command.is_empty();
    let targets = match (args.all, launches) {
        (true, _) => Targets::All(args.selector),
        (_, true) => Targets::Command(args.command),
        _ => Targets::Pids(args.pids),
    };
    // Opening a pipe waits for its reader, and once tracing has begun no signal would end that.
    let is_pipe = args.output.metadata().is_ok_and(|it| it.file_type().is_fifo());
    let pipe = is_pipe.then(|| {
        say(&format!("waiting for a reader of the pipe {}", args.output.display()));
        create(&args.output)
    });
    let (pipe, progress) = (pipe.transpose()?, progress(launches));
    let mut output =
        OneFile { path: args.output, pipe, progress, has_flushed: false, overhead: None };
    let outcome = capture::record_with(
        (&args.options, &args.context),
        (targets, args.pods),
        args.duration,
        &mut output,
    );
    output.progress.finish_and_clear();
    let outcome = outcome?;
    let path = output.path.display();
    if outcome.jvms_traced == 0 {
        say(&format!("no JVM was seen, so {path} holds nothing"));
    } else {
        let (summary, size) = (
            summary(&outcome.status, output.overhead),
            text::bytes(outcome.status.file_bytes as f64),
        );
        say(&format!("{summary}; wrote {size}. Next: trace4j report {path}"));
    }
    // As a shell reports it.
    let code = outcome
        .command_status
        .and_then(|status| status.code().or(status.signal().map(|n| 128 + n)));
    Ok(code.map_or(ExitCode::SUCCESS, |code| ExitCode::from(code as u8)))
}

/// Draws only on a terminal.
fn progress(shares_terminal: bool) -> ProgressBar {
    let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr());
    let template = if shares_terminal { "trace4j: {msg}" } else { "trace4j: {msg}; Ctrl-C stops" };
    bar.with_style(ProgressStyle::with_template(template).expect("the templates are valid"))
}

/// `overhead` is the whole one, after start-up.
fn summary(status: &Status, overhead: Option<f64>) -> String {
    let count = |count: u64| text::count(count as f64);
    let lost =
        if status.lost == 0 { String::new() } else { format!(", {} losses", count(status.lost)) };
    let overhead = match overhead {
        Some(share) => format!("{} overhead after start-up", text::percent(share)),
        None => format!("{} overhead in probes", text::percent(status.overhead)),
    };
    format!(
        "{}: {} invocations, {} samples{lost}, {overhead}",
        text::duration(status.elapsed.as_nanos() as f64),
        count(status.invocations),
        count(status.samples),
    )
}

fn create(path: &Path) -> Result<File> {
    create_private(path).with_context(|| format!("cannot create {}", path.display()))
}

struct OneFile {
    path: PathBuf,
    pipe: Option<File>,
    progress: ProgressBar,
    has_flushed: bool,
    overhead: Option<f64>,
}

impl Output for OneFile {
    fn open(&mut self) -> Result<File> {
        self.pipe.take().map_or_else(|| create(&self.path), Ok)
    }

    fn flushed(&mut self, status: &Status) -> Next {
        self.has_flushed = true;
        let jvms = if status.jvms == 1 { "1 JVM".into() } else { format!("{} JVMs", status.jvms) };
        self.progress.set_message(format!("{jvms}, {}", summary(status, self.overhead)));
        Next::Continue
    }

    fn note_overhead(&mut self, share: f64) {
        self.overhead = Some(share);
    }

    fn closed(&mut self, outcome: io::Result<()>) -> Result<()> {
        self.progress.finish_and_clear();
        let path = self.path.display();
        let rest = if self.has_flushed { " (what it holds so far can be read)" } else { "" };
        outcome.with_context(|| format!("cannot write {path}{rest}"))
    }

    fn note(&mut self, text: &str) {
        self.progress.suspend(|| say(text));
    }
}
