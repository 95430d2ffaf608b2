//! The first pass over the files: everything but the invocations.

use std::fs::File;
use std::hash::Hash;
use std::io::BufReader;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Trace;
use super::ahead::read_ahead;
use super::catalog::{Catalog, Listed, cannot_read};
use super::source::{Checked, Source};
use crate::recording::entry::Entry;
use crate::recording::file::{Chunks, FormatError};
use crate::recording::model::*;
use crate::recording::weights::{Recorded, WeightsBuilder};
use crate::recording::{OtherCosts, SampleContext, SlowCall, SlowExit};

/// No path is deeper: the walker's limit, times the deepest inlining.
const MAX_PATH_FRAMES: u16 = 32_768;

/// Calls lost at an unmount are let pass if each has so many that were paired across one, and so
/// many timed ones in all. They then move no percentile by over half a point.
const REMOUNTED_PER_LOST: u64 = 10;
const TIMED_PER_LOST: u64 = 200;

const FILES_KEPT_OPEN: usize = 16;

#[derive(Default)]
struct Indexes {
    jvms: FxHashMap<(u64, u32, u64), u32>,
    threads: FxHashMap<Thread, u32>,
    methods: FxHashMap<Method, u32>,
    frames: FxHashMap<Frame, u32>,
    depths: Vec<u16>,
    compilations: FxHashMap<(JvmId, u32), usize>,
    code_bodies: FxHashSet<(JvmId, u32)>,
    /// By thread: the place of its call that was still running at the end of a file.
    unfinished: FxHashMap<(JvmId, u32), usize>,
    remounted_calls: FxHashMap<(JvmId, MethodId), u64>,
    /// One for each clock sample.
    contexts: Vec<SampleContext>,
    weights: WeightsBuilder,
}

impl Trace {
    /// Opens files, and the recordings in folders. A file that is cut off or damaged is read up
    /// to that point, with a warning.
    pub fn open(paths: &[impl AsRef<Path>]) -> Result<Self> {
        Self::open_part(&Catalog::new(paths)?, &(0..u64::MAX))
    }

    /// Reads only the files that tell of a time range. Its times and window ids, and its start and
    /// end as far as the range can see them, are those of the whole.
    pub(crate) fn open_part(catalog: &Catalog, range_ns: &Range<u64>) -> Result<Self> {
        let mut trace = Self { warnings: catalog.warnings.clone(), ..Self::default() };
        let mut indexes = Indexes::default();
        let mut runs_with_open_calls = FxHashSet::default();
        for file in &catalog.files {
            if runs_with_open_calls.remove(&file.run) || file.may_list(range_ns) {
                trace.read(file, &mut indexes).with_context(|| cannot_read(&file.path))?;
                let mut open = indexes.unfinished.values().map(|index| &trace.slow_calls[*index]);
                if open.any(|call| {
                    call.end_ns > file.start_ns
                        && range_ns.contains(&call.start_ns.max(catalog.start_ns))
                }) {
                    runs_with_open_calls.insert(file.run);
                }
            }
        }
        // Where nothing was recorded, the trace still needs a header, and its true end.
        if trace.sources.is_empty()
            && let Some(last) = catalog.files.iter().max_by_key(|file| file.end_ns())
        {
            trace.read(last, &mut indexes).with_context(|| cannot_read(&last.path))?;
        }
        trace.finish(indexes);
        trace.guess_owners(|_| true);
        (trace.start_ns, trace.start_unix_ns) = (catalog.start_ns, catalog.start_unix_ns);
        trace.end_ns = catalog.files.iter().map(|it| it.start_ns).fold(trace.end_ns, u64::max);
        Ok(trace)
    }

    fn read(&mut self, listed: &Listed, indexes: &mut Indexes) -> Result<()> {
        let Listed { ref path, shift_ns, window_id_base, .. } = *listed;
        let file = File::open(path)?;
        let mut chunks = Chunks::new(BufReader::new(file.try_clone()?))?;
        let file = Some(file).filter(|_| self.sources.len() < FILES_KEPT_OPEN);
        let mut source =
            Source { path: path.into(), file, shift_ns, window_id_base, ..Source::default() };
        source.stacks.push(StackId::EMPTY);
        source.length_bytes = chunks.offset();
        // A chunk is taken whole or not at all, so that both passes see the same windows.
        let next = move || {
            let mut records = Vec::new();
            let has_more = chunks.next_entries(|entry| {
                records.push(entry);
                Ok(())
            });
            has_more.map(|has_more| has_more.then_some((records, chunks.offset()))).transpose()
        };
        let fault = read_ahead(std::iter::from_fn(next), |chunks| {
            let mut ended = false;
            for chunk in chunks {
                let (records, offset) = match chunk {
                    Ok(chunk) => chunk,
                    Err(FormatError::Io(error)) => bail!(error),
                    Err(error) => return Ok(Some(error.to_string())),
                };
                for record in records {
                    ended = matches!(record, Entry::Record(Record::End, _));
                    if let Err(cause) = self.take(record, &mut source, indexes) {
                        bail!(FormatError::Damaged { offset, cause });
                    }
                }
                source.length_bytes = offset;
            }
            Ok((!ended).then(|| "it is cut off, or still being written".into()))
        })?;
        if let Some(fault) = fault {
            self.warnings.push(format!("{}: {fault}; read up to there", path.display()));
        }
        self.sources.push(source);
        Ok(())
    }

    fn take(&mut self, entry: Entry, source: &mut Source, indexes: &mut Indexes) -> Checked<()> {
        let is_header = matches!(entry, Entry::Record(Record::Header(_), _));
        if is_header != (self.headers.len() == self.sources.len()) {
            return Err("a header is missing or repeated".into());
        }
        let (record, extra) = match entry {
            Entry::Record(record, extra) => (record, extra),
            Entry::Reach(mut reach) => {
                source.translate_reach(&mut reach)?;
                indexes.weights.add_reach(&reach);
                return Ok(());
            }
            Entry::Unmounted((jvm, method, calls)) => {
                let key = (source.jvm(jvm)?, source.method(method)?);
                *self.unmounted_calls.entry(key).or_default() += u64::from(calls);
                return Ok(());
            }
            Entry::Origin((class, origin)) => {
                self.origins.insert(class, origin);
                return Ok(());
            }
            Entry::Pod((jvm, pod)) => {
                self.pods.insert(source.jvm(jvm)?, pod);
                return Ok(());
            }
            Entry::Throttled(mut throttled) => {
                throttled.jvm = source.jvm(throttled.jvm)?;
                throttled.end_ns = source.time(throttled.end_ns);
                self.throttled.push(throttled);
                return Ok(());
            }
            Entry::OtherCosts(costs) => {
                let (jvm, end_ns) = (source.jvm(costs.jvm)?, source.time(costs.end_ns));
                self.other_costs.insert((jvm, end_ns), OtherCosts { jvm, end_ns, ..costs });
                return Ok(());
            }
            Entry::SlowCall(mut call) => {
                source.translate_slow_call(&mut call)?;
                self.take_slow_call(call, indexes);
                return Ok(());
            }
        };
        match record {
            Record::Header(header) => self.take_header(header, source),
            Record::Jvm(jvm) => {
                let header = self.headers.len() - 1;
                let key = (self.headers[header].run, jvm.pid, jvm.attached_ns);
                source.jvms.push(JvmId(*indexes.jvms.entry(key).or_insert_with(|| {
                    self.jvms.push(jvm);
                    self.header_of_jvm.push(header);
                    self.jvms.len() as u32 - 1
                })));
            }
            Record::Thread(mut thread) => {
                thread.jvm = source.jvm(thread.jvm)?;
                let id = intern(thread, &mut self.threads, &mut indexes.threads);
                source.threads.push(ThreadId(id));
            }
            Record::Method(method) => {
                let id = intern(method, &mut self.methods, &mut indexes.methods);
                source.methods.push(MethodId(id));
            }
            Record::Frame(mut frame) => {
                frame.parent = source.stack(frame.parent)?;
                frame.method = source.method(frame.method)?;
                let depth = frame.parent.index().checked_sub(1).map_or(0, |up| indexes.depths[up]);
                if depth == MAX_PATH_FRAMES {
                    return Err(format!("a call path of over {MAX_PATH_FRAMES} frames"));
                }
                let id = intern(frame, &mut self.stacks.0, &mut indexes.frames);
                indexes.depths.resize(self.stacks.0.len(), depth + 1);
                source.stacks.push(StackId(id + 1));
            }
            Record::Window(mut window) => {
                source.translate_window(&mut window)?;
                let thread = self.thread(window.thread);
                let jvm = thread.jvm;
                indexes.weights.add(&window, extra.draw(), thread, self.header(jvm), self.start_ns);
                for call in &window.invocations {
                    if call.flags.contains(Flags::UNMOUNTED) {
                        *self.unmounted_calls.entry((jvm, call.method)).or_default() += 1;
                    } else if call.flags.contains(Flags::REMOUNTED) {
                        *indexes.remounted_calls.entry((jvm, call.method)).or_default() += 1;
                    }
                }
                self.invocation_count += window.invocations.len() as u64;
                self.end_ns = self.end_ns.max(window.close_ns);
            }
            Record::Sample(mut sample) => {
                sample.time_ns = source.time(sample.time_ns);
                sample.thread = source.thread(sample.thread)?;
                sample.stack = source.stack(sample.stack)?;
                self.end_ns = self.end_ns.max(sample.time_ns);
                if sample.on_event {
                    self.event_samples.push(sample);
                } else {
                    self.samples.push(sample);
                    indexes.contexts.push(extra.context());
                }
            }
            Record::Progress(progress) => {
                let start_ns = self.headers[self.sources.len()].start_ns;
                source.recorded_ns = progress.time_ns.saturating_sub(start_ns);
                self.end_ns = self.end_ns.max(source.time(progress.time_ns));
                self.loader_cpu_ns = self.loader_cpu_ns.saturating_add(progress.loader_cpu_ns);
            }
            other => self.take_event(other, source, indexes)?,
        }
        Ok(())
    }

    /// A call that outlasts a file is listed again, with more of it.
    fn take_slow_call(&mut self, call: SlowCall, indexes: &mut Indexes) {
        let Thread { jvm, tid, .. } = *self.thread(call.thread);
        let earlier = indexes.unfinished.remove(&(jvm, tid));
        let earlier = earlier.filter(|index| self.slow_calls[*index].end_ns > call.start_ns);
        if call.exit == SlowExit::Unfinished {
            indexes.unfinished.insert((jvm, tid), earlier.unwrap_or(self.slow_calls.len()));
        }
        match earlier {
            Some(index) => self.slow_calls[index] = call,
            None => self.slow_calls.push(call),
        }
    }

    fn take_header(&mut self, header: Header, source: &Source) {
        if self.headers.is_empty() {
            self.start_ns = source.time(header.start_ns);
        }
        self.end_ns = self.end_ns.max(source.time(header.start_ns));
        self.headers.push(header);
    }

    fn take_event(&mut self, record: Record, source: &Source, seen: &mut Indexes) -> Checked<()> {
        match record {
            Record::Wait(mut wait) => {
                wait.start_ns = source.time(wait.start_ns);
                wait.thread = source.thread(wait.thread)?;
                wait.stack = source.stack(wait.stack)?;
                self.waits.push(wait);
            }
            Record::GcPause(mut pause) => {
                pause.start_ns = source.time(pause.start_ns);
                pause.jvm = source.jvm(pause.jvm)?;
                self.gc_pauses.push(pause);
            }
            Record::Compilation(mut code) => {
                code.jvm = source.jvm(code.jvm)?;
                code.time_ns = code.time_ns.map(|time_ns| source.time(time_ns));
                for method in code.inlined.iter_mut().chain([&mut code.method]) {
                    *method = source.method(*method)?;
                }
                let next = self.compilations.len();
                let index = *seen.compilations.entry((code.jvm, code.compile_id)).or_insert(next);
                match self.compilations.get_mut(index) {
                    None => self.compilations.push(code),
                    Some(known) => {
                        known.time_ns = known.time_ns.or(code.time_ns);
                        if known.inlined.is_empty() {
                            known.inlined = code.inlined;
                        }
                    }
                }
            }
            Record::CodeBody(mut body) => {
                body.jvm = source.jvm(body.jvm)?;
                for (_, stack) in &mut body.sources {
                    *stack = source.stack(*stack)?;
                }
                if seen.code_bodies.insert((body.jvm, body.compile_id)) {
                    self.code_bodies.push(body);
                }
            }
            Record::Overhead(mut overhead) => {
                overhead.jvm = source.jvm(overhead.jvm)?;
                overhead.end_ns = source.time(overhead.end_ns);
                self.overheads.push(overhead);
            }
            Record::Loss(mut loss) => {
                loss.jvm = loss.jvm.map(|jvm| source.jvm(jvm)).transpose()?;
                self.losses.push(loss);
            }
            Record::Note(mut note) => {
                note.jvm = note.jvm.map(|jvm| source.jvm(jvm)).transpose()?;
                self.notes.push(note);
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(&mut self, mut indexes: Indexes) {
        let mut order = Vec::from_iter(0..self.samples.len() as u32);
        order.sort_by_key(|index| self.samples[*index as usize].time_ns);
        indexes.contexts = order.into_iter().map(|at| indexes.contexts[at as usize]).collect();
        self.samples.sort_by_key(|sample| sample.time_ns);
        self.event_samples.sort_by_key(|sample| sample.time_ns);
        self.waits.sort_by_key(|wait| wait.start_ns);
        self.slow_calls.sort_by_key(|call| call.start_ns);
        self.index_requests();
        self.gc_pauses.sort_by_key(|pause| pause.start_ns);
        self.compilations.sort_by_key(|code| (code.jvm, code.compile_id));
        self.overheads.sort_by_key(|overhead| overhead.end_ns);
        self.pauses_of_jvm = vec![Vec::new(); self.jvms.len()];
        for pause in &self.gc_pauses {
            self.pauses_of_jvm[pause.jvm.index()].push(*pause);
        }
        if self.headers.windows(2).any(|pair| pair[0].counters != pair[1].counters) {
            self.warnings.push("the recordings have different counters, so none is shown".into());
        } else if let Some(header) = self.headers.first() {
            self.counters = header.counters.clone();
        }
        self.weights = indexes.weights.finish(&Recorded {
            duration_ns: self.end_ns.saturating_sub(self.start_ns),
            headers: self.header_of_jvm.iter().map(|index| &self.headers[*index]).collect(),
            threads: &self.threads,
            methods: &self.methods,
            stacks: &self.stacks,
            samples: &self.samples,
            contexts: &indexes.contexts,
            slow_calls: &self.slow_calls,
            losses: &self.losses,
        });
        for ((jvm, method), remounted) in indexes.remounted_calls {
            let (lost, timed) =
                (self.unmounted_calls(jvm, method), self.estimate(jvm, method).timed);
            if lost <= (remounted / REMOUNTED_PER_LOST).min(timed as u64 / TIMED_PER_LOST) {
                self.unmounted_calls.remove(&(jvm, method));
            }
        }
    }
}

fn intern<T: Clone + Eq + Hash>(value: T, table: &mut Vec<T>, ids: &mut FxHashMap<T, u32>) -> u32 {
    *ids.entry(value).or_insert_with_key(|value| {
        table.push(value.clone());
        table.len() as u32 - 1
    })
}
