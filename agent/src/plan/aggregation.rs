//! The plan of in-kernel aggregation: the series and spans that the programs keep in maps.

use std::collections::HashMap;

use tripline_common::aggregation::AggregationStep;

#[derive(Clone, Default)]
pub struct Aggregation {
    /// Each event's steps, by name, since the kernel may refuse some events and so renumber the rest.
    pub steps: HashMap<String, Vec<AggregationStep>>,
    /// The numbers of the series that are counts, and of those that are histograms.
    pub counts: Vec<u32>,
    pub histograms: Vec<u32>,
    /// The lengths of a set of labels and of a span's key, each a multiple of 8 bytes.
    pub labels_len: usize,
    pub key_len: usize,
    /// How many sets of labels the counts may have, and how many the histograms.
    pub max_series: u32,
    /// The names of the spans that have steps, and how many may be open if not the usual number.
    pub spans: Vec<String>,
    pub max_open: u32,
    /// The longest start that is held until its span has lasted `min_duration`, or zero.
    pub held_len: usize,
    pub min_duration: u64,
    /// No hit is recorded, unless it is deferred.
    pub alone: bool,
    /// A hit whose string cannot be read yet is left for the agent to aggregate.
    pub defers: bool,
}

impl Aggregation {
    /// Returns how many spans the kernel has room for.
    pub fn open_spans(&self) -> u32 {
        const USUAL: u32 = 16 << 10;
        const MOST_HELD_BYTES: usize = 16 << 20;
        self.max_open.max(USUAL).min((MOST_HELD_BYTES / self.held_len.max(1)) as u32)
    }
}

/// One series under one set of labels, as the kernel has it.
pub struct Cell {
    pub series: u32,
    /// This is `None` for the hits that found no room.
    pub labels: Option<Vec<u8>>,
    /// A count, or a histogram's sum and then its buckets.
    pub words: Vec<u64>,
}
