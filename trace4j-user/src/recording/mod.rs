//! The recording: the only thing that capture and analysis have in common.
//!
//! `docs/recording-format.md` describes the file. [`Writer`] appends to one, and [`Trace`] reads
//! any number of them as one.

mod file;
mod model;
mod trace;
mod weights;
mod writer;

#[cfg(test)]
mod tests;

pub use file::{Chunks, FORMAT_VERSION, FormatError};
pub use model::*;
pub use trace::{Call, Trace};
pub use writer::Writer;

/// The extension by which recordings are found in a folder.
pub const EXTENSION: &str = "t4j";
