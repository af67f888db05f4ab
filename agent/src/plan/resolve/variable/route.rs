//! Follows members and elements through types, whichever format describes them.

use tripline_stream::model::catalog::Type;

use super::Error;
use crate::plan::resolve::route::{Hop, Route, ValueLayout};
use crate::plan::resolve::symbol::Listed;
use crate::spec::event::PathStep;

/// How deep types may nest, so that a type that contains itself ends.
pub const MAX_DEPTH: usize = 64;
/// How many unnamed members and base classes are searched for one name.
const MAX_SEARCHED: usize = 4096;

pub trait Types {
    type Id: Copy;

    /// What a type is, under any typedefs and qualifiers.
    fn shape(&self, id: Self::Id) -> Result<TypeShape<Self::Id>, Error>;
}

pub enum TypeShape<Id> {
    Scalar {
        size: u64,
        ty: Type,
    },
    /// `target` is `None` for `void`.
    Pointer {
        size: u64,
        target: Option<Id>,
    },
    Array {
        element: Id,
        len: Option<u64>,
    },
    Record {
        size: u64,
        members: Vec<TypeMember<Id>>,
    },
}

pub struct TypeMember<Id> {
    /// `None` for a base class, or an anonymous structure or union.
    pub name: Option<String>,
    pub ty: Id,
    pub bit_offset: u64,
    pub bit_width: Option<u64>,
}

/// What a route's first address is the address of.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// The address is that of the thing named.
    Object,
    /// The address is the one that the thing named points at.
    Pointee,
}

/// The route along `steps` from `name`, where there is a `ty`.
pub fn route<T: Types>(
    types: &T,
    name: &str,
    start: Start,
    mut ty: T::Id,
    steps: &[PathStep],
) -> Result<Route, Error> {
    let (mut name, mut hops) = (name.to_owned(), vec![]);
    let (mut bit_offset, mut bit_width) = (0u64, None);
    for (position, step) in steps.iter().enumerate() {
        let mut shape = match step {
            PathStep::Member(_) => types.shape(ty)?,
            _ => unwrapped(types, ty)?,
        };
        if position == 0 && start == Start::Pointee {
            shape = TypeShape::Array { element: ty, len: None };
        } else if let TypeShape::Pointer { size, target } = shape {
            hops.push(Hop { offset: bit_offset / 8, size, name: name.clone() });
            let element = target.ok_or_else(|| Error::VoidPointer(name.clone()))?;
            (ty, bit_offset, shape) = (element, 0, TypeShape::Array { element, len: None });
        } else if let PathStep::Arrow(member) = step {
            return Err(Error::NotPointer { name, member: member.clone() });
        }
        let offset;
        (ty, offset, bit_width) = match (step, shape) {
            (&PathStep::Index(index), TypeShape::Array { element, len }) => {
                if let Some(len) = len.filter(|&len| len > 0 && index >= len) {
                    return Err(Error::OutOfBounds { name, index, len });
                }
                let bits =
                    size(types, element)?.checked_mul(index).and_then(|it| it.checked_mul(8));
                (element, bits.ok_or(Error::Overflow)?, None)
            }
            (PathStep::Index(_), _) => return Err(Error::NotArray(name)),
            (PathStep::Member(wanted) | PathStep::Arrow(wanted), _) => {
                let member = member(types, ty, &name, wanted)?;
                (member.ty, member.bit_offset, member.bit_width)
            }
        };
        bit_offset = bit_offset.checked_add(offset).ok_or(Error::Overflow)?;
        name += &step.to_string();
    }
    let mut value = value(types, ty)?;
    if let Some(width) = bit_width.filter(|&it| it > 0) {
        let shift = bit_offset % 8;
        value.size = shift.saturating_add(width).div_ceil(8);
        value.bits = (value.size <= 8).then_some((shift as u8, width as u8));
        value.ty = value.ty.filter(|_| value.bits.is_some());
    }
    Ok(Route { hops, offset: bit_offset / 8, value })
}

/// Searches breadth first, so that a class's own member hides one of its bases'.
fn member<T: Types>(
    types: &T,
    ty: T::Id,
    owner: &str,
    wanted: &str,
) -> Result<TypeMember<T::Id>, Error> {
    let mut queue = std::collections::VecDeque::from([(ty, 0u64)]);
    let mut names = vec![];
    for _ in 0..MAX_SEARCHED {
        let Some((ty, base)) = queue.pop_front() else { break };
        let TypeShape::Record { members, .. } = types.shape(ty)? else { continue };
        let is_wrapper = members.len() == 1;
        for mut member in members {
            member.bit_offset = member.bit_offset.checked_add(base).ok_or(Error::Overflow)?;
            match &member.name {
                // Rust calls a tuple's fields `__0` and so on.
                Some(name)
                    if name == wanted
                        || name.strip_prefix("__") == Some(wanted)
                            && wanted.parse::<u8>().is_ok() =>
                {
                    return Ok(member);
                }
                Some(name) => names.push(name.clone()),
                None => {}
            }
            if member.name.is_none() || is_wrapper {
                queue.push_back((member.ty, member.bit_offset));
            }
        }
    }
    let (name, member) = (owner.to_owned(), wanted.to_owned());
    Err(match names.is_empty() {
        true => Error::NoMembers(name),
        false => Error::NoSuchMember { name, member, members: Listed(names) },
    })
}

/// Sees through wrappers that add no bytes, such as atomics, cells and `unique_ptr`.
fn unwrapped<T: Types>(types: &T, ty: T::Id) -> Result<TypeShape<T::Id>, Error> {
    let mut shape = types.shape(ty)?;
    for _ in 0..MAX_DEPTH {
        let TypeShape::Record { size: whole, members } = &shape else { break };
        let mut filling = members.iter().filter(|member| {
            member.bit_offset == 0
                && member.bit_width.is_none()
                && size(types, member.ty).is_ok_and(|it| it == *whole)
        });
        let (Some(only), None) = (filling.next(), filling.next()) else { break };
        shape = types.shape(only.ty)?;
    }
    Ok(shape)
}

pub fn size<T: Types>(types: &T, mut ty: T::Id) -> Result<u64, Error> {
    let mut count = 1u64;
    for _ in 0..MAX_DEPTH {
        match types.shape(ty)? {
            TypeShape::Scalar { size, .. }
            | TypeShape::Pointer { size, .. }
            | TypeShape::Record { size, .. } => {
                return count.checked_mul(size).ok_or(Error::Overflow);
            }
            TypeShape::Array { element, len } => {
                (ty, count) =
                    (element, count.checked_mul(len.unwrap_or(0)).ok_or(Error::Overflow)?);
            }
        }
    }
    Err(Error::Overflow)
}

pub fn value<T: Types>(types: &T, id: T::Id) -> Result<ValueLayout, Error> {
    let ty = match unwrapped(types, id)? {
        TypeShape::Scalar { size: 1 | 2 | 4 | 8, ty } => Some(ty),
        TypeShape::Pointer { .. } => Some(Type::Pointer),
        TypeShape::Array { element, .. } => match types.shape(element)? {
            TypeShape::Scalar { size: size @ (1 | 2 | 4 | 8), ty: Type::Int { signed } } => {
                Some(Type::Array { element_size: size as u8, signed })
            }
            _ => None,
        },
        _ => None,
    };
    Ok(ValueLayout { size: size(types, id)?, ty, bits: None })
}
