//! Turns the kernel's frames into call paths with names and lines.

mod agent_code;
mod java_method;
mod live_code;
mod namer;
pub mod native;
mod origins;
mod paths;

use std::rc::Rc;

pub use java_method::{JavaMethod, class_name};
pub use live_code::Code;
pub use namer::{NamedStack, Namer, PhysicalFrame, ResolvedCallee};
pub(crate) use origins::Origins;
pub use paths::{Location, Node, Path, Paths, Symbol, Written};
use trace4j_ebpf::records::Frame;

use crate::recording::Tier;

/// What is running at a pc of a compiled method.
struct Scopes {
    tier: Tier,
    /// Outermost first, each with its bytecode index; never empty.
    methods: Vec<(Rc<JavaMethod>, i32)>,
    /// The JVM kept no record of the call or the loop here, so its line and any further inlined
    /// methods are unknown.
    is_unrecorded: bool,
}

/// Knows compiled code. The JVM's memory has it from the moment it runs, and is all there is
/// without the agent; the agent's copy comes late, but outlives the code and the JVM.
trait CodeSource {
    fn scopes(&mut self, frame: &Frame, paths: &mut Paths) -> Option<Scopes>;
}
