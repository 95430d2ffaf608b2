//! The end of a report: what was not resolved or not seen, and what tracing cost.

use crate::analysis::report::Shares;
use crate::analysis::report::{MethodRow, Report};
use crate::analysis::{Metric, short_name};
use crate::commands::page::{Page, Tone, counted};
use crate::text::{duration, percent};

const MAX_NOTES: usize = 12;
const MAX_INLINED: usize = 5;
const MAX_ROUGH: usize = 3;

pub(super) fn write(page: &mut Page, report: &Report, shown: &[&MethodRow], is_whole: bool) {
    let named: Vec<_> = shown.iter().filter(|row| row.coverage.is_some()).collect();
    section(page, "Named methods", named.iter().map(|row| coverage(row, report)).collect());
    section(page, "Not resolved", unresolved(report, shown));
    let quality = &report.quality;
    let mut notes: Vec<_> = quality.notes.iter().take(MAX_NOTES).cloned().collect();
    if quality.notes.len() > MAX_NOTES {
        notes.push(format!("--json has {} more.", quality.notes.len() - MAX_NOTES));
    }
    section(page, "Notes", notes);
    if let Some(line) = harmless(report).filter(|_| !is_whole) {
        return page.heading("Tracing", &line);
    }
    page.heading("Tracing", "");
    for (label, tone, text) in tracing(report) {
        page.say(&format!("  {label:<10}"), tone, &text);
    }
}

fn section(page: &mut Page, title: &str, items: Vec<String>) {
    if !items.is_empty() {
        page.heading(title, "");
        items.iter().for_each(|item| page.say("  - ", Tone::Plain, item));
    }
}

fn coverage(row: &MethodRow, report: &Report) -> String {
    let (calls, name) = (&row.figures.calls, &row.method);
    let coverage = row.coverage.map_or([0.0; 2], |coverage| [coverage.calls, coverage.time]);
    let [timed_share, watched] = coverage.map(percent);
    let (timed, all) = (calls.invocations, calls.count().words());
    let mut words = match timed {
        0 => format!("{name}: no call was timed (coverage 0%), watched for {watched} of the time."),
        _ if row.count_is_rough => format!(
            "{name}: {all} calls, {timed} of them timed, watched for {watched} of the time. \
             Record for longer, or with a higher --budget, for more coverage."
        ),
        _ => format!(
            "{name}: {timed} of {all} calls timed (coverage {timed_share}), watched for {watched} \
             of the time."
        ),
    };
    let run_ns = report.duration_ns.max(1) as f64;
    if let Some(interval) = row.off_cpu_interval.filter(|_| row.off_cpu_ns >= 0.01 * run_ns) {
        let time = Metric::OffCpu.show_total(row.off_cpu_ns, interval);
        words += &match interval.is_tight() {
            true => format!(
                " Its calls were off the CPU for {time}, {} of the run.",
                percent(row.off_cpu_ns / run_ns)
            ),
            false => format!(" Its calls were off the CPU for {time}."),
        };
    }
    if !row.inlined_into.is_empty() {
        let hosts = row.inlined_into.iter().take(3).map(|host| short_name(&host.method));
        words += &format!(
            " It is inlined into {}, where it has no calls to time; samples give it {} of the \
             CPU time there.",
            hosts.collect::<Vec<_>>().join(", "),
            percent(row.inlined_share * row.figures.total_share)
        );
    }
    words
}

/// The first few methods' names, or `None` if there is no method.
fn some<'a>(rows: impl Iterator<Item = &'a MethodRow>) -> Option<String> {
    let names: Vec<_> = rows.map(|row| short_name(&row.method)).collect();
    match names.len() {
        0 => None,
        1..=3 => Some(names.join(", ")),
        all => Some(format!("{} and {} more", names[..3].join(", "), all - 3)),
    }
}

/// For the top of the report, since a reader who misses it takes those methods for fast.
pub(super) fn unmounted(report: &Report) -> Option<String> {
    let mut rows = Vec::from_iter(report.methods.iter().filter(|row| row.unmounted > 0));
    rows.sort_by_key(|row| (row.coverage.is_none(), std::cmp::Reverse(row.unmounted)));
    let calls = counted(rows.iter().map(|row| row.unmounted).sum(), "call");
    Some(format!(
        "No mean or percentiles for {}: {calls} waited on a virtual thread, and could not be timed \
         to the end. The calls that could are the fast ones.",
        some(rows.into_iter())?
    ))
}

fn inlined_into(row: &MethodRow) -> Option<String> {
    let (first, rest) = row.inlined_into.split_first()?;
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    let (name, share) = (short_name(&row.method), percent(row.figures.total_share));
    Some(format!("{name} ({share}), inlined into {}{more}", short_name(&first.method)))
}

/// HotSpot's bug JDK-8201516.
fn loses_inlined_frames(jdk: &str) -> bool {
    let feature = jdk.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
    feature.parse().is_ok_and(|feature: u32| feature < 21)
}

fn unresolved(report: &Report, shown: &[&MethodRow]) -> Vec<String> {
    let (all, quality) = (&report.methods, &report.quality);
    let shown = || shown.iter().copied();
    let mut items = Vec::new();
    if let Some(names) = some(shown().filter(|row| row.figures.calls.unresolved_share >= 0.5)) {
        items.push(format!(
            "Most calls of {names} are shorter than the resolution of {}. A count marked ≥ is \
             only a lower bound; shares of time hold.",
            duration(quality.resolution_ns as f64)
        ));
    }
    // The count of a named method is given with its coverage.
    let is_rough = |row: &&MethodRow| {
        let calls = &row.figures.calls;
        let can_narrow = calls.unresolved_share < 0.5 && !calls.calls_are_lower_bound;
        row.count_is_rough && row.coverage.is_none() && can_narrow
    };
    let count = |row: &MethodRow| {
        format!("{}: {} calls.", short_name(&row.method), row.figures.calls.count().words())
    };
    let counts: Vec<_> = shown().filter(is_rough).take(MAX_ROUGH).map(count).collect();
    if !counts.is_empty() {
        items.push(format!(
            "{} Record for longer, or with --method, to narrow that. Shares of time hold.",
            counts.join(" ")
        ));
    }
    let lacks_tail = |row: &&MethodRow| {
        row.figures.calls.summary.is_some() && row.figures.calls.bounds.p99.is_none()
    };
    if let Some(names) = some(shown().filter(lacks_tail)) {
        items.push(format!(
            "A mean or percentile is left out (-) where too few independent calls were timed: \
             {names}."
        ));
    }
    let untimed = || shown().filter(|row| row.figures.calls.invocations == 0);
    let inlined = untimed().filter(|row| row.inlined_share >= 0.995).filter_map(inlined_into);
    let inlined: Vec<_> = inlined.take(MAX_INLINED).collect();
    if !inlined.is_empty() {
        items.push(format!("Only seen inlined, so with no calls to time: {}.", inlined.join("; ")));
    }
    if let Some(names) =
        some(untimed().filter(|row| row.inlined_share < 0.5 && row.figures.self_ns > 0.0))
    {
        items.push(format!(
            "Sampled, but no whole call was timed: {names}. Name one with record --method."
        ));
    }
    let has_guests = |host: &MethodRow| {
        all.iter().flat_map(|row| &row.inlined_into).any(|it| it.method == host.method)
    };
    if report.jvms.iter().any(|it| loses_inlined_frames(&it.jvm.jdk))
        && let Some(names) =
            some(shown().filter(|row| row.figures.self_share >= 0.1 && has_guests(row)))
    {
        items.push(format!(
            "Before JDK 21, C2 can label an inlined method's code with a line of its caller. \
             Where that is too rare to detect, it may have raised the self time of {names}."
        ));
    }
    let longest =
        all.iter().filter(|row| row.unfinished > 0).max_by_key(|row| row.longest_unfinished_ns);
    if let Some(longest) = longest {
        items.push(format!(
            "Unfinished calls are left out of the statistics: {}, the longest at least {} in {}.",
            all.iter().map(|row| row.unfinished).sum::<u64>(),
            duration(longest.longest_unfinished_ns as f64),
            short_name(&longest.method)
        ));
    }
    if let Some(names) = some(all.iter().filter(|row| row.slowed > 0)) {
        items.push(format!(
            "Watching may have slowed {} of the calls, whose times are upper bounds: {names}.",
            all.iter().map(|row| row.slowed).sum::<u64>()
        ));
    }
    let without_path: u64 = all.iter().map(|row| row.without_path).sum();
    if without_path > 0 {
        items.push(format!(
            "{without_path} calls faster than {} count for their methods, but for no call path.",
            duration(quality.slower_than_ns as f64)
        ));
    }
    items
}

/// The account in one line, unless something in it bears on the figures or on the JVM.
fn harmless(report: &Report) -> Option<String> {
    let quality = &report.quality;
    let cost = quality.overhead.as_ref().filter(|cost| cost.worst_jvm_share <= cost.budget)?;
    let lost = quality.losses.values().copied().fold(0, u64::saturating_add);
    let is_harmless = quality.stacks.whole_share.is_none_or(|share| share >= 0.95)
        && quality.inference.wrong == 0
        && lost <= (report.samples + report.invocations) / 20;
    let (share, budget) = (percent(cost.share), percent(cost.budget));
    let probes = format!("probes took {share}, of a budget of {budget}");
    let account = match &report.whole_overhead {
        None => probes,
        Some(whole) => match &whole.after_start_up {
            None => format!("{} overhead with start-up; {probes}", percent(whole.all.share)),
            Some(later) if is_visibly_over(later, cost.budget) => return None,
            Some(later) => {
                format!("{} overhead after start-up, of a budget of {budget}", percent(later.share))
            }
        },
    };
    is_harmless.then(|| format!("{account}; --tracing has details"))
}

fn is_visibly_over(whole: &Shares, budget: f64) -> bool {
    whole.share > budget && percent(whole.share) != percent(budget)
}

fn parts_of(whole: &Shares) -> String {
    let [probes, loader, tracepoints, agent] =
        [whole.probes_share, whole.loader_share, whole.tracepoints_share, whole.agent_share]
            .map(percent);
    format!(
        "probes {probes}, the trace4j process {loader}, scheduler tracepoints {tracepoints}, the \
         agent {agent}"
    )
}

fn tracing(report: &Report) -> Vec<(&'static str, Tone, String)> {
    let (quality, whole) = (&report.quality, &report.whole_overhead);
    let mut lines = Vec::new();
    let loader = format!("trace4j itself used {} of a core", percent(quality.loader_cpu_share));
    if let Some((whole, cost)) = whole.as_ref().zip(quality.overhead.as_ref()) {
        let all = percent(whole.all.share);
        lines.push(match &whole.after_start_up {
            None => {
                let text = format!("{all} with start-up: {}", parts_of(&whole.all));
                ("overhead", Tone::Plain, text)
            }
            Some(later) => {
                let is_over = is_visibly_over(later, cost.budget);
                let text = format!(
                    "{} after start-up, {} the budget of {}: {}. With start-up, {all}",
                    percent(later.share),
                    if is_over { "over" } else { "within" },
                    percent(cost.budget),
                    parts_of(later)
                );
                ("overhead", if is_over { Tone::Bad } else { Tone::Plain }, text)
            }
        });
    }
    lines.push(match &quality.overhead {
        Some(cost) => {
            let [share, budget, worst, samples, traps, arming, switches] = [
                cost.share,
                cost.budget,
                cost.worst_jvm_share,
                cost.samples_share,
                cost.traps_share,
                cost.arming_share,
                cost.switches_share,
            ]
            .map(percent);
            let is_over = cost.worst_jvm_share > cost.budget;
            // The line above has the verdict that counts, once start-up is over.
            let verdict = match whole.as_ref().and_then(|it| it.after_start_up.as_ref()) {
                _ if is_over => format!(", over the budget of {budget}"),
                Some(_) => " with start-up".into(),
                None => format!(", within the budget of {budget}"),
            };
            let worst = if worst == share {
                String::new()
            } else {
                format!(" ({worst} at most for one JVM)")
            };
            let loader = if whole.is_some() { String::new() } else { format!("; {loader}") };
            let text = format!(
                "{share}{worst}{verdict}: samples {samples}, traps {traps}, \
                 arming {arming}, switches {switches}{loader}"
            );
            ("probes", if is_over { Tone::Bad } else { Tone::Plain }, text)
        }
        None => {
            ("overhead", Tone::Plain, format!("not accounted for in so short a time; {loader}"))
        }
    });
    if !quality.events.is_empty() {
        lines.push(("event", Tone::Plain, Vec::from_iter(quality.events.clone()).join(", ")));
    }
    let stacks = &quality.stacks;
    if let Some(share) = stacks.whole_share {
        let faults = [
            (stacks.truncated, "truncated"),
            (stacks.virtual_thread, "end at a virtual thread's heap frames"),
            (stacks.broken, "broken"),
        ];
        let faults = faults.iter().filter(|(count, _)| *count > 0);
        let faults: String = faults.map(|(count, what)| format!(", {count} {what}")).collect();
        lines.push(("stacks", Tone::Plain, format!("{} whole{faults}", percent(share))));
    }
    let inference = &quality.inference;
    if let Some(hit_rate) = inference.hit_rate {
        let mut text = format!("{} inferred", percent(hit_rate));
        if let Some(wrong_rate) = inference.wrong_rate {
            let (wrong, checked) = (inference.wrong, inference.checked);
            text += &format!(", {wrong} of {checked} checked were wrong ({})", percent(wrong_rate));
        }
        if let Some(saved_ns) = inference.saved_per_trap_ns {
            text += &format!(", {} saved a trap", duration(saved_ns));
        }
        lines.push(("paths", Tone::Plain, text));
    }
    let mut losses: Vec<_> = quality.losses.iter().collect();
    losses.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    for (index, (reason, count)) in losses.iter().enumerate() {
        lines.push((
            if index == 0 { "lost" } else { "" },
            Tone::Plain,
            format!("{reason}: {count}"),
        ));
    }
    if losses.is_empty() {
        lines.push(("lost", Tone::Plain, "nothing".into()));
    }
    lines
}
