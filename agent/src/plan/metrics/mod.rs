//! A capture's counts and histograms. The kernel makes them, and the agent adds the hits that the
//! kernel cannot decide.

mod pairing;
mod pieces;
mod steps;

use tripline_common::aggregation::{MAX_DIGESTED_LEN, MAX_STEPS, TEXT_LEN, digest};
use tripline_common::filter::kind::SECTION_TEXT;
use tripline_stream::decode::{Key, Value, escape, plain};
use tripline_stream::model::catalog::{Catalog, EventType, Field, Place, Type};
use tripline_stream::model::task_field::TaskField;
use tripline_stream::spans;
use tripline_stream::spans::{Pairing, Rule};

pub use self::pairing::follow;
use super::event::PlannedEvent;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{option}` names {name}, which no event has as a {what}; all have {task}", task = TaskField::NAMES)]
    NoField { option: &'static str, name: String, what: &'static str },
    #[error("--span {0} is one too many: an event can start or end at most {MAX_STEPS} spans")]
    TooManySteps(String),
    #[error(transparent)]
    Span(#[from] spans::Error),
}

/// The metrics that a capture's configuration asks for.
#[derive(Clone, Debug, Default)]
pub struct MetricsRequest {
    pub by: Vec<String>,
    pub hist: Vec<String>,
    pub spans: Vec<spans::Spec>,
    pub max_series: u32,
    /// Whether the metrics are all that needs the stream.
    pub alone: bool,
}

pub enum SeriesKind {
    Count { event: usize },
    Field { event: usize, name: String, key: Key },
    Span(Rule),
}

pub struct SeriesLabel {
    /// Its position in `by`.
    pub column: usize,
    pub key: Key,
    /// Whether it is a field of a span's end. A field of the start is preferred.
    pub at_end: bool,
}

pub struct Series {
    /// The name of its event or its span.
    pub name: String,
    pub kind: SeriesKind,
    pub labels: Vec<SeriesLabel>,
    /// Whether its event's filter or one of its labels needs a system call's string, which a
    /// program cannot read until the call has faulted it in.
    awaits_strings: bool,
}

/// One series under one set of labels.
#[derive(Clone)]
pub struct SeriesRow {
    pub series: usize,
    /// The labels are `None` for hits that found no room, or were lost before their labels were
    /// read.
    pub labels: Option<Vec<String>>,
    /// A count, or a histogram's sum and then its buckets.
    pub words: Vec<u64>,
}

pub struct MetricsPlan {
    pub wanted: MetricsRequest,
    pub series: Vec<Series>,
    /// Whether the agent keeps only the calls on some paths, so that the kernel cannot count them.
    pub by_path: bool,
}

impl MetricsPlan {
    pub fn new(
        wanted: &MetricsRequest,
        events: &[PlannedEvent],
        by_path: bool,
    ) -> Result<Self, Error> {
        let types = events.iter().map(|event| event.ty.clone()).collect();
        let catalog = Catalog { events: types, ..Catalog::default() };
        let rules = Pairing::new(&wanted.spans, spans::Options::default(), &catalog)?.into_rules();
        let labels = |start: &EventType, end: &EventType| {
            let label = |(column, name): (usize, &String)| {
                let (key, at_end) = [(start, false), (end, true)]
                    .into_iter()
                    .find_map(|(event, at_end)| Some((Key::named(name, event)?, at_end)))?;
                Some(SeriesLabel { column, key, at_end })
            };
            wanted.by.iter().enumerate().filter_map(label).collect()
        };

        let new_series = |name: &String, kind, labels: Vec<SeriesLabel>, event: &PlannedEvent| {
            let mut tests = event.filter.iter().flat_map(|filter| &filter.tests);
            let awaits_strings = event.has_string_arguments()
                && (tests.any(|test| test.kind == SECTION_TEXT)
                    || labels.iter().any(|label| label.string_argument().is_some()));
            Series { name: name.clone(), kind, labels, awaits_strings }
        };

        let mut series = Vec::new();
        for (event, ty) in catalog.events.iter().enumerate() {
            let mut add =
                |kind, labels| series.push(new_series(&ty.name, kind, labels, &events[event]));
            let is_paired = rules
                .iter()
                .any(|rule| [rule.start.event, rule.end.event].contains(&(event as u16)));
            add(SeriesKind::Count { event }, if is_paired { Vec::new() } else { labels(ty, ty) });
            for name in &wanted.hist {
                if let Some(key) = Key::named(name, ty).filter(is_integer) {
                    add(SeriesKind::Field { event, name: name.clone(), key }, labels(ty, ty));
                }
            }
        }
        for rule in rules {
            let [start, end] = [&rule.start, &rule.end].map(|side| usize::from(side.event));
            let labels = labels(&catalog.events[start], &catalog.events[end]);
            series.push(new_series(
                &rule.name.clone(),
                SeriesKind::Span(rule),
                labels,
                &events[start],
            ));
        }

        let lacking = |name: &&String, fits: fn(&Key) -> bool| {
            !catalog
                .events
                .iter()
                .any(|event| Key::named(name, event).is_some_and(|key| fits(&key)))
        };
        // Every series is told apart by its event already.
        if let Some(name) =
            wanted.by.iter().find(|name| *name != "event" && lacking(name, |_| true))
        {
            return Err(Error::NoField { option: "by", name: name.clone(), what: "field" });
        }
        if let Some(name) = wanted.hist.iter().find(|name| lacking(name, is_integer)) {
            return Err(Error::NoField {
                option: "hist",
                name: name.clone(),
                what: "whole number",
            });
        }
        Ok(Self { wanted: wanted.clone(), series, by_path })
    }

    pub fn awaits_strings(&self) -> bool {
        self.series.iter().any(|series| series.awaits_strings)
    }
}

impl SeriesLabel {
    /// The index of the section that has its value.
    fn string_argument(&self) -> Option<u16> {
        match self.key {
            Key::Field(_, Field { place: Place::Text { index }, .. }) => Some(index),
            _ => None,
        }
    }
}

fn is_integer(key: &Key) -> bool {
    key.is_number() && !matches!(key, Key::Field(_, field) if field.ty == Type::Float)
}

impl Series {
    /// Whether its histogram's sum is signed.
    pub fn is_signed(&self) -> bool {
        matches!(&self.kind, SeriesKind::Field { key, .. } if pieces::is_signed(key))
    }

    pub fn is_count(&self) -> bool {
        matches!(self.kind, SeriesKind::Count { .. })
    }
}

/// The name of a value of an enum.
pub fn variant_name(key: &Key, value: i64) -> Option<Value<'_>> {
    let Key::Field(_, Field { ty: Type::Enum { variants, .. }, .. }) = key else { return None };
    let (_, name) = variants.iter().find(|(number, _)| *number == value)?;
    Some(Value::Text { bytes: name.as_bytes(), cut: false })
}

pub fn label_text(value: Value) -> String {
    let Value::Text { bytes, .. } = value else {
        let mut text = Vec::new();
        plain::put(&mut text, value);
        return String::from_utf8_lossy(&text).into_owned();
    };
    let (kept, rest) = bytes.split_at(bytes.len().min(TEXT_LEN - 1));
    cut_label(kept, rest.iter().take(MAX_DIGESTED_LEN).fold(0, |state, &byte| digest(state, byte)))
}

/// Writes a label that may have been cut short. `digest` is that of the part cut off, or zero.
fn cut_label(kept: &[u8], digest: u32) -> String {
    let ending = if digest == 0 { String::new() } else { format!("...{digest:08x}") };
    escape::to_text(kept) + &ending
}
