//! What a recording means. `docs/analysis.md` describes the methods.
//!
//! Everything here computes and nothing prints. It knows only [`crate::recording::Trace`].

mod distribution;
mod metric;
mod names;
pub mod synthetic;
mod view;

pub use distribution::{Distribution, Moments, Summary};
pub use metric::Metric;
pub use names::find_methods;
pub use view::{Filter, Moment, View};
