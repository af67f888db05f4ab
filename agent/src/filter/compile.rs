//! Binds an expression to an event's fields, and lays its tests out in the order that they run.

use tripline_common::filter::{ACCEPT, MAX_TESTS, REJECT, Test, kind};
use tripline_common::record::{COMM_LEN, HEADER_LEN};
use zerocopy::FromZeros;

use super::compare::{self, Bits};
use super::operand::{self, Operand};
use super::parse::{Comparison, Node, Operator};
use super::{Error, Expression, automaton};
use crate::model::catalog::{EventType, Place, TRACEPOINT_PREFIX, Type};
use crate::model::filter::Filter;

pub enum Logic {
    Test(Test),
    Not(Box<Logic>),
    All(Vec<Logic>),
    Any(Vec<Logic>),
}

impl Logic {
    pub fn not(self) -> Self {
        Self::Not(Box::new(self))
    }

    fn tests(&self) -> usize {
        match self {
            Self::Test(_) => 1,
            Self::Not(inner) => inner.tests(),
            Self::All(parts) | Self::Any(parts) => parts.iter().map(Self::tests).sum(),
        }
    }

    fn lay_out(&self, if_true: u32, if_false: u32, tests: &mut Vec<Test>) {
        match self {
            Self::Test(test) => tests.push(Test { if_true, if_false, ..*test }),
            Self::Not(inner) => inner.lay_out(if_false, if_true, tests),
            Self::All(parts) | Self::Any(parts) => {
                for (part, number) in parts.iter().zip(1..) {
                    let next = 1 << (tests.len() + part.tests());
                    match self {
                        _ if number == parts.len() => part.lay_out(if_true, if_false, tests),
                        Self::All(_) => part.lay_out(next, if_false, tests),
                        _ => part.lay_out(if_true, next, tests),
                    }
                }
            }
        }
    }
}

pub fn all_of<'a>(
    expressions: impl IntoIterator<Item = &'a Expression>,
    event: &EventType,
) -> Result<Filter, Error> {
    let mut binder = Binder { event, filter: Filter::default(), comparisons: 0 };
    let logic = Logic::All(binder.bind_each(expressions.into_iter().map(|it| &it.root))?);
    if logic.tests() > MAX_TESTS as usize {
        return Err(Error::TooManyTests);
    }
    logic.lay_out(ACCEPT, REJECT, &mut binder.filter.tests);
    Ok(binder.filter)
}

struct Binder<'a> {
    event: &'a EventType,
    filter: Filter,
    comparisons: u32,
}

impl Binder<'_> {
    fn bind_each<'a>(
        &mut self,
        nodes: impl Iterator<Item = &'a Node>,
    ) -> Result<Vec<Logic>, Error> {
        nodes.map(|node| self.bind(node)).collect()
    }

    fn bind(&mut self, node: &Node) -> Result<Logic, Error> {
        Ok(match node {
            Node::Compare(comparison) => self.comparison(comparison)?,
            Node::Not(inner) => self.bind(inner)?.not(),
            Node::All(nodes) => Logic::All(self.bind_each(nodes.iter())?),
            Node::Any(nodes) => Logic::Any(self.bind_each(nodes.iter())?),
        })
    }

    fn comparison(&mut self, comparison: &Comparison) -> Result<Logic, Error> {
        self.comparisons += 1;
        if self.comparisons > MAX_TESTS {
            return Err(Error::TooManyTests);
        }
        let (event, field) = (self.event.name.clone(), comparison.field.clone());
        let Some(operand) = operand::find(self.event, &field) else {
            return Err(Error::UnknownField { event, field, known: operand::names(self.event) });
        };
        let mismatch = |reason| Error::Mismatch { event, field, reason };
        if operand.ty != Type::Text {
            return self.number(comparison, &operand).map_err(mismatch);
        }
        let test = text_test(comparison, &operand).map_err(mismatch)?;
        self.pattern(comparison, test)
    }

    fn number(&self, comparison: &Comparison, operand: &Operand) -> Result<Logic, String> {
        let &Comparison { operator, ref value, quoted, .. } = comparison;
        let bits = Bits::of(operand).ok_or("only numbers, array elements and text compare")?;
        let not_a_number = || format!("it is a number, and {value:?} is not");
        if operand.ty == Type::Float {
            let value = value.parse().ok().filter(|it: &f64| it.is_finite());
            return bits.compare_float(operator, value.ok_or_else(not_a_number)?);
        }
        if let Some(value) = compare::integer(value, &operand.ty) {
            return bits.compare(operator, value);
        }
        let other = operand::find(self.event, value).filter(|it| !quoted && it.ty != Type::Float);
        bits.compare_fields(operator, other.as_ref().and_then(Bits::of).ok_or_else(not_a_number)?)
    }

    fn pattern(&mut self, comparison: &Comparison, test: Test) -> Result<Logic, Error> {
        let text = comparison.value.as_bytes();
        let (negated, build, text): (_, fn(_) -> _, _) = match (comparison.operator, text) {
            (Operator::Matches, [b'!', glob @ ..]) => (true, automaton::glob, glob),
            (Operator::Matches, _) => (false, automaton::glob, text),
            (operator, _) => (operator == Operator::NotEqual, automaton::literal, text),
        };
        let rows = comparison.automaton.get_or_init(|| build(text).unwrap_or_default());
        if rows.is_empty() || self.filter.transitions.len() + rows.len() > automaton::MAX_STATES {
            return Err(Error::TooManyStates);
        }
        let start_state = automaton::START + self.filter.add_automaton(rows);
        let matches = Logic::Test(Test { start_state, ..test });
        Ok(if negated { matches.not() } else { matches })
    }
}

/// A test that finds the text, and has no pattern yet.
fn text_test(comparison: &Comparison, operand: &Operand) -> Result<Test, String> {
    let is_literal = matches!(comparison.operator, Operator::Equal | Operator::NotEqual);
    if !is_literal && comparison.operator != Operator::Matches {
        return Err("it is text, which takes ==, != or ~".into());
    }
    let at = |offset: u16| operand.base.saturating_add(offset);
    let (kind, offset, other) = match operand.place {
        Place::Fixed { offset, size } => {
            // The kernel cuts a task's name to fit, with its NUL.
            let room = usize::from(size) - usize::from(usize::from(size) == COMM_LEN);
            if is_literal && comparison.value.len() > room {
                let value = &comparison.value;
                return Err(format!("it holds at most {room} bytes, so it is never {value:?}"));
            }
            (kind::FIXED_TEXT, at(offset), size)
        }
        Place::DataLoc { offset } => {
            (kind::LOCATED_TEXT, at(offset), (HEADER_LEN - TRACEPOINT_PREFIX) as u16)
        }
        Place::RelLoc { offset } => (kind::LOCATED_TEXT, at(offset), at(offset).saturating_add(4)),
        Place::Text { index } => (kind::SECTION_TEXT, 0, index),
        Place::Bits { .. } => return Err("it is not in whole bytes".into()),
    };
    Ok(Test { kind, offset, other, ..Test::new_zeroed() })
}
