//! From the events and filters that a request spells to what a capture attaches.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::Request;
use crate::filter::{self, Expression};
use crate::host::tracefs::Tracefs;
use crate::model::catalog::{EventKind, EventType, Field, Place, Type};
use crate::model::plan::{Origin, PlannedEvent};
use crate::model::spec::{Access, EventSpec, Location, Source};
use crate::resolve::tracepoint;

pub fn plan(request: &Request) -> Result<Vec<PlannedEvent>> {
    let shared = Expression::parse_all(&request.global_filters)?;
    let mut resolver = Resolver { request, tracefs: None };
    let mut events = Vec::new();
    let mut named = HashMap::new();
    for selection in &request.selections {
        let own = Expression::parse_all(&selection.filters)?;
        for spec in &selection.events {
            for mut event in resolver.resolve(spec)? {
                let meaning = (
                    event.ty.kind.clone(),
                    &selection.filters,
                    spec.name.as_ref().map(|_| &spec.text),
                );
                match named.insert(event.ty.name.clone(), meaning.clone()) {
                    None => {}
                    // Globs overlap.
                    Some(earlier) if earlier == meaning => continue,
                    Some(_) => bail!(
                        "two different events are named {}: tell them apart, as in EVENT/name=other/",
                        event.ty.name
                    ),
                }
                event.filter = filter::compile(&event.ty, &own, &shared)?;
                events.push(event);
            }
        }
    }
    for expression in &shared {
        expression.check_applies(events.iter().map(|event| &event.ty))?;
    }
    if !request.paths.is_empty() {
        keep_calls_on_paths(&mut events)?;
    }
    Ok(events)
}

/// Of a glob's system calls, `--path` leaves those that take a path.
fn keep_calls_on_paths(events: &mut Vec<PlannedEvent>) -> Result<()> {
    let on_paths: HashSet<_> = events.iter().filter_map(PlannedEvent::call_on_paths).collect();
    ensure!(
        !on_paths.is_empty(),
        "--path needs the entry of a system call that takes a path, such as syscalls:sys_enter_openat"
    );
    events.retain(|event| match &event.origin {
        Origin::Syscall(call) => !event.optional || on_paths.contains(&call.number),
        _ => !event.optional || event.ty.kind.tracepoint().is_none_or(|it| it.system != "syscalls"),
    });
    Ok(())
}

struct Resolver<'a> {
    request: &'a Request,
    /// Found when it is first needed.
    tracefs: Option<Tracefs>,
}

impl Resolver<'_> {
    fn resolve(&mut self, spec: &EventSpec) -> Result<Vec<PlannedEvent>> {
        match &spec.source {
            Source::Tracepoint { system, name } => self.tracepoints(spec, system, name),
            Source::Watch(watch) => {
                let Location::Address(address) = watch.location else { bail!("no named watches") };
                ensure!(
                    !self.request.scope.is_default,
                    "a watch on a user address needs a scope: a command, -p or -a"
                );
                let len = watch.len.unwrap_or(watch.access.default_len());
                let mut fields = vec![Field {
                    name: "addr".into(),
                    place: Place::Fixed { offset: 0, size: 8 },
                    ty: Type::Pointer,
                }];
                if watch.access != Access::Execute {
                    fields.push(Field {
                        name: "new".into(),
                        place: Place::Fixed { offset: 8, size: len as u16 },
                        ty: Type::Int { signed: false },
                    });
                }
                let ty =
                    EventType { name: spec.label().into(), kind: EventKind::Breakpoint, fields };
                let origin =
                    Origin::Watch { address, len, access: watch.access, modifiers: spec.modifiers };
                Ok(vec![PlannedEvent { ty, origin, filter: None, optional: false }])
            }
            _ => None.context("only tracepoints and watches can be traced"),
        }
    }

    fn tracepoints(
        &mut self,
        spec: &EventSpec,
        system: &str,
        name: &str,
    ) -> Result<Vec<PlannedEvent>> {
        ensure!(
            system == "syscalls" || !spec.modifiers.user || spec.modifiers.kernel,
            "{} would never fire: a tracepoint is in the kernel, so leave out :u",
            spec.text
        );
        let tracefs = match &mut self.tracefs {
            Some(tracefs) => tracefs,
            missing => missing.insert(Tracefs::find()?),
        };
        let planned = |found: tracepoint::Resolved| {
            let mut ty = found.event;
            let mut optional = false;
            if let Some(matched) = ty.kind.tracepoint() {
                optional = matched.system != system || matched.name != name;
                ty.name = spec.label_of_match(&matched.system, &matched.name);
            }
            let plain = Origin::Tracepoint { id: found.id, fixed_len: found.fixed_len };
            PlannedEvent {
                ty,
                origin: found.syscall.map_or(plain, Origin::Syscall),
                filter: None,
                optional,
            }
        };
        Ok(tracepoint::resolve(tracefs, system, name)?.into_iter().map(planned).collect())
    }
}
