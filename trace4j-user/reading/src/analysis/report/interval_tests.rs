//! What a report says, and leaves unsaid, where it knows little.

use super::tests::{kinds, naming, report, row};
use super::*;
use crate::analysis::synthetic::{MS, SECOND, START_NS, Synthetic, US};
use crate::recording::*;

#[test]
fn where_every_call_was_timed_the_intervals_have_no_width() {
    let mut made = naming("A.work");
    made.calls("A.main:1;A.work", START_NS, &[MS, 2 * MS, 6 * MS]);
    let json = serde_json::to_value(row(&report(made, Metric::Wall), "A.work")).unwrap();
    for row in [&json, &json["paths"][0]] {
        for (name, truth) in [
            ("calls", 3.0),
            ("mean", 3e6),
            ("total", 9e6),
            ("p50", 2e6),
            ("p90", 6e6),
            ("p99", 6e6),
        ] {
            let ends = [0, 1].map(|end| row[format!("{name}_interval")][end].as_f64().unwrap());
            assert!(ends.iter().all(|end| (end / truth - 1.0).abs() < 1e-6), "{name}: {ends:?}");
        }
    }
    assert_eq!(json["count_is_rough"], false);
}

#[test]
fn a_count_is_rough_if_a_few_windows_disagree() {
    let is_rough = |windows: usize, slow_ns: u64| {
        let mut made = Synthetic::new();
        made.sampled_windows("A.main:1;A.work", &[slow_ns, 10 * US].repeat(windows / 2));
        let report = report(made, Metric::Wall);
        let work = row(&report, "A.work");
        let Interval { low, high } = work.figures.calls.bounds.calls;
        assert!((low..=high).contains(&work.figures.calls.estimated_calls));
        work.count_is_rough
    };
    assert_eq!([is_rough(6, MS), is_rough(6, 12 * US), is_rough(200, MS)], [true, false, false]);
}

#[test]
fn a_gain_stays_within_what_the_samples_show() {
    let mut made = Synthetic::new();
    for (second, slow_ns) in (0..).zip([MS, 9 * MS, 2 * MS, 30 * MS]) {
        let start_ns = START_NS + second * SECOND;
        made.samples(start_ns, 20, "A.work:1;+A.step");
        let wall_ns = |at| if at % 4 == 0 { slow_ns } else { 10 * US };
        let calls = (0..16).map(|at| made.call("A.work", start_ns + at * 40 * MS, wall_ns(at)));
        let calls = calls.collect();
        let window = Window { selection: Selection::Sampled, ..made.window_of(calls) };
        made.push(Record::Window(window));
    }
    let report = report(made, Metric::Wall);
    let work = row(&report, "A.work");
    let Interval { low, high } = work.gain_interval.unwrap();
    assert!(low < work.gain && work.gain <= high && high <= 800e6, "{low} to {high}");
}

#[test]
fn two_modes_are_found_only_if_several_windows_show_each() {
    let has_modes = |slow_windows: usize| {
        let mut walls_ns = [100 * US; 12];
        walls_ns[..slow_windows].fill(MS);
        let mut made = Synthetic::new();
        made.sampled_windows("A.main:1;A.work", &walls_ns);
        kinds(&report(made, Metric::Wall)).contains(&(FindingKind::TwoModes, "A.work"))
    };
    assert_eq!([has_modes(2), has_modes(6)], [false, true]);
}

#[test]
fn one_slow_call_is_reported_as_what_was_seen() {
    let mut made = naming("A.fetch");
    for (index, wall_ns) in (0..).zip([MS, MS, 3 * SECOND, MS, MS, MS]) {
        let start_ns = START_NS + (index + 1) * 100 * SECOND;
        let mut calls = vec![Invocation { cpu_ns: 0, ..made.call("A.fetch", start_ns, wall_ns) }];
        calls.push(made.call("A.fetch", start_ns + wall_ns, MS));
        made.wait(start_ns, wall_ns, "A.fetch:7;java.lang.Thread.sleep");
        let selection = Selection::Named { unwatched_before_ns: 90 * SECOND };
        let window = Window { selection, close_ns: start_ns + 4 * SECOND, ..made.window_of(calls) };
        made.push(Record::Window(window));
    }
    let report = report(made, Metric::Wall);
    let fetch = row(&report, "A.fetch");
    assert!(
        !fetch.off_cpu_interval.unwrap().is_tight() && !fetch.gain_interval.unwrap().is_tight()
    );
    assert_eq!(kinds(&report), [(FindingKind::Waiting, "A.fetch")]);
    let evidence = &report.findings[0].evidence;
    assert!(evidence.starts_with("3.00 s off the CPU, out of 3.01 s (12 timed)"), "{evidence}");
}

#[test]
fn the_implementations_of_a_named_method_are_named() {
    let watched = |pattern| {
        let mut made = naming(pattern);
        made.calls("A.main:1;app.Circle.area", START_NS, &[MS; 3]);
        let report = report(made, Metric::Wall);
        (row(&report, "app.Circle.area").coverage.map(|it| it.time), report.quality.notes.len())
    };
    assert_eq!([watched("Shape::area"), watched("Shape.side")], [(Some(1.0), 0), (Some(1.0), 1)]);
}

#[test]
fn a_mean_allocation_that_rests_on_one_call_is_a_range() {
    let shown = |rare_bytes| {
        let mut made = Synthetic::new();
        for second in 0..20 {
            let start_ns = START_NS + second * SECOND;
            made.samples(start_ns, 20, "A.work");
            let call = |at| Invocation {
                alloc_bytes: Some(if (second, at) == (7, 3) { rare_bytes } else { 300 }),
                ..made.call("A.work", start_ns + at * MS, 50 * US)
            };
            let calls = (0..16).map(call).collect();
            let window = Window { selection: Selection::Sampled, ..made.window_of(calls) };
            made.writer.push_drawn(window, Draw::new(Trigger::Sample, 0.05, 1.0));
        }
        let report = report(made, Metric::Wall);
        let calls = &row(&report, "A.work").figures.calls;
        Metric::Alloc.show_within(calls.mean_alloc_bytes.unwrap(), calls.mean_alloc_interval)
    };
    assert_eq!(shown(300).unwrap(), "300 B");
    assert!(shown(8_000_000).unwrap().contains('–'));
}

#[test]
fn a_few_samples_that_stand_for_most_of_the_time_leave_a_count_unsure() {
    let width = |periods: &[u64]| {
        let mut made = Synthetic::new();
        for (index, periods) in (0..).zip(periods) {
            (0..*periods).for_each(|_| made.samples(START_NS + index * 10 * MS, 1, "A.work"));
        }
        for second in 0..20 {
            let call = |at| made.call("A.work", START_NS + second * SECOND + at * MS, 200 * US);
            let calls = (0..16).map(call).collect();
            let window = Window { selection: Selection::Sampled, ..made.window_of(calls) };
            made.writer.push_drawn(window, Draw::new(Trigger::Sample, 0.05, 1.0));
        }
        let report = report(made, Metric::Wall);
        let Interval { low, high } = row(&report, "A.work").figures.calls.bounds.calls;
        high / low
    };
    // Four samples hold half of the time, which is as sure as 16 samples alike.
    let unequal = width(&[&[1; 400][..], &[100; 4]].concat());
    assert!((unequal / width(&[50; 16]) - 1.0).abs() < 0.05, "{unequal}");
    assert!(unequal > 1.5 * width(&[2; 400]), "{unequal}");
}
