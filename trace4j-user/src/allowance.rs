//! A token bucket, for whatever a JVM must not make the loader spend too fast.

use std::time::{Duration, Instant};

pub struct Allowance {
    left: f64,
    burst: f64,
    per_second: f64,
    updated: Instant,
}

impl Allowance {
    /// It begins full.
    pub fn new(burst: f64, per_second: f64) -> Self {
        Self { left: burst, burst, per_second, updated: Instant::now() }
    }

    /// Negative when it is in debt.
    pub fn left(&self, now: Instant) -> f64 {
        self.burst.min(self.left + (now - self.updated).as_secs_f64() * self.per_second)
    }

    /// Returns how long it takes to be out of debt.
    pub fn spend(&mut self, amount: f64, now: Instant) -> Duration {
        (self.left, self.updated) = (self.left(now) - amount, now);
        Duration::from_secs_f64((-self.left).max(0.0) / self.per_second)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_held_to_the_rate_after_the_burst() {
        let mut allowance = Allowance::new(64e6, 2e6);
        let start = Instant::now() + Duration::from_secs(1000);
        let mut now = start;
        for _ in 0..2000 {
            now += allowance.spend(50e3, now);
        }
        assert_eq!((now - start).as_secs_f64().round(), (100e6 - 64e6) / 2e6);
    }
}
