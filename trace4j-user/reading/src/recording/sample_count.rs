//! How much evidence a run of samples is, where some are copies that stand for skipped ones.

use super::model::Sample;

/// It takes samples in the order of the trace, in which copies follow their original.
#[derive(Clone, Copy, Default)]
pub(crate) struct SampleCount {
    pub all: u64,
    /// Of the periods that each original stands for.
    squares: f64,
    latest: Option<Sample>,
    copies: f64,
}

impl SampleCount {
    pub fn add(&mut self, sample: &Sample) {
        let is_copy = self.latest.replace(*sample) == Some(*sample);
        self.copies = if is_copy { self.copies + 1.0 } else { 0.0 };
        self.all += 1;
        self.squares += 2.0 * self.copies + 1.0;
    }

    /// So many independent samples would be as sure: Kish's effective sample size.
    pub fn effective(&self) -> f64 {
        (self.all as f64).powi(2) / self.squares.max(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::{StackId, StackState, ThreadId};

    fn effective(periods: &[u64]) -> f64 {
        let mut count = SampleCount::default();
        for (periods, time_ns) in periods.iter().zip(0..) {
            let (thread, stack, state) = (ThreadId(0), StackId::EMPTY, StackState::Whole);
            let sample = Sample { time_ns, thread, stack, state, on_event: false, code: None };
            (0..*periods).for_each(|_| count.add(&sample));
        }
        count.effective()
    }

    #[test]
    fn copies_add_no_evidence() {
        assert_eq!([effective(&[]), effective(&[1; 30]), effective(&[8; 30])], [0.0, 30.0, 30.0]);
        assert_eq!(effective(&[&[1; 100][..], &[10; 10]].concat()).round(), 36.0);
    }
}
