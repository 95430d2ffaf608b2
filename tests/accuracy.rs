//! Durations and call paths of methods whose duration the program knows.

use anyhow::Result;
use libtest_mimic::Trial;
use trace4j::recording::Tier;

use crate::support::{
    Java, Jdk, Jdks, Recorder, Start, Suite, ensure_accurate, ensure_mostly, ensure_work_accurate,
    marked_line, pair_with_log, show_figures,
};

/// In the order of their kinds in the log.
const METHODS: [&str; 2] = ["spin", "work"];
const CALLS: usize = 100;
const SHORTEST_US: u32 = 20;

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("accuracy");
    for tier in [Tier::Interpreted, Tier::C1, Tier::C2] {
        for start in Start::BOTH {
            // The shortest is the hardest, so both ways of starting get it.
            for duration_us in [SHORTEST_US, if start == Start::Attached { 200 } else { 2000 }] {
                let name = format!("{duration_us}us_{}_{}", tier.name(), start.name());
                let jdks = Jdks::all_if(duration_us == 200 && start == Start::Attached);
                suite.per_jdk(jdks, &name, move |jdk| {
                    check(recorder(jdk, start, tier, duration_us)?, tier)
                });
            }
        }
    }
    for (tier, start) in [(Tier::Interpreted, Start::Launched), (Tier::C2, Start::Attached)] {
        let variant = format!("{}_{}", tier.name(), start.name());
        let recorder = move |jdk: &Jdk| recorder(jdk, start, tier, SHORTEST_US);
        suite.per_jdk(Jdks::Main, &format!("own_pid_namespace_{variant}"), move |jdk| {
            check(recorder(jdk)?.in_own_pid_namespace(), tier)
        });
        suite.per_jdk(Jdks::All, &format!("no_agent_{variant}"), move |jdk| {
            check(recorder(jdk)?.options(["--no-agent"]), tier)
        });
        suite.per_jdk(Jdks::Main, &format!("named_{variant}"), move |jdk| {
            let named = ["--method", "Durations.spin", "--method", "Durations.work"];
            check(recorder(jdk)?.options(named), tier)
        });
    }
    for (hazard, method) in [("loop", "Hazards.tightLoop"), ("file", "Hazards.readFile")] {
        for tier in [Tier::Interpreted, Tier::C1, Tier::C2] {
            let name = format!("{hazard}_is_right_or_flagged_{}", tier.name());
            suite.per_jdk(Jdks::Main, &name, move |jdk| {
                right_or_flagged(
                    jdk.program("Hazards")?.args([hazard]).only_tier(tier),
                    tier,
                    method,
                )
            });
        }
    }
    suite.per_jdk(Jdks::Main, "exits_seen_at_their_slot", exits_by_slot);
    suite.into_trials()
}

/// The call's write to the slot and its entry are one trap on some CPUs, and two on others.
fn exits_by_slot(jdk: &Jdk) -> Result<()> {
    let (java, method) = (jdk.program("Returns")?.only_tier(Tier::C1), "Returns.choose");
    let recorder = Recorder::attached(java.out_of_line("Returns::*").out_of_line("Driver::*"));
    let recorder = recorder.options(["--budget", "3%", "--method", method]);
    // These windows have no echo, so the run has to outlast a swing in the trap's cost.
    let recording = recorder.seconds(4.0).until_calls(method, 2 * CALLS).record()?;
    ensure_accurate(method, &recording.warm_calls_of(method, CALLS)?, &recording.logged_calls()?)
}

/// The program `Durations`, with every method really called.
pub fn durations(jdk: &Jdk, tier: Tier, duration_us: u32) -> Result<Java> {
    let java = jdk.program("Durations")?.args([duration_us.to_string()]).only_tier(tier);
    Ok(java.out_of_line("Durations::*").out_of_line("Work::*"))
}

/// A shared core changes its speed by a tenth within milliseconds, which only many short windows
/// average out.
pub fn spread_out(recorder: Recorder) -> Recorder {
    recorder.options(["--length", "4"]).seconds(2.0)
}

/// Windows of the default length are brief enough only on the shortest compiled calls.
fn recorder(jdk: &Jdk, start: Start, tier: Tier, duration_us: u32) -> Result<Recorder> {
    let recorder = Recorder::new(start, durations(jdk, tier, duration_us)?);
    let is_brief = tier != Tier::Interpreted && duration_us == SHORTEST_US;
    Ok(if is_brief { recorder } else { spread_out(recorder) })
}

fn check(recorder: Recorder, tier: Tier) -> Result<()> {
    let recorder = recorder.options(["--budget", "3%"]).until_calls("Durations.spin", CALLS);
    let recording = recorder.until_calls("Durations.work", CALLS).record()?;
    let pid = recording.trace()?.jvms[0].pid;
    for (kind, name) in (0..).zip(METHODS) {
        let calls = recording.warm_calls_of(&format!("Durations.{name}"), CALLS)?;
        let mut log = recording.logged_calls()?;
        log.retain(|logged| logged.kind == kind);
        let ensure = if name == "spin" { ensure_accurate } else { ensure_work_accurate };
        ensure(name, &calls, &log)?;
        let path = [
            ("Durations.main", marked_line("Durations", "outer")?),
            ("Durations.outer", marked_line("Durations", name)?),
        ];
        let inferred = calls.iter().filter(|call| call.stack_inferred).count();
        show_figures(&format!("{inferred} paths inferred"));
        ensure_mostly("right paths", &calls, 0.99, |call| call.path() == path)?;
        ensure_mostly("right descriptions", &calls, 0.99, |call| {
            call.pid == pid
                && call.tier == tier
                && call.descriptor == "(J)J"
                && call.thread == "main"
        })?;
    }
    Ok(())
}

fn right_or_flagged(java: Java, tier: Tier, method: &str) -> Result<()> {
    let recorder = Recorder::attached(java.out_of_line("Hazards::*"));
    let recorder = match (method, tier) {
        // Every window in the interpreter slows the reads, so those on others would take the budget.
        ("Hazards.readFile", Tier::Interpreted) => {
            spread_out(recorder).options(["--method", method])
        }
        ("Hazards.readFile", _) => recorder,
        _ => spread_out(recorder),
    };
    let recording = recorder.options(["--budget", "3%"]).until_calls(method, 2 * CALLS).record()?;
    let (flagged, plain): (Vec<_>, _) = (recording.calls_of(method, 2 * CALLS)?.into_iter())
        .partition(|call| call.has_flag("slowed_loop") || call.has_flag("slowed_io"));
    show_figures(&format!("{} flagged, {} not", flagged.len(), plain.len()));
    // A median of a few stragglers would say nothing.
    if plain.len() < CALLS / 2 {
        return Ok(());
    }
    let mut log = recording.logged_calls()?;
    let slowed = pair_with_log(&flagged, &log)?;
    log.retain(|logged| !slowed.contains(logged));
    ensure_work_accurate(method, &plain, &log)
}
