//! The lengths of slow calls, some of which are known only as lower bounds.

use serde::Serialize;

use super::Slow;
use crate::recording::{SlowCall, SlowExit};
use crate::text::duration;

#[derive(Clone, Copy)]
pub struct Length {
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
        Self { likeliest_ns: wall_ns, at_least_ns: is_open.then_some(min_ns) }
    }

    /// The length at one rank of a group, given that rank among three other figures of its calls:
    /// the proven length, and the likeliest with the open calls at their shortest and longest.
    pub fn at_rank(likeliest_ns: u64, [proven_ns, low_ns, high_ns]: [u64; 3]) -> Self {
        let is_open = is_much_longer(high_ns, likeliest_ns) || is_much_longer(likeliest_ns, low_ns);
        Self { likeliest_ns, at_least_ns: is_open.then_some(proven_ns) }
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
        let figures = |&&Slow { call, .. }: &&Slow<'_>| match Length::of(call).at_least_ns {
            None => [call.wall_min_ns, call.wall_ns(), call.wall_ns()],
            Some(least_ns) => {
                let most_ns = call.wall_max_ns.filter(|_| call.exit != SlowExit::Unfinished);
                [least_ns, least_ns, most_ns.unwrap_or(u64::MAX)]
            }
        };
        let sorted = [0, 1, 2].map(|index| {
            let mut column = Vec::from_iter(calls.iter().map(|slow| figures(slow)[index]));
            column.sort_unstable();
            column
        });
        let at_least_ns = |rank: usize| {
            let figures = sorted.each_ref().map(|column| column[rank]);
            Length::at_rank(calls[rank].call.wall_ns(), figures).at_least_ns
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
