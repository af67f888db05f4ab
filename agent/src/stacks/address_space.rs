//! A process's address space: the code that it has mapped at one moment.

use std::sync::{Arc, OnceLock};

use tripline_stream::model::mapping::Mapping;

use super::files::{Backing, HeldFile, HeldFiles, MappingOrigin};

/// Code mapped beyond this many regions gets no names.
const MAX_REGIONS: usize = 4096;

/// One mapping of code, with the file behind it.
pub struct Region {
    pub mapping: Mapping,
    pub(super) origin: MappingOrigin,
    backing: OnceLock<Backing>,
}

impl Region {
    pub fn new(mapping: Mapping, origin: MappingOrigin) -> Self {
        Self { mapping, origin, backing: OnceLock::new() }
    }

    /// Whether it is a file or something that the kernel names, rather than anonymous memory.
    pub fn has_name(&self) -> bool {
        self.mapping.inode != 0
            || !self.origin.build_id().is_empty()
            || self.mapping.path.as_os_str().as_encoded_bytes().starts_with(b"[")
    }

    /// Opens its file now, while that can still be reached.
    pub(super) fn hold(&self, files: &mut HeldFiles) {
        self.backing.get_or_init(|| files.hold(&self.mapping, &self.origin));
    }

    /// The file that has been held since it was mapped, or else whatever can still be reached.
    pub(super) fn file(&self) -> Backing {
        match self.backing.get().cloned() {
            Some(Backing::Unopened) | None => HeldFile::open(&self.mapping, &self.origin)
                .map_or_else(Backing::Lost, |file| Backing::Local(file.into())),
            Some(backing) => backing,
        }
    }
}

/// What is left of a region after later ones were mapped over it.
#[derive(Clone)]
struct RegionPart {
    start: u64,
    end: u64,
    region: Arc<Region>,
}

/// An address space never changes once it is shared, so a fork copies nothing and its `id` can key
/// a cache.
#[derive(Clone, Default)]
pub struct AddressSpace {
    pub id: u64,
    parts: Vec<RegionPart>,
    /// Whether a region has been left out for lack of room.
    pub(super) is_cut: bool,
}

impl AddressSpace {
    pub(super) fn len(&self) -> usize {
        self.parts.len()
    }

    pub fn region_at(&self, address: u64) -> Option<&Region> {
        let part = self.parts.get(self.parts.partition_point(|part| part.end <= address))?;
        (part.start <= address).then_some(&*part.region)
    }

    /// Whether mapping this would change any name. Most of what a JIT compiler maps does not.
    pub fn is_changed_by(&self, region: &Region) -> bool {
        region.has_name() || !self.overlap(region).is_empty()
    }

    /// Maps a region over whatever is there, as `MAP_FIXED` does.
    pub fn map(&mut self, region: Region) {
        let overlap = self.overlap(&region);
        let std::ops::Range { start, end } = region.mapping.range;
        let covered = &self.parts[overlap.clone()];
        let before = covered.first().map(|part| RegionPart { end: start, ..part.clone() });
        let after = covered.last().map(|part| RegionPart { start: end, ..part.clone() });
        let new = region.has_name().then(|| RegionPart { start, end, region: region.into() });
        let room = MAX_REGIONS - (self.parts.len() - covered.len());
        let parts = [before, new, after].into_iter().flatten().filter(|part| part.start < part.end);
        self.is_cut |= parts.clone().count() > room;
        self.parts.splice(overlap, parts.take(room));
    }

    /// The indexes of the parts that a region would cover, wholly or partly.
    fn overlap(&self, region: &Region) -> std::ops::Range<usize> {
        let range = &region.mapping.range;
        let first = self.parts.partition_point(|part| part.end <= range.start);
        first..self.parts.partition_point(|part| part.start < range.end).max(first)
    }
}

#[cfg(test)]
pub mod tests {
    use std::time::SystemTime;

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
            let (mut space, mut expected) = (AddressSpace::default(), [0; 60]);
            for (start, len, inode) in maps {
                let region = Region::new(mapping(start, start + len, inode), MappingOrigin::Live { tid: 0, at: SystemTime::UNIX_EPOCH });
                if space.is_changed_by(&region) {
                    space.map(region);
                }
                expected[start as usize..][..len as usize].fill(inode);
            }
            let inode_at = |at| space.region_at(at).map_or(0, |region| region.mapping.inode);
            prop_assert_eq!((0..60).map(inode_at).collect::<Vec<_>>(), expected);
        }
    }
}
