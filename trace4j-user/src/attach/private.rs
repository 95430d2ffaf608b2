//! Creates output files that only the person who asked for them can read.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat, readlinkat};
use nix::sys::stat::{Mode, fstat};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use nix::unistd::{UnlinkatFlags, geteuid, unlinkat};

use super::process::fd_path;
use super::user::Identity;

const PRIVATE: u32 = 0o600;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// Creates or empties a file with mode 0600, owned by the user who called sudo. Devices and pipes
/// are opened as they are.
pub fn create_private(path: &Path) -> io::Result<File> {
    if !geteuid().is_root() {
        return create_as_user(path);
    }
    let Some(caller) = Identity::sudo_caller() else { return create_as_root(path, None) };
    match caller.act(|| create_as_user(path)) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            create_as_root(path, Some(&caller))
        }
        created => created,
    }
}

fn create_as_user(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(false).mode(PRIVATE).open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() {
        // This fails on another user's file, before anything in it is lost.
        if metadata.mode() & 0o777 != PRIVATE || metadata.uid() != geteuid().as_raw() {
            file.set_permissions(Permissions::from_mode(PRIVATE))?;
        }
        file.set_len(0)?;
    }
    Ok(file)
}

/// Walks the path a name at a time, following only root's own links.
fn create_as_root(path: &Path, owner: Option<&Identity>) -> io::Result<File> {
    let look_flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
    let names_of = |path: &Path| path.iter().rev().map(Into::into).collect::<Vec<OsString>>();
    let mut here = openat(AT_FDCWD, ".", look_flags, Mode::empty())?;
    let (mut names, mut links) = (names_of(path), 0);
    while let Some(name) = names.pop() {
        let entry = match openat(&here, &*name, look_flags | OFlag::O_NOFOLLOW, Mode::empty()) {
            Err(Errno::ENOENT) if names.is_empty() => return create_new(&here, &name, owner),
            entry => entry?,
        };
        let stat = fstat(&entry)?;
        match stat.st_mode & libc::S_IFMT {
            // The kernel's links, such as the one behind /dev/stdout, have no path to walk.
            libc::S_IFLNK if fstatfs(&entry)?.filesystem_type() == PROC_SUPER_MAGIC => {
                here = openat(&here, &*name, look_flags, Mode::empty())?;
            }
            libc::S_IFLNK if stat.st_uid != 0 => {
                let refusal = format!(
                    "{} is another user's link, which root will not follow",
                    name.display()
                );
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, refusal));
            }
            libc::S_IFLNK if links == MAX_LINKS => return Err(Errno::ELOOP.into()),
            libc::S_IFLNK => {
                links += 1;
                names.extend(names_of(readlinkat(&entry, "")?.as_ref()));
            }
            // A new file, because somebody may hold the old one open or have linked it to another.
            libc::S_IFREG if names.is_empty() => {
                unlinkat(&here, &*name, UnlinkatFlags::NoRemoveDir)?;
                return create_new(&here, &name, owner);
            }
            libc::S_IFIFO if stat.st_uid != 0 && Some(stat.st_uid) != owner.map(|it| it.uid) => {
                return Err(io::Error::new(
                    io::ErrorKind::PermissionDenied,
                    "it is another user's pipe",
                ));
            }
            libc::S_IFBLK => return Err(io::Error::other("it is a disk")),
            _ => here = entry,
        }
    }
    File::options().write(true).truncate(true).open(fd_path(&here))
}

fn create_new(directory: &OwnedFd, name: &OsString, owner: Option<&Identity>) -> io::Result<File> {
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let file = File::from(openat(directory, &**name, flags, Mode::from_bits_truncate(PRIVATE))?);
    owner.map_or(Ok(()), |owner| fchown(&file, Some(owner.uid), Some(owner.gid)))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    #[test]
    fn an_old_file_becomes_empty_and_private() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("out");
        for create in [create_as_user, |path: &Path| create_as_root(path, None)] {
            fs::write(&path, "old and longer").unwrap();
            fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
            create(&path).unwrap().write_all(b"new").unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"new");
            assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, PRIVATE);
        }
    }

    #[test]
    fn root_writes_through_no_link_of_another_user() {
        let directory = tempfile::tempdir().unwrap();
        let [victim, soft, hard] = ["victim", "soft", "hard"].map(|it| directory.path().join(it));
        fs::write(&victim, "precious").unwrap();
        fs::hard_link(&victim, &hard).unwrap();
        std::os::unix::fs::symlink(&victim, &soft).unwrap();
        if geteuid().is_root() {
            std::os::unix::fs::lchown(&soft, Some(60_001), None).unwrap();
        }
        assert!(create_as_root(&soft, None).unwrap_err().to_string().contains("user's link"));
        create_as_root(&hard, None).unwrap();
        assert_eq!(fs::read(&victim).unwrap(), b"precious");
    }

    #[test]
    fn devices_are_opened_as_they_are() {
        for mut file in
            [create_as_user("/dev/full".as_ref()), create_as_root("/dev/full".as_ref(), None)]
        {
            let error = file.as_mut().unwrap().write(b"x").unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        }
    }
}
