//! `cargo xtask lint`: every language's formatter, linter and type checker, on all of its code.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::jdk::{self, Jdk};
use crate::{ebpf, host};

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Language {
    Rust,
    /// Rust again, for a system that can only read recordings
    Portable,
    Ebpf,
    Java,
    Shell,
    Javascript,
    Python,
}

#[derive(clap::Args)]
pub struct Options {
    /// What to check [default: all]
    languages: Vec<Language>,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let chosen =
        if options.languages.is_empty() { Language::value_variants() } else { &options.languages };
    let mut failed = Vec::new();
    for language in chosen {
        eprintln!("Checking {language:?}");
        let result = match language {
            Language::Rust => rust(sh),
            Language::Portable => portable(sh),
            Language::Ebpf => ebpf::clippy(sh).and_then(|()| ebpf::check(sh)),
            Language::Java => java(sh),
            Language::Shell => shell(sh),
            Language::Javascript => javascript(sh),
            Language::Python => python(sh),
        };
        failed.extend(result.err().map(|error| format!("{language:?}: {error:#}")));
    }
    ensure!(failed.is_empty(), "checks failed\n{}", failed.join("\n"));
    Ok(())
}

/// The project's files, committed or not.
fn files(sh: &Shell, pattern: &str) -> Result<Vec<String>> {
    let listing =
        cmd!(sh, "git ls-files -z --cached --others --exclude-standard {pattern}").read()?;
    Ok(listing.split_terminator('\0').filter(|it| sh.path_exists(it)).map(String::from).collect())
}

fn folders_of(files: &[String]) -> BTreeSet<&str> {
    files.iter().map(|file| file.rsplit_once('/').map_or(".", |(folder, _)| folder)).collect()
}

fn rust(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    Ok(cmd!(sh, "cargo clippy --locked --workspace --all-targets -- -D warnings").run()?)
}

/// Windows has the least in common with Linux, so what builds there builds on macOS and arm64.
fn portable(sh: &Shell) -> Result<()> {
    const TARGET: &str = "x86_64-pc-windows-msvc";
    let mut clippy = cmd!(sh, "cargo clippy --locked --package trace4j-user --target {TARGET}");
    if cmd!(sh, "rustup target add {TARGET}").run().is_err() {
        let version = host::rust_version(sh)?;
        let sysroot = host::cache_dir()?.join(format!("rust-std-{TARGET}-{version}"));
        if !sysroot.join("lib/rustlib").join(TARGET).is_dir() {
            host::conda_install(sh, &format!("rust-std-{TARGET}={version}"), &sysroot)?;
        }
        clippy = clippy.env("CARGO_ENCODED_RUSTFLAGS", format!("--sysroot={}", sysroot.display()));
    }
    // Nothing is linked, so zstd's C needs no cross compiler.
    let skip_zstd = format!("--config=target.{TARGET}.zstd.rustc-link-lib=[]");
    Ok(clippy.args([&skip_zstd, "--", "-D", "warnings"]).run()?)
}

fn java(sh: &Shell) -> Result<()> {
    let checkstyle = host::require_program("checkstyle", "checkstyle")?;
    let sources = files(sh, "*.java")?;
    let (jdk, scratch) = (Jdk::get(sh, jdk::NEWEST)?, sh.create_temp_dir()?);
    cmd!(sh, "tests/install-libraries").run().context("install maven")?;
    let sets = ["sdk", "boot3", "jmc", "spring", "kafka", "lucene"];
    let jars = format!("{}:{}", jdk::debian_class_path(), jdk::maven_class_path(sh, &sets)?);
    for folder in folders_of(&sources) {
        let flags = ["-proc:none", "-cp", &jars, "-sourcepath", "tests/java"];
        jdk.compile(sh, folder, &scratch.path().join(folder), &flags)?;
    }
    let style = cmd!(sh, "{checkstyle} -c .ci/checkstyle.xml {sources...}").quiet().ignore_status();
    let output = style.output()?;
    let [found, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(output.status.success(), "{found}{errors}");
    Ok(())
}

fn shell(sh: &Shell) -> Result<()> {
    let shellcheck = host::require_program("shellcheck", "shellcheck")?;
    let mut scripts = files(sh, "*")?;
    scripts.retain(|path| sh.read_file(path).is_ok_and(|text| is_shell_script(&text)));
    Ok(cmd!(sh, "{shellcheck} {scripts...}").run()?)
}

fn is_shell_script(text: &str) -> bool {
    text.lines().next().is_some_and(|line| line.starts_with("#!") && line.ends_with("sh"))
}

fn javascript(sh: &Shell) -> Result<()> {
    let npm = host::require_program("npm", "npm")?;
    for folder in folders_of(&files(sh, "*package.json")?) {
        let _inside = sh.push_dir(folder);
        cmd!(sh, "{npm} ci --no-audit --no-fund").run()?;
        cmd!(sh, "{npm} run check").run()?;
    }
    Ok(())
}

fn python(sh: &Shell) -> Result<()> {
    let sources = files(sh, "*.py")?;
    if sources.is_empty() {
        return Ok(());
    }
    let tools = host::cache_dir()?.join("python-lint");
    if !tools.join("bin/mypy").is_file() {
        cmd!(sh, "python3 -m venv {tools}").run().context("install python3-venv")?;
        cmd!(sh, "{tools}/bin/pip install --quiet ruff==0.17.8 mypy==2.5.0").run()?;
    }
    let sources = &sources;
    cmd!(sh, "{tools}/bin/ruff check --no-cache {sources...}").run()?;
    cmd!(sh, "{tools}/bin/ruff format --no-cache --check {sources...}").run()?;
    let strict = ["--strict", "--ignore-missing-imports", "--cache-dir=/dev/null"];
    Ok(cmd!(sh, "{tools}/bin/mypy {strict...} {sources...}").run()?)
}
