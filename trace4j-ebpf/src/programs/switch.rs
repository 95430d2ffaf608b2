//! A context switch: the time off the CPU, the waits and the counters of Java threads.

use aya_ebpf::programs::BtfTracePointContext;
use trace4j_ebpf::meter::Meter;
use trace4j_ebpf::records::{RecordKind, Wait};
use trace4j_ebpf::tables::ThreadEntry;
use trace4j_ebpf::walk::JavaThread;
use trace4j_ebpf::window::{SWITCHES_BETWEEN_CHECKS, Window, count};

use crate::kernel::{self, Current, Task};
use crate::maps::{self, Owner, Wake, setting};
use crate::{paths, pieces, trap};

/// Shorter preemptions count as time off the CPU, but get no record of their own.
const MIN_REPORTED_PREEMPTION_NS: u64 = 20_000;

/// The loader is woken to allow more when a window has only so many waits left to take.
const WAITS_LEFT_AT_CHECK: u32 = 16;

const TASK_RUNNING: u32 = 0;
const TASK_DEAD: u32 = 0x80;

/// Who wants the stack of a wait.
const FOR_WORK: u32 = 1;
const FOR_WINDOW: u32 = 2;

#[inline(always)]
pub fn take(context: &BtfTracePointContext) {
    let (previous, next) = (Task(context.arg(1)), Task(context.arg(2)));
    let mut now_ns = 0;
    if let Some(thread) = maps::thread(previous.tid_of_argument()) {
        let preempted = context.arg::<u64>(0) as u8 != 0 || context.arg::<u32>(3) == TASK_RUNNING;
        now_ns = kernel::now_ns();
        let mut wanted = 0;
        if context.arg::<u32>(3) == TASK_DEAD {
            pieces::end_thread(thread, now_ns);
        } else if pieces::leave_cpu(thread, previous, preempted, now_ns) {
            wanted |= FOR_WORK;
        }
        // Even a call that returns at once counts here, where returns are not predicted.
        if thread.window != 0 && leave_cpu(thread, preempted, now_ns) {
            wanted |= FOR_WINDOW;
        }
        if wanted != 0 {
            walk_wait(thread, wanted);
        }
    }
    if let Some(thread) = maps::thread(next.tid_of_argument()) {
        pieces::take_cpu(thread, next, if now_ns == 0 { kernel::now_ns() } else { now_ns });
        if let Some(window) = maps::window(thread) {
            take_cpu(thread, window, previous);
        }
    }
}

/// One walk serves both, so that the verifier has to go through the walker only once.
#[inline(never)]
fn walk_wait(thread: &ThreadEntry, wanted: u32) {
    maps::with_meter(Meter::leave_out_run);
    let Some(jvm) = maps::jvm(thread.jvm_index) else { return };
    let Some(scratch) = maps::scratch(Owner::Tracepoint) else { return };
    scratch.head = kernel::head(RecordKind::WAIT_PATH, jvm, thread.tid, kernel::now_ns());
    scratch.watch_index = wanted;
    kernel::load_user_registers(&mut scratch.walker.registers);
    scratch.walker.thread = JavaThread { address: thread.java_thread, stack: thread.stack };
    scratch.walker.walk_interrupted(Current, &jvm.layout);
    let path = paths::send(RecordKind::WAIT_PATH, scratch);
    if scratch.watch_index & FOR_WORK != 0 {
        pieces::note_path(thread, path, scratch.head.time_ns);
    }
    if scratch.watch_index & FOR_WINDOW != 0
        && let Some(window) = maps::window(thread)
    {
        (window.wait_path, window.reports_wait) = (path, path);
        window.status.switch_program_ns += kernel::now_ns().wrapping_sub(scratch.head.time_ns);
    }
}

/// Returns whether the thread's window wants its stack.
#[inline(never)]
fn leave_cpu(thread: &ThreadEntry, preempted: bool, now_ns: u64) -> bool {
    let Some(window) = maps::window(thread) else { return false };
    if window.has_lingered(now_ns)
        && let Some(jvm) = maps::jvm(thread.jvm_index)
        && let Some(scratch) = maps::scratch(Owner::Tracepoint)
    {
        scratch.head = kernel::head(RecordKind::WAKE_UP, jvm, thread.tid, now_ns);
        maps::wake_loader(&mut scratch.head);
    }
    leave_window(thread, window, preempted).is_some()
}

#[inline(always)]
fn leave_window(thread: &ThreadEntry, window: &mut Window, preempted: bool) -> Option<()> {
    if window.has_disarmed_itself() {
        window.status.spent_switches += 1;
        return None;
    }
    window.note_running();
    window.status.totals.switches += 1;
    window.awaits_echo = 0;
    if window.status.has_seen_nothing() {
        window.left_early_ns = kernel::now_ns();
    }
    let is_check_due = window.status.totals.switches.is_multiple_of(SWITCHES_BETWEEN_CHECKS);
    if window.status.open_count == 0 && !is_check_due {
        return None;
    }
    let now_ns = kernel::now_ns();
    let jvm = maps::jvm(thread.jvm_index)?;
    let scratch = maps::scratch(Owner::Tracepoint)?;
    scratch.head = kernel::head(RecordKind::WAIT, jvm, thread.tid, now_ns);
    let waits_left = window.waits_allowed.wrapping_sub(window.status.waits_walked);
    if is_check_due || !preempted && waits_left == WAITS_LEFT_AT_CHECK {
        window.check_deadline(now_ns);
        maps::wake_loader(&mut scratch.head);
    }
    if window.status.open_count == 0 {
        return None;
    }
    kernel::load_user_registers(&mut scratch.walker.registers);
    // A carrier may be between taking a thread's frames away and noting the unmount.
    if thread.stack.contains(scratch.walker.registers.sp) && !window.is_on_carrier() {
        window.unwind_to(Current, scratch.walker.registers.sp);
        trap::announce_if_done(window, &mut scratch.head);
    }
    add_counters(window, 1);
    (window.off_cpu_since_ns, window.wait_path) = (now_ns, 0);
    // A time slice that ends during a trap would else have ended in some other call, most likely.
    let in_trap = preempted && scratch.walker.registers.pc == window.trap_pc;
    window.preempted_in_trap = u64::from(in_trap);
    window.reports_wait = u64::from(preempted && !in_trap);
    window.status.switch_program_ns += kernel::now_ns().wrapping_sub(now_ns);
    if preempted || window.status.open_count == 0 {
        return None;
    }
    if window.status.waits_walked >= window.waits_allowed {
        count(&mut window.status.dropped.waits_over_budget, 1);
        return None;
    }
    count(&mut window.status.waits_walked, 1);
    Some(())
}

#[inline(never)]
fn take_cpu(thread: &ThreadEntry, window: &mut Window, previous: Task) {
    let since_ns = core::mem::take(&mut window.off_cpu_since_ns);
    if since_ns == 0 {
        // A thread that leaves during a call has the time noted.
        window.note_skipped_switch();
        let (left_ns, status) = (core::mem::take(&mut window.left_early_ns), &mut window.status);
        if left_ns != 0 {
            status.off_cpu_before_exit_ns += kernel::now_ns().wrapping_sub(left_ns);
        } else if status.totals.traps == 0 && status.totals.switches == 0 {
            status.arrived_ns = kernel::now_ns();
            if previous.pid() == setting!(loader_pid) {
                status.resumed_ns = status.arrived_ns;
            }
        }
        return;
    }
    let duration_ns = kernel::now_ns().wrapping_sub(since_ns);
    if window.preempted_in_trap != 0 {
        window.status.totals.program_ns += duration_ns;
    } else {
        window.status.totals.off_cpu_ns += duration_ns;
    }
    add_counters(window, u64::MAX);
    if window.reports_wait != 0
        && (window.wait_path != 0 || duration_ns >= MIN_REPORTED_PREEMPTION_NS)
        && let Some(jvm) = maps::jvm(thread.jvm_index)
        && let Some(scratch) = maps::scratch(Owner::Tracepoint)
    {
        let head = kernel::head(RecordKind::WAIT, jvm, thread.tid, since_ns);
        scratch.wait = Wait { head, duration_ns, path: window.wait_path };
        maps::send(&scratch.wait, Wake::IfFilling);
    }
}

/// Counters run for a whole CPU. What they count while the thread is away is taken out by adding
/// them when it leaves (`sign` 1) and subtracting them when it returns (`sign` -1).
#[inline(never)]
fn add_counters(window: &mut Window, sign: u64) {
    kernel::for_each_counter(window, |window, index, count| {
        let offset = &mut window.counter_offsets[index];
        *offset = offset.wrapping_add(count.wrapping_mul(sign));
    });
}
