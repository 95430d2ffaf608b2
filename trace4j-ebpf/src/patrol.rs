//! Looks for old pieces of work at the sampler's ticks, so that the loader need not wake to look.

use bytemuck::{Pod, Zeroable};

use crate::work::Work;

/// A round through more would hold up its CPU for longer than waking the loader does.
pub const MAX_PATROLLED_WORKS: u32 = 512;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Patrol {
    /// From this age on a piece is announced; 0 for no patrol. The loader sets this and the next.
    pub age_ns: u64,
    pub work_count: u64,
    /// No piece can be that old before this.
    pub due_ns: u64,
    pub spent_ns: u64,
}

/// One pass through all the works.
pub struct Round {
    old_before_ns: u64,
    /// Of the pieces that are not old.
    oldest_ns: u64,
    pub has_news: bool,
}

impl Patrol {
    #[inline(always)]
    pub fn begin_round(&self, now_ns: u64) -> Option<Round> {
        let old_before_ns = now_ns.saturating_sub(self.age_ns);
        (self.age_ns != 0 && now_ns >= self.due_ns).then_some(Round {
            old_before_ns,
            oldest_ns: now_ns,
            has_news: false,
        })
    }

    #[inline(always)]
    pub fn end_round(&mut self, round: &Round) {
        self.due_ns = round.oldest_ns.wrapping_add(self.age_ns);
    }
}

impl Round {
    /// Each piece is announced once. It is known by its start, which one read gives while its
    /// thread runs on another CPU.
    #[inline(always)]
    pub fn visit(&mut self, work: &mut Work) {
        let began_ns = work.brief.piece.began.time_ns;
        if work.brief.is_idle() || work.announced_ns == began_ns {
            return;
        }
        if began_ns <= self.old_before_ns {
            (work.announced_ns, self.has_news) = (began_ns, true);
        } else {
            self.oldest_ns = self.oldest_ns.min(began_ns);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_is_announced_once_at_the_first_tick_of_its_old_age() {
        let mut patrol = Patrol { age_ns: 25, ..Patrol::default() };
        let mut works = [Work::default(); 3];
        works[0].brief.piece.began.time_ns = 1;
        works[0].brief.idle_switch = 1;
        let (mut announced_ns, mut rounds) = (Vec::new(), 0);
        for now_ns in 100..300 {
            match now_ns {
                103 | 110 | 200 => works[1].brief.piece.began.time_ns = now_ns,
                118 => works[2].brief.piece.began.time_ns = now_ns,
                _ => {}
            }
            if let Some(mut round) = patrol.begin_round(now_ns) {
                works.iter_mut().for_each(|work| round.visit(work));
                patrol.end_round(&round);
                announced_ns.extend(round.has_news.then_some(now_ns));
                rounds += 1;
            }
        }
        assert_eq!(announced_ns, [135, 143, 225]);
        assert!(rounds < 15, "{rounds}");
    }
}
