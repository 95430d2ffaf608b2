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

pub type MethodKey = (JvmId, MethodId);

/// A number of calls, and their CPU time.
#[derive(Clone, Copy, Default)]
pub struct Load {
    calls: f64,
    cpu_ns: f64,
}

impl Load {
    pub fn add(&mut self, call: &Invocation, weight: f64) {
        self.calls += weight;
        // A call that the probes may have slowed proves no time.
        if !call.flags.intersects(Flags::SLOWED) {
            self.cpu_ns += weight * call.cpu_ns as f64;
        }
    }

    pub fn times(self, factor: f64) -> Self {
        Self { calls: self.calls * factor, cpu_ns: self.cpu_ns * factor }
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

/// The most CPU time that the samples can have seen in a method's own frames.
#[derive(Default)]
struct Sampled {
    cpu_ns: f64,
    /// Without the copies that stand for skipped ones.
    samples: u64,
    latest_ns: u64,
    /// Then its windows and its samples may see different levels.
    is_recursive: bool,
}

/// For each method, the factor for its unseen calls: 1, unless the samples refute that.
pub fn factors(
    claims: &FxHashMap<MethodKey, Vec<Claim>>,
    trace: &Trace,
) -> FxHashMap<MethodKey, f32> {
    let mut sampled: FxHashMap<_, _> =
        claims.keys().map(|key| (*key, Sampled::default())).collect();
    let mut unknown_ns = vec![0.0; trace.jvms.len()];
    let mut found = Vec::new();
    for sample in trace.samples.iter().take_while(|_| !claims.is_empty()) {
        let jvm = trace.thread(sample.thread).jvm;
        let period_ns = trace.header(jvm).sample_period_ns as f64;
        let is_whole = matches!(sample.state, StackState::Whole | StackState::NotJava);
        unknown_ns[jvm.index()] += if is_whole { 0.0 } else { period_ns };
        found.clear();
        for frame in trace.frames_leaf_first(sample.stack) {
            if let FrameKind::Java(_) = frame.kind
                && let Some(sampled) = sampled.get_mut(&(jvm, frame.method))
            {
                sampled.is_recursive |= found.contains(&frame.method);
                sampled.cpu_ns += if is_whole { period_ns } else { 0.0 };
                sampled.samples += u64::from(sample.time_ns != sampled.latest_ns);
                sampled.latest_ns = sample.time_ns;
                found.push(frame.method);
            }
        }
    }
    let factor_of = |(key, mut sampled): (MethodKey, Sampled)| {
        sampled.cpu_ns += unknown_ns[key.0.index()];
        (key, factor(&claims[&key], &sampled) as f32)
    };
    sampled.into_iter().map(factor_of).collect()
}

fn factor(claims: &[Claim], sampled: &Sampled) -> f64 {
    let sum = |figure: &dyn Fn(&Claim) -> f64| claims.iter().map(figure).sum::<f64>();
    let (cpu_ns, unseen_cpu_ns) = (sum(&Claim::cpu_ns), sum(&|claim| claim.unseen.cpu_ns));
    let mean_ns = cpu_ns / sum(&Claim::calls);
    let can_tell = sampled.samples >= MIN_SAMPLES
        && !sampled.is_recursive
        && claims.len() >= MIN_WINDOWS
        && mean_ns >= MIN_MEAN_CPU_NS
        && unseen_cpu_ns > 0.0;
    // A few slow calls too many raise the mean, and say nothing against the count.
    let mean_variance = sum(&|it| ((it.cpu_ns() - mean_ns * it.calls()) / cpu_ns).powi(2));
    let standard_error = (mean_variance + 1.0 / sampled.samples as f64).sqrt();
    let excess_ns = cpu_ns + sum(&|claim| claim.traps_ns) - sampled.cpu_ns;
    match can_tell && excess_ns > cpu_ns * (TOLERANCE + 3.0 * standard_error) {
        true => (1.0 - excess_ns / unseen_cpu_ns).max(0.0),
        false => 1.0,
    }
}
