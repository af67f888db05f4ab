//! The catalog and the summary as a recording stores them.
//!
//! These mirror the model's types on purpose. A change to the model stops this file from
//! compiling, where a derive on the model itself would change the format unnoticed.

use std::collections::BTreeMap;
use std::mem::offset_of;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tripline_common::record::{GapPayload, flag, meta, section, state};

use crate::loss::counter::MAX_COUNT;
use crate::loss::{Cause, EventCounts, Summary};
use crate::model::catalog::{
    Catalog, EventKind, EventType, Field, Narrowing, Place, TRACEPOINT_PREFIX, Tracepoint, Type,
};

pub const MAX_EVENTS: usize = 8192;
/// No tracepoint's entry is as long.
const MAX_FIELD_LEN: u16 = 8192;

// Numbers that go into the file as they are. To change one, translate it in `encode` and `decode`.
const _: () = {
    assert!(TRACEPOINT_PREFIX == 8);
    assert!(flag::LATE == 1 && flag::UNDECIDED == 2 && flag::KERNEL_MODE == 4);
    assert!(meta::GAP == 0xff00 && meta::GAP_AHEAD == 0xff01);
    assert!(size_of::<GapPayload>() == 24 && GapPayload::UNCOUNTED == u64::MAX);
    assert!(offset_of!(GapPayload, count) == 8 && offset_of!(GapPayload, event) == 16);
    assert!(section::TEXT == 1 && section::FRAMES == 16);
    assert!(section::POINTEE == 17 && section::PATH == 18 && section::EXE == 19);
    assert!(section::ARGS == 20 && section::PARENTS == 21 && section::CGROUP == 22);
    assert!(section::CONTAINER == 23);
    assert!(state::WHOLE == 0 && state::CUT == 1 && state::UNREADABLE == 2);
    assert!(Cause::RingFull as u32 == 0 && Cause::Nesting as u32 == 1);
    assert!(Cause::RateLimit as u32 == 2 && Cause::Withheld as u32 == 3);
    assert!(Cause::Skipped as u32 == 4 && Cause::Disarmed as u32 == 5);
    assert!(Cause::CpuOffline as u32 == 6 && Cause::Output as u32 == 7);
    assert!(Cause::Damaged as u32 == 8 && Cause::Throttled as u32 == 9);
    assert!(Cause::Unobservable as u32 == 10);
    assert!(flag::HARDIRQ == 0x100 && flag::SOFTIRQ == 0x200 && flag::TASK_OUTSIDE == 0x400);
    assert!(flag::SUBJECT_OUTSIDE == 0x800 && flag::REJECTED == 0x1000);
    assert!(flag::IN_PROGRESS == 0x2000 && flag::UNPAIRED == 0x40 && section::SUBJECT == 31);
    assert!(meta::SPAN_ONLY == 0x8000 && meta::DEPARTURE == 0xff08);
};

/// A module for `#[serde(with)]` that stores a `Vec` of a mirrored type.
macro_rules! list {
    ($module:ident, $model:ty, $mirror:literal) => {
        mod $module {
            use super::*;

            pub fn serialize<S: Serializer>(items: &[$model], to: S) -> Result<S::Ok, S::Error> {
                #[derive(Serialize)]
                struct Item<'a>(#[serde(with = $mirror)] &'a $model);
                to.collect_seq(items.iter().map(Item))
            }

            pub fn deserialize<'de, D: Deserializer<'de>>(
                from: D,
            ) -> Result<Vec<$model>, D::Error> {
                #[derive(Deserialize)]
                struct Item(#[serde(with = $mirror)] $model);
                Ok(Vec::<Item>::deserialize(from)?.into_iter().map(|item| item.0).collect())
            }
        }
    };
}

list!(events, EventType, "StoredEvent");
list!(fields, Field, "StoredField");

#[derive(Serialize, Deserialize)]
#[serde(remote = "Catalog")]
struct StoredCatalog {
    host: String,
    boot_id: String,
    kernel: String,
    arch: String,
    show_uid: bool,
    stacks: bool,
    #[serde(with = "events")]
    events: Vec<EventType>,
    #[serde(default, with = "StoredNarrowing")]
    narrowing: Narrowing,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Narrowing")]
struct StoredNarrowing {
    tasks: bool,
    cpus: bool,
    filtered: Vec<String>,
    followed: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "EventType")]
struct StoredEvent {
    name: String,
    #[serde(with = "StoredKind")]
    kind: EventKind,
    #[serde(with = "fields")]
    fields: Vec<Field>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "EventKind", rename_all = "snake_case")]
enum StoredKind {
    Tracepoint(#[serde(with = "StoredTracepoint")] Tracepoint),
    SyscallEnter(#[serde(with = "StoredTracepoint")] Tracepoint),
    SyscallExit(#[serde(with = "StoredTracepoint")] Tracepoint),
    Breakpoint,
    Probe { function: String, is_return: bool, frame: Option<u16> },
    Sampled,
    Synthetic,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Tracepoint")]
struct StoredTracepoint {
    system: String,
    name: String,
    format: String,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Field")]
struct StoredField {
    name: String,
    #[serde(with = "StoredPlace")]
    place: Place,
    #[serde(with = "StoredType", rename = "type")]
    ty: Type,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Place", rename_all = "snake_case")]
enum StoredPlace {
    Fixed { offset: u16, size: u16 },
    DataLoc { offset: u16 },
    RelLoc { offset: u16 },
    Text { index: u16 },
    Bits { offset: u16, shift: u8, width: u8 },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Type", rename_all = "snake_case")]
enum StoredType {
    Int { signed: bool },
    SyscallResult,
    Bool,
    Float,
    Pointer,
    Enum { signed: bool, variants: Vec<(i64, String)> },
    Text,
    Array { element_size: u8, signed: bool },
    CpuMask,
}

pub fn write_catalog(catalog: &Catalog) -> serde_json::Result<Vec<u8>> {
    if catalog.events.len() > MAX_EVENTS {
        return Err(serde::ser::Error::custom(format!(
            "a recording holds at most {MAX_EVENTS} events"
        )));
    }
    let mut json = Vec::new();
    StoredCatalog::serialize(catalog, &mut serde_json::Serializer::new(&mut json))?;
    Ok(json)
}

pub fn read_catalog(json: &[u8]) -> Option<Catalog> {
    let catalog =
        StoredCatalog::deserialize(&mut serde_json::Deserializer::from_slice(json)).ok()?;
    let mut fields = catalog.events.iter().flat_map(|event| &event.fields);
    (catalog.events.len() <= MAX_EVENTS && fields.all(is_sound)).then_some(catalog)
}

fn is_sound(field: &Field) -> bool {
    let bad_bits = matches!(field.place, Place::Bits { shift, width, .. }
        if width == 0 || shift.saturating_add(width) > 64);
    let too_long = matches!(field.place, Place::Fixed { size: MAX_FIELD_LEN.., .. });
    let bad_array = matches!(field.ty, Type::Array { element_size: 0 | 9.., .. });
    !bad_bits && !too_long && !bad_array
}

#[derive(Serialize, Deserialize)]
struct StoredSummary {
    late: u64,
    ended: Option<u64>,
    events: Vec<StoredCounts>,
}

#[derive(Serialize, Deserialize)]
struct StoredCounts {
    hits: u64,
    filtered: u64,
    emitted: u64,
    lost: BTreeMap<u32, u64>,
    skipped: Option<u64>,
}

pub fn write_summary(
    &Summary { late, ended, ref events, spans: _, kernel_spans: _, gaps: _ }: &Summary,
) -> serde_json::Result<Vec<u8>> {
    let store = |&EventCounts { hits, filtered, emitted, ref lost, skipped }| {
        let lost = lost.iter().map(|(&cause, &count)| (cause as u32, count)).collect();
        StoredCounts { hits, filtered, emitted, lost, skipped }
    };
    serde_json::to_vec(&StoredSummary { late, ended, events: events.iter().map(store).collect() })
}

pub fn read_summary(json: &[u8], catalog: &Catalog) -> Option<Summary> {
    let StoredSummary { late, ended, events } = serde_json::from_slice(json).ok()?;
    let load = |StoredCounts { hits, filtered, emitted, lost, skipped }| {
        let counts = [hits, filtered, emitted, skipped.unwrap_or(0)];
        counts.iter().chain(lost.values()).all(|&count| count <= MAX_COUNT).then_some(())?;
        let lost = lost.into_iter().map(|(cause, count)| Some((Cause::from_repr(cause)?, count)));
        Some(EventCounts { hits, filtered, emitted, lost: lost.collect::<Option<_>>()?, skipped })
    };
    let events: Vec<_> = events.into_iter().map(load).collect::<Option<_>>()?;
    (events.len() == catalog.events.len()).then_some(Summary {
        late,
        ended,
        events,
        ..Summary::default()
    })
}
