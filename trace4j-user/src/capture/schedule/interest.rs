//! What samples and windows have shown of one method, and so how much a further window is worth.

use super::{Catch, DEFAULT_LENGTH};
use crate::recording::RESOLUTION_NS;

/// Until a method has this many timed calls, it goes first.
const CALLS_FOR_A_FIRST_LOOK: u32 = 32;

/// A window that has seen no call gives up after so much of its thread's CPU time; one that has,
/// after `MAX_CPU_NS`.
const PATIENCE_NS: u64 = 25_000_000;
pub(super) const MAX_CPU_NS: u64 = 400_000_000;

/// After each window that stays empty, the rest and the patience for the next one triple.
const FIRST_REST_NS: u64 = 300_000_000;
const MAX_EMPTY_STREAK: u32 = 4;

/// A window uses up two things, and this much of either is one turn.
const COST_PER_TURN_NS: f32 = 1e6;
const OCCUPANCY_PER_TURN_NS: f32 = 60e6;

/// So that a window that could not be opened, or that cost nothing, counts too.
const LEAST_TURN: f32 = 0.25;

#[derive(Default)]
pub(super) struct Interest {
    pub samples: f32,
    /// Those in which it was the innermost method.
    pub own_samples: f32,
    pub last_sample: u32,
    turns: f32,
    pub calls: u32,
    pub mean_ns: u64,
    /// Of its thread, from one call to the next.
    interval_cpu_ns: u64,
    pub empty_streak: u32,
    rest_until_ns: u64,
    pub windows_since_nested: u32,
    pub fruitless_nestings: u32,
    /// Data watchpoints would slow it.
    pub does_io: bool,
    /// Its last slot window caught only other methods.
    pub eludes_slots: bool,
}

impl Interest {
    pub fn has_had_first_look(&self) -> bool {
        self.calls >= CALLS_FOR_A_FIRST_LOOK
    }

    pub fn is_resting(&self, now_ns: u64) -> bool {
        now_ns < self.rest_until_ns
    }

    /// A slot cannot tell the callee behind a method handle, so one miss there proves nothing.
    pub fn needs_own_watches(&self) -> bool {
        self.calls == 0 && (self.fruitless_nestings > 0 || self.eludes_slots)
    }

    /// How much of its thread's CPU time a window waits for a first call.
    pub fn patience_ns(&self) -> u64 {
        (PATIENCE_NS * 3u64.pow(self.empty_streak))
            .max(3 * self.mean_ns.max(self.interval_cpu_ns))
            .min(MAX_CPU_NS)
    }

    /// Longer windows spend less on arming, which pays once a method is known to fill them.
    pub fn usual_length(&self) -> u32 {
        DEFAULT_LENGTH * if self.has_had_first_look() { 2 } else { 1 }
    }

    pub fn cpu_ns_for_a_look(&self) -> u64 {
        self.interval_cpu_ns * u64::from(CALLS_FOR_A_FIRST_LOOK)
    }

    pub fn score(&self) -> f32 {
        let factor = match self.has_had_first_look() {
            false => 4.0,
            true if self.mean_ns < RESOLUTION_NS / 2 => 0.3,
            true => 1.0,
        };
        factor * self.samples / (self.turns + 0.5)
    }

    pub fn begin_turn(&mut self) {
        self.turns += LEAST_TURN;
    }

    pub fn end_turn(&mut self, catch: &Catch, occupied_ns: u64) {
        self.turns += catch.cost_ns as f32 / COST_PER_TURN_NS;
        self.turns += occupied_ns as f32 / OCCUPANCY_PER_TURN_NS;
        self.does_io |= catch.slowed_io;
        if catch.calls > 0 {
            self.calls = self.calls.saturating_add(catch.calls);
            self.mean_ns = catch.wall_ns / u64::from(catch.calls);
            self.interval_cpu_ns = occupied_ns / u64::from(catch.calls);
            self.empty_streak = 0;
        }
    }

    pub fn rest(&mut self, now_ns: u64) {
        self.rest_until_ns = now_ns + FIRST_REST_NS * 3u64.pow(self.empty_streak);
        self.empty_streak = (self.empty_streak + 1).min(MAX_EMPTY_STREAK);
    }

    pub fn halve(&mut self) {
        for count in [&mut self.samples, &mut self.own_samples, &mut self.turns] {
            *count /= 2.0;
        }
    }
}
