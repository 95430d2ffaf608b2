//! What a recording means. `docs/analysis.md` and `docs/diff.md` describe the methods.
//!
//! Everything here computes and nothing prints. It knows only [`crate::recording::Trace`].

mod counts;
pub mod diff;
mod distribution;
mod estimate;
pub mod explain;
mod intervals;
pub mod jit;
mod metric;
mod names;
mod paths;
pub mod phases;
mod profile;
mod ranges;
pub mod report;
pub(crate) mod request_filter;
mod shape;
#[doc(hidden)]
pub mod slow;
pub mod synthetic;
mod tail;
mod timeline;
#[cfg(test)]
pub(crate) mod unmounted_tests;
mod view;
mod waiting;

#[doc(hidden)]
pub use counts::{Counted, Counts};
pub use distribution::{Distribution, Moments, Summary};
pub use estimate::Bounds;
#[doc(hidden)]
pub use estimate::{AllCalls, Timed, nearest};
use intervals::Evidence;
pub use intervals::{Interval, Intervals};
pub use metric::Metric;
pub(crate) use names::lacks_inlined_frames;
pub use names::{Subject, find_methods, parameters, short_name};
pub use paths::{Site, chain};
pub(crate) use profile::{PARTLY_INLINED_SHARE, is_partly_inlined};
pub use profile::{TimeSplit, ratio};
#[doc(hidden)]
pub use ranges::Count;
pub(crate) use ranges::show_ratio;
pub(crate) use shape::MIN_WINDOWS;
pub use view::{Filter, Moment, View};
