//! Cgroups and systemd units: finds their directories from the names that users give them.

pub mod monitor;
pub mod unit;

use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Takes the directory itself, or a path from the hierarchy's root as `/proc/PID/cgroup` shows it.
pub fn find(typed: &Path) -> io::Result<PathBuf> {
    let from_root = typed.strip_prefix("/").unwrap_or(typed);
    let mounts = procfs::process::Process::myself().and_then(|me| me.mountinfo());
    let mounts =
        mounts.map_err(io::Error::other)?.into_iter().filter(|mount| mount.fs_type == "cgroup2");
    let mut candidates =
        mounts.map(|mount| mount.mount_point.join(from_root)).chain([typed.into()]);
    let found = candidates.find(|path| is_cgroup(path)).ok_or_else(|| {
        io::Error::new(io::ErrorKind::NotFound, "no such cgroup in a mounted cgroup2 hierarchy")
    });
    found?.canonicalize()
}

/// The id of the cgroup at the root of a directory's mount, which stays when those below it are
/// removed, and the names from the directory up to there.
pub fn split(directory: &Path) -> io::Result<(u64, Vec<&OsStr>)> {
    let mut within =
        directory.ancestors().enumerate().filter(|(_, path)| is_cgroup(path)).peekable();
    let (mut depth, mut root) = within.next().ok_or(io::ErrorKind::NotFound)?;
    while let Some(parent) = within.next_if(|&(next, _)| next == depth + 1) {
        (depth, root) = parent;
    }
    Ok((root.metadata()?.ino(), directory.iter().rev().take(depth).collect()))
}

/// Tells a cgroup from one that is made later in its place.
pub fn id(directory: &Path) -> Option<u64> {
    directory.metadata().ok().map(|status| status.ino())
}

/// Returns false only if no task is in the cgroup and none has used CPU time there.
pub fn may_have_run(directory: &Path) -> bool {
    let has_line = |file, line| {
        std::fs::read_to_string(directory.join(file))
            .is_ok_and(|text| text.lines().any(|found| found == line))
    };
    !(has_line("cgroup.events", "populated 0") && has_line("cpu.stat", "usage_usec 0"))
}

fn is_cgroup(path: &Path) -> bool {
    let kind = rustix::fs::statfs(path).map(|status| status.f_type);
    path.is_dir() && kind.is_ok_and(|kind| kind as u64 == libc::CGROUP2_SUPER_MAGIC as u64)
}
