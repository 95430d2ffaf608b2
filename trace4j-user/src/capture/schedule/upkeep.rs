//! Makes windows pay for the upkeep: the CPU time of the loader, the tracepoints and the agent.
//!
//! That time is measured once a second and cannot be refused, so its recent rate is withheld from
//! what the accounts earn. Slow calls and samples come first, and lose nothing by it.

/// The rates are averages over about this long.
const MEMORY_NS: f64 = 3e9;

#[derive(Default)]
pub struct Upkeep {
    /// Sums in which the past fades.
    upkeep_ns: f64,
    first_claims_ns: f64,
    time_ns: f64,
    new_first_claims_ns: f64,
    noted_ns: u64,
}

/// How a JVM's earnings are divided.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Division {
    /// A share of the time.
    pub withheld: f64,
    /// Of what slow calls and samples leave, the part that windows get.
    pub windows_part: f64,
    /// Windows are down to their least, so the budget may not hold.
    pub is_short: bool,
}

impl Upkeep {
    pub fn new(now_ns: u64) -> Self {
        Self { noted_ns: now_ns, ..Self::default() }
    }

    /// For probes that serve slow calls or samples.
    pub fn note_first_claim(&mut self, cost_ns: u64) {
        self.new_first_claims_ns += cost_ns as f64;
    }

    /// Takes the upkeep since the last call.
    pub fn note(&mut self, cost_ns: u64, now_ns: u64) {
        let passed_ns = now_ns.saturating_sub(std::mem::replace(&mut self.noted_ns, now_ns)) as f64;
        let kept = (-passed_ns / MEMORY_NS).exp();
        self.upkeep_ns = kept * self.upkeep_ns + cost_ns as f64;
        self.first_claims_ns =
            kept * self.first_claims_ns + std::mem::take(&mut self.new_first_claims_ns);
        self.time_ns = kept * self.time_ns + passed_ns;
    }

    /// Windows keep `least_part` of the earned `share`, unless the first claims leave less.
    pub fn divide(&self, share: f64, least_part: f64) -> Division {
        let [upkeep, first_claims] =
            [self.upkeep_ns, self.first_claims_ns].map(|ns| ns / self.time_ns.max(1.0));
        let left = (share - first_claims).max(least_part * share);
        let withheld = upkeep.min(left - least_part * share);
        Division { withheld, windows_part: 1.0 - withheld / left, is_short: withheld < upkeep }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes and gives microseconds a second, of 10,000 that are earned.
    fn left_to_windows(first_claims_us: u64, upkeep_us: u64) -> (f64, bool) {
        let mut upkeep = Upkeep::new(0);
        for second in 1..=20 {
            upkeep.note_first_claim(1_000 * first_claims_us);
            upkeep.note(1_000 * upkeep_us, second * 1_000_000_000);
        }
        let division = upkeep.divide(0.01, 0.1);
        ((1e4 - 1e6 * division.withheld - first_claims_us as f64).round(), division.is_short)
    }

    #[test]
    fn windows_pay_for_the_upkeep_down_to_their_least_and_the_first_claims_never_do() {
        assert_eq!(left_to_windows(4_000, 0), (6_000.0, false));
        assert_eq!(left_to_windows(4_000, 2_500), (3_500.0, false));
        assert_eq!(left_to_windows(4_000, 30_000), (1_000.0, true));
        assert_eq!(left_to_windows(9_500, 30_000), (500.0, true));
    }
}
