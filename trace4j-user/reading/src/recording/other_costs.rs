//! What tracing costs beside its probes.

use serde::{Deserialize, Serialize};

use super::model::{Jvm, JvmId, Overhead};

/// For this long after a JVM is found, its budget limits only the probes. The loader meets all the
/// JVM's threads, classes and code in that time.
pub const START_UP_NS: u64 = 10_000_000_000;

/// The reason of a loss.
pub const COMPILATIONS_UNREAD: &str = "compilations that were left unread to hold the budget";

impl Overhead {
    #[doc(hidden)]
    pub fn is_in_start_up(&self, jvm: &Jvm) -> bool {
        self.end_ns.saturating_sub(self.interval_ns).saturating_sub(jvm.attached_ns) < START_UP_NS
    }
}

/// Goes with the [`Overhead`] of the same JVM and `end_ns`.
///
/// The loader and the tracepoints serve all JVMs, which share that time by their
/// [`basis_ns`](super::Overhead::basis_ns).
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OtherCosts {
    pub jvm: JvmId,
    pub end_ns: u64,
    pub loader_ns: u64,
    pub tracepoints_ns: u64,
    pub agent_ns: u64,
}

impl OtherCosts {
    pub fn sum_ns(&self) -> u64 {
        self.loader_ns.saturating_add(self.tracepoints_ns).saturating_add(self.agent_ns)
    }
}
