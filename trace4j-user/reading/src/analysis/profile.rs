//! Where the clock samples fell.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::View;
use super::paths::{Site, java_frames};
use crate::recording::{Frame, FrameKind, MethodId, SampleCount, StackId, ThreadRole, Tier, Trace};

/// CPU time by what the threads are for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct TimeSplit {
    pub application_ns: f64,
    pub gc_ns: f64,
    pub jit_ns: f64,
    /// The rest of the VM.
    pub vm_ns: f64,
}

impl TimeSplit {
    pub fn total_ns(&self) -> f64 {
        self.application_ns + self.gc_ns + self.jit_ns + self.vm_ns
    }
}

/// The sampled time of a method, or of a method on one call path.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sampled {
    /// As the innermost Java frame, so with the stubs, library code and kernel work that it called.
    pub self_ns: f64,
    /// Anywhere on the stack, counted once however deep it recursed.
    pub total_ns: f64,
    /// The part of the total in which it had no frame of its own.
    pub inlined_ns: f64,
    /// The part of the total in which it was on the stack more than once.
    pub recursive_ns: f64,
    /// The part of the self time that was interpreted.
    pub interpreted_ns: f64,
}

impl Sampled {
    /// Inlined calls cannot be timed, so the count of such a method is only a lower bound.
    pub fn is_partly_inlined(&self) -> bool {
        ratio(self.inlined_ns, self.total_ns) >= PARTLY_INLINED_SHARE
    }
}

/// From this share of its time on, a method's inlined calls are too many to overlook.
pub(crate) const PARTLY_INLINED_SHARE: f64 = 0.1;

pub(crate) fn is_partly_inlined(view: &View, method: MethodId) -> bool {
    Profile::new(view).of(method).is_partly_inlined()
}

/// The clock samples in view, before the method filter.
pub(super) struct Profile<'a> {
    trace: &'a Trace,
    pub split: TimeSplit,
    pub samples: SampleCount,
    /// The time of each distinct stack that has a Java frame.
    pub stacks: Vec<(StackId, f64)>,
    pub methods: FxHashMap<MethodId, Sampled>,
}

impl<'a> Profile<'a> {
    pub(super) fn new(view: &'a View) -> Self {
        let trace = &view.trace;
        let (mut split, mut samples) = (TimeSplit::default(), SampleCount::default());
        let mut stack_ns = vec![0.0; trace.stack_count()];
        for sample in view.samples_of_any_method() {
            let time_ns = view.sample_ns(sample) as f64;
            let is_java = java_frames(trace, sample.stack).next().is_some();
            *match trace.thread(sample.thread).role {
                _ if is_java => &mut split.application_ns,
                ThreadRole::Application => &mut split.application_ns,
                ThreadRole::Gc => &mut split.gc_ns,
                ThreadRole::Compiler => &mut split.jit_ns,
                ThreadRole::Vm => &mut split.vm_ns,
            } += time_ns;
            if is_java {
                stack_ns[sample.stack.index()] += time_ns;
            }
            samples.add(sample);
        }
        let stacks = (0..).map(StackId).zip(stack_ns).filter(|(_, ns)| *ns > 0.0).collect();
        let mut profile = Self { trace, split, samples, stacks, methods: FxHashMap::default() };
        profile.methods = profile.group_by(|frame| frame.method);
        profile
    }

    pub(super) fn of(&self, method: MethodId) -> Sampled {
        self.methods.get(&method).copied().unwrap_or_default()
    }

    /// A time as a share of the application's CPU time.
    pub(super) fn share(&self, time_ns: f64) -> f64 {
        ratio(time_ns, self.split.application_ns)
    }

    /// How many independent samples a time rests on.
    pub(super) fn samples_in(&self, time_ns: f64) -> f64 {
        ratio(time_ns, self.split.total_ns()) * self.samples.effective()
    }

    /// Adds up the time of the Java frames that have the same key.
    pub(super) fn group_by<K: Eq + Hash>(
        &self,
        key: impl Fn(&Frame) -> K,
    ) -> FxHashMap<K, Sampled> {
        #[derive(Default)]
        struct Tally {
            sampled: Sampled,
            /// The last stack in which the key was seen at all, twice, and with its own frame.
            seen: [StackId; 3],
        }
        let mut tallies: FxHashMap<K, Tally> = FxHashMap::default();
        for &(stack, time_ns) in &self.stacks {
            let first_time = |seen: &mut StackId| std::mem::replace(seen, stack) != stack;
            for (depth, frame) in java_frames(self.trace, stack).enumerate() {
                let Tally { sampled, seen } = tallies.entry(key(frame)).or_default();
                if depth == 0 {
                    sampled.self_ns += time_ns;
                    if frame.kind == FrameKind::Java(Tier::Interpreted) {
                        sampled.interpreted_ns += time_ns;
                    }
                }
                if first_time(&mut seen[0]) {
                    sampled.total_ns += time_ns;
                    sampled.inlined_ns += time_ns;
                } else if first_time(&mut seen[1]) {
                    sampled.recursive_ns += time_ns;
                }
                if matches!(frame.kind, FrameKind::Java(_)) && first_time(&mut seen[2]) {
                    sampled.inlined_ns -= time_ns;
                }
            }
        }
        tallies.into_iter().map(|(key, tally)| (key, tally.sampled)).collect()
    }

    /// For each inlined method, its time in each method that it was compiled into, most first.
    pub(super) fn hosts(&self) -> FxHashMap<MethodId, Vec<(MethodId, f64)>> {
        let mut pairs: FxHashMap<(MethodId, MethodId), (f64, StackId)> = FxHashMap::default();
        let mut guests = Vec::new();
        for &(stack, time_ns) in &self.stacks {
            guests.clear();
            for frame in java_frames(self.trace, stack) {
                if let FrameKind::Inlined(_) = frame.kind {
                    guests.push(frame.method);
                    continue;
                }
                for guest in guests.drain(..) {
                    let (sum_ns, seen) = pairs.entry((guest, frame.method)).or_default();
                    if std::mem::replace(seen, stack) != stack {
                        *sum_ns += time_ns;
                    }
                }
            }
        }
        let mut hosts: FxHashMap<_, Vec<_>> = FxHashMap::default();
        let pairs = pairs.into_iter().map(|(pair, (time_ns, _))| (pair, time_ns));
        for ((guest, host), time_ns) in most_first(pairs) {
            hosts.entry(guest).or_default().push((host, time_ns));
        }
        hosts
    }

    /// The line of a method and the callee there, if any, that have most of its total time, with
    /// their share of it.
    pub(super) fn main_step(&self, method: MethodId) -> Option<(Vec<Site>, f64)> {
        let step = |&(stack, time_ns): &(StackId, f64)| {
            let inside = java_frames(self.trace, stack).take_while(|at| at.method != method);
            let own = java_frames(self.trace, stack).find(|at| at.method == method)?;
            Some(((own.line, inside.last().map(|callee| callee.method)), time_ns))
        };
        let &((line, callee), time_ns) = summed(self.stacks.iter().filter_map(step)).first()?;
        let mut sites = vec![Site::new(self.trace, method, line)];
        sites.extend(callee.map(|callee| Site::new(self.trace, callee, 0)));
        Some((sites, ratio(time_ns, self.of(method).total_ns)))
    }
}

/// 0 where the whole is 0.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// Descending by amount, and in a fixed order among equals.
pub(super) fn most_first<K: Ord>(amounts: impl IntoIterator<Item = (K, f64)>) -> Vec<(K, f64)> {
    let mut amounts: Vec<_> = amounts.into_iter().collect();
    amounts.sort_by(|a, b| b.1.total_cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    amounts
}

/// The sum for each key, most first.
pub(super) fn summed<K: Ord + Hash>(amounts: impl IntoIterator<Item = (K, f64)>) -> Vec<(K, f64)> {
    let mut sums: FxHashMap<K, f64> = FxHashMap::default();
    for (key, amount) in amounts {
        *sums.entry(key).or_default() += amount;
    }
    most_first(sums)
}
