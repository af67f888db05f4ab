//! JSON Lines. `document` says which members a record's line has.

use std::io::{self, Write};
use std::sync::Arc;

use super::cache::{SECOND, utc};
use super::document::{Document, DocumentFormat, RecordHead, RecordKind};
use super::lines::LayoutSink;
use super::visitor::{Visitor, put_field, text};
use crate::decode::put::Put;
use crate::decode::{self, Value, escape, plain};
use crate::loss::Summary;
use crate::model::catalog::{Catalog, Field};
use crate::model::record::Record;
use crate::model::stream::Sink;

const SCHEMA: u64 = 1;

/// Writes and flushes the `start` line.
pub fn new<W: Write + Send>(catalog: &Catalog, out: W) -> io::Result<impl Sink + use<W>> {
    LayoutSink::new(Document::<JsonVisitor>::new(Arc::new(catalog.clone())), out)
}

/// Every key starts with a comma, and an object writes its brace over the first.
struct JsonVisitor;

impl Visitor for JsonVisitor {
    fn key(out: &mut Vec<u8>, name: &[u8]) {
        out.push(b',');
        escape::json(out, name);
        out.push(b':');
    }

    #[inline(always)]
    fn entry(out: &mut Vec<u8>, key: impl FnOnce(&mut Vec<u8>), value: impl FnOnce(&mut Vec<u8>)) {
        key(out);
        value(out);
    }

    #[inline(always)]
    fn object(out: &mut Vec<u8>, members: impl FnOnce(&mut Vec<u8>)) {
        let start = out.len();
        members(out);
        match out.get_mut(start) {
            Some(comma) => *comma = b'{',
            None => out.push(b'{'),
        }
        out.push(b'}');
    }

    fn array<T>(
        out: &mut Vec<u8>,
        items: impl Iterator<Item = T>,
        put: impl FnMut(&mut Vec<u8>, T),
    ) {
        out.push(b'[');
        out.put_joined(b",", items, put);
        out.push(b']');
    }

    #[inline(always)]
    fn value(out: &mut Vec<u8>, value: Value) {
        match value {
            Value::Signed(number) => out.put_signed(number),
            Value::Unsigned(number) => out.put_unsigned(number),
            Value::Text { bytes, .. } => escape::json(out, bytes),
            Value::Unknown => out.put(b"null"),
            Value::CpuMask(mask) => Self::array(out, mask.cpus(), Put::put_unsigned),
            Value::Float(number) if number.is_finite() => plain::put(out, value),
            Value::Bool(_) | Value::Array(_) => plain::put(out, value),
            Value::Pointer(_) | Value::Float(_) => {
                out.push(b'"');
                plain::put(out, value);
                out.push(b'"');
            }
        }
    }

    fn field(out: &mut Vec<u8>, field: &Field, record: &Record) -> bool {
        if let Some(text) = decode::short_text(field, record) {
            out.push(b'"');
            if escape::short_and_plain(out, text) {
                out.push(b'"');
                return false;
            }
            out.pop();
        }
        put_field::<Self>(out, field, record)
    }
}

impl DocumentFormat for JsonVisitor {
    const TERMINATOR: &[u8] = b"\n";

    #[inline(always)]
    fn record(out: &mut Vec<u8>, head: RecordHead, members: impl FnOnce(&mut Vec<u8>)) {
        let RecordHead { kind, ts, time, seconds: [monotonic, wall] } = head;
        match kind {
            RecordKind::Event => out.put(br#"{"type":"event","ts":"#),
            RecordKind::Span => out.put(br#"{"type":"span","ts":"#),
            RecordKind::Unfinished => out.put(br#"{"type":"unfinished","ts":"#),
        }
        if ts < SECOND {
            out.put_display(ts);
        } else {
            let nanoseconds = monotonic.put(out, ts, Put::put_unsigned);
            out.put_digits::<9>(nanoseconds);
        }
        if let Some(time) = time {
            let nanoseconds = wall.put(out, time, |out, seconds| {
                out.put_display(utc(seconds).strftime(r#","time":"%Y-%m-%dT%H:%M:%S."#));
            });
            out.put_digits::<9>(nanoseconds);
            out.put(b"Z\"");
        } else {
            out.put(br#","time":null"#);
        }
        members(out);
        out.put(b"}\n");
    }

    fn opening(out: &mut Vec<u8>, catalog: &Catalog) {
        out.put(br#"{"type":"start""#);
        Self::scalar(out, "schema", Value::Unsigned(SCHEMA));
        Self::scalar(out, "host", text(&catalog.host));
        Self::scalar(out, "boot_id", text(&catalog.boot_id));
        Self::scalar(out, "kernel", text(&catalog.kernel));
        let names = catalog.events.iter().map(|event| text(&event.name));
        Self::member(out, "events", |out| Self::array(out, names, Self::value));
        out.put(b"}\n");
    }

    fn closing(out: &mut Vec<u8>, catalog: &Catalog, summary: &Summary) {
        out.put(br#"{"type":"summary""#);
        Self::scalar(out, "late", Value::Unsigned(summary.late));
        let names = catalog.events.iter().map(|event| &event.name);
        Self::member(out, "events", |out| put_counts(out, names.zip(&summary.events)));
        if !summary.spans.is_empty() {
            let spans = summary.spans.iter().map(|(name, counts)| (name, counts));
            Self::member(out, "spans", |out| put_counts(out, spans));
        }
        out.put(b"}\n");
    }
}

fn put_counts<'a>(
    out: &mut Vec<u8>,
    all: impl Iterator<Item = (&'a String, impl serde::Serialize)>,
) {
    JsonVisitor::object(out, |out| {
        for (name, counts) in all {
            JsonVisitor::key(out, name.as_bytes());
            serde_json::to_writer(&mut *out, &counts).expect("maps of numbers are valid JSON");
        }
    });
}
