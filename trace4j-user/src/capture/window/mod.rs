//! One window, from arming it to disarming it.

mod writing;

use std::io;

use anyhow::Result;
use rustc_hash::FxHashMap;
use trace4j_ebpf::records::{Call, CallEnd, Callee, Head, Totals};
use trace4j_ebpf::window::{self as kernel, Role, Status, Stop};

use super::aim::WindowPlan;
use super::calls::NamedCall;
use super::kernel::{Breakpoints, Tables};
use super::losses::{self, Losses};
use super::now_ns;
use super::remounts::Cover;
use super::schedule::{Order, Outcome, Progress, Watched};
use super::shared::Shared;
use crate::hotspot::Hotspot;
use crate::naming::{Path, ResolvedCallee};
use crate::recording::*;

/// Stacks of waits that a window may take before the loader checks the budget again.
pub const WAITS_AT_A_TIME: u32 = 64;

/// Waits that are held for the end of a long call; more are written without waiting for it.
const MAX_HELD_WAITS: usize = 4_096;

/// A window's programs may spend what the budget earns in this time; more if the user chose its
/// length.
const PROGRAM_EARNINGS_NS: f64 = 0.2e9;
const CHOSEN_PROGRAM_EARNINGS_NS: f64 = 1e9;

pub struct NamedWait {
    pub start_ns: u64,
    pub duration_ns: u64,
    pub path: Path,
}

pub struct OpenWindow {
    pub order: Order,
    pub plan: WindowPlan,
    pub opened_ns: u64,
    /// Its breakpoints were sure to be armed by then.
    armed_by_ns: u64,
    /// Why and when the loader asked it to take no more calls.
    pub stop_request: Option<(WindowEnd, u64)>,
    pub calls: Vec<NamedCall>,
    pub waits: Vec<NamedWait>,
    pub callees: FxHashMap<Callee, Option<ResolvedCallee>>,
    /// Calls that were in progress when it was disarmed, still to be named.
    pub unfinished: Vec<Call>,
    pub outcome: Outcome,
    /// When the thread was last seen in the target.
    seen_inside_ns: u64,
    status: Status,
    id: u64,
    thread_index: u32,
    index: u32,
    breakpoints: Option<Breakpoints>,
    /// For a named target, since when it has gone unwatched on this thread.
    unwatched_since_ns: Option<u64>,
    /// When its last part closed.
    written_until_ns: Option<u64>,
    /// Calls of the target in the parts so far, timed or not.
    written_calls: u32,
    charged_until_ns: u64,
    /// The status when the window was last charged to the budget, and when it was last written.
    charged: Status,
    written: Status,
    missed_traps: bool,
}

impl OpenWindow {
    pub fn open(
        shared: &mut Shared,
        order: Order,
        thread_index: u32,
        mut plan: WindowPlan,
        unwatched_since_ns: Option<u64>,
    ) -> Result<Self> {
        shared.windows_opened += 1;
        plan.kernel.serial = shared.windows_opened as u32;
        let earnings_ns =
            shared.options.length.map_or(PROGRAM_EARNINGS_NS, |_| CHOSEN_PROGRAM_EARNINGS_NS);
        plan.kernel.max_program_ns = (shared.options.budget * earnings_ns) as u32;
        // Other kinds would go on trapping for long after they are full.
        let disarms_itself = plan.has(Role::RETURN) && !plan.has(Role::INNER_SLOT);
        plan.kernel.is_quiet = u64::from(disarms_itself && !order.is_replaced_at_once);
        let tables = &mut shared.kernel.tables;
        let index = tables
            .add_window(thread_index, plan.kernel, WAITS_AT_A_TIME)
            .ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE))?;
        let breakpoints =
            shared.kernel.arm(order.tid, plan.watches(), order.is_promising).inspect_err(|_| {
                shared.kernel.tables.remove_window(thread_index, index);
            })?;
        // A running thread is watched only once it has been interrupted for that.
        let armed_by_ns = now_ns();
        let opened_ns = armed_by_ns.min(breakpoints.armed_ns + 2 * shared.costs.typical.tick_ns);
        if order.deadline_ns != 0 {
            plan.kernel.deadline_ns = opened_ns + order.deadline_ns;
            shared.kernel.tables.set_deadline(index, plan.kernel.deadline_ns);
        }
        let watched = match plan.kind {
            _ if plan.has(Role::INNER_SLOT) => Watched::NestedSlots,
            WindowKind::Slot => Watched::Slot,
            _ => Watched::Method,
        };
        let slowed_loop = plan.flags.contains(Flags::SLOWED_LOOP);
        Ok(Self {
            order,
            plan,
            opened_ns,
            armed_by_ns,
            stop_request: None,
            calls: Vec::new(),
            waits: Vec::new(),
            callees: FxHashMap::default(),
            unfinished: Vec::new(),
            outcome: Outcome { watched, slowed_loop, ..Outcome::default() },
            seen_inside_ns: 0,
            status: Status::default(),
            id: shared.windows_opened,
            thread_index,
            index,
            breakpoints: Some(breakpoints),
            unwatched_since_ns,
            written_until_ns: None,
            written_calls: 0,
            charged_until_ns: opened_ns,
            charged: Status::default(),
            written: Status::default(),
            missed_traps: false,
        })
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    /// Reads its status anew. Adds what it has cost since to `spent`.
    pub fn poll(&mut self, shared: &Shared, spent: &mut Overhead, now_ns: u64) -> Progress {
        if self.breakpoints.is_some() {
            self.status = shared.kernel.tables.window_status(self.index);
        }
        // The kernel notices a deadline only when the thread traps or is sampled.
        let deadline_ns = self.plan.kernel.deadline_ns;
        if (1..=now_ns).contains(&deadline_ns) {
            self.stop_request.get_or_insert((WindowEnd::Deadline, deadline_ns));
        }
        let (now, before) = (&self.status, &self.charged);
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
            2 * u64::from(has_run(status) && status.arrived_ns == 0)
                + u64::from(ends_running) * (1 + self.plan.watch_count as u64)
                + status.totals.disarms
                + status.woke_loader
                + status.totals.switches / kernel::SWITCHES_BETWEEN_CHECKS
        };
        let new_interrupts = interrupts(now).saturating_sub(interrupts(before));
        spent.arming_ns += new_interrupts * costs.tick_ns;
        if self.plan.kernel.watches_data != 0 && before.totals.io_bytes != 0 {
            let copied_bytes = now.totals.io_bytes.saturating_sub(before.totals.io_bytes);
            spent.traps_ns += (copied_bytes as f64 * shared.kernel_costs.copied_byte_ns) as u64;
        }
        let paths = &mut spent.paths;
        paths.inferred += now.paths.inferred - before.paths.inferred;
        paths.walked += now.paths.walked - before.paths.walked;
        paths.checked += now.paths.checked - before.paths.checked;
        paths.wrong += now.paths.wrong - before.paths.wrong;
        paths.inferred_ns += now.paths.inferred_ns - before.paths.inferred_ns;
        paths.walked_ns += now.paths.walked_ns - before.paths.walked_ns;
        let (calls, cost_ns) = (now.taken - before.taken, spent.spent_ns() - before_ns);
        let until_ns = self.stopped_ns().unwrap_or(now_ns).max(self.charged_until_ns);
        let watched_ns = until_ns - std::mem::replace(&mut self.charged_until_ns, until_ns);
        self.charged = self.status;
        self.outcome.cost_ns += cost_ns;
        Progress { cost_ns, calls, watched_ns }
    }

    pub fn registers(&self) -> usize {
        self.plan.watch_count
    }

    /// Returns whether that has freed a register.
    pub fn give_up_echo(&mut self) -> bool {
        let breakpoints = self.breakpoints.as_mut().filter(|_| self.plan.give_up_echo());
        breakpoints.map(Breakpoints::close_last).is_some()
    }

    pub fn has_much_to_write(&self) -> bool {
        !self.calls.is_empty() || self.waits.len() > MAX_HELD_WAITS
    }

    /// An exit is paired with the wrong entry only if an entry was missed. Then perf's own count of
    /// hits is higher than the program's.
    fn check_for_missed_traps(&mut self, shared: &Shared) {
        if let (true, Some(breakpoints)) = (has_run(&self.status), &mut self.breakpoints) {
            let fired = breakpoints.entry_hits().unwrap_or(0);
            let seen = shared.kernel.tables.window_status(self.index).hits[0];
            self.missed_traps |= fired > u64::from(seen);
        }
    }

    pub fn pause(&mut self, tables: &Tables) -> io::Result<()> {
        tables.set_deadline(self.index, 0);
        self.breakpoints.as_mut().map_or(Ok(()), Breakpoints::pause)
    }

    pub fn resume(&mut self, tables: &Tables, paused_ns: u64) -> io::Result<()> {
        if self.plan.kernel.deadline_ns != 0 {
            self.plan.kernel.deadline_ns += paused_ns;
            tables.set_deadline(self.index, self.plan.kernel.deadline_ns);
        }
        self.charged_until_ns += paused_ns;
        self.breakpoints.as_mut().map_or(Ok(()), Breakpoints::resume)
    }

    /// Notes that the thread was seen in the target. If the window never traps, that call began
    /// before it and outlasts it.
    pub fn note_seen_inside(&mut self, time_ns: u64) {
        self.seen_inside_ns = self.seen_inside_ns.max(time_ns);
    }

    pub fn met_virtual_thread(&self) -> bool {
        self.status.stop == Stop::NEEDS_MOUNT
    }

    /// The time in which the window saw every entry and exit, up to the last poll. `None` unless it
    /// is on a carrier, and sees exits at any stack height.
    pub fn cover(&self) -> Option<Cover> {
        let has_slots = [Role::SLOT, Role::INNER_SLOT, Role::EXIT_SLOT].map(|it| self.plan.has(it));
        let sees_all = !has_slots.contains(&true) && self.plan.kernel.exits_by_slot == 0;
        let until_ns = self.stopped_ns().unwrap_or(u64::MAX).min(self.charged_until_ns);
        (sees_all && self.plan.has(Role::MOUNT)).then_some(Cover {
            code: (self.plan.kernel.method, self.plan.kernel.code_id),
            from_ns: self.armed_by_ns,
            until_ns: if self.missed_traps { 0 } else { until_ns },
        })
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
        self.status.open_count = shared.kernel.tables.window_status(self.index).open_count;
    }

    /// When the window stopped taking calls, and began to wait for those in progress.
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
        self.status = window.status;
        self.stop_request.get_or_insert((WindowEnd::Ended, end_ns));
        let open_at_end = window.status.open_count != 0;
        let open = window.open.iter().take(window.status.open_count as usize);
        let running = open
            .clone()
            .filter(|call| call.entry.start_ns < end_ns && self.is_running(jvm, call, &armed));
        let running: Vec<_> =
            running.map(|call| unfinished(&window, call, self.order.tid, end_ns)).collect();
        losses.add(losses::EXIT_NOT_SEEN, (open.count() - running.len()) as u64);
        self.unfinished = running;
        self.outcome.entries = self.status.taken;
        self.outcome.saw_earlier_exit = self.status.unpaired_exits != 0;
        self.outcome.thread_cpu_ns = self.status.totals.ticks * shared.header.sample_period_ns;
        let Totals { ticks, switches, .. } = self.status.totals;
        self.outcome.has_slept_through = ticks == 0 && switches <= 1 && self.status.taken == 0;
        if open_at_end {
            self.outcome.lasted_ns = end_ns - self.opened_ns;
        }
    }

    /// Whether an open call is still running. Its exit would have been seen unless its code was
    /// discarded.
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
