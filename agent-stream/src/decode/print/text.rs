//! Expressions whose value is a string: the kernel's `__print_*` helpers and their kin.

use tripline_common::record::section;

use super::number::IntExpr;
use crate::decode;
use crate::decode::put::{Put, Snippet};
use crate::decode::{CpuMask, Value, escape, plain};
use crate::model::catalog::Field;
use crate::model::record::{Record, until_nul};

/// Numbers, and their names as safe text.
pub type NameTable = Vec<(u64, Box<Snippet>)>;

#[derive(Clone, Debug)]
pub enum TextExpr {
    /// A string literal, already escaped.
    Literal(Box<Snippet>),
    Field(Field),
    /// What a pointer field points at, or else its address.
    Pointee {
        field: usize,
        address: IntExpr,
    },
    Choice(IntExpr, Box<[TextExpr; 2]>),
    Flags {
        value: IntExpr,
        separator: Box<Snippet>,
        table: NameTable,
    },
    Symbolic {
        value: IntExpr,
        table: NameTable,
    },
    Hex {
        field: Field,
        len: IntExpr,
        separator: &'static [u8],
    },
    Array {
        field: Field,
        count: IntExpr,
        element_size: usize,
    },
    Cpus(Field),
}

impl TextExpr {
    /// `limit` bounds the bytes taken from a field, which then needs no NUL.
    pub fn put(&self, out: &mut Vec<u8>, record: &Record, limit: usize) -> Option<()> {
        match self {
            Self::Literal(text) => text.put(out),
            Self::Field(field) => {
                let (bytes, cut) = match decode::value(field, record) {
                    Value::Text { bytes, cut } => (bytes, cut),
                    Value::Array(array) => (until_nul(array.bytes), false),
                    _ => return None,
                };
                escape::text(out, &bytes[..bytes.len().min(limit)]);
                if cut {
                    out.put(b"...");
                }
            }
            Self::Pointee { field, address } => match pointee(record, *field) {
                Some(text) => escape::text(out, text),
                None => out.put_hex(address.evaluate(record)?),
            },
            Self::Choice(condition, texts) => {
                texts[usize::from(condition.evaluate(record)? == 0)].put(out, record, limit)?;
            }
            Self::Flags { value, separator, table } => {
                put_flags(out, value.evaluate(record)?, separator, table);
            }
            Self::Symbolic { value, table } => {
                let value = value.evaluate(record)?;
                match table.iter().find(|(number, _)| *number == value) {
                    Some((_, name)) => name.put(out),
                    None => out.put_hex(value),
                }
            }
            Self::Hex { field, len, separator } => {
                let bytes = decode::bytes(field, record)?.iter().copied();
                out.put_joined(
                    separator,
                    bytes.take(len.evaluate(record)? as usize),
                    Put::put_hex_byte,
                );
            }
            Self::Array { field, count, element_size } => {
                let elements = decode::bytes(field, record)?.chunks_exact(*element_size);
                out.push(b'{');
                out.put_joined(
                    b",",
                    elements.take(count.evaluate(record)? as usize),
                    |out, bytes| {
                        out.put_hex(
                            bytes.iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte)),
                        );
                    },
                );
                out.push(b'}');
            }
            Self::Cpus(field) => plain::put_cpu_list(out, CpuMask(decode::bytes(field, record)?)),
        }
        Some(())
    }

    /// The field whose value this puts into words.
    pub fn subject(&self) -> Option<usize> {
        match self {
            Self::Pointee { field, .. } => Some(*field),
            Self::Flags { value, .. } | Self::Symbolic { value, .. } => value.subject(),
            Self::Choice(condition, texts) => match &**texts {
                [Self::Literal(_), Self::Literal(_)] => condition.subject(),
                [then, otherwise] => then.subject().or_else(|| otherwise.subject()),
            },
            _ => None,
        }
    }

    /// Visits this text and every text that it may choose.
    pub fn visit(&self, visitor: &mut impl FnMut(&Self)) {
        visitor(self);
        if let Self::Choice(_, texts) = self {
            texts.iter().for_each(|choice| choice.visit(visitor));
        }
    }
}

pub fn pointee<'a>(record: &Record<'a>, field: usize) -> Option<&'a [u8]> {
    Some(record.section(section::POINTEE, field as u16)?.data)
}

/// As in `trace_print_flags_seq`, each name takes its bits away, so `GFP_KERNEL` hides its parts.
fn put_flags(out: &mut Vec<u8>, mut bits: u64, separator: &Snippet, table: &NameTable) {
    for (mask, name) in table {
        if bits == 0 {
            return;
        }
        if bits & mask == *mask {
            bits &= !mask;
            name.put(out);
            if bits != 0 {
                separator.put(out);
            }
        }
    }
    if bits != 0 {
        out.put_hex(bits);
    }
}
