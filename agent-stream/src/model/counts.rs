//! Gaps, and the counts that end a stream. [`crate::loss`] keeps them, and exports these types.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
pub use tripline_common::loss::Cause;

/// An interval in which an event's hits are, or may be, missing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gap {
    pub from: u64,
    pub ts: u64,
    /// The CPU is `None` when it may be any.
    pub cpu: Option<u32>,
    pub event: u16,
    /// How many hits are missing, or `None` when nobody counted.
    pub count: Option<u64>,
    pub cause: Cause,
}

/// One event's account: `hits = filtered + emitted + the sum of lost`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EventCounts {
    pub hits: u64,
    pub filtered: u64,
    pub emitted: u64,
    pub lost: BTreeMap<Cause, u64>,
    pub skipped: Option<u64>,
}

impl EventCounts {
    pub fn total_lost(&self) -> u64 {
        self.lost.values().sum()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// How many records came after their time had passed, and so are out of order.
    pub late: u64,
    /// When the capture stopped, if that is known.
    pub ended: Option<u64>,
    /// How many gaps were marked, counted or not.
    #[serde(skip)]
    pub gaps: u64,
    /// Each event's counts, in the catalog's order.
    pub events: Vec<EventCounts>,
    /// The counts of each `--span`. Pairing follows recording, so these are never stored.
    #[serde(skip)]
    pub spans: Vec<(String, SpanCounts)>,
    /// For each event, the spans that the kernel followed and counted without sending them.
    #[serde(skip)]
    pub kernel_spans: Vec<SpanCounts>,
}

/// What became of the starts of one `--span`: each is in exactly one of these counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct SpanCounts {
    pub emitted: u64,
    /// Shorter than `--min`, or with an end that its filter rejected.
    pub filtered: u64,
    /// Hits were, or may have been, lost while it was open.
    pub discarded: u64,
    /// Given up to keep the open spans within their memory.
    pub evicted: u64,
    /// Followed by another start with its key, by its thread's exit, or by the end of the stream.
    pub unfinished: u64,
}

impl std::iter::Sum for SpanCounts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, part| Self {
            emitted: sum.emitted + part.emitted,
            filtered: sum.filtered + part.filtered,
            discarded: sum.discarded + part.discarded,
            evicted: sum.evicted + part.evicted,
            unfinished: sum.unfinished + part.unfinished,
        })
    }
}
