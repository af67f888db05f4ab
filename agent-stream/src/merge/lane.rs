//! A lane: runs of one CPU that continue each other in time.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use tripline_common::record::{HEADER_LEN, Header};
use zerocopy::FromBytes;

/// Time, then CPU, then the run's arrival, packed so that comparing is branch-free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SortKey(u128);

const RUN_BITS: u32 = 48;

impl SortKey {
    pub fn last_at(ts: u64) -> Self {
        Self::new(ts, u64::MAX)
    }

    fn new(ts: u64, tie_break: u64) -> Self {
        Self(u128::from(ts) << 64 | u128::from(tie_break))
    }

    pub fn ts(self) -> u64 {
        (self.0 >> 64) as u64
    }
}

pub struct SortedRun {
    pub bytes: Bytes,
    pub number: u64,
}

/// Describes consecutive records whose times never decrease.
pub struct SortedPrefix {
    pub len: usize,
    pub events: usize,
    pub first: u64,
    pub last: u64,
}

#[inline]
pub fn time_and_size(records: &[u8]) -> Option<(u64, usize)> {
    let (header, _) = Header::read_from_prefix(records).ok()?;
    let size = usize::from(header.size);
    (HEADER_LEN..=records.len()).contains(&size).then_some((header.ts, size))
}

/// The first record, and those after it for as long as `extends(so_far, ts, size)`.
#[inline]
fn prefix(
    records: &[u8],
    extends: impl Fn(&SortedPrefix, u64, usize) -> bool,
) -> Option<SortedPrefix> {
    let (first, len) = time_and_size(records)?;
    let mut sorted = SortedPrefix { len, events: 1, first, last: first };
    while let Some((ts, size)) = time_and_size(&records[sorted.len..])
        && extends(&sorted, ts, size)
    {
        sorted =
            SortedPrefix { len: sorted.len + size, events: sorted.events + 1, first, last: ts };
    }
    Some(sorted)
}

pub fn sorted_prefix(records: &[u8], max_len: usize) -> Option<SortedPrefix> {
    prefix(records, |so_far, ts, size| so_far.last <= ts && so_far.len + size <= max_len)
}

pub struct Lane {
    cpu: u32,
    /// The rest of the first run, which is empty only when the whole lane is.
    front: Bytes,
    tie_break: u64,
    waiting: VecDeque<SortedRun>,
    newest: u64,
}

impl Lane {
    pub fn new(cpu: u32) -> Self {
        Self { cpu, front: Bytes::new(), tie_break: 0, waiting: VecDeque::new(), newest: 0 }
    }

    pub fn accepts(&self, first: u64) -> bool {
        self.front.is_empty() || self.newest <= first
    }

    /// Returns the lane's head if it had none before.
    pub fn push(&mut self, run: SortedRun, last: u64) -> Option<SortKey> {
        self.newest = last;
        self.waiting.push_back(run);
        if self.front.is_empty() { self.advance(0) } else { None }
    }

    /// The head, and the records after it in its run that do not pass `bound`.
    #[inline]
    pub fn peek_up_to(&self, bound: SortKey) -> (&[u8], SortedPrefix) {
        let sorted = prefix(&self.front, |_, ts, _| SortKey::new(ts, self.tie_break) <= bound)
            .expect("a lane in the heap has a record");
        (&self.front[..sorted.len], sorted)
    }

    /// Drops `len` bytes, and returns the new head.
    #[inline]
    pub fn advance(&mut self, len: usize) -> Option<SortKey> {
        self.front.advance(len);
        if self.front.is_empty() {
            // An empty view would still keep its chunk from being reused.
            self.front = Bytes::new();
            let run = self.waiting.pop_front()?;
            self.front = run.bytes;
            self.tie_break = u64::from(self.cpu) << RUN_BITS | run.number & ((1 << RUN_BITS) - 1);
        }
        time_and_size(&self.front).map(|(ts, _)| SortKey::new(ts, self.tie_break))
    }
}
