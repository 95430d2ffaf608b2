//! Spreads what a window has to see over the thread's four debug registers.

use std::rc::Rc;

use trace4j_ebpf::window::{MAX_WATCHES, Plan, Role, SLOT_WATCH_OFFSET, Watch};

use crate::capture::threads::Watchable;
use crate::hotspot::{Hotspot, MethodState};
use crate::naming::{Code, JavaMethod, ResolvedCallee};
use crate::recording::{Flags, Tier, WindowKind};

const CACHE_LINE_BYTES: u64 = 64;

/// Traps beyond a window's length: exits of earlier calls, and entries while its last one runs.
const SPARE_TRAPS: u32 = 2;
const ECHO_TRAPS: u32 = 5;

/// With fewer samples than this, every loop is taken to be hot.
const SAMPLES_TO_JUDGE_LOOPS: usize = 8;

pub struct WindowPlan {
    pub kind: WindowKind,
    pub kernel: Plan,
    pub watch_count: usize,
    pub target: ResolvedCallee,
    /// The flags that all the window's calls get.
    pub flags: Flags,
    /// The target is a callee of a named method, so each call needs its path to show who made it.
    pub keeps_paths: bool,
}

impl WindowPlan {
    pub fn watches(&self) -> &[Watch] {
        &self.kernel.watches[..self.watch_count]
    }

    pub fn has(&self, role: Role) -> bool {
        self.watches().iter().any(|watch| watch.role == role)
    }

    /// Removes the echo, which is always the last watch. Returns whether there was one.
    pub fn give_up_echo(&mut self) -> bool {
        let is_echo = |watch: &Watch| matches!(watch.role, Role::ECHO_AFTER | Role::ECHO_BEFORE);
        let has_echo = self.watches().last().is_some_and(is_echo);
        if has_echo {
            self.watch_count -= 1;
            self.kernel.watches[self.watch_count] = Watch::default();
        }
        has_echo
    }

    pub fn fit_into(&mut self, registers: usize) -> bool {
        if self.watch_count > registers {
            self.give_up_echo();
        }
        self.watch_count <= registers
    }

    pub(super) fn limit_inner_traps(&mut self, most: u32) {
        let inner = self.kernel.watches.iter_mut().filter(|watch| watch.role == Role::INNER_SLOT);
        inner.for_each(|watch| watch.limit = watch.limit.min(most));
    }

    /// A full window goes on trapping up to its limits, so they shrink too. Mounts come at their own
    /// rate while it waits for the call.
    pub(super) fn shorten_to_one_call(&mut self) {
        let planned_calls = std::mem::replace(&mut self.kernel.length, 1) + SPARE_TRAPS;
        for watch in &mut self.kernel.watches[..self.watch_count] {
            if !matches!(watch.role, Role::MOUNT | Role::ECHO_AFTER | Role::ECHO_BEFORE) {
                watch.limit = watch.limit.div_ceil(planned_calls) * (1 + SPARE_TRAPS);
            }
        }
    }

    /// Adds a watch, if a register is left for it.
    fn add(&mut self, watch: Watch) {
        let is_new = self.watches().iter().all(|known| known.address != watch.address);
        if let Some(free) = self.kernel.watches.get_mut(self.watch_count).filter(|_| is_new) {
            *free = watch;
            self.watch_count += 1;
            self.kernel.watches_data |= u32::from(!watch.role.is_on_code());
        }
    }
}

/// A method as it runs now, on one thread.
pub struct Aim<'a> {
    pub jvm: &'a Hotspot,
    pub thread: &'a Watchable,
    pub mount_cell: Option<u64>,
    pub address: u64,
    pub method: &'a Rc<JavaMethod>,
    pub state: MethodState,
    pub code: Option<&'a Rc<Code>>,
    pub length: u32,
}

impl Aim<'_> {
    fn watch(&self, role: Role, address: u64, traps_per_call: u32) -> Watch {
        Watch { address, role, limit: traps_per_call * (self.length + SPARE_TRAPS) }
    }

    fn slot(&self, role: Role, slot: u64) -> Watch {
        // Four traps a call: the call, the return, and two for whatever else touches the slot.
        self.watch(role, slot.wrapping_add(SLOT_WATCH_OFFSET), 4)
    }

    fn mount(&self) -> Option<Watch> {
        Some(self.watch(Role::MOUNT, self.mount_cell?, 4))
    }

    /// The registers that are not needed to follow virtual threads.
    pub fn registers(&self) -> usize {
        MAX_WATCHES - usize::from(self.mount().is_some())
    }

    /// `None` if the `needed` watches do not fit. The `wanted` ones get what is left.
    fn plan(
        &self,
        kind: WindowKind,
        needed: Vec<Watch>,
        wanted: impl IntoIterator<Item = Watch>,
    ) -> Option<WindowPlan> {
        let needed: Vec<_> = needed.into_iter().chain(self.mount()).collect();
        if needed.len() > MAX_WATCHES {
            return None;
        }
        let tier = self.code.map_or(self.method.tier(Tier::Interpreted), |code| code.tier);
        let target =
            ResolvedCallee { symbol: self.method.symbol.clone(), tier, code: self.code.cloned() };
        let mut kernel = Plan {
            method: self.address,
            code_id: self.method.id,
            length: self.length,
            ..Plan::default()
        };
        if let Some(code) = self.code {
            kernel.compile_id_address = self.jvm.compile_id_address(&code.nmethod);
            kernel.code_id = code.nmethod.compile_id;
        }
        let mut plan = WindowPlan {
            kind,
            kernel,
            watch_count: 0,
            target,
            flags: Flags::empty(),
            keeps_paths: false,
        };
        needed.into_iter().chain(wanted).for_each(|watch| plan.add(watch));
        let in_code = [Role::ENTRY, Role::RETURN, Role::THROW];
        if plan
            .watches()
            .iter()
            .any(|watch| in_code.contains(&watch.role) && self.slows_a_loop(watch.address))
        {
            plan.flags |= Flags::SLOWED_LOOP;
        }
        Some(plan)
    }

    pub fn is_often_sampled(&self) -> bool {
        self.code.is_some_and(|code| code.recent_pcs.borrow().len() >= SAMPLES_TO_JUDGE_LOOPS)
    }

    /// An execute breakpoint slows every instruction in its cache line, even when it is not hit.
    fn slows_a_loop(&self, address: u64) -> bool {
        let Some((code, exits)) = self.code.and_then(|code| Some((code, code.exits(self.jvm)?)))
        else {
            return false;
        };
        let line = address / CACHE_LINE_BYTES;
        let pcs = code.recent_pcs.borrow();
        // A loop with calls is hot only if the samples show it.
        let loops =
            if self.is_often_sampled() { code.short_loops(self.jvm) } else { &exits.tight_loops };
        loops.iter().any(|body| {
            let is_hot = || 16 * pcs.iter().filter(|pc| body.contains(pc)).count() >= pcs.len();
            (body.start / CACHE_LINE_BYTES..=(body.end - 1) / CACHE_LINE_BYTES).contains(&line)
                && (pcs.len() < SAMPLES_TO_JUDGE_LOOPS || is_hot())
        })
    }

    pub fn interpreter_window(&self) -> Option<WindowPlan> {
        let state = &self.state;
        // Every entry reads the size of the parameters, and all but native ones then the locals.
        let entry =
            if state.is_native { state.parameter_words_address } else { state.max_locals_address };
        let needed = vec![
            self.watch(Role::INTERPRETER_ENTRY, entry, 2),
            self.watch(Role::INTERPRETER_EXIT, state.access_flags_address, 4),
        ];
        let echo = Watch {
            address: state.parameter_words_address,
            role: Role::ECHO_BEFORE,
            limit: ECHO_TRAPS,
        };
        self.plan(WindowKind::Interpreter, needed, [echo])
    }

    /// Watches the entry and every exit, and the calls at `inner_slot` if a register is left.
    pub fn code_window(&self, inner_slot: Option<u64>) -> Option<WindowPlan> {
        let code = self.code?;
        let exits =
            code.exits(self.jvm).filter(|exits| exits.returns.len() + exits.throws.len() > 0)?;
        let mut needed = vec![self.watch(Role::ENTRY, code.nmethod.verified_entry, 1)];
        needed.extend(exits.returns.iter().map(|(poll, _)| self.watch(Role::RETURN, *poll, 1)));
        needed.extend(exits.throws.iter().map(|jump| self.watch(Role::THROW, *jump, 1)));
        let inner = inner_slot.map(|slot| self.slot(Role::INNER_SLOT, slot));
        let echo =
            exits.returns.first().map(|(_, ret)| *ret).filter(|ret| !self.slows_a_loop(*ret));
        self.plan(WindowKind::Code, needed, inner.into_iter().chain(echo.map(echo_after)))
    }

    /// Watches the entry, and sees exits at the return slots that earlier calls used.
    pub fn entry_window(&self, slots: &[u64], inner_slot: Option<u64>) -> Option<WindowPlan> {
        let entry = self.watch(Role::ENTRY, self.code?.nmethod.verified_entry, 1);
        let mut watches: Vec<_> =
            slots.iter().map(|slot| self.slot(Role::EXIT_SLOT, *slot)).collect();
        if let Some(inner) = inner_slot {
            watches.insert(slots.len().min(1), self.slot(Role::INNER_SLOT, inner));
        }
        let mut plan = self.plan(WindowKind::Code, vec![entry], watches)?;
        plan.kernel.exits_by_slot = 1;
        Some(plan)
    }

    /// Watches every call through `slots`, and through as many `inner_slots` as fit.
    pub fn slot_window(
        &self,
        slots: &[u64],
        inner_slots: &[u64],
        may_echo: bool,
    ) -> Option<WindowPlan> {
        let needed = slots.iter().map(|slot| self.slot(Role::SLOT, *slot)).collect();
        let inner = inner_slots.iter().map(|slot| self.slot(Role::INNER_SLOT, *slot));
        let layout = &self.jvm.layout;
        let return_pc = self.jvm.memory.pointer(*slots.first()?).filter(|pc| {
            may_echo && layout.code_cache.contains(*pc) && !layout.interpreter.contains(*pc)
        });
        // The next instruction runs right after the return, outside the callee's time. An echo on
        // the return address itself would measure nothing on Intel CPUs, which report it with the
        // slot's trap.
        let echo = return_pc.and_then(|pc| self.jvm.next_instruction(pc));
        self.plan(WindowKind::Slot, needed, inner.chain(echo.map(echo_after)))
    }
}

fn echo_after(address: u64) -> Watch {
    Watch { address, role: Role::ECHO_AFTER, limit: ECHO_TRAPS }
}
