//! Reads another process's memory. Everything read is untrusted.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bytemuck::Pod;

/// The address space of one process. It stays bound to that process if its pid is reused.
pub struct Memory {
    file: File,
}

impl Memory {
    /// No table of the JVM that trace4j reads in one piece is larger.
    const MAX_READ_BYTES: usize = 8 << 20;

    /// Reads go through `/proc/PID/mem`, which fails on a page that userfaultfd would have to
    /// fill; `process_vm_readv` would wait for the process to do so.
    pub fn open(pid: u32) -> io::Result<Self> {
        Ok(Self { file: File::open(format!("/proc/{pid}/mem"))? })
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { file: self.file.try_clone()? })
    }

    pub fn read<T: Pod>(&self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.file.read_exact_at(bytemuck::bytes_of_mut(&mut value), address).ok()?;
        Some(value)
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
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut values), address).ok()?;
        Some(values)
    }

    /// As many of `length` bytes as are mapped.
    pub fn up_to(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length.min(Self::MAX_READ_BYTES)];
        let read = self.file.read_at(&mut bytes, address).unwrap_or(0);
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
