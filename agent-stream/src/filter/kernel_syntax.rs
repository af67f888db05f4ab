//! A filter for the kernel's own evaluator, which is all that a counter has. Whatever that would
//! read differently from our programs is refused.

use std::ops::Range;

use super::parse::{Comparison, FilterNode, FilterOperator};
use super::{Error, Expression, compare, compile, operand};
use crate::model::catalog::{EventKind, EventType, Place, Type};
use crate::model::task_field::TaskField;

/// Takes the same arguments as [`super::compile`].
pub fn for_counting(
    event: &EventType,
    own: &[Expression],
    shared: &[Expression],
) -> Result<Option<String>, Error> {
    let all = own.iter().chain(shared.iter().filter(|expression| expression.applies_to(event)));
    compile::all_of(all.clone(), event)?;
    let text = joined(all.map(|expression| &expression.root), "&&", event)?;
    Ok((!text.is_empty()).then_some(text))
}

fn joined<'a>(
    nodes: impl IntoIterator<Item = &'a FilterNode>,
    operator: &str,
    event: &EventType,
) -> Result<String, Error> {
    let part = |node: &FilterNode| -> Result<_, Error> {
        Ok(match node {
            FilterNode::Not(inner) => format!("!({})", joined([&**inner], "", event)?),
            FilterNode::All(nodes) => format!("({})", joined(nodes, "&&", event)?),
            FilterNode::Any(nodes) => format!("({})", joined(nodes, "||", event)?),
            FilterNode::Compare(compared) => {
                comparison(compared, event).map_err(|what| Error::Mismatch {
                    event: event.name.clone(),
                    field: compared.field.clone(),
                    reason: format!(
                        "a counter cannot test {what}; `tripline trace --format summary` can"
                    ),
                })?
            }
        })
    };
    Ok(nodes.into_iter().map(part).collect::<Result<Vec<_>, _>>()?.join(operator))
}

fn comparison(comparison: &Comparison, event: &EventType) -> Result<String, &'static str> {
    let Comparison { field, operator, value, mask, .. } = comparison;
    let operand = operand::find(event, field).ok_or("this field")?;
    let name = match TaskField::named(field) {
        _ if event.fields.iter().any(|own| own.name == *field) => field,
        Some(TaskField::Comm) => "COMM",
        Some(TaskField::Cpu) => "CPU",
        _ => return Err("an array's element or a task's ids"),
    };
    let spelling = operator.spelling();
    if operand.ty == Type::Text {
        let quote = ['"', '\''].into_iter().find(|&quote| !value.contains(quote));
        let value =
            if *operator == FilterOperator::Matches { as_glob(value) } else { value.clone() };
        return match (operand.place, quote) {
            (Place::Text { .. }, _) => Err("a string in a program's memory"),
            (_, None) => Err("a string with both kinds of quote"),
            (_, Some(quote)) => Ok(format!("{name} {spelling} {quote}{value}{quote}")),
        };
    }
    let number = compare::integer(value, &operand.ty).ok_or("one field against another")?;
    let number = compare::as_argument(event, &operand, *operator, number);
    let Place::Fixed { size, .. } = operand.place else { return Err("this field") };
    let is_signed = matches!(
        operand.ty,
        Type::Int { signed: true } | Type::Enum { signed: true, .. } | Type::SyscallResult
    );
    let span = 1i128 << (8 * size);
    let range = if is_signed { -span / 2..span / 2 } else { 0..span };
    if !range.contains(&number) {
        return Err("a number that the field cannot hold");
    }
    let is_argument = is_signed && matches!(event.kind, EventKind::SyscallEnter(_));
    if is_argument && mask.is_none() && *operator != FilterOperator::AnyBit {
        return Ok(signed_argument(name, range, *operator, number));
    } else if is_argument && number < 0 {
        return Err("a mask with the sign's bit");
    }
    let Some(mask) = mask else { return Ok(format!("{name} {spelling} {number}")) };
    // The kernel has only "any of these bits".
    let mask = compare::integer(mask, &operand.ty).filter(|mask| (0..range.end).contains(mask));
    let clear = mask.ok_or("a mask with the sign's bit")? & !number;
    let set = (0..u64::BITS).map(|bit| number & 1 << bit).filter(|&bit| bit != 0);
    let tests = set.map(|bit| format!("{name} & {bit}"));
    let tests = Vec::from_iter(tests.chain((clear != 0).then(|| format!("!({name} & {clear})"))));
    Ok(format!(
        "{}({})",
        if *operator == FilterOperator::NotEqual { "!" } else { "" },
        tests.join("&&")
    ))
}

/// Keeps `filter_parse_regex` from its shortcuts. It takes a pattern that starts with a digit for
/// plain text, and `regex_match_end` looks for a suffix at the end of an array and not of its
/// string.
fn as_glob(pattern: &str) -> String {
    let (not, glob) = pattern.split_at(pattern.starts_with('!').into());
    let prefix = match glob.as_bytes() {
        [b'0'..=b'9', ..] => "\\",
        [b'*', _, ..] => "*",
        _ => "",
    };
    [not, prefix, glob].concat()
}

/// The kernel sees each argument of a system call as 64 unsigned bits, in which a negative `int` is
/// extended either with its sign or with zeroes.
fn signed_argument(
    name: &str,
    range: Range<i128>,
    operator: FilterOperator,
    number: i128,
) -> String {
    let (low, high) = match operator {
        FilterOperator::Less => (range.start, number - 1),
        FilterOperator::AtMost => (range.start, number),
        FilterOperator::Greater => (number + 1, range.end - 1),
        FilterOperator::AtLeast => (number, range.end - 1),
        _ => (number, number),
    };
    let negative = |wrap: i128| (low + wrap, high.min(-1) + wrap);
    let parts = [(low.max(0), high), negative(2 * range.end), negative(1 << 64)];
    let parts = parts.iter().filter(|(low, high)| low <= high);
    let parts = parts.map(|(low, high)| format!("({name} >= {low} && {name} <= {high})"));
    let not = if operator == FilterOperator::NotEqual { "!" } else { "" };
    format!("{not}({})", Vec::from_iter(parts).join("||"))
}

impl FilterOperator {
    fn spelling(self) -> &'static str {
        super::parse::OPERATORS.iter().find(|entry| entry.1 == self).map_or("", |entry| entry.0)
    }
}
