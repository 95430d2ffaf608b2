//! Opens and closes a JVM's windows as its scheduler says.

use super::warnings::Limit;
use super::{Drawn, Traced};
use crate::capture::aim::{WindowPlan, plan_for_sample, plan_for_slice};
use crate::capture::losses;
use crate::capture::schedule::{Failure, Order, Verdict};
use crate::capture::shared::Shared;
use crate::capture::window::OpenWindow;
use crate::recording::WindowEnd;

const SECOND_NS: u64 = 1_000_000_000;

/// A call in progress keeps a named window open for ever, unless its code was replaced and the
/// exit may never come. The scheduler also bounds a sampled window's CPU time.
const MAX_SAMPLED_DRAIN_NS: u64 = 60 * SECOND_NS;
const MIN_REPLACED_DRAIN_NS: u64 = SECOND_NS / 4;

impl Traced {
    /// `current_at_ns` is when the named methods were last known to run the code being watched.
    pub(super) fn review_windows(&mut self, shared: &mut Shared, current_at_ns: u64, now_ns: u64) {
        let mut windows = std::mem::take(&mut self.windows);
        windows.values_mut().for_each(|window| self.poll(shared, window, now_ns));
        self.scheduler.replan(&shared.host, shared.unpaused(now_ns));
        let over = windows
            .extract_if(|_, window| self.review_window(shared, window, current_at_ns, now_ns));
        for (_, window) in Vec::from_iter(over) {
            self.disarm(shared, window, now_ns);
        }
        self.windows = windows;
    }

    fn poll(&mut self, shared: &mut Shared, window: &mut OpenWindow, now_ns: u64) {
        let progress = window.poll(shared, &mut self.ledger.spent, now_ns);
        if progress.cost_ns != 0 {
            self.polling.active_ns = now_ns;
        }
        let now_ns = shared.unpaused(now_ns);
        self.scheduler.note_progress(&mut shared.host, window.order.tid, progress, now_ns);
    }

    /// Stops the window if that is due. Returns whether it can be disarmed.
    fn review_window(
        &mut self,
        shared: &Shared,
        window: &mut OpenWindow,
        current_at_ns: u64,
        now_ns: u64,
    ) -> bool {
        let (tid, unpaused_ns) = (window.order.tid, shared.unpaused(now_ns));
        if window.status().waits_walked != 0 && self.scheduler.can_afford_waits(tid, unpaused_ns) {
            window.allow_more_waits(shared);
        }
        let verdict = self.scheduler.verdict(tid, window.thread_has_run(), unpaused_ns);
        let named = self.named.as_ref();
        if window.stopped_ns().is_none() {
            if named.is_some_and(|named| !named.is_current(&window.plan)) {
                let last_call_ns =
                    window.calls.last().map_or(window.opened_ns, |call| call.raw.entry.start_ns);
                window.request_stop(
                    shared,
                    WindowEnd::CodeChanged,
                    current_at_ns.max(last_call_ns),
                );
            } else if verdict != Verdict::Continue
                || named.is_some_and(|named| named.misses_calls(tid, &window.plan))
            {
                // Not `now_ns`, since calls have been taken while the loader went through the
                // others.
                window.request_stop(shared, WindowEnd::Deadline, crate::capture::now_ns());
            }
        }
        window.stopped_ns().is_some_and(|stopped_ns| {
            window.status().open_count == 0
                || verdict == Verdict::Abandon
                || now_ns.saturating_sub(stopped_ns) > self.max_drain_ns(shared, window)
        })
    }

    fn max_drain_ns(&self, shared: &Shared, window: &OpenWindow) -> u64 {
        let cpu_ns = window.status().totals.ticks * shared.header.sample_period_ns;
        match &self.named {
            None if cpu_ns > self.scheduler.max_drain_cpu_ns(window.order.method) => 0,
            None => MAX_SAMPLED_DRAIN_NS,
            Some(named) if named.is_current(&window.plan) => u64::MAX,
            Some(_) => {
                let recent =
                    window.calls.iter().map(|call| call.raw.head.time_ns - call.raw.entry.start_ns);
                let mean_ns = window.outcome.wall_ns / u64::from(window.outcome.calls.max(1));
                (4 * recent.fold(mean_ns, u64::max)).max(MIN_REPLACED_DRAIN_NS)
            }
        }
    }

    pub(super) fn disarm(&mut self, shared: &mut Shared, mut window: OpenWindow, now_ns: u64) {
        window.disarm(shared, &self.jvm, &mut self.losses);
        self.poll(shared, &mut window, now_ns);
        if let Some(cover) = window.cover().filter(|_| self.named.is_some()) {
            self.remounts.add_cover(window.order.tid, cover);
        }
        if let Some(thread) = self.threads.watchable.get_mut(&window.order.tid) {
            thread.is_carrier |= window.met_virtual_thread();
            // A slice without a trap may have lain wholly inside one long wait of its method.
            let nmethod = window.plan.target.code.as_ref().map(|code| code.nmethod.address);
            if window.order.deadline_ns != 0
                && window.status().totals.traps == 0
                && self.jvm.sleeps_in(&thread.java, window.order.method, nmethod)
            {
                window.note_seen_inside(now_ns);
            }
        }
        self.closing.push(window);
    }

    pub(super) fn publish_probability_of(&mut self, shared: &Shared, tid: u32, now_ns: u64) {
        if let Some(thread) = self.threads.watchable.get(&tid) {
            let probability = self.scheduler.window_probability_of(tid, shared.unpaused(now_ns));
            shared.kernel.tables.set_window_probability_of_thread(thread.table_index, probability);
        }
    }

    /// Disarms and forgets a thread that has ended, or that is no longer traced.
    pub(super) fn retire_thread(&mut self, shared: &mut Shared, tid: u32, now_ns: u64) {
        if let Some(window) = self.windows.remove(&tid) {
            self.disarm(shared, window, now_ns);
        }
        self.scheduler.remove_thread(tid);
        self.watched_until_ns.remove(&tid);
        if let Some(named) = &mut self.named {
            named.forget_thread(tid);
        }
    }

    pub(super) fn write_closed_windows(&mut self, shared: &mut Shared, now_ns: u64) {
        let unfinished: Vec<_> =
            self.closing.iter_mut().flat_map(|window| window.unfinished.split_off(0)).collect();
        unfinished.iter().for_each(|call| self.on_call(shared, call));
        for mut window in std::mem::take(&mut self.closing) {
            self.write_part(shared, &mut window, now_ns);
            let OpenWindow { order, outcome, plan, .. } = &window;
            self.scheduler.window_closed(order, outcome, shared.unpaused(now_ns));
            match (&mut self.named, self.watched_until_ns.get_mut(&order.tid)) {
                (Some(named), Some((_, watched_until_ns))) => {
                    named.learn(order.tid, plan, window.status(), outcome.calls);
                    watched_until_ns.insert(order.method, window.opened_ns + outcome.watched_ns);
                }
                _ => self.publish_probability_of(shared, order.tid, now_ns),
            }
        }
    }

    /// Writes the calls of open windows. A young window with a planned end is left whole, since a
    /// rate is estimated from all its calls together.
    pub(super) fn write_open_windows(&mut self, shared: &mut Shared, ends_file: bool, now_ns: u64) {
        let mut windows = std::mem::take(&mut self.windows);
        for window in windows.values_mut().filter(|window| window.has_much_to_write()) {
            let is_old = window.opened_ns + SECOND_NS / 2 < now_ns;
            if window.order.is_replaced_at_once || ends_file || is_old {
                self.write_part(shared, window, now_ns);
            }
        }
        self.windows = windows;
    }

    fn write_part(&mut self, shared: &mut Shared, window: &mut OpenWindow, now_ns: u64) {
        let thread = self.threads.label(window.order.tid, now_ns);
        let (part, calibrating_ns) = window.take_part(shared, &thread, &mut self.losses, now_ns);
        let may_pair = self.pairs_remounts(shared) && window.cover().is_some();
        self.held_parts.add((&mut shared.sink, &mut self.losses), window.order.tid, part, may_pair);
        self.ledger.spent.arming_ns += calibrating_ns;
        self.spend(shared, window.order.tid, calibrating_ns, now_ns);
    }

    /// Returns when more will be due.
    pub(super) fn open_windows(&mut self, shared: &mut Shared, now_ns: u64) -> u64 {
        let drawn = std::mem::take(&mut self.drawn);
        if shared.is_ending || shared.kernel.without.windows {
            return u64::MAX;
        }
        let unpaused_ns = shared.unpaused(now_ns);
        let (orders, due_ns) = self.scheduler.due_orders(unpaused_ns);
        let mut has_room = true;
        for order in orders {
            let opened = match has_room || order.is_promising {
                true => self.open_on_time(shared, &order),
                false => Err(Failure::NoRoom),
            };
            if let Err(failure) = opened {
                has_room &= failure != Failure::NoRoom;
                self.scheduler.could_not_open(&order, failure, unpaused_ns);
            }
        }
        drawn.iter().for_each(|sample| _ = self.open_on_sample(shared, sample, now_ns));
        let probability = self.scheduler.window_probability(unpaused_ns);
        let on_event = shared.kernel.cpus.samples_an_event();
        shared.kernel.tables.set_window_probability(self.index, probability, on_event);
        due_ns.saturating_add(shared.paused_ns)
    }

    fn open_on_time(&mut self, shared: &mut Shared, order: &Order) -> Result<(), Failure> {
        let thread = self.threads.watchable.get(&order.tid).ok_or(Failure::ThreadRefused)?;
        let sources = (&*self.jvm, &mut self.namer, &mut shared.paths);
        let plan = match &mut self.named {
            None => plan_for_slice(sources, thread, order),
            // Until the agent logs mounts, calls that unmount cannot be paired, and the method
            // would get no figures.
            Some(_) if thread.is_carrier && self.virtual_threads.awaits_agent() => None,
            Some(named) => {
                if order.deadline_ns != 0 {
                    self.warnings.hit(Limit::Budget);
                } else if named.several_have_run() {
                    self.warnings.hit(Limit::Turns);
                }
                named.plan(sources, thread, order)
            }
        };
        self.open(shared, order, plan.ok_or(Failure::NoPlan)?)
    }

    fn open_on_sample(&mut self, shared: &mut Shared, sample: &Drawn, now_ns: u64) -> Option<()> {
        let &Drawn { tid, time_ns, ref frames, probability } = sample;
        let thread = self.threads.watchable.get(&tid)?;
        let methods = Vec::from_iter(frames.iter().map(|frame| frame.method));
        let unpaused_ns = shared.unpaused(now_ns.max(time_ns));
        let (order, pick) = self.scheduler.pick(tid, &methods, probability, unpaused_ns)?;
        let sources = (&*self.jvm, &mut self.namer, &mut shared.paths);
        let plan = plan_for_sample(sources, thread, (&order, &pick), frames);
        let opened = plan.ok_or(Failure::NoPlan).and_then(|plan| self.open(shared, &order, plan));
        self.scheduler.could_not_open(&order, opened.err()?, unpaused_ns);
        Some(())
    }

    fn open(
        &mut self,
        shared: &mut Shared,
        order: &Order,
        plan: WindowPlan,
    ) -> Result<(), Failure> {
        let no_room = if self.named.is_some() { Failure::NoPlan } else { Failure::ThreadRefused };
        let plan = self.fit_beside_watches(shared, order.tid, plan).ok_or(no_room)?;
        let history = self.watched_until_ns.get(&order.tid).filter(|_| self.named.is_some());
        let since_ns =
            history.map(|(found_ns, until_ns)| *until_ns.get(&order.method).unwrap_or(found_ns));
        let thread_index = self.threads.watchable[&order.tid].table_index;
        let error = match OpenWindow::open(shared, *order, thread_index, plan, since_ns) {
            Ok(window) => {
                self.windows.insert(order.tid, window);
                return Ok(());
            }
            Err(error) => error,
        };
        let (limit, failure) = match error.downcast_ref().and_then(std::io::Error::raw_os_error) {
            // A debugger or another tracer has this thread's registers; the others may be free.
            Some(libc::ENOSPC) => (Limit::Registers, Failure::ThreadRefused),
            Some(libc::EMFILE | libc::ENFILE) => (Limit::Descriptors, Failure::NoRoom),
            // A thread that is ending fails in several ways, by how far it has come.
            other => {
                self.losses.add(losses::ARMING_FAILED, u64::from(other != Some(libc::ESRCH)));
                self.threads.suspect_change();
                return Err(Failure::ThreadRefused);
            }
        };
        self.losses.add(losses::ARMING_FAILED, 1);
        self.warnings.hit(limit);
        Err(failure)
    }
}
