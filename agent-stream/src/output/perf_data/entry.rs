//! Gives perf what it expects of a tracepoint: the kernel's entry, and the format that explains it.

use std::fmt::Write;

use crate::decode::format::Shape;
use crate::decode::scrub::Scrubber;
use crate::decode::{Value, format, plain, value};
use crate::model::catalog::{EventKind, EventType, Field, Tracepoint, Type};
use crate::model::record::Record;

const COMMON_FIELDS: &str = "\
\tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;
\tfield:unsigned char common_flags;\toffset:2;\tsize:1;\tsigned:0;
\tfield:unsigned char common_preempt_count;\toffset:3;\tsize:1;\tsigned:0;
\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;
";
/// Leaves room in a 64 KiB sample for its stack.
pub const MAX_LEN: usize = 48 << 10;

pub struct TracepointEntry {
    pub id: u16,
    pub tracepoint: Tracepoint,
    content: EntryContent,
}

enum EntryContent {
    /// The payload is the entry.
    Payload(Scrubber),
    /// The entry is built from these fields at these offsets, and its fixed part has this length.
    Pieces(Vec<(usize, EntryField)>, usize),
}

enum EntryField {
    CallNumber(i32),
    /// The payload's word with this index.
    Register(usize),
    Number(Field),
    Text(Option<Field>),
}

impl TracepointEntry {
    /// perf shows only a tracepoint's fields, so watchpoints and probes pose as tracepoints.
    /// `spare_id` is one that no kernel has given out.
    pub fn of(event: &EventType, spare_id: u16, arch: &str) -> Option<Self> {
        if event.kind == EventKind::Sampled {
            return None;
        }
        let real = event
            .kind
            .tracepoint()
            .and_then(|tracepoint| Some((tracepoint, format::parse(&tracepoint.format).ok()?)));
        let Some((tracepoint, format)) = real else { return Some(Self::invent(event, spare_id)) };
        let content = match event.kind {
            EventKind::Tracepoint(_) => EntryContent::Payload(Scrubber::new(event)),
            _ => system_call(event, &format, arch),
        };
        Some(Self { id: format.id as u16, tracepoint: tracepoint.clone(), content })
    }

    fn invent(event: &EventType, id: u16) -> Self {
        let name = format!("event_{id}");
        let mut format = format!("name: {name}\nID: {id}\nformat:\n{COMMON_FIELDS}\n");
        let (mut pieces, mut labels, mut arguments) = (Vec::new(), Vec::new(), String::new());
        for (offset, field) in (8..).step_by(8).zip(&event.fields) {
            let name =
                field.name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
            let (c_type, conversion) = match field.ty {
                Type::Int { signed: true } | Type::Enum { signed: true, .. } => ("s64", "%lld"),
                Type::Int { .. } | Type::Enum { .. } | Type::Bool => ("u64", "%llu"),
                Type::Pointer => ("u64", "0x%llx"),
                _ => ("__data_loc char[]", "%s"),
            };
            let (size, argument, piece) = match conversion {
                "%s" => (4, format!("__get_str({name})"), EntryField::Text(Some(field.clone()))),
                _ => (8, format!("REC->{name}"), EntryField::Number(field.clone())),
            };
            let signed = u8::from(c_type == "s64");
            let _ = writeln!(
                format,
                "\tfield:{c_type} {name};\toffset:{offset};\tsize:{size};\tsigned:{signed};"
            );
            labels.push(format!("{name}={conversion}"));
            arguments += &format!(", {argument}");
            pieces.push((offset, piece));
        }
        let _ = writeln!(format, "\nprint fmt: \"{}\"{arguments}", labels.join(" "));
        let tracepoint = Tracepoint { system: "tripline".into(), name, format };
        Self { id, tracepoint, content: EntryContent::Pieces(pieces, 8 + 8 * event.fields.len()) }
    }

    pub fn put(&self, out: &mut Vec<u8>, record: &Record, scratch: &mut Vec<u8>) {
        let start = out.len();
        out.extend(u32::from(self.id).to_le_bytes());
        out.extend(record.header.tid.to_le_bytes());
        match &self.content {
            EntryContent::Payload(scrubber) => {
                out.extend(scrubber.scrub(record.payload(), scratch))
            }
            EntryContent::Pieces(pieces, len) => {
                out.resize(start + len, 0);
                for (offset, piece) in pieces {
                    let (word, size) = piece.put(out, start, record);
                    out[start + offset..][..size].copy_from_slice(&word.to_le_bytes()[..size]);
                }
            }
        }
        out.truncate(start + MAX_LEN);
    }
}

impl EntryField {
    /// Appends any text to the entry at `start`, and returns the fixed field and its size.
    fn put(&self, out: &mut Vec<u8>, start: usize, record: &Record) -> (u64, usize) {
        match self {
            Self::CallNumber(number) => (*number as u64, 4),
            Self::Register(index) => {
                let word = record.payload().as_chunks().0.get(*index);
                (word.map_or(0, |&word| u64::from_le_bytes(word)), 8)
            }
            Self::Number(field) => (value(field, record).as_integer().unwrap_or(0) as u64, 8),
            Self::Text(field) => {
                let offset = out.len() - start;
                match field.as_ref().map(|field| value(field, record)) {
                    Some(Value::Text { bytes, .. }) => out.extend(bytes),
                    Some(Value::Unknown) | None => {}
                    Some(other) => plain::put(out, other),
                }
                out.push(0);
                // A `__data_loc` has the length in its high half, and the offset in its low half.
                ((offset | (out.len() - start - offset) << 16) as u64, 4)
            }
        }
    }
}

/// The payload has only the registers. Newer kernels' formats add `__NAME_val` for strings.
fn system_call(event: &EventType, format: &format::Format, arch: &str) -> EntryContent {
    let call = format.name.splitn(3, '_').last().filter(|_| arch == std::env::consts::ARCH);
    let number =
        call.and_then(|call| call.parse::<syscalls::Sysno>().ok()).map_or(-1, |call| call.id());
    let mut registers = 0..;
    let pieces = format.fields.iter().filter_map(|declared| {
        let piece = match declared.shape {
            Shape::Scalar if declared.name == "__syscall_nr" => EntryField::CallNumber(number),
            Shape::Scalar => EntryField::Register(registers.next()?),
            Shape::DataLoc => {
                let name =
                    declared.name.strip_prefix("__").and_then(|name| name.strip_suffix("_val"));
                let is_copied =
                    |field: &&Field| field.ty == Type::Text && Some(&*field.name) == name;
                EntryField::Text(event.fields.iter().find(is_copied).cloned())
            }
            _ => return None,
        };
        Some((usize::from(declared.offset), piece))
    });
    let pieces: Vec<_> = pieces.collect();
    let len = pieces.iter().map(|(offset, _)| offset + 8).max().unwrap_or(8);
    EntryContent::Pieces(pieces, len)
}
