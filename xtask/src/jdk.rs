//! Finds JDKs on this machine, and fetches those that it lacks.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::host;

/// The newest with long-term support, and the newest that conda-forge has.
pub const NEWEST: u32 = 25;
pub const MAIN_VERSIONS: &[u32] = &[17, NEWEST];
pub const ALL_VERSIONS: &[u32] = &[8, 11, 17, 21, NEWEST, 27];

#[derive(Clone)]
pub struct Jdk {
    pub home: PathBuf,
    /// The feature release: 8, 11, 17...
    pub version: u32,
}

impl Jdk {
    pub fn tool(&self, name: &str) -> PathBuf {
        self.home.join("bin").join(name)
    }

    /// The JDK whose `javac` is in, or linked from, the `bin` of this folder.
    pub fn at(sh: &Shell, folder: &Path) -> Option<Self> {
        let javac = folder.join("bin/javac").canonicalize().ok()?;
        let home = javac.parent()?.parent()?.to_owned();
        let banner = cmd!(sh, "{home}/bin/java -fullversion").read_stderr().ok()?;
        Some(Self { home, version: feature_release(&banner)? })
    }

    /// An installed JDK of this version, or else conda-forge's or Debian's.
    pub fn get(sh: &Shell, version: u32) -> Result<Self> {
        match installed(sh).find(|jdk| jdk.version == version) {
            Some(jdk) => Ok(jdk),
            None => fetch(sh, version).with_context(|| {
                format!(
                    "JDK {version} is missing: install it under /usr/lib/jvm, or point JAVA_HOME \
                     at one, or put micromamba on PATH to have it fetched"
                )
            }),
        }
    }

    /// For work that any JDK can do.
    pub fn any(sh: &Shell) -> Result<Self> {
        installed(sh).next().map_or_else(|| Self::get(sh, NEWEST), Ok)
    }

    /// Compiles the sources directly in `folder` into `classes`, with all lints as errors.
    pub fn compile(&self, sh: &Shell, folder: &str, classes: &Path, flags: &[&str]) -> Result<()> {
        let mut sources = sh.read_dir(folder)?;
        sources.retain(|path| path.extension().is_some_and(|extension| extension == "java"));
        sh.create_dir(classes)?;
        // Of the two lints left out, one objects to old releases and one to others' manifests.
        let strict = ["-g", "-encoding", "UTF-8", "-Xlint:all,-options,-path", "-Werror"];
        let javac = self.tool("javac");
        Ok(cmd!(sh, "{javac} {strict...} {flags...} -d {classes} {sources...}").quiet().run()?)
    }
}

/// Debian's builds of the libraries that the tests and benchmarks run.
pub fn debian_class_path() -> String {
    let jars = [
        "commons-collections3",
        "commons-collections4",
        "h2",
        "jakarta-annotation-api",
        "js",
        "sablecc",
        "tomcat10-embed-core",
    ];
    jars.map(|jar| format!("/usr/share/java/{jar}.jar")).join(":")
}

/// The jars of some files of `tests/libraries`, once `tests/install-libraries` has fetched them.
pub fn maven_class_path(sh: &Shell, sets: &[&str]) -> Result<String> {
    let mut jars = Vec::new();
    for set in sets {
        jars.extend(sh.read_dir(host::cache_dir()?.join("libraries").join(set))?);
    }
    jars.retain(|path| path.extension().is_some_and(|it| it == "jar"));
    Ok(env::join_paths(jars)?.to_string_lossy().into())
}

fn installed(sh: &Shell) -> impl Iterator<Item = Jdk> {
    let on_path = host::find_program("javac").and_then(|it| Some(it.parent()?.parent()?.into()));
    let sdkman = env::home_dir().map(|home| home.join(".sdkman/candidates/java"));
    let collections = [Some("/usr/lib/jvm".into()), sdkman, host::cache_dir().ok()];
    let entries = collections.into_iter().flatten().flat_map(fs::read_dir).flatten().flatten();
    let chosen = env::var_os("JAVA_HOME").map(PathBuf::from).into_iter().chain(on_path);
    chosen.chain(entries.map(|entry| entry.path())).filter_map(|folder| Jdk::at(sh, &folder))
}

fn fetch(sh: &Shell, version: u32) -> Result<Jdk> {
    let prefix = host::cache_dir()?.join(format!("jdk-{version}"));
    if version > NEWEST {
        cmd!(sh, "tests/install-debian-jdk").arg(version.to_string()).run()?;
    } else {
        host::conda_install(sh, &format!("openjdk={version}"), &prefix)?;
    }
    Jdk::at(sh, &prefix).with_context(|| format!("the JDK in {} does not run", prefix.display()))
}

fn feature_release(banner: &str) -> Option<u32> {
    let full = banner.split('"').nth(1)?;
    let mut numbers = full.trim_start_matches("1.").split(|letter: char| !letter.is_ascii_digit());
    numbers.next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_and_new_version_strings_give_the_feature_release() {
        assert_eq!(feature_release(r#"openjdk full version "1.8.0_472-b08""#), Some(8));
        assert_eq!(feature_release(r#"openjdk full version "11.0.1+13""#), Some(11));
        assert_eq!(feature_release(r#"java full version "25+36-LTS""#), Some(25));
        assert_eq!(feature_release("command not found"), None);
    }
}
