//! Rations the time that tracing takes from the JVMs, and the loader's own work.

use nix::time::ClockId;
use nix::unistd::Pid;

use super::clock_ns;
use crate::recording::Overhead;

/// What is planned for, since costs are known only after they are spent.
const PLANNED_SHARE: f64 = 0.92;

/// Saving up for at most this long keeps any second under twice the budget.
const SAVINGS_NS: f64 = 0.75e9;

/// A window may open in this much debt. Samples are paid for when the loader next wakes, so
/// without it most wake-ups for a window would find that it has to wait a little longer.
pub const GRACE_NS: u64 = 60_000_000;

/// Samples at a high `--frequency` can overspend for hours, which must not stop windows for as long.
const MAX_DEBT_NS: f64 = 60e9;

/// Opening and closing a window takes the loader a few hundred microseconds, so this keeps its
/// own CPU time about as small as the budget.
const LOADER_NS_PER_WINDOW: f64 = 350_000.0;

const CPU_READING_INTERVAL_NS: u64 = 250_000_000;

/// Earns a share of the time that passes, and may go into debt.
#[derive(Clone, Copy, Debug)]
pub struct Account {
    share: f64,
    balance_ns: f64,
    updated_ns: u64,
}

impl Account {
    pub fn new(budget: f64, now_ns: u64) -> Self {
        let share = budget * PLANNED_SHARE;
        Self { share, balance_ns: 0.0, updated_ns: now_ns }
    }

    /// As if it had long been idle.
    pub fn with_savings(self) -> Self {
        Self { balance_ns: self.share * SAVINGS_NS, ..self }
    }

    pub fn earnings_ns(&self, interval_ns: u64) -> f64 {
        self.share * interval_ns as f64
    }

    pub fn balance_ns(&self, now_ns: u64) -> f64 {
        let earned_ns = self.earnings_ns(now_ns.saturating_sub(self.updated_ns));
        (self.balance_ns + earned_ns).min(self.share * SAVINGS_NS)
    }

    pub fn spend(&mut self, cost_ns: f64, now_ns: u64) {
        self.balance_ns = (self.balance_ns(now_ns) - cost_ns).max(-self.share * MAX_DEBT_NS);
        self.updated_ns = self.updated_ns.max(now_ns);
    }

    /// How long until it is out of debt.
    pub fn wait_ns(&self, now_ns: u64) -> u64 {
        (-self.balance_ns(now_ns) / self.share) as u64
    }

    /// When it would be out of debt again, after spending so much now.
    pub fn repaid_ns(mut self, cost_ns: f64, now_ns: u64) -> u64 {
        self.spend(cost_ns, now_ns);
        now_ns + self.wait_ns(now_ns)
    }

    /// Earns nothing for so long.
    pub fn skip(&mut self, paused_ns: u64) {
        self.updated_ns += paused_ns;
    }

    fn set_budget(&mut self, budget: f64, now_ns: u64) {
        self.spend(0.0, now_ns);
        self.share = budget * PLANNED_SHARE;
    }
}

/// One JVM's budget, and its account of what was spent.
pub struct Ledger {
    pub account: Account,
    loader: Account,
    pub spent: Overhead,
    budget: f64,
    cpu_clock: Option<ClockId>,
    cpu_ns: u64,
    cpu_read_ns: u64,
    interval_start_ns: u64,
}

impl Ledger {
    pub fn new(pid: u32, budget: f64, now_ns: u64) -> Self {
        let cpu_clock = ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32)).ok();
        Self {
            account: Account::new(budget, now_ns),
            loader: Account::new(budget, now_ns),
            spent: Overhead::default(),
            budget,
            cpu_clock,
            cpu_ns: cpu_clock.and_then(clock_ns).unwrap_or(0),
            cpu_read_ns: now_ns,
            interval_start_ns: now_ns,
        }
    }

    /// The budget grows with the cores that the JVM has lately kept busy.
    pub fn follow_cpu(&mut self, now_ns: u64) {
        if now_ns >= self.cpu_read_ns + CPU_READING_INTERVAL_NS {
            self.read_cpu(now_ns);
        }
    }

    pub fn jvm_cpu_ns(&self) -> u64 {
        self.cpu_clock.and_then(clock_ns).unwrap_or(self.cpu_ns)
    }

    /// Leaves out a pause, at whose start the JVM had used `cpu_ns`.
    pub fn skip(&mut self, paused_ns: u64, cpu_ns: u64) {
        self.account.skip(paused_ns);
        self.loader.skip(paused_ns);
        self.cpu_ns += self.jvm_cpu_ns().saturating_sub(cpu_ns);
        self.cpu_read_ns += paused_ns;
        self.interval_start_ns += paused_ns;
    }

    fn read_cpu(&mut self, now_ns: u64) {
        let cpu_ns = self.jvm_cpu_ns();
        let used_ns = cpu_ns.saturating_sub(std::mem::replace(&mut self.cpu_ns, cpu_ns));
        let passed_ns = now_ns.saturating_sub(std::mem::replace(&mut self.cpu_read_ns, now_ns));
        self.spent.jvm_cpu_ns += used_ns;
        // CPU time advances in steps, which over a short time would look like many cores.
        if passed_ns >= CPU_READING_INTERVAL_NS / 2 {
            let budget = self.budget * (used_ns as f64 / passed_ns as f64).max(1.0);
            self.account.set_budget(budget, now_ns);
            self.loader.set_budget(budget, now_ns);
        }
    }

    pub fn count_window(&mut self, now_ns: u64) {
        self.loader.spend(LOADER_NS_PER_WINDOW, now_ns);
    }

    /// How long until another window can be afforded; 0 if one can be now.
    pub fn wait_ns(&self, host: &Account, now_ns: u64) -> u64 {
        [&self.account, &self.loader, host]
            .map(|account| account.wait_ns(now_ns))
            .into_iter()
            .max()
            .unwrap_or(0)
    }

    /// What was spent since the last call. Its `jvm` is left to the caller.
    pub fn close_interval(&mut self, now_ns: u64) -> Overhead {
        self.read_cpu(now_ns);
        let interval_ns = now_ns - std::mem::replace(&mut self.interval_start_ns, now_ns);
        Overhead { end_ns: now_ns, interval_ns, ..std::mem::take(&mut self.spent) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_spender_stays_within_the_budget_and_twice_that_in_any_second() {
        const MS: u64 = 1_000_000;
        let mut account = Account::new(0.01, 0);
        // Idle for five seconds, and then a 0.4 ms window whenever it can be afforded.
        let mut spent_by_second = [0.0; 20];
        for now_ns in (5_000..20_000).map(|ms| ms * MS) {
            if account.wait_ns(now_ns) == 0 {
                account.spend(400_000.0, now_ns);
                spent_by_second[(now_ns / 1_000 / MS) as usize] += 400_000.0 / 1e9;
            }
        }
        assert!(spent_by_second.iter().all(|share| *share < 0.02), "{spent_by_second:?}");
        let mean = spent_by_second[5..].iter().sum::<f64>() / 15.0;
        assert!((0.009..0.01).contains(&mean), "{mean}");
    }
}
