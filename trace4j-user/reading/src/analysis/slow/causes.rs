//! Groups slow calls by what took most of their time, and by where in the application that was.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{HolderRow, Lengths, Slow, total_ns};
use crate::analysis::paths::Site;
use crate::analysis::{lacks_inlined_frames, ratio, short_name};
use crate::recording::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CauseKey {
    pub activity: Activity,
    /// `None` for what can stop a thread anywhere.
    pub method: Option<MethodId>,
}

#[derive(Serialize)]
pub struct Cause {
    pub cause: String,
    pub kind: Activity,
    pub frame: Option<Site>,
    pub calls: usize,
    /// Of its calls, whole; and that as a share of all slow calls'.
    pub wall_ns: u64,
    pub share: f64,
    #[serde(flatten)]
    pub lengths: Lengths,
    /// These two are the ones with the most of its time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<HolderRow>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<String>,
    /// Most of its time may belong to methods inlined into `frame`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_inlined_frames: bool,
}

/// The key with the most time; of equal ones, the least.
pub(super) fn heaviest<K: Hash + Ord>(times_ns: impl Iterator<Item = (K, u64)>) -> Option<K> {
    let mut sums: FxHashMap<K, u64> = FxHashMap::default();
    for (key, time_ns) in times_ns {
        let sum = sums.entry(key).or_default();
        *sum = sum.saturating_add(time_ns);
    }
    sums.into_iter().max_by(|a, b| a.1.cmp(&b.1).then_with(|| b.0.cmp(&a.0))).map(|(key, _)| key)
}

impl CauseKey {
    pub(super) fn of(trace: &Trace, call: &SlowCall, parts: &[SlowPart]) -> Self {
        let activity = heaviest(parts.iter().map(|part| (part.activity, part.wall_ns)));
        let activity = activity.unwrap_or(Activity::Unknown);
        if matches!(activity, Activity::Gc | Activity::RunQueue | Activity::Throttled) {
            return Self { activity, method: None };
        }
        let own = parts.iter().filter(|part| part.activity == activity);
        let placed = own.filter_map(|it| Some((trace.charged_frame(it.stack)?.method, it.wall_ns)));
        Self { activity, method: heaviest(placed).or(trace.frame(call.stack).map(|it| it.method)) }
    }

    pub fn in_words(&self, trace: &Trace) -> String {
        let place = self.method.map(|id| format!(" in {}", short_name(&trace.method(id).name)));
        self.activity.in_words().to_owned() + &place.unwrap_or_default()
    }
}

/// The largest share of the slow time first.
pub fn causes(trace: &Trace, calls: &[Slow<'_>]) -> Vec<Cause> {
    let mut calls = Vec::from_iter(calls);
    let all_ns = total_ns(&calls);
    calls.sort_by_key(|slow| (slow.cause, slow.call.wall_ns()));
    let cause = |calls: &[&Slow<'_>]| {
        let key = calls[0].cause;
        let is_there = |part: &&SlowPart| {
            part.activity == key.activity
                && trace.charged_frame(part.stack).map(|it| it.method) == key.method
        };
        let parts = || calls.iter().flat_map(|slow| &slow.parts).filter(is_there);
        let line = heaviest(
            parts().filter_map(|it| Some((trace.charged_frame(it.stack)?.line, it.wall_ns))),
        );
        let held = || parts().filter_map(|part| Some((part.holder?, part.wall_ns)));
        // In a convoy each thread is woken by the one before it, and all were held up by the first.
        let is_waker = held().all(|(holder, _)| holder.is_waker);
        let held = || held().filter(|(holder, _)| holder.is_waker == is_waker);
        let stack = heaviest(held().map(|(holder, wall_ns)| (holder.stack, wall_ns)));
        let there = held().filter(|(holder, _)| Some(holder.stack) == stack);
        let thread = heaviest(there.map(|(holder, wall_ns)| (holder.thread, wall_ns)));
        let holder = thread.zip(stack).map(|(thread, stack)| Holder { thread, stack, is_waker });
        let peers = parts().filter(|part| !part.peer.is_empty());
        Cause {
            cause: key.in_words(trace),
            kind: key.activity,
            frame: key.method.map(|method| Site::new(trace, method, line.unwrap_or(0))),
            calls: calls.len(),
            wall_ns: total_ns(calls),
            share: ratio(total_ns(calls) as f64, all_ns as f64),
            lengths: Lengths::of(calls),
            holder: holder.map(|holder| HolderRow::new(trace, &holder)),
            peer: heaviest(peers.map(|part| (&part.peer, part.wall_ns))).cloned(),
            lacks_inlined_frames: heaviest(
                parts().map(|part| (lacks_inlined_frames(trace, part.stack), part.wall_ns)),
            ) == Some(true),
        }
    };
    let mut causes = Vec::from_iter(calls.chunk_by(|a, b| a.cause == b.cause).map(cause));
    causes.sort_by_key(|cause| std::cmp::Reverse(cause.wall_ns));
    causes
}
