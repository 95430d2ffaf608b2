//! The maps, and safe ways into them.

use aya_ebpf::bindings::{
    BPF_F_MMAPABLE, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP,
};
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, PerfEventArray, RingBuf};
use bytemuck::Pod;
use trace4j_ebpf::classify::Step;
use trace4j_ebpf::infer::{KNOWN_PATHS, KnownPath, StackReader};
use trace4j_ebpf::machine::index_below;
use trace4j_ebpf::meter::Meter;
use trace4j_ebpf::patrol::Patrol;
use trace4j_ebpf::records::{
    Call, Frame, Head, MAX_FRAMES, Milestone, Pause, RecordKind, Stack, StackHead, ThreadName, Wait,
};
use trace4j_ebpf::tables::*;
use trace4j_ebpf::walk::Walker;
use trace4j_ebpf::window::Window;
use trace4j_ebpf::work::{MAX_FINGERPRINT_WORDS, Work};

#[unsafe(no_mangle)]
// SAFETY: the settings are plain integers.
static SETTINGS: Settings = unsafe { core::mem::zeroed() };

/// Reads one field of [`Settings`], in a way that the compiler cannot fold.
macro_rules! setting {
    ($($field:ident).+) => {
        $crate::maps::read_setting(|settings| &settings.$($field).+)
    };
}
pub(crate) use setting;

#[inline(always)]
pub fn read_setting(field: impl FnOnce(&Settings) -> &u32) -> u32 {
    // SAFETY: the pointer comes from a reference.
    unsafe { core::ptr::read_volatile(field(&SETTINGS)) }
}

/// The loader sizes it.
#[map]
static RING: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

/// Records that the ring could not take.
#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[map]
static METER: PerCpuArray<Meter> = PerCpuArray::with_max_entries(1, 0);

/// Nonzero while a program on this CPU is writing to the ring.
#[map]
static SENDING: PerCpuArray<u32> = PerCpuArray::with_max_entries(1, 0);

/// From a pid to its index in `JVMS`.
#[map]
static PIDS: HashMap<u32, u32> = HashMap::with_max_entries(MAX_JVMS, 0);

#[map]
static JVMS: Array<JvmEntry> = Array::with_max_entries(MAX_JVMS, BPF_F_MMAPABLE);

#[map]
static THREADS: Array<ThreadEntry> = Array::with_max_entries(MAX_THREADS, BPF_F_MMAPABLE);

/// It has a place for every possible tid, so no two threads collide, and a context switch of a
/// thread that is not traced costs one load.
#[map]
static THREAD_INDEX: Array<ThreadIndexRow> =
    Array::with_max_entries(MAX_TIDS / TIDS_PER_ROW as u32, BPF_F_MMAPABLE);

#[map]
static WINDOWS: Array<Window> = Array::with_max_entries(MAX_WINDOWS, BPF_F_MMAPABLE);

#[map]
static WORKS: Array<Work> = Array::with_max_entries(MAX_WORKS, BPF_F_MMAPABLE);

#[map]
static PATROL: Array<Patrol> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
static KNOWN: PerCpuArray<KnownPath> = PerCpuArray::with_max_entries(KNOWN_PATHS, 0);

/// Keys of the code that samples have shown, each at the place that its top bits give.
#[map]
static SEEN_CODE: Array<u64> = Array::with_max_entries(SEEN_CODES, 0);

/// The loader sizes it for all CPUs, since a value is too large for a per-CPU map.
#[map]
static SCRATCH: Array<Scratch> = Array::with_max_entries(SCRATCHES_PER_CPU, 0);

macro_rules! counter_maps {
    ($($index:literal: $name:ident),*) => {
        $(#[map] static $name: PerfEventArray<u32> = PerfEventArray::new(0);)*

        /// This CPU's count of the `index`th event of `--counters`, or a negative error number.
        #[inline(always)]
        pub fn read_counter(index: usize) -> i64 {
            let map: *const PerfEventArray<u32> = match index {
                $($index => &$name,)*
                _ => return -1,
            };
            let this_cpu = u64::from(u32::MAX);
            // SAFETY: the pointer is to a perf event array, whose definition is its first field.
            unsafe { generated::bpf_perf_event_read(map.cast_mut().cast(), this_cpu) as i64 }
        }
    };
}
counter_maps!(0: COUNTER_0, 1: COUNTER_1, 2: COUNTER_2, 3: COUNTER_3, 4: COUNTER_4, 5: COUNTER_5);

/// What does not fit on the stack.
#[repr(C)]
pub struct Scratch {
    pub head: Head,
    pub watch_index: u32,
    pub inferences: u32,
    /// The running thread's `java.lang.Thread`.
    pub thread_object: u64,
    pub step: Step,
    pub call: Call,
    pub wait: Wait,
    pub pause: Pause,
    pub milestone: Milestone,
    pub words: [u64; MAX_FINGERPRINT_WORDS],
    pub name: ThreadName,
    pub stack_reader: StackReader,
    pub walker: Walker,
}

/// The kernel runs one perf program at a time on a CPU, but one may interrupt a tracepoint's.
/// Both tracepoints run with interrupts off.
#[derive(Clone, Copy)]
pub enum Owner {
    PerfEvent,
    Tracepoint,
}

#[inline(always)]
fn borrow<T>(value: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: array values live as long as the program, and all hold plain integers. A thread's
    // entries change only on the CPU that runs it, or in fields that just the loader or the
    // patrol writes.
    value.map(|value| unsafe { &mut *value })
}

#[inline(always)]
pub fn scratch(owner: Owner) -> Option<&'static mut Scratch> {
    borrow(SCRATCH.get_ptr_mut(crate::kernel::cpu() * SCRATCHES_PER_CPU + owner as u32))
}

/// Only for the tracepoints' programs.
#[inline(always)]
pub fn with_meter(act: impl FnOnce(&mut Meter)) {
    if let Some(meter) = borrow(METER.get_ptr_mut(0)) {
        act(meter);
    }
}

#[inline(always)]
pub fn jvm_of_pid(pid: u32) -> Option<&'static mut JvmEntry> {
    jvm(*borrow(PIDS.get_ptr_mut(pid))?)
}

#[inline(always)]
pub fn jvm(index: u32) -> Option<&'static mut JvmEntry> {
    borrow(JVMS.get_ptr_mut(index))
}

#[inline(always)]
pub fn thread(tid: u32) -> Option<&'static mut ThreadEntry> {
    let row = borrow(THREAD_INDEX.get_ptr_mut(tid / TIDS_PER_ROW as u32))?;
    let index = row[index_below::<TIDS_PER_ROW>(tid)].checked_sub(1)?;
    borrow(THREADS.get_ptr_mut(index.into()))
}

#[inline(always)]
pub fn window(thread: &ThreadEntry) -> Option<&'static mut Window> {
    borrow(WINDOWS.get_ptr_mut(thread.window.checked_sub(1)?))
}

#[inline(always)]
pub fn work(thread: &ThreadEntry) -> Option<&'static mut Work> {
    work_at(thread.work.checked_sub(1)?)
}

#[inline(always)]
pub fn work_at(index: u32) -> Option<&'static mut Work> {
    borrow(WORKS.get_ptr_mut(index))
}

#[inline(always)]
pub fn patrol() -> Option<&'static mut Patrol> {
    borrow(PATROL.get_ptr_mut(0))
}

#[inline(always)]
pub fn known_path(index: u32) -> Option<&'static mut KnownPath> {
    borrow(KNOWN.get_ptr_mut(index))
}

/// CPUs share it. A race at worst wakes the loader once more.
#[inline(always)]
pub fn seen_code(index: u32) -> Option<&'static mut u64> {
    borrow(SEEN_CODE.get_ptr_mut(index))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wake {
    /// Waking costs the thread an interrupt, so most records wait for the loader's next look.
    IfFilling,
    Now,
}

#[inline(always)]
pub fn send<T: Pod>(record: &T, wake: Wake) -> bool {
    send_bytes(core::ptr::from_ref(record).cast(), size_of::<T>(), wake)
}

#[inline(always)]
pub fn wake_loader(head: &mut Head) {
    head.kind = RecordKind::WAKE_UP;
    send(head, Wake::Now);
}

#[inline(always)]
pub fn send_stack(stack: &Stack, wake: Wake) -> bool {
    // SAFETY: the pointer comes from a reference. Volatile, so that the verifier sees the bound.
    let count = unsafe { core::ptr::read_volatile(&stack.head.frame_count) } as usize;
    let length = size_of::<StackHead>() + count.min(MAX_FRAMES) * size_of::<Frame>();
    send_bytes(core::ptr::from_ref(stack).cast(), length, wake)
}

#[inline(never)]
fn send_bytes(record: *const u8, length: usize, wake: Wake) -> bool {
    let filling = RING.query(BPF_RB_AVAIL_DATA.into()) > u64::from(setting!(ring_wake_bytes));
    let flags = if wake == Wake::Now || filling { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    // SAFETY: both callers pass the start and at most the length of a record without padding.
    let bytes = unsafe { core::slice::from_raw_parts(record, length) };
    // A PMU's NMI can interrupt a tracepoint's program that holds the ring's lock. From Linux 6.15
    // on, asking for that lock again spins for 250 ms.
    let mut sent = false;
    if let Some(is_sending) = borrow(SENDING.get_ptr_mut(0)).filter(|it| **it == 0) {
        *is_sending = 1;
        sent = RING.output::<[u8]>(bytes, flags.into()).is_ok();
        *is_sending = 0;
    }
    if !sent && let Some(lost) = borrow(LOST.get_ptr_mut(0)) {
        *lost += 1;
    }
    sent
}
