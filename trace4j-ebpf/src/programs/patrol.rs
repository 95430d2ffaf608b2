//! A round of the [`Patrol`](trace4j_ebpf::patrol::Patrol).

use trace4j_ebpf::machine::Machine;
use trace4j_ebpf::patrol::MAX_PATROLLED_WORKS;
use trace4j_ebpf::records::{Head, RecordKind};

use crate::kernel::{self, Current};
use crate::maps::{self, Wake};

/// Two CPUs may make a round at once, which at worst wakes the loader twice.
#[inline(never)]
pub fn go_if_due() {
    let Some(patrol) = maps::patrol().filter(|patrol| patrol.age_ns != 0) else { return };
    let time_ns = kernel::now_ns();
    let Some(mut round) = patrol.begin_round(time_ns) else { return };
    Current.repeat(MAX_PATROLLED_WORKS.min(patrol.work_count as u32), |index| {
        maps::work_at(index).map(|work| round.visit(work)).is_some()
    });
    patrol.end_round(&round);
    if round.has_news {
        maps::send(&Head { kind: RecordKind::OLD_PIECE, time_ns, ..Head::default() }, Wake::Now);
    }
    patrol.spent_ns = patrol.spent_ns.wrapping_add(kernel::now_ns().wrapping_sub(time_ns));
}
