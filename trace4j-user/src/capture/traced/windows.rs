//! Opens and closes a JVM's windows within its budget.

use trace4j_ebpf::tables::SOUGHT_CREDIT_NS;
use trace4j_ebpf::window::{Role, Stop};

use super::{Scheduler, Traced};
use crate::capture::budget::GRACE_NS;
use crate::capture::losses;
use crate::capture::schedule::WindowPlan;
use crate::capture::shared::Shared;
use crate::capture::window::OpenWindow;
use crate::naming::PhysicalFrame;
use crate::recording::{Record, Selection, Window, WindowEnd, WindowKind};

const SECOND_NS: u64 = 1_000_000_000;

/// A sampled window on a thread that rests is kept for this long.
const MAX_SAMPLED_AGE_NS: u64 = 2 * SECOND_NS;

/// A call in progress keeps a named window open for ever, unless its code was replaced and the
/// exit may never come. The scheduler also bounds a sampled window's CPU time.
const MAX_SAMPLED_DRAIN_NS: u64 = 60 * SECOND_NS;
const MIN_REPLACED_DRAIN_NS: u64 = SECOND_NS / 4;

/// The mean turn of a named method when there are several.
const TURN_NS: u64 = SECOND_NS / 10;

/// Being watched makes a thread's context switches dearer. If they alone run up this much debt,
/// its window stops; at four times as much it gives up the call in progress.
const MAX_DEBT_NS: u64 = SECOND_NS / 4;

/// When a sample offers nothing to time, the next ones likely will not either.
const PAUSE_AFTER_NOTHING_NS: u64 = SECOND_NS / 25;
const PAUSE_AFTER_FAILURE_NS: u64 = SECOND_NS / 2;

/// So that arming thousands of threads does not hold up the ring.
const MAX_OPENED_AT_ONCE: usize = 128;

impl Traced {
    /// `current_at_ns` is when the named methods were last known to run the code being watched.
    pub(super) fn review_windows(&mut self, shared: &mut Shared, current_at_ns: u64, now_ns: u64) {
        for tid in self.windows.keys().copied().collect::<Vec<_>>() {
            let Some(mut window) = self.windows.remove(&tid) else { continue };
            let cost_ns = window.poll(shared, &mut self.ledger.spent);
            if cost_ns != 0 {
                self.pace.active_ns = now_ns;
                self.spend(shared, tid, cost_ns, now_ns);
            }
            let thread_wait_ns =
                self.threads.watchable.get(&tid).map_or(0, |thread| thread.account.wait_ns(now_ns));
            let debt_ns = if cost_ns == 0 {
                0
            } else {
                self.ledger.account.wait_ns(now_ns).max(thread_wait_ns)
            };
            if debt_ns <= GRACE_NS && window.status().waits_walked != 0 {
                window.allow_more_waits(shared);
            }
            if window.stopped_ns().is_none()
                && let Some(why) = self.reason_to_stop(shared, &window, debt_ns, now_ns)
            {
                let last_call_ns =
                    window.calls.last().map_or(window.opened_ns, |call| call.raw.entry.start_ns);
                let at_ns = if why == WindowEnd::CodeChanged {
                    current_at_ns.max(last_call_ns)
                } else {
                    now_ns
                };
                window.request_stop(shared, why, at_ns);
            }
            let is_over = window.stopped_ns().is_some_and(|stopped_ns| {
                window.status().open_count == 0
                    || debt_ns > 4 * MAX_DEBT_NS
                    || now_ns.saturating_sub(stopped_ns) > self.max_drain_ns(&window)
            });
            if is_over {
                self.disarm(shared, window, now_ns);
            } else {
                self.windows.insert(tid, window);
            }
        }
    }

    fn reason_to_stop(
        &self,
        shared: &Shared,
        window: &OpenWindow,
        debt_ns: u64,
        now_ns: u64,
    ) -> Option<WindowEnd> {
        let age_ns = now_ns.saturating_sub(window.opened_ns);
        let is_due = match &self.scheduler {
            Scheduler::Sampled(_) => age_ns > MAX_SAMPLED_AGE_NS,
            Scheduler::Named(named) if !named.is_current(&window.plan) => {
                return Some(WindowEnd::CodeChanged);
            }
            Scheduler::Named(named) => {
                // The length of a turn varies, so that it cannot fall into step with the program.
                let turn_ns = TURN_NS / 2 + window.opened_ns % 1_000 * (TURN_NS / 1_000);
                let can_move =
                    window.thread_has_run() && self.ledger.wait_ns(&shared.host, now_ns) == 0;
                named.takes_turns() && age_ns > turn_ns && can_move
                    || named.misses_calls(window.tid, &window.plan)
            }
        };
        (is_due || debt_ns > MAX_DEBT_NS).then_some(WindowEnd::Deadline)
    }

    fn max_drain_ns(&self, window: &OpenWindow) -> u64 {
        match &self.scheduler {
            Scheduler::Sampled(sampled)
                if sampled.has_overstayed(&window.plan, window.status()) =>
            {
                0
            }
            Scheduler::Sampled(_) => MAX_SAMPLED_DRAIN_NS,
            Scheduler::Named(named) if named.is_current(&window.plan) => u64::MAX,
            Scheduler::Named(_) => {
                let recent =
                    window.calls.iter().map(|call| call.raw.head.time_ns - call.raw.entry.start_ns);
                let mean_ns = window.catch.wall_ns / u64::from(window.catch.calls.max(1));
                (4 * recent.fold(mean_ns, u64::max)).max(MIN_REPLACED_DRAIN_NS)
            }
        }
    }

    fn disarm(&mut self, shared: &mut Shared, mut window: OpenWindow, now_ns: u64) {
        window.disarm(shared, &self.jvm, &mut self.losses);
        let cost_ns = window.poll(shared, &mut self.ledger.spent);
        self.spend(shared, window.tid, cost_ns, now_ns);
        if let Some(thread) = self.threads.watchable.get_mut(&window.tid) {
            thread.is_carrier |= window.status().stop == Stop::NEEDS_MOUNT;
        }
        self.publish_thread_budget(shared, window.tid, now_ns);
        self.closing.push(window);
    }

    /// So that its samples do not wake the loader for windows that it cannot afford.
    fn publish_thread_budget(&self, shared: &Shared, tid: u32, now_ns: u64) {
        let Some(thread) = self.threads.watchable.get(&tid) else { return };
        let calls = self.windows.get(&tid).map_or(0, |window| window.plan.kernel.length);
        let unpaid_ns = f64::from(calls) * shared.costs.typical.call_ns();
        let from_ns = thread.account.repaid_ns(unpaid_ns, now_ns);
        shared.kernel.tables.want_sample_of_thread_from(thread.table_index, from_ns);
    }

    /// Closes the books on a thread that has ended, or that is no longer traced.
    pub(super) fn retire_thread(&mut self, shared: &mut Shared, tid: u32, now_ns: u64) {
        let watched = self.windows.remove(&tid).map(|window| {
            let target = window.plan.target.symbol.clone();
            self.disarm(shared, window, now_ns);
            target
        });
        let Scheduler::Named(named) = &mut self.scheduler else { return };
        // An empty window carries the time at the end in which calls went unseen.
        for (target, since_ns) in named.unwatched_since(tid) {
            if watched.as_ref().is_some_and(|watched| watched.method == target.method) {
                continue;
            }
            shared.windows_opened += 1;
            let window = Window {
                id: shared.windows_opened,
                thread: shared.sink.thread(&self.threads.label(tid, now_ns)),
                target: shared.sink.method(&target),
                kind: WindowKind::Code,
                selection: Selection::Named {
                    unwatched_before_ns: now_ns.saturating_sub(since_ns),
                },
                open_ns: now_ns,
                close_ns: now_ns,
                end: WindowEnd::Ended,
                probe_ns: 0,
                trap_cost_ns: 0,
                untimed_calls: 0,
                invocations: Vec::new(),
            };
            shared.sink.push(Record::Window(window));
        }
        named.forget_thread(tid);
    }

    pub(super) fn write_closed_windows(&mut self, shared: &mut Shared, now_ns: u64) {
        let unfinished: Vec<_> =
            self.closing.iter_mut().flat_map(|window| window.unfinished.split_off(0)).collect();
        unfinished.iter().for_each(|call| self.on_call(shared, call));
        for mut window in std::mem::take(&mut self.closing) {
            self.write_part(shared, &mut window, now_ns);
            let (tid, plan, catch) = (window.tid, &window.plan, &window.catch);
            match &mut self.scheduler {
                Scheduler::Sampled(sampled) => sampled.learn(tid, plan, catch, now_ns),
                Scheduler::Named(named) if self.threads.watchable.contains_key(&tid) => {
                    named.learn(tid, plan, catch, now_ns)
                }
                Scheduler::Named(_) => {}
            }
        }
    }

    /// A young sampled window is left whole, since its calls are weighted against one another.
    pub(super) fn write_open_windows(&mut self, shared: &mut Shared, ends_file: bool, now_ns: u64) {
        let mut windows = std::mem::take(&mut self.windows);
        let is_named = matches!(self.scheduler, Scheduler::Named(_));
        for window in windows.values_mut().filter(|window| window.has_much_to_write()) {
            if is_named || ends_file || window.opened_ns + SECOND_NS / 2 < now_ns {
                self.write_part(shared, window, now_ns);
            }
        }
        self.windows = windows;
    }

    fn write_part(&mut self, shared: &mut Shared, window: &mut OpenWindow, now_ns: u64) {
        let thread = self.threads.label(window.tid, now_ns);
        let calibrating_ns = window.write_part(shared, &thread, &mut self.losses, now_ns);
        self.ledger.spent.arming_ns += calibrating_ns;
        self.spend(shared, window.tid, calibrating_ns, now_ns);
    }

    /// Returns when it could next open one, if it is waiting for that.
    pub(super) fn open_windows(&mut self, shared: &mut Shared, now_ns: u64) -> Option<u64> {
        if let Some((tid, frames)) = self.opener.take() {
            self.open_sampled_window(shared, tid, &frames, now_ns);
            self.publish_thread_budget(shared, tid, now_ns);
        }
        match &self.scheduler {
            Scheduler::Sampled(sampled) => {
                let affordable_ns = now_ns + self.ledger.wait_ns(&shared.host, now_ns);
                let from_ns = self.quiet_times_ns(now_ns).fold(affordable_ns, u64::max);
                shared.kernel.tables.seek(self.index, sampled.sought());
                shared.kernel.tables.want_sample_from(self.index, from_ns.max(self.resume_ns));
                None
            }
            Scheduler::Named(named) if named.has_targets() => {
                let due_ns = self.open_named_windows(shared, now_ns);
                self.quiet_times_ns(now_ns).chain(due_ns).min()
            }
            Scheduler::Named(_) => None,
        }
    }

    /// When the windows that may fill up without a word will have been paid for.
    fn quiet_times_ns(&self, now_ns: u64) -> impl Iterator<Item = u64> {
        let times_ns = self.windows.values().map(|window| window.plan.kernel.quiet_until_ns);
        times_ns.filter(move |time_ns| *time_ns > now_ns)
    }

    fn open_sampled_window(
        &mut self,
        shared: &mut Shared,
        tid: u32,
        frames: &[PhysicalFrame],
        now_ns: u64,
    ) {
        let (Scheduler::Sampled(sampled), Some(thread)) =
            (&mut self.scheduler, self.threads.watchable.get(&tid))
        else {
            return;
        };
        let is_free =
            !self.windows.contains_key(&tid) && self.closing.iter().all(|window| window.tid != tid);
        let wait_ns = self.ledger.wait_ns(&shared.host, now_ns).max(thread.account.wait_ns(now_ns));
        let credit_ns = GRACE_NS + if sampled.seeks(frames) { SOUGHT_CREDIT_NS } else { 0 };
        if !is_free || shared.is_ending || wait_ns > credit_ns {
            return;
        }
        match sampled.choose(
            (&self.jvm, &mut self.namer, &mut shared.paths),
            (tid, thread),
            frames,
            now_ns,
        ) {
            Some(plan) => {
                self.ledger.count_window(now_ns);
                self.open(shared, tid, plan, None, now_ns);
            }
            None => self.resume_ns = now_ns + PAUSE_AFTER_NOTHING_NS,
        }
    }

    fn open_named_windows(&mut self, shared: &mut Shared, now_ns: u64) -> Option<u64> {
        let Scheduler::Named(named) = &self.scheduler else { return None };
        let unwatched = self
            .threads
            .watchable
            .iter()
            .filter(|(tid, thread)| thread.runs_java && !self.windows.contains_key(tid));
        let mut queue: Vec<_> = unwatched
            .map(|(tid, _)| {
                (!named.was_called_lately(*tid, now_ns), named.watched_until_ns(*tid), *tid)
            })
            .collect();
        queue.retain(|(is_idle, ..)| !is_idle || self.resume_ns <= now_ns);
        queue.sort_unstable();
        let call_ns = shared.costs.typical.call_ns();
        let mut available_ns =
            self.ledger.account.balance_ns(now_ns).min(shared.host.balance_ns(now_ns));
        let share_ns =
            available_ns / queue.iter().filter(|(is_idle, ..)| !is_idle).count().max(1) as f64;
        let mut due_ns = (queue.len() > MAX_OPENED_AT_ONCE).then_some(now_ns + SECOND_NS / 100);
        for (_, watched_until_ns, tid) in queue.into_iter().take(MAX_OPENED_AT_ONCE) {
            let thread = &self.threads.watchable[&tid];
            // Most threads never call the method, so a first window is not held to the usual pace.
            let wait_ns = match watched_until_ns {
                Some(_) => {
                    self.ledger.wait_ns(&shared.host, now_ns).max(thread.account.wait_ns(now_ns))
                }
                None => self.ledger.account.wait_ns(now_ns).max(shared.host.wait_ns(now_ns)),
            };
            if wait_ns > GRACE_NS || available_ns < -self.ledger.account.earnings_ns(GRACE_NS) {
                // What was just opened has yet to be paid for.
                let unpaid_ns = self.quiet_times_ns(now_ns).min().map_or(0, |at_ns| at_ns - now_ns);
                let wait_ns = wait_ns.max(unpaid_ns);
                let at_ns = now_ns + wait_ns + fastrand::u64(..=wait_ns / 2 + SECOND_NS / 500);
                due_ns = Some(due_ns.map_or(at_ns, |due_ns| due_ns.min(at_ns)));
                continue;
            }
            let calls = (share_ns.min(thread.account.balance_ns(now_ns)) / call_ns) as u32;
            let Scheduler::Named(named) = &mut self.scheduler else { return None };
            let context = (&*self.jvm, &mut self.namer, &mut shared.paths);
            let Some((plan, since_ns)) = named.choose(context, (tid, thread), calls, now_ns) else {
                continue;
            };
            if watched_until_ns.is_some() {
                available_ns -= f64::from(plan.kernel.length) * call_ns;
                self.ledger.count_window(now_ns);
            }
            if !self.open(shared, tid, plan, Some(since_ns), now_ns) && self.resume_ns > now_ns {
                break;
            }
        }
        due_ns
    }

    fn open(
        &mut self,
        shared: &mut Shared,
        tid: u32,
        mut plan: WindowPlan,
        since_ns: Option<u64>,
        now_ns: u64,
    ) -> bool {
        // Other kinds would go on trapping for long after they are full.
        let disarms_itself = plan.has(Role::RETURN) && !plan.has(Role::INNER_SLOT);
        if plan.is_promising && disarms_itself {
            let cost_ns = f64::from(plan.kernel.length) * shared.costs.typical.call_ns();
            let repaid_ns = self.ledger.account.repaid_ns(cost_ns, now_ns);
            // At random, so that the next window cannot fall into step with the program.
            plan.kernel.quiet_until_ns = repaid_ns + fastrand::u64(..=(repaid_ns - now_ns) / 2);
        }
        let thread_index = self.threads.watchable[&tid].table_index;
        let opened = OpenWindow::open(shared, tid, thread_index, plan, since_ns);
        let opened = opened.map(|window| self.windows.insert(tid, window));
        match opened
            .as_ref()
            .map_err(|error| error.downcast_ref().and_then(std::io::Error::raw_os_error))
        {
            Ok(_) => {}
            Err(Some(libc::ESRCH)) => self.threads.suspect_change(),
            // A debugger or another tracer has this thread's registers; the others may be free.
            Err(Some(libc::ENOSPC)) => {
                self.losses.add(losses::ARMING_FAILED, 1);
                if let Scheduler::Named(named) = &mut self.scheduler {
                    named.defer(tid, now_ns);
                }
            }
            Err(_) => {
                self.losses.add(losses::ARMING_FAILED, 1);
                self.resume_ns = now_ns + PAUSE_AFTER_FAILURE_NS;
            }
        }
        opened.is_ok()
    }
}
