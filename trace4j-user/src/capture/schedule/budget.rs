//! The accounts that limit the time that tracing takes from the JVMs, and the loader's own work.

/// The share of the budget that is planned for. The margin is there because costs are known only
/// afterwards.
const PLANNED_SHARE: f64 = 0.92;

/// Saving up for at most this long keeps any second under twice the budget.
const MAX_SAVINGS_NS: f64 = 0.75e9;

/// Samples at a high `--frequency` can overspend for hours, which must not stop windows for as
/// long.
const MAX_DEBT_NS: f64 = 60e9;

/// A window may open in this much debt, since samples are paid for in batches.
pub const GRACE_NS: f64 = 60e6;

/// Opening and closing a window takes the loader a few hundred microseconds, so this keeps its
/// own CPU time about as small as the budget.
pub const LOADER_NS_PER_WINDOW: f64 = 350_000.0;

/// A token bucket of nanoseconds: it earns a share of the time that passes, and may go into debt.
#[derive(Clone, Copy, Debug)]
pub struct Account {
    share: f64,
    /// The share of the time that goes to upkeep, and so never reaches the balance.
    withheld: f64,
    balance_ns: f64,
    updated_ns: u64,
}

impl Account {
    pub fn new(budget: f64, now_ns: u64) -> Self {
        Self { share: budget * PLANNED_SHARE, withheld: 0.0, balance_ns: 0.0, updated_ns: now_ns }
    }

    /// The account with the most savings that it can hold.
    pub fn with_savings(self) -> Self {
        Self { balance_ns: self.share * MAX_SAVINGS_NS, ..self }
    }

    pub fn share(&self) -> f64 {
        self.share
    }

    pub fn balance_ns(&self, now_ns: u64) -> f64 {
        let passed_ns = now_ns.saturating_sub(self.updated_ns) as f64;
        let earned_ns = (self.share - self.withheld).max(0.0) * passed_ns;
        (self.balance_ns + earned_ns).min(self.share * MAX_SAVINGS_NS)
    }

    /// The time that it took to earn its balance, or, if negative, that repaying it will take.
    pub fn savings_ns(&self, now_ns: u64) -> f64 {
        self.balance_ns(now_ns) / self.share
    }

    pub fn spend(&mut self, cost_ns: f64, now_ns: u64) {
        self.balance_ns = (self.balance_ns(now_ns) - cost_ns).max(-self.share * MAX_DEBT_NS);
        self.updated_ns = self.updated_ns.max(now_ns);
    }

    pub fn set_budget(&mut self, budget: f64, now_ns: u64) {
        self.spend(0.0, now_ns);
        self.share = budget * PLANNED_SHARE;
    }

    pub fn withhold(&mut self, share: f64, now_ns: u64) {
        self.spend(0.0, now_ns);
        self.withheld = share;
    }

    /// The probability that a sample opens a window of this cost: 1 with ten windows saved up, and
    /// a fifth less for each one fewer. It settles where windows spend what is earned.
    pub fn window_probability(&self, window_ns: f64, now_ns: u64) -> f64 {
        let window_ns = window_ns.min(self.share * MAX_SAVINGS_NS / 12.0);
        match self.savings_ns(now_ns) < -GRACE_NS {
            true => 0.0,
            false => ((self.balance_ns(now_ns) / window_ns - 10.0) / 4.0).exp().min(1.0),
        }
    }
}

/// The accounts that all of a JVM's windows draw on.
pub struct Accounts {
    pub jvm: Account,
    pub loader: Account,
    /// A copy of the one that all JVMs share.
    pub host: Account,
    /// The part of their earnings that upkeep leaves to windows.
    pub windows_part: f64,
}

impl Accounts {
    /// The lower savings of the two accounts that pay for time taken from the JVMs' threads.
    pub fn thread_savings_ns(&self, now_ns: u64) -> f64 {
        self.jvm.savings_ns(now_ns).min(self.host.savings_ns(now_ns))
    }

    pub fn savings_ns(&self, now_ns: u64) -> f64 {
        self.thread_savings_ns(now_ns).min(self.loader.savings_ns(now_ns))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drawn_windows_spend_the_budget_and_less_than_twice_that_in_any_second() {
        const MS: u64 = 1_000_000;
        let (mut account, mut random) = (Account::new(0.01, 0), fastrand::Rng::with_seed(1));
        // Idle for five seconds, and then a sample every 10 ms, whose window takes 0.4 ms.
        let mut spent_by_second = [0.0; 20];
        for now_ns in (5_000..20_000).step_by(10).map(|ms| ms * MS) {
            if random.f64() < account.window_probability(400_000.0, now_ns) {
                account.spend(400_000.0, now_ns);
                spent_by_second[(now_ns / 1_000 / MS) as usize] += 400_000.0 / 1e9;
            }
        }
        assert!(spent_by_second.iter().all(|share| *share < 0.02), "{spent_by_second:?}");
        let mean = spent_by_second[5..].iter().sum::<f64>() / 15.0;
        assert!((0.009..0.01).contains(&mean), "{mean}");
    }
}
