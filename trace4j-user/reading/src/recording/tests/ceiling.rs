//! Named counts of format 1 that the samples refute, and those that they cannot.

use super::*;
use crate::analysis::report::Report;
use crate::analysis::{Interval, Metric};

/// Twenty windows that see a call every 100 µs for 10 ms of each second, and so claim 200,000.
fn add_windows(made: &mut Synthetic, first_gap_ns: u64, cpu_ns: impl Fn(u64) -> u64) {
    add_windows_with_traps(made, first_gap_ns, 0, cpu_ns);
}

fn add_windows_with_traps(
    made: &mut Synthetic,
    first_gap_ns: u64,
    trap_cost_ns: u32,
    cpu_ns: impl Fn(u64) -> u64,
) {
    for index in 0..20 {
        let open_ns = START_NS + index * SECOND + 990 * MS;
        let call = |n| made.call("A.work", open_ns + n * 100 * US, cpu_ns(index * 100 + n));
        let calls = (0..100).map(call).collect();
        let unwatched_before_ns = if index == 0 { first_gap_ns } else { 990 * MS };
        let selection = Selection::Named { unwatched_before_ns };
        let end = [WindowEnd::Full, WindowEnd::Deadline][index as usize % 2];
        let close_ns = open_ns + 10 * MS;
        let window = Window { open_ns, close_ns, selection, end, ..made.window_of(calls) };
        made.push(Record::Window(Window { trap_cost_ns, ..window }));
    }
}

fn recording(cpu_ns: impl Fn(u64) -> u64, samples: &[(u64, &str)]) -> Synthetic {
    let named_methods = vec!["A.work".into()];
    let mut made = Synthetic::with_header(Header { named_methods, ..Synthetic::header() });
    samples.iter().for_each(|(count, path)| made.samples(START_NS, *count, path));
    add_windows(&mut made, 990 * MS, cpu_ns);
    made
}

/// The count has to be within a tenth of the truth, and its interval has to hold that.
#[track_caller]
fn assert_count(made: Synthetic, truth: f64) {
    let report = Report::new(&made.open(), Metric::Wall).unwrap();
    let calls = &report.methods.iter().find(|row| row.method == "A.work").unwrap().figures.calls;
    let (count, Interval { low, high }) = (calls.estimated_calls, calls.bounds.calls);
    assert!(
        (count / truth - 1.0).abs() < 0.1 && (low..high).contains(&truth),
        "{low} {count} {high}"
    );
}

#[test]
fn a_count_is_held_to_the_time_that_the_samples_show() {
    // 600 samples are 6 s, which is room for 120,000 calls of 50 µs.
    assert_count(recording(|_| 50 * US, &[(600, "A.work")]), 120e3);
    assert_count(recording(|_| 50 * US, &[(600, "A.work"), (400, "A.main:1;+A.work")]), 120e3);
}

#[test]
fn a_count_stands_where_the_samples_cannot_refute_it() {
    assert_count(recording(|_| 50 * US, &[(950, "A.work")]), 200e3);
    assert_count(recording(|_| 50 * US, &[(600, "A.work:1;A.work")]), 200e3);
    assert_count(
        recording(|n| if n == 99 { 100 * MS } else { 50 * US }, &[(1000, "A.work")]),
        200e3,
    );
}

#[test]
fn a_short_call_in_the_kernel_may_take_a_trap_less_when_it_is_not_timed() {
    // 200,000 calls of 8 µs, which take 16 µs when they are timed.
    let holds_the_truth = |path| {
        let named_methods = vec!["A.work".into()];
        let mut made = Synthetic::with_header(Header { named_methods, ..Synthetic::header() });
        made.samples(START_NS, 160, path);
        add_windows_with_traps(&mut made, 990 * MS, 8_000, |_| 16 * US);
        let report = Report::new(&made.open(), Metric::Wall).unwrap();
        let row = report.methods.iter().find(|row| row.method == "A.work").unwrap();
        let bounds = row.figures.calls.bounds;
        (bounds.calls.high >= 200e3, bounds.mean.unwrap().low.round() <= 8e3)
    };
    assert_eq!(holds_the_truth("A.work;[kernel]"), (true, true));
    assert!(!holds_the_truth("A.work").1, "a call in user mode got the same allowance");
}

#[test]
fn samples_that_were_lost_or_cut_short_may_have_been_the_methods() {
    let mut lossy = recording(|_| 50 * US, &[(600, "A.work")]);
    lossy.push(Record::Loss(Loss { jvm: None, reason: "records".into(), count: 400 }));
    let truncated = recording(|_| 50 * US, &[(600, "A.work"), (400, "[truncated];B.f")]);
    [lossy, truncated].into_iter().for_each(|made| assert_count(made, 200e3));
}

#[test]
fn a_report_tells_a_lowered_count_and_an_unchecked_one() {
    let verdict = |samples: &[(u64, &str)]| {
        let report = Report::new(&recording(|_| 50 * US, samples).open(), Metric::Wall).unwrap();
        let coverage = report.methods.iter().find_map(|row| row.coverage).unwrap();
        (coverage.is_count_lowered, (100.0 * coverage.unchecked_share).round())
    };
    assert_eq!(verdict(&[(1000, "A.work")]), (false, 0.0));
    assert_eq!(verdict(&[(600, "A.work")]), (true, 0.0));
    // One call in a hundred was seen.
    assert_eq!(verdict(&[(600, "A.work"), (400, "[truncated];B.f")]), (false, 99.0));
}

#[test]
fn a_gap_from_before_the_file_adds_no_calls_to_it() {
    let mut made = Synthetic::new();
    made.samples(START_NS, 1000, "A.work");
    add_windows(&mut made, 10_990 * MS, |_| 50 * US);
    assert_count(made, 200e3);
}

#[test]
fn threads_with_unlike_calls_keep_their_counts() {
    let mut made = recording(|_| 50 * US, &[(1000, "A.work")]);
    made.use_thread("second");
    made.samples(START_NS + US, 200, "A.work");
    add_windows(&mut made, 990 * MS, |_| 10 * US);
    assert_count(made, 400e3);
}
