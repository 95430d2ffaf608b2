//! The cost of the loader, the tracepoints and the agent: as it is reported, against the kernel's
//! counts, and as it is charged to the budget.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use aya::sys::{Stats, enable_stats};
use libtest_mimic::Trial;
use procfs::process::Process;
use serde_json::Value;

use crate::support::{Jdk, Jdks, Recorder, Suite, require_kernel, show_figures};

/// `BPF_PROG_TYPE_TRACING`.
const TRACEPOINT_PROGRAM: &str = "prog_type:\t26\n";

const SECONDS: usize = 3;

/// The kernel's count for a program includes the kernel's own reading of the clock, and the
/// agent wakes only five times a second.
const ALLOWED_RATIO: RangeInclusive<f64> = 0.5..=1.5;

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("whole_cost");
    suite.per_jdk(Jdks::Main, "threads_that_wake_each_other", parts_match_the_kernels_counts);
    suite.per_jdk(Jdks::Newest, "windows_give_way_after_start_up", windows_give_way);
    suite.into_trials()
}

/// The context switches of this program alone take the budget.
fn windows_give_way(jdk: &Jdk) -> Result<()> {
    let java = jdk.program("PingPong")?.out_of_line("Driver::spin");
    let recorder = Recorder::attached(java).options(["--method", "Driver.spin"]);
    let recording = recorder.with_exact_budget().seconds(21.0).record()?;
    let report = |from: &str, to: &str| -> Result<Value> {
        let text = recording.read_with("report", &["--json", "--from", from, "--to", to])?;
        Ok(serde_json::from_str(&text)?)
    };
    let windows_share = |report: &Value| {
        let part = |name| report["quality"]["overhead"][name].as_f64().context(name);
        anyhow::Ok(part("share")? - part("samples_share")?)
    };
    let (early, late) = (report("2s", "9s")?, report("12s", "21s")?);
    let (early_share, late_share) = (windows_share(&early)?, windows_share(&late)?);
    show_figures(&format!("windows took {early_share:.4}, and then {late_share:.4}"));
    ensure!(
        early_share > 0.003 && (0.0005..0.004).contains(&late_share) && late_share < early_share,
        "{early_share}, and then {late_share}"
    );
    // Watches that linger on these threads would take most of it.
    let switches_share =
        early["quality"]["overhead"]["switches_share"].as_f64().context("switches_share")?;
    show_figures(&format!("switches took {switches_share:.4}"));
    ensure!(switches_share < early_share / 2.0, "switches took {switches_share}");
    ensure!(early["whole_overhead"]["after_start_up"].is_null(), "start-up ended early");
    let whole_share = late["whole_overhead"]["after_start_up"]["share"].as_f64();
    ensure!(whole_share > Some(0.01), "the whole overhead is {whole_share:?}");
    let notes = late["quality"]["notes"].to_string();
    ensure!(notes.contains("leave little of the budget"), "{notes}");
    Ok(())
}

fn parts_match_the_kernels_counts(jdk: &Jdk) -> Result<()> {
    require_kernel()?;
    let _counting = enable_stats(Stats::RunTime)?;
    let mut session = Recorder::attached(jdk.program("PingPong")?).begin()?;
    let (loader, jvm) = (session.tracer.pid(), session.program().pid());
    // The number of accounts and the kernel's counts, just after an account was written.
    let mut read_after = |more_accounts: usize| -> Result<(usize, [f64; 3])> {
        let (first, last) = (OnceCell::new(), Cell::new(0));
        session.wait_for_trace(|trace| {
            last.set(trace.overheads.len());
            Ok(last.get() >= first.get_or_init(|| last.get()) + more_accounts)
        })?;
        Ok((last.get(), [loader_ns(loader)?, tracepoints_ns(loader)?, agent_ns(jvm)?]))
    };
    let ((first, before_ns), (last, after_ns)) = (read_after(1)?, read_after(SECONDS)?);
    let trace = session.finish()?.trace()?;

    let costs = trace.overheads[first..last].iter().filter_map(|it| trace.other_costs(it));
    let costs_ns = Vec::from_iter(costs.map(|it| [it.loader_ns, it.tracepoints_ns, it.agent_ns]));
    for (index, part) in ["loader", "tracepoints", "agent"].into_iter().enumerate() {
        let true_ns = after_ns[index] - before_ns[index];
        let ratio = costs_ns.iter().map(|parts_ns| parts_ns[index] as f64).sum::<f64>() / true_ns;
        ensure!(ALLOWED_RATIO.contains(&ratio), "{part}: {ratio:.2} of the true {true_ns} ns");
    }
    Ok(())
}

fn loader_ns(loader: u32) -> Result<f64> {
    let tasks = Process::new(loader as i32)?.tasks()?.flatten();
    Ok(tasks.flat_map(|task| task.schedstat()).map(|it| it.sum_exec_runtime as f64).sum())
}

fn tracepoints_ns(loader: u32) -> Result<f64> {
    let mut by_program_ns = BTreeMap::new();
    for entry in fs::read_dir(format!("/proc/{loader}/fdinfo"))? {
        // The loader closes breakpoints all the time.
        let info = fs::read_to_string(entry?.path()).unwrap_or_default();
        if info.contains(TRACEPOINT_PROGRAM) {
            let field = |name: &'static str| -> Result<u64> {
                let value = info.lines().find_map(|line| line.strip_prefix(name));
                Ok(value.context(name)?.trim().parse()?)
            };
            by_program_ns.insert(field("prog_id:")?, field("run_time_ns:")?);
        }
    }
    Ok(by_program_ns.values().sum::<u64>() as f64)
}

fn agent_ns(jvm: u32) -> Result<f64> {
    let mut tasks = Process::new(jvm as i32)?.tasks()?.flatten();
    let agent = tasks.find(|task| task.stat().is_ok_and(|stat| stat.comm == "trace4j"));
    Ok(agent.context("the JVM has no agent")?.schedstat()?.sum_exec_runtime as f64)
}
