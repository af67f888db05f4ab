//! Many a `print fmt` names enum constants whose values the kernel left out. BTF has them.

use std::collections::HashSet;

use crate::decode::print;
use crate::host::btf::KernelTypes;
use crate::host::tracefs::format;
use crate::model::catalog::{EventKind, EventType};

/// Writes their values into the formats, where a replay on another host will find them too.
pub fn define_constants(events: &mut [EventType], types: &KernelTypes) {
    let formats = events.iter_mut().filter_map(|event| match &mut event.kind {
        EventKind::Tracepoint(it) => Some(&mut it.format),
        _ => None,
    });
    let formats: Vec<_> = formats.collect();
    let names = formats.iter().flat_map(|text| print::constants(format::print_fmt(text)));
    let names: HashSet<_> = names.collect();
    if names.is_empty() {
        return;
    }
    let values = types.enumerators(&names);
    for text in formats {
        let known = print::constants(format::print_fmt(text)).into_iter().filter_map(|name| {
            let start = name.as_ptr().addr() - text.as_ptr().addr();
            Some((start..start + name.len(), values.get(name)?))
        });
        for (place, value) in Vec::from_iter(known).into_iter().rev() {
            text.replace_range(place, &format!("({value})"));
        }
    }
}
