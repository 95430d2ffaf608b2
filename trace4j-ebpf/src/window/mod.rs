//! A window: up to four breakpoints on one thread, and the pairing of their traps into calls.
//!
//! A call is reported only if its entry and its exit were both seen, at the same place on the
//! stack and with the same return address, and no trap can have been missed in between.

mod status;

use bytemuck::{Pod, Zeroable};

pub use self::status::{Dropped, PathTally, Status, Stop};
use crate::classify::{Step, StepKind};
use crate::machine::{Machine, index_below};
use crate::records::{Call, CallEnd, Entry, Totals};
use crate::tables::MAX_COUNTERS;

pub const MAX_WATCHES: usize = 4;
pub const MAX_OPEN_CALLS: usize = 8;
pub const MAX_ECHOES: usize = 8;

/// Only the top byte of a slot is watched, so that the kernel can read the address in it.
pub const SLOT_WATCH_OFFSET: u64 = 7;

/// The loader is woken to check the budget after so many switches of a watched thread.
pub const SWITCHES_BETWEEN_CHECKS: u64 = 256;

/// A switch of a thread with armed watches costs as much as so many once they are spent.
pub const SPENT_SWITCHES_PER_ARMED_SWITCH: u64 = 4;

/// Waking the loader costs about as much as so many switches with spent watches.
const SPENT_SWITCHES_PER_WAKE_UP: u64 = 64;

/// Waiting for a first call is dear on a thread that often sleeps, so its switches count too.
const SWITCHES_PER_IDLE_TICK: u64 = 64;

shared_enum!(Role {
    UNUSED = 0,
    /// Execute breakpoints in a compiled method.
    ENTRY = 1,
    RETURN = 2,
    THROW = 3,
    /// The slot of a return address, for every call through it.
    SLOT = 4,
    /// The same, a level further in; its calls do not count towards the window's length.
    INNER_SLOT = 5,
    /// The same, just for the exits of calls that an `ENTRY` began.
    EXIT_SLOT = 6,
    /// Fields of a method that the interpreter reads on its way in and on its way out.
    INTERPRETER_ENTRY = 7,
    INTERPRETER_EXIT = 8,
    /// Where a carrier notes which virtual thread it runs.
    MOUNT = 9,
    /// These trap right after an exit or right before an entry, to show what a trap costs.
    ECHO_AFTER = 10,
    ECHO_BEFORE = 11,
});

impl Role {
    pub fn is_on_code(self) -> bool {
        matches!(self, Self::ENTRY | Self::RETURN | Self::THROW | Self::ECHO_AFTER)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Watch {
    pub address: u64,
    pub role: Role,
    /// The kernel disarms it after this many traps.
    pub limit: u32,
}

/// What the loader asks of a window.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Plan {
    pub watches: [Watch; MAX_WATCHES],
    /// The `Method` of an interpreter window.
    pub method: u64,
    pub compile_id_address: u64,
    /// The compile id, or in an interpreter window the method's id: by this an entry notices that
    /// something else has taken its target's place.
    pub code_id: u32,
    /// How many calls to take.
    pub length: u32,
    /// Nonzero if exits are seen only at the `EXIT_SLOT` watches.
    pub exits_by_slot: u32,
    pub serial: u32,
    /// It stops after so many samples of its thread: without a call, and in all. 0 for never.
    pub idle_ticks: u32,
    pub max_ticks: u32,
    /// Nonzero if any watch is on data rather than on code.
    pub watches_data: u32,
    /// It stops when its traps have spent so long in the program, as on very deep stacks. 0 for never.
    pub max_program_ns: u32,
    /// It takes no call from this time on. 0 for never.
    pub deadline_ns: u64,
    /// Nonzero if the loader need not be woken when it is full.
    pub is_quiet: u64,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct OpenCall {
    pub key: u64,
    pub return_pc: u64,
    pub entry: Entry,
    pub totals: Totals,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Window {
    pub plan: Plan,
    /// The loader sets these two while the window is open.
    pub stop_requested: u32,
    pub waits_allowed: u32,
    pub status: Status,
    /// Nonzero if an echo may follow the last trap.
    pub awaits_echo: u64,
    /// Where the last trap was, and when its program ended.
    pub trap_pc: u64,
    pub trap_sp: u64,
    pub trap_end_ns: u64,
    /// Nonzero if the thread lost the CPU there, before it ran on.
    pub preempted_in_trap: u64,
    /// When the thread left the CPU inside a call, and where it was.
    pub off_cpu_since_ns: u64,
    pub wait_path: u64,
    /// When it left the CPU before any entry or exit was seen.
    pub left_early_ns: u64,
    pub reports_wait: u64,
    /// What switches have cost since it was over, counted in those with spent watches.
    pub lingering_switches: u64,
    /// Added to a CPU's counters, these give the thread's.
    pub counter_offsets: [u64; MAX_COUNTERS],
    pub open: [OpenCall; MAX_OPEN_CALLS],
}

/// What the program has to do after [`Window::pair`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Action {
    Nothing,
    /// Find the call's path, and [`Window::begin`] it.
    Begin,
    /// [`Window::finish`] the innermost call.
    Finish,
    /// Finish every open call as unmounted.
    FinishAll,
    /// Report the step, which may concern a call that came with its virtual thread.
    Stray,
}

impl Window {
    #[inline(always)]
    pub fn innermost(&mut self) -> &mut OpenCall {
        &mut self.open[index_below::<MAX_OPEN_CALLS>(self.status.open_count.wrapping_sub(1))]
    }

    /// Drops the calls whose frames are gone, now that the stack has been seen to end at `sp`.
    #[inline(always)]
    pub fn unwind_to(&mut self, machine: impl Machine, sp: u64) {
        if self.status.open_count != 0 && self.innermost().key < sp {
            self.drop_calls_below(machine, sp);
        }
    }

    #[inline(never)]
    fn drop_calls_below(&mut self, machine: impl Machine, sp: u64) {
        machine.repeat(MAX_OPEN_CALLS as u32, |_| {
            let gone = self.status.open_count != 0 && self.innermost().key < sp;
            if gone {
                self.drop_innermost();
            }
            gone
        });
    }

    /// For the running thread. It may not have been seen to take the CPU.
    #[inline(always)]
    pub fn note_running(&mut self) {
        if core::mem::take(&mut self.off_cpu_since_ns) != 0 {
            self.note_skipped_switch();
        }
    }

    /// The open calls' CPU time is not known.
    #[inline(always)]
    pub fn note_skipped_switch(&mut self) {
        let status = &mut self.status;
        count(&mut status.dropped.switch_skipped, core::mem::take(&mut status.open_count));
    }

    #[inline(always)]
    fn drop_innermost(&mut self) {
        self.status.open_count = self.status.open_count.wrapping_sub(1);
        count(&mut self.status.dropped.exit_not_seen, 1);
    }

    #[inline(always)]
    fn stop(&mut self, why: Stop, now_ns: u64) {
        if self.status.stop == Stop::OPEN {
            (self.status.stop, self.status.stopped_ns) = (why, now_ns);
        }
    }

    #[inline(always)]
    fn stop_if_due(&mut self, now_ns: u64) {
        let deadline_ns = self.plan.deadline_ns;
        if deadline_ns != 0 && now_ns >= deadline_ns {
            self.stop(Stop::DEADLINE, deadline_ns);
        } else if self.stop_requested != 0 {
            self.stop(Stop::REQUESTED, now_ns);
        }
    }

    #[inline(always)]
    fn watches(&self, role: Role, address: Option<u64>) -> bool {
        let is = |watch: &Watch| watch.role == role && address.is_none_or(|at| watch.address == at);
        self.plan.watches.iter().any(is)
    }

    #[inline(always)]
    pub fn is_on_carrier(&self) -> bool {
        self.watches(Role::MOUNT, None)
    }

    /// Takes in what a trap proved. `carrying` says that a virtual thread is mounted.
    #[inline(always)]
    pub fn pair(
        &mut self,
        machine: impl Machine,
        step: &Step,
        carrying: bool,
        now_ns: u64,
    ) -> Action {
        self.note_running();
        // The frames have mostly left the stack by then, and must not be taken for gone.
        if step.kind == StepKind::MOUNT_CHANGED {
            return Action::FinishAll;
        }
        self.unwind_to(machine, step.key);
        let at_innermost = self.status.open_count != 0 && self.innermost().key == step.key;
        let same_call = at_innermost && self.innermost().return_pc == step.return_pc;
        let status = &mut self.status;
        match step.kind {
            StepKind::LEAVE if same_call => return Action::Finish,
            StepKind::TOUCH if same_call => {}
            StepKind::LEAVE if !at_innermost => {
                if status.has_seen_nothing() {
                    status.first_exit_ns = now_ns;
                }
                count(&mut status.unpaired_exits, 1);
            }
            StepKind::FRAMES_REPLACED => {
                count(&mut status.dropped.frame_replaced, core::mem::take(&mut status.open_count));
            }
            StepKind::CODE_REPLACED => {
                count(&mut status.dropped.exit_not_seen, core::mem::take(&mut status.open_count));
                self.stop(Stop::CODE_REPLACED, now_ns);
            }
            StepKind::OTHER => {}
            _ if at_innermost => self.drop_innermost(),
            _ => {}
        }
        self.stop_if_due(now_ns);
        match step.kind {
            StepKind::LEAVE | StepKind::FRAMES_REPLACED
                if self.status.open_count == 0 && self.is_on_carrier() =>
            {
                return Action::Stray;
            }
            _ if !self.takes_calls() => {}
            StepKind::ENTER => return self.admit(step, carrying, now_ns),
            StepKind::ENTER_UNKNOWN => count(&mut self.status.dropped.callee_unknown, 1),
            _ => {}
        }
        Action::Nothing
    }

    /// A window that is full still takes the inner calls of its last one.
    #[inline(always)]
    fn takes_calls(&self) -> bool {
        let inside = self.status.open_count != 0 && self.watches(Role::INNER_SLOT, None);
        self.status.stop == Stop::OPEN || inside && !self.has_overspent()
    }

    #[inline(always)]
    fn has_overspent(&self) -> bool {
        let max_program_ns = u64::from(self.plan.max_program_ns);
        max_program_ns != 0 && self.status.trap_program_ns > max_program_ns
    }

    #[inline(always)]
    fn admit(&mut self, step: &Step, carrying: bool, now_ns: u64) -> Action {
        let slot_watch = Some(step.key.wrapping_add(SLOT_WATCH_OFFSET));
        if carrying && !self.is_on_carrier() {
            count(&mut self.status.dropped.on_virtual_thread, 1);
            self.stop(Stop::NEEDS_MOUNT, now_ns);
        } else if self.plan.exits_by_slot != 0 && !self.watches(Role::EXIT_SLOT, slot_watch) {
            count(&mut self.status.dropped.exit_not_watched, 1);
            if self.status.open_count == 0 {
                self.status.missed_slot = step.key;
                self.stop(Stop::NEEDS_SLOT, now_ns);
            }
        } else if self.status.open_count as usize >= MAX_OPEN_CALLS {
            count(&mut self.status.dropped.nested_too_deep, 1);
        } else {
            return Action::Begin;
        }
        Action::Nothing
    }

    /// Opens a call, which starts from the present totals.
    #[inline(always)]
    pub fn begin(&mut self, step: &Step, role: Role, now_ns: u64) -> &mut Entry {
        if role != Role::INNER_SLOT {
            count(&mut self.status.taken, 1);
            self.status.slot_changes += u64::from(self.status.last_slot != step.key);
            self.status.last_slot = step.key;
            if self.status.taken >= self.plan.length {
                self.stop(Stop::FULL, now_ns);
            }
        }
        let call = &mut self.open[index_below::<MAX_OPEN_CALLS>(self.status.open_count)];
        count(&mut self.status.open_count, 1);
        (call.key, call.return_pc) = (step.key, step.return_pc);
        call.totals = self.status.totals;
        (call.entry.start_ns, call.entry.callee) = (now_ns, step.callee);
        &mut call.entry
    }

    /// Closes the innermost call at the present totals.
    #[inline(always)]
    pub fn finish(&mut self, end: CallEnd, record: &mut Call) {
        self.status.open_count = self.status.open_count.wrapping_sub(1);
        let call = &self.open[index_below::<MAX_OPEN_CALLS>(self.status.open_count)];
        (record.window_serial, record.end, record.entry) = (self.plan.serial, end, call.entry);
        record.spent.set_to_difference(&self.status.totals, &call.totals);
    }

    /// Counts a trap of a watch against its limit. Traps after the last go unseen, so no call
    /// that depends on that watch may stay open.
    #[inline(always)]
    pub fn spend(&mut self, machine: impl Machine, watch_index: u32, now_ns: u64) {
        let index = index_below::<MAX_WATCHES>(watch_index);
        count(&mut self.status.hits[index], 1);
        if self.has_overspent() {
            self.stop(Stop::TRAPS_SPENT, now_ns);
        }
        let Watch { address, role, limit } = self.plan.watches[index];
        if self.status.hits[index] < limit || matches!(role, Role::ECHO_AFTER | Role::ECHO_BEFORE) {
            return;
        }
        self.stop(Stop::TRAPS_SPENT, now_ns);
        let exits_not_seen = self.status.dropped.exit_not_seen;
        if role == Role::INNER_SLOT {
            self.status.totals.disarms = self.status.totals.disarms.wrapping_add(1);
            self.unwind_to(machine, address);
        } else {
            self.unwind_to(machine, u64::MAX);
        }
        let dropped = &mut self.status.dropped;
        count(&mut dropped.traps_spent, dropped.exit_not_seen.wrapping_sub(exits_not_seen));
        dropped.exit_not_seen = exits_not_seen;
    }

    /// Intel CPUs report a call's write to a slot and the breakpoint at its target in one exception.
    /// The entry leads the group, so the slot comes second, with the thread where it was.
    #[inline(always)]
    pub fn shares_exception(&self, watch_index: u32, pc: u64, sp: u64) -> bool {
        let watch = &self.plan.watches[index_below::<MAX_WATCHES>(watch_index)];
        watch.address == sp.wrapping_add(SLOT_WATCH_OFFSET)
            && pc == self.trap_pc
            && sp == self.trap_sp
    }

    /// Notes the time since the previous trap if nothing ran in between.
    #[inline(always)]
    pub fn hear_echo(&mut self, role: Role, cpu: u32, now_ns: u64) {
        let is_awaited = core::mem::take(&mut self.awaits_echo) != 0;
        let status = &mut self.status;
        if is_awaited && matches!(role, Role::ECHO_AFTER | Role::INTERPRETER_ENTRY) {
            let gap_ns = now_ns.wrapping_sub(self.trap_end_ns).min(u64::from(u32::MAX)) as u32;
            status.echoes_ns[index_below::<MAX_ECHOES>(status.echo_count)] = gap_ns;
            status.echo_cpu = cpu;
            count(&mut status.echo_count, 1);
        }
    }

    /// Whether an echo can be timed from the end of this trap.
    #[inline(always)]
    pub fn may_echo(role: Role, step: &Step) -> bool {
        role == Role::ECHO_BEFORE || step.kind == StepKind::LEAVE && role != Role::INTERPRETER_EXIT
    }

    /// Counts a clock sample of the thread. Deadlines go by these, so a thread that rests keeps its window.
    #[inline(always)]
    pub fn tick(&mut self, now_ns: u64) {
        if self.status.done != 0 {
            return;
        }
        self.status.totals.ticks = self.status.totals.ticks.wrapping_add(1);
        self.check_deadline(now_ns);
    }

    #[inline(always)]
    pub fn check_deadline(&mut self, now_ns: u64) {
        let Totals { ticks, switches, .. } = self.status.totals;
        let (ticks, limit) = match self.status.taken {
            0 => (ticks.wrapping_add(switches / SWITCHES_PER_IDLE_TICK), self.plan.idle_ticks),
            _ => (ticks, self.plan.max_ticks),
        };
        if limit != 0 && ticks >= u64::from(limit) {
            self.stop(Stop::DEADLINE, now_ns);
        }
    }

    /// The first watch leads the others.
    #[inline(always)]
    pub fn has_disarmed_itself(&self) -> bool {
        self.status.hits[0] >= self.plan.watches[0].limit
    }

    #[inline(always)]
    pub fn is_over(&self) -> bool {
        self.status.stop != Stop::OPEN && self.status.open_count == 0
    }

    /// True once, when the window has nothing more to catch and the loader should know it.
    #[inline(always)]
    pub fn calls_for_closing(&mut self, now_ns: u64) -> bool {
        self.stop_if_due(now_ns);
        if self.status.done != 0 || !self.is_over() {
            return false;
        }
        let wakes = self.status.stop != Stop::FULL || self.plan.is_quiet == 0;
        self.status.done = 1;
        self.status.woke_loader = self.status.woke_loader.wrapping_add(wakes.into());
        wakes
    }

    /// For each switch. True once, when leaving the window to the loader's next look has cost as
    /// much as waking the loader does.
    #[inline(always)]
    pub fn has_lingered(&mut self, now_ns: u64) -> bool {
        self.stop_if_due(now_ns);
        if !self.is_over() || self.lingering_switches >= SPENT_SWITCHES_PER_WAKE_UP {
            return false;
        }
        let cost = if self.has_disarmed_itself() { 1 } else { SPENT_SWITCHES_PER_ARMED_SWITCH };
        self.lingering_switches = self.lingering_switches.wrapping_add(cost);
        let wakes = self.lingering_switches >= SPENT_SWITCHES_PER_WAKE_UP;
        self.status.woke_loader = self.status.woke_loader.wrapping_add(wakes.into());
        wakes
    }
}

#[inline(always)]
pub fn count(counter: &mut u32, more: u32) {
    *counter = counter.wrapping_add(more);
}
