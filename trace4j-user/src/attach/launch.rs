//! Runs the command of `record -- COMMAND`.
//!
//! Its JVMs are attached to like any other. An `-agentpath` in `JAVA_TOOL_OPTIONS` would come a few
//! milliseconds sooner, but a JVM refuses to start when that file is gone or cannot be loaded.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, io};

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::process::{Child, Command};

use super::process::{Process, Status};
use super::user::Identity;

/// Marks the command's descendants, for those that outlive their parents.
const MARKER_VARIABLE: &str = "TRACE4J_LAUNCH";

const MAX_GENERATIONS: usize = 256;

/// A command and its descendants.
#[derive(Clone, Copy)]
pub struct Family {
    root_pid: u32,
    marker: u64,
}

impl Family {
    pub fn includes(self, pid: u32) -> bool {
        let parent = |pid: &u32| Status::of(pid).ok()?.number("PPid");
        let mut ancestors = std::iter::successors(Some(pid), parent).take(MAX_GENERATIONS);
        let marker = format!("{MARKER_VARIABLE}={}", self.marker);
        ancestors.any(|ancestor| ancestor == self.root_pid)
            || Process::open(pid).is_ok_and(|process| process.words("environ").contains(&marker))
    }
}

pub fn launch(words: &[OsString], use_agent: bool) -> anyhow::Result<(Child, Family)> {
    let (program, arguments) = words.split_first().context("there is no command to run")?;
    let marker = fastrand::u64(..);
    let mut command = Command::new(program);
    if use_agent {
        command.args(attach_flags(program));
    }
    command.args(arguments).env(MARKER_VARIABLE, marker.to_string());
    let caller = Identity::sudo_caller();
    if let Some(caller) = &caller {
        for name in ["SUDO_UID", "SUDO_GID", "SUDO_USER", "SUDO_HOME", "SUDO_COMMAND"] {
            command.env_remove(name);
        }
        if let Some(account) = caller.account() {
            command
                .env("HOME", account.dir)
                .env("USER", &account.name)
                .env("LOGNAME", account.name);
        }
    }
    let prepare = move || {
        INHERITANCE.get().map_or(Ok(()), Inheritance::restore)?;
        caller.as_ref().map_or(Ok(()), Identity::assume_for_good)
    };
    // SAFETY: `prepare` makes system calls only, and allocates nothing.
    let child = unsafe { command.pre_exec(prepare) }.spawn();
    let child = child.with_context(|| format!("cannot run {}", program.display()))?;
    let root_pid = child.id().context("the command has no pid")?;
    Ok((child, Family { root_pid, marker }))
}

/// When the command is itself HotSpot's `java`, flags that spare it the attach signal and the
/// warning about dynamic agents. They come first, so the user's own override them.
fn attach_flags(program: &OsStr) -> Vec<&'static str> {
    let Some(home) = java_home(program) else { return Vec::new() };
    let has_hotspot_in = |folder: &str| home.join(folder).join("server/libjvm.so").exists();
    let is_chosen_by_user = ["JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS"]
        .iter()
        .any(|name| env::var(name).is_ok_and(|options| options.contains("DynamicAgentLoading")));
    let is_jdk_8 = has_hotspot_in("jre/lib/amd64") || has_hotspot_in("lib/amd64");
    let is_later = has_hotspot_in("lib");
    let mut flags = Vec::new();
    if is_later || is_jdk_8 {
        // The agent turns the last one on as well, but misses the code compiled before it arrives.
        flags.extend([
            "-XX:+StartAttachListener",
            "-XX:+UnlockDiagnosticVMOptions",
            "-XX:+DebugNonSafepoints",
        ]);
    }
    if is_later && !is_chosen_by_user {
        flags.push("-XX:+EnableDynamicAgentLoading");
    }
    flags
}

fn java_home(program: &OsStr) -> Option<PathBuf> {
    let path = if program.as_bytes().contains(&b'/') {
        program.into()
    } else {
        let search_path = env::var_os("PATH")?;
        env::split_paths(&search_path).map(|it| it.join(program)).find(|it| it.is_file())?
    };
    let launcher = path.canonicalize().ok().filter(|path| path.ends_with("bin/java"))?;
    launcher.ancestors().nth(2).map(Path::to_path_buf)
}

/// What this process was started with, and changes for its own sake.
struct Inheritance {
    nice: i32,
    limits: [Option<(u64, u64)>; LIMITS.len()],
    is_ignored: [bool; 32],
}

const LIMITS: [Resource; 2] = [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK];

static INHERITANCE: OnceLock<Inheritance> = OnceLock::new();

/// Runs before `main`, and before Rust's runtime ignores SIGPIPE.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_INHERITANCE: extern "C" fn() = {
    extern "C" fn note() {
        INHERITANCE.get_or_init(Inheritance::current);
    }
    note
};

impl Inheritance {
    fn current() -> Self {
        // SAFETY: zeroes are a valid sigaction, and with no new action the call only reads.
        let is_ignored = |signal: usize| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal as i32, std::ptr::null(), &mut action);
            action.sa_sigaction == libc::SIG_IGN
        };
        Self {
            // SAFETY: the call takes no pointers.
            nice: unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) },
            limits: LIMITS.map(|resource| getrlimit(resource).ok()),
            is_ignored: std::array::from_fn(is_ignored),
        }
    }

    fn restore(&self) -> io::Result<()> {
        for (resource, limit) in LIMITS.into_iter().zip(self.limits) {
            limit.map_or(Ok(()), |(soft, hard)| setrlimit(resource, soft, hard))?;
        }
        // SAFETY: the calls take no pointers. They fail only for signals that cannot be changed.
        unsafe {
            libc::setpriority(libc::PRIO_PROCESS, 0, self.nice);
            for (signal, is_ignored) in self.is_ignored.into_iter().enumerate() {
                libc::signal(signal as i32, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL });
            }
        }
        Ok(())
    }
}
