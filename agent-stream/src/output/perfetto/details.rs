//! What the viewer shows when an event is selected: its fields, its details and its stack.

use super::proto::{ProtoMessage, annotation, callstack, event};
use crate::decode::visit::{EventFields, PreparedField, details};
use crate::decode::{Value, plain, stack, value};
use crate::model::record::Record;
use crate::model::stream::Block;
use crate::output::protobuf::nested;
use crate::output::visitor::{self, Visitor};

/// Appends annotations to the repeated field `list`. The name of a flag or an enum's value goes
/// beside its number.
pub fn put_fields(out: &mut ProtoMessage, list: u64, fields: &EventFields<()>, record: &Record) {
    for PreparedField { field, decoder, .. } in &fields.0 {
        annotate(out, list, &field.name, value(field, record));
        let Some(decoder) = decoder else { continue };
        let (start, mut is_named) = (out.0.len(), false);
        out.nested(list, |entry| {
            entry.nested(annotation::NAME, |name| {
                name.0.extend(field.name.as_bytes().iter().chain(b"_name"));
            });
            entry.nested(annotation::STRING, |text| is_named = decoder.put(text.0, record));
        });
        if !is_named {
            out.0.truncate(start);
        }
    }
}

/// The details are grouped, since a field may have the name of one.
pub fn put_details(out: &mut ProtoMessage, fields: &EventFields<()>, record: &Record) {
    if details(record).next().is_some() {
        out.nested(event::ANNOTATIONS, |group| {
            group.text(annotation::NAME, "details");
            visitor::put_details::<AnnotationVisitor, _>(group.0, fields, record);
        });
    }
}

pub fn annotate(out: &mut ProtoMessage, list: u64, name: &str, value: Value) {
    if value != Value::Unknown {
        out.nested(list, |entry| {
            entry.text(annotation::NAME, name);
            AnnotationVisitor::value(entry.0, value);
        });
    }
}

/// Writes the fields of a `DebugAnnotation` message.
struct AnnotationVisitor;

impl Visitor for AnnotationVisitor {
    fn key(out: &mut Vec<u8>, name: &[u8]) {
        ProtoMessage(out).escaped(annotation::NAME, name);
    }

    fn entry(out: &mut Vec<u8>, key: impl FnOnce(&mut Vec<u8>), value: impl FnOnce(&mut Vec<u8>)) {
        nested(out, annotation::ENTRIES, |out| {
            key(out);
            value(out);
        });
    }

    fn object(out: &mut Vec<u8>, members: impl FnOnce(&mut Vec<u8>)) {
        members(out);
    }

    fn array<T>(
        out: &mut Vec<u8>,
        items: impl Iterator<Item = T>,
        mut put: impl FnMut(&mut Vec<u8>, T),
    ) {
        items.for_each(|item| nested(out, annotation::ARRAY_VALUES, |out| put(out, item)));
    }

    fn value(out: &mut Vec<u8>, value: Value) {
        let mut entry = ProtoMessage(out);
        match value {
            Value::Unknown => {}
            Value::Signed(number) => entry.number(annotation::SIGNED, number as u64),
            Value::Unsigned(number) => entry.number(annotation::UNSIGNED, number),
            Value::Pointer(address) => entry.number(annotation::POINTER, address),
            Value::Bool(truth) => entry.number(annotation::BOOL, truth.into()),
            Value::Float(number) => entry.double(annotation::DOUBLE, number),
            Value::Text { bytes, cut: false } => entry.escaped(annotation::STRING, bytes),
            other => entry.nested(annotation::STRING, |text| plain::put(text.0, other)),
        }
    }
}

/// Perfetto wants the outermost frame first.
pub fn put_stack(out: &mut ProtoMessage, record: &Record, block: &Block) {
    let Some(indexes) = stack::frames(record) else { return };
    out.nested(event::CALLSTACK, |stack| {
        for frame in indexes.rev().filter_map(|index| block.frames.get(index)) {
            stack.nested(callstack::FRAMES, |entry| {
                match (&frame.symbol, &frame.module) {
                    (Some(symbol), _) => entry.text(callstack::FUNCTION, symbol),
                    (None, Some(module)) => {
                        entry.text(callstack::FUNCTION, &format!("{module}+{:#x}", frame.offset));
                    }
                    (None, None) => entry.text(callstack::FUNCTION, &format!("{:#x}", frame.ip)),
                }
                frame.file.as_ref().inspect(|file| entry.text(callstack::FILE, file));
                frame.line.inspect(|&line| entry.number(callstack::LINE, line.into()));
            });
        }
    });
}
