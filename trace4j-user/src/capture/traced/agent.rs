//! Takes in what a JVM's agent says.

use std::time::Instant;

use trace4j_agent::message::{Message, PackedScopes};

use super::Traced;
use crate::allowance::Allowance;
use crate::capture::shared::Shared;
use crate::capture::threads::AgentName;
use crate::capture::{losses, now_ns, thread_cpu_ns};
use crate::hotspot::MethodInfo;
use crate::recording::{GcPause, Record};

/// No collector stops the world more often.
const MIN_PAUSE_INTERVAL_NS: u64 = 50_000;

/// Reading new code may take this part of the budget. The burst pays for some tens of thousands of
/// compilations, so that only endless churn is cut.
const CODE_PART_OF_BUDGET: f64 = 0.25;
const CODE_BURST_NS: f64 = 1e9;

pub(super) fn allowance_for_code(budget: f64) -> Allowance {
    Allowance::new(CODE_BURST_NS, CODE_PART_OF_BUDGET * budget * 1e9)
}

impl Traced {
    pub fn on_message(&mut self, shared: &mut Shared, message: Message) {
        // Times from the JVM are believed only within the recording.
        let (start_ns, now_ns) = (shared.run_start_ns, now_ns());
        let start = Instant::now();
        self.polling.has_agent = true;
        self.polling.has_changes |= match message {
            Message::ThreadName { .. } => true,
            Message::CodeLoaded { .. } => self.named.is_some(),
            _ => false,
        };
        match message {
            Message::Method { id, class, name, descriptor, is_native, lines } => {
                let bare = class.strip_prefix('L').and_then(|class| class.strip_suffix(';'));
                let class = bare.unwrap_or(&class).into();
                let info =
                    MethodInfo { class, name, descriptor, lambda_body: None, is_native, lines };
                self.namer.agent_method(id, &info);
            }
            // Such code is still read from the JVM's memory if a sample shows it.
            Message::CodeLoaded { replayed, .. } if self.code_allowance.left(start) < 0.0 => {
                self.losses.add(losses::COMPILATIONS_UNREAD, (!replayed).into())
            }
            Message::CodeLoaded { time_ns, replayed, method, address, scopes, .. } => {
                let time_ns =
                    Some(time_ns).filter(|ns| !replayed && (start_ns..=now_ns).contains(ns));
                let start_cpu_ns = thread_cpu_ns();
                self.on_code(shared, address, method, scopes, time_ns);
                let cost_ns =
                    (thread_cpu_ns() - start_cpu_ns) as f64 / self.ledger.busy_cores.max(1.0);
                self.code_allowance.spend(cost_ns, start);
            }
            Message::CodeUnloaded { address, .. } => self.namer.agent_unloaded(address, now_ns),
            Message::Stub { address, size_bytes, name } => {
                self.namer.agent_stub(address, size_bytes, name)
            }
            Message::ThreadName { time_ns, java_thread, name, ns_tid } => {
                // The agent may be leaving out others, which only polls can find.
                if self.threads.tid_at(java_thread).is_none() {
                    self.polling.thread_found_ns = now_ns;
                }
                let told = AgentName { name, time_ns: time_ns.min(now_ns), ns_tid };
                self.threads.name_from_agent(&self.jvm, java_thread, told);
            }
            Message::GcPause { start_ns: from_ns, duration_ns } if from_ns >= start_ns => {
                let end_ns = from_ns.saturating_add(duration_ns);
                if from_ns < self.next_pause_ns || end_ns > now_ns {
                    return self.losses.add(losses::IMPOSSIBLE_PAUSES, 1);
                }
                self.next_pause_ns = end_ns.max(from_ns + MIN_PAUSE_INTERVAL_NS);
                let jvm = shared.sink.jvm(&self.label);
                shared.sink.push(Record::GcPause(GcPause { jvm, start_ns: from_ns, duration_ns }));
            }
            Message::Dropped { messages } => {
                self.losses.add(losses::AGENT_BEHIND, messages.min(u32::MAX.into()))
            }
            _ => {}
        }
    }

    /// Code from before the recording is written only if it turns up in a sample or a call.
    fn on_code(
        &mut self,
        shared: &mut Shared,
        address: u64,
        method: u64,
        scopes: PackedScopes,
        time_ns: Option<u64>,
    ) {
        let inlined = if time_ns.is_some() { scopes.methods() } else { Vec::new() };
        let Some(nmethod) = self.namer.agent_loaded(address, method, scopes) else { return };
        if time_ns.is_some()
            && let Some(code) = self.namer.code(&nmethod, &mut shared.paths)
        {
            let others = inlined.into_iter().filter(|id| *id != method);
            let inlined: Vec<_> =
                others.filter_map(|id| self.namer.agent_symbol(id, &mut shared.paths)).collect();
            shared.sink.compilation(&self.label, &code, time_ns, &inlined);
        }
    }
}
