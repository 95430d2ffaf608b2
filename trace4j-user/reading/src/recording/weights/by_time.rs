//! Counts calls by the time that was watched: those seen, over the probability of seeing them.

use rustc_hash::FxHashMap;

use super::estimate::{Count, student_95, up_for_shorter};
use super::evidence::{Evidence, Slice, Source};
use super::samples::Samples;
use super::shares::PROBE_ERROR;

/// Time that no draw could reach is counted at the rate of the rest, and may be twice as busy or
/// half as busy.
const UNREACHED_DOUBT: f64 = std::f64::consts::LN_2;

/// A worker that the probes delay can get several times that share more or less of a pool's load.
/// On Tomcat a delay of 7% of its time gave it half as many requests again.
const LOAD_SHIFT: f64 = 8.0;

/// So many squared, over the samples and ten, is how many samples the threads' time is worth as a
/// guide to the share of calls out of reach: much while there are few, and little once there are many.
const THREAD_TIME_SAMPLES: f64 = 20.0;

/// A named method may have been called for so long before it was found.
const FINDING_NS: f64 = 0.1e9;

pub(super) struct ByTime {
    /// `None` if no call was seen.
    pub count: Option<Count>,
    /// Calls that may have fallen between two windows, or, if none was seen, in the unwatched time.
    pub unnoticed_calls: f64,
    pub watched_share: f64,
}

#[derive(Clone, Copy, Default)]
struct Pool {
    slices: f64,
    watched_ns: f64,
    unwatched_ns: f64,
    unreached_ns: f64,
    seen: f64,
    unseen: f64,
}

impl Pool {
    fn add(&mut self, slice: &Slice) {
        self.slices += 1.0;
        self.watched_ns += slice.watched_ns;
        self.unwatched_ns += slice.unwatched_ns;
        self.unreached_ns += slice.unreached_ns;
        self.seen += slice.seen;
        self.unseen += slice.unseen;
    }

    /// The evidence is pooled for the time out of reach, since one window's rate is no guide to it.
    fn stretch(&self) -> f64 {
        1.0 + self.unreached_ns / (self.watched_ns + self.unwatched_ns).max(1.0)
    }
}

/// The share of a method's calls that no timer could have drawn: the likeliest, and the most.
fn out_of_reach(evidence: &Evidence, jvm: &Samples) -> (f64, f64) {
    let frames = evidence.sampled.frames;
    let unreached = (frames - evidence.reached_samples).max(0.0);
    let (by_time, worth) =
        (jvm.unarmed_share.unwrap_or(0.0), THREAD_TIME_SAMPLES.powi(2) / (frames + 10.0));
    let likeliest = (unreached + worth * by_time) / (frames + worth);
    (likeliest.min(0.999), likeliest.max(unreached / (frames + 2.0)).min(0.999))
}

/// Also gives the timers' parts their weights by this count.
pub(super) fn count(evidence: &mut Evidence, jvm: &Samples) -> Option<ByTime> {
    evidence.slices.first()?;
    let mut pools: FxHashMap<u64, Pool> = FxHashMap::default();
    evidence.slices.iter().for_each(|slice| pools.entry(slice.pool).or_default().add(slice));
    // Threads that never call it, such as the JVM's own, say nothing of how well it was watched.
    if pools.values().any(|pool| pool.seen > 0.0) {
        pools.retain(|_, pool| pool.seen > 0.0);
    }
    // But one that was sliced may have called it unseen, by the rule of three.
    let is_silent = |it: &&Slice| !pools.contains_key(&it.pool) && it.others_probability == 0.0;
    let silent = evidence.slices.iter().filter(is_silent);
    let (silent_ns, unwatched_ns) = silent
        .filter(|it| it.unwatched_ns > 0.0)
        .fold((0.0, 0.0), |sums, it| (sums.0 + it.watched_ns, sums.1 + it.unwatched_ns));
    let in_silent_pools = 3.0 * unwatched_ns / f64::max(silent_ns, 1.0);
    let sum = |figure: fn(&Pool) -> f64| pools.values().map(figure).sum::<f64>();
    let (unreached, most_unreached) = out_of_reach(evidence, jvm);
    let drawn_ns = sum(|pool| pool.watched_ns + pool.unwatched_ns + pool.unreached_ns).max(1.0);
    let watched_share = sum(|pool| pool.watched_ns) / drawn_ns * (1.0 - most_unreached);
    let (seen, drawn) = (sum(|pool| pool.seen), sum(|pool| pool.seen + pool.unseen));
    if seen == 0.0 {
        // With three calls or more to be expected in the watched time, one would have shown.
        let unnoticed_calls = 3.0 / watched_share.max(1e-9) - 2.0;
        return Some(ByTime { count: None, unnoticed_calls, watched_share });
    }
    for part in evidence.parts.iter_mut().filter(|part| part.source == Source::Timer) {
        part.scale = pools.get(&part.pool).map_or(1.0, Pool::stretch) / (1.0 - unreached);
        part.offset = 1.0 - 1.0 / part.scale;
    }
    let reachable = sum(|pool| (pool.seen + pool.unseen) * pool.stretch());
    let calls = reachable / (1.0 - unreached);
    let slices = Vec::from_iter(evidence.slices.iter().filter(|it| pools.contains_key(&it.pool)));
    let chance = sampling_error(&slices) / drawn;
    let (probes_down, probes_up) = probe_error(&slices, drawn);
    // What was drawn is a sample of the rest, as the samples that were in reach are of all.
    let guessed = 1.0 - drawn / calls;
    let guessing = (UNREACHED_DOUBT * guessed)
        .hypot(1.96 * (guessed * guessed / seen + guessed / calls).sqrt());
    let by_samples = 1.96 * most_unreached / (evidence.reached_samples + 1.0).sqrt();
    let count = Count::within(calls, chance, chance)
        .widened(probes_down, probes_up)
        .widened(guessing, guessing)
        .widened(by_samples.min(up_for_shorter(unreached)), by_samples)
        .widened(
            0.0,
            (1.0 + most_unreached) * up_for_shorter(most_unreached) - up_for_shorter(unreached),
        );
    let replaced = slices.iter().filter(|it| it.is_replaced && it.seen > 0.0).count() as f64;
    let finding = if evidence.is_named && jvm.unarmed_share.is_some() {
        1.0 + calls * FINDING_NS / jvm.duration_ns.max(FINDING_NS)
    } else {
        0.0
    };
    let replaced = if jvm.unarmed_share.is_some() { replaced } else { 0.0 };
    Some(ByTime {
        count: Some(count),
        unnoticed_calls: replaced + finding + in_silent_pools,
        watched_share,
    })
}

/// Half the width of the 95% interval of the unseen calls, from how the slices' rates differ.
fn sampling_error(slices: &[&Slice]) -> f64 {
    let drawn = Vec::from_iter(slices.iter().filter(|it| it.unwatched_ns > 0.0 || it.unseen > 0.0));
    let mut pools: FxHashMap<u64, Pool> = FxHashMap::default();
    drawn.iter().for_each(|slice| pools.entry(slice.pool).or_default().add(slice));
    let (mut squares, mut by_chance) = (0.0, 0.0);
    for slice in &drawn {
        let pool = &pools[&slice.pool];
        let rate = pool.unseen / pool.unwatched_ns.max(1.0);
        // The calls in a slice also tell of the time that it stands for, which has its own chance.
        let scatter = 1.0 + slice.watched_ns / slice.unwatched_ns.max(slice.watched_ns).max(1.0);
        squares += scatter * (slice.unseen - rate * slice.unwatched_ns).powi(2);
        // Methods get their turns evenly by number, but one may get the longer ones.
        let longer_ns = slice.unwatched_ns - pool.unwatched_ns / pool.slices;
        squares += slice.others_probability * (rate * longer_ns).powi(2);
        by_chance += slice.unseen * (1.0 + slice.unseen / slice.seen.max(1.0));
    }
    // A few slices may agree by luck, so they are not trusted to be steadier than random calls.
    // A few with most of the time count as few.
    let [time_ns, time_squares] = [1, 2]
        .map(|power| drawn.iter().map(|it| it.unwatched_ns.max(1.0).powi(power)).sum::<f64>());
    let count = (time_ns.powi(2) / time_squares.max(1.0)).max(1.0);
    let variance =
        (squares * count / (count - 1.0).max(1.0)).max(by_chance * (8.0 / count).min(1.0));
    // The last cycle reaches past the end, and has had its slice or has not.
    let last_cycle = pools.values().map(|pool| pool.unseen).sum::<f64>() / count;
    student_95((count - 1.0).max(3.0)) * (variance + last_cycle.powi(2) / 3.0).sqrt()
}

/// The unseen calls were counted as if the probes put off the next call and changed nothing else.
/// That is too many where calls come at their own pace, and either way where load shifts.
fn probe_error(slices: &[&Slice], calls: f64) -> (f64, f64) {
    let mean = |figure: fn(&Slice) -> f64| {
        slices.iter().map(|slice| slice.unseen.max(0.0) * figure(slice)).sum::<f64>() / calls
    };
    let paced = mean(|slice| up_for_shorter(slice.probe_share.min(0.9)));
    let shifted = mean(|slice| LOAD_SHIFT * slice.probe_share * f64::from(slice.shares_load));
    let miscalibrated =
        mean(|it| up_for_shorter(PROBE_ERROR * it.probe_share / (1.0 - it.probe_share).max(1e-9)));
    (paced + shifted, miscalibrated + shifted / 2.0)
}
