//! Watches on return addresses, which share a thread's four debug registers with its window.

use trace4j_ebpf::records::{Milestone, MilestoneKind};
use trace4j_ebpf::window::MAX_WATCHES;
use trace4j_ebpf::work::ReturnWatch;

use super::Traced;
use crate::capture::aim::WindowPlan;
use crate::capture::kernel::ProbeCosts;
use crate::capture::shared::Shared;
use crate::capture::slow::{Armed, CALL, PROBE, Urgency, WatchableFrame, Worker};
use crate::recording::Trigger;

/// The trap limit of a watch. Each exception inside a call reads its return address, so one trap is
/// not enough. But a watch keeps trapping until it is closed, so it gets few if short calls are
/// likely.
const TRAPS: u32 = 32;
const FEW_TRAPS: u32 = 3;

/// Past this many watches, a call is followed only while one unbroken sleep proves that it goes on.
const MAX_WATCHES_IN_JVM: usize = 2_048;

/// A thread gets no watch that would slow its copying by this share of its time.
const MAX_COPYING_SLOWDOWN: f64 = 0.02;

/// A probe waits this long for its frame to return. Each failure doubles the backoff before the
/// next.
const PROBE_NS: u64 = 250_000_000;
const BETWEEN_PROBES_NS: u64 = 1_000_000_000;
const MOST_DOUBLINGS: u32 = 6;

/// A watch adds microseconds to each context switch. So a probe lasts for at most so many, and for
/// as many more after each failure.
const PROBE_PAUSES: u64 = 256;

const LOADER_TURN_NS: u64 = 1_000_000;

const INTERRUPTS_TO_ARM: u64 = 2;

/// One each to wake the loader, to disarm the watch and to close it.
const INTERRUPTS_TO_END: u64 = 3;

/// What a running thread pays for a watch that fires once.
pub(super) fn watch_ns(costs: &ProbeCosts) -> u64 {
    (INTERRUPTS_TO_ARM + INTERRUPTS_TO_END) * costs.tick_ns + costs.trap_ns
}

impl Traced {
    /// The address of a frame's return slot, and the return address in it.
    pub(super) fn return_address(&self, tid: u32, frame: WatchableFrame) -> Option<(u64, u64)> {
        let slot = self.java_thread(tid)?.stack.end().checked_sub(frame.height_bytes.into())?;
        Some((
            slot,
            self.jvm.memory.pointer(slot).filter(|pc| self.jvm.layout.code_cache.contains(*pc))?,
        ))
    }

    /// Watches a frame's return address. Returns the time of arming.
    pub(super) fn arm_watch(
        &mut self,
        shared: &mut Shared,
        worker: &mut Worker,
        (index, frame): (usize, WatchableFrame),
        expects_short_calls: bool,
    ) -> Option<u64> {
        let work = shared.kernel.tables.work(worker.index);
        let copying_ns = work.recent_io_bytes as f64 * shared.kernel_costs.copied_byte_ns;
        let is_harmless =
            copying_ns <= MAX_COPYING_SLOWDOWN * shared.header.sample_period_ns as f64;
        let (slot, return_pc) = self.return_address(worker.tid, frame)?;
        if !is_harmless || self.slow.watches >= MAX_WATCHES_IN_JVM || shared.is_ending {
            return None;
        }
        if worker.watches[PROBE]
            .as_ref()
            .is_some_and(|it| it.frame.height_bytes == frame.height_bytes)
        {
            self.disarm_watch(shared, worker, PROBE);
        }
        self.free_register(shared, worker, index)?;
        self.charge(shared, worker, crate::capture::now_ns());
        let traps = if expects_short_calls { FEW_TRAPS } else { TRAPS };
        let tables = &shared.kernel.tables;
        tables.set_return_watch(
            worker.index,
            index,
            ReturnWatch { slot, return_pc, traps_left: traps.into() },
        );
        let Ok(breakpoints) = shared.kernel.watch_return(worker.tid, slot, traps) else {
            tables.set_return_watch(worker.index, index, ReturnWatch::default());
            return None;
        };
        let armed_ns = breakpoints.armed_ns;
        worker.watches[index] = Some(Armed { breakpoints, frame, return_pc });
        self.slow.watches += 1;
        self.charge_interrupts(shared, worker, INTERRUPTS_TO_ARM);
        Some(armed_ns)
    }

    pub(super) fn disarm_watch(&mut self, shared: &mut Shared, worker: &mut Worker, index: usize) {
        if worker.watches[index].is_some() {
            self.charge(shared, worker, crate::capture::now_ns());
            self.charge_interrupts(shared, worker, INTERRUPTS_TO_END);
            worker.watches[index] = None;
            shared.kernel.tables.set_return_watch(worker.index, index, ReturnWatch::default());
            self.slow.watches -= 1;
        }
    }

    /// Only a running thread pays for interrupts. One that was just preempted counts as running,
    /// since the loader probably took its CPU.
    fn charge_interrupts(&mut self, shared: &mut Shared, worker: &Worker, count: u64) {
        let work = shared.kernel.tables.work(worker.index);
        let has_just_left = crate::capture::now_ns() < work.brief.left_ns + LOADER_TURN_NS;
        if work.brief.left_ns == 0 || work.is_preempted != 0 && has_just_left {
            let cost_ns = count * shared.costs.typical.tick_ns;
            self.ledger.spent.arming_ns += cost_ns;
            self.spend_on_following(shared, worker.tid, cost_ns, crate::capture::now_ns());
        }
    }

    /// Makes a debug register free. A followed call may take it from a probe, an echo, or a window
    /// that a sample opened.
    fn free_register(
        &mut self,
        shared: &mut Shared,
        worker: &mut Worker,
        index: usize,
    ) -> Option<()> {
        let tid = worker.tid;
        let is_free = |traced: &Self, worker: &Worker| {
            worker.registers() + traced.windows.get(&tid).map_or(0, |it| it.registers())
                < MAX_WATCHES
        };
        if !is_free(self, worker) {
            self.disarm_watch(shared, worker, PROBE);
        }
        if !is_free(self, worker) && index == CALL {
            let window = self.windows.get_mut(&tid)?;
            if !window.give_up_echo() && window.order.draw.trigger == Trigger::Sample {
                let window = self.windows.remove(&tid)?;
                self.disarm(shared, window, crate::capture::now_ns());
            }
        }
        is_free(self, worker).then_some(())
    }

    /// Fits a window into the registers that a followed call leaves, disarming a probe if needed.
    /// `None` if it does not fit.
    pub(in crate::capture::traced) fn fit_beside_watches(
        &mut self,
        shared: &mut Shared,
        tid: u32,
        mut plan: WindowPlan,
    ) -> Option<WindowPlan> {
        let taken = |traced: &Self| traced.slow.workers.get(&tid).map_or(0, |it| it.registers());
        if plan.watch_count + taken(self) > MAX_WATCHES {
            self.with_worker(tid, |traced, worker| traced.disarm_watch(shared, worker, PROBE));
        }
        plan.fit_into(MAX_WATCHES - taken(self)).then_some(plan)
    }

    /// Tests whether the innermost frame of a busy thread's supposed loop returns after all.
    pub(super) fn probe_loop(&mut self, shared: &mut Shared, worker: &mut Worker) -> Option<()> {
        let now_ns = crate::capture::now_ns();
        self.end_old_probe(shared, worker, now_ns);
        let is_due = worker.watches[PROBE].is_none() && now_ns >= worker.next_probe_ns;
        if !is_due || !self.slow.can_afford(Urgency::Guess, now_ns) {
            return None;
        }
        let (_, snapshot) = worker.latest.clone()?;
        let loop_depth = worker.loop_model.doubtful_loop(&snapshot.frames, worker.is_new);
        let frame = loop_depth.and_then(|depth| snapshot.frame_holding(depth));
        let is_watched =
            |it: &Armed| Some(it.frame.height_bytes) == frame.map(|it| it.height_bytes);
        let Some(frame) =
            frame.filter(|it| it.depth > 0 && !worker.watches.iter().flatten().any(is_watched))
        else {
            worker.next_probe_ns = now_ns + PROBE_NS;
            return None;
        };
        let pauses = PROBE_PAUSES * (1 + u64::from(worker.failed_probes));
        shared.kernel.tables.limit_probe(worker.index, pauses);
        self.arm_watch(shared, worker, (PROBE, frame), true).map(drop)
    }

    pub(super) fn end_old_probe(&mut self, shared: &mut Shared, worker: &mut Worker, now_ns: u64) {
        if worker.watches[PROBE]
            .as_ref()
            .is_some_and(|it| now_ns > it.breakpoints.armed_ns + PROBE_NS)
        {
            self.give_up_probe(shared, worker, now_ns);
        }
    }

    fn give_up_probe(&mut self, shared: &mut Shared, worker: &mut Worker, now_ns: u64) {
        self.disarm_watch(shared, worker, PROBE);
        worker.next_probe_ns =
            now_ns + (BETWEEN_PROBES_NS << worker.failed_probes.min(MOST_DOUBLINGS));
        worker.failed_probes += 1;
    }

    pub(super) fn end_probe(
        &mut self,
        shared: &mut Shared,
        worker: &mut Worker,
        milestone: &Milestone,
    ) {
        let Some(depth) = worker.watches[PROBE].as_ref().map(|it| it.frame.depth) else { return };
        if milestone.kind == MilestoneKind::LOST {
            return self.give_up_probe(shared, worker, milestone.head.time_ns);
        }
        self.disarm_watch(shared, worker, PROBE);
        let latest = worker.latest.clone();
        let frame = latest.as_ref().and_then(|(_, it)| it.frames.get(depth)).map(|it| &**it);
        worker.loop_model.note_return(depth, frame);
        worker.failed_probes = 0;
        if let Some((time_ns, snapshot)) = latest {
            self.learn_from(shared, worker, &snapshot, time_ns);
            self.probe_loop(shared, worker);
        }
    }
}
