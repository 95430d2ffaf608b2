//! A simulated thread calls a method in every way that can confuse the pairing, and knows which
//! calls it really made.

use std::collections::HashSet;

use fastrand::Rng;

use super::fake_jvm::FakeJvm;
use crate::classify::{Step, StepKind};
use crate::records::{Call, CallEnd};
use crate::window::*;

const STACK_BASE: u64 = 1 << 20;
const SLOTS: [u64; 2] = [STACK_BASE - 64, STACK_BASE - 128];

struct Frame {
    slot: u64,
    return_pc: u64,
    start_ns: u64,
    /// Its exit runs other code, which is not watched.
    deoptimised: bool,
    /// It was mounted here with its virtual thread, after it began.
    moved: bool,
}

struct Simulation<'a> {
    machine: &'a FakeJvm,
    window: Window,
    now_ns: u64,
    stack: Vec<Frame>,
    real: HashSet<(u64, u64, CallEnd)>,
    reported: Vec<(u64, u64, CallEnd)>,
    begun: u32,
}

impl Simulation<'_> {
    /// Does what the trap program does, if a watch of that kind is armed and not spent.
    fn trap(&mut self, roles: &[Role], slot: u64, step: Step) {
        let fires = |(index, watch): &(usize, &Watch)| {
            let on_slot = matches!(watch.role, Role::SLOT | Role::INNER_SLOT | Role::EXIT_SLOT);
            roles.contains(&watch.role)
                && (!on_slot || watch.address == slot + SLOT_WATCH_OFFSET)
                && self.window.status.hits[*index] < watch.limit
        };
        let watches = self.window.plan.watches;
        let Some((index, watch)) = watches.iter().enumerate().find(fires) else { return };
        let mut finish = |window: &mut Window, end| {
            let mut call = Call::default();
            window.finish(end, &mut call);
            self.reported.push((call.entry.start_ns, self.now_ns, end));
        };
        match self.window.pair(self.machine, &step, false, self.now_ns) {
            Action::Begin => {
                self.window.begin(&step, watch.role, self.now_ns);
                self.begun += 1;
            }
            Action::Finish => finish(&mut self.window, step.end),
            Action::FinishAll => {
                while self.window.status.open_count != 0 {
                    finish(&mut self.window, CallEnd::UNMOUNTED);
                }
            }
            Action::Nothing | Action::Stray => {}
        }
        self.window.spend(self.machine, index as u32, self.now_ns);
        self.window.calls_for_closing(self.now_ns);
    }

    fn sp(&self) -> u64 {
        self.stack.last().map_or(STACK_BASE, |frame| frame.slot - 32)
    }

    fn call(&mut self, rng: &mut Rng) {
        // Few heights and call sites, so that different calls often look alike.
        let slot = self.stack.last().map_or(STACK_BASE, |frame| frame.slot) - 64 * rng.u64(1..=2);
        let return_pc = rng.u64(1..=2);
        let step = Step { kind: StepKind::ENTER, key: slot, return_pc, ..Step::default() };
        self.trap(&[Role::EXIT_SLOT], slot, Step { kind: StepKind::TOUCH, ..step });
        self.trap(&[Role::ENTRY, Role::SLOT, Role::INNER_SLOT], slot, step);
        self.stack.push(Frame {
            slot,
            return_pc,
            start_ns: self.now_ns,
            deoptimised: false,
            moved: false,
        });
    }

    fn leave(&mut self, end: CallEnd) {
        let Some(Frame { slot, return_pc, start_ns, deoptimised, moved }) = self.stack.pop() else {
            return;
        };
        if !moved {
            self.real.insert((start_ns, self.now_ns, end));
        }
        if !deoptimised {
            let in_code = if end == CallEnd::THREW { Role::THROW } else { Role::RETURN };
            let step = Step { kind: StepKind::LEAVE, end, key: slot, return_pc, ..Step::default() };
            self.trap(&[in_code, Role::SLOT, Role::INNER_SLOT, Role::EXIT_SLOT], slot, step);
        }
    }

    /// Another virtual thread takes over, with frames just like the last one's.
    fn remount(&mut self) {
        for frame in self.stack.iter_mut().filter(|frame| !frame.moved) {
            self.real.insert((frame.start_ns, self.now_ns, CallEnd::UNMOUNTED));
            frame.moved = true;
        }
        // The carrier notes it with the frames already gone.
        let step = Step { kind: StepKind::MOUNT_CHANGED, key: STACK_BASE, ..Step::default() };
        let unseen = self.window.status.dropped.exit_not_seen;
        self.trap(&[Role::MOUNT], 0, step);
        assert_eq!(self.window.status.dropped.exit_not_seen, unseen);
    }
}

fn plan(rng: &mut Rng) -> Plan {
    let [outer, inner] = SLOTS.map(|slot| slot + SLOT_WATCH_OFFSET);
    let kind = rng.usize(..3);
    let roles = [
        [(Role::ENTRY, 1), (Role::RETURN, 2), (Role::THROW, 3), (Role::MOUNT, 4)],
        [(Role::SLOT, outer), (Role::INNER_SLOT, inner), (Role::UNUSED, 0), (Role::MOUNT, 4)],
        [(Role::ENTRY, 1), (Role::EXIT_SLOT, outer), (Role::EXIT_SLOT, inner), (Role::MOUNT, 4)],
    ];
    let watches = roles[kind].map(|(role, address)| Watch { address, role, limit: rng.u32(1..60) });
    Plan { watches, length: rng.u32(1..40), exits_by_slot: u32::from(kind == 2), ..Plan::default() }
}

#[test]
fn no_sequence_of_traps_gives_a_false_pair_and_every_call_is_accounted_for() {
    let machine = &FakeJvm::new(&mut Rng::with_seed(0), 1);
    let mut paired = 0;
    for seed in 0..20_000 {
        let mut rng = Rng::with_seed(seed);
        let (real, reported, stack) = Default::default();
        let mut thread = Simulation {
            machine,
            window: Window::default(),
            now_ns: 0,
            stack,
            real,
            reported,
            begun: 0,
        };
        let (opens_at_ns, call_chance) = (rng.u64(1..20), rng.u8(35..55));
        let mut unseen_waits_ns = Vec::new();
        for now_ns in 1..200 {
            thread.now_ns = now_ns;
            if now_ns == opens_at_ns {
                thread.window.plan = plan(&mut rng);
            }
            match rng.u8(..100) {
                chance if chance < call_chance => thread.call(&mut rng),
                ..80 => thread.leave(CallEnd::RETURNED),
                80..88 => thread.leave(CallEnd::THREW),
                88..93 => {
                    thread.stack.iter_mut().rev().take(2).for_each(|frame| frame.deoptimised = true)
                }
                93..96 => thread.window.unwind_to(machine, thread.sp()),
                96..98 => thread.remount(),
                // The thread is seen to leave the CPU, and not to come back.
                98 if thread.window.status.open_count != 0 => {
                    thread.window.off_cpu_since_ns = now_ns;
                    unseen_waits_ns.push(now_ns);
                }
                _ => thread.window.stop_requested |= u32::from(rng.u8(..4) == 0),
            }
        }
        // A deoptimised call may have ended unseen before its thread was unmounted.
        let is_real = |call: &(u64, u64, CallEnd)| thread.real.contains(call);
        assert_eq!(
            thread.reported.iter().find(|call| !is_real(call) && call.2 != CallEnd::UNMOUNTED),
            None,
            "seed {seed}"
        );
        for (start_ns, end_ns, _) in &thread.reported {
            assert!(
                !unseen_waits_ns.iter().any(|ns| (start_ns..end_ns).contains(&ns)),
                "seed {seed}"
            );
        }
        let Status { open_count, dropped, hits, totals, .. } = thread.window.status;
        let lost = dropped.exit_not_seen + dropped.traps_spent + dropped.switch_skipped;
        assert_eq!(thread.reported.len() as u32 + open_count + lost, thread.begun, "seed {seed}");
        let watches = thread.window.plan.watches.iter().zip(hits);
        let spent =
            watches.filter(|(watch, hits)| watch.role == Role::INNER_SLOT && *hits == watch.limit);
        assert_eq!(totals.disarms, spent.count() as u64, "seed {seed}");
        paired += thread.reported.len();
    }
    assert!(paired > 50_000, "only {paired} calls were paired");
}

#[test]
fn a_window_that_is_over_wakes_the_loader_once_its_switches_have_cost_as_much() {
    let wakes_at = |hits: u32| {
        let mut window = Window::default();
        (window.plan.deadline_ns, window.plan.watches[0].limit) = (1_000, 18);
        window.status.hits[0] = hits;
        (
            Vec::from_iter((0..2_000).filter(|ns| window.has_lingered(*ns))),
            window.status.woke_loader,
        )
    };
    assert_eq!([wakes_at(18), wakes_at(3)], [(vec![1_063], 1), (vec![1_015], 1)]);
}
