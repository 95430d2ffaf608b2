//! The call paths of some of a report's methods.
//!
//! They take a pass of their own. The first finds which paths cost most, so that only those that
//! are listed need their calls' distribution held.

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::calls::Calls;
use super::{Figures, MethodRow, Report};
use crate::analysis::paths::{PathGroups, Site, sites};
use crate::analysis::profile::{Profile, most_first, summed};
use crate::analysis::{Metric, View};
use crate::recording::{Exit, Flags, MethodId, StackId};

pub struct PathChoice {
    pub methods: FxHashSet<MethodId>,
    /// The most paths to list for a method.
    pub paths: usize,
    /// Paths are told apart by this many callers; `None` for all of them.
    pub callers: Option<usize>,
}

#[derive(Debug, Serialize)]
pub struct PathRow {
    /// Root first.
    pub callers: Vec<Site>,
    #[serde(flatten)]
    pub figures: Figures,
}

impl MethodRow {
    /// A method that only passes calls on shows in the paths of its callees.
    pub fn has_own_paths(&self, view: &View) -> bool {
        let is_asked_for = self.coverage.is_some() || !view.filter.methods.is_empty();
        let is_timed = self.figures.calls.invocations > self.without_path;
        is_timed || self.figures.self_ns > 0.0 || (is_asked_for && self.figures.total_ns > 0.0)
    }
}

impl Report {
    /// `view` and `metric` are those that the report was made with.
    pub fn add_paths(&mut self, view: &View, metric: Metric, choice: &PathChoice) -> Result<()> {
        if choice.paths == 0 || choice.methods.is_empty() {
            return Ok(());
        }
        let (profile, groups) = (Profile::new(view), PathGroups::new(&view.trace, choice.callers));
        let mut sampled = profile.group_by(|frame| {
            choice.methods.contains(&frame.method).then(|| (frame.method, groups.of(frame.parent)))
        });
        let mut costs: FxHashMap<MethodId, FxHashMap<StackId, f64>> = FxHashMap::default();
        let by_samples = matches!(metric, Metric::Wall | Metric::Cpu);
        for (&(id, stack), sampled) in
            sampled.iter().filter_map(|(at, it)| Some((at.as_ref()?, it)))
        {
            let cost = if by_samples { sampled.total_ns } else { 0.0 };
            costs.entry(id).or_default().insert(stack, cost);
        }
        let mut listed = Vec::new();
        for row in self.methods.iter_mut().filter(|row| choice.methods.contains(&row.id)) {
            let mut costs = costs.remove(&row.id).unwrap_or_default();
            let totals = self.path_totals.get(&row.id).into_iter().flatten();
            for (stack, total) in summed(totals.map(|(stack, total)| (groups.of(*stack), *total))) {
                let cost = costs.entry(stack).or_default();
                *cost = cost.max(total);
            }
            row.path_count = costs.len();
            let count = if row.has_own_paths(view) { choice.paths } else { 0 };
            let stacks = most_first(costs).into_iter().take(count).map(|(stack, _)| stack);
            listed.push((row, stacks.collect::<Vec<_>>()));
        }
        let keys = listed.iter().flat_map(|(row, stacks)| stacks.iter().map(|at| (row.id, *at)));
        let mut timed: FxHashMap<_, _> = keys.map(|key| (key, Calls::default())).collect();
        let is_chosen = |id| choice.methods.contains(&id);
        view.for_each_call_of(is_chosen, |call| {
            let invocation = call.invocation;
            if invocation.exit != Exit::Unfinished
                && !invocation.flags.contains(Flags::STATISTICS_ONLY)
                && let Some(calls) =
                    timed.get_mut(&(invocation.method, groups.of(invocation.stack)))
            {
                calls.add(&call, metric.of(invocation));
            }
        })?;
        for (row, stacks) in listed {
            let (id, is_only_path) = (row.id, row.path_count == 1 && row.without_path == 0);
            let path = |stack| {
                let calls = timed.remove(&(id, stack)).unwrap_or_default();
                let estimate = match is_only_path {
                    true => calls.timed.estimate(view, id, metric),
                    false => calls.timed.estimate_part(view, id, metric),
                };
                let sampled = sampled.remove(&Some((id, stack))).unwrap_or_default();
                PathRow {
                    callers: sites(&view.trace, stack, choice.callers.unwrap_or(usize::MAX)),
                    figures: Figures::new(&profile, sampled, calls.figures(view, id, estimate)),
                }
            };
            row.paths = stacks.into_iter().map(path).collect();
        }
        Ok(())
    }
}
