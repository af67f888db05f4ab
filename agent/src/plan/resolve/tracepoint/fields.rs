//! From a declaration in a `format` file to a field of the catalog.

use tripline_stream::decode::c_type;
use tripline_stream::decode::format::{Declaration, Shape};
use tripline_stream::decode::print::Print;
use tripline_stream::model::catalog::{EventType, Field, Place, TRACEPOINT_PREFIX, Type};

/// `print` is the event's `print fmt`, which alone tells a string from bytes or a mask.
pub fn field(declared: &Declaration, print: &str) -> Option<Field> {
    let offset = declared.offset.checked_sub(TRACEPOINT_PREFIX as u16)?;
    let fixed = Place::Fixed { offset, size: declared.size };
    let (place, ty) = match declared.shape {
        Shape::Scalar => (fixed, scalar(declared)),
        Shape::Array(length) => (fixed, fixed_array(declared, length)),
        Shape::DataLoc => (Place::DataLoc { offset }, dynamic_array(declared, print, "__get_")),
        Shape::RelLoc => (Place::RelLoc { offset }, dynamic_array(declared, print, "__get_rel_")),
    };
    Some(Field { name: declared.name.into(), place, ty })
}

/// An array of `char` may hold a UUID or an address, which does not end at a NUL.
pub fn find_binary_chars(event: &mut EventType, print: &str) {
    let may_have_some = ["%pU", "%pI", "%pM", "%*ph", "__print_hex"]
        .iter()
        .any(|conversion| print.contains(conversion));
    if may_have_some && let Some(print) = Print::of(event) {
        for field in &mut event.fields {
            if field.ty == Type::Text && print.shows_bytes_of(&field.name) {
                field.ty = Type::Array { element_size: 1, signed: false };
            }
        }
    }
}

fn scalar(declared: &Declaration) -> Type {
    match declared.size {
        8 if c_type::is_pointer(declared.c_type) => Type::Pointer,
        1 if declared.c_type == "bool" => Type::Bool,
        1 | 2 | 4 | 8 => Type::Int { signed: declared.signed },
        _ => Type::Array { element_size: 1, signed: false },
    }
}

fn fixed_array(declared: &Declaration, length: Option<u16>) -> Type {
    if c_type::unqualified(declared.c_type) == "char" {
        return Type::Text;
    }
    array(declared, length.and_then(|length| declared.size.checked_div(length)))
}

fn dynamic_array(declared: &Declaration, print: &str, getter: &str) -> Type {
    let read_as = |what| print.contains(&format!("{getter}{what}({})", declared.name));
    let is_char = c_type::unqualified(declared.c_type) == "char";
    if declared.c_type == "cpumask_t" || read_as("bitmask") || read_as("cpumask") {
        Type::CpuMask
    } else if read_as("str") || (is_char && !read_as("dynamic_array")) {
        Type::Text
    } else {
        array(declared, None)
    }
}

/// Elements of an unknown size are shown as their bytes.
fn array(declared: &Declaration, element_size: Option<u16>) -> Type {
    match element_size.or(c_type::integer(declared.c_type).map(|(size, _)| size)) {
        Some(size @ (1 | 2 | 4 | 8)) => Type::Array {
            element_size: size as u8,
            signed: declared.signed && declared.c_type != "char",
        },
        _ => Type::Array { element_size: 1, signed: false },
    }
}
