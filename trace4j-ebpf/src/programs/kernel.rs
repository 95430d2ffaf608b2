//! The kernel's helpers: memory, time, and who is running.

use core::ffi::c_void;

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::PerfEventContext;
use bytemuck::Pod;
use trace4j_ebpf::machine::{Machine, Registers, at};
use trace4j_ebpf::records::{Head, RecordKind};
use trace4j_ebpf::tables::{JvmEntry, MAX_COUNTERS};
use trace4j_ebpf::window::Window;
use trace4j_ebpf::work::Syscall;

use crate::maps::{self, setting};

const MAX_NAMESPACES_BELOW_LOADER: usize = 3;
const PAGE_BYTES: u64 = 4096;

/// The address space of the thread that is running.
#[derive(Clone, Copy)]
pub struct Current;

impl Machine for Current {
    #[inline(always)]
    fn read(self, address: u64, into: &mut [u8]) {
        let (start, length) = (into.as_mut_ptr().cast(), into.len() as u32);
        // SAFETY: the helper writes `length` bytes at `start`, zeros if the source faults.
        unsafe { helpers::bpf_probe_read_user(start, length, address as *const c_void) };
    }

    #[inline(always)]
    fn repeat(self, times: u32, mut step: impl FnMut(u32) -> bool) {
        extern "C" fn call<F: FnMut(u32) -> bool>(index: u32, step: &mut F) -> u64 {
            if step(index) { 0 } else { 1 }
        }
        #[inline(always)]
        fn run<F: FnMut(u32) -> bool>(times: u32, step: &mut F) {
            let context = core::ptr::from_mut(step).cast();
            // SAFETY: the helper calls `call` with the context, which outlives the loop.
            unsafe { helpers::bpf_loop(times, call::<F> as *mut c_void, context, 0) };
        }
        run(times, &mut step);
    }
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_get_prandom_u32() }
}

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_get_smp_processor_id() }
}

/// The running thread's.
#[inline(always)]
pub fn load_task_name(into: &mut [u8; 16]) {
    // SAFETY: the helper writes so many bytes at the pointer.
    unsafe { helpers::bpf_get_current_comm(into.as_mut_ptr().cast(), into.len() as u32) };
}

#[inline(always)]
pub fn head(kind: RecordKind, jvm: &JvmEntry, tid: u32, time_ns: u64) -> Head {
    Head { kind, jvm_serial: jvm.serial, tid, cpu: cpu(), time_ns }
}

#[inline(always)]
fn kernel_value<T: Pod>(address: u64) -> T {
    let mut value = T::zeroed();
    let start = core::ptr::from_mut(&mut value).cast();
    // SAFETY: the helper writes a `T`'s bytes at `start`, zeros if the source faults.
    unsafe { helpers::bpf_probe_read_kernel(start, size_of::<T>() as u32, address as _) };
    value
}

/// A `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes no arguments.
        Self(unsafe { helpers::bpf_get_current_task() })
    }

    /// The same as `current().tid()` with one helper less.
    #[inline(always)]
    pub fn current_tid() -> u32 {
        if setting!(pid_namespace_inode) != 0 {
            return Self::current().tid_in_namespace();
        }
        // SAFETY: the helper takes no arguments.
        unsafe { helpers::bpf_get_current_pid_tgid() as u32 }
    }

    /// The same as `tid` with no helper, which counts at every context switch of the host.
    #[inline(always)]
    pub fn tid_of_argument(self) -> u32 {
        if setting!(pid_namespace_inode) != 0 {
            return self.tid_in_namespace();
        }
        // SAFETY: the verifier refuses the program unless this is a field of a typed pointer, as
        // a tracepoint's arguments are. It knows the settings as constants.
        unsafe { (at(self.0, setting!(kernel.task_pid)) as *const u32).read_volatile() }
    }

    /// Its id in the loader's pid namespace; 0 if it is outside that.
    #[inline(always)]
    pub fn tid(self) -> u32 {
        match setting!(pid_namespace_inode) {
            0 => kernel_value(at(self.0, setting!(kernel.task_pid))),
            _ => self.tid_in_namespace(),
        }
    }

    #[inline(never)]
    fn tid_in_namespace(self) -> u32 {
        let pid: u64 = kernel_value(at(self.0, setting!(kernel.task_thread_pid)));
        let own_level: u32 = kernel_value(at(pid, setting!(kernel.pid_level)));
        // Level 0 is the initial namespace, which the loader is not in.
        for level in (1..own_level.wrapping_add(1)).rev().take(MAX_NAMESPACES_BELOW_LOADER + 1) {
            let upid = at(pid, setting!(kernel.pid_numbers).wrapping_add(level.wrapping_mul(16)));
            let [number, namespace]: [u64; 2] = kernel_value(upid);
            let inode: u32 = kernel_value(at(namespace, setting!(kernel.namespace_inode)));
            if inode == setting!(pid_namespace_inode) {
                return number as u32;
            }
        }
        0
    }

    #[inline(always)]
    pub fn pid(self) -> u32 {
        Self(kernel_value(at(self.0, setting!(kernel.task_group_leader)))).tid()
    }

    #[inline(always)]
    pub fn start_ns(self) -> u64 {
        kernel_value(at(self.0, setting!(kernel.task_start_time)))
    }

    #[inline(always)]
    pub fn cpu_ns(self) -> u64 {
        kernel_value(at(self.0, setting!(kernel.task_cpu_time)))
    }

    #[inline(always)]
    pub fn page_faults(self) -> u64 {
        let [minor, major]: [u64; 2] = kernel_value(at(self.0, setting!(kernel.task_faults)));
        minor.wrapping_add(major)
    }

    /// What the kernel has copied or cleared for it: in system calls, and a page at each fault.
    #[inline(always)]
    pub fn io_bytes(self) -> u64 {
        let [read, written]: [u64; 2] = match setting!(kernel.task_io_bytes) {
            0 => [0; 2],
            offset => kernel_value(at(self.0, offset)),
        };
        read.wrapping_add(written).wrapping_add(self.page_faults().wrapping_mul(PAGE_BYTES))
    }
}

/// Each field is read singly, as the verifier demands.
macro_rules! copy_registers {
    ($from:expr, $into:expr) => {
        copy_registers!($from, $into, pc: rip, sp: rsp, rbp: rbp, rax: rax, rbx: rbx, rdx: rdx,
            rsi: rsi, rdi: rdi, r13: r13, r15: r15)
    };
    ($from:expr, $into:expr, $($ours:ident: $theirs:ident),*) => {
        $($into.$ours = (&raw const $from.$theirs).read_volatile();)*
    };
}

#[inline(always)]
fn saved_registers() -> *const pt_regs {
    // SAFETY: the first helper takes no arguments, and the second the task that it returns.
    unsafe { helpers::bpf_task_pt_regs(helpers::bpf_get_current_task_btf()) as *const pt_regs }
}

/// The registers that the running thread had when it last left user mode.
#[inline(never)]
pub fn load_user_registers(into: &mut Registers) {
    let saved = saved_registers();
    // SAFETY: the verifier knows the pointer to be a `pt_regs`.
    unsafe {
        copy_registers!((*saved), into);
    }
}

/// The running thread's. Its number is -1 if the thread entered the kernel in another way.
#[inline(always)]
pub fn syscall() -> Syscall {
    syscall_in(saved_registers())
}

/// Both for a task that is a tracepoint's argument, with one helper in place of four.
#[inline(always)]
pub fn load_registers_and_syscall(task: Task, into: &mut Registers) -> Syscall {
    // SAFETY: the verifier refuses the program unless the task is a typed pointer.
    let saved = unsafe { helpers::bpf_task_pt_regs(task.0 as *mut _) } as *const pt_regs;
    // SAFETY: the verifier knows the pointer to be a `pt_regs`.
    unsafe {
        copy_registers!((*saved), into);
    }
    syscall_in(saved)
}

#[inline(always)]
fn syscall_in(saved: *const pt_regs) -> Syscall {
    // SAFETY: the verifier knows the pointer to be a `pt_regs`.
    unsafe {
        Syscall {
            number: (&raw const (*saved).orig_rax).read_volatile(),
            first_argument: (&raw const (*saved).rdi).read_volatile(),
        }
    }
}

/// The registers with no helper, for an event that fires only in user mode.
#[inline(always)]
pub fn load_trap_registers(context: &PerfEventContext, into: &mut Registers) {
    // SAFETY: the kernel passes a valid context, and the verifier checks each access.
    unsafe {
        copy_registers!((*context.ctx).regs, into);
    }
}

/// Passes on this CPU's count of each event of `--counters`.
#[inline(always)]
pub fn for_each_counter(window: &mut Window, take: impl Fn(&mut Window, usize, u64)) {
    macro_rules! read {
        ($($index:literal),*) => {$(
            const { assert!($index < MAX_COUNTERS) };
            if $index < setting!(counters) {
                match maps::read_counter($index) {
                    ..0 => window.status.totals.failed_counter_reads += 1,
                    count => take(window, $index, count as u64),
                }
            }
        )*};
    }
    read!(0, 1, 2, 3, 4, 5);
}
