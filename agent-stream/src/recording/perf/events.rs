//! A catalog for the events of a `perf.data` file.

use std::collections::HashSet;

use perf_event_open_sys::bindings as abi;

use super::metadata::PerfMetadata;
use crate::model::catalog::{Catalog, EventKind, EventType, Field, Place, Type};
use crate::perf_format::generic_events;
use crate::recording::Error;
use crate::recording::schema::MAX_EVENTS;

/// Makes an event from a tracepoint's system and format.
pub type Describe = fn(&str, &str) -> Option<EventType>;

/// Also returns each attribute's event number; a dummy event has none.
pub fn catalog(
    metadata: &PerfMetadata,
    describe: Describe,
) -> Result<(Catalog, Vec<Option<u16>>), Error> {
    if metadata.attributes.len() > MAX_EVENTS {
        return Err(Error::Perf("it has more than 8192 events"));
    }
    let (mut events, mut numbers, mut taken) = (Vec::new(), Vec::new(), HashSet::new());
    for (position, attribute) in metadata.attributes.iter().enumerate() {
        numbers.push((!attribute.is_dummy()).then_some(events.len() as u16));
        let with_word = |kind, name: &str, ty| EventType {
            name: generic_events::name_of(attribute.kind, attribute.config)
                .unwrap_or_else(|| format!("type{}:{:#x}", attribute.kind, attribute.config)),
            kind,
            fields: vec![Field {
                name: name.into(),
                place: Place::Fixed { offset: 0, size: 8 },
                ty,
            }],
        };
        let mut event = match attribute.kind {
            _ if attribute.is_dummy() => continue,
            abi::PERF_TYPE_TRACEPOINT => (metadata.format_of(attribute))
                .and_then(|(system, format)| describe(system, format))
                .ok_or_else(|| Error::Perf(metadata.why_no_format()))?,
            abi::PERF_TYPE_BREAKPOINT => with_word(EventKind::Breakpoint, "addr", Type::Pointer),
            _ => with_word(EventKind::Sampled, "period", Type::Int { signed: false }),
        };
        if let Some(name) = metadata.names.get(&position) {
            event.name.clone_from(name);
        }
        while !taken.insert(event.name.clone()) {
            event.name += &format!("#{}", position + 1);
        }
        if let Some(what) = attribute.limitation() {
            log::warn!("{} {what}", event.name);
        }
        events.push(event);
    }
    let catalog = Catalog {
        host: metadata.host.clone(),
        kernel: metadata.kernel.clone(),
        arch: metadata.arch.clone(),
        stacks: metadata.attributes.iter().any(|attribute| attribute.has_stacks()),
        events,
        ..Catalog::default()
    };
    Ok((catalog, numbers))
}
