//! A position in an event list, and errors that point at a part of it.

use std::fmt;
use std::ops::Range;

/// How many characters an error shows on each side of the bad part.
const CONTEXT: usize = 60;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub struct SpecError {
    pub message: String,
    pub input: String,
    /// The bytes of `input` that are wrong. It is empty where something is missing.
    pub span: Range<usize>,
}

impl fmt::Display for SpecError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let visible = |text: &str| -> Vec<char> {
            text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
        };
        let before = visible(&self.input[..self.span.start]);
        let before = &before[before.len().saturating_sub(CONTEXT)..];
        let bad = self.input[self.span.clone()].chars().count().clamp(1, CONTEXT);
        let rest = visible(&self.input[self.span.start..]);
        let line: String = before.iter().chain(rest.iter().take(bad + CONTEXT)).collect();
        write!(f, "{}\n  {line}\n  {}{}", self.message, " ".repeat(before.len()), "^".repeat(bad))
    }
}

pub(super) type Parsed<T> = Result<T, SpecError>;

#[derive(Clone, Copy)]
pub(super) struct SpecCursor<'a> {
    input: &'a str,
    pub at: usize,
}

impl<'a> SpecCursor<'a> {
    pub fn new(input: &'a str) -> Self {
        Self { input, at: 0 }
    }

    pub fn rest(&self) -> &'a str {
        &self.input[self.at..]
    }

    pub fn since(&self, start: usize) -> &'a str {
        &self.input[start..self.at]
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.rest().starts_with(token);
        self.at += if found { token.len() } else { 0 };
        found
    }

    pub fn expect(&mut self, token: &str, what: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(what)) }
    }

    pub fn take_while(&mut self, keep: impl Fn(char) -> bool) -> &'a str {
        let start = self.at;
        self.at += self.rest().find(|c| !keep(c)).unwrap_or(self.rest().len());
        self.since(start)
    }

    pub fn skip_space(&mut self) {
        self.take_while(|c| c.is_whitespace() || c == '\u{feff}');
    }

    /// Takes a run of at least one of these characters.
    pub fn word(&mut self, what: &str, keep: impl Fn(char) -> bool) -> Parsed<&'a str> {
        match self.take_while(keep) {
            "" => Err(self.expected(what)),
            word => Ok(word),
        }
    }

    /// Takes anything between single or double quotes, if a quote comes next.
    pub fn quoted(&mut self) -> Parsed<Option<&'a str>> {
        let start = self.at;
        let Some(quote) = ["\"", "'"].into_iter().find(|quote| self.eat(quote)) else {
            return Ok(None);
        };
        let text = self.take_while(|c| !quote.starts_with(c) && !c.is_control());
        match (self.eat(quote), text) {
            (false, _) => Err(self.error_since(start, "this quote is not closed")),
            (true, "") => Err(self.error_since(start, "there is nothing between these quotes")),
            (true, _) => Ok(Some(text)),
        }
    }

    pub fn quoted_or_word(&mut self, what: &str, keep: impl Fn(char) -> bool) -> Parsed<&'a str> {
        self.quoted()?.map_or_else(|| self.word(what, keep), Ok)
    }

    /// Takes a name in a program, which is quoted or is identifiers joined by `::`.
    pub fn symbol(&mut self, what: &str, keep: impl Fn(char) -> bool) -> Parsed<&'a str> {
        if let Some(text) = self.quoted()? {
            return Ok(text);
        }
        let start = self.at;
        self.word(what, &keep)?;
        while self.eat("::") {
            self.word("a name after `::`", &keep)?;
        }
        Ok(self.since(start))
    }

    pub fn number(&mut self, what: &str) -> Parsed<u64> {
        let start = self.at;
        parse_number(self.word(what, char::is_alphanumeric)?).ok_or_else(|| {
            self.error_since(start, format!("{what} is a decimal or 0x number of at most 64 bits"))
        })
    }

    pub fn expected(&self, what: &str) -> SpecError {
        let next = self.rest().chars().next().map_or(0, char::len_utf8);
        self.error(self.at..self.at + next, format!("expected {what}"))
    }

    pub fn error_since(&self, start: usize, message: impl Into<String>) -> SpecError {
        self.error(start..self.at, message)
    }

    pub fn error(&self, span: Range<usize>, message: impl Into<String>) -> SpecError {
        SpecError { message: message.into(), input: self.input.to_owned(), span }
    }
}

/// Parses a decimal or `0x` number, as events and sysfs spell them.
pub fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}
