//! `trace4j slow`

use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;

use super::input::Input;
use super::page::{Page, Row, Table, Tone, print_json};
use crate::analysis::slow::{
    CallRow, Cause, Endpoint, Length, Node, Slow, causes, endpoints, slow_calls, threshold_ns,
};
use crate::analysis::{View, ratio, short_name};
use crate::recording::{SlowExit, Trace};
use crate::text::{duration, percent};

const CALLS_LISTED: usize = 10;
const ENDPOINTS_LISTED: usize = 10;
const CAUSES_IN_REPORT: usize = 5;

/// A branch of the tree with less than this share of the call is not shown by itself.
const LEAST_SHARE: f64 = 0.02;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Show only this call, by its number
    #[arg(long, value_name = "N")]
    call: Option<usize>,

    /// How many calls to list, the longest first [default: 10; in JSON, all]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
}

#[derive(Serialize)]
struct Listing {
    threshold_ns: u64,
    calls: Vec<CallRow>,
    causes: Vec<Cause>,
    endpoints: Vec<Endpoint>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let view = args.input.load()?;
    let mut calls = Vec::from_iter(slow_calls(&view));
    if let Some(id) = args.call {
        let count = view.trace.slow_calls.len();
        let index = calls.iter().position(|slow| slow.id == id);
        let absent =
            || format!("no slow call in view has the number {id}; the recording has {count}");
        calls = vec![calls.swap_remove(index.with_context(absent)?)];
    }
    let (causes, endpoints) = (causes(&view.trace, &calls), endpoints(&view.trace, &calls));
    let mut longest = Vec::from_iter(&calls);
    longest.sort_by_key(|slow| std::cmp::Reverse(slow.call.wall_ns()));
    longest.truncate(args.top.unwrap_or(if args.json { usize::MAX } else { CALLS_LISTED }));
    if args.json {
        longest.sort_by_key(|slow| slow.id);
        let calls = longest.iter().map(|slow| slow.row(&view.trace)).collect();
        print_json(&Listing { threshold_ns: threshold_ns(&view), calls, causes, endpoints })?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut page = Page::for_stdout();
    if args.call.is_none() {
        write_causes(&mut page, &view, &causes, usize::MAX);
        write_endpoints(&mut page, &endpoints, ENDPOINTS_LISTED);
        write_calls(&mut page, &view, &longest, calls.len());
    }
    if let Some(slow) =
        calls.iter().find(|slow| Some(slow.id) == causes.first().map(|it| it.lengths.example))
    {
        write_call(&mut page, &view, &slow.row(&view.trace));
    }
    if calls.len() > 1 {
        page.blank();
        let other = causes
            .get(1)
            .map_or(longest.first().map_or(calls[0].id, |it| it.id), |it| it.lengths.example);
        let next = format!(
            "Another call's tree: trace4j slow {} --call {other}",
            args.input.as_typed(&view)
        );
        page.say("", Tone::Faint, &next);
    }
    page.print()?;
    Ok(ExitCode::SUCCESS)
}

/// The start of a report, if there are slow calls. Returns whether there are.
pub(super) fn write_lead(page: &mut Page, view: &View, file: &str) -> bool {
    let causes = causes(&view.trace, &Vec::from_iter(slow_calls(view)));
    if !causes.is_empty() {
        write_causes(page, view, &causes, CAUSES_IN_REPORT);
        page.say("  ", Tone::Faint, &format!("trace4j slow {file}"));
    }
    !causes.is_empty()
}

pub(super) fn write_causes(page: &mut Page, view: &View, causes: &[Cause], most: usize) {
    let threshold = duration(threshold_ns(view) as f64);
    let calls = |causes: &[Cause]| causes.iter().map(|cause| cause.calls).sum::<usize>();
    let wall_ns = causes.iter().map(|cause| cause.wall_ns as f64).sum();
    match calls(causes) {
        0 => page.say(
            "",
            Tone::Plain,
            &format!("The recording lists no call of {threshold} or more."),
        ),
        count => page.heading(
            "Slow calls",
            &format!("{count} took {threshold} or more, {} in all", duration(wall_ns)),
        ),
    }
    let mut table =
        Table::new(&["share", "calls", "median", "max", "example", "cause"], &["max", "example"]);
    let (shown, others) = causes.split_at(most.min(causes.len()));
    for cause in shown {
        let [median, max] = cause.lengths.in_words();
        let figures = vec![
            percent(cause.share),
            cause.calls.to_string(),
            median,
            max,
            cause.lengths.example.to_string(),
        ];
        let place = cause.frame.as_ref().map(|site| format!(" in {site}")).unwrap_or_default();
        let remark = cause.holder.as_ref().map(|holder| holder.in_words()).or(cause.peer.clone());
        let row = Row::new(figures, format!("{}{place}", cause.kind.in_words()));
        table.push(Row { remark: remark.map(|it| format!("({it})")).unwrap_or_default(), ..row });
    }
    if !others.is_empty() {
        let figures =
            vec![percent(others.iter().map(|it| it.share).sum()), calls(others).to_string()];
        table.push(Row::other(figures, others.len(), "other cause"));
    }
    if !causes.is_empty() {
        page.table(&table);
    }
    if let missed @ 1.. = view.lost(crate::recording::WORK_NOT_FOLLOWED) {
        let words =
            format!("Possible slow calls that were not followed, before any filter: {missed}.");
        page.say("  ", Tone::Plain, &words);
    }
    if shown.iter().any(|cause| cause.lacks_inlined_frames) {
        let words = "Some of the computing may be in methods inlined there, of which the JVM kept \
                     no record. -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints shows them.";
        page.say("  ", Tone::Plain, words);
    }
}

pub(super) fn write_endpoints(page: &mut Page, endpoints: &[Endpoint], most: usize) {
    if endpoints.is_empty() {
        return;
    }
    page.heading("Endpoints", "of the slow calls, each with its main cause");
    let mut table = Table::new(
        &["share", "calls", "median", "max", "example", "endpoint"],
        &["max", "example"],
    );
    let (shown, others) = endpoints.split_at(most.min(endpoints.len()));
    for it in shown {
        let [median, max] = it.lengths.in_words();
        let figures = vec![
            percent(it.share),
            it.calls.to_string(),
            median,
            max,
            it.lengths.example.to_string(),
        ];
        let row = Row::new(figures, it.endpoint.as_deref().unwrap_or("none known"));
        table.push(Row { remark: format!("({})", it.cause), ..row });
    }
    if !others.is_empty() {
        let calls: usize = others.iter().map(|it| it.calls).sum();
        let figures = vec![percent(others.iter().map(|it| it.share).sum()), calls.to_string()];
        table.push(Row::other(figures, others.len(), "other endpoint"));
    }
    page.table(&table);
}

/// A call's row in a list: its cause, and then its endpoint.
pub(super) fn call_row(figures: Vec<String>, trace: &Trace, slow: &Slow<'_>) -> Row {
    let remark = slow.call.request().endpoint.as_ref().map(|endpoint| format!("({endpoint})"));
    Row { remark: remark.unwrap_or_default(), ..Row::new(figures, slow.cause.in_words(trace)) }
}

fn ending(exit: SlowExit) -> &'static str {
    match exit {
        SlowExit::Return => "returned",
        SlowExit::Exception => "threw",
        SlowExit::Unseen => "ended",
        SlowExit::Unfinished => "still running",
    }
}

fn write_calls(page: &mut Page, view: &View, calls: &[&Slow<'_>], count: usize) {
    if calls.is_empty() {
        return;
    }
    let trace = &view.trace;
    page.heading("Calls", &format!("the longest {} of {count}", calls.len()));
    let headings = ["call", "ended at", "length", "on CPU", "how", "thread", "cause"];
    let mut table = Table::new(&headings, &["on CPU", "thread", "ended at"]);
    for slow in calls {
        let call = slow.call;
        let figures = vec![
            slow.id.to_string(),
            format!("{:.3} s", call.end_ns.saturating_sub(trace.start_ns) as f64 / 1e9),
            Length::of(call).in_words(),
            duration(slow.cpu_ns() as f64),
            ending(call.exit).into(),
            trace.thread(call.thread).name.clone(),
        ];
        table.push(call_row(figures, trace, slow));
    }
    page.table(&table);
}

pub(super) fn write_call(page: &mut Page, view: &View, call: &CallRow) {
    let least = duration(call.wall_min_ns as f64);
    let bounds = match call.wall_max_ns {
        Some(_) if call.exit == SlowExit::Unfinished => format!("proven: {least} or more"),
        Some(max_ns) => format!("proven: {least} to {}", duration(max_ns as f64)),
        None => "its start is unknown".into(),
    };
    let (at_s, length) = (
        call.end_ns.saturating_sub(view.trace.start_ns) as f64 / 1e9,
        Length::new(call.wall_ns, (call.wall_min_ns, call.wall_max_ns), call.exit).in_words(),
    );
    let about =
        format!("{length} on {}, {} at {at_s:.3} s ({bounds})", call.thread, ending(call.exit));
    page.heading(&format!("Call {}", call.id), &about);
    let context = call.request.context.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    for (name, value) in
        call.request.fields().map(|(name, value)| (name as &str, value)).chain(context)
    {
        page.say("  ", Tone::Plain, &format!("{name}: {value}"));
    }
    let mut table = Table::new(&["time", "share", "where"], &[]);
    add_branch(&mut table, &call.tree, None, (0, call.wall_ns));
    page.table(&table);
}

/// `folded` is the node's caller, where that has no row.
fn add_branch(
    table: &mut Table,
    node: &Node,
    folded: Option<&Node>,
    (level, call_ns): (usize, u64),
) {
    let share = |wall_ns: u64| ratio(wall_ns as f64, call_ns as f64);
    let row = |wall_ns: u64, level: usize, text: &str| {
        Row::new(
            vec![duration(wall_ns as f64), percent(share(wall_ns))],
            format!("{}{text}", "  ".repeat(level)),
        )
    };
    let name = if node.kind.is_some() {
        node.method.trim_matches(['[', ']'])
    } else {
        short_name(&node.method)
    };
    let remark = match (node.line, folded) {
        _ if node.kind.is_some() => node.detail.clone(),
        (0, _) => String::new(),
        (line, None) => format!("from line {line}"),
        (line, Some(caller)) => format!("from {}:{line}", short_name(&caller.method)),
    };
    let tone = if node.kind.is_some() { Tone::Strong } else { Tone::Plain };
    table.push(Row { remark, tone, ..row(node.wall_ns, level, name) });
    let folded = Some(node.unfolded()).filter(|inner| !std::ptr::eq(*inner, node));
    let node = folded.unwrap_or(node);
    let (shown, others): (Vec<_>, Vec<_>) =
        node.children.iter().partition(|it| share(it.wall_ns) >= LEAST_SHARE);
    shown.iter().for_each(|child| add_branch(table, child, folded, (level + 1, call_ns)));
    let rest_ns = node.self_ns + others.iter().map(|child| child.wall_ns).sum::<u64>();
    if !shown.is_empty() && share(rest_ns) >= LEAST_SHARE / 10.0 {
        let words = if others.is_empty() { "itself" } else { "the rest" };
        table.push(Row { tone: Tone::Faint, ..row(rest_ns, level + 1, words) });
    }
}
