//! Each process's address spaces over time.
//!
//! Changes are applied as they happen, while their files can still be opened; hits arrive later,
//! and ask for the address space of their own moment.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::HashMap;
use tripline_common::record::Header;
use tripline_stream::model::mapping::Mapping;

use super::AddressSpaces;
use super::address_space::{AddressSpace, Region};
use super::files::{HeldFiles, MappingOrigin};

/// The most region parts that are kept in past address spaces. Beyond it the oldest go, and hits
/// that still needed them get addresses without names.
const MAX_PAST_WEIGHT: usize = 1 << 20;
/// An address space itself counts as this many parts.
const SPACE_WEIGHT: usize = 16;
/// A process's last hits come after the kernel reports its exit.
const EXIT_GRACE: u64 = 1_000_000_000;

#[derive(Debug, PartialEq)]
pub enum SpaceChange {
    Fork {
        parent: u32,
    },
    Exec,
    Map(Mapping, MappingOrigin),
    /// The main thread has exited.
    Exit,
}

pub enum SpaceLookup {
    Known(Arc<AddressSpace>),
    /// Nothing has changed since the time asked for, so `/proc` has the answer.
    Unread,
    Forgotten,
}

/// An address space, and the time when it began. It is `None` while a process is not followed.
type Epoch = (u64, Option<Arc<AddressSpace>>);

/// The time after which a process's earlier epochs are not needed.
struct Expiry {
    ts: u64,
    pid: u32,
    weight: usize,
    is_exit: bool,
}

pub struct History {
    processes: HashMap<u32, VecDeque<Epoch>>,
    changes: VecDeque<Expiry>,
    exits: VecDeque<Expiry>,
    past_weight: usize,
    /// Before this time, a process with no epoch may have had one that is gone.
    horizon: u64,
    files: HeldFiles,
    last_id: u64,
    follows_all: bool,
}

impl History {
    /// Unless it `follows_all`, it follows adopted processes and their descendants.
    pub fn new(follows_all: bool) -> Self {
        Self {
            processes: HashMap::default(),
            changes: VecDeque::new(),
            exits: VecDeque::new(),
            past_weight: 0,
            horizon: 0,
            files: HeldFiles::new(),
            last_id: 0,
            follows_all,
        }
    }

    pub fn at(&self, pid: u32, ts: u64) -> SpaceLookup {
        let Some(epochs) = self.processes.get(&pid) else {
            return if ts < self.horizon { SpaceLookup::Forgotten } else { SpaceLookup::Unread };
        };
        let after = epochs.partition_point(|&(since, _)| since <= ts);
        match after.checked_sub(1).map(|at| &epochs[at].1) {
            Some(Some(space)) => SpaceLookup::Known(space.clone()),
            Some(None) if after == epochs.len() => SpaceLookup::Unread,
            _ => SpaceLookup::Forgotten,
        }
    }

    /// Takes what `/proc` said of a process as its address space since its last change.
    pub fn adopt(&mut self, pid: u32, tid: u32, mappings: Vec<Mapping>) {
        let mut space = AddressSpace::default();
        for mapping in mappings.into_iter().filter(|mapping| mapping.executable) {
            let region = Region::new(mapping, MappingOrigin::Live { tid, at: SystemTime::now() });
            region.hold(&mut self.files);
            space.map(region);
        }
        let space = self.share(space);
        let epochs = self.processes.entry(pid).or_default();
        let since = epochs.pop_back().map_or(self.horizon, |(since, _)| since);
        epochs.push_back((since, Some(space)));
    }

    pub fn apply(&mut self, ts: u64, pid: u32, change: SpaceChange) {
        let space = match change {
            SpaceChange::Fork { parent } => self.current(parent),
            SpaceChange::Exec => (self.follows_all || self.current(pid).is_some())
                .then(|| self.share(AddressSpace::default())),
            SpaceChange::Map(mapping, origin) => {
                let region = Region::new(mapping, origin);
                match self.current(pid) {
                    Some(space) if space.is_changed_by(&region) => {
                        region.hold(&mut self.files);
                        let mut space = AddressSpace::clone(&space);
                        space.map(region);
                        Some(self.share(space))
                    }
                    None if region.has_name() => None,
                    _ => return,
                }
            }
            SpaceChange::Exit => {
                let weight = self.count_as_past(pid);
                self.exits.push_back(Expiry { ts, pid, weight, is_exit: true });
                return self.expire(0);
            }
        };
        self.begin_epoch(ts, pid, space);
    }

    /// Changes between these times were lost, so no address space can be trusted after the first.
    pub fn lose(&mut self, from: u64, to: u64) {
        self.horizon = to;
        for pid in Vec::from_iter(self.processes.keys().copied()) {
            self.begin_epoch(from, pid, None);
            self.begin_epoch(to, pid, None);
        }
    }

    /// Drops what no hit at or after `ts` can need, and the oldest of what is over the limit.
    pub fn expire(&mut self, ts: u64) {
        loop {
            let first =
                |queue: &VecDeque<Expiry>, grace| queue.front().map(|expiry| expiry.ts + grace);
            let (change, exit) = (first(&self.changes, 0), first(&self.exits, EXIT_GRACE));
            let Some(due) = change.into_iter().chain(exit).min() else { return };
            if due > ts && self.past_weight <= MAX_PAST_WEIGHT {
                return;
            }
            let queue = if change == Some(due) { &mut self.changes } else { &mut self.exits };
            if let Some(expiry) = queue.pop_front() {
                self.drop_epochs(&expiry);
            }
        }
    }

    fn drop_epochs(&mut self, expiry: &Expiry) {
        self.past_weight -= expiry.weight;
        let Some(epochs) = self.processes.get_mut(&expiry.pid) else { return };
        let begun = epochs.partition_point(|&(since, _)| since <= expiry.ts);
        epochs.drain(..if expiry.is_exit { begun } else { begun.saturating_sub(1) });
        if epochs.is_empty() {
            self.processes.remove(&expiry.pid);
            self.horizon = self.horizon.max(expiry.ts);
        }
    }

    fn begin_epoch(&mut self, ts: u64, pid: u32, space: Option<Arc<AddressSpace>>) {
        let weight = self.count_as_past(pid);
        let epochs = self.processes.entry(pid).or_default();
        let ts = epochs.back().map_or(ts, |&(since, _)| since.max(ts));
        epochs.push_back((ts, space));
        self.changes.push_back(Expiry { ts, pid, weight, is_exit: false });
        self.expire(0);
    }

    fn count_as_past(&mut self, pid: u32) -> usize {
        let weight = SPACE_WEIGHT + self.current(pid).map_or(0, |space| space.len());
        self.past_weight += weight;
        weight
    }

    fn current(&self, pid: u32) -> Option<Arc<AddressSpace>> {
        self.processes.get(&pid)?.back()?.1.clone()
    }

    fn share(&mut self, mut space: AddressSpace) -> Arc<AddressSpace> {
        self.last_id += 1;
        space.id = self.last_id;
        space.into()
    }
}

/// This serves a recorded stream, whose changes are given to [`History::apply`] ahead of its hits.
impl AddressSpaces for History {
    fn advance(&mut self, ts: u64) {
        self.expire(ts);
    }

    fn of(&mut self, hit: &Header) -> Option<Arc<AddressSpace>> {
        match self.at(hit.pid, hit.ts) {
            SpaceLookup::Known(space) => Some(space),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stacks::address_space::tests::mapping;

    /// A history in which process 1 has had inode 7 at address 0 from the start.
    fn history(changes: impl IntoIterator<Item = (u64, u32, SpaceChange)>) -> History {
        let mut history = History::new(false);
        history.adopt(1, 0, vec![mapping(0, 10, 7)]);
        for (ts, pid, change) in changes {
            history.apply(ts, pid, change);
        }
        history
    }

    fn map(inode: u64) -> SpaceChange {
        SpaceChange::Map(
            mapping(0, 10, inode),
            MappingOrigin::Live { tid: 0, at: SystemTime::now() },
        )
    }

    fn seen(history: &History, pid: u32, ts: u64) -> String {
        match history.at(pid, ts) {
            SpaceLookup::Known(space) => {
                space.region_at(0).map_or(0, |region| region.mapping.inode).to_string()
            }
            SpaceLookup::Unread => "unread".into(),
            SpaceLookup::Forgotten => "forgotten".into(),
        }
    }

    #[test]
    fn a_hit_sees_the_address_space_of_its_own_moment() {
        let mut history = history([
            (10, 2, SpaceChange::Fork { parent: 1 }),
            (20, 1, map(8)),
            (30, 2, SpaceChange::Exec),
            (40, 2, map(9)),
            (50, 2, SpaceChange::Exit),
            (60, 2, SpaceChange::Fork { parent: 1 }),
        ]);
        assert_eq!([25, 35, 55, 65].map(|ts| seen(&history, 2, ts)), ["7", "0", "9", "8"]);
        assert_eq!([15, 25].map(|ts| seen(&history, 1, ts)), ["7", "8"]);
        history.expire(u64::MAX);
        assert_eq!([55, 65].map(|ts| seen(&history, 2, ts)), ["forgotten", "8"]);
        assert_eq!(history.past_weight, 0);
    }

    #[test]
    fn proc_is_not_asked_about_a_time_before_a_change() {
        let mut history = history([(10, 3, SpaceChange::Exec)]);
        assert_eq!([5, 15].map(|ts| seen(&history, 3, ts)), ["forgotten", "unread"]);
        history.lose(20, 30);
        assert_eq!([15, 25, 35].map(|ts| seen(&history, 1, ts)), ["7", "forgotten", "unread"]);
        assert_eq!([25, 35].map(|ts| seen(&history, 4, ts)), ["forgotten", "unread"]);
    }

    #[test]
    fn a_fork_storm_with_no_hits_takes_bounded_memory() {
        let life = |pid: u32| {
            let ts = u64::from(pid) * 1000;
            [(ts, pid, SpaceChange::Fork { parent: 1 }), (ts + 1, pid, SpaceChange::Exit)]
        };
        let history = history((2..200_000).flat_map(life));
        assert!(history.processes.len() <= MAX_PAST_WEIGHT / SPACE_WEIGHT + 1);
        assert_eq!(seen(&history, 1, u64::MAX), "7");
    }
}
