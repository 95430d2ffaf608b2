//! Stands in for the kernel and the loader, between a simulated server and the real scheduler.
//!
//! Probes are charged to the budget, but do not delay the server.

use std::collections::BTreeMap;

use fastrand::Rng;
use trace4j_ebpf::records::Headway;

use super::servers::{Call, HANDLE, METHODS, RUN, RUN_NS, Server};
use crate::analysis::synthetic::{MS, START_NS, Synthetic, US};
use crate::capture::headway::{Reading, span_of};
use crate::capture::schedule::{
    Account, Jitter, Order, Outcome, Pick, Reached, Scheduler, Settings, Verdict,
};
use crate::capture::session::FLUSH_INTERVAL_NS;
use crate::recording::*;

const SAMPLE_PERIOD_NS: u64 = 10_100_000;
const SAMPLE_NS: u64 = 30 * US;
const CALL_NS: u64 = 20 * US;
const ARMING_NS: u64 = 60 * US;
const WAKING_NS: u64 = 150 * US;

/// The time, the thread, the innermost method and the thread's headway.
type Tick = (u64, u32, u64, Headway);

struct Open {
    order: Order,
    opened_ns: u64,
    in_progress: Option<Call>,
    calls: Vec<Call>,
    /// When the window stops taking calls, and whether that is because it is full.
    stops_ns: u64,
    is_full: bool,
    max_drain_ns: u64,
    charged_ns: u64,
}

impl Open {
    fn stop(&mut self, time_ns: u64) {
        if time_ns < self.stops_ns {
            (self.stops_ns, self.is_full) = (time_ns, false);
            self.calls.retain(|call| call.start_ns < time_ns);
        }
    }

    fn done_ns(&self) -> u64 {
        let last_ns = self.calls.last().map_or(0, |last| last.end_ns);
        last_ns.clamp(self.stops_ns, self.stops_ns.saturating_add(self.max_drain_ns))
    }
}

pub struct Tracer<'a> {
    server: &'a Server,
    scheduler: Scheduler,
    host: Account,
    is_named: bool,
    random: Rng,
    made: Synthetic,
    ticks: Vec<Tick>,
    windows: BTreeMap<u32, Open>,
    /// The threads that the loader has found, each with its probability of opening a window.
    found: BTreeMap<u32, f64>,
    threads_born: usize,
    sampled: BTreeMap<u32, Reading>,
    recorded_threads: BTreeMap<u32, ThreadId>,
    pub spent_ns: u64,
    /// Of that, what windows took after start-up.
    pub late_windows_ns: u64,
    /// The share of the time that the loader, the tracepoints and the agent take.
    pub upkeep: f64,
}

impl<'a> Tracer<'a> {
    pub fn new(server: &'a Server, named: &[u64], seed: u64) -> Self {
        let (budget, is_named) = (0.01, !named.is_empty());
        let settings = Settings {
            budget,
            is_named,
            length: None,
            longest: 500,
            depth: None,
            sample_period_ns: SAMPLE_PERIOD_NS,
            call_ns: CALL_NS as f64,
        };
        let (host, mut random) = (Account::new(2.0 * budget, START_NS), Rng::with_seed(seed));
        let mut scheduler = Scheduler::new(settings, host, random.u64(..), START_NS);
        scheduler.set_targets(named, START_NS);
        let named_methods = named.iter().map(|method| METHODS[*method as usize].into()).collect();
        let header =
            Header { named_methods, sample_period_ns: SAMPLE_PERIOD_NS, ..Synthetic::header() };
        Self {
            ticks: ticks(server, &mut random),
            made: Synthetic::with_header(header),
            server,
            scheduler,
            host,
            is_named,
            random,
            windows: BTreeMap::new(),
            found: BTreeMap::new(),
            threads_born: 0,
            sampled: BTreeMap::new(),
            recorded_threads: BTreeMap::new(),
            spent_ns: 0,
            late_windows_ns: 0,
            upkeep: 0.0,
        }
    }

    pub fn record(&mut self) -> Synthetic {
        let has_new_threads = self.server.threads.last().is_some_and(|last| last.born_ns != 0);
        let poll_ns = if has_new_threads { 5 * MS } else { 250 * MS };
        let (mut now_ns, mut polled_ns, mut next_tick) = (START_NS, START_NS, 0);
        let (mut drawn, mut flushed_ns) = (Vec::new(), START_NS);
        while now_ns < START_NS + RUN_NS {
            if now_ns == START_NS || now_ns >= polled_ns + poll_ns {
                self.find_threads(std::mem::replace(&mut polled_ns, now_ns), now_ns);
            }
            if now_ns >= flushed_ns + FLUSH_INTERVAL_NS {
                self.charge_upkeep(now_ns - std::mem::replace(&mut flushed_ns, now_ns), now_ns);
            }
            self.review(now_ns);
            let (orders, due_ns) = self.scheduler.due_orders(now_ns);
            orders.into_iter().for_each(|order| self.open(order, None, now_ns));
            for (tid, methods, probability) in std::mem::take::<Vec<(_, Vec<_>, _)>>(&mut drawn) {
                if let Some((order, pick)) = self.scheduler.pick(tid, &methods, probability, now_ns)
                {
                    self.open(order, Some(pick), now_ns);
                }
            }
            let waking =
                self.windows.values().filter(|it| !it.is_full || it.order.is_replaced_at_once);
            let mut wakes_ns =
                waking.map(Open::done_ns).fold(due_ns.min(polled_ns + poll_ns), u64::min);
            let jvm_probability = self.scheduler.window_probability(now_ns);
            while let Some(&(time_ns, tid, leaf, headway)) = self.ticks.get(next_tick)
                && time_ns < wakes_ns.max(now_ns) + WAKING_NS
            {
                next_tick += 1;
                let methods = vec![leaf, HANDLE, RUN];
                let probability = self.found.get(&tid).map_or(0.0, |own| own.min(jvm_probability));
                let is_free = self.windows.get(&tid).is_none_or(|it| it.done_ns() < time_ns);
                self.sample(tid, &methods, Reading { time_ns, headway });
                if is_free && self.random.f64() < probability {
                    drawn.push((tid, methods, probability));
                    wakes_ns = wakes_ns.min(time_ns);
                }
            }
            now_ns = wakes_ns.max(now_ns) + WAKING_NS;
        }
        for tid in Vec::from_iter(self.windows.keys().copied()) {
            self.close(tid, START_NS + RUN_NS);
        }
        let Reached { thread_ns, unarmed_thread_ns, samples } = self.scheduler.take_reached(now_ns);
        let mut made = std::mem::take(&mut self.made);
        let samples =
            samples.iter().map(|(it, count)| (made.method(METHODS[*it as usize]), *count));
        let samples = samples.collect();
        made.writer.push_reach(Reach { jvm: made.jvm, thread_ns, unarmed_thread_ns, samples });
        self.server.throttled(made.jvm).into_iter().for_each(|it| made.writer.push_throttled(it));
        made.push(Record::Progress(Progress { time_ns: START_NS + RUN_NS, loader_cpu_ns: 0 }));
        made
    }

    fn charge_upkeep(&mut self, passed_ns: u64, now_ns: u64) {
        self.scheduler.note_upkeep((self.upkeep * passed_ns as f64) as u64, now_ns);
        if now_ns >= START_NS + START_UP_NS {
            self.scheduler.pay_for_upkeep(now_ns);
        }
    }

    fn find_threads(&mut self, polled_ns: u64, now_ns: u64) {
        let (threads, (own_ns, _)) = (&self.server.threads, self.server.own_ns(now_ns));
        let has_ended = |tid: &u32| threads[*tid as usize].ends_ns <= own_ns;
        for tid in Vec::from_iter(self.found.keys().copied().filter(has_ended)) {
            self.close(tid, now_ns);
            self.scheduler.remove_thread(tid);
            self.found.remove(&tid);
        }
        while threads.get(self.threads_born).is_some_and(|thread| thread.born_ns <= own_ns) {
            let tid = self.threads_born as u32;
            self.threads_born += 1;
            if !has_ended(&tid) {
                self.scheduler.add_thread(tid, 0, polled_ns, now_ns);
                self.found.insert(tid, 1.0);
            }
        }
    }

    fn use_thread(&mut self, tid: u32) {
        let entry = self.recorded_threads.entry(tid);
        self.made.thread = *entry.or_insert_with(|| self.made.use_thread(&format!("worker-{tid}")));
    }

    fn sample(&mut self, tid: u32, methods: &[u64], reading: Reading) {
        let time_ns = reading.time_ns;
        self.use_thread(tid);
        let sample =
            self.made.sample(time_ns, &format!("S.run;S.handle;{}", METHODS[methods[0] as usize]));
        // The kernel reads nothing of a thread that the loader has not found.
        let reading = if self.found.contains_key(&tid) { reading } else { Reading::default() };
        let previous = self.sampled.insert(tid, reading).unwrap_or_default();
        self.made.writer.push_sample(sample, reading.context(previous));
        self.spent_ns += SAMPLE_NS;
        self.scheduler.spend(&mut self.host, tid, SAMPLE_NS, time_ns);
        self.scheduler.note_sample(tid, methods, 1, time_ns);
        self.found
            .entry(tid)
            .and_modify(|own| *own = self.scheduler.window_probability_of(tid, time_ns));
    }

    fn ticks_of(&self, tid: u32, from_ns: u64) -> impl Iterator<Item = u64> {
        let later = &self.ticks[self.ticks.partition_point(|tick| tick.0 < from_ns)..];
        later.iter().take(1000).filter(move |tick| tick.1 == tid).map(|tick| tick.0)
    }

    fn open(&mut self, order: Order, pick: Option<Pick>, opened_ns: u64) {
        let mut calls = self.server.calls_from(order.tid, order.method, opened_ns).peekable();
        let in_progress = calls.next_if(|call| call.start_ns < opened_ns);
        let calls = Vec::from_iter(calls.take(order.length as usize));
        let is_full = calls.len() == order.length as usize;
        let stops_ns = calls.last().filter(|_| is_full).map_or(u64::MAX, |last| last.start_ns + 1);
        let max_drain_ns = if self.is_named { u64::MAX } else { 60_000 * MS };
        let charged_ns = opened_ns;
        let mut open = Open {
            order,
            opened_ns,
            in_progress,
            calls,
            stops_ns,
            is_full,
            max_drain_ns,
            charged_ns,
        };
        if order.deadline_ns != 0 {
            open.stop(opened_ns + order.deadline_ns);
        }
        if let Some(Pick { idle_samples, max_samples, .. }) = pick {
            let nth_ns = |count: u32| self.ticks_of(order.tid, opened_ns).nth(count as usize - 1);
            let first_ns = open.calls.first().map_or(u64::MAX, |first| first.start_ns);
            let idle_ns = nth_ns(idle_samples).filter(|time_ns| *time_ns < first_ns);
            open.stop(
                idle_ns.or(nth_ns(max_samples).map(|it| it.max(first_ns))).unwrap_or(u64::MAX),
            );
        }
        self.windows.insert(order.tid, open);
    }

    fn review(&mut self, now_ns: u64) {
        for (tid, open) in &mut self.windows {
            let until_ns = open.stops_ns.min(now_ns).max(open.charged_ns);
            let from_ns = std::mem::replace(&mut open.charged_ns, until_ns);
            let begun = |time_ns| open.calls.partition_point(|call| call.start_ns < time_ns) as u64;
            let calls = begun(until_ns) - begun(from_ns);
            let cost_ns = calls * CALL_NS + ARMING_NS * u64::from(calls > 1 && begun(from_ns) == 0);
            self.spent_ns += cost_ns;
            self.late_windows_ns += if now_ns > START_NS + START_UP_NS { cost_ns } else { 0 };
            let progress = crate::capture::schedule::Progress {
                cost_ns,
                calls: calls as u32,
                watched_ns: until_ns - from_ns,
            };
            self.scheduler.note_progress(&mut self.host, *tid, progress, now_ns);
        }
        self.scheduler.replan(&self.host, now_ns);
        let mut over = Vec::new();
        for (tid, open) in &mut self.windows {
            let has_run = || {
                let mut requests = self.server.calls_from(*tid, HANDLE, open.opened_ns);
                requests.next().is_some_and(|request| request.start_ns < now_ns)
            };
            let is_turn = open.order.draw.planned_ns != 0 && open.order.deadline_ns == 0;
            let verdict = self.scheduler.verdict(*tid, is_turn && has_run(), now_ns);
            if verdict != Verdict::Continue {
                open.stop(now_ns);
            }
            over.extend((verdict == Verdict::Abandon || open.done_ns() <= now_ns).then_some(*tid));
        }
        over.into_iter().for_each(|tid| self.close(tid, now_ns));
    }

    fn close(&mut self, tid: u32, now_ns: u64) {
        let Some(mut open) = self.windows.remove(&tid) else { return };
        open.stop(now_ns);
        self.use_thread(tid);
        let Open { order, opened_ns, stops_ns, is_full, .. } = open;
        let template = self.made.call(METHODS[order.method as usize], opened_ns, 0);
        let timed = |call: &Call| {
            let exit = if call.end_ns <= now_ns { Exit::Return } else { Exit::Unfinished };
            let (start_ns, end_ns) = (call.start_ns, call.end_ns.min(now_ns));
            let (wall_ns, cpu_ns) = (end_ns - start_ns, call.cpu_ns.min(end_ns - start_ns));
            Invocation { start_ns, end_ns, wall_ns, cpu_ns, exit, ..template.clone() }
        };
        let invocations = Vec::from_iter(open.calls.iter().map(timed));
        let watched_ns = stops_ns - opened_ns;
        let is_early = is_full && watched_ns < order.draw.planned_ns;
        let left = |call: Call| {
            let wall_ns = call.end_ns.min(now_ns) - opened_ns;
            InProgress { wall_ns, cpu_ns: call.cpu_ns.min(wall_ns) }
        };
        let read =
            |call: &Call| (Reading { time_ns: call.start_ns, headway: call.headway }, call.cpu_ns);
        let draw = Draw {
            span: span_of(&Vec::from_iter(open.calls.iter().map(read)), 0),
            planned_ns: if is_early { order.draw.planned_ns } else { 0 },
            in_progress: Some(open.in_progress.map(left).unwrap_or_default()),
            ..order.draw
        };
        let samples = self.ticks_of(tid, opened_ns).take_while(|it| *it < now_ns).count();
        let outcome = Outcome {
            entries: invocations.len() as u32,
            saw_earlier_exit: open.in_progress.is_some_and(|call| call.end_ns < now_ns),
            is_full: is_early,
            has_slept_through: samples == 0 && invocations.is_empty(),
            calls: invocations.len() as u32,
            wall_ns: invocations.iter().map(|call| call.wall_ns).sum(),
            cost_ns: ARMING_NS + CALL_NS * invocations.len() as u64,
            thread_cpu_ns: if self.is_named { 0 } else { samples as u64 * SAMPLE_PERIOD_NS },
            watched_ns,
            lasted_ns: invocations.last().map_or(0, |last| last.end_ns - opened_ns),
            ..Outcome::default()
        };
        self.scheduler.window_closed(&order, &outcome, now_ns);
        let window = self.made.window_of(vec![template]);
        let selection = if self.is_named { window.selection } else { Selection::Sampled };
        let end = if is_full { WindowEnd::Full } else { WindowEnd::Deadline };
        let window = Window { selection, end, close_ns: stops_ns, invocations, ..window };
        self.made.writer.push_drawn(window, draw);
    }
}

/// In order of time. Each thread has a CPU of its own, and those take turns at four phases.
fn ticks(server: &Server, random: &mut Rng) -> Vec<Tick> {
    let clock = |_| {
        let mut jitter = Jitter::new(SAMPLE_PERIOD_NS, random.u64(..), START_NS);
        let (mut times_ns, mut period_ns) = (Vec::new(), SAMPLE_PERIOD_NS);
        let mut next_ns = START_NS + random.u64(..period_ns);
        for poll_ns in (START_NS..=START_NS + RUN_NS).step_by(250 * MS as usize) {
            while next_ns < poll_ns {
                let (own_ns, runs) = server.own_ns(next_ns);
                times_ns.extend(runs.then_some(own_ns));
                next_ns += period_ns;
            }
            if let Some(new_ns) = jitter.next_period_ns(poll_ns) {
                (period_ns, next_ns) = (new_ns, poll_ns + new_ns);
            }
        }
        times_ns
    };
    let clocks: [Vec<u64>; 4] = std::array::from_fn(clock);
    let mut ticks = Vec::new();
    for (tid, thread) in server.threads.iter().enumerate() {
        let mut times_ns = &clocks[tid % clocks.len()][..];
        for request in &thread.requests {
            if times_ns.first().is_some_and(|first_ns| *first_ns < request.end_ns) {
                times_ns = &times_ns[times_ns.partition_point(|it| *it < request.start_ns)..];
                let within = times_ns.iter().take_while(|it| **it < request.end_ns);
                let tick = |it: &u64| {
                    Some((
                        server.real_ns(*it),
                        tid as u32,
                        request.running_at(*it)?,
                        request.headway_at(*it),
                    ))
                };
                ticks.extend(within.filter_map(tick));
            }
        }
    }
    ticks.sort_unstable_by_key(|tick| (tick.0, tick.1));
    ticks
}
