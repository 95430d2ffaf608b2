use super::*;
use crate::analysis::Filter;
use crate::analysis::synthetic::{MS, START_NS, Synthetic};

const CALL: &str = "java.lang.Thread.run:1;app.Shop.buy";

/// Each part is an activity, a path inside the call, and milliseconds.
fn add_call(made: &mut Synthetic, exit: SlowExit, at_ms: u64, parts: &[(Activity, &str, u64)]) {
    let call = exact_call(made, exit, at_ms, parts);
    made.writer.push_slow_call(call);
}

fn exact_call(
    made: &mut Synthetic,
    exit: SlowExit,
    at_ms: u64,
    parts: &[(Activity, &str, u64)],
) -> SlowCall {
    let part = |&(activity, inside, time_ms): &(Activity, &str, u64)| SlowPart {
        activity,
        stack: if inside.is_empty() {
            StackId::EMPTY
        } else {
            made.stack(&format!("{CALL}:7;{inside}"))
        },
        wall_ns: time_ms * MS,
        count: 1,
        holder: None,
        peer: String::new(),
    };
    let parts = Vec::from_iter(parts.iter().map(part));
    let (start_ns, wall_ns) = (START_NS + at_ms * MS, parts.iter().map(|it| it.wall_ns).sum());
    let (thread, stack, end_ns) = (made.thread, made.stack(CALL), start_ns + wall_ns);
    let (wall_min_ns, wall_max_ns) = (wall_ns, Some(wall_ns));
    SlowCall {
        served: None,
        thread,
        stack,
        start_ns,
        end_ns,
        wall_min_ns,
        wall_max_ns,
        exit,
        parts,
    }
}

fn listed(view: &View) -> Vec<String> {
    let causes = causes(&view.trace, &Vec::from_iter(slow_calls(view)));
    Vec::from_iter(
        causes.iter().map(|it| format!("{} {}, as in {}", it.calls, it.cause, it.lengths.example)),
    )
}

fn mixed() -> Synthetic {
    let mut made = Synthetic::new();
    let query = "+app.Orders.find:9;org.h2.Session.send:3;java.net.Socket.read";
    add_call(
        &mut made,
        SlowExit::Return,
        0,
        &[(Activity::Socket, query, 60), (Activity::Running, "app.Cart.sum", 10)],
    );
    add_call(&mut made, SlowExit::Exception, 100, &[(Activity::Socket, query, 90)]);
    add_call(
        &mut made,
        SlowExit::Return,
        200,
        &[(Activity::Jvm, "app.Cart.sum", 50), (Activity::Unknown, "", 30)],
    );
    made.push(Record::GcPause(GcPause {
        jvm: made.jvm,
        start_ns: START_NS + 205 * MS,
        duration_ns: 70 * MS,
    }));
    made.push(Record::Progress(Progress { time_ns: START_NS + 300 * MS, loader_cpu_ns: 0 }));
    made
}

#[test]
fn causes_name_the_applications_frame_and_filters_keep_the_numbers() {
    let socket = "2 waiting for a socket in Orders.find, as in 1";
    assert_eq!(listed(&mixed().open()), [socket, "1 stopped by GC pauses, as in 3"]);
    let filter =
        Filter { methods: vec!["Cart.sum".into()], from: "50ms".parse().ok(), ..Filter::default() };
    assert_eq!(listed(&mixed().open_with(filter).unwrap()), ["1 stopped by GC pauses, as in 3"]);
}

#[test]
fn a_tree_has_inlined_frames_and_ends_in_its_waits() {
    fn lines(node: &Node, level: usize) -> String {
        let inlined = if node.inlined { "+" } else { "" };
        let own = format!("{level} {inlined}{}:{} {}\n", node.method, node.line, node.wall_ns / MS);
        own + &node.children.iter().map(|child| lines(child, level + 1)).collect::<String>()
    }
    let view = mixed().open();
    let row = slow_calls(&view).next().unwrap().row(&view.trace);
    let tree = "0 app.Shop.buy:0 70\n1 +app.Orders.find:7 60\n2 org.h2.Session.send:9 60\n\
                3 java.net.Socket.read:3 60\n4 [waiting for a socket]:0 60\n1 app.Cart.sum:7 10\n";
    assert_eq!((lines(&row.tree, 0).as_str(), row.cpu_ns), (tree, 10 * MS));
}

#[test]
fn a_deep_tree_is_a_flat_list_in_json() {
    let mut made = Synthetic::new();
    let deep = Vec::from_iter((1..=300).map(|at| format!("app.Filter.m{at}"))).join(";");
    let parts = [(Activity::Sleep, deep.as_str(), 60), (Activity::Running, "app.Cart.sum", 10)];
    add_call(&mut made, SlowExit::Return, 0, &parts);
    let view = made.open();
    let json = serde_json::to_string(&slow_calls(&view).next().unwrap().row(&view.trace)).unwrap();
    let row: serde_json::Value = serde_json::from_str(&json).unwrap();
    let nodes = row["tree"].as_array().unwrap();
    let depths = nodes.iter().map(|node| node["depth"].as_u64().unwrap());
    assert!(depths.eq((0..=301).chain([1])));
    assert_eq!([&nodes[300]["method"], &nodes[301]["kind"]], ["app.Filter.m300", "sleep"]);
}

#[test]
fn a_call_that_is_listed_again_counts_once() {
    let mut made = Synthetic::new();
    add_call(&mut made, SlowExit::Unfinished, 0, &[(Activity::Lock, "app.Cart.sum", 100)]);
    add_call(&mut made, SlowExit::Return, 0, &[(Activity::Lock, "app.Cart.sum", 300)]);
    add_call(&mut made, SlowExit::Unfinished, 400, &[(Activity::Lock, "app.Cart.sum", 100)]);
    add_call(&mut made, SlowExit::Return, 900, &[(Activity::Lock, "app.Cart.sum", 50)]);
    let view = made.open();
    assert_eq!(Vec::from_iter(slow_calls(&view).map(|it| it.call.wall_ns() / MS)), [300, 100, 50]);
}

#[test]
fn a_length_is_a_lower_bound_where_the_call_may_have_gone_on_unseen() {
    let shown = |min_ms: u64, max_ms: u64, exit| {
        Length::new(70 * MS, (min_ms * MS, Some(max_ms * MS)), exit).in_words()
    };
    assert_eq!(shown(40, 100, SlowExit::Unseen), "≥ 40.0 ms");
    assert_eq!(shown(40, 70, SlowExit::Unfinished), "≥ 40.0 ms");
    assert_eq!(shown(40, 75, SlowExit::Unfinished), "≥ 40.0 ms");
    assert_eq!(shown(70, 100, SlowExit::Return), "≥ 70.0 ms");
    assert_eq!(shown(40, 72, SlowExit::Unseen), "70.0 ms");
    assert_eq!(shown(40, 80, SlowExit::Return), "70.0 ms");
}

#[test]
fn calls_that_are_still_running_leave_a_median_or_a_maximum_open() {
    let shown = |calls: &[(SlowExit, u64)]| {
        let mut made = Synthetic::new();
        for (index, (exit, time_ms)) in (0..).zip(calls) {
            add_call(&mut made, *exit, 1000 * index, &[(Activity::Lock, "app.Cart.sum", *time_ms)]);
        }
        let view = made.open();
        causes(&view.trace, &Vec::from_iter(slow_calls(&view)))[0].lengths.in_words().join(", ")
    };
    let (ended, running) = (SlowExit::Return, SlowExit::Unfinished);
    assert_eq!(shown(&[(ended, 50), (ended, 60), (ended, 90)]), "60.0 ms, 90.0 ms");
    assert_eq!(shown(&[(ended, 50), (ended, 60), (running, 90)]), "60.0 ms, ≥ 90.0 ms");
    assert_eq!(shown(&[(running, 50), (ended, 60), (ended, 90)]), "≥ 60.0 ms, ≥ 90.0 ms");
    assert_eq!(shown(&[(running, 50), (ended, 60), (ended, 62)]), "60.0 ms, ≥ 62.0 ms");
}

#[test]
fn the_lower_bound_of_a_group_rests_on_proven_lengths_alone() {
    let shown = |calls: &[(SlowExit, [u64; 3])]| {
        let mut made = Synthetic::new();
        for (index, &(exit, [min_ms, wall_ms, max_ms])) in (0..).zip(calls) {
            let parts = [(Activity::Lock, "app.Cart.sum", wall_ms)];
            let call = exact_call(&mut made, exit, 1000 * index, &parts);
            let (wall_min_ns, wall_max_ns) = (min_ms * MS, Some(max_ms * MS));
            made.writer.push_slow_call(SlowCall { wall_min_ns, wall_max_ns, ..call });
        }
        let view = made.open();
        causes(&view.trace, &Vec::from_iter(slow_calls(&view)))[0].lengths.in_words().join(", ")
    };
    let (ended, running) = (SlowExit::Return, SlowExit::Unfinished);
    assert_eq!(shown(&[(ended, [40, 70, 100]), (running, [50; 3])]), "≥ 40.0 ms, ≥ 50.0 ms");
    let around = [(ended, [55; 3]), (running, [60, 100, 140]), (ended, [105; 3])];
    assert_eq!(shown(&around), "≥ 60.0 ms, ≥ 105 ms");
}
