//! Counts, and distributions, for each value of a key.

use foldhash::HashMap;

use super::distribution::{Distribution, FINEST};

/// Of keys and labels. Past it, new keys share one row.
const MEMORY: usize = 16 << 20;
/// Of all a table's distributions. Past it, they lose precision.
const MAX_BUCKETS: usize = 200_000;

#[derive(Default)]
pub struct Group {
    pub labels: Vec<String>,
    pub count: u64,
    pub values: Distribution,
}

pub struct Groups {
    positions: HashMap<Box<[u8]>, usize>,
    /// The first is for what did not fit.
    groups: Vec<Group>,
    used: usize,
    buckets: usize,
    /// The leading bits that values keep.
    pub precision: u32,
}

impl Default for Groups {
    fn default() -> Self {
        let groups =
            vec![Group { labels: vec!["(too many to tell apart)".into()], ..Group::default() }];
        Self { positions: HashMap::default(), groups, used: 0, buckets: 0, precision: FINEST }
    }
}

impl Groups {
    /// `labels` is asked once for each key.
    #[inline]
    pub fn add(&mut self, key: &[u8], value: Option<i128>, labels: impl FnOnce() -> Vec<String>) {
        let position = match self.positions.get(key) {
            Some(&position) => position,
            None if self.used > MEMORY => 0,
            None => self.insert(key, labels()),
        };
        let group = &mut self.groups[position];
        group.count += 1;
        if let Some(value) = value {
            self.buckets += group.values.add(value, self.precision);
            if self.buckets > MAX_BUCKETS && self.precision > 1 {
                self.precision -= 1;
                self.buckets =
                    self.groups.iter_mut().map(|it| it.values.coarsen(self.precision)).sum();
            }
        }
    }

    #[cold]
    fn insert(&mut self, key: &[u8], labels: Vec<String>) -> usize {
        let text: usize = labels.iter().map(|it| size_of::<String>() + it.len()).sum();
        self.used += size_of::<Group>() + key.len() + text;
        self.positions.insert(key.into(), self.groups.len());
        self.groups.push(Group { labels, ..Group::default() });
        self.groups.len() - 1
    }

    /// The largest first by `weight`; ties stay in the order of their first appearance.
    pub fn ranked<W: Ord>(&self, weight: impl Fn(&Group) -> W) -> Vec<&Group> {
        let mut ranked: Vec<_> = self.groups.iter().filter(|it| it.count > 0).collect();
        ranked.sort_by_key(|it| std::cmp::Reverse(weight(it)));
        ranked
    }
}
