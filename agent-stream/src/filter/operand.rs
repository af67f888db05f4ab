//! What a name in a filter stands for.

use std::mem::offset_of;

use tripline_common::record::{COMM_LEN, HEADER_LEN, Header};

use crate::model::catalog::{EventType, Place, Type};
use crate::model::task_field::TaskField;

pub struct FilterOperand {
    pub place: Place,
    pub ty: Type,
    /// What the place's offset counts from.
    pub base: u16,
}

pub fn find(event: &EventType, name: &str) -> Option<FilterOperand> {
    own_field(event, name).or_else(|| element(event, name)).or_else(|| task_field(name))
}

pub fn names(event: &EventType) -> String {
    let own = event.fields.iter().map(|field| field.name.as_str());
    own.chain([TaskField::NAMES]).collect::<Vec<_>>().join(", ")
}

fn own_field(event: &EventType, name: &str) -> Option<FilterOperand> {
    let field = event.fields.iter().find(|field| field.name == name)?;
    Some(FilterOperand { place: field.place, ty: field.ty.clone(), base: HEADER_LEN as u16 })
}

/// Finds an element of an array, such as `args[2]`.
fn element(event: &EventType, name: &str) -> Option<FilterOperand> {
    let (name, index) = name.strip_suffix(']')?.split_once('[')?;
    let array = own_field(event, name)?;
    let (Place::Fixed { offset, size }, Type::Array { element_size, signed }) =
        (array.place, &array.ty)
    else {
        return None;
    };
    let start = index.parse::<u16>().ok()?.checked_mul((*element_size).into())?;
    let place = Place::Fixed { offset: offset.checked_add(start)?, size: (*element_size).into() };
    (start < size).then_some(FilterOperand {
        place,
        ty: Type::Int { signed: *signed },
        base: array.base,
    })
}

fn task_field(name: &str) -> Option<FilterOperand> {
    let number = |offset| (offset, size_of::<u32>(), Type::Int { signed: false });
    let (offset, size, ty) = match TaskField::named(name)? {
        TaskField::Pid => number(offset_of!(Header, pid)),
        TaskField::Tid => number(offset_of!(Header, tid)),
        TaskField::Uid => number(offset_of!(Header, uid)),
        TaskField::Cpu => number(offset_of!(Header, cpu)),
        TaskField::Comm => (offset_of!(Header, comm), COMM_LEN, Type::Text),
    };
    Some(FilterOperand {
        place: Place::Fixed { offset: offset as u16, size: size as u16 },
        ty,
        base: 0,
    })
}
