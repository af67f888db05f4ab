//! Counts, and distributions, for each value of a key, in bounded memory.
//!
//! This is lossy counting. When a table is full, its lightest keys are merged into one row. A key
//! that appears later may have been among them, so it starts with a `slack`: the most that it could
//! have weighed. Keys are judged by weight plus slack, so one that is heavy stays however late it
//! appears, and no row is ever short by more than [`Groups::error`].

use foldhash::HashMap;

use super::distribution::{Distribution, FINEST};
use super::number::Quantity;

/// The most bytes that a table's keys and labels may take.
pub const MEMORY: usize = 16 << 20;
/// A table's distributions may have one bucket for this many bytes before they lose precision.
const BYTES_PER_BUCKET: usize = 80;

/// The two ways in which a row can be large.
#[derive(Clone, Copy, Debug, Default)]
pub struct Size {
    pub count: u64,
    /// The sum of its values without their signs.
    pub magnitude: f64,
}

#[derive(Default)]
pub struct Group {
    pub labels: Vec<String>,
    pub size: Size,
    /// The records that were added, whatever they weighed.
    pub samples: u64,
    pub values: Distribution,
    slack: Size,
    bytes: usize,
}

impl Group {
    fn most(&self) -> Size {
        let count = self.size.count.saturating_add(self.slack.count);
        Size { count, magnitude: self.size.magnitude + self.slack.magnitude }
    }

    #[inline]
    fn grow(&mut self, by: Size, samples: u64) {
        self.size.count = self.size.count.saturating_add(by.count);
        self.size.magnitude += by.magnitude;
        self.samples += samples;
    }
}

pub struct Groups {
    memory: usize,
    positions: HashMap<Box<[u8]>, usize>,
    groups: Vec<Group>,
    /// The sum of the keys that were evicted.
    other: Group,
    used: usize,
    buckets: usize,
    /// The leading bits that values keep.
    pub precision: u32,
    /// The most that any key, shown or not, has in `other`.
    pub error: Size,
}

impl Groups {
    pub fn new(memory: usize) -> Self {
        Self {
            memory,
            positions: HashMap::default(),
            groups: Vec::new(),
            other: Group { labels: vec!["(other)".into()], ..Group::default() },
            used: 0,
            buckets: 0,
            precision: FINEST,
            error: Size::default(),
        }
    }

    /// Counts the key, and its value, `weight` times. `labels` is asked when the key is new.
    #[inline]
    pub fn add(
        &mut self,
        key: &[u8],
        weight: u64,
        value: Option<Quantity>,
        labels: impl FnOnce() -> Vec<String>,
    ) {
        let position = match self.positions.get(key) {
            Some(&position) => position,
            None => self.insert(key, labels()),
        };
        let group = &mut self.groups[position];
        let value = value.filter(|_| weight > 0);
        let magnitude = value.map_or(0.0, |number| number.as_float().abs() * weight as f64);
        group.grow(Size { count: weight, magnitude }, 1);
        if let Some(value) = value {
            self.buckets -= group.values.buckets();
            group.values.add(value, weight, self.precision);
            self.buckets += group.values.buckets();
            if self.buckets > self.memory / BYTES_PER_BUCKET {
                self.shed_buckets();
            }
        }
    }

    #[cold]
    fn insert(&mut self, key: &[u8], labels: Vec<String>) -> usize {
        while self.used > self.memory {
            self.evict();
        }
        let text: usize = labels.iter().map(|label| size_of::<String>() + label.len()).sum();
        let bytes = size_of::<Group>() + key.len() + text;
        self.used += bytes;
        self.positions.insert(key.into(), self.groups.len());
        self.groups.push(Group { labels, slack: self.error, bytes, ..Group::default() });
        self.groups.len() - 1
    }

    #[cold]
    fn shed_buckets(&mut self) {
        if self.precision == 1 {
            return self.evict();
        }
        self.precision -= 1;
        let all = self.groups.iter_mut().chain([&mut self.other]);
        all.for_each(|group| group.values.coarsen(self.precision));
        self.buckets = self.groups.iter().map(|group| group.values.buckets()).sum();
    }

    /// Keeps the largest third by either measure.
    fn evict(&mut self) {
        let mut sizes = Vec::from_iter(self.groups.iter().map(Group::most));
        let rank = sizes.len() * 2 / 3;
        let count = sizes.select_nth_unstable_by_key(rank, |size| size.count).1.count;
        let by_magnitude = |a: &Size, b: &Size| a.magnitude.total_cmp(&b.magnitude);
        let magnitude = sizes.select_nth_unstable_by(rank, by_magnitude).1.magnitude;

        let stays =
            |group: &Group| group.most().count > count || group.most().magnitude > magnitude;
        let mut kept = 0..;
        let moved_to = self.groups.iter().map(|group| stays(group).then(|| kept.next()).flatten());
        let moved_to = Vec::from_iter(moved_to);
        self.positions.retain(|_, at| moved_to[*at].inspect(|to| *at = *to).is_some());
        for group in self.groups.extract_if(.., |group| !stays(group)) {
            self.error.count = self.error.count.max(group.most().count);
            self.error.magnitude = self.error.magnitude.max(group.most().magnitude);
            self.used -= group.bytes;
            self.buckets -= group.values.buckets();
            self.other.grow(group.size, group.samples);
            self.other.values.merge(group.values);
        }
    }

    /// The largest first, by magnitude and then by count, without those that were evicted. Ties
    /// stay in the order of their first appearance.
    pub fn ranked(&self) -> Vec<&Group> {
        let mut ranked = Vec::from_iter(&self.groups);
        ranked.sort_by(|Group { size: a, .. }, Group { size: b, .. }| {
            b.magnitude.total_cmp(&a.magnitude).then(b.count.cmp(&a.count))
        });
        ranked
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty() && self.other().is_none()
    }

    /// The row of the keys that were evicted, if any were.
    pub fn other(&self) -> Option<&Group> {
        (self.other.samples > 0).then_some(&self.other)
    }
}
