//! One JVM under trace.

mod agent;
mod pace;
mod records;
mod windows;

use std::io;
use std::rc::Rc;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use self::pace::Pace;
use super::budget::Ledger;
use super::calls::SentPaths;
use super::kernel::Tables;
use super::losses::{self, Losses};
use super::schedule::{Named, Sampled};
use super::shared::Shared;
use super::sink::JvmLabel;
use super::threads::Threads;
use super::window::OpenWindow;
use crate::hotspot::Hotspot;
use crate::naming::{Namer, PhysicalFrame, Written};
use crate::recording::{Jvm, Loss, Overhead, Record};

enum Scheduler {
    Sampled(Sampled),
    Named(Box<Named>),
}

pub struct Traced {
    pub label: Rc<JvmLabel>,
    pub serial: u32,
    index: u32,
    jvm: Rc<Hotspot>,
    namer: Namer,
    threads: Threads,
    scheduler: Scheduler,
    /// By thread.
    windows: FxHashMap<u32, OpenWindow>,
    /// Disarmed, with their last records perhaps still in the ring.
    closing: Vec<OpenWindow>,
    sent_paths: SentPaths,
    ledger: Ledger,
    losses: Losses,
    event_samples_skipped: u32,
    pub pace: Pace,
    /// The thread and the frames of a sample that woke the loader to open a window.
    opener: Option<(u32, Vec<PhysicalFrame>)>,
    /// No GC pause can begin before this.
    next_pause_ns: u64,
    /// No window is opened before this, whatever the budget.
    resume_ns: u64,
}

impl Traced {
    pub fn start(
        shared: &mut Shared,
        jvm: Hotspot,
        labels: Jvm,
        serial: u32,
        now_ns: u64,
    ) -> Result<Self> {
        let (pid, options) = (labels.pid, &shared.options);
        let index = shared
            .kernel
            .tables
            .add_jvm(jvm.layout, serial, shared.walk_allowance_ns)
            .context("too many JVMs are being traced")?;
        let label = Rc::new(JvmLabel { jvm: labels, written: Written::default() });
        let jvm = Rc::new(jvm);
        let scheduler = match options.methods.is_empty() {
            true => Scheduler::Sampled(Sampled::new(
                options,
                shared.longest_window,
                shared.header.sample_period_ns,
                now_ns,
            )),
            false => Scheduler::Named(Box::new(Named::new(options, shared.longest_window))),
        };
        let mut traced = Self {
            namer: Namer::new(pid, jvm.clone()),
            threads: Threads::new(label.clone(), index, options.budget),
            ledger: Ledger::new(pid, options.budget, now_ns),
            label,
            serial,
            index,
            jvm,
            scheduler,
            windows: FxHashMap::default(),
            closing: Vec::new(),
            sent_paths: SentPaths::default(),
            losses: Losses::default(),
            event_samples_skipped: 0,
            pace: Pace::new(now_ns),
            opener: None,
            next_pause_ns: 0,

            resume_ns: 0,
        };
        traced.refresh_threads(shared, now_ns);
        shared.kernel.follow(pid, index).inspect_err(|_| traced.release(shared))?;
        shared.sink.jvm(&traced.label);
        // Opens its libraries now, to have their symbols if it exits at once.
        shared.native.name(pid, 0);
        Ok(traced)
    }

    /// Follows the JVM's changes, and disarms the windows that are over.
    pub fn review(&mut self, shared: &mut Shared, now_ns: u64) {
        let current_at_ns = self.pace.looked_ns;
        if self.pace.takes_look(&self.scheduler, now_ns) {
            self.ledger.follow_cpu(now_ns);
            self.ration_event_samples(shared, now_ns.saturating_sub(current_at_ns), now_ns);
            self.refresh_threads(shared, now_ns);
            if let Scheduler::Named(named) = &mut self.scheduler {
                named.refresh(
                    (&self.jvm, &mut self.namer, &mut shared.paths),
                    &mut self.losses,
                    now_ns,
                );
            }
        }
        self.review_windows(shared, current_at_ns, now_ns);
    }

    /// Writes the windows that were disarmed, and opens new ones. Returns when to come again.
    pub fn advance(&mut self, shared: &mut Shared, now_ns: u64) -> u64 {
        self.write_closed_windows(shared, now_ns);
        let refresh_ns = self.pace.looked_ns + self.pace.interval_ns(&self.scheduler, now_ns);
        self.open_windows(shared, now_ns).map_or(refresh_ns, |due_ns| due_ns.min(refresh_ns))
    }

    /// They may spend half of what the JVM earns between two looks; windows need the rest.
    fn ration_event_samples(&mut self, shared: &Shared, since_look_ns: u64, now_ns: u64) {
        let interval_ns = self.pace.interval_ns(&self.scheduler, now_ns).min(since_look_ns);
        let earned_ns = self.ledger.account.earnings_ns(interval_ns);
        let sample_ns = 2.0 * shared.costs.typical.tick_ns as f64;
        let allowed = (earned_ns / 2.0 / sample_ns).ceil() as u32;
        let skipped = shared.kernel.tables.allow_event_samples(self.index, allowed);
        let before = std::mem::replace(&mut self.event_samples_skipped, skipped);
        self.losses.add(losses::EVENTS_OVER_BUDGET, skipped.wrapping_sub(before).into());
    }

    fn refresh_threads(&mut self, shared: &mut Shared, now_ns: u64) {
        let Some((list, ended)) = self.threads.ended(&self.jvm) else { return };
        for tid in &ended {
            self.retire_thread(shared, *tid, now_ns);
        }
        self.threads.update(&self.jvm, &shared.kernel.tables, &list, &ended, now_ns);
        let mut threads = self.threads.watchable.values();
        if threads.any(|thread| thread.found_ns == now_ns && thread.runs_java) {
            self.pace.thread_found_ns = now_ns;
        }
        self.losses.add(losses::THREADS_UNWATCHED, std::mem::take(&mut self.threads.without_room));
    }

    /// Takes from the budgets what tracing took from one thread.
    fn spend(&mut self, shared: &mut Shared, tid: u32, cost_ns: u64, now_ns: u64) {
        let thread = self.threads.watchable.get_mut(&tid).map(|thread| &mut thread.account);
        for account in [&mut self.ledger.account, &mut shared.host].into_iter().chain(thread) {
            account.spend(cost_ns as f64, now_ns);
        }
    }

    /// Writes all that is held back. Returns the overhead since the last time, and the losses.
    pub fn flush(&mut self, shared: &mut Shared, ends_file: bool, now_ns: u64) -> (Overhead, u64) {
        self.write_open_windows(shared, ends_file, now_ns);
        self.threads.forget_old_names(now_ns);
        let jvm = shared.sink.jvm(&self.label);
        let overhead = Overhead { jvm, ..self.ledger.close_interval(now_ns) };
        shared.sink.push(Record::Overhead(overhead));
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

    pub fn forget_unused(&mut self, file: u32, now_ns: u64) {
        if let Some(collections) = self.jvm.collections() {
            self.sent_paths.forget_unused(collections, now_ns);
        }
        self.namer.forget_unused(file);
    }

    /// Returns the JVM's CPU time, for [`Traced::resume`].
    pub fn pause(&mut self) -> io::Result<u64> {
        self.windows.values_mut().try_for_each(OpenWindow::pause)?;
        Ok(self.ledger.jvm_cpu_ns())
    }

    pub fn resume(&mut self, tables: &Tables, paused_ns: u64, cpu_ns: u64) -> io::Result<()> {
        self.ledger.skip(paused_ns, cpu_ns);
        self.pace.looked_ns += paused_ns;
        self.resume_ns += paused_ns;
        let threads = self.threads.watchable.values_mut().map(|thread| {
            thread.account.skip(paused_ns);
            thread.table_index
        });
        tables.postpone_wanted_samples(self.index, threads, paused_ns);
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
        self.release(shared);
    }

    fn release(&mut self, shared: &mut Shared) {
        self.threads.remove_all(&shared.kernel.tables);
        shared.kernel.tables.remove_jvm(self.index);
        shared.native.forget(self.label.jvm.pid);
    }

    /// The `--method` patterns that match nothing here, each with the nearest names.
    pub fn unmatched(&self) -> Vec<(&str, Vec<&str>)> {
        match &self.scheduler {
            Scheduler::Named(named) => named.unmatched().collect(),
            Scheduler::Sampled(_) => Vec::new(),
        }
    }
}
