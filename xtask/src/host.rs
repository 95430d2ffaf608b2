//! The machine that xtask runs on: its folders, programs and package managers.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// A shell in the workspace's top folder.
pub fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(workspace());
    Ok(sh)
}

/// Where fetched tools are kept, for all checkouts of this user.
pub fn cache_dir() -> Result<PathBuf> {
    let configured = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty());
    let base = configured.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("there is no home folder: set XDG_CACHE_HOME")?.join("trace4j"))
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    let folders = env::var_os("PATH")?;
    env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// Installs one conda-forge package under `prefix`.
pub fn conda_install(sh: &Shell, package: &str, prefix: &Path) -> Result<()> {
    let micromamba = find_program("micromamba").context("micromamba is not on PATH")?;
    let channel = ["--override-channels", "--channel", "conda-forge"];
    Ok(cmd!(sh, "{micromamba} create --quiet --yes --prefix {prefix} {channel...} {package}")
        .run()?)
}
