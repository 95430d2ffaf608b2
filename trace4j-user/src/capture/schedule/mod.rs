//! Decides what to watch, when, and on which thread: events in, orders out.
//!
//! It reads no clock and makes no system call, so the simulator runs the same code as the loader.
//! Every choice is drawn at random, and its probability goes into the recording with the window. A
//! method is known here only by a number.
//!
//! A *turn* is the time for which one method has a thread's debug registers. A *guess* is a watch
//! on the return of what may not be a slow call at all.

mod budget;
mod interest;
mod jitter;
mod picker;
mod pool;
#[cfg(test)]
mod simulator;
mod timetable;
mod upkeep;

use fastrand::Rng;

pub use self::budget::Account;
use self::budget::{Accounts, LOADER_NS_PER_WINDOW};
pub use self::jitter::Jitter;
use self::picker::Picker;
pub use self::picker::{Pick, Shape};
use self::timetable::Timetable;
pub use self::timetable::{Failure, Reached};
use self::upkeep::{Division, Upkeep};
use crate::recording::Draw;

/// The calls in a window, unless the user says otherwise. Calls that follow each other are alike,
/// so many short windows say more than a few long ones; shorter still, arming would take the
/// budget.
const DEFAULT_LENGTH: u32 = 16;

/// Being watched makes a thread's context switches more expensive. A window stops taking calls once
/// its debt would take this long to repay, and abandons the call in progress at four times that.
const MAX_DEBT_NS: f64 = 0.25e9;

/// However high the upkeep, windows keep this part of the budget, or no call would be timed. Named
/// methods keep more, since they are what the user came for.
const LEAST_WINDOWS_PART: f64 = 0.2;
const LEAST_NAMED_WINDOWS_PART: f64 = 0.3;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub budget: f64,
    /// Whether the user named the methods. Otherwise samples show them.
    pub is_named: bool,
    pub length: Option<u32>,
    /// The most calls that one window can afford.
    pub longest: u32,
    pub depth: Option<u8>,
    pub sample_period_ns: u64,
    /// About what timing one call costs.
    pub call_ns: f64,
}

impl Settings {
    fn usual_length(&self) -> u32 {
        self.length.unwrap_or(DEFAULT_LENGTH.min(self.longest))
    }

    fn window_ns(&self) -> f64 {
        (f64::from(self.usual_length()) * self.call_ns).max(LOADER_NS_PER_WINDOW)
    }
}

/// A window to open now.
#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub tid: u32,
    pub method: u64,
    pub length: u32,
    pub draw: Draw,
    /// The window takes no new call after this long; 0 if [`Scheduler::verdict`] ends it instead.
    pub deadline_ns: u64,
    /// As soon as this window is full, the next one on its thread should open.
    pub is_replaced_at_once: bool,
    /// The thread has lately been seen in a target.
    pub is_promising: bool,
}

/// What a window has done since it was last polled.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub cost_ns: u64,
    pub calls: u32,
    pub watched_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Continue,
    /// The window takes no more calls, and waits for those in progress.
    Stop,
    Abandon,
}

/// What a window's breakpoints were on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Watched {
    /// The method's own entry and exits, so the window saw all its calls on the thread.
    #[default]
    Method,
    Slot,
    NestedSlots,
}

/// How a window went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    pub watched: Watched,
    /// The calls that began in the window, and whether an earlier call ended in it.
    pub entries: u32,
    pub saw_earlier_exit: bool,
    pub is_full: bool,
    /// The thread had no sample, and hardly ran.
    pub has_slept_through: bool,
    /// Timed calls of the target, and their time.
    pub calls: u32,
    pub wall_ns: u64,
    pub other_calls: u32,
    pub slowed_io: bool,
    pub slowed_loop: bool,
    pub cost_ns: u64,
    /// The thread's CPU time, estimated from its samples.
    pub thread_cpu_ns: u64,
    /// The time from opening until the window stopped taking calls, and until its last call ended.
    pub watched_ns: u64,
    pub lasted_ns: u64,
}

/// The scheduler of one JVM.
pub struct Scheduler {
    settings: Settings,
    accounts: Accounts,
    upkeep: Upkeep,
    /// How much more windows have recently spent than guesses at slow calls.
    windows_lead_ns: u64,
    random: Rng,
    picker: Picker,
    timetable: Timetable,
}

impl Scheduler {
    pub fn new(settings: Settings, host: Account, seed: u64, now_ns: u64) -> Self {
        let own = Account::new(settings.budget, now_ns);
        Self {
            settings,
            accounts: Accounts { jvm: own, loader: own, host, windows_part: 1.0 },
            upkeep: Upkeep::new(now_ns),
            windows_lead_ns: 0,
            random: Rng::with_seed(seed),
            picker: Picker::new(settings, now_ns),
            timetable: Timetable::new(settings, now_ns),
        }
    }

    /// The budget grows with the cores that the JVM has lately kept busy.
    pub fn set_busy_cores(&mut self, cores: f64, now_ns: u64) {
        for account in [&mut self.accounts.jvm, &mut self.accounts.loader] {
            account.set_budget(self.settings.budget * cores.max(1.0), now_ns);
        }
    }

    /// Takes the CPU time of the loader, the tracepoints and the agent since the last call.
    pub fn note_upkeep(&mut self, cost_ns: u64, now_ns: u64) {
        self.upkeep.note(cost_ns, now_ns);
    }

    pub fn forget_upkeep(&mut self, now_ns: u64) {
        self.upkeep = Upkeep::new(now_ns);
    }

    /// From now on, windows get only what the recent upkeep leaves.
    pub fn pay_for_upkeep(&mut self, now_ns: u64) -> Division {
        let least_part =
            if self.settings.is_named { LEAST_NAMED_WINDOWS_PART } else { LEAST_WINDOWS_PART };
        let division = self.upkeep.divide(self.share(), least_part);
        let Accounts { jvm, loader, windows_part, .. } = &mut self.accounts;
        *windows_part = division.windows_part;
        jvm.withhold(division.withheld, now_ns);
        // A window that sees no call costs only the loader.
        loader.withhold(loader.share() * (1.0 - division.windows_part), now_ns);
        division
    }

    /// The share of the time that tracing may take from the JVM.
    pub fn share(&self) -> f64 {
        self.accounts.jvm.share()
    }

    /// The thread began no earlier than `since_ns`.
    pub fn add_thread(&mut self, tid: u32, pool: u64, since_ns: u64, now_ns: u64) {
        self.timetable.add_thread(tid, pool, since_ns.midpoint(now_ns), &mut self.random);
    }

    pub fn move_thread(&mut self, tid: u32, pool: u64) {
        self.timetable.move_thread(tid, pool, &mut self.random);
    }

    pub fn remove_thread(&mut self, tid: u32) {
        self.timetable.remove_thread(tid);
    }

    /// Java threads that cannot be added, because the kernel's table is full.
    pub fn set_missing_threads(&mut self, count: usize) {
        self.timetable.missing_threads = count;
    }

    /// The named methods that take turns, in ascending order.
    pub fn set_targets(&mut self, methods: &[u64], now_ns: u64) {
        self.timetable.set_targets(methods, now_ns);
    }

    /// Those of the targets that were found below a named method, in ascending order.
    pub fn set_callees(&mut self, methods: Vec<u64>) {
        self.timetable.callees = methods;
    }

    /// Arming every thread of a young JVM leaves the loader in debt, which would end a census that
    /// is affordable otherwise.
    pub fn forgive_loader(&mut self) {
        self.accounts.loader = self.accounts.loader.with_savings();
    }

    /// For probes other than those of windows.
    pub fn spend(&mut self, host: &mut Account, tid: u32, cost_ns: u64, now_ns: u64) {
        self.upkeep.note_first_claim(cost_ns);
        self.debit(host, tid, cost_ns, now_ns);
    }

    fn debit(&mut self, host: &mut Account, tid: u32, cost_ns: u64, now_ns: u64) {
        let thread = self.timetable.account_of(tid);
        for account in [&mut self.accounts.jvm, &mut *host].into_iter().chain(thread) {
            account.spend(cost_ns as f64, now_ns);
        }
        self.accounts.host = *host;
    }

    /// `methods` have frames on the stack, innermost first. A clock sample represents `periods`,
    /// and one of another event for 0.
    pub fn note_sample(&mut self, tid: u32, methods: &[u64], periods: u32, time_ns: u64) {
        if !self.settings.is_named {
            self.picker.note_sample(methods, time_ns);
        }
        let is_countable = |method| self.picker.is_countable(method);
        self.timetable.note_sample(tid, methods, periods, is_countable, time_ns);
    }

    pub fn note_progress(&mut self, host: &mut Account, tid: u32, new: Progress, now_ns: u64) {
        if new.cost_ns != 0 {
            self.debit(host, tid, new.cost_ns, now_ns);
            let most_ns = (self.share() * 4.0 * MAX_DEBT_NS) as u64;
            self.windows_lead_ns = (self.windows_lead_ns + new.cost_ns).min(most_ns);
        }
        self.timetable.note_progress(tid, new, now_ns);
    }

    /// Call this after noting the progress of all windows, and before asking for their verdicts.
    pub fn replan(&mut self, host: &Account, now_ns: u64) {
        self.accounts.host = *host;
        self.timetable.replan(&self.accounts, &mut self.random, now_ns);
    }

    /// Whether the thread's open window should go on. `has_run` says whether the thread has had a
    /// CPU since the window opened.
    pub fn verdict(&mut self, tid: u32, has_run: bool, now_ns: u64) -> Verdict {
        let debt_ns = self.timetable.debt_of_window_ns(tid, &self.accounts, now_ns);
        if debt_ns > 4.0 * MAX_DEBT_NS {
            Verdict::Abandon
        } else if debt_ns > MAX_DEBT_NS
            || self.timetable.turn_is_over(tid, has_run, &mut self.accounts, now_ns)
        {
            Verdict::Stop
        } else {
            Verdict::Continue
        }
    }

    /// Whether to keep paying for following a slow call. That may run up as much debt as a window.
    pub fn can_afford_following(&mut self, tid: u32, now_ns: u64) -> bool {
        self.savings_ns(tid, now_ns) > -MAX_DEBT_NS
    }

    /// Whether the budget allows a guess. A thread that never idles needs one at every poll, which
    /// would starve windows on hosts where probes are expensive. So in debt, guesses may spend only
    /// as much as windows do. Named methods come first, and a census keeps a reserve.
    pub fn can_afford_guess(&mut self, tid: u32, host: &Account, now_ns: u64) -> bool {
        let reserve_ns = match self.settings.is_named {
            true if self.timetable.is_in_census(tid, now_ns) => MAX_DEBT_NS,
            false if self.windows_lead_ns > 0 => -4.0 * MAX_DEBT_NS,
            _ => 0.0,
        };
        host.savings_ns(now_ns) > 0.0 && self.savings_ns(tid, now_ns) > reserve_ns
    }

    /// Polling more often needs more guesses, so it is the first thing to go when the budget is
    /// short.
    pub fn can_afford_early_guesses(&self, now_ns: u64) -> bool {
        self.accounts.jvm.savings_ns(now_ns) > -budget::GRACE_NS
    }

    pub fn note_guess(&mut self, cost_ns: u64) {
        self.windows_lead_ns = self.windows_lead_ns.saturating_sub(cost_ns);
    }

    fn savings_ns(&mut self, tid: u32, now_ns: u64) -> f64 {
        let own_ns = self.timetable.account_of(tid).map_or(0.0, |own| own.savings_ns(now_ns));
        own_ns.min(self.accounts.jvm.savings_ns(now_ns))
    }

    /// Whether a window may go on taking the stacks of waits.
    pub fn can_afford_waits(&self, tid: u32, now_ns: u64) -> bool {
        self.timetable.debt_of_window_ns(tid, &self.accounts, now_ns) <= budget::GRACE_NS
    }

    /// For how much of its thread's CPU time a stopped window may wait for a call in progress.
    pub fn max_drain_cpu_ns(&self, method: u64) -> u64 {
        if self.settings.is_named { u64::MAX } else { self.picker.max_drain_cpu_ns(method) }
    }

    pub fn window_closed(&mut self, order: &Order, outcome: &Outcome, now_ns: u64) {
        if !self.settings.is_named {
            self.picker.learn(order, outcome, now_ns);
        }
        self.timetable.window_closed(order, outcome, now_ns);
    }

    pub fn could_not_open(&mut self, order: &Order, failure: Failure, now_ns: u64) {
        self.picker.forget_window(order.tid);
        if !self.settings.is_named && failure == Failure::NoPlan {
            self.picker.back_off(order, now_ns);
        }
        self.timetable.could_not_open(order, failure, now_ns);
    }

    /// The probability with which each sample should be offered to [`Scheduler::pick`].
    pub fn window_probability(&self, now_ns: u64) -> f64 {
        let Accounts { jvm, loader, host, .. } = &self.accounts;
        let window_ns = self.settings.window_ns();
        let of_loader = loader.window_probability(LOADER_NS_PER_WINDOW, now_ns);
        let of_threads = [jvm, host].map(|account| account.window_probability(window_ns, now_ns));
        if self.settings.is_named { 0.0 } else { of_threads.into_iter().fold(of_loader, f64::min) }
    }

    /// The same probability, by one thread's own account. The lower of the two applies.
    pub fn window_probability_of(&mut self, tid: u32, now_ns: u64) -> f64 {
        let window_ns = self.settings.window_ns();
        self.timetable.account_of(tid).map_or(0.0, |own| own.window_probability(window_ns, now_ns))
    }

    /// Draws a method from a sample that was itself drawn with `probability`, and has been noted.
    pub fn pick(
        &mut self,
        tid: u32,
        methods: &[u64],
        probability: f64,
        now_ns: u64,
    ) -> Option<(Order, Pick)> {
        if !self.timetable.is_free(tid) {
            return None;
        }
        // The loader was woken for this sample, so it pays even if nothing is picked.
        self.accounts.loader.spend(LOADER_NS_PER_WINDOW, now_ns);
        let (order, pick) =
            self.picker.pick(tid, methods, probability, &mut self.random, now_ns)?;
        self.timetable.occupy(&order, now_ns);
        Some((order, pick))
    }

    /// The windows whose time has come, and when more will be due.
    pub fn due_orders(&mut self, now_ns: u64) -> (Vec<Order>, u64) {
        self.timetable.due_orders(&mut self.accounts, &mut self.random, now_ns)
    }

    /// The thread time and the samples that windows could have covered since the last call.
    pub fn take_reached(&mut self, now_ns: u64) -> Reached {
        self.timetable.take_reached(now_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expensive_guesses_and_windows_share_what_the_samples_leave() {
        const MS: u64 = 1_000_000;
        let (length, depth, longest, sample_period_ns) = (None, None, 250, 12 * MS);
        let (budget, is_named, call_ns) = (0.01, false, 40e3);
        let settings =
            Settings { budget, is_named, length, longest, depth, sample_period_ns, call_ns };
        let mut host = Account::new(0.64, 0);
        let mut scheduler = Scheduler::new(settings, host, 1, 0);
        scheduler.add_thread(7, 0, 0, 0);
        let (mut guesses, mut windows, mut random) = (0, 0, Rng::with_seed(1));
        // A minute of a thread that never idles, on a nested virtual machine.
        for now_ns in (0..60_000).step_by(6).map(|ms| ms * MS) {
            if now_ns % (30 * MS) == 0 && scheduler.can_afford_guess(7, &host, now_ns) {
                scheduler.note_guess(180_000);
                scheduler.spend(&mut host, 7, 180_000, now_ns);
                guesses += 1;
            }
            if now_ns % sample_period_ns == 0 {
                let opens = random.f64() < scheduler.window_probability(now_ns);
                let window =
                    Progress { cost_ns: 900_000 * u64::from(opens), ..Progress::default() };
                scheduler.spend(&mut host, 7, 45_000, now_ns);
                scheduler.note_progress(&mut host, 7, window, now_ns);
                windows += u32::from(opens);
            }
        }
        assert!(guesses > 700 && windows > 140, "{guesses} guesses, {windows} windows");
    }
}
