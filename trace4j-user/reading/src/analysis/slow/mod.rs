//! Slow calls, and their causes.

mod causes;
mod endpoints;
mod lengths;
#[cfg(test)]
mod tests;
mod tree;

pub use causes::{Cause, CauseKey, causes};
pub(crate) use endpoints::{Endpoint, endpoints};
pub use lengths::{Length, Lengths};
use serde::Serialize;
pub(crate) use tree::Node;

use super::paths::{Site, java_frames, sites};
use super::{View, chain};
use crate::recording::*;

/// A slow call in view.
pub struct Slow<'a> {
    /// From 1, by their start in the files that were read, which only a time range changes.
    pub id: usize,
    pub call: &'a SlowCall,
    /// With the time in GC pauses told apart; the longest first.
    pub parts: Vec<SlowPart>,
    pub cause: CauseKey,
}

#[derive(Serialize)]
pub(crate) struct CallRow {
    pub id: usize,
    pub pid: u32,
    pub tid: u32,
    pub thread: String,
    pub method: String,
    pub start_ns: u64,
    pub end_ns: u64,
    pub wall_ns: u64,
    pub wall_min_ns: u64,
    pub wall_max_ns: Option<u64>,
    pub cpu_ns: u64,
    pub exit: SlowExit,
    pub cause: String,
    #[serde(flatten)]
    pub request: Request,
    /// The callers, root first.
    pub stack: Vec<Site>,
    #[serde(serialize_with = "Node::serialize_as_list")]
    pub tree: Node,
    pub waits: Vec<WaitRow>,
}

#[derive(Serialize)]
pub(crate) struct WaitRow {
    pub kind: Activity,
    pub wall_ns: u64,
    pub count: u32,
    pub frame: Option<Site>,
    pub stack: Vec<Site>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<HolderRow>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub peer: String,
}

#[derive(Clone, Serialize)]
pub struct HolderRow {
    pub tid: u32,
    pub thread: String,
    /// It ended the wait, and was not seen to hold a lock.
    pub is_waker: bool,
    pub stack: Vec<Site>,
    /// The place in `stack` of the application's innermost frame.
    #[serde(skip)]
    pub own: Option<usize>,
}

pub(crate) fn slow_calls(view: &View) -> impl Iterator<Item = Slow<'_>> {
    Slow::all(&view.trace).filter(|Slow { call, .. }| {
        let mut stacks = call.parts.iter().map(|part| part.stack).chain([call.stack]);
        // One that was already running belongs to the start.
        view.has_thread(call.thread)
            && view.has_time(call.start_ns.max(view.trace.start_ns))
            && view.requests.as_ref().is_none_or(|filter| filter.passes(call.request()))
            && stacks.any(|stack| view.has_stack(stack))
    })
}

pub(crate) fn threshold_ns(view: &View) -> u64 {
    let given = view.jvms().map(|(jvm, _)| view.trace.header(jvm).slower_than_ns);
    given.map(slow_threshold_ns).max().unwrap_or(slow_threshold_ns(0))
}

fn total_ns(calls: &[&Slow<'_>]) -> u64 {
    calls.iter().map(|slow| slow.call.wall_ns()).fold(0, u64::saturating_add)
}

/// A thread that was waiting for something else anyway loses nothing to a pause.
fn with_gc_pauses(trace: &Trace, call: &SlowCall) -> Vec<SlowPart> {
    let paused_ns = trace.paused_ns(trace.thread(call.thread).jvm, call.start_ns, call.end_ns);
    let (mut parts, mut left_ns) = (call.parts.clone(), paused_ns);
    for activity in [Activity::Jvm, Activity::Unknown] {
        for (index, part) in call.parts.iter().enumerate().filter(|it| it.1.activity == activity) {
            let wall_ns = part.wall_ns.min(left_ns);
            parts[index].wall_ns -= wall_ns;
            left_ns -= wall_ns;
            parts.push(SlowPart { activity: Activity::Gc, wall_ns, ..part.clone() });
        }
    }
    parts.retain(|part| part.wall_ns != 0);
    parts.sort_by_key(|part| std::cmp::Reverse(part.wall_ns));
    parts
}

impl Activity {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Running => "computing",
            Self::Monitor => "waiting for a monitor",
            Self::Lock => "waiting for a lock",
            Self::Future => "waiting for a future",
            Self::Queue => "waiting for a queue",
            Self::Condition => "waiting for a signal",
            Self::Socket => "waiting for a socket",
            Self::File => "waiting for a file",
            Self::Sleep => "sleeping",
            Self::Gc => "stopped by GC pauses",
            Self::RunQueue => "waiting for a CPU",
            Self::Throttled => "throttled by its cgroup",
            Self::Jvm => "stopped by the JVM",
            Self::Native => "waiting in native code",
            Self::Unknown => "waiting for an unknown reason",
        }
    }
}

impl HolderRow {
    fn new(trace: &Trace, holder: &Holder) -> Self {
        let Thread { tid, name, .. } = trace.thread(holder.thread);
        let stack = sites(trace, holder.stack, usize::MAX);
        let is_own = |frame: &Frame| trace.owner(frame.method) == Owner::Application;
        let own = java_frames(trace, holder.stack).position(is_own).map(|it| stack.len() - 1 - it);
        Self { tid: *tid, thread: name.clone(), is_waker: holder.is_waker, stack, own }
    }

    /// Its application's innermost frames, with the call that they make.
    pub fn in_words(&self) -> String {
        let until = self.own.map_or(self.stack.len(), |own| (own + 2).min(self.stack.len()));
        let verb = if self.is_waker { "woken" } else { "held" };
        match chain(&self.stack[until.saturating_sub(3)..until]).as_str() {
            "" => format!("{verb} by {}", self.thread),
            place => format!("{verb} by {}, in {place}", self.thread),
        }
    }
}

impl Slow<'_> {
    pub fn all(trace: &Trace) -> impl Iterator<Item = Slow<'_>> {
        (1..).zip(&trace.slow_calls).map(|(id, call)| {
            let parts = with_gc_pauses(trace, call);
            Slow { id, call, cause: CauseKey::of(trace, call, &parts), parts }
        })
    }

    pub fn cpu_ns(&self) -> u64 {
        self.parts.iter().filter(|it| it.activity == Activity::Running).map(|it| it.wall_ns).sum()
    }

    pub fn method<'a>(&self, trace: &'a Trace) -> &'a str {
        trace.frame(self.call.stack).map_or("", |frame| &trace.method(frame.method).name)
    }

    pub(crate) fn row(&self, trace: &Trace) -> CallRow {
        let (call, thread) = (self.call, trace.thread(self.call.thread));
        let callers = trace.frame(call.stack).map_or(StackId::EMPTY, |frame| frame.parent);
        let wait = |part: &SlowPart| WaitRow {
            kind: part.activity,
            wall_ns: part.wall_ns,
            count: part.count,
            frame: trace.charged_frame(part.stack).map(|it| Site::new(trace, it.method, it.line)),
            stack: sites(trace, part.stack, usize::MAX),
            holder: part.holder.map(|holder| HolderRow::new(trace, &holder)),
            peer: part.peer.clone(),
        };
        CallRow {
            id: self.id,
            pid: trace.jvm(thread.jvm).pid,
            tid: thread.tid,
            thread: thread.name.clone(),
            method: self.method(trace).into(),
            start_ns: call.start_ns,
            end_ns: call.end_ns,
            wall_ns: call.wall_ns(),
            wall_min_ns: call.wall_min_ns,
            wall_max_ns: call.wall_max_ns,
            cpu_ns: self.cpu_ns(),
            exit: call.exit,
            cause: self.cause.in_words(trace),
            request: call.request().clone(),
            stack: sites(trace, callers, usize::MAX),
            tree: Node::of(trace, self),
            waits: self
                .parts
                .iter()
                .filter(|it| it.activity != Activity::Running)
                .map(wait)
                .collect(),
        }
    }
}
