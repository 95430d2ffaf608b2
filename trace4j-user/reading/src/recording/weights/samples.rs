//! What the samples show of each method's own frames: their CPU time, and how many calls at least.

use rustc_hash::FxHashMap;

use super::evidence::Evidence;
use super::{MethodKey, Recorded, ThreadTime};
use crate::recording::model::*;
use crate::recording::sample_count::SampleCount;
use crate::recording::sampling::pool_of;
use crate::recording::slow::FIRST_VIRTUAL_TID;
use crate::text::IN_KERNEL;

/// Windows are pooled until there are so many, so that their mean is a steady divisor.
const STRATUM_WINDOWS: usize = 12;

/// The places of the samples by JVM and tid, each thread's in the order of time.
pub(super) type ByThread = FxHashMap<(JvmId, u32), Vec<u32>>;

pub(super) fn by_thread(recorded: &Recorded<'_>) -> ByThread {
    let mut by_thread = ByThread::default();
    for (sample, index) in recorded.samples.iter().zip(0..) {
        let Thread { jvm, tid, .. } = recorded.threads[sample.thread.index()];
        by_thread.entry((jvm, tid)).or_default().push(index);
    }
    by_thread
}

/// A stretch of time, whose sampled CPU time in one tier goes to the windows in it.
pub(super) struct Stratum {
    pub tier: Tier,
    pub from_ns: u64,
    pub cpu_ns: f64,
}

#[derive(Default)]
pub(super) struct Sampled {
    /// By tier and then by time; only for tiers with a timed call.
    pub strata: Vec<Stratum>,
    pub frames: f64,
    /// Those of them whose thread was in the kernel.
    pub kernel_frames: f64,
    /// The pools and tiers in which timed calls tell their early CPU time.
    spanned: Vec<(u64, Tier)>,
    /// Its frames in those, outside slow calls that are counted apart: the early ones, and the others.
    pub early_frames: f64,
    pub late_frames: f64,
    pub is_on_virtual_threads: bool,
    /// Without the further frames of a recursion.
    pub samples: SampleCount,
    /// A sample without the method between two with it proves that another call has begun.
    pub proven_calls: f64,
    pub is_recursive: bool,
    /// Of the time in the strata, what lies in slow calls that are counted apart.
    pub slow_cpu_ns: f64,
    /// The sample that it was last in: its place among all, and among the whole ones.
    latest: Option<(usize, usize)>,
}

impl Sampled {
    pub fn stratum_at(&self, tier: Tier, time_ns: u64) -> Option<usize> {
        let begun = self.strata.partition_point(|it| (it.tier, it.from_ns) <= (tier, time_ns));
        begun.checked_sub(1).filter(|index| self.strata[*index].tier == tier)
    }

    fn add(
        &mut self,
        tier: Tier,
        sample: &Sample,
        (index, whole_index): (usize, usize),
        cpu_ns: f64,
    ) {
        self.frames += 1.0;
        if let Some(stratum) = self.stratum_at(tier, sample.time_ns) {
            self.strata[stratum].cpu_ns += cpu_ns;
        }
        let latest = self.latest.replace((index, whole_index));
        match latest.is_some_and(|(before, _)| before == index) {
            true => self.is_recursive = true,
            false => self.samples.add(sample),
        }
        self.proven_calls += f64::from(latest.is_none_or(|(_, before)| before + 1 < whole_index));
    }
}

/// What holds for all the methods of one JVM.
#[derive(Clone, Default)]
pub(super) struct Samples {
    pub period_ns: f64,
    pub count: f64,
    pub lost: f64,
    /// Those that were lost, or whose stack is not whole: any method may have been in them.
    pub unknown: f64,
    /// `None` in format 1.
    pub unarmed_share: Option<f64>,
    pub duration_ns: f64,
    /// The time of all its threads.
    pub thread_ns: f64,
}

impl Samples {
    /// Gives each method its samples, and returns the figures of each JVM.
    pub fn add_to(
        methods: &mut FxHashMap<MethodKey, Evidence>,
        thread_times: &FxHashMap<JvmId, ThreadTime>,
        by_thread: &ByThread,
        recorded: &Recorded<'_>,
    ) -> Vec<Self> {
        methods.values_mut().for_each(stratify);
        let mut jvms = Self::of_jvms(thread_times, recorded);
        let pools = Vec::from_iter(recorded.threads.iter().map(|it| pool_of(&it.name)));
        let (mut index, mut whole_index) = (0, 0);
        let mount =
            recorded.methods.iter().position(|it| it.name == "jdk.internal.vm.Continuation.run");
        let kernel = recorded.methods.iter().position(|it| it.name == IN_KERNEL);
        for (&(jvm, tid), samples) in by_thread {
            let all = &mut jvms[jvm.index()];
            // No call goes on from one thread to the next.
            whole_index += 2;
            for (sample, context) in samples.iter().map(|index| recorded.sample(*index)) {
                let pool = pools[sample.thread.index()];
                let is_known = matches!(sample.state, StackState::Whole | StackState::NotJava);
                (all.count, all.unknown) = (all.count + 1.0, all.unknown + f64::from(!is_known));
                (index, whole_index) =
                    (index + 1, whole_index + usize::from(sample.state == StackState::Whole));
                // One call on a virtual thread can leave its carrier, and come back on another.
                let is_mount = |frame: &Frame| Some(frame.method.index()) == mount;
                let is_virtual = sample.state == StackState::VirtualThread
                    || mount.is_some() && recorded.stacks.leaf_first(sample.stack).any(is_mount);
                let leaf = recorded.stacks.leaf_first(sample.stack).next();
                let is_in_kernel = leaf.is_some_and(|leaf| Some(leaf.method.index()) == kernel);
                for frame in recorded.stacks.leaf_first(sample.stack) {
                    let FrameKind::Java(tier) = frame.kind else { continue };
                    let evidence = methods.entry((jvm, frame.method)).or_default();
                    let proven_calls = evidence.sampled.proven_calls;
                    let is_slow = evidence.is_in_rare_slow_call((sample.thread, sample.time_ns));
                    if is_slow && evidence.sampled.stratum_at(tier, sample.time_ns).is_some() {
                        evidence.sampled.slow_cpu_ns += all.period_ns;
                    }
                    if !is_slow && evidence.sampled.spanned.binary_search(&(pool, tier)).is_ok() {
                        evidence.sampled.early_frames += f64::from(context.is_early == Some(true));
                        evidence.sampled.late_frames += f64::from(context.is_early == Some(false));
                    }
                    evidence.sampled.add(tier, sample, (index, whole_index), all.period_ns);
                    evidence.sampled.kernel_frames += f64::from(is_in_kernel);
                    if is_virtual {
                        evidence.sampled.is_on_virtual_threads = true;
                        evidence.sampled.proven_calls = proven_calls.max(1.0);
                    }
                    if all.unarmed_share.is_none() && evidence.watched_tids.contains(&tid) {
                        evidence.reached_samples += 1.0;
                    }
                }
            }
        }
        jvms
    }

    fn of_jvms(thread_times: &FxHashMap<JvmId, ThreadTime>, recorded: &Recorded<'_>) -> Vec<Self> {
        // What is lost for no JVM in particular was lost in the ring, and may all have been samples.
        let lost =
            recorded.losses.iter().filter(|loss| loss.jvm.is_none()).map(|it| it.count as f64);
        let (unknown, duration_ns) = (lost.sum(), recorded.duration_ns as f64);
        let of_jvm = |header: &&Header| Self {
            period_ns: header.sample_period_ns as f64,
            lost: unknown,
            unknown,
            duration_ns,
            ..Self::default()
        };
        let mut jvms = Vec::from_iter(recorded.headers.iter().map(of_jvm));
        let mut threads = Vec::from_iter(recorded.threads.iter().map(|it| (it.jvm, it.tid)));
        threads.retain(|(_, tid)| *tid < FIRST_VIRTUAL_TID);
        threads.sort_unstable();
        threads.dedup();
        threads.iter().for_each(|(jvm, _)| jvms[jvm.index()].thread_ns += duration_ns);
        for (jvm, time) in thread_times {
            let own = &mut jvms[jvm.index()];
            own.unarmed_share = Some(time.unarmed_ns / time.all_ns.max(1.0));
            own.thread_ns = own.thread_ns.max(time.all_ns);
        }
        jvms
    }
}

fn stratify(evidence: &mut Evidence) {
    evidence.parts.sort_by_key(|part| (part.tier, part.open_ns));
    let spanned = evidence.parts.iter().filter(|part| part.seen().spanned_cpu_ns > 0.0);
    evidence.sampled.spanned = spanned.map(|part| (part.pool, part.tier)).collect();
    evidence.sampled.spanned.sort_unstable();
    evidence.sampled.spanned.dedup();
    let source = evidence.sampled_source();
    for parts in evidence.parts.chunk_by(|a, b| a.tier == b.tier) {
        let opened =
            parts.iter().filter(|it| it.source == source && !it.is_long).map(|part| part.open_ns);
        let opened_ns = Vec::from_iter(opened);
        let later = (1..opened_ns.len() / STRATUM_WINDOWS).map(|stratum| {
            let first = stratum * STRATUM_WINDOWS;
            opened_ns[first].midpoint(opened_ns[first - 1]).saturating_add(1)
        });
        let stratum = |from_ns| Stratum { tier: parts[0].tier, from_ns, cpu_ns: 0.0 };
        evidence.sampled.strata.extend([0].into_iter().chain(later).map(stratum));
    }
}
