//! Finds what an output's path names, without trusting what other users have put on the way.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{
    Access, AtFlags, FileType, Mode, OFlags, PROC_SUPER_MAGIC, Stat, StatxAttributes, StatxFlags,
    accessat, fstat, fstatfs, openat, readlinkat, statat, statx, unlinkat,
};
use rustix::io::Errno;
use rustix::process::geteuid;

use crate::sys::process::inherited_descriptor;

/// The kernel's `MAXSYMLINKS`.
const MAX_LINKS: u32 = 40;
const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const WRITE: OFlags = OFlags::WRONLY.union(OFlags::CLOEXEC).union(OFlags::NOCTTY);

pub enum OutputTarget {
    /// A pipe, a device or a descriptor that the caller opened, which is written as it is.
    Stream(File),
    /// A name that is free, or that holds a regular file or a symbolic link.
    Entry(DirectoryEntry),
}

/// A name in a directory. The directory is held open, so the path to it cannot be changed later.
pub struct DirectoryEntry {
    directory: OwnedFd,
    name: OsString,
}

impl OutputTarget {
    /// Finds what a path names, and changes nothing. Opening a FIFO waits for its reader.
    pub fn find(path: &Path) -> io::Result<Self> {
        let entry =
            DirectoryEntry::find(rustix::fs::open(".", HANDLE, Mode::empty()).ok(), path, 0)?;
        Ok(entry.open_stream(0)?.map_or(Self::Entry(entry), Self::Stream))
    }
}

impl DirectoryEntry {
    fn find(from: Option<OwnedFd>, path: &Path, links: u32) -> io::Result<Self> {
        let bytes = path.as_os_str().as_bytes();
        let start = bytes.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        let (parent, name) = (OsStr::from_bytes(&bytes[..start]), &bytes[start..]);
        if name.is_empty() {
            return Err(Errno::ISDIR.into());
        }
        let directory = descend(from, parent.as_ref(), links)?;
        Ok(Self { directory, name: OsStr::from_bytes(name).into() })
    }

    /// The entry's status, or `None` if the name is free.
    pub fn status(&self) -> io::Result<Option<Stat>> {
        match statat(&self.directory, &self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    /// Follows the user's own links, but only if they end at something other than a regular file.
    fn open_stream(&self, links: u32) -> io::Result<Option<File>> {
        if let Some(number) = self.own_descriptor() {
            return Ok(Some(inherited_descriptor(number)?.into()));
        }
        let Some(found) = self.status()? else { return Ok(None) };
        let follow = match FileType::from_raw_mode(found.st_mode) {
            FileType::RegularFile => return Ok(None),
            FileType::Directory => return Err(Errno::ISDIR.into()),
            FileType::Symlink if is_in_procfs(&self.directory) => OFlags::empty(),
            FileType::Symlink if !is_trusted(found.st_uid) || links >= MAX_LINKS => {
                return Ok(None);
            }
            FileType::Symlink => {
                let path = link_text(&self.directory, &self.name)?;
                let next = Self::find(Some(self.directory.try_clone()?), &path, links + 1);
                return next.map_or(Ok(None), |next| next.open_stream(links + 1));
            }
            _ => {
                self.refuse_planted(&found)?;
                OFlags::NOFOLLOW
            }
        };
        let file = openat(&self.directory, &self.name, WRITE | follow, Mode::empty())?;
        let opened = fstat(&file)?;
        self.refuse_planted(&opened)?;
        let is_regular = FileType::from_raw_mode(opened.st_mode) == FileType::RegularFile;
        Ok((!is_regular).then(|| file.into()))
    }

    /// The rule of the kernel's `may_create_in_sticky`, which a sysctl can turn off.
    fn refuse_planted(&self, found: &Stat) -> io::Result<()> {
        let directory = fstat(&self.directory)?;
        let is_public = Mode::from_raw_mode(directory.st_mode).contains(Mode::WOTH);
        if is_public && !is_trusted(found.st_uid) && found.st_uid != directory.st_uid {
            let owner = found.st_uid;
            let cause = format!("user {owner} put it in a directory that anyone can write to");
            return Err(io::Error::other(cause));
        }
        Ok(())
    }

    /// `/dev/stdout` and `/dev/fd/N` lead to this process's directory of descriptors.
    fn own_descriptor(&self) -> Option<i32> {
        let number = self.name.to_str()?.parse().ok()?;
        let (own, here) = (rustix::fs::stat("/proc/self/fd").ok()?, fstat(&self.directory).ok()?);
        ((own.st_dev, own.st_ino) == (here.st_dev, here.st_ino)).then_some(number)
    }

    /// The file there, if nobody else can read it or reach it by another name.
    pub fn open_private(&self) -> Option<File> {
        let is_private = |status: &Stat| {
            status.st_mode == FileType::RegularFile.as_raw_mode() | PRIVATE.bits()
                && (status.st_uid, status.st_nlink) == (geteuid().as_raw(), 1)
        };
        self.status().ok()?.filter(is_private)?;
        let flags = WRITE | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = openat(&self.directory, &self.name, flags, Mode::empty()).ok()?;
        fstat(&file).is_ok_and(|status| is_private(&status)).then(|| file.into())
    }

    /// Finds out in advance whether a new file can take this name.
    pub fn check_replaceable(&self) -> io::Result<()> {
        accessat(&self.directory, ".", Access::WRITE_OK, AtFlags::EACCESS)?;
        let found =
            statx(&self.directory, &self.name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
        if found.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)) {
            return Err(io::Error::other("it is a mount point, and cannot be replaced"));
        }
        Ok(())
    }

    /// Creates a private file. It fails if the name is taken, also by a link.
    pub fn create(&self) -> io::Result<File> {
        let flags = WRITE | OFlags::CREATE | OFlags::EXCL;
        let file = openat(&self.directory, &self.name, flags, PRIVATE)?;
        // This undoes the umask. A file system without modes refuses it.
        let _ = rustix::fs::fchmod(&file, PRIVATE);
        Ok(file.into())
    }

    pub fn remove(&self) -> io::Result<()> {
        match unlinkat(&self.directory, &self.name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }
}

/// Opens a directory. Another user's link on the way may lead only to that user's own directory.
/// `from` is `None` if the working directory cannot be searched.
fn descend(mut from: Option<OwnedFd>, path: &Path, links: u32) -> io::Result<OwnedFd> {
    for name in path {
        let here = from.as_ref().map_or(rustix::fs::CWD, AsFd::as_fd);
        let open = |follow| openat(here, name, HANDLE | OFlags::DIRECTORY | follow, Mode::empty());
        let next = match open(OFlags::NOFOLLOW) {
            Err(Errno::NOTDIR) if is_in_procfs(here) => open(OFlags::empty())?,
            Err(Errno::NOTDIR) if links >= MAX_LINKS => return Err(Errno::LOOP.into()),
            Err(Errno::NOTDIR) => {
                let link = openat(here, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
                let text = link_text(&link, "".as_ref()).map_err(|_| Errno::NOTDIR)?;
                let (next, owner) = (descend(from, &text, links + 1)?, fstat(&link)?.st_uid);
                if !is_trusted(owner) && owner != fstat(&next)?.st_uid {
                    let name = name.display();
                    let cause = format!("{name} is user {owner}'s link to another's directory");
                    return Err(io::Error::other(cause));
                }
                next
            }
            opened => opened?,
        };
        from = Some(next);
    }
    from.ok_or(Errno::ACCESS.into())
}

fn link_text(from: impl AsFd, name: &OsStr) -> io::Result<PathBuf> {
    Ok(OsString::from_vec(readlinkat(from, name, [])?.into_bytes()).into())
}

/// Only the kernel makes links there, and the text of most of them is not a path.
fn is_in_procfs(directory: impl AsFd) -> bool {
    fstatfs(directory).is_ok_and(|filesystem| filesystem.f_type == PROC_SUPER_MAGIC)
}

/// Whether this is root, the user that Tripline runs as, or the one who ran `sudo`.
fn is_trusted(user: u32) -> bool {
    [0, geteuid().as_raw()].contains(&user)
        || std::env::var("SUDO_UID").is_ok_and(|uid| uid.parse() == Ok(user))
}
