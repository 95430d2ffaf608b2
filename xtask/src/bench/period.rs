//! What a workload did in a stretch of time, or in several together.

use std::ops::AddAssign;

/// As in `Latencies.java`.
const BUCKETS_PER_DOUBLING: f64 = 8.0;

#[derive(Clone, Debug, Default)]
pub struct Period {
    pub length_ns: u64,
    /// Or requests.
    pub steps: u64,
    pub counters: Vec<u64>,
    /// A histogram, for a server.
    pub round_trips_us: Vec<u64>,
}

impl Period {
    pub fn of_requests(length_ns: u64, round_trips_us: Vec<u64>) -> Self {
        Self { length_ns, steps: round_trips_us.iter().sum(), round_trips_us, ..Self::default() }
    }

    pub fn step_ns(&self) -> f64 {
        self.length_ns as f64 / self.steps as f64
    }

    /// For a counter of nanoseconds.
    pub fn share(&self, counter: usize) -> f64 {
        self.counters[counter] as f64 / self.length_ns as f64
    }

    pub fn quantile_us(&self, share: f64) -> Option<f64> {
        let mut below = self.steps as f64 * share;
        self.round_trips_us.iter().zip(0..).find_map(|(count, bucket)| {
            let part = below / *count as f64;
            below -= *count as f64;
            (part <= 1.0).then(|| ((f64::from(bucket) + part) / BUCKETS_PER_DOUBLING).exp2())
        })
    }
}

impl AddAssign for Period {
    fn add_assign(&mut self, other: Self) {
        self.length_ns += other.length_ns;
        self.steps += other.steps;
        let lists = [&mut self.counters, &mut self.round_trips_us];
        for (sums, counts) in lists.into_iter().zip([other.counters, other.round_trips_us]) {
            sums.resize(counts.len(), 0);
            sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_p99_of_pooled_periods_is_that_of_all_their_requests() {
        let mut pooled = Period::default();
        for times_us in [1..=5_000, 5_001..=10_000] {
            let mut histogram = vec![0; 160];
            times_us.for_each(|us| histogram[(f64::from(us).log2() * 8.0) as usize] += 1);
            pooled += Period::of_requests(1_000_000, histogram);
        }
        assert_eq!(pooled.step_ns(), 200.0);
        let p99_us = pooled.quantile_us(0.99).unwrap();
        assert!((p99_us / 9_900.0 - 1.0).abs() < 0.06, "{p99_us}");
        assert_eq!(Period { steps: 7, ..Period::default() }.quantile_us(0.99), None);
    }
}
