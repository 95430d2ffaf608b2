//! Reads another process's memory. Everything read is untrusted.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use bytemuck::Pod;

use crate::stall::Pages;

/// The address space of one process. It stays bound to that process if its pid is reused.
pub struct Memory {
    file: File,
    pages: Option<Mutex<Pages>>,
}

impl Memory {
    /// No table of the JVM that trace4j reads in one piece is larger.
    const MAX_READ_BYTES: usize = 8 << 20;

    /// Reads go through `/proc/PID/mem`, which fails on a page that userfaultfd would have to
    /// fill; `process_vm_readv` would wait for the process to do so.
    pub fn open(pid: u32) -> io::Result<Self> {
        Ok(Self { file: File::open(format!("/proc/{pid}/mem"))?, pages: None })
    }

    /// A copy whose reads fail rather than wait for a stalled file system.
    pub fn impatient(&self, pid: u32) -> io::Result<Self> {
        Ok(Self { file: self.file.try_clone()?, pages: Pages::open(pid).map(Mutex::new) })
    }

    /// Counts the reads that failed for a stall, and so say nothing of what is in the memory.
    pub fn stalls(&self) -> u64 {
        self.pages.as_ref().and_then(|pages| pages.lock().ok()).map_or(0, |pages| pages.stalls)
    }

    /// Fills as much of `bytes` as it can, and says how much.
    fn fill(&self, address: u64, bytes: &mut [u8]) -> usize {
        let pages = self.pages.as_ref().and_then(|pages| pages.lock().ok());
        let ready = pages.map_or(bytes.len(), |mut pages| pages.ready_bytes(address, bytes.len()));
        self.file.read_at(&mut bytes[..ready], address).unwrap_or(0)
    }

    pub fn read<T: Pod>(&self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        (self.fill(address, bytemuck::bytes_of_mut(&mut value)) == size_of::<T>()).then_some(value)
    }

    /// A pointer that is not null.
    pub fn pointer(&self, address: u64) -> Option<u64> {
        self.read(address).filter(|pointer| *pointer != 0)
    }

    pub fn array<T: Pod>(&self, address: u64, count: usize) -> Option<Vec<T>> {
        if count.checked_mul(size_of::<T>())? > Self::MAX_READ_BYTES {
            return None;
        }
        let mut values = vec![T::zeroed(); count];
        let bytes = bytemuck::cast_slice_mut(&mut values);
        (self.fill(address, bytes) == bytes.len()).then_some(values)
    }

    /// As many of `length` bytes as are mapped.
    pub fn up_to(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length.min(Self::MAX_READ_BYTES)];
        let read = self.fill(address, &mut bytes);
        bytes.truncate(read);
        bytes
    }

    /// A NUL-terminated string of under 256 bytes.
    pub fn c_string(&self, address: u64) -> Option<String> {
        let bytes = self.up_to(address, 256);
        let text = std::ffi::CStr::from_bytes_until_nul(&bytes).ok()?;
        Some(text.to_string_lossy().into_owned())
    }
}
