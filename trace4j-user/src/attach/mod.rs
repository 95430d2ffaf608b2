//! Finds JVMs, launches commands, and loads the agent. `docs/attaching.md` describes how.

mod selector;

use std::ffi::OsString;
use std::process::ExitStatus;
use std::sync::Arc;

pub use selector::Selector;
use trace4j_agent::message::Message;

use crate::hotspot::{Memory, VmStructs};
use crate::recording;

/// The JVMs to trace.
#[derive(Clone, Debug)]
pub enum Targets {
    Pids(Vec<u32>),
    /// Those running now, and those that start later.
    All(Selector),
    /// Every JVM that this command starts.
    Command(Vec<OsString>),
}

/// A HotSpot JVM that is initialised far enough to be read.
pub struct JvmProcess {
    pub pid: u32,
    pub memory: Memory,
    pub vmstructs: VmStructs,
    pub labels: recording::Jvm,
}

/// For each JVM: `Skipped`, or else `Found`, any number of `Agent`, at most one `NoAgent`, `Gone`.
pub enum Event {
    Found(Arc<JvmProcess>),
    Agent {
        pid: u32,
        messages: Vec<Message>,
    },
    /// The agent was wanted, but could not be loaded or has stopped.
    NoAgent {
        pid: u32,
        reason: String,
    },
    /// A JVM that cannot be traced at all.
    Skipped {
        pid: u32,
        reason: String,
    },
    Gone {
        pid: u32,
    },
    /// Every pid is gone, or the command has exited with `status`.
    Finished {
        status: Option<ExitStatus>,
    },
}
