//! A field's value in a record.

use tripline_common::record::{section, state};

use crate::model::catalog::{Field, Place, TRACEPOINT_PREFIX, Type};
use crate::model::record::{Record, until_nul};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    /// The value was unreadable when the event fired, or lies beyond what the record holds.
    Unknown,
    Signed(i64),
    Unsigned(u64),
    /// A `bool` that holds anything but 0 or 1 is `Unsigned`.
    Bool(bool),
    Float(f64),
    Pointer(u64),
    Text {
        bytes: &'a [u8],
        cut: bool,
    },
    Array(Array<'a>),
    CpuMask(CpuMask<'a>),
}

impl Value<'_> {
    /// An `i128` is wide enough to compare signed values with unsigned ones.
    #[inline]
    pub fn as_integer(self) -> Option<i128> {
        match self {
            Self::Signed(number) => Some(number.into()),
            Self::Unsigned(number) | Self::Pointer(number) => Some(number.into()),
            Self::Bool(truth) => Some(truth.into()),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Array<'a> {
    pub bytes: &'a [u8],
    pub element_size: u8,
    pub signed: bool,
}

impl<'a> Array<'a> {
    pub fn elements(self) -> impl Iterator<Item = Value<'a>> {
        let size = self.element_size.clamp(1, 8);
        let element = Integer::new(0, 0, 8 * size, self.signed);
        self.bytes.chunks_exact(size.into()).filter_map(move |bytes| element?.value(bytes))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuMask<'a>(pub &'a [u8]);

impl CpuMask<'_> {
    pub fn cpus(self) -> impl Iterator<Item = u64> {
        let bytes = (0..).step_by(8).zip(self.0).filter(|(_, byte)| **byte != 0);
        bytes.flat_map(|(first, byte)| {
            (0..8).filter(move |bit| byte >> bit & 1 != 0).map(move |bit| first + bit)
        })
    }
}

/// Reads one fixed-place number; worth keeping when it is read from many records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Integer {
    offset: u16,
    /// The bytes that the payload must have from `offset`.
    len: u8,
    /// Shifting the word at `offset` up and then down leaves the field.
    up: u8,
    down: u8,
    pub signed: bool,
}

impl Integer {
    /// `None` for text, arrays and masks. A float is read as its bits.
    pub fn of(field: &Field) -> Option<Self> {
        let signed = match field.ty {
            Type::Int { signed } | Type::Enum { signed, .. } => signed,
            Type::SyscallResult => true,
            Type::Bool | Type::Pointer | Type::Float => false,
            Type::Text | Type::Array { .. } | Type::CpuMask => return None,
        };
        match field.place {
            Place::Fixed { offset, size: size @ ..=8 } => {
                Self::new(offset, 0, 8 * size as u8, signed)
            }
            Place::Bits { offset, shift, width } => Self::new(offset, shift, width, signed),
            _ => None,
        }
    }

    fn new(offset: u16, shift: u8, width: u8, signed: bool) -> Option<Self> {
        let end = shift.checked_add(width).filter(|&end| end <= 64 && width > 0)?;
        Some(Self { offset, len: end.div_ceil(8), up: 64 - end, down: 64 - width, signed })
    }

    pub fn width(self) -> u8 {
        64 - self.down
    }

    /// The field's bits, extended to 64 by its sign.
    #[inline(always)]
    pub fn bits(self, payload: &[u8]) -> Option<u64> {
        let rest = payload.get(self.offset.into()..)?;
        let word = match rest.first_chunk() {
            Some(word) => u64::from_le_bytes(*word),
            None => {
                let bytes = rest.get(..self.len.into())?;
                bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
            }
        };
        let top = word << self.up;
        Some(if self.signed { (top as i64 >> self.down) as u64 } else { top >> self.down })
    }

    #[inline]
    fn value(self, payload: &[u8]) -> Option<Value<'static>> {
        let bits = self.bits(payload)?;
        Some(if self.signed { Value::Signed(bits as i64) } else { Value::Unsigned(bits) })
    }
}

#[inline]
pub fn value<'a>(field: &Field, record: &Record<'a>) -> Value<'a> {
    let found = match field.ty {
        Type::Text => locate(field.place, record).map(|(bytes, cut)| {
            let text = until_nul(bytes);
            Value::Text { bytes: text, cut: cut && text.len() == bytes.len() }
        }),
        Type::Array { element_size, signed } => {
            bytes(field, record).map(|bytes| Value::Array(Array { bytes, element_size, signed }))
        }
        Type::CpuMask => bytes(field, record).map(|bytes| Value::CpuMask(CpuMask(bytes))),
        _ => number(field, record.payload()),
    };
    found.unwrap_or(Value::Unknown)
}

/// The bytes of a `char[16]` field.
#[inline(always)]
pub fn short_text<'a>(field: &Field, record: &Record<'a>) -> Option<&'a [u8; 16]> {
    let (Type::Text, Place::Fixed { offset, size: 16 }) = (&field.ty, field.place) else {
        return None;
    };
    record.payload().get(offset.into()..)?.first_chunk()
}

/// All of a field's bytes, unless some are missing.
#[inline]
pub fn bytes<'a>(field: &Field, record: &Record<'a>) -> Option<&'a [u8]> {
    locate(field.place, record).and_then(|(bytes, cut)| (!cut).then_some(bytes))
}

#[inline]
fn number(field: &Field, payload: &[u8]) -> Option<Value<'static>> {
    let integer = Integer::of(field)?;
    Some(match (&field.ty, integer.value(payload)?) {
        (Type::Pointer, Value::Unsigned(bits)) => Value::Pointer(bits),
        (Type::Bool, Value::Unsigned(bit @ ..=1)) => Value::Bool(bit == 1),
        (Type::Float, Value::Unsigned(bits)) => Value::Float(match integer.width() {
            32 => f32::from_bits(bits as u32).into(),
            64 => f64::from_bits(bits),
            _ => return None,
        }),
        (_, plain) => plain,
    })
}

/// The bytes that the record has of a place, and whether more were due.
#[inline]
fn locate<'a>(place: Place, record: &Record<'a>) -> Option<(&'a [u8], bool)> {
    let payload = record.payload();
    let location = |offset: u16| {
        let word = u32::from_le_bytes(*payload.get(offset.into()..)?.first_chunk()?) as usize;
        Some((word & 0xffff, word >> 16))
    };
    let (start, len) = match place {
        Place::Fixed { offset, size } => (offset.into(), size.into()),
        Place::DataLoc { offset } => match location(offset)? {
            (_, 0) => (0, 0),
            (start, len) => (start.checked_sub(TRACEPOINT_PREFIX)?, len),
        },
        Place::RelLoc { offset } => {
            let (start, len) = location(offset)?;
            (usize::from(offset) + size_of::<u32>() + start, len)
        }
        Place::Text { index } => {
            let text = record.section(section::TEXT, index)?;
            return (text.state != state::UNREADABLE)
                .then_some((text.data, text.state == state::CUT));
        }
        Place::Bits { .. } => return None,
    };
    let rest = payload.get(start..).filter(|rest| !rest.is_empty() || len == 0)?;
    Some((&rest[..len.min(rest.len())], rest.len() < len))
}

#[cfg(test)]
mod tests {
    use tripline_common::record::Header;

    use super::*;
    use crate::model::record::RecordWriter;

    #[track_caller]
    fn check(payload: &[u8], place: Place, ty: Type, expected: Value) {
        let mut bytes = Vec::new();
        RecordWriter::new(&mut bytes, Header::default(), payload);
        let field = Field { name: "it".into(), place, ty };
        assert_eq!(value(&field, &Record::parse(&bytes).unwrap()), expected);
    }

    #[test]
    fn numbers_have_their_width_and_sign() {
        let fixed = |offset, size| Place::Fixed { offset, size };
        let (signed, unsigned) = (Type::Int { signed: true }, Type::Int { signed: false });
        let register = 0x1234_5678_ffff_ff9c_u64.to_le_bytes();
        check(&register, fixed(0, 4), signed.clone(), Value::Signed(-100));
        check(&register, fixed(0, 2), unsigned.clone(), Value::Unsigned(0xff9c));
        check(&register, fixed(6, 2), signed.clone(), Value::Signed(0x1234));
        check(&register, fixed(6, 4), unsigned, Value::Unknown);
        check(&register, Place::Bits { offset: 0, shift: 2, width: 3 }, signed, Value::Signed(-1));
        check(&1.5f32.to_le_bytes(), fixed(0, 4), Type::Float, Value::Float(1.5));
        check(&[1], fixed(0, 1), Type::Bool, Value::Bool(true));
        check(&[7], fixed(0, 1), Type::Bool, Value::Unsigned(7));
    }

    #[test]
    fn dynamic_text_is_found_cut_or_unknown() {
        let text = |bytes, cut| Value::Text { bytes, cut };
        let (data, rel) = (Place::DataLoc { offset: 0 }, Place::RelLoc { offset: 0 });
        check(b"\x0c\0\x03\0ab\0junk", data, Type::Text, text(b"ab", false));
        check(b"\x01\0\x03\0-ab\0", rel, Type::Text, text(b"ab", false));
        check(b"\x0c\0\x09\0abc", data, Type::Text, text(b"abc", true));
        check(b"\x0c\0\x09\0", data, Type::Text, Value::Unknown);
        check(b"\x02\0\x01\0", data, Type::Text, Value::Unknown);
    }
}
