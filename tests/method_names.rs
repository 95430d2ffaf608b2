//! Which methods a name means, and which methods a sample names.

use std::collections::{BTreeMap, BTreeSet};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use libtest_mimic::Trial;
use trace4j::attach::{Event, Targets, Watcher};
use trace4j::hotspot::{ClassScanner, Hotspot, Memory};
use trace4j::recording::Tier;

use crate::support::{
    Java, Jdk, Jdks, Recorder, Recording, Start, Suite, compile, ensure_mostly, java_sources,
    program_classes, require_root,
};

const UNKNOWN_INLINED: &str = "[inlined frames unknown]";

/// Patterns, and the methods of `Family` that they mean together.
const MEANINGS: [(&str, &[&str], &[&str]); 5] = [
    ("a_jdk_interface", &["java.lang.Runnable.run"], &["Stroke.run()V"]),
    (
        "abstract_and_default",
        &["Family$Polygon.fill", "Family$Shape.describe"],
        &["Square.fill()V", "Shape.describe()V", "Stroke.describe()V"],
    ),
    (
        "inherited",
        &["Family$Square.paint", "Family$Polygon.draw", "Family$Square.describe"],
        &["Polygon.paint()V", "Square.draw()V", "Shape.describe()V"],
    ),
    ("constructors", &["Family.Lottery::new"], &["Lottery.<init>()V", "Lottery.<init>(I)V"]),
    (
        "no_parameters",
        &["Family$Lottery.<init>()", "Family.Square.draw()"],
        &["Lottery.<init>()V", "Square.draw()V"],
    ),
];

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("method_names");
    suite.per_jdk(Jdks::All, "an_interface_with_later_classes", later_classes);
    for (name, patterns, methods) in MEANINGS {
        let jdks = Jdks::all_if(name == "inherited");
        suite.per_jdk(jdks, name, move |jdk| means(jdk, patterns, methods));
    }
    suite.per_jdk(Jdks::Newest, "no_implementation_gets_a_warning", no_implementation);
    suite.per_jdk(Jdks::Newest, "reading_commands_take_the_same_names", reading);
    suite.per_jdk(Jdks::All, "whether_a_method_has_run", has_run);
    suite.per_jdk(Jdks::Newest, "a_suspend_function_gets_a_note", suspending);
    suite.per_jdk(Jdks::All, "inlined_callers_of_arraycopy", callers_of_arraycopy);
    suite.per_jdk(Jdks::All, "unrecorded_callers_of_arraycopy", unrecorded_callers);
    suite.per_jdk(Jdks::All, "an_unrecorded_loop_is_not_its_neighbours", unrecorded_loop);
    suite.per_jdk(Jdks::All, "no_blind_spell_after_linking", linking);
    suite.into_trials()
}

/// Records `Family` until each method of `first` has been timed, and then each of `later`.
fn family(jdk: &Jdk, patterns: &[&str], first: &[&str], later: &[&str]) -> Result<Recording> {
    let folder = tempfile::tempdir()?;
    let signal = folder.path().join("signal");
    let java = jdk.program("Family")?.args([&signal]).out_of_line("Family*::*");
    let options = patterns.iter().flat_map(|pattern| ["--method", pattern]);
    let mut session = Recorder::attached(java).options(options).begin()?;
    let mut wait_for = |methods: &[&str]| {
        let filled = session.wait_for_trace(|trace| {
            let mut missing: BTreeSet<_> =
                methods.iter().map(|it| format!("Family${it}")).collect();
            trace.for_each_call(|call| {
                let method = trace.method(call.invocation.method);
                missing.remove(&format!("{}{}", method.name, method.descriptor));
            })?;
            Ok(missing.is_empty())
        });
        filled.with_context(|| format!("not all of {methods:?} were timed"))
    };
    wait_for(first)?;
    if !later.is_empty() {
        fs::write(&signal, "")?;
        wait_for(later)?;
    }
    session.finish()
}

/// The methods of `Family`'s classes that any window was aimed at.
fn watched(recording: &Recording) -> Result<BTreeSet<String>> {
    let (trace, mut methods) = (recording.trace()?, BTreeSet::new());
    trace.for_each_window(|window, _| {
        let method = trace.method(window.target);
        let name = method.name.strip_prefix("Family$");
        methods.extend(name.map(|name| format!("{name}{}", method.descriptor)));
    })?;
    Ok(methods)
}

fn ensure_watched(recording: &Recording, expected: &[&str]) -> Result<()> {
    let (watched, said) = (watched(recording)?, &recording.tracer.stderr);
    let expected: BTreeSet<_> = expected.iter().map(|name| name.to_string()).collect();
    ensure!(watched == expected, "it watched {watched:?}, and not {expected:?}");
    ensure!(!said.contains("warning"), "it said {said:?}");
    Ok(())
}

fn means(jdk: &Jdk, patterns: &[&str], methods: &[&str]) -> Result<()> {
    ensure_watched(&family(jdk, patterns, methods, &[])?, methods)
}

fn later_classes(jdk: &Jdk) -> Result<()> {
    let first = ["Square.draw()V", "Pen.draw()V"];
    let later = ["Late.draw()V", "$Lambda$main$0.draw()V"];
    ensure_watched(&family(jdk, &["Family$Shape.draw"], &first, &later)?, &[first, later].concat())
}

fn no_implementation(jdk: &Jdk) -> Result<()> {
    let patterns = ["Family$Orphan.draw", "Family$Lottery.run"];
    let recording = family(jdk, &patterns, &["Lottery.run()V"], &[])?;
    let said = &recording.tracer.stderr;
    ensure!(said.matches("Family$Orphan.draw").count() == 1, "it said {said:?}");
    ensure!(watched(&recording)?.len() == 1, "it watched {:?}", watched(&recording)?);
    Ok(())
}

fn reading(jdk: &Jdk) -> Result<()> {
    let both = ["Lottery.<init>()V", "Lottery.<init>(I)V"];
    let recording = family(jdk, &["Family$Lottery.<init>"], &both, &[])?;
    for (pattern, expected) in [
        ("Family.Lottery::new", &["()V", "(I)V"][..]),
        ("Lottery::new()", &["()V"]),
        ("Family.Lottery.<init>(I", &["(I)V"]),
    ] {
        let report = recording.read_with("report", &["--json", "--method", pattern])?;
        let report: serde_json::Value = serde_json::from_str(&report)?;
        let rows = report["methods"].as_array().context("the report has no methods")?;
        let found: BTreeSet<_> = rows.iter().filter_map(|row| row["descriptor"].as_str()).collect();
        ensure!(found.iter().eq(expected), "{pattern} matched {found:?}");
    }
    Ok(())
}

/// Whether each method of `Usage` has run, as the JVM's memory shows it.
fn usage(jdk: &Jdk, flags: &[&str]) -> Result<BTreeMap<String, bool>> {
    let program = jdk.program("Usage")?.flags(["-Xbatch"]).flags(flags).start()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let process = runtime.block_on(async {
        match Watcher::start(Targets::Pids(vec![program.pid()]), false)?.next().await {
            Event::Found(process) => Ok(process),
            _ => bail!("the JVM was not found"),
        }
    })?;
    let jvm = Hotspot::new(Memory::open(process.pid)?, &process.vmstructs)?;
    let classes = ClassScanner::default().new_classes(&jvm);
    let class = classes.into_iter().find(|it| jvm.class_name(*it).as_deref() == Some("Usage"));
    let read = |method| {
        let state = jvm.method_state(method)?;
        Some((jvm.method_info(&state)?.name, state.has_run))
    };
    let methods = class.and_then(|class| jvm.class_methods(class)).context("no class Usage")?;
    methods.into_iter().map(read).collect::<Option<_>>().context("a method cannot be read")
}

fn has_run(jdk: &Jdk) -> Result<()> {
    require_root()?;
    for (flags, counts_calls) in [
        (&[][..], true),
        (&["-XX:TieredStopAtLevel=1"], true),
        (&["-XX:-TieredCompilation"], true),
        (&["-Xint"], false),
        (&["-XX:TieredStopAtLevel=0"], false),
    ] {
        let has_run = usage(jdk, flags)?;
        let called = ["main", "once", "often", "onceAfterInlining"];
        let is_right =
            called.iter().all(|name| has_run[*name]) && !(counts_calls && has_run["never"]);
        ensure!(is_right, "with {flags:?}: {has_run:?}");
    }
    Ok(())
}

fn notes(recording: &Recording, arguments: &[&str]) -> Result<String> {
    let report = recording.read_with("report", &[&["--json"], arguments].concat())?;
    Ok(serde_json::from_str::<serde_json::Value>(&report)?["quality"]["notes"].to_string())
}

fn suspending(jdk: &Jdk) -> Result<()> {
    let programs = program_classes()?;
    let own = compile(&java_sources().join("suspending"), 8, std::slice::from_ref(&programs))?;
    let java = jdk.java().flags(["-cp".into(), env::join_paths([own, programs])?]);
    let recorder = Recorder::attached(java.args(["Fetcher"]));
    let recorder = recorder.options(["--method", "Fetcher.fetch", "--method", "Fetcher.plain"]);
    let recording =
        recorder.until_calls("Fetcher.fetch", 1).until_calls("Fetcher.plain", 1).record()?;
    let all = notes(&recording, &[])?;
    ensure!(all.contains("each resumption counts as a call"), "the notes are {all}");
    ensure!(all.contains("Fetcher.fetch") && !all.contains("Fetcher.plain"), "the notes are {all}");
    let others = notes(&recording, &["--method", "Fetcher.plain"])?;
    ensure!(!others.contains("resumption"), "the notes are {others}");
    Ok(())
}

/// Records `Copies`, and gives the frames between `main` and the stub in each sample of a copy.
fn copies(java: Java, start: Start) -> Result<(Recording, Vec<Vec<String>>)> {
    let java = java.out_of_line("Copies::endRound");
    let recording = Recorder::new(start, java).seconds(1.0).record()?;
    let (trace, mut paths) = (recording.trace()?, Vec::new());
    for sample in trace.samples.iter().filter(|sample| sample.time_ns >= recording.ready_ns) {
        let frames = trace.frames_root_first(sample.stack);
        let names: Vec<_> = frames.iter().map(|at| trace.method(at.method).name.clone()).collect();
        let main = names.iter().position(|name| name == "Copies.main");
        // Until the agent has named it, a stub has the name of the blob that holds it.
        let copies =
            |name: &String| name.contains("_arraycopy") || name.starts_with("StubRoutines");
        let stub = names.iter().position(copies);
        paths.extend(main.zip(stub).map(|(main, stub)| names[main + 1..stub].to_vec()));
    }
    ensure!(paths.len() >= 10, "only {} samples were in a copy", paths.len());
    Ok((recording, paths))
}

fn callers_of_arraycopy(jdk: &Jdk) -> Result<()> {
    let whole = ["Copies.host", "Copies.outer", "Copies.copy"];
    for (tier, host) in [(Tier::C1, "dontinline"), (Tier::C2, "dontinline"), (Tier::C2, "inline")] {
        let java = jdk.program("Copies")?.only_tier(tier).compile_command(host, "Copies::host");
        let (recording, paths) = copies(java, Start::Launched)?;
        let what = format!("whole paths under {tier:?} with {host}");
        ensure_mostly(&what, &paths, 1.0, |path| *path == whole)?;
        let notes = notes(&recording, &[])?;
        ensure!(!notes.contains("arraycopy"), "the notes are {notes}");
    }
    Ok(())
}

/// Code that was compiled before the agent came has records only at its safepoints.
fn unrecorded_callers(jdk: &Jdk) -> Result<()> {
    let java = jdk.program("Copies")?.only_tier(Tier::C2).out_of_line("Copies::host");
    let (recording, paths) = copies(java, Start::Attached)?;
    ensure_mostly("marked paths", &paths, 1.0, |path| *path == ["Copies.host", UNKNOWN_INLINED])?;
    let notes = notes(&recording, &[])?;
    ensure!(notes.contains("did not record which inlined method"), "the notes are {notes}");
    Ok(())
}

/// Under the serial collector a counted loop has no safepoint, and so no record.
fn unrecorded_loop(jdk: &Jdk) -> Result<()> {
    let java = jdk.program("Neighbours")?.only_tier(Tier::C2).flags(["-XX:+UseSerialGC"]);
    let java = java.out_of_line("Neighbours::host").out_of_line("Neighbours::keep");
    let recording = Recorder::attached(java).seconds(0.5).record()?;
    let (trace, mut paths) = (recording.trace()?, Vec::new());
    for sample in &trace.samples {
        let frames = trace.frames_root_first(sample.stack);
        let names = frames.iter().map(|at| trace.method(at.method).name.as_str());
        let names = names.skip_while(|name| *name != "Neighbours.host");
        paths.push(Vec::from_iter(names.filter(|name| *name != "[kernel]")));
    }
    paths.retain(|path| !path.is_empty());
    ensure!(paths.len() >= 10, "only {} samples were in the method", paths.len());
    ensure_mostly("marked paths", &paths, 0.9, |it| *it == ["Neighbours.host", UNKNOWN_INLINED])
}

fn linking(jdk: &Jdk) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let signal = folder.path().join("signal");
    let java = jdk.program("Linking")?.args([&signal]).out_of_line("Linking::task");
    let mut session = Recorder::attached(java).options(["--method", "Linking.task"]).begin()?;
    session.wait_for_calls("Linking.task", 1, None)?;
    fs::write(&signal, "")?;
    session.program().wait_for_stdout("done\n")?;
    let mut calls = session.finish()?.calls_of("Linking.task", 1)?;
    calls.retain(|call| call.wall_ns > 1_000_000);
    ensure!(calls.len() >= 180, "only {} of 200 calls were timed", calls.len());
    Ok(())
}
