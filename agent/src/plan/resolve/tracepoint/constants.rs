//! Many a `print fmt` names enum constants whose values the kernel left out. BTF has them.

use std::collections::HashSet;

use tripline_stream::decode::{format, print};
use tripline_stream::model::catalog::{EventKind, EventType, Tracepoint};

use crate::host::kernel::btf::KernelTypes;

/// Writes those constants' values into the formats, where a replay on another host will find them too.
pub fn define_constants(events: &mut [EventType], types: &KernelTypes) {
    let mut tracepoints =
        Vec::from_iter(events.iter_mut().filter_map(|event| match &mut event.kind {
            EventKind::Tracepoint(tracepoint) => Some(tracepoint),
            _ => None,
        }));
    tracepoints
        .retain(|tracepoint| !print::constants(format::print_fmt(&tracepoint.format)).is_empty());
    // A module's own constants come first, since the kernel may use their names for others.
    let is_in = |types: &KernelTypes, tracepoint: &Tracepoint| {
        types.tracepoint_type(&tracepoint.name).is_ok()
    };
    let mut elsewhere =
        Vec::from_iter(tracepoints.iter_mut().filter(|tracepoint| !is_in(types, tracepoint)));
    let mut modules = types.modules();
    while !elsewhere.is_empty()
        && let Some(module) = modules.next()
    {
        let own = elsewhere.extract_if(.., |tracepoint| is_in(&module, tracepoint));
        define(own.map(|it| &mut it.format).collect(), &module);
    }
    define(tracepoints.into_iter().map(|it| &mut it.format).collect(), types);
}

fn define(formats: Vec<&mut String>, types: &KernelTypes) {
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
