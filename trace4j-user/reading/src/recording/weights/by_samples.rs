//! Counts calls by the samples: a method's sampled CPU time, over that of its mean call.
//!
//! Timed calls give the mean of the common ones well, and of rare long ones badly. So long calls
//! are cut short, and the time beyond that is estimated apart. `long_share` does that.
//!
//! Slow calls are left out of all that, and added in the end. They are known in full, and windows
//! would miss their share: a slow call takes the registers.

use super::estimate::{Count, between_windows, up_for_shorter};
use super::evidence::{Evidence, Load, Part, Source, total};
use super::long_share::LongShare;
use super::samples::Samples;
use crate::recording::RESOLUTION_NS;

/// A timed call's CPU time may differ from an untimed one's by the first share of a trap, or by
/// that share of its own time, up to the second share of a trap: the probes leave the caches cold.
const TIMING_ERROR: (f64, f64) = (0.25, 1.2);

/// And by so many traps if it left the CPU: a switch is dearer on a watched thread, and the clock
/// that takes the samples cannot interrupt one.
const SWITCH_ERROR: f64 = 1.0;

/// A call that spends this share of its time in the kernel may be too long by a whole trap, as
/// Tomcat's requests are on one virtual machine. It seems to pay for waking a peer's CPU.
const KERNEL_SHARE_FOR_A_TRAP: f64 = 0.5;

/// How far sampled CPU time and timed CPU time may disagree at best, as with a hypervisor's.
const CLOCK_ERROR: f64 = 0.04;

/// The standard error of a mean from one window alone.
const ONE_WINDOW_ERROR: f64 = 0.4;

pub(super) struct BySamples {
    /// `None` where the samples cannot be turned into a count.
    pub count: Option<Count>,
    /// The CPU time of the calls in the tiers that were timed, and its standard error.
    pub cpu_ns: (f64, f64),
    /// The most CPU time that the calls can have had, as windows would measure it.
    pub most_cpu_ns: f64,
    /// The time of long calls past the point from which they are long, over all other time.
    pub long_odds: f64,
    /// The most that long calls may add to the mean call with those cut short, as a share of it.
    pub most_long_odds: f64,
    /// How much longer a timed call may be than the others, for its work in the kernel.
    pub kernel_error_ns: f64,
}

/// Also gives the samples' parts their weights, up to a common factor.
pub(super) fn count(evidence: &mut Evidence, jvm: &Samples) -> BySamples {
    let source = evidence.sampled_source();
    share_strata(evidence, source);
    let speaks = |part: &&Part| part.source == source || part.source == Source::Timer;
    let parts = Vec::from_iter(
        evidence.parts.iter().filter(speaks).filter(|it| !evidence.has_rare_slow_call(it)),
    );
    let (seen, sampled) = (total(&evidence.parts, Part::seen), &evidence.sampled);
    let all_ns = sampled.frames * jvm.period_ns;
    let samples = sampled.samples.effective();
    let noise = (2.0 * samples.sqrt() + 3.0) / samples.max(1.0);
    let most_ns = all_ns + noise * all_ns.max(jvm.period_ns) + jvm.unknown * jvm.period_ns;
    // A file without a single sample may have been made without the sampler.
    let most_ns = if jvm.count == 0.0 { jvm.thread_ns } else { most_ns };
    let Some(Mean { call, error, shares }) = mean_call(&parts) else {
        return BySamples {
            count: None,
            cpu_ns: (0.0, 0.0),
            most_cpu_ns: most_ns,
            long_odds: 0.0,
            most_long_odds: 0.0,
            kernel_error_ns: 0.0,
        };
    };
    let body_ns = call.body_cpu_ns().max(RESOLUTION_NS as f64);
    let (least, most) = TIMING_ERROR;
    let kernel_share = sampled.kernel_frames / sampled.frames.max(1.0);
    let kernel_error_ns = call.trap_ns * (kernel_share / KERNEL_SHARE_FOR_A_TRAP).min(1.0);
    let caches_ns = (least * body_ns).clamp(least * call.trap_ns, most * call.trap_ns);
    let timing_ns = caches_ns.max((1.0 - call.switched) * kernel_error_ns)
        + SWITCH_ERROR * call.switched * call.trap_ns;
    let (timing, slowed) = (timing_ns / body_ns, call.slowed_ns / call.cpu_ns.max(1.0));
    let too_long = up_for_shorter(timing + slowed).hypot(CLOCK_ERROR);
    let long = LongShare::by_calls(evidence, &parts, &call).with_early_time(evidence, &shares);
    // Samples that fall due during a call's two traps are taken inside the call.
    let tiers_ns: f64 = sampled.strata.iter().map(|stratum| stratum.cpu_ns).sum();
    let cpu_ns = (tiers_ns - 2.0 * seen.trap_ns).max(seen.cpu_ns);
    // The method may well have had its share of the samples that are not known.
    let known_share = 1.0 - jvm.unknown / (jvm.count + jvm.lost + 1.0);
    let other_ns = (cpu_ns - sampled.slow_cpu_ns).max(jvm.period_ns.min(cpu_ns));
    let others = other_ns / known_share / body_ns / (1.0 + long.odds);
    let calls = (others + evidence.rare_slow_calls().len() as f64).max(seen.calls);
    let own_samples = samples * (tiers_ns - sampled.slow_cpu_ns) / all_ns.max(1.0);
    let (chance, down) = (1.96 / (own_samples + 0.5).sqrt(), poisson_down(own_samples));
    let doubted = up_for_shorter(1.0 - known_share);
    let unknown = doubted.hypot(up_for_shorter(1.0 - tiers_ns / all_ns.max(1.0)));
    let (unnoticed, allowance) =
        (up_for_shorter(long.unnoticed_share), (caches_ns / body_ns).ln_1p().hypot(long.allowance));
    let count = Count { calls, down, up: chance, unnoticed, allowance }
        .widened(error, error)
        .widened(long.down, long.up)
        .widened(timing.ln_1p().hypot(CLOCK_ERROR), too_long)
        .widened(doubted, unknown);
    // A named window sees every level of a recursion, but only so many at a time.
    let is_sound = tiers_ns > 0.0 && !(evidence.is_named && sampled.is_recursive);
    BySamples {
        count: is_sound.then_some(count),
        cpu_ns: (cpu_ns, tiers_ns * chance.hypot(too_long).hypot(unknown) / 1.96),
        most_cpu_ns: (most_ns * too_long.exp()).max(seen.cpu_ns),
        long_odds: long.odds,
        most_long_odds: (1.0 + long.odds)
            * (long.down.exp() / (1.0 - long.unnoticed_share)
                + sampled.slow_cpu_ns / other_ns.max(1.0))
            - 1.0,
        kernel_error_ns,
    }
}

/// How far the 95% interval of a count reaches down, as a logarithm (Wilson and Hilferty). One or two
/// samples can fall in a method of any smallness, which the normal approximation would deny.
fn poisson_down(count: f64) -> f64 {
    let count = count.max(1.0);
    -3.0 * (1.0 - 1.0 / (9.0 * count) - 1.96 / (3.0 * count.sqrt())).ln()
}

/// Gives each stratum's sampled time to the parts in it.
fn share_strata(evidence: &mut Evidence, source: Source) {
    let Evidence { parts, sampled, .. } = evidence;
    let stratum_of = |part: &Part| sampled.stratum_at(part.tier, part.open_ns);
    for parts in parts.chunk_by_mut(|a, b| stratum_of(a) == stratum_of(b)) {
        let cpu_ns = stratum_of(&parts[0]).map_or(0.0, |index| sampled.strata[index].cpu_ns);
        let shared = total(parts.iter().filter(|part| part.source == source), Part::shared);
        // Calls below the resolution are counted as if they took that long: a lower bound.
        let divisor = shared.body_cpu_ns().max(shared.calls * RESOLUTION_NS as f64);
        let unseen_ns = (cpu_ns - total(&*parts, Part::seen).cpu_ns).max(0.0);
        for part in parts.iter_mut().filter(|part| part.source == source && divisor > 0.0) {
            part.scale = unseen_ns / divisor;
        }
    }
}

struct Mean {
    call: Load,
    /// Half the width of the 95% interval of its CPU time with long calls cut short, as a share.
    error: f64,
    /// What each part adds to it.
    shares: Vec<Load>,
}

/// The timers' parts and the samples' each stand for all calls, and count by how many they timed.
fn mean_call(parts: &[&Part]) -> Option<Mean> {
    let seen = total(parts.iter().copied(), Part::seen);
    let mut shares = Vec::new();
    for is_timer in [true, false] {
        let own = || parts.iter().copied().filter(|it| (it.source == Source::Timer) == is_timer);
        let factor = total(own(), Part::seen).calls / seen.calls / total(own(), Part::all).calls;
        shares.extend(own().map(|part| part.all() * factor));
    }
    let call = shares.iter().copied().reduce(|a, b| a + b)?;
    let body_ns = call.body_cpu_ns().max(RESOLUTION_NS as f64);
    let residual =
        |share: &Load| (share.body_cpu_ns() - call.body_cpu_ns() * share.calls) / body_ns;
    let squares: f64 = shares.iter().map(|share| residual(share).powi(2)).sum();
    // A few windows with most of the weight count as few.
    let windows = 1.0 / shares.iter().map(|share| share.calls.powi(2)).sum::<f64>();
    let between = between_windows(squares, windows);
    Some(Mean { call, error: between.hypot(1.96 * ONE_WINDOW_ERROR / windows), shares })
}
