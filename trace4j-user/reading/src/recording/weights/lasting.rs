//! Finds a method's slow calls: its frames that lasted for nearly all of a slow call, as one call.

use rustc_hash::FxHashMap;

use super::evidence::{Evidence, Part, total};
use super::shares::long_from_ns;
use super::{MethodKey, Recorded};
use crate::recording::model::*;
use crate::recording::slow::{Activity, FIRST_VIRTUAL_TID, SlowCall, SlowExit};

/// A frame with less of a slow call's time is known too coarsely from its few samples.
const NEARLY_ALL: f64 = 0.9;

/// The least share of a frame's time that its one call has, given that coarseness.
const FILLING: f64 = 0.7;

/// A method at one call site, and its time in one slow call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LastingFrame {
    pub thread: ThreadId,
    /// Those of the slow call.
    pub start_ns: u64,
    pub end_ns: u64,
    pub wall_ns: u64,
    pub cpu_ns: u64,
    /// How far `wall_ns` may be off.
    pub doubt_ns: u64,
    /// A watch or one unbroken wait proves that it was not many calls from a loop.
    is_proven: bool,
    /// It waited several times at one place, as a loop of calls would.
    has_repeated_wait: bool,
}

/// A timed call, by its thread and its middle.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    pub thread: ThreadId,
    pub time_ns: u64,
    pub wall_ns: u64,
}

impl LastingFrame {
    /// Among frames in the order of their threads and starts.
    pub fn around(frames: &[Self], thread: ThreadId, time_ns: u64) -> Option<&Self> {
        let begun = frames.partition_point(|it| (it.thread, it.start_ns) <= (thread, time_ns));
        frames[..begun].last().filter(|it| it.thread == thread && time_ns <= it.end_ns)
    }

    /// Whether a call of this length can be all that it was.
    pub fn is_filled_by(&self, wall_ns: u64) -> bool {
        wall_ns as f64 >= FILLING * self.wall_ns as f64
    }
}

/// Gives each method that was timed its slow calls.
pub(super) fn add_to(methods: &mut FxHashMap<MethodKey, Evidence>, recorded: &Recorded<'_>) {
    for call in recorded.slow_calls.iter().filter(|call| call.exit != SlowExit::Unfinished) {
        let Thread { jvm, tid, .. } = recorded.threads[call.thread.index()];
        for (method, frame) in of_call(recorded, call).unwrap_or_default() {
            // Windows know a virtual thread's calls by its carrier, so they could refute nothing.
            let is_candidate =
                frame.is_proven || !frame.has_repeated_wait && tid < FIRST_VIRTUAL_TID;
            // Calls are paired across unmounts only in a census, which times the slow ones too.
            let evidence = methods.get_mut(&(jvm, method)).filter(|it| !it.has_remounted);
            if let Some(evidence) = evidence.filter(|_| is_candidate) {
                evidence.slow_calls.push(frame);
            }
        }
    }
    methods.values_mut().filter(|it| !it.slow_calls.is_empty()).for_each(keep_single_calls);
}

/// Samples cannot tell one long call from a loop of short ones, but windows can: they must have
/// seen a call about as long, and no shorter one inside such a frame.
fn keep_single_calls(evidence: &mut Evidence) {
    let Evidence { slow_calls: frames, seen_calls, longest_ns, parts, .. } = evidence;
    frames.sort_by_key(|frame| (frame.thread, frame.start_ns));
    let is_repeated = seen_calls.iter().any(|call| {
        let frame = LastingFrame::around(frames, call.thread, call.time_ns);
        frame.is_some_and(|frame| !frame.is_proven && !frame.is_filled_by(call.wall_ns))
    });
    frames.retain(|it| it.is_proven || !is_repeated && 2 * *longest_ns >= it.wall_ns);
    let usual = total(parts.iter().filter(|part| !part.is_long), Part::seen);
    let long_ns = long_from_ns(usual.wall_ns / usual.calls.max(1.0));
    evidence.are_slow_calls_rare = frames.iter().all(|frame| frame.wall_ns as f64 > long_ns);
}

/// `None` if its start has no bound.
fn of_call(recorded: &Recorded<'_>, call: &SlowCall) -> Option<Vec<(MethodId, LastingFrame)>> {
    let (own, wall_ns) = (recorded.stacks.frame(call.stack)?, call.wall_ns());
    let running = || call.parts.iter().filter(|part| part.activity == Activity::Running);
    let whole = LastingFrame {
        thread: call.thread,
        start_ns: call.start_ns,
        end_ns: call.end_ns,
        wall_ns,
        cpu_ns: running().map(|part| part.wall_ns).sum(),
        doubt_ns: call.wall_max_ns?.saturating_sub(wall_ns),
        is_proven: true,
        has_repeated_wait: false,
    };
    let is_nearly_all = |time_ns: u64| time_ns as f64 >= NEARLY_ALL * wall_ns as f64;
    let own_depth = recorded.stacks.leaf_first(call.stack).count();
    let mut inner: FxHashMap<_, LastingFrame> = FxHashMap::default();
    for part in &call.parts {
        let is_running = part.activity == Activity::Running;
        let is_own_wait = !matches!(
            part.activity,
            Activity::Running | Activity::RunQueue | Activity::Throttled | Activity::Jvm
        );
        // An inlined method has no calls of its own.
        let frames = recorded.stacks.root_first(part.stack).into_iter().skip(own_depth);
        for frame in frames.filter(|frame| matches!(frame.kind, FrameKind::Java(_))) {
            let none = LastingFrame { wall_ns: 0, cpu_ns: 0, is_proven: false, ..whole };
            let sum = inner.entry((frame.parent, frame.method)).or_insert(none);
            sum.wall_ns += part.wall_ns;
            sum.cpu_ns += if is_running { part.wall_ns } else { 0 };
            sum.is_proven |= !is_running && part.count == 1 && is_nearly_all(part.wall_ns);
            sum.has_repeated_wait |= is_own_wait && part.count > 1;
        }
    }
    let sample_ns = whole.cpu_ns / (1 + running().map(|part| u64::from(part.count)).sum::<u64>());
    let lasting = inner.into_iter().filter(|(_, frame)| is_nearly_all(frame.wall_ns));
    let mut frames = Vec::from_iter(lasting.map(|((_, method), frame)| {
        let doubt_ns = frame.doubt_ns + sample_ns + wall_ns.saturating_sub(frame.wall_ns);
        (method, LastingFrame { doubt_ns, ..frame })
    }));
    // Where no watch saw the end, it may be a loop of which only one wait was followed.
    if call.exit != SlowExit::Unseen && matches!(own.kind, FrameKind::Java(_)) {
        frames.push((own.method, whole));
    }
    Some(frames)
}
