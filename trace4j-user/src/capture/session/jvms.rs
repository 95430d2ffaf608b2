//! Takes JVMs into a session as they are found, and lets them go.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use trace4j_agent::virtual_threads::Report;

use super::{MAX_RECORDS_AT_ONCE, Session};
use crate::attach::{Event, JvmProcess, Notice};
use crate::capture::now_ns;
use crate::capture::traced::Traced;
use crate::hotspot::Hotspot;
use crate::text::SUGGESTIONS;

/// A JVM that cannot be read is tried again until it has surely finished starting.
const START_RETRY_NS: u64 = 5_000_000;
const MAX_START_NS: u64 = 3_000_000_000;

/// A JVM that is not far enough along to be read, and what its agent has said meanwhile.
pub(super) struct Starting {
    process: Arc<JvmProcess>,
    messages: Vec<trace4j_agent::message::Message>,
    reports: Vec<Report>,
    agent_socket: Weak<UnixStream>,
    found_ns: u64,
    pub retry_ns: u64,
}

impl Session<'_> {
    pub(super) fn serial_of(&self, pid: u32) -> Option<u32> {
        self.traced.values().find(|traced| traced.label.jvm.pid == pid).map(|traced| traced.serial)
    }

    pub(super) fn on_notice(&mut self, notice: Notice) {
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

    pub(super) fn start_jvms(&mut self) {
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

    pub(super) fn end_jvms(&mut self, serials: &[u32]) {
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
}
