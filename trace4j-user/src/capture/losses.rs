//! Everything that can be lost or dropped, in the words that follow its count in a report.

use std::collections::BTreeMap;

use trace4j_ebpf::window::Dropped;

pub(crate) use crate::recording::{COMPILATIONS_UNREAD, WORK_NOT_FOLLOWED};

pub const RING_FULL: &str = "records for which the kernel's ring had no room";
pub const AGENT_BEHIND: &str = "messages that the agent dropped because the loader fell behind";
pub const UNNAMED_FRAMES: &str = "frames whose code or class was gone before it could be named";
pub const PATH_LOST: &str = "timed calls whose call path was lost";
pub const CALLEE_UNKNOWN: &str = "calls whose callee could not be proven";
pub const EXIT_NOT_SEEN: &str = "calls whose exit was not seen (deoptimised, or left another way)";
pub const TRAPS_MISSED: &str = "calls in windows where the kernel skipped a trap";
pub const SWITCHES_SKIPPED: &str = "context switches that the kernel did not show";
pub const WAKINGS_UNSEEN: &str = "slow calls in which the kernel refused to show who ends a wait";
pub const COUNTERS_UNREAD: &str = "calls whose counters could not be read";
pub const ARMING_FAILED: &str = "windows that could not be armed (no debug register or descriptor)";
pub const THREADS_UNWATCHED: &str = "threads for which the kernel's table had no room";
pub const THREADS_PASSED_OVER: &str = "short threads that were left unwatched to hold the budget";
pub const POLLS_PUT_OFF: &str =
    "polls for new threads and classes that were put off to hold the budget";
pub const TOO_MANY_TARGETS: &str = "methods that match --method but are past its limit of 4096";
pub const CLASSES_UNSEARCHED: &str = "classes that were not searched, as --method was at its limit";
pub const EVENTS_OVER_BUDGET: &str = "samples of the event left out to hold the budget";
pub const SAMPLES_REPEATED: &str =
    "samples of deep stacks that are copies, standing for ones skipped to hold the budget";
pub const SAMPLES_THINNED: &str = "samples that are copies, standing for ones skipped as too many CPUs were busy to name them all";
pub const IMPOSSIBLE_PAUSES: &str = "GC pauses that overlap, come too fast or end in the future";
pub const THREADS_WITHOUT_SLOW_CALLS: &str = "threads past the 16,384 whose slow calls are caught";
pub const VIRTUAL_THREADS_WITHOUT_ROOM: &str =
    "virtual threads past the 65,536 that are timed at once";
pub const VIRTUAL_LOOPS: &str = "virtual threads that were taken for loops, and timed no further";
pub const VIRTUAL_WAITS_WITHOUT_STACK: &str =
    "waits of slow virtual threads whose stack was left out, for the budget or for room";
pub const TASKS_OVER_BUDGET: &str = "slow calls on virtual threads left out to hold the budget";
pub const PARKED_LEFT_OUT: &str =
    "virtual threads parked at the end of a file for which there was no time or room";
pub const ROLL_CALLS_UNANSWERED: &str =
    "ends of files at which the agent did not say in time which virtual threads were parked";
pub const NOT_PAIRED: &str =
    "calls that left their carrier, and could not be followed to their end";
pub const IMPOSSIBLE_TASKS: &str = "slow calls on virtual threads with impossible times";
pub const REQUESTS_UNREAD: &str =
    "slow calls whose request could not be read, as the collector was moving objects";
pub const REQUESTS_MIXED: &str =
    "slow calls that were not seen to be mostly one request, and so have none";
pub const AFTER_WINDOW: &str = "calls that were read too late for their window";

type Count = fn(&Dropped) -> u32;

#[derive(Default)]
pub struct Losses(BTreeMap<&'static str, u64>);

impl Losses {
    pub fn add(&mut self, reason: &'static str, count: u64) {
        if count != 0 {
            *self.0.entry(reason).or_default() += count;
        }
    }

    /// Counts what a window has dropped since `before`. Returns how many of those were calls.
    pub fn add_dropped(&mut self, now: &Dropped, before: &Dropped) -> u32 {
        let reasons: [(_, Count); 8] = [
            (EXIT_NOT_SEEN, |d| d.exit_not_seen),
            ("interpreted calls whose frame the JVM may have replaced", |d| d.frame_replaced),
            ("calls in progress when their window's traps were spent", |d| d.traps_spent),
            ("calls nested too deep in their window", |d| d.nested_too_deep),
            (CALLEE_UNKNOWN, |d| d.callee_unknown),
            ("calls at a stack height whose exit was not watched", |d| d.exit_not_watched),
            ("calls on a carrier that was not yet known as one", |d| d.on_virtual_thread),
            ("calls in which the kernel did not show a context switch", |d| d.switch_skipped),
        ];
        let mut calls = 0;
        for (reason, count) in reasons {
            let count = count(now).saturating_sub(count(before));
            self.add(reason, count.into());
            calls += count;
        }
        let waits = now.waits_over_budget.saturating_sub(before.waits_over_budget);
        self.add("waits whose stack was left out to hold the budget", waits.into());
        calls
    }

    pub fn take(&mut self) -> BTreeMap<&'static str, u64> {
        std::mem::take(&mut self.0)
    }
}
