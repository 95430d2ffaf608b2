//! A pid namespace, in which a test sees only the processes that it started there.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::Result;

use super::{Running, require_program, require_root, run, skip};

const UNSHARE_FLAGS: [&str; 4] = ["--pid", "--fork", "--mount-proc", "--kill-child"];

/// Has its own mounts and `/proc` too. Dropping it kills everything inside.
pub struct PidNamespace {
    init_pid: u32,
    _unshare: Running,
}

impl PidNamespace {
    pub fn new() -> Result<Self> {
        require_root()?;
        require_program("nsenter", "util-linux")?;
        let unshare = require_program("unshare", "util-linux")?;
        let probe = run(Command::new(&unshare).args(UNSHARE_FLAGS).arg("true"))?;
        if !probe.status.success() {
            return skip(format!("the kernel refuses a pid namespace: {}", probe.stderr.trim()));
        }
        // Its first process ends with its input, and so with the test process at the latest.
        let init = ["sh", "-c", "echo ready; cat"];
        let mut unshare = Running::start(Command::new(unshare).args(UNSHARE_FLAGS).args(init))?;
        unshare.wait_for_stdout("ready\n")?;
        Ok(Self { init_pid: unshare.child_pid()?, _unshare: unshare })
    }

    /// A command that runs inside, as a child of `nsenter`: see [`Running::child_pid`].
    pub fn command(&self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.init_pid.to_string(), "--pid", "--mount", "--"]);
        command.args(words);
        command
    }

    /// The pid that something started by [`Self::command`] has inside.
    pub fn pid_inside(&self, nsenter: &mut Running) -> Result<u32> {
        let pid = nsenter.child_pid()? as i32;
        let pids = procfs::process::Process::new(pid)?.status()?.nspid.unwrap_or_default();
        Ok(pids.last().copied().unwrap_or(pid) as u32)
    }
}
