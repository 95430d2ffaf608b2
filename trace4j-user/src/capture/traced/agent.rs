//! Takes in what a JVM's agent says.

use trace4j_agent::message::{Message, PackedScopes};

use super::Traced;
use crate::capture::shared::Shared;
use crate::capture::threads::AgentName;
use crate::capture::{losses, now_ns};
use crate::hotspot::MethodInfo;
use crate::recording::{GcPause, Record};

/// No collector stops the world more often.
const MIN_PAUSE_INTERVAL_NS: u64 = 50_000;

impl Traced {
    pub fn on_message(&mut self, shared: &mut Shared, message: Message) {
        // Times from the JVM are believed only within the recording.
        let (start_ns, now_ns) = (shared.run_start_ns, now_ns());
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
            Message::CodeLoaded { time_ns, replayed, method, address, scopes, .. } => {
                let time_ns =
                    Some(time_ns).filter(|ns| !replayed && (start_ns..=now_ns).contains(ns));
                self.on_code(shared, address, method, scopes, time_ns);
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
