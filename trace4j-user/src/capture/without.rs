//! Lets the benchmark switch off each cause of overhead in turn.

use anyhow::{Result, bail};

const VARIABLE: &str = "TRACE4J_WITHOUT";

#[derive(Clone, Copy, Default)]
pub struct Without {
    pub windows: bool,
    pub samples: bool,
    /// And the tracepoints.
    pub slow_calls: bool,
}

impl Without {
    pub fn from_environment() -> Result<Self> {
        let mut without = Self::default();
        for cause in std::env::var(VARIABLE).unwrap_or_default().split_terminator(',') {
            match cause {
                "windows" => without.windows = true,
                "samples" => without.samples = true,
                "slow-calls" => without.slow_calls = true,
                _ => bail!("{VARIABLE} takes windows, samples and slow-calls, not {cause}"),
            }
        }
        Ok(without)
    }
}
