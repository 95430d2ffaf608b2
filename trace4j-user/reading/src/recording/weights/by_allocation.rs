//! Counts calls by allocation: what a pool of threads allocates, over that from one call to the next.
//!
//! Probes change a short request's time and pace, but not what it allocates. A rare request that
//! allocates much can hide from all windows, though, so this count never narrows an interval.

use rustc_hash::FxHashMap;

use super::estimate::{Count, between_windows, up_for_shorter};
use super::evidence::Evidence;
use super::samples::ByThread;
use super::{MethodKey, Recorded};
use crate::recording::model::*;
use crate::recording::sampling::{CallSpan, pool_of};

/// A window inside one task may be in a loop, and miss what the rest of the task allocates. So many
/// windows must each span so many idle sleeps.
const LEAST_SPANNING: usize = 2;
const LEAST_IDLE_SLEEPS: u32 = 2;

/// For requests that no window met, as a logarithm.
const UNSEEN_ERROR: f64 = 0.15;

/// Threads with under seven samples each leave too much of their allocation outside those.
const LEAST_STEPPED_SHARE: f64 = 0.75;

/// A sample is compared with so many before it, in a row of all the pool's threads.
const NEIGHBOURS: u32 = 4;

/// What one window's thread allocated between its calls.
#[derive(Default)]
struct Pace {
    pool: u64,
    gaps: f64,
    bytes: f64,
    idle_sleeps: u32,
}

/// By the id of the window, whose parts are added up.
#[derive(Default)]
pub(super) struct Paces(FxHashMap<u64, Pace>);

impl Paces {
    pub fn add(&mut self, window_id: u64, pool: u64, calls: usize, span: CallSpan) {
        if let Some(bytes) = span.allocated_bytes.filter(|_| calls > 1) {
            let pace = self.0.entry(window_id).or_insert(Pace { pool, ..Pace::default() });
            pace.gaps += calls as f64 - 1.0;
            pace.bytes += bytes as f64;
            pace.idle_sleeps = pace.idle_sleeps.saturating_add(span.idle_sleeps);
        }
    }
}

/// What the samples of one pool show.
#[derive(Default)]
struct Pool {
    samples: u64,
    /// The steps from one to the next, on threads whose allocation is known.
    steps: u64,
    bytes: f64,
}

/// What the samples show of a method, in the pool where most of its windows spanned tasks.
#[derive(Default)]
struct Presence {
    pool: u64,
    samples: f64,
    samples_elsewhere: f64,
    /// Its samples, each times those among its neighbours.
    pairs: f64,
    /// The place of its latest sample among the pool's, and a bit for each of those before.
    latest: (u64, u64),
}

impl Presence {
    fn add(&mut self, pool: u64, place: u64) {
        if pool != self.pool {
            self.samples_elsewhere += 1.0;
        } else if place != self.latest.0 {
            let earlier = self.latest.1.unbounded_shl((place - self.latest.0).min(64) as u32);
            self.pairs += f64::from((earlier >> 1 & ((1 << NEIGHBOURS) - 1)).count_ones());
            (self.latest, self.samples) = ((place, earlier | 1), self.samples + 1.0);
        }
    }
}

fn home_of(paces: &Paces) -> Option<u64> {
    let spanning = paces.0.values().filter(|it| it.idle_sleeps >= LEAST_IDLE_SLEEPS);
    let mut pools = Vec::from_iter(spanning.map(|it| it.pool));
    pools.sort_unstable();
    let most = pools.chunk_by(|a, b| a == b).max_by_key(|same| same.len())?;
    (most.len() >= LEAST_SPANNING).then_some(most[0])
}

pub(super) fn counts(
    methods: &FxHashMap<MethodKey, Evidence>,
    by_thread: &ByThread,
    recorded: &Recorded<'_>,
) -> FxHashMap<MethodKey, Count> {
    let at_home = |(key, evidence): (&MethodKey, &Evidence)| {
        Some((*key, Presence { pool: home_of(&evidence.paces)?, ..Presence::default() }))
    };
    let mut presences = FxHashMap::from_iter(methods.iter().filter_map(at_home));
    if presences.is_empty() {
        return FxHashMap::default();
    }
    let mut pools: FxHashMap<(JvmId, u64), Pool> = FxHashMap::default();
    for (&(jvm, _), samples) in by_thread {
        let samples = Vec::from_iter(samples.iter().map(|index| recorded.sample(*index)));
        let pool_key = pool_of(&recorded.threads[samples[0].0.thread.index()].name);
        let pool = pools.entry((jvm, pool_key)).or_default();
        let samples_before = pool.samples;
        // Copies of a sample have its time.
        for copies in samples.chunk_by(|a, b| a.0.time_ns == b.0.time_ns) {
            let (sample, context) = copies[0];
            pool.samples += 1;
            pool.bytes += 1024.0 * f64::from(context.allocated_kib.unwrap_or(0));
            let frames = recorded.stacks.leaf_first(sample.stack);
            for frame in frames.filter(|frame| matches!(frame.kind, FrameKind::Java(_))) {
                if let Some(presence) = presences.get_mut(&(jvm, frame.method)) {
                    presence.add(pool_key, pool.samples);
                }
            }
        }
        let is_known = samples.iter().any(|(_, context)| context.allocated_kib.is_some());
        pool.steps += u64::from(is_known) * (pool.samples - samples_before - 1);
    }
    let count_of = |(key, presence): (&MethodKey, &Presence)| {
        Some((*key, count(&methods[key].paces, presence, pools.get(&(key.0, presence.pool))?)?))
    };
    presences.iter().filter_map(count_of).collect()
}

fn count(paces: &Paces, presence: &Presence, pool: &Pool) -> Option<Count> {
    let paces = Vec::from_iter(paces.0.values().filter(|pace| pace.pool == presence.pool));
    let (gaps, bytes) =
        paces.iter().fold((0.0, 0.0), |sum, it| (sum.0 + it.gaps, sum.1 + it.bytes));
    // A thread's first sample has no step, and there is one more after its last.
    let (samples, steps) = (pool.samples as f64, pool.steps as f64);
    let stepped_share = steps / (2.0 * samples - steps);
    if stepped_share < LEAST_STEPPED_SHARE || [bytes, pool.bytes, presence.pairs].contains(&0.0) {
        return None;
    }
    let squares: f64 = paces.iter().map(|it| (it.bytes / bytes - it.gaps / gaps).powi(2)).sum();
    let between = between_windows(squares, paces.len() as f64);
    // Windows see the phases in which the method is called. Its samples bunch up as much as those do.
    let (share, compared) = (presence.samples / samples, f64::from(NEIGHBOURS) * samples);
    let bunching = presence.pairs / (compared * share * share);
    let by_chance = 1.96 * (1.0 - share) / (share * compared.sqrt());
    let home_share = presence.samples / (presence.samples + presence.samples_elsewhere);
    let guessed = up_for_shorter(1.0 - stepped_share * home_share).hypot(bunching.ln());
    let error = UNSEEN_ERROR.hypot(between).hypot(by_chance).hypot(guessed);
    let calls = pool.bytes / stepped_share * gaps / bytes / bunching / home_share;
    Some(Count::within(calls, error, error))
}
