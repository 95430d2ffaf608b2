//! Weighs the rare long calls, of which few are timed, by other evidence of their time.
//!
//! The samples show the CPU time that the common calls leave unexplained. A slice that opens in a
//! long call is a draw from the wall time in such calls.

use super::blend::LEAST_TO_GO_BY;
use super::by_samples::BySamples;
use super::evidence::{Evidence, Load, Part, Slice, total};
use super::shares::long_from_ns;

fn computes(part: &Part) -> bool {
    2.0 * part.seen().long_cpu_ns >= part.seen().long_wall_ns
}

/// Returns the most wall time that unseen calls may have past the point from which they are long.
pub(super) fn weigh(evidence: &mut Evidence, by_samples: &BySamples, count_error: f64) -> f64 {
    let all = total(&evidence.parts, Part::all);
    let long_ns = long_from_ns((all.wall_ns - all.long_wall_ns) / all.calls.max(1.0));
    let unseen_share = total(&evidence.parts, Part::unseen).calls / all.calls.max(1.0);
    let opened_in_one = || evidence.slices.iter().filter(|slice| slice.in_progress_ns > long_ns);
    let by_slices = Draws::of_slices(opened_in_one(), unseen_share);
    let long = || evidence.parts.iter().filter(|part| part.is_long);
    let others = long().filter(|part| !evidence.has_rare_slow_call(part));
    let most_ns = most_by_either(
        Draws::of(others.map(|part| part.unseen().long_wall_ns)),
        Draws::of_slices(
            opened_in_one().filter(|it| !evidence.is_in_rare_slow_call(it.at)),
            unseen_share,
        ),
    );
    let slow_ns: f64 = evidence.rare_slow_calls().iter().map(|call| call.wall_ns as f64).sum();
    let computing = Draws::of(long().filter(|it| computes(it)).map(|it| it.unseen().long_cpu_ns));
    let waiting = Draws::of(long().filter(|it| !computes(it)).map(|it| it.unseen().long_wall_ns));

    let (cpu_ns, error_ns) = by_samples.cpu_ns;
    let unexplained_ns = (cpu_ns - all.cpu_ns + computing.sum).max(0.0);
    let variance = error_ns.powi(2) + (count_error * all.body_cpu_ns()).powi(2);
    let computing_ns = match by_samples.count {
        // One or two calls stand for no more than the samples clearly show.
        Some(_) if computing.count < LEAST_TO_GO_BY && unexplained_ns.powi(2) < 4.0 * variance => {
            0.0
        }
        Some(_) => computing.joined(unexplained_ns, variance),
        None => computing.sum * f64::from(computing.count >= LEAST_TO_GO_BY),
    };
    let by_slices_ns = (by_slices.sum - computing_ns).max(0.0);
    let waiting_ns = match by_slices.count + waiting.count {
        ..LEAST_TO_GO_BY => 0.0,
        _ if by_slices.count == 0.0 || computing_ns > waiting.sum => waiting.sum,
        // Few slices are no surer for having come out low.
        _ => waiting
            .joined(by_slices_ns, by_slices.squares.max(waiting.sum.powi(2) / by_slices.count)),
    };
    for part in evidence.parts.iter_mut().filter(|part| part.is_long) {
        let (wanted_ns, now) =
            if computes(part) { (computing_ns, computing) } else { (waiting_ns, waiting) };
        part.scale *= if now.sum > 0.0 { wanted_ns / now.sum } else { 0.0 };
    }
    most_ns + slow_ns
}

fn most_by_either(by_calls: Draws, by_slices: Draws) -> f64 {
    match by_slices.count >= LEAST_TO_GO_BY.max(by_calls.count) {
        true => by_slices.most(),
        false => by_calls.most().max(by_slices.most() * f64::from(by_calls.count < LEAST_TO_GO_BY)),
    }
}

/// Rare events, each with what it stands for.
#[derive(Clone, Copy, Default)]
struct Draws {
    count: f64,
    sum: f64,
    squares: f64,
}

impl Draws {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        values.filter(|value| *value > 0.0).fold(Self::default(), |all, value| Self {
            count: all.count + 1.0,
            sum: all.sum + value,
            squares: all.squares + value * value,
        })
    }

    /// What they watched of the calls that they opened in is certain, unless all calls were seen:
    /// then those are from before the recording.
    fn of_slices<'a>(slices: impl Iterator<Item = &'a Slice> + Clone, unseen_share: f64) -> Self {
        let mut draws = Self::of(slices.clone().map(|slice| slice.unwatched_ns));
        for slice in slices {
            draws.sum += unseen_share * slice.in_progress_ns.min(slice.watched_ns);
            draws.count += unseen_share * f64::from(slice.unwatched_ns == 0.0);
        }
        draws
    }

    /// The upper end of a 95% interval, which reaches far where there are few.
    fn most(&self) -> f64 {
        self.sum + 2.0 * self.squares.sqrt() + 2.0 * self.sum / self.count.max(1.0)
    }

    /// With another estimate of the same sum. Each counts by its precision, which a sum that came
    /// out low by chance must not claim more of.
    fn joined(&self, other: f64, other_variance: f64) -> f64 {
        let variance = self.squares * (other / self.sum.max(1.0)).max(1.0);
        self.sum + (other - self.sum) * variance / (variance + other_variance).max(1.0)
    }
}

/// The CPU time and the off-CPU time that long calls may have beyond what the weights give them.
pub(super) fn hidden_ns(
    evidence: &Evidence,
    by_samples: &BySamples,
    most_long_wall_ns: f64,
    least_calls: f64,
) -> (f64, f64) {
    let sum = |load: fn(&Part) -> Load| total(&evidence.parts, load);
    let (all, unseen) = (sum(Part::all), sum(Part::unseen));
    if all.calls == 0.0 {
        return (0.0, 0.0);
    }
    let unseen_share = 1.0 - (all.calls - unseen.calls) / all.calls.max(least_calls);
    let by_odds_ns = all.body_cpu_ns() * by_samples.most_long_odds - all.long_cpu_ns;
    let room_ns = by_samples.most_cpu_ns * all.calls / least_calls.max(1.0) - all.cpu_ns;
    let cpu_ns = (unseen_share * by_odds_ns.min(room_ns)).max(0.0);
    let wall_ns = most_long_wall_ns - unseen.long_wall_ns;
    let computes_only = unseen.long_cpu_ns > 0.9 * unseen.long_wall_ns;
    (cpu_ns, if computes_only { 0.0 } else { (wall_ns - cpu_ns).max(0.0) })
}
