//! The recording: the only thing that capture and analysis have in common.
//!
//! `docs/recording-format.md` describes the file. [`Writer`] appends to one, and [`Trace`] reads
//! any number of them as one.

mod entry;
mod file;
mod folder;
mod model;
mod other_costs;
mod pod;
mod request;
mod sample_count;
mod sampling;
mod slow;
mod stacks;
mod throttled;
mod trace;
mod weights;
mod writer;

#[cfg(test)]
mod tests;

pub use file::{Chunks, FORMAT_VERSION, FormatError};
pub use folder::{EXTENSION, recordings_in};
pub use model::*;
#[doc(hidden)]
pub use other_costs::{COMPILATIONS_UNREAD, OtherCosts, START_UP_NS};
#[doc(hidden)]
pub use pod::Pod;
#[doc(hidden)]
pub use request::{Request, Served};
pub(crate) use sample_count::SampleCount;
#[doc(hidden)]
pub use sampling::{
    CallSpan, Draw, EARLY_NS, INTERPRETER_SLOWDOWN, InProgress, MAX_WALKED_FRAMES, Reach,
    SampleContext, Trigger, pool_of,
};
pub(crate) use slow::MIN_THRESHOLD_NS;
#[doc(hidden)]
pub use slow::{
    Activity, FIRST_VIRTUAL_TID, Holder, SlowCall, SlowExit, SlowPart, WORK_NOT_FOLLOWED,
    slow_threshold_ns,
};
#[doc(hidden)]
pub use throttled::Throttled;
pub use trace::{Call, Trace};
pub(crate) use trace::{Catalog, Owner};
pub use weights::CountCheck;
pub(crate) use weights::{Estimate, LastingFrame, student_95};
pub use writer::Writer;
