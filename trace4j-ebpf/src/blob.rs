//! Finds the code blob that holds a pc, through the code heap's segment map.

use bytemuck::{Pod, Zeroable};

use crate::layout::{BlobLayout, JvmLayout};
use crate::machine::{Machine, at};

/// The largest header of a supported JDK, with its `HeapBlock`, is 392 bytes.
pub const HEADER_WORDS: usize = 128;

const FREE_SEGMENT: u8 = 0xFF;

/// HotSpot lets the map fragment as blocks merge, so chains grow well past what sizes explain.
const MAX_HOPS: u32 = 256;

shared_enum!(BlobKind {
    NONE = 0,
    /// Compiled Java code, or the wrapper of a native method.
    METHOD = 1,
    /// Vtable and itable stubs.
    DISPATCH = 2,
    /// Between the interpreter's calling convention and the compilers'.
    ADAPTER = 3,
    INLINE_CACHE = 4,
    STUB = 5,
});

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Blob {
    pub address: u64,
    /// The name of the previous blob, to save reading it again.
    name: u64,
    name_kind: BlobKind,
    pub kind: BlobKind,
    block: u64,
    segment: u64,
    header: [u32; HEADER_WORDS],
}

impl Blob {
    /// Must come before the first `find` in another process.
    #[inline(always)]
    pub fn forget(&mut self) {
        self.name = 0;
        self.name_kind = BlobKind::NONE;
    }

    /// Leaves `kind` at `NONE` if no live blob holds the pc.
    #[inline(never)]
    pub fn find(&mut self, machine: impl Machine, jvm: &JvmLayout, pc: u64) {
        self.kind = BlobKind::NONE;
        self.block = 0;
        let Some(heap) = jvm.heaps.iter().find(|heap| heap.memory.contains(pc)) else { return };
        self.segment = pc.wrapping_sub(heap.memory.start) >> (heap.segment_shift & 31);
        machine.repeat(MAX_HOPS, |_| {
            let back: u8 = machine.value(heap.segment_map.wrapping_add(self.segment));
            if back == 0 {
                let offset = self.segment << (heap.segment_shift & 31);
                self.block = heap.memory.start.wrapping_add(offset);
            }
            self.segment = self.segment.wrapping_sub(u64::from(back));
            back != 0 && back != FREE_SEGMENT
        });
        if !heap.memory.contains(self.block) {
            return;
        }
        let layout = &jvm.blob;
        let length = layout.header_bytes as usize % (HEADER_WORDS * 4);
        machine.read(self.block, &mut bytemuck::bytes_of_mut(&mut self.header)[..length]);
        self.address = at(self.block, layout.block_bytes);
        let inside = pc.wrapping_sub(self.address) < u64::from(self.field(layout.size));
        if self.field(layout.used) as u8 == 0 || !inside {
            return;
        }
        let name = self.pointer(layout.name);
        if name != self.name {
            self.name = name;
            self.name_kind = match &machine.value::<u32>(name).to_le_bytes() {
                b"nmet" | b"nati" => BlobKind::METHOD,
                b"vtab" => BlobKind::DISPATCH,
                b"I2C/" => BlobKind::ADAPTER,
                b"Inli" => BlobKind::INLINE_CACHE,
                _ => BlobKind::STUB,
            };
        }
        self.kind = self.name_kind;
    }

    #[inline(always)]
    pub fn field(&self, offset: u32) -> u32 {
        self.header[offset as usize / 4 % HEADER_WORDS]
    }

    #[inline(always)]
    pub fn pointer(&self, offset: u32) -> u64 {
        u64::from(self.field(offset)) | u64::from(self.field(offset.wrapping_add(4))) << 32
    }

    /// A field that is a pointer in some JDKs and an offset from the blob in others.
    #[inline(always)]
    pub fn location(&self, layout: &BlobLayout, offset: u32) -> u64 {
        if layout.holds_pointers != 0 {
            self.pointer(offset)
        } else {
            at(self.address, self.field(offset))
        }
    }

    /// With the return address; 0 for code without a frame of a fixed size.
    #[inline(always)]
    pub fn frame_bytes(&self, layout: &BlobLayout) -> u32 {
        let words = self.field(layout.frame_words);
        if words < 1 << 20 { words * 8 } else { 0 }
    }

    /// The pc from which the frame is fully built.
    #[inline(always)]
    pub fn frame_complete(&self, layout: &BlobLayout) -> u64 {
        let word = self.field(layout.frame_complete);
        let offset = if layout.frame_complete_is_short != 0 {
            i64::from((word >> (layout.frame_complete % 4 * 8)) as i16)
        } else {
            i64::from(word as i32)
        };
        self.location(layout, layout.code_begin).wrapping_add_signed(offset)
    }

    #[inline(always)]
    pub fn is_deopt_handler(&self, layout: &BlobLayout, pc: u64) -> bool {
        pc == self.location(layout, layout.deopt_handler)
            || pc == self.location(layout, layout.deopt_mh_handler)
    }
}
