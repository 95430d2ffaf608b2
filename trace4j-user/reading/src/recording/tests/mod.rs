mod ceiling;
mod damage;
mod headway;
mod later_releases;
mod ranges;
mod simulation;

use std::path::{Path, PathBuf};

use super::*;
use crate::analysis::synthetic::{MS, SECOND, START_NS, Synthetic, US};

/// Every kind of record, in several chunks.
fn everything() -> Vec<u8> {
    let (counters, named_methods) = (vec!["instructions".into()], vec!["A.get".into()]);
    let mut made =
        Synthetic::with_header(Header { counters, named_methods, ..Synthetic::header() });
    let (jvm, method, inlined) = (made.jvm, made.method("A.get"), vec![made.method("A.hash")]);
    let (tier, time_ns) = (Tier::C2, Some(START_NS));
    let code = Compilation {
        jvm,
        compile_id: 3,
        method,
        tier,
        osr: false,
        time_ns,
        size_bytes: 3,
        inlined,
    };
    made.push(Record::Compilation(code));
    let (bytes, sources) = (vec![0x01, 0xc3, 0xc3], vec![(3, made.stack("A.get:2;+A.hash:7"))]);
    made.push(Record::CodeBody(CodeBody { jvm, compile_id: 3, address: 0x7000, bytes, sources }));
    made.push(Record::Note(Note { jvm: Some(jvm), text: "a note".into() }));
    for round in 0..4 {
        let start_ns = START_NS + round * SECOND;
        let code = Some(CodePosition { compile_id: 3, offset_bytes: 2 });
        let sample = Sample { code, ..made.sample(start_ns + US, "A.main:1;A.get:2;+A.hash:7") };
        let allocated_kib = (round != 0).then_some(3);
        made.writer.push_sample(sample, SampleContext { is_early: Some(true), allocated_kib });
        made.push(Record::Sample(Sample { on_event: true, ..sample }));
        made.samples(start_ns + 10 * MS, 3, "[truncated];~A.main:1;A.get:3;A.load:5;%read");
        made.wait(start_ns + 40 * MS, 5 * MS, "A.main:1;A.get:4");
        made.push(Record::GcPause(GcPause { jvm, start_ns: start_ns + 50 * MS, duration_ns: MS }));
        let slow = made.call("A.main:1;A.get", start_ns, 60 * MS);
        let slow = Invocation { cpu_ns: 50 * MS, alloc_bytes: Some(64), counters: vec![9], ..slow };
        let callee = made.call("A.main:1;A.get:3;A.load", start_ns + 10 * MS, 30 * MS);
        let window = Window { selection: Selection::Sampled, ..made.window_of(vec![slow, callee]) };
        made.push(Record::Window(window));
        let fast =
            (0..5).map(|index| made.call("A.main:2;A.get", start_ns + (100 + index) * MS, MS));
        let fast = fast.collect();
        let selection = Selection::Named { unwatched_before_ns: 40 * MS };
        let window = Window { selection, end: WindowEnd::Full, ..made.window_of(fast) };
        if round % 2 == 0 {
            made.push(Record::Window(window));
        } else {
            let in_progress = Some(InProgress { wall_ns: 20 * MS, cpu_ns: MS });
            let draw =
                Draw { planned_ns: 9 * MS, in_progress, ..Draw::new(Trigger::Timer, 0.5, 0.5) };
            let span = CallSpan { allocated_bytes: Some(256), idle_sleeps: 4, early_cpu_ns: MS };
            made.writer.push_drawn(window, Draw { span: Some(span), ..draw });
            let samples = vec![(method, 4)];
            made.writer.push_reach(Reach {
                jvm,
                thread_ns: SECOND,
                unarmed_thread_ns: MS,
                samples,
            });
        }
        let end_ns = start_ns + SECOND;
        made.push(Record::Overhead(Overhead {
            end_ns,
            interval_ns: SECOND,
            traps_ns: MS,
            ..Overhead::default()
        }));
        made.push(Record::Loss(Loss { jvm: Some(jvm), reason: "samples".into(), count: 1 }));
        made.push(Record::Progress(Progress { time_ns: end_ns, loader_cpu_ns: MS }));
        made.writer.flush().unwrap();
    }
    made.into_bytes()
}

fn records(bytes: &[u8]) -> Vec<Record> {
    let (mut chunks, mut records) = (Chunks::new(bytes).unwrap(), Vec::new());
    let mut keep = |record| {
        records.push(record);
        Ok(())
    };
    while chunks.next_chunk(&mut keep).unwrap() {}
    records
}

fn saved(folder: &Path, name: &str, bytes: &[u8]) -> PathBuf {
    std::fs::write(folder.join(name), bytes).unwrap();
    folder.join(name)
}

fn calls(trace: &Trace) -> Vec<(Invocation, u64)> {
    let mut calls = Vec::new();
    trace.for_each_call(|call| calls.push((call.invocation.clone(), call.window.id))).unwrap();
    calls
}

#[test]
fn records_come_back_as_they_were_written() {
    let mut written = records(&everything());
    // Times out of order and at the ends of the range must survive the deltas too.
    let mut odd = Synthetic::new();
    let extreme = Invocation { end_ns: u64::MAX, wall_ns: 3, cpu_ns: 0, ..odd.call("A.f", 7, 0) };
    let calls = vec![odd.call("A.f", u64::MAX, 0), extreme];
    let (sample, window) = (odd.sample(0, "A.f"), odd.window_of(calls));
    written.splice(1..1, [Record::Sample(sample), Record::Window(window)]);
    let Record::Header(header) = written[0].clone() else { panic!("no header") };
    let mut writer = Writer::new(Vec::new(), header).unwrap();
    written[1..written.len() - 1].iter().for_each(|record| writer.push(record.clone()));
    assert_eq!(records(&writer.finish().unwrap()), written);
}

#[test]
fn a_trace_holds_what_was_recorded() {
    let folder = tempfile::tempdir().unwrap();
    let trace = Trace::open(&[saved(folder.path(), "a.t4j", &everything())]).unwrap();
    assert_eq!(trace.warnings, [""; 0]);
    assert_eq!(
        (trace.samples.len(), trace.event_samples.len(), trace.invocation_count),
        (16, 4, 28)
    );
    assert_eq!((trace.end_ns - trace.start_ns, trace.recorded_ns()), (4 * SECOND, 4 * SECOND));
    let frames = trace.frames_root_first(trace.samples[0].stack);
    let path: Vec<_> =
        frames.iter().map(|at| (trace.method(at.method).name.as_str(), at.line)).collect();
    assert_eq!(path, [("A.main", 1), ("A.get", 2), ("A.hash", 7)]);
    let mut paused_ns = 0;
    trace.for_each_call(|call| paused_ns += call.gc_pause_ns).unwrap();
    assert_eq!(paused_ns, 4 * MS);
    let slow = &calls(&trace)[0].0;
    assert_eq!(
        (slow.wall_ns, slow.cpu_ns, slow.alloc_bytes, &slow.counters[..]),
        (60 * MS, 50 * MS, Some(64), &[9][..])
    );
}

#[test]
fn files_merge_by_name_onto_one_clock() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name, header: Header, first_method| {
        let start_ns = header.start_ns;
        let mut made = Synthetic::with_header(header);
        made.method(first_method);
        made.calls("A.main:1;A.get", start_ns + MS, &[MS]);
        saved(folder.path(), name, &made.into_bytes())
    };
    let first = Synthetic::header();
    let later = |seconds| first.start_unix_ns + seconds * SECOND;
    let rotated =
        Header { start_ns: START_NS + 9 * SECOND, start_unix_ns: later(9), ..first.clone() };
    let other_host = Header { run: 2, start_ns: 5, start_unix_ns: later(2), ..first.clone() };
    file("a.t4j", rotated, "B.x");
    file("b.t4j", other_host, "C.y");
    let original = file("c.t4j", first.clone(), "D.z");
    file("copy.t4j", first.clone(), "D.z");
    saved(folder.path(), "foreign.t4j", b"not a recording");
    saved(folder.path(), "notes.txt", b"ignored");

    let trace = Trace::open(&[folder.path(), &original]).unwrap();
    assert_eq!((trace.headers.len(), trace.jvms.len()), (3, 2));
    assert!(matches!(&trace.warnings[..], [only] if only.contains("foreign.t4j is left out")));
    let calls = calls(&trace);
    let starts_ms: Vec<_> = calls.iter().map(|(call, _)| (call.start_ns - START_NS) / MS).collect();
    assert_eq!(starts_ms, [1, 2001, 9001]);
    assert!(
        calls
            .iter()
            .all(|(call, _)| (call.method, call.stack) == (calls[0].0.method, calls[0].0.stack))
    );
    assert_ne!(calls[0].1, calls[1].1, "windows of two runs share an id");
}

#[test]
fn a_partial_copy_does_not_hide_the_whole() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), everything());
    for (name, bytes) in
        [("a.t4j", whole.len() / 2), ("b.t4j", whole.len()), ("c.t4j", whole.len() - 9)]
    {
        saved(folder.path(), name, &whole[..bytes]);
    }
    let trace = Trace::open(&[folder.path()]).unwrap();
    assert_eq!((trace.invocation_count, trace.warnings), (28, Vec::new()));
}

#[cfg(unix)]
#[test]
fn a_fifo_is_not_waited_for() {
    let folder = tempfile::tempdir().unwrap();
    let fifo = folder.path().join("a.t4j");
    assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    saved(folder.path(), "b.t4j", &everything());
    let warnings = Trace::open(&[folder.path()]).unwrap().warnings;
    assert!(matches!(&warnings[..], [only] if only.contains("not a regular file")));
    assert!(format!("{:#}", Trace::open(&[fifo]).err().unwrap()).contains("not a regular file"));
}

#[test]
fn what_is_no_recording_is_refused_with_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let error = |path: &Path| format!("{:#}", Trace::open(&[path]).err().unwrap());
    assert!(error(folder.path()).contains("holds no *.t4j"));
    assert!(error(&folder.path().join("absent")).contains("No such file"));
    assert!(error(&saved(folder.path(), "a", b"")).ends_with("it is empty"));
    assert!(
        error(&saved(folder.path(), "a", b"FLR\0 some other tool"))
            .ends_with("not a trace4j recording")
    );
    assert!(
        error(&saved(folder.path(), "a", b"TRACE4J\0\x63\0\0\0")).contains("format version 99")
    );
}
