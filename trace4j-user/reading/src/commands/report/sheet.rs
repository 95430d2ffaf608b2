//! The report as text: its summary, findings, methods and call paths.

use super::{Order, limits, shown, write_lines};
use crate::analysis::report::{Figures, FindingKind, MethodRow, Report};
use crate::analysis::{Interval, Metric, PARTLY_INLINED_SHARE, TimeSplit, View, parameters, ratio};
use crate::commands::page::{Page, Row, Table, Tone, counted, quoted};

use crate::text::{duration, percent, short_class};

const HEADINGS: [&str; 13] = [
    "gain", "self", "total", "timed", "calls", "mean", "p50", "p99", "max", "CoV", "on CPU",
    "alloc", "method",
];
const EXPENDABLE: &[&str] = &["on CPU", "max", "alloc", "mean", "calls", "gain"];

pub(super) struct Sheet<'a> {
    pub page: Page,
    pub view: &'a View,
    pub report: &'a Report,
    pub metric: Metric,
    /// All that tracing cost and lost is shown, even where none of it matters.
    pub has_whole_account: bool,
}

impl Sheet<'_> {
    pub(super) fn write(mut self, file: &str, top: Option<usize>, order: Order) -> Page {
        let rows = shown(self.view, self.report, top);
        self.summary();
        let has_slow_calls = crate::commands::slow::write_lead(&mut self.page, self.view, file);
        if self.report.methods.is_empty() && !has_slow_calls {
            self.page.blank();
            let advice = "No Java method was sampled or timed. An idle JVM gives no samples: name a \
                          method with record --method to time it even while it waits.";
            self.page.say("", Tone::Plain, advice);
        } else if !self.report.methods.is_empty() {
            if !has_slow_calls || !self.report.findings.is_empty() {
                self.findings(file);
            }
            if matches!(self.metric, Metric::Wall | Metric::Cpu) {
                write_lines(&mut self.page, &Vec::from_iter(&self.report.lines));
            }
            self.methods(&rows, order);
            self.paths(&rows);
        }
        limits::write(&mut self.page, self.report, &rows, self.has_whole_account);
        self.page
    }

    pub(super) fn summary(&mut self) {
        let report = self.report;
        let length = duration(report.duration_ns as f64);
        let (title, about) = match &report.jvms[..] {
            [one] => {
                let (host, jvm) = (&one.host, &one.jvm);
                let about =
                    format!("pid {} on {host}, JDK {}, {}", jvm.pid, jvm.jdk, jvm.collector);
                (jvm.main_class.clone(), about)
            }
            many => {
                let named = many
                    .iter()
                    .take(4)
                    .map(|it| format!("{} {}", it.jvm.pid, short_class(&it.jvm.main_class)));
                let more = (many.len() > 4).then(|| "…".to_string());
                (format!("{} JVMs", many.len()), named.chain(more).collect::<Vec<_>>().join(", "))
            }
        };
        self.page.heading(&title, about.trim_end_matches([',', ' ']));
        let pauses = match report.gc_pauses {
            0 => String::new(),
            pauses => format!(
                ", {} ({})",
                counted(pauses as u64, "GC pause"),
                duration(report.gc_pause_ns)
            ),
        };
        let (samples, calls) =
            (counted(report.samples, "sample"), counted(report.invocations, "timed call"));
        let counts = format!("{length}, {samples}, {calls}{pauses}");
        self.page.say("", Tone::Plain, &counts);
        if report.samples > 0 {
            self.page.say("", Tone::Plain, &time_split(&report.cpu));
        }
        if let Some(warning) = limits::unmounted(report) {
            self.page.say("", Tone::Bad, &warning);
        }
    }

    fn findings(&mut self, file: &str) {
        self.page.heading("Findings", "");
        if self.report.findings.is_empty() {
            let words = "Nothing stands out: no method is hot, varies widely, grows or waits.";
            self.page.say("  ", Tone::Plain, words);
        }
        for (index, finding) in self.report.findings.iter().enumerate() {
            self.page.say(&format!("  {}. ", index + 1), Tone::Strong, &finding.headline);
            self.page.say("     ", Tone::Plain, &finding.evidence);
            let command = match finding.kind {
                FindingKind::Hot | FindingKind::Interpreted => "jit",
                _ => "explain",
            };
            let metric = match self.metric {
                _ if command == "jit" => String::new(),
                Metric::Wall => String::new(),
                other => format!(" --metric {}", quoted(other.name(&self.view.trace))),
            };
            if let Some(method) =
                finding.method.as_ref().filter(|_| finding.kind != FindingKind::Hot)
            {
                let next =
                    format!("trace4j {command} {file} {}{metric}", quoted(self.page.name(method)));
                self.page.say("     ", Tone::Faint, &next);
            }
        }
    }

    fn cells(&self, gain: String, figures: &Figures) -> Vec<String> {
        let share = |share: f64| if share > 0.0 { percent(share) } else { "-".into() };
        let mut cells = vec![gain, share(figures.self_share), share(figures.total_share)];
        let calls = &figures.calls;
        if calls.invocations == 0 {
            return cells;
        }
        cells.extend([calls.invocations.to_string(), calls.count().cell()]);
        let Some((wall_ns, cpu_ns)) = calls.mean_wall_ns.zip(calls.mean_cpu_ns) else {
            cells.resize(HEADINGS.len() - 1, "-".into());
            return cells;
        };
        let shown = calls.summary.map(|all| self.metric.show_calls(&all, &calls.bounds));
        let [mean, p50, p99] = shown.unwrap_or_default();
        // Calls that cannot give the mean of one metric give no other mean, and no spread.
        let has_mean = mean.is_some() || calls.summary.is_none();
        cells.extend(calls.summary.map_or_else(Default::default, |all| {
            let cov = self.metric.cov(&all, calls.invocations).filter(|_| has_mean);
            [mean, p50, p99, Some(self.metric.show(all.max)), cov]
                .map(|it| it.unwrap_or("-".into()))
        }));
        cells.push(if wall_ns < Metric::Wall.floor() || !has_mean {
            "-".into()
        } else {
            on_cpu(cpu_ns, wall_ns, calls.bounds.mean.filter(|_| self.metric == Metric::Wall))
        });
        let alloc = calls.mean_alloc_bytes.filter(|_| self.metric != Metric::Alloc);
        let shown = |mean| Metric::Alloc.show_within(mean, calls.mean_alloc_interval);
        let cell = |mean| shown(mean).filter(|_| has_mean).unwrap_or("-".into());
        cells.push(alloc.map(cell).unwrap_or_default());
        cells
    }

    /// A method's name, with its parameters if another row has the same name.
    fn label(&self, row: &MethodRow, rows: &[&MethodRow]) -> String {
        let name = self.page.name(&row.method);
        match rows.iter().find(|it| it.id != row.id && self.page.name(&it.method) == name) {
            Some(other) if other.method == row.method => {
                format!("{name}{}", parameters(&row.descriptor))
            }
            Some(_) => row.method.clone(),
            None => name.into(),
        }
    }

    fn methods(&mut self, rows: &[&MethodRow], order: Order) {
        let noun = self.metric.noun(&self.view.trace);
        let ranking = match order {
            Order::Gain => format!(
                ", by the {noun} to gain: a method's own, or what its calls cost beyond the median"
            ),
            _ => String::new(),
        };
        let measure = if self.metric == Metric::Wall { "wall time" } else { noun };
        let legend =
            format!("Self and total are shares of CPU time; mean to max, {measure} per call.");
        self.page.heading(
            "Methods",
            &format!("{} of {}{ranking}. {legend}", rows.len(), self.report.methods.len()),
        );
        let mut table = Table::new(&HEADINGS, EXPENDABLE);
        for row in rows {
            let gain = match row.gain_interval {
                _ if row.gain <= 0.0 => "-".into(),
                Some(interval) => self.metric.show_total(row.gain, interval),
                None => self.metric.format(row.gain),
            };
            let line = Row::new(self.cells(gain, &row.figures), self.label(row, rows));
            table.push(Row { remark: remark(row, self.metric), ..line });
        }
        let is_left_out = |row: &&MethodRow| rows.iter().all(|shown| shown.id != row.id);
        let others = Vec::from_iter(self.report.methods.iter().filter(is_left_out));
        if !others.is_empty() {
            let share = percent(others.iter().map(|row| row.figures.self_share).sum());
            table.push(Row::other(vec![String::new(), share], others.len(), "other method"));
        }
        self.page.table(&table);
    }

    fn paths(&mut self, rows: &[&MethodRow]) {
        let chosen: Vec<_> = rows.iter().filter(|row| !row.paths.is_empty()).collect();
        if chosen.is_empty() {
            return;
        }
        self.page.heading("Call paths", "nearest caller first; --method shows those of any method");
        let mut headings = HEADINGS;
        headings[HEADINGS.len() - 1] = "callers";
        let mut table = Table::new(&headings, EXPENDABLE);
        for row in chosen {
            table.push(Row { tone: Tone::Strong, ..Row::new(vec![], self.label(row, rows)) });
            for path in &row.paths {
                let mut text: Vec<_> =
                    path.callers.iter().rev().map(|site| format!("← {site}")).collect();
                if text.is_empty() {
                    text.push("(no Java caller)".into());
                }
                table.push(Row {
                    figures: self.cells(String::new(), &path.figures),
                    text,
                    ..Row::default()
                });
            }
            if row.path_count > row.paths.len() {
                let listed: f64 = row.paths.iter().map(|path| path.figures.self_share).sum();
                let share = percent((row.figures.self_share - listed).max(0.0));
                let count = row.path_count - row.paths.len();
                table.push(Row::other(vec![String::new(), share], count, "other path"));
            }
        }
        self.page.table(&table);
    }
}

/// Rare long waits make a mean uncertain, and so its share on the CPU too.
fn on_cpu(cpu_ns: f64, wall_ns: f64, interval: Option<Interval>) -> String {
    let of = |wall_ns: f64| 100.0 * ratio(cpu_ns, wall_ns.max(cpu_ns));
    match interval.filter(|_| !Metric::Wall.is_known(interval)) {
        Some(Interval { low, high }) => format!("{:.0}–{:.0}%", of(high), of(low)),
        None => format!("{:.0}%", of(wall_ns)),
    }
}

pub fn time_split(cpu: &TimeSplit) -> String {
    let [application, gc, jit, vm] = [cpu.application_ns, cpu.gc_ns, cpu.jit_ns, cpu.vm_ns]
        .map(|time_ns| percent(ratio(time_ns, cpu.total_ns())));
    let total = duration(cpu.total_ns());
    format!(
        "{total} of sampled CPU: application {application}, GC {gc}, JIT {jit}, rest of the VM {vm}"
    )
}

/// What a reader must know to take a row's figures rightly.
fn remark(row: &MethodRow, metric: Metric) -> String {
    let mut remarks = Vec::new();
    if metric == Metric::Wall && row.coverage.is_some() && row.off_cpu_ns >= 0.1 * row.gain {
        remarks.extend((row.gain > row.excess).then(|| "gain includes waiting".into()));
    }
    if row.inlined_share >= 0.995 {
        remarks.push("inlined".into());
    } else if row.inlined_share >= PARTLY_INLINED_SHARE {
        remarks.push(format!("{:.0}% inlined", row.inlined_share * 100.0));
    }
    if row.interpreted_share >= 0.5 && row.figures.self_share >= 0.01 {
        remarks.push(format!("{:.0}% interpreted", row.interpreted_share * 100.0));
    }
    if row.slowed > 0 {
        remarks.push(format!("{} slowed", row.slowed));
    }
    if row.unmounted > 0 {
        remarks.push(format!("{} unmounted", row.unmounted));
    }
    if row.exceptions > 0 {
        remarks.push(format!("{} threw", row.exceptions));
    }
    if remarks.is_empty() { String::new() } else { format!("({})", remarks.join(", ")) }
}
