//! `cargo xtask`: builds, tests, measures and packages trace4j. See `docs/development.md`.

mod ebpf;
mod host;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Builds, tests, measures and packages trace4j.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the committed eBPF object
    Ebpf(ebpf::Options),
}

fn run() -> Result<ExitCode> {
    if ebpf::is_wrapping_rustc() {
        return ebpf::wrap_rustc();
    }
    let task = Task::parse();
    let sh = host::shell()?;
    match task {
        Task::Ebpf(options) => ebpf::run(&sh, &options)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}
