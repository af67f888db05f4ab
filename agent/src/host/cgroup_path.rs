//! From a cgroup as users name it to its directory.

use std::io;
use std::path::{Path, PathBuf};

/// Takes the directory itself, or a path from the hierarchy's root as `/proc/PID/cgroup` shows it.
pub fn find(typed: &Path) -> io::Result<PathBuf> {
    let from_root = typed.strip_prefix("/").unwrap_or(typed);
    let mounts = procfs::process::Process::myself().and_then(|me| me.mountinfo());
    let mounts = mounts.map_err(io::Error::other)?.into_iter().filter(|it| it.fs_type == "cgroup2");
    let mut candidates =
        mounts.map(|mount| mount.mount_point.join(from_root)).chain([typed.into()]);
    let is_cgroup = |path: &PathBuf| {
        let kind = rustix::fs::statfs(path).map(|it| it.f_type);
        path.is_dir() && kind.is_ok_and(|kind| kind as u64 == libc::CGROUP2_SUPER_MAGIC as u64)
    };
    let found = candidates.find(is_cgroup).ok_or_else(|| {
        io::Error::new(io::ErrorKind::NotFound, "no such cgroup in a mounted cgroup2 hierarchy")
    });
    found?.canonicalize()
}
