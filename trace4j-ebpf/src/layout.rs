//! Where one JVM keeps what the kernel reads. The loader fills this in from VMStructs.

use bytemuck::{Pod, Zeroable};

use crate::hash::mix;
use crate::machine::{Machine, at};

/// Non-method code, profiled code and non-profiled code, and one to spare.
pub const MAX_CODE_HEAPS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub start: u64,
    pub length: u64,
}

impl Span {
    pub fn between(start: u64, end: u64) -> Self {
        Self { start, length: end.saturating_sub(start) }
    }

    #[inline(always)]
    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.length
    }

    #[inline(always)]
    pub fn end(&self) -> u64 {
        self.start.wrapping_add(self.length)
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CodeHeap {
    pub memory: Span,
    pub segment_map: u64,
    pub segment_shift: u64,
}

/// Offsets in a code blob's header, counted from its `HeapBlock`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct BlobLayout {
    pub block_bytes: u32,
    pub header_bytes: u32,
    pub used: u32,
    pub name: u32,
    pub size: u32,
    pub frame_words: u32,
    pub frame_complete: u32,
    pub code_begin: u32,
    pub compile_id: u32,
    pub deopt_handler: u32,
    pub deopt_mh_handler: u32,
    pub original_pc: u32,
    /// Nonzero where `code_begin` and the handlers are pointers (JDK 11 to 22), not offsets.
    pub holds_pointers: u32,
    pub frame_complete_is_short: u32,
}

/// Offsets in a `JavaThread`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ThreadLayout {
    pub anchor: u32,
    pub state: u32,
    pub stack_base: u32,
    pub stack_size: u32,
    pub deoptimising: u32,
    pub allocated_bytes: u32,
    /// The buffer's top is in the next word.
    pub tlab_start: u32,
    /// The monitor that it is waiting to enter.
    pub pending_monitor: u32,
    pub object: u32,
    /// Nonzero where `object` points at a cell that holds the reference (JDK 16 on).
    pub object_is_handle: u32,
    /// The handle of the mounted thread; 0 before virtual threads.
    pub mounted: u32,
    pub in_java_state: u32,
}

/// How to get from a `java.lang.Thread` to the bytes of its name.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct NameLayout {
    pub reference_base: u64,
    pub reference_shift: u32,
    pub references_are_narrow: u32,
    /// 0 where names are not to be read.
    pub thread_name: u32,
    pub string_value: u32,
    /// 0 where strings are arrays of `char` (JDK 8).
    pub string_coder: u32,
    pub array_length: u32,
    pub array_data: u32,
    pub unused: u32,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct JvmLayout {
    pub code_cache: Span,
    pub heaps: [CodeHeap; MAX_CODE_HEAPS],
    pub interpreter: Span,
    /// The codelets that build an interpreted frame.
    pub method_entries: Span,
    /// The codelet that unwinds an interpreted frame for an exception.
    pub exception_handling: Span,
    pub call_stub_return: u64,
    /// The address of the count of collections.
    pub collections: u64,
    /// Random, and 0 where code can be freed without that count changing.
    pub code_key: u64,
    pub names: NameLayout,
    pub blob: BlobLayout,
    pub thread: ThreadLayout,
    pub call_wrapper_anchor: u32,
    pub method_const_method: u32,
    pub const_method_bytes: u32,
    pub const_method_code_size: u32,
    /// How far below an interpreted frame's fp its bytecode pointer is.
    pub bcp_below_fp: u32,
    /// Of the word in an object's header that holds its class.
    pub object_class: u32,
    pub const_method_pool: u32,
    pub pool_holder: u32,
    pub class_name: u32,
    /// Of 16 random bits in a `Symbol`. Like its length, they are in its first word.
    pub symbol_hash: u32,
    pub symbol_length: u32,
    pub symbol_body: u32,
}

impl JvmLayout {
    /// Tells a method from one that is later loaded at the same addresses, as happens within
    /// milliseconds where classes of one shape come and go. The random bits of the class's name
    /// alone would confuse one pair in 65,536, so its address and its end count too.
    #[inline(never)]
    pub fn method_id(&self, machine: impl Machine, const_method: u64) -> u32 {
        let pool: u64 = machine.value(at(const_method, self.const_method_pool));
        let class: u64 = machine.value(at(pool, self.pool_holder));
        let name: u64 = machine.value(at(class, self.class_name));
        let header: u64 = machine.value(name);
        let field = |offset: u32| u32::from(header.wrapping_shr(offset.wrapping_mul(8)) as u16);
        let length = field(self.symbol_length);
        let last_word = at(name, self.symbol_body.wrapping_add(length)).wrapping_sub(8);
        // A short name's last word begins in the header, whose count of references changes.
        let end = machine.value::<u64>(last_word).wrapping_shr(8 * 8u32.saturating_sub(length));
        // The index of the method's name follows. A class may come back with other methods.
        let size_and_name: u32 = machine.value(at(const_method, self.const_method_code_size));
        let shape = u64::from(field(self.symbol_hash)) << 32 | u64::from(size_and_name);
        (mix(mix(mix(mix(0, const_method), name), end), shape) >> 32) as u32
    }
}
