//! The part of a trace that the user asked about.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};
use rustc_hash::FxHashMap;
use wildmatch::WildMatch;

use super::names::{find_methods, some_of};
use super::request_filter::RequestFilter;
use crate::recording::*;
use crate::text;
use crate::text::near_matches;

/// An empty list passes everything, and a longer one whatever matches any of its patterns.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// A pid, main class, service, container or host.
    pub jvms: Vec<String>,
    /// A thread's name or id.
    pub threads: Vec<String>,
    pub methods: Vec<String>,
    pub from: Option<Moment>,
    pub to: Option<Moment>,
}

/// A point in a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    SinceStart(Duration),
    SinceUnixEpoch(Duration),
}

impl FromStr for Moment {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        if !typed.contains(':') {
            return text::parse_duration(typed).map(Self::SinceStart);
        }
        // Without a zone it could be the reader's, the host's or UTC.
        let time = humantime::parse_rfc3339(&typed.trim().replace(' ', "T"))
            .map_err(|_| "write a time in UTC, like 2026-03-01T14:30:00Z, or an offset like 10s")?;
        Ok(Self::SinceUnixEpoch(time.duration_since(UNIX_EPOCH).unwrap_or_default()))
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SinceStart(offset) => write!(out, "{}s", offset.as_secs_f64()),
            Self::SinceUnixEpoch(time) => humantime::format_rfc3339(UNIX_EPOCH + *time).fmt(out),
        }
    }
}

impl Filter {
    /// Whether each of its patterns matches something.
    pub(crate) fn matches(&self, trace: &Trace) -> bool {
        let jvms = select_jvms(trace, &self.jvms);
        jvms.and_then(|jvms| select_threads(trace, &self.threads, &jvms)).is_ok()
            && self.methods.iter().all(|pattern| find_methods(trace, pattern).is_ok())
    }

    /// On the clock of a trace that starts at these times.
    pub(crate) fn range_ns(&self, start_ns: u64, start_unix_ns: u64) -> Range<u64> {
        let time_ns = |moment| {
            let offset_ns = match moment {
                Moment::SinceStart(offset) => offset.as_nanos(),
                Moment::SinceUnixEpoch(time) => {
                    time.as_nanos().saturating_sub(start_unix_ns.into())
                }
            };
            start_ns.saturating_add(offset_ns.try_into().unwrap_or(u64::MAX))
        };
        self.from.map_or(0, time_ns)..self.to.map_or(u64::MAX, time_ns)
    }
}

/// A trace seen through a [`Filter`].
///
/// The method filter passes the calls of its methods, and the samples and waits that have one of
/// them on the stack. A call belongs to the time at which it began. Weights are not affected.
pub struct View {
    pub trace: Trace,
    pub filter: Filter,
    /// `None` passes everything.
    pub(crate) requests: Option<RequestFilter>,
    from_ns: u64,
    to_ns: u64,
    jvms: Vec<bool>,
    threads: Vec<bool>,
    methods: Vec<bool>,
    stacks: Vec<bool>,
    /// Summed once, since the intervals of every method and call path need it.
    throttled: FxHashMap<JvmId, Throttled>,
}

impl View {
    /// Fails, with near matches, if a pattern or the time range matches nothing.
    pub fn new(mut trace: Trace, filter: Filter) -> Result<Self> {
        let jvms = select_jvms(&trace, &filter.jvms)?;
        if !filter.jvms.is_empty() {
            trace.guess_owners(|jvm| jvms[jvm.index()]);
        }
        let threads = select_threads(&trace, &filter.threads, &jvms)?;
        let mut methods = vec![filter.methods.is_empty(); trace.methods.len()];
        for pattern in &filter.methods {
            find_methods(&trace, pattern)?.iter().for_each(|id| methods[id.index()] = true);
        }
        let mut stacks = vec![filter.methods.is_empty()];
        for frame in (1..trace.stack_count()).filter_map(|id| trace.frame(StackId(id as u32))) {
            stacks.push(methods[frame.method.index()] || stacks[frame.parent.index()]);
        }
        let Range { start: from_ns, end: to_ns } =
            filter.range_ns(trace.start_ns, trace.start_unix_ns);
        let length = text::duration(trace.end_ns.saturating_sub(trace.start_ns) as f64);
        ensure!(from_ns <= trace.end_ns, "--from is after the end: the recording lasts {length}");
        ensure!(filter.to.is_none() || to_ns > trace.start_ns, "--to is not after the start");
        ensure!(from_ns < to_ns, "--from is not before --to");
        let (requests, throttled) = Default::default();
        let view = Self {
            trace,
            filter,
            requests,
            from_ns,
            to_ns,
            jvms,
            threads,
            methods,
            stacks,
            throttled,
        };
        Ok(Self { throttled: view.sum_throttled(), ..view })
    }

    fn sum_throttled(&self) -> FxHashMap<JvmId, Throttled> {
        let in_view = self.start_ns()..=self.end_ns();
        let mut sums = FxHashMap::<JvmId, Throttled>::default();
        for next in self.trace.throttled.iter().filter(|it| in_view.contains(&it.end_ns)) {
            let sum = sums.entry(next.jvm).or_default();
            *sum = sum.followed_by(next);
        }
        sums
    }

    /// All that a trace has of one JVM.
    pub(crate) fn of_jvm(trace: Trace, jvm: JvmId) -> Result<Self> {
        let jvms = (0..trace.jvms.len()).map(|index| index == jvm.index()).collect();
        let threads = trace.threads.iter().map(|thread| thread.jvm == jvm).collect();
        Ok(Self { jvms, threads, ..Self::new(trace, Filter::default())? })
    }

    /// The start of the time in view.
    pub fn start_ns(&self) -> u64 {
        self.from_ns.max(self.trace.start_ns)
    }

    pub fn end_ns(&self) -> u64 {
        self.to_ns.min(self.trace.end_ns).max(self.start_ns())
    }

    /// What a JVM's CPU quota took in the time in view.
    pub(crate) fn throttled(&self, jvm: JvmId) -> Throttled {
        self.throttled.get(&jvm).copied().unwrap_or_default()
    }

    pub fn duration_ns(&self) -> u64 {
        self.end_ns() - self.start_ns()
    }

    pub fn has_time(&self, time_ns: u64) -> bool {
        (self.from_ns..self.to_ns).contains(&time_ns)
    }

    /// Whether what a thread did at a time is in view.
    pub(crate) fn has_moment(&self, thread: ThreadId, time_ns: u64) -> bool {
        self.has_thread(thread) && self.has_time(time_ns) && self.has_request_at(thread, time_ns)
    }

    pub(crate) fn has_request_at(&self, thread: ThreadId, time_ns: u64) -> bool {
        self.requests.as_ref().is_none_or(|it| it.passes(self.trace.request_at(thread, time_ns)))
    }

    /// What the JVMs in view lost for one reason, at any time.
    pub(crate) fn lost(&self, reason: &str) -> u64 {
        let losses = self.trace.losses.iter().filter(|loss| loss.reason == reason);
        let own = losses.filter(|loss| loss.jvm.is_some_and(|jvm| self.has_jvm(jvm)));
        own.map(|loss| loss.count).fold(0, u64::saturating_add)
    }

    pub fn has_jvm(&self, id: JvmId) -> bool {
        self.jvms[id.index()]
    }

    /// Also false for the threads of a JVM that is not in view.
    pub fn has_thread(&self, id: ThreadId) -> bool {
        self.threads[id.index()]
    }

    pub fn has_method(&self, id: MethodId) -> bool {
        self.methods[id.index()]
    }

    /// Whether the method filter passes a path.
    pub fn has_stack(&self, id: StackId) -> bool {
        self.stacks[id.index()]
    }

    pub fn has_call(&self, call: &Invocation) -> bool {
        self.has_method(call.method) && self.has_moment(call.thread, call.start_ns)
    }

    pub fn jvms(&self) -> impl Iterator<Item = (JvmId, &Jvm)> {
        (0..).map(JvmId).zip(&self.trace.jvms).filter(|(id, _)| self.has_jvm(*id))
    }

    /// The clock samples.
    pub fn samples(&self) -> impl Iterator<Item = &Sample> {
        self.samples_of_any_method().filter(|sample| self.has_stack(sample.stack))
    }

    /// The clock samples before the method filter: what shares of time are shares of.
    pub fn samples_of_any_method(&self) -> impl Iterator<Item = &Sample> {
        let samples = self.trace.samples.iter();
        samples.filter(|sample| self.has_moment(sample.thread, sample.time_ns))
    }

    /// The CPU time that a clock sample stands for.
    pub fn sample_ns(&self, sample: &Sample) -> u64 {
        self.trace.header(self.trace.thread(sample.thread).jvm).sample_period_ns
    }

    pub fn waits(&self) -> impl Iterator<Item = &Wait> {
        self.trace.waits.iter().filter(|wait| {
            self.has_moment(wait.thread, wait.start_ns) && self.has_stack(wait.stack)
        })
    }

    pub fn gc_pauses(&self) -> impl Iterator<Item = &GcPause> {
        let pauses = self.trace.gc_pauses.iter();
        pauses.filter(|pause| self.has_jvm(pause.jvm) && self.has_time(pause.start_ns))
    }

    pub fn for_each_call(&self, visit: impl FnMut(Call<'_>)) -> Result<()> {
        self.for_each_call_of(|_| true, visit)
    }

    /// Streams the calls in view of some methods.
    pub fn for_each_call_of(
        &self,
        is_wanted: impl Fn(MethodId) -> bool + Sync,
        mut visit: impl FnMut(Call<'_>),
    ) -> Result<()> {
        let passes = |call: &Invocation| is_wanted(call.method) && self.has_call(call);
        self.trace.for_each_window_where(
            |window| window.invocations.iter().any(passes),
            |_, calls| {
                calls.iter().filter(|call| passes(call.invocation)).for_each(|call| visit(*call))
            },
        )
    }

    /// Streams the windows in view, empty ones too, each with those of its calls that are in view.
    pub fn for_each_window(&self, mut visit: impl FnMut(&Window, &[Call<'_>])) -> Result<()> {
        self.trace.for_each_window(|window, calls| {
            let in_view = |call: &Call<'_>| self.has_call(call.invocation);
            let calls: Vec<_> = calls.iter().copied().filter(in_view).collect();
            let overlaps = window.open_ns < self.to_ns && window.close_ns >= self.from_ns;
            let aimed = self.has_thread(window.thread) && self.has_method(window.target);
            if !calls.is_empty() || (aimed && overlaps) {
                visit(window, &calls);
            }
        })
    }
}

fn select_jvms(trace: &Trace, patterns: &[String]) -> Result<Vec<bool>> {
    let mut selected = vec![patterns.is_empty(); trace.jvms.len()];
    for typed in patterns.iter().map(|pattern| pattern.trim()) {
        let pattern = WildMatch::new(typed);
        let mut found = false;
        for (id, jvm) in (0..).map(JvmId).zip(&trace.jvms) {
            let short_class = text::short_class(&jvm.main_class);
            let (pid, host) = (jvm.pid.to_string(), &trace.header(id).host);
            let labels = [&pid, &jvm.main_class, short_class, &jvm.service, &jvm.container, host];
            let mut labels =
                labels.into_iter().chain(trace.pod(id).labels().map(|(_, label)| label));
            if labels.any(|label| !label.is_empty() && pattern.matches(label)) {
                (selected[id.index()], found) = (true, true);
            }
        }
        if !found {
            let label = |jvm: &Jvm| format!("{} ({})", jvm.pid, jvm.main_class);
            let labels: Vec<_> = trace.jvms.iter().map(label).collect();
            let labels = some_of(labels.iter().map(String::as_str));
            bail!("no JVM matches \"{typed}\"; the recording has {labels}");
        }
    }
    Ok(selected)
}

fn select_threads(trace: &Trace, patterns: &[String], jvms: &[bool]) -> Result<Vec<bool>> {
    let in_view = |thread: &Thread| jvms[thread.jvm.index()];
    let mut selected: Vec<_> =
        trace.threads.iter().map(|thread| patterns.is_empty() && in_view(thread)).collect();
    for typed in patterns {
        let pattern = WildMatch::new(typed);
        let mut found = false;
        for (thread, selected) in trace.threads.iter().zip(&mut selected) {
            let matches = pattern.matches(&thread.name) || typed.trim().parse() == Ok(thread.tid);
            if matches && in_view(thread) {
                (*selected, found) = (true, true);
            }
        }
        if !found {
            let threads = trace.threads.iter().filter(|thread| in_view(thread));
            let names = threads.map(|thread| thread.name.as_str());
            match near_matches(typed, names.clone()).join(", ").as_str() {
                "" => bail!("no thread matches \"{typed}\"; the recording has {}", some_of(names)),
                near => bail!("no thread matches \"{typed}\"; nearest: {near}"),
            }
        }
    }
    Ok(selected)
}

#[cfg(test)]
mod tests {
    use super::super::synthetic::{MS, Opened, START_NS, Synthetic};
    use super::*;

    fn filtered(filter: Filter) -> Result<Opened> {
        let mut made = Synthetic::new();
        made.samples(START_NS, 10, "app.Main.main:3;app.Shop.buy:7;java.util.TreeMap.put");
        made.calls("app.Main.main:3;app.Shop.buy", START_NS, &[MS; 20]);
        made.use_jvm(77, "other.Server");
        made.use_thread("worker-1");
        made.samples(START_NS, 5, "other.Server.run");
        made.calls("other.Server.run:9;other.Server.serve", START_NS, &[MS; 3]);
        made.open_with(filter)
    }

    fn counts(filter: Filter) -> (usize, usize) {
        let view = filtered(filter).unwrap();
        let mut calls = 0;
        view.for_each_window(|_, window| calls += window.len()).unwrap();
        (view.samples().count(), calls)
    }

    fn one(pattern: &str) -> Vec<String> {
        vec![pattern.into()]
    }

    #[test]
    fn each_filter_narrows_samples_and_calls() {
        assert_eq!(counts(Filter::default()), (15, 23));
        for jvm in ["77", "Server", "other.*"] {
            assert_eq!(counts(Filter { jvms: one(jvm), ..Filter::default() }), (5, 3));
        }
        assert_eq!(counts(Filter { threads: one("worker-*"), ..Filter::default() }), (5, 3));
        for method in ["app.Shop.buy", "Shop.buy", "app/Shop::buy", " *.bu* ", "buy()V"] {
            assert_eq!(counts(Filter { methods: one(method), ..Filter::default() }), (10, 20));
        }
        let (from, to) = ("10ms".parse().ok(), "2026-01-01T00:00:00.015Z".parse().ok());
        assert_eq!(counts(Filter { from, to, ..Filter::default() }), (2, 5));
    }

    #[test]
    fn a_filter_that_matches_nothing_says_what_is_there() {
        let error = |filter| filtered(filter).err().unwrap().to_string();
        let message = error(Filter { methods: one("TreeMap.pat"), ..Filter::default() });
        assert!(message.ends_with("nearest: java.util.TreeMap.put"), "{message}");
        assert!(
            error(Filter { jvms: one("5"), ..Filter::default() }).contains("77 (other.Server)")
        );
        assert!(error(Filter { threads: one("worker"), ..Filter::default() }).contains("worker-1"));
        assert!(error(Filter { from: "1h".parse().ok(), ..Filter::default() }).contains("lasts"));
        assert!("2026-01-01 10:00:00".parse::<Moment>().unwrap_err().contains("UTC"));
    }
}
