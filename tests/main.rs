//! End-to-end tests: the real binary against Java programs with known answers.
//!
//! Each topic is a module with a `trials` function. `docs/testing.md` says how to run them.

#[allow(dead_code, unused_imports, reason = "no one topic uses all of it")]
mod support;

mod doctor;
mod programs;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Tests that ran side by side would disturb each other's timing.
    arguments.test_threads = Some(1);

    let mut trials: Vec<Trial> = Vec::new();
    trials.extend(doctor::trials());
    trials.extend(programs::trials());
    libtest_mimic::run(&arguments, trials).exit_code()
}
