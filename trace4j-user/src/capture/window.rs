//! One window, from arming it to writing what it caught.

use std::io;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use trace4j_ebpf::records::{Call, CallEnd, Callee, Head, Totals};
use trace4j_ebpf::window::{self as kernel, Role, Status, Stop};

use super::calls::{Correction, NamedCall, SLOWED_COPY_NS, probe_ns};
use super::kernel::{Breakpoints, ProbeCosts, Tables};
use super::losses::{self, Losses};
use super::now_ns;
use super::schedule::{Catch, WindowPlan};
use super::shared::Shared;
use super::sink::ThreadLabel;
use crate::hotspot::Hotspot;
use crate::naming::{Path, ResolvedCallee};
use crate::recording::*;

/// Stacks of waits that a window may take before the loader next looks at the budget.
pub const WAITS_AT_A_TIME: u32 = 64;

/// Waits that are held for the end of a long call; more are written without waiting for it.
const MAX_HELD_WAITS: usize = 4_096;

/// A window's programs may spend what the budget earns in this time; more if the user chose its length.
const PROGRAM_EARNINGS_NS: f64 = 0.2e9;
const CHOSEN_PROGRAM_EARNINGS_NS: f64 = 1e9;

pub struct NamedWait {
    pub start_ns: u64,
    pub duration_ns: u64,
    pub path: Path,
}

pub struct OpenWindow {
    pub tid: u32,
    pub plan: WindowPlan,
    pub opened_ns: u64,
    /// Why and when the loader asked it to take no more calls.
    pub stop_request: Option<(WindowEnd, u64)>,
    pub calls: Vec<NamedCall>,
    pub waits: Vec<NamedWait>,
    pub callees: FxHashMap<Callee, Option<ResolvedCallee>>,
    /// Calls that were in progress when it was disarmed, still to be named.
    pub unfinished: Vec<Call>,
    pub catch: Catch,
    id: u64,
    thread_index: u32,
    index: u32,
    breakpoints: Option<Breakpoints>,
    selection: Selection,
    part_opened_ns: u64,
    /// The status up to which it has been paid for, and up to which it has been written.
    charged: Status,
    written: Status,
    missed_traps: bool,
}

impl OpenWindow {
    /// `unwatched_since_ns` is for a named target.
    pub fn open(
        shared: &mut Shared,
        tid: u32,
        thread_index: u32,
        mut plan: WindowPlan,
        unwatched_since_ns: Option<u64>,
    ) -> Result<Self> {
        shared.windows_opened += 1;
        plan.kernel.serial = shared.windows_opened as u32;
        let earnings_ns =
            shared.options.length.map_or(PROGRAM_EARNINGS_NS, |_| CHOSEN_PROGRAM_EARNINGS_NS);
        plan.kernel.max_program_ns = (shared.options.budget * earnings_ns) as u32;
        let tables = &mut shared.kernel.tables;
        let index = tables
            .add_window(thread_index, plan.kernel, WAITS_AT_A_TIME)
            .context("no window is free")?;
        let breakpoints =
            shared.kernel.arm(tid, plan.watches(), plan.is_promising).inspect_err(|_| {
                shared.kernel.tables.remove_window(thread_index, index);
            })?;
        let opened_ns = now_ns();
        let named =
            |since_ns| Selection::Named { unwatched_before_ns: opened_ns.saturating_sub(since_ns) };
        Ok(Self {
            tid,
            plan,
            opened_ns,
            stop_request: None,
            calls: Vec::new(),
            waits: Vec::new(),
            callees: FxHashMap::default(),
            unfinished: Vec::new(),
            catch: Catch::default(),
            id: shared.windows_opened,
            thread_index,
            index,
            breakpoints: Some(breakpoints),
            selection: unwatched_since_ns.map_or(Selection::Sampled, named),
            part_opened_ns: opened_ns,
            charged: Status::default(),
            written: Status::default(),
            missed_traps: false,
        })
    }

    pub fn status(&self) -> &Status {
        &self.catch.status
    }

    /// Reads its status anew. Adds what it has cost since to `spent`, and returns that in all.
    pub fn poll(&mut self, shared: &Shared, spent: &mut Overhead) -> u64 {
        if self.breakpoints.is_some() {
            self.catch.status = shared.kernel.tables.window_status(self.index);
        }
        let (now, before) = (&self.catch.status, &self.charged);
        let costs = &shared.costs.typical;
        let before_ns = spent.spent_ns();
        let traps = now.totals.traps - before.totals.traps;
        spent.traps += traps;
        spent.traps_ns += traps * costs.trap_ns + (now.trap_program_ns - before.trap_program_ns);
        spent.switches_ns += (now.totals.switches - before.totals.switches) * costs.switch_ns()
            + (now.spent_switches - before.spent_switches) * costs.spent_switch_ns()
            + (now.switch_program_ns - before.switch_program_ns);
        // Only a running thread is interrupted: twice to arm it, and at the end to disarm it and to
        // close each watch. One that mostly sleeps is asleep then.
        let interrupts = |status: &Status| {
            let ends_running = status.done != 0 || status.totals.ticks != 0;
            2 * u64::from(has_run(status) && status.armed_off_cpu == 0)
                + u64::from(ends_running) * (1 + self.plan.watch_count as u64)
                + status.totals.disarms
                + status.woke_loader
                + status.totals.switches / kernel::SWITCHES_BETWEEN_CHECKS
        };
        let new_interrupts = interrupts(now).saturating_sub(interrupts(before));
        spent.arming_ns += new_interrupts * costs.tick_ns;
        if self.plan.kernel.watches_data != 0 && before.totals.io_bytes != 0 {
            let copied_bytes = now.totals.io_bytes.saturating_sub(before.totals.io_bytes);
            spent.traps_ns += (copied_bytes as f64 * SLOWED_COPY_NS) as u64;
        }
        let paths = &mut spent.paths;
        paths.inferred += now.paths.inferred - before.paths.inferred;
        paths.walked += now.paths.walked - before.paths.walked;
        paths.checked += now.paths.checked - before.paths.checked;
        paths.wrong += now.paths.wrong - before.paths.wrong;
        paths.inferred_ns += now.paths.inferred_ns - before.paths.inferred_ns;
        paths.walked_ns += now.paths.walked_ns - before.paths.walked_ns;
        self.charged = *now;
        let cost_ns = spent.spent_ns() - before_ns;
        self.catch.cost_ns += cost_ns;
        cost_ns
    }

    pub fn has_much_to_write(&self) -> bool {
        !self.calls.is_empty() || self.waits.len() > MAX_HELD_WAITS
    }

    /// A false pair needs an entry that was missed, and then the kernel's own count is higher.
    fn check_for_missed_traps(&mut self, shared: &Shared) {
        if let (true, Some(breakpoints)) = (has_run(&self.catch.status), &mut self.breakpoints) {
            let fired = breakpoints.entry_hits().unwrap_or(0);
            let seen = shared.kernel.tables.window_status(self.index).hits[0];
            self.missed_traps |= fired > u64::from(seen);
        }
    }

    pub fn pause(&mut self) -> io::Result<()> {
        self.breakpoints.as_mut().map_or(Ok(()), Breakpoints::pause)
    }

    pub fn resume(&mut self, tables: &Tables, paused_ns: u64) -> io::Result<()> {
        self.plan.kernel.quiet_until_ns += paused_ns;
        tables.prolong_quiet(self.index, paused_ns);
        self.breakpoints.as_mut().map_or(Ok(()), Breakpoints::resume)
    }

    pub fn thread_has_run(&self) -> bool {
        has_run(self.status())
    }

    pub fn allow_more_waits(&self, shared: &Shared) {
        shared.kernel.tables.allow_waits(self.index, self.status().waits_walked + WAITS_AT_A_TIME);
    }

    pub fn request_stop(&mut self, shared: &Shared, why: WindowEnd, at_ns: u64) {
        shared.kernel.tables.request_stop(self.index);
        self.stop_request.get_or_insert((why, at_ns));
        self.catch.status.open_count = shared.kernel.tables.window_status(self.index).open_count;
    }

    /// Since when it has taken no calls, and has only waited for those in progress.
    pub fn stopped_ns(&self) -> Option<u64> {
        let by_kernel = (self.status().stop != Stop::OPEN).then_some(self.status().stopped_ns);
        by_kernel.into_iter().chain(self.stop_request.map(|(_, at_ns)| at_ns)).min()
    }

    /// Keeps the calls that are proven to be still in progress, and counts the other open ones.
    pub fn disarm(&mut self, shared: &mut Shared, jvm: &Hotspot, losses: &mut Losses) {
        self.check_for_missed_traps(shared);
        let Some(breakpoints) = self.breakpoints.take() else { return };
        let armed = shared.kernel.tables.window_status(self.index);
        let end_ns = now_ns();
        drop(breakpoints);
        let window = shared.kernel.tables.remove_window(self.thread_index, self.index);
        self.catch.status = window.status;
        self.stop_request.get_or_insert((WindowEnd::Ended, end_ns));
        let open = window.open.iter().take(window.status.open_count as usize);
        let running = open
            .clone()
            .filter(|call| call.entry.start_ns < end_ns && self.is_running(jvm, call, &armed));
        let running: Vec<_> =
            running.map(|call| unfinished(&window, call, self.tid, end_ns)).collect();
        losses.add(losses::EXIT_NOT_SEEN, (open.count() - running.len()) as u64);
        self.unfinished = running;
    }

    /// Its exit would have been seen unless its code was thrown away.
    fn is_running(&self, jvm: &Hotspot, call: &kernel::OpenCall, armed: &Status) -> bool {
        let code = self.plan.target.code.as_ref().filter(|_| self.plan.kind == WindowKind::Code);
        let in_use = |nmethod: &crate::hotspot::Nmethod| {
            jvm.nmethod_with_id(nmethod.address, nmethod.compile_id).is_some_and(|now| now.in_use)
        };
        let frame_is_there = match self.plan.kind {
            WindowKind::Interpreter => jvm.memory.read::<u64>(call.key).is_some(),
            _ => jvm.memory.read(call.key) == Some(call.return_pc),
        };
        armed.open_count != 0 && frame_is_there && code.is_none_or(|code| in_use(&code.nmethod))
    }

    /// Writes the calls that have ended so far, and returns the time that calibrating took from
    /// the JVM. The part of a disarmed window is its last.
    pub fn write_part(
        &mut self,
        shared: &mut Shared,
        thread: &ThreadLabel,
        losses: &mut Losses,
        now_ns: u64,
    ) -> u64 {
        let status = self.catch.status;
        let is_last = self.breakpoints.is_none();
        self.check_for_missed_traps(shared);
        let mut calls = std::mem::take(&mut self.calls);
        if self.missed_traps {
            losses.add(losses::TRAPS_MISSED, calls.drain(..).count() as u64);
            self.stop_request.get_or_insert((WindowEnd::Deadline, now_ns));
        }
        let is_named = self.selection != Selection::Sampled;
        let (trap_ns, calibrating_ns) = match calls.last() {
            Some(call) => shared.costs.for_window(&mut shared.kernel, &status, call.raw.head.cpu),
            None => (shared.costs.typical.trap_ns, 0),
        };
        let correction = Correction {
            costs: ProbeCosts { trap_ns, ..shared.costs.typical },
            flags: self.plan.flags,
            watches_data: self.plan.kernel.watches_data != 0,
            counters: &shared.counters,
            slower_than_ns: shared.header.slower_than_ns,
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
        self.count_catch(&invocations, target);
        let thread = sink.thread(thread);
        for wait in self.take_waits(&invocations, is_last) {
            let NamedWait { start_ns, duration_ns, path } = wait;
            let (preempted, stack) = (path.is_none(), sink.stack(&path));
            sink.push(Record::Wait(Wait { thread, start_ns, duration_ns, preempted, stack }));
        }
        let open_ns = self.part_opened_ns.max(status.resumed_ns);
        let close_ns = self.stopped_ns().unwrap_or(now_ns).max(open_ns + 1);
        let dropped_calls = losses.add_dropped(&status.dropped, &self.written.dropped);
        let mut totals = Totals::default();
        totals.set_to_difference(&status.totals, &self.written.totals);
        let sees_only_target =
            self.plan.kind != WindowKind::Slot && !self.plan.has(Role::INNER_SLOT);
        sink.push(Record::Window(Window {
            id: self.id,
            thread,
            target,
            kind: self.plan.kind,
            selection: self.selection,
            open_ns,
            close_ns,
            end: if is_last { self.end() } else { WindowEnd::Continues },
            probe_ns: probe_ns(&totals, &correction.costs),
            trap_cost_ns: trap_ns as u32,
            untimed_calls: if sees_only_target { dropped_calls } else { 0 },
            invocations,
        }));
        if is_named {
            self.selection = Selection::Named { unwatched_before_ns: 0 };
        }
        (self.written, self.part_opened_ns, self.catch.closed_ns) = (status, close_ns, close_ns);
        calibrating_ns
    }

    /// Slots also see calls that the user did not ask for.
    fn keep_target_and_its_callees(&self, calls: &mut Vec<NamedCall>) {
        let mut target_end_ns = 0;
        calls.retain(|call| {
            if call.callee.symbol.method == self.plan.target.symbol.method {
                target_end_ns = call.raw.head.time_ns.max(target_end_ns);
            }
            call.raw.head.time_ns <= target_end_ns
        });
    }

    fn count_catch(&mut self, invocations: &[Invocation], target: MethodId) {
        for call in invocations {
            self.catch.slowed_io |= call.flags.contains(Flags::SLOWED_IO);
            if call.method != target {
                self.catch.other_calls += 1;
            } else if call.exit != Exit::Unfinished {
                self.catch.calls += 1;
                self.catch.wall_ns += call.wall_ns;
            }
        }
    }

    /// The waits inside calls that keep their detail. Those of a call in progress are held.
    fn take_waits(&mut self, invocations: &[Invocation], is_last: bool) -> Vec<NamedWait> {
        let ended_ns = invocations.iter().map(|call| call.end_ns).max().unwrap_or(0);
        let overflowing = self.waits.len() > MAX_HELD_WAITS;
        let holds = !is_last && !overflowing && self.catch.status.open_count != 0;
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

fn has_run(status: &Status) -> bool {
    status.totals.traps + status.totals.ticks + status.totals.switches != 0
}

fn unfinished(window: &kernel::Window, call: &kernel::OpenCall, tid: u32, end_ns: u64) -> Call {
    let mut spent = Totals::default();
    spent.set_to_difference(&window.status.totals, &call.totals);
    if window.off_cpu_since_ns != 0 {
        spent.off_cpu_ns += end_ns.saturating_sub(window.off_cpu_since_ns);
    }
    let head = Head { tid, time_ns: end_ns, ..Head::default() };
    Call {
        head,
        window_serial: window.plan.serial,
        end: CallEnd::IN_PROGRESS,
        entry: call.entry,
        spent,
    }
}
