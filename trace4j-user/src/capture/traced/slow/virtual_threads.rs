//! Takes in what the agent reports of virtual threads, and writes their slow calls.

use std::io::Write;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use trace4j_agent::virtual_threads::{Holder, ROLL_CALL, Report, Stretch, Tally, Task, Wait};

use super::Traced;
use super::requests::AgingThreads;
use crate::capture::schedule::Account;
use crate::capture::shared::Shared;
use crate::capture::sink::ThreadLabel;
use crate::capture::slow::tasks::{self, NamedTask, NamedWait, Tasks};
use crate::capture::slow::{Caught, NamedHolder, Part, java_frames};
use crate::capture::traced::warnings::Limit;
use crate::capture::{losses, now_ns};
use crate::naming::{Location, Path};
use crate::recording::{Activity, FrameKind, SlowExit, pool_of};
use crate::task_name::task_names;

/// Every JVM that runs virtual threads has one of these.
const HELPER_THREADS: [&str; 2] = ["VirtualThread-unparker", "VirtualThread-unblocker"];

/// If the agent has sent nothing by then, it is taken to be absent.
const AGENT_TIMEOUT_NS: u64 = 3_000_000_000;

/// The debt that naming tasks may run up. It is large, so that all of an incident is listed.
const MAX_DEBT_NS: f64 = 30e9;

/// The cap on the cost that an agent reports for a roll call, which lists the parked virtual
/// threads.
const MAX_ROLL_CALL_NS: u64 = 1_000_000_000;

const MAX_LOCATIONS: usize = 16_384;

pub struct VirtualThreads {
    are_used: bool,
    is_watched: bool,
    was_watched: bool,
    /// Until then the agent may yet switch its events on.
    expected_until_ns: u64,
    awaits_answer: bool,
    /// The parked threads that an answer has announced, and not yet described.
    undescribed: u32,
    tasks: Tasks,
    pub(super) aging: AgingThreads,
    /// A separate budget for the loader's CPU time, so that a flood of tasks cannot starve the
    /// platform threads' slow calls.
    account: Account,
    tallied_ns: u64,
    /// By the agent's method id and the bytecode index.
    locations: FxHashMap<(u64, i32), Location>,
}

impl VirtualThreads {
    pub fn new(budget: f64, expects_agent: bool, now_ns: u64) -> Self {
        Self {
            are_used: false,
            is_watched: false,
            was_watched: false,
            expected_until_ns: if expects_agent { now_ns + AGENT_TIMEOUT_NS } else { 0 },
            awaits_answer: false,
            undescribed: 0,
            tasks: Tasks::default(),
            aging: AgingThreads::default(),
            account: Account::new(budget, now_ns).with_savings(),
            tallied_ns: now_ns,
            locations: FxHashMap::default(),
        }
    }

    pub fn is_watched(&self) -> bool {
        self.is_watched
    }

    /// Whether the agent has ever switched its events on.
    pub fn was_watched(&self) -> bool {
        self.was_watched
    }

    pub fn awaits_agent(&self) -> bool {
        !self.was_watched && now_ns() < self.expected_until_ns
    }

    /// Reading requests may use half the debt, so that listing the calls comes first.
    pub(super) fn can_afford_readings(&self, now_ns: u64) -> bool {
        self.account.savings_ns(now_ns) > -MAX_DEBT_NS / 2.0
    }

    fn note_described(&mut self, threads: u32) {
        self.undescribed = self.undescribed.saturating_sub(threads);
    }

    pub fn note_thread(&mut self, pool: u64) {
        let mut helpers = HELPER_THREADS.into_iter().flat_map(task_names);
        self.are_used = self.are_used || helpers.any(|name| pool_of(&name) == pool);
    }

    pub fn note_sample(&mut self, tid: u32, time_ns: u64, sample: &Part) {
        if tasks::is_on_virtual_thread(&sample.path) {
            self.are_used = true;
            if self.is_watched {
                self.tasks.add_sample(tid, time_ns, sample.clone());
            }
        }
    }

    /// Gives a platform thread's call back, unless it may be part of a virtual thread's.
    pub(super) fn hold(&mut self, tid: u32, call: Caught) -> Option<Caught> {
        if self.is_watched { self.tasks.hold(tid, call) } else { Some(call) }
    }
}

impl Traced {
    pub fn on_report(&mut self, shared: &mut Shared, report: Report) {
        match report {
            Report::Watching => {
                // Only a census can pair calls across unmounts.
                if self.named.is_some() && !self.virtual_threads.was_watched {
                    self.scheduler.forgive_loader();
                }
                (self.virtual_threads.is_watched, self.virtual_threads.was_watched) = (true, true);
                self.remounts.lose_track();
            }
            Report::Mounts { serial, mounts } => self.on_mounts(serial, mounts),
            Report::Aging(threads) => self.on_aging(threads),
            Report::TooFrequent => {
                self.virtual_threads.is_watched = false;
                self.warnings.hit(Limit::VirtualThreadsTooFrequent);
            }
            Report::Refused => self.warnings.hit(Limit::VirtualThreadsRefused),
            Report::Tally(tally) => self.on_tally(shared, tally),
            Report::Claim(stretch) => {
                if let Some(claim) = self.on_our_thread(stretch) {
                    self.virtual_threads.tasks.add_claim(claim);
                }
            }
            // The event does not tell a return from an exception.
            Report::Task(task) => self.on_task(shared, task, SlowExit::Unseen, None),
            Report::Answering { parked } => self.count_undescribed(parked),
            Report::Parked(task, holder) => {
                self.virtual_threads.note_described(1);
                self.on_task(shared, task, SlowExit::Unfinished, holder)
            }
            Report::Answered { resumed, cost_ns } => {
                self.virtual_threads.awaits_answer = false;
                self.virtual_threads.note_described(resumed);
                self.count_undescribed(0);
                self.ledger.spent.switches_ns += cost_ns.min(MAX_ROLL_CALL_NS);
            }
        }
    }

    /// Counts as lost the parked threads that the last answer never described, and expects `next`
    /// more.
    pub(in crate::capture::traced) fn count_undescribed(&mut self, next: u32) {
        let left_out = std::mem::replace(&mut self.virtual_threads.undescribed, next);
        self.losses.add(losses::PARKED_LEFT_OUT, left_out.into());
    }

    pub fn on_no_agent(&mut self) {
        self.polling.has_agent = false;
        (self.virtual_threads.is_watched, self.virtual_threads.expected_until_ns) = (false, 0);
    }

    pub fn call_roll(&mut self) {
        let socket = self.agent_socket.upgrade().filter(|_| self.virtual_threads.is_watched);
        self.virtual_threads.awaits_answer =
            socket.is_some_and(|socket| (&*socket).write_all(&[ROLL_CALL]).is_ok());
    }

    pub fn awaits_answer(&self) -> bool {
        self.virtual_threads.awaits_answer
    }

    pub fn end_roll_call(&mut self) {
        let is_late = std::mem::take(&mut self.virtual_threads.awaits_answer);
        self.losses.add(losses::ROLL_CALLS_UNANSWERED, is_late.into());
    }

    /// Charges the cost that the agent reports, capped so that one JVM cannot use up the others'
    /// budget.
    fn on_tally(&mut self, shared: &mut Shared, tally: Tally) {
        let now_ns = now_ns();
        let passed_ns = now_ns - std::mem::replace(&mut self.virtual_threads.tallied_ns, now_ns);
        let cost_ns = tally.cost_ns.min(passed_ns.saturating_mul(shared.header.cpus.into()));
        self.ledger.spent.switches_ns += cost_ns;
        let earned_ns = (self.scheduler.share() * passed_ns as f64) as u64;
        self.spend(shared, 0, cost_ns.min(earned_ns), now_ns);
        self.losses.add(losses::VIRTUAL_THREADS_WITHOUT_ROOM, tally.without_room.into());
        self.losses.add(losses::VIRTUAL_LOOPS, tally.loops.into());
        self.losses.add(losses::VIRTUAL_WAITS_WITHOUT_STACK, tally.waits_without_stack.into());
    }

    fn on_our_thread(&self, stretch: Stretch) -> Option<Stretch> {
        Some(Stretch { carrier_tid: self.threads.tid_of(stretch.carrier_tid)?, ..stretch })
    }

    fn on_task(&mut self, shared: &mut Shared, task: Task, exit: SlowExit, holder: Option<Holder>) {
        let Task { thread_id, start_ns, end_ns, .. } = task;
        let now_ns = now_ns();
        let wall_ns = end_ns.saturating_sub(start_ns);
        if start_ns < shared.run_start_ns || end_ns > now_ns || wall_ns < self.slow.threshold_ns {
            return self.losses.add(losses::IMPOSSIBLE_TASKS, 1);
        }
        if self.virtual_threads.account.savings_ns(now_ns) < -MAX_DEBT_NS {
            return self.losses.add(losses::TASKS_OVER_BUDGET, 1);
        }
        let mut waits =
            Vec::from_iter(task.waits.iter().map(|it| self.named_wait(shared, it, wall_ns)));
        if let Some(wait) = waits.last_mut().filter(|it| it.part.activity == Activity::Lock) {
            wait.part.holder = holder.and_then(|it| self.named_holder(shared, it, end_ns));
        }
        let is_inside = |it: &Stretch| {
            start_ns <= it.start_ns && it.start_ns < it.end_ns && it.end_ns <= end_ns
        };
        let stretches = task.stretches.into_iter().filter(is_inside);
        let stretches = stretches.filter_map(|stretch| self.on_our_thread(stretch)).collect();
        let is_idling = exit == SlowExit::Unfinished && tasks::is_idling(&waits, wall_ns);
        if !is_idling && !waits.iter().any(|wait| tasks::is_idle(&wait.part.path)) {
            let thread = Rc::new(ThreadLabel::of_virtual(self.label.clone(), thread_id, task.name));
            let unmounted_ns = task.unmounted_ns.min(wall_ns);
            let aging = &mut self.virtual_threads.aging;
            let mut readings = aging.readings(thread_id, exit != SlowExit::Unfinished);
            for wait in task.waits.iter().filter(|wait| wait.count == 1) {
                readings.hold_through(wait.first_ns..wait.last_ns);
            }
            let task = NamedTask {
                thread,
                start_ns,
                end_ns,
                exit,
                unmounted_ns,
                waits,
                stretches,
                readings,
            };
            self.virtual_threads.tasks.add_task(task);
        }
        self.charge_tasks(now_ns);
    }

    pub(super) fn charge_tasks(&mut self, since_ns: u64) {
        let now_ns = now_ns();
        self.virtual_threads.account.spend((now_ns - since_ns) as f64, now_ns);
    }

    fn named_holder(&mut self, shared: &mut Shared, it: Holder, at_ns: u64) -> Option<NamedHolder> {
        let thread = match it.java_thread {
            0 => Rc::new(ThreadLabel::of_virtual(self.label.clone(), it.thread_id, it.name)),
            address => self.threads.label(self.threads.tid_at(address)?, at_ns),
        };
        Some(NamedHolder { thread, path: self.named_path(shared, &it.frames), is_waker: false })
    }

    fn named_path(&mut self, shared: &mut Shared, frames: &[(u64, i32)]) -> Path {
        let (paths, known, mut path) =
            (&mut shared.paths, &mut self.virtual_threads.locations, None);
        if known.len() >= MAX_LOCATIONS {
            known.clear();
        }
        for &(id, bci) in frames.iter().rev() {
            let location = known.get(&(id, bci)).cloned().or_else(|| {
                let location = self.namer.agent_location(id, bci, paths)?;
                Some(known.entry((id, bci)).or_insert(location).clone())
            });
            self.losses.add(losses::UNNAMED_FRAMES, location.is_none().into());
            let location =
                location.unwrap_or_else(|| paths.location("[unnamed]", FrameKind::Marker));
            path = paths.child(path, &location);
        }
        path
    }

    fn named_wait(&mut self, shared: &mut Shared, wait: &Wait, most_ns: u64) -> NamedWait {
        let path = self.named_path(shared, &wait.frames);
        let activity = tasks::activity_of(&java_frames(&path));
        let part = Part::new(activity, path, wait.wall_ns.min(most_ns));
        NamedWait {
            part: Part { count: wait.count.into(), ..part },
            seen_ns: (wait.first_ns, wait.last_ns),
        }
    }

    /// Writes the calls that are due at `now_ns`.
    pub(in crate::capture::traced) fn write_virtual_calls(
        &mut self,
        shared: &mut Shared,
        now_ns: u64,
    ) {
        for (tid, call) in self.virtual_threads.tasks.take_unclaimed(now_ns) {
            let thread = self.threads.label(tid, call.end_ns);
            self.write_caught(shared, &thread, call);
        }
        let mut since_ns = crate::capture::now_ns();
        while let Some((thread, call)) =
            self.virtual_threads.tasks.take_task(now_ns, &mut shared.paths)
        {
            self.write_caught(shared, &thread, call);
            self.charge_tasks(since_ns);
            since_ns = crate::capture::now_ns();
        }
    }

    pub(in crate::capture::traced) fn warn_of_virtual_threads(
        &mut self,
        shared: &Shared,
        now_ns: u64,
    ) {
        let is_overdue = now_ns > self.label.jvm.attached_ns + AGENT_TIMEOUT_NS;
        let is_left_out = shared.options.no_agent || is_overdue && !self.polling.has_agent;
        if is_left_out && self.virtual_threads.are_used {
            self.warnings.hit(Limit::VirtualThreadsWithoutAgent);
        }
    }
}
