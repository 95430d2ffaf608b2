//! What a cgroup's CPU quota took from a JVM.

use serde::{Deserialize, Serialize};

use super::model::JvmId;

/// For the time since the JVM's previous one, which is about a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Throttled {
    pub jvm: JvmId,
    pub end_ns: u64,
    /// The quota's periods in which the cgroup ran, and those in which it ran out.
    pub periods: u64,
    pub throttled_periods: u64,
    /// Summed over the CPUs.
    pub throttled_ns: u64,
}

impl Throttled {
    pub(crate) fn followed_by(&self, next: &Self) -> Self {
        Self {
            periods: self.periods.saturating_add(next.periods),
            throttled_periods: self.throttled_periods.saturating_add(next.throttled_periods),
            throttled_ns: self.throttled_ns.saturating_add(next.throttled_ns),
            ..*next
        }
    }
}
