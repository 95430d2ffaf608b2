//! Acting as another user, so that root's rights are never lent to them.

use std::ffi::CString;
use std::{env, io, thread};

use nix::errno::Errno;
use nix::unistd::{Gid, Uid, User, getegid, geteuid, getgrouplist};

use super::process::Status;

#[derive(Clone, Debug)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Identity {
    pub fn of(status: &Status) -> Option<Self> {
        let (uid, gid) = (status.effective_id("Uid")?, status.effective_id("Gid")?);
        Some(Self { uid, gid, groups: status.groups() })
    }

    /// The user who called sudo, unless that was root.
    pub fn sudo_caller() -> Option<Self> {
        let id = |name| env::var(name).ok()?.parse::<u32>().ok();
        let (uid, gid) = (id("SUDO_UID").filter(|uid| *uid != 0)?, id("SUDO_GID")?);
        let mut caller = geteuid().is_root().then(|| Self { uid, gid, groups: vec![gid] })?;
        if let Some(name) = caller.account().and_then(|account| CString::new(account.name).ok())
            && let Ok(groups) = getgrouplist(&name, Gid::from_raw(gid))
        {
            caller.groups = groups.into_iter().map(Gid::as_raw).collect();
        }
        Some(caller)
    }

    pub fn account(&self) -> Option<User> {
        User::from_uid(Uid::from_raw(self.uid)).ok().flatten()
    }

    pub fn name(&self) -> String {
        self.account().map_or_else(|| self.uid.to_string(), |account| account.name)
    }

    /// Runs `work` with this effective identity, on a thread that ends with it.
    pub fn act<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        if (self.uid, self.gid) == (geteuid().as_raw(), getegid().as_raw()) {
            return work();
        }
        thread::scope(|scope| {
            let switched = || self.assume(libc::uid_t::MAX, libc::gid_t::MAX).and_then(|()| work());
            let worker = thread::Builder::new().spawn_scoped(scope, switched)?;
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Becomes this user for good. It is safe between fork and exec.
    pub fn assume_for_good(&self) -> io::Result<()> {
        self.assume(self.uid, self.gid)
    }

    /// The real and saved ids become `uid` and `gid`, or stay as they are for the largest id. These
    /// are raw system calls because libc's wrappers would change every thread.
    fn assume(&self, uid: u32, gid: u32) -> io::Result<()> {
        // SAFETY: the only pointer is to as many groups as the call is told.
        unsafe {
            Errno::result(libc::syscall(
                libc::SYS_setgroups,
                self.groups.len(),
                self.groups.as_ptr(),
            ))?;
            Errno::result(libc::syscall(libc::SYS_setresgid, gid, self.gid, gid))?;
            Errno::result(libc::syscall(libc::SYS_setresuid, uid, self.uid, uid))?;
        }
        Ok(())
    }
}
