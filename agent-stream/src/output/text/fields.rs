//! An event's values, and its details, as text.

use crate::decode;
use crate::decode::print::Print;
use crate::decode::put::{Put, Snippet};
use crate::decode::visit::{DetailShape, EventFields, PreparedField, details};
use crate::decode::{Integer, Value, escape, plain};
use crate::model::catalog::{EventKind, EventType, Field, Type};
use crate::model::record::Record;

pub struct TextFields {
    /// The kernel's own words for the event, where they can be worked out.
    print: Option<Print>,
    shown: EventFields<(Snippet, ValueStyle)>,
}

/// A field with its label, as ` name=`, and the style of its value.
type ShownField = PreparedField<(Snippet, ValueStyle)>;

#[derive(Clone, Copy)]
enum ValueStyle {
    Decimal(Integer),
    Hex,
    Octal,
    /// The name says all that the number would.
    Name,
    Plain,
}

impl TextFields {
    pub fn new(event: &EventType, arch: &str) -> Self {
        let shown = EventFields::new(event, arch, |field, has_names| {
            let label = Snippet::new(|out| {
                out.push(b' ');
                escape::text(out, field.name.as_bytes());
                out.push(b'=');
            });
            (label, style(event, field, has_names))
        });
        Self { print: Print::of(event).filter(Print::is_complete), shown }
    }

    /// Writes the fields after a space, or nothing if there are none.
    #[inline(always)]
    pub fn put(&self, out: &mut Vec<u8>, record: &Record) {
        if let Some(print) = &self.print {
            out.push(b' ');
            if print.put(out, record) {
                return out.truncate(out.trim_ascii_end().len());
            }
            out.pop();
        }
        for shown in &self.shown.0 {
            shown.prepared.0.put(out);
            shown.put(out, record);
        }
    }

    /// Writes the fields as `(fd=3, count=1)`.
    pub fn put_as_arguments(&self, out: &mut Vec<u8>, record: &Record) {
        let start = out.len();
        out.put_joined(b",", &self.shown.0, |out, shown| {
            shown.prepared.0.put(out);
            shown.put(out, record);
        });
        match out.get_mut(start) {
            Some(space) => *space = b'(',
            None => out.push(b'('),
        }
        out.push(b')');
    }

    /// Writes the field as ` = 3`.
    pub fn put_as_result(&self, out: &mut Vec<u8>, record: &Record) {
        for shown in &self.shown.0 {
            out.put(b" = ");
            shown.put(out, record);
        }
    }
}

/// A system call's format gives types, but only a name tells an address or a mode from a count.
fn style(event: &EventType, field: &Field, has_names: bool) -> ValueStyle {
    let Some(integer) = Integer::of(field) else { return ValueStyle::Plain };
    let is_argument = matches!(event.kind, EventKind::SyscallEnter(_));
    let call = event.kind.tracepoint().map_or("", |tracepoint| &tracepoint.name);
    match (&field.ty, field.name.as_str()) {
        (Type::Enum { .. }, _) => ValueStyle::Name,
        (Type::SyscallResult, _) => match call.trim_start_matches("sys_exit_") {
            "mmap" | "mremap" | "brk" | "shmat" => ValueStyle::Hex,
            _ => ValueStyle::Decimal(integer),
        },
        (Type::Int { .. }, _) if has_names => {
            if is_argument {
                ValueStyle::Name
            } else {
                ValueStyle::Hex
            }
        }
        (Type::Int { .. }, "mode") if is_argument && integer.width() == 16 => ValueStyle::Octal,
        (
            Type::Int { .. },
            "addr" | "new_addr" | "start" | "brk" | "newsp" | "tls" | "arg" | "flags"
            | "clone_flags",
        ) if is_argument => ValueStyle::Hex,
        (Type::Int { .. }, _) => ValueStyle::Decimal(integer),
        _ => ValueStyle::Plain,
    }
}

impl ShownField {
    #[inline(always)]
    fn put(&self, out: &mut Vec<u8>, record: &Record) {
        match self.prepared.1 {
            ValueStyle::Decimal(integer) if let Some(bits) = integer.bits(record.payload()) => {
                if integer.signed {
                    out.put_signed(bits as i64)
                } else {
                    out.put_unsigned(bits)
                }
            }
            ValueStyle::Name
                if self.decoder.as_ref().is_some_and(|decoder| decoder.put(out, record)) =>
            {
                return;
            }
            _ => self.put_unusual(out, record),
        }
        if let Some(decoder) = &self.decoder {
            let start = out.len();
            out.put(b" (");
            if decoder.put(out, record) { out.push(b')') } else { out.truncate(start) }
        }
    }

    fn put_unusual(&self, out: &mut Vec<u8>, record: &Record) {
        let value = decode::value(&self.field, record);
        match (self.prepared.1, value.as_integer()) {
            (ValueStyle::Hex, Some(number @ 10..)) => out.put_hex(number as u64),
            (ValueStyle::Octal, Some(number @ 1..)) => out.put_display(format_args!("0{number:o}")),
            _ => plain::put(out, value),
        }
    }
}

/// Writes each detail as ` name=value`.
pub fn put_details(out: &mut Vec<u8>, record: &Record) {
    for detail in details(record) {
        out.push(b' ');
        out.put(detail.name.as_bytes());
        out.push(b'=');
        match detail.shape {
            _ if detail.is_unreadable() => plain::put(out, Value::Unknown),
            DetailShape::Text | DetailShape::Path => plain::put(out, detail.text()),
            DetailShape::Strings { .. } => {
                out.push(b'[');
                out.put_joined(b",", detail.strings(), escape::quoted);
                out.put(if detail.is_cut() { b"...]" } else { b"]" });
            }
            DetailShape::Tasks => out.put_joined(b"<", detail.tasks(), |out, (pid, comm)| {
                escape::text(out, comm);
                out.push(b'(');
                out.put_unsigned(pid.into());
                out.push(b')');
            }),
        }
    }
}
