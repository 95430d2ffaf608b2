//! Where pieces of work begin and end.

use std::cell::Cell;

use crate::infer::Check;
use crate::layout::{JvmLayout, Span};
use crate::machine::Machine;
use crate::work::{IdlePlace, LoopFrame, MAX_FINGERPRINT_WORDS, Origin, Work};

const MS: u64 = 1_000_000;
const STACK: Span = Span { start: 0x1000, length: 0x1000 };
const COLLECTIONS: u64 = 0x10;

/// On the stack: the loop's own return address, its variable, and the return address of its call.
const GUARD: u64 = 0x1F00;
const TASK: u64 = 0x1EF0;
const CALL_SITE: u64 = 0x1EE8;
const IDLE_SP: u64 = 0x1D00;
const IDLE_CALL: u64 = 70;
const WORK_CALL: u64 = 80;

struct Thread {
    work: Work,
    words: [(u64, Cell<u64>); 4],
}

impl Machine for &[(u64, Cell<u64>); 4] {
    fn read(self, address: u64, into: &mut [u8]) {
        let word = self.iter().find(|(at, _)| *at == address).map_or(0, |(_, word)| word.get());
        into.copy_from_slice(&word.to_le_bytes()[..into.len()]);
    }

    fn repeat(self, times: u32, step: impl FnMut(u32) -> bool) {
        (0..times).all(step);
    }
}

impl Thread {
    /// It has woken from its idle place at 10 ms, and has been seen in its first task at 11.
    fn at_work() -> Self {
        let check = |at: u64, low_half| Check { height_bytes: (STACK.end() - at) as u32, low_half };
        let mut work = Work::default();
        work.orders.threshold_ns = 50 * MS;
        work.orders.idle_places[2] =
            IdlePlace { sp: IDLE_SP, check: check(CALL_SITE, IDLE_CALL as u32) };
        work.orders.loop_frame =
            LoopFrame { guard: check(GUARD, 9), bottom: TASK, words_at: TASK, word_count: 1 };
        work.adopt(MS, 0, 2 * MS);
        let words = [(GUARD, 9), (TASK, 0), (CALL_SITE, IDLE_CALL), (COLLECTIONS, 0)];
        let mut thread = Self { work, words: words.map(|(at, word)| (at, Cell::new(word))) };
        assert!(thread.sleep(2, 10));
        thread.set(CALL_SITE, WORK_CALL);
        thread.set(TASK, 1);
        thread.see(11);
        thread
    }

    fn set(&self, address: u64, word: u64) {
        self.words.iter().find(|(at, _)| *at == address).unwrap().1.set(word);
    }

    fn see(&mut self, at_ms: u64) {
        self.see_at_ns(at_ms * MS);
    }

    fn see_at_ns(&mut self, at_ns: u64) {
        let jvm = JvmLayout { collections: COLLECTIONS, ..JvmLayout::default() };
        self.work.observe(&self.words, &(&jvm, &STACK), &mut [0; MAX_FINGERPRINT_WORDS], at_ns);
    }

    /// Returns whether that counts as idle.
    fn sleep(&mut self, from_ms: u64, until_ms: u64) -> bool {
        self.work.registers.sp = IDLE_SP;
        let is_idle = self.work.leave_cpu(&self.words, &STACK, false, from_ms * MS);
        assert_eq!(self.work.brief.is_idle(), is_idle);
        self.work.take_cpu(until_ms * MS);
        is_idle
    }

    /// As the tracepoint's program does it. Returns whether the pause went unobserved.
    fn pause(&mut self, is_preempted: bool, at_ns: u64, away_ns: u64) -> bool {
        assert!(!self.work.leave_cpu(&self.words, &STACK, is_preempted, at_ns));
        let is_skipped = self.work.try_to_pause_unobserved();
        if !is_skipped {
            self.see_at_ns(at_ns);
        }
        self.work.take_cpu(at_ns + away_ns);
        is_skipped
    }

    /// It wakes from its idle place, and loses its CPU at once.
    fn wake_to_a_preemption(&mut self, at_ms: u64, away_ns: u64) -> bool {
        self.set(CALL_SITE, IDLE_CALL);
        assert!(self.sleep(at_ms - 1, at_ms));
        self.set(CALL_SITE, WORK_CALL);
        self.pause(true, at_ms * MS + 10, away_ns)
    }

    /// Its latest task began at 200 ms, after enough brief preemptions.
    fn on_a_busy_server() -> Self {
        let mut thread = Self::at_work();
        let skipped = (21..=40).map(|task| thread.wake_to_a_preemption(5 * task, MS / 10));
        assert_eq!(Vec::from_iter(skipped), [&[false; 16][..], &[true; 4]].concat());
        thread
    }

    fn piece(&self) -> (Origin, u64) {
        (self.work.brief.piece.origin, self.work.brief.piece.began.time_ns / MS)
    }
}

#[test]
fn a_sleep_of_the_work_at_the_idle_height_is_part_of_the_piece() {
    let mut thread = Thread::at_work();
    assert!(!thread.sleep(12, 40) && !thread.sleep(41, 70));
    assert_eq!((thread.piece(), thread.work.place_ns), ((Origin::IDLE, 10), 57 * MS));
    thread.set(CALL_SITE, IDLE_CALL);
    assert!(thread.sleep(71, 90));
    assert_eq!((thread.piece(), thread.work.missed), ((Origin::IDLE, 90), 1));
}

#[test]
fn a_wait_is_no_cpu_time_even_if_one_of_its_switches_is_skipped() {
    let mut thread = Thread::at_work();
    let before = thread.work.last;
    thread.work.leave_cpu(&thread.words, &STACK, false, 12 * MS);
    assert!(thread.work.has_skipped_a_switch());
    thread.work.take_cpu(112 * MS);
    thread.see(115);
    thread.work.take_cpu(215 * MS);
    assert!(!thread.work.has_skipped_a_switch());
    let after = thread.work.last;
    assert_eq!((after.cpu_ns() - before.cpu_ns(), thread.work.skipped_switches), (4 * MS, 2));
}

#[test]
fn a_change_in_the_loops_frame_begins_a_piece_unless_a_collection_made_it() {
    let mut thread = Thread::at_work();
    thread.set(TASK, 2);
    thread.set(COLLECTIONS, 1);
    thread.see(20);
    assert_eq!(thread.piece(), (Origin::IDLE, 10));
    thread.set(TASK, 3);
    thread.see(30);
    assert_eq!((thread.piece(), thread.work.may_hide_changes()), ((Origin::CHANGE, 20), false));
    thread.set(GUARD, 8);
    thread.set(TASK, 4);
    thread.see(40);
    assert_eq!((thread.piece(), thread.work.may_hide_changes()), ((Origin::CHANGE, 20), true));
}

#[test]
fn a_loop_that_looks_the_same_after_a_return_hides_its_calls() {
    let mut thread = Thread::at_work();
    for (task, hides_changes) in [(1, true), (2, false)] {
        thread.work.begin(Origin::RETURN, 0);
        thread.set(TASK, task);
        thread.see(20);
        assert_eq!(thread.work.may_hide_changes(), hides_changes);
    }
}

#[test]
fn an_unobserved_preemption_that_lasts_leaves_the_start_in_doubt() {
    let mut thread = Thread::on_a_busy_server();
    assert_eq!(thread.piece(), (Origin::IDLE, 200));
    assert!(thread.wake_to_a_preemption(210, 20 * MS));
    assert_eq!(thread.piece(), (Origin::CHANGE, 210));
    assert_eq!(thread.work.brief.piece.seen_ns / MS, 230);
    assert!(!thread.wake_to_a_preemption(240, 20 * MS));
    assert_eq!(thread.piece(), (Origin::IDLE, 240));
}

#[test]
fn sleeps_after_an_idle_one_and_older_pieces_are_always_observed() {
    for (is_preempted, age_ns, is_skipped) in
        [(true, MS / 2, true), (false, MS / 2, false), (true, 2 * MS, false)]
    {
        let mut thread = Thread::on_a_busy_server();
        for later_ns in [0, MS / 10] {
            assert_eq!(thread.pause(is_preempted, 200 * MS + age_ns + later_ns, 10), is_skipped);
        }
    }
}

#[test]
fn a_call_among_unobserved_pauses_begins_within_its_pieces_bounds() {
    let (mut thread, mut random) = (Thread::at_work(), fastrand::Rng::with_seed(1));
    let (mut now_ns, mut skipped) = (11 * MS, 0);
    for task in 2..20_000 {
        let start_ns = now_ns + 5_000;
        thread.set(TASK, task);
        now_ns = start_ns;
        // One call in a thousand pauses for long, and then goes on.
        let aways_ns: &[u64] = if random.u16(..1000) == 0 { &[8 * MS; 3] } else { &[20_000] };
        for away_ns in aways_ns {
            skipped += u32::from(thread.pause(random.bool(), now_ns + 5_000, *away_ns));
            now_ns += 5_000 + away_ns;
        }
        let piece = thread.work.brief.piece;
        assert!(piece.began.time_ns <= start_ns, "task {task}");
        assert!(start_ns - piece.began.time_ns < 2 * MS || aways_ns.len() == 1, "task {task}");
        assert!(piece.seen_ns >= start_ns || aways_ns.len() == 1, "task {task}");
    }
    assert!(skipped > 12_000, "{skipped}");
}
