//! Sets a session up, and sees a launched command to its end.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use trace4j_agent::virtual_threads::Settings;

use super::host::{self, Signals};
use super::kernel::{Kernel, TrapCosts};
use super::schedule::Account;
use super::session::{Session, begin_file};
use super::shared::Shared;
use super::sink::Sink;
use super::thinning::Thinning;
use super::without::Without;
use super::{Options, Outcome, Output};
use crate::attach::{PodSelector, Targets, Watcher};
use crate::naming::Paths;
use crate::naming::native::NativeSymbols;
use crate::recording::{Header, slow_threshold_ns};
use crate::verbose;

pub async fn run(
    (options, context_keys): (&Options, Vec<String>),
    (targets, pods): (Targets, PodSelector),
    duration: Option<Duration>,
    output: &mut dyn Output,
) -> Result<Outcome> {
    let mut signals = Signals::new()?;
    let event = options.sampled_event()?;
    let (counted, counters) = host::counter_sources(options)?;
    host::raise_descriptor_limit();
    let (mut kernel, ring) = Kernel::load(&counted, event.as_ref())?;
    let costs = kernel.calibrate()?;
    if options.pausable {
        kernel.without = Without::from_environment()?;
    }
    let samplers = 1 + u32::from(event.is_some());
    let period_ns = options.sample_period_ns(&costs, samplers)?;
    let longest_window = options.longest_window(&costs)?;
    let header = host::header(options, event.as_ref(), period_ns, kernel.cpus.count())?;
    let host_budget = options.budget * f64::from(kernel.cpus.count());
    kernel.open_samplers(period_ns, event.as_ref())?;
    kernel.start_sampling()?;
    let kernel_costs = kernel.time_kernel_work(event.as_ref(), &costs)?;

    verbose::say(|| {
        let Header { tracer_version, kernel, cpus, cpu_model, .. } = &header;
        format!(
            "version {tracer_version} on Linux {kernel}, with {cpus} × {cpu_model}: {costs:?}, \
             {kernel_costs:?}"
        )
    });

    // A bad pid must not cost the user an older recording, and a bad file must not start a command.
    let launches = matches!(targets, Targets::Command(_));
    let pid_count = match &targets {
        Targets::Pids(pids) => Some(BTreeSet::from_iter(pids).len()),
        _ => None,
    };
    let early_file = launches.then(|| output.open()).transpose()?;
    let settings = Settings {
        threshold_ns: slow_threshold_ns(header.slower_than_ns),
        budget: options.budget,
        logs_mounts: !options.methods.is_empty(),
    };
    let mut watcher = Watcher::with_settings((targets, pods), !options.no_agent, Some(settings))?;
    host::take_precedence();
    let recorded = match begin_file(output, early_file, &header).map(Sink::new) {
        Err(error) => Err(error),
        Ok(sink) => {
            let shared = Shared {
                options: options.clone(),
                context_keys,
                run_start_ns: header.start_ns,
                host: Account::new(host_budget, header.start_ns),
                host_following: Account::new(host_budget / 2.0, header.start_ns).with_savings(),
                header,
                kernel,
                costs: TrapCosts::new(costs),
                kernel_costs,
                counters,
                sink,
                paths: Paths::default(),
                native: NativeSymbols::default(),
                longest_window,
                walk_allowance_ns: options.walk_allowance_ns(&costs, period_ns, samplers),
                thinning: Thinning::default(),
                windows_opened: 0,
                paused_ns: 0,
                is_ending: false,
            };
            Session::new(shared, ring, output, pid_count)
                .record(&mut watcher, &mut signals, duration)
                .await
        }
    };
    if let (Err(error), true) = (&recorded, launches) {
        output.note(&format!("{error:#}; the command goes on untraced"));
    }
    let command_status = signals.wait_for_command(watcher).await;
    match recorded {
        Ok(outcome) => Ok(Outcome { command_status, ..outcome }),
        Err(_) if launches => bail!("the recording is incomplete"),
        Err(error) => Err(error),
    }
}
