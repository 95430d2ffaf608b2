//! Divides the time of the loader and of the tracepoints' programs among the JVMs.

use crate::recording::{OtherCosts, Overhead};

pub struct SharedCosts {
    /// The totals when they were last divided.
    loader_ns: u64,
    tracepoints_ns: u64,
    /// The intervals that have closed since.
    intervals: Vec<Interval>,
    /// All costs and their basis, over the intervals after start-up.
    whole_ns: u64,
    basis_ns: u64,
}

/// Of one JVM.
pub struct Interval {
    pub overhead: Overhead,
    pub agent_ns: u64,
    pub is_starting: bool,
}

impl SharedCosts {
    pub fn new(loader_ns: u64) -> Self {
        Self { loader_ns, tracepoints_ns: 0, intervals: Vec::new(), whole_ns: 0, basis_ns: 0 }
    }

    pub fn overhead_after_start_up(&self) -> Option<f64> {
        (self.basis_ns != 0).then(|| self.whole_ns as f64 / self.basis_ns as f64)
    }

    /// Leaves out what the loader has used to pause and to resume.
    pub fn skip(&mut self, loader_ns: u64) {
        self.loader_ns += loader_ns;
    }

    pub fn add_interval(&mut self, interval: Interval) {
        self.intervals.push(interval);
    }

    /// Takes the totals so far. Returns the loader's time since the last call, and each interval's
    /// part of the costs.
    pub fn divide(&mut self, loader_ns: u64, tracepoints_ns: u64) -> (u64, Vec<OtherCosts>) {
        let loader_ns = loader_ns.saturating_sub(self.loader_ns);
        let tracepoints_ns = tracepoints_ns.saturating_sub(self.tracepoints_ns);
        self.loader_ns += loader_ns;
        self.tracepoints_ns += tracepoints_ns;
        let basis_ns: u64 = self.intervals.iter().map(|it| it.overhead.basis_ns()).sum();
        let parts = self.intervals.drain(..).map(|Interval { overhead, agent_ns, is_starting }| {
            let share = overhead.basis_ns() as f64 / basis_ns.max(1) as f64;
            let costs = OtherCosts {
                jvm: overhead.jvm,
                end_ns: overhead.end_ns,
                loader_ns: (share * loader_ns as f64) as u64,
                tracepoints_ns: (share * tracepoints_ns as f64) as u64,
                agent_ns,
            };
            if !is_starting {
                self.whole_ns += overhead.spent_ns() + costs.sum_ns();
                self.basis_ns += overhead.basis_ns();
            }
            costs
        });
        (loader_ns, parts.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jvms_share_by_their_cpu_time_and_pay_nothing_for_the_time_before_them() {
        let mut costs = SharedCosts::new(100);
        assert_eq!(costs.divide(600, 50), (500, Vec::new()));
        let idle = Overhead { interval_ns: 1_000, ..Overhead::default() };
        costs.add_interval(Interval { overhead: idle, agent_ns: 1, is_starting: true });
        let overhead = Overhead { jvm_cpu_ns: 3_000, samples_ns: 13, ..idle };
        costs.add_interval(Interval { overhead, agent_ns: 2, is_starting: false });
        let (loader_ns, parts) = costs.divide(640, 70);
        let parts = parts.iter().map(|it| [it.loader_ns, it.tracepoints_ns, it.agent_ns]);
        assert_eq!((loader_ns, Vec::from_iter(parts)), (40, vec![[10, 5, 1], [30, 15, 2]]));
        assert_eq!(costs.overhead_after_start_up(), Some(0.02));
    }
}
