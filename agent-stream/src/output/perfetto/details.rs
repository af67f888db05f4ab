//! What the viewer shows when an event is selected: its fields and its stack.

use super::proto::{Message, annotation, callstack, event};
use crate::decode::{FlagDecoder, Value, context, decoders, plain, value};
use crate::model::catalog::{EventType, Field};
use crate::model::record::Record;
use crate::model::stream::Block;

pub struct Fields(Vec<(Field, Option<FlagDecoder>)>);

impl Fields {
    pub fn new(event: &EventType, arch: &str) -> Self {
        Self(event.fields.iter().cloned().zip(decoders(event, arch)).collect())
    }

    /// Appends annotations to the repeated field `list`. The name of a flag or an enum's value
    /// goes beside its number.
    pub fn put(&self, out: &mut Message, list: u64, record: &Record) {
        for (field, decoder) in &self.0 {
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
}

pub fn annotate(out: &mut Message, list: u64, name: &str, value: Value) {
    if value == Value::Unknown {
        return;
    }
    out.nested(list, |entry| {
        entry.text(annotation::NAME, name);
        match value {
            Value::Signed(number) => entry.number(annotation::SIGNED, number as u64),
            Value::Unsigned(number) => entry.number(annotation::UNSIGNED, number),
            Value::Pointer(address) => entry.number(annotation::POINTER, address),
            Value::Bool(truth) => entry.number(annotation::BOOL, truth.into()),
            Value::Float(number) => entry.double(annotation::DOUBLE, number),
            Value::Text { bytes, cut: false } => entry.escaped(annotation::STRING, bytes),
            other => entry.nested(annotation::STRING, |text| plain::put(text.0, other)),
        }
    });
}

/// Perfetto wants the outermost frame first.
pub fn put_stack(out: &mut Message, record: &Record, block: &Block) {
    let Some(indexes) = context::frames(record) else { return };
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
