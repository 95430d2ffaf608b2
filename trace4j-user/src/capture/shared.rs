//! The state that all the JVMs of a session share.

use super::Options;
use super::calls::CounterSource;
use super::kernel::{Kernel, KernelCosts, TrapCosts};
use super::schedule::Account;
use super::sink::Sink;
use super::slow::usual_poll_interval_ns;
use super::thinning::Thinning;
use crate::naming::Paths;
use crate::naming::native::NativeSymbols;
use crate::recording::{Header, slow_threshold_ns};

/// With rarer ticks, the patrol would find a slow call too late.
const LEAST_PERIODS_PER_POLL: f64 = 2.5;

pub struct Shared {
    pub options: Options,
    pub context_keys: Vec<String>,
    pub header: Header,
    pub run_start_ns: u64,
    pub kernel: Kernel,
    pub costs: TrapCosts,
    pub kernel_costs: KernelCosts,
    pub counters: Vec<CounterSource>,
    pub sink: Sink,
    pub paths: Paths,
    pub native: NativeSymbols,
    /// The budget of all JVMs together.
    pub host: Account,
    /// A second account with half that budget. Following slow calls is charged to both.
    pub host_following: Account,
    /// The most calls that one window can afford.
    pub longest_window: u32,
    pub walk_allowance_ns: u32,
    pub thinning: Thinning,
    pub windows_opened: u64,
    /// For how long the benchmark has had the recording paused.
    pub paused_ns: u64,
    /// Windows are being closed for good.
    pub is_ending: bool,
}

impl Shared {
    /// A time by the schedulers' clock, which stands still during a pause.
    pub fn unpaused(&self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.paused_ns)
    }

    /// The age at which the kernel's patrol announces a task, so that on average the loader hears
    /// of it when a poll would have found it. `None` if the loader has to poll by itself.
    pub fn patrol_age_ns(&self) -> Option<u64> {
        let interval_ns = usual_poll_interval_ns(slow_threshold_ns(self.header.slower_than_ns));
        let period_ns = self.header.sample_period_ns;
        let can_patrol = interval_ns as f64 >= LEAST_PERIODS_PER_POLL * period_ns as f64
            && self.kernel.cpus.is_always_ticking()
            && self.kernel.tables.are_works_few();
        can_patrol.then(|| interval_ns - period_ns / 2)
    }

    /// The budget held back for the caches that a sample disturbs: about the cost of its interrupt,
    /// up to a tenth of the budget. No clock shows that cost, so it is not reported.
    pub fn sample_reserve_ns(&self) -> u64 {
        let period_budget_ns = self.header.sample_period_ns as f64 * self.options.budget;
        self.costs.typical.tick_ns.min((period_budget_ns / 10.0) as u64)
    }
}
