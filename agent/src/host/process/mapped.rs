//! A process's memory mappings, and a safe way to open the files behind them.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use tripline_stream::model::mapping::Mapping;

/// Whether `typed` is a file's path, its name, or its name without the end: `libc`, `libc.so`.
pub fn answers_to(path: &Path, typed: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.strip_prefix(typed).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        || is_release_of(&name, typed)
        || path == Path::new(typed)
        || typed.contains('/') && fs::canonicalize(typed).is_ok_and(|real| real == path)
}

/// Before glibc 2.34, `libc.so.6` is a link to the like of `libc-2.31.so`.
fn is_release_of(name: &str, typed: &str) -> bool {
    let stem = typed.split_once(".so").map_or(typed, |(stem, _)| stem);
    let release =
        name.strip_prefix(stem).and_then(|rest| rest.strip_prefix('-')?.strip_suffix(".so"));
    release.is_some_and(|release| release.split('.').all(|part| part.parse::<u32>().is_ok()))
}

/// The mappings of a thread's process, by address.
pub fn mappings(tid: impl std::fmt::Display) -> io::Result<Vec<Mapping>> {
    let text = fs::read(format!("/proc/{tid}/maps"))?;
    Ok(text.split(|&byte| byte == b'\n').filter_map(Mapping::parse).collect())
}

/// Whether an address is in memory that other mappings can reach.
pub fn is_shared(tid: u32, address: u64) -> bool {
    let maps = procfs::process::Process::new(tid as i32).and_then(|process| process.maps());
    maps.into_iter().flatten().any(|map| {
        (map.address.0..map.address.1).contains(&address)
            && map.perms.contains(procfs::process::MMPermissions::SHARED)
    })
}

/// The way from a mapping to its file on this host.
pub trait MappedFile {
    /// Opens the very file that is or was mapped, never another that now has its name.
    fn open(&self, tid: u32, root: Option<&Root>) -> io::Result<File>;
    /// Whether a thread still has a file mapped at just these addresses.
    fn is_in(&self, tid: u32) -> bool;
    /// Whether this is the file that is mapped.
    fn is(&self, file: &File) -> io::Result<bool>;
}

fn link(mapping: &Mapping, tid: u32) -> PathBuf {
    format!("/proc/{tid}/map_files/{:x}-{:x}", mapping.range.start, mapping.range.end).into()
}

impl MappedFile for Mapping {
    fn open(&self, tid: u32, root: Option<&Root>) -> io::Result<File> {
        let checked = |handle: io::Result<OwnedFd>| {
            let file = reopen(handle?)?;
            let replaced = || io::Error::other("it has been replaced since it was loaded");
            if self.is(&file)? { Ok(file) } else { Err(replaced()) }
        };
        checked(handle(&link(self, tid)))
            .or_else(|error| checked(root.ok_or(error)?.handle(&self.path)))
            .or_else(|_| checked(Root::host()?.handle(&self.path)))
    }

    fn is_in(&self, tid: u32) -> bool {
        link(self, tid).symlink_metadata().is_ok()
    }

    fn is(&self, file: &File) -> io::Result<bool> {
        let metadata = file.metadata()?;
        // These two filesystems show `stat` another device than a mapping has, and overlayfs may
        // put the layer's number in the inode's high bits.
        let remapped = [libc::OVERLAYFS_SUPER_MAGIC, libc::BTRFS_SUPER_MAGIC];
        Ok((metadata.dev(), metadata.ino()) == (self.device, self.inode)
            || metadata.ino() as u32 == self.inode as u32
                && remapped.contains(&rustix::fs::fstatfs(file)?.f_type))
    }
}

/// A root directory, from which no path or symbolic link can escape.
#[derive(Debug)]
pub struct Root(OwnedFd);

impl Root {
    pub fn host() -> io::Result<Self> {
        handle("/".as_ref()).map(Self)
    }

    pub fn of(tid: u32) -> io::Result<Self> {
        handle(format!("/proc/{tid}/root").as_ref()).map(Self)
    }

    pub fn open(&self, path: &Path) -> io::Result<File> {
        reopen(self.handle(path)?)
    }

    fn handle(&self, path: &Path) -> io::Result<OwnedFd> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        Ok(rustix::fs::openat2(&self.0, path, HANDLE, Mode::empty(), resolve)?)
    }
}

/// Names a file without opening it, which for a FIFO or a device could block or have effects.
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

fn handle(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, HANDLE, Mode::empty())?)
}

/// Opens a file for reading, unless it is anything but a regular file.
pub fn open_regular(path: &Path) -> io::Result<File> {
    reopen(handle(path)?)
}

fn reopen(handle: OwnedFd) -> io::Result<File> {
    let stat = rustix::fs::fstat(&handle)?;
    // Files in procfs and tracefs have no size, and reading some of them consumes their content.
    if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile || stat.st_size == 0 {
        return Err(io::Error::other("it is empty or not a regular file"));
    }
    // Without `NONBLOCK`, the holder of a lease on the file could stall this call.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::symlink;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_path_keeps_its_spaces_and_bytes() {
        let line = b"1000-3000 r-xp 00002000 fe:01 77       /a b/\xff.so (deleted)";
        let mapping = Mapping::parse(line).unwrap();
        assert_eq!((mapping.range, mapping.offset, mapping.inode), (0x1000..0x3000, 0x2000, 77));
        assert_eq!(mapping.path.as_os_str().as_bytes(), b"/a b/\xff.so");
    }

    #[test]
    fn a_root_refuses_fifos_and_keeps_links_inside() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        fs::create_dir(path("root")).unwrap();
        fs::write(path("outside"), "secret").unwrap();
        fs::write(path("root/inside"), "public").unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, path("root/fifo"), Mode::RWXU).unwrap();
        symlink("../outside", path("root/relative")).unwrap();
        symlink(path("outside"), path("root/absolute")).unwrap();
        symlink("/inside", path("root/fine")).unwrap();
        let root = Root(handle(&path("root")).unwrap());
        assert!(root.open("/fine".as_ref()).is_ok());
        for name in ["/fifo", "/relative", "/absolute", "/../outside"] {
            assert!(root.open(name.as_ref()).is_err(), "{name}");
        }
    }

    #[test]
    fn another_file_under_a_mapped_name_is_refused() {
        let pid = std::process::id();
        let mut mapping =
            mappings(pid).unwrap().into_iter().find(|mapping| mapping.inode != 0).unwrap();
        assert!(mapping.open(pid, None).is_ok());
        mapping.inode += 1;
        assert!(mapping.open(pid, None).unwrap_err().to_string().contains("replaced"));
    }

    proptest! {
        #[test]
        fn any_line_is_parsed_or_refused(line in "[0-9a-f]{0,17}-[0-9a-f]{0,17}( [0-9a-fx:]{0,9}){0,6}") {
            if let Some(mapping) = Mapping::parse(line.as_bytes()) {
                prop_assert_eq!(Ok(mapping.inode), line.split(' ').nth(4).unwrap().parse());
            }
        }
    }
}
