//! Decides what to watch next: by the samples, or by the methods that the user named.

mod interest;
mod matcher;
mod named;
mod plan;
mod sampled;

pub use named::Named;
pub use plan::WindowPlan;
pub use sampled::Sampled;
use trace4j_ebpf::window::Status;

/// The invocations in a window, unless the user says otherwise. Fewer would spend the budget on
/// arming; more would leave too few windows to go round the methods.
const DEFAULT_LENGTH: u32 = 32;

/// How a window went, for the scheduler to learn from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Catch {
    pub status: Status,
    /// Timed calls of the target, and their time.
    pub calls: u32,
    pub wall_ns: u64,
    pub other_calls: u32,
    pub slowed_io: bool,
    /// What it took from the budget.
    pub cost_ns: u64,
    /// When it ceased to take calls.
    pub closed_ns: u64,
}
