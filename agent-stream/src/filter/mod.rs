//! From a filter's text to the tests that the kernel and replay both run.

mod automaton;
mod compare;
mod compile;
pub mod compiled;
mod glob;
mod kernel_syntax;
mod logic;
mod operand;
mod parse;
mod satisfy;
#[cfg(test)]
mod tests;

use tripline_common::filter::MAX_TESTS;

use self::compiled::Filter;
pub use self::kernel_syntax::for_counting;
use self::parse::FilterNode;
use crate::model::catalog::EventType;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("bad filter: expected {expected}\n  {text}\n  {caret:>column$}", caret = '^')]
    Syntax { text: String, column: usize, expected: &'static str },
    #[error("{event} has no field {field:?}; it has {known}")]
    UnknownField { event: String, field: String, known: String },
    #[error("no event has all the fields of the filter {0:?}")]
    AppliesToNothing(String),
    #[error("cannot filter {event} on {field}: {reason}")]
    Mismatch { event: String, field: String, reason: String },
    #[error("no hit of {event} can pass {text}: its comparisons contradict each other{hint}")]
    Contradiction { event: String, text: String, hint: &'static str },
    #[error("the filter is longer than {} bytes", parse::MAX_LEN)]
    TooLong,
    #[error("the filter nests more than {} deep", parse::MAX_DEPTH)]
    TooDeep,
    #[error(
        "an event's filters may make {MAX_TESTS} comparisons; one with a float counts twice, and one with braces once for each choice"
    )]
    TooManyTests,
    #[error("the filter's patterns need more than {} states to match", automaton::MAX_STATES)]
    TooManyStates,
}

pub struct Expression {
    text: String,
    root: FilterNode,
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self, Error> {
        Ok(Self { text: text.to_owned(), root: parse::expression(text)? })
    }

    pub fn parse_all(texts: &[String]) -> Result<Vec<Self>, Error> {
        texts.iter().map(|text| Self::parse(text)).collect()
    }

    /// Whether the event has every field that this names.
    pub fn applies_to(&self, event: &EventType) -> bool {
        self.root.all(&|comparison| operand::find(event, &comparison.field).is_some())
    }

    /// A filter given for all events must not be a typo that filters none.
    pub fn check_applies<'a>(
        &self,
        mut events: impl Iterator<Item = &'a EventType> + Clone,
    ) -> Result<(), Error> {
        if events.clone().any(|event| self.applies_to(event)) {
            return Ok(());
        }
        match (events.next(), events.next()) {
            (Some(only), None) => compile::all_of([self], only).map(drop),
            _ => Err(Error::AppliesToNothing(self.text.clone())),
        }
    }
}

/// All of `own`, and those of `shared` that apply to the event. `None` keeps everything.
pub fn compile(
    event: &EventType,
    own: &[Expression],
    shared: &[Expression],
) -> Result<Option<Filter>, Error> {
    let shared = shared.iter().filter(|expression| expression.applies_to(event));
    let filter = compile::all_of(own.iter().chain(shared), event)?;
    Ok((!filter.tests.is_empty()).then_some(filter))
}
