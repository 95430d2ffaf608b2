//! Captures samples and invocations from running JVMs, and writes them to a recording.

mod aim;
mod calls;
mod context_keys;
mod headway;
mod host;
mod kernel;
mod ledger;
mod losses;
mod options;
mod pause;
mod remounts;
mod requests;
mod schedule;
mod session;
mod shared;
mod shared_costs;
mod sink;
mod slow;
mod start;
mod thinning;
mod threads;
mod timer;
mod traced;
mod window;
mod without;

use std::fs::File;
use std::io;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;
pub(crate) use context_keys::ContextKeys;
pub(crate) use host::host_name;
pub use kernel::ProbeCosts;
pub(crate) use kernel::features;
use nix::time::{ClockId, clock_gettime};
pub use options::Options;

use crate::attach::{PodSelector, Targets};

/// Where the recording goes: one file, or a series of them. Nothing slow belongs in these calls.
pub trait Output {
    /// The first file, and each next one.
    fn open(&mut self) -> Result<File>;

    /// Called once a second.
    fn flushed(&mut self, status: &Status) -> Next;

    /// Called before [`Output::flushed`] and at the end, with the whole overhead since the JVMs'
    /// start-up. [`Status::overhead`] is the probes' alone.
    #[doc(hidden)]
    fn note_overhead(&mut self, _share: f64) {}

    /// The file is finished, or a write to it failed. `Ok` lets the recording go on in a new one.
    fn closed(&mut self, outcome: io::Result<()>) -> Result<()>;

    /// Something that the user should know at once. It is in the recording too.
    fn note(&mut self, text: &str) {
        crate::text::say(text);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Continue,
    Rotate,
    Stop,
}

/// Counts are for the whole run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    pub elapsed: Duration,
    pub file_bytes: u64,
    /// The JVMs being traced now.
    pub jvms: usize,
    pub samples: u64,
    pub invocations: u64,
    pub lost: u64,
    /// The share of the JVMs' CPU time that probes took, each counted as at least one core.
    pub overhead: f64,
}

pub struct Outcome {
    pub status: Status,
    pub jvms_traced: usize,
    /// The exit status of the command, if one was launched.
    pub command_status: Option<ExitStatus>,
}

/// Records until the targets end, `duration` passes, or SIGINT, SIGTERM or SIGHUP arrives. A
/// launched command is waited for even if the recording ends, or fails, before it does.
pub fn record(
    options: &Options,
    targets: Targets,
    duration: Option<Duration>,
    output: &mut dyn Output,
) -> Result<Outcome> {
    let (context, pods) = Default::default();
    record_with((options, &context), (targets, pods), duration, output)
}

/// `pods` narrows [`Targets::All`].
pub(crate) fn record_with(
    (options, context): (&Options, &ContextKeys),
    (targets, pods): (Targets, PodSelector),
    duration: Option<Duration>,
    output: &mut dyn Output,
) -> Result<Outcome> {
    options.validate()?;
    let context_keys = context.checked()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome =
        runtime.block_on(start::run((options, context_keys), (targets, pods), duration, output));
    // A handshake with a hung JVM may still be waiting on its own thread.
    runtime.shutdown_background();
    outcome
}

/// Loads the programs, and fires a breakpoint and the clock on the calling thread.
pub fn self_check() -> Result<ProbeCosts> {
    kernel::Kernel::load(&[], None)?.0.calibrate()
}

fn clock_ns(clock: ClockId) -> Option<u64> {
    Some(Duration::from(clock_gettime(clock).ok()?).as_nanos() as u64)
}

fn now_ns() -> u64 {
    clock_ns(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock")
}

fn own_cpu_ns() -> u64 {
    clock_ns(ClockId::CLOCK_PROCESS_CPUTIME_ID).expect("Linux has a CPU clock")
}

pub(crate) fn thread_cpu_ns() -> u64 {
    clock_ns(ClockId::CLOCK_THREAD_CPUTIME_ID).expect("Linux has a CPU clock")
}
