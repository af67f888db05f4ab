//! Where a systemd unit's processes are.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;

use super::cgroup_path;

/// Its directory, while it runs.
pub fn cgroup(name: &str) -> Option<PathBuf> {
    find_in_slices(|slice| Some(slice.join(name)).filter(|it| it.is_dir()))
}

/// Only slices lie above a unit's cgroup. Each is visited before its children are listed.
fn find_in_slices<T>(mut visit: impl FnMut(&Path) -> Option<T>) -> Option<T> {
    let mut slices = vec![cgroup_path::find("/".as_ref()).ok()?];
    while let Some(slice) = slices.pop() {
        if let Some(found) = visit(&slice) {
            return Some(found);
        }
        slices.extend(children(&slice).filter(|it| it.extension() == Some("slice".as_ref())));
    }
    None
}

/// Tells of a unit's new cgroup, which systemd makes before it starts the unit's first process.
pub struct Starts {
    pub inotify: OwnedFd,
    name: String,
}

impl Starts {
    pub fn listen(name: &str) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let this = Self { inotify, name: name.into() };
        this.watch_slices().map(|()| this)
    }

    fn watch_slices(&self) -> io::Result<()> {
        let failure = find_in_slices(|slice| {
            let added = inotify::add_watch(&self.inotify, slice, WatchFlags::CREATE);
            added.err().filter(|&errno| errno != Errno::NOENT)
        });
        failure.map_or(Ok(()), |errno| Err(errno.into()))
    }

    /// Whether the unit may have started since the last call.
    pub fn take(&self) -> io::Result<bool> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut events, mut may_have) = (inotify::Reader::new(&self.inotify, &mut buffer), false);
        while let Ok(event) = events.next() {
            // An event without a name says that a slice is gone, or that events were dropped.
            let name = event.file_name().map(|it| it.to_bytes());
            may_have |= name.is_none_or(|it| it == self.name.as_bytes() || it.ends_with(b".slice"));
        }
        if may_have {
            self.watch_slices()?;
        }
        Ok(may_have)
    }
}

fn children(cgroup: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path())
}

/// Sorted, and empty while it is not running.
pub fn processes(name: &str) -> Vec<u32> {
    let (mut cgroups, mut pids) = (Vec::from_iter(cgroup(name)), Vec::new());
    while let Some(cgroup) = cgroups.pop() {
        let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        // One outside this PID namespace is listed as 0.
        pids.extend(listed.lines().filter_map(|it| it.parse::<u32>().ok()).filter(|&it| it != 0));
        cgroups.extend(children(&cgroup));
    }
    pids.sort_unstable();
    pids.dedup();
    pids
}
