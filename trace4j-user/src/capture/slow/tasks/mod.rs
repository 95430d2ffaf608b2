//! Merges a virtual thread's task and what the kernel saw on its carriers into one slow call.

use std::collections::VecDeque;
use std::rc::Rc;

use trace4j_agent::virtual_threads::Stretch;
use trace4j_ebpf::work::Mark;

use super::loop_model::{Frames, own_depth};
use super::{Caught, Part, Parts, activity, java_frames};
use crate::capture::requests::Readings;
use crate::capture::sink::ThreadLabel;
use crate::java_names::{is_dispatch_loop, is_idle_call, is_jdk};
use crate::naming::{Node, Path, Paths};
use crate::recording::{Activity, FrameKind, SlowExit, Tier};

/// Where the paths of a task begin. The frames further out are those of a carrier.
const ROOT: (&str, &str) = ("java.lang.VirtualThread.run", "(Ljava/lang/Runnable;)V");

/// How long a task is held for the kernel's last records of it, and how long a carrier's call is
/// held for the agent to claim it for a task. Claims arrive in batches.
const TASK_DELAY_NS: u64 = 50_000_000;
const CARRIER_DELAY_NS: u64 = 500_000_000;

/// As on platform threads: a task may be a loop from this age on, and is one after a sleep this
/// long.
const LOOP_FROM_NS: u64 = 1_000_000_000;
const LOOP_FROM_SLEEP_NS: u64 = 3_000_000_000;

/// Older samples are dropped, and no longer explain a task's mounted time.
const MAX_SAMPLES: usize = 4_096;
const MAX_CLAIMS: usize = 1_024;
const MAX_CLAIMED_CALLS: usize = 256;

/// Waits with one stack, and when the first began and the last ended.
pub struct NamedWait {
    pub part: Part,
    pub seen_ns: (u64, u64),
}

/// A task as the agent reported it, but with names, and with carrier ids in the loader's pid
/// namespace.
pub struct NamedTask {
    pub thread: Rc<ThreadLabel>,
    pub start_ns: u64,
    pub end_ns: u64,
    pub exit: SlowExit,
    pub unmounted_ns: u64,
    pub waits: Vec<NamedWait>,
    pub stretches: Vec<Stretch>,
    pub readings: Readings,
}

fn name(frame: &Node) -> &str {
    &frame.location.symbol.method.name
}

fn has_frame(path: &Path, is_it: impl Fn(&str) -> bool) -> bool {
    std::iter::successors(path.as_deref(), |node| node.parent.as_deref()).any(|it| is_it(name(it)))
}

pub fn is_on_virtual_thread(path: &Path) -> bool {
    has_frame(path, |name| name == ROOT.0 || name == "[virtual thread]")
}

/// Whether the stack waits for work. Such a thread is not in a call, even if it has looped only a
/// few times.
pub fn is_idle(path: &Path) -> bool {
    has_frame(path, |name| is_idle_call(name) || is_dispatch_loop(name))
}

/// Whether a task that is still in the last of its `waits` is idling there, as a loop does.
pub fn is_idling(waits: &[NamedWait], age_ns: u64) -> bool {
    let Some((NamedWait { part, .. }, earlier)) = waits.split_last() else { return true };
    let frames = java_frames(&part.path);
    let is_own = |name: &str| !is_jdk(name) && !name.contains("$$Lambda");
    let own = Vec::from_iter(frames.iter().map(|it| name(it)).filter(|it| is_own(it)));
    let is_outermost = own.iter().filter(|it| !it.contains(".lambda$")).count() <= 1;
    let is_same = |it: &NamedWait| {
        it.part.path.as_ref().map(Rc::as_ptr) == part.path.as_ref().map(Rc::as_ptr)
    };
    match part.activity {
        Activity::Monitor | Activity::Lock => false,
        // The JDK has virtual threads of its own, such as those that poll sockets.
        _ if own.is_empty() => true,
        Activity::Future | Activity::Socket => false,
        Activity::Queue if is_outermost => true,
        Activity::Sleep if is_outermost && part.wall_ns >= LOOP_FROM_SLEEP_NS => true,
        _ => age_ns >= LOOP_FROM_NS && earlier.iter().any(is_same),
    }
}

/// Why a virtual thread with this stack was unmounted.
pub fn activity_of(frames: Frames<'_>) -> Activity {
    let own = own_depth(frames);
    let find = |start: &str| frames[own..].iter().position(|it| name(it).starts_with(start));
    let parking = find("java.lang.VirtualThread.park").or(find("java.lang.Object.wait"));
    match parking {
        _ if frames.is_empty() => Activity::Unknown,
        _ if find("sun.nio.ch.Poller.").is_some() => Activity::Socket,
        Some(depth) => activity::of_wait(&frames[..=own + depth], None, false),
        None if find("java.lang.VirtualThread.tryYield").is_some() => Activity::RunQueue,
        // From JDK 24 on, entering a monitor unmounts the thread, with no frame to show it.
        None => Activity::Monitor,
    }
}

/// A path's Java frames from [`ROOT`] on. After a wait only the inner frames are on the carrier's
/// stack, and the others are those that one of `whole` has.
fn rooted(path: &Path, whole: &[Vec<Rc<Node>>]) -> Option<Vec<Rc<Node>>> {
    let mut frames = java_frames(path);
    if let Some(root) = frames.iter().position(|frame| name(frame) == ROOT.0) {
        return Some(frames.split_off(root));
    }
    let outermost = &frames.first()?.location.symbol.method;
    whole.iter().find_map(|whole| {
        let depth = whole.iter().position(|it| it.location.symbol.method == *outermost)?;
        Some([&whole[..depth], &frames].concat())
    })
}

/// The frames up to the first that is neither the JDK's nor a lambda's class.
fn up_to_call(frames: &[Rc<Node>]) -> Option<&[Rc<Node>]> {
    let depth = frames.iter().position(|it| !is_jdk(name(it)) && !name(it).contains("$$Lambda"))?;
    Some(&frames[..=depth])
}

fn path_of(frames: Frames<'_>, paths: &mut Paths) -> Path {
    frames.iter().fold(None, |path, frame| paths.child(path, &frame.location))
}

/// Whether most of a carrier's call lies in a stretch.
fn lies_in((tid, call): &(u32, Caught), stretch: &Stretch) -> bool {
    let shared_ns =
        call.end_ns.min(stretch.end_ns).saturating_sub(call.start_ns.max(stretch.start_ns));
    *tid == stretch.carrier_tid && shared_ns > call.end_ns.saturating_sub(call.start_ns) / 2
}

fn push_within<T>(items: &mut VecDeque<T>, most: usize, item: T) {
    items.drain(..items.len().saturating_sub(most - 1));
    items.push_back(item);
}

/// One JVM's tasks and carriers' calls that are not written yet.
#[derive(Default)]
pub struct Tasks {
    tasks: VecDeque<NamedTask>,
    /// Each with its carrier and its time.
    samples: VecDeque<(u32, u64, Part)>,
    claims: VecDeque<Stretch>,
    held: VecDeque<(u32, Caught)>,
    claimed: VecDeque<(u32, Caught)>,
}

impl Tasks {
    pub fn add_task(&mut self, task: NamedTask) {
        // A thread can end while the agent is still reporting it as parked.
        let has_ended = || {
            self.tasks.iter().any(|it| it.thread.tid == task.thread.tid && it.end_ns > task.end_ns)
        };
        if task.exit != SlowExit::Unfinished || !has_ended() {
            self.tasks.push_back(task);
        }
    }

    pub fn add_sample(&mut self, tid: u32, time_ns: u64, sample: Part) {
        push_within(&mut self.samples, MAX_SAMPLES, (tid, time_ns, sample));
    }

    pub fn add_claim(&mut self, stretch: Stretch) {
        push_within(&mut self.claims, MAX_CLAIMS, stretch);
    }

    /// Keeps a platform thread's call if it may be part of a task, and else gives it back.
    pub fn hold(&mut self, tid: u32, call: Caught) -> Option<Caught> {
        let is_in_pool =
            has_frame(&call.path, |it| it.starts_with("java.util.concurrent.ForkJoin"));
        if !is_in_pool || call.exit == SlowExit::Unfinished {
            return Some(call);
        }
        self.held.push_back((tid, call));
        None
    }

    /// The held calls that no task has claimed in time.
    pub fn take_unclaimed(&mut self, now_ns: u64) -> Vec<(u32, Caught)> {
        let mut unclaimed = Vec::new();
        for held in std::mem::take(&mut self.held) {
            if self.claims.iter().rev().any(|stretch| lies_in(&held, stretch)) {
                push_within(&mut self.claimed, MAX_CLAIMED_CALLS, held);
            } else if now_ns.saturating_sub(held.1.end_ns) >= CARRIER_DELAY_NS {
                unclaimed.push(held);
            } else {
                self.held.push_back(held);
            }
        }
        unclaimed
    }

    /// The next task that is due. [`Self::take_unclaimed`] comes first.
    pub fn take_task(
        &mut self,
        now_ns: u64,
        paths: &mut Paths,
    ) -> Option<(Rc<ThreadLabel>, Caught)> {
        let task =
            self.tasks.pop_front_if(|it| now_ns.saturating_sub(it.end_ns) >= TASK_DELAY_NS)?;
        let (mut seen, mut asleep_ns) = (task.waits, task.unmounted_ns);
        seen.sort_by_key(|wait| std::cmp::Reverse(wait.part.wall_ns));
        for stretch in &task.stretches {
            let times_ns = stretch.start_ns..stretch.end_ns;
            let samples = self.samples.iter();
            let own = samples.filter(|it| it.0 == stretch.carrier_tid && times_ns.contains(&it.1));
            seen.extend(own.map(|(_, time_ns, sample)| NamedWait {
                part: sample.clone(),
                seen_ns: (*time_ns, *time_ns),
            }));
            // A pinned thread waits on its carrier, where the kernel may have seen for what.
            let claimed = self.claimed.iter().find(|it| lies_in(it, stretch));
            let parts = claimed.map(|(_, call)| call.parts.clone());
            let (wall_ns, mut waited_ns) = (stretch.end_ns - stretch.start_ns, 0);
            for mut part in
                parts.into_iter().flatten().filter(|it| it.activity != Activity::Running)
            {
                part.wall_ns = part.wall_ns.min(wall_ns - waited_ns);
                waited_ns += part.wall_ns;
                // The time of this wait is unknown, so it proves nothing about the call's length.
                seen.push(NamedWait { part, seen_ns: (u64::MAX, 0) });
            }
            asleep_ns += waited_ns.max(stretch.off_cpu_ns.min(wall_ns));
        }
        let call = caught((task.start_ns, task.end_ns), task.exit, asleep_ns, seen, paths);
        Some((task.thread, Caught { readings: task.readings, ..call }))
    }
}

/// The task's length is exact, but the method that names the call is proven only between the first
/// stack that has it and the last.
fn caught(
    times_ns: (u64, u64),
    exit: SlowExit,
    asleep_ns: u64,
    seen: Vec<NamedWait>,
    paths: &mut Paths,
) -> Caught {
    let ((start_ns, end_ns), wall_ns) = (times_ns, times_ns.1 - times_ns.0);
    let waits = seen.iter().filter(|it| it.part.activity != Activity::Running);
    let whole = Vec::from_iter(waits.filter_map(|it| rooted(&it.part.path, &[])));
    let mut stacks = Vec::from_iter(seen.iter().map(|it| rooted(&it.part.path, &whole)));
    if stacks.iter().all(Option::is_none) {
        // The outermost frame that is known is a better name than none.
        stacks = seen.iter().map(|it| Some(java_frames(&it.part.path))).collect();
    }
    let call = stacks.iter().flatten().find_map(|frames| up_to_call(frames));
    let is_in_call = |frames: Frames<'_>| {
        up_to_call(frames)
            .zip(call)
            .is_some_and(|(a, b)| a.iter().map(|it| name(it)).eq(b.iter().map(|it| name(it))))
    };
    let (mut parts, mut first_ns, mut last_ns) = (Parts::default(), end_ns, start_ns);
    for (NamedWait { mut part, seen_ns }, frames) in seen.into_iter().zip(&stacks) {
        if let Some(frames) = frames {
            part.path = path_of(frames, paths);
            if is_in_call(frames) {
                (first_ns, last_ns) = (first_ns.min(seen_ns.0), last_ns.max(seen_ns.1));
            }
        }
        parts.add(part);
    }
    let (path, wall_min_ns) = match call {
        Some(call) => (path_of(call, paths), last_ns.saturating_sub(first_ns).min(wall_ns)),
        None => {
            let mut root = paths.location(ROOT.0, FrameKind::Java(Tier::Interpreted));
            root.symbol = paths.symbol(ROOT.0.into(), ROOT.1.into());
            (paths.child(None, &root), wall_ns)
        }
    };
    let totals = Mark { time_ns: wall_ns, asleep_ns: asleep_ns.min(wall_ns), runnable_ns: 0 };
    Caught {
        path,
        start_ns,
        end_ns,
        wall_min_ns,
        wall_max_ns: Some(wall_ns),
        exit,
        parts: parts.adding_up_to(wall_ns, (Mark::default(), totals)),
        readings: Readings::default(),
    }
}

#[cfg(test)]
mod tests;
