//! Reading a page that a process does not have in memory waits for the file behind it. HotSpot
//! keeps the JDK's own classes in such a file.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustc_hash::FxHashSet;

use super::WaitBudget;

const PAGE_BYTES: u64 = 4096;
const IS_PRESENT: u64 = 1 << 63;

/// The kernel evicts a page that was just read last of all, so it is taken to stay this long.
const MEMORY: Duration = Duration::from_secs(5);
const MAX_REMEMBERED: usize = 3000;

/// Which pages of one process can be read without waiting.
pub struct Pages {
    pid: Pid,
    pagemap: File,
    present: FxHashSet<u64>,
    /// Pages that a helper found not to be mapped, as where classes were unloaded.
    unmapped: FxHashSet<u64>,
    remembered_since: Instant,
    wait_budget: WaitBudget,
    /// How many reads have been given up.
    pub stalls: u64,
}

impl Pages {
    /// `None` on a kernel that does not tell.
    pub fn open(pid: u32) -> Option<Self> {
        Some(Self {
            pid: Pid::from_raw(pid as i32),
            pagemap: File::open(format!("/proc/{pid}/pagemap")).ok()?,
            present: FxHashSet::default(),
            unmapped: FxHashSet::default(),
            remembered_since: Instant::now(),
            wait_budget: WaitBudget::default(),
            stalls: 0,
        })
    }

    /// How many bytes of the range are safe to read, once a helper has brought in what it can.
    pub fn ready_bytes(&mut self, address: u64, length_bytes: usize) -> usize {
        let remembered = self.present.len() + self.unmapped.len();
        if remembered > MAX_REMEMBERED || self.remembered_since.elapsed() > MEMORY {
            self.present.clear();
            self.unmapped.clear();
            self.remembered_since = Instant::now();
        }
        let end = address.saturating_add(length_bytes as u64);
        let pages = address / PAGE_BYTES..end.div_ceil(PAGE_BYTES);
        if pages.clone().all(|page| self.present.contains(&page)) {
            return length_bytes;
        }
        let mut entries = vec![0u64; (pages.end - pages.start) as usize];
        let position = pages.start * size_of::<u64>() as u64;
        if self.pagemap.read_exact_at(bytemuck::cast_slice_mut(&mut entries), position).is_err() {
            // The process has exited, or no process has such addresses.
            return 0;
        }
        if entries.iter().all(|entry| entry & IS_PRESENT != 0) {
            self.present.extend(pages);
            return length_bytes;
        }
        if entries[0] & IS_PRESENT == 0 && self.unmapped.contains(&pages.start) {
            return 0;
        }
        let pid = self.pid;
        let ready_bytes = self.wait_budget.wait_for(move || bring_in(pid, address, length_bytes));
        self.stalls += u64::from(ready_bytes.is_none());
        self.unmapped.extend((ready_bytes == Some(0)).then_some(pages.start));
        ready_bytes.unwrap_or(0)
    }
}

/// Unlike a read of `/proc/PID/mem`, this waits without the lock that the process needs for `mmap`.
/// It goes by pid, so what it reads is not used.
fn bring_in(pid: Pid, address: u64, length_bytes: usize) -> usize {
    let remote = RemoteIoVec { base: address as usize, len: length_bytes };
    match process_vm_readv(pid, &mut [IoSliceMut::new(&mut vec![0; length_bytes])], &[remote]) {
        Ok(read_bytes) => read_bytes,
        Err(Errno::EFAULT) => 0,
        // A sandbox may forbid the call.
        Err(_) => length_bytes,
    }
}
