//! What is known of all the calls of one method in one JVM.

use std::iter::Sum;

/// What the samples make of a named method's count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CountCheck {
    /// They are too few or not whole, or the calls too short, slowed or recursive.
    Unchecked,
    Passed,
    /// Only this share of the calls that the windows' rates put in the gaps is left.
    Lowered(f32),
}

/// One measurement of a count. Its 95% interval reaches down and up by these logarithms.
#[derive(Clone, Copy, Debug)]
pub(super) struct Count {
    pub calls: f64,
    pub down: f64,
    pub up: f64,
    /// It reaches down so much further if there are long calls, though none has shown.
    pub unnoticed: f64,
    /// The part of `down` and `up` that allows for the worst case, and is seldom needed whole.
    pub allowance: f64,
}

impl Count {
    pub fn within(calls: f64, down: f64, up: f64) -> Self {
        Self { calls, down, up, unnoticed: 0.0, allowance: 0.0 }
    }

    /// What to expect of one of its errors. The allowance counts as half its size.
    pub fn likely(self, error: f64) -> f64 {
        (error.powi(2) - 0.75 * self.allowance.min(error).powi(2)).sqrt()
    }

    /// Moves another count towards this one, and leaves the ends of its interval where they are.
    pub fn pulls(self, other: Self) -> Self {
        let apart = (self.calls / other.calls).ln();
        let (own, others) = if apart > 0.0 { (self.down, other.up) } else { (self.up, other.down) };
        let is_ruled_out = apart.abs() > own.hypot(others);
        let share = if is_ruled_out { 0.0 } else { (others / own.hypot(others)).powi(2) };
        let shift = apart * share;
        let (down, up) = (other.down + shift, other.up - shift);
        let unnoticed =
            ((other.down.hypot(other.unnoticed) + shift).powi(2) - down.powi(2)).max(0.0).sqrt();
        Self { calls: other.calls * shift.exp(), down, up, unnoticed, ..other }
    }

    /// Adds errors that are independent of those so far.
    pub fn widened(self, down: f64, up: f64) -> Self {
        Self { down: self.down.hypot(down), up: self.up.hypot(up), ..self }
    }
}

/// Each counts by how sure it is on the side of the other. If they are further apart than their
/// errors allow, one of those is too small, and the interval widens by as much.
pub(super) fn join(a: Count, b: Count) -> Count {
    let (lower, upper) = if a.calls < b.calls { (a, b) } else { (b, a) };
    let apart = (upper.calls / lower.calls).ln();
    let allowed = lower.up.hypot(upper.down).max(1e-9);
    let (of_lower, of_upper) = (lower.likely(lower.up), upper.likely(upper.down));
    let upper_share = (of_lower / of_lower.hypot(of_upper).max(1e-9)).powi(2);
    let widening = (1.5 * apart / allowed).max(1.0);
    let width = |lower: f64, upper: f64| {
        widening * (lower * (1.0 - upper_share)).hypot(upper * upper_share)
    };
    // Neither may reach further than the other rules out.
    Count {
        calls: lower.calls * (apart * upper_share).exp(),
        down: width(lower.down, upper.down).min(apart * upper_share + lower.down),
        up: width(lower.up, upper.up).min(apart * (1.0 - upper_share) + upper.up),
        unnoticed: lower.unnoticed * (1.0 - upper_share) + upper.unnoticed * upper_share,
        allowance: (lower.allowance * (1.0 - upper_share)).hypot(upper.allowance * upper_share),
    }
}

/// How much higher a count may be, as a logarithm, if the time that it was divided by may be too
/// long by this share. At 1 nothing bounds it but that a call takes some time.
pub(super) fn up_for_shorter(share: f64) -> f64 {
    -(1.0 - share).max(1e-4).ln()
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Estimate {
    /// The finished calls that were timed, and the windows that they lie in.
    pub timed: f64,
    pub windows: f64,
    /// The sum of their weights, and the 95% interval of the true count.
    pub calls: f64,
    pub low: f64,
    pub high: f64,
    /// The weights of the calls whose virtual thread left its carrier, which `calls` leaves out.
    pub unmounted: f64,
    /// Of the weighted calls.
    pub cpu_ns: f64,
    /// Time that rare long calls may have taken beyond what the weighted calls add up to.
    pub hidden_cpu_ns: f64,
    pub hidden_off_cpu_ns: f64,
    /// Time that the weights of long calls were raised by, on the evidence of samples and slices.
    pub borrowed_cpu_ns: f64,
    pub borrowed_off_cpu_ns: f64,
    /// Time by which the weighted calls may be too long, for their work in the kernel.
    pub kernel_error_ns: f64,
    /// What the samples allow the calls in all, and what the threads' time does.
    pub most_cpu_ns: f64,
    pub most_wall_ns: f64,
}

/// Bounds add up to a valid interval, if a wide one.
impl Sum for Estimate {
    fn sum<I: Iterator<Item = Self>>(estimates: I) -> Self {
        estimates.fold(Self::default(), |a, b| Self {
            timed: a.timed + b.timed,
            windows: a.windows + b.windows,
            calls: a.calls + b.calls,
            low: a.low + b.low,
            high: a.high + b.high,
            unmounted: a.unmounted + b.unmounted,
            cpu_ns: a.cpu_ns + b.cpu_ns,
            hidden_cpu_ns: a.hidden_cpu_ns + b.hidden_cpu_ns,
            hidden_off_cpu_ns: a.hidden_off_cpu_ns + b.hidden_off_cpu_ns,
            borrowed_cpu_ns: a.borrowed_cpu_ns + b.borrowed_cpu_ns,
            borrowed_off_cpu_ns: a.borrowed_off_cpu_ns + b.borrowed_off_cpu_ns,
            kernel_error_ns: a.kernel_error_ns + b.kernel_error_ns,
            most_cpu_ns: a.most_cpu_ns + b.most_cpu_ns,
            most_wall_ns: a.most_wall_ns + b.most_wall_ns,
        })
    }
}

/// How many standard errors a 95% interval reaches to each side, where they were estimated with so
/// many degrees of freedom. This is Student's quantile to within 4% from two on, and runs once for
/// each figure of each method, for which inverting the distribution is too slow.
pub(crate) fn student_95(freedom: f64) -> f64 {
    let freedom = freedom.max(1.0);
    1.96 + 2.37 / freedom + 4.2 / (freedom * freedom)
}

/// Half the width of a 95% interval, from the squared residuals of so many windows in effect.
pub(super) fn between_windows(squares: f64, windows: f64) -> f64 {
    student_95(windows - 1.0) * (squares * windows / (windows - 1.0).max(0.5)).sqrt()
}
