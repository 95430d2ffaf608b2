//! A made-up JVM: a code heap, some methods, and one thread's stack, in one small address space.

use std::cell::Cell;

use bytemuck::Zeroable;
use fastrand::Rng;

use crate::layout::*;
use crate::machine::{Machine, Registers};
use crate::records::FrameKind;
use crate::walk::{JavaThread, Walker};

pub const MEMORY: Span = Span { start: 0x7000_0000_0000, length: 0x6_0000 };
const INTERPRETER: u64 = MEMORY.start;
const HEAP: u64 = MEMORY.start + 0x1000;
const SEGMENT_MAP: u64 = MEMORY.start + 0xA000;
const NAME: u64 = MEMORY.start + 0xB000;
const COLLECTIONS: u64 = MEMORY.start + 0xB100;
const THREAD: u64 = MEMORY.start + 0xC000;
const METHODS: u64 = MEMORY.start + 0xD000;
const STACK: Span = Span { start: MEMORY.start + 0x1_0000, length: 0x5_0000 };
const CALL_STUB_RETURN: u64 = HEAP + 0x8F00;
const BLOBS: u64 = 32;
const BLOB_BYTES: u64 = 1024;
const DEOPT_HANDLER: u64 = 900;

pub struct FakeJvm {
    pub layout: JvmLayout,
    pub registers: Registers,
    /// The frames on the stack, outermost first: kind, target and offset.
    pub frames: Vec<(FrameKind, u64, u32)>,
    pub reads: Cell<u64>,
    bytes: Vec<u8>,
}

impl Machine for &FakeJvm {
    fn read(self, address: u64, into: &mut [u8]) {
        self.reads.set(self.reads.get() + 1);
        let start = address.wrapping_sub(MEMORY.start) as usize;
        match self.bytes.get(start..).and_then(|rest| rest.get(..into.len())) {
            Some(bytes) => into.copy_from_slice(bytes),
            None => into.fill(0),
        }
    }

    fn repeat(self, times: u32, step: impl FnMut(u32) -> bool) {
        (0..times).all(step);
    }
}

fn frame_words(blob: u64) -> u64 {
    2 + blob % 8 * 2
}

impl FakeJvm {
    /// A thread with `depth` frames of every kind, stopped in the body of the innermost.
    pub fn new(rng: &mut Rng, depth: usize) -> Self {
        let bytes = vec![0; MEMORY.length as usize];
        let (registers, reads) = (Registers::default(), Cell::new(0));
        let mut jvm = Self { layout: layout(), registers, frames: Vec::new(), reads, bytes };
        jvm.write(NAME, u64::from_le_bytes(*b"nmethod\0"));
        for blob in 0..BLOBS {
            let block = HEAP + blob * BLOB_BYTES;
            // Used; name; size and frame; code offset; compile id; deopt handlers; original pc.
            let sizes = (BLOB_BYTES - 8) | frame_words(blob) << 32;
            let header = [1, NAME, sizes, 64 << 32, 100 + blob, DEOPT_HANDLER, 0];
            header.iter().zip((block..).step_by(8)).for_each(|(word, at)| jvm.write(at, *word));
            // A map that takes several hops, as after blocks have merged.
            jvm.write(SEGMENT_MAP + blob * 8, u64::from_le_bytes([0, 1, 2, 1, 2, 1, 2, 3]));
            jvm.write(METHODS + blob * 256 + 8, METHODS + blob * 256 + 64);
        }
        jvm.registers.sp = STACK.end() - 64;
        jvm.enter_java(false);
        for _ in 0..depth {
            if !jvm.frames.is_empty() && rng.u8(..16) == 0 {
                jvm.enter_java(true);
            }
            jvm.call(rng);
        }
        jvm
    }

    pub fn write(&mut self, address: u64, word: u64) {
        let start = (address - MEMORY.start) as usize;
        self.bytes[start..start + 8].copy_from_slice(&word.to_le_bytes());
    }

    fn push(&mut self, word: u64) {
        self.registers.sp -= 8;
        self.write(self.registers.sp, word);
    }

    /// The VM calls Java, and keeps the anchor of the frames before in a wrapper.
    fn enter_java(&mut self, anchored: bool) {
        let Registers { sp, pc, rbp, .. } = self.registers;
        let anchor = if anchored { [sp, pc, rbp] } else { [0; 3] };
        anchor.iter().rev().for_each(|word| self.push(*word));
        let wrapper = self.registers.sp;
        self.registers.rbp = wrapper - 32;
        self.registers.sp = self.registers.rbp - 40;
        self.push(wrapper);
        self.registers.pc = CALL_STUB_RETURN;
    }

    fn call(&mut self, rng: &mut Rng) {
        let (sender_sp, index) = (self.registers.sp, rng.u64(..BLOBS));
        let mut return_pc = self.registers.pc;
        if let Some((FrameKind::COMPILED, blob, _)) = self.frames.last().copied()
            && return_pc != CALL_STUB_RETURN
            && frame_words((blob - HEAP) / BLOB_BYTES) > 2
            && rng.u8(..8) == 0
        {
            self.write(sender_sp, return_pc);
            return_pc = blob + DEOPT_HANDLER;
        }
        if rng.bool() {
            self.push(return_pc);
            self.push(self.registers.rbp);
            (2..frame_words(index)).for_each(|_| self.push(0));
            let (blob, offset) = (HEAP + index * BLOB_BYTES + 8, rng.u32(100..800));
            (self.registers.pc, self.registers.rbp) = (blob + u64::from(offset), rng.u64(..));
            self.frames.push((FrameKind::COMPILED, blob, offset));
            return;
        }
        (0..rng.u8(..4)).for_each(|_| self.push(0));
        self.push(return_pc);
        self.push(self.registers.rbp);
        self.registers.rbp = self.registers.sp;
        let (method, bci) = (METHODS + index * 256, rng.u32(..100));
        for word in [sender_sp, 0, method, 0, 0, 0, 0, method + 64 + 56 + u64::from(bci), 0] {
            self.push(word);
        }
        self.registers.pc = INTERPRETER + 0x800;
        self.frames.push((FrameKind::INTERPRETED, method, bci));
    }

    pub fn walker(&self) -> Box<Walker> {
        let mut walker = Box::new(Walker::zeroed());
        (walker.thread, walker.registers) =
            (JavaThread { address: THREAD, stack: STACK }, self.registers);
        walker
    }

    /// A collection frees all code, and other compilations take the same places.
    pub fn replace_code(&mut self) {
        self.write(COLLECTIONS, 1);
        (0..BLOBS).for_each(|blob| self.write(HEAP + blob * BLOB_BYTES + 32, 500 + blob));
    }

    /// Makes the thread call a further method, and stops it at that method's entry.
    pub fn enter_callee(&mut self) {
        self.push(self.registers.pc);
    }

    /// A value that is likely to mean something here.
    pub fn tempting_word(&self, rng: &mut Rng) -> u64 {
        match rng.u8(..8) {
            0 => rng.u64(..),
            1 => [0, 1, u64::MAX, u64::MAX - 7, CALL_STUB_RETURN, THREAD][rng.usize(..6)],
            2 | 3 => {
                rng.u64(self.registers.sp.clamp(STACK.start, STACK.end() - 8)..STACK.end()) & !7
            }
            4 => rng.u64(..256),
            _ => rng.u64(MEMORY.start..STACK.start),
        }
    }

    pub fn scribble(&mut self, rng: &mut Rng) {
        let on_stack =
            rng.u64(self.registers.sp.clamp(STACK.start, STACK.end() - 16)..STACK.end() - 8);
        let in_header = HEAP + rng.u64(..BLOBS) * BLOB_BYTES + rng.u64(..56);
        let places = [
            on_stack,
            in_header,
            SEGMENT_MAP + rng.u64(..256),
            THREAD + rng.u64(..96),
            rng.u64(MEMORY.start..STACK.start),
        ];
        self.write(places[rng.usize(..places.len())] & !7, self.tempting_word(rng));
    }
}

fn layout() -> JvmLayout {
    let mut layout = JvmLayout {
        code_cache: Span::between(INTERPRETER, SEGMENT_MAP),
        interpreter: Span::between(INTERPRETER, HEAP),
        method_entries: Span { start: INTERPRETER, length: 0x400 },
        call_stub_return: CALL_STUB_RETURN,
        collections: COLLECTIONS,
        code_key: 1 << 40,
        method_const_method: 8,
        const_method_bytes: 56,
        bcp_below_fp: 64,
        ..JvmLayout::default()
    };
    let memory = Span { start: HEAP, length: BLOBS * BLOB_BYTES };
    layout.heaps[0] = CodeHeap { memory, segment_map: SEGMENT_MAP, segment_shift: 7 };
    layout.blob = BlobLayout {
        block_bytes: 8,
        header_bytes: 56,
        name: 8,
        size: 16,
        frame_words: 20,
        frame_complete: 24,
        code_begin: 28,
        compile_id: 32,
        deopt_handler: 40,
        deopt_mh_handler: 44,
        original_pc: 48,
        ..BlobLayout::default()
    };
    layout.thread = ThreadLayout {
        state: 24,
        deoptimising: 32,
        object: 40,
        mounted: 48,
        ..ThreadLayout::default()
    };
    layout
}
