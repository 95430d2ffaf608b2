//! Turns a recording into rows, and sends them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ring::digest::{SHA256, digest};
use rustc_hash::FxHashSet;

use super::client::Client;
use super::schema::{INVOCATIONS, JVMS, Layout, METHODS, NO_BOUND, SAMPLES, SLOW_CALLS, STACKS};
use super::summary::{Summaries, owner};
use super::wire::{Encoded, Insert, Value};
use crate::analysis::slow::{Slow, causes};
use crate::analysis::{Counted, Counts};
use crate::recording::{Call, Flags, JvmId, MethodId, SlowExit, StackId, Trace};

/// Of the names in one path. A JVM could otherwise make a few bytes on disk into megabytes to ship.
const MAX_PATH_BYTES: usize = 128 << 10;

/// Of the names that a slow call can be found by. Every row has its own, unlike a path.
const MAX_SEEN_BYTES: usize = 32 << 10;

const MINUTE_SECONDS: u32 = 60;
const DAY_SECONDS: u32 = 86_400;

/// Call paths are most of the bytes, and repeat from one recording to the next, so the shipper
/// remembers those that the server has. It forgets now and then, in case the tables were emptied.
const MAX_KNOWN_STACKS: usize = 200_000;
const STACK_MEMORY: Duration = Duration::from_secs(3600);

/// The day, and the hashes of the user and of the path.
type StackKey = (u32, u64, u64);

pub struct Shipper {
    client: Client,
    known_stacks: FxHashSet<StackKey>,
    known_since: Instant,
}

impl Shipper {
    pub fn new(client: Client) -> Self {
        Self { client, known_stacks: FxHashSet::default(), known_since: Instant::now() }
    }

    /// Whether the server is there, with tables that this version can write.
    pub fn check(&mut self) -> Result<()> {
        Layout::require(&self.client).map(drop).inspect_err(|_| self.known_stacks.clear())
    }

    /// Sends a trace of one file, and returns the bytes that took. After an error, any part of it
    /// may have arrived. Its counts go without their bounds, which `trace4j fleet ship` adds.
    pub fn ship(&mut self, trace: &Trace) -> Result<u64> {
        self.send(trace, &Counts::default())
    }

    pub(crate) fn ship_counted(&mut self, counted: &Counted) -> Result<u64> {
        self.send(&counted.trace, &counted.counts)
    }

    fn send(&mut self, trace: &Trace, counts: &Counts) -> Result<u64> {
        ensure!(trace.headers.len() == 1, "recordings are shipped one at a time");
        if self.known_since.elapsed() > STACK_MEMORY {
            self.known_stacks.clear();
            self.known_since = Instant::now();
        }
        let mut shipment = Shipment::new(&self.client, trace);
        let bytes = shipment.invocations()?
            + shipment.samples()?
            + shipment.slow_calls()?
            + shipment.stacks(&self.known_stacks)?
            + shipment.jvms()?
            + shipment.methods(counts)?;
        let room = MAX_KNOWN_STACKS - self.known_stacks.len();
        let used = shipment.used_stacks.iter().take(room);
        self.known_stacks.extend(used.map(|used| shipment.key_of(*used)));
        Ok(bytes)
    }
}

/// One recording on its way. Each method sends one table and returns the bytes that it took.
struct Shipment<'a> {
    client: &'a Client,
    trace: &'a Trace,
    /// By JVM: the columns that say where a row is from.
    origins: Vec<Encoded>,
    stack_hashes: Vec<u64>,
    used_stacks: FxHashSet<(u32, &'a str, StackId)>,
    summaries: Summaries,
}

impl<'a> Shipment<'a> {
    fn new(client: &'a Client, trace: &'a Trace) -> Self {
        let header = &trace.headers[0];
        let recording = hash(&[&header.run, &header.start_ns, &header.start_unix_ns]);
        let origins = trace.jvms.iter().zip(0u32..).map(|(jvm, index)| {
            let labels = [&header.host, &jvm.user, &jvm.service, &jvm.container, &jvm.jdk];
            let [host, user, service, container, jdk] = labels.map(String::as_str);
            Encoded::new(&[&host, &user, &service, &container, &jdk, &jvm.pid, &recording, &index])
        });
        Self {
            client,
            trace,
            origins: origins.collect(),
            stack_hashes: stack_hashes(trace),
            used_stacks: FxHashSet::default(),
            summaries: Summaries::default(),
        }
    }

    fn unix_ns(&self, time_ns: u64) -> u64 {
        let header = &self.trace.headers[0];
        time_ns.wrapping_sub(header.start_ns).wrapping_add(header.start_unix_ns)
    }

    fn unix_seconds(&self, time_ns: u64) -> u32 {
        (self.unix_ns(time_ns) / 1_000_000_000) as u32
    }

    fn use_stack(&mut self, time: u32, jvm: JvmId, stack: StackId) -> u64 {
        if stack != StackId::EMPTY {
            self.used_stacks.insert((time - time % DAY_SECONDS, &self.trace.jvm(jvm).user, stack));
        }
        self.stack_hashes[stack.index()]
    }

    fn key_of(&self, (day, user, stack): (u32, &str, StackId)) -> StackKey {
        (day, hash(&[&user]), self.stack_hashes[stack.index()])
    }

    fn invocations(&mut self) -> Result<u64> {
        let trace = self.trace;
        let mut insert = Insert::new(self.client, &INVOCATIONS)?;
        let counter_names: Vec<_> = trace.counters.iter().map(String::as_str).collect();
        let (mut ordinal, mut outcome) = (0u32, Ok(()));
        trace.for_each_call(|call| {
            if outcome.is_ok() {
                outcome = self.invocation(&mut insert, ordinal, call, &counter_names);
                ordinal += 1;
            }
        })?;
        outcome?;
        insert.finish()
    }

    fn invocation(
        &mut self,
        insert: &mut Insert<'_>,
        ordinal: u32,
        call: Call<'_>,
        counter_names: &[&str],
    ) -> Result<()> {
        let invocation = call.invocation;
        let time = self.unix_seconds(invocation.end_ns);
        self.summaries.add_call(self.trace, time - time % MINUTE_SECONDS, call);
        let stack = self.use_stack(time, call.jvm, invocation.stack);
        let thread = self.trace.thread(invocation.thread);
        let method = self.trace.method(invocation.method);
        let exit = invocation.exit.name();
        insert.row(
            &[
                &time,
                &self.origins[call.jvm.index()],
                &ordinal,
                &thread.tid,
                &thread.name.as_str(),
                &method.name.as_str(),
                &method.descriptor.as_str(),
                &invocation.tier.name(),
                &self.unix_ns(invocation.start_ns),
                &invocation.wall_ns,
                &invocation.cpu_ns,
                &invocation.alloc_bytes.and_then(|bytes| i64::try_from(bytes).ok()).unwrap_or(-1),
                &call.gc_pause_ns,
                &counter_names,
                &invocation.counters.as_slice(),
                &call.weight,
                &call.window.id,
                &exit,
                &u8::from(invocation.flags.intersects(Flags::SLOWED)),
                &stack,
            ],
            &[self.trace.pod(call.jvm), self.trace.request_of(invocation)],
        )
    }

    fn samples(&mut self) -> Result<u64> {
        let trace = self.trace;
        let mut insert = Insert::new(self.client, &SAMPLES)?;
        let period_ns = trace.headers[0].sample_period_ns;
        for sample in &trace.samples {
            let time = self.unix_seconds(sample.time_ns);
            let thread = trace.thread(sample.thread);
            let minute = time - time % MINUTE_SECONDS;
            self.summaries.add_sample(minute, thread.jvm, sample.stack, period_ns);
            let stack = self.use_stack(time, thread.jvm, sample.stack);
            insert.row(
                &[
                    &time,
                    &self.origins[thread.jvm.index()],
                    &self.unix_ns(sample.time_ns),
                    &thread.tid,
                    &thread.name.as_str(),
                    &names(trace, owner(trace, sample.stack)).0,
                    &period_ns,
                    &stack,
                ],
                &[trace.pod(thread.jvm)],
            )?;
        }
        insert.finish()
    }

    fn slow_calls(&mut self) -> Result<u64> {
        // One that is still running is in a later recording again, whole.
        let mut ended =
            Slow::all(self.trace).filter(|it| it.call.exit != SlowExit::Unfinished).peekable();
        if ended.peek().is_none() || !SLOW_CALLS.exists(self.client)? {
            return Ok(0);
        }
        let mut insert = Insert::new(self.client, &SLOW_CALLS)?;
        ended.try_for_each(|slow| self.slow_call(&mut insert, &slow))?;
        insert.finish()
    }

    fn slow_call(&mut self, insert: &mut Insert<'_>, slow: &Slow<'_>) -> Result<()> {
        let (trace, call) = (self.trace, slow.call);
        let (time, thread) = (self.unix_seconds(call.end_ns), trace.thread(call.thread));
        let cause = causes(trace, std::slice::from_ref(slow)).remove(0);
        let (cause_method, cause_line) =
            cause.frame.as_ref().map_or(("", 0), |site| (&site.method, site.line));
        let holder = cause.holder.as_ref().map_or([""; 3], |holder| {
            let own = holder.own.map(|index| &holder.stack[index]);
            // A waker's innermost frame is only the waking.
            let innermost = holder.stack.last().filter(|_| !holder.is_waker);
            let method = own.or(innermost).map_or("", |site| &site.method);
            [if holder.is_waker { "waker" } else { "holder" }, &holder.thread, method]
        });
        let of_kind = || slow.parts.iter().filter(|part| part.activity == cause.kind);
        let passes =
            |stack| trace.frames_leaf_first(stack).any(|it| Some(it.method) == slow.cause.method);
        let longest = of_kind().find(|part| passes(part.stack)).or(of_kind().next());
        let stacks = [call.stack, longest.map_or(StackId::EMPTY, |part| part.stack)];
        let [stack, cause_stack] = stacks.map(|stack| self.use_stack(time, thread.jvm, stack));
        insert.row(
            &[
                &time,
                &self.origins[thread.jvm.index()],
                &self.unix_ns(call.end_ns),
                &thread.tid,
                &thread.name.as_str(),
                &slow.method(trace),
                &call.wall_ns(),
                &call.wall_min_ns,
                &call.wall_max_ns.and_then(|ns| i64::try_from(ns).ok()).unwrap_or(-1),
                &slow.cpu_ns(),
                &<&str>::from(call.exit),
                &<&str>::from(cause.kind),
                &cause_method,
                &cause_line,
                &holder[0],
                &holder[1],
                &holder[2],
                &cause.peer.as_deref().unwrap_or_default(),
                &stack,
                &cause_stack,
                &seen_methods(trace, slow).as_slice(),
            ],
            &[trace.pod(thread.jvm), call.request()],
        )
    }

    fn stacks(&self, known: &FxHashSet<StackKey>) -> Result<u64> {
        let mut insert = Insert::new(self.client, &STACKS)?;
        let host = self.trace.headers[0].host.as_str();
        let mut stacks: Vec<_> = self.used_stacks.iter().copied().collect();
        // Paths with close ids share most of their frames, and so compress well.
        stacks.sort_unstable();
        for used @ (day, user, stack) in stacks {
            let hash = self.stack_hashes[stack.index()];
            if !known.contains(&self.key_of(used)) {
                let mut bytes = 0;
                let (mut methods, mut lines): (Vec<_>, Vec<_>) =
                    (self.trace.frames_leaf_first(stack))
                        .map(|frame| (self.trace.method(frame.method).name.as_str(), frame.line))
                        .take_while(|(name, _)| {
                            bytes += name.len();
                            bytes <= MAX_PATH_BYTES
                        })
                        .unzip();
                if bytes > MAX_PATH_BYTES {
                    methods.push("[truncated]");
                    lines.push(0);
                }
                methods.reverse();
                lines.reverse();
                insert.row(
                    &[&day, &host, &user, &hash, &methods.as_slice(), &lines.as_slice()],
                    &[],
                )?;
            }
        }
        insert.finish()
    }

    fn jvms(&self) -> Result<u64> {
        let mut insert = Insert::new(self.client, &JVMS)?;
        for (jvm, id) in self.trace.jvms.iter().zip((0..).map(JvmId)) {
            let [mut traced_ns, mut spent_ns, mut basis_ns] = [0u64; 3];
            let mut others_ns = Some(0.0);
            for overhead in self.trace.overheads.iter().filter(|overhead| overhead.jvm == id) {
                let others = self.trace.other_costs(overhead);
                others_ns = others_ns.zip(others).map(|(sum_ns, it)| sum_ns + it.sum_ns() as f64);
                traced_ns = traced_ns.saturating_add(overhead.interval_ns);
                spent_ns = spent_ns.saturating_add(overhead.spent_ns());
                basis_ns = basis_ns.saturating_add(overhead.basis_ns());
            }
            let mut losses = BTreeMap::<&str, u64>::new();
            // The host's own losses go with its first JVM, so that they are counted once.
            for loss in self.trace.losses.iter().filter(|loss| loss.jvm.unwrap_or_default() == id) {
                let count = losses.entry(&loss.reason).or_default();
                *count = count.saturating_add(loss.count);
            }
            let (reasons, counts): (Vec<_>, Vec<_>) = losses.into_iter().unzip();
            insert.row(
                &[
                    &self.unix_seconds(self.trace.start_ns),
                    &self.origins[id.index()],
                    &jvm.main_class.as_str(),
                    &traced_ns,
                    &spent_ns,
                    &basis_ns,
                    &reasons.as_slice(),
                    &counts.as_slice(),
                ],
                &[self.trace.pod(id), &others_ns.map_or(NO_BOUND, |ns| ns + spent_ns as f64)],
            )?;
        }
        insert.finish()
    }

    fn methods(&mut self, counts: &Counts) -> Result<u64> {
        let mut insert = Insert::new(self.client, &METHODS)?;
        let start = self.unix_seconds(self.trace.start_ns);
        let summaries = std::mem::take(&mut self.summaries);
        for (key, summary) in summaries.finish(self.trace, counts, start - start % MINUTE_SECONDS) {
            let [low, high] = summary.calls_interval.map_or([NO_BOUND; 2], |it| [it.low, it.high]);
            let (method, descriptor) = names(self.trace, key.method);
            let (bucket_ns, bucket_calls): (Vec<_>, Vec<_>) = summary.buckets.into_iter().unzip();
            insert.row(
                &[
                    &key.minute,
                    &self.origins[key.jvm.index()],
                    &method,
                    &descriptor,
                    &summary.self_cpu_ns,
                    &summary.total_cpu_ns,
                    &summary.timed,
                    &summary.slowed,
                    &summary.unfinished,
                    &summary.calls,
                    &summary.wall_sum_ns,
                    &summary.wall_max_ns,
                    &summary.alloc_calls,
                    &summary.alloc_sum_bytes,
                    &bucket_ns.as_slice(),
                    &bucket_calls.as_slice(),
                ],
                &[&low, &high, self.trace.pod(key.jvm)],
            )?;
        }
        insert.finish()
    }
}

/// A method's name and descriptor.
fn names(trace: &Trace, method: Option<MethodId>) -> (&str, &str) {
    let method = method.map(|id| trace.method(id));
    method.map_or(("[no stack]", ""), |method| (&method.name, &method.descriptor))
}

/// What `--method` finds a slow call by: the methods on its paths, those of its longest parts first.
fn seen_methods<'a>(trace: &'a Trace, slow: &Slow<'_>) -> Vec<&'a str> {
    let stacks = slow.parts.iter().map(|part| part.stack).chain([slow.call.stack]);
    let frames = stacks.flat_map(|stack| trace.frames_leaf_first(stack));
    let (mut seen, mut bytes) = (FxHashSet::default(), 0);
    (trace.frame(slow.call.stack).into_iter().chain(frames))
        .filter(|frame| seen.insert(frame.method))
        .map(|frame| trace.method(frame.method).name.as_str())
        .take_while(|name| {
            bytes += name.len();
            bytes <= MAX_SEEN_BYTES
        })
        .collect()
}

/// For each call path, a number that is the same on every host. The empty path has 0.
fn stack_hashes(trace: &Trace) -> Vec<u64> {
    let mut hashes = vec![0];
    for frame in (1..).map_while(|id| trace.frame(StackId(id))) {
        let name = trace.method(frame.method).name.as_str();
        hashes.push(hash(&[&hashes[frame.parent.index()], &name, &frame.line]));
    }
    hashes
}

/// Cryptographic, because a JVM chooses the names.
fn hash(values: &[&dyn Value]) -> u64 {
    let mut bytes = Vec::with_capacity(256);
    values.iter().for_each(|value| value.encode(&mut bytes));
    bytemuck::pod_read_unaligned(&digest(&SHA256, &bytes).as_ref()[..size_of::<u64>()])
}
