//! `trace4j explain`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use serde::Serialize;

use super::input::{Filters, MetricChoice};
use super::page::{Page, Row, Table, Tone, counted, print_json};
use super::slow::{write_causes, write_endpoints};
use crate::analysis::explain::{
    Callee, Contrast, Explanation, Factor, FactorKind, Group, SlowCalls, callees, why_untimed,
};
use crate::analysis::{
    Count, Metric, Subject, View, find_methods, is_partly_inlined, ratio, show_ratio,
};
use crate::recording::MethodId;
use crate::text::{bytes, duration, parse_percent, percent};

const MAX_FACTORS: usize = 6;
const MAX_CALLEES: usize = 80;

#[derive(clap::Args)]
#[command(override_usage = "trace4j explain [OPTIONS] <FILE>... <METHOD>")]
pub struct Args {
    /// Recordings or folders of them, and then the method, with or without its package
    // As two arguments, clap would allow no option between them.
    #[arg(required = true, value_name = "FILE")]
    words: Vec<PathBuf>,

    #[command(flatten)]
    metric: MetricChoice,

    /// The costliest share of calls that counts as slow [default: the recording's slow calls, the slower
    /// of two modes, or 10%]
    #[arg(long, value_name = "PERCENT", value_parser = parse_slow_share)]
    slowest: Option<f64>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    filters: Filters,
}

#[derive(Serialize)]
struct Listing<'a, T> {
    #[serde(flatten)]
    about: &'a T,
    #[serde(skip_serializing_if = "Option::is_none")]
    slow_calls: Option<&'a SlowCalls>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    callees: &'a [Callee],
}

fn parse_slow_share(text: &str) -> Result<f64, String> {
    let share = Some(parse_percent(text)?).filter(|share| *share > 0.0 && *share <= 0.5);
    share.ok_or_else(|| "it must be above 0% and at most 50%".into())
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Some((target, files)) = args.words.split_last().filter(|(_, files)| !files.is_empty())
    else {
        let words = "name a recording and a method: trace4j explain <FILE>... <METHOD>\n";
        clap::Error::raw(ErrorKind::MissingRequiredArgument, words).exit()
    };
    let view = args.filters.load(files)?;
    let metric = args.metric.resolve(&view)?;
    let matched = find_methods(&view.trace, &target.to_string_lossy())?;
    if args.json {
        print_listing(&view, &matched, metric, args.slowest)?;
    } else {
        let mut page = Page::for_stdout();
        write(&mut page, &view, &matched, metric, args.slowest)?;
        page.print()?;
    }
    Ok(ExitCode::SUCCESS)
}

fn print_listing(
    view: &View,
    matched: &[MethodId],
    metric: Metric,
    slowest: Option<f64>,
) -> Result<()> {
    let Some((method, about)) = Explanation::of_costliest(view, matched, metric, slowest)? else {
        let (subject, slow) = untimed(view, matched, metric)?;
        return print_json(&Listing { about: &subject, slow_calls: Some(&slow), callees: &[] });
    };
    let (callees, slow) = (callees(view, method, metric)?, SlowCalls::of(view, method));
    print_json(&Listing { about: &about, slow_calls: slow.as_ref(), callees: &callees })
}

/// Explains the costliest of the methods.
pub(super) fn write(
    page: &mut Page,
    view: &View,
    matched: &[MethodId],
    metric: Metric,
    slowest: Option<f64>,
) -> Result<()> {
    let noun = metric.noun(&view.trace);
    let Some((method, explanation)) = Explanation::of_costliest(view, matched, metric, slowest)?
    else {
        let (subject, slow) = untimed(view, matched, metric)?;
        page.heading(&subject.signature(), &format!("the {noun} of no call was measured"));
        also_matched(page, &subject);
        slow_causes(page, view, &subject, &slow);
        return Ok(());
    };
    let slow = SlowCalls::of(view, method);
    summary(page, &explanation, metric, is_partly_inlined(view, method));
    if let Some(slow) = &slow {
        slow_causes(page, view, &explanation.subject, slow);
    }
    page.blank();
    match &explanation.contrast {
        Some(found) => contrast(page, (&explanation, slow.as_ref()), found, metric, noun),
        None if explanation.all.invocations < 5 => {
            page.say(
                "",
                Tone::Plain,
                "Too few calls were timed to tell slow ones from typical ones.",
            );
        }
        None if slow.is_some() => page.say("", Tone::Plain, "Its timed calls are alike."),
        None => page.say(
            "",
            Tone::Plain,
            "Its calls are alike: the slow ones cost barely more than the typical ones.",
        ),
    }
    let first_cause = explanation.contrast.as_ref().and_then(|found| found.causes.first());
    if metric == Metric::Wall && first_cause.is_some_and(|it| it.kind == FactorKind::Preempted) {
        // A host that is short of CPU must not hide what the method itself does.
        let exact = format!("{}{}", explanation.subject.method, explanation.subject.descriptor);
        if let Some(own) = Explanation::new(view, &exact, Metric::Cpu, slowest)?.contrast {
            let gap = duration(own.slow.mean - own.typical.mean);
            let remark = format!("where the extra {gap} of the costliest calls go (--metric cpu)");
            page.heading("By CPU time alone", &remark);
            factors(page, &own.causes, Metric::Cpu);
        }
    }
    if !explanation.breakdown.is_empty() {
        let title = format!(
            "Where the {} of a mean {} go",
            metric.format(explanation.all.mean),
            kind_of_call(&explanation, metric)
        );
        page.heading(&title, "");
        factors(page, &explanation.breakdown, metric);
    }
    tree(page, &callees(view, method, metric)?, metric);
    Ok(())
}

/// Slow calls are caught without being timed, so they may be all that there is.
fn untimed(view: &View, matched: &[MethodId], metric: Metric) -> Result<(Subject, SlowCalls)> {
    SlowCalls::of_longest(view, matched, metric).with_context(|| why_untimed(view, matched, metric))
}

fn slow_causes(page: &mut Page, view: &View, subject: &Subject, slow: &SlowCalls) {
    write_causes(page, view, &slow.causes, MAX_FACTORS);
    let share = percent(ratio(slow.inside_ns as f64, slow.wall_ns as f64));
    let name = page.name(&subject.method);
    page.say(
        "  ",
        Tone::Faint,
        &format!("These are the ones with {name} in them, for {share} of their time."),
    );
    write_endpoints(page, &slow.endpoints, MAX_FACTORS);
}

fn tree(page: &mut Page, callees: &[Callee], metric: Metric) {
    let Some(root) = callees.first() else { return };
    let remark = format!("with their calls for each call of {}", page.name(&root.method));
    page.heading("Timed callees", &remark);
    // The sort is stable, so a caller is kept before a callee that costs as much.
    let mut shown = Vec::from_iter(0..callees.len());
    shown.sort_by(|a, b| callees[*b].cost.total_cmp(&callees[*a].cost));
    shown.truncate(MAX_CALLEES);
    shown.sort_unstable();
    let mut table = Table::new(&["calls", "mean", "p99", "timed", "method"], &["timed"]);
    for callee in shown.iter().map(|index| &callees[*index]) {
        let within = |value: Option<f64>, interval| metric.show_within(value?, interval);
        let figures = [
            callee.calls_per_call_interval.map(|it| show_ratio(callee.calls_per_call, it)),
            within(callee.mean, callee.mean_interval),
            within(callee.p99, callee.p99_interval),
            Some(callee.invocations.to_string()),
        ];
        let figures = figures.map(|cell| cell.unwrap_or("-".into()));
        let is_timed = callee.invocations > 0;
        let remarks = [
            (callee.inlined, if is_timed { "partly inlined" } else { "inlined" }),
            (callee.recursive, "recursive"),
            (callee.slowed > callee.invocations / 10, "watching may have slowed it"),
        ];
        let remarks = Vec::from_iter(remarks.iter().filter(|it| it.0).map(|it| it.1)).join(", ");
        let name = "  ".repeat(callee.level - 1) + page.name(&callee.method);
        table.push(Row {
            remark: if remarks.is_empty() { remarks } else { format!("({remarks})") },
            tone: if is_timed { Tone::Plain } else { Tone::Faint },
            ..Row::new(if is_timed { figures.into() } else { Vec::new() }, name)
        });
    }
    page.table(&table);
    if callees.len() > shown.len() {
        page.say("  ", Tone::Faint, &format!("--json has {} more.", callees.len() - shown.len()));
    }
    if callees.iter().any(|it| it.invocations > 0 && !metric.is_known(it.mean_interval)) {
        page.say(
            "  ",
            Tone::Faint,
            "Record for longer, or with a higher --budget, to narrow the ranges.",
        );
    }
}

/// Unless the mean of all calls is known, an explanation holds only for the timed ones.
fn kind_of_call(explanation: &Explanation, metric: Metric) -> &'static str {
    if metric.is_known(explanation.bounds.mean) { "call" } else { "timed call" }
}

fn summary(page: &mut Page, explanation: &Explanation, metric: Metric, is_partly_inlined: bool) {
    let (all, summary) = (&explanation.all, &explanation.summary);
    let count = Count {
        estimate: all.estimated_calls,
        interval: explanation.bounds.calls,
        is_lower_bound: is_partly_inlined || all.mean_wall_ns < Metric::Wall.floor(),
    };
    let calls = format!("{} timed, of {}", counted(all.invocations, "call"), count.words());
    page.heading(&explanation.subject.signature(), &calls);
    let [mean, p50, p99] = metric.show_calls(summary, &explanation.bounds);
    let cov = metric.cov(summary, all.invocations).filter(|_| mean.is_some());
    let max = Some(summary.max).filter(|max| !max.is_nan()).map(|max| metric.show(max));
    let figures = [("mean", mean), ("p50", p50), ("p99", p99), ("max", max), ("CoV", cov)];
    let figures = figures.into_iter().filter_map(|(name, it)| Some(format!("{name} {}", it?)));
    let figures = match summary.max.is_nan() {
        true => {
            "not known, as calls that wait on a virtual thread cannot be timed to the end".into()
        }
        false => figures.collect::<Vec<_>>().join(", "),
    };
    page.say("", Tone::Plain, &format!("{}: {figures}", explanation.subject.metric));
    let kind = kind_of_call(explanation, metric);
    page.say("", Tone::Plain, &format!("A mean {kind} {}.", describe(all)));
    if explanation.unfinished > 0 {
        page.say(
            "",
            Tone::Faint,
            &format!("Unfinished calls are left out: {}.", explanation.unfinished),
        );
    }
    if explanation.slowed > 0 {
        page.say(
            "",
            Tone::Faint,
            &format!("Watching may have slowed {} of the calls.", explanation.slowed),
        );
    }
    also_matched(page, &explanation.subject);
}

fn also_matched(page: &mut Page, subject: &Subject) {
    if let [first, rest @ ..] = &subject.also_matched[..] {
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        page.say(
            "",
            Tone::Faint,
            &format!("The name also matches {first}{more}; this one costs most."),
        );
    }
}

fn describe(group: &Group) -> String {
    let alloc = group.mean_alloc_bytes.map(|mean| format!(", and allocates {}", bytes(mean)));
    let (wall, cpu) = (Metric::Wall.show(group.mean_wall_ns), duration(group.mean_cpu_ns));
    match group.mean_wall_ns < Metric::Wall.floor() {
        true => format!("takes {wall}{}", alloc.unwrap_or_default()),
        false => format!("takes {wall}, {cpu} of it on the CPU{}", alloc.unwrap_or_default()),
    }
}

fn contrast(
    page: &mut Page,
    (explanation, listed): (&Explanation, Option<&SlowCalls>),
    found: &Contrast,
    metric: Metric,
    noun: &str,
) {
    let Contrast { typical, slow, .. } = found;
    let share = match metric.is_known(explanation.bounds.mean) {
        true => percent(ratio(slow.estimated_calls, explanation.all.estimated_calls)),
        false => format!("{} of {} timed", slow.invocations, explanation.all.invocations),
    };
    let from = metric.show(found.slow_from);
    let rule = match found.two_modes {
        true => {
            format!("Its calls fall into two modes, and {share} are in the slow one, above {from}.")
        }
        false if listed.is_some_and(|it| it.threshold_ns as f64 == found.slow_from) => {
            format!(
                "The slow calls are those of {from} or more, the recording's threshold: {share}."
            )
        }
        false => format!("The slow calls are the costliest {share}, from {from} up."),
    };
    let is_apart = listed.is_some_and(|it| it.threshold_ns as f64 != found.slow_from);
    if is_apart {
        page.heading("Timed calls", "here slow does not go by the recording's threshold");
    }
    page.say("", Tone::Plain, &rule);
    for (name, group) in [("typical", typical), ("slow", slow)] {
        let words = format!("A {name} call {} ({} timed).", describe(group), group.invocations);
        page.say("  ", Tone::Plain, &words);
    }
    let gap = slow.mean - typical.mean;
    page.heading(&format!("Where the extra {} of a slow call go", metric.format(gap)), "");
    factors(page, &found.causes, metric);
    if found.causes.is_empty() {
        let advice = format!(
            "No timed callee accounts for the {noun}. record --depth 2 times more of them."
        );
        page.say("  ", Tone::Plain, &advice);
    } else if found.unexplained > 0.1 * gap {
        page.say(
            &lead(metric, found.unexplained, found.unexplained / gap),
            Tone::Faint,
            "in smaller parts",
        );
    }
    if !found.associations.is_empty() {
        page.heading(
            "What slow calls have in common",
            "each with the difference that goes with it; these overlap",
        );
        factors(page, &found.associations, metric);
    }
}

fn lead(metric: Metric, amount: f64, share: f64) -> String {
    format!("  {:>8} {:>4.0}%  ", metric.format(amount), share * 100.0)
}

fn factors(page: &mut Page, factors: &[Factor], metric: Metric) {
    for factor in factors.iter().take(MAX_FACTORS) {
        let lead = lead(metric, factor.amount, factor.share);
        page.say(&lead, Tone::Plain, &factor.headline);
        if !factor.evidence.is_empty() {
            page.say(&" ".repeat(lead.chars().count()), Tone::Faint, &factor.evidence);
        }
    }
}
