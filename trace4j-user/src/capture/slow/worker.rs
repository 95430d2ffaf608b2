//! What the loader knows of one thread's work.

use std::collections::VecDeque;
use std::rc::Rc;

pub use trace4j_ebpf::work::{CALL, PROBE};
use trace4j_ebpf::work::{Mark, RETURN_WATCHES};

use super::loop_model::LoopModel;
use super::{Follow, Part, StackSnapshot, WatchableFrame};
use crate::capture::kernel::Breakpoints;

const RECENT_SAMPLES: usize = 8;

/// One long sleep does not make a thread one that mostly sleeps.
const LEAST_LIFE_NS: u64 = 500_000_000;

pub struct Armed {
    pub breakpoints: Breakpoints,
    pub frame: WatchableFrame,
    pub return_pc: u64,
}

/// The kernel's counts as they were when last charged to the budget.
#[derive(Clone, Copy, Default)]
pub struct Charged {
    pub program_ns: u64,
    pub traps: u32,
    pub switches: u64,
    pub missed: u32,
    pub skipped_switches: u64,
}

#[derive(Default)]
pub struct Worker {
    pub tid: u32,
    pub index: u32,
    /// When the thread was added to the kernel's table.
    pub added_ns: u64,
    /// The thread started while its JVM was traced.
    pub is_new: bool,
    pub loop_model: LoopModel,
    /// The thread's time totals when its stack was first seen.
    pub first_totals: Option<Mark>,
    pub latest: Option<(u64, Rc<StackSnapshot>)>,
    pub samples: VecDeque<(u64, Part)>,
    pub follow: Option<Follow>,
    pub watches: [Option<Armed>; RETURN_WATCHES],
    /// The end of the last slow call whose exit was not seen.
    pub listed_until_ns: u64,
    pub next_poll_ns: u64,
    pub next_probe_ns: u64,
    pub failed_probes: u32,
    /// The depth and the key of the loop's frame as the kernel has it, and since when at that
    /// depth.
    pub loop_frame: Option<(usize, (u64, u32, u32))>,
    pub loop_since_ns: u64,
    pub idle_places: usize,
    pub charged: Charged,
}

impl Worker {
    pub fn registers(&self) -> usize {
        self.watches.iter().flatten().count()
    }

    /// The share of its time that the thread sleeps: over its life, or since it was first seen if
    /// that is higher, since it may have had a busy start.
    pub fn asleep_share(&self, thread_start_ns: u64, totals: Mark) -> f64 {
        let since = |from: Mark, least_ns: u64| {
            let passed_ns = totals.time_ns.saturating_sub(from.time_ns).max(least_ns);
            totals.asleep_ns.saturating_sub(from.asleep_ns) as f64 / passed_ns as f64
        };
        let began = Mark { time_ns: thread_start_ns, ..Mark::default() };
        // Even a short observation counts: a trial corrects a wrong "idle", but a slow call that
        // was wrongly written cannot be taken back.
        since(began, LEAST_LIFE_NS).max(self.first_totals.map_or(0.0, |first| since(first, 1)))
    }

    pub fn note_sample(&mut self, time_ns: u64, sample: Part) {
        self.samples.truncate(RECENT_SAMPLES - 1);
        self.samples.push_front((time_ns, sample));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_poller_with_a_busy_start_mostly_sleeps_from_its_first_pause() {
        let mark = |ms: u64, asleep_ms: u64| Mark {
            time_ns: ms * 1_000_000,
            asleep_ns: asleep_ms * 1_000_000,
            runnable_ns: 0,
        };
        let worker = Worker { first_totals: Some(mark(1_500, 300)), ..Worker::default() };
        assert_eq!(worker.asleep_share(0, mark(1_532, 330)), 30.0 / 32.0);
        assert_eq!(worker.asleep_share(0, mark(2_000, 330)), 330.0 / 2_000.0);
    }
}
