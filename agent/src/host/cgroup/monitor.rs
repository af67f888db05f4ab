//! Tells of a new cgroup, which a manager makes before it starts the first process there.

use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;

use super::unit;
use crate::host::cgroup;

pub struct CgroupMonitor {
    pub inotify: OwnedFd,
    /// A unit's name, or a cgroup's directory.
    wanted: PathBuf,
    /// How many of the directory's ancestors are cgroups. It is `None` for a unit.
    depth: Option<usize>,
}

impl CgroupMonitor {
    pub fn of_unit(name: &str) -> io::Result<Self> {
        Self::listen(name.into(), None)
    }

    pub fn of_cgroup(directory: &Path) -> io::Result<Self> {
        Self::listen(directory.into(), Some(cgroup::split(directory)?.1.len()))
    }

    fn listen(wanted: PathBuf, depth: Option<usize>) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let this = Self { inotify, wanted, depth };
        this.watch_ancestors().map(|()| this)
    }

    /// Adds inotify watches from the root down, so that an ancestor which is made meanwhile is
    /// either found or announced.
    fn watch_ancestors(&self) -> io::Result<()> {
        let watch = |directory: &Path| {
            let added = inotify::add_watch(&self.inotify, directory, WatchFlags::CREATE);
            added.err().filter(|&errno| errno != Errno::NOENT)
        };
        let failure = match self.depth {
            Some(depth) => {
                let ancestors = Vec::from_iter(self.wanted.ancestors().skip(1).take(depth));
                ancestors.into_iter().rev().find_map(watch)
            }
            None => unit::find_in_slices(watch),
        };
        failure.map_or(Ok(()), |errno| Err(errno.into()))
    }

    /// Returns `Some` if the cgroup may have been made since the last call, with how often that was
    /// announced.
    pub fn take(&self) -> io::Result<Option<u32>> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut events, mut made) = (inotify::Reader::new(&self.inotify, &mut buffer), None);
        let is_on_the_way = |name: &OsStr| {
            name.as_bytes().ends_with(b".slice")
                || self.wanted.iter().any(|component| component == name)
        };
        while let Ok(event) = events.next() {
            // An event without a name says that an ancestor is gone, or that events were dropped.
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            if name.is_none_or(is_on_the_way) {
                *made.get_or_insert(0) +=
                    u32::from(name.is_some() && name == self.wanted.file_name());
            }
        }
        if made.is_some() {
            self.watch_ancestors()?;
        }
        Ok(made)
    }
}
