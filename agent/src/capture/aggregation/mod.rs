//! Sets up in-kernel aggregation, and reads the series that it makes.

pub mod open_spans;

use std::io;
use std::sync::Arc;

use tripline_common::aggregation::{AggregationSettings, MAX_STEPS, SeriesKey, action};
use zerocopy::{FromBytes, IntoBytes};

use super::loader::object::MapSize;
use super::{Capture, Error, loss};
use crate::capture::shared::SharedMaps;
use crate::plan::aggregation::{Aggregation, Cell};
use crate::sys::bpf;
use crate::sys::bpf::RawMap;

fn has_spans(aggregation: &Aggregation) -> bool {
    aggregation.steps.values().flatten().any(|step| step.action == action::START)
}

pub fn settings(aggregation: &Aggregation) -> AggregationSettings {
    AggregationSettings {
        min_duration: aggregation.min_duration,
        held_len: aggregation.held_len as u32,
        unrecorded: aggregation.alone.into(),
        defers: aggregation.defers.into(),
        steps: aggregation.steps.values().map(Vec::len).max().unwrap_or(0) as u32,
        spans: has_spans(aggregation).into(),
        label_words: aggregation.labels_len as u32 / 8,
        key_words: aggregation.key_len as u32 / 8,
        reserved: 0,
    }
}

pub fn map_sizes(aggregation: &Aggregation, events: u32) -> [MapSize; 4] {
    let &Aggregation { labels_len, key_len, held_len, max_series, .. } = aggregation;
    let of_series = |name, numbers: &[u32]| {
        // Each series also has one entry for the labels that find no room.
        let series = numbers.len() as u32;
        let labelled = if labels_len == 0 || series == 0 { series } else { max_series };
        MapSize { extra_key_len: labels_len, ..MapSize::new(name, series + labelled) }
    };
    let steps = if aggregation.steps.is_empty() { 0 } else { events * MAX_STEPS };
    let spans = if has_spans(aggregation) { aggregation.open_spans() } else { 0 };
    [
        MapSize::new("STEPS", steps),
        of_series("COUNTS", &aggregation.counts),
        of_series("HISTOGRAMS", &aggregation.histograms),
        MapSize {
            name: "STARTS",
            entries: spans,
            extra_key_len: key_len,
            extra_value_len: labels_len + held_len,
        },
    ]
}

/// Reads a capture's series from any thread, while it runs and after.
pub struct KernelSeries {
    shared: Arc<SharedMaps>,
    tables: Vec<RawMap>,
}

impl Capture {
    /// Tells the programs each event's steps. It comes between attaching and starting.
    pub fn aggregate(&self) -> Result<KernelSeries, Error> {
        let mut series = KernelSeries { shared: self.shared.clone(), tables: Vec::new() };
        let aggregation = &self.aggregation;
        for (number, event) in (0..).zip(&self.events) {
            if let Some(steps) = aggregation.steps.get(&event.ty.name) {
                bpf::set_elements(self.object.map("STEPS"), number * MAX_STEPS, steps.as_bytes())?;
            }
        }
        for (name, numbers) in
            [("COUNTS", &aggregation.counts), ("HISTOGRAMS", &aggregation.histograms)]
        {
            let table = RawMap::new(self.object.map(name).try_clone_to_owned()?)?;
            for &number in numbers {
                table.insert(SeriesKey { number, overflow: 1 }.as_bytes(), &[])?;
            }
            series.tables.extend((!numbers.is_empty()).then_some(table));
        }
        Ok(series)
    }
}

impl KernelSeries {
    /// The hits that passed the event's filter.
    pub fn matched(&self, event: u16) -> u64 {
        loss::matched(&self.shared, event)
    }

    pub fn cells(&self) -> io::Result<Vec<Cell>> {
        let mut cells = Vec::new();
        for table in &self.tables {
            table.for_each_sum(|key, words| {
                if let Ok((SeriesKey { number, overflow }, labels)) =
                    SeriesKey::read_from_prefix(key)
                {
                    let labels = (overflow == 0).then(|| labels.to_vec());
                    cells.push(Cell { series: number, labels, words });
                }
            })?;
        }
        Ok(cells)
    }
}
