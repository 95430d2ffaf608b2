//! Catches the calls that take the threshold or longer, on every thread and with no method named.
//!
//! A thread's *task* is what its loop is doing now, such as serving one request (`Piece` on the
//! kernel's side). The kernel tracks the age of each task. The loader polls those ages, or leaves
//! that to the kernel's patrol while all tasks are young. It takes the stack of an old task, and
//! watches the return address of its outermost call that is not a loop.
//!
//! This module holds what is known of each thread, and `traced/slow` does the polling.

pub mod activity;
mod follow;
pub mod loop_model;
mod parts;
pub mod peers;
mod snapshot;
pub mod tasks;
mod throttling;
mod waits;
mod walked;
mod worker;

use bytemuck::Zeroable;
pub use follow::{Caught, Follow, Inspected, Start, StartEvidence};
pub use parts::{NamedHolder, Part, Parts};
use rustc_hash::{FxHashMap, FxHashSet};
pub use snapshot::{StackSnapshot, WatchableFrame, java_frames};
use trace4j_ebpf::walk::Walker;
pub use walked::Walked;
pub use worker::{Armed, CALL, PROBE, Worker};

use self::peers::Peers;
use self::throttling::Throttling;
use super::schedule::Account;
use crate::hotspot::Owner;
use crate::recording::SlowExit;

/// The poll interval, as a share of the threshold. It leaves time to arm a watch before a call is
/// slow.
const POLL_INTERVAL_SHARE: f64 = 0.6;

/// The shorter interval that applies for `EAGER_NS` after a slow call, to see more of the next
/// ones.
const EAGER_POLL_INTERVAL_SHARE: f64 = 0.25;
const EAGER_NS: u64 = 10_000_000_000;

pub fn usual_poll_interval_ns(threshold_ns: u64) -> u64 {
    (threshold_ns as f64 * POLL_INTERVAL_SHARE) as u64
}

/// How much a poll matters. The value is the debt, in seconds, that the loader's account may have.
#[derive(Clone, Copy)]
pub enum Urgency {
    /// The task may not be a single call.
    Guess = 1,
    /// Nothing is known of the thread yet, and there may be thousands like it.
    Survey = 15,
    /// In an incident hundreds of threads need polling at once.
    Call = 30,
}

/// The state of slow-call detection in one JVM.
pub struct SlowCalls {
    pub threshold_ns: u64,
    /// By thread.
    pub workers: FxHashMap<u32, Box<Worker>>,
    /// The same threads with the indices of their `Work`, for fast iteration.
    pub roster: Vec<(u32, u32)>,
    /// Threads with a wait that is presumed idle, and is being measured to confirm that.
    pub on_trial: FxHashSet<u32>,
    /// The budget for the loader's own CPU time.
    pub account: Account,
    pub due_ns: u64,
    pub polled_ns: u64,
    /// `due_ns` counts on the kernel to announce the tasks that grow old.
    pub needs_patrol: bool,
    pub caught_ns: Option<u64>,
    pub can_guess_early: bool,
    /// Tasks that began before this time have no known start.
    pub resumed_ns: u64,
    pub walker: Box<Walker>,
    /// Idle stacks by the height of their frame anchor, so that one walk serves a whole pool.
    pub idle_stacks: FxHashMap<u64, Walked>,
    /// The lock holders that the current poll has found.
    pub holders: FxHashMap<Owner, Option<NamedHolder>>,
    pub peers: Peers,
    pub throttling: Option<Throttling>,
    pub watches: usize,
}

impl SlowCalls {
    pub fn new(pid: u32, threshold_ns: u64, account: Account) -> Self {
        Self {
            threshold_ns,
            workers: FxHashMap::default(),
            roster: Vec::new(),
            on_trial: FxHashSet::default(),
            account,
            due_ns: 0,
            polled_ns: 0,
            needs_patrol: false,
            caught_ns: None,
            can_guess_early: true,
            resumed_ns: 0,
            walker: Box::new(Walker::zeroed()),
            idle_stacks: FxHashMap::default(),
            holders: FxHashMap::default(),
            peers: Peers::default(),
            throttling: Throttling::of(pid),
            watches: 0,
        }
    }

    /// The time between polls, and also the age from which a task is inspected.
    pub fn poll_interval_ns(&self, now_ns: u64) -> u64 {
        let is_eager = self.caught_ns.is_some_and(|caught_ns| now_ns < caught_ns + EAGER_NS)
            && self.can_guess_early
            && self.account.savings_ns(now_ns) > 0.0;
        match is_eager {
            true => (self.threshold_ns as f64 * EAGER_POLL_INTERVAL_SHARE) as u64,
            false => usual_poll_interval_ns(self.threshold_ns),
        }
    }

    /// Shifts the poll times past a pause of the benchmark.
    pub fn resume(&mut self, paused_ns: u64, now_ns: u64) {
        self.due_ns += paused_ns;
        self.polled_ns += paused_ns;
        self.resumed_ns = now_ns;
    }

    /// The call up to when it was last known to be running, with its cgroup's throttling
    /// attributed.
    pub fn caught(&self, follow: &Follow, exit: SlowExit, gone_ns: u64) -> Caught {
        let mut call = follow.caught(exit, gone_ns);
        let totals_ns =
            follow.throttled_before_ns.zip(self.throttling.as_ref().and_then(Throttling::total_ns));
        if let Some((before_ns, now_ns)) = totals_ns {
            parts::attribute_throttling(&mut call.parts, now_ns.saturating_sub(before_ns));
        }
        call
    }

    pub fn can_afford(&self, urgency: Urgency, now_ns: u64) -> bool {
        self.account.savings_ns(now_ns) > -1e9 * f64::from(urgency as u8)
    }
}
