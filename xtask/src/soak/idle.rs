//! `cargo xtask soak --idle`: the daemon on a quiet host, and how soon it finds a new JVM.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use xshell::{Shell, cmd};

use super::{Logged, Options, stop};
use crate::process::{Process, monotonic_ns};

const IDLE_PROCESSES: usize = 300;

/// Has a rotation of the default spool in it.
const IDLE_TIME: Duration = Duration::from_secs(60);
const JVMS: usize = 50;
const MAX_DELAY_MS: f64 = 200.0;

/// Part of `report --json`.
#[derive(Deserialize)]
struct Report {
    jvms: Vec<Jvm>,
}

#[derive(Deserialize)]
struct Jvm {
    pid: u32,
    attached_ns: u64,
}

pub fn measure(sh: &Shell, options: &Options, folder: &Path, daemon: Logged) -> Result<()> {
    let idler = |_| Process::start(Command::new("sleep").arg("infinity"));
    let _idlers = (0..IDLE_PROCESSES).map(idler).collect::<Result<Vec<_>>>()?;
    sleep(Duration::from_secs(5));
    let before = daemon.process.cpu_time()?;
    sleep(IDLE_TIME);
    let cores = (daemon.process.cpu_time()? - before).div_duration_f64(IDLE_TIME);
    println!("Among {IDLE_PROCESSES} idle processes: {:.3}% of a core", 100.0 * cores);

    let mut launched_ns = HashMap::new();
    for number in 0..JVMS {
        // Out of step with the daemon's looks.
        sleep(Duration::from_millis(fastrand::u64(..100)));
        let now_ns = monotonic_ns();
        let mut jvm = options.start_jvm(folder, number, 1)?;
        launched_ns.insert(jvm.process.pid(), now_ns);
        jvm.finish()?;
    }
    stop(sh, daemon)?;
    let report = cmd!(sh, "{folder}/trace4j report {folder}/spool --json --paths 0").read()?;
    let Report { jvms } = serde_json::from_str(&report).context("cannot read the report")?;
    let delay_ms = |jvm: &Jvm| Some((jvm.attached_ns - launched_ns.get(&jvm.pid)?) as f64 / 1e6);
    let mut delays_ms: Vec<_> = jvms.iter().filter_map(delay_ms).collect();
    ensure!(delays_ms.len() == JVMS, "{} of {JVMS} JVMs were found", delays_ms.len());
    delays_ms.sort_by(f64::total_cmp);
    let [median_ms, longest_ms] = [JVMS / 2, JVMS - 1].map(|rank| delays_ms[rank]);
    println!(
        "{JVMS} JVMs, from launch to found: median {median_ms:.0} ms, at most {longest_ms:.0} ms"
    );
    ensure!(longest_ms <= MAX_DELAY_MS, "that is over {MAX_DELAY_MS} ms");
    Ok(())
}
