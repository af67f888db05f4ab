//! The values that a probe reads, and their types.

use tripline_common::probe as shared;
use tripline_common::probe::MAX_ARGUMENTS;
use tripline_stream::model::catalog::Type;

use super::Error;
use crate::plan::resolve::abi::{Arch, ArgumentPlace, Passing, Returned, ValueSource};
use crate::plan::resolve::route::ValueLayout;
use crate::spec::event::{EventSpec, EventTerm};

const RESULT: &str = "retval";
pub const TYPES: &str = "u8, u16, u32, u64, s8, s16, s32, s64, bool, ptr and str";

#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    /// Its position among the function's or the marker's arguments. A result has none.
    pub number: Option<usize>,
    /// This is `None` if the value is where a kernel program cannot read it.
    pub operand: Option<ValueSource>,
    /// How many of the operand's bytes belong to the value.
    pub size: u8,
    /// `Text` is the string that the operand points at.
    pub ty: Type,
}

impl Argument {
    fn new(number: Option<usize>, operand: ValueSource, value: Option<&ValueLayout>) -> Self {
        let typed = value.and_then(|value| Some((value.size as u8, value.ty.clone()?)));
        let (size, ty) = typed.unwrap_or((8, Type::Int { signed: true }));
        Self { number, operand: Some(operand), size, ty }
    }

    pub fn name(&self) -> String {
        self.number.map_or(RESULT.into(), |it| format!("arg{it}"))
    }
}

/// Describes a place where registers need not follow the convention, so only a term reads one.
pub fn only_on_request() -> Passing {
    Passing {
        arguments: vec![],
        is_known: true,
        next_register: Some(0),
        result: Returned::Doubtful,
    }
}

/// A function's result or arguments, less those that no register or stack slot is known to hold.
pub fn of_function(
    spec: &EventSpec,
    is_return: bool,
    is_go: bool,
    passing: &Passing,
) -> Vec<Argument> {
    let is_requested =
        |argument: &Argument| spec.terms.iter().any(|term| term.key == argument.name());
    if is_return {
        let result = |value| Argument::new(None, Arch::HOST.result(), value);
        return Vec::from_iter(match &passing.result {
            Returned::Integer(value) => Some(result(Some(value))),
            Returned::Undescribed => Some(result(None)),
            Returned::Doubtful => Some(result(None)).filter(is_requested),
            Returned::Nothing => None,
        });
    }
    let register = |position: usize| Arch::HOST.arguments(is_go).nth(position);
    let argument = |number: usize| match passing.arguments.get(number) {
        Some(known) => {
            let (location, value) = known.as_ref()?;
            let operand = match *location {
                ArgumentPlace::Register(position) => register(position.into())?,
                ArgumentPlace::Stack(offset) => Arch::HOST.on_stack(offset),
                ArgumentPlace::Constant(constant) => {
                    ValueSource { constant, ..ValueSource::default() }
                }
            };
            Some(Argument::new(Some(number), operand, Some(value)))
        }
        None if !passing.is_known => Some(Argument::new(Some(number), register(number)?, None)),
        None => {
            let position = usize::from(passing.next_register?) + number - passing.arguments.len();
            Some(Argument::new(Some(number), register(position)?, None)).filter(is_requested)
        }
    };
    (0..MAX_ARGUMENTS).filter_map(argument).collect()
}

/// Gives the type that a term names to the argument that it names.
pub fn retype(term: &EventTerm, arguments: &mut [Argument]) -> Result<(), Error> {
    let named = term.value.as_deref().and_then(named_type);
    let (size, ty) = named.ok_or_else(|| Error::NoSuchType(term.key.clone()))?;
    if let Some(argument) = arguments.iter_mut().find(|it| it.name() == term.key) {
        (argument.size, argument.ty) = (size, ty);
    }
    Ok(())
}

fn named_type(name: &str) -> Option<(u8, Type)> {
    match name {
        "str" => Some((8, Type::Text)),
        "ptr" => Some((8, Type::Pointer)),
        "bool" => Some((1, Type::Bool)),
        _ => {
            let bits: u8 = name.strip_prefix(['u', 's'])?.parse().ok()?;
            [8, 16, 32, 64]
                .contains(&bits)
                .then(|| (bits / 8, Type::Int { signed: name.starts_with('s') }))
        }
    }
}

pub fn describe(arguments: &[Argument], settings: &mut shared::Probe) {
    for (position, Argument { operand, size, ty, .. }) in arguments.iter().enumerate() {
        settings.strings |= u32::from(*ty == Type::Text) << position;
        let Some(operand) = operand.filter(|_| settings.readable as usize == position) else {
            continue;
        };
        settings.readable += 1;
        settings.operands[position] = shared::Operand {
            constant: operand.constant,
            base: operand.base.map_or(0, |it| it + 1),
            index: operand.index.map_or(0, |(it, _)| it + 1),
            scale: operand.index.map_or(0, |(_, it)| it),
            is_in_memory: operand.is_in_memory.into(),
            size: (*size).into(),
            is_signed: (*ty == Type::Int { signed: true }).into(),
        };
    }
}
