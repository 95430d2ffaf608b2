//! What HotSpot keeps in its memory, read from outside.

mod memory;
mod vmstructs;

pub use memory::Memory;
pub use vmstructs::{Unsupported, VmStructs};
