//! How much of a method's sampled CPU time belongs to its rare long calls.

use super::estimate::{Count, between_windows, join, up_for_shorter};
use super::evidence::{Evidence, Load, Part, total};
use super::shares::long_from_ns;
use crate::recording::RESOLUTION_NS;

/// So many timed calls are as likely to show a rare long one as one window's opening is.
const CALLS_PER_START: f64 = 200.0;

pub(super) struct LongShare {
    /// Their CPU time beyond the point from which they are long, over all other CPU time.
    pub odds: f64,
    /// How far that may take a count down and up, as logarithms at 95%.
    pub down: f64,
    pub up: f64,
    /// As in [`Count`].
    pub allowance: f64,
    /// The share of the time that calls too rare to have shown may have.
    pub unnoticed_share: f64,
}

impl LongShare {
    /// By the long calls that windows met. The call that a sample falls in is drawn by its length,
    /// so the share of windows that open in a long call is the share of that time.
    pub fn by_calls(evidence: &Evidence, parts: &[&Part], mean: &Load) -> Self {
        let (mut weights, mut squares, mut long_weights) = (0.0, 0.0, 0.0);
        for start in evidence.starts.iter().filter(|it| !evidence.is_in_rare_slow_call(it.at)) {
            let long_ns = start.long_from_ns.unwrap_or(long_from_ns(mean.body_cpu_ns()));
            weights += start.weight;
            squares += start.weight.powi(2);
            long_weights += start.weight * f64::from(start.in_progress.cpu_ns as f64 > long_ns);
        }
        let starts = weights.powi(2) / squares.max(1.0);
        let long_starts = starts * long_weights / weights.max(1.0);
        let long = parts.iter().filter(|part| part.seen().long_cpu_ns > 0.0);
        let long_calls: f64 = long.map(|part| part.seen().calls).sum();
        // Both are counts of long calls: so many would be found for each unit of the odds.
        let timed_odds = mean.long_cpu_ns / mean.body_cpu_ns().max(RESOLUTION_NS as f64);
        let timed_exposure = if timed_odds > 0.0 { long_calls / timed_odds } else { 0.0 };
        let (found, exposure) = (long_calls + long_starts, timed_exposure + starts - long_starts);
        let odds = found / exposure.max(0.5);
        let variance = 1.5 / found.max(1.0) + long_starts / (starts * exposure).max(1.0);
        let timed = total(parts.iter().copied(), Part::seen).calls;
        let error = 1.96 * odds / (1.0 + odds) * variance.sqrt();
        Self {
            odds,
            down: error,
            up: error,
            allowance: 0.0,
            unnoticed_share: 3.0 / (starts + timed / CALLS_PER_START + 4.0),
        }
    }

    /// Adds what the samples show. No call is long right after an idle sleep, so the early samples
    /// are all of the other time, and the timed calls tell what part of that they are.
    pub fn with_early_time(self, evidence: &Evidence, shares: &[Load]) -> Self {
        let Some(by_samples) = other_share(evidence, shares) else { return self };
        let down = self.down.hypot(up_for_shorter(self.unnoticed_share));
        let own = 1.0 / (1.0 + self.odds);
        let agrees = (own / by_samples.calls).ln().abs() <= by_samples.up;
        let left_over = 1.0 - by_samples.calls / by_samples.down.exp() / own;
        if by_samples.down >= down {
            // Late samples that no window explains are of long calls, or of batches of short ones.
            let unexplained = if agrees { 0.0 } else { left_over };
            return Self { unnoticed_share: self.unnoticed_share.max(unexplained), ..self };
        }
        // Chance alone must not make up long calls, or it would lower every count.
        if agrees && self.odds == 0.0 {
            return Self { unnoticed_share: self.unnoticed_share.min(left_over), ..self };
        }
        let share = join(Count::within(own, down, self.up), by_samples);
        let up = share.up.min(-share.calls.ln());
        Self {
            odds: 1.0 / share.calls - 1.0,
            down: share.down,
            up,
            allowance: share.allowance,
            unnoticed_share: 0.0,
        }
    }
}

/// The share of the sampled time that is not that of long calls.
fn other_share(evidence: &Evidence, shares: &[Load]) -> Option<Count> {
    let spanned = || shares.iter().filter(|share| share.spanned_cpu_ns > 0.0);
    let call = spanned().copied().reduce(|a, b| a + b)?;
    let sampled = &evidence.sampled;
    // A long call on a virtual thread can go on right after its carrier's idle sleep.
    let is_unsound =
        sampled.is_recursive || sampled.is_on_virtual_threads || evidence.has_remounted;
    if call.early_cpu_ns == 0.0 || sampled.early_frames == 0.0 || is_unsound {
        return None;
    }
    let (of_samples, of_calls) = (
        sampled.early_frames / (sampled.early_frames + sampled.late_frames),
        (call.early_cpu_ns / call.spanned_cpu_ns).min(1.0),
    );
    let windows = call.calls.powi(2) / spanned().map(|it| it.calls.powi(2)).sum::<f64>();
    let residual =
        |it: &Load| it.early_cpu_ns / call.early_cpu_ns - it.spanned_cpu_ns / call.spanned_cpu_ns;
    let squares: f64 = spanned().map(|share| residual(share).powi(2)).sum();
    let between = between_windows(squares, windows);
    let early_samples = sampled.samples.effective() * sampled.early_frames / sampled.frames;
    let by_chance = 1.96 * ((1.0 - of_samples + 1.0 / early_samples) / early_samples).sqrt();
    // The late samples may be of short calls in busy spells that no window met, or that probes change.
    let probes = 2.0 * call.trap_ns / call.spanned_cpu_ns;
    let unmet = -of_samples.ln() * (3.0 / windows).hypot(probes).min(1.0);
    let error = between.hypot(by_chance);
    let share = Count::within((of_samples / of_calls).min(1.0), error, error);
    Some(Count { allowance: unmet, ..share.widened(unmet, unmet) })
}
