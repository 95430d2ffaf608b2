//! `trace4j fleet report`

use std::collections::{BTreeMap, BTreeSet};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use serde::Serialize;
use trace4j_reading::commands::page::{Page, Row, Table, Tone, print_json};

use super::connection::Connection;
use super::{print_line, slow};
use crate::analysis::Count;
use crate::fleet::{self, Dimension, Group, Keys, MIN_HOSTS_COMPARED, Query, Rank, SlowCalls};
use crate::recording::RESOLUTION_NS;
use crate::text;

const MINUTE_SECONDS: u32 = 60;
const MAX_PERIODS: u32 = 5000;

/// The tables hold no intervals for durations, so the number of timed calls has to decide.
const MIN_TIMED_FOR_MIDDLE: u64 = 20;
const MIN_TIMED_FOR_P99: u64 = 400;

#[derive(clap::Args)]
pub struct Report {
    /// What a line stands for
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "service,method")]
    by: Vec<Dimension>,
    /// This long ago, or a time in UTC like 2026-01-31T14:00
    #[arg(long, value_name = "TIME", value_parser = parse_time, default_value = "1h")]
    since: u32,
    /// Likewise [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<u32>,
    /// The length of a period of --by time, in whole minutes
    #[arg(long, value_name = "DURATION", value_parser = parse_step, default_value = "10m")]
    step: u32,
    /// Only this service (each of these four is repeatable, and takes * wildcards)
    #[arg(long, value_name = "NAME")]
    service: Vec<String>,
    /// Only the JVMs of this user, which unlike its service a JVM cannot choose
    #[arg(long, value_name = "NAME")]
    jvm_user: Vec<String>,
    /// Only this host
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    /// Only this method, with its package: java.util.TreeMap.put
    #[arg(long, value_name = "NAME")]
    method: Vec<String>,
    /// What comes first
    #[arg(long, default_value = "self")]
    sort: Rank,
    /// The most lines to show, or to show for each period
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    top: u32,
    /// A host is an outlier from this many times the median host's p50 or p99
    #[arg(long, value_name = "RATIO", value_parser = parse_ratio, default_value = "1.5")]
    outlier_ratio: f64,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the queries instead of running them
    #[arg(long, conflicts_with = "json")]
    sql: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Serialize)]
struct Answer {
    #[serde(flatten)]
    report: fleet::Report,
    whole_overhead: Option<f64>,
    slow_calls: Option<SlowCalls>,
}

impl Report {
    pub fn run(self) -> Result<()> {
        let client = self.connection.one()?;
        let end = self.until.unwrap_or_else(now_seconds);
        ensure!(self.since < end, "--since must be before --until, and before now");
        let by: Vec<_> = self.by.into_iter().collect::<BTreeSet<_>>().into_iter().collect();
        ensure!(
            !by.contains(&Dimension::Time) || (end - self.since) / self.step <= MAX_PERIODS,
            "that is over {MAX_PERIODS} periods: choose a longer --step"
        );
        let query = Query {
            database: client.database().clone(),
            by,
            since: self.since - self.since % MINUTE_SECONDS,
            until: self.until.map(|until| until.next_multiple_of(MINUTE_SECONDS)),
            step_seconds: self.step,
            services: self.service,
            users: self.jvm_user,
            hosts: self.host,
            methods: self.method,
            rank: self.sort,
            limit: self.top,
            outlier_ratio: self.outlier_ratio,
        };
        if self.sql {
            return print_line(&query.script());
        }
        let report = fleet::Report::fetch(&client, &query)?;
        let whole_overhead = fleet::whole_overhead(&client, &query)?;
        let answer =
            Answer { report, whole_overhead, slow_calls: SlowCalls::fetch(&client, &query)? };
        if self.json { print_json(&answer) } else { print(&answer, &query) }
    }
}

fn print(Answer { report, whole_overhead, slow_calls }: &Answer, query: &Query) -> Result<()> {
    let mut page = Page::for_stdout();
    let span = format!("from {} to {}", report.since, report.until.as_deref().unwrap_or("now"));
    if report.groups.is_empty() && slow_calls.as_ref().is_none_or(|slow| slow.causes.is_empty()) {
        let words = format!("Nothing matches {span}. Names must be whole, or have * wildcards.");
        page.say("", Tone::Plain, &words);
        return page.print();
    }
    let coverage = &report.coverage;
    page.heading("Fleet", &span);
    if let Some(overhead) = coverage.overhead {
        let (hosts, services) = (coverage.hosts, coverage.services);
        let (overhead, lost) = (text::percent(overhead), text::count(coverage.lost));
        let whole = whole_overhead.map(|share| format!(" and {} in all", text::percent(share)));
        let whole = whole.unwrap_or_default();
        let words = format!(
            "hosts {hosts}, services {services}, overhead in probes {overhead}{whole}, lost or dropped {lost}"
        );
        page.say("", Tone::Plain, &words);
    }
    if !report.groups.is_empty() {
        write_methods(&mut page, report, query);
    }
    slow::write(&mut page, slow_calls.as_ref(), query);
    page.print()
}

fn write_methods(page: &mut Page, report: &fleet::Report, query: &Query) {
    page.blank();
    page.table(&groups(report, query, page));
    let mut calls = report.groups.iter().filter_map(|group| group.calls.as_ref());
    if calls.any(|calls| calls.calls_interval.is_none()) {
        let words = "A count marked ~ has an unknown error: it was shipped by an older trace4j, or \
                     before `trace4j fleet init` upgraded the tables.";
        page.say("  ", Tone::Faint, words);
    }

    page.heading("Outliers", "(hosts on which a method is slower than on the rest of its service)");
    if report.outliers.is_empty() {
        let words =
            format!("None, among methods well timed on {MIN_HOSTS_COMPARED} or more hosts.");
        page.say("  ", Tone::Plain, &words);
    } else {
        page.table(&outliers(report, page));
    }
}

type Column<'a> = (&'a str, &'a dyn Fn(&Group) -> Option<String>);

fn groups(report: &fleet::Report, query: &Query, page: &Page) -> Table {
    let if_any = |count: u64| (count > 0).then(|| text::count(count as f64));
    let counts_hosts = !query.by.contains(&Dimension::Host);
    let columns: [Column<'_>; 18] = [
        ("time", &|group| group.keys.time.clone()),
        ("service", &|group| group.keys.service.clone()),
        ("user", &|group| group.keys.user.clone()),
        ("host", &|group| group.keys.host.clone()),
        ("container", &|group| group.keys.container.clone()),
        ("jdk", &|group| group.keys.jdk.clone()),
        ("hosts", &|group| counts_hosts.then(|| group.hosts.to_string())),
        ("self", &|group| Some(text::duration(group.self_cpu_ns as f64))),
        ("total", &|group| Some(text::duration(group.total_cpu_ns? as f64))),
        ("timed", &|group| if_any(group.timed)),
        ("slowed", &|group| if_any(group.slowed)),
        ("unfinished", &|group| if_any(group.unfinished)),
        ("calls", &calls),
        ("mean", &|group| Some(borne(group, group.calls.as_ref()?.mean_ns, MIN_TIMED_FOR_MIDDLE))),
        ("p50", &|group| Some(borne(group, group.calls.as_ref()?.p50_ns, MIN_TIMED_FOR_MIDDLE))),
        ("p99", &|group| Some(borne(group, group.calls.as_ref()?.p99_ns, MIN_TIMED_FOR_P99))),
        ("max", &|group| Some(latency(group.calls.as_ref()?.max_ns))),
        ("alloc", &|group| Some(text::bytes(group.calls.as_ref()?.mean_alloc_bytes?))),
    ];
    let mut headings: Vec<_> = columns.iter().map(|(heading, _)| *heading).collect();
    headings.push(if query.by.contains(&Dimension::Method) { "method" } else { "" });
    let mut table = Table::new(&headings, &["alloc", "max", "mean", "hosts", "total"]);

    let mut overloads = BTreeMap::<_, BTreeSet<_>>::new();
    for Group { keys, .. } in &report.groups {
        overloads.entry(&keys.method).or_default().insert(&keys.descriptor);
    }
    for group in &report.groups {
        let Keys { method, descriptor, .. } = &group.keys;
        let cells = columns.iter().map(|(_, cell)| cell(group).unwrap_or_default()).collect();
        let remark = descriptor.clone().filter(|_| overloads[method].len() > 1).unwrap_or_default();
        let name = page.name(method.as_deref().unwrap_or_default());
        table.push(Row { remark, ..Row::new(cells, name) });
    }
    table
}

fn calls(group: &Group) -> Option<String> {
    let calls = group.calls.as_ref()?;
    Some(match calls.calls_interval {
        Some(interval) => Count { estimate: calls.calls, interval, is_lower_bound: false }.cell(),
        None => format!("~{}", text::count(calls.calls)),
    })
}

/// A duration, if enough calls were timed to bear it, or all were.
fn borne(group: &Group, ns: f64, min_timed: u64) -> String {
    let interval = group.calls.as_ref().and_then(|calls| calls.calls_interval);
    let is_exact = interval.is_some_and(|interval| interval.high.round() <= group.timed as f64);
    if is_exact || group.timed >= min_timed { latency(ns) } else { "-".into() }
}

fn outliers(report: &fleet::Report, page: &Page) -> Table {
    let headings =
        ["service", "host", "in", "here", "median host", "ratio", "timed", "hosts", "method"];
    let mut table = Table::new(&headings, &["hosts", "timed"]);
    for outlier in &report.outliers {
        let cells = vec![
            outlier.service.clone(),
            outlier.host.clone(),
            outlier.statistic.clone(),
            latency(outlier.value_ns),
            latency(outlier.typical_ns),
            format!("{:.1}×", outlier.value_ns / outlier.typical_ns.max(RESOLUTION_NS as f64)),
            text::count(outlier.timed),
            outlier.hosts.to_string(),
        ];
        table.push(Row::new(cells, page.name(&outlier.method)));
    }
    table
}

fn latency(ns: f64) -> String {
    if ns < RESOLUTION_NS as f64 { "<1 µs".into() } else { text::duration(ns) }
}

fn now_seconds() -> u32 {
    UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() as u32)
}

/// To seconds since 1970.
fn parse_time(text: &str) -> Result<u32, String> {
    let text = text.trim();
    let ago = text::parse_duration(text.trim_end_matches(" ago")).ok();
    let ago = ago.and_then(|ago| SystemTime::now().checked_sub(ago));
    let complete = |rest| humantime::parse_rfc3339_weak(&format!("{text}{rest}")).ok();
    let time = ago.or_else(|| ["", ":00", "T00:00:00"].into_iter().find_map(complete));
    let seconds = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let seconds = seconds.and_then(|since| u32::try_from(since.as_secs()).ok());
    seconds.filter(|seconds| seconds.checked_add(MINUTE_SECONDS).is_some()).ok_or_else(|| {
        "write how long ago, like 30m or 7d, or a time in UTC, like 2026-01-31T14:00".into()
    })
}

fn parse_step(text: &str) -> Result<u32, String> {
    let seconds = u32::try_from(text::parse_duration(text)?.as_secs()).ok();
    let seconds = seconds.filter(|seconds| *seconds > 0 && seconds % MINUTE_SECONDS == 0);
    seconds.ok_or_else(|| "write whole minutes, like 1m, 15m or 1d".into())
}

fn parse_ratio(text: &str) -> Result<f64, String> {
    let ratio = text.trim().parse().ok().filter(|ratio| (1.0..=1e6).contains(ratio));
    ratio.ok_or_else(|| "write a number from 1 up, like 1.5".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_utc_or_refused() {
        for text in
            ["2026-01-01", "2026-01-01T00:00", "2026-01-01 00:00:00", "2026-01-01T00:00:00Z"]
        {
            assert_eq!(parse_time(text), Ok(1_767_225_600), "{text}");
        }
        for text in ["01/02/2026", "2026-01-01T00:00:00+02:00", "90", "9999-01-01"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
        assert!(parse_time("2h ago").unwrap().abs_diff(now_seconds() - 7200) < 60);
    }
}
