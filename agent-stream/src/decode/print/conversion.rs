//! One `%` conversion of the kernel's `printf`, bound to its arguments.

use super::address::Address;
use super::number::{CType, Node, Number};
use super::parse::Term;
use super::text;
use super::text::Text;
use crate::decode;
use crate::decode::put::Put;
use crate::decode::{escape, plain};
use crate::model::catalog::Field;
use crate::model::record::Record;

/// A width can come from a record, and must not blow a line up.
const MAX_WIDTH: u64 = 256;

#[derive(Clone, Debug)]
pub struct Conversion {
    pub what: What,
    left_aligned: bool,
    zero_filled: bool,
    width: Option<Number>,
    precision: Option<Number>,
}

#[derive(Clone, Debug)]
pub enum What {
    Decimal(Number, CType),
    /// In the base that the conversion's letter names; `%p` is `%#lx`.
    Digits {
        number: Number,
        ty: CType,
        letter: u8,
        prefixed: bool,
    },
    Character(Number),
    Text(Text),
    Symbol {
        field: usize,
        address: Number,
        with_offset: bool,
    },
    Address {
        address: Address,
        position: usize,
        field: Field,
    },
}

/// The text of a conversion, after its `%`.
pub struct Spec<'a> {
    flags: &'a [u8],
    width: &'a [u8],
    precision: Option<&'a [u8]>,
    length: &'a [u8],
    letter: u8,
    extension: &'a [u8],
}

impl<'a> Spec<'a> {
    pub fn take(format: &mut &'a [u8]) -> Option<Self> {
        fn span<'a>(format: &mut &'a [u8], wanted: impl Fn(&u8) -> bool) -> &'a [u8] {
            let (taken, rest) = format.split_at(format.iter().take_while(|it| wanted(it)).count());
            *format = rest;
            taken
        }
        let count = |byte: &u8| byte.is_ascii_digit() || *byte == b'*';
        let flags = span(format, |it| b"-+ #0".contains(it));
        let width = span(format, count);
        let precision = (!span(format, |it| *it == b'.').is_empty()).then(|| span(format, count));
        let length = span(format, |it| b"hlLzZtj".contains(it));
        let letter = *format.split_off_first()?;
        let extension = span(format, |it| letter == b'p' && it.is_ascii_alphanumeric());
        Some(Self { flags, width, precision, length, letter, extension })
    }

    /// Takes this conversion's arguments, whether or not they can be evaluated.
    pub fn bind(&self, arguments: &mut impl Iterator<Item = Option<Term>>) -> Option<Conversion> {
        let mut count = |text: &[u8]| match text {
            b"" => Some(None),
            b"*" => Some(Some(arguments.next()??.number()?)),
            _ => Some(Some(Number::constant(str::from_utf8(text).ok()?.parse().ok()?, CType::INT))),
        };
        let (width, precision) = (count(self.width), count(self.precision.unwrap_or_default()));
        let (term, mut width, precision) = (arguments.next()??, width?, precision?);
        let ty = |signed| match self.length {
            b"hh" => CType { width: 8, signed },
            b"h" => CType { width: 16, signed },
            b"" => CType { width: 32, signed },
            _ => CType { width: 64, signed },
        };
        let what = match self.letter {
            b'd' | b'i' | b'u' => What::Decimal(term.number()?, ty(self.letter != b'u')),
            letter @ (b'x' | b'X' | b'o') => {
                let prefixed = self.flags.contains(&b'#');
                What::Digits { number: term.number()?, ty: ty(false), letter, prefixed }
            }
            b'c' => What::Character(term.number()?),
            b's' => What::Text(term.text()?),
            b'p' => pointer(self.extension, term, &mut width)?,
            _ => return None,
        };
        let (left_aligned, zero_filled) = (self.flags.contains(&b'-'), self.flags.contains(&b'0'));
        Some(Conversion { what, left_aligned, zero_filled, width, precision })
    }
}

/// Some extensions take the width as their data's length.
fn pointer(extension: &[u8], term: Term, width: &mut Option<Number>) -> Option<What> {
    Some(match (extension, term) {
        (b"" | b"x" | b"K", Term::Number(number)) => {
            What::Digits { number, ty: CType::UNSIGNED_LONG, letter: b'x', prefixed: true }
        }
        ([style @ (b's' | b'S' | b'f' | b'F' | b'B'), ..], Term::Number(address)) => {
            let with_offset = style.is_ascii_uppercase();
            What::Symbol { field: address.as_field()?, address, with_offset }
        }
        (b"b" | b"bl", Term::Bytes(_, field)) => {
            *width = None;
            What::Text(Text::Cpus(field))
        }
        ([b'h', style @ ..], Term::Bytes(_, field)) => {
            let separator: &[u8] = match style {
                b"C" => b":",
                b"D" => b"-",
                b"N" => b"",
                _ => b" ",
            };
            What::Text(Text::Hex { field, len: width.take()?, separator })
        }
        (_, Term::Bytes(position, field)) => {
            What::Address { address: Address::parse(extension)?, position, field }
        }
        _ => return None,
    })
}

impl Conversion {
    #[inline(always)]
    pub fn put(&self, out: &mut Vec<u8>, record: &Record) -> Option<()> {
        if self.width.is_none() && self.precision.is_none() {
            return self.what.put(out, record, usize::MAX);
        }
        self.put_padded(out, record)
    }

    #[inline(never)]
    fn put_padded(&self, out: &mut Vec<u8>, record: &Record) -> Option<()> {
        let count = |number: &Option<Number>| number.as_ref()?.evaluate(record);
        let (width, precision) = (count(&self.width).unwrap_or(0), count(&self.precision));
        let start = out.len();
        self.what.put(out, record, precision.map_or(usize::MAX, |it| it as usize))?;

        let width = width.min(MAX_WIDTH) as usize;
        if matches!(self.what, What::Decimal(..) | What::Digits { .. }) {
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

impl What {
    #[inline(always)]
    fn put(&self, out: &mut Vec<u8>, record: &Record, limit: usize) -> Option<()> {
        match self {
            Self::Decimal(number, ty) => match ty.wrap(number.evaluate(record)?) {
                bits if ty.signed => out.put_signed(bits as i64),
                bits => out.put_unsigned(bits),
            },
            Self::Text(Text::Field(field))
                if limit >= 16
                    && decode::short_text(field, record)
                        .is_some_and(|it| escape::short_and_plain(out, it)) => {}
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
            Self::Character(number @ Number { node: Node::Choice(_), .. }) => number.subject(),
            Self::Text(text) => text.subject(),
            Self::Symbol { field, .. } | Self::Address { position: field, .. } => Some(*field),
            _ => None,
        }
    }
}
