//! The lengths of slow calls, some of which are known only as lower bounds.

use serde::Serialize;

use super::Slow;
use crate::recording::{SlowCall, SlowExit};
use crate::text::duration;

#[derive(Clone, Copy)]
pub(crate) struct Length {
    pub likeliest_ns: u64,
    /// What is proven, where the call may have been much longer than is likeliest.
    pub at_least_ns: Option<u64>,
}

impl Length {
    pub fn of(call: &SlowCall) -> Self {
        Self::new(call.wall_ns(), (call.wall_min_ns, call.wall_max_ns), call.exit)
    }

    pub fn new(wall_ns: u64, (min_ns, max_ns): (u64, Option<u64>), exit: SlowExit) -> Self {
        let is_open = exit == SlowExit::Unfinished
            || is_much_longer(max_ns.unwrap_or(u64::MAX), wall_ns)
                && (wall_ns == min_ns || exit == SlowExit::Unseen);
        // A start is exact if it is the earliest possible one. Any other may be too early.
        let least_ns = if max_ns == Some(wall_ns) { wall_ns } else { min_ns };
        Self { likeliest_ns: wall_ns, at_least_ns: is_open.then_some(least_ns) }
    }

    pub fn in_words(self) -> String {
        match self.at_least_ns {
            Some(least_ns) => format!("≥ {}", duration(least_ns as f64)),
            None => duration(self.likeliest_ns as f64),
        }
    }
}

fn is_much_longer(a_ns: u64, b_ns: u64) -> bool {
    a_ns > b_ns.saturating_add(b_ns / 10)
}

/// Of a group of calls.
#[derive(Serialize)]
pub struct Lengths {
    pub median_ns: u64,
    pub max_ns: u64,
    /// These two are given where calls of unknown length leave the figure open.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub median_at_least_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_at_least_ns: Option<u64>,
    /// The id of its median call.
    pub example: usize,
}

impl Lengths {
    /// `calls` are in the order of their likeliest length.
    pub(super) fn of(calls: &[&Slow<'_>]) -> Self {
        let bounds = |slow: &&Slow<'_>| match (Length::of(slow.call).at_least_ns, slow.call.exit) {
            (None, _) => (slow.call.wall_ns(), slow.call.wall_ns()),
            (Some(least_ns), SlowExit::Unfinished) => (least_ns, u64::MAX),
            (Some(least_ns), _) => (least_ns, slow.call.wall_max_ns.unwrap_or(u64::MAX)),
        };
        let (mut least_ns, mut most_ns): (Vec<_>, Vec<_>) = calls.iter().map(bounds).unzip();
        least_ns.sort_unstable();
        most_ns.sort_unstable();
        let at_least_ns = |rank: usize| {
            is_much_longer(most_ns[rank], calls[rank].call.wall_ns()).then_some(least_ns[rank])
        };
        let (middle, last) = ((calls.len() - 1) / 2, calls.len() - 1);
        Self {
            median_ns: calls[middle].call.wall_ns(),
            max_ns: calls[last].call.wall_ns(),
            median_at_least_ns: at_least_ns(middle),
            max_at_least_ns: at_least_ns(last),
            example: calls[middle].id,
        }
    }

    /// The median and the longest.
    pub fn in_words(&self) -> [String; 2] {
        [(self.median_ns, self.median_at_least_ns), (self.max_ns, self.max_at_least_ns)]
            .map(|(likeliest_ns, at_least_ns)| Length { likeliest_ns, at_least_ns }.in_words())
    }
}
