//! A hit of a hardware breakpoint.

use aya_ebpf::programs::PerfEventContext;
use trace4j_ebpf::classify::StepKind;
use trace4j_ebpf::layout::JvmLayout;
use trace4j_ebpf::machine::{Machine, index_below};
use trace4j_ebpf::records::{CallEnd, Head, RecordKind};
use trace4j_ebpf::tables::ThreadEntry;
use trace4j_ebpf::walk::JavaThread;
use trace4j_ebpf::window::{Action, MAX_OPEN_CALLS, MAX_WATCHES, Role, Window};

use crate::kernel::{self, Current, Task};
use crate::maps::{self, Owner, Scratch, Wake, setting};
use crate::{log, paths, pieces, thread_name};

/// All of its own time is measured and charged, so the order of the work in it does not matter.
#[inline(always)]
pub fn take(context: &PerfEventContext) -> Option<()> {
    let now_ns = kernel::now_ns();
    let thread = maps::thread(Task::current_tid())?;
    let window = maps::window(thread)?;
    let jvm = maps::jvm(thread.jvm_index)?;
    let scratch = maps::scratch(Owner::PerfEvent)?;
    // SAFETY: the kernel passes a valid context, and the verifier checks the access.
    let address = unsafe { (&raw const (*context.ctx).addr).read_volatile() };
    let Some(index) = window.plan.watches.iter().position(|watch| watch.address == address) else {
        if setting!(is_verbose) != 0 {
            log::unplanned_trap(thread.tid, address);
        }
        return None;
    };
    scratch.watch_index = index as u32;
    scratch.head = kernel::head(RecordKind::CALL, jvm, thread.tid, now_ns);
    scratch.walker.thread = JavaThread { address: thread.java_thread, stack: thread.stack };
    kernel::load_trap_registers(context, &mut scratch.walker.registers);

    let action = classify(&jvm.layout, window, scratch);
    if action != Action::Nothing {
        read_totals(&jvm.layout, window, &scratch.walker.thread);
    }
    match action {
        Action::Begin => {
            begin(thread, window, scratch);
            paths::find(&jvm.layout, window, scratch);
            thread_name::send_if_changed(&jvm.layout, thread, scratch);
        }
        Action::Nothing => {}
        Action::Stray => send_stray(window, scratch),
        action => finish(window, scratch, action),
    }
    charge(window, scratch);
    Some(())
}

#[inline(always)]
fn role(window: &Window, scratch: &Scratch) -> Role {
    window.plan.watches[index_below::<MAX_WATCHES>(scratch.watch_index)].role
}

#[inline(never)]
fn classify(jvm: &JvmLayout, window: &mut Window, scratch: &mut Scratch) -> Action {
    let now_ns = scratch.head.time_ns;
    window.hear_echo(role(window, scratch), scratch.head.cpu, now_ns);
    let watch = &window.plan.watches[index_below::<MAX_WATCHES>(scratch.watch_index)];
    scratch.step.classify(Current, jvm, &window.plan, watch, &mut scratch.walker);
    let mut carrying = false;
    if scratch.step.kind == StepKind::ENTER {
        (scratch.thread_object, carrying) = scratch.walker.thread.object(Current, jvm);
    }
    window.pair(Current, &scratch.step, carrying, now_ns)
}

#[inline(always)]
fn read_totals(jvm: &JvmLayout, window: &mut Window, thread: &JavaThread) {
    let totals = &mut window.status.totals;
    totals.allocated_bytes = thread.allocated_bytes(Current, jvm);
    if window.plan.watches_data != 0 {
        totals.io_bytes = Task::current().io_bytes();
    }
    if setting!(counts_faults) != 0 {
        totals.page_faults = Task::current().page_faults();
    }
    kernel::for_each_counter(window, |window, index, count| {
        window.status.totals.counters[index] = window.counter_offsets[index].wrapping_add(count);
    });
}

#[inline(never)]
fn begin(thread: &ThreadEntry, window: &mut Window, scratch: &Scratch) {
    let (now_ns, allocated_bytes) = (scratch.head.time_ns, window.status.totals.allocated_bytes);
    let entry = window.begin(&scratch.step, role(window, scratch), now_ns);
    entry.headway = pieces::headway(thread, allocated_bytes, now_ns);
}

#[inline(never)]
fn finish(window: &mut Window, scratch: &mut Scratch, action: Action) {
    scratch.call.head = scratch.head;
    if action == Action::FinishAll {
        scratch.step.end = CallEnd::UNMOUNTED;
    }
    Current.repeat(MAX_OPEN_CALLS as u32, |_| {
        if window.status.open_count == 0 {
            return false;
        }
        window.finish(scratch.step.end, &mut scratch.call);
        maps::send(&scratch.call, Wake::IfFilling);
        scratch.step.end == CallEnd::UNMOUNTED
    });
}

#[inline(never)]
fn send_stray(window: &Window, scratch: &mut Scratch) {
    scratch.call.head = Head { kind: RecordKind::STRAY, ..scratch.head };
    (scratch.call.window_serial, scratch.call.end) = (window.plan.serial, scratch.step.end);
    maps::send(&scratch.call, Wake::IfFilling);
}

#[inline(never)]
fn charge(window: &mut Window, scratch: &mut Scratch) {
    window.spend(Current, scratch.watch_index, scratch.head.time_ns);
    announce_if_done(window, &mut scratch.head);
    let may_echo = Window::may_echo(role(window, scratch), &scratch.step);
    let (pc, sp) = (scratch.walker.registers.pc, scratch.walker.registers.sp);
    let is_shared = window.shares_exception(scratch.watch_index, pc, sp);
    let start_ns = if is_shared { window.trap_end_ns } else { scratch.head.time_ns };
    let end_ns = kernel::now_ns();
    (window.trap_pc, window.trap_sp, window.trap_end_ns) = (pc, sp, end_ns);
    let status = &mut window.status;
    status.totals.traps += u64::from(!is_shared);
    status.totals.program_ns += end_ns.wrapping_sub(start_ns);
    status.trap_program_ns += end_ns.wrapping_sub(start_ns);
    window.awaits_echo = u64::from(may_echo && status.done == 0);
}

#[inline(always)]
pub fn announce_if_done(window: &mut Window, head: &mut Head) {
    if window.calls_for_closing(head.time_ns) {
        maps::wake_loader(head);
    }
}
