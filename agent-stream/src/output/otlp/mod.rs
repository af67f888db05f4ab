//! OTLP log records. Each has the members of its JSON line as its body, so the two share a schema.

pub mod response;

use std::mem;
use std::sync::Arc;

use super::cache::utc;
use super::document::{Document, DocumentFormat, RecordHead};
use super::lines::RecordLayout;
use super::protobuf::{ProtoMessage, nested};
use super::visitor::{Visitor, text};
use crate::decode::put::Put;
use crate::decode::{Value, escape, plain};
use crate::model::catalog::Catalog;
use crate::model::record::Record;
use crate::model::stream::Block;

/// The numbers of the fields that are used, from `opentelemetry/proto/logs/v1/logs.proto`.
mod field {
    pub const RESOURCE_LOGS: u64 = 1;
    pub const RESOURCE: u64 = 1;
    pub const RESOURCE_ATTRIBUTES: u64 = 1;
    pub const SCOPE_LOGS: u64 = 2;
    pub const SCOPE: u64 = 1;
    pub const SCOPE_NAME: u64 = 1;
    pub const LOG_RECORDS: u64 = 2;

    pub const TIME: u64 = 1;
    pub const SEVERITY: u64 = 2;
    pub const BODY: u64 = 5;
    pub const OBSERVED_TIME: u64 = 11;
    pub const EVENT_NAME: u64 = 12;

    pub const KEY: u64 = 1;
    pub const VALUE: u64 = 2;
    /// This number is the same in `ArrayValue` and in `KeyValueList`.
    pub const VALUES: u64 = 1;

    pub const STRING: u64 = 1;
    pub const BOOL: u64 = 2;
    pub const INT: u64 = 3;
    pub const DOUBLE: u64 = 4;
    pub const ARRAY: u64 = 5;
    pub const KVLIST: u64 = 6;
}

const INFO: u64 = 9;
const WARN: u64 = 13;
/// The most by which a request's two outer lengths grow with its records.
const LENGTHS: usize = 8;

/// Records, in parts that each make one request.
pub struct Batch {
    capture: String,
    catalog: Arc<Catalog>,
    bodies: Document<OtlpVisitor>,
    /// How many bytes of records a part may hold.
    room: usize,
    parts: Vec<Part>,
}

#[derive(Default)]
pub struct Part {
    bytes: Vec<u8>,
    pub records: u64,
}

impl Batch {
    /// No request is longer than `cap`, unless it has only one record.
    pub fn new(capture: &str, catalog: &Catalog, cap: usize) -> Self {
        let (capture, catalog) = (capture.into(), Arc::new(catalog.clone()));
        let bodies = Document::new(catalog.clone());
        let mut this = Self { capture, catalog, bodies, room: 0, parts: Vec::new() };
        this.room = cap.saturating_sub(this.request(&Part::default()).len() + LENGTHS);
        this
    }

    pub fn has_full_part(&self) -> bool {
        self.parts.len() > 1
    }

    /// Tells `placed` which part each record has gone to.
    pub fn add(&mut self, block: &Block, mut placed: impl FnMut(&Record, usize)) {
        self.bodies.block(block);
        let mut bytes = Vec::new();
        for record in block.records() {
            let Some((name, severity)) = describe(&record, &self.catalog) else { continue };
            ProtoMessage(&mut bytes).nested(field::LOG_RECORDS, |log| {
                let time = record.header.ts.saturating_add_signed(block.wall_offset);
                log.fixed(field::TIME, time);
                log.fixed(field::OBSERVED_TIME, time);
                log.number(field::SEVERITY, severity);
                log.escaped(field::EVENT_NAME, name);
                log.nested(field::BODY, |body| self.bodies.record(body.0, &record, block));
            });
            if self.parts.last().is_none_or(|part| part.bytes.len() + bytes.len() > self.room) {
                self.parts.push(Part::default());
            }
            let last = self.parts.len() - 1;
            self.parts[last].bytes.append(&mut bytes);
            self.parts[last].records += 1;
            placed(&record, last);
        }
    }

    pub fn take_parts(&mut self) -> Vec<Part> {
        mem::take(&mut self.parts)
    }

    /// Wraps a part in an `ExportLogsServiceRequest`.
    pub fn request(&self, part: &Part) -> Vec<u8> {
        let attributes = [
            ("service.name", "tripline"),
            ("service.version", env!("CARGO_PKG_VERSION")),
            ("host.name", &self.catalog.host),
            ("os.version", &self.catalog.kernel),
            ("tripline.boot_id", &self.catalog.boot_id),
            ("tripline.capture", &self.capture),
        ];
        let mut request = Vec::new();
        ProtoMessage(&mut request).nested(field::RESOURCE_LOGS, |logs| {
            logs.nested(field::RESOURCE, |resource| {
                for (key, value) in attributes {
                    resource.nested(field::RESOURCE_ATTRIBUTES, |pair| {
                        pair.text(field::KEY, key);
                        pair.nested(field::VALUE, |any| any.text(field::STRING, value));
                    });
                }
            });
            logs.nested(field::SCOPE_LOGS, |logs| {
                logs.nested(field::SCOPE, |scope| scope.text(field::SCOPE_NAME, "tripline"));
                logs.0.extend(&part.bytes);
            });
        });
        request
    }
}

/// The name and the severity of a record, if it has a JSON line.
fn describe<'a>(record: &Record<'a>, catalog: &'a Catalog) -> Option<(&'a [u8], u64)> {
    match catalog.events.get(usize::from(record.header.event)) {
        Some(event) => Some((event.name.as_bytes(), INFO)),
        None if record.gap().is_some() => Some((b"tripline.lost", WARN)),
        None if let Some(span) = record.unfinished() => Some((span.name, INFO)),
        None => Some((record.span()?.name, INFO)),
    }
}

/// Writes the fields of an `AnyValue` message.
struct OtlpVisitor;

impl Visitor for OtlpVisitor {
    fn key(out: &mut Vec<u8>, name: &[u8]) {
        nested(out, field::KEY, |out| escape::reversible(out, name));
    }

    fn entry(out: &mut Vec<u8>, key: impl FnOnce(&mut Vec<u8>), value: impl FnOnce(&mut Vec<u8>)) {
        nested(out, field::VALUES, |out| {
            key(out);
            nested(out, field::VALUE, value);
        });
    }

    fn object(out: &mut Vec<u8>, members: impl FnOnce(&mut Vec<u8>)) {
        nested(out, field::KVLIST, members);
    }

    fn array<T>(
        out: &mut Vec<u8>,
        items: impl Iterator<Item = T>,
        mut put: impl FnMut(&mut Vec<u8>, T),
    ) {
        nested(out, field::ARRAY, |out| {
            items.for_each(|item| nested(out, field::VALUES, |out| put(out, item)));
        });
    }

    fn value(out: &mut Vec<u8>, value: Value) {
        match value {
            Value::Unknown => {}
            Value::Bool(truth) => ProtoMessage(out).number(field::BOOL, truth.into()),
            Value::Signed(number) => ProtoMessage(out).number(field::INT, number as u64),
            Value::Unsigned(number) if number >> 63 == 0 => {
                ProtoMessage(out).number(field::INT, number)
            }
            Value::Float(number) if number.is_finite() => {
                // A widened `float` gets the digits that JSON shows: 0.1, and not 0.10000000149.
                let is_narrow = f64::from(number as f32) == number;
                let shown = is_narrow.then(|| (number as f32).to_string().parse().ok()).flatten();
                ProtoMessage(out).double(field::DOUBLE, shown.unwrap_or(number));
            }
            // OTLP has no unsigned integers, and asks for text where one does not fit.
            Value::Unsigned(_) | Value::Pointer(_) | Value::Float(_) => {
                nested(out, field::STRING, |out| plain::put(out, value));
            }
            Value::Text { bytes, .. } => {
                nested(out, field::STRING, |out| escape::reversible(out, bytes))
            }
            Value::Array(array) => Self::array(out, array.elements(), Self::value),
            Value::CpuMask(mask) => Self::array(out, mask.cpus().map(Value::Unsigned), Self::value),
        }
    }
}

impl DocumentFormat for OtlpVisitor {
    const TERMINATOR: &[u8] = b"";

    fn record(out: &mut Vec<u8>, head: RecordHead, members: impl FnOnce(&mut Vec<u8>)) {
        let RecordHead { kind, ts, time, seconds: [_, wall] } = head;
        Self::object(out, |out| {
            Self::scalar(out, "type", text(<&str>::from(kind)));
            Self::scalar(out, "ts", Value::Unsigned(ts));
            Self::member(out, "time", |out| {
                let Some(time) = time else { return };
                nested(out, field::STRING, |out| {
                    let nanoseconds = wall.put(out, time, |out, seconds| {
                        out.put_display(utc(seconds).strftime("%Y-%m-%dT%H:%M:%S."));
                    });
                    out.put_digits::<9>(nanoseconds);
                    out.push(b'Z');
                });
            });
            members(out);
        });
    }
}
