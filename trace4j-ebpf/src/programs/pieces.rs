//! Keeps each thread's [`Work`] up to date, and reports on the threads that the loader follows.

use aya_ebpf::programs::{BtfTracePointContext, PerfEventContext};
use trace4j_ebpf::classify::StepKind;
use trace4j_ebpf::machine::{Machine, at, index_below};
use trace4j_ebpf::meter::Meter;
use trace4j_ebpf::records::{CallEnd, Headway, Milestone, MilestoneKind, Pause, RecordKind};
use trace4j_ebpf::tables::{JvmEntry, ThreadEntry};
use trace4j_ebpf::walk::JavaThread;
use trace4j_ebpf::window::{Role, SLOT_WATCH_OFFSET, Watch};
use trace4j_ebpf::work::{Origin, PROBE, RETURN_WATCHES, Work};

use crate::kernel::{self, Current, Task};
use crate::maps::{self, Owner, Scratch, Wake};
use crate::paths;

const FUTEX: u64 = 202;

/// A shorter pause whose stack was not taken is only added to the totals.
const MIN_REPORTED_PAUSE_NS: u64 = 200_000;

#[inline(always)]
fn adopt_if_new(work: &mut Work, task: Task, now_ns: u64) {
    if work.is_new() {
        work.adopt(task.start_ns(), task.cpu_ns(), now_ns);
    }
}

/// Ends a wait whose end the kernel did not show. Samples bound the CPU time that this hides, and
/// nothing would bound a wait that counted as CPU time.
///
/// The tracepoints' scratch is free, as they run with interrupts off and this is never in an NMI.
#[inline(always)]
fn note_running(thread: &ThreadEntry, work: &mut Work, task: Task, now_ns: u64) {
    adopt_if_new(work, task, now_ns);
    if work.has_skipped_a_switch() {
        end_pause(thread, work, now_ns);
    }
}

#[inline(never)]
fn report(work: &Work, scratch: &mut Scratch, kind: MilestoneKind, watch: u32) {
    let (head, piece, now) = (scratch.head, work.brief.piece, work.last);
    scratch.milestone = Milestone { head, kind, watch, piece, now };
    scratch.milestone.head.kind = RecordKind::MILESTONE;
    // A watch goes on trapping until the loader takes it away.
    let is_watched = work.watches.iter().any(|watch| watch.slot != 0);
    maps::send(&scratch.milestone, if is_watched { Wake::Now } else { Wake::IfFilling });
}

#[inline(always)]
fn observe(jvm: &JvmEntry, thread: &ThreadEntry, work: &mut Work, scratch: &mut Scratch) {
    let (place, now_ns) = ((&jvm.layout, &thread.stack), scratch.head.time_ns);
    if work.observe(Current, &place, &mut scratch.words, now_ns) && work.orders.is_followed != 0 {
        report(work, scratch, MilestoneKind::CHANGED, 0);
    }
}

/// For the running thread.
#[inline(always)]
pub fn headway(thread: &ThreadEntry, allocated_bytes: u64, now_ns: u64) -> Headway {
    let busy = maps::work(thread).map(|work| (work.woke.time_ns, work.busy_cpu_ns(now_ns)));
    let (woke_ns, busy_cpu_ns) = busy.unwrap_or_default();
    Headway { allocated_bytes, woke_ns, busy_cpu_ns }
}

/// `scratch` has the sample's head and registers.
#[inline(never)]
pub fn sample(jvm: &JvmEntry, scratch: &mut Scratch) {
    let Some(thread) = maps::thread(scratch.head.tid) else { return };
    let Some(work) = maps::work(thread) else { return };
    note_running(thread, work, Task::current(), scratch.head.time_ns);
    let io_bytes = Task::current().io_bytes();
    work.recent_io_bytes =
        if work.io_bytes == 0 { 0 } else { io_bytes.wrapping_sub(work.io_bytes) };
    work.io_bytes = io_bytes;
    // The loader may have taken a thread that it had never seen run for a sleeping one.
    work.brief.idle_switch = 0;
    work.registers.sp = scratch.walker.registers.sp;
    observe(jvm, thread, work, scratch);
}

/// Returns whether the stack is wanted, for [`note_path`]. The common case, a worker that goes
/// idle, calls no function: returns are slow where they are not predicted.
#[inline(always)]
pub fn leave_cpu(thread: &ThreadEntry, task: Task, is_preempted: bool, now_ns: u64) -> bool {
    let Some(work) = maps::work(thread) else { return false };
    note_running(thread, work, task, now_ns);
    work.syscall = kernel::load_registers_and_syscall(task, &mut work.registers);
    let is_idle = work.leave_cpu(Current, &thread.stack, is_preempted, now_ns);
    if work.has_overdue_probe() {
        give_up_probe(thread, work, now_ns);
    }
    (work.orders.is_followed != 0 || !is_idle && !work.try_to_pause_unobserved())
        && begin_pause(thread, work, is_idle, now_ns)
}

#[inline(never)]
fn give_up_probe(thread: &ThreadEntry, work: &mut Work, now_ns: u64) {
    work.orders.probe_until_switch = 0;
    if work.watches[PROBE].slot != 0
        && let Some(jvm) = maps::jvm(thread.jvm_index)
        && let Some(scratch) = maps::scratch(Owner::Tracepoint)
    {
        scratch.head = kernel::head(RecordKind::MILESTONE, jvm, thread.tid, now_ns);
        report(work, scratch, MilestoneKind::LOST, PROBE as u32);
        work.watches[PROBE].slot = 0;
    }
}

#[inline(never)]
fn begin_pause(thread: &ThreadEntry, work: &mut Work, is_idle: bool, now_ns: u64) -> bool {
    let (is_followed, is_preempted) = (work.orders.is_followed != 0, work.is_preempted != 0);
    let Some(jvm) = maps::jvm(thread.jvm_index) else { return false };
    let Some(scratch) = maps::scratch(Owner::Tracepoint) else { return false };
    scratch.head = kernel::head(RecordKind::MILESTONE, jvm, thread.tid, now_ns);
    if is_idle {
        report(work, scratch, MilestoneKind::IDLE, 0);
        return false;
    }
    observe(jvm, thread, work, scratch);
    if !is_followed || is_preempted {
        return false;
    }
    work.monitor = Current.value(at(thread.java_thread, jvm.layout.thread.pending_monitor));
    work.walks < work.orders.walks_allowed
}

#[inline(never)]
pub fn end_thread(thread: &ThreadEntry, now_ns: u64) {
    let Some(work) = maps::work(thread) else { return };
    note_running(thread, work, Task::current(), now_ns);
    work.end(now_ns);
    if work.orders.is_followed != 0
        && let Some(jvm) = maps::jvm(thread.jvm_index)
        && let Some(scratch) = maps::scratch(Owner::Tracepoint)
    {
        scratch.head = kernel::head(RecordKind::MILESTONE, jvm, thread.tid, now_ns);
        report(work, scratch, MilestoneKind::THREAD_ENDED, 0);
    }
}

#[inline(always)]
pub fn note_path(thread: &ThreadEntry, path: u64, start_ns: u64) {
    if let Some(work) = maps::work(thread) {
        (work.path, work.walks) = (path, work.walks.wrapping_add(1));
        work.program_ns += kernel::now_ns().wrapping_sub(start_ns);
    }
}

#[inline(always)]
pub fn take_cpu(thread: &ThreadEntry, task: Task, now_ns: u64) -> Option<()> {
    let work = maps::work(thread)?;
    adopt_if_new(work, task, now_ns);
    if work.orders.is_followed != 0 {
        return end_pause(thread, work, now_ns);
    }
    work.take_cpu(now_ns);
    None
}

#[inline(never)]
fn end_pause(thread: &ThreadEntry, work: &mut Work, now_ns: u64) -> Option<()> {
    let (left_ns, was_idle) = (work.brief.left_ns, work.brief.is_idle());
    work.take_cpu(now_ns);
    let is_notable = work.path != 0 || now_ns.wrapping_sub(left_ns) >= MIN_REPORTED_PAUSE_NS;
    if work.orders.is_followed == 0 || was_idle || !is_notable {
        return None;
    }
    let (jvm, scratch) = (maps::jvm(thread.jvm_index)?, maps::scratch(Owner::Tracepoint)?);
    scratch.pause = Pause {
        head: kernel::head(RecordKind::PAUSE, jvm, thread.tid, left_ns),
        woken_ns: work.woken_ns,
        end: work.last,
        path: work.path,
        syscall: work.syscall,
        monitor: work.monitor,
        waker_path: work.waker_path,
        waker_tid: work.waker_tid,
        is_preempted: work.is_preempted,
    };
    maps::send(&scratch.pause, Wake::IfFilling);
    Some(())
}

/// `sched_waking`, which runs in whoever wakes a thread.
#[inline(always)]
pub fn wake(context: &BtfTracePointContext) -> Option<()> {
    let woken = maps::thread(Task(context.arg(0)).tid_of_argument())?;
    let work = maps::work(woken).filter(|work| work.orders.is_followed != 0)?;
    let now_ns = kernel::now_ns();
    work.woken_ns = now_ns;
    // An interrupt may wake it too, from under any thread. Only a waker is at the same futex.
    let own = kernel::syscall();
    let is_at_futex = own.number == FUTEX && work.syscall.number == FUTEX;
    if !is_at_futex || own.first_argument != work.syscall.first_argument {
        return None;
    }
    let waker = maps::thread(Task::current_tid()).filter(|it| it.jvm_index == woken.jvm_index)?;
    work.waker_tid = waker.tid;
    if work.walks >= work.orders.walks_allowed {
        return None;
    }
    maps::with_meter(Meter::leave_out_run);
    let (jvm, scratch) = (maps::jvm(waker.jvm_index)?, maps::scratch(Owner::Tracepoint)?);
    scratch.head = kernel::head(RecordKind::WAIT_PATH, jvm, waker.tid, now_ns);
    kernel::load_user_registers(&mut scratch.walker.registers);
    scratch.walker.thread = JavaThread { address: waker.java_thread, stack: waker.stack };
    scratch.walker.walk_interrupted(Current, &jvm.layout);
    work.waker_path = paths::send(RecordKind::WAIT_PATH, scratch);
    work.walks = work.walks.wrapping_add(1);
    work.program_ns += kernel::now_ns().wrapping_sub(now_ns);
    Some(())
}

/// A hit of the watch on a followed call's return address.
#[inline(always)]
pub fn trap(context: &PerfEventContext) -> Option<()> {
    let now_ns = kernel::now_ns();
    let thread = maps::thread(Task::current_tid())?;
    let (work, jvm) = (maps::work(thread)?, maps::jvm(thread.jvm_index)?);
    let scratch = maps::scratch(Owner::PerfEvent)?;
    work.traps = work.traps.wrapping_add(1);
    note_running(thread, work, Task::current(), now_ns);
    // SAFETY: the kernel passes a valid context, and the verifier checks the access.
    let address = unsafe { (&raw const (*context.ctx).addr).read_volatile() };
    let slot = address.wrapping_sub(SLOT_WATCH_OFFSET);
    if let Some(index) = work.watches.iter().position(|watch| watch.slot == slot) {
        scratch.head = kernel::head(RecordKind::MILESTONE, jvm, thread.tid, now_ns);
        scratch.watch_index = index as u32;
        kernel::load_trap_registers(context, &mut scratch.walker.registers);
        let watch = Watch { address, role: Role::SLOT, limit: 0 };
        scratch.step.classify_at_slot(Current, &jvm.layout, &watch, &mut scratch.walker);
        conclude(work, scratch);
    }
    let program_ns = kernel::now_ns().wrapping_sub(now_ns);
    work.program_ns += program_ns;
    // It is no part of a call that a window is timing.
    let totals = &mut maps::window(thread)?.status.totals;
    (totals.traps, totals.program_ns) = (totals.traps + 1, totals.program_ns + program_ns);
    Some(())
}

#[inline(never)]
fn conclude(work: &mut Work, scratch: &mut Scratch) {
    let index = index_below::<RETURN_WATCHES>(scratch.watch_index);
    let watch = &mut work.watches[index];
    watch.traps_left = watch.traps_left.saturating_sub(1);
    let is_in_place = scratch.walker.registers.sp <= watch.slot
        && Current.stack_pointer(watch.slot) == watch.return_pc;
    let kind = match scratch.step.kind {
        StepKind::LEAVE if scratch.step.end == CallEnd::THREW => MilestoneKind::THREW,
        StepKind::LEAVE => MilestoneKind::RETURNED,
        StepKind::ENTER | StepKind::ENTER_UNKNOWN => MilestoneKind::GONE,
        _ if is_in_place && watch.traps_left != 0 => return,
        _ => MilestoneKind::LOST,
    };
    work.last.time_ns = scratch.head.time_ns;
    report(work, scratch, kind, index as u32);
    work.watches[index_below::<RETURN_WATCHES>(scratch.watch_index)].slot = 0;
    if kind != MilestoneKind::LOST {
        work.begin(Origin::RETURN, scratch.head.time_ns);
    }
}
