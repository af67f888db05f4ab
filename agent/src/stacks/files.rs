//! Opens the files behind mappings, and holds them.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_getres};
use serde::{Deserialize, Serialize};
use tripline_stream::model::mapping::Mapping;

use super::layout::{Origin, Region};
use super::remote::{Readers, RemoteFile};
use super::unnamed::Unnamed;
use crate::host::elf::Elf;
use crate::host::elf::debug::Binary;
use crate::host::local::{Place, Places};
use crate::host::mapped;
use crate::host::mapped::{MappedFile, Root};

const VDSO: &str = "[vdso]";
/// For what a capture opens after this has counted its descriptors.
const RESERVED_DESCRIPTORS: u64 = 16;

/// Tells a file from any other, and from itself after a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Version {
    device: u64,
    inode: u64,
    len: u64,
    modified: (i64, i64),
    /// A checksum of the headers and the build id, since a copy can keep its original's times.
    head: u32,
}

impl Version {
    pub fn of(file: &File) -> Option<Self> {
        let (it, mut head) = (file.metadata().ok()?, [0; 1024]);
        file.read_at(&mut head, 0).ok()?;
        let (modified, head) = ((it.mtime(), it.mtime_nsec()), crc32fast::hash(&head));
        Some(Self { device: it.dev(), inode: it.ino(), len: it.len(), modified, head })
    }
}

/// A mapped file, held open so that it outlives its name, its process and its mount namespace.
pub struct HeldFile {
    file: Arc<File>,
    pub version: Version,
    root: Option<Root>,
}

impl HeldFile {
    pub fn open(Region { mapping, origin, .. }: &Region) -> Result<Self, Unnamed> {
        let cause = |error: std::io::Error| match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE) => Unnamed::NoDescriptor,
            _ => Unnamed::Gone,
        };
        let (file, root) = match origin {
            &Origin::Live { tid, .. } => {
                let root = Root::of(tid).ok();
                (Arc::new(mapping.open(tid, root.as_ref()).map_err(cause)?), root)
            }
            Origin::Recorded { .. } => {
                (Arc::new(mapped::open_regular(&mapping.path).map_err(cause)?), None)
            }
        };
        // Before the checks, so that no later change can pass for what they saw.
        let version = Version::of(&file).ok_or(Unnamed::Damaged)?;
        let build_id = || Elf::parse(file.clone()).ok()?.build_id();
        match origin {
            &Origin::Live { tid, at } if may_be_newer(&file, at, || mapping.is_in(tid)) => {
                Err(Unnamed::Rewritten)
            }
            Origin::Recorded { build_id: id }
                if id.is_empty() && mapping.is(&file).ok() != Some(true) =>
            {
                Err(Unnamed::Gone)
            }
            Origin::Recorded { build_id: id }
                if !id.is_empty() && build_id().as_ref() != Some(id) =>
            {
                Err(Unnamed::Gone)
            }
            _ => Ok(Self { file, version, root }),
        }
    }

    /// Reads it and its debug files with `read`, unless it has changed before that is over.
    pub fn read<T>(
        &self,
        region: &Region,
        read: impl FnOnce(Result<Binary, crate::host::elf::Error>) -> T,
    ) -> Result<T, Unnamed> {
        let result =
            read(Binary::open(self.file.clone(), &region.mapping.path, self.root.as_ref()));
        if self.is_unchanged() { Ok(result) } else { Err(Unnamed::Rewritten) }
    }

    fn is_unchanged(&self) -> bool {
        Version::of(&self.file) == Some(self.version)
    }
}

/// Whether a file may have been written since it was mapped. A rewritten one keeps its inode
/// number, and a rebuilt one can get the same again.
fn may_be_newer(file: &File, mapped: SystemTime, is_still_mapped: impl Fn() -> bool) -> bool {
    let Ok(it) = file.metadata() else { return true };
    let time = |(seconds, nanoseconds): (i64, i64)| {
        SystemTime::UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32)
    };
    let (modified, changed) = ((it.mtime(), it.mtime_nsec()), (it.ctime(), it.ctime_nsec()));
    // A time in the future comes from another clock, and says nothing.
    let is_after = |stamp, limit| limit < time(stamp) && time(stamp) <= SystemTime::now();
    // `current_time` stamps a file by the last tick, and some filesystems keep only seconds.
    let tick = clock_getres(ClockId::RealtimeCoarse).try_into().unwrap_or(Duration::ZERO);
    let lag = if changed.1 == 0 { Duration::from_secs(1) } else { 2 * tick };
    // Anyone can set the time of modification, and a rename or a removal sets that of change.
    is_after(modified.min(changed), mapped) || is_after(changed, mapped - lag) && !is_still_mapped()
}

#[derive(Clone)]
pub enum Held {
    Local(Arc<HeldFile>),
    /// A local file that is not open, which may still be found when it is needed.
    Unopened,
    Remote(Arc<RemoteFile>),
    Lost(Unnamed),
    /// No file is behind it.
    Nothing,
}

/// Shares open files between processes, and keeps their number within the agent's limit.
pub struct HeldFiles {
    files: HashMap<(u64, u64), Weak<HeldFile>>,
    /// By build id.
    recorded: HashMap<Vec<u8>, Weak<HeldFile>>,
    limit: usize,
    vdso: Option<Arc<HeldFile>>,
    /// `None` in a reader, which may wait for any filesystem.
    remote: Option<(Places, Readers)>,
}

impl HeldFiles {
    pub fn new() -> Self {
        let remote = Some(Default::default());
        Self { vdso: own_vdso().map(Arc::new), remote, ..Self::for_reader() }
    }

    pub fn for_reader() -> Self {
        // Each takes two descriptors, and half of the free ones are left for other uses.
        let used = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 16);
        let limit = limit.saturating_sub(used + RESERVED_DESCRIPTORS) / 4;
        let (files, recorded) = Default::default();
        Self { files, recorded, limit: limit as usize, vdso: None, remote: None }
    }

    pub fn hold(&mut self, region: &Region) {
        region.held.get_or_init(|| self.find(region));
    }

    fn find(&mut self, region: &Region) -> Held {
        let Mapping { device, inode, ref path, ref range, .. } = region.mapping;
        let open = || HeldFile::open(region).ok().map(Arc::new);
        if !region.recorded_build_id().is_empty() {
            let held = self.recorded.entry(region.recorded_build_id().into()).or_default();
            let Some(found) = held.upgrade().or_else(open) else { return Held::Unopened };
            *held = Arc::downgrade(&found);
            return Held::Local(found);
        }
        if inode == 0 {
            // A 32-bit process has another one.
            let is_live = matches!(region.origin, Origin::Live { .. });
            let is_vdso = is_live && path.as_os_str() == VDSO && range.start > u32::MAX.into();
            return self.vdso.clone().filter(|_| is_vdso).map_or(Held::Nothing, Held::Local);
        }
        let held = self.files.get(&(device, inode)).and_then(Weak::upgrade);
        if let Some(held) = held.filter(|it| it.is_unchanged()) {
            return Held::Local(held);
        }
        // The copy of the vDSO is a memfd, and so on the kernel's own mount for shared memory.
        let is_in_memory = self.vdso.as_ref().is_some_and(|it| it.version.device == device);
        if let (&Origin::Live { tid, at }, Some((places, readers)), false) =
            (&region.origin, &mut self.remote, is_in_memory)
        {
            match places.of(tid, &region.mapping) {
                Place::Local => {}
                Place::Remote => {
                    return readers
                        .hold(&region.mapping, tid, at)
                        .map_or_else(Held::Lost, Held::Remote);
                }
                Place::Unreachable => return Held::Lost(Unnamed::Gone),
            }
        }
        if self.files.len() >= self.limit {
            self.files.retain(|_, file| file.strong_count() > 0);
        }
        let Some(held) = (self.files.len() < self.limit).then(open).flatten() else {
            return Held::Unopened;
        };
        self.files.insert((device, inode), Arc::downgrade(&held));
        Held::Local(held)
    }
}

/// The kernel gives every 64-bit process the same vDSO, so a copy of the agent's serves for all.
fn own_vdso() -> Option<HeldFile> {
    let mappings = mapped::mappings("self").ok()?;
    let range = mappings.into_iter().find(|it| it.path.as_os_str() == VDSO)?.range;
    let mut image = vec![0; (range.end - range.start) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, range.start).ok()?;
    let file = File::from(rustix::fs::memfd_create("vdso", rustix::fs::MemfdFlags::CLOEXEC).ok()?);
    file.write_all_at(&image, 0).ok()?;
    Some(HeldFile { version: Version::of(&file)?, file: file.into(), root: None })
}
