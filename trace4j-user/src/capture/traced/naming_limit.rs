//! Holds the naming of a JVM's samples to a part of the budget.
//!
//! A stack that shares little with those before, as in a compiler, takes ten times as long to name
//! as a server's. The kernel then takes fewer samples, each of which stands for several periods.

use crate::capture::schedule::Account;
use crate::recording::START_UP_NS;

const PART_OF_BUDGET: f64 = 0.5;

/// So much of the earnings may be owed, which lets a burst of new code pass.
const CREDIT_NS: f64 = 10e9;

/// Past the credit, owing so much more adds one to the periods that a sample stands for.
const STEP_NS: f64 = 1e9;

/// Fewer samples would open too few windows, and leave the loops of threads unlearnt.
const MAX_PERIODS: u32 = 10;

/// Reading a thread's CPU clock is a system call. A prime, so that no rhythm hides from it.
const STACKS_PER_TIMED_STACK: u32 = 7;

pub(super) struct NamingLimit {
    account: Account,
    start_up_ends_ns: u64,
    untimed_stacks: u32,
}

impl NamingLimit {
    pub fn new(budget: f64, now_ns: u64) -> Self {
        let account = Account::new(PART_OF_BUDGET * budget, now_ns);
        Self { account, start_up_ends_ns: now_ns + START_UP_NS, untimed_stacks: 0 }
    }

    /// Whether the next stack is to be timed, and paid for.
    pub fn times_next(&mut self) -> bool {
        self.untimed_stacks = (self.untimed_stacks + 1) % STACKS_PER_TIMED_STACK;
        self.untimed_stacks == 0
    }

    /// The cost is divided by the busy cores, since a debt must not grow when the budget shrinks.
    pub fn pay(&mut self, cost_ns: u64, busy_cores: f64, now_ns: u64) {
        // A deeper debt would save nothing, and only make the thinning outlast its cause.
        if now_ns >= self.start_up_ends_ns && self.periods(now_ns) < MAX_PERIODS {
            let cost_ns = cost_ns as f64 * f64::from(STACKS_PER_TIMED_STACK);
            self.account.spend(cost_ns / busy_cores.max(1.0), now_ns);
        }
    }

    /// The kernel is to take one sample in so many.
    pub fn periods(&self, now_ns: u64) -> u32 {
        let steps = (-self.account.savings_ns(now_ns) - CREDIT_NS) / STEP_NS;
        (1.0 + steps.ceil()).clamp(1.0, MAX_PERIODS.into()) as u32
    }
}

#[cfg(test)]
mod tests {
    use trace4j_ebpf::ration::draw;

    use super::*;

    const TICK_NS: u64 = 10_000_000;
    const TICKS_PER_MINUTE: u64 = 6_000;

    /// For each minute, with its cost of one stack: the share of a core that naming took, and the
    /// stacks that were named.
    fn minutes<const N: usize>(stacks_ns: [u64; N]) -> [(f64, u64); N] {
        let (mut limit, mut random) = (NamingLimit::new(0.01, 0), fastrand::Rng::with_seed(1));
        let mut now_ns = 0;
        stacks_ns.map(|stack_ns| {
            let mut stacks = 0;
            for _ in 0..TICKS_PER_MINUTE {
                now_ns += TICK_NS;
                if draw(limit.periods(now_ns), random.u32(..)) != 0 {
                    if limit.times_next() {
                        limit.pay(stack_ns, 1.0, now_ns);
                    }
                    stacks += 1;
                }
            }
            ((stacks * stack_ns) as f64 / (TICKS_PER_MINUTE * TICK_NS) as f64, stacks)
        })
    }

    #[test]
    fn dear_stacks_take_half_the_budget() {
        for stack_ns in [60_000, 150_000, 350_000] {
            let [_, (share, _)] = minutes([stack_ns; 2]);
            assert!((0.0044..0.005).contains(&share), "{share} at {stack_ns} ns");
        }
    }

    #[test]
    fn cheap_stacks_are_all_named_even_after_very_dear_ones() {
        let [before, during, _, after] = minutes([20_000, 5_000_000, 20_000, 20_000]);
        assert_eq!([before.1, after.1], [TICKS_PER_MINUTE; 2]);
        assert!(during.1 > TICKS_PER_MINUTE / 11, "{during:?}");
    }
}
