//! Since when a thread has been at its present piece of work, kept at almost no cost.
//!
//! A piece ends when the thread sleeps at an idle place, when a watched call returns, or when the
//! frame of the thread's loop has changed: a caller's frame holds still for as long as a call lasts.
//! None of that proves that a piece is one call. The loader watches a return slot for that.

use bytemuck::{Pod, Zeroable};

use crate::infer::Check;
use crate::layout::{JvmLayout, Span};
use crate::machine::{Machine, Registers, index_below};

pub const IDLE_PLACES: usize = 4;
pub const MAX_FINGERPRINT_WORDS: usize = 32;

/// The powers of a large odd number.
const FINGERPRINT_FACTORS: [u64; MAX_FINGERPRINT_WORDS] = {
    let (mut powers, mut index) = ([crate::hash::MIXING_FACTOR; _], 1);
    while index < MAX_FINGERPRINT_WORDS {
        powers[index] = powers[index - 1].wrapping_mul(powers[0]);
        index += 1;
    }
    powers
};

/// The indices of a thread's watches: one for the followed call, and one that tests whether a
/// supposed loop frame returns.
pub const CALL: usize = 0;
pub const PROBE: usize = 1;
pub const RETURN_WATCHES: usize = 2;

/// A worker may lose its CPU while it still takes its task. That needs no more CPU time than this.
const TAKING_WORK_NS: u64 = 100_000;

/// Far less than the time between two samples, in which a change goes unseen too.
const BRIEF_NS: u64 = 1_000_000;

/// After a longer pause, so many for each `BRIEF_NS` of it are observed, up to a limit.
const OBSERVED_PAUSES: u64 = 16;
const MOST_OBSERVED_PAUSES: u64 = 1024;

/// A moment, with the thread's time off the CPU up to then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Mark {
    pub time_ns: u64,
    pub asleep_ns: u64,
    pub runnable_ns: u64,
}

impl Mark {
    #[inline(always)]
    pub fn cpu_ns(&self) -> u64 {
        self.time_ns.wrapping_sub(self.asleep_ns).wrapping_sub(self.runnable_ns)
    }
}

shared_enum!(
    /// What came right before a piece.
    Origin {
        THREAD_START = 0,
        IDLE = 1,
        /// The last sight of the previous piece.
        CHANGE = 2,
        RETURN = 3,
    }
);

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Piece {
    /// It began no earlier.
    pub began: Mark,
    /// When it was first seen, or the last moment since at which a new call may have gone unseen.
    pub seen_ns: u64,
    pub origin: Origin,
    pub serial: u32,
}

/// Where a thread sleeps until there is work.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct IdlePlace {
    pub sp: u64,
    /// Shows the call that the loop is making.
    pub check: Check,
}

/// The frame that makes the thread's calls.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct LoopFrame {
    /// Shows that it is still there. A height of 0 for none.
    pub guard: Check,
    /// With the stack pointer at or above this, it is making no call.
    pub bottom: u64,
    /// Its variables.
    pub words_at: u64,
    pub word_count: u64,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ReturnWatch {
    /// 0 for none. The kernel clears it once it has told of the call's end.
    pub slot: u64,
    pub return_pc: u64,
    pub traps_left: u64,
}

/// The system call that a thread is in.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Syscall {
    pub number: u64,
    pub first_argument: u64,
}

/// The little that the loader reads of every thread at every look.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Brief {
    pub piece: Piece,
    /// How often it has left or taken a CPU.
    pub switches: u64,
    /// One more than `switches` during an idle sleep. The loader may set it too.
    pub idle_switch: u64,
    /// When it left the CPU; 0 while it has one, and until it is first seen.
    pub left_ns: u64,
}

impl Brief {
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.idle_switch == self.switches.wrapping_add(1)
    }
}

/// What the loader asks.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Orders {
    pub idle_places: [IdlePlace; IDLE_PLACES],
    pub loop_frame: LoopFrame,
    pub threshold_ns: u64,
    /// Nonzero if pauses and the ends of pieces are to be reported.
    pub is_followed: u32,
    pub walks_allowed: u32,
    /// One more than the serial of a piece that is known to be no call.
    pub excused: u64,
    /// The probe is given up once `switches` is past this, since a watch makes each dearer.
    pub probe_until_switch: u64,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Work {
    pub brief: Brief,
    /// The start of the last piece that the patrol has announced.
    pub announced_ns: u64,
    pub orders: Orders,
    pub watches: [ReturnWatch; RETURN_WATCHES],
    /// When it was last known to be in this piece, and when it last left an idle place or began.
    pub last: Mark,
    pub woke: Mark,
    pub thread_start_ns: u64,
    /// Of the loop's frame, and where that was read.
    fingerprint: u64,
    read_at: u64,
    /// That of the call before, if a watch has seen it return.
    returned_fingerprint: u64,
    /// Nonzero if two calls have had the same.
    hides_changes: u64,
    collections: u32,
    pub is_preempted: u32,
    /// So many brief pauses must pass before the next is expected to be brief too.
    pauses_to_observe: u32,
    /// Nonzero if it has left the CPU since the loop's frame was last read.
    is_unobserved: u32,
    /// The stack pointer at its last sleep that was not idle.
    sleep_sp: u64,
    /// As it left the CPU.
    pub registers: Registers,
    pub syscall: Syscall,
    /// Its latest sleeps in this piece were all with this stack pointer, and add up to this.
    pub place_sp: u64,
    pub place_ns: u64,
    /// While it is followed: where it sleeps, and when and by whom it was woken.
    pub monitor: u64,
    pub path: u64,
    pub woken_ns: u64,
    pub waker_path: u64,
    pub waker_tid: u32,
    pub walks: u32,
    /// What system calls have copied for it: in all, and between its last two samples.
    pub io_bytes: u64,
    pub recent_io_bytes: u64,
    pub program_ns: u64,
    pub traps: u32,
    /// Pieces that lasted the threshold and were not followed.
    pub missed: u32,
    /// Context switches for which the kernel did not run the program.
    pub skipped_switches: u64,
}

#[inline(always)]
fn holds(machine: impl Machine, stack: &Span, check: Check) -> bool {
    let address = stack.end().wrapping_sub(check.height_bytes.into());
    check.height_bytes != 0 && machine.value::<u32>(address) == check.low_half
}

impl Work {
    #[inline(always)]
    pub fn is_new(&self) -> bool {
        self.thread_start_ns == 0
    }

    /// Whether a piece may well be several calls.
    pub fn may_hide_changes(&self) -> bool {
        self.hides_changes != 0 || self.fingerprint == 0
    }

    /// The running thread's CPU time since it last left an idle place.
    #[inline(always)]
    pub fn busy_cpu_ns(&self, now_ns: u64) -> u64 {
        Mark { time_ns: now_ns, ..self.last }.cpu_ns().wrapping_sub(self.woke.cpu_ns())
    }

    /// For a thread that is seen for the first time. What it has not run, it is taken to have slept.
    #[inline(always)]
    pub fn adopt(&mut self, start_ns: u64, cpu_ns: u64, now_ns: u64) {
        (self.thread_start_ns, self.pauses_to_observe) = (start_ns, OBSERVED_PAUSES as u32);
        self.woke.time_ns = start_ns;
        self.brief.piece.began.time_ns = start_ns;
        self.last.time_ns = now_ns;
        self.last.asleep_ns = now_ns.saturating_sub(start_ns).saturating_sub(cpu_ns);
    }

    /// Begins a piece at `self.last`.
    #[inline(always)]
    pub fn begin(&mut self, origin: Origin, seen_ns: u64) {
        let piece = &mut self.brief.piece;
        (piece.began, piece.seen_ns, piece.origin) = (self.last, seen_ns, origin);
        piece.serial = piece.serial.wrapping_add(1);
        self.returned_fingerprint = if origin == Origin::RETURN { self.fingerprint } else { 0 };
        (self.fingerprint, self.place_sp, self.place_ns, self.is_unobserved) = (0, 0, 0, 0);
    }

    #[inline(always)]
    fn count_if_missed(&mut self) {
        // Nothing tells how much of a first piece was idle, unless it is the thread's whole life.
        if self.brief.piece.origin != Origin::THREAD_START {
            self.count_if_long();
        }
    }

    /// The thread has left the CPU for good.
    #[inline(always)]
    pub fn end(&mut self, now_ns: u64) {
        self.last.time_ns = now_ns;
        self.count_if_long();
        self.brief.switches = self.brief.switches.wrapping_add(1);
        self.brief.idle_switch = self.brief.switches.wrapping_add(1);
    }

    #[inline(always)]
    fn count_if_long(&mut self) {
        let piece = &self.brief.piece;
        let is_long =
            self.last.time_ns.wrapping_sub(piece.began.time_ns) >= self.orders.threshold_ns;
        let is_excused = self.orders.excused == u64::from(piece.serial) + 1;
        if is_long && self.orders.is_followed == 0 && !is_excused {
            self.missed = self.missed.wrapping_add(1);
        }
    }

    /// For the running thread, with its `sp` in `registers`. Returns whether a new piece has begun.
    #[inline(never)]
    pub fn observe(
        &mut self,
        machine: impl Machine,
        (jvm, stack): &(&JvmLayout, &Span),
        words: &mut [u64; MAX_FINGERPRINT_WORDS],
        now_ns: u64,
    ) -> bool {
        let mut has_changed = false;
        if holds(machine, stack, self.orders.loop_frame.guard) {
            let is_between_calls = self.registers.sp >= self.orders.loop_frame.bottom;
            let fingerprint = self.read_fingerprint(machine, words);
            let read_at = self.orders.loop_frame.words_at ^ self.orders.loop_frame.word_count;
            // What another frame held says nothing.
            if core::mem::replace(&mut self.read_at, read_at) != read_at {
                (self.fingerprint, self.returned_fingerprint) = (0, 0);
            }
            if is_between_calls {
                self.count_if_missed();
                self.last.time_ns = now_ns;
                self.begin(Origin::RETURN, now_ns);
                return true;
            }
            if fingerprint != self.fingerprint {
                // A collection moves what the frame refers to.
                let collections = machine.value(jvm.collections);
                has_changed = self.fingerprint != 0 && collections == self.collections;
                if has_changed || self.returned_fingerprint != 0 {
                    let before = core::mem::take(&mut self.returned_fingerprint);
                    self.hides_changes = u64::from(fingerprint == before);
                }
                if has_changed {
                    self.begin_after_change(now_ns);
                } else if self.fingerprint != 0 {
                    // Another call may have begun as well.
                    self.brief.piece.seen_ns = now_ns;
                }
                (self.fingerprint, self.collections) = (fingerprint, collections);
            }
        } else {
            self.fingerprint = 0;
        }
        (self.last.time_ns, self.is_unobserved) = (now_ns, 0);
        has_changed
    }

    #[inline(always)]
    fn begin_after_change(&mut self, now_ns: u64) {
        self.count_if_missed();
        // The change may have come before the pauses that went unobserved.
        let began = if self.is_unobserved != 0 { self.brief.piece.began } else { self.last };
        let has_just_woken = began.cpu_ns().wrapping_sub(self.woke.cpu_ns()) < TAKING_WORK_NS;
        let is_first = has_just_woken && self.brief.piece.origin == Origin::IDLE;
        self.begin(if is_first { Origin::IDLE } else { Origin::CHANGE }, now_ns);
        self.brief.piece.began = began;
    }

    /// Never 0.
    #[inline(always)]
    fn read_fingerprint(
        &self,
        machine: impl Machine,
        words: &mut [u64; MAX_FINGERPRINT_WORDS],
    ) -> u64 {
        let frame = &self.orders.loop_frame;
        let count = index_below::<MAX_FINGERPRINT_WORDS>(frame.word_count as u32);
        *words = [0; MAX_FINGERPRINT_WORDS];
        machine.read(frame.words_at, &mut bytemuck::bytes_of_mut(words)[..8 * count]);
        // No product waits for another, as it would in a chain of hashes.
        let products = words.iter().zip(FINGERPRINT_FACTORS).map(|(it, by)| it.wrapping_mul(by));
        products.fold(0, u64::wrapping_add) << 1 | 1
    }

    #[inline(always)]
    fn is_at_idle_place(&self, machine: impl Machine, stack: &Span) -> bool {
        let mut check = Check::default();
        for place in &self.orders.idle_places {
            if place.sp == self.registers.sp {
                check = place.check;
            }
        }
        holds(machine, stack, check)
    }

    /// `registers` must be up to date. Returns whether it goes to sleep at an idle place.
    #[inline(always)]
    pub fn leave_cpu(
        &mut self,
        machine: impl Machine,
        stack: &Span,
        is_preempted: bool,
        now_ns: u64,
    ) -> bool {
        (self.brief.left_ns, self.is_preempted) = (now_ns, is_preempted.into());
        (self.path, self.woken_ns, self.waker_tid, self.waker_path) = (0, 0, 0, 0);
        let is_idle = !is_preempted && self.is_at_idle_place(machine, stack);
        if is_idle {
            self.last.time_ns = now_ns;
            self.count_if_missed();
            self.brief.idle_switch = self.brief.switches.wrapping_add(2);
        }
        self.brief.switches = self.brief.switches.wrapping_add(1);
        is_idle
    }

    /// After [`Work::leave_cpu`], in place of [`Work::observe`] if it returns true. Reading the
    /// loop's frame is the dearest part of a switch, and tells little while a piece is young.
    #[inline(always)]
    pub fn try_to_pause_unobserved(&mut self) -> bool {
        let (piece, is_preempted) = (&self.brief.piece, self.is_preempted != 0);
        // The first sleep at a place may begin a slow call, whose start has to stay exact. So may
        // any sleep of a task that began with a wake-up.
        let is_routine_sleep = self.sleep_sp == self.registers.sp && piece.origin != Origin::IDLE;
        if !is_preempted {
            self.sleep_sp = self.registers.sp;
        }
        let is_unobserved = (is_preempted || is_routine_sleep)
            && self.pauses_to_observe == 0
            && self.orders.loop_frame.guard.height_bytes != 0
            && self.brief.left_ns.wrapping_sub(piece.began.time_ns) < BRIEF_NS;
        if is_unobserved {
            (self.is_unobserved, self.last.time_ns) = (1, self.brief.left_ns);
        }
        is_unobserved
    }

    /// For a pause that was no idle sleep.
    #[inline(always)]
    fn note_pause(&mut self, away_ns: u64, now_ns: u64) {
        if away_ns < BRIEF_NS {
            self.pauses_to_observe = self.pauses_to_observe.saturating_sub(1);
            return;
        }
        let pauses = (away_ns / (BRIEF_NS / OBSERVED_PAUSES)).min(MOST_OBSERVED_PAUSES);
        self.pauses_to_observe = self.pauses_to_observe.max(pauses as u32);
        // A followed call must not be ended by a change that came before it.
        if self.is_unobserved != 0 && (self.fingerprint == 0 || self.orders.is_followed != 0) {
            // Nothing will show whether the next call seen began before the pause or after it.
            let piece = &mut self.brief.piece;
            (piece.origin, piece.seen_ns) = (Origin::CHANGE, now_ns);
            (self.fingerprint, self.is_unobserved) = (0, 0);
        }
    }

    #[inline(always)]
    pub fn has_overdue_probe(&self) -> bool {
        self.orders.probe_until_switch != 0 && self.brief.switches > self.orders.probe_until_switch
    }

    /// For the running thread: whether it was not seen to take the CPU, which is counted.
    #[inline(always)]
    pub fn has_skipped_a_switch(&mut self) -> bool {
        if self.brief.left_ns == 0 {
            return false;
        }
        self.skipped_switches = self.skipped_switches.wrapping_add(1);
        true
    }

    #[inline(always)]
    pub fn take_cpu(&mut self, now_ns: u64) {
        let mut left_ns = core::mem::take(&mut self.brief.left_ns);
        if left_ns == 0 {
            // It is new, or was not seen to leave: then its wait began at the last sight of it.
            left_ns = self.last.time_ns;
            self.skipped_switches = self.skipped_switches.wrapping_add((left_ns != now_ns).into());
        }
        let away_ns = now_ns.wrapping_sub(left_ns);
        if self.is_preempted != 0 {
            self.last.runnable_ns = self.last.runnable_ns.wrapping_add(away_ns);
        } else {
            self.last.asleep_ns = self.last.asleep_ns.wrapping_add(away_ns);
            if self.place_sp != self.registers.sp {
                (self.place_sp, self.place_ns) = (self.registers.sp, 0);
            }
            self.place_ns = self.place_ns.wrapping_add(away_ns);
        }
        self.last.time_ns = now_ns;
        if self.brief.is_idle() {
            self.woke = self.last;
            self.begin(Origin::IDLE, now_ns);
        } else {
            self.note_pause(away_ns, now_ns);
        }
        self.brief.switches = self.brief.switches.wrapping_add(1);
    }
}
