//! Any number of recordings, read as one.
//!
//! Opening reads everything but the invocations, which may be too many to hold. They are streamed
//! from the files again on each [`Trace::for_each_call`].

mod ahead;
mod catalog;
mod load;
mod own_code;
mod requests;
mod source;

use std::io::Read;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use self::ahead::read_ahead;
pub(crate) use self::catalog::Catalog;
use self::catalog::cannot_read;
pub(crate) use self::own_code::Owner;
use self::source::Source;
use super::entry::Entry;
use super::file::{Chunks, FormatError};
use super::model::*;
use super::other_costs::OtherCosts;
use super::pod::Pod;
use super::sampling::Draw;
use super::slow::SlowCall;
use super::stacks::Stacks;
use super::throttled::Throttled;
use super::weights::{CountCheck, Estimate, LastingFrame, Weights};

/// All ids are renumbered, so that equal methods and equal paths have equal ids across files. The
/// times of later hosts are shifted onto the first one's clock.
#[derive(Default)]
pub struct Trace {
    /// One for each file, in order of their start.
    pub headers: Vec<Header>,
    /// The names of the counters of every [`Call`]; empty if the files disagree.
    pub counters: Vec<String>,
    pub start_ns: u64,
    pub end_ns: u64,
    pub jvms: Vec<Jvm>,
    pub threads: Vec<Thread>,
    pub methods: Vec<Method>,
    /// Samples on the CPU clock, in time order like the lists below.
    pub samples: Vec<Sample>,
    /// Samples on [`Header::event`], where that is not the clock.
    pub event_samples: Vec<Sample>,
    pub waits: Vec<Wait>,
    pub gc_pauses: Vec<GcPause>,
    pub compilations: Vec<Compilation>,
    pub code_bodies: Vec<CodeBody>,
    pub overheads: Vec<Overhead>,
    pub losses: Vec<Loss>,
    pub notes: Vec<Note>,
    pub loader_cpu_ns: u64,
    pub invocation_count: u64,
    /// What is wrong with the files, to be shown to the user.
    pub warnings: Vec<String>,
    /// The wall clock at `start_ns`.
    pub(crate) start_unix_ns: u64,
    pub(crate) slow_calls: Vec<SlowCall>,
    pub(crate) throttled: Vec<Throttled>,
    other_costs: FxHashMap<(JvmId, u64), OtherCosts>,
    unmounted_calls: FxHashMap<(JvmId, MethodId), u64>,
    stacks: Stacks,
    /// By JVM and thread id: the places in `slow_calls` of those whose request is known.
    requests_of_thread: FxHashMap<(JvmId, u32), Vec<usize>>,
    pods: FxHashMap<JvmId, Pod>,
    /// By top-level class: a JVM's pid, and the path of the class's jar or folder there.
    origins: FxHashMap<String, (u32, String)>,
    /// One for each method.
    owners: Vec<own_code::Ownership>,
    header_of_jvm: Vec<usize>,
    pauses_of_jvm: Vec<Vec<GcPause>>,
    sources: Vec<Source>,
    weights: Weights,
}

/// A window with its place among all of the trace's, and its draw.
type Numbered = (usize, Window, Option<Draw>);

/// An invocation with what is derived for it on reading.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub invocation: &'a Invocation,
    pub window: &'a Window,
    pub jvm: JvmId,
    /// How many real calls it stands for.
    pub weight: f64,
    /// How much of it the JVM spent in GC pauses.
    pub gc_pause_ns: u64,
}

impl Trace {
    /// The time for which the tracers ran, added up over the files.
    pub fn recorded_ns(&self) -> u64 {
        self.sources.iter().map(|source| source.recorded_ns).fold(0, u64::saturating_add)
    }

    pub fn jvm(&self, id: JvmId) -> &Jvm {
        &self.jvms[id.index()]
    }

    #[doc(hidden)]
    pub fn pod(&self, id: JvmId) -> &Pod {
        self.pods.get(&id).unwrap_or(Pod::NONE)
    }

    /// `None` in a recording that does not have them.
    #[doc(hidden)]
    pub fn other_costs(&self, overhead: &Overhead) -> Option<&OtherCosts> {
        self.other_costs.get(&(overhead.jvm, overhead.end_ns))
    }

    /// A time on the wall clock. A slow call may have begun before the trace.
    #[doc(hidden)]
    pub fn unix_ns(&self, time_ns: u64) -> u64 {
        self.start_unix_ns.saturating_add(time_ns).saturating_sub(self.start_ns)
    }

    /// A time as the JVM's own files have it, whichever files are read with them.
    pub(crate) fn recorded_time_ns(&self, jvm: JvmId, time_ns: u64) -> u64 {
        time_ns.wrapping_sub(self.sources[self.header_of_jvm[jvm.index()]].shift_ns as u64)
    }

    /// The header of the first file in which the JVM appears.
    pub fn header(&self, id: JvmId) -> &Header {
        &self.headers[self.header_of_jvm[id.index()]]
    }

    pub fn thread(&self, id: ThreadId) -> &Thread {
        &self.threads[id.index()]
    }

    pub fn method(&self, id: MethodId) -> &Method {
        &self.methods[id.index()]
    }

    /// The innermost frame of a path. A parent's id is always below its child's.
    pub fn frame(&self, id: StackId) -> Option<&Frame> {
        self.stacks.frame(id)
    }

    /// One more than the highest [`StackId`].
    pub fn stack_count(&self) -> usize {
        self.stacks.0.len() + 1
    }

    pub fn frames_leaf_first(&self, id: StackId) -> impl Iterator<Item = &Frame> {
        self.stacks.leaf_first(id)
    }

    pub fn frames_root_first(&self, id: StackId) -> Vec<&Frame> {
        self.stacks.root_first(id)
    }

    /// Streams every invocation, window by window.
    pub fn for_each_call(&self, mut visit: impl FnMut(Call<'_>)) -> Result<()> {
        self.for_each_window(|_, calls| calls.iter().copied().for_each(&mut visit))
    }

    /// Streams every window, empty ones too, in the order in which they were written.
    pub fn for_each_window(&self, visit: impl FnMut(&Window, &[Call<'_>])) -> Result<()> {
        self.for_each_window_where(|_| true, visit)
    }

    /// Spares deriving the weights of windows that are not wanted.
    pub fn for_each_window_where(
        &self,
        is_wanted: impl Fn(&Window) -> bool + Sync,
        mut visit: impl FnMut(&Window, &[Call<'_>]),
    ) -> Result<()> {
        self.try_each_window_where(is_wanted, |window, calls| {
            visit(window, calls);
            Ok(())
        })
    }

    /// Reads no further once `visit` fails.
    pub(crate) fn try_each_window_where(
        &self,
        is_wanted: impl Fn(&Window) -> bool + Sync,
        mut visit: impl FnMut(&Window, &[Call<'_>]) -> Result<()>,
    ) -> Result<()> {
        let mut ordinal = 0;
        for source in &self.sources {
            let context = || cannot_read(&source.path);
            let mut chunks = source.chunks().with_context(context)?;
            let next = || self.next_windows(source, &mut chunks, &mut ordinal, &is_wanted);
            read_ahead(std::iter::from_fn(next), |batches| -> Result<()> {
                for batch in batches {
                    for (ordinal, window, draw) in &batch.with_context(context)? {
                        visit(window, &self.calls_of(*ordinal, window, *draw))?;
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// The wanted windows of the next chunk, with their ordinals.
    fn next_windows(
        &self,
        source: &Source,
        chunks: &mut Chunks<impl Read>,
        ordinal: &mut usize,
        is_wanted: impl Fn(&Window) -> bool,
    ) -> Option<Result<Vec<Numbered>, FormatError>> {
        let mut windows = Vec::new();
        let has_more = chunks.next_entries(|entry| {
            let Entry::Record(Record::Window(mut window), extra) = entry else { return Ok(()) };
            let draw = extra.draw();
            source.translate_window(&mut window)?;
            if is_wanted(&window) {
                for call in &mut window.invocations {
                    call.counters.resize(self.counters.len(), 0);
                }
                windows.push((*ordinal, window, draw));
            }
            *ordinal += 1;
            Ok(())
        });
        has_more.map(|has_more| has_more.then_some(windows)).transpose()
    }

    fn calls_of<'a>(
        &self,
        ordinal: usize,
        window: &'a Window,
        draw: Option<Draw>,
    ) -> Vec<Call<'a>> {
        let jvm = self.thread(window.thread).jvm;
        let weights =
            self.weights.of(ordinal, window, draw, (jvm, self.header(jvm).event_follows_time));
        let call = |(invocation, weight): (&'a Invocation, f64)| {
            let gc_pause_ns = self.paused_ns(jvm, invocation.start_ns, invocation.end_ns);
            let gc_pause_ns = gc_pause_ns.min(invocation.wall_ns);
            Call { invocation, window, jvm, weight, gc_pause_ns }
        };
        window.invocations.iter().zip(weights).map(call).collect()
    }

    /// `None` unless a named window timed the method in that thread's JVM.
    pub fn count_check(&self, method: MethodId, thread: ThreadId) -> Option<CountCheck> {
        self.weights.summary(self.thread(thread).jvm, method)?.check
    }

    pub(crate) fn estimate(&self, jvm: JvmId, method: MethodId) -> Estimate {
        self.weights.summary(jvm, method).map(|summary| summary.estimate).unwrap_or_default()
    }

    /// The slow calls that are known to be one call of the method.
    pub(crate) fn slow_calls_of(&self, jvm: JvmId, method: MethodId) -> &[LastingFrame] {
        self.weights.slow_calls(jvm, method)
    }

    /// The calls that were lost from sight when their virtual thread left its carrier. Where there
    /// are any, the finished calls are the ones that did not wait, and do not describe the method.
    #[doc(hidden)]
    pub fn unmounted_calls(&self, jvm: JvmId, method: MethodId) -> u64 {
        self.unmounted_calls.get(&(jvm, method)).copied().unwrap_or(0)
    }

    /// For a target of `--method`, the share of its threads' time in which it was watched.
    pub(crate) fn watched_share(&self, jvm: JvmId, method: MethodId) -> Option<f64> {
        self.weights.summary(jvm, method)?.watched_share
    }

    /// How much of a stretch of time the JVM spent in GC pauses.
    pub fn paused_ns(&self, jvm: JvmId, from_ns: u64, to_ns: u64) -> u64 {
        let end_ns = |pause: &GcPause| pause.start_ns.saturating_add(pause.duration_ns);
        let pauses = &self.pauses_of_jvm[jvm.index()];
        pauses[pauses.partition_point(|pause| end_ns(pause) <= from_ns)..]
            .iter()
            .take_while(|pause| pause.start_ns < to_ns)
            .map(|pause| end_ns(pause).min(to_ns).saturating_sub(pause.start_ns.max(from_ns)))
            .fold(0, u64::saturating_add)
    }
}
