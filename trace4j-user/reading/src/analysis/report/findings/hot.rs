//! Findings on where the CPU time goes.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Finder, FindingKind, MIN_SAMPLES};
use crate::analysis::names::short_name;
use crate::analysis::paths::{Site, chain, java_frames, place_sites, shortened};
use crate::analysis::profile::{most_first, ratio, summed};
use crate::analysis::report::MethodRow;
use crate::analysis::report::charges::Charge;
use crate::analysis::waiting::is_idle;
use crate::recording::{MethodId, Owner, SampleCount, StackId};
use crate::text::percent;

const HOT_SHARE: f64 = 0.1;

/// Of the CPU time, under one method in parts that are each too small to be hot.
const SPREAD_SHARE: f64 = 0.15;

/// Of a method's time. With less, its small parts are only what its hot callees leave over.
const MOSTLY_SPREAD: f64 = 0.6;

/// A share grows if it rises by this factor, and by this many standard errors.
const MIN_RISE: f64 = 1.5;
const MIN_RISE_ERRORS: f64 = 4.0;

const CALLERS_SHOWN: usize = 3;
const CALLEES_SHOWN: usize = 8;

impl Finder<'_> {
    pub(super) fn hot(&mut self, rows: &[MethodRow]) {
        let (facts, trace) = (self.facts, &self.facts.view.trace);
        let row = |id: MethodId| rows.iter().find(|row| row.id == id);
        let (mut small, mut listed) = (Vec::new(), FxHashSet::default());
        for charge in &facts.charges {
            let busy = || charge.stacks.iter().filter(|stack| !is_idle(trace, stack.id));
            let busy_ns = busy().map(|stack| stack.time_ns).sum();
            if facts.profile.share(busy_ns) >= HOT_SHARE && self.samples_in(busy_ns) >= MIN_SAMPLES
            {
                // The largest charge of a method is enough, which leaves room for other methods.
                if !listed.insert(charge.method) {
                    continue;
                }
                let (share, words) = (facts.profile.share(charge.time_ns), self.hot_words(charge));
                self.add(FindingKind::Hot, row(charge.method), share, words);
            } else {
                small.extend(busy().map(|stack| (stack.id, stack.time_ns, charge)));
            }
        }
        for (method, parts) in self.spread(&small) {
            let time_ns: f64 = parts.iter().map(|(_, time_ns)| time_ns).sum();
            let total_ns = facts.profile.of(method).total_ns;
            if facts.profile.share(time_ns) >= SPREAD_SHARE
                && time_ns >= MOSTLY_SPREAD * total_ns
                && self.samples_in(time_ns) >= MIN_SAMPLES
            {
                let words = self.spread_words(method, time_ns, &parts);
                // No one change is likely to remove all of it.
                self.add(FindingKind::Hot, row(method), facts.profile.share(time_ns) / 2.0, words);
            }
        }
    }

    fn hot_words(&self, charge: &Charge) -> [String; 2] {
        let trace = &self.facts.view.trace;
        let row = charge.row(trace, &self.facts.profile);
        let place = row.callee.as_deref().map_or("its own code", short_name);
        let mut headline =
            format!("{} spends {} of the CPU time in {place}", row.site(), percent(row.share));
        if let Some((caller, time_ns)) = row.callers.first().filter(|it| it.1 >= row.cpu_ns / 2.0) {
            headline += &format!(", {} for {caller}", percent(self.facts.profile.share(*time_ns)));
        }
        let mut evidence = format!("{:.0} samples", self.samples_in(charge.time_ns));
        if row.site().line != row.line {
            evidence += &format!(", {} of them on line {}", percent(row.line_share), row.line);
        }
        let (callees, time_ns) = charge.main_callees(trace);
        if callees.len() > 1 {
            let is_long = callees.len() > CALLEES_SHOWN;
            let callees = if is_long { shortened(trace, &callees) } else { callees };
            let path = chain(&place_sites(trace, &callees));
            evidence += &format!(", {} of them in {path}", some(time_ns / charge.time_ns));
        }
        evidence += ".";
        let (callers, time_ns) = charge.main_callers(trace, CALLERS_SHOWN);
        if !callers.is_empty() {
            let (share, path) = (time_ns / charge.time_ns, chain(&place_sites(trace, &callers)));
            evidence += &format!(" Callers in {} of them: {path}.", some(share));
        }
        if let Some([early, late]) = self.rise(charge.method) {
            let (name, early, late) = (short_name(&row.method), percent(early), percent(late));
            evidence += &format!(
                " {name} grows: from {early} of the CPU time in the first third to {late} in the last."
            );
        }
        if !row.is_own {
            evidence += " None of your code is on these stacks.";
        }
        [headline, evidence]
    }

    /// A method's share of the samples in the first and the last third of the time, if it rose
    /// beyond chance and stayed up. This needs no timed call, so it covers an inlined method too.
    fn rise(&self, method: MethodId) -> Option<[f64; 2]> {
        let view = self.facts.view;
        let charges = self.facts.charges.iter().flat_map(|charge| {
            charge.stacks.iter().map(move |stack| (stack.id, charge.method == method))
        });
        let is_its = FxHashMap::from_iter(charges);
        let (mut its, mut counts) = ([0.0; 3], [SampleCount::default(); 3]);
        for sample in view.samples() {
            let Some(&is_its) = is_its.get(&sample.stack) else { continue };
            let elapsed_ns = sample.time_ns.saturating_sub(view.start_ns()) as f64;
            let third = ((3.0 * ratio(elapsed_ns, view.duration_ns() as f64)) as usize).min(2);
            its[third] += f64::from(u8::from(is_its));
            counts[third].add(sample);
        }
        let (all, effective) = (counts.map(|it| it.all as f64), counts.map(|it| it.effective()));
        let [early, middle, late] = [0, 1, 2].map(|third| ratio(its[third], all[third]));
        let pooled = ratio(its[0] + its[2], all[0] + all[2]);
        let error = (pooled * (1.0 - pooled) * (1.0 / effective[0] + 1.0 / effective[2])).sqrt();
        let is_steady = early > 0.0 && early < middle && middle < late + 2.0 * error;
        (is_steady && late >= MIN_RISE * early && late - early > MIN_RISE_ERRORS * error)
            .then_some([early, late])
    }

    /// Gives each stack to its innermost method that has a notable share of them all. A method's
    /// parts are the time of each charge under it, most first.
    fn spread(&self, stacks: &[(StackId, f64, &Charge)]) -> Vec<(MethodId, Vec<(Part, f64)>)> {
        let trace = &self.facts.view.trace;
        let methods = |stack: StackId, charge: &Charge| {
            let most = trace.class_owner(charge.method).min(Owner::Library);
            let methods = java_frames(trace, stack).map(|frame| frame.method);
            methods.filter(move |method| trace.owner(*method) <= most)
        };
        let mut totals_ns: FxHashMap<MethodId, f64> = FxHashMap::default();
        for &(stack, time_ns, charge) in stacks {
            for method in FxHashSet::from_iter(methods(stack, charge)) {
                *totals_ns.entry(method).or_default() += time_ns;
            }
        }
        let is_notable = |id: &MethodId| self.facts.profile.share(totals_ns[id]) >= SPREAD_SHARE;
        let mut parts: FxHashMap<MethodId, Vec<_>> = FxHashMap::default();
        for &(stack, time_ns, charge) in stacks {
            if let Some(method) = methods(stack, charge).find(is_notable) {
                parts.entry(method).or_default().push(((charge.method, charge.callee), time_ns));
            }
        }
        let order = most_first(parts.keys().map(|method| (*method, totals_ns[method])));
        order.into_iter().map(|(method, _)| (method, summed(parts[&method].clone()))).collect()
    }

    fn spread_words(&self, method: MethodId, time_ns: f64, parts: &[(Part, f64)]) -> [String; 2] {
        let (trace, profile) = (&self.facts.view.trace, &self.facts.profile);
        let name = |id: MethodId| Site::new(trace, id, 0);
        let headline = format!(
            "{} spends {} of the CPU time in {} small parts",
            name(method),
            percent(profile.share(time_ns)),
            parts.len()
        );
        let part = |&((caller, callee), time_ns): &(Part, f64)| {
            let callee = callee.map(|id| format!("{} ← ", name(id))).unwrap_or_default();
            format!("{callee}{} ({})", name(caller), percent(profile.share(time_ns)))
        };
        let largest = Vec::from_iter(parts.iter().take(3).map(part)).join(", ");
        [headline, format!("{:.0} samples. The largest: {largest}.", self.samples_in(time_ns))]
    }
}

fn some(share: f64) -> String {
    if share > 0.9995 { "all".into() } else { percent(share) }
}

/// A charge's method and callee.
type Part = (MethodId, Option<MethodId>);
