//! Follows a call from the poll that found it to its end.

use trace4j_ebpf::records::{Milestone, MilestoneKind, Pause};
use trace4j_ebpf::work::{Origin, Work};

use super::watches::watch_ns;
use super::{POLLS_PER_AGE, Traced, takes_a_guess, totals_at};
use crate::capture::losses;
use crate::capture::requests::Readings;
use crate::capture::shared::Shared;
use crate::capture::slow::loop_model::own_depth;
use crate::capture::slow::*;
use crate::capture::window::WAITS_AT_A_TIME;
use crate::recording::{Activity, SlowExit};

/// A call that is not known to return is taken for a loop after this time, if it has spent that
/// on the CPU or has waited so often.
const LOOP_FROM_NS: u64 = 1_000_000_000;
const LOOP_FROM_PAUSES: u32 = 3;

/// It is also taken for a loop after one wait of this length that is not a blocking one.
const LOOP_FROM_SLEEP_NS: u64 = 3_000_000_000;

/// The shortest and longest time between polls of a followed call.
const BETWEEN_POLLS_NS: (u64, u64) = (8_000_000, 500_000_000);

/// A thread that only wakes to retry a lock uses less CPU time than this in all.
const REPARKING_NS: u64 = 2_000_000;

/// The record of a watch that has fired is read long before this, unless the ring was full.
const RECORD_LOST_NS: u64 = 1_000_000_000;

impl Traced {
    /// `inspected` is the pause in which the stack was seen, if it was in one.
    pub(super) fn follow(
        &mut self,
        shared: &mut Shared,
        worker: &mut Worker,
        work: &Work,
        (snapshot, inspected): (&StackSnapshot, Option<Inspected>),
        now_ns: u64,
    ) {
        let frames = &snapshot.frames[..];
        let level = worker.loop_model.level(frames, worker.is_new);
        let is_first = worker.loop_model.is_first_call(frames, worker.is_new);
        let frame = if is_first {
            snapshot.frame_holding(level.depth)
        } else {
            snapshot.frame_from(level.depth)
        };
        let is_locked_out = inspected
            .as_ref()
            .is_some_and(|it| matches!(it.part.activity, Activity::Monitor | Activity::Lock));
        let frame = frame.filter(|frame| !is_locked_out || frame.depth < own_depth(frames));
        if frame.is_none() && !is_locked_out || worker.loop_model.idle_call(frames).is_some() {
            shared.kernel.tables.ignore_task(worker.index, work.brief.piece.serial);
            worker.next_poll_ns = now_ns + self.slow.poll_interval_ns(now_ns);
            return;
        }
        shared.kernel.tables.follow_work(worker.index, Some(work.walks + WAITS_AT_A_TIME));
        let armed_ns = frame
            .and_then(|it| self.arm_watch(shared, worker, (CALL, it), work.may_hide_changes()));
        if armed_ns.is_some() && takes_a_guess(work) {
            self.scheduler.note_guess(watch_ns(&shared.costs.typical));
        }
        // Only a thread that has not run since is sure to be in the call that was seen.
        let brief = shared.kernel.tables.brief(worker.index);
        let inspected = inspected.filter(|it| it.switches == brief.switches);
        let proven_ns = inspected.as_ref().map(|it| it.left_ns).or(armed_ns);
        let is_same_task = brief.piece.serial == work.brief.piece.serial && !brief.is_idle();
        let Some(proven_ns) = proven_ns.filter(|_| is_same_task) else {
            self.unfollow(shared, worker);
            worker.next_poll_ns =
                if is_same_task { now_ns + self.slow.poll_interval_ns(now_ns) } else { 0 };
            return;
        };
        self.losses
            .add(losses::WAKINGS_UNSEEN, shared.kernel.watch_wakings(now_ns).is_err().into());
        let proven = totals_at(work, proven_ns);
        // A call that lost its watch is found again, and must not get the task's start twice.
        let was_listed =
            worker.listed_until_ns > work.brief.piece.began.time_ns + self.slow.threshold_ns / 2;
        let evidence = StartEvidence {
            reliable_from_ns: worker.loop_since_ns,
            resumed_ns: self.slow.resumed_ns,
            woke_ns: (!work.is_new()).then_some(work.woke.time_ns),
            is_first: is_first && !was_listed,
            hides_changes: work.may_hide_changes() || frame.is_none() || was_listed,
            most_unproven_ns: if frame.is_some() { self.slow.threshold_ns } else { 0 },
        };
        let start = Start::of(&work.brief.piece, &evidence, proven);
        let mut parts = Parts::default();
        for (_, sample) in worker.samples.iter().filter(|(ns, _)| *ns >= start.likeliest_ns) {
            parts.add(sample.clone());
        }
        let is_same_place = work.place_sp == work.registers.sp && work.is_preempted == 0;
        if let Some(seen) = inspected.as_ref().filter(|_| is_same_place) {
            let wall_ns = work.place_ns.min(proven.time_ns - start.likeliest_ns);
            parts.add(Part { wall_ns, ..seen.part.clone() });
        }
        let call = &frames[frame.map_or(own_depth(frames).saturating_sub(1), |frame| frame.depth)];
        worker.follow = Some(Follow {
            path: Some(call.clone()),
            frame,
            is_first,
            is_tentative: frame.is_some() && worker.loop_model.is_tentative(frames, level, call),
            start,
            proven: (proven.time_ns, proven.time_ns),
            alive: proven,
            parts,
            inspected,
            pauses: 0,
            has_been_woken: false,
            was_held_up: false,
            throttled_before_ns: self
                .slow
                .throttling
                .as_ref()
                .and_then(|it| it.total_before_ns(start.likeliest_ns)),
            place_sp: work.registers.sp,
            readings: Readings::default(),
            next_reading_ns: 0,
        });
        if !takes_a_guess(work) {
            self.read_request(worker, work, now_ns);
        }
        worker.next_poll_ns = now_ns + BETWEEN_POLLS_NS.0;
    }

    pub(super) fn poll_followed_call(
        &mut self,
        shared: &mut Shared,
        worker: &mut Worker,
        now_ns: u64,
    ) -> Option<()> {
        self.charge(shared, worker, now_ns);
        let Some(work) = self.prove_up_to_now(shared, worker) else {
            if now_ns > worker.follow.as_ref()?.alive.time_ns + RECORD_LOST_NS {
                self.end_unseen(shared, worker, now_ns);
            }
            return None;
        };
        self.read_request(worker, &work, now_ns);
        let follow = worker.follow.as_mut()?;
        let age_ns = now_ns.saturating_sub(follow.start.likeliest_ns);
        worker.next_poll_ns =
            now_ns + (age_ns / POLLS_PER_AGE).clamp(BETWEEN_POLLS_NS.0, BETWEEN_POLLS_NS.1);
        if self.scheduler.can_afford_following(worker.tid, shared.unpaused(now_ns))
            && self.slow.can_afford(Urgency::Guess, now_ns)
        {
            shared.kernel.tables.follow_work(worker.index, Some(work.walks + WAITS_AT_A_TIME));
        }
        let pause = follow.present_pause(work.brief.switches);
        let is_idling = follow.is_tentative
            && pause.is_some_and(|it| !it.is_held_up() && now_ns > it.left_ns + LOOP_FROM_SLEEP_NS);
        if pause.is_some() && !is_idling {
            return Some(());
        }
        let cpu_ns = follow.alive.cpu_ns().saturating_sub(follow.start.totals.cpu_ns());
        let is_loop =
            cpu_ns >= LOOP_FROM_NS || age_ns >= LOOP_FROM_NS && follow.pauses >= LOOP_FROM_PAUSES;
        let (is_endless, frame, place_sp) =
            (is_idling || follow.is_tentative && is_loop, follow.frame, follow.place_sp);
        let (alive_ns, has_been_woken) = (follow.alive.time_ns, follow.has_been_woken);
        let walked = self.walk(shared, (worker.tid, worker.index), &work).map(|it| it.snapshot);
        if let Some(snapshot) = &walked {
            self.learn_from(shared, worker, snapshot, now_ns);
        }
        let (seen_ns, latest) = worker.latest.clone()?;
        let is_idle = seen_ns > alive_ns.min(now_ns - 1)
            && worker.loop_model.idle_call(&latest.frames).is_some();
        let is_at_lock = work.brief.left_ns != 0 && work.registers.sp == place_sp
            || self.jvm.pending_monitor(&self.java_thread(worker.tid)?).is_some();
        let is_still_locked_out = is_at_lock && cpu_ns < REPARKING_NS && !has_been_woken;
        if is_endless || is_idle && worker.watches[CALL].is_some() {
            worker.loop_model.note_endless_call(&latest.frames, is_idle);
            shared.kernel.tables.ignore_task(worker.index, work.brief.piece.serial);
            self.unfollow(shared, worker);
            return None;
        } else if is_idle || frame.is_none() && !is_still_locked_out {
            self.end_unseen(shared, worker, now_ns);
            return None;
        }
        if let Some(snapshot) = walked {
            let activity = self.activity(worker.tid, &work, &snapshot)?;
            let inspected = self.inspect(shared, worker, &work, (&snapshot, activity));
            worker.follow.as_mut()?.inspected = inspected;
        }
        self.watch_again(shared, worker, &work, now_ns)
    }

    /// Arms the watch again for a call whose frame has moved, or for which no register was free.
    fn watch_again(
        &mut self,
        shared: &mut Shared,
        worker: &mut Worker,
        work: &Work,
        now_ns: u64,
    ) -> Option<()> {
        let follow = worker.follow.as_ref().filter(|_| worker.watches[CALL].is_none())?;
        let (depth, alive_ns) = (follow.frame?.depth, follow.alive.time_ns);
        let is_frozen = follow.present_pause(work.brief.switches).is_some();
        let (seen_ns, latest) = worker.latest.clone()?;
        let called = &follow.path.as_ref()?.location.symbol.method;
        let is_same =
            latest.frames.get(depth).is_some_and(|it| it.location.symbol.method == *called);
        let frame = latest.frame_holding(depth).filter(|_| is_same && seen_ns > alive_ns);
        if follow.is_first && is_same && work.brief.piece.origin == Origin::THREAD_START {
            // A thread makes its first call only once, so that needs no watch to go on.
            worker.follow.as_mut()?.alive = totals_at(work, now_ns);
            frame.and_then(|it| self.arm_again(shared, worker, it));
        } else if now_ns > alive_ns + self.slow.threshold_ns / 2 {
            self.end_unseen(shared, worker, now_ns);
        } else if frame.and_then(|it| self.arm_again(shared, worker, it)).is_none() && !is_frozen {
            worker.next_poll_ns = now_ns;
        }
        Some(())
    }

    /// Checks the budget first, since exceptions inside a call use up one watch after another.
    fn arm_again(
        &mut self,
        shared: &mut Shared,
        worker: &mut Worker,
        frame: WatchableFrame,
    ) -> Option<u64> {
        let now_ns = shared.unpaused(crate::capture::now_ns());
        let can_afford = self.scheduler.can_afford_following(worker.tid, now_ns);
        can_afford.then(|| self.arm_watch(shared, worker, (CALL, frame), false))?
    }

    /// Extends the call's proven span to now, given a watch that has not fired or an unbroken
    /// sleep.
    fn prove_up_to_now(&self, shared: &Shared, worker: &mut Worker) -> Option<Work> {
        let now_ns = crate::capture::now_ns();
        let (work, follow) = (shared.kernel.tables.work(worker.index), worker.follow.as_mut()?);
        let armed = worker.watches[CALL].as_ref().filter(|_| work.watches[CALL].slot != 0);
        let asleep = follow.present_pause(work.brief.switches);
        let since_ns = [armed.map(|it| it.breakpoints.armed_ns), asleep.map(|it| it.left_ns)];
        for from_ns in since_ns.into_iter().flatten().filter(|_| !work.brief.is_idle()) {
            follow.prove(from_ns, totals_at(&work, now_ns));
        }
        // If the watch has fired, the record of the call's end is in the ring, and must be read
        // first.
        (worker.watches[CALL].is_none() || armed.is_some()).then_some(work)
    }

    pub(in crate::capture::traced) fn on_pause(
        &mut self,
        shared: &mut Shared,
        pause: &Pause,
    ) -> Option<()> {
        let Pause { head, end, waker_tid, .. } = *pause;
        let worker = self.slow.workers.get_mut(&head.tid)?;
        let follow = worker.follow.as_mut()?;
        let path = self.sent_paths.get(pause.path).flatten();
        let activity = match pause.is_preempted {
            0 => activity::of_wait(&java_frames(&path), Some(pause.syscall), pause.monitor != 0),
            _ => Activity::RunQueue,
        };
        let holder = (waker_tid != 0 && activity != Activity::Jvm).then(|| NamedHolder {
            thread: self.threads.label(waker_tid, end.time_ns),
            path: self.sent_paths.get(pause.waker_path).flatten(),
            is_waker: true,
        });
        if head.time_ns == 0 {
            follow.meet_thread(shared.kernel.tables.work(worker.index).thread_start_ns, end);
        }
        follow.has_been_woken |= waker_tid != 0;
        follow.add_pause(pause, Part { holder, ..Part::new(activity, path, 0) });
        Some(())
    }

    pub(in crate::capture::traced) fn on_milestone(
        &mut self,
        shared: &mut Shared,
        milestone: &Milestone,
    ) {
        self.with_worker(milestone.head.tid, |traced, worker| {
            if milestone.watch as usize == PROBE {
                traced.end_probe(shared, worker, milestone);
            } else {
                traced.pass_milestone(shared, worker, milestone);
            }
        });
    }

    fn pass_milestone(
        &mut self,
        shared: &mut Shared,
        worker: &mut Worker,
        milestone: &Milestone,
    ) -> Option<()> {
        let Milestone { kind, piece, now, .. } = *milestone;
        let follow = worker.follow.as_mut().filter(|it| now.time_ns >= it.proven.0)?;
        let armed = worker.watches[CALL]
            .as_ref()
            .map(|it| (it.breakpoints.armed_ns, it.frame, it.return_pc));
        match (kind, armed) {
            (MilestoneKind::RETURNED | MilestoneKind::THREW, Some((armed_ns, frame, _))) => {
                follow.prove(armed_ns, now);
                follow.alive = now;
                worker.loop_model.note_return(frame.depth, follow.path.as_deref());
                let exit = if kind == MilestoneKind::THREW {
                    SlowExit::Exception
                } else {
                    SlowExit::Return
                };
                self.end(shared, worker, exit, now.time_ns);
            }
            (MilestoneKind::LOST, Some((armed_ns, frame, return_pc))) => {
                follow.prove(armed_ns, now);
                self.disarm_watch(shared, worker, CALL);
                if self.return_address(worker.tid, frame).is_some_and(|(_, pc)| pc == return_pc) {
                    self.arm_again(shared, worker, frame);
                }
                (worker.next_poll_ns, self.slow.due_ns) = (0, 0);
            }
            // After an earlier change the watch may be on another call than the one that was seen.
            (MilestoneKind::CHANGED, Some((armed_ns, ..))) if piece.began.time_ns >= armed_ns => {}
            // The thread was killed during the call.
            (MilestoneKind::THREAD_ENDED, _) if armed.is_some() || follow.frame.is_none() => {
                follow.prove(armed.map_or(now.time_ns, |(armed_ns, ..)| armed_ns), now);
                self.list_unfinished(shared, worker);
                self.unfollow(shared, worker);
            }
            // The thread went idle inside the call, so the call was a loop.
            (MilestoneKind::IDLE, _) if follow.is_tentative => self.unfollow(shared, worker),
            _ => self.end_unseen(shared, worker, now.time_ns),
        }
        Some(())
    }

    pub(super) fn end_unseen(&mut self, shared: &mut Shared, worker: &mut Worker, gone_ns: u64) {
        self.end(shared, worker, SlowExit::Unseen, gone_ns);
    }

    fn end(&mut self, shared: &mut Shared, worker: &mut Worker, exit: SlowExit, gone_ns: u64) {
        let Some(follow) = worker.follow.take() else { return };
        self.unfollow(shared, worker);
        let is_slow = |end_ns: u64| end_ns >= follow.start.cautious_ns + self.slow.threshold_ns;
        if is_slow(follow.alive.time_ns) {
            self.slow.caught_ns = Some(gone_ns);
            if exit == SlowExit::Unseen {
                worker.listed_until_ns = follow.alive.time_ns;
            }
            self.write_slow_call(shared, worker.tid, self.slow.caught(&follow, exit, gone_ns));
        } else if is_slow(gone_ns) || follow.start.is_late && follow.frame.is_some() {
            self.losses.add(losses::WORK_NOT_FOLLOWED, 1);
        }
    }

    pub(super) fn unfollow(&mut self, shared: &mut Shared, worker: &mut Worker) {
        (worker.follow, worker.next_poll_ns) = (None, 0);
        shared.kernel.tables.follow_work(worker.index, None);
        self.disarm_watch(shared, worker, CALL);
    }

    /// Writes a slow call that is still running. One that may be a loop counts only if it is
    /// blocked.
    pub(super) fn list_unfinished(
        &mut self,
        shared: &mut Shared,
        worker: &mut Worker,
    ) -> Option<()> {
        self.prove_up_to_now(shared, worker);
        let switches = shared.kernel.tables.brief(worker.index).switches;
        let (follow, threshold_ns) = (worker.follow.as_mut()?, self.slow.threshold_ns);
        follow.inspected.take_if(|it| it.switches != switches);
        let now_ns = follow.alive.time_ns;
        let is_held_up = follow
            .inspected
            .as_ref()
            .is_some_and(|it| it.is_held_up() && now_ns >= it.left_ns + threshold_ns)
            || follow.was_held_up;
        let may_be_loop = follow.is_tentative || follow.parts.keep_taking_from_a_queue();
        if now_ns >= follow.start.cautious_ns + threshold_ns && (!may_be_loop || is_held_up) {
            let call = self.slow.caught(follow, SlowExit::Unfinished, now_ns);
            self.write_slow_call(shared, worker.tid, call);
        }
        Some(())
    }
}
