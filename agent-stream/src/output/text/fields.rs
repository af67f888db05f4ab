//! An event's values, and the task's context, as text.

use tripline_common::record::{section, state};

use crate::decode;
use crate::decode::print::Print;
use crate::decode::put::{Put, Snippet};
use crate::decode::{FlagDecoder, Integer, Value, context, escape, plain};
use crate::model::catalog::{EventKind, EventType, Field, Type};
use crate::model::record::{Record, Section};

pub struct Fields {
    /// The kernel's own words for the event, where they can be worked out.
    print: Option<Print>,
    shown: Vec<Shown>,
}

struct Shown {
    /// ` name=`
    label: Snippet,
    style: Style,
    field: Field,
    decoder: Option<FlagDecoder>,
}

#[derive(Clone, Copy)]
enum Style {
    Decimal(Integer),
    Hex,
    Octal,
    /// The name says all that the number would.
    Name,
    Plain,
}

impl Fields {
    pub fn new(event: &EventType, arch: &str) -> Self {
        let shown = event.fields.iter().zip(decode::decoders(event, arch));
        let shown = shown.map(|(field, decoder)| Shown {
            label: Snippet::new(|out| {
                out.push(b' ');
                escape::text(out, field.name.as_bytes());
                out.push(b'=');
            }),
            style: style(event, field, decoder.is_some()),
            field: field.clone(),
            decoder,
        });
        Self { print: Print::of(event).filter(Print::is_complete), shown: shown.collect() }
    }

    /// Starts with a space, unless there is nothing to say.
    #[inline(always)]
    pub fn put(&self, out: &mut Vec<u8>, record: &Record) {
        if let Some(print) = &self.print {
            out.push(b' ');
            if print.put(out, record) {
                return out.truncate(out.trim_ascii_end().len());
            }
            out.pop();
        }
        for shown in &self.shown {
            shown.label.put(out);
            shown.put(out, record);
        }
    }

    /// As `(fd=3, count=1)`.
    pub fn put_as_arguments(&self, out: &mut Vec<u8>, record: &Record) {
        let start = out.len();
        out.put_joined(b",", &self.shown, |out, shown| {
            shown.label.put(out);
            shown.put(out, record);
        });
        match out.get_mut(start) {
            Some(space) => *space = b'(',
            None => out.push(b'('),
        }
        out.push(b')');
    }

    /// As ` = 3`.
    pub fn put_as_result(&self, out: &mut Vec<u8>, record: &Record) {
        for shown in &self.shown {
            out.put(b" = ");
            shown.put(out, record);
        }
    }
}

/// A system call's format gives types, but only a name tells an address or a mode from a count.
fn style(event: &EventType, field: &Field, has_names: bool) -> Style {
    let Some(integer) = Integer::of(field) else { return Style::Plain };
    let is_argument = matches!(event.kind, EventKind::SyscallEnter(_));
    let call = event.kind.tracepoint().map_or("", |it| &it.name);
    match (&field.ty, field.name.as_str()) {
        (Type::Enum { .. }, _) => Style::Name,
        (Type::SyscallResult, _) => match call.trim_start_matches("sys_exit_") {
            "mmap" | "mremap" | "brk" | "shmat" => Style::Hex,
            _ => Style::Decimal(integer),
        },
        (Type::Int { .. }, _) if has_names => {
            if is_argument {
                Style::Name
            } else {
                Style::Hex
            }
        }
        (Type::Int { .. }, "mode") if is_argument && integer.width() == 16 => Style::Octal,
        (
            Type::Int { .. },
            "addr" | "new_addr" | "start" | "brk" | "newsp" | "tls" | "arg" | "flags"
            | "clone_flags",
        ) if is_argument => Style::Hex,
        (Type::Int { .. }, _) => Style::Decimal(integer),
        _ => Style::Plain,
    }
}

impl Shown {
    #[inline(always)]
    fn put(&self, out: &mut Vec<u8>, record: &Record) {
        match self.style {
            Style::Decimal(integer) if let Some(bits) = integer.bits(record.payload()) => {
                if integer.signed { out.put_signed(bits as i64) } else { out.put_unsigned(bits) }
            }
            Style::Name if self.decoder.as_ref().is_some_and(|it| it.put(out, record)) => return,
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
        match (self.style, value.as_integer()) {
            (Style::Hex, Some(number @ 10..)) => out.put_hex(number as u64),
            (Style::Octal, Some(number @ 1..)) => out.put_display(format_args!("0{number:o}")),
            _ => plain::put(out, value),
        }
    }
}

/// What the agent found out about the record's paths and its task.
pub fn put_context(out: &mut Vec<u8>, record: &Record) {
    for section in record.sections() {
        let label: &[u8] = match section.kind {
            section::PATH => b" abspath=",
            section::EXE => b" exe=",
            section::ARGS => b" args=",
            section::PARENTS => b" parents=",
            section::CGROUP => b" cgroup=",
            section::CONTAINER => b" container=",
            _ => continue,
        };
        out.put(label);
        put_section(out, section);
    }
}

fn put_section(out: &mut Vec<u8>, section: Section) {
    let cut = section.state == state::CUT;
    match section.kind {
        _ if section.state == state::UNREADABLE => plain::put(out, Value::Unknown),
        section::ARGS => {
            out.push(b'[');
            out.put_joined(b",", context::arguments(section.data), escape::quoted);
            out.put(if cut { b"...]" } else { b"]" });
        }
        section::PARENTS => {
            out.put_joined(b"<", context::parents(section.data), |out, (pid, comm)| {
                escape::text(out, comm);
                out.push(b'(');
                out.put_unsigned(pid.into());
                out.push(b')');
            });
        }
        _ => plain::put(out, Value::Text { bytes: section.data, cut }),
    }
}
