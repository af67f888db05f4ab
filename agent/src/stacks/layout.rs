//! The code that a process has mapped at one moment.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use tripline_stream::model::mapping::Mapping;

use super::files::{Held, HeldFile};

/// Code mapped beyond this many regions gets no names.
const MAX_REGIONS: usize = 4096;

/// How a mapping is known, which decides how its file is found.
#[derive(Debug, PartialEq)]
pub enum Origin {
    /// A thread of this host has it. `at` is when it was mapped, or first seen.
    Live { tid: u32, at: SystemTime },
    /// Another tool recorded it. Without a build id, the file must be the same inode still.
    Recorded { build_id: Vec<u8> },
}

pub struct Region {
    pub mapping: Mapping,
    pub(super) origin: Origin,
    pub(super) held: OnceLock<Held>,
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
    pub(super) fn file(&self) -> Held {
        match self.held.get().cloned() {
            Some(Held::Unopened) | None => {
                HeldFile::open(self).map_or_else(Held::Lost, |it| Held::Local(it.into()))
            }
            Some(held) => held,
        }
    }

    pub fn recorded_build_id(&self) -> &[u8] {
        match &self.origin {
            Origin::Recorded { build_id } => build_id,
            Origin::Live { .. } => &[],
        }
    }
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
    /// A region has been left out for lack of room.
    pub(super) is_cut: bool,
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
        self.is_cut |= pieces.clone().count() > room;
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
                let region = Region::new(mapping(start, start + len, inode), Origin::Live { tid: 0, at: SystemTime::UNIX_EPOCH });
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
