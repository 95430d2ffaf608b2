//! Chooses between a census and slices for each pool, and orders the windows that are due.

use fastrand::Rng;

use super::{BETWEEN_BATCHES_NS, Lane, Slice, Timetable, Turn};
use crate::capture::schedule::Order;
use crate::capture::schedule::budget::{Accounts, GRACE_NS, LOADER_NS_PER_WINDOW};
use crate::capture::schedule::pool::{Allowance, Cycle, Phase, Pool};
use crate::recording::{Draw, Trigger};

/// A call may be missed whenever a window is replaced, so those of a census are long.
const CENSUS_LENGTHS: (f64, f64) = (32.0, 256.0);

/// A window that sees exits at a slot may take five traps for each call of its length, which is
/// twice the usual. Its kind is chosen after its length, so the savings must cover that.
const DEAREST_CALL_FACTOR: f64 = 2.0;

/// The mean turn of a named method when there are several.
const TURN_NS: u64 = 100_000_000;

/// With no savings, slices are planned to spend this share of the earnings. The share grows by a
/// factor of e for each `SAVINGS_SCALE_NS` saved, so slices settle at whatever the samples leave.
const SLICES_SHARE: f64 = 0.4;
const SAVINGS_SCALE_NS: f64 = 0.25e9;

/// Without `--method`, slices take at most this share of the budget and of each thread's time. The
/// remainder is for the windows that samples open.
const UNNAMED_SHARE: f64 = 0.8;
const UNNAMED_MOST_WATCHED: f64 = 0.3;

/// A pool gets a slice at least whenever the budget has earned this: every 4 s by default.
const LONGEST_WAIT_EARNINGS_NS: f64 = 40e6;

/// While a pool that calls a named method is down to slices, one that does not gets this part of
/// a portion.
const SILENT_POOL_WEIGHT: f64 = 0.125;

/// So that arming thousands of threads does not hold up the ring.
const MAX_ORDERS_AT_ONCE: usize = 128;
const PROMISING_NS: u64 = 10_000_000_000;

impl Lane {
    fn is_promising(&self, now_ns: u64) -> bool {
        self.called_ns.is_some_and(|called_ns| now_ns < called_ns + PROMISING_NS)
    }

    fn begin(&mut self, order: Order, now_ns: u64) -> Order {
        self.window = Some(Turn { order, ordered_ns: now_ns });
        (self.is_paid_for, self.is_unarmed) = (false, false);
        order
    }
}

impl Timetable {
    fn weight_of(&self, pool: &Pool, now_ns: u64) -> f64 {
        if self.slices_calls && !pool.has_called(PROMISING_NS, now_ns) {
            SILENT_POOL_WEIGHT
        } else {
            1.0
        }
    }

    /// The share of the time that a pool may spend, and its savings.
    fn budget_of(&self, pool: &Pool, accounts: &Accounts, now_ns: u64) -> (f64, f64) {
        let portion = match self.settings.is_named {
            true => self.weight_of(pool, now_ns) / self.active_weight.max(1.0),
            false => UNNAMED_SHARE * f64::from(pool.heat / self.heat.max(pool.heat)),
        };
        let own = pool.tids.iter().map(|tid| self.lanes[tid].account);
        let earned = accounts.windows_part * accounts.jvm.share();
        let share = (portion * earned).min(own.clone().map(|it| it.share()).sum());
        (share, own.map(|it| it.savings_ns(now_ns)).fold(accounts.savings_ns(now_ns), f64::min))
    }

    /// A census goes on until it is in debt, so that a burst that savings can pay for is seen
    /// whole.
    pub fn replan(&mut self, accounts: &Accounts, random: &mut Rng, now_ns: u64) {
        self.count_thread_time(now_ns);
        let is_active = |pool: &&Pool| pool.is_active(now_ns) || !pool.is_census(now_ns);
        self.slices_calls = self
            .pools
            .values()
            .any(|it| it.has_called(PROMISING_NS, now_ns) && !it.is_census(now_ns));
        self.active_weight =
            self.pools.values().filter(is_active).map(|pool| self.weight_of(pool, now_ns)).sum();
        self.heat = self.pools.values().map(|pool| pool.heat).sum();
        let wants_slices = |pool: &Pool| {
            let (share, savings_ns) = self.budget_of(pool, accounts, now_ns);
            let affordable = share * (savings_ns / SAVINGS_SCALE_NS).exp();
            !self.settings.is_named || savings_ns < -GRACE_NS && pool.census_share() > affordable
        };
        let changing = self.pools.iter().filter(|(_, pool)| {
            pool.is_census(now_ns) && pool.is_active(now_ns) && wants_slices(pool)
        });
        for key in Vec::from_iter(changing.map(|(key, _)| *key)) {
            self.plan_from(key, now_ns, accounts, random, now_ns);
        }
    }

    /// Chooses between a census and slices for a pool, from `from_ns` on.
    fn plan_from(
        &mut self,
        key: u64,
        from_ns: u64,
        accounts: &Accounts,
        random: &mut Rng,
        now_ns: u64,
    ) -> Option<()> {
        let is_named = self.settings.is_named;
        if !is_named {
            self.pools.get_mut(&key)?.choose_counted_methods(now_ns);
        }
        let (share, savings_ns) = self.budget_of(self.pools.get(&key)?, accounts, now_ns);
        let growth = (savings_ns / SAVINGS_SCALE_NS).exp();
        let pool = self.pools.get_mut(&key)?;
        let needs_slices = match is_named {
            true => pool.census_share() > share * growth.min(1.0),
            false => !pool.counted.is_empty(),
        };
        if needs_slices {
            // One long cycle would leave one window to represent all its time, so debts are repaid
            // slowly.
            let rate_factor =
                if savings_ns < 0.0 { 1.0 / (1.0 - savings_ns / SAVINGS_SCALE_NS) } else { growth };
            let allowance = Allowance {
                share: share * (SLICES_SHARE * rate_factor).min(1.5),
                longest_wait_ns: LONGEST_WAIT_EARNINGS_NS / self.settings.budget,
                window_calls: self.settings.usual_length(),
                most_window_calls: self.settings.length.unwrap_or(self.settings.longest),
                most_watched: if is_named { 1.0 } else { UNNAMED_MOST_WATCHED },
            };
            pool.plan_cycle(from_ns, &allowance, random);
        } else {
            pool.phase = Phase::Census { from_ns };
            for tid in &pool.tids {
                self.lanes.get_mut(tid)?.covered_until_ns = from_ns;
            }
        }
        Some(())
    }

    pub fn due_orders(
        &mut self,
        accounts: &mut Accounts,
        random: &mut Rng,
        now_ns: u64,
    ) -> (Vec<Order>, u64) {
        let cycle_of = |(key, pool): (&u64, &Pool)| match pool.phase {
            Phase::Slices(cycle) => Some((*key, cycle)),
            Phase::Census { .. } => None,
        };
        let due = self.pools.iter().filter_map(cycle_of).filter(|(_, it)| it.slice_at_ns <= now_ns);
        for (key, cycle) in Vec::from_iter(due) {
            self.draw_slice(key, &cycle, random, now_ns);
            // The loader may be late, and then the cycle ends as much later.
            let ends_ns = cycle.ends_ns.max(now_ns + cycle.slice_ns);
            self.plan_from(key, ends_ns, accounts, random, now_ns);
        }
        let mut orders = self.slice_orders(now_ns);
        accounts.loader.spend(orders.len() as f64 * LOADER_NS_PER_WINDOW, now_ns);
        let census_ns = self.add_census_orders(&mut orders, accounts, random, now_ns);
        self.unarmed_threads = self.lanes.values().filter(|lane| lane.is_unarmed).count();
        let next_ns = self.pools.values().map(|pool| match pool.phase {
            Phase::Slices(cycle) => cycle.slice_at_ns,
            Phase::Census { from_ns } if from_ns > now_ns => from_ns,
            Phase::Census { .. } => u64::MAX,
        });
        (orders, next_ns.fold(census_ns, u64::min))
    }

    fn draw_slice(&mut self, key: u64, cycle: &Cycle, random: &mut Rng, now_ns: u64) -> Option<()> {
        let pool = self.pools.get_mut(&key)?;
        let late_ns = (now_ns + cycle.slice_ns).saturating_sub(cycle.ends_ns);
        pool.undrawn_ns += late_ns as f64 * pool.tids.len() as f64;
        let (tids, time_probability) = pool.draw_threads(cycle);
        for tid in tids {
            let time_ns = cycle.slice_ns as f64 / time_probability;
            let (method, method_probability) =
                pool.draw_for_slice((&self.targets, &self.callees), time_ns, random)?;
            let lane = self.lanes.get_mut(&tid)?;
            let is_own = |turn: Turn| {
                turn.order.method == method && turn.order.draw.trigger == Trigger::Timer
            };
            let slice = Slice {
                method,
                method_probability,
                time_probability,
                length: cycle.length,
                from_ns: now_ns,
                until_ns: now_ns + cycle.slice_ns,
                misses_nothing: lane.window.is_some_and(is_own),
            };
            if let Some(missed) = lane.waiting_slice.replace(slice) {
                missed.note_unreached(pool, now_ns);
            }
        }
        Some(())
    }

    fn slice_orders(&mut self, now_ns: u64) -> Vec<Order> {
        let mut orders = Vec::new();
        for (tid, lane) in &mut self.lanes {
            let is_free = lane.window.is_none();
            let Some(slice) = lane.waiting_slice.take_if(|it| is_free || it.until_ns <= now_ns)
            else {
                continue;
            };
            let Some(pool) = self.pools.get_mut(&lane.pool) else { continue };
            slice.note_unreached(pool, now_ns);
            let planned_ns = slice.until_ns.saturating_sub(now_ns);
            if planned_ns == 0 {
                continue;
            }
            let unreached_ns = pool.take_unreached_ns(slice.method, slice.method_probability);
            let order = Order {
                tid: *tid,
                method: slice.method,
                length: slice.length,
                draw: Draw {
                    planned_ns,
                    unreached_ns,
                    ..Draw::new(Trigger::Timer, slice.time_probability, slice.method_probability)
                },
                deadline_ns: planned_ns,
                is_replaced_at_once: false,
                is_promising: true,
            };
            orders.push(lane.begin(order, now_ns));
        }
        orders
    }

    /// Returns when more will be due.
    fn add_census_orders(
        &mut self,
        orders: &mut Vec<Order>,
        accounts: &mut Accounts,
        random: &mut Rng,
        now_ns: u64,
    ) -> u64 {
        let mut due_ns = u64::MAX;
        if self.targets.is_empty() {
            return due_ns;
        }
        let in_census = self.lanes.iter_mut().filter(|(_, lane)| {
            lane.waiting_slice.is_none() && self.pools[&lane.pool].is_census(now_ns)
        });
        let (mut free, mut promising) = (Vec::new(), 0);
        for (tid, lane) in in_census {
            promising += u32::from(lane.is_promising(now_ns));
            match lane.window {
                None => free.push((*tid, lane)),
                Some(Turn { order, ordered_ns, .. }) if order.draw.planned_ns != 0 => {
                    let ends_ns = ordered_ns + order.draw.planned_ns;
                    let is_awaited = ends_ns > now_ns && lane.is_promising(now_ns);
                    due_ns = due_ns.min(if is_awaited { ends_ns } else { u64::MAX });
                }
                Some(_) => {}
            }
        }
        free.sort_unstable_by_key(|(_, lane)| (!lane.is_promising(now_ns), lane.covered_until_ns));
        let saved_ns = accounts.jvm.balance_ns(now_ns).min(accounts.host.balance_ns(now_ns));
        let dearest_call_ns = DEAREST_CALL_FACTOR * self.settings.call_ns;
        let calls = saved_ns / f64::from(promising.max(1)) / dearest_call_ns;
        let affordable =
            (calls.clamp(CENSUS_LENGTHS.0, CENSUS_LENGTHS.1) as u32).min(self.settings.longest);
        for (tid, lane) in free {
            let is_promising = lane.is_promising(now_ns);
            let no_room_until_ns = if is_promising { 0 } else { self.no_room_until_ns };
            lane.is_unarmed |= now_ns < no_room_until_ns;
            if lane.is_unarmed {
                lane.covered_until_ns = now_ns;
            }
            let savings_ns = match lane.is_paid_for {
                false => accounts.savings_ns(now_ns).min(lane.account.savings_ns(now_ns)),
                true => accounts.thread_savings_ns(now_ns),
            };
            let repaid_ns = if savings_ns < -GRACE_NS { now_ns + (-savings_ns) as u64 } else { 0 };
            let batch_ns =
                if orders.len() < MAX_ORDERS_AT_ONCE { 0 } else { now_ns + BETWEEN_BATCHES_NS };
            let waits =
                [lane.covered_until_ns, lane.retry_ns, no_room_until_ns, repaid_ns, batch_ns];
            let ready_ns = waits.into_iter().fold(0, u64::max);
            if ready_ns > now_ns {
                due_ns = due_ns.min(ready_ns);
                continue;
            }
            let target = self.pools[&lane.pool]
                .draw_target((&self.targets, &self.callees), lane.methods.next());
            let Some((method, probability)) = target else { continue };
            // The length of a turn varies, so that it cannot fall into step with the program.
            let turn_ns = random.u64(TURN_NS * 3 / 4..TURN_NS * 5 / 4);
            let planned_ns = if self.targets.len() > 1 { turn_ns } else { 0 };
            let unreached_ns = ((now_ns - lane.covered_until_ns) as f64 / probability) as u64;
            if !lane.is_paid_for {
                accounts.loader.spend(LOADER_NS_PER_WINDOW, now_ns);
            }
            if planned_ns != 0 && is_promising {
                due_ns = due_ns.min(now_ns + planned_ns);
            }
            let order = Order {
                tid,
                method,
                length: self.settings.length.unwrap_or(affordable),
                draw: Draw {
                    planned_ns,
                    unreached_ns,
                    ..Draw::new(Trigger::Timer, 1.0, probability)
                },
                deadline_ns: 0,
                is_replaced_at_once: planned_ns == 0,
                is_promising,
            };
            orders.push(lane.begin(order, now_ns));
        }
        due_ns
    }
}

impl Slice {
    /// Records that the slice has gone unwatched from its start until now.
    fn note_unreached(&self, pool: &mut Pool, now_ns: u64) {
        if !self.misses_nothing {
            let lost_ns = self.until_ns.min(now_ns) - self.from_ns;
            pool.note_unreached(
                self.method,
                lost_ns,
                self.time_probability * self.method_probability,
            );
        }
    }
}
