//! Appends records to a recording.

use std::fs::File;
use std::io::{self, Write};

use zstd::zstd_safe::CParameter;

use super::entry::{Entry, Extra};
use super::file::{Deltas, MAX_CHUNK_BYTES, write_preamble};
use super::model::*;
use super::other_costs::OtherCosts;
use super::pod::Pod;
use super::sampling::{Draw, Reach, SampleContext};
use super::slow::SlowCall;
use super::throttled::Throttled;

const COMPRESSION_LEVEL: i32 = 3;

/// A chunk is closed early at this size, which leaves room for the largest record.
const CHUNK_TARGET_BYTES: usize = MAX_CHUNK_BYTES / 16;

/// Collects records in memory. Nothing reaches the file, or fails, until [`Writer::flush`].
pub struct Writer<W = File> {
    out: W,
    plain: Vec<u8>,
    full_chunks: Vec<Vec<u8>>,
    deltas: Deltas,
    compressor: zstd::bulk::Compressor<'static>,
    written_bytes: u64,
    jvms: u32,
    threads: u32,
    methods: u32,
    frames: u32,
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W, header: Header) -> io::Result<Self> {
        let mut compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
        compressor.set_parameter(CParameter::ChecksumFlag(true))?;
        let mut writer = Self {
            written_bytes: write_preamble(&mut out)?,
            out,
            plain: Vec::new(),
            full_chunks: Vec::new(),
            deltas: Deltas::default(),
            compressor,
            jvms: 0,
            threads: 0,
            methods: 0,
            frames: 0,
        };
        writer.push(Record::Header(header));
        writer.flush()?;
        Ok(writer)
    }

    pub fn jvm(&mut self, jvm: Jvm) -> JvmId {
        self.push(Record::Jvm(jvm));
        JvmId(self.jvms - 1)
    }

    pub fn thread(&mut self, thread: Thread) -> ThreadId {
        self.push(Record::Thread(thread));
        ThreadId(self.threads - 1)
    }

    pub fn method(&mut self, method: Method) -> MethodId {
        self.push(Record::Method(method));
        MethodId(self.methods - 1)
    }

    pub fn frame(&mut self, frame: Frame) -> StackId {
        self.push(Record::Frame(frame));
        StackId(self.frames)
    }

    pub fn push(&mut self, record: Record) {
        match record {
            Record::Sample(sample) => return self.push_sample(sample, SampleContext::default()),
            Record::Jvm(_) => self.jvms += 1,
            Record::Thread(_) => self.threads += 1,
            Record::Method(_) => self.methods += 1,
            Record::Frame(_) => self.frames += 1,
            _ => {}
        }
        self.push_with(record, Extra::None);
    }

    #[doc(hidden)]
    pub fn push_drawn(&mut self, window: Window, draw: Draw) {
        self.push_with(Record::Window(window), Extra::OfWindow(draw));
    }

    #[doc(hidden)]
    pub fn push_sample(&mut self, sample: Sample, context: SampleContext) {
        self.push_with(Record::Sample(sample), Extra::OfSample(context));
    }

    fn push_with(&mut self, mut record: Record, extra: Extra) {
        self.deltas.encode(&mut record);
        self.append(&Entry::Record(record, extra));
    }

    #[cfg(test)]
    #[doc(hidden)]
    pub fn push_unmounted(&mut self, jvm: JvmId, method: MethodId, calls: u32) {
        self.append(&Entry::Unmounted((jvm, method, calls)));
    }

    #[doc(hidden)]
    pub fn push_reach(&mut self, reach: Reach) {
        self.append(&Entry::Reach(reach));
    }

    #[doc(hidden)]
    pub fn push_slow_call(&mut self, call: SlowCall) {
        self.append(&Entry::SlowCall(call));
    }

    #[doc(hidden)]
    pub fn push_origin(&mut self, class: &str, pid: u32, path: &str) {
        self.append(&Entry::Origin((class.into(), (pid, path.into()))));
    }

    #[doc(hidden)]
    pub fn push_pod(&mut self, jvm: JvmId, pod: Pod) {
        self.append(&Entry::Pod((jvm, pod)));
    }

    #[doc(hidden)]
    pub fn push_throttled(&mut self, throttled: Throttled) {
        self.append(&Entry::Throttled(throttled));
    }

    #[doc(hidden)]
    pub fn push_other_costs(&mut self, costs: OtherCosts) {
        self.append(&Entry::OtherCosts(costs));
    }

    fn append(&mut self, entry: &Entry) {
        entry.append_to(&mut self.plain);
        if self.plain.len() >= CHUNK_TARGET_BYTES {
            self.full_chunks.push(std::mem::take(&mut self.plain));
        }
    }

    /// After an error the file reads up to the last whole chunk, and takes nothing more.
    pub fn flush(&mut self) -> io::Result<()> {
        let last = Some(std::mem::take(&mut self.plain)).filter(|plain| !plain.is_empty());
        for plain in self.full_chunks.drain(..).chain(last) {
            let compressed = self.compressor.compress(&plain)?;
            let chunk = [&(compressed.len() as u32).to_le_bytes()[..], &compressed].concat();
            self.out.write_all(&chunk)?;
            self.written_bytes += chunk.len() as u64;
        }
        self.out.flush()
    }

    pub fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.push(Record::End);
        self.flush()?;
        Ok(self.out)
    }
}
