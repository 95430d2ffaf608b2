//! How often the loader polls a JVM's threads, its named methods and the ring.
//!
//! Each poll takes a busy host's CPU from the JVM for 0.1 to 0.5 ms, so they are rare while nothing
//! changes. While much changes, they are held to a part of the budget.

use crate::capture::aim::Named;
use crate::capture::schedule::Account;
use crate::recording::START_UP_NS;

const MS: u64 = 1_000_000;

/// The interval at first, and with `--method` while threads start or classes are unloaded.
const FAST_NS: u64 = 5 * MS;

/// For this long after classes were seen to be unloaded, more are expected to be.
const UNLOADING_NS: u64 = 10_000 * MS;

/// The intervals with `--method`. Calls are missed until a poll finds a new thread or new code,
/// unless the agent reports it. The agent does not report new classes, and only a poll can end a
/// method's turn.
const NAMED_NS: u64 = 20 * MS;
const NAMED_IDLE_NS: u64 = 50 * MS;
const TAKING_TURNS_NS: u64 = 40 * MS;

/// The intervals without `--method`. A thread gets no window until a poll has found it.
const THREADS_CHANGING_NS: u64 = 25 * MS;
const BUSY_NS: u64 = 100 * MS;
const SETTLED_NS: u64 = 250 * MS;
const IDLE_NS: u64 = 500 * MS;

const RECENT_NS: u64 = 1_000 * MS;
const SETTLING_NS: u64 = 5_000 * MS;

const PART_OF_BUDGET: f64 = 0.25;

/// What polls may take beyond that during start-up, when every thread and class is new.
const START_UP_LOAN_NS: u64 = 2_000 * MS;

/// Later they may spend this much of their earnings in advance, for a pool that starts or an
/// application that is deployed. From half of it on, new threads have to outlive a poll.
const MAX_DEBT_NS: f64 = 30e9;

pub struct Polling {
    account: Account,
    loan_left_ns: u64,
    /// Polls after which the next had to wait for the budget.
    pub put_off: u64,
    start_up_ends_ns: u64,
    pub has_agent: bool,
    /// The agent has reported a thread's name or new code since the last poll.
    pub has_changes: bool,
    pub polled_ns: u64,
    /// When the JVM was last seen to run.
    pub active_ns: u64,
    pub thread_found_ns: u64,
    fast_until_ns: u64,
    unloading_until_ns: u64,
}

impl Polling {
    pub(super) fn new(budget: f64, now_ns: u64) -> Self {
        Self {
            account: Account::new(PART_OF_BUDGET * budget, now_ns),
            loan_left_ns: START_UP_LOAN_NS,
            put_off: 0,
            start_up_ends_ns: now_ns + START_UP_NS,
            has_agent: false,
            has_changes: false,
            polled_ns: 0,
            active_ns: now_ns,
            thread_found_ns: now_ns,
            fast_until_ns: now_ns + RECENT_NS,
            // Nothing is known yet, and the first sign of unloading may be a lost name.
            unloading_until_ns: now_ns + RECENT_NS,
        }
    }

    pub(super) fn note_unloading(&mut self, time_ns: u64) {
        self.unloading_until_ns = time_ns + UNLOADING_NS;
    }

    pub(super) fn interval_ns(&self, named: Option<&Named>, now_ns: u64) -> u64 {
        let is_idle = self.active_ns + RECENT_NS < now_ns;
        let has_new_threads = now_ns < self.thread_found_ns + RECENT_NS;
        let has_settled = now_ns > self.thread_found_ns + SETTLING_NS;
        match named {
            Some(named) if named.is_behind() => 0,
            _ if now_ns < self.fast_until_ns => FAST_NS,
            Some(_) if has_new_threads || now_ns < self.unloading_until_ns => FAST_NS,
            Some(named) if has_settled && self.has_agent => {
                if named.has_sole_target() {
                    SETTLED_NS
                } else {
                    TAKING_TURNS_NS
                }
            }
            Some(_) if is_idle => NAMED_IDLE_NS,
            Some(_) => NAMED_NS,
            None if is_idle => IDLE_NS,
            None if has_new_threads => THREADS_CHANGING_NS,
            None if has_settled => SETTLED_NS,
            None => BUSY_NS,
        }
    }

    /// The earliest time at which the budget allows a poll.
    fn affordable_ns(&self, now_ns: u64) -> u64 {
        match -self.account.savings_ns(now_ns) - MAX_DEBT_NS {
            // Rounded up, so that the poll is affordable by then.
            excess_ns if excess_ns > 0.0 => now_ns + excess_ns as u64 + MS,
            _ => 0,
        }
    }

    pub(super) fn due_ns(&self, named: Option<&Named>, now_ns: u64) -> u64 {
        let interval_ns = if self.has_changes { 0 } else { self.interval_ns(named, now_ns) };
        (self.polled_ns + interval_ns).max(self.affordable_ns(now_ns))
    }

    /// Whether the kernel is to wake the loader for a sample with new code, so that it is named
    /// before it is unloaded.
    pub(super) fn wants_new_code(&self, now_ns: u64) -> bool {
        now_ns < self.unloading_until_ns && self.affordable_ns(now_ns) == 0
    }

    /// While classes unload, frames have to be named soon even if that cannot be afforded.
    pub(super) fn ring_due_ns(&self, now_ns: u64) -> u64 {
        if now_ns < self.unloading_until_ns { now_ns + BUSY_NS } else { u64::MAX }
    }

    /// Whether the agent's news call for a poll now.
    pub(super) fn wants_poll(&self, now_ns: u64) -> bool {
        self.has_changes && self.affordable_ns(now_ns) == 0
    }

    pub(super) fn is_sparing(&self, now_ns: u64) -> bool {
        self.account.savings_ns(now_ns) < -MAX_DEBT_NS / 2.0
    }

    /// Returns whether to poll now. A poll that is nearly due runs early, while the loader is awake
    /// anyway.
    pub(super) fn begin_poll_if_due(&mut self, named: Option<&Named>, now_ns: u64) -> bool {
        let is_due = now_ns >= self.polled_ns + self.interval_ns(named, now_ns) * 3 / 4;
        let should_poll = (self.has_changes || is_due) && self.affordable_ns(now_ns) == 0;
        if should_poll {
            (self.polled_ns, self.has_changes) = (now_ns, false);
        }
        should_poll
    }

    pub(super) fn end_poll(&mut self, cost_ns: u64, busy_cores: f64, now_ns: u64) {
        self.pay(cost_ns, busy_cores, now_ns);
        self.put_off += u64::from(self.affordable_ns(now_ns) != 0);
    }

    /// The cost is divided by the busy cores, since a debt must not grow when the budget shrinks.
    pub(super) fn pay(&mut self, cost_ns: u64, busy_cores: f64, now_ns: u64) {
        let lent_ns =
            if now_ns < self.start_up_ends_ns { cost_ns.min(self.loan_left_ns) } else { 0 };
        self.loan_left_ns -= lent_ns;
        self.account.spend((cost_ns - lent_ns) as f64 / busy_cores.max(1.0), now_ns);
    }

    /// Leaves out a pause of the benchmark.
    pub(super) fn resume(&mut self, paused_ns: u64, now_ns: u64) {
        self.polled_ns += paused_ns;
        self.account.spend(self.account.share() * paused_ns as f64, now_ns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The CPU time of the polls in each ten seconds, while something changes all the time.
    fn spent_under_churn_ns(poll_ns: u64) -> [u64; 10] {
        let (mut polling, mut spent_ns, mut now_ns) = (Polling::new(0.01, 0), [0; 10], 0);
        while let Some(spent_ns) = spent_ns.get_mut((now_ns / START_UP_NS) as usize) {
            assert!(polling.begin_poll_if_due(None, now_ns) || now_ns == 0);
            now_ns += poll_ns;
            *spent_ns += poll_ns;
            polling.end_poll(poll_ns, 1.0, now_ns);
            polling.has_changes = true;
            now_ns = polling.due_ns(None, now_ns).max(now_ns);
        }
        assert!(polling.is_sparing(now_ns) && !polling.is_sparing(now_ns + 2 * START_UP_NS));
        spent_ns
    }

    #[test]
    fn endless_churn_takes_the_loan_and_then_a_quarter_of_the_budget() {
        for poll_ns in [MS / 10, 5 * MS] {
            let [first_ns, later_ns @ ..] = spent_under_churn_ns(poll_ns);
            assert!((2_000 * MS..2_100 * MS).contains(&first_ns), "{first_ns}");
            assert!(later_ns.iter().all(|ns| (20 * MS..=25 * MS).contains(ns)), "{later_ns:?}");
        }
    }
}
