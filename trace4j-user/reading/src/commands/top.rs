//! One picture of the last seconds: the hot methods, and the slow calls as they end.

use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use rustc_hash::FxHashMap;

use crate::analysis::report::{MethodRow, Report};
use crate::analysis::slow::{Length, Slow, endpoints, slow_calls, threshold_ns};
use crate::analysis::{Filter, Metric, View, ratio, short_name};
use crate::commands::input::OwnChoice;
use crate::commands::page::{Page, Row, Table, Tone, counted};
use crate::commands::{explain, report, slow};
use crate::recording::{Method, MethodId, SlowExit, Trace};
use crate::text::{duration, percent, short_class};

/// What 80 columns leave for a method's name.
const NAME_COLUMNS: usize = 36;

/// Those with the most slow time are counted in the heading.
const ENDPOINTS_NAMED: usize = 3;

/// A row, by what stays the same from one frame to the next.
#[derive(Clone, PartialEq)]
pub enum Item {
    Method(Method),
    SlowCall { tid: u32, start_ns: u64 },
}

pub struct Frame {
    view: View,
    report: Report,
    jvm_count: usize,
    warning: Option<String>,
    /// Indexes of the report's methods, each with the share of the CPU time that it is charged.
    hot: Vec<(usize, f64)>,
}

impl Frame {
    /// Of one JVM, or of all where that one has left the files.
    pub fn new(
        files: &[PathBuf],
        jvm_count: usize,
        pid: Option<u32>,
        own: &OwnChoice,
    ) -> Result<Self> {
        let trace = Trace::open(files)?;
        let pid = pid.filter(|pid| trace.jvms.iter().any(|jvm| jvm.pid == *pid));
        let jvms = Vec::from_iter(pid.map(|pid| pid.to_string()));
        let mut view = View::new(trace, Filter { jvms, ..Filter::default() })?;
        // The named code may not have run yet, and until then the guess stands.
        let warning = own.apply(&mut view.trace).err().map(|error| format!("{error:#}"));
        let report = Report::new(&view, Metric::Wall)?;
        let mut shares: FxHashMap<MethodId, f64> = FxHashMap::default();
        for line in &report.lines {
            *shares.entry(line.id).or_default() += line.share;
        }
        let charged = |(index, row): (usize, &MethodRow)| {
            Some((index, shares.get(&row.id).copied().or(row.coverage.map(|_| 0.0))?))
        };
        let mut hot = Vec::from_iter(report.methods.iter().enumerate().filter_map(charged));
        let is_named = |index: usize| report.methods[index].coverage.is_some();
        hot.sort_by(|a, b| is_named(b.0).cmp(&is_named(a.0)).then(b.1.total_cmp(&a.1)));
        Ok(Self { view, report, jvm_count, warning, hot })
    }

    /// The JVM after this one, and after the last all of them.
    pub fn pid_after(&self, pid: Option<u32>) -> Option<u32> {
        self.view.trace.jvms.iter().map(|jvm| jvm.pid).filter(|it| Some(*it) > pid).min()
    }

    /// The newest first.
    fn slow_calls(&self) -> Vec<Slow<'_>> {
        let mut calls = Vec::from_iter(slow_calls(&self.view));
        calls.sort_by_key(|slow| std::cmp::Reverse(slow.call.end_ns));
        calls
    }

    pub fn method_count(&self) -> usize {
        self.hot.len()
    }

    pub fn slow_call_count(&self) -> usize {
        self.view.trace.slow_calls.len()
    }

    fn method_item(&self, id: MethodId) -> Item {
        Item::Method(self.view.trace.method(id).clone())
    }

    fn slow_item(&self, slow: &Slow<'_>) -> Item {
        let tid = self.view.trace.thread(slow.call.thread).tid;
        Item::SlowCall { tid, start_ns: slow.call.start_ns }
    }

    /// Writes at most so many methods and slow calls, and returns those that it wrote.
    pub fn write(&self, page: &mut Page, most: [usize; 2], chosen: Option<&Item>) -> Vec<Item> {
        self.write_summary(page);
        let mut items = Vec::new();
        let mut list = |item: Item| {
            items.push(item);
            if items.last() == chosen { Tone::Chosen } else { Tone::Plain }
        };
        self.write_methods(page, most[0], &mut list);
        self.write_slow_calls(page, most[1], &mut list);
        items
    }

    fn write_summary(&self, page: &mut Page) {
        let report = &self.report;
        let title = match &report.jvms[..] {
            [one] => format!("{} ({})", short_class(&one.jvm.main_class), one.jvm.pid),
            _ => counted(self.jvm_count as u64, "JVM"),
        };
        let overhead = report.whole_overhead.as_ref().map(|whole| match &whole.after_start_up {
            Some(later) => format!(", {} overhead", percent(later.share)),
            None => ", starting".into(),
        });
        let about = format!(
            "the last {} until {}{}",
            duration(report.duration_ns as f64),
            self.clock(self.view.end_ns()).strftime("%T %Z"),
            overhead.unwrap_or_default()
        );
        page.heading(&title, &about);
        match &self.warning {
            Some(warning) => page.say("", Tone::Bad, warning),
            None => page.say("", Tone::Plain, &report::time_split(&report.cpu)),
        }
    }

    fn clock(&self, time_ns: u64) -> jiff::ZonedDateTime {
        let trace = &self.view.trace;
        let unix_ns = trace.start_unix_ns + time_ns.saturating_sub(trace.start_ns);
        Timestamp::from_nanosecond(unix_ns.into())
            .unwrap_or_default()
            .to_zoned_datetime(TimeZone::system())
    }

    fn write_methods(&self, page: &mut Page, most: usize, list: &mut impl FnMut(Item) -> Tone) {
        page.heading(
            "Hot methods",
            "by CPU time, library calls included; p50 and p99 are wall time",
        );
        let headings = ["CPU", "with callees", "calls/s", "p50", "p99", "method"];
        let mut table = Table::new(&headings, &["with callees", "calls/s"]);
        let (shown, others) = self.hot.split_at(most.min(self.hot.len()));
        for &(index, share) in shown {
            let row = &self.report.methods[index];
            let calls = &row.figures.calls;
            let seconds = ratio(self.report.duration_ns as f64, 1e9);
            let rate = (calls.invocations > 0).then(|| calls.count().rate_cell(seconds));
            let each = calls.summary.map(|all| Metric::Wall.show_calls(&all, &calls.bounds));
            let [_, p50, p99] = each.unwrap_or_default();
            let mut figures = vec![percent(share), percent(row.figures.total_share)];
            figures.extend([rate, p50, p99].map(|cell| cell.unwrap_or("-".into())));
            let remark = if row.inlined_share >= 0.5 { "(inlined)".into() } else { String::new() };
            let tone = list(self.method_item(row.id));
            table.push(Row { tone, remark, ..Row::new(figures, fitted(short_name(&row.method))) });
        }
        if !others.is_empty() {
            let share = percent(others.iter().map(|(_, share)| share).sum());
            table.push(Row::other(vec![share], others.len(), "other method"));
        }
        match shown.is_empty() {
            true => page.say("  ", Tone::Plain, "No Java code has been seen to run."),
            false => page.table(&table),
        }
    }

    fn write_slow_calls(&self, page: &mut Page, most: usize, list: &mut impl FnMut(Item) -> Tone) {
        let (trace, calls) = (&self.view.trace, self.slow_calls());
        let threshold = duration(threshold_ns(&self.view) as f64);
        let endpoints = endpoints(trace, &calls);
        let named = endpoints.iter().filter_map(|it| Some((it.calls, it.endpoint.as_ref()?)));
        let named = named.take(ENDPOINTS_NAMED).map(|(calls, name)| format!(", {calls} of {name}"));
        let named = String::from_iter(named);
        page.heading("Slow calls", &format!("{} took {threshold} or more{named}", calls.len()));
        let mut table =
            Table::new(&["ended", "length", "pid", "thread", "cause"], &["thread", "pid"]);
        let (shown, others) = calls.split_at(most.min(calls.len()));
        for slow in shown {
            let (call, thread) = (slow.call, trace.thread(slow.call.thread));
            let ended = match call.exit {
                SlowExit::Unfinished => "not yet".into(),
                _ => self.clock(call.end_ns).strftime("%T%.3f").to_string(),
            };
            let pid = (self.report.jvms.len() > 1).then(|| trace.jvm(thread.jvm).pid.to_string());
            let length = Length::of(call).in_words();
            let figures = vec![ended, length, pid.unwrap_or_default(), thread.name.clone()];
            let tone = list(self.slow_item(slow));
            table.push(Row { tone, ..slow::call_row(figures, trace, slow) });
        }
        if !others.is_empty() {
            table.push(Row::other(Vec::new(), others.len(), "earlier call"));
        }
        if !shown.is_empty() {
            page.table(&table);
        }
    }

    /// What `explain` says of a method, or `slow --call` of a call.
    pub fn write_details(&self, page: &mut Page, item: &Item) {
        let view = &self.view;
        if let Some(slow) = self.slow_calls().iter().find(|slow| self.slow_item(slow) == *item) {
            slow::write_call(page, view, &slow.row(&view.trace));
        }
        if let Some(row) = self.report.methods.iter().find(|it| self.method_item(it.id) == *item) {
            if row.figures.calls.invocations == 0 {
                page.heading(&row.method, "");
                page.say("", Tone::Plain, "No call was timed, so this is from the samples alone.");
            } else if let Err(error) = explain::write(page, view, &[row.id], Metric::Wall, None) {
                page.say("", Tone::Bad, &format!("{error:#}"));
            }
            let lines = self.report.lines.iter().filter(|line| line.id == row.id);
            report::write_lines(page, &Vec::from_iter(lines));
        }
    }
}

/// A long name loses the start of its class, since its end tells it from the others.
fn fitted(name: &str) -> String {
    match name
        .char_indices()
        .rev()
        .nth(NAME_COLUMNS - 2)
        .filter(|_| name.chars().count() > NAME_COLUMNS)
    {
        Some((start, _)) => format!("…{}", &name[start..]),
        None => name.into(),
    }
}
