use super::*;
use crate::analysis::synthetic::{MS, SECOND, START_NS, Synthetic, US};
use crate::recording::*;

pub(super) fn report(made: Synthetic, metric: Metric) -> Report {
    let view = made.open();
    let mut report = Report::new(&view, metric).unwrap();
    let methods = report.methods.iter().map(|row| row.id).collect();
    report.add_paths(&view, metric, &PathChoice { methods, paths: 10, callers: None }).unwrap();
    report
}

pub(super) fn row<'a>(report: &'a Report, name: &str) -> &'a MethodRow {
    report.methods.iter().find(|row| row.method == name).unwrap()
}

pub(super) fn kinds(report: &Report) -> Vec<(FindingKind, &str)> {
    report.findings.iter().map(|it| (it.kind, it.method.as_deref().unwrap_or(""))).collect()
}

pub(super) fn naming(pattern: &str) -> Synthetic {
    Synthetic::with_header(Header { named_methods: vec![pattern.into()], ..Synthetic::header() })
}

#[test]
fn shares_count_inlined_frames_and_recursion_once() {
    let mut made = Synthetic::new();
    made.samples(START_NS, 60, "A.main:1;A.fib:2;A.fib:2;+A.add:9;%memcpy");
    made.samples(START_NS, 40, "A.main:1;A.fib:3");
    made.use_thread_as("GC Thread#0", ThreadRole::Gc);
    made.samples(START_NS, 25, "%G1ParScan");
    let report = report(made, Metric::Wall);
    let shares =
        |name| (row(&report, name).figures.self_share, row(&report, name).figures.total_share);
    assert_eq!(
        [shares("A.add"), shares("A.fib"), shares("A.main")],
        [(0.6, 0.6), (0.4, 1.0), (0.0, 1.0)]
    );
    assert_eq!((report.cpu.gc_ns, report.methods.len()), (25e7, 3));
    let add = &report.methods[0];
    assert_eq!((add.inlined_share, add.inlined_into[0].method.as_str()), (1.0, "A.fib"));
    assert!(report.findings[0].headline.starts_with("A.add:9 spends 60.0% of the CPU time"));
    assert!(report.findings[0].evidence.contains("A.fib:2 ← A.fib:2 ← A.main:1"));
}

#[test]
fn paths_are_told_apart_by_line_but_not_by_tier() {
    let mut made = Synthetic::new();
    made.calls("~A.main:1;A.work", START_NS, &[MS; 4]);
    made.calls("A.main:1;^A.work", START_NS + SECOND, &[MS; 6]);
    made.calls("A.main:2;A.work", START_NS + 2 * SECOND, &[3 * MS; 10]);
    let report = report(made, Metric::Wall);
    let path = |path: &PathRow| {
        (
            path.callers[0].line,
            path.figures.calls.invocations,
            path.figures.calls.summary.unwrap().p50,
        )
    };
    let paths: Vec<_> = row(&report, "A.work").paths.iter().map(path).collect();
    assert_eq!(paths, [(2, 10, 3e6), (1, 10, 1e6)]);
    let summary = row(&report, "A.work").figures.calls.summary.unwrap();
    assert!((summary.mean - 2e6).abs() < 1.0 && (summary.cov - 0.5).abs() < 1e-9);
}

#[test]
fn unfinished_short_and_slowed_calls_are_set_apart() {
    let mut made = Synthetic::new();
    let whole = Invocation { flags: Flags::SLOWED_IO, ..made.call("A.read", START_NS, MS) };
    let cut = Invocation { exit: Exit::Unfinished, ..made.call("A.read", START_NS + MS, SECOND) };
    made.window(vec![whole, cut]);
    made.calls("A.tiny", START_NS, &[50; 30]);
    let report = report(made, Metric::Wall);
    let read = row(&report, "A.read");
    assert_eq!((read.unfinished, read.longest_unfinished_ns, read.slowed), (1, SECOND, 1));
    assert_eq!(read.figures.calls.summary.unwrap().max, 1e6);
    assert!(!read.figures.calls.calls_are_lower_bound);
    assert!(row(&report, "A.tiny").figures.calls.calls_are_lower_bound);
}

#[test]
fn a_named_method_has_its_coverage_and_its_waits() {
    let mut made = naming("A.fetch");
    for round in 0..10 {
        let start_ns = START_NS + (round * 4 + 3) * 10 * MS;
        let call = Invocation { cpu_ns: MS, ..made.call("A.main:1;A.fetch", start_ns, 10 * MS) };
        made.wait(start_ns + MS, 9 * MS, "A.main:1;A.fetch:7;java.lang.Thread.sleep");
        let selection = Selection::Named { unwatched_before_ns: 30 * MS };
        let window = Window { selection, ..made.window_of(vec![call]) };
        made.push(Record::Window(window));
    }
    let report = report(made, Metric::Wall);
    let fetch = &report.methods[0];
    let coverage = fetch.coverage.unwrap();
    assert!((coverage.calls - 0.25).abs() < 1e-6 && coverage.time == 0.25, "{coverage:?}");
    assert!((coverage.unchecked_share - 0.75).abs() < 1e-6 && !coverage.is_count_lowered);
    assert!((fetch.off_cpu_ns / 360e6 - 1.0).abs() < 1e-6 && fetch.gain == fetch.off_cpu_ns);
    assert_eq!(kinds(&report), [(FindingKind::Waiting, "A.fetch")]);
    assert!(report.findings[0].evidence.contains("Thread.sleep ← A.fetch:7"));
}

/// A recording of 2,000 calls of one method, whose samples all fall in a callee.
fn findings_of(wall_ns: impl Fn(u64, f64) -> f64) -> Vec<FindingKind> {
    let mut random = fastrand::Rng::with_seed(7);
    let mut made = Synthetic::new();
    for index in 0..200 {
        let walls_ns = [(); 10].map(|()| wall_ns(index, random.f64()) as u64);
        made.calls("A.main:1;A.work", START_NS + index * SECOND, &walls_ns);
        made.samples(START_NS + index * SECOND, 1, "A.main:1;A.work:2;+A.step");
    }
    let report = report(made, Metric::Wall);
    kinds(&report).into_iter().filter(|(_, name)| *name == "A.work").map(|it| it.0).collect()
}

#[test]
fn each_shape_gets_its_own_finding_and_steady_calls_none() {
    assert_eq!(findings_of(|_, luck| 1e6 * (1.0 + 0.3 * luck)), []);
    assert_eq!(findings_of(|_, luck| 900.0 * luck.powi(4)), []);
    let tail =
        |_, luck: f64| if luck < 0.05 { 20e6 * (1.0 + luck) } else { 1e6 * (1.0 + 0.2 * luck) };
    assert_eq!(findings_of(tail), [FindingKind::TwoModes]);
    assert_eq!(findings_of(|_, luck| -1e6 * luck.ln()), [FindingKind::Dispersion]);
    assert_eq!(
        findings_of(|at, luck| 1e4 * (at as f64 + 20.0) * (1.0 + luck)),
        [FindingKind::Growth]
    );
    assert_eq!(findings_of(|at, luck| 1e4 * (400.0 - at as f64) * (1.0 + luck)), []);
}

#[test]
fn interpreting_and_pauses_are_found() {
    let mut made = Synthetic::new();
    made.samples(START_NS, 100, "A.main:1;~A.huge:5");
    made.push(Record::GcPause(GcPause {
        jvm: made.jvm,
        start_ns: START_NS,
        duration_ns: 200 * MS,
    }));
    let report = report(made, Metric::Wall);
    assert!(kinds(&report).contains(&(FindingKind::Interpreted, "A.huge")));
    assert!(kinds(&report).contains(&(FindingKind::GcPauses, "")));
}

#[test]
fn a_wrapper_is_not_ranked_by_what_its_callee_costs() {
    let mut made = Synthetic::new();
    for index in 0..50 {
        let start_ns = START_NS + index * MS;
        let outer =
            Invocation { alloc_bytes: Some(1100), ..made.call("A.outer", start_ns, 90 * US) };
        let inner = made.call("A.outer:4;A.inner", start_ns + US, 10 * US);
        made.window(vec![outer, Invocation { alloc_bytes: Some(1000), ..inner }]);
    }
    let report = report(made, Metric::Alloc);
    let gains: Vec<_> = report.methods.iter().map(|row| (row.method.as_str(), row.gain)).collect();
    assert_eq!(gains, [("A.inner", 50_000.0), ("A.outer", 5_000.0)]);
}

#[test]
fn the_whole_overhead_is_of_the_seconds_that_have_all_its_parts() {
    let whole_overhead = |seconds_with_all_parts| {
        let mut made = Synthetic::new();
        made.samples(START_NS, 3, "A.main");
        for second in 1..=3 {
            let end_ns = START_NS + second * SECOND;
            let account = Overhead { end_ns, interval_ns: SECOND, ..Overhead::default() };
            made.push(Record::Overhead(Overhead { traps_ns: second * 4 * MS, ..account }));
            made.push(Record::Progress(Progress { time_ns: end_ns, loader_cpu_ns: 0 }));
            if second <= seconds_with_all_parts {
                let [loader_ns, tracepoints_ns, agent_ns] = [20 * MS, 3 * MS, MS];
                let jvm = account.jvm;
                let costs = OtherCosts { jvm, end_ns, loader_ns, tracepoints_ns, agent_ns };
                made.writer.push_other_costs(costs);
            }
        }
        let it = report(made, Metric::Wall).whole_overhead?.all;
        Some([it.share, it.probes_share, it.loader_share, it.tracepoints_share, it.agent_share])
    };
    assert_eq!(whole_overhead(2), Some([0.03, 0.006, 0.02, 0.003, 0.001]));
    assert_eq!(whole_overhead(0), None);
}

#[test]
fn the_cost_and_the_losses_add_up() {
    let mut made = naming("A.mian");
    let paths = PathCounts {
        inferred: 90,
        walked: 10,
        checked: 5,
        wrong: 1,
        inferred_ns: 9_000,
        walked_ns: 21_000,
    };
    for second in 1..=2 {
        let (end_ns, jvm_cpu_ns) = (START_NS + second * SECOND, (second - 1) * 3 * SECOND);
        let account = Overhead {
            end_ns,
            interval_ns: SECOND,
            jvm_cpu_ns,
            traps_ns: 10 * MS,
            paths,
            ..Overhead::default()
        };
        made.push(Record::Overhead(account));
        made.push(Record::Loss(Loss { jvm: None, reason: "samples".into(), count: 3 }));
        made.push(Record::Progress(Progress { time_ns: end_ns, loader_cpu_ns: 20 * MS }));
    }
    made.samples(START_NS, 3, "A.main");
    let broken = Sample { state: StackState::Broken, ..made.sample(START_NS, "[broken];A.main") };
    made.push(Record::Sample(broken));
    let quality = report(made, Metric::Wall).quality;
    assert_eq!((quality.overhead.unwrap().share, quality.loader_cpu_share), (0.005, 0.02));
    assert_eq!((quality.losses["samples"], quality.stacks.whole_share), (6, Some(0.75)));
    let Inference { hit_rate, wrong_rate, saved_per_trap_ns, .. } = quality.inference;
    assert_eq!([hit_rate, wrong_rate, saved_per_trap_ns], [Some(0.9), Some(0.2), Some(2000.0)]);
    assert!(quality.notes[0].ends_with("nearest: A.main"), "{:?}", quality.notes);
}

#[test]
fn the_interval_of_an_interpreted_call_allows_for_its_being_slowed() {
    let mut made = naming("A.*");
    let end_ns = made.calls("~A.interpreted", START_NS, &[11 * MS; 30]);
    made.calls("A.compiled", end_ns, &[11 * MS; 30]);
    let report = report(made, Metric::Wall);
    for (method, holds) in [("A.interpreted", true), ("A.compiled", false)] {
        let row = report.methods.iter().find(|row| row.method == method).unwrap();
        let mean = row.figures.calls.bounds.mean.unwrap();
        assert_eq!(mean.low <= 10.01e6, holds, "{method}: {mean:?}");
    }
}

#[test]
fn the_count_of_a_partly_inlined_method_is_a_lower_bound() {
    let is_lower_bound = |inlined_samples| {
        let mut made = Synthetic::new();
        made.samples(START_NS, inlined_samples, "A.main:1;+A.work:2");
        made.samples(START_NS, 100 - inlined_samples, "A.main:1;A.work:2");
        made.calls("A.main:1;A.work", START_NS, &[MS; 30]);
        let report = report(made, Metric::Wall);
        let work = row(&report, "A.work");
        [&work.figures, &work.paths[0].figures].map(|it| it.calls.count().cell().starts_with('≥'))
    };
    assert_eq!([is_lower_bound(2), is_lower_bound(90)], [[false; 2], [true; 2]]);
}
