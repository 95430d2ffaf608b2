//! How much slower a JVM runs under each tracer.

use std::thread::sleep;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::jvm::Jvm;
use super::recording::Recording;
use super::rounds::{Comparison, Round, compare, slowdown};
use super::statistics::Estimate;
use super::tracer::Tracer;
use super::workload::Workload;
use super::{Bench, print_heading, print_row};

/// From everything down to the loader and the agent alone, and then without the dearest part.
const CAUSES: [Tracer; 5] = [
    Tracer::Trace4j,
    Tracer::Without("windows"),
    Tracer::Without("windows,samples"),
    Tracer::Without("windows,samples,slow-calls"),
    Tracer::Without("slow-calls"),
];

const COLUMNS: [&str; 7] = [
    "Workload",
    "Tracer",
    "Slowdown",
    "p50",
    "p99",
    "Own account: probes + loader + tracepoints + agent",
    "Rounds",
];

impl Comparison {
    fn latency(&self, share: f64) -> String {
        let ratio =
            |it: &Round| Some(it.traced.quantile_us(share)? / it.untraced.quantile_us(share)?);
        let logs: Option<Vec<_>> = self.rounds.iter().map(|it| ratio(it).map(f64::ln)).collect();
        logs.map_or_else(String::new, |logs| Estimate::of(logs).as_change())
    }

    fn print(&self, workload: Workload) {
        let slowdown = (!workload.is_paced()).then(|| slowdown(&self.rounds).as_change());
        print_row(&[
            &workload.title(),
            &self.tracer.title(),
            &slowdown.unwrap_or_default(),
            &self.latency(0.5),
            &self.latency(0.99),
            &self.whole_account(),
            &self.rounds.len(),
        ]);
    }

    fn of_recording(&self, figure: impl Fn(&Recording) -> Option<String>) -> String {
        self.recording.as_ref().and_then(figure).unwrap_or_default()
    }

    fn whole_account(&self) -> String {
        self.of_recording(|it| {
            let whole = it.whole_overhead.as_ref()?.after_start_up.as_ref()?;
            let parts = [
                whole.probes_share,
                whole.loader_share,
                whole.tracepoints_share,
                whole.agent_share,
            ];
            let parts = parts.map(|share| format!("{:.2}", share * 100.0)).join(" + ");
            Some(format!("{:.2}% = {parts}", whole.share * 100.0))
        })
    }

    fn account_of_probes(&self) -> String {
        self.of_recording(|it| Some(format!("{:.2}%", it.overhead()?.share * 100.0)))
    }
}

fn compare_on(bench: &Bench, workload: Workload) -> Result<Vec<Comparison>> {
    let mut jvm = Jvm::warm(bench, workload)?;
    let mut tracers = bench.tracers(Tracer::value_variants());
    tracers.retain(|tracer| !tracer.is_peer() || !workload.is_stress() && !workload.is_paced());
    // Rewritten bytecode leaves the JIT in another state, so the peers come last.
    tracers.sort_by_key(|tracer| tracer.is_peer());
    let compare = |tracer: Tracer| {
        if matches!(tracer, Tracer::Jfr | Tracer::JfrTiming) {
            // JFR's first start loads and compiles much of JFR itself.
            Tracer::Jfr.start(bench, &jvm)?.stop()?;
            sleep(Tracer::JfrTiming.settling().1);
        }
        compare(bench, &mut jvm, tracer, bench.time(1.0)).inspect(|it| it.print(workload))
    };
    tracers.into_iter().map(compare).collect()
}

pub fn of_workloads(bench: &Bench, are_stress: bool) -> Result<()> {
    print_heading(if are_stress { "Under stress" } else { "Slowdown" }, &COLUMNS);
    let (mut slowdowns, mut failures) = (Vec::new(), Vec::new());
    for workload in bench.workloads().into_iter().filter(|it| it.is_stress() == are_stress) {
        match compare_on(bench, workload) {
            Ok(_) if workload.is_paced() || are_stress => {}
            Ok(all) => slowdowns.extend(all.iter().map(|it| (it.tracer, slowdown(&it.rounds)))),
            Err(error) => failures.push(format!("{}: {error:#}", workload.title())),
        }
    }
    for tracer in Tracer::value_variants() {
        let own: Vec<_> = slowdowns.iter().filter(|it| it.0 == *tracer).map(|it| it.1).collect();
        if own.len() > 1 {
            let mean = Estimate::mean_of(&own).as_change();
            print_row(&[&"Geometric mean", &tracer.title(), &mean, &"", &"", &"", &""]);
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

pub fn by_cause(bench: &Bench) -> Result<()> {
    print_heading("Slowdown by cause", &COLUMNS);
    for workload in bench.workloads_or(Workload::Tomcat) {
        let mut jvm = Jvm::warm(bench, workload)?;
        for tracer in CAUSES {
            compare(bench, &mut jvm, tracer, bench.time(1.0))?.print(workload);
        }
    }
    Ok(())
}

/// Adding up the gaps sees only time in which the thread stood still, and not the caches that a
/// probe disturbs.
pub fn against_clock_gaps(bench: &Bench) -> Result<()> {
    let mut jvm = Jvm::warm(bench, Workload::Gaps)?;
    let columns =
        ["Tracer", "Own account", "Added gaps under 100 µs", "Added longer gaps", "Rounds"];
    print_heading("The tracer's account against a thread's own clock", &columns);
    for tracer in bench.tracers(&[Tracer::Control, Tracer::Trace4j, Tracer::Named]) {
        let comparison = compare(bench, &mut jvm, tracer, bench.time(0.5))?;
        let [short, long] = [0, 1].map(|counter| {
            let added = |it: &Round| it.traced.share(counter) - it.untraced.share(counter);
            Estimate::of(comparison.rounds.iter().map(|it| added(it) * 100.0)).in_unit("%", 2)
        });
        let rounds = comparison.rounds.len();
        print_row(&[&tracer.title(), &comparison.account_of_probes(), &short, &long, &rounds]);
    }
    Ok(())
}
