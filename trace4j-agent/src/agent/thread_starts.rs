//! Limits how many thread starts are announced.
//!
//! Each batch of them wakes three threads. A few a second are enough to keep the loader polling the
//! JVM's list of threads, where it finds the others.

const SECOND_NS: u64 = 1_000_000_000;

/// There is no limit during the loader's start-up.
const START_UP_NS: u64 = 10 * SECOND_NS;

const INTERVAL_NS: u64 = SECOND_NS / 4;

/// Enough for a large pool.
const BURST: u64 = 500;

pub struct ThreadStarts {
    limited_from_ns: u64,
    /// When the announcements so far will have been earned.
    earned_ns: u64,
}

impl ThreadStarts {
    pub fn new(now_ns: u64) -> Self {
        Self { limited_from_ns: now_ns + START_UP_NS, earned_ns: 0 }
    }

    pub fn may_announce(&mut self, now_ns: u64) -> bool {
        let is_allowed = self.earned_ns < now_ns + BURST * INTERVAL_NS;
        if is_allowed {
            // A flood during start-up leaves no burst for later.
            self.earned_ns = self.earned_ns.max(now_ns) + INTERVAL_NS;
        }
        is_allowed || now_ns < self.limited_from_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn announced(starts: &mut ThreadStarts, seconds: std::ops::Range<u64>) -> usize {
        let times_ns = (seconds.start * SECOND_NS..seconds.end * SECOND_NS).step_by(1_000_000);
        times_ns.filter(|now_ns| starts.may_announce(*now_ns)).count()
    }

    #[test]
    fn a_flood_is_cut_to_four_a_second_after_start_up_and_a_later_pool_is_not() {
        let mut starts = ThreadStarts::new(0);
        assert_eq!(announced(&mut starts, 0..10), 10_000);
        assert_eq!(announced(&mut starts, 10..20), 40);
        assert_eq!(announced(&mut starts, 200..201), 504);
    }
}
