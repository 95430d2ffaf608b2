//! What the programs write to the ring. Every record begins with a [`Head`].

use bytemuck::{Pod, Zeroable};

use crate::tables::MAX_COUNTERS;
use crate::work::{Mark, Piece, Syscall};

pub const MAX_FRAMES: usize = 1024;
pub const MAX_NAME_BYTES: usize = 256;

shared_enum!(RecordKind {
    /// A [`Stack`], as are the next three.
    CLOCK_SAMPLE = 1,
    EVENT_SAMPLE = 2,
    /// The callers of calls that are yet to come.
    PATH = 3,
    /// Where a thread is going to wait.
    WAIT_PATH = 4,
    CALL = 5,
    WAIT = 6,
    THREAD_NAME = 7,
    /// Just the head: the thread's window is over, or has cost enough to be looked at.
    WAKE_UP = 8,
    PAUSE = 9,
    MILESTONE = 10,
    /// A [`Call`] with only its head, window and end: on a carrier, the exit of a call that began
    /// elsewhere. With no end, the JVM may have replaced the frames of such calls.
    STRAY = 11,
    /// Just the head, of no JVM: the patrol has found an old piece of work.
    OLD_PIECE = 12,
});

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Head {
    pub kind: RecordKind,
    pub jvm_serial: u32,
    pub tid: u32,
    pub cpu: u32,
    pub time_ns: u64,
}

shared_enum!(FrameKind {
    /// `target` is the nmethod, `id` its compile id, and `offset` that of a return address.
    COMPILED = 1,
    /// The same, but the thread was interrupted at `offset`.
    COMPILED_TOP = 2,
    /// `target` is the `Method`, `id` its `JvmLayout::method_id`, and `offset` the bci.
    INTERPRETED = 3,
    /// `target` is a pc in the code cache.
    STUB = 4,
    /// `target` is a pc outside the code cache.
    LIBRARY = 5,
});

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    pub target: u64,
    pub id: u32,
    pub offset: u32,
    pub kind: FrameKind,
    /// From the slot of its return address up to the base of the stack; 0 where not known.
    pub height_bytes: u32,
}

shared_enum!(WalkEnd {
    WALKING = 0,
    WHOLE = 1,
    NOT_JAVA = 2,
    TOO_DEEP = 3,
    /// At the return barrier of a virtual thread.
    IN_HEAP = 4,
    BROKEN = 5,
});

/// How far a thread has come with its work. Each field is 0 where it is not known.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Headway {
    pub allocated_bytes: u64,
    /// When it last left an idle place or began, and its CPU time since.
    pub woke_ns: u64,
    pub busy_cpu_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct StackHead {
    pub head: Head,
    /// By which calls and waits refer to a path.
    pub path: u64,
    pub frame_count: u32,
    pub end: WalkEnd,
    /// The program's own time, for a sample.
    pub program_ns: u32,
    pub in_kernel: u8,
    /// Nonzero if the loader was woken for this sample, to name its frames.
    pub has_new_code: u8,
    /// Nonzero if the loader was woken for this sample, to open a window: the probability of that.
    pub window_probability: u16,
    /// How many periods a sample stands for.
    pub periods: u64,
    /// Only for a clock sample.
    pub headway: Headway,
    /// For a sample: the kernel's name for the thread, which ends with a zero.
    pub task_name: [u8; 16],
}

impl StackHead {
    /// For a sample.
    #[inline(always)]
    pub fn wakes_loader(&self) -> bool {
        self.window_probability != 0 || self.has_new_code != 0
    }
}

/// Only the frames in use are sent, innermost first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Stack {
    pub head: StackHead,
    pub frames: [Frame; MAX_FRAMES],
}

shared_enum!(CalleeKind {
    /// The window's own target.
    TARGET = 0,
    /// `target` is a `Method` that is being interpreted.
    INTERPRETED = 1,
    /// `target` is a `Method` whose compiled code the interpreter called.
    ADAPTED = 2,
    /// `target` is an nmethod, entered at `offset`.
    COMPILED = 3,
    /// `target` is a vtable or itable stub.
    DISPATCHED = 4,
});

/// What the loader needs to tell which method a call ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Callee {
    pub target: u64,
    /// The word of the receiver's header that holds its class.
    pub receiver_class: u64,
    /// What the call site's inline cache held.
    pub inline_cache: u64,
    /// As in [`Frame`].
    pub id: u32,
    pub offset: u32,
    pub kind: CalleeKind,
    pub unused: u32,
}

/// Running totals for a watched thread. The difference of two describes a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Totals {
    /// Time in our programs, and preemptions that began in a trap.
    pub program_ns: u64,
    pub traps: u64,
    /// Samples of the clock, and of the event; skipped ones too.
    pub ticks: u64,
    pub event_samples: u64,
    /// Read only if they are being counted.
    pub page_faults: u64,
    /// Inner watches that were spent. The kernel takes an interrupt to disarm each.
    pub disarms: u64,
    pub off_cpu_ns: u64,
    pub switches: u64,
    pub allocated_bytes: u64,
    pub io_bytes: u64,
    pub counters: [u64; MAX_COUNTERS],
    pub failed_counter_reads: u64,
}

impl Totals {
    #[inline(always)]
    pub fn set_to_difference(&mut self, later: &Self, earlier: &Self) {
        type Words = [u64; size_of::<Totals>() / 8];
        let words = bytemuck::cast_mut::<_, Words>(self);
        let later = bytemuck::cast_ref::<_, Words>(later);
        let earlier = bytemuck::cast_ref::<_, Words>(earlier);
        for (word, (later, earlier)) in words.iter_mut().zip(later.iter().zip(earlier)) {
            *word = later.wrapping_sub(*earlier);
        }
    }
}

shared_enum!(CallEnd {
    RETURNED = 1,
    THREW = 2,
    /// Its virtual thread left the carrier.
    UNMOUNTED = 3,
    /// The loader closed its window.
    IN_PROGRESS = 4,
});

/// What is known of a call when it begins.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    pub start_ns: u64,
    pub callee: Callee,
    pub path: u64,
    pub path_inferred: u64,
    pub headway: Headway,
}

/// `head.time_ns` is its end.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    pub head: Head,
    pub window_serial: u32,
    pub end: CallEnd,
    pub entry: Entry,
    pub spent: Totals,
}

/// `head.time_ns` is its start.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Wait {
    pub head: Head,
    pub duration_ns: u64,
    /// 0 for a thread that was preempted.
    pub path: u64,
}

/// A followed thread was off the CPU from `head.time_ns`, which is 0 if it was not seen to leave.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Pause {
    pub head: Head,
    /// Each of these is 0 where it is not known.
    pub woken_ns: u64,
    pub path: u64,
    pub monitor: u64,
    pub waker_path: u64,
    pub waker_tid: u32,
    pub is_preempted: u32,
    pub syscall: Syscall,
    pub end: Mark,
}

shared_enum!(MilestoneKind {
    RETURNED = 1,
    THREW = 2,
    /// Another call has begun at the watched slot.
    GONE = 3,
    /// The watch is spent, or the JVM has replaced the frame. The call may well go on.
    LOST = 4,
    /// The loop's frame has changed, and the piece is the new one.
    CHANGED = 5,
    IDLE = 6,
    THREAD_ENDED = 7,
});

/// A watch has something to tell, or a followed thread's piece of work has ended.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Milestone {
    pub head: Head,
    pub kind: MilestoneKind,
    pub watch: u32,
    pub piece: Piece,
    pub now: Mark,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ThreadName {
    pub head: Head,
    pub length_bytes: u32,
    /// Otherwise Latin-1.
    pub is_utf16: u32,
    pub bytes: [u8; MAX_NAME_BYTES],
}
