//! The names of values: flags, enums, errnos, kernel symbols and network addresses.

use syscalls::Errno;

use super::print::Print;
use super::put::Put;
use super::{Integer, escape, syscall_names};
use crate::model::catalog::{EventType, Type};
use crate::model::record::Record;

/// Names the values of one field.
#[derive(Clone, Debug)]
pub struct FlagDecoder(NameSource);

#[derive(Clone, Debug)]
enum NameSource {
    Errno(Integer),
    Variants(Integer, Vec<(i64, String)>),
    Print(Print),
}

/// A decoder for each of the event's fields that has names. `arch` is the catalog's.
pub fn decoders(event: &EventType, arch: &str) -> Vec<Option<FlagDecoder>> {
    let print = match event.kind.tracepoint() {
        Some(call) if call.system == "syscalls" => {
            Print::compile(&syscall_names::print_fmt(&call.name, arch), &event.fields)
        }
        _ => Print::of(event),
    };
    let sources = event.fields.iter().enumerate().map(|(position, field)| match &field.ty {
        Type::SyscallResult => Some(NameSource::Errno(Integer::of(field)?)),
        Type::Enum { variants, .. } => {
            Some(NameSource::Variants(Integer::of(field)?, variants.clone()))
        }
        _ => print.as_ref()?.naming(position).map(NameSource::Print),
    });
    sources.map(|source| source.map(FlagDecoder)).collect()
}

impl FlagDecoder {
    /// Appends the name as safe text, and says whether this record's value has one.
    #[inline]
    pub fn put(&self, out: &mut Vec<u8>, record: &Record) -> bool {
        let start = out.len();
        match &self.0 {
            NameSource::Errno(result) => {
                if let Some(error @ -4095..0) =
                    result.bits(record.payload()).map(|bits| bits as i64)
                {
                    out.put(Errno::new(-error as i32).name().unwrap_or_default().as_bytes());
                }
            }
            NameSource::Variants(number, variants) => {
                let number = number.bits(record.payload());
                if let Some((_, name)) =
                    variants.iter().find(|variant| Some(variant.0 as u64) == number)
                {
                    escape::text(out, name.as_bytes());
                }
            }
            // The kernel's way to say that it knows no name is to give the number.
            NameSource::Print(print) => {
                if print.put(out, record) && out[start..].starts_with(b"0x") {
                    out.truncate(start);
                }
            }
        }
        out.len() > start
    }
}
