//! How many occurrences a record stands for, and which records' weights may be added up.

use crate::decode::{Integer, escape};
use crate::model::catalog::{Catalog, EventKind, EventType};
use crate::model::record::Record;
use crate::perf_format::PERIOD_SECTION;

/// What a weight counts. Only weights of one unit have a sum or a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WeightUnit {
    /// Hits of tracepoints, probes and watchpoints.
    Hits,
    /// Whatever the sampled event with this number counts: cycles, faults, nanoseconds.
    Sampled(u16),
}

pub struct Weights {
    /// For each event, its `period` field if it is sampled.
    periods: Vec<Option<Integer>>,
}

impl Weights {
    pub fn new(catalog: &Catalog) -> Self {
        let period = |event: &EventType| {
            let field = event.fields.iter().find(|field| field.name == "period");
            field.filter(|_| event.kind == EventKind::Sampled).and_then(Integer::of)
        };
        Self { periods: catalog.events.iter().map(period).collect() }
    }

    #[inline]
    pub fn unit(&self, event: u16) -> WeightUnit {
        match self.periods.get(usize::from(event)) {
            Some(Some(_)) => WeightUnit::Sampled(event),
            _ => WeightUnit::Hits,
        }
    }

    #[inline]
    pub fn of(&self, record: &Record) -> u64 {
        let period = match self.periods.get(usize::from(record.header.event)) {
            Some(Some(field)) => field.bits(record.payload()),
            _ => (record.section(PERIOD_SECTION, 0))
                .and_then(|section| Some(u64::from_le_bytes(*section.data.first_chunk()?))),
        };
        period.unwrap_or(1)
    }
}

impl WeightUnit {
    /// The name of its sampled event, escaped for a terminal.
    pub fn name(self, catalog: &Catalog) -> Option<String> {
        let Self::Sampled(event) = self else { return None };
        Some(escape::to_text(catalog.events[usize::from(event)].name.as_bytes()))
    }

    /// The kernel's two clock events count nanoseconds.
    pub fn is_time(self, catalog: &Catalog) -> bool {
        let name = self.name(catalog).unwrap_or_default();
        matches!(name.split([':', '/', '#']).next(), Some("cpu-clock" | "task-clock"))
    }
}
