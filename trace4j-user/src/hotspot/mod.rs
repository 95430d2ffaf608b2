//! What HotSpot keeps in its memory, read from outside.

mod classes;
mod code;
mod exits;
mod heap;
mod hierarchy;
mod layout;
mod leaf_calls;
mod leaked_scopes;
mod locks;
mod memory;
mod methods;
mod offsets;
mod stacks;
mod threads;
mod unrecorded_loops;
mod vmstructs;

pub use classes::ClassScanner;
pub use code::Nmethod;
pub use exits::Exits;
pub(crate) use heap::{Field, Heap, Object, is_named};
pub(crate) use hierarchy::{MAX_INHERITED_METHODS, Member, Signature};
pub(crate) use locks::Owner;
pub use memory::Memory;
pub use methods::{MethodInfo, MethodState};
pub use threads::ThreadInfo;
use trace4j_ebpf::layout::JvmLayout;
use trace4j_ebpf::machine::Machine;
pub use vmstructs::{Unsupported, VmStructs};

/// One running JVM. Its memory changes under every read, so every answer is optional.
pub struct Hotspot {
    pub memory: Memory,
    pub layout: JvmLayout,
    /// The collector updates the references on a stack while its thread runs.
    pub(crate) moves_concurrently: bool,
    pub(crate) compiles_with_graal: bool,
    offsets: offsets::Offsets,
    locks: locks::LockOffsets,
    heap: Option<heap::HeapLayout>,
}

impl Hotspot {
    /// Fails on a JVM that is still starting as on one that is not understood.
    pub fn new(memory: Memory, tables: &VmStructs) -> Result<Self, Unsupported> {
        let flags = offsets::Flags::read(&memory, tables)?;
        let offsets = offsets::Offsets::read(&memory, tables, &flags)?;
        let layout = layout::read(&memory, tables, &flags)?;
        let (locks, moves_concurrently) =
            (locks::LockOffsets::read(tables), flags.zgc || flags.shenandoah);
        let heap = heap::HeapLayout::read(&memory, tables, &flags);
        let compiles_with_graal = flags.graal;
        let mut jvm =
            Self { memory, layout, moves_concurrently, compiles_with_graal, offsets, locks, heap };
        jvm.layout.collections = jvm.offsets.total_collections;
        jvm.layout.names = jvm.name_layout(tables, &flags)?;
        Ok(jvm)
    }

    /// Classes are unloaded only by a collection that begins after their last use.
    pub fn collections(&self) -> Option<u32> {
        self.memory.read(self.offsets.total_collections)
    }

    /// A field of a structure whose address is untrusted.
    fn field<T: bytemuck::Pod>(&self, base: u64, offset: u64) -> Option<T> {
        self.memory.read(base.checked_add(offset)?)
    }

    fn pointer(&self, base: u64, offset: u64) -> Option<u64> {
        self.field(base, offset).filter(|pointer| *pointer != 0)
    }
}

impl Machine for &Memory {
    fn read(self, address: u64, into: &mut [u8]) {
        let bytes = self.up_to(address, into.len());
        if bytes.len() == into.len() { into.copy_from_slice(&bytes) } else { into.fill(0) }
    }

    fn repeat(self, times: u32, step: impl FnMut(u32) -> bool) {
        (0..times).all(step);
    }
}

/// A copy of a structure, to take several fields from with one read.
struct Fields(Vec<u8>);

impl Fields {
    fn get<T: bytemuck::Pod>(&self, offset: u64) -> Option<T> {
        let bytes = self.0.get(usize::try_from(offset).ok()?..)?.get(..size_of::<T>())?;
        Some(bytemuck::pod_read_unaligned(bytes))
    }
}

/// HotSpot's variable-length integers. From JDK 20 on they avoid the byte 0: `excluded` is 1.
fn read_unsigned5(bytes: &mut &[u8], excluded: u8) -> Option<u32> {
    let mut sum = 0u32;
    for index in 0..5 {
        let byte = *bytes.split_off_first()?;
        sum = sum.wrapping_add(u32::from(byte.checked_sub(excluded)?).wrapping_shl(6 * index));
        if byte < 192 {
            break;
        }
    }
    Some(sum)
}
