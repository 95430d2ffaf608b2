//! Polls the age of each thread's task, and accounts for the cost of following slow calls.

mod classifying;
mod following;
mod requests;
mod virtual_threads;
mod watches;

use std::rc::Rc;

use trace4j_ebpf::work::{Mark, Origin, Work};

pub(super) use self::virtual_threads::VirtualThreads;
use super::Traced;
use crate::capture::shared::Shared;
use crate::capture::sink::ThreadLabel;
use crate::capture::slow::{CALL, Caught, PROBE, Part, StackSnapshot, Urgency, Worker};
use crate::capture::{losses, thread_cpu_ns};
use crate::naming::NamedStack;
use crate::recording::{Holder, SlowCall, SlowPart};

/// Polls are at least the threshold divided by this apart.
const POLLS_PER_THRESHOLD: u64 = 10;

/// A task is polled again after its age divided by this.
const POLLS_PER_AGE: u64 = 8;

/// The patrol can stop, as when its CPU goes offline, and only a poll notices that.
const PATROLLED_POLL_NS: u64 = 500_000_000;

/// The longest that one poll may run, so that an incident does not delay reading the ring.
const MAX_POLL_NS: u64 = 5_000_000;

struct OldTask {
    tid: u32,
    due_ns: u64,
    has_run: bool,
    urgency: Urgency,
}

/// A thread's totals at a time, from its `Work` as it is then.
fn totals_at(work: &Work, now_ns: u64) -> Mark {
    let mut mark = Mark { time_ns: now_ns.max(work.last.time_ns), ..work.last };
    if work.brief.left_ns != 0 || work.is_new() {
        let away = if work.is_preempted != 0 { &mut mark.runnable_ns } else { &mut mark.asleep_ns };
        *away += mark.time_ns.saturating_sub(work.brief.left_ns);
    }
    mark
}

fn has_cpu(work: &Work) -> bool {
    work.brief.left_ns == 0 && !work.is_new()
}

/// Whether watching would be a guess: the thread is busy, and nothing shows that its task is one
/// call.
fn takes_a_guess(work: &Work) -> bool {
    work.may_hide_changes()
        && work.brief.piece.origin != Origin::IDLE
        && (has_cpu(work) || work.is_preempted != 0)
}

impl Traced {
    /// The thread began no earlier than `since_ns`.
    pub(super) fn add_worker(&mut self, shared: &mut Shared, tid: u32, since_ns: u64, now_ns: u64) {
        let thread = self.threads.watchable.get(&tid);
        let Some(thread) = thread.filter(|_| !shared.kernel.without.slow_calls) else { return };
        let threshold_ns = self.slow.threshold_ns;
        let Some(index) = shared.kernel.tables.add_work(thread.table_index, threshold_ns) else {
            return self.losses.add(losses::THREADS_WITHOUT_SLOW_CALLS, 1);
        };
        let (added_ns, is_new) = (crate::capture::now_ns(), since_ns < now_ns);
        let next_poll_ns = since_ns + self.slow.poll_interval_ns(now_ns);
        let worker = Worker { tid, index, added_ns, is_new, next_poll_ns, ..Worker::default() };
        self.slow.workers.insert(tid, Box::new(worker));
        self.slow.roster.push((tid, index));
        self.slow.due_ns = self.slow.due_ns.min(next_poll_ns);
    }

    pub(super) fn remove_workers(&mut self, shared: &mut Shared, tids: &[u32], now_ns: u64) {
        for tid in tids {
            let Some(mut worker) = self.slow.workers.remove(tid) else { continue };
            self.end_unseen(shared, &mut worker, now_ns);
            self.disarm_watch(shared, &mut worker, PROBE);
            self.charge(shared, &mut worker, now_ns);
            let thread_index = self.threads.watchable.get(tid).map(|thread| thread.table_index);
            shared.kernel.tables.remove_work(thread_index, worker.index);
        }
        if !tids.is_empty() {
            self.slow.roster.retain(|(tid, _)| self.slow.workers.contains_key(tid));
        }
    }

    /// Takes a worker out of the map while `act` runs, and charges that CPU time to the slow calls'
    /// account.
    fn with_worker(&mut self, tid: u32, act: impl FnOnce(&mut Self, &mut Worker)) {
        let Some(mut worker) = self.slow.workers.remove(&tid) else { return };
        let start_cpu_ns = thread_cpu_ns();
        act(self, &mut worker);
        self.slow.account.spend((thread_cpu_ns() - start_cpu_ns) as f64, crate::capture::now_ns());
        self.slow.workers.insert(tid, worker);
    }

    /// A poll that is nearly due runs now, while the loader is awake anyway.
    pub(super) fn poll_for_slow_calls(&mut self, shared: &mut Shared, now_ns: u64) {
        self.slow.can_guess_early =
            self.scheduler.can_afford_early_guesses(shared.unpaused(now_ns));
        let poll_interval_ns = self.slow.poll_interval_ns(now_ns);
        if now_ns < self.slow.due_ns && now_ns < self.slow.polled_ns + poll_interval_ns / 2 {
            return;
        }
        self.observe_trials(
            shared,
            now_ns.saturating_sub(self.slow.polled_ns).min(2 * poll_interval_ns),
        );
        let (mut due, mut due_ns) = self.old_tasks(shared, now_ns);
        // The youngest first, since older tasks are likelier to still be there at the next poll.
        due.sort_unstable_by_key(|task| std::cmp::Reverse((task.has_run, task.due_ns)));
        self.slow.holders.clear();
        self.slow.throttling.iter_mut().for_each(|it| it.take_reading(now_ns));
        for OldTask { tid, urgency, .. } in due {
            let at_ns = crate::capture::now_ns();
            if at_ns > now_ns + MAX_POLL_NS {
                due_ns = at_ns;
            } else if self.slow.can_afford(urgency, at_ns) {
                self.with_worker(tid, |traced, worker| {
                    traced.poll_worker(shared, worker, at_ns);
                    due_ns = due_ns.min(worker.next_poll_ns);
                });
            }
        }
        self.end_poll(due_ns, now_ns);
    }

    /// Polls only if that needs nothing from the ring, as no task is old. Returns whether it has.
    pub(super) fn poll_young_tasks(&mut self, shared: &Shared, now_ns: u64) -> bool {
        let (due, due_ns) = self.old_tasks(shared, now_ns);
        let is_quiet = due.is_empty() && self.slow.on_trial.is_empty() && self.slow.watches == 0;
        if is_quiet {
            self.slow.throttling.iter_mut().for_each(|it| it.take_reading(now_ns));
            self.end_poll(due_ns, now_ns);
        }
        is_quiet
    }

    fn end_poll(&mut self, due_ns: u64, now_ns: u64) {
        let soonest_ns = now_ns + self.slow.threshold_ns / POLLS_PER_THRESHOLD;
        (self.slow.polled_ns, self.slow.due_ns) = (now_ns, due_ns.max(soonest_ns));
        self.slow.needs_patrol = due_ns > now_ns + self.slow.poll_interval_ns(now_ns);
    }

    pub fn needs_patrol(&self) -> bool {
        self.slow.needs_patrol
    }

    /// Makes the next review poll the tasks.
    pub fn note_old_task(&mut self) {
        self.slow.due_ns = 0;
    }

    /// The tasks to inspect now, and when to poll again. If that is over one interval away, the
    /// young tasks are left to the patrol.
    fn old_tasks(&self, shared: &Shared, now_ns: u64) -> (Vec<OldTask>, u64) {
        let (poll_interval_ns, least_ns) =
            (self.slow.poll_interval_ns(now_ns), self.slow.threshold_ns / POLLS_PER_THRESHOLD);
        // Trials, throttling and the requests of virtual threads are read at each poll.
        let patrol_age_ns = shared.patrol_age_ns().filter(|age_ns| {
            *age_ns < poll_interval_ns
                && self.slow.on_trial.is_empty()
                && self.slow.throttling.is_none()
                && !self.virtual_threads.is_watched()
        });
        // When the loader has to look anyway, and when it would have to without the patrol.
        let (mut due_ns, mut unpatrolled_ns) =
            (now_ns + PATROLLED_POLL_NS.max(2 * poll_interval_ns), now_ns + poll_interval_ns);
        let mut due = Vec::new();
        for (tid, index) in &self.slow.roster {
            let brief = shared.kernel.tables.brief(*index);
            if brief.is_idle() && patrol_age_ns.is_none() {
                continue;
            }
            let worker = &self.slow.workers[tid];
            if worker.follow.is_some() {
                due_ns = due_ns.min(now_ns + poll_interval_ns);
            }
            if brief.is_idle() {
                continue;
            }
            let is_young = |age_ns| now_ns < brief.piece.began.time_ns + age_ns;
            let is_patrolled = worker.follow.is_none() && patrol_age_ns.is_some_and(is_young);
            let began_ns = brief.piece.began.time_ns.max(self.slow.resumed_ns);
            let old_enough_ns =
                if worker.follow.is_some() { 0 } else { began_ns + poll_interval_ns };
            let is_unknown = brief.piece.origin == Origin::THREAD_START;
            let urgency = if is_unknown { Urgency::Survey } else { Urgency::Call };
            match old_enough_ns.max(worker.next_poll_ns) {
                at_ns if is_patrolled => unpatrolled_ns = unpatrolled_ns.min(at_ns),
                // Anything due sooner is handled now, since sleeping and waking would take about as
                // long.
                at_ns if at_ns > now_ns + least_ns / 2 => due_ns = due_ns.min(at_ns),
                at_ns => {
                    let has_run = brief.switches != 0;
                    due_ns = due_ns.min(now_ns + poll_interval_ns);
                    due.push(OldTask { tid: *tid, due_ns: at_ns, has_run, urgency });
                }
            }
        }
        let needs_patrol = patrol_age_ns.is_some() && due_ns > now_ns + poll_interval_ns;
        (due, if needs_patrol { due_ns } else { due_ns.min(unpatrolled_ns) })
    }

    fn observe_trials(&mut self, shared: &Shared, passed_ns: u64) {
        for tid in std::mem::take(&mut self.slow.on_trial) {
            let Some(mut worker) = self.slow.workers.remove(&tid) else { continue };
            let is_idle = shared.kernel.tables.brief(worker.index).is_idle();
            worker.loop_model.observe_trial(passed_ns, is_idle);
            self.revise_waits(shared, &mut worker);
            self.slow.workers.insert(tid, worker);
        }
    }

    pub(super) fn note_sample_of_work(
        &mut self,
        shared: &mut Shared,
        (tid, time_ns): (u32, u64),
        (stack, periods): (&NamedStack, u64),
    ) {
        let sample = Part::sample(stack.path.clone(), periods);
        self.virtual_threads.note_sample(tid, time_ns, &sample);
        let Some(mut worker) = self.slow.workers.remove(&tid) else { return };
        if let Some(follow) = &mut worker.follow {
            follow.parts.add(sample.clone());
        }
        worker.note_sample(time_ns, sample);
        if let Some(snapshot) = StackSnapshot::new(stack).map(Rc::new) {
            self.learn_from(shared, &mut worker, &snapshot, time_ns);
        }
        let wants_probe = worker.watches[PROBE].is_some() || time_ns >= worker.next_probe_ns;
        self.slow.workers.insert(tid, worker);
        if wants_probe && !shared.is_ending {
            self.with_worker(tid, |traced, worker| _ = traced.probe_loop(shared, worker));
        }
    }

    /// Charges the budget for the eBPF programs' work on a thread, and counts the long tasks that
    /// went unfollowed.
    fn charge(&mut self, shared: &mut Shared, worker: &mut Worker, now_ns: u64) {
        let (work, costs) = (shared.kernel.tables.work(worker.index), shared.costs.typical);
        let (before, is_armed) = (worker.charged, worker.registers() != 0);
        let traps = u64::from(work.traps.wrapping_sub(before.traps));
        let traps_ns = traps * costs.trap_ns + work.program_ns.saturating_sub(before.program_ns);
        let switches = work.brief.switches.saturating_sub(before.switches) / 2;
        let switches_ns = u64::from(is_armed) * switches * costs.switch_ns();
        self.losses.add(losses::WORK_NOT_FOLLOWED, work.missed.wrapping_sub(before.missed).into());
        let skipped_switches = work.skipped_switches.saturating_sub(before.skipped_switches);
        self.losses.add(losses::SWITCHES_SKIPPED, skipped_switches);
        let charged = &mut worker.charged;
        charged.skipped_switches = work.skipped_switches;
        (charged.traps, charged.program_ns) = (work.traps, work.program_ns);
        (charged.switches, charged.missed) = (work.brief.switches, work.missed);
        let spent = &mut self.ledger.spent;
        spent.traps += traps;
        spent.traps_ns += traps_ns;
        spent.switches_ns += switches_ns;
        if traps_ns + switches_ns != 0 {
            self.spend_on_following(shared, worker.tid, traps_ns + switches_ns, now_ns);
        }
    }

    fn spend_on_following(&mut self, shared: &mut Shared, tid: u32, cost_ns: u64, now_ns: u64) {
        shared.host_following.spend(cost_ns as f64, shared.unpaused(now_ns));
        self.spend(shared, tid, cost_ns, now_ns);
    }

    /// With `ends_file`, lists the calls that are still running.
    pub(super) fn flush_slow_calls(&mut self, shared: &mut Shared, ends_file: bool, now_ns: u64) {
        for (tid, index) in self.slow.roster.clone() {
            let is_busy = |worker: &Worker| {
                worker.follow.is_some()
                    || worker.registers() != 0
                    || shared.kernel.tables.missed_tasks(index) != worker.charged.missed
                    || shared.kernel.tables.skipped_switches(index)
                        != worker.charged.skipped_switches
            };
            if is_busy(&self.slow.workers[&tid]) {
                self.with_worker(tid, |traced, worker| {
                    traced.charge(shared, worker, now_ns);
                    traced.end_old_probe(shared, worker, now_ns);
                    if worker.follow.is_some() {
                        // A refusal was counted when the call was found.
                        let _ = shared.kernel.watch_wakings(now_ns);
                    }
                    if ends_file {
                        traced.list_unfinished(shared, worker);
                    }
                });
            }
        }
    }

    /// For the benchmark's pause, during which the kernel sees no switch.
    pub(super) fn drop_slow_calls(&mut self, shared: &mut Shared) {
        for (tid, _) in self.slow.roster.clone() {
            self.with_worker(tid, |traced, worker| {
                traced.unfollow(shared, worker);
                [CALL, PROBE].into_iter().for_each(|it| traced.disarm_watch(shared, worker, it));
            });
        }
    }

    fn write_slow_call(&mut self, shared: &mut Shared, tid: u32, call: Caught) {
        if let Some(call) = self.virtual_threads.hold(tid, call) {
            let thread = self.threads.label(tid, call.end_ns);
            self.write_caught(shared, &thread, call);
        }
    }

    fn write_caught(&mut self, shared: &mut Shared, thread: &ThreadLabel, call: Caught) {
        let served = call.readings.served(call.start_ns..=call.end_ns, &mut self.losses);
        let sink = &mut shared.sink;
        let part = |part: Part| SlowPart {
            activity: part.activity,
            stack: sink.stack(&part.path),
            wall_ns: part.wall_ns,
            count: part.count,
            holder: part.holder.map(|holder| Holder {
                thread: sink.thread(&holder.thread),
                stack: sink.stack(&holder.path),
                is_waker: holder.is_waker,
            }),
            peer: part.peer,
        };
        let parts = call.parts.into_iter().map(part).collect();
        let Caught { start_ns, end_ns, wall_min_ns, wall_max_ns, exit, .. } = call;
        let (thread, stack) = (sink.thread(thread), sink.stack(&call.path));
        sink.slow_call(SlowCall {
            thread,
            stack,
            start_ns,
            end_ns,
            wall_min_ns,
            wall_max_ns,
            exit,
            parts,
            served: served.map(Box::new),
        });
    }
}
