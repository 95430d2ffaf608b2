use super::super::loop_model::tests::stack;
use super::*;
use crate::capture::sink::JvmLabel;
use crate::naming::Written;
use crate::recording::{Jvm, ThreadRole};

const MS: u64 = 1_000_000;
const CARRIER: &str = "java.util.concurrent.ForkJoinPool.runWorker";
const TASK: &str = "java.lang.VirtualThread.run;A$$Lambda.run;A.serve";

fn path(names: &str) -> Path {
    stack(names).pop()
}

fn names(path: &Path) -> String {
    Vec::from_iter(java_frames(path).iter().map(|frame| name(frame).to_owned())).join(";")
}

fn carrier_call(start_ms: u64, end_ms: u64, parts: Vec<Part>) -> Caught {
    let (start_ns, end_ns, exit) = (start_ms * MS, end_ms * MS, SlowExit::Return);
    Caught {
        path: path(CARRIER),
        start_ns,
        end_ns,
        wall_min_ns: 0,
        wall_max_ns: None,
        exit,
        parts,
        readings: Readings::default(),
    }
}

#[test]
fn a_wait_is_told_by_the_frames_around_the_unmount() {
    let park = "java.util.concurrent.locks.LockSupport.park;java.lang.VirtualThread.park";
    for (inner, activity) in [
        (format!("java.util.concurrent.locks.ReentrantLock.lock;{park}"), Activity::Lock),
        (format!("java.util.concurrent.CompletableFuture.get;{park}"), Activity::Future),
        (format!("sun.nio.ch.NioSocketImpl.read;sun.nio.ch.Poller.poll;{park}"), Activity::Socket),
        ("java.lang.Thread.sleep;java.lang.VirtualThread.parkNanos".into(), Activity::Sleep),
        ("java.lang.Object.wait;java.lang.Object.wait0".into(), Activity::Condition),
        ("java.lang.Thread.yield;java.lang.VirtualThread.tryYield".into(), Activity::RunQueue),
        ("A.lookUp".into(), Activity::Monitor),
    ] {
        let frames = stack(&format!("{TASK};{inner}"));
        assert_eq!(activity_of(&frames), activity, "{inner}");
    }
}

#[test]
fn a_parked_task_idles_only_where_a_loop_would() {
    let idles = |activity, inner: &str, wall_ms: u64, rounds: usize| {
        let part = Part::new(activity, path(&format!("{TASK}{inner}")), wall_ms * MS);
        let wait = |_| NamedWait { part: part.clone(), seen_ns: (0, 0) };
        is_idling(&Vec::from_iter((0..rounds).map(wait)), wall_ms * MS * rounds as u64)
    };
    assert!(idles(Activity::Queue, "", 60, 1) && !idles(Activity::Queue, ";A.borrow", 9000, 1));
    assert!(idles(Activity::Sleep, "", 4000, 1) && !idles(Activity::Sleep, "", 2000, 1));
    assert!(idles(Activity::Condition, "", 600, 2) && !idles(Activity::Condition, "", 9000, 1));
    assert!(!idles(Activity::Lock, "", 9000, 2) && !idles(Activity::Socket, "", 9000, 2));
}

#[test]
fn a_task_takes_in_its_carriers_call_and_samples_and_no_others() {
    let (mut tasks, mut paths) = (Tasks::default(), Paths::default());
    let stretch =
        Stretch { carrier_tid: 7, start_ns: 40 * MS, end_ns: 100 * MS, off_cpu_ns: 25 * MS };
    let pinned = Part::new(Activity::Monitor, path("A.serve;A.lookUp"), 20 * MS);
    assert!(tasks.hold(7, carrier_call(39, 100, vec![pinned])).is_none());
    assert!(tasks.hold(8, carrier_call(39, 100, Vec::new())).is_none());
    tasks.add_claim(stretch);
    tasks.add_sample(7, 90 * MS, Part::sample(path("A.serve;A.render"), 1));
    tasks.add_sample(8, 90 * MS, Part::sample(path("A.serve;A.other"), 1));
    tasks.add_sample(7, 20 * MS, Part::sample(path("A.serve;A.other"), 1));
    let jvm = Rc::new(JvmLabel {
        jvm: Jvm::default(),
        pod: Default::default(),
        written: Written::default(),
    });
    let (role, written) = (ThreadRole::Application, Written::default());
    let sleep = Part::new(Activity::Sleep, path(&format!("Continuation.enter;{TASK}")), 30 * MS);
    tasks.add_task(NamedTask {
        readings: Readings::default(),
        thread: Rc::new(ThreadLabel { jvm, tid: 1, name: String::new(), role, written }),
        start_ns: 0,
        end_ns: 100 * MS,
        exit: SlowExit::Unseen,
        unmounted_ns: 35 * MS,
        waits: vec![NamedWait { part: sleep, seen_ns: (10 * MS, 40 * MS) }],
        stretches: vec![stretch],
    });
    assert!(tasks.take_unclaimed(110 * MS).is_empty());
    assert!(tasks.take_task(110 * MS, &mut paths).is_none());
    let (_, call) = tasks.take_task(200 * MS, &mut paths).unwrap();
    assert_eq!((names(&call.path), call.wall_min_ns), (TASK.into(), 80 * MS));
    let part = |it: &Part| (it.activity, names(&it.path).replace(TASK, "T"), it.wall_ns / MS);
    let expected = [
        (Activity::Sleep, "T", 30),
        (Activity::Monitor, "T;A.lookUp", 20),
        (Activity::Running, "T;A.render", 40),
        (Activity::Unknown, "", 10),
    ];
    assert_eq!(
        Vec::from_iter(call.parts.iter().map(part)),
        expected.map(|(activity, names, ms)| (activity, names.to_owned(), ms))
    );
    assert_eq!(Vec::from_iter(tasks.take_unclaimed(700 * MS).iter().map(|it| it.0)), [8]);
}
