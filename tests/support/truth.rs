//! The ground truth: what a program wrote through `CallLog`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

/// One call, as the program itself saw it.
#[derive(Clone, Copy, Debug)]
pub struct LoggedCall {
    /// Each program says what its kinds and values mean.
    pub kind: u64,
    pub start_ns: u64,
    pub end_ns: u64,
    pub value: u64,
}

impl LoggedCall {
    pub fn duration_ns(&self) -> u64 {
        self.end_ns - self.start_ns
    }
}

/// In order of their start.
pub fn read_call_log(path: &Path) -> Result<Vec<LoggedCall>> {
    let bytes = fs::read(path).context("the program wrote no call log")?;
    let words: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let to_call =
        |&[kind, start_ns, end_ns, value]: &[u64; 4]| LoggedCall { kind, start_ns, end_ns, value };
    let mut calls: Vec<_> = words.as_chunks().0.iter().map(to_call).collect();
    calls.sort_by_key(|call| call.start_ns);
    Ok(calls)
}
