//! `cargo xtask`: builds, tests, measures and packages trace4j. See `docs/development.md`.

mod bench;
mod cargo;
mod dist;
mod ebpf;
mod host;
mod jdk;
mod lint;
mod process;
mod run;
mod soak;
mod test;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Builds, tests, measures and packages trace4j.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build target/release/trace4j
    Build,
    /// Build trace4j, and run it as root
    Run(run::Options),
    /// Run the tests, the end-to-end ones as root
    Test(test::Options),
    /// Run the formatters, linters and type checkers
    Lint(lint::Options),
    /// Run the kernel tests on older kernels, in QEMU
    Vm(vm::Options),
    /// Measure what tracing costs, beside JFR and async-profiler
    Bench(bench::Options),
    /// Run the daemon for 20 minutes among JVMs that come and go
    Soak(soak::Options),
    /// Build the Debian package and the tarball into target/dist
    Dist(dist::Options),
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
        Task::Build => eprintln!("built {}", cargo::release(&sh)?.display()),
        Task::Run(options) => run::run(&sh, &options)?,
        Task::Test(options) => test::run(&sh, &options)?,
        Task::Lint(options) => lint::run(&sh, &options)?,
        Task::Vm(options) => vm::run(&sh, &options)?,
        Task::Bench(options) => bench::run(&sh, &options)?,
        Task::Soak(options) => soak::run(&sh, &options)?,
        Task::Dist(options) => dist::run(&sh, &options)?,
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
