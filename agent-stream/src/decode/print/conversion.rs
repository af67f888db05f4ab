//! One `%` conversion of the kernel's `printf`, bound to its arguments.

use super::address::Address;
use super::number::{CType, IntExpr, IntNode};
use super::parse::CTerm;
use super::text;
use super::text::TextExpr;
use crate::decode;
use crate::decode::put::Put;
use crate::decode::{escape, plain};
use crate::model::catalog::Field;
use crate::model::record::Record;

/// A width can come from a record, and must not blow a line up.
const MAX_WIDTH: u64 = 256;

#[derive(Clone, Debug)]
pub struct Conversion {
    pub kind: ConversionKind,
    left_aligned: bool,
    zero_filled: bool,
    width: Option<IntExpr>,
    precision: Option<IntExpr>,
}

#[derive(Clone, Debug)]
pub enum ConversionKind {
    Decimal(IntExpr, CType),
    /// A number in the base that the conversion's letter names; `%p` is `%#lx`.
    Digits {
        number: IntExpr,
        ty: CType,
        letter: u8,
        prefixed: bool,
    },
    Character(IntExpr),
    Text(TextExpr),
    Symbol {
        field: usize,
        address: IntExpr,
        with_offset: bool,
    },
    Address {
        address: Address,
        position: usize,
        field: Field,
    },
}

/// The text of a conversion, after its `%`.
pub struct ConversionSpec<'a> {
    flags: &'a [u8],
    width: &'a [u8],
    precision: Option<&'a [u8]>,
    length: &'a [u8],
    letter: u8,
    extension: &'a [u8],
}

impl<'a> ConversionSpec<'a> {
    pub fn take(format: &mut &'a [u8]) -> Option<Self> {
        fn span<'a>(format: &mut &'a [u8], wanted: impl Fn(&u8) -> bool) -> &'a [u8] {
            let (taken, rest) =
                format.split_at(format.iter().take_while(|byte| wanted(byte)).count());
            *format = rest;
            taken
        }
        let count = |byte: &u8| byte.is_ascii_digit() || *byte == b'*';
        let flags = span(format, |byte| b"-+ #0".contains(byte));
        let width = span(format, count);
        let precision =
            (!span(format, |byte| *byte == b'.').is_empty()).then(|| span(format, count));
        let length = span(format, |byte| b"hlLzZtj".contains(byte));
        let letter = *format.split_off_first()?;
        let extension = span(format, |byte| letter == b'p' && byte.is_ascii_alphanumeric());
        Some(Self { flags, width, precision, length, letter, extension })
    }

    /// Takes this conversion's arguments, whether or not they can be evaluated.
    pub fn bind(&self, arguments: &mut impl Iterator<Item = Option<CTerm>>) -> Option<Conversion> {
        let mut count = |text: &[u8]| match text {
            b"" => Some(None),
            b"*" => Some(Some(arguments.next()??.number()?)),
            _ => {
                Some(Some(IntExpr::constant(str::from_utf8(text).ok()?.parse().ok()?, CType::INT)))
            }
        };
        let (width, precision) = (count(self.width), count(self.precision.unwrap_or_default()));
        let (term, mut width, precision) = (arguments.next()??, width?, precision?);
        let ty = |signed| match self.length {
            b"hh" => CType { width: 8, signed },
            b"h" => CType { width: 16, signed },
            b"" => CType { width: 32, signed },
            _ => CType { width: 64, signed },
        };
        let kind = match self.letter {
            b'd' | b'i' | b'u' => ConversionKind::Decimal(term.number()?, ty(self.letter != b'u')),
            letter @ (b'x' | b'X' | b'o') => {
                let prefixed = self.flags.contains(&b'#');
                ConversionKind::Digits { number: term.number()?, ty: ty(false), letter, prefixed }
            }
            b'c' => ConversionKind::Character(term.number()?),
            b's' => ConversionKind::Text(term.text()?),
            b'p' => pointer(self.extension, term, &mut width)?,
            _ => return None,
        };
        let (left_aligned, zero_filled) = (self.flags.contains(&b'-'), self.flags.contains(&b'0'));
        Some(Conversion { kind, left_aligned, zero_filled, width, precision })
    }
}

/// Some extensions take the width as their data's length.
fn pointer(extension: &[u8], term: CTerm, width: &mut Option<IntExpr>) -> Option<ConversionKind> {
    Some(match (extension, term) {
        (b"" | b"x" | b"K", CTerm::Number(number)) => ConversionKind::Digits {
            number,
            ty: CType::UNSIGNED_LONG,
            letter: b'x',
            prefixed: true,
        },
        ([style @ (b's' | b'S' | b'f' | b'F' | b'B'), ..], CTerm::Number(address)) => {
            let with_offset = style.is_ascii_uppercase();
            ConversionKind::Symbol { field: address.as_field()?, address, with_offset }
        }
        (b"b" | b"bl", CTerm::Bytes(_, field)) => {
            *width = None;
            ConversionKind::Text(TextExpr::Cpus(field))
        }
        ([b'h', style @ ..], CTerm::Bytes(_, field)) => {
            let separator: &[u8] = match style {
                b"C" => b":",
                b"D" => b"-",
                b"N" => b"",
                _ => b" ",
            };
            ConversionKind::Text(TextExpr::Hex { field, len: width.take()?, separator })
        }
        (_, CTerm::Bytes(position, field)) => {
            ConversionKind::Address { address: Address::parse(extension)?, position, field }
        }
        _ => return None,
    })
}

impl Conversion {
    #[inline(always)]
    pub fn put(&self, out: &mut Vec<u8>, record: &Record) -> Option<()> {
        if self.width.is_none() && self.precision.is_none() {
            return self.kind.put(out, record, usize::MAX);
        }
        self.put_padded(out, record)
    }

    #[inline(never)]
    fn put_padded(&self, out: &mut Vec<u8>, record: &Record) -> Option<()> {
        let count = |number: &Option<IntExpr>| number.as_ref()?.evaluate(record);
        let (width, precision) = (count(&self.width).unwrap_or(0), count(&self.precision));
        let start = out.len();
        self.kind.put(out, record, precision.map_or(usize::MAX, |limit| limit as usize))?;

        let width = width.min(MAX_WIDTH) as usize;
        if matches!(self.kind, ConversionKind::Decimal(..) | ConversionKind::Digits { .. }) {
            let prefix = match out[start..] {
                [b'-', ..] => 1,
                [b'0', b'x' | b'X', ..] => 2,
                _ => 0,
            };
            let filled = if self.zero_filled && !self.left_aligned { width } else { 0 };
            let digits = precision.unwrap_or(0).min(MAX_WIDTH) as usize;
            plain::align_right(
                out,
                start + prefix,
                digits.max(filled.saturating_sub(prefix)),
                b'0',
            );
        }
        if self.left_aligned {
            out.resize(out.len().max(start + width), b' ');
        } else {
            plain::align_right(out, start, width, b' ');
        }
        Some(())
    }
}

impl ConversionKind {
    #[inline(always)]
    fn put(&self, out: &mut Vec<u8>, record: &Record, limit: usize) -> Option<()> {
        match self {
            Self::Decimal(number, ty) => match ty.wrap(number.evaluate(record)?) {
                bits if ty.signed => out.put_signed(bits as i64),
                bits => out.put_unsigned(bits),
            },
            Self::Text(TextExpr::Field(field))
                if limit >= 16
                    && decode::short_text(field, record)
                        .is_some_and(|text| escape::short_and_plain(out, text)) => {}
            Self::Digits { number, ty, letter, prefixed } => {
                let (start, bits) = (out.len(), ty.wrap(number.evaluate(record)?));
                match (letter, prefixed) {
                    (b'o', true) if bits != 0 => out.put_display(format_args!("0{bits:o}")),
                    (b'o', _) => out.put_display(format_args!("{bits:o}")),
                    (_, true) => out.put_hex(bits),
                    (_, false) => out.put_hex_digits(bits),
                }
                if *letter == b'X' {
                    out[start..].make_ascii_uppercase();
                }
            }
            Self::Character(number) => escape::text(out, &[number.evaluate(record)? as u8]),
            Self::Text(text) => text.put(out, record, limit)?,
            Self::Symbol { field, address, with_offset } => match text::pointee(record, *field) {
                Some(symbol) if *with_offset => escape::text(out, symbol),
                Some(symbol) => escape::text(out, symbol.split(|&byte| byte == b'+').next()?),
                None => out.put_hex(address.evaluate(record)?),
            },
            Self::Address { address, field, .. } => {
                address.put(out, decode::bytes(field, record)?)?
            }
        }
        Some(())
    }

    /// The field whose value this puts into words.
    pub fn subject(&self) -> Option<usize> {
        match self {
            Self::Character(number @ IntExpr { node: IntNode::Choice(_), .. }) => number.subject(),
            Self::Text(text) => text.subject(),
            Self::Symbol { field, .. } | Self::Address { position: field, .. } => Some(*field),
            _ => None,
        }
    }
}
