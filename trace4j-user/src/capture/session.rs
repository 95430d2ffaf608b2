//! The loader's event loop.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use trace4j_agent::virtual_threads::Report;
use trace4j_ebpf::records::{Head, RecordKind};

use super::host::{self, Signals};
use super::kernel::Ring;
use super::pause::{self, Switch};
use super::shared::Shared;
use super::shared_costs::{Interval, SharedCosts};
use super::timer::Timer;
use super::traced::Traced;
use super::{Next, Outcome, Output, Status, losses, now_ns, own_cpu_ns};
use crate::attach::{Event, JvmProcess, Notice, Watcher};
use crate::hotspot::Hotspot;
use crate::recording::{Header, Loss, Note, OtherCosts, Progress, Record, Writer};
use crate::text::SUGGESTIONS;

pub const FLUSH_INTERVAL_NS: u64 = 1_000_000_000;

/// A JVM that cannot be read is tried again until it has surely finished starting.
const START_RETRY_NS: u64 = 5_000_000;
const MAX_START_NS: u64 = 3_000_000_000;

/// A limit, so that a JVM that fills the ring cannot keep the loader from its other work.
const MAX_RECORDS_AT_ONCE: usize = 20_000;

/// A frame has to be named before its code or class is gone. So if the loader is awake anyway, it
/// reads a ring that has waited this long.
const MAX_RECORD_AGE_NS: u64 = 100_000_000;

/// The rest of the host's budget is for slow calls and samples, which come first.
const MOST_WITHHELD_OF_HOST: f64 = 0.5;

/// An agent answers within some milliseconds, unless its JVM is stopped.
const ROLL_CALL_TIMEOUT_NS: u64 = 500_000_000;
const ROLL_CALL_STEP_NS: u64 = 5_000_000;

/// A JVM that is not far enough along to be read, and what its agent has said meanwhile.
struct Starting {
    process: Arc<JvmProcess>,
    messages: Vec<trace4j_agent::message::Message>,
    reports: Vec<Report>,
    agent_socket: Weak<UnixStream>,
    found_ns: u64,
    retry_ns: u64,
}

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

/// An output that goes on after a failed write gets one more try.
pub fn begin_file(
    output: &mut dyn Output,
    opened: Option<File>,
    header: &Header,
) -> Result<Writer> {
    match Writer::new(opened.map_or_else(|| output.open(), Ok)?, header.clone()) {
        Ok(writer) => return Ok(writer),
        Err(error) => output.closed(Err(error))?,
    }
    Writer::new(output.open()?, header.clone()).context("cannot begin a file of the recording")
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

    fn serial_of(&self, pid: u32) -> Option<u32> {
        self.traced.values().find(|traced| traced.label.jvm.pid == pid).map(|traced| traced.serial)
    }

    fn on_notice(&mut self, notice: Notice) {
        let (pid, reports, socket) = match notice {
            Notice::Event(event) => return self.on_event(event),
            Notice::Reports { pid, reports, socket } => (pid, reports, socket),
        };
        if let Some(traced) = self.serial_of(pid).and_then(|serial| self.traced.get_mut(&serial)) {
            traced.agent_socket = socket;
            reports.into_iter().for_each(|report| traced.on_report(&mut self.shared, report));
        } else if let Some(starting) = self.starting.iter_mut().find(|jvm| jvm.process.pid == pid) {
            let room = MAX_RECORDS_AT_ONCE.saturating_sub(starting.reports.len());
            starting.reports.extend(reports.into_iter().take(room));
            starting.agent_socket = socket;
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Found(process) => {
                self.starting.push(Starting {
                    process,
                    messages: Vec::new(),
                    reports: Vec::new(),
                    agent_socket: Weak::new(),
                    found_ns: now_ns(),
                    retry_ns: 0,
                });
            }
            Event::Agent { pid, messages } => {
                if let Some(traced) =
                    self.serial_of(pid).and_then(|serial| self.traced.get_mut(&serial))
                {
                    messages
                        .into_iter()
                        .for_each(|message| traced.on_message(&mut self.shared, message));
                } else if let Some(starting) =
                    self.starting.iter_mut().find(|jvm| jvm.process.pid == pid)
                {
                    let room = MAX_RECORDS_AT_ONCE.saturating_sub(starting.messages.len());
                    starting.messages.extend(messages.into_iter().take(room));
                }
            }
            Event::NoAgent { pid, reason } => {
                if let Some(traced) = self.serial_of(pid).and_then(|it| self.traced.get_mut(&it)) {
                    traced.on_no_agent();
                }
                self.note(Some(pid), format!("tracing {pid} without the agent: {reason}"));
            }
            Event::Skipped { pid, reason } => self.refuse(pid, &reason),
            Event::Gone { pid } => {
                self.starting.retain(|jvm| jvm.process.pid != pid);
                self.end_jvms(self.serial_of(pid).as_slice());
            }
            Event::Finished { .. } => {}
        }
    }

    fn start_jvms(&mut self) {
        for starting in std::mem::take(&mut self.starting) {
            let (process, now) = (&starting.process, now_ns());
            if now < starting.retry_ns {
                self.starting.push(starting);
                continue;
            }
            let jvm = process.memory.impatient(process.pid).map_err(anyhow::Error::from);
            let started = match jvm.and_then(|memory| Ok(Hotspot::new(memory, &process.vmstructs)?))
            {
                Ok(jvm) => Traced::start(
                    &mut self.shared,
                    jvm,
                    (process.labels.clone(), process.pod.clone()),
                    self.jvms_traced + 1,
                    now,
                ),
                Err(_) if now < starting.found_ns + MAX_START_NS => {
                    let retry_ns = now + START_RETRY_NS + (now - starting.found_ns) / 4;
                    self.starting.push(Starting { retry_ns, ..starting });
                    continue;
                }
                Err(error) => Err(error),
            };
            match started {
                Ok(mut traced) => {
                    self.jvms_traced += 1;
                    starting
                        .messages
                        .into_iter()
                        .for_each(|message| traced.on_message(&mut self.shared, message));
                    traced.agent_socket = starting.agent_socket;
                    for report in starting.reports {
                        traced.on_report(&mut self.shared, report);
                    }
                    self.traced.insert(traced.serial, traced);
                }
                Err(error) => self.refuse(process.pid, &format!("{error:#}")),
            }
        }
    }

    fn refuse(&mut self, pid: u32, reason: &str) {
        self.refusals += 1;
        self.note(None, format!("cannot trace pid {pid}: {reason}"));
    }

    fn end_jvms(&mut self, serials: &[u32]) {
        self.read_ring();
        for (_, traced) in self.traced.iter_mut().filter(|(serial, _)| serials.contains(serial)) {
            traced.stop(&mut self.shared, now_ns());
        }
        let was_ending = std::mem::replace(&mut self.shared.is_ending, true);
        self.read_ring();
        self.shared.is_ending = was_ending;
        for mut traced in
            serials.iter().filter_map(|serial| self.traced.remove(serial)).collect::<Vec<_>>()
        {
            traced.finish(&mut self.shared, now_ns());
            self.account_for(&mut traced, true);
            let unmatched = traced.unmatched();
            self.unmatched.retain(|pattern, near| {
                let found = unmatched.iter().find(|(typed, _)| typed == pattern);
                found
                    .inspect(|(_, names)| {
                        near.extend(
                            names
                                .iter()
                                .take(SUGGESTIONS - near.len())
                                .map(|name| name.to_string()),
                        )
                    })
                    .is_some()
            });
        }
    }

    fn note(&mut self, pid: Option<u32>, text: String) {
        self.output.note(&text);
        let serial = pid.and_then(|pid| self.serial_of(pid));
        let traced = serial.and_then(|serial| self.traced.get(&serial));
        let jvm = traced.map(|traced| self.shared.sink.jvm(&traced.label));
        self.shared.sink.push(Record::Note(Note { jvm, text }));
    }

    fn account_for(&mut self, traced: &mut Traced, ends_file: bool) {
        let (overhead, lost) = traced.flush(&mut self.shared, ends_file, now_ns());
        self.spent_ns += overhead.spent_ns();
        self.basis_ns += overhead.basis_ns();
        self.status.lost += lost;
        let is_starting = overhead.is_in_start_up(&traced.label.jvm);
        let agent_ns = traced.new_agent_cpu_ns();
        self.shared_costs.add_interval(Interval { overhead, agent_ns, is_starting });
    }

    fn charge_upkeep(&mut self, parts: &[OtherCosts], now_ns: u64) {
        let by_jvm = FxHashMap::from_iter(parts.iter().map(|costs| (costs.jvm, costs)));
        let mut withheld = 0.0;
        for traced in self.traced.values_mut() {
            let costs = by_jvm.get(&self.shared.sink.jvm(&traced.label));
            withheld += costs.map_or(0.0, |costs| traced.charge_upkeep(&self.shared, costs));
        }
        let most = MOST_WITHHELD_OF_HOST * self.shared.host.share();
        self.shared.host.withhold(withheld.min(most), self.shared.unpaused(now_ns));
        if let Some(share) = self.shared_costs.overhead_after_start_up() {
            self.output.note_overhead(share);
        }
    }

    fn write_out(&mut self, ends_file: bool) -> io::Result<()> {
        let mut traced = std::mem::take(&mut self.traced);
        traced.values_mut().for_each(|traced| self.account_for(traced, ends_file));
        self.traced = traced;
        self.shared.kernel.end_unused_wakings(now_ns());
        let lost_records = self.shared.kernel.lost_records();
        let count = lost_records - std::mem::replace(&mut self.lost_records, lost_records);
        let (time_ns, tracepoints_ns) = (now_ns(), self.shared.kernel.tracepoints_ns());
        let (loader_cpu_ns, parts) = self.shared_costs.divide(own_cpu_ns(), tracepoints_ns);
        self.charge_upkeep(&parts, time_ns);
        let sink = &mut self.shared.sink;
        sink.write_origins(&self.shared.paths.origins);
        if count != 0 {
            sink.push(Record::Loss(Loss { jvm: None, reason: losses::RING_FULL.into(), count }));
        }
        parts.into_iter().for_each(|costs| sink.other_costs(costs));
        sink.push(Record::Progress(Progress { time_ns, loader_cpu_ns }));
        if ends_file {
            sink.push(Record::End);
        }
        let written = sink.flush();
        self.status = Status {
            elapsed: Duration::from_nanos(time_ns - self.shared.run_start_ns),
            file_bytes: sink.file_bytes(),
            jvms: self.traced.len(),
            samples: sink.samples,
            invocations: sink.invocations,
            lost: self.status.lost + count,
            overhead: self.spent_ns as f64 / self.basis_ns.max(1) as f64,
        };
        written
    }

    async fn flush(&mut self, watcher: &mut Watcher, timer: &Timer) -> Result<Next> {
        for text in self.shared.kernel.cpus.review() {
            self.note(None, text);
        }
        let written = match self.write_out(false).map(|()| self.output.flushed(&self.status)) {
            Ok(Next::Rotate) => {
                self.call_roll(watcher, timer).await?;
                self.write_out(true)
            }
            Ok(next) => return Ok(next),
            Err(error) => Err(error),
        };
        self.output.closed(written)?;
        let file = self.shared.sink.file;
        self.traced.values_mut().for_each(|traced| traced.forget_unused(file, now_ns()));
        self.shared.paths.forget_unused(file);
        let header = host::header_of_next_file(&self.shared.header)?;
        self.shared.sink.next_file(begin_file(self.output, None, &header)?);
        Ok(Next::Continue)
    }

    fn finish(&mut self) -> Result<()> {
        self.shared.is_ending = true;
        self.end_jvms(&self.traced.keys().copied().collect::<Vec<_>>());
        self.shared.kernel.stop_sampling()?;
        for (pattern, mut near) in std::mem::take(&mut self.unmatched)
            .into_iter()
            .filter(|_| self.jvms_traced > 0)
            .collect::<Vec<_>>()
        {
            near.dedup();
            let nearest = if near.is_empty() {
                String::new()
            } else {
                format!("; nearest: {}", near.join(", "))
            };
            self.note(
                None,
                format!("warning: --method {pattern} matches no loaded method{nearest}"),
            );
        }
        let written = self.write_out(true);
        self.output.closed(written)
    }
}
