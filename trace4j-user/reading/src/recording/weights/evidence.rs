//! What the windows and the samples of one method in one JVM have shown.

use std::ops::{Add, Mul};

use rustc_hash::FxHashSet;

use super::by_allocation::Paces;
use super::lasting::{LastingFrame, Seen};
use super::samples::Sampled;
use super::shares::{self, Share};
use crate::recording::model::*;
use crate::recording::sampling::{Draw, InProgress, Trigger};
use crate::recording::slow::MIN_THRESHOLD_NS;

/// How much longer than they really are calls with these flags may have been measured.
const INTERPRETER_SLOWDOWN: f64 = 0.1;
const OTHER_SLOWDOWN: f64 = 0.5;

macro_rules! load {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// Sums over calls, each times some weight.
        #[derive(Clone, Copy, Debug, Default)]
        pub(super) struct Load { $($(#[$doc])* pub $field: f64,)* }

        /// Half the size, since parts are most of a large recording's memory.
        struct PackedLoad { $($field: f32,)* }

        impl PackedLoad {
            fn new(load: Load) -> Self {
                Self { $($field: load.$field as f32,)* }
            }

            fn unpacked(&self) -> Load {
                Load { $($field: self.$field.into(),)* }
            }
        }

        impl Add for Load {
            type Output = Self;

            fn add(self, other: Self) -> Self {
                Self { $($field: self.$field + other.$field,)* }
            }
        }

        impl Mul<f64> for Load {
            type Output = Self;

            fn mul(self, factor: f64) -> Self {
                Self { $($field: self.$field * factor,)* }
            }
        }
    };
}

load! {
    calls,
    finished,
    unmounted,
    cpu_ns,
    wall_ns,
    /// The time of long calls past the point from which they count as long.
    long_cpu_ns,
    long_wall_ns,
    /// CPU time that measuring may have added.
    slowed_ns,
    trap_ns,
    /// Calls that left the CPU.
    switched,
    /// Of calls whose early CPU time is known: that time, and all of it with long calls cut short.
    early_cpu_ns,
    spanned_cpu_ns,
}

impl Load {
    /// With long calls cut short, so that a few of them do not decide a mean.
    pub fn body_cpu_ns(&self) -> f64 {
        self.cpu_ns - self.long_cpu_ns
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Timer,
    Sample,
    /// Caught by a window on another method, and so from one caller only, or with doubtful times.
    Aside,
}

/// A thread, and a time on it.
pub(super) type Place = (ThreadId, u64);

/// The calls of one tier in one window: the long ones, or the others.
pub(super) struct Part {
    pub ordinal: usize,
    pub open_ns: u64,
    pub pool: u64,
    pub tier: Tier,
    pub source: Source,
    pub is_long: bool,
    /// Where its longest call was.
    pub at: Place,
    seen: PackedLoad,
    shared: PackedLoad,
    /// As in [`super::Factors`].
    pub scale: f64,
    pub offset: f64,
}

impl Part {
    /// With a weight of 1.
    pub fn seen(&self) -> Load {
        self.seen.unpacked()
    }

    /// With the calls' shares.
    pub fn shared(&self) -> Load {
        self.shared.unpacked()
    }

    pub fn unseen(&self) -> Load {
        (self.shared() + self.seen() * self.offset) * self.scale
    }

    pub fn all(&self) -> Load {
        self.seen() + self.unseen()
    }
}

/// A window that a timer opened, with calls or without.
pub(super) struct Slice {
    pub at: Place,
    pub pool: u64,
    pub watched_ns: f64,
    pub unwatched_ns: f64,
    pub unreached_ns: f64,
    /// For a turn, the probability that another method would have had it. Slices even that out.
    pub others_probability: f64,
    /// Calls that began in it, timed or not, and those that it stands for besides.
    pub seen: f64,
    pub unseen: f64,
    pub probe_share: f64,
    /// Its thread took turns with others, which load can shift from.
    pub shares_load: bool,
    pub is_replaced: bool,
    pub in_progress_ns: f64,
}

/// A window that a sample opened, and what it showed of the call that the sample fell in.
pub(super) struct Start {
    pub at: Place,
    pub weight: f64,
    pub in_progress: InProgress,
    /// By its own calls, if it had any.
    pub long_from_ns: Option<f64>,
}

#[derive(Default)]
pub(super) struct Evidence {
    pub parts: Vec<Part>,
    pub slices: Vec<Slice>,
    pub starts: Vec<Start>,
    pub paces: Paces,
    pub is_named: bool,
    /// The threads on which a named window watched it.
    pub watched_tids: FxHashSet<u32>,
    pub reached_samples: f64,
    /// Of any call that a window saw, also of one that had begun before it.
    pub longest_ns: u64,
    /// The first call of each part, and every call of which a few could fill a slow call.
    pub seen_calls: Vec<Seen>,
    pub has_remounted: bool,
    /// By thread and then by time.
    pub slow_calls: Vec<LastingFrame>,
    /// They are long among the method's calls, and so are counted apart from the others.
    pub are_slow_calls_rare: bool,
    pub sampled: Sampled,
}

impl Evidence {
    /// For the window's target.
    pub fn add_window(
        &mut self,
        window: &Window,
        draw: &Draw,
        (tid, pool): (u32, u64),
        follows_time: bool,
    ) {
        let timed = shares::targets(window).count();
        self.longest_ns = self.longest_ns.max(draw.in_progress.map_or(0, |call| call.wall_ns));
        if let Some(span) = draw.span {
            self.paces.add(window.id, pool, timed, span);
        }
        if draw.trigger == Trigger::Sample {
            let times_ns = || shares::targets(window).map(|call| call.cpu_ns);
            self.starts.extend(draw.in_progress.filter(|_| follows_time).map(|in_progress| {
                Start {
                    at: (window.thread, window.open_ns),
                    weight: 1.0 / f64::from(draw.probability),
                    in_progress,
                    long_from_ns: (timed > 0).then(|| shares::long_among_ns(times_ns())),
                }
            }));
            return;
        }
        self.is_named |= window.selection != Selection::Sampled;
        self.watched_tids.insert(tid);
        let (watched_ns, untimed) = (shares::watched_ns(window), f64::from(window.untimed_calls));
        self.slices.push(Slice {
            at: (window.thread, window.open_ns),
            pool,
            watched_ns,
            unwatched_ns: shares::unwatched_ns(window, draw),
            unreached_ns: draw.unreached_ns as f64,
            others_probability: match draw.probability == draw.method_probability {
                true => 1.0 - f64::from(draw.probability),
                false => 0.0,
            },
            seen: timed as f64 + untimed,
            // `add_calls` replaces this if any was timed.
            unseen: untimed * shares::unseen_per_seen(window, draw),
            probe_share: (shares::probe_ns(window) / watched_ns.max(1.0)).min(1.0),
            shares_load: 4 * draw.switches as usize > timed,
            is_replaced: !matches!(window.end, WindowEnd::Continues | WindowEnd::Ended),
            in_progress_ns: draw.in_progress.map_or(0.0, |call| call.wall_ns as f64),
        });
    }

    /// The calls make one part, each with its share. A window's own come right after it.
    pub fn add_calls(
        &mut self,
        ordinal: usize,
        window: &Window,
        draw: &Draw,
        pool: u64,
        calls: &[(&Invocation, Share)],
    ) {
        let first = calls[0].0;
        let is_doubtful = calls.iter().any(|(call, _)| call.flags.contains(Flags::MANY_PROBES));
        let source = match draw.trigger {
            _ if first.method != window.target => Source::Aside,
            Trigger::Timer => Source::Timer,
            Trigger::Sample if is_doubtful => Source::Aside,
            Trigger::Sample => Source::Sample,
        };
        let early_ns = draw.span.map(|it| it.early_cpu_ns as f64 / window.invocations.len() as f64);
        let (mut seen, mut shared) = (Load::default(), Load::default());
        for (call, share) in calls {
            let (cpu_ns, wall_ns) = (call.cpu_ns as f64, call.wall_ns as f64);
            let slowdown = match call.flags.intersection(Flags::SLOWED) {
                Flags::SLOWED_INTERPRETER | Flags::MANY_PROBES => INTERPRETER_SLOWDOWN,
                flags => OTHER_SLOWDOWN * f64::from(!flags.is_empty()),
            };
            let load = Load {
                calls: 1.0,
                finished: f64::from(call.exit != Exit::Unfinished),
                unmounted: f64::from(call.flags.contains(Flags::UNMOUNTED)),
                cpu_ns,
                wall_ns,
                long_cpu_ns: share.long_cpu_ns,
                long_wall_ns: share.long_wall_ns,
                slowed_ns: slowdown * cpu_ns,
                switched: f64::from(call.cpu_ns < call.wall_ns),
                trap_ns: window.trap_cost_ns.into(),
                early_cpu_ns: early_ns.unwrap_or(0.0),
                spanned_cpu_ns: early_ns.map_or(0.0, |_| cpu_ns - share.long_cpu_ns),
            };
            (seen, shared) = (seen + load, shared + load * share.share);
        }
        if let Some(slice) = self.slices.last_mut().filter(|_| source == Source::Timer) {
            let is_first = self.parts.last().is_none_or(|part| part.ordinal != ordinal);
            let before = if is_first { -f64::from(window.untimed_calls) } else { slice.unseen };
            slice.unseen = before + shared.calls;
        }
        let at = self.note_seen(calls);
        let (open_ns, tier, scale, offset) = (window.open_ns, first.tier, 0.0, 0.0);
        self.parts.push(Part {
            ordinal,
            open_ns,
            pool,
            tier,
            source,
            is_long: calls[0].1.is_long(),
            at,
            seen: PackedLoad::new(seen),
            shared: PackedLoad::new(shared),
            scale,
            offset,
        });
    }

    /// Returns where the longest was.
    fn note_seen(&mut self, calls: &[(&Invocation, Share)]) -> Place {
        let seen = |call: &Invocation| Seen {
            thread: call.thread,
            time_ns: call.start_ns.midpoint(call.end_ns),
            wall_ns: call.wall_ns,
        };
        let mut longest = seen(calls[0].0);
        for (index, (call, _)) in calls.iter().enumerate() {
            self.has_remounted |= call.flags.contains(Flags::REMOUNTED);
            if call.exit != Exit::Unfinished && (index == 0 || call.wall_ns > MIN_THRESHOLD_NS / 10)
            {
                self.seen_calls.push(seen(call));
            }
            longest = if call.wall_ns > longest.wall_ns { seen(call) } else { longest };
        }
        self.longest_ns = self.longest_ns.max(longest.wall_ns);
        (longest.thread, longest.time_ns)
    }

    /// The slow calls that are counted apart.
    pub fn rare_slow_calls(&self) -> &[LastingFrame] {
        if self.are_slow_calls_rare { &self.slow_calls } else { &[] }
    }

    pub fn is_in_rare_slow_call(&self, (thread, time_ns): Place) -> bool {
        LastingFrame::around(self.rare_slow_calls(), thread, time_ns).is_some()
    }

    pub fn has_rare_slow_call(&self, part: &Part) -> bool {
        self.is_in_rare_slow_call(part.at) && (part.is_long || part.seen.calls == 1.0)
    }

    /// The source that samples' time is shared among: windows aimed at it, if there are any.
    pub fn sampled_source(&self) -> Source {
        let is_aimed_at = self.parts.iter().any(|part| part.source != Source::Aside);
        if is_aimed_at { Source::Sample } else { Source::Aside }
    }
}

pub(super) fn total<'a>(
    parts: impl IntoIterator<Item = &'a Part>,
    load: fn(&Part) -> Load,
) -> Load {
    parts.into_iter().map(load).fold(Load::default(), Add::add)
}
