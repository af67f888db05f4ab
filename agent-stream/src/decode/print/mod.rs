//! A tracepoint's `print fmt`: a C `printf` call, compiled once and evaluated for each record.

mod address;
mod conversion;
mod number;
mod parse;
mod text;
mod token;

use self::conversion::{Conversion, ConversionKind, ConversionSpec};
use self::text::TextExpr;
use self::token::CToken;
use super::put::Snippet;
use super::{escape, format};
use crate::model::catalog::{EventKind, EventType, Field};
use crate::model::record::Record;

#[derive(Clone, Debug)]
pub struct Print {
    /// Each conversion, after the text that precedes it. `None` cannot be evaluated.
    pieces: Vec<(Snippet, Option<Conversion>)>,
    tail: Snippet,
}

/// What a pointer field points at, which only the traced kernel can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pointee {
    /// Its `POINTEE` section is `name+0x1f`.
    Symbol,
    String,
}

impl Print {
    /// System calls have none: their formats show every argument as a hexadecimal `long`.
    pub fn of(event: &EventType) -> Option<Self> {
        match &event.kind {
            EventKind::Tracepoint(tracepoint) if tracepoint.system != "syscalls" => {
                Self::compile(format::print_fmt(&tracepoint.format), &event.fields)
            }
            _ => None,
        }
    }

    pub fn compile(source: &str, fields: &[Field]) -> Option<Self> {
        let tokens = token::tokenize(source)?;
        let parts = token::split_at_commas(&tokens);
        let [[CToken::Text(format)], arguments @ ..] = &parts[..] else { return None };
        let mut arguments = arguments.iter().map(|tokens| parse::argument(tokens, fields));

        let (mut format, mut pieces, mut text) = (format.trim_ascii_end(), Vec::new(), Vec::new());
        while let Some(&byte) = format.split_off_first() {
            if byte != b'%' {
                text.push(byte);
            } else if let Some(rest) = format.strip_prefix(b"%") {
                format = rest;
                text.push(byte);
            } else {
                let conversion = ConversionSpec::take(&mut format)?.bind(&mut arguments);
                pieces.push((visible(&std::mem::take(&mut text)), conversion));
            }
        }
        Some(Self { pieces, tail: visible(&text) })
    }

    /// Whether every argument can be evaluated from a record.
    pub fn is_complete(&self) -> bool {
        self.pieces.iter().all(|(_, conversion)| conversion.is_some())
    }

    /// Appends one line's worth of safe text; or nothing, and then returns false.
    pub fn put(&self, out: &mut Vec<u8>, record: &Record) -> bool {
        let start = out.len();
        for (before, conversion) in &self.pieces {
            before.put(out);
            if conversion.as_ref().and_then(|conversion| conversion.put(out, record)).is_none() {
                out.truncate(start);
                return false;
            }
        }
        self.tail.put(out);
        true
    }

    /// The first run of conversions that puts one field into words, as `%s%s` does `prev_state`.
    pub fn naming(&self, field: usize) -> Option<Self> {
        let names =
            |piece: &Option<Conversion>| piece.as_ref().and_then(|piece| piece.kind.subject());
        let mut from = self.pieces.iter().skip_while(|(_, piece)| names(piece) != Some(field));
        let first = (Snippet::default(), from.next()?.1.clone());
        let more =
            from.take_while(|(before, piece)| before.is_empty() && names(piece) == Some(field));
        let pieces = std::iter::once(first).chain(more.cloned()).collect();
        Some(Self { pieces, tail: Snippet::default() })
    }

    /// The fields, by position, whose records need a `POINTEE` section.
    pub fn pointees(&self) -> Vec<(usize, Pointee)> {
        let mut found = Vec::new();
        for kind in self.conversions() {
            match kind {
                ConversionKind::Symbol { field, .. } => found.push((*field, Pointee::Symbol)),
                ConversionKind::Text(text) => text.visit(&mut |text| {
                    if let TextExpr::Pointee { field, .. } = text {
                        found.push((*field, Pointee::String));
                    }
                }),
                _ => {}
            }
        }
        found.sort_unstable();
        found.dedup_by_key(|(field, _)| *field);
        found
    }

    /// Whether this shows a field as an address or in hexadecimal, and so not as a string.
    pub fn shows_bytes_of(&self, name: &str) -> bool {
        self.conversions().any(|kind| {
            matches!(kind, ConversionKind::Address { field, .. } | ConversionKind::Text(TextExpr::Hex { field, .. })
                if field.name == name)
        })
    }

    fn conversions(&self) -> impl Iterator<Item = &ConversionKind> {
        self.pieces.iter().filter_map(|(_, piece)| Some(&piece.as_ref()?.kind))
    }
}

/// The words in capitals that a `print fmt` uses as values, as slices of it.
pub fn constants(source: &str) -> Vec<&str> {
    let words = token::tokenize(source).into_iter().flatten().filter_map(|token| match token {
        CToken::Word(word) if word != "REC" && !word.contains(char::is_lowercase) => Some(word),
        _ => None,
    });
    words.collect()
}

/// A literal of the format, which may come from a file, as safe text on one line.
fn visible(text: &[u8]) -> Snippet {
    let spaced = text.iter().map(|&byte| if byte.is_ascii_whitespace() { b' ' } else { byte });
    Snippet::new(|out| escape::text(out, &spaced.collect::<Vec<_>>()))
}
