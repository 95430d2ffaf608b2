//! A tick of the sampler.

use aya_ebpf::programs::PerfEventContext;
use trace4j_ebpf::layout::{JvmLayout, Span};
use trace4j_ebpf::machine::{Machine, at};
use trace4j_ebpf::ration::{self, Ration};
use trace4j_ebpf::records::{Head, Headway, RecordKind, WalkEnd};
use trace4j_ebpf::tables::{CERTAIN, JvmEntry, ThreadEntry};
use trace4j_ebpf::walk::{JavaThread, Walker};

use crate::kernel::{self, Current, Task};
use crate::maps::{self, Owner, Scratch, Wake, setting};
use crate::{log, new_code, patrol, pieces, thread_name, trap};

#[inline(always)]
pub fn take(context: &PerfEventContext, kind: RecordKind) {
    let Some(jvm) = maps::jvm_of_pid(Task::current().pid()) else { return go_on_patrol(kind) };
    if kind == RecordKind::EVENT_SAMPLE {
        if let Some(window) = maps::thread(Task::current_tid()).and_then(|it| maps::window(it)) {
            window.status.totals.event_samples += 1;
        }
        let Some(left) = jvm.event_samples_left.checked_sub(1) else {
            jvm.event_samples_skipped = jvm.event_samples_skipped.wrapping_add(1);
            return;
        };
        jvm.event_samples_left = left;
    }
    let Some(scratch) = maps::scratch(Owner::PerfEvent) else { return };
    scratch.head = kernel::head(kind, jvm, Task::current_tid(), kernel::now_ns());
    // SAFETY: the kernel passes a valid context, and the verifier checks the access.
    let code_segment = unsafe { (&raw const (*context.ctx).regs.cs).read_volatile() };
    scratch.walker.stack.head.in_kernel = u8::from(code_segment & 3 == 0);
    kernel::load_user_registers(&mut scratch.walker.registers);
    if kind == RecordKind::CLOCK_SAMPLE {
        // First, so that the sample at which a window runs out can open the next.
        if let Some(window) = maps::thread(scratch.head.tid).and_then(|it| maps::window(it)) {
            window.tick(scratch.head.time_ns);
        }
        pieces::sample(jvm, scratch);
    }
    // No call may come between this and the branch. Across one, the verifier of Linux 6.1 forgets
    // that the branch can go both ways, and removes the walk as dead code.
    let random = kernel::random();
    let periods = ration(&scratch.head).map_or(1, |ration| ration.periods(jvm.walk_allowance_ns));
    let periods = ration::draw(periods.max(jvm.least_periods), random);
    scratch.walker.stack.head.periods = periods.into();
    if periods != 0 {
        identify(&jvm.layout, scratch.head.tid, &mut scratch.walker);
        scratch.walker.walk_interrupted(Current, &jvm.layout);
        report(jvm, scratch);
    }
    go_on_patrol(kind);
    charge_window(scratch);
}

#[inline(always)]
fn go_on_patrol(kind: RecordKind) {
    if kind == RecordKind::CLOCK_SAMPLE {
        patrol::go_if_due();
    }
}

#[inline(always)]
fn ration(head: &Head) -> Option<&'static mut Ration> {
    let [clock, event] = &mut maps::thread(head.tid)?.rations;
    Some(if head.kind == RecordKind::EVENT_SAMPLE { event } else { clock })
}

/// A thread that the loader has not met yet can still be known by r15 while it runs Java code.
#[inline(never)]
fn identify(jvm: &JvmLayout, tid: u32, walker: &mut Walker) {
    let sp = walker.registers.sp;
    if let Some(known) = maps::thread(tid).filter(|known| known.stack.contains(sp)) {
        walker.thread = JavaThread { address: known.java_thread, stack: known.stack };
        return;
    }
    let address = walker.registers.r15;
    let base: u64 = Current.value(at(address, jvm.thread.stack_base));
    let length: u64 = Current.value(at(address, jvm.thread.stack_size));
    let stack = Span { start: base.wrapping_sub(length), length };
    let plausible = stack.contains(sp) && length < 1 << 32 && (base | length).is_multiple_of(4096);
    walker.thread = if plausible { JavaThread { address, stack } } else { JavaThread::default() };
}

#[inline(never)]
fn report(jvm: &JvmEntry, scratch: &mut Scratch) {
    let thread = maps::thread(scratch.head.tid);
    let head = &mut scratch.walker.stack.head;
    (head.window_probability, head.headway) = (0, Headway::default());
    kernel::load_task_name(&mut head.task_name);
    if let Some(thread) = thread.filter(|_| scratch.walker.has_java_frames()) {
        draw(jvm, thread, scratch);
        if scratch.head.kind == RecordKind::CLOCK_SAMPLE {
            add_headway(&jvm.layout, thread, scratch);
        }
        // Outside Java code the collector may be moving the name.
        if Current.value::<u64>(at(thread.java_thread, jvm.layout.thread.anchor)) == 0 {
            (scratch.thread_object, _) = scratch.walker.thread.object(Current, &jvm.layout);
            thread_name::send_if_changed(&jvm.layout, thread, scratch);
        }
    }
    (scratch.walker.stack.head.head, scratch.walker.stack.head.has_new_code) = (scratch.head, 0);
    if jvm.wakes_for_new_code != 0 {
        new_code::mark(&mut scratch.walker.stack);
    }
    let head = &mut scratch.walker.stack.head;
    let is_urgent = head.wakes_loader();
    head.program_ns = kernel::now_ns().wrapping_sub(scratch.head.time_ns) as u32;
    if let Some(ration) = ration(&scratch.head) {
        ration.spend(head.program_ns);
    }
    let wake = if is_urgent { Wake::Now } else { Wake::IfFilling };
    let is_sent = maps::send_stack(&scratch.walker.stack, wake);
    if setting!(is_verbose) != 0 {
        if !is_sent {
            log::lost_sample(scratch);
        } else if scratch.walker.stack.head.end == WalkEnd::BROKEN {
            log::broken_stack(scratch);
        }
    }
}

#[inline(never)]
fn add_headway(jvm: &JvmLayout, thread: &ThreadEntry, scratch: &mut Scratch) {
    let bytes = scratch.walker.thread.allocated_bytes(Current, jvm);
    scratch.walker.stack.head.headway = pieces::headway(thread, bytes, scratch.head.time_ns);
}

/// Decides at random whether the sample opens a window, and notes how probable that was.
#[inline(never)]
fn draw(jvm: &JvmEntry, thread: &ThreadEntry, scratch: &mut Scratch) {
    let is_event = scratch.head.kind == RecordKind::EVENT_SAMPLE;
    let probability = jvm.window_probability.min(thread.window_probability);
    if is_event == (jvm.event_opens_windows != 0)
        && kernel::random() % CERTAIN < probability
        && maps::window(thread).is_none_or(|window| window.is_over())
    {
        scratch.walker.stack.head.window_probability = probability as u16;
    }
}

/// The sample's time is not the program's, if it fell inside a timed call.
#[inline(never)]
fn charge_window(scratch: &mut Scratch) {
    let Some(thread) = maps::thread(scratch.head.tid) else { return };
    let Some(window) = maps::window(thread).filter(|it| it.status.done == 0) else { return };
    if window.plan.watches_data != 0 {
        window.status.totals.io_bytes = Task::current().io_bytes();
    }
    // A sample in the kernel may have interrupted the tracepoint's program on this window.
    let sp = scratch.walker.registers.sp;
    if scratch.walker.stack.head.in_kernel == 0 && thread.stack.contains(sp) {
        window.unwind_to(Current, sp);
        trap::announce_if_done(window, &mut scratch.head);
    }
    window.status.totals.program_ns += kernel::now_ns().wrapping_sub(scratch.head.time_ns);
}
