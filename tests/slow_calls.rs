//! Slow calls with no method named, against each program's own log.

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use serde::Deserialize;
use trace4j::recording::{Overhead, Tier};

use crate::support::{
    CpuQuota, Java, Jdk, Jdks, LoggedCall, Recorder, Recording, Suite, ensure_close, ensure_mostly,
    ensure_share, median, require_kernel, run, show_figures, trace4j,
};

const MS: u64 = 1_000_000;

/// The loader's first look at each thread is over by then.
const SETTLING_NS: u64 = 700 * MS;

/// A program reads its clock just inside the call that is listed, and may be preempted there.
const ENDS_APART_NS: u64 = 8 * MS;

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("slow_calls");
    suite.per_jdk(Jdks::Main, "on_a_pool", |jdk| caught(requests(jdk, "pool")?, 2.0));
    suite.per_jdk(Jdks::Newest, "on_an_interpreted_pool", |jdk| {
        caught(requests(jdk, "pool")?.only_tier(Tier::Interpreted), 2.0)
    });
    suite.per_jdk(Jdks::Newest, "on_a_saturated_pool", |jdk| {
        caught(requests(jdk, "saturated")?, 15.0)
    });
    suite.per_jdk(Jdks::Newest, "on_a_thread_that_never_idles", |jdk| {
        caught(requests(jdk, "loop")?, 15.0)
    });
    suite.per_jdk(Jdks::Newest, "in_an_event_loop", |jdk| caught(requests(jdk, "events")?, 2.0));
    suite.per_jdk(Jdks::Newest, "in_a_loop_that_pauses", |jdk| {
        caught(requests(jdk, "client")?, 15.0)
    });
    suite.per_jdk(Jdks::Newest, "on_a_saturated_pool_with_brief_waits", |jdk| {
        caught(requests(jdk, "chatty")?, 2.0)
    });
    suite.per_jdk(Jdks::Newest, "on_new_threads", |jdk| caught(requests(jdk, "fresh")?, 2.0));
    suite.per_jdk(Jdks::Newest, "one_without_a_watch_is_listed_once", without_a_watch);
    suite.per_jdk(Jdks::Newest, "in_a_methods_tail", tail);
    suite.per_jdk(Jdks::Newest, "deep_stacks_keep_their_share", deep_and_shallow);
    suite.per_jdk(Jdks::Newest, "a_class_initialiser", initialiser);
    suite.per_jdk(Jdks::All, "seven_causes_at_once", seven_causes);
    suite.per_jdk(Jdks::Newest, "a_holder_that_sleeps_like_an_idle_thread", lookalikes);
    suite.per_jdk(Jdks::Main, "an_incident", incident);
    suite.per_jdk(Jdks::Main, "a_deadlock", deadlock);
    suite.per_jdk(Jdks::Newest, "none_among_idle_threads", idle_threads);
    suite.per_jdk(Jdks::Main, "none_among_timers_and_pollers", healthy);
    suite.per_jdk(Jdks::Newest, "a_throttled_cgroup", throttled);
    suite.into_trials()
}

#[derive(Deserialize)]
struct Listing {
    calls: Vec<SlowCall>,
    causes: Vec<Cause>,
}

#[derive(Debug, Deserialize)]
struct SlowCall {
    thread: String,
    method: String,
    start_ns: u64,
    end_ns: u64,
    wall_ns: u64,
    wall_min_ns: u64,
    wall_max_ns: Option<u64>,
    cpu_ns: u64,
    exit: String,
    cause: String,
    tree: Vec<Node>,
    waits: Vec<Wait>,
}

#[derive(Debug, Deserialize)]
struct Node {
    method: String,
    depth: usize,
    wall_ns: u64,
    self_ns: u64,
}

#[derive(Debug, Deserialize)]
struct Wait {
    kind: String,
    wall_ns: u64,
    holder: Option<Holder>,
    peer: Option<String>,
}

#[derive(Debug, Deserialize)]
struct Holder {
    thread: String,
    stack: Vec<Site>,
}

#[derive(Debug, Deserialize)]
struct Site {
    method: String,
}

#[derive(Debug, Deserialize)]
struct Cause {
    cause: String,
    calls: usize,
    holder: Option<Holder>,
}

fn adds_up(tree: &[Node]) -> bool {
    tree.iter().enumerate().all(|(at, node)| {
        let below = tree[at + 1..].iter().take_while(|it| it.depth > node.depth);
        let children = below.filter(|it| it.depth == node.depth + 1);
        node.self_ns + children.map(|child| child.wall_ns).sum::<u64>() == node.wall_ns
    })
}

impl Holder {
    fn is(&self, thread: &str, method: &str) -> bool {
        self.thread == thread && self.stack.iter().any(|site| site.method.ends_with(method))
    }
}

fn listing(recording: &Recording) -> Result<Listing> {
    let listing: Listing = serde_json::from_str(&recording.read_with("slow", &["--json"])?)?;
    for call in &listing.calls {
        let parts_ns = call.cpu_ns + call.waits.iter().map(|wait| wait.wall_ns).sum::<u64>();
        let lengths_ns = [parts_ns, call.tree[0].wall_ns, call.end_ns - call.start_ns];
        ensure!(
            adds_up(&call.tree) && lengths_ns == [call.wall_ns; 3],
            "it does not add up: {call:#?}"
        );
    }
    Ok(listing)
}

/// The tests' debug build of the loader takes several times as long for a look.
fn recorder(java: Java) -> Recorder {
    Recorder::attached(java).options(["--budget", "3%"])
}

fn requests(jdk: &Jdk, place: &str) -> Result<Java> {
    Ok(jdk.program("SlowRequests")?.args([place]).out_of_line("SlowRequests::serve"))
}

/// Of those that end about when it does, the one that is most like it.
fn own_entry<'a>(call: &SlowCall, log: &'a [LoggedCall]) -> Option<&'a LoggedCall> {
    let near = log.iter().filter(|logged| logged.end_ns.abs_diff(call.end_ns) < ENDS_APART_NS);
    near.min_by_key(|it| it.start_ns.abs_diff(call.start_ns) + it.end_ns.abs_diff(call.end_ns))
}

fn caught(java: Java, most_error_ms: f64) -> Result<()> {
    let recording = recorder(java).seconds(8.0).record()?;
    let (trace, mut log) = (recording.trace()?, recording.logged_calls()?);
    let last_ns = log.iter().filter(|it| it.kind != 0).map(|it| it.start_ns).max().unwrap_or(0);
    let judged = trace.jvms[0].attached_ns + SETTLING_NS..last_ns;
    let mut calls = listing(&recording)?.calls;
    calls.retain(|call| call.end_ns > judged.start && call.end_ns < judged.end);
    log.retain(|logged| logged.duration_ns() >= 30 * MS);
    let pairs = Vec::from_iter(calls.iter().map(|call| (call, own_entry(call, &log))));
    // A host that stalls can hold a thread up outside the program's own stopwatch.
    ensure_mostly("listed calls that were slow", &pairs, 0.97, |(_, own)| own.is_some())?;
    let pairs = Vec::from_iter(pairs.into_iter().filter_map(|(call, own)| Some((call, own?))));
    let slow = log.iter().filter(|it| it.kind != 0 && judged.contains(&it.end_ns));
    let is_listed_once =
        |logged: &&LoggedCall| pairs.iter().filter(|(_, own)| own == logged).count() == 1;
    ensure_mostly("slow calls that are listed", &Vec::from_iter(slow), 0.95, is_listed_once)
        .with_context(|| format!("lost: {:?}", recording.losses()))?;
    ensure_mostly("bounds that hold the truth", &pairs, 0.95, |(call, own)| {
        let most_ns = call.wall_max_ns.unwrap_or(0);
        (call.wall_min_ns.saturating_sub(MS)..=most_ns).contains(&own.duration_ns())
    })?;
    ensure_mostly("exact ends", &pairs, 0.9, |(call, own)| {
        call.end_ns.abs_diff(own.end_ns) < MS / 2
    })?;
    let errors_ms =
        pairs.iter().map(|(call, own)| call.wall_ns.abs_diff(own.duration_ns()) as f64 / 1e6);
    let error_ms = median(errors_ms)?;
    show_figures(&format!("the median error is {error_ms:.2} ms"));
    ensure!(error_ms < most_error_ms, "the median error is {error_ms:.2} ms");
    ensure_mostly("right causes", &pairs, 0.8, |(call, own)| match own.kind {
        1 => call.cause.starts_with("computing"),
        _ => call.cause == "sleeping in Driver.sleep",
    })
}

/// While a JVM starts, the budget pays for few watches.
fn without_a_watch(jdk: &Jdk) -> Result<()> {
    let recorder = Recorder::launched(crate::requests::spans(jdk)?).with_exact_budget();
    let calls = listing(&recorder.seconds(2.0).record()?)?.calls;
    let starts = Vec::from_iter(calls.iter().map(|call| (&call.thread, call.start_ns)));
    ensure_mostly("calls that are listed once", &starts, 1.0, |start| {
        starts.iter().filter(|other| *other == start).count() == 1
    })
}

/// One request in 600 is slow, and those are three quarters of the time.
fn tail(jdk: &Jdk) -> Result<()> {
    // The mean is the slow time over the count of all calls, which takes many windows to know.
    let options = ["--budget", "10%", "--method", "SlowRequests.serve"];
    let recorder = Recorder::attached(requests(jdk, "pool")?).options(options);
    let recording = recorder.seconds(12.0).record()?;
    let report: serde_json::Value = serde_json::from_str(
        &recording.read_with("report", &["--json", "--method", "SlowRequests.serve"])?,
    )?;
    let (trace, mut log) = (recording.trace()?, recording.logged_calls()?);
    log.retain(|it| it.start_ns > trace.jvms[0].attached_ns && it.end_ns < trace.end_ns);
    let times_ns = || log.iter().map(|it| it.duration_ns() as f64);
    let figure = |name: &str| report["methods"][0][name].as_f64().context("a figure is missing");
    show_figures(&format!("{}", report["methods"][0]["mean_interval"]));
    ensure_close("max", figure("max")?, times_ns().fold(0.0, f64::max), 0.1)?;
    ensure_close("mean", figure("mean")?, times_ns().sum::<f64>() / log.len() as f64, 0.25)
}

/// The budget pays for only some of the walks of the deep stack.
fn deep_and_shallow(jdk: &Jdk) -> Result<()> {
    let java = jdk.program("DeepAndShallow")?.only_tier(Tier::Interpreted);
    let recording = Recorder::attached(java).with_exact_budget().seconds(9.0).record()?;
    let mut calls = listing(&recording)?.calls;
    calls.retain(|call| call.exit == "return" && call.wall_ns > 1_300 * MS);
    ensure!(calls.len() >= 3, "only {} whole calls are listed", calls.len());
    let shallow_share = |call: &SlowCall| {
        let shallow = call.tree.iter().filter(|node| node.method == "DeepAndShallow.shallow");
        shallow.map(|node| node.wall_ns).sum::<u64>() as f64 / call.wall_ns as f64
    };
    let share = median(calls.iter().map(shallow_share))?;
    ensure_close("the shallow half, in percent", 100.0 * share, 50.0, 0.3)
}

fn initialiser(jdk: &Jdk) -> Result<()> {
    let recording = recorder(requests(jdk, "initialiser")?).seconds(2.2).record()?;
    let (calls, log) = (listing(&recording)?.calls, recording.logged_calls()?);
    let ([call], [logged]) = (&calls[..], &log[..]) else {
        anyhow::bail!("{calls:#?} for {log:?}")
    };
    let is_right = call.method == "SlowRequests$Tables.<clinit>" && call.exit == "return";
    ensure!(
        is_right && call.wall_ns.abs_diff(logged.duration_ns()) < 10 * MS,
        "{call:#?} for {logged:?}"
    );
    Ok(())
}

pub fn seven_causes(jdk: &Jdk) -> Result<()> {
    let recording = recorder(jdk.program("SlowCauses")?).seconds(5.0).record()?;
    let settled_ns = recording.trace()?.jvms[0].attached_ns + SETTLING_NS;
    let Listing { mut calls, causes } = listing(&recording)?;
    calls.retain(|call| call.start_ns > settled_ns && call.exit != "unfinished");
    let backend = format!("127.0.0.1:{}", recording.program.fact("port")?);
    let held_by = |thread: &'static str, method: &'static str| {
        move |wait: &Wait| wait.holder.as_ref().is_some_and(|holder| holder.is(thread, method))
    };
    type IsRight<'a> = &'a dyn Fn(&Wait) -> bool;
    let planted: [(&str, IsRight<'_>); 7] = [
        ("waiting for a monitor in SlowCauses.readCache", &held_by("cache", ".refreshCache")),
        ("waiting for a lock in SlowCauses.postEntry", &held_by("ledger", ".closeBooks")),
        ("waiting for a queue in SlowCauses.borrow", &held_by("borrower", ".giveBack")),
        ("waiting for a socket in SlowCauses.ask", &|wait| wait.peer.as_ref() == Some(&backend)),
        ("waiting for a future in SlowCauses.sendMail", &held_by("mailer", "FutureTask.run")),
        ("waiting for a future in SlowCauses.awaitQuote", &|wait| wait.holder.is_none()),
        ("computing in SlowCauses.validate", &|_| true),
    ];
    let (mut right, mut all) = (0, 0);
    for (cause, is_right) in planted {
        let own = Vec::from_iter(calls.iter().filter(|call| call.cause == cause));
        let is_listed = causes.iter().any(|it| it.cause == cause && it.calls >= own.len());
        ensure!(is_listed && own.len() >= 10, "{} calls {cause}, among {causes:#?}", own.len());
        let is_explained = |call: &&SlowCall| call.waits.first().is_none_or(is_right);
        ensure_mostly(cause, &own, 0.8, is_explained)?;
        (right, all) = (right + own.iter().copied().filter(is_explained).count(), all + own.len());
    }
    ensure_share("right holders and peers", right, all, 0.95)?;
    let report = recording.read_with("report", &[])?;
    let lead = report.split("\n\n").nth(1).unwrap_or_default();
    ensure!(lead.starts_with("Slow calls"), "the report does not lead with them:\n{report}");
    let words = recording.read_with("slow", &["--method", "readCache"])?;
    let parts = ["held by cache, in Thread.sleep", "SlowCauses.refreshCache:", "proven: "];
    ensure!(parts.iter().all(|part| words.contains(part)), "{words}");
    let words = recording.read_with("explain", &["readCache"])?;
    let has_own = words.contains("waiting for a monitor in SlowCauses.readCache");
    ensure!(has_own && !words.contains("SlowCauses.postEntry"), "{words}");
    Ok(())
}

fn lookalikes(jdk: &Jdk) -> Result<()> {
    let java = jdk.program("Lookalikes")?.only_tier(Tier::Interpreted);
    let calls = listing(&recorder(java).seconds(4.0).record()?)?.calls;
    let waits = calls.iter().flat_map(|call| &call.waits).filter(|wait| wait.kind == "monitor");
    let holders = waits.filter_map(|wait| wait.holder.as_ref());
    let holders = Vec::from_iter(holders.filter(|holder| !holder.stack.is_empty()));
    ensure!(holders.len() >= 8, "only {} holders have a stack", holders.len());
    ensure_mostly("right holders", &holders, 1.0, |it| it.is("keeper", "Lookalikes.keep"))
}

fn incident(jdk: &Jdk) -> Result<()> {
    let recording = recorder(requests(jdk, "incident")?).seconds(5.2).record()?;
    let Listing { calls, causes } = listing(&recording)?;
    let first = causes.first().context("nothing is listed")?;
    let is_held =
        first.holder.as_ref().is_some_and(|it| it.is("refresher", "SlowRequests.refresh"));
    let is_right =
        first.cause == "waiting for a monitor in SlowRequests.lookUp" && first.calls == 500;
    ensure!(is_held && is_right, "{first:#?}; lost: {:?}", recording.losses()?);
    let listed_ns =
        calls.iter().filter(|it| it.cause == first.cause).map(|it| it.wall_ns as f64).sum();
    let logged_ns = recording.logged_calls()?.iter().map(|it| it.duration_ns() as f64).sum();
    ensure_close("the time lost", listed_ns, logged_ns, 0.02)?;
    let share =
        |second: &Overhead| second.spent_ns() as f64 / second.basis_ns().max(1000 * MS) as f64;
    let trace = recording.trace()?;
    let most = trace.overheads.iter().map(share).fold(0.0, f64::max);
    show_figures(&format!("the dearest second took {:.2}%", 100.0 * most));
    ensure!(most < 2.0 * trace.headers[0].budget, "one second took {:.2}%", 100.0 * most);
    Ok(())
}

fn deadlock(jdk: &Jdk) -> Result<()> {
    let mut session = recorder(requests(jdk, "deadlock")?).options(["-d", "1s"]).begin()?;
    session.tracer.wait_for_stderr("Next: ")?;
    let calls = listing(&session.finish()?)?.calls;
    let pair = |call: &SlowCall| {
        let wait =
            call.waits.first().filter(|it| it.kind == "monitor" && call.exit == "unfinished")?;
        let holder =
            wait.holder.as_ref().filter(|it| it.is(&it.thread, "SlowRequests.transfer"))?;
        Some(format!("{} for {}", call.thread, holder.thread))
    };
    let mut pairs = Vec::from_iter(calls.iter().map(|call| pair(call).unwrap_or_default()));
    pairs.sort();
    ensure!(pairs == ["credit for debit", "debit for credit"], "{calls:#?}");
    Ok(())
}

fn idle_threads(jdk: &Jdk) -> Result<()> {
    let recording = recorder(jdk.program("Server")?.args(["idle"])).seconds(4.0).record()?;
    let mut log = recording.logged_calls()?;
    log.retain(|logged| logged.duration_ns() >= 30 * MS);
    let mut calls = listing(&recording)?.calls;
    calls.retain(|call| own_entry(call, &log).is_none());
    ensure!(calls.is_empty(), "{calls:#?}");
    Ok(())
}

/// A stalled host can make a call slow, but not make it sleep.
fn healthy(jdk: &Jdk) -> Result<()> {
    let mut calls = listing(&recorder(requests(jdk, "healthy")?).seconds(4.0).record()?)?.calls;
    calls.retain(|call| call.waits.iter().any(|it| it.kind == "sleep" || it.kind == "condition"));
    ensure!(calls.is_empty(), "{calls:#?}");
    Ok(())
}

/// A pool that always has work gets 10 ms in every 100.
fn throttled(jdk: &Jdk) -> Result<()> {
    require_kernel()?;
    let (quota, folder) = (CpuQuota::new(10)?, tempfile::tempdir()?);
    let path = folder.path().join("out.t4j");
    let program = requests(jdk, "saturated")?.start()?;
    quota.add(program.pid())?;
    let (mut record, pid) = (trace4j(), program.pid().to_string());
    run(record.args(["record", "-d", "2s", "--budget", "3%", "-p", &pid, "-o"]).arg(&path))?
        .success()?;
    program.finish()?.success()?;
    let listed = run(trace4j().args(["slow", "--json"]).arg(&path))?.success()?.stdout;
    let Listing { causes, .. } = serde_json::from_str(&listed)?;
    let is_throttled = |it: &Cause| it.cause == "throttled by its cgroup" && it.calls >= 5;
    ensure!(causes.iter().any(is_throttled), "{causes:#?}");
    Ok(())
}
