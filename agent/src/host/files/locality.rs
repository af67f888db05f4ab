//! Tells the files that can be opened without waiting for a server, which may never answer.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tripline_stream::model::mapping::Mapping;

use super::mounts;
use super::mounts::{Mount, below, kernel_device};
use crate::host::elf::debug::DEBUG_DIR;

const LOCAL_KINDS: [&str; 17] = [
    "ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "bcachefs", "zfs", "vfat", "squashfs", "erofs",
    "iso9660", "overlay", "tmpfs", "ramfs", "rootfs", "devtmpfs",
];
/// Programs start in bursts, and one reading of their mounts serves for all.
const TABLE_LIFE: Duration = Duration::from_millis(100);

#[derive(Debug, PartialEq)]
pub enum Locality {
    Local,
    /// The file, a directory above it or its debug file may be on FUSE, NFS or the like.
    Remote,
    /// Its process has gone, and the agent has no mount of its filesystem.
    Unreachable,
}

type MountTable = Arc<[(u32, Mount)]>;

/// Judges files by mount tables in procfs alone, since even a `stat` of a remote file can hang.
#[derive(Default)]
pub struct LocalityCache {
    /// The tables of the last thread asked about and of the agent, each with its mount namespace
    /// and the time of its reading.
    tables: [Option<(u64, Instant, MountTable)>; 2],
}

impl LocalityCache {
    pub fn of(&mut self, tid: u32, mapping: &Mapping) -> Locality {
        let look = |this: &mut Self| {
            let host = this.table(1, std::process::id()).unwrap_or_default();
            judge(mapping, this.table(0, tid).as_deref(), &host)
        };
        match look(self) {
            Some(place) => place,
            None => {
                *self = Self::default();
                // A process that is still there may have a filesystem that is no longer mounted.
                let unknown = |cache: &Self| {
                    if cache.tables[0].is_some() { Locality::Remote } else { Locality::Unreachable }
                };
                look(self).unwrap_or_else(|| unknown(self))
            }
        }
    }

    fn table(&mut self, slot: usize, tid: u32) -> Option<MountTable> {
        let slot = &mut self.tables[slot];
        let namespace =
            std::fs::metadata(format!("/proc/{tid}/ns/mnt")).ok().map(|link| link.ino());
        if slot.as_ref().is_none_or(|(known, read_at, _)| {
            Some(*known) != namespace || read_at.elapsed() > TABLE_LIFE
        }) {
            let table = namespace.zip(mounts::of_thread(tid).ok());
            *slot = table.map(|(namespace, table)| (namespace, Instant::now(), table.into()));
        }
        slot.as_ref().map(|(_, _, table)| table.clone())
    }
}

/// Returns `None` if neither table has the mapping's filesystem.
fn judge(
    mapping: &Mapping,
    own: Option<&[(u32, Mount)]>,
    host: &[(u32, Mount)],
) -> Option<Locality> {
    let mounts = || own.unwrap_or_default().iter().chain(host);
    let is_remote = |mount: &Mount| !LOCAL_KINDS.contains(&mount.kind.as_str());
    let (_, mount) = mounts().find(|(device, _)| *device == kernel_device(mapping.device))?;
    let debug = mapping.path.with_file_name(".debug");
    let paths =
        [mapping.path.as_os_str().as_bytes(), debug.as_os_str().as_bytes(), DEBUG_DIR.as_bytes()];
    // An overlay's options name its layers.
    let layers =
        mount.options.split(|byte| b",=:".contains(byte)).filter(|word| word.starts_with(b"/"));
    let is_on_the_way = |mount: &Mount| {
        paths.into_iter().chain(layers.clone()).any(|path| below(path, &mount.point).is_some())
            || below(&mount.point, DEBUG_DIR.as_bytes()).is_some()
    };
    let may_hang =
        is_remote(mount) || mounts().any(|(_, other)| is_remote(other) && is_on_the_way(other));
    Some(if may_hang { Locality::Remote } else { Locality::Local })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_remote_if_anything_on_the_way_to_it_is() {
        let host = mounts::parse_table(
            b"1 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
2 1 0:40 / /home rw - nfs4 files:/home rw,vers=4.2
3 2 0:41 / /home/scratch rw - tmpfs none rw
4 1 0:42 / /lazy\\040layers rw - fuse.stargz stargz rw
5 1 0:43 / /run/a rw - overlay overlay rw,lowerdir=/var/l1:/lazy\\040layers/l2,upperdir=/var/u
6 1 0:44 / /run/b rw - overlay overlay rw,lowerdir=/var/l1,upperdir=/var/u",
        );
        let place = |major, minor, path: &str| {
            let (device, path) = (rustix::fs::makedev(major, minor), path.into());
            let mapping =
                Mapping { range: 0..1, offset: 0, executable: true, device, inode: 1, path };
            judge(&mapping, None, &host)
        };
        for (major, minor, path) in [(8, 1, "/homely/app"), (0, 44, "/run/b/app")] {
            assert_eq!(place(major, minor, path), Some(Locality::Local), "{path}");
        }
        for (minor, path) in [(40, "/app"), (41, "/home/scratch/app"), (43, "/run/a/app")] {
            assert_eq!(place(0, minor, path), Some(Locality::Remote), "{path}");
        }
        assert_eq!(place(0, 99, "/app"), None);
    }
}
