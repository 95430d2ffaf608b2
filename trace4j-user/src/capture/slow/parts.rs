//! Gathers where a call's time went, and makes the parts add up to its length.

use std::rc::Rc;

use trace4j_ebpf::work::Mark;

use crate::capture::sink::ThreadLabel;
use crate::naming::Path;
use crate::recording::Activity;

/// Time beyond this many parts is known only from the thread's totals.
const MAX_PARTS: usize = 256;

const CONSUMER_WAITS: u32 = 3;

#[derive(Clone)]
pub struct NamedHolder {
    pub thread: Rc<ThreadLabel>,
    pub path: Path,
    pub is_waker: bool,
}

#[derive(Clone)]
pub struct Part {
    pub activity: Activity,
    pub path: Path,
    pub wall_ns: u64,
    pub count: u32,
    pub holder: Option<NamedHolder>,
    pub peer: String,
}

impl Part {
    pub fn new(activity: Activity, path: Path, wall_ns: u64) -> Self {
        Self { activity, path, wall_ns, count: 1, holder: None, peer: String::new() }
    }

    /// Until the call's CPU time is shared out, its time is the periods that it stands for.
    pub fn sample(path: Path, periods: u64) -> Self {
        Self::new(Activity::Running, path, periods)
    }

    /// Whether two parts can merge. A wait with no known holder or peer matches any.
    fn is_like(&self, other: &Self) -> bool {
        let tid =
            |part: &Self| part.holder.as_ref().filter(|it| !it.is_waker).map(|it| it.thread.tid);
        self.activity == other.activity
            && self.path.as_ref().map(Rc::as_ptr) == other.path.as_ref().map(Rc::as_ptr)
            && tid(self).zip(tid(other)).is_none_or(|(own, other)| own == other)
            && (self.peer == other.peer || self.peer.is_empty() || other.peer.is_empty())
    }
}

#[derive(Clone, Default)]
pub struct Parts(Vec<Part>);

impl Parts {
    pub fn add(&mut self, part: Part) {
        let has_room = self.0.len() < MAX_PARTS;
        match self.0.iter_mut().rev().find(|known| known.is_like(&part)) {
            Some(known) => {
                known.wall_ns += part.wall_ns;
                known.count += part.count;
                if known.holder.as_ref().is_none_or(|it| it.is_waker) && part.holder.is_some() {
                    known.holder = part.holder;
                }
                if known.peer.is_empty() {
                    known.peer = part.peer;
                }
            }
            None if has_room => self.0.push(part),
            // CPU time is split among the samples, so an overflow part with no path must represent
            // this one.
            None if part.activity == Activity::Running && part.path.is_some() => {
                self.0.push(Part { path: None, ..part });
            }
            None => {}
        }
    }

    /// Whether the call keeps waiting on a queue, as a consumer loop inside a pool's task does.
    pub fn keep_taking_from_a_queue(&self) -> bool {
        self.0.iter().any(|part| part.activity == Activity::Queue && part.count >= CONSUMER_WAITS)
    }

    /// The parts of a call of `wall_ns`, which lies within the thread's totals `from` and `to`.
    pub fn adding_up_to(self, wall_ns: u64, (from, to): (Mark, Mark)) -> Vec<Part> {
        let (mut samples, mut parts): (Vec<_>, Vec<_>) =
            self.0.into_iter().partition(|part| part.activity == Activity::Running);
        let seen_ns = |is_runnable: bool| -> u64 {
            let own = parts.iter().filter(|it| (it.activity == Activity::RunQueue) == is_runnable);
            own.map(|part| part.wall_ns).sum()
        };
        let asleep_ns = to.asleep_ns.saturating_sub(from.asleep_ns);
        let runnable_ns = to.runnable_ns.saturating_sub(from.runnable_ns);
        // The kernel's totals count the time from a wake-up to a CPU as sleep.
        let unseen_runnable_ns = runnable_ns.saturating_sub(seen_ns(true));
        let unseen_asleep_ns = (asleep_ns + runnable_ns)
            .saturating_sub(seen_ns(false) + seen_ns(true) + unseen_runnable_ns);
        let waited_ns = seen_ns(false) + seen_ns(true);
        let mut rest =
            [to.cpu_ns().saturating_sub(from.cpu_ns()), unseen_runnable_ns, unseen_asleep_ns];
        // If the totals explain nothing, count the remainder as unknown rather than as CPU time.
        if rest == [0; 3] {
            rest[2] = 1;
        }
        share(wall_ns.saturating_sub(waited_ns), rest.iter_mut().collect());
        share(waited_ns.min(wall_ns), parts.iter_mut().map(|part| &mut part.wall_ns).collect());

        let unplaced = |activity, wall_ns| Part { count: 0, ..Part::new(activity, None, wall_ns) };
        if samples.is_empty() {
            samples.push(unplaced(Activity::Running, 0));
        }
        share(rest[0], samples.iter_mut().map(|sample| &mut sample.wall_ns).collect());
        parts.extend(samples);
        parts.extend([unplaced(Activity::RunQueue, rest[1]), unplaced(Activity::Unknown, rest[2])]);
        parts.retain(|part| part.wall_ns != 0);
        parts
    }
}

/// Relabels up to `throttled_ns` of the waits for a CPU as throttling. That is an upper bound,
/// since a cgroup counts its throttling once for each CPU.
pub fn attribute_throttling(parts: &mut Vec<Part>, mut throttled_ns: u64) {
    let mut told = Vec::new();
    for part in parts.iter_mut().filter(|part| part.activity == Activity::RunQueue) {
        let wall_ns = part.wall_ns.min(throttled_ns);
        (part.wall_ns, throttled_ns) = (part.wall_ns - wall_ns, throttled_ns - wall_ns);
        told.push(Part { activity: Activity::Throttled, wall_ns, ..part.clone() });
    }
    parts.extend(told);
    parts.retain(|part| part.wall_ns != 0);
}

/// Scales `values` to add up to `total`. The first gets what is left.
fn share(total: u64, mut values: Vec<&mut u64>) {
    let sum = values.iter().map(|value| u128::from(**value)).sum::<u128>().max(1);
    let mut left = total;
    for value in values.iter_mut().skip(1) {
        **value = (u128::from(**value) * u128::from(total) / sum) as u64;
        left -= **value;
    }
    if let Some(first) = values.first_mut() {
        **first = left;
    }
}

#[cfg(test)]
mod tests {
    use super::super::loop_model::tests::stack;
    use super::*;

    #[test]
    fn parts_add_up_and_samples_share_the_cpu_time() {
        let (parse, render) = (stack("A.parse").pop(), stack("A.render").pop());
        let mut parts = Parts::default();
        for (path, periods) in [(&parse, 1), (&parse, 2), (&render, 1)] {
            parts.add(Part::sample(path.clone(), periods));
        }
        parts.add(Part::new(Activity::Socket, parse.clone(), 10));
        parts.add(Part { peer: "db".into(), ..Part::new(Activity::Socket, parse, 20) });
        let totals = (Mark::default(), Mark { time_ns: 100, asleep_ns: 50, runnable_ns: 10 });
        let shown = |wall_ns| {
            let parts = parts.clone().adding_up_to(wall_ns, totals);
            assert_eq!(parts.iter().map(|part| part.wall_ns).sum::<u64>(), wall_ns);
            Vec::from_iter(
                parts.into_iter().map(|it| format!("{:?} {}{}", it.activity, it.wall_ns, it.peer)),
            )
        };
        assert_eq!(
            shown(100),
            ["Socket 30db", "Running 30", "Running 10", "RunQueue 10", "Unknown 20"]
        );
        assert_eq!(
            shown(65),
            ["Socket 30db", "Running 15", "Running 5", "RunQueue 5", "Unknown 10"]
        );
        assert_eq!(shown(25), ["Socket 25db"]);
    }
}
