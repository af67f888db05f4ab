//! OTLP log records. Each has the members of its JSON line as its body, so the two share a schema.

pub mod response;

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::json;
use super::protobuf::Message;
use crate::model::catalog::Catalog;
use crate::model::record::Record;
use crate::model::stream::{Block, Sink};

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
    /// In an array and in a list of keys and values.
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
    catalog: Catalog,
    json: Box<dyn Sink>,
    lines: Lines,
    /// For the records of a part.
    room: usize,
    parts: Vec<Part>,
}

#[derive(Default)]
pub struct Part {
    bytes: Vec<u8>,
    pub records: u64,
}

#[derive(Clone, Default)]
struct Lines(Arc<Mutex<Vec<u8>>>);

impl Lines {
    fn with<T>(&self, call: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        call(&mut self.0.lock().expect("one thread uses it"))
    }
}

impl Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with(|lines| lines.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Batch {
    /// No request is longer than `cap`, unless it has only one record.
    pub fn new(capture: &str, catalog: &Catalog, cap: usize) -> io::Result<Self> {
        let lines = Lines::default();
        let json = Box::new(json::new(catalog, lines.clone())?);
        let (capture, catalog) = (capture.into(), catalog.clone());
        let mut this = Self { capture, catalog, json, lines, room: 0, parts: Vec::new() };
        this.room = cap.saturating_sub(this.request(&Part::default()).len() + LENGTHS);
        Ok(this)
    }

    pub fn has_full_part(&self) -> bool {
        self.parts.len() > 1
    }

    /// Tells `placed` which part each record has gone to.
    pub fn add(&mut self, block: &Block, mut placed: impl FnMut(&Record, usize)) -> io::Result<()> {
        self.lines.with(Vec::clear);
        self.json.write(block).and_then(|()| self.json.flush())?;
        let described = block.records().filter_map(|it| Some((it, describe(&it, &self.catalog)?)));
        let mut bytes = Vec::new();
        self.lines.with(|lines| {
            for ((record, (name, severity)), line) in described.zip(lines.split(|&it| it == b'\n'))
            {
                Message(&mut bytes).nested(field::LOG_RECORDS, |log| {
                    let time = record.header.ts.saturating_add_signed(block.wall_offset);
                    log.fixed(field::TIME, time);
                    log.fixed(field::OBSERVED_TIME, time);
                    log.number(field::SEVERITY, severity);
                    log.escaped(field::EVENT_NAME, name);
                    let mut line = serde_json::Deserializer::from_slice(line);
                    AnyValue(log, field::BODY).deserialize(&mut line)
                })?;
                if self.parts.last().is_none_or(|it| it.bytes.len() + bytes.len() > self.room) {
                    self.parts.push(Part::default());
                }
                let last = self.parts.len() - 1;
                self.parts[last].bytes.append(&mut bytes);
                self.parts[last].records += 1;
                placed(&record, last);
            }
            Ok(())
        })
    }

    pub fn take_parts(&mut self) -> Vec<Part> {
        mem::take(&mut self.parts)
    }

    /// An `ExportLogsServiceRequest`.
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
        Message(&mut request).nested(field::RESOURCE_LOGS, |logs| {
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

/// Writes a JSON value, as it is parsed, as this field of a message.
struct AnyValue<'m, 'a>(&'m mut Message<'a>, u64);

impl<'de> DeserializeSeed<'de> for AnyValue<'_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        self.0.nested(self.1, |value| json.deserialize_any(Contents(value)))
    }
}

struct Contents<'m, 'a>(&'m mut Message<'a>);

impl<'de> Visitor<'de> for Contents<'_, '_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, truth: bool) -> Result<(), E> {
        self.0.number(field::BOOL, truth.into());
        Ok(())
    }

    fn visit_i64<E>(self, number: i64) -> Result<(), E> {
        self.0.number(field::INT, number as u64);
        Ok(())
    }

    /// OTLP has no unsigned integers, and asks for text where one does not fit.
    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        match i64::try_from(number) {
            Ok(number) => self.visit_i64(number),
            Err(_) => self.visit_str(itoa::Buffer::new().format(number)),
        }
    }

    fn visit_f64<E>(self, number: f64) -> Result<(), E> {
        self.0.double(field::DOUBLE, number);
        Ok(())
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.0.text(field::STRING, text);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.0.nested(field::ARRAY, |array| {
            while items.next_element_seed(AnyValue(array, field::VALUES))?.is_some() {}
            Ok(())
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        self.0.nested(field::KVLIST, |list| {
            while let Some(Name(key)) = members.next_key()? {
                list.nested(field::VALUES, |pair| {
                    pair.text(field::KEY, &key);
                    members.next_value_seed(AnyValue(pair, field::VALUE))
                })?;
            }
            Ok(())
        })
    }
}

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] std::borrow::Cow<'a, str>);
