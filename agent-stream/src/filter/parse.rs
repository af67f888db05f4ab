//! The kernel's tracing syntax for filters.

use std::cell::OnceCell;

use tripline_common::filter::Transitions;

use super::{Error, glob};

pub const MAX_LEN: usize = 16 << 10;
pub const MAX_DEPTH: usize = 32;

pub enum FilterNode {
    Compare(Comparison),
    Not(Box<FilterNode>),
    All(Vec<FilterNode>),
    Any(Vec<FilterNode>),
}

impl FilterNode {
    fn lone_comparison(&self) -> Option<&Comparison> {
        match self {
            Self::Compare(comparison) => Some(comparison),
            Self::All(nodes) | Self::Any(nodes) if nodes.len() == 1 => nodes[0].lone_comparison(),
            _ => None,
        }
    }

    pub fn all(&self, holds: &impl Fn(&Comparison) -> bool) -> bool {
        match self {
            Self::Compare(comparison) => holds(comparison),
            Self::Not(node) => node.all(holds),
            Self::All(nodes) | Self::Any(nodes) => nodes.iter().all(|node| node.all(holds)),
        }
    }
}

#[derive(Clone)]
pub struct Comparison {
    pub field: String,
    /// The mask, which is the 3 in `flags & 3 == 1`.
    pub mask: Option<String>,
    pub operator: FilterOperator,
    pub value: String,
    pub quoted: bool,
    /// The automaton is built once, since a filter may serve thousands of events.
    pub automaton: OnceCell<Vec<Transitions>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FilterOperator {
    Equal,
    NotEqual,
    AtMost,
    AtLeast,
    Less,
    Greater,
    AnyBit,
    Matches,
}

/// Longer spellings come before their prefixes.
pub const OPERATORS: [(&str, FilterOperator); 8] = [
    ("==", FilterOperator::Equal),
    ("!=", FilterOperator::NotEqual),
    ("<=", FilterOperator::AtMost),
    (">=", FilterOperator::AtLeast),
    ("<", FilterOperator::Less),
    (">", FilterOperator::Greater),
    ("&", FilterOperator::AnyBit),
    ("~", FilterOperator::Matches),
];

pub fn expression(text: &str) -> Result<FilterNode, Error> {
    if text.len() > MAX_LEN {
        return Err(Error::TooLong);
    }
    let mut parser = FilterParser { text, rest: text.trim_start() };
    let node = parser.any(0)?;
    if parser.rest.is_empty() { Ok(node) } else { Err(parser.expected("&&, || or the end")) }
}

struct FilterParser<'a> {
    text: &'a str,
    /// The text that is left, which never starts with a space.
    rest: &'a str,
}

impl<'a> FilterParser<'a> {
    fn expected(&self, expected: &'static str) -> Error {
        let column = self.text[..self.text.len() - self.rest.len()].chars().count() + 1;
        Error::Syntax { text: self.text.replace(char::is_control, " "), column, expected }
    }

    fn skip(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest.trim_start();
        taken
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest.starts_with(token) && !self.skip(token.len()).is_empty()
    }

    fn word(&mut self, ends: impl Fn(char) -> bool, what: &'static str) -> Result<&'a str, Error> {
        match self.rest.find(ends).unwrap_or(self.rest.len()) {
            0 => Err(self.expected(what)),
            len => Ok(self.skip(len)),
        }
    }

    fn list(
        &mut self,
        separator: &str,
        item: impl Fn(&mut Self) -> Result<FilterNode, Error>,
    ) -> Result<Vec<FilterNode>, Error> {
        let mut nodes = vec![item(self)?];
        while self.eat(separator) {
            nodes.push(item(self)?);
        }
        Ok(nodes)
    }

    fn any(&mut self, depth: usize) -> Result<FilterNode, Error> {
        let all =
            |parser: &mut Self| parser.list("&&", |inner| inner.unary(depth)).map(FilterNode::All);
        self.list("||", all).map(FilterNode::Any)
    }

    fn unary(&mut self, depth: usize) -> Result<FilterNode, Error> {
        if depth > MAX_DEPTH {
            Err(Error::TooDeep)
        } else if self.eat("!") {
            Ok(FilterNode::Not(Box::new(self.unary(depth + 1)?)))
        } else if self.eat("(") {
            let node = self.any(depth + 1)?;
            if !self.eat(")") {
                return Err(self.expected("&&, || or )"));
            }
            match node.lone_comparison() {
                Some(inner) if inner.operator == FilterOperator::AnyBit => {
                    self.masked(inner.clone())
                }
                _ => Ok(node),
            }
        } else {
            match self.comparison()? {
                bits @ Comparison { operator: FilterOperator::AnyBit, .. } => self.masked(bits),
                glob @ Comparison { operator: FilterOperator::Matches, .. } => expand_braces(glob),
                other => Ok(FilterNode::Compare(other)),
            }
        }
    }

    /// `&` binds tighter than a comparison that follows it, as people mean and unlike C.
    fn masked(&mut self, bits: Comparison) -> Result<FilterNode, Error> {
        let Some(operator) = self.operator() else { return Ok(FilterNode::Compare(bits)) };
        let (value, quoted) = self.value()?;
        Ok(FilterNode::Compare(Comparison {
            mask: Some(bits.value),
            operator,
            value,
            quoted,
            ..bits
        }))
    }

    fn operator(&mut self) -> Option<FilterOperator> {
        (!self.rest.starts_with("&&")).then_some(())?;
        OPERATORS.into_iter().find(|(spelling, _)| self.eat(spelling)).map(|entry| entry.1)
    }

    fn comparison(&mut self) -> Result<Comparison, Error> {
        let in_name = |character: char| character.is_alphanumeric() || "_.[]".contains(character);
        let field = self.word(|character| !in_name(character), "a field's name")?.to_owned();
        let operator =
            self.operator().ok_or_else(|| self.expected("one of == != < <= > >= & ~"))?;
        let (value, quoted) = self.value()?;
        Ok(Comparison { field, mask: None, operator, value, quoted, automaton: OnceCell::new() })
    }

    /// Returns the value, and whether it was quoted.
    fn value(&mut self) -> Result<(String, bool), Error> {
        let quote = self.rest.chars().next().filter(|character| "\"'".contains(*character));
        let value = match quote {
            Some(quote) => {
                let len = self.rest[1..].find(quote);
                let len = len.ok_or_else(|| self.expected("this quote to be closed"))?;
                &self.skip(len + 2)[1..=len]
            }
            None => {
                // The `!` of a `!=` is no part of a mask before it.
                let ends = self.rest.find(|character: char| {
                    character.is_whitespace() || "()&|=".contains(character)
                });
                match ends.into_iter().chain(self.rest.find("!=")).min().unwrap_or(self.rest.len())
                {
                    0 => return Err(self.expected("a value")),
                    len => self.skip(len),
                }
            }
        };
        Ok((value.to_owned(), quote.is_some()))
    }
}

/// `f ~ *.{c,h}` is `f ~ *.c || f ~ *.h`, which a counter's filter can say too.
fn expand_braces(comparison: Comparison) -> Result<FilterNode, Error> {
    let patterns = glob::alternatives(&comparison.value).ok_or(Error::TooManyTests)?;
    let each = patterns
        .into_iter()
        .map(|value| FilterNode::Compare(Comparison { value, ..comparison.clone() }));
    Ok(if comparison.value.starts_with('!') {
        FilterNode::All(each.collect())
    } else {
        FilterNode::Any(each.collect())
    })
}
