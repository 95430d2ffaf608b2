//! Named counts that the samples refute, and those that they cannot.

use super::*;
use crate::analysis::Metric;
use crate::analysis::report::Report;

/// Twenty windows that see a call every 100 µs for 10 ms of each second, and so claim 200,000.
fn add_windows(made: &mut Synthetic, first_gap_ns: u64, cpu_ns: impl Fn(u64) -> u64) {
    for index in 0..20 {
        let open_ns = START_NS + index * SECOND + 990 * MS;
        let call = |n| made.call("A.work", open_ns + n * 100 * US, cpu_ns(index * 100 + n));
        let calls = (0..100).map(call).collect();
        let unwatched_before_ns = if index == 0 { first_gap_ns } else { 990 * MS };
        let selection = Selection::Named { unwatched_before_ns };
        let end = [WindowEnd::Full, WindowEnd::Deadline][index as usize % 2];
        let close_ns = open_ns + 10 * MS;
        let window = Window { open_ns, close_ns, selection, end, ..made.window_of(calls) };
        made.push(Record::Window(window));
    }
}

fn recording(cpu_ns: impl Fn(u64) -> u64, samples: &[(u64, &str)]) -> Synthetic {
    let named_methods = vec!["A.work".into()];
    let mut made = Synthetic::with_header(Header { named_methods, ..Synthetic::header() });
    samples.iter().for_each(|(count, path)| made.samples(START_NS, *count, path));
    add_windows(&mut made, 990 * MS, cpu_ns);
    made
}

/// To the nearest ten thousand.
fn count(made: Synthetic) -> f64 {
    let mut count = 0.0;
    made.open().for_each_call(|call| count += call.weight).unwrap();
    (count / 1e4).round() * 1e4
}

#[test]
fn a_count_is_held_to_the_time_that_the_samples_show() {
    // 600 samples are 6 s, which is room for 120,000 calls of 50 µs.
    for samples in [
        &[(600, "A.work")][..],
        &[(500, "A.work"), (100, "[truncated];B.f")],
        &[(600, "A.work"), (400, "A.main:1;+A.work")],
    ] {
        assert_eq!(count(recording(|_| 50 * US, samples)), 120e3, "{samples:?}");
    }
}

#[test]
fn a_count_stands_where_the_samples_cannot_refute_it() {
    let one_is_slow = |n| if n == 99 { 100 * MS } else { 50 * US };
    let mut lossy = recording(|_| 50 * US, &[(600, "A.work")]);
    lossy.push(Record::Loss(Loss { jvm: None, reason: "records".into(), count: 400 }));
    for (case, made) in [
        ("chance", recording(|_| 50 * US, &[(900, "A.work")])),
        ("more time", recording(|_| 50 * US, &[(2000, "A.work")])),
        ("few samples", recording(|_| 50 * US, &[(50, "A.work")])),
        ("short calls", recording(|_| 9 * US, &[(100, "A.work")])),
        ("recursion", recording(|_| 50 * US, &[(300, "A.work:1;A.work")])),
        ("a slow call", recording(one_is_slow, &[(1000, "A.work")])),
        ("lost samples", lossy),
    ] {
        assert_eq!(count(made), 200e3, "{case}");
    }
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
    assert_eq!(verdict(&[(50, "A.work")]), (false, 99.0));
    assert_eq!(verdict(&[(600, "A.work"), (400, "[truncated];B.f")]), (false, 99.0));
}

#[test]
fn a_gap_from_before_the_file_is_not_held_against_its_samples() {
    let mut made = Synthetic::new();
    made.samples(START_NS, 1000, "A.work");
    add_windows(&mut made, 10_990 * MS, |_| 50 * US);
    assert_eq!(count(made), 300e3);
}

#[test]
fn threads_share_a_ceiling_only_if_their_calls_are_alike() {
    let with_second_thread = |cpu_ns: u64, samples| {
        let mut made = recording(|_| 50 * US, &[(600, "A.work")]);
        made.use_thread("second");
        made.samples(START_NS + US, samples, "A.work");
        add_windows(&mut made, 990 * MS, |_| cpu_ns);
        count(made)
    };
    assert_eq!(with_second_thread(10 * US, 200), 120e3 + 200e3);
    assert_eq!(with_second_thread(50 * US, 50), 130e3);
}
