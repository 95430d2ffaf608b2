//! Made-up recordings with slow calls.

use std::fs;
use std::path::Path;

use anyhow::Result;
use trace4j::analysis::synthetic::{MS, START_NS, Synthetic};
pub(crate) use trace4j::recording::{Activity, Holder, SlowCall, SlowExit, SlowPart};
use trace4j::recording::{Progress, Record, Request, Served};

const REQUEST: &str = "java.lang.Thread.run:840;shop.Server.handle";

pub(crate) struct MadeSlow {
    pub made: Synthetic,
    calls: Vec<SlowCall>,
}

impl MadeSlow {
    pub fn new(made: Synthetic) -> Self {
        Self { made, calls: Vec::new() }
    }

    /// `inside` is the path below `shop.Server.handle`.
    pub fn part(&mut self, activity: Activity, inside: &str, wall_ms: u64) -> SlowPart {
        let (stack, wall_ns) = (self.made.stack(&format!("{REQUEST}:31;{inside}")), wall_ms * MS);
        SlowPart { activity, stack, wall_ns, count: 1, holder: None, peer: String::new() }
    }

    pub fn holder(&mut self, name: &str, path: &str) -> Holder {
        let current = self.made.thread;
        let (thread, stack) = (self.made.use_thread(name), self.made.stack(path));
        self.made.thread = current;
        Holder { thread, stack, is_waker: false }
    }

    /// A call of `shop.Server.handle` on the current thread, whose length is known to 1 ms.
    pub fn call(&mut self, start_ms: u64, exit: SlowExit, parts: Vec<SlowPart>) {
        let wall_ns: u64 = parts.iter().map(|part| part.wall_ns).sum();
        let start_ns = START_NS + start_ms * MS;
        self.calls.push(SlowCall {
            served: None,
            thread: self.made.thread,
            stack: self.made.stack(REQUEST),
            start_ns,
            end_ns: start_ns + wall_ns,
            wall_min_ns: wall_ns - MS,
            wall_max_ns: Some(wall_ns + MS),
            exit,
            parts,
        });
    }

    /// The last call was already running when its thread was first seen.
    pub fn has_unknown_start(&mut self) {
        let call = self.calls.last_mut().expect("there is a call");
        (call.wall_min_ns, call.wall_max_ns) = (call.wall_ns(), None);
    }

    /// The last call served a request of this trace, whose span's id is 7.
    pub fn serves(&mut self, trace: u128, endpoint: &str) {
        let ids = [format!("{trace:032x}"), format!("{:016x}", 7), endpoint.into()];
        let ([trace_id, span_id, endpoint], context) =
            (ids.map(Some), [("tenant".into(), "acme".into())]);
        let request = Request { trace_id, span_id, endpoint, context: context.into() };
        let call = self.calls.last_mut().expect("there is a call");
        call.served = Some(Box::new(Served { request, read_after_ns: (0, call.wall_ns()) }));
    }

    pub fn save(mut self, path: &Path) -> Result<()> {
        let time_ns = self.calls.iter().map(|call| call.end_ns).max().unwrap_or(START_NS);
        self.made.push(Record::Progress(Progress { time_ns, loader_cpu_ns: 0 }));
        self.calls.into_iter().for_each(|call| self.made.writer.push_slow_call(call));
        Ok(fs::write(path, self.made.into_bytes())?)
    }
}
