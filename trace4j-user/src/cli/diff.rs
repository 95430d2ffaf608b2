//! `trace4j diff`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::input::{Filters, MetricChoice};
use super::is_broken_pipe;
use super::page::{Page, Row, Table, Tone, counted, print_json};
use crate::analysis::diff::{Comparison, Diff, Estimate, Verdict};
use crate::analysis::{Metric, parameters};
use crate::text::say;
use crate::text::{parse_percent, percent};

const MAX_SHIFTS: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The recording, or folder of them, from before the change
    old: PathBuf,

    /// The one from after it
    new: PathBuf,

    #[command(flatten)]
    metric: MetricChoice,

    /// Exit with status 1 if a method is worse beyond doubt, and by more than this
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,

    /// By how much two runs of one program may differ on this machine
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent, default_value = "10%")]
    drift: f64,

    /// How many methods without a change to list; --json has all
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    filters: Filters,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let old = args.filters.load(&[&args.old]).context("OLD")?;
    let new = args.filters.load(&[&args.new]).context("NEW")?;
    let diff = Diff::new(&old, &new, &args.metric.metric, args.drift)?;
    let printed = if args.json {
        print_json(&diff)
    } else {
        let metric = args.metric.resolve(&new)?;
        let mut page = Page::for_stdout();
        write(&mut page, &diff, metric, metric.noun(&new.trace), args.top);
        page.print()
    };
    // The verdict stands even if nobody read to the end.
    printed.or_else(|error| if is_broken_pipe(&error) { Ok(()) } else { Err(error) })?;
    let Some(limit) = args.fail_above else { return Ok(ExitCode::SUCCESS) };
    ensure!(
        diff.compared().next().is_some(),
        "--fail-above has nothing to check: no method was timed often enough in both recordings"
    );
    let mut status = ExitCode::SUCCESS;
    for worse in diff.worse_than(limit) {
        let change = worse.change.map(change).unwrap_or_default();
        say(&format!("{} is worse ({change}), and the limit is {}", worse.method, percent(limit)));
        status = ExitCode::FAILURE;
    }
    Ok(status)
}

/// Large changes read better as factors.
fn change(change: f64) -> String {
    match change + 1.0 {
        factor if factor >= 1e4 => "×10000+".into(),
        factor if factor <= 1e-4 => "÷10000+".into(),
        factor if factor >= 3.0 => format!("×{factor:.1}"),
        factor if factor <= 1.0 / 3.0 => format!("÷{:.1}", 1.0 / factor),
        _ => format!("{:+.0}%", (change * 100.0).round() + 0.0),
    }
}

fn write(page: &mut Page, diff: &Diff, metric: Metric, noun: &str, top: usize) {
    let with = |verdict| diff.methods.iter().filter(|it| it.verdict == verdict).count();
    let (worse, better, compared) =
        (with(Verdict::Worse), with(Verdict::Better), diff.compared().count());
    let title = match worse + better {
        0 if compared == 0 => "Nothing to compare".into(),
        0 => "No change".into(),
        _ => format!("{worse} worse, {better} better"),
    };
    let methods = counted(compared as u64, "method");
    page.heading(&title, &format!("{methods} compared by the {noun} of a mean call"));
    page.blank();
    let headings = ["old", "new", "change", "interval", "timed", "share of CPU", "method"];
    let mut table = Table::new(&headings, &["timed", "share of CPU"]);
    let shown = &diff.methods[..diff.methods.len().min((worse + better).saturating_add(top))];
    for comparison in shown {
        let is_overloaded = shown.iter().filter(|it| it.method == comparison.method).count() > 1;
        let parameters =
            if is_overloaded { parameters(&comparison.descriptor) } else { String::new() };
        table.push(row(
            comparison,
            format!("{}{parameters}", page.name(&comparison.method)),
            metric,
        ));
    }
    if !shown.is_empty() {
        page.table(&table);
    }
    if !diff.shifts.is_empty() {
        page.heading("Shares of the CPU time that moved", "from the samples, callees included");
        let mut table = Table::new(&["old", "new", "method"], &[]);
        for shift in diff.shifts.iter().take(MAX_SHIFTS) {
            table.push(Row::new(
                vec![percent(shift.old_share), percent(shift.new_share)],
                page.name(&shift.method),
            ));
        }
        page.table(&table);
    }
    page.blank();
    let is_undertimed = |it: &&Comparison| {
        it.verdict == Verdict::TooFewCalls && was_seen(&it.old) && was_seen(&it.new)
    };
    if diff.methods.iter().filter(is_undertimed).count() > compared {
        let advice = "Most methods were timed too seldom. Record for longer, or name those that \
                      matter with record --method.";
        page.say("", Tone::Plain, advice);
    }
    if let Some(share) = diff.preempted_share.filter(|_| metric != Metric::Alloc) {
        let warning = format!(
            "The host was short of CPU: calls waited for one for {} of their time. The intervals are \
             wider for that, and a calmer host would show smaller changes.",
            percent(share)
        );
        page.say("", Tone::Plain, &warning);
    }
    let preemption = match metric {
        Metric::Wall | Metric::OffCpu => " Time spent waiting for a CPU is left out.",
        _ => "",
    };
    let method = format!(
        "The intervals hold together at {:.0}%, and allow for {} of drift between runs \
         (--drift).{preemption}",
        diff.confidence * 100.0,
        percent(diff.drift)
    );
    page.say("", Tone::Faint, &method);
}

fn was_seen(method: &Estimate) -> bool {
    method.invocations > 0 || method.share > 0.0
}

fn row(comparison: &Comparison, name: String, metric: Metric) -> Row {
    let Comparison { old, new, interval, .. } = comparison;
    let mean = |it: &Estimate| if it.invocations > 0 { metric.show(it.mean) } else { "-".into() };
    let (tone, remark) = match comparison.verdict {
        Verdict::Worse => (Tone::Bad, "(worse)"),
        Verdict::Better => (Tone::Good, "(better)"),
        Verdict::Unchanged => (Tone::Plain, ""),
        Verdict::CompiledDifferently => (Tone::Faint, "(compiled differently)"),
        Verdict::Unresolved => (Tone::Faint, "(too short to resolve)"),
        Verdict::TooFewCalls if !was_seen(old) => (Tone::Faint, "(new)"),
        Verdict::TooFewCalls if !was_seen(new) => (Tone::Faint, "(gone)"),
        Verdict::TooFewCalls => (Tone::Faint, "(too few calls)"),
    };
    let cells = vec![
        mean(old),
        mean(new),
        interval.and(comparison.change).map(change).unwrap_or_default(),
        interval.map(|it| format!("{} to {}", change(it.low), change(it.high))).unwrap_or_default(),
        format!("{} → {}", old.invocations, new.invocations),
        format!("{} → {}", percent(old.share), percent(new.share)),
    ];
    Row { tone, remark: remark.into(), ..Row::new(cells, name) }
}
