//! Writes a window's calls, with the probability with which the window was drawn.

use trace4j_ebpf::records::Totals;
use trace4j_ebpf::window::{Role, Stop};

use super::{MAX_HELD_WAITS, NamedWait, OpenWindow};
use crate::capture::calls::{Correction, NamedCall};
use crate::capture::headway::{Reading, span_of};
use crate::capture::kernel::ProbeCosts;
use crate::capture::losses::{self, Losses};
use crate::capture::schedule::Watched;
use crate::capture::shared::Shared;
use crate::capture::sink::ThreadLabel;
use crate::recording::*;

/// A thread that gets the CPU later than this after arming was asleep, and not delayed by the
/// loader.
const MAX_HOLD_UP_NS: u64 = 1_000_000;

impl OpenWindow {
    /// Returns the calls that have ended so far, with their waits written, and the time that
    /// calibrating took from the JVM. The part of a disarmed window is its last.
    pub fn take_part(
        &mut self,
        shared: &mut Shared,
        thread: &ThreadLabel,
        losses: &mut Losses,
        now_ns: u64,
    ) -> ((Window, Draw), u64) {
        let status = self.status;
        let is_last = self.breakpoints.is_none();
        self.check_for_missed_traps(shared);
        let mut calls = std::mem::take(&mut self.calls);
        if self.missed_traps {
            losses.add(losses::TRAPS_MISSED, calls.drain(..).count() as u64);
            self.stop_request.get_or_insert((WindowEnd::Deadline, now_ns));
        }
        let is_named = self.unwatched_since_ns.is_some();
        let (trap_ns, calibrating_ns) = match calls.last() {
            Some(call) => shared.costs.for_window(&mut shared.kernel, &status, call.raw.head.cpu),
            None => (shared.costs.typical.trap_ns, 0),
        };
        let correction = Correction {
            costs: ProbeCosts { trap_ns, ..shared.costs.typical },
            kernel_costs: shared.kernel_costs,
            flags: self.plan.flags,
            watches_data: self.plan.kernel.watches_data != 0,
            counters: &shared.counters,
            slower_than_ns: if self.plan.keeps_paths { 0 } else { shared.header.slower_than_ns },
            sample_period_ns: shared.header.sample_period_ns,
        };
        calls.sort_by_key(|call| call.raw.entry.start_ns);
        if is_named {
            self.keep_target_and_its_callees(&mut calls);
        }
        let sink = &mut shared.sink;
        for code in calls.iter().filter_map(|call| call.callee.code.as_ref()) {
            sink.compilation(&thread.jvm, code, None, &[]);
        }
        let invocations: Vec<_> =
            calls.iter().map(|call| call.invocation(&correction, sink)).collect();
        let target = sink.method(&self.plan.target.symbol);
        self.count_calls(&invocations, target);
        let thread = sink.thread(thread);
        for wait in self.take_waits(&invocations, is_last) {
            let NamedWait { start_ns, duration_ns, path } = wait;
            let (preempted, stack) = (path.is_none(), sink.stack(&path));
            sink.push(Record::Wait(Wait { thread, start_ns, duration_ns, preempted, stack }));
        }
        let is_held_up = status.resumed_ns.wrapping_sub(self.opened_ns) < MAX_HOLD_UP_NS;
        let first_ns = if is_held_up { status.resumed_ns } else { self.opened_ns };
        let first_ns = invocations.first().map_or(first_ns, |call| call.start_ns.min(first_ns));
        let open_ns = self.written_until_ns.unwrap_or(first_ns);
        let close_ns = self.stopped_ns().unwrap_or(now_ns).max(open_ns + 1);
        let mut totals = Totals::default();
        totals.set_to_difference(&status.totals, &self.written.totals);
        // Page faults are read only at entries and exits, so the first reading includes all earlier
        // ones.
        totals.page_faults = 0;
        let timed = invocations.iter().filter(|call| call.method == target).count() as u32;
        let dropped = losses.add_dropped(&status.dropped, &self.written.dropped);
        // The records of some may never have reached the loader.
        let missing = status.taken.saturating_sub(self.written_calls + timed);
        let untimed_calls = match self.outcome.watched {
            Watched::Method if !self.missed_traps => dropped.max(if is_last { missing } else { 0 }),
            _ => 0,
        };
        let unwatched_before_ns =
            |since_ns| self.written_until_ns.map_or(open_ns.saturating_sub(since_ns), |_| 0);
        let named =
            |since_ns| Selection::Named { unwatched_before_ns: unwatched_before_ns(since_ns) };
        let mut window = Window {
            id: self.id,
            thread,
            target,
            kind: self.plan.kind,
            selection: self.unwatched_since_ns.map_or(Selection::Sampled, named),
            open_ns,
            close_ns,
            end: if is_last { self.end() } else { WindowEnd::Continues },
            probe_ns: correction.probe_ns(&totals),
            trap_cost_ns: trap_ns as u32,
            untimed_calls,
            invocations,
        };
        let mut draw = self.draw_for(&window, timed, &totals);
        // A slot misses the calls at other heights.
        if self.outcome.watched == Watched::Method && untimed_calls == 0 {
            let read = |(call, timed): (&NamedCall, &Invocation)| {
                (Reading { time_ns: timed.start_ns, headway: call.raw.entry.headway }, timed.cpu_ns)
            };
            let readings = Vec::from_iter(calls.iter().zip(&window.invocations).map(read));
            draw.span = span_of(&readings, window.probe_ns / u64::from(timed.max(1)));
        }
        // Nothing is known of the calls in that time, so it does not count as watched.
        if self.missed_traps {
            draw.unreached_ns += ((close_ns - open_ns) as f32 / draw.probability) as u64;
            window.close_ns = open_ns;
        }
        self.outcome.is_full |= draw.planned_ns != 0;
        self.outcome.watched_ns = close_ns.saturating_sub(first_ns);
        self.written_calls += timed + untimed_calls;
        (self.written, self.written_until_ns) = (status, Some(close_ns));
        ((window, draw), calibrating_ns)
    }

    fn draw_for(&self, part: &Window, timed: u32, totals: &Totals) -> Draw {
        let (ordered, is_first) = (self.order.draw, self.written_until_ns.is_none());
        let shows_rate = matches!(self.status.stop, Stop::FULL | Stop::TRAPS_SPENT)
            && timed as usize >= Draw::CALLS_FOR_A_RATE
            && !self.outcome.is_full;
        let left_ns = ordered.planned_ns.saturating_sub(self.outcome.watched_ns);
        let is_early = shows_rate && left_ns > part.close_ns - part.open_ns;
        Draw {
            planned_ns: if is_early { left_ns } else { 0 },
            unreached_ns: if is_first { ordered.unreached_ns } else { 0 },
            switches: totals.switches as u32,
            in_progress: self.in_progress(part.open_ns).filter(|_| is_first),
            ..ordered
        }
    }

    /// The call that was in progress when the window opened. `None` where the first exit may be
    /// another call's: an inner slot sees callees, and a carrier sees calls that mounted later.
    fn in_progress(&self, open_ns: u64) -> Option<InProgress> {
        let status = &self.status;
        let until_ns =
            if status.totals.traps == 0 { self.seen_inside_ns } else { status.first_exit_ns };
        let running_ns = until_ns.saturating_sub(status.arrived_ns.max(open_ns));
        let cpu_ns = match status.first_exit_ns {
            0 if status.totals.ticks == 0 => 0,
            _ => running_ns.saturating_sub(status.off_cpu_before_exit_ns),
        };
        let in_progress = InProgress { wall_ns: until_ns.saturating_sub(open_ns), cpu_ns };
        let is_on_carrier = self.plan.has(Role::MOUNT) || self.met_virtual_thread();
        let may_have_come_later = self.unwatched_since_ns.is_some() && is_on_carrier;
        (self.outcome.watched != Watched::NestedSlots && !may_have_come_later)
            .then_some(in_progress)
    }

    /// Drops incidental calls: a slot also sees methods that the user did not name.
    fn keep_target_and_its_callees(&self, calls: &mut Vec<NamedCall>) {
        let mut target_end_ns = 0;
        calls.retain(|call| {
            if call.callee.symbol.method == self.plan.target.symbol.method {
                target_end_ns = call.raw.head.time_ns.max(target_end_ns);
            }
            call.raw.head.time_ns <= target_end_ns
        });
    }

    fn count_calls(&mut self, invocations: &[Invocation], target: MethodId) {
        for call in invocations {
            let lasted_ns = call.end_ns.saturating_sub(self.opened_ns);
            self.outcome.lasted_ns = self.outcome.lasted_ns.max(lasted_ns);
            self.outcome.slowed_io |= call.flags.contains(Flags::SLOWED_IO);
            if call.method != target {
                self.outcome.other_calls += 1;
            } else if call.exit != Exit::Unfinished {
                self.outcome.calls += 1;
                self.outcome.wall_ns += call.wall_ns;
            }
        }
    }

    /// The waits inside calls that keep their detail. Those of a call in progress are held.
    fn take_waits(&mut self, invocations: &[Invocation], is_last: bool) -> Vec<NamedWait> {
        let ended_ns = invocations.iter().map(|call| call.end_ns).max().unwrap_or(0);
        let overflowing = self.waits.len() > MAX_HELD_WAITS;
        let holds = !is_last && !overflowing && self.status.open_count != 0;
        let in_detail = |wait: &NamedWait| {
            let around = |call: &&Invocation| (call.start_ns..call.end_ns).contains(&wait.start_ns);
            invocations
                .iter()
                .filter(around)
                .any(|call| !call.flags.contains(Flags::STATISTICS_ONLY))
        };
        let due = self.waits.extract_if(.., |wait| !holds || wait.start_ns < ended_ns);
        due.filter(|wait| overflowing || in_detail(wait)).collect()
    }

    fn end(&self) -> WindowEnd {
        match (self.status().stop, self.stop_request) {
            (Stop::FULL, _) => WindowEnd::Full,
            (Stop::TRAPS_SPENT, _) => WindowEnd::TrapsSpent,
            (Stop::DEADLINE, _) => WindowEnd::Deadline,
            (Stop::OPEN | Stop::REQUESTED, Some((why, _))) => why,
            _ => WindowEnd::CodeChanged,
        }
    }
}
