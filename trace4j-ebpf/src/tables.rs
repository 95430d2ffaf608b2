//! The tables through which the loader steers the programs. It maps them into its memory, since
//! a map system call makes the kernel skip perf programs on that CPU meanwhile.

use bytemuck::{Pod, Zeroable};

use crate::layout::{JvmLayout, Span};
use crate::ration::Ration;

pub const MAX_JVMS: u32 = 1024;
pub const MAX_WINDOWS: u32 = 4096;
/// The threads whose slow calls can be caught.
pub const MAX_WORKS: u32 = 16_384;
pub const MAX_COUNTERS: usize = 6;
pub const MAX_THREADS: u32 = 32_768;
/// The kernel's `PID_MAX_LIMIT`.
pub const MAX_TIDS: u32 = 1 << 22;
/// An array's values take at least eight bytes.
pub const TIDS_PER_ROW: usize = 4;
pub const SCRATCHES_PER_CPU: u32 = 2;
pub const SEEN_CODES: u32 = 1 << 14;

/// A probability in the tables is a count of these parts.
pub const CERTAIN: u32 = 1 << 15;

/// What the loader tells the programs once, before they are loaded.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// Of the loader's pid namespace; 0 for the initial one.
    pub pid_namespace_inode: u32,
    pub loader_pid: u32,
    pub counters: u32,
    /// Nonzero if page faults are counted or sampled, which makes each of them dearer.
    pub counts_faults: u32,
    /// The loader is woken when this much is waiting in the ring.
    pub ring_wake_bytes: u32,
    /// Nonzero if the programs log what they do not expect.
    pub is_verbose: u32,
    pub kernel: KernelOffsets,
}

/// From the kernel's BTF.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct KernelOffsets {
    pub task_pid: u32,
    pub task_group_leader: u32,
    pub task_thread_pid: u32,
    /// Of the bytes read and written by system calls; 0 where the kernel does not count them.
    pub task_io_bytes: u32,
    /// Of its minor page faults, which its major ones follow.
    pub task_faults: u32,
    pub task_start_time: u32,
    pub task_cpu_time: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub namespace_inode: u32,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct JvmEntry {
    pub layout: JvmLayout,
    /// Never reused, unlike the entry and the pid.
    pub serial: u32,
    /// What a thread's samples may spend on walking, on average.
    pub walk_allowance_ns: u32,
    /// The probability that a sample wakes the loader to open a window.
    pub window_probability: u32,
    /// Whether those are samples of the event rather than of the clock.
    pub event_opens_windows: u32,
    /// An event with a fixed period can come at any rate, so the loader rations its samples.
    pub event_samples_left: u32,
    pub event_samples_skipped: u32,
    /// Each sample stands for at least so many periods, where the loader cannot name them all.
    pub least_periods: u32,
    /// Nonzero if a sample that shows new code wakes the loader.
    pub wakes_for_new_code: u32,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ThreadEntry {
    pub tid: u32,
    pub jvm_index: u32,
    /// One more than the index of its window; 0 for none.
    pub window: u32,
    /// As in [`JvmEntry`], by the thread's own budget. The lower of the two holds.
    pub window_probability: u32,
    /// One more than the index of its work; 0 for none.
    pub work: u32,
    pub unused: u32,
    pub java_thread: u64,
    pub stack: Span,
    /// The reference to the name that was last sent.
    pub name_reference: u64,
    /// For samples of the clock, and of the event.
    pub rations: [Ration; 2],
}

/// For each of some consecutive tids: one more than the index of its entry, or 0 for none.
pub type ThreadIndexRow = [u16; TIDS_PER_ROW];
