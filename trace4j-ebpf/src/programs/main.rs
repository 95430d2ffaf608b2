//! The eBPF programs: the kernel's side of the library in this package.
#![no_std]
#![no_main]

mod kernel;
mod log;
mod maps;
mod new_code;
mod paths;
mod patrol;
mod pieces;
mod sample;
mod switch;
mod thread_name;
mod trap;

use aya_ebpf::bindings::bpf_perf_event_data;
use aya_ebpf::macros::{btf_tracepoint, perf_event};
use aya_ebpf::programs::{BtfTracePointContext, PerfEventContext};
use trace4j_ebpf::records::RecordKind;

#[perf_event]
pub fn on_clock(context: PerfEventContext) -> u32 {
    sample::take(&context, RecordKind::CLOCK_SAMPLE);
    0
}

#[perf_event]
pub fn on_event(context: PerfEventContext) -> u32 {
    sample::take(&context, RecordKind::EVENT_SAMPLE);
    0
}

/// Returns 1 whatever happens: from Linux 6.10 on, only that spends the breakpoint's limit.
/// `#[perf_event]` would turn that into 0.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
pub fn on_trap(context: *mut bpf_perf_event_data) -> u32 {
    trap::take(&PerfEventContext::new(context));
    1
}

/// Returns 1 for the same reason.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
pub fn on_return(context: *mut bpf_perf_event_data) -> u32 {
    pieces::trap(&PerfEventContext::new(context));
    1
}

#[btf_tracepoint(function = "sched_waking")]
pub fn on_waking(context: BtfTracePointContext) -> i32 {
    metered(|| _ = pieces::wake(&context))
}

#[btf_tracepoint(function = "sched_switch")]
pub fn on_switch(context: BtfTracePointContext) -> i32 {
    metered(|| switch::take(&context))
}

#[inline(always)]
fn metered(program: impl FnOnce()) -> i32 {
    let mut is_timed = false;
    maps::with_meter(|meter| is_timed = meter.begin_run(kernel::now_ns));
    program();
    if is_timed {
        maps::with_meter(|meter| meter.end_run(kernel::now_ns));
    }
    0
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, and so any program that could get here.
    loop {}
}
