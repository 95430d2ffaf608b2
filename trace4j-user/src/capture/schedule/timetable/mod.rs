//! Draws the times at which threads are watched, without regard to what they are doing then.
//!
//! While the budget allows it, named methods are watched on every thread all the time: a census.
//! Otherwise each pool of threads gets slices of time, as the hottest methods do where none is
//! named.

mod orders;

use std::mem::take;

use fastrand::Rng;
use rustc_hash::{FxHashMap, FxHashSet};

use super::budget::{Account, Accounts, GRACE_NS, LOADER_NS_PER_WINDOW};
use super::picker::frame_weight;
use super::pool::{EvenPoints, Pool};
use super::{Order, Outcome, Progress, Settings};
use crate::recording::{Draw, Trigger};

/// A window that a sample opened is kept for this long on a thread that sleeps.
const MAX_PICKED_AGE_NS: u64 = 2_000_000_000;

const RETRY_NS: u64 = 500_000_000;

const BETWEEN_BATCHES_NS: u64 = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The method cannot be watched as it runs now.
    NoPlan,
    /// This thread cannot be armed, but others may be.
    ThreadRefused,
    /// Descriptors or windows have run out.
    NoRoom,
}

/// [`crate::recording::Reach`], by the scheduler's numbers.
#[derive(Default)]
pub struct Reached {
    pub thread_ns: u64,
    pub unarmed_thread_ns: u64,
    pub samples: FxHashMap<u64, u32>,
}

/// The scheduler's state for one thread.
struct Lane {
    pool: u64,
    account: Account,
    window: Option<Turn>,
    /// A slice that has begun while its last window is still to close.
    waiting_slice: Option<Slice>,
    /// In a census, earlier windows account for the time up to this, and no window opens before it.
    covered_until_ns: u64,
    retry_ns: u64,
    is_unarmed: bool,
    /// The thread's next window is not charged to the loader's account. That holds for its first,
    /// since most threads never call a target.
    is_paid_for: bool,
    /// When the thread was last seen in a target, and when its window last cost something.
    called_ns: Option<u64>,
    spent_ns: u64,
    methods: EvenPoints,
}

#[derive(Clone, Copy)]
struct Turn {
    order: Order,
    ordered_ns: u64,
}

#[derive(Clone, Copy)]
struct Slice {
    method: u64,
    method_probability: f64,
    time_probability: f64,
    length: u32,
    from_ns: u64,
    until_ns: u64,
    /// The thread's open window is already on this method, so no call is missed while the slice
    /// waits.
    misses_nothing: bool,
}

pub(super) struct Timetable {
    settings: Settings,
    lanes: FxHashMap<u32, Lane>,
    pools: FxHashMap<u64, Pool>,
    /// What divides the budget among pools: with `--method` the weights of the active ones, and
    /// otherwise their samples.
    active_weight: f64,
    heat: f32,
    /// Some pool that calls a named method cannot afford a census.
    slices_calls: bool,
    targets: Vec<u64>,
    pub callees: Vec<u64>,
    target_set: FxHashSet<u64>,
    targets_changed_ns: u64,
    /// Until then, threads that are not promising get no window.
    no_room_until_ns: u64,
    pub missing_threads: usize,
    unarmed_threads: usize,
    reached: Reached,
    reached_until_ns: u64,
}

impl Timetable {
    pub fn new(settings: Settings, now_ns: u64) -> Self {
        Self {
            settings,
            lanes: FxHashMap::default(),
            pools: FxHashMap::default(),
            active_weight: 0.0,
            slices_calls: false,
            heat: 0.0,
            targets: Vec::new(),
            callees: Vec::new(),
            target_set: FxHashSet::default(),
            targets_changed_ns: now_ns,
            no_room_until_ns: 0,
            missing_threads: 0,
            unarmed_threads: 0,
            reached: Reached::default(),
            reached_until_ns: now_ns,
        }
    }

    pub fn add_thread(&mut self, tid: u32, pool: u64, began_ns: u64, random: &mut Rng) {
        let lane = Lane {
            pool,
            account: Account::new(self.settings.budget, began_ns).with_savings(),
            window: None,
            waiting_slice: None,
            covered_until_ns: began_ns,
            retry_ns: 0,
            is_unarmed: false,
            is_paid_for: true,
            called_ns: None,
            spent_ns: 0,
            methods: EvenPoints::for_methods(random),
        };
        self.remove_thread(tid);
        self.lanes.insert(tid, lane);
        self.pools.entry(pool).or_insert_with(|| Pool::new(random)).tids.push(tid);
    }

    pub fn move_thread(&mut self, tid: u32, pool: u64, random: &mut Rng) {
        if self.lanes.get(&tid).is_some_and(|lane| lane.pool != pool)
            && let Some(lane) = self.take_lane(tid)
        {
            self.lanes.insert(tid, Lane { pool, ..lane });
            self.pools.entry(pool).or_insert_with(|| Pool::new(random)).tids.push(tid);
        }
    }

    fn take_lane(&mut self, tid: u32) -> Option<Lane> {
        let lane = self.lanes.remove(&tid)?;
        let tids = &mut self.pools.get_mut(&lane.pool)?.tids;
        tids.retain(|other| *other != tid);
        if tids.is_empty() {
            self.pools.remove(&lane.pool);
        }
        Some(lane)
    }

    pub fn remove_thread(&mut self, tid: u32) {
        self.take_lane(tid);
    }

    pub fn set_targets(&mut self, methods: &[u64], now_ns: u64) {
        if self.targets == methods {
            return;
        }
        if self.targets.is_empty() {
            self.lanes.values_mut().for_each(|lane| lane.covered_until_ns = now_ns);
        }
        (self.targets, self.targets_changed_ns) = (methods.into(), now_ns);
        self.target_set = methods.iter().copied().collect();
    }

    pub fn account_of(&mut self, tid: u32) -> Option<&mut Account> {
        self.lanes.get_mut(&tid).map(|lane| &mut lane.account)
    }

    pub fn is_free(&self, tid: u32) -> bool {
        self.lanes.get(&tid).is_some_and(|it| it.window.is_none() && it.waiting_slice.is_none())
    }

    pub fn is_in_census(&self, tid: u32, now_ns: u64) -> bool {
        self.lanes.get(&tid).is_some_and(|lane| self.pools[&lane.pool].is_census(now_ns))
    }

    pub fn occupy(&mut self, order: &Order, now_ns: u64) {
        if let Some(lane) = self.lanes.get_mut(&order.tid) {
            lane.window = Some(Turn { order: *order, ordered_ns: now_ns });
        }
    }

    fn lane_and_pool(&mut self, tid: u32) -> Option<(&mut Lane, &mut Pool)> {
        let lane = self.lanes.get_mut(&tid)?;
        let pool = self.pools.get_mut(&lane.pool)?;
        Some((lane, pool))
    }

    pub fn note_sample(
        &mut self,
        tid: u32,
        methods: &[u64],
        periods: u32,
        is_countable: impl Fn(u64) -> bool,
        time_ns: u64,
    ) -> Option<()> {
        let lane = self.lanes.get_mut(&tid)?;
        let pool = self.pools.get_mut(&lane.pool)?;
        for (index, method) in methods.iter().copied().enumerate() {
            let is_target = self.target_set.contains(&method);
            if is_target {
                lane.called_ns = Some(time_ns);
                pool.note_call_of_target(method, time_ns);
            } else if pool.tids.len() > 1 && is_countable(method) {
                pool.note_countable_sample(method, frame_weight(index, methods.len()), time_ns);
            }
            if is_target && !lane.is_unarmed || pool.counted.contains(&method) {
                *self.reached.samples.entry(method).or_default() += periods;
            }
        }
        Some(())
    }

    pub fn note_progress(&mut self, tid: u32, new: Progress, now_ns: u64) -> Option<()> {
        let is_named = self.settings.is_named;
        let (lane, pool) = self.lane_and_pool(tid)?;
        if new.cost_ns != 0 {
            lane.spent_ns = now_ns;
        }
        let Turn { order, .. } =
            lane.window.filter(|it| it.order.draw.trigger == Trigger::Timer)?;
        pool.note_progress(new, now_ns);
        if is_named && new.cost_ns != 0 {
            pool.note_activity(now_ns);
        }
        if is_named && new.calls != 0 {
            lane.called_ns = Some(now_ns);
            pool.note_call_of_target(order.method, now_ns);
        }
        Some(())
    }

    /// How long the debt of the thread or its JVM would take to repay; 0 unless the window has just
    /// cost something.
    pub fn debt_of_window_ns(&self, tid: u32, accounts: &Accounts, now_ns: u64) -> f64 {
        let lane = self.lanes.get(&tid).filter(|lane| lane.spent_ns == now_ns);
        lane.map_or(0.0, |it| -accounts.jvm.savings_ns(now_ns).min(it.account.savings_ns(now_ns)))
    }

    /// When a turn ends must not depend on which method has it, or the probabilities would not
    /// hold.
    pub fn turn_is_over(
        &mut self,
        tid: u32,
        has_run: bool,
        accounts: &mut Accounts,
        now_ns: u64,
    ) -> bool {
        let Some(Lane { window: Some(Turn { order, ordered_ns, .. }), pool, is_paid_for, .. }) =
            self.lanes.get_mut(&tid)
        else {
            return false;
        };
        let age_ns = now_ns - *ordered_ns;
        if order.draw.trigger == Trigger::Sample {
            return age_ns > MAX_PICKED_AGE_NS;
        }
        if order.deadline_ns != 0 {
            return false;
        }
        let is_stale = *ordered_ns < self.targets_changed_ns
            && (has_run || order.draw.planned_ns == 0 || !self.target_set.contains(&order.method));
        // A thread that has not run loses nothing by keeping its method.
        let can_move = has_run && accounts.savings_ns(now_ns) > -GRACE_NS;
        let has_had_turn = order.draw.planned_ns != 0 && age_ns >= order.draw.planned_ns;
        // The next window is paid for at once, or all threads would stop and then have to wait.
        if has_had_turn && can_move && !std::mem::replace(is_paid_for, true) {
            accounts.loader.spend(LOADER_NS_PER_WINDOW, now_ns);
        }
        is_stale || *is_paid_for || !self.pools[pool].is_census(now_ns)
    }

    pub fn window_closed(&mut self, order: &Order, outcome: &Outcome, now_ns: u64) -> Option<()> {
        let (is_named, has_sole_target) = (self.settings.is_named, self.targets.len() == 1);
        let (lane, pool) = self.lane_and_pool(order.tid)?;
        let Turn { ordered_ns, .. } = lane.window.take()?;
        let Draw { trigger, planned_ns, .. } = order.draw;
        if trigger == Trigger::Sample {
            return Some(());
        }
        if is_named && outcome.entries == 0 {
            pool.note_empty_turn(order.method, now_ns);
        }
        // A full window represents the remainder of its planned time too.
        let covered_ns = outcome.watched_ns.max(if outcome.is_full { planned_ns } else { 0 });
        // With a single target, no call is missed while the window waits for its last one to end.
        let lasted_ns = if has_sole_target || planned_ns == 0 { outcome.lasted_ns } else { 0 };
        lane.covered_until_ns = lane.covered_until_ns.max(ordered_ns + covered_ns.max(lasted_ns));
        if order.deadline_ns != 0 {
            pool.note_unreached(
                order.method,
                planned_ns.saturating_sub(covered_ns),
                order.draw.probability.into(),
            );
        }
        Some(())
    }

    pub fn could_not_open(&mut self, order: &Order, failure: Failure, now_ns: u64) -> Option<()> {
        if failure == Failure::NoRoom {
            self.no_room_until_ns = now_ns + RETRY_NS;
        }
        let is_named = self.settings.is_named;
        let (lane, pool) = self.lane_and_pool(order.tid)?;
        lane.window.take()?;
        if order.deadline_ns != 0 {
            pool.note_unreached(order.method, order.deadline_ns, order.draw.probability.into());
            pool.note_unreached(order.method, order.draw.unreached_ns, 1.0);
        }
        match failure {
            Failure::NoPlan if is_named => pool.note_empty_turn(order.method, now_ns),
            Failure::NoPlan => pool.forget_method(order.method),
            _ => lane.is_unarmed = order.deadline_ns == 0,
        }
        let pause_ns = if failure == Failure::NoPlan { BETWEEN_BATCHES_NS } else { RETRY_NS };
        lane.retry_ns = now_ns + pause_ns;
        Some(())
    }

    pub fn take_reached(&mut self, now_ns: u64) -> Reached {
        self.count_thread_time(now_ns);
        // Count the time that these threads have gone unwatched now, since no later window may
        // record it.
        for lane in self.lanes.values_mut().filter(|lane| lane.window.is_none()) {
            if !self.targets.is_empty()
                && self.pools[&lane.pool].is_census(now_ns)
                && !lane.is_unarmed
            {
                let waited_ns = now_ns.saturating_sub(lane.covered_until_ns);
                lane.covered_until_ns += waited_ns;
                self.reached.unarmed_thread_ns += waited_ns;
            }
        }
        take(&mut self.reached)
    }

    fn count_thread_time(&mut self, now_ns: u64) {
        let passed_ns = now_ns.saturating_sub(self.reached_until_ns);
        self.reached_until_ns += passed_ns;
        self.reached.thread_ns += passed_ns * (self.lanes.len() + self.missing_threads) as u64;
        self.reached.unarmed_thread_ns +=
            passed_ns * (self.unarmed_threads + self.missing_threads) as u64;
    }
}
