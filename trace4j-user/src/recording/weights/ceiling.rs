//! Holds a named method's count down to what its samples allow.
//!
//! A watched thread may make more calls than an unwatched one: a server's worker that the probes
//! delay finds its client's next request already there. Samples see all threads alike.

use rustc_hash::FxHashMap;

use crate::recording::model::*;
use crate::recording::trace::Trace;

/// With less, the samples or the mean of the calls say less than the rates of the windows do.
const MIN_SAMPLES: u64 = 100;
const MIN_WINDOWS: usize = 8;
const MIN_MEAN_CPU_NS: f64 = 10.0 * RESOLUTION_NS as f64;

/// The calls must claim this share more than the samples show, on top of three standard errors.
const TOLERANCE: f64 = 0.05;

/// A check that would pass a count too high by more than this share is no check.
const MAX_SLACK: f64 = 0.25;

pub type MethodKey = (JvmId, MethodId);

/// What the samples make of a named method's count on one thread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CountCheck {
    /// They are too few or not whole, or the calls too short, slowed or recursive.
    Unchecked,
    Passed,
    /// Only this share of the calls that the windows' rates put in the gaps is left.
    Lowered(f32),
}

impl CountCheck {
    pub(super) fn factor(self) -> f32 {
        if let Self::Lowered(factor) = self { factor } else { 1.0 }
    }
}

/// By method and thread id.
pub type CountChecks = FxHashMap<(MethodKey, u32), CountCheck>;

/// A number of calls, and their CPU time.
#[derive(Clone, Copy, Default)]
pub struct Load {
    calls: f64,
    cpu_ns: f64,
    slowed_calls: f64,
}

impl Load {
    pub fn add(&mut self, call: &Invocation, weight: f64) {
        self.calls += weight;
        // A call that the probes may have slowed proves no time.
        match call.flags.intersects(Flags::SLOWED) {
            true => self.slowed_calls += weight,
            false => self.cpu_ns += weight * call.cpu_ns as f64,
        }
    }

    pub fn times(self, factor: f64) -> Self {
        let [calls, cpu_ns, slowed_calls] =
            [self.calls, self.cpu_ns, self.slowed_calls].map(|figure| figure * factor);
        Self { calls, cpu_ns, slowed_calls }
    }
}

/// What one window saw, and what it stands for besides.
pub struct Claim {
    pub seen: Load,
    pub unseen: Load,
    /// Samples that fall due during a call's two traps are taken inside the call.
    pub traps_ns: f64,
}

impl Claim {
    fn calls(&self) -> f64 {
        self.seen.calls + self.unseen.calls
    }

    fn cpu_ns(&self) -> f64 {
        self.seen.cpu_ns + self.unseen.cpu_ns
    }
}

/// What the windows of one method claim on one thread, or on several.
#[derive(Default)]
pub struct Pool {
    pub tids: Vec<u32>,
    pub claims: Vec<Claim>,
}

impl Pool {
    fn sum(&self, figure: impl Fn(&Claim) -> f64) -> f64 {
        self.claims.iter().map(figure).sum()
    }

    fn mean_ns(&self) -> f64 {
        self.sum(Claim::cpu_ns) / self.sum(Claim::calls)
    }

    /// `doubtful_ns` is time that may or may not belong to these calls.
    fn check(&self, sampled: &Sampled, doubtful_ns: f64) -> CountCheck {
        let (cpu_ns, mean_ns) = (self.sum(Claim::cpu_ns), self.mean_ns());
        let unseen_cpu_ns = self.sum(|claim| claim.unseen.cpu_ns);
        let can_tell = sampled.samples >= MIN_SAMPLES
            && !sampled.is_recursive
            && self.claims.len() >= MIN_WINDOWS
            && mean_ns >= MIN_MEAN_CPU_NS
            && unseen_cpu_ns > 0.0;
        if !can_tell {
            return CountCheck::Unchecked;
        }
        // A few slow calls too many raise the mean, and say nothing against the count.
        let mean_variance = self.sum(|it| ((it.cpu_ns() - mean_ns * it.calls()) / cpu_ns).powi(2));
        let standard_error = (mean_variance + 1.0 / sampled.samples as f64).sqrt();
        let tolerance = TOLERANCE.max(RESOLUTION_NS as f64 / mean_ns) + 3.0 * standard_error;
        let excess_ns = cpu_ns + self.sum(|claim| claim.traps_ns) - sampled.cpu_ns - doubtful_ns;
        let slowed_calls = self.sum(|claim| claim.seen.slowed_calls + claim.unseen.slowed_calls);
        let slack = tolerance + doubtful_ns / cpu_ns + slowed_calls / self.sum(Claim::calls);
        match excess_ns > cpu_ns * tolerance {
            true => CountCheck::Lowered((1.0 - excess_ns / unseen_cpu_ns).max(0.0) as f32),
            false if slack > MAX_SLACK => CountCheck::Unchecked,
            false => CountCheck::Passed,
        }
    }
}

/// Time can be turned into a count only for calls that are alike, so a new pool begins where the
/// mean doubles from one thread to the next.
fn join_alike(mut threads: Vec<Pool>) -> Vec<Pool> {
    threads.sort_by_cached_key(|thread| thread.mean_ns() as u64);
    let (mut pools, mut previous_ns) = (Vec::<Pool>::new(), 0.0);
    for thread in threads {
        let mean_ns = thread.mean_ns();
        match pools.last_mut().filter(|_| mean_ns <= 2.0 * previous_ns) {
            Some(pool) => {
                pool.tids.extend(thread.tids);
                pool.claims.extend(thread.claims);
            }
            None => pools.push(thread),
        }
        previous_ns = mean_ns;
    }
    pools
}

/// What whole stacks show of a method's own frames.
#[derive(Clone, Default)]
struct Sampled {
    cpu_ns: f64,
    /// Without the copies that stand for skipped ones.
    samples: u64,
    /// The index and the time.
    latest: Option<(usize, u64)>,
    /// Then its windows and its samples may see different levels.
    is_recursive: bool,
}

impl Sampled {
    fn add(&mut self, index: usize, time_ns: u64, cpu_ns: f64) {
        let before = self.latest.replace((index, time_ns));
        self.is_recursive |= before.is_some_and(|before| before.0 == index);
        self.samples += u64::from(before.is_none_or(|before| before.1 != time_ns));
        self.cpu_ns += cpu_ns;
    }
}

pub fn check_counts(threads: FxHashMap<MethodKey, Vec<Pool>>, trace: &Trace) -> CountChecks {
    let (mut pools, mut pool_of) = (Vec::new(), FxHashMap::default());
    let mut strays_ns: FxHashMap<_, _> = threads.keys().map(|key| (*key, 0.0)).collect();
    for (key, threads) in threads {
        for pool in join_alike(threads) {
            pool_of.extend(pool.tids.iter().map(|tid| ((key, *tid), pools.len())));
            pools.push((key, pool));
        }
    }
    let mut sampled = vec![Sampled::default(); pools.len()];
    // What is lost for no JVM in particular was lost in the ring, and may all have been samples.
    let lost = trace.losses.iter().filter(|loss| loss.jvm.is_none()).map(|loss| loss.count as f64);
    let mut unknown_samples = vec![lost.sum::<f64>(); trace.jvms.len()];
    for (index, sample) in trace.samples.iter().take_while(|_| !pools.is_empty()).enumerate() {
        let Thread { jvm, tid, .. } = *trace.thread(sample.thread);
        let is_whole = matches!(sample.state, StackState::Whole | StackState::NotJava);
        let cpu_ns = if is_whole { trace.header(jvm).sample_period_ns as f64 } else { 0.0 };
        unknown_samples[jvm.index()] += f64::from(!is_whole);
        let frames = trace.frames_leaf_first(sample.stack);
        for frame in frames.filter(|frame| matches!(frame.kind, FrameKind::Java(_))) {
            let key = (jvm, frame.method);
            let Some(stray_ns) = strays_ns.get_mut(&key) else { continue };
            match pool_of.get(&(key, tid)) {
                Some(pool) => sampled[*pool].add(index, sample.time_ns, cpu_ns),
                // The thread has no timed call, so its calls are in no count.
                None => *stray_ns += cpu_ns,
            }
        }
    }
    let check = |((key, pool), sampled): (&(MethodKey, Pool), &Sampled)| {
        let period_ns = trace.header(key.0).sample_period_ns as f64;
        pool.check(sampled, strays_ns[key] + unknown_samples[key.0.index()] * period_ns)
    };
    let checks: Vec<_> = pools.iter().zip(&sampled).map(check).collect();
    pool_of.into_iter().map(|(thread, pool)| (thread, checks[pool])).collect()
}
