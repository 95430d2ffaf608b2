//! The loader's event loop.

mod flushing;
mod jvms;

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use trace4j_ebpf::records::{Head, RecordKind};

pub use self::flushing::begin_file;
use self::jvms::Starting;
use super::host::{self, Signals};
use super::kernel::Ring;
use super::pause::{self, Switch};
use super::shared::Shared;
use super::shared_costs::SharedCosts;
use super::timer::Timer;
use super::traced::Traced;
use super::{Next, Outcome, Output, Status, now_ns, own_cpu_ns};
use crate::attach::{Event, Notice, Watcher};
use crate::recording::{Note, Record};

pub const FLUSH_INTERVAL_NS: u64 = 1_000_000_000;

/// A limit, so that a JVM that fills the ring cannot keep the loader from its other work.
const MAX_RECORDS_AT_ONCE: usize = 20_000;

/// A frame has to be named before its code or class is gone. So if the loader is awake anyway, it
/// reads a ring that has waited this long.
const MAX_RECORD_AGE_NS: u64 = 100_000_000;

/// An agent answers within some milliseconds, unless its JVM is stopped.
const ROLL_CALL_TIMEOUT_NS: u64 = 500_000_000;
const ROLL_CALL_STEP_NS: u64 = 5_000_000;

pub struct Session<'a> {
    shared: Shared,
    ring: Ring,
    output: &'a mut dyn Output,
    /// By serial.
    traced: FxHashMap<u32, Traced>,
    starting: Vec<Starting>,
    jvms_traced: u32,
    /// The patterns that have matched in no JVM so far, with the nearest names.
    unmatched: BTreeMap<String, Vec<String>>,
    /// How many JVMs the user named, and how many could not be traced.
    pid_count: Option<usize>,
    refusals: usize,
    status: Status,
    spent_ns: u64,
    basis_ns: u64,
    lost_records: u64,
    served_ns: u64,
    shared_costs: SharedCosts,
}

impl<'a> Session<'a> {
    pub fn new(
        shared: Shared,
        ring: Ring,
        output: &'a mut dyn Output,
        pid_count: Option<usize>,
    ) -> Self {
        Self {
            unmatched: shared
                .options
                .methods
                .iter()
                .map(|name| (name.trim().into(), Vec::new()))
                .collect(),
            shared,
            ring,
            output,
            traced: FxHashMap::default(),
            starting: Vec::new(),
            jvms_traced: 0,
            pid_count,
            refusals: 0,
            status: Status::default(),
            spent_ns: 0,
            basis_ns: 0,
            lost_records: 0,
            served_ns: 0,
            shared_costs: SharedCosts::new(own_cpu_ns()),
        }
    }

    pub async fn record(
        mut self,
        watcher: &mut Watcher,
        signals: &mut Signals,
        duration: Option<Duration>,
    ) -> Result<Outcome> {
        // SAFETY: `self.ring` keeps the descriptor open for as long as this is in use.
        let ring =
            unsafe { AsyncFd::register_with_interest(self.ring.as_raw_fd(), Interest::READABLE) }?;
        let duration_ns =
            duration.map_or(u64::MAX, |time| time.as_nanos().try_into().unwrap_or(u64::MAX));
        let end_ns = now_ns().saturating_add(duration_ns);
        let mut flush_ns = now_ns() + FLUSH_INTERVAL_NS;
        let timer = Timer::new()?;
        let mut switch = Switch::new(self.shared.options.pausable)?;
        if self.shared.options.pausable {
            self.note(None, pause::WARNING.into());
        }
        let mut due_ns = self.serve();
        loop {
            if now_ns() >= end_ns || self.is_all_refused() {
                break;
            }
            if now_ns() >= flush_ns {
                flush_ns = now_ns() + FLUSH_INTERVAL_NS;
                let served_ns = self.served_ns;
                if self.flush(watcher, &timer).await? == Next::Stop {
                    break;
                }
                // A roll call serves too, which makes `due_ns` stale.
                if self.served_ns != served_ns {
                    due_ns = 0;
                }
            }
            let needs_patrol = self.traced.values().any(Traced::needs_patrol);
            self.shared
                .kernel
                .tables
                .set_patrol(self.shared.patrol_age_ns().filter(|_| needs_patrol));
            let mut is_rung = false;
            tokio::select! {
                ready = ring.readable() => {
                    ready?.clear_ready();
                    is_rung = true;
                }
                slept = timer.sleep_until(due_ns.min(flush_ns).min(end_ns)) => slept?,
                signal = signals.next() => {
                    host::pass_on(signal, watcher);
                    break;
                }
                Some(()) = switch.flipped() => {
                    let jvms = &mut Vec::from_iter(self.traced.values_mut());
                    let start_cpu_ns = own_cpu_ns();
                    let paused_ns = switch.pause(&mut self.shared, jvms).await?;
                    self.served_ns += paused_ns;
                    (due_ns, flush_ns) = (due_ns.saturating_add(paused_ns), flush_ns + paused_ns);
                    while let Some(notice) = watcher.waiting_notice() {
                        self.on_notice(notice);
                    }
                    self.shared_costs.skip(own_cpu_ns() - start_cpu_ns);
                    continue;
                }
                notice = watcher.next_notice() => match notice {
                    Notice::Event(Event::Finished { .. }) => break,
                    notice => self.on_notice(notice),
                },
            }
            let is_urgent = is_rung || now_ns() >= flush_ns.min(end_ns);
            due_ns = (!is_urgent).then(|| self.glance()).flatten().unwrap_or_else(|| self.serve());
        }
        drop(ring);
        self.call_roll(watcher, &timer).await?;
        self.finish()?;
        ensure!(!self.is_all_refused(), "nothing was traced");
        Ok(Outcome {
            status: self.status,
            jvms_traced: self.jvms_traced as usize,
            command_status: None,
        })
    }

    /// Before a file ends, has the agents say which virtual threads are parked.
    async fn call_roll(&mut self, watcher: &mut Watcher, timer: &Timer) -> Result<()> {
        self.traced.values_mut().for_each(Traced::call_roll);
        let end_ns = now_ns() + ROLL_CALL_TIMEOUT_NS;
        while now_ns() < end_ns && self.traced.values().any(Traced::awaits_answer) {
            let due_ns = self.serve().min(now_ns() + ROLL_CALL_STEP_NS);
            tokio::select! {
                slept = timer.sleep_until(due_ns) => slept?,
                notice = watcher.next_notice() => match notice {
                    Notice::Event(Event::Finished { .. }) => break,
                    notice => self.on_notice(notice),
                },
            }
        }
        self.traced.values_mut().for_each(Traced::end_roll_call);
        self.serve();
        Ok(())
    }

    fn is_all_refused(&self) -> bool {
        self.pid_count == Some(self.refusals)
    }

    /// Returns when to come again, unless [`Session::serve`] has work to do now.
    fn glance(&mut self) -> Option<u64> {
        let now = now_ns();
        if now > self.served_ns + MAX_RECORD_AGE_NS || !self.starting.is_empty() {
            return None;
        }
        let sooner =
            |due_ns: u64, jvm: &mut Traced| Some(due_ns.min(jvm.glance(&self.shared, now)?));
        self.traced.values_mut().try_fold(u64::MAX, sooner)
    }

    /// Does all that is due. Returns when to come again.
    fn serve(&mut self) -> u64 {
        self.served_ns = now_ns();
        self.start_jvms();
        self.read_ring();
        let now = now_ns();
        self.traced.values_mut().for_each(|traced| traced.review(&mut self.shared, now));
        // The last calls of the windows that were just disarmed.
        self.read_ring();
        let now = now_ns();
        self.shared.kernel.cpus.jitter_samplers(now);
        let due_ns = self.traced.values_mut().map(|traced| traced.advance(&mut self.shared, now));
        let due_ns = due_ns.chain(self.starting.iter().map(|jvm| jvm.retry_ns)).min();
        let warnings = self.traced.values_mut().flat_map(|traced| {
            let pid = traced.label.jvm.pid;
            traced.warnings.take().into_iter().map(move |text| (pid, text))
        });
        Vec::from_iter(warnings).into_iter().for_each(|(pid, text)| self.note(Some(pid), text));
        due_ns.unwrap_or(u64::MAX)
    }

    fn read_ring(&mut self) {
        for _ in 0..MAX_RECORDS_AT_ONCE {
            let Some(record) = self.ring.next() else { break };
            let head = record.get(..size_of::<Head>()).map(bytemuck::pod_read_unaligned::<Head>);
            if head.is_some_and(|head| head.kind == RecordKind::OLD_PIECE) {
                self.traced.values_mut().for_each(Traced::note_old_task);
            }
            // A JVM that has just ended may leave a record behind.
            let Some((head, traced)) =
                head.and_then(|head| Some((head, self.traced.get_mut(&head.jvm_serial)?)))
            else {
                continue;
            };
            let understood = traced.on_record(&mut self.shared, &head, &record);
            debug_assert!(understood.is_some(), "the programs and the loader disagree on {head:?}");
        }
    }

    fn note(&mut self, pid: Option<u32>, text: String) {
        self.output.note(&text);
        let serial = pid.and_then(|pid| self.serial_of(pid));
        let traced = serial.and_then(|serial| self.traced.get(&serial));
        let jvm = traced.map(|traced| self.shared.sink.jvm(&traced.label));
        self.shared.sink.push(Record::Note(Note { jvm, text }));
    }
}
