//! Classifies a thread whose task has grown old: it is either idle, or in a call to follow.

use std::rc::Rc;

use trace4j_ebpf::infer::{Check, MAX_CHECKS};
use trace4j_ebpf::machine::Registers;
use trace4j_ebpf::records::FrameKind;
use trace4j_ebpf::walk::JavaThread;
use trace4j_ebpf::work::{IDLE_PLACES, IdlePlace, Work};

use super::{POLLS_PER_AGE, Traced, has_cpu, takes_a_guess, totals_at};
use crate::capture::losses;
use crate::capture::shared::Shared;
use crate::capture::slow::loop_model::own_depth;
use crate::capture::slow::{
    CALL, Inspected, NamedHolder, Part, StackSnapshot, Urgency, Walked, Worker, activity, peers,
};
use crate::hotspot::Owner;
use crate::recording::Activity;

/// A running lock holder's latest sample counts as its stack for this long.
const FRESH_SAMPLE_NS: u64 = 50_000_000;

const BETWEEN_BROKEN_WALKS_NS: u64 = 1_000_000_000;

const MAX_IDLE_STACKS: usize = 1_024;

impl Traced {
    pub(super) fn java_thread(&self, tid: u32) -> Option<JavaThread> {
        self.threads.watchable.get(&tid).map(|thread| thread.java)
    }

    pub(super) fn poll_worker(&mut self, shared: &mut Shared, worker: &mut Worker, now_ns: u64) {
        worker.next_poll_ns = now_ns;
        if worker.follow.is_some() {
            self.poll_followed_call(shared, worker, now_ns);
        } else {
            self.classify_task(shared, worker, now_ns);
        }
    }

    fn classify_task(
        &mut self,
        shared: &mut Shared,
        worker: &mut Worker,
        now_ns: u64,
    ) -> Option<()> {
        let work = shared.kernel.tables.work(worker.index);
        worker.is_new &= work.is_new() || work.thread_start_ns >= self.label.jvm.attached_ns;
        // Some threads never show a whole stack.
        let age_ns = now_ns.saturating_sub(work.brief.piece.began.time_ns.max(worker.added_ns));
        worker.next_poll_ns =
            now_ns + (age_ns / POLLS_PER_AGE).min(self.slow.poll_interval_ns(now_ns));
        let can_guess = self.slow.can_afford(Urgency::Guess, now_ns)
            && self.scheduler.can_afford_guess(worker.tid, &shared.host, shared.unpaused(now_ns));
        // On an overloaded host every preemption makes a slow call, and they would take all the
        // budget.
        let is_crowded_out = work.is_preempted != 0
            && shared.host_following.savings_ns(shared.unpaused(now_ns)) < 0.0;
        if is_crowded_out || takes_a_guess(&work) && !can_guess {
            worker.next_poll_ns = now_ns + self.slow.poll_interval_ns(now_ns);
            return None;
        }
        if has_cpu(&work) {
            let (time_ns, snapshot) = worker.latest.clone()?;
            let piece = work.brief.piece;
            if time_ns > piece.began.time_ns && time_ns >= piece.seen_ns {
                self.follow(shared, worker, &work, (&snapshot, None), now_ns);
            }
            return Some(());
        }
        let ids = (worker.tid, worker.index);
        let known = self.known_idle_stack(shared, ids, &work);
        let Some(walked) = known.or_else(|| self.walk(shared, ids, &work)) else {
            let has_run = shared.kernel.tables.brief(worker.index).switches != work.brief.switches;
            let is_in_java = self.jvm.anchor_height_bytes(&self.java_thread(worker.tid)?).is_some();
            if !has_run && is_in_java {
                worker.next_poll_ns =
                    now_ns + (age_ns / POLLS_PER_AGE).min(BETWEEN_BROKEN_WALKS_NS);
            } else if !has_run && work.is_preempted == 0 {
                // The thread sleeps with no Java frame, as the launcher's does.
                self.mark_idle(shared, worker, &work, None);
            }
            return None;
        };
        let snapshot = walked.snapshot.clone();
        self.learn_from(shared, worker, &snapshot, now_ns);
        let frames = &snapshot.frames[..];
        let activity = self.activity(worker.tid, &work, &snapshot)?;
        let level = worker.loop_model.level(frames, worker.is_new);
        let asleep_share = worker.asleep_share(work.thread_start_ns, totals_at(&work, now_ns));
        let idle_depth = match worker.loop_model.idle_call(frames) {
            _ if activity == Activity::RunQueue => None,
            None if worker.loop_model.is_idle_wait(frames, (level, activity), asleep_share) => {
                Some(own_depth(frames))
            }
            depth => depth,
        };
        self.revise_waits(shared, worker);
        match idle_depth {
            Some(depth) => self.note_idle(shared, worker, &work, (walked, depth)),
            None => {
                let inspected = self.inspect(shared, worker, &work, (&snapshot, activity))?;
                self.follow(shared, worker, &work, (&snapshot, Some(inspected)), now_ns);
            }
        }
        Some(())
    }

    /// Updates the model of the thread's loop from a stack, and tells the kernel which frame is the
    /// loop's.
    pub(super) fn learn_from(
        &mut self,
        shared: &mut Shared,
        worker: &mut Worker,
        snapshot: &Rc<StackSnapshot>,
        time_ns: u64,
    ) -> Option<()> {
        // The JVM may have rebuilt the frames between the snapshot and the arming.
        if let Some(armed) =
            worker.watches[CALL].as_ref().filter(|it| time_ns > it.breakpoints.armed_ns)
            && !snapshot.has_frame_at(armed.frame.height_bytes)
            && shared.kernel.tables.work(worker.index).watches[CALL].slot != 0
        {
            self.unfollow(shared, worker);
        }
        if worker.first_totals.is_none() {
            let work = shared.kernel.tables.work(worker.index);
            worker.first_totals =
                (!work.is_new()).then(|| totals_at(&work, crate::capture::now_ns()));
        }
        worker.latest = Some((time_ns, snapshot.clone()));
        worker.loop_model.note_stack(&snapshot.frames);
        let is_idle = worker.loop_model.idle_call(&snapshot.frames).is_some();
        self.revise_waits(shared, worker);
        let depth =
            worker.loop_model.level(&snapshot.frames, worker.is_new).depth.checked_sub(1)?;
        let now = (depth, snapshot.frame_key(depth));
        // A pool may take its work from another frame than the one in which it idles.
        let is_other_frame = worker.loop_frame.is_some_and(|(before, _)| before != depth);
        let is_at_work = !is_idle && depth + 1 < snapshot.frames.len();
        if worker.loop_frame == Some(now) || is_other_frame && !is_at_work {
            return None;
        }
        let stack = self.java_thread(worker.tid)?.stack;
        shared
            .kernel
            .tables
            .set_loop_frame(worker.index, snapshot.loop_frame(depth, &stack, &self.jvm)?);
        if is_other_frame || worker.loop_frame.is_none() {
            worker.loop_since_ns = crate::capture::now_ns();
        }
        worker.loop_frame = Some(now);
        Some(())
    }

    /// If a wait turns out not to be idle, clears all the thread's idle places in the kernel. Later
    /// polls find the real ones again.
    pub(super) fn revise_waits(&mut self, shared: &Shared, worker: &mut Worker) {
        if worker.loop_model.revise_waits() {
            for place in 0..IDLE_PLACES {
                shared.kernel.tables.set_idle_place(worker.index, place, IdlePlace::default());
            }
            self.slow.idle_stacks.clear();
            self.losses.add(losses::WORK_NOT_FOLLOWED, 1);
        }
        if worker.loop_model.has_wait_on_trial() {
            self.slow.on_trial.insert(worker.tid);
        }
    }

    /// Another thread's idle stack, if this one sleeps in all the same frames.
    fn known_idle_stack(
        &self,
        shared: &Shared,
        (tid, index): (u32, u32),
        work: &Work,
    ) -> Option<Walked> {
        let thread = self.java_thread(tid).filter(|_| !has_cpu(work) && work.is_preempted == 0)?;
        let known = self.slow.idle_stacks.get(&self.jvm.anchor_height_bytes(&thread)?)?;
        let is_same = known.holds(&self.jvm.memory, &thread.stack)?;
        (is_same && shared.kernel.tables.brief(index).switches == work.brief.switches)
            .then(|| known.clone())
    }

    /// `None` if the thread has run since `work` was read, or its stack is not whole.
    pub(super) fn walk(
        &mut self,
        shared: &mut Shared,
        (tid, index): (u32, u32),
        work: &Work,
    ) -> Option<Walked> {
        let thread = self.java_thread(tid).filter(|_| !has_cpu(work))?;
        let is_anchored = work.is_preempted == 0 && self.jvm.anchor_height_bytes(&thread).is_some();
        let registers = if is_anchored { Registers::default() } else { work.registers };
        let frames = self.jvm.walk(&mut self.slow.walker, &thread, registers).to_vec();
        let walker = &self.slow.walker;
        let is_java = |kind| !matches!(kind, FrameKind::LIBRARY | FrameKind::STUB);
        let checks = frames.iter().zip(walker.checks).filter(|(frame, _)| is_java(frame.kind));
        let checks = checks.filter(|_| frames.len() <= MAX_CHECKS).map(|it| it.1).collect();
        let from = frames.iter().position(|frame| is_java(frame.kind))?;
        let (paths, native) = (&mut shared.paths, &mut shared.native);
        let stack = self.namer.stack(&frames[from..], walker.stack.head.end, paths, native);
        let walked = Walked { snapshot: Rc::new(StackSnapshot::new(&stack)?), checks };
        (shared.kernel.tables.brief(index).switches == work.brief.switches).then_some(walked)
    }

    /// Remembers an idle stack. The idle call is at `depth`, so its caller's frame identifies it.
    fn note_idle(
        &mut self,
        shared: &Shared,
        worker: &mut Worker,
        work: &Work,
        (walked, depth): (Walked, usize),
    ) {
        let check = walked.checks.get(walked.snapshot.frames_inside(depth.saturating_sub(1)));
        let check = check.copied().filter(|check| check.height_bytes != 0);
        let height_bytes =
            self.java_thread(worker.tid).and_then(|it| self.jvm.anchor_height_bytes(&it));
        let has_run = shared.kernel.tables.brief(worker.index).switches != work.brief.switches;
        if let Some(height_bytes) = height_bytes.filter(|_| check.is_some() && !has_run) {
            if self.slow.idle_stacks.len() >= MAX_IDLE_STACKS {
                self.slow.idle_stacks.clear();
            }
            self.slow.idle_stacks.insert(height_bytes, walked);
        }
        self.mark_idle(shared, worker, work, check);
    }

    /// Marks the current sleep as idle. With a `check`, later sleeps at the same place are idle
    /// too.
    pub(super) fn mark_idle(
        &self,
        shared: &Shared,
        worker: &mut Worker,
        work: &Work,
        check: Option<Check>,
    ) {
        let tables = &shared.kernel.tables;
        tables.ignore_task(worker.index, work.brief.piece.serial);
        tables.set_idle_now(worker.index, work.brief.switches);
        if let Some(check) = check.filter(|_| !work.is_new()) {
            let sp = work.registers.sp;
            let known = work.orders.idle_places.iter().position(|place| place.sp == sp);
            let place = known.unwrap_or(worker.idle_places % IDLE_PLACES);
            worker.idle_places += usize::from(known.is_none());
            tables.set_idle_place(worker.index, place, IdlePlace { sp, check });
        }
    }

    pub(super) fn activity(
        &self,
        tid: u32,
        work: &Work,
        snapshot: &StackSnapshot,
    ) -> Option<Activity> {
        if work.is_preempted != 0 {
            return Some(Activity::RunQueue);
        }
        let is_at_monitor = self.jvm.pending_monitor(&self.java_thread(tid)?).is_some();
        Some(activity::of_wait(
            &snapshot.frames,
            (!work.is_new()).then_some(work.syscall),
            is_at_monitor,
        ))
    }

    /// Finds a wait's holder or its peer. `None` if the thread turns out to be running.
    pub(super) fn inspect(
        &mut self,
        shared: &mut Shared,
        worker: &Worker,
        work: &Work,
        (snapshot, activity): (&StackSnapshot, Activity),
    ) -> Option<Inspected> {
        let (pid, thread) = (self.label.jvm.pid, self.java_thread(worker.tid)?);
        let syscall =
            if work.is_new() { peers::syscall_of(pid, worker.tid)? } else { work.syscall };
        let mut part = Part::new(activity, snapshot.path.clone(), 0);
        let owner = match activity {
            Activity::Monitor => {
                self.jvm.pending_monitor(&thread).and_then(|it| self.jvm.monitor_owner(it))
            }
            Activity::Lock => self.jvm.parked_lock_owner(&thread),
            Activity::Socket | Activity::File | Activity::Native => {
                part.peer = self.slow.peers.name((pid, &self.jvm), syscall).unwrap_or_default();
                None
            }
            _ => None,
        };
        part.holder = owner.and_then(|owner| self.holder(shared, owner));
        let switches = work.brief.switches;
        if shared.kernel.tables.brief(worker.index).switches != switches {
            (part.holder, part.peer) = (None, String::new());
        }
        let left_ns = if work.is_new() { worker.added_ns } else { work.brief.left_ns };
        Some(Inspected { switches, left_ns, part })
    }

    fn holder(&mut self, shared: &mut Shared, owner: Owner) -> Option<NamedHolder> {
        if let Some(known) = self.slow.holders.get(&owner) {
            return known.clone();
        }
        let tables = &shared.kernel.tables;
        let (idle, busy): (Vec<_>, Vec<_>) =
            self.slow.roster.iter().copied().partition(|(_, index)| tables.brief(*index).is_idle());
        let owns = |(tid, _): &(u32, u32)| {
            self.java_thread(*tid).is_some_and(|it| self.jvm.is_owner(&it, owner))
        };
        let holder = busy.into_iter().chain(idle).find(owns).map(|(tid, index)| {
            let (work, now_ns) = (shared.kernel.tables.work(index), crate::capture::now_ns());
            let walked = self.walk(shared, (tid, index), &work).map(|it| it.snapshot.path.clone());
            let sample = self.slow.workers.get(&tid).and_then(|worker| worker.samples.front());
            let sample = sample.filter(|(time_ns, _)| time_ns + FRESH_SAMPLE_NS > now_ns);
            let path = walked.or(sample.map(|(_, sample)| sample.path.clone())).flatten();
            NamedHolder { thread: self.threads.label(tid, now_ns), path, is_waker: false }
        });
        self.slow.holders.insert(owner, holder.clone());
        holder
    }
}
