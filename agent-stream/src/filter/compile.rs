//! Binds an expression to an event's fields, and lays its tests out in the order that they run.

use tripline_common::filter::{ACCEPT, MAX_TESTS, REJECT, Test, kind};
use tripline_common::record::{COMM_LEN, HEADER_LEN};
use zerocopy::FromZeros;

use super::compare::Bits;
use super::compiled::Filter;
use super::glob::GlobToken;
use super::logic::Logic;
use super::operand::FilterOperand;
use super::parse::{Comparison, FilterNode, FilterOperator};
use super::{Error, Expression, automaton, compare, glob, operand, satisfy};
use crate::model::catalog::{EventType, Place, TRACEPOINT_PREFIX, Type};

/// Refuses a filter that no hit could pass.
pub fn all_of<'a>(
    expressions: impl IntoIterator<Item = &'a Expression>,
    event: &'a EventType,
) -> Result<Filter, Error> {
    let expressions = Vec::from_iter(expressions);
    let mut binder = Binder { event, filter: Filter::default(), comparisons: 0, literals: vec![] };
    let logic =
        Logic::All(binder.bind_each(expressions.iter().map(|expression| &expression.root))?);
    if logic.tests() > MAX_TESTS as usize {
        return Err(Error::TooManyTests);
    }
    logic.lay_out(ACCEPT, REJECT, &mut binder.filter.tests);
    if !satisfy::can_accept(&binder.filter, &binder.literals) {
        let texts =
            Vec::from_iter(expressions.iter().map(|expression| format!("{:?}", expression.text)));
        let hint = if texts.len() > 1 { ". Every filter must hold; || allows either" } else { "" };
        let (event, text) = (event.name.clone(), texts.join(" and "));
        return Err(Error::Contradiction { event, text, hint });
    }
    Ok(binder.filter)
}

struct Binder<'a> {
    event: &'a EventType,
    filter: Filter,
    comparisons: u32,
    /// The start state and the text of each `==` and `!=` on text.
    literals: Vec<(u32, &'a str)>,
}

impl<'a> Binder<'a> {
    fn bind_each(
        &mut self,
        nodes: impl Iterator<Item = &'a FilterNode>,
    ) -> Result<Vec<Logic>, Error> {
        nodes.map(|node| self.bind(node)).collect()
    }

    fn bind(&mut self, node: &'a FilterNode) -> Result<Logic, Error> {
        Ok(match node {
            FilterNode::Compare(comparison) => self.comparison(comparison)?,
            FilterNode::Not(inner) => self.bind(inner)?.not(),
            FilterNode::All(nodes) => Logic::All(self.bind_each(nodes.iter())?),
            FilterNode::Any(nodes) => Logic::Any(self.bind_each(nodes.iter())?),
        })
    }

    fn comparison(&mut self, comparison: &'a Comparison) -> Result<Logic, Error> {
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
        let (negated, tokens) = self.tokens(comparison).map_err(mismatch.clone())?;
        let test = text_test(comparison, &operand, &tokens).map_err(mismatch)?;
        let matches = self.pattern(comparison, &tokens, test)?;
        Ok(if negated { matches.not() } else { matches })
    }

    /// The field that an unquoted value names.
    fn other_field(&self, comparison: &Comparison) -> Option<FilterOperand> {
        operand::find(self.event, &comparison.value).filter(|_| !comparison.quoted)
    }

    fn number(&self, comparison: &Comparison, operand: &FilterOperand) -> Result<Logic, String> {
        let &Comparison { operator, ref value, ref mask, .. } = comparison;
        let bits = Bits::of(operand).ok_or("only numbers, array elements and text compare")?;
        let other = self.other_field(comparison);
        if operand.ty == Type::Float || other.as_ref().is_some_and(|other| other.ty == Type::Float)
        {
            if other.is_some() || mask.is_some() {
                return Err("a float compares only with a constant, and has no bits".into());
            }
            let number = value.parse().ok().filter(|number: &f64| number.is_finite());
            let number = number.ok_or(format!("it is a number, and {value:?} is not"))?;
            return bits.compare_float(operator, number);
        }
        let integer = |text| {
            compare::integer(text, &operand.ty)
                .ok_or_else(|| compare::no_integer(text, &operand.ty))
        };
        match (mask, integer(value), other.as_ref().and_then(Bits::of)) {
            (Some(mask), value, _) => bits.compare_masked(integer(mask)?, operator, value?),
            (None, Err(_), Some(other)) => bits.compare_fields(operator, other),
            (None, value, _) => {
                bits.compare(operator, compare::as_argument(self.event, operand, operator, value?))
            }
        }
    }

    /// Whether a match makes the comparison false, and what to match.
    fn tokens(&self, comparison: &Comparison) -> Result<(bool, Vec<GlobToken>), String> {
        let Comparison { operator, value, mask, .. } = comparison;
        if self.other_field(comparison).is_some_and(|other| other.ty == Type::Text) {
            return Err(format!("two texts cannot be compared; quote {value} to mean that word"));
        }
        Ok(match (operator, value.strip_prefix('!'), mask) {
            (FilterOperator::Matches, Some(pattern), None) => (true, glob::pattern(pattern)?),
            (FilterOperator::Matches, None, None) => (false, glob::pattern(value)?),
            (FilterOperator::Equal, _, None) => (false, glob::literal(value)?),
            (FilterOperator::NotEqual, _, None) => (true, glob::literal(value)?),
            _ => return Err("it is text, which takes ==, != or ~".into()),
        })
    }

    fn pattern(
        &mut self,
        of: &'a Comparison,
        tokens: &[GlobToken],
        test: Test,
    ) -> Result<Logic, Error> {
        let rows = of.automaton.get_or_init(|| automaton::build(tokens).unwrap_or_default());
        if rows.is_empty() || self.filter.transitions.len() + rows.len() > automaton::MAX_STATES {
            return Err(Error::TooManyStates);
        }
        let start_state = automaton::START + self.filter.add_automaton(rows);
        if of.operator != FilterOperator::Matches {
            self.literals.push((start_state, &of.value));
        }
        Ok(Logic::Test(Test { start_state, ..test }))
    }
}

/// A test that finds the text, and has no pattern yet.
fn text_test(
    comparison: &Comparison,
    operand: &FilterOperand,
    tokens: &[GlobToken],
) -> Result<Test, String> {
    let at = |offset: u16| operand.base.saturating_add(offset);
    let (kind, offset, other) = match operand.place {
        Place::Fixed { offset, size } => {
            // The kernel cuts a task's name to fit, with its NUL.
            let room = usize::from(size) - usize::from(usize::from(size) == COMM_LEN);
            if tokens.iter().filter(|token| !matches!(token, GlobToken::Star)).count() > room {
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
