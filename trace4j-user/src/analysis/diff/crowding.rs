//! What a host that is short of CPU does to calls, beyond making them wait for one.

use rustc_hash::FxHashMap;

use crate::analysis::paths::java_frames;
use crate::analysis::profile::Profile;
use crate::recording::{MethodId, StackId, Tier, Trace};

/// A host is crowded if timed calls waited for a CPU for this share of the time that they could run.
pub(super) const CROWDED_SHARE: f64 = 0.1;

/// An amount of CPU time in each [`Tier`].
pub(super) type TierTimes = [f64; 4];

/// How many times as long code may take in a tier as it would from C2. These are generous round
/// figures: they only widen an interval.
fn slowdown(tier: Tier) -> f64 {
    match tier {
        Tier::Interpreted => 30.0,
        Tier::C1 => 5.0,
        Tier::C2 | Tier::Native => 1.0,
    }
}

/// The logarithm of how much faster some code might be once the JIT has caught up.
pub(super) fn jit_lag(times: TierTimes) -> f64 {
    let tiers = [Tier::Interpreted, Tier::C1, Tier::C2, Tier::Native];
    let compiled: f64 = tiers.iter().map(|&tier| times[tier as usize] / slowdown(tier)).sum();
    if compiled > 0.0 { (times.iter().sum::<f64>() / compiled).ln() } else { 0.0 }
}

/// Each method's sampled time, callees included, by the tier of the code that was running.
pub(super) fn running_tiers(
    trace: &Trace,
    profile: &Profile<'_>,
) -> FxHashMap<MethodId, TierTimes> {
    let mut methods: FxHashMap<MethodId, (TierTimes, StackId)> = FxHashMap::default();
    for &(stack, time_ns) in &profile.stacks {
        let Some(tier) = java_frames(trace, stack).find_map(|at| at.kind.tier()) else { continue };
        for frame in java_frames(trace, stack) {
            let (times, seen) = methods.entry(frame.method).or_default();
            if std::mem::replace(seen, stack) != stack {
                times[tier as usize] += time_ns;
            }
        }
    }
    methods.into_iter().map(|(id, (times, _))| (id, times)).collect()
}
