//! Names the socket or the file behind a system call.

use std::net::SocketAddr;

use procfs::process::{FDTarget, Process};
use rustc_hash::FxHashMap;
use trace4j_ebpf::work::Syscall;

use crate::capture::now_ns;
use crate::hotspot::Hotspot;

/// Listing a namespace's sockets takes milliseconds, or far longer if there are very many. So it
/// may take only one part in this many of the time.
const LISTING_SHARE: u64 = 20;

const TAKE_A_DESCRIPTOR: [i64; 15] = [
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_readv,
    libc::SYS_writev,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_recvfrom,
    libc::SYS_sendto,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_connect,
    libc::SYS_sendfile,
    libc::SYS_fsync,
    libc::SYS_fdatasync,
    libc::SYS_fcntl,
];

#[derive(Default)]
pub struct Peers {
    /// Each socket's remote address by inode, from the latest listing.
    remotes: FxHashMap<u64, SocketAddr>,
    next_listing_ns: u64,
    /// A JVM mostly keeps to one family, so the other need not be listed.
    prefers_ipv4: bool,
}

/// Reads the system call from `/proc`, for a thread that has slept since before tracing began.
pub fn syscall_of(pid: u32, tid: u32) -> Option<Syscall> {
    let line = std::fs::read_to_string(format!("/proc/{pid}/task/{tid}/syscall")).ok()?;
    let mut words = line.split(' ');
    let number = words.next()?.parse().ok()?;
    let first_argument = u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
    Some(Syscall { number, first_argument })
}

impl Peers {
    /// The thread must still be in the call, or its descriptor may mean something else by now.
    pub fn name(&mut self, (pid, jvm): (u32, &Hotspot), syscall: Syscall) -> Option<String> {
        let descriptor = match syscall.number as i64 {
            libc::SYS_poll | libc::SYS_ppoll => jvm.memory.read(syscall.first_argument)?,
            number if TAKE_A_DESCRIPTOR.contains(&number) => syscall.first_argument as i32,
            _ => return None,
        };
        let process = Process::new(pid as i32).ok()?;
        match process.fd_from_fd(descriptor).ok()?.target {
            FDTarget::Path(path) => Some(path.to_string_lossy().into()),
            FDTarget::Socket(inode) => self.remote(&process, inode).map(|it| it.to_string()),
            _ => None,
        }
    }

    fn remote(&mut self, process: &Process, inode: u64) -> Option<SocketAddr> {
        let start_ns = now_ns();
        if !self.remotes.contains_key(&inode) && start_ns >= self.next_listing_ns {
            self.remotes.clear();
            for is_ipv4 in [self.prefers_ipv4, !self.prefers_ipv4] {
                let sockets = if is_ipv4 { process.tcp() } else { process.tcp6() };
                let sockets = sockets.into_iter().flatten();
                self.remotes.extend(sockets.map(|socket| (socket.inode, socket.remote_address)));
                if self.remotes.contains_key(&inode) {
                    self.prefers_ipv4 = is_ipv4;
                    break;
                }
            }
            self.next_listing_ns = start_ns + LISTING_SHARE * (now_ns() - start_ns);
        }
        let remote = self.remotes.get(&inode)?;
        Some(SocketAddr::new(remote.ip().to_canonical(), remote.port()))
    }
}
