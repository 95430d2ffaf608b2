//! Simulated servers. Each request is a call of `handle`, which calls `parse`, `query` and
//! `render`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fastrand::Rng;
use trace4j_ebpf::records::Headway;

use crate::analysis::synthetic::{MS, SECOND, START_NS, US};
use crate::recording::{JvmId, Throttled};

/// A method's number is its index. Every thread is in `run` for all its life.
pub const METHODS: [&str; 5] = ["S.run", "S.handle", "S.parse", "S.query", "S.render"];
pub const RUN: u64 = 0;
pub const HANDLE: u64 = 1;
pub const PARSE: u64 = 2;
pub const QUERY: u64 = 3;
pub const RENDER: u64 = 4;

pub const RUN_NS: u64 = 30 * SECOND;

/// Between two requests of a thread that does not sleep.
const TAKING_WORK_NS: u64 = 5 * US;

/// A throttled server runs for the first so much of each period.
const QUOTA_NS: u64 = 40 * MS;
const QUOTA_PERIOD_NS: u64 = 100 * MS;

/// Its times are those of the server's own clock, which stands still while it is throttled.
#[derive(Clone, Copy)]
pub struct Request {
    pub start_ns: u64,
    query_ns: u64,
    wait_ns: u64,
    woken_ns: u64,
    render_ns: u64,
    pub end_ns: u64,
    /// Its thread's, at its start.
    headway: Headway,
}

/// How long `query` computes, and then waits.
type Query = (f64, f64);

#[derive(Clone, Copy)]
pub struct Call {
    pub start_ns: u64,
    pub end_ns: u64,
    pub cpu_ns: u64,
    pub headway: Headway,
}

impl Request {
    fn new(before: &[Self], start_ns: u64, (cpu_ns, off_cpu_ns): Query, random: &mut Rng) -> Self {
        let query_ns = start_ns + about(20e3, random) as u64;
        let wait_ns = query_ns + cpu_ns as u64;
        let woken_ns = wait_ns + off_cpu_ns as u64;
        let render_ns = woken_ns + 2 * US;
        let end_ns = render_ns + about(30e3, random) as u64;
        let first = Headway { allocated_bytes: 1, ..Headway::default() };
        let last = before.last().map_or(first, |last| last.headway_at(last.end_ns));
        let has_slept = before.last().is_none_or(|last| start_ns > last.end_ns + TAKING_WORK_NS);
        let woken = Headway { woke_ns: START_NS + start_ns, busy_cpu_ns: 0, ..last };
        let headway = if has_slept { woken } else { last };
        Self { start_ns, query_ns, wait_ns, woken_ns, render_ns, end_ns, headway }
    }

    /// It allocates a byte for every 10 ns of CPU time.
    pub fn headway_at(&self, time_ns: u64) -> Headway {
        let cpu_ns = self.cpu_ns(self.start_ns, time_ns);
        Headway {
            allocated_bytes: self.headway.allocated_bytes + cpu_ns / 10,
            busy_cpu_ns: self.headway.busy_cpu_ns + cpu_ns,
            ..self.headway
        }
    }

    fn span_of(&self, method: u64) -> (u64, u64) {
        match method {
            HANDLE => (self.start_ns, self.end_ns),
            PARSE => (self.start_ns, self.query_ns),
            QUERY => (self.query_ns, self.render_ns),
            _ => (self.render_ns, self.end_ns),
        }
    }

    fn cpu_ns(&self, from_ns: u64, until_ns: u64) -> u64 {
        until_ns - from_ns - until_ns.min(self.woken_ns).saturating_sub(from_ns.max(self.wait_ns))
    }

    /// The innermost method at a time during it; `None` while it waits.
    pub fn running_at(&self, time_ns: u64) -> Option<u64> {
        let method = [PARSE, QUERY, RENDER].into_iter().find(|it| time_ns < self.span_of(*it).1);
        method.filter(|_| !(self.wait_ns..self.woken_ns).contains(&time_ns))
    }
}

pub struct Thread {
    pub born_ns: u64,
    pub ends_ns: u64,
    pub requests: Vec<Request>,
}

pub struct Server {
    /// In order of their birth.
    pub threads: Vec<Thread>,
    is_throttled: bool,
}

impl Server {
    /// What its cgroup says of the whole run.
    pub fn throttled(&self, jvm: JvmId) -> Option<Throttled> {
        let (periods, end_ns) = (RUN_NS / QUOTA_PERIOD_NS, START_NS + RUN_NS);
        let throttled_ns = periods * (QUOTA_PERIOD_NS - QUOTA_NS);
        let throttled =
            Throttled { jvm, end_ns, periods, throttled_periods: periods, throttled_ns };
        self.is_throttled.then_some(throttled)
    }

    /// From the server's own clock to the tracer's.
    pub fn real_ns(&self, own_ns: u64) -> u64 {
        let stopped_ns = own_ns / QUOTA_NS * (QUOTA_PERIOD_NS - QUOTA_NS);
        START_NS + own_ns + if self.is_throttled { stopped_ns } else { 0 }
    }

    /// And back, with whether it runs then.
    pub fn own_ns(&self, real_ns: u64) -> (u64, bool) {
        let passed_ns = real_ns - START_NS;
        let (periods, within_ns) = (passed_ns / QUOTA_PERIOD_NS, passed_ns % QUOTA_PERIOD_NS);
        match self.is_throttled {
            true => (periods * QUOTA_NS + within_ns.min(QUOTA_NS - 1), within_ns < QUOTA_NS),
            false => (passed_ns, true),
        }
    }

    /// What is left, at a time, of the calls of a method on a thread that have not ended by then.
    pub fn calls_from(&self, tid: u32, method: u64, from_ns: u64) -> impl Iterator<Item = Call> {
        let (requests, (own_ns, _)) = (&self.threads[tid as usize].requests, self.own_ns(from_ns));
        let first = requests.partition_point(|request| request.span_of(method).1 <= own_ns);
        requests[first..].iter().take_while(move |_| method != RUN).map(move |request| {
            let (start_ns, end_ns) = request.span_of(method);
            let cpu_ns = request.cpu_ns(start_ns.max(own_ns), end_ns);
            Call {
                start_ns: self.real_ns(start_ns),
                end_ns: self.real_ns(end_ns),
                cpu_ns,
                headway: request.headway_at(start_ns),
            }
        })
    }

    /// Requests arrive by `gap`, and each goes to the thread that has been idle for longest.
    fn pool(
        size: usize,
        random: &mut Rng,
        gap_ns: impl Fn(u64, &mut Rng) -> f64,
        query: impl Fn(u64, &mut Rng) -> Query,
    ) -> Self {
        let mut threads = Vec::from_iter((0..size).map(|_| lasting(Vec::new())));
        let mut idle = BinaryHeap::from_iter((0..size).map(|it| Reverse((0, it))));
        let mut arrival_ns = gap_ns(0, random) as u64;
        while let Some(Reverse((idle_ns, index))) = idle.pop()
            && arrival_ns.max(idle_ns) < RUN_NS
        {
            let start_ns = arrival_ns.max(idle_ns);
            let request =
                Request::new(&threads[index].requests, start_ns, query(start_ns, random), random);
            threads[index].requests.push(request);
            idle.push(Reverse((request.end_ns + TAKING_WORK_NS, index)));
            arrival_ns += gap_ns(arrival_ns, random) as u64;
        }
        Self { threads, is_throttled: false }
    }
}

fn lasting(requests: Vec<Request>) -> Thread {
    Thread { born_ns: 0, ends_ns: RUN_NS + SECOND, requests }
}

fn exponential(mean: f64, random: &mut Rng) -> f64 {
    -mean * (1.0 - random.f64()).ln()
}

fn about(mean: f64, random: &mut Rng) -> f64 {
    0.7 * mean + exponential(0.3 * mean, random)
}

fn at_5000_a_second(_: u64, random: &mut Rng) -> f64 {
    exponential(200e3, random)
}

fn usual_query(_: u64, random: &mut Rng) -> Query {
    (about(50e3, random), 0.0)
}

pub fn steady(random: &mut Rng) -> Server {
    Server::pool(16, random, at_5000_a_second, usual_query)
}

/// Bursts of some 300 requests at 10,000 a second, a tenth of a second apart.
pub fn bursty(random: &mut Rng) -> Server {
    let gap_ns = |_, random: &mut Rng| {
        exponential(if random.u32(..300) == 0 { 100e6 } else { 100e3 }, random)
    };
    Server::pool(16, random, gap_ns, usual_query)
}

/// One request in 200 computes for 15 ms, and those take over 40% of the CPU time.
pub fn heavy_tailed(random: &mut Rng) -> Server {
    let query = |_, random: &mut Rng| {
        (about(if random.u32(..200) == 0 { 15e6 } else { 50e3 }, random), 0.0)
    };
    Server::pool(16, random, at_5000_a_second, query)
}

/// One task in 1,000 is a batch of as many requests. Its samples are as late as those of a long call.
pub fn batching(random: &mut Rng) -> Server {
    let worker = |_| {
        let mut requests: Vec<Request> = Vec::new();
        loop {
            let mut start_ns =
                requests.last().map_or(0, |it| it.end_ns) + exponential(6e6, random) as u64;
            if start_ns >= RUN_NS {
                return lasting(requests);
            }
            for _ in 0..if random.u32(..1000) == 0 { 1000 } else { 1 } {
                let request = Request::new(&requests, start_ns, usual_query(0, random), random);
                requests.push(request);
                start_ns = request.end_ns + TAKING_WORK_NS;
            }
        }
    };
    Server { threads: (0..16).map(worker).collect(), is_throttled: false }
}

/// One thread, with five rounds to a period of the sampler.
pub fn periodic(random: &mut Rng) -> Server {
    Server::pool(1, random, |_, _| 2.02e6, |_, random| (about(500e3, random), 0.0))
}

/// A thousand threads share 100 requests a second.
pub fn idle_pool(random: &mut Rng) -> Server {
    let requests = |_| {
        let mut requests: Vec<Request> = Vec::new();
        loop {
            let start_ns =
                requests.last().map_or(0, |it| it.end_ns) + exponential(10e9, random) as u64;
            if start_ns >= RUN_NS {
                return lasting(requests);
            }
            requests.push(Request::new(&requests, start_ns, (about(300e3, random), 0.0), random));
        }
    };
    Server { threads: (0..1000).map(requests).collect(), is_throttled: false }
}

/// Each connection, 300 a second, gets a thread that serves five requests in 3 ms and ends.
pub fn thread_per_request(random: &mut Rng) -> Server {
    let (mut threads, mut born_ns) = (vec![lasting(Vec::new())], 0);
    while born_ns < RUN_NS - 10 * MS {
        let mut requests: Vec<Request> = Vec::new();
        for _ in 0..5 {
            let start_ns = requests.last().map_or(born_ns, |it| it.end_ns) + TAKING_WORK_NS;
            requests.push(Request::new(&requests, start_ns, (about(200e3, random), 350e3), random));
        }
        threads.push(Thread { born_ns, ends_ns: requests[4].end_ns, requests });
        born_ns += exponential(3.3e6, random) as u64;
    }
    Server { threads, is_throttled: false }
}

/// Two threads that never idle, whose queries take ten times as long in every third 100 ms.
pub fn saturated(random: &mut Rng) -> Server {
    let query = |time_ns: u64, random: &mut Rng| {
        (about(if (time_ns / (100 * MS)).is_multiple_of(3) { 2e6 } else { 200e3 }, random), 0.0)
    };
    Server::pool(2, random, |_, _| 0.0, query)
}

/// The steady server, stopped for 60 ms in every 100.
pub fn throttled(random: &mut Rng) -> Server {
    Server { is_throttled: true, ..steady(random) }
}

/// Sixteen clients, 2,000 requests a second. For 11 s, all wait for a lock in every third second.
pub fn incident(random: &mut Rng) -> Server {
    let client = |_| {
        let mut requests: Vec<Request> = Vec::new();
        loop {
            let start_ns =
                requests.last().map_or(0, |it| it.end_ns) + exponential(8e6, random) as u64;
            if start_ns >= RUN_NS {
                return lasting(requests);
            }
            let is_held = (10..21).contains(&(start_ns / SECOND)) && start_ns / SECOND % 3 == 1;
            let wait_ns = if is_held { SECOND - start_ns % SECOND } else { 0 };
            requests.push(Request::new(
                &requests,
                start_ns,
                (about(150e3, random), wait_ns as f64),
                random,
            ));
        }
    };
    Server { threads: (0..16).map(client).collect(), is_throttled: false }
}

/// Halfway, requests become twenty times as frequent.
pub fn surging(random: &mut Rng) -> Server {
    let gap_ns = |time_ns, random: &mut Rng| {
        exponential(if time_ns < RUN_NS / 2 { 4e6 } else { 200e3 }, random)
    };
    Server::pool(4, random, gap_ns, usual_query)
}
