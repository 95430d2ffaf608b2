//! Whether a method's sampled windows agree on its pace. Its count is its sampled time over that.

use crate::analysis::profile::ratio;
use crate::recording::Call;

/// Two standard errors of this are a factor of about 1.5.
const MAX_RELATIVE_ERROR: f64 = 0.2;

/// Sums over windows. The calls of one window are too alike to count as separate evidence.
#[derive(Default)]
pub(super) struct Paces {
    /// The window that is being added up: its id, its weight, and its weighted CPU time.
    current: (u64, f64, f64),
    weight: f64,
    cpu_ns: f64,
    weight_squares: f64,
    cpu_squares: f64,
    products: f64,
}

impl Paces {
    pub fn add(&mut self, window: u64, call: &Call<'_>) {
        if self.current.0 != window {
            self.current = (window, 0.0, 0.0);
        }
        let (_, weight, cpu_ns) = self.current;
        let (more_weight, more_ns) = (call.weight, call.weight * call.invocation.cpu_ns as f64);
        let (new_weight, new_ns) = (weight + more_weight, cpu_ns + more_ns);
        self.current = (window, new_weight, new_ns);
        self.weight += more_weight;
        self.cpu_ns += more_ns;
        self.weight_squares += new_weight.powi(2) - weight.powi(2);
        self.cpu_squares += new_ns.powi(2) - cpu_ns.powi(2);
        self.products += new_weight * new_ns - weight * cpu_ns;
    }

    pub fn disagree(&self) -> bool {
        let mean_ns = ratio(self.cpu_ns, self.weight);
        let residual_squares = self.cpu_squares - 2.0 * mean_ns * self.products
            + mean_ns.powi(2) * self.weight_squares;
        residual_squares > (MAX_RELATIVE_ERROR * self.cpu_ns).powi(2)
    }
}
