//! What a recording says of how its windows were chosen, from format 2 on. Weights rest on it.

use std::hash::Hasher;

use serde::{Deserialize, Serialize};

use super::model::{JvmId, MethodId};

/// While its calls are timed, the interpreter can be slower by this share.
pub const INTERPRETER_SLOWDOWN: f64 = 0.1;

/// So much of a thread's CPU time after an idle sleep is early. No call is long by then.
pub const EARLY_NS: u64 = 500_000;

/// The deepest stack that the kernel walks, and so the most calls that a thread is seen to be in.
pub const MAX_WALKED_FRAMES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trigger {
    /// Its thread and its time were drawn beforehand, whatever the thread would be doing then.
    Timer,
    /// A sample was drawn, and then a method on its stack.
    Sample,
}

/// How one part of a window came to be watched. It follows the window's own fields.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Draw {
    pub trigger: Trigger,
    /// The probability that this time, or this sample, would be watched for the target.
    pub probability: f32,
    /// The factor in that for drawing the target among other methods.
    pub method_probability: f32,
    /// If it filled up early, the time from its opening that it was drawn for; else 0. In an order
    /// it is that time in any case, or 0 where the window has no set end.
    pub planned_ns: u64,
    /// Time before it that no draw could cover, over the probability of drawing its target.
    pub unreached_ns: u64,
    /// The context switches of its thread.
    pub switches: u32,
    /// `None` where the window could not tell, and in all parts but the first.
    pub in_progress: Option<InProgress>,
    /// `None` unless it timed every call of the target. It is stored after the other fields.
    #[serde(skip)]
    pub span: Option<CallSpan>,
}

impl Draw {
    /// A window that fills with fewer calls says nothing of their rate in the rest of its time.
    pub const CALLS_FOR_A_RATE: usize = 3;

    pub fn new(trigger: Trigger, time_probability: f64, method_probability: f64) -> Self {
        let probability = (time_probability * method_probability) as f32;
        Self {
            method_probability: method_probability as f32,
            trigger,
            probability,
            planned_ns: 0,
            unreached_ns: 0,
            switches: 0,
            in_progress: None,
            span: None,
        }
    }
}

/// For how long a call of the target that began before the window went on in it; zeros for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InProgress {
    pub wall_ns: u64,
    pub cpu_ns: u64,
}

/// What a window's thread did while it made the window's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallSpan {
    /// These two are from the start of the first call to the start of the last.
    pub allocated_bytes: Option<u64>,
    pub idle_sleeps: u32,
    /// The part of the calls' CPU time that was within [`EARLY_NS`] of an idle sleep.
    pub early_cpu_ns: u64,
}

/// What a sample's thread had been doing. It follows the sample's own fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SampleContext {
    /// Within [`EARLY_NS`] of an idle sleep.
    pub is_early: Option<bool>,
    /// Since the thread's previous sample.
    pub allocated_kib: Option<u32>,
}

/// What a timer could have drawn in one JVM, since the previous such record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reach {
    pub jvm: JvmId,
    /// The time of all its Java threads, and of those among them that could not be armed.
    pub thread_ns: u64,
    pub unarmed_thread_ns: u64,
    /// For each method, its samples on threads and at times for which it could have been drawn.
    pub samples: Vec<(MethodId, u32)>,
}

/// Threads whose names differ only in their numbers are taken to be one pool, and to be alike.
pub fn pool_of(thread_name: &str) -> u64 {
    let mut hasher = rustc_hash::FxHasher::default();
    let others = thread_name.bytes().filter(|byte| !byte.is_ascii_digit());
    others.for_each(|byte| hasher.write_u8(byte));
    hasher.finish()
}
