//! `trace4j jit`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;

use super::input::{Filters, MetricChoice};
use super::page::{Page, Row, Table, Tone, print_json};
use super::report::time_split;
use crate::analysis::jit::{History, Inlining, Listing, Overview};
use crate::analysis::{Metric, chain, ratio};
use crate::recording::{COMPILATIONS_UNREAD, EXTENSION, Tier};
use crate::text::{bytes, duration, percent};

#[derive(clap::Args)]
#[command(override_usage = "trace4j jit [OPTIONS] <FILE>... [METHOD]")]
pub struct Args {
    /// Recordings or folders of them, and then a method; without one, an overview
    #[arg(required = true, value_name = "FILE")]
    words: Vec<PathBuf>,

    #[command(flatten)]
    metric: MetricChoice,

    /// How many methods to list; --json has all
    #[arg(long, value_name = "N", default_value_t = 15)]
    top: usize,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    filters: Filters,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let is_file = |word: &Path| word.exists() || word.extension().is_some_and(|it| it == EXTENSION);
    let (files, method) = match &args.words[..] {
        [files @ .., last] if !files.is_empty() && !is_file(last) => {
            (files, Some(last.to_string_lossy()))
        }
        files => (files, None),
    };
    let view = args.filters.load_with_method(files, method.as_deref())?;
    let metric = args.metric.resolve(&view)?;
    let mut page = Page::for_stdout();
    match method.map(|method| History::new(&view, &method, metric)).transpose()? {
        Some(found) if args.json => print_json(&found)?,
        Some(found) => history(&mut page, &found, metric, args.top),
        None if args.json => print_json(&Overview::new(&view))?,
        None => overview(&mut page, &Overview::new(&view), args.top),
    }
    if let unread @ 1.. = view.lost(COMPILATIONS_UNREAD) {
        let words = format!("Lost from these counts: {unread} {COMPILATIONS_UNREAD}.");
        if args.json { eprintln!("trace4j: {words}") } else { page.say("", Tone::Plain, &words) }
    }
    page.print()?;
    Ok(ExitCode::SUCCESS)
}

fn share(share: f64) -> String {
    if share > 0.0 { percent(share) } else { String::new() }
}

fn nonzero(count: usize) -> String {
    if count > 0 { count.to_string() } else { String::new() }
}

fn overview(page: &mut Page, overview: &Overview, top: usize) {
    page.heading("Tiers", &time_split(&overview.cpu));
    let mut table = Table::new(&["time", "compilations", "while recording", "code", "tier"], &[]);
    for tier in overview.tiers.iter().filter(|tier| tier.share > 0.0 || tier.compilations > 0) {
        let size = if tier.size_bytes > 0 { bytes(tier.size_bytes as f64) } else { String::new() };
        let cells =
            vec![percent(tier.share), nonzero(tier.compilations), nonzero(tier.installed), size];
        table.push(Row::new(cells, tier.tier.name()));
    }
    page.table(&table);
    page.heading(
        "Hottest code",
        "each method with what was inlined into it; name one to see its instructions",
    );
    let headings =
        ["time", "interpreted", "c1", "c2", "native", "compilations", "code", "inlines", "method"];
    let mut table = Table::new(&headings, &["native", "inlines", "code", "compilations"]);
    for method in overview.methods.iter().take(top).filter(|method| method.share > 0.0) {
        let mut cells = vec![percent(method.share)];
        cells.extend(method.tier_shares.map(share));
        cells.push(nonzero(method.compilations));
        cells.push(method.size_bytes.map(|size| bytes(size.into())).unwrap_or_default());
        cells.push(nonzero(method.inlined_methods.unwrap_or(0)));
        table.push(Row::new(cells, page.name(&method.method)));
    }
    page.table(&table);
    let mut unstable: Vec<_> =
        overview.methods.iter().filter(|it| it.recompilations >= 2).collect();
    unstable.sort_by_key(|method| std::cmp::Reverse(method.recompilations));
    if !unstable.is_empty() {
        page.heading("Compiled again and again by C2", "as happens after a deoptimisation");
        let mut table = Table::new(&["times", "time", "method"], &[]);
        for method in unstable.iter().take(top.min(5)) {
            let cells = vec![(method.recompilations + 1).to_string(), share(method.share)];
            table.push(Row::new(cells, page.name(&method.method)));
        }
        page.table(&table);
    }
}

fn history(page: &mut Page, history: &History, metric: Metric, top: usize) {
    let title = history.subject.signature();
    page.heading(
        &title,
        &format!("{} of the CPU time, callees included", percent(history.total_share)),
    );
    if let [first, rest @ ..] = &history.subject.also_matched[..] {
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        page.say(
            "",
            Tone::Faint,
            &format!("The name also matches {first}{more}; this one takes most time."),
        );
    }
    versions(page, history, metric);
    inlinings(page, "Inlined into", &history.inlined_into, top);
    inlinings(page, "Inlines", &history.inlined, top);
    history.listings.iter().for_each(|found| listing(page, found));
    if history.listings.is_empty() {
        page.blank();
        let words = "No instructions to show: only code that was sampled often is kept.";
        page.say("", Tone::Plain, words);
    }
}

fn versions(page: &mut Page, history: &History, metric: Metric) {
    page.heading(
        "Versions",
        &format!("with the {} cost of a call in each", history.subject.metric),
    );
    if history.versions.is_empty() {
        return page.say("  ", Tone::Plain, "It was not seen with code of its own.");
    }
    let many_jvms = history.versions.windows(2).any(|pair| pair[0].pid != pair[1].pid);
    let headings = [
        "pid",
        "id",
        "installed",
        "code",
        "inlines",
        "time in it",
        "timed",
        "mean",
        "p50",
        "p99",
        "tier",
    ];
    let mut table = Table::new(&headings, &[]);
    for version in &history.versions {
        let installed = match version.installed_ns {
            Some(since_ns) => duration(since_ns as f64),
            None if version.tier == Tier::Interpreted => String::new(),
            None => "unseen".into(),
        };
        let mut cells = vec![
            if many_jvms { version.pid.to_string() } else { String::new() },
            nonzero(version.compile_id as usize),
            installed,
            version.size_bytes.map(|size| bytes(size.into())).unwrap_or_default(),
            nonzero(version.inlined_methods),
            share(version.share),
            nonzero(version.invocations as usize),
        ];
        let cost = version.cost.iter().flat_map(|cost| metric.show_calls(cost, &version.bounds));
        cells.extend(cost.map(|figure| figure.unwrap_or("-".into())));
        let remark = if version.osr { "(entered from a running loop)" } else { "" };
        table.push(Row { remark: remark.into(), ..Row::new(cells, version.tier.name()) });
    }
    page.table(&table);
}

fn inlinings(page: &mut Page, title: &str, inlinings: &[Inlining], top: usize) {
    if inlinings.is_empty() {
        return;
    }
    let some = format!("{top} of {}", inlinings.len());
    page.heading(title, if inlinings.len() > top { &some } else { "" });
    let mut table = Table::new(&["time", "method"], &[]);
    for inlining in inlinings.iter().take(top) {
        let latest = &inlining.compile_ids[inlining.compile_ids.len().saturating_sub(4)..];
        let ids: Vec<_> = latest.iter().map(u32::to_string).collect();
        let remark =
            if ids.is_empty() { String::new() } else { format!("(in {})", ids.join(", ")) };
        table.push(Row {
            remark,
            ..Row::new(vec![share(inlining.share)], page.name(&inlining.method))
        });
    }
    page.table(&table);
}

fn listing(page: &mut Page, listing: &Listing) {
    let owner = listing.method.as_deref().map_or("", |method| page.name(method));
    let about = format!(
        "{} code {} of {owner}, {} samples; a sample lands on or just after a slow instruction",
        listing.tier.map_or("compiled", Tier::name),
        listing.compile_id,
        listing.samples
    );
    page.heading("Hot instructions", &about);
    let all = listing.regions.iter().flatten();
    let width = all.map(|instruction| instruction.text.len()).max().unwrap_or(0).min(44);
    let mut table =
        Table::new(&["samples", "offset", &format!("{:width$}  source", "instruction")], &[]);
    for (index, region) in listing.regions.iter().enumerate() {
        if index > 0 {
            table
                .push(Row { tone: Tone::Faint, ..Row::new(vec![String::new(), "…".into()], "") });
        }
        let mut previous = None;
        for instruction in region {
            let own = ratio(instruction.samples as f64, listing.samples as f64);
            let is_new = previous.replace(&instruction.source) != Some(&instruction.source);
            let nearest = &instruction.source[instruction.source.len().saturating_sub(2)..];
            let source = if is_new { chain(nearest) } else { String::new() };
            let cells = vec![share(own), format!("+{:#x}", instruction.offset_bytes)];
            let tone = if own >= 0.05 { Tone::Strong } else { Tone::Plain };
            table.push(Row {
                tone,
                ..Row::new(cells, format!("{:width$}  {source}", instruction.text))
            });
        }
    }
    page.table(&table);
    if listing.coarse_sources {
        let words = "This code is older than the trace, so a line and its inlined method may be \
                     those of the next call or loop end. -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints makes them exact.";
        page.say("  ", Tone::Faint, words);
    }
}
