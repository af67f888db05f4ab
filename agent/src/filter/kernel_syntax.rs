//! A filter for the kernel's own evaluator, which is all that a counter has. Whatever that would
//! read differently from our programs is refused.

use super::parse::{Comparison, Node, Operator};
use super::{Error, Expression, compare, compile, operand};
use crate::model::catalog::{EventKind, EventType, Place, Type};
use crate::model::task_field::TaskField;

/// Takes the same arguments as [`super::compile`].
pub fn for_counting(
    event: &EventType,
    own: &[Expression],
    shared: &[Expression],
) -> Result<Option<String>, Error> {
    let all = own.iter().chain(shared.iter().filter(|it| it.applies_to(event)));
    compile::all_of(all.clone(), event)?;
    let text = joined(all.map(|it| &it.root), "&&", event)?;
    Ok((!text.is_empty()).then_some(text))
}

fn joined<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    operator: &str,
    event: &EventType,
) -> Result<String, Error> {
    let part = |node: &Node| -> Result<_, Error> {
        Ok(match node {
            Node::Not(inner) => format!("!({})", joined([&**inner], "", event)?),
            Node::All(nodes) => format!("({})", joined(nodes, "&&", event)?),
            Node::Any(nodes) => format!("({})", joined(nodes, "||", event)?),
            Node::Compare(it) => comparison(it, event).map_err(|what| Error::Mismatch {
                event: event.name.clone(),
                field: it.field.clone(),
                reason: format!(
                    "a counter cannot test {what}; `tripline trace --format summary` can"
                ),
            })?,
        })
    };
    Ok(nodes.into_iter().map(part).collect::<Result<Vec<_>, _>>()?.join(operator))
}

fn comparison(comparison: &Comparison, event: &EventType) -> Result<String, &'static str> {
    let Comparison { field, operator, value, .. } = comparison;
    let operand = operand::find(event, field).ok_or("this field")?;
    let name = match TaskField::named(field) {
        _ if event.fields.iter().any(|it| it.name == *field) => field,
        Some(TaskField::Comm) => "COMM",
        Some(TaskField::Cpu) => "CPU",
        _ => return Err("an array's element or a task's ids"),
    };
    let spelling = operator.spelling();
    if operand.ty == Type::Text {
        let quote = ['"', '\''].into_iter().find(|&quote| !value.contains(quote));
        return match (operand.place, quote) {
            (Place::Text { .. }, _) => Err("a string in a program's memory"),
            (_, None) => Err("a string with both kinds of quote"),
            (_, Some(quote)) => Ok(format!("{name} {spelling} {quote}{value}{quote}")),
        };
    }
    let number = compare::integer(value, &operand.ty).ok_or("one field against another")?;
    let Place::Fixed { size, .. } = operand.place else { return Err("this field") };
    let is_signed = matches!(
        operand.ty,
        Type::Int { signed: true } | Type::Enum { signed: true, .. } | Type::SyscallResult
    );
    let span = 1i128 << (8 * size);
    let range = if is_signed { -span / 2..span / 2 } else { 0..span };
    let is_ordering = !matches!(operator, Operator::Equal | Operator::NotEqual | Operator::AnyBit);
    // The kernel sees each argument of a system call as 64 unsigned bits.
    if matches!(event.kind, EventKind::SyscallEnter(_)) && is_signed && (number < 0 || is_ordering)
    {
        return Err("the sign of a system call's argument");
    } else if !range.contains(&number) {
        return Err("a number that the field cannot hold");
    }
    Ok(format!("{name} {spelling} {number}"))
}

impl Operator {
    fn spelling(self) -> &'static str {
        super::parse::OPERATORS.iter().find(|it| it.1 == self).map_or("", |it| it.0)
    }
}
