//! Sets up rate limits and aggregation, and reads a running capture's counts.

pub mod open_spans;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use aya_obj::Map;
use tripline_common::budget;
use tripline_common::budget::{MAX_STEPS, Rate, Series, action};
use tripline_stream::loss::EventCounts;
use zerocopy::{FromBytes, IntoBytes};

use super::loader::shared::Shared;
use super::{Capture, Error, loss};
use crate::host::cpus;
use crate::plan::aggregation::{Aggregation, Budget, Cell};
use crate::sys::bpf;
use crate::sys::bpf::HashTable;

fn has_spans(aggregation: &Aggregation) -> bool {
    aggregation.steps.values().flatten().any(|step| step.action == action::START)
}

pub fn settings(budget: &Budget) -> budget::Settings {
    let none = Aggregation::default();
    let aggregation = budget.aggregation.as_ref().unwrap_or(&none);
    budget::Settings {
        rate: Rate::per_second(budget.rate_limit.unwrap_or(0)),
        sheds: (budget.rate_limit > Some(0) && !budget.is_limited_by_agent).into(),
        min_duration: aggregation.min_duration,
        held_len: aggregation.held_len as u32,
        unrecorded: aggregation.alone.into(),
        defers: aggregation.defers.into(),
        steps: aggregation.steps.values().map(Vec::len).max().unwrap_or(0) as u32,
        spans: has_spans(aggregation).into(),
        label_words: aggregation.labels_len as u32 / 8,
        key_words: aggregation.key_len as u32 / 8,
    }
}

/// Gives a map the size that the budget needs, if it is one of the budget's.
pub fn shape(name: &str, map: &mut Map, budget: &Budget, events: u32) {
    let Map::Legacy(map) = map else { return };
    let map = &mut map.def;
    match (name, &budget.aggregation) {
        ("ALLOWANCES", _) => map.max_entries = events,
        ("STEPS", Some(it)) if !it.steps.is_empty() => map.max_entries = events * MAX_STEPS,
        ("COUNTS" | "HISTOGRAMS", Some(it)) => {
            let series = if name == "COUNTS" { &it.counts } else { &it.histograms }.len() as u32;
            let labelled = if it.labels_len == 0 { series } else { it.max_series };
            map.max_entries = if series == 0 { 0 } else { series + labelled };
            map.key_size += it.labels_len as u32;
        }
        ("STARTS", Some(it)) => {
            map.max_entries = if has_spans(it) { it.open_spans() } else { 0 };
            map.key_size += it.key_len as u32;
            map.value_size += (it.labels_len + it.held_len) as u32;
        }
        _ => {}
    }
}

/// Reads a capture's counts from any thread, while it runs and after.
pub struct Meter {
    shared: Arc<Shared>,
    tables: Vec<HashTable>,
}

impl Capture {
    /// Tells the programs each event's steps. It comes between attaching and starting.
    pub fn aggregate(&mut self, aggregation: Option<&Aggregation>) -> Result<Meter, Error> {
        let mut meter = Meter { shared: self.shared.clone(), tables: Vec::new() };
        let Some(aggregation) = aggregation else { return Ok(meter) };
        self.aggregation.clone_from(aggregation);
        for (number, event) in (0..).zip(&self.events) {
            let steps = aggregation.steps.get(&event.ty.name).into_iter().flatten();
            for (index, step) in (number * MAX_STEPS..).zip(steps) {
                bpf::set_element(self.object.map("STEPS").as_fd(), index, step.as_bytes())?;
            }
        }
        for (name, numbers) in
            [("COUNTS", &aggregation.counts), ("HISTOGRAMS", &aggregation.histograms)]
        {
            let table = HashTable::new(self.object.map(name), cpus::possible()?.len())?;
            for &number in numbers {
                table.insert(Series { number, overflow: 1 }.as_bytes(), &[])?;
            }
            meter.tables.extend((!numbers.is_empty()).then_some(table));
        }
        Ok(meter)
    }
}

impl Meter {
    /// The kernel's side of one event's books: all but `emitted` and `skipped`.
    pub fn counts(&self, event: u16) -> EventCounts {
        loss::counts(&self.shared, event)
    }

    /// The hits that passed the event's filter.
    pub fn matched(&self, event: u16) -> u64 {
        loss::matched(&self.shared, event)
    }

    pub fn cells(&self) -> io::Result<Vec<Cell>> {
        let mut cells = Vec::new();
        for table in &self.tables {
            table.for_each_sum(|key, words| {
                if let Ok((Series { number, overflow }, labels)) = Series::read_from_prefix(key) {
                    let labels = (overflow == 0).then(|| labels.to_vec());
                    cells.push(Cell { series: number, labels, words });
                }
            })?;
        }
        Ok(cells)
    }
}
