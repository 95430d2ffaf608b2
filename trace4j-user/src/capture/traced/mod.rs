//! One JVM under trace.

mod agent;
mod polling;
mod records;
mod remounts;
mod slow;
mod warnings;
mod windows;

use std::io;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Weak;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use self::polling::Polling;
use self::slow::VirtualThreads;
use self::warnings::{Limit, Warnings};
use super::aim::Named;
use super::calls::SentPaths;
use super::kernel::Tables;
use super::ledger::{Ledger, Paused};
use super::losses::{self, Losses};
use super::remounts::{HeldParts, Remounts};
use super::requests::Requests;
use super::schedule::{Account, Scheduler, Settings};
use super::session::FLUSH_INTERVAL_NS;
use super::shared::Shared;
use super::sink::JvmLabel;
use super::slow::SlowCalls;
use super::thread_cpu_ns;
use super::threads::Threads;
use super::window::OpenWindow;
use crate::allowance::Allowance;
use crate::hotspot::Hotspot;
use crate::naming::{Namer, PhysicalFrame, Written};
use crate::recording::{
    Jvm, Loss, OtherCosts, Overhead, Pod, Reach, Record, START_UP_NS, slow_threshold_ns,
};

/// This many samples of a named method on unknown threads, between two flushes, suggest that
/// threads end before they are found.
const SAMPLES_TO_SUSPECT_SHORT_THREADS: u32 = 5;

/// With its caches cold, the loader takes about as long to wake as four interrupts do.
fn waking_loader_ns(shared: &Shared) -> u64 {
    4 * shared.costs.typical.tick_ns
}

/// A sample that the kernel drew to open a window.
struct Drawn {
    tid: u32,
    time_ns: u64,
    frames: Vec<PhysicalFrame>,
    probability: f64,
}

pub struct Traced {
    pub label: Rc<JvmLabel>,
    pub serial: u32,
    index: u32,
    jvm: Rc<Hotspot>,
    namer: Namer,
    threads: Threads,
    scheduler: Scheduler,
    slow: SlowCalls,
    requests: Requests,
    virtual_threads: VirtualThreads,
    pub agent_socket: Weak<UnixStream>,
    /// With `--method`.
    named: Option<Named>,
    /// By thread: when it was found, and when each named target was last watched on it.
    watched_until_ns: FxHashMap<u32, (u64, FxHashMap<u64, u64>)>,
    /// By thread.
    windows: FxHashMap<u32, OpenWindow>,
    /// Disarmed, with their last records perhaps still in the ring.
    closing: Vec<OpenWindow>,
    remounts: Remounts,
    held_parts: HeldParts,
    /// The ring's count of lost records, when calls were last paired across unmounts.
    lost_records: u64,
    sent_paths: SentPaths,
    ledger: Ledger,
    losses: Losses,
    event_samples_skipped: u32,
    pub polling: Polling,
    /// The time that reading the agent's code may take.
    code_allowance: Allowance,
    /// When something other than a poll for slow calls is due.
    review_due_ns: u64,
    pub warnings: Warnings,
    drawn: Vec<Drawn>,
    samples_on_unknown_threads: u32,
    /// No GC pause can begin before this.
    next_pause_ns: u64,
}

impl Traced {
    pub fn start(
        shared: &mut Shared,
        jvm: Hotspot,
        (labels, pod): (Jvm, Pod),
        serial: u32,
        now_ns: u64,
    ) -> Result<Self> {
        let (pid, options) = (labels.pid, &shared.options);
        let index = shared
            .kernel
            .tables
            .add_jvm(jvm.layout, serial, shared.walk_allowance_ns)
            .context("too many JVMs are being traced")?;
        let label = Rc::new(JvmLabel { jvm: labels, pod, written: Written::default() });
        let jvm = Rc::new(jvm);
        let named = (!options.methods.is_empty()).then(|| Named::new(options));
        let settings = Settings {
            budget: options.budget,
            is_named: named.is_some(),
            length: options.length,
            longest: shared.longest_window,
            depth: options.depth,
            sample_period_ns: shared.header.sample_period_ns,
            call_ns: shared.costs.typical.call_ns(),
        };
        let scheduler =
            Scheduler::new(settings, shared.host, fastrand::u64(..), shared.unpaused(now_ns));
        let mut traced = Self {
            namer: Namer::new(pid, jvm.clone()),
            requests: Requests::new(jvm.clone(), shared.context_keys.clone()),
            threads: Threads::new(label.clone(), index),
            ledger: Ledger::new(pid, now_ns),
            label,
            serial,
            index,
            jvm,
            scheduler,
            slow: SlowCalls::new(
                pid,
                slow_threshold_ns(shared.header.slower_than_ns),
                Account::new(options.budget, now_ns).with_savings(),
            ),
            virtual_threads: VirtualThreads::new(options.budget, !options.no_agent, now_ns),
            agent_socket: Weak::new(),
            named,
            watched_until_ns: FxHashMap::default(),
            windows: FxHashMap::default(),
            closing: Vec::new(),
            remounts: Remounts::default(),
            held_parts: HeldParts::default(),
            lost_records: 0,
            sent_paths: SentPaths::default(),
            losses: Losses::default(),
            event_samples_skipped: 0,
            polling: Polling::new(options.budget, now_ns),
            code_allowance: agent::allowance_for_code(options.budget),
            review_due_ns: 0,
            warnings: Warnings::default(),
            drawn: Vec::new(),
            samples_on_unknown_threads: 0,
            next_pause_ns: 0,
        };
        if traced.jvm.compiles_with_graal {
            traced.warnings.hit(Limit::Graal);
        }
        crate::verbose::say(|| {
            let crate::recording::Jvm { jdk, collector, .. } = &traced.label.jvm;
            format!("tracing {pid}, on JDK {jdk} with {collector}")
        });
        traced.refresh_threads(shared, now_ns, now_ns);
        shared.kernel.follow(pid, index).inspect_err(|_| traced.release(shared))?;
        shared.sink.jvm(&traced.label);
        // Opens its libraries now, to have their symbols if it exits at once.
        shared.native.name(pid, 0);
        Ok(traced)
    }

    /// Follows the JVM's changes, and disarms the windows that are over.
    pub fn review(&mut self, shared: &mut Shared, now_ns: u64) {
        let current_at_ns = self.polling.polled_ns;
        if self.polling.begin_poll_if_due(self.named.as_ref(), now_ns) {
            let start_cpu_ns = thread_cpu_ns();
            self.poll_changes(shared, current_at_ns, now_ns);
            let cost_ns = thread_cpu_ns() - start_cpu_ns + waking_loader_ns(shared);
            self.polling.end_poll(cost_ns, self.ledger.busy_cores, now_ns);
        }
        self.threads.pools.drain(..).for_each(|(tid, pool)| self.scheduler.move_thread(tid, pool));
        self.review_windows(shared, current_at_ns, now_ns);
        self.poll_for_slow_calls(shared, crate::capture::now_ns());
        self.read_virtual_requests(now_ns);
        self.warnings.extend(self.requests.take_warnings());
        self.write_virtual_calls(shared, now_ns);
        self.warn_of_virtual_threads(shared, now_ns);
    }

    /// The previous poll was at `polled_ns`.
    fn poll_changes(&mut self, shared: &mut Shared, polled_ns: u64, now_ns: u64) {
        self.ledger.follow_cpu(now_ns);
        shared.kernel.tables.set_least_periods(self.index, shared.thinning.least_periods());
        self.scheduler.set_busy_cores(self.ledger.busy_cores, shared.unpaused(now_ns));
        self.limit_event_samples(shared, now_ns.saturating_sub(polled_ns), now_ns);
        self.threads.is_sparing = self.polling.is_sparing(now_ns);
        let put_off = std::mem::take(&mut self.polling.put_off);
        let has_new_threads = self.polling.thread_found_ns >= polled_ns;
        if put_off != 0 && (has_new_threads || self.named.as_ref().is_some_and(Named::is_behind)) {
            self.losses.add(losses::POLLS_PUT_OFF, put_off);
            self.warnings.hit(Limit::Churn);
        }
        self.refresh_threads(shared, polled_ns.max(self.label.jvm.attached_ns), now_ns);
        if let Some(named) = &mut self.named {
            let sources = (&*self.jvm, &mut self.namer, &mut shared.paths);
            self.warnings.extend(named.refresh(sources, &mut self.losses, now_ns));
            self.scheduler.set_targets(named.active(), shared.unpaused(now_ns));
            self.scheduler.set_callees(named.callees());
        }
    }

    /// Writes the windows that were disarmed, and opens new ones. Returns when to come again.
    pub fn advance(&mut self, shared: &mut Shared, now_ns: u64) -> u64 {
        self.write_closed_windows(shared, now_ns);
        shared.kernel.tables.wake_for_new_code(self.index, self.polling.wants_new_code(now_ns));
        let next_poll_ns = self.polling.due_ns(self.named.as_ref(), now_ns);
        let next_poll_ns = next_poll_ns.min(self.polling.ring_due_ns(now_ns));
        self.review_due_ns = self.open_windows(shared, now_ns).min(next_poll_ns);
        self.review_due_ns.min(self.slow.due_ns)
    }

    /// Returns when to come again, unless [`Traced::review`] has work to do now. Most polls for slow
    /// calls find nothing, and stacks cost far less to name if they are left to gather in the ring.
    pub fn glance(&mut self, shared: &Shared, now_ns: u64) -> Option<u64> {
        let is_quiet = now_ns < self.review_due_ns
            && !self.polling.wants_poll(now_ns)
            && self.windows.is_empty()
            && !self.virtual_threads.is_watched()
            && self.poll_young_tasks(shared, now_ns);
        is_quiet.then(|| self.review_due_ns.min(self.slow.due_ns))
    }

    /// Limits samples of `--event` to half of what the JVM earns between two polls. Windows need
    /// the other half.
    fn limit_event_samples(&mut self, shared: &mut Shared, since_poll_ns: u64, now_ns: u64) {
        let planned_ns = self.polling.interval_ns(self.named.as_ref(), now_ns);
        // The budget may space the polls further than planned.
        let longest_ns = if self.polling.put_off == 0 { planned_ns } else { FLUSH_INTERVAL_NS };
        let interval_ns = longest_ns.min(since_poll_ns);
        let earned_ns = self.scheduler.share() * interval_ns as f64;
        let sample_ns = 2.0 * shared.costs.typical.tick_ns as f64;
        let allowed = (earned_ns / 2.0 / sample_ns).ceil() as u32;
        let skipped = shared.kernel.tables.allow_event_samples(self.index, allowed);
        let before = std::mem::replace(&mut self.event_samples_skipped, skipped);
        let skipped = u64::from(skipped.wrapping_sub(before));
        self.losses.add(losses::EVENTS_OVER_BUDGET, skipped);
        let interrupts_ns = skipped * shared.kernel_costs.sample_ns;
        self.ledger.spent.samples_ns += interrupts_ns;
        self.spend(shared, 0, interrupts_ns, now_ns);
    }

    /// The kernel's counting of page faults cannot be limited, so sampling them stops if it
    /// overspends.
    fn charge_page_faults(&mut self, shared: &mut Shared, now_ns: u64) -> Option<()> {
        let fault_ns = Some(shared.kernel_costs.fault_ns).filter(|ns| *ns != 0)?;
        let cost_ns = self.ledger.new_page_faults()? * fault_ns;
        self.ledger.spent.samples_ns += cost_ns;
        let affordable_ns = (self.scheduler.share() * FLUSH_INTERVAL_NS as f64 / 2.0) as u64;
        self.spend(shared, 0, cost_ns.min(affordable_ns), now_ns);
        if cost_ns > affordable_ns {
            self.warnings.hit(Limit::Faults);
            if !shared.kernel.cpus.stop_sampling_faults() {
                shared.kernel_costs.fault_ns = 0;
            }
        }
        Some(())
    }

    /// Follows the threads that have started or ended since the previous poll, at `polled_ns`.
    fn refresh_threads(&mut self, shared: &mut Shared, polled_ns: u64, now_ns: u64) {
        let Some((list, ended)) = self.threads.ended(&self.jvm) else { return };
        self.remove_workers(shared, &ended, now_ns);
        for tid in &ended {
            self.retire_thread(shared, *tid, now_ns);
        }
        let changes = self.threads.update(&self.jvm, &mut shared.kernel.tables, &list, &ended);
        for (tid, pool) in changes.new {
            let [since_ns, found_ns] =
                [polled_ns.min(now_ns), now_ns].map(|it| shared.unpaused(it));
            self.scheduler.add_thread(tid, pool, since_ns, found_ns);
            self.add_worker(shared, tid, polled_ns.min(now_ns), now_ns);
            self.watched_until_ns.insert(tid, (now_ns, FxHashMap::default()));
            self.polling.thread_found_ns = now_ns;
            self.virtual_threads.note_thread(pool);
        }
        changes.agents.into_iter().for_each(|tid| self.ledger.add_agent_thread(tid));
        self.scheduler.set_missing_threads(self.threads.missing());
        self.losses.add(losses::THREADS_PASSED_OVER, changes.passed_over);
        if changes.passed_over != 0 {
            self.polling.thread_found_ns = now_ns;
        }
        self.losses.add(losses::THREADS_UNWATCHED, changes.without_room);
        if changes.without_room != 0 {
            self.warnings.hit(Limit::ThreadTable);
        }
    }

    /// Takes from the budgets what tracing took from one thread, or with 0 from none in particular.
    fn spend(&mut self, shared: &mut Shared, tid: u32, cost_ns: u64, now_ns: u64) {
        let now_ns = shared.unpaused(now_ns);
        self.scheduler.spend(&mut shared.host, tid, cost_ns, now_ns);
    }

    fn write_reach(&mut self, shared: &mut Shared, now_ns: u64) {
        let reached = self.scheduler.take_reached(shared.unpaused(now_ns));
        let samples = reached.samples.into_iter().filter_map(|(address, count)| {
            let method = self.namer.method(address, &mut shared.paths)?;
            Some((shared.sink.method(&method.symbol), count))
        });
        let (samples, jvm) = (samples.collect(), shared.sink.jvm(&self.label));
        let (thread_ns, unarmed_thread_ns) = (reached.thread_ns, reached.unarmed_thread_ns);
        shared.sink.reach(Reach { jvm, thread_ns, unarmed_thread_ns, samples });
        if std::mem::take(&mut self.samples_on_unknown_threads) >= SAMPLES_TO_SUSPECT_SHORT_THREADS
        {
            self.warnings.hit(Limit::ShortThreads);
        }
    }

    /// Writes all that is held back. Returns the overhead since the last time, and the losses.
    pub fn flush(&mut self, shared: &mut Shared, ends_file: bool, now_ns: u64) -> (Overhead, u64) {
        self.write_open_windows(shared, ends_file, now_ns);
        self.write_remounted_calls(shared, (ends_file, false), now_ns);
        self.write_virtual_calls(shared, if ends_file { u64::MAX } else { now_ns });
        self.flush_slow_calls(shared, ends_file, now_ns);
        self.write_reach(shared, now_ns);
        self.charge_page_faults(shared, now_ns);
        self.threads.forget_old_names(now_ns);
        let jvm = shared.sink.jvm(&self.label);
        let overhead = Overhead { jvm, ..self.ledger.close_interval(now_ns) };
        shared.sink.push(Record::Overhead(overhead));
        if let Some(throttled) = self.slow.throttling.as_mut().and_then(|it| it.take(jvm, now_ns)) {
            shared.sink.throttled(throttled);
        }
        let losses = self.losses.take();
        for (reason, count) in &losses {
            shared.sink.push(Record::Loss(Loss {
                jvm: Some(jvm),
                reason: (*reason).into(),
                count: *count,
            }));
        }
        (overhead, losses.values().sum())
    }

    pub fn new_agent_cpu_ns(&mut self) -> u64 {
        self.ledger.new_agent_cpu_ns()
    }

    /// Returns the share of the time that is now withheld from the JVM's windows.
    pub fn charge_upkeep(&mut self, shared: &Shared, costs: &OtherCosts) -> f64 {
        let now_ns = shared.unpaused(costs.end_ns);
        let starting_ns = (self.label.jvm.attached_ns + START_UP_NS).saturating_sub(costs.end_ns);
        self.scheduler.note_upkeep(costs.sum_ns(), now_ns);
        // Only the end of start-up says anything of the upkeep to come.
        if starting_ns > FLUSH_INTERVAL_NS {
            self.scheduler.forget_upkeep(now_ns);
        }
        if starting_ns != 0 {
            return 0.0;
        }
        let division = self.scheduler.pay_for_upkeep(now_ns);
        if division.is_short {
            self.warnings.hit(Limit::Upkeep);
        }
        division.withheld
    }

    pub fn forget_unused(&mut self, file: u32, now_ns: u64) {
        if let Some(collections) = self.jvm.collections() {
            self.sent_paths.forget_unused(collections, now_ns);
        }
        self.namer.forget_unused(file);
    }

    /// Returns what [`Traced::resume`] needs.
    pub fn pause(&mut self, shared: &mut Shared) -> io::Result<Paused> {
        self.drop_slow_calls(shared);
        self.windows.values_mut().try_for_each(|window| window.pause(&shared.kernel.tables))?;
        Ok(self.ledger.pause())
    }

    pub fn resume(&mut self, tables: &Tables, paused_ns: u64, paused: Paused) -> io::Result<()> {
        self.ledger.skip(paused_ns, paused);
        self.polling.resume(paused_ns, crate::capture::now_ns());
        self.review_due_ns = self.review_due_ns.saturating_add(paused_ns);
        self.remounts.lose_signs(crate::capture::now_ns());
        self.slow.resume(paused_ns, crate::capture::now_ns());
        self.windows.values_mut().try_for_each(|window| window.resume(tables, paused_ns))
    }

    /// Ends sampling and disarms every window. The ring has to be read before [`Traced::finish`].
    pub fn stop(&mut self, shared: &mut Shared, now_ns: u64) {
        shared.kernel.unfollow(self.label.jvm.pid);
        for tid in self.threads.watchable.keys().copied().collect::<Vec<_>>() {
            self.retire_thread(shared, tid, now_ns);
        }
    }

    pub fn finish(&mut self, shared: &mut Shared, now_ns: u64) {
        self.write_closed_windows(shared, now_ns);
        self.write_remounted_calls(shared, (true, true), now_ns);
        self.count_undescribed(0);
        self.write_virtual_calls(shared, u64::MAX);
        self.flush_slow_calls(shared, true, now_ns);
        self.drop_slow_calls(shared);
        self.release(shared);
    }

    fn release(&mut self, shared: &mut Shared) {
        let tids = Vec::from_iter(self.slow.workers.keys().copied());
        self.remove_workers(shared, &tids, crate::capture::now_ns());
        self.threads.remove_all(&mut shared.kernel.tables);
        shared.kernel.tables.remove_jvm(self.index);
        shared.native.forget(self.label.jvm.pid);
    }

    /// The `--method` patterns that match nothing here, each with the nearest names.
    pub fn unmatched(&self) -> Vec<(&str, Vec<&str>)> {
        self.named.iter().flat_map(Named::unmatched).collect()
    }
}
