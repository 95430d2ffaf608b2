//! One file on FUSE, whose server can be made to stop answering.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use bytemuck::{cast_slice, pod_read_unaligned};

use crate::support::{PidNamespace, skip};

// From <linux/fuse.h>.
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const READ: u32 = 15;
const INIT: u32 = 26;
const INTERRUPT: u32 = 36;
const KEEP_CACHE: u32 = 2;

pub struct FuseFile {
    is_stalled: Arc<AtomicBool>,
}

/// The server answers again when this is dropped.
pub struct Stall<'a>(&'a FuseFile);

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        self.0.is_stalled.store(false, Ordering::SeqCst);
    }
}

impl FuseFile {
    /// Covers a file with a copy of itself, for as long as the namespace lasts.
    pub fn over(path: &Path, namespace: &PidNamespace) -> Result<Self> {
        let Ok(device) = File::options().read(true).write(true).open("/dev/fuse") else {
            return skip("the kernel has no FUSE");
        };
        let contents = fs::read(path)?;
        let options = "fd=0,rootmode=100000,user_id=0,group_id=0";
        let mut mount = namespace.command(["mount", "-cin", "-t", "fuse", "-o", options, "mock"]);
        let (served, is_stalled) = (device.try_clone()?, Arc::new(AtomicBool::new(false)));
        let mut mount = mount.arg(path).stdin(device).spawn()?;
        let file = Self { is_stalled: is_stalled.clone() };
        thread::spawn(move || serve(served, &contents, &is_stalled));
        if mount.wait()?.success() { Ok(file) } else { skip("the kernel refuses a FUSE mount") }
    }

    pub fn stall(&self) -> Stall<'_> {
        self.is_stalled.store(true, Ordering::SeqCst);
        Stall(self)
    }
}

fn serve(mut device: File, contents: &[u8], is_stalled: &AtomicBool) {
    let mut request = vec![0; 1 << 16];
    loop {
        match device.read(&mut request).map_err(|error| error.raw_os_error()) {
            Ok(_) => {}
            // It is not mounted yet.
            Err(Some(libc::EPERM)) => {
                thread::sleep(Duration::from_millis(1));
                continue;
            }
            Err(_) => return,
        }
        while is_stalled.load(Ordering::SeqCst) {
            thread::sleep(Duration::from_millis(10));
        }
        let word = |at: usize| pod_read_unaligned::<u32>(&request[at..at + 4]);
        let words = |words: &[u32]| cast_slice(words).to_vec();
        let (error, body) = match word(4) {
            FORGET | INTERRUPT => continue,
            INIT => (0, words(&[7, 22, 0, 0, 0, 4096])),
            GETATTR => {
                let mut attributes = [0; 26];
                [attributes[4], attributes[6]] = [1, contents.len() as u32];
                [attributes[19], attributes[20]] = [libc::S_IFREG | 0o555, 1];
                (0, words(&attributes))
            }
            OPEN => (0, words(&[0, 0, KEEP_CACHE, 0])),
            READ => {
                let rest = contents.iter().skip(word(48) as usize);
                (0, rest.take(word(56) as usize).copied().collect())
            }
            _ => (-libc::ENOSYS, Vec::new()),
        };
        let header = words(&[16 + body.len() as u32, error as u32, word(8), word(12)]);
        // Whoever asked may have been killed.
        let _ = device.write(&[header, body].concat());
    }
}
