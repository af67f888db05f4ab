//! Mapped files that this process opens itself, and keeps open.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_getres};
use serde::{Deserialize, Serialize};
use tripline_stream::model::mapping::Mapping;

use crate::host::elf::Elf;
use crate::host::elf::debug::Binary;
use crate::host::process::mapped;
use crate::host::process::mapped::{MappedFile, Root};
use crate::stacks::missing::NoSymbols;

pub const VDSO: &str = "[vdso]";
/// This many descriptors are left for what a capture opens after the free ones have been counted.
const RESERVED_DESCRIPTORS: u64 = 16;

/// How a mapping is known, which decides how its file is found.
#[derive(Debug, PartialEq)]
pub enum MappingOrigin {
    /// A thread of this host has it. `at` is when it was mapped, or first seen.
    Live { tid: u32, at: SystemTime },
    /// Another tool recorded it. Without a build id, the file must be the same inode still.
    Recorded { build_id: Vec<u8> },
}

impl MappingOrigin {
    /// The build id that was recorded with the mapping, or an empty one.
    pub fn build_id(&self) -> &[u8] {
        match self {
            Self::Recorded { build_id } => build_id,
            Self::Live { .. } => &[],
        }
    }
}

/// Tells a file from any other, and from itself after a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileVersion {
    pub device: u64,
    inode: u64,
    len: u64,
    modified: (i64, i64),
    /// A checksum of the headers and the build id, since a copy can keep its original's times.
    head: u32,
}

impl FileVersion {
    pub fn of(file: &File) -> Option<Self> {
        let (stat, mut head) = (file.metadata().ok()?, [0; 1024]);
        file.read_at(&mut head, 0).ok()?;
        let (modified, head) = ((stat.mtime(), stat.mtime_nsec()), crc32fast::hash(&head));
        Some(Self { device: stat.dev(), inode: stat.ino(), len: stat.len(), modified, head })
    }
}

/// A mapped file, held open so that it outlives its name, its process and its mount namespace.
pub struct HeldFile {
    file: Arc<File>,
    pub version: FileVersion,
    root: Option<Root>,
}

impl HeldFile {
    pub fn open(mapping: &Mapping, origin: &MappingOrigin) -> Result<Self, NoSymbols> {
        let cause = |error: std::io::Error| match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE) => NoSymbols::NoDescriptor,
            _ => NoSymbols::Gone,
        };
        let (file, root) = match origin {
            &MappingOrigin::Live { tid, .. } => {
                let root = Root::of(tid).ok();
                (Arc::new(mapping.open(tid, root.as_ref()).map_err(cause)?), root)
            }
            MappingOrigin::Recorded { .. } => {
                (Arc::new(mapped::open_regular(&mapping.path).map_err(cause)?), None)
            }
        };
        // The version is read before the checks, so that no later change can pass for what they
        // saw.
        let version = FileVersion::of(&file).ok_or(NoSymbols::Damaged)?;
        let build_id = || Elf::parse(file.clone()).ok()?.build_id();
        match origin {
            &MappingOrigin::Live { tid, at } if may_be_newer(&file, at, || mapping.is_in(tid)) => {
                Err(NoSymbols::Rewritten)
            }
            MappingOrigin::Recorded { build_id: id }
                if id.is_empty() && mapping.is(&file).ok() != Some(true) =>
            {
                Err(NoSymbols::Gone)
            }
            MappingOrigin::Recorded { build_id: id }
                if !id.is_empty() && build_id().as_ref() != Some(id) =>
            {
                Err(NoSymbols::Gone)
            }
            _ => Ok(Self { file, version, root }),
        }
    }

    /// Reads the file and its debug files with `read`. It fails if the file has changed by the end.
    pub fn read<T>(
        &self,
        path: &Path,
        read: impl FnOnce(Result<Binary, crate::host::elf::Error>) -> T,
    ) -> Result<T, NoSymbols> {
        let result = read(Binary::open(self.file.clone(), path, self.root.as_ref()));
        if self.is_unchanged() { Ok(result) } else { Err(NoSymbols::Rewritten) }
    }

    fn is_unchanged(&self) -> bool {
        FileVersion::of(&self.file) == Some(self.version)
    }
}

/// Whether a file may have been written since it was mapped. A rewritten one keeps its inode
/// number, and a rebuilt one can get the same again.
fn may_be_newer(file: &File, mapped: SystemTime, is_still_mapped: impl Fn() -> bool) -> bool {
    let Ok(stat) = file.metadata() else { return true };
    let time = |(seconds, nanoseconds): (i64, i64)| {
        SystemTime::UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32)
    };
    let (modified, changed) =
        ((stat.mtime(), stat.mtime_nsec()), (stat.ctime(), stat.ctime_nsec()));
    // A time in the future comes from another clock, and says nothing.
    let is_after = |stamp, limit| limit < time(stamp) && time(stamp) <= SystemTime::now();
    // `current_time` stamps a file by the last tick, and some filesystems keep only seconds.
    let tick = clock_getres(ClockId::RealtimeCoarse).try_into().unwrap_or(Duration::ZERO);
    let lag = if changed.1 == 0 { Duration::from_secs(1) } else { 2 * tick };
    // Anyone can set the time of modification, and a rename or a removal sets that of change.
    is_after(modified.min(changed), mapped) || is_after(changed, mapped - lag) && !is_still_mapped()
}

/// Shares open files between processes, and keeps their number within the limit on descriptors.
pub struct LocalFiles {
    by_inode: HashMap<(u64, u64), Weak<HeldFile>>,
    limit: usize,
}

impl LocalFiles {
    pub fn new() -> Self {
        // Each takes two descriptors, and half of the free ones are left for other uses.
        let used = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 16);
        let limit = limit.saturating_sub(used + RESERVED_DESCRIPTORS) / 4;
        Self { by_inode: HashMap::default(), limit: limit as usize }
    }

    /// The mapping's file, if it is open already and has not changed since.
    pub fn get(&self, mapping: &Mapping) -> Option<Arc<HeldFile>> {
        let file = self.by_inode.get(&(mapping.device, mapping.inode))?.upgrade()?;
        file.is_unchanged().then_some(file)
    }

    /// Opens the mapping's file, unless too many are open.
    pub fn open(&mut self, mapping: &Mapping, origin: &MappingOrigin) -> Option<Arc<HeldFile>> {
        if self.by_inode.len() >= self.limit {
            self.by_inode.retain(|_, file| file.strong_count() > 0);
        }
        let has_room = self.by_inode.len() < self.limit;
        let file = Arc::new(has_room.then(|| HeldFile::open(mapping, origin))?.ok()?);
        self.by_inode.insert((mapping.device, mapping.inode), Arc::downgrade(&file));
        Some(file)
    }
}

/// The kernel gives every 64-bit process the same vDSO, so a copy of the agent's serves for all.
pub fn own_vdso() -> Option<HeldFile> {
    let mappings = mapped::mappings("self").ok()?;
    let range = mappings.into_iter().find(|mapping| mapping.path.as_os_str() == VDSO)?.range;
    let mut image = vec![0; (range.end - range.start) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, range.start).ok()?;
    let file = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
    file.write_all_at(&image, 0).ok()?;
    Some(HeldFile { version: FileVersion::of(&file)?, file: file.into(), root: None })
}
