//! As much of the slow calls as a page holds. `page/src/slow.js` has the types that match it.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::analysis::slow::{
    Cause, Endpoint, Length, Node, Slow, WaitRow, causes, endpoints, slow_calls, threshold_ns,
};
use crate::analysis::{Site, View};
use crate::recording::{JvmId, Trace, WORK_NOT_FOLLOWED};
use crate::text::printable;

const MAX_CAUSES: usize = 100;
const MAX_ENDPOINTS: usize = 100;
const MAX_CALLS: usize = 1000;
/// Of all calls' JSON, before it is compressed.
const MAX_CALLS_BYTES: usize = 8 << 20;
const MAX_WAITS: usize = 20;
const MAX_PATH_FRAMES: usize = 32;
const MAX_TEXT_CHARS: usize = 500;

/// A branch with less than one part in this many of its call is left out.
const FINEST_PARTS: u64 = 200;

pub fn pack(view: &View, number_of: impl Fn(JvmId) -> u32) -> Value {
    let trace = &view.trace;
    let calls = Vec::from_iter(slow_calls(view));
    let causes = causes(trace, &calls);
    let listed = &causes[..causes.len().min(MAX_CAUSES)];
    let endpoints = endpoints(trace, &calls);
    let listed_endpoints = &endpoints[..endpoints.len().min(MAX_ENDPOINTS)];
    let (mut held, mut left_bytes) = (Vec::new(), MAX_CALLS_BYTES);
    for (cause, slow) in by_merit(&calls, listed).into_iter().take(MAX_CALLS) {
        let mut call = call(trace, slow, cause, number_of(trace.thread(slow.call.thread).jvm));
        let is_own = |it: &Endpoint| it.endpoint == slow.call.request().endpoint;
        call["endpoint"] = listed_endpoints.iter().position(is_own).into();
        if let Some(rest_bytes) = left_bytes.checked_sub(call.to_string().len()) {
            left_bytes = rest_bytes;
            held.push(call);
        }
    }
    let mut json = json!({
        "thresholdNs": threshold_ns(view),
        "count": calls.len(),
        "wallNs": causes.iter().map(|cause| cause.wall_ns as f64).sum::<f64>(),
        "notFollowed": view.lost(WORK_NOT_FOLLOWED),
        "causes": Value::from_iter(listed.iter().map(cause)),
        "otherCauses": causes.len() - listed.len(),
        "endpoints": Value::from_iter(listed_endpoints.iter().map(endpoint)),
        "otherEndpoints": endpoints.len() - listed_endpoints.len(),
    });
    json["calls"] = held.into();
    json
}

/// The calls of these causes, each with its cause's index. The causes take turns, so that a common
/// one crowds no other out: each gives its example, and then its calls from the longest down.
fn by_merit<'a>(calls: &'a [Slow<'a>], causes: &[Cause]) -> Vec<(usize, &'a Slow<'a>)> {
    let index_of =
        |slow: &Slow<'_>| causes.iter().position(|cause| cause.lengths.example == slow.id);
    let indexes = calls.iter().filter_map(|slow| Some((slow.cause, index_of(slow)?)));
    let indexes = FxHashMap::from_iter(indexes);
    let mut all =
        Vec::from_iter(calls.iter().filter_map(|it| Some((*indexes.get(&it.cause)?, it))));
    all.sort_by_key(|&(cause, it)| {
        (cause, it.id != causes[cause].lengths.example, Reverse(it.call.wall_ns()))
    });
    let mut turns =
        Vec::from_iter(all.chunk_by(|a, b| a.0 == b.0).flat_map(|own| own.iter().enumerate()));
    turns.sort_by_key(|(turn, _)| *turn);
    turns.into_iter().map(|(_, call)| *call).collect()
}

fn text(whole: &str) -> String {
    match whole.char_indices().nth(MAX_TEXT_CHARS) {
        Some((end, _)) => format!("{}…", printable(&whole[..end])),
        None => printable(whole).into(),
    }
}

fn cause(cause: &Cause) -> Value {
    let blamed = cause.holder.as_ref().map(|holder| holder.in_words()).or(cause.peer.clone());
    json!({
        "words": text(&in_words(cause.kind.in_words(), cause.frame.as_ref())),
        "blamed": text(&blamed.unwrap_or_default()),
        "share": cause.share,
        "calls": cause.calls,
        "lengths": cause.lengths.in_words(),
        "example": cause.lengths.example,
    })
}

fn endpoint(endpoint: &Endpoint) -> Value {
    json!({
        "words": text(endpoint.endpoint.as_deref().unwrap_or("none known")),
        "blamed": text(&endpoint.cause),
        "share": endpoint.share,
        "calls": endpoint.calls,
        "lengths": endpoint.lengths.in_words(),
        "example": endpoint.lengths.example,
    })
}

fn in_words(activity: &str, place: Option<&Site>) -> String {
    place.map_or(activity.into(), |site| format!("{activity} in {site}"))
}

fn call(trace: &Trace, slow: &Slow<'_>, cause: usize, jvm: u32) -> Value {
    let row = slow.row(trace);
    let context = row.request.context.iter().map(|(key, value)| [text(key), text(value)]);
    let request =
        row.request.fields().map(|(name, value)| [name.into(), text(value)]).chain(context);
    let mut json = json!({
        "id": row.id,
        "cause": cause,
        "jvm": jvm,
        "request": Vec::from_iter(request),
        "thread": text(&row.thread),
        "startNs": row.start_ns.saturating_sub(trace.start_ns),
        "endNs": row.end_ns.saturating_sub(trace.start_ns),
        "wallNs": row.wall_ns,
        "isOpen": Length::of(slow.call).at_least_ns.is_some(),
        "minNs": row.wall_min_ns,
        "maxNs": row.wall_max_ns,
        "cpuNs": row.cpu_ns,
        "exit": row.exit,
        "callers": path(&row.stack),
        "waits": Value::from_iter(row.waits.iter().take(MAX_WAITS).map(wait)),
        "otherWaits": row.waits.len().saturating_sub(MAX_WAITS),
    });
    json["tree"] = branch(&row.tree, row.wall_ns.div_ceil(FINEST_PARTS));
    json
}

fn wait(wait: &WaitRow) -> Value {
    let holder = wait.holder.as_ref().map(|holder| {
        json!({ "thread": text(&holder.thread), "isWaker": holder.is_waker, "path": path(&holder.stack) })
    });
    json!({
        "words": text(&in_words(wait.kind.in_words(), wait.frame.as_ref())),
        "wallNs": wait.wall_ns,
        "count": wait.count,
        "peer": text(&wait.peer),
        "holder": holder,
    })
}

fn path(root_first: &[Site]) -> Value {
    let nearest = root_first.iter().rev().take(MAX_PATH_FRAMES);
    json!({
        "sites": Value::from_iter(nearest.map(|site| json!([text(&site.method), site.line]))),
        "others": root_first.len().saturating_sub(MAX_PATH_FRAMES),
    })
}

fn branch(node: &Node, least_ns: u64) -> Value {
    let is_wait = node.kind.is_some();
    let mut json = json!({
        "name": text(if is_wait { node.method.trim_matches(['[', ']']) } else { &node.method }),
        "line": node.line,
        "isInlined": node.inlined,
        "isWait": is_wait,
        "isLibrary": node.is_library(),
        "detail": text(&node.detail),
        "wallNs": node.wall_ns,
        "selfNs": node.self_ns,
    });
    // `json!` would copy the whole branch again at each level.
    let children = node.children.iter().filter(|child| child.wall_ns >= least_ns);
    json["children"] = children.map(|child| branch(child, least_ns)).collect();
    json
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::synthetic::{MS, START_NS, Synthetic};
    use crate::recording::{Activity, SlowCall, SlowExit, SlowPart};

    #[test]
    fn many_causes_with_deep_paths_and_long_names_stay_within_the_bounds() {
        let mut made = Synthetic::new();
        let deep: String = (0..200).map(|at| format!("app.{}.m{at};", "é".repeat(600))).collect();
        for at in 0..120 {
            let stack = made.stack(&format!("app.Main.run;{deep}app.Leaf.m{at}"));
            let (activity, wall_ns, peer) = (Activity::Sleep, 50 * MS, String::new());
            let call = SlowCall {
                served: None,
                thread: made.thread,
                stack: made.stack("app.Main.run"),
                start_ns: START_NS + at * wall_ns,
                end_ns: START_NS + (at + 1) * wall_ns,
                wall_min_ns: wall_ns,
                wall_max_ns: None,
                exit: SlowExit::Return,
                parts: vec![SlowPart { activity, stack, wall_ns, count: 1, holder: None, peer }],
            };
            made.writer.push_slow_call(call);
        }
        let packed = pack(&made.open(), |_| 0);
        assert_eq!([&packed["count"], &packed["otherCauses"]], [120, 20]);
        let bytes = packed["calls"].to_string().len();
        assert!((MAX_CALLS_BYTES * 9 / 10..MAX_CALLS_BYTES).contains(&bytes), "{bytes}");
        let name = packed["calls"][0]["tree"]["children"][0]["name"].as_str().unwrap();
        assert_eq!(name.chars().count(), MAX_TEXT_CHARS + 1);
    }
}
