//! The code that a process has mapped at one moment.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use rustix::process::{Resource, getrlimit};

use crate::host::elf::Elf;
use crate::host::mapped::{self, Mapping, Root};

/// Code mapped beyond this many regions gets no names.
const MAX_REGIONS: usize = 4096;
const VDSO: &str = "[vdso]";

/// Tells a file from any other, and from itself after a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version {
    device: u64,
    inode: u64,
    len: u64,
    modified: (i64, i64),
}

impl Version {
    pub fn of(file: &File) -> Option<Self> {
        let it = file.metadata().ok()?;
        let modified = (it.mtime(), it.mtime_nsec());
        Some(Self { device: it.dev(), inode: it.ino(), len: it.len(), modified })
    }
}

/// A mapped file, held open so that it outlives its name, its process and its mount namespace.
pub struct HeldFile {
    pub file: Arc<File>,
    pub version: Version,
    pub root: Option<Root>,
}

/// How a mapping is known, which decides how its file is found.
#[derive(Debug, PartialEq)]
pub enum Origin {
    /// A thread of this host has it. `at` is when it was mapped, if that was seen.
    Live { tid: u32, at: Option<SystemTime> },
    /// Another tool recorded it. Without a build id, the file must be the same inode still.
    Recorded { build_id: Vec<u8> },
}

pub struct Region {
    pub mapping: Mapping,
    origin: Origin,
    held: OnceLock<Option<Arc<HeldFile>>>,
}

impl Region {
    pub fn new(mapping: Mapping, origin: Origin) -> Self {
        Self { mapping, origin, held: OnceLock::new() }
    }

    /// Whether it is a file or something that the kernel names, rather than anonymous memory.
    pub fn has_name(&self) -> bool {
        self.mapping.inode != 0
            || !self.recorded_build_id().is_empty()
            || self.mapping.path.as_os_str().as_encoded_bytes().starts_with(b"[")
    }

    /// Its file: the one held since it was mapped, or else whatever can still be reached.
    pub fn file(&self) -> Option<Arc<HeldFile>> {
        self.held.get().cloned().flatten().or_else(|| self.open().map(Arc::new))
    }

    pub fn recorded_build_id(&self) -> &[u8] {
        match &self.origin {
            Origin::Recorded { build_id } => build_id,
            Origin::Live { .. } => &[],
        }
    }

    fn open(&self) -> Option<HeldFile> {
        let (file, root) = match self.origin {
            Origin::Live { tid, at } => {
                let root = Root::of(tid).ok();
                let file = self.mapping.open(tid, root.as_ref()).ok();
                (file.filter(|file| at.is_none_or(|at| !is_newer(file, at)))?.into(), root)
            }
            Origin::Recorded { ref build_id } => {
                let file = Arc::new(mapped::open_regular(&self.mapping.path).ok()?);
                let is_same = match build_id.is_empty() {
                    true => self.mapping.is(&file).ok()?,
                    false => Elf::parse(file.clone()).ok()?.build_id()? == *build_id,
                };
                (is_same.then_some(file)?, None)
            }
        };
        Some(HeldFile { version: Version::of(&file)?, file, root })
    }
}

/// A file that was rebuilt can have the inode number of the one that it replaced. Its modification
/// time alone proves nothing, since anyone can set that.
fn is_newer(file: &File, than: SystemTime) -> bool {
    let Ok(it) = file.metadata() else { return true };
    let (seconds, nanoseconds) = (it.mtime(), it.mtime_nsec()).min((it.ctime(), it.ctime_nsec()));
    let written = SystemTime::UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
    than < written && written <= SystemTime::now()
}

/// Shares open files between processes, and keeps their number within the agent's limit.
pub struct HeldFiles {
    files: HashMap<(u64, u64), Weak<HeldFile>>,
    /// By build id.
    recorded: HashMap<Vec<u8>, Weak<HeldFile>>,
    limit: usize,
    vdso: Option<Arc<HeldFile>>,
}

impl HeldFiles {
    pub fn new() -> Self {
        // Each takes two descriptors, and half of all are left for other uses.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 16) / 4;
        Self {
            files: HashMap::default(),
            recorded: HashMap::default(),
            limit: limit as usize,
            vdso: own_vdso().map(Arc::new),
        }
    }

    pub fn hold(&mut self, region: &Region) {
        region.held.get_or_init(|| self.find(region));
    }

    fn find(&mut self, region: &Region) -> Option<Arc<HeldFile>> {
        let Mapping { device, inode, ref path, ref range, .. } = region.mapping;
        if !region.recorded_build_id().is_empty() {
            let held = self.recorded.entry(region.recorded_build_id().into()).or_default();
            let found = held.upgrade().or_else(|| region.open().map(Arc::new))?;
            *held = Arc::downgrade(&found);
            return Some(found);
        }
        if inode == 0 {
            // A 32-bit process has another one.
            let is_live = matches!(region.origin, Origin::Live { .. });
            let is_vdso = is_live && path.as_os_str() == VDSO && range.start > u32::MAX.into();
            return self.vdso.clone().filter(|_| is_vdso);
        }
        let held = self.files.get(&(device, inode)).and_then(Weak::upgrade);
        if let Some(held) = held.filter(|it| Version::of(&it.file) == Some(it.version)) {
            return Some(held);
        }
        if self.files.len() >= self.limit {
            self.files.retain(|_, file| file.strong_count() > 0);
        }
        let held = Arc::new((self.files.len() < self.limit).then(|| region.open())??);
        self.files.insert((device, inode), Arc::downgrade(&held));
        Some(held)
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

/// What is left of a region after later ones were mapped over it.
#[derive(Clone)]
struct Piece {
    start: u64,
    end: u64,
    region: Arc<Region>,
}

/// Never changed once it is shared, so that a fork copies nothing and its `id` can key a cache.
#[derive(Clone, Default)]
pub struct Layout {
    pub id: u64,
    pieces: Vec<Piece>,
}

impl Layout {
    pub(super) fn len(&self) -> usize {
        self.pieces.len()
    }

    pub fn region_at(&self, address: u64) -> Option<&Region> {
        let piece = self.pieces.get(self.pieces.partition_point(|it| it.end <= address))?;
        (piece.start <= address).then_some(&*piece.region)
    }

    /// Whether mapping this would change any name. Most of what a JIT compiler maps does not.
    pub fn is_changed_by(&self, region: &Region) -> bool {
        region.has_name() || !self.overlap(region).is_empty()
    }

    pub fn map(&mut self, region: Region) {
        let overlap = self.overlap(&region);
        let std::ops::Range { start, end } = region.mapping.range;
        let covered = &self.pieces[overlap.clone()];
        let before = covered.first().map(|it| Piece { end: start, ..it.clone() });
        let after = covered.last().map(|it| Piece { start: end, ..it.clone() });
        let new = region.has_name().then(|| Piece { start, end, region: region.into() });
        let room = MAX_REGIONS - (self.pieces.len() - covered.len());
        let pieces = [before, new, after].into_iter().flatten().filter(|it| it.start < it.end);
        self.pieces.splice(overlap, pieces.take(room));
    }

    fn overlap(&self, region: &Region) -> std::ops::Range<usize> {
        let range = &region.mapping.range;
        let first = self.pieces.partition_point(|it| it.end <= range.start);
        first..self.pieces.partition_point(|it| it.start < range.end).max(first)
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;

    pub fn mapping(start: u64, end: u64, inode: u64) -> Mapping {
        let path = Default::default();
        Mapping { range: start..end, offset: 0, executable: true, device: 0, inode, path }
    }

    proptest! {
        #[test]
        fn an_address_belongs_to_the_last_region_mapped_over_it(
            maps in prop::collection::vec((0..40u64, 1..20u64, 0..4u64), 0..12),
        ) {
            let (mut layout, mut expected) = (Layout::default(), [0; 60]);
            for (start, len, inode) in maps {
                let region = Region::new(mapping(start, start + len, inode), Origin::Live { tid: 0, at: None });
                if layout.is_changed_by(&region) {
                    layout.map(region);
                }
                expected[start as usize..][..len as usize].fill(inode);
            }
            let inode_at = |at| layout.region_at(at).map_or(0, |it| it.mapping.inode);
            prop_assert_eq!((0..60).map(inode_at).collect::<Vec<_>>(), expected);
        }
    }
}
