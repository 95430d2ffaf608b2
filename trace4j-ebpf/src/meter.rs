//! The time that the programs on the scheduler's tracepoints take.
//!
//! Reading the clock costs as much as a short run of them, so only some runs are timed.

use bytemuck::{Pod, Zeroable};

/// A prime, so that threads that take turns do not fall into step with it.
const RUNS_PER_TIMED_RUN: u64 = 61;

/// A run that seems longer has lost its CPU to the hypervisor, which must not count many times.
const MAX_RUN_NS: u64 = 10_000;

/// One CPU's.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Meter {
    /// The estimate for all runs so far.
    pub total_ns: u64,
    runs_to_skip: u64,
    /// 0 unless this run is being timed.
    start_ns: u64,
}

impl Meter {
    /// Returns whether this run is timed, and so needs [`Meter::end_run`].
    #[inline(always)]
    pub fn begin_run(&mut self, now_ns: impl FnOnce() -> u64) -> bool {
        let is_timed = self.runs_to_skip == 0;
        if is_timed {
            self.runs_to_skip = RUNS_PER_TIMED_RUN;
            self.start_ns = now_ns();
        }
        self.runs_to_skip = self.runs_to_skip.wrapping_sub(1);
        is_timed
    }

    /// For a run whose time is charged to the budget already.
    #[inline(always)]
    pub fn leave_out_run(&mut self) {
        self.start_ns = 0;
    }

    #[inline(always)]
    pub fn end_run(&mut self, now_ns: impl FnOnce() -> u64) {
        if self.start_ns != 0 {
            let run_ns = now_ns().wrapping_sub(core::mem::take(&mut self.start_ns)).min(MAX_RUN_NS);
            self.total_ns = self.total_ns.wrapping_add(run_ns.wrapping_mul(RUNS_PER_TIMED_RUN));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `None` is a run that is left out.
    fn metered_ns(runs_ns: impl Iterator<Item = Option<u64>>) -> u64 {
        let mut meter = Meter::default();
        for run_ns in runs_ns {
            meter.begin_run(|| 1);
            if run_ns.is_none() {
                meter.leave_out_run();
            }
            meter.end_run(|| 1 + run_ns.unwrap_or(5_000));
        }
        meter.total_ns
    }

    #[test]
    fn runs_that_take_turns_all_count() {
        let turns = [Some(100), Some(500), None, Some(30)];
        assert_eq!(metered_ns(turns.into_iter().cycle().take(4 * 6_100)), 630 * 6_100);
    }

    #[test]
    fn a_stolen_cpu_adds_less_than_a_millisecond() {
        assert!(metered_ns([Some(20_000_000)].into_iter()) < 1_000_000);
    }
}
