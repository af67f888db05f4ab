//! The tokens of the C that a `print fmt` is written in.

use super::number::CType;
use crate::decode::c_type;

/// The marks of two characters. Any other has one.
const PUNCTUATION: [&str; 9] = ["->", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||"];

#[derive(Clone, Debug, PartialEq)]
pub enum CToken<'a> {
    Word(&'a str),
    Number(u64, CType),
    /// Adjacent literals are joined.
    Text(Vec<u8>),
    Mark(&'a str),
}

pub fn tokenize(mut source: &str) -> Option<Vec<CToken<'_>>> {
    let mut tokens = Vec::new();
    loop {
        source = source.trim_start();
        let Some(first) = source.chars().next() else { return Some(tokens) };
        let (token, rest) = match first {
            '"' => literal(source).map(|(text, rest)| (CToken::Text(text), rest))?,
            '\'' => {
                let (text, rest) = literal(source)?;
                (CToken::Number((*text.first()?).into(), CType::INT), rest)
            }
            '0'..='9' | 'a'..='z' | 'A'..='Z' | '_' => {
                let end = source.find(|next: char| !next.is_ascii_alphanumeric() && next != '_');
                let (word, rest) = source.split_at(end.unwrap_or(source.len()));
                (number(word).unwrap_or(CToken::Word(word)), rest)
            }
            _ => {
                let pair = PUNCTUATION.iter().any(|mark| source.starts_with(mark));
                let (mark, rest) = source.split_at(if pair { 2 } else { first.len_utf8() });
                (CToken::Mark(mark), rest)
            }
        };
        source = rest;
        match (tokens.last_mut(), token) {
            (Some(CToken::Text(before)), CToken::Text(more)) => before.extend(more),
            (_, token) => tokens.push(token),
        }
    }
}

/// Splits at the commas that are outside all brackets.
pub fn split_at_commas<'t, 'a>(tokens: &'t [CToken<'a>]) -> Vec<&'t [CToken<'a>]> {
    let mut depth = 0;
    let parts = tokens.split(|token| {
        depth += nesting(token);
        depth == 0 && *token == CToken::Mark(",")
    });
    parts.collect()
}

pub fn nesting(token: &CToken) -> isize {
    match token {
        CToken::Mark("(" | "[" | "{") => 1,
        CToken::Mark(")" | "]" | "}") => -1,
        _ => 0,
    }
}

/// Reads from an opening quote to its partner.
fn literal(source: &str) -> Option<(Vec<u8>, &str)> {
    let mut bytes = source.bytes().enumerate();
    let (_, quote) = bytes.next()?;
    let mut text = Vec::new();
    loop {
        text.push(match bytes.next()? {
            (at, byte) if byte == quote => return Some((text, &source[at + 1..])),
            (_, b'\\') => match bytes.next()?.1 {
                b'n' => b'\n',
                b't' => b'\t',
                b'0' => 0,
                other => other,
            },
            (_, byte) => byte,
        });
    }
}

/// An integer constant has the first type that its suffix allows and that holds it.
fn number(word: &str) -> Option<CToken<'static>> {
    let digits = word.trim_end_matches(['u', 'U', 'l', 'L']);
    let suffix = &word[digits.len()..];
    let (value, radix) = c_type::constant(digits)?;
    let unsigned = suffix.contains(['u', 'U']);
    let largest_short = if unsigned || radix != 10 { u32::MAX } else { i32::MAX as u32 };
    let width = if suffix.contains(['l', 'L']) || value > largest_short.into() { 64 } else { 32 };
    Some(CToken::Number(value, CType { width, signed: !unsigned && value >> (width - 1) == 0 }))
}
