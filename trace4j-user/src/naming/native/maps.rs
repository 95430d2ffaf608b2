//! A process's executable mappings, and the files behind them. The process chooses both.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::Mode;

/// Room for the million mappings that ZGC can make.
const MAX_MAPS_BYTES: u64 = 128 << 20;
const MAX_EXECUTABLE_MAPPINGS: usize = 4096;
const PATH_ONLY: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

#[derive(Debug, PartialEq)]
pub struct Mapping {
    pub addresses: Range<u64>,
    pub file_offset: u64,
    inode: u64,
    path: PathBuf,
}

impl Mapping {
    /// One line of `/proc/PID/maps`, if it is executable. A path can be any bytes.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (start, end) = text()?.split_once('-')?;
        text().filter(|permissions| permissions.contains('x'))?;
        let (file_offset, _device, inode) = (hex(text()?)?, text()?, text()?.parse().ok()?);
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        let path = OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into();
        Some(Self { addresses: hex(start)?..hex(end)?, file_offset, inode, path })
    }

    pub fn is_file(&self) -> bool {
        self.inode != 0
    }

    pub fn is_vdso(&self) -> bool {
        self.path == Path::new("[vdso]")
    }

    /// `[libjvm.so]` or `[vdso]`; nothing for anonymous memory.
    pub fn label(&self) -> Option<String> {
        let name = self.path.file_name()?.to_string_lossy();
        Some(if self.is_file() { format!("[{name}]") } else { name.into_owned() })
    }
}

/// `/proc/PID`, which stays bound to its process when the pid is reused.
pub struct ProcessDir(File);

impl ProcessDir {
    pub fn open(pid: u32) -> Option<Self> {
        File::open(format!("/proc/{pid}")).ok().map(Self)
    }

    fn entry(&self, name: &str, flags: OFlag) -> Option<OwnedFd> {
        openat(&self.0, name, flags, Mode::empty()).ok()
    }

    /// By address. Nothing once the process has exited.
    pub fn executable_mappings(&self) -> Option<Vec<Mapping>> {
        let maps = File::from(self.entry("maps", OFlag::O_CLOEXEC)?);
        let lines = BufReader::new((&maps).take(MAX_MAPS_BYTES)).split(b'\n').map_while(Result::ok);
        let mappings = lines.filter_map(|line| Mapping::parse(&line));
        let mappings = mappings.take(MAX_EXECUTABLE_MAPPINGS).collect();
        // The list just ends early if the process exits meanwhile.
        (maps.read_at(&mut [0], 0).ok()? == 1).then_some(mappings)
    }

    /// The mapped file, even if deleted, provided that it is a regular one: opening a device can
    /// have effects.
    pub fn open_mapped(&self, mapping: &Mapping) -> Option<File> {
        let Range { start, end } = mapping.addresses;
        let exact = self.entry(&format!("map_files/{start:x}-{end:x}"), PATH_ONLY).map(File::from);
        let handle = exact.or_else(|| self.find_by_path(mapping))?;
        handle.metadata().ok().filter(|metadata| metadata.is_file())?;
        // Without O_NONBLOCK, the holder of a lease on the file could make us wait.
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NONBLOCK);
        options.open(format!("/proc/self/fd/{}", handle.as_raw_fd())).ok()
    }

    /// `map_files` takes CAP_CHECKPOINT_RESTORE or CAP_SYS_ADMIN; this takes neither.
    fn find_by_path(&self, mapping: &Mapping) -> Option<File> {
        let inside = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_SYMLINKS;
        let how = OpenHow::new().flags(PATH_ONLY).resolve(inside);
        let handle = File::from(openat2(self.entry("root", PATH_ONLY)?, &mapping.path, how).ok()?);
        (handle.metadata().ok()?.ino() == mapping.inode).then_some(handle)
    }
}

/// A copy of our own vDSO: the kernel gives every 64-bit process the same one.
pub fn own_vdso() -> Option<File> {
    let own = ProcessDir(File::open("/proc/self").ok()?);
    let addresses = own.executable_mappings()?.into_iter().find(Mapping::is_vdso)?.addresses;
    let mut image = vec![0; (addresses.end - addresses.start) as usize];
    File::from(own.entry("mem", OFlag::O_CLOEXEC)?)
        .read_exact_at(&mut image, addresses.start)
        .ok()?;
    let mut copy = File::from(memfd_create(c"vdso", MFdFlags::MFD_CLOEXEC).ok()?);
    copy.write_all(&image).ok()?;
    Some(copy)
}
