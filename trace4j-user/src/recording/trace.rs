//! Any number of recordings, read as one.
//!
//! Opening reads everything but the invocations, which may be too many to hold. They are streamed
//! from the files again on each [`Trace::for_each_call`].

use std::fs::File;
use std::hash::Hash;
use std::io::{BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

use super::EXTENSION;
use super::file::{Chunks, FormatError};
use super::model::*;
use super::weights::{Weights, WeightsBuilder};

/// No path is deeper: the walker's limit, times the deepest inlining.
const MAX_PATH_FRAMES: u16 = 32_768;

const FILES_KEPT_OPEN: usize = 16;

/// All ids are renumbered, so that equal methods and equal paths have equal ids across files. The
/// times of later hosts are shifted onto the first one's clock.
#[derive(Default)]
pub struct Trace {
    /// One for each file, in order of their start.
    pub headers: Vec<Header>,
    /// The names of the counters of every [`Call`]; empty if the files disagree.
    pub counters: Vec<String>,
    pub start_ns: u64,
    pub end_ns: u64,
    pub jvms: Vec<Jvm>,
    pub threads: Vec<Thread>,
    pub methods: Vec<Method>,
    /// Samples on the CPU clock, in time order like the lists below.
    pub samples: Vec<Sample>,
    /// Samples on [`Header::event`], where that is not the clock.
    pub event_samples: Vec<Sample>,
    pub waits: Vec<Wait>,
    pub gc_pauses: Vec<GcPause>,
    pub compilations: Vec<Compilation>,
    pub code_bodies: Vec<CodeBody>,
    pub overheads: Vec<Overhead>,
    pub losses: Vec<Loss>,
    pub notes: Vec<Note>,
    pub loader_cpu_ns: u64,
    pub invocation_count: u64,
    /// What is wrong with the files, to be shown to the user.
    pub warnings: Vec<String>,
    frames: Vec<Frame>,
    header_of_jvm: Vec<usize>,
    pauses_of_jvm: Vec<Vec<GcPause>>,
    sources: Vec<Source>,
    weights: Weights,
}

/// An invocation with what is derived for it on reading.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub invocation: &'a Invocation,
    pub window: &'a Window,
    pub jvm: JvmId,
    /// How many real calls it stands for.
    pub weight: f64,
    /// How much of it the JVM spent in GC pauses.
    pub gc_pause_ns: u64,
}

/// One file, and how its ids and times translate.
#[derive(Default)]
struct Source {
    path: PathBuf,
    /// Kept open for the oldest files, which a daemon may delete between the two passes.
    file: Option<File>,
    length_bytes: u64,
    /// From its header to its last flush.
    recorded_ns: u64,
    shift_ns: i64,
    window_id_base: u64,
    jvms: Vec<JvmId>,
    threads: Vec<ThreadId>,
    methods: Vec<MethodId>,
    stacks: Vec<StackId>,
}

#[derive(Default)]
struct Indexes {
    runs: FxHashMap<u64, (i64, u64)>,
    jvms: FxHashMap<(u64, u32, u64), u32>,
    threads: FxHashMap<Thread, u32>,
    methods: FxHashMap<Method, u32>,
    frames: FxHashMap<Frame, u32>,
    depths: Vec<u16>,
    compilations: FxHashMap<(JvmId, u32), usize>,
    code_bodies: FxHashSet<(JvmId, u32)>,
    weights: WeightsBuilder,
}

type Checked<T> = Result<T, String>;

impl Trace {
    /// Opens files, and the recordings in folders. A file that is cut off or damaged is read up
    /// to that point, with a warning.
    pub fn open(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut trace = Self::default();
        let mut indexes = Indexes::default();
        for path in trace.list_files(paths)? {
            trace.read(&path, &mut indexes).with_context(|| cannot_read(&path))?;
        }
        trace.finish(indexes);
        Ok(trace)
    }

    /// The time for which the tracers ran, added up over the files.
    pub fn recorded_ns(&self) -> u64 {
        self.sources.iter().map(|source| source.recorded_ns).fold(0, u64::saturating_add)
    }

    pub fn jvm(&self, id: JvmId) -> &Jvm {
        &self.jvms[id.index()]
    }

    /// The header of the first file in which the JVM appears.
    pub fn header(&self, id: JvmId) -> &Header {
        &self.headers[self.header_of_jvm[id.index()]]
    }

    pub fn thread(&self, id: ThreadId) -> &Thread {
        &self.threads[id.index()]
    }

    pub fn method(&self, id: MethodId) -> &Method {
        &self.methods[id.index()]
    }

    /// The innermost frame of a path. A parent's id is always below its child's.
    pub fn frame(&self, id: StackId) -> Option<&Frame> {
        self.frames.get(id.index().checked_sub(1)?)
    }

    /// One more than the highest [`StackId`].
    pub fn stack_count(&self) -> usize {
        self.frames.len() + 1
    }

    pub fn frames_leaf_first(&self, id: StackId) -> impl Iterator<Item = &Frame> {
        std::iter::successors(self.frame(id), |frame| self.frame(frame.parent))
    }

    pub fn frames_root_first(&self, id: StackId) -> Vec<&Frame> {
        let mut frames: Vec<_> = self.frames_leaf_first(id).collect();
        frames.reverse();
        frames
    }

    /// Streams every invocation, window by window.
    pub fn for_each_call(&self, mut visit: impl FnMut(Call<'_>)) -> Result<()> {
        self.for_each_window(|_, calls| calls.iter().copied().for_each(&mut visit))
    }

    /// Streams every window, empty ones too, in the order in which they were written.
    pub fn for_each_window(&self, mut visit: impl FnMut(&Window, &[Call<'_>])) -> Result<()> {
        let mut ordinal = 0;
        for source in &self.sources {
            let mut on_record = |record| {
                if let Record::Window(mut window) = record {
                    source.translate_window(&mut window)?;
                    for call in &mut window.invocations {
                        call.counters.resize(self.counters.len(), 0);
                    }
                    visit(&window, &self.calls_of(ordinal, &window));
                    ordinal += 1;
                }
                Ok(())
            };
            let mut stream = || -> Result<(), FormatError> {
                let mut file = source
                    .file
                    .as_ref()
                    .map_or_else(|| File::open(&source.path), File::try_clone)?;
                file.rewind()?;
                let file = file.take(source.length_bytes);
                let mut chunks = Chunks::new(BufReader::new(file))?;
                while chunks.next_chunk(&mut on_record)? {}
                Ok(())
            };
            stream().with_context(|| cannot_read(&source.path))?;
        }
        Ok(())
    }

    fn calls_of<'a>(&self, ordinal: usize, window: &'a Window) -> Vec<Call<'a>> {
        let jvm = self.thread(window.thread).jvm;
        let weights = self.weights.of(ordinal, window, jvm, self.header(jvm).event_follows_time);
        let call = |(invocation, weight): (&'a Invocation, f64)| {
            let gc_pause_ns = self.paused_ns(jvm, invocation.start_ns, invocation.end_ns);
            let gc_pause_ns = gc_pause_ns.min(invocation.wall_ns);
            Call { invocation, window, jvm, weight, gc_pause_ns }
        };
        window.invocations.iter().zip(weights).map(call).collect()
    }

    /// How much of a stretch of time the JVM spent in GC pauses.
    pub fn paused_ns(&self, jvm: JvmId, from_ns: u64, to_ns: u64) -> u64 {
        let end_ns = |pause: &GcPause| pause.start_ns.saturating_add(pause.duration_ns);
        let pauses = &self.pauses_of_jvm[jvm.index()];
        pauses[pauses.partition_point(|pause| end_ns(pause) <= from_ns)..]
            .iter()
            .take_while(|pause| pause.start_ns < to_ns)
            .map(|pause| end_ns(pause).min(to_ns).saturating_sub(pause.start_ns.max(from_ns)))
            .fold(0, u64::saturating_add)
    }

    /// The files in order of their start, each once however often it was named or copied.
    fn list_files(&mut self, paths: &[impl AsRef<Path>]) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for path in paths.iter().map(AsRef::as_ref) {
            if !path.is_dir() {
                files.push((first_header(path).with_context(|| cannot_read(path))?, path.into()));
                continue;
            }
            let before = files.len();
            for entry in path.read_dir().with_context(|| cannot_read(path))? {
                let file = entry?.path();
                if file.extension().is_some_and(|extension| extension == EXTENSION) {
                    match first_header(&file) {
                        Ok(header) => files.push((header, file)),
                        Err(error) => {
                            self.warnings.push(format!("{} is left out: {error}", file.display()));
                        }
                    }
                }
            }
            ensure!(files.len() > before, "{} holds no *.{EXTENSION} recording", path.display());
        }
        files.sort_by_key(|(header, _)| (header.start_unix_ns, header.run));
        files.dedup_by(|(a, _), (b, _)| a == b);
        Ok(files.into_iter().map(|(_, path)| path).collect())
    }

    fn read(&mut self, path: &Path, indexes: &mut Indexes) -> Result<()> {
        let file = File::open(path)?;
        let mut chunks = Chunks::new(BufReader::new(file.try_clone()?))?;
        let file = Some(file).filter(|_| self.sources.len() < FILES_KEPT_OPEN);
        let mut source = Source { path: path.into(), file, ..Source::default() };
        source.stacks.push(StackId::EMPTY);
        let mut ended = false;
        let fault = loop {
            // A chunk is taken whole or not at all, so that both passes see the same windows.
            let mut records = Vec::new();
            let outcome = chunks.next_chunk(|record| {
                records.push(record);
                Ok(())
            });
            match outcome {
                Ok(true) => {}
                Ok(false) => {
                    break (!ended).then(|| "it is cut off, or still being written".into());
                }
                Err(FormatError::Io(error)) => bail!(error),
                Err(error) => break Some(error.to_string()),
            }
            for record in records {
                ended = record == Record::End;
                if let Err(cause) = self.take(record, &mut source, indexes) {
                    bail!(FormatError::Damaged { offset: chunks.offset(), cause });
                }
            }
        };
        if let Some(fault) = fault {
            self.warnings.push(format!("{}: {fault}; read up to there", path.display()));
        }
        source.length_bytes = chunks.offset();
        self.sources.push(source);
        Ok(())
    }

    fn take(&mut self, record: Record, source: &mut Source, indexes: &mut Indexes) -> Checked<()> {
        if matches!(record, Record::Header(_)) != (self.headers.len() == self.sources.len()) {
            return Err("a header is missing or repeated".into());
        }
        match record {
            Record::Header(header) => self.take_header(header, source, indexes),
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
                let id = intern(frame, &mut self.frames, &mut indexes.frames);
                indexes.depths.resize(self.frames.len(), depth + 1);
                source.stacks.push(StackId(id + 1));
            }
            Record::Window(mut window) => {
                source.translate_window(&mut window)?;
                let thread = self.thread(window.thread);
                indexes.weights.add(&window, thread, self.header(thread.jvm).event_follows_time);
                self.invocation_count += window.invocations.len() as u64;
                self.end_ns = self.end_ns.max(window.close_ns);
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

    fn take_header(&mut self, header: Header, source: &mut Source, indexes: &mut Indexes) {
        let clock_base_ns = |header: &Header| header.start_unix_ns.wrapping_sub(header.start_ns);
        let first = self.headers.first().unwrap_or(&header);
        let shift_ns = clock_base_ns(&header).wrapping_sub(clock_base_ns(first)) as i64;
        // Ids stay below 2^53, which is all that JSON readers keep exactly.
        let window_id_base = (indexes.runs.len() as u64) << 36;
        (source.shift_ns, source.window_id_base) =
            *indexes.runs.entry(header.run).or_insert((shift_ns, window_id_base));
        if self.headers.is_empty() {
            self.start_ns = header.start_ns;
        }
        self.end_ns = self.end_ns.max(source.time(header.start_ns));
        self.headers.push(header);
    }

    fn take_event(&mut self, record: Record, source: &Source, seen: &mut Indexes) -> Checked<()> {
        match record {
            Record::Sample(mut sample) => {
                sample.time_ns = source.time(sample.time_ns);
                sample.thread = source.thread(sample.thread)?;
                sample.stack = source.stack(sample.stack)?;
                self.end_ns = self.end_ns.max(sample.time_ns);
                if sample.on_event { &mut self.event_samples } else { &mut self.samples }
                    .push(sample);
            }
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

    fn finish(&mut self, indexes: Indexes) {
        self.samples.sort_by_key(|sample| sample.time_ns);
        self.event_samples.sort_by_key(|sample| sample.time_ns);
        self.waits.sort_by_key(|wait| wait.start_ns);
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
        self.weights = indexes.weights.finish(self);
    }
}

impl Source {
    fn time(&self, time_ns: u64) -> u64 {
        time_ns.saturating_add_signed(self.shift_ns)
    }

    fn jvm(&self, id: JvmId) -> Checked<JvmId> {
        look_up(&self.jvms, id.index(), "JVM")
    }

    fn thread(&self, id: ThreadId) -> Checked<ThreadId> {
        look_up(&self.threads, id.index(), "thread")
    }

    fn method(&self, id: MethodId) -> Checked<MethodId> {
        look_up(&self.methods, id.index(), "method")
    }

    fn stack(&self, id: StackId) -> Checked<StackId> {
        look_up(&self.stacks, id.index(), "frame")
    }

    fn translate_window(&self, window: &mut Window) -> Checked<()> {
        window.id = window.id.wrapping_add(self.window_id_base);
        window.thread = self.thread(window.thread)?;
        window.target = self.method(window.target)?;
        window.open_ns = self.time(window.open_ns);
        window.close_ns = self.time(window.close_ns).max(window.open_ns);
        for call in &mut window.invocations {
            call.thread = self.thread(call.thread)?;
            call.method = self.method(call.method)?;
            call.stack = self.stack(call.stack)?;
            call.start_ns = self.time(call.start_ns);
            call.end_ns = self.time(call.end_ns);
            if call.end_ns < call.start_ns || call.cpu_ns > call.wall_ns {
                return Err("an invocation with impossible times".into());
            }
        }
        Ok(())
    }
}

fn look_up<T: Copy>(table: &[T], index: usize, what: &str) -> Checked<T> {
    table.get(index).copied().ok_or_else(|| format!("{what} {index} is not defined"))
}

fn intern<T: Clone + Eq + Hash>(value: T, table: &mut Vec<T>, ids: &mut FxHashMap<T, u32>) -> u32 {
    *ids.entry(value).or_insert_with_key(|value| {
        table.push(value.clone());
        table.len() as u32 - 1
    })
}

fn first_header(path: &Path) -> Result<Header, FormatError> {
    let mut chunks = Chunks::new(File::open(path)?)?;
    let mut first = None;
    chunks.next_chunk(|record| {
        first.get_or_insert(record);
        Ok(())
    })?;
    match first {
        Some(Record::Header(header)) => Ok(header),
        _ => Err(FormatError::Cut(chunks.offset())),
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
