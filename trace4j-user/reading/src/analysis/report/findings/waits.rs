//! Findings on time in which threads did not run.

use super::{Finder, FindingKind, MIN_SHARE};
use crate::analysis::paths::{chain, java_frames};
use crate::analysis::profile::{ratio, summed};
use crate::analysis::report::{MIN_CALLS, MethodRow};
use crate::analysis::waiting::{blocked_sites, is_idle};
use crate::recording::{MethodId, Owner, StackId, Throttled};
use crate::text::{duration, percent};

const MIN_THROTTLED_SHARE: f64 = 0.05;

impl Finder<'_> {
    /// Each blocked wait is laid to the innermost timed method that it happened in. The JDK's own
    /// do not count: that `Thread.sleep` waits tells nothing.
    pub(super) fn waiting(&mut self, rows: &[MethodRow]) {
        let (view, calls) = (self.facts.view, &self.facts.calls);
        let blocked = view.waits().filter(|wait| !wait.preempted);
        let stacks = summed(blocked.map(|wait| (wait.stack, wait.duration_ns as f64)));
        let is_timed = |id: &MethodId| calls.get(id).is_some_and(|calls| calls.all.timed.count > 0);
        let owner = |stack: StackId| {
            let methods = || java_frames(&view.trace, stack).map(|at| at.method).filter(is_timed);
            let is_outside_jdk = |id: &MethodId| view.trace.class_owner(*id) != Owner::Jdk;
            let unnamed =
                || methods().find(is_outside_jdk).filter(|_| !is_idle(&view.trace, stack));
            methods().find(|id| self.facts.named.contains(id)).or_else(unnamed)
        };
        let owned: Vec<_> = stacks.iter().map(|&(stack, ns)| (owner(stack), stack, ns)).collect();
        for row in rows.iter().filter(|row| is_timed(&row.id)) {
            let all = &calls[&row.id].all;
            // Where the mean is not known, the weights of a few slow calls would decide the figures.
            let is_known = self.facts.metric.is_known(row.figures.calls.bounds.mean);
            let (off_cpu_ns, wall_ns) = match is_known {
                true => (all.off_cpu_ns(), all.wall_ns),
                false => (all.unweighted_off_cpu_ns, all.unweighted_wall_ns),
            };
            let (off_share, timed) = (ratio(off_cpu_ns, wall_ns), all.timed.count);
            let importance = ratio(off_cpu_ns, self.whole.max(wall_ns));
            let is_steady = timed >= MIN_CALLS && importance >= MIN_SHARE;
            if off_share < 0.25 || !(is_steady || row.coverage.is_some()) {
                continue;
            }
            let own = owned.iter().filter(|(owner, ..)| *owner == Some(row.id));
            if own.map(|(.., time_ns)| time_ns).sum::<f64>() < 0.25 * all.unweighted_off_cpu_ns {
                continue;
            }
            // The shares are of all its waits, also those that are laid to a callee.
            let is_inside = |(stack, _): &(StackId, f64)| {
                java_frames(&view.trace, *stack).any(|at| at.method == row.id)
            };
            let places =
                blocked_sites(&view.trace, row.id, stacks.iter().copied().filter(is_inside));
            let blocked_ns: f64 = places.iter().map(|(_, time_ns)| time_ns).sum();
            let place = |(sites, time_ns): &(Vec<_>, f64)| {
                format!("{} at {}", percent(time_ns / blocked_ns), chain(sites))
            };
            let (method, share) = (&row.method, percent(off_share));
            let [headline, amounts] = match is_known {
                true => [
                    format!("{method} waits for {share} of its time"),
                    format!(
                        "{} off the CPU in a mean call of {} ({timed} timed).",
                        duration(off_cpu_ns / all.timed.weight),
                        duration(wall_ns / all.timed.weight)
                    ),
                ],
                false => [
                    format!("{method} waited for {share} of the time of its timed calls"),
                    format!(
                        "{} off the CPU, out of {} ({timed} timed). That is too little to tell \
                         about its other calls.",
                        duration(off_cpu_ns),
                        duration(wall_ns)
                    ),
                ],
            };
            let places = places.iter().take(2).map(place).collect::<Vec<_>>().join("; ");
            let evidence = format!("{amounts} Blocked {places}.");
            self.add(FindingKind::Waiting, Some(row), importance, [headline, evidence]);
        }
    }

    /// Returns whether any JVM was.
    fn throttled(&mut self) -> bool {
        let (view, mut is_any) = (self.facts.view, false);
        for (id, _) in view.jvms() {
            let Throttled { periods, throttled_periods: throttled, throttled_ns, .. } =
                view.throttled(id);
            let share = ratio(throttled as f64, periods as f64);
            if share >= MIN_THROTTLED_SHARE {
                let (pid, throttled_ns) = (view.trace.jvm(id).pid, throttled_ns as f64);
                let headline = format!(
                    "JVM {pid} is throttled by its cgroup's CPU quota in {} of the periods",
                    percent(share)
                );
                let evidence = format!(
                    "It ran out in {throttled} of {periods}, and was held back for {} summed over \
                     the CPUs. Any call may then wait: raise the container's CPU limit.",
                    duration(throttled_ns)
                );
                let importance = ratio(throttled_ns, view.duration_ns() as f64).min(share);
                self.add(FindingKind::Preempted, None, importance, [headline, evidence]);
                is_any = true;
            }
        }
        is_any
    }

    pub(super) fn preempted(&mut self) {
        if self.throttled() {
            return;
        }
        let calls = || self.facts.calls.values();
        let lost_ns: f64 = calls().map(|calls| calls.unweighted_preempted_ns).sum();
        let share = ratio(lost_ns, calls().map(|calls| calls.all.unweighted_wall_ns).sum());
        let times = self.facts.view.waits().filter(|wait| wait.preempted).count();
        if share >= 0.1 && times >= 3 {
            let headline =
                format!("Timed calls waited for a CPU for {} of their time", percent(share));
            let evidence = format!(
                "They were preempted {times} times: the host or the container is short of CPU. That \
                 hides how they vary by themselves, which --metric cpu shows."
            );
            // It is the host's doing, so what the code does comes first.
            self.add(FindingKind::Preempted, None, share / 10.0, [headline, evidence]);
        }
    }

    pub(super) fn gc_pauses(&mut self) {
        let view = self.facts.view;
        let pauses = || view.gc_pauses().map(|pause| (pause.jvm, pause.duration_ns as f64));
        let Some(&(jvm, paused_ns)) = summed(pauses()).first() else { return };
        let share = ratio(paused_ns, view.duration_ns() as f64).min(1.0);
        if share >= 0.05 {
            let own = || pauses().filter(|pause| pause.0 == jvm).map(|pause| pause.1);
            let pid = view.trace.jvm(jvm).pid;
            let headline = format!("GC pauses stop JVM {pid} for {} of the run", percent(share));
            let evidence = format!(
                "{} pauses, {} in all, the longest {}. --metric alloc shows what allocates.",
                own().count(),
                duration(paused_ns),
                duration(own().fold(0.0, f64::max))
            );
            self.add(FindingKind::GcPauses, None, share, [headline, evidence]);
        }
    }
}
