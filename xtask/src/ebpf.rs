//! Builds the eBPF programs into the committed object, so that users need only stable Rust.
//!
//! The same sources, dependencies and tool versions give the same bytes in any folder, which is
//! how `--check` knows that the object is stale.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::host;

const OBJECT: &str = "trace4j-ebpf/trace4j.bpf.o";
const PROGRAMS: &str = "trace4j-programs";
/// In Rust 1.95 this pass deletes a comparison whose result is both branched on and used as a
/// number: <https://github.com/rust-lang/rust/issues/158206>.
const WITHOUT_A_FAULTY_PASS: &str = "-Zmir-enable-passes=-SimplifyComparisonIntegral";

const TARGET: &str = "bpfel-unknown-none";
const LINKER_VERSION: &str = "0.13.0";
/// The linker reads rustc's bitcode, so its LLVM must be at least as new as rustc's.
const LLVM_MAJOR: &str = "22";
const WRAPPER_MARK: &str = "TRACE4J_XTASK_WRAPS_RUSTC";

#[derive(clap::Args)]
pub struct Options {
    /// Change nothing, and fail if the committed object is stale
    #[arg(long)]
    check: bool,
    /// Lint the programs instead, with warnings denied
    #[arg(long, conflicts_with = "check")]
    clippy: bool,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    match options {
        Options { clippy: true, .. } => clippy(sh),
        Options { check: true, .. } => check(sh),
        _ => update(sh),
    }
}

pub fn clippy(sh: &Shell) -> Result<()> {
    Ok(cargo(sh, "clippy")?.args(["--", "-D", "warnings"]).run()?)
}

pub fn check(sh: &Shell) -> Result<()> {
    if !is_committed(sh, &build(sh)?) {
        let rustc = cmd!(sh, "rustc --version").read()?;
        let llvm_config = llvm_prefix()?.join("bin/llvm-config");
        let llvm = cmd!(sh, "{llvm_config} --version").read()?;
        bail!(
            "{OBJECT} is not what its sources give with {rustc}, bpf-linker {LINKER_VERSION} and \
             LLVM {llvm}: run `cargo xtask ebpf` and commit it"
        );
    }
    Ok(())
}

fn update(sh: &Shell) -> Result<()> {
    let built = build(sh)?;
    // Writing the same bytes again would make cargo rebuild the loader.
    if !is_committed(sh, &built) {
        sh.write_file(OBJECT, &built)?;
        eprintln!("wrote {OBJECT} ({} bytes)", built.len());
    }
    Ok(())
}

fn is_committed(sh: &Shell, built: &[u8]) -> bool {
    sh.read_binary_file(OBJECT).is_ok_and(|committed| committed == built)
}

fn build_dir() -> PathBuf {
    host::target_dir().join("bpf")
}

fn build(sh: &Shell) -> Result<Vec<u8>> {
    let objcopy = llvm_prefix()?.join("bin/llvm-objcopy");
    cargo(sh, "build")?.env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", linker(sh)?).run()?;
    let linked = build_dir().join(TARGET).join("ebpf").join(PROGRAMS);
    let stripped = linked.with_extension("o");
    // BTF is made from DWARF, and is all that the loader and the kernel need of it.
    cmd!(sh, "{objcopy} --strip-debug {linked} {stripped}").quiet().run()?;
    Ok(sh.read_binary_file(stripped)?)
}

fn cargo<'a>(sh: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
    let flags = [
        r#"--cfg=bpf_target_arch="x86_64""#,
        "-Cdebuginfo=2",
        "-Clink-arg=--btf",
        // Otherwise clearing any value is a call of a loop that writes single bytes.
        "-Clink-arg=--disable-expand-memcpy-in-order",
        WITHOUT_A_FAULTY_PASS,
    ];
    Ok(cmd!(sh, "cargo {subcommand} --package trace4j-ebpf --bin {PROGRAMS} --features programs")
        .args(["--profile", "ebpf", "--target", TARGET, "-Zbuild-std=core", "--target-dir"])
        .arg(build_dir())
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_INCREMENTAL", "0")
        // Cargo's only way to take `core` from outside the toolchain's own folder.
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_source(sh)?)
        .env("RUSTC_WRAPPER", env::current_exe()?)
        .env(WRAPPER_MARK, "1")
        .quiet())
}

pub fn is_wrapping_rustc() -> bool {
    env::var_os(WRAPPER_MARK).is_some()
}

/// Runs rustc for cargo, less all that depends on this machine's folders.
///
/// Cargo's `-C metadata` ends up in symbol names. It hashes the path of `core`'s source and the
/// versions of build-time dependencies, so a crate's name and version take its place.
pub fn wrap_rustc() -> Result<ExitCode> {
    let mut words = env::args_os().skip(1);
    let mut rustc = Command::new(words.next().context("cargo named no compiler")?);
    let mut args: Vec<OsString> = words.collect();
    let is_for_bpf = args.iter().any(|arg| arg == TARGET);
    if is_for_bpf && let Some(metadata) = args.iter_mut().find(|arg| is_metadata(arg)) {
        let package = format!("{}-{}", env::var("CARGO_PKG_NAME")?, env::var("CARGO_PKG_VERSION")?);
        *metadata = format!("metadata={package}").into();
        args.push(remap(&env::current_dir()?, "."));
        args.push(remap(Path::new(&env::var("CARGO_MANIFEST_DIR")?), &package));
    }
    Err(rustc.args(args).exec()).context("cannot run rustc")
}

fn is_metadata(arg: &OsString) -> bool {
    arg.as_encoded_bytes().starts_with(b"metadata=")
}

fn remap(from: &Path, to: &str) -> OsString {
    format!("--remap-path-prefix={}={to}", from.display()).into()
}

fn llvm_prefix() -> Result<PathBuf> {
    let debian = format!("/usr/lib/llvm-{LLVM_MAJOR}");
    let prefix = PathBuf::from(env::var_os("LLVM_PREFIX").unwrap_or(debian.into()));
    ensure!(
        prefix.join("bin/llvm-objcopy").is_file(),
        "LLVM {LLVM_MAJOR} is not in {}: run `sudo apt-get install llvm-{LLVM_MAJOR}-dev`, or set \
         LLVM_PREFIX to where it is",
        prefix.display()
    );
    Ok(prefix)
}

fn linker(sh: &Shell) -> Result<PathBuf> {
    let root = host::cache_dir()?.join("bpf-linker");
    let linker = root.join("bin/bpf-linker");
    let version = cmd!(sh, "{linker} --version").ignore_stderr().read();
    if !version.is_ok_and(|version| version.ends_with(LINKER_VERSION)) {
        cmd!(sh, "cargo install bpf-linker --version {LINKER_VERSION} --force --root {root}")
            .args(["--no-default-features", "--features", &format!("llvm-{LLVM_MAJOR}")])
            .env("LLVM_PREFIX", llvm_prefix()?)
            .run()
            .with_context(|| format!("bpf-linker needs llvm-{LLVM_MAJOR}-dev to build"))?;
    }
    Ok(linker)
}

/// The `library` folder of this toolchain's source: rustup's, else conda-forge's.
fn rust_source(sh: &Shell) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let in_toolchain = Path::new(&cmd!(sh, "rustc --print sysroot").read()?).join(LIBRARY);
    if in_toolchain.is_dir() {
        return Ok(in_toolchain);
    }
    let version = host::rust_version(sh)?;
    let prefix = host::cache_dir()?.join("rust-src");
    let records = sh.read_dir(prefix.join("conda-meta")).unwrap_or_default();
    let wanted = format!("/rust-src-{version}-");
    if records.iter().any(|record| record.to_string_lossy().contains(&wanted)) {
        return Ok(prefix.join(LIBRARY));
    }
    if cmd!(sh, "rustup component add rust-src").run().is_ok() && in_toolchain.is_dir() {
        return Ok(in_toolchain);
    }
    sh.remove_path(&prefix)?;
    host::conda_install(sh, &format!("rust-src={version}"), &prefix)
        .context("the source of `core` is missing: run `rustup component add rust-src`")?;
    Ok(prefix.join(LIBRARY))
}
