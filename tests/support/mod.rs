//! What the topics share: finding JDKs, running programs, recording them, and reading the result.

mod java;
mod jdk;
mod namespace;
mod process;
mod recorder;
mod recording;
mod statistics;
mod suite;
mod truth;

pub use java::{Java, compile, java_sources};
pub use jdk::{Jdk, Jdks};
pub use namespace::PidNamespace;
pub use process::{Finished, Running, monotonic_ns, run, trace4j, trace4j_path, wait_until};
pub use recorder::{Recorder, Session, Start};
pub use recording::{Call, Caller, FoldedStack, Recording};
pub use statistics::{ensure_close, ensure_share, median, weighted_quantile};
pub use suite::{Suite, require_file, require_kernel, require_program, require_root, skip};
pub use truth::{LoggedCall, read_call_log};
