//! Keeps samples within the budget where a thread's stacks are deep, and so dear to walk.

use bytemuck::{Pod, Zeroable};

/// So many samples' allowance may be owed, which lets a few dear walks pass.
const CREDIT_SAMPLES: u32 = 16;

/// No walk takes longer: the hypervisor had the CPU.
const MAX_WALK_NS: u32 = 2_000_000;

/// One thread's samples of one event.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Ration {
    debt_ns: u32,
    skipped: u32,
}

impl Ration {
    /// How many periods a sample taken now stands for; 0 if it has to be skipped. Those that were
    /// skipped go to the sample after them: the one before was dear, and would favour deep stacks.
    #[inline(always)]
    pub fn periods(&mut self, allowance_ns: u32) -> u32 {
        self.debt_ns = self.debt_ns.saturating_sub(allowance_ns);
        self.skipped = self.skipped.wrapping_add(1);
        if self.debt_ns / CREDIT_SAMPLES > allowance_ns {
            return 0;
        }
        core::mem::take(&mut self.skipped)
    }

    #[inline(always)]
    pub fn spend(&mut self, walk_ns: u32) {
        self.debt_ns = self.debt_ns.saturating_add(walk_ns.min(MAX_WALK_NS));
    }
}

#[cfg(test)]
mod tests {
    use super::Ration;

    /// Returns the mean cost of a period, and the share of the periods that deep stacks stand for.
    fn sample(deep_share: f64) -> (f64, f64) {
        const PERIODS: u32 = 200_000;
        let (mut ration, mut random) = (Ration::default(), fastrand::Rng::with_seed(1));
        let (mut spent_ns, mut deep_periods) = (0.0, 0);
        for _ in 0..PERIODS {
            let is_deep = random.f64() < deep_share;
            let periods = ration.periods(50_000);
            if periods != 0 {
                let walk_ns = if is_deep { 500_000 } else { 10_000 };
                ration.spend(walk_ns);
                spent_ns += f64::from(walk_ns);
                deep_periods += periods * u32::from(is_deep);
            }
        }
        (spent_ns / f64::from(PERIODS), f64::from(deep_periods) / f64::from(PERIODS))
    }

    #[test]
    fn deep_stacks_keep_to_the_allowance_and_to_their_share() {
        for deep_share in [0.0, 0.02, 0.3, 1.0] {
            let (cost_ns, share) = sample(deep_share);
            assert!(cost_ns < 50_100.0, "{cost_ns} ns at {deep_share}");
            assert!((share - deep_share).abs() < 0.01, "{share} for {deep_share}");
        }
        assert_eq!(sample(0.0).0, 10_000.0, "a shallow stack was skipped");
    }
}
