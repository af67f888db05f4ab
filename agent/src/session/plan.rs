//! From the events and filters that a request spells to what a capture attaches.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::entry::is_pending;
use super::{Request, probes, watches};
use crate::filter::{self, Expression};
use crate::host::tracefs::Tracefs;
use crate::model::catalog::EventType;
use crate::model::plan::{Origin, PlannedEvent, SpanPart};
use crate::model::spec::{EventSpec, Rate, Source, Watch};
use crate::model::synthetic::Synthetic;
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
                    Some(earlier) if earlier == meaning || selection.for_span => continue,
                    Some(_) => bail!(
                        "two different events are named {}: tell them apart, as in EVENT/name=other/",
                        event.ty.name
                    ),
                }
                if !is_pending(&event) {
                    event.filter = filter::compile(&event.ty, &own, &shared)?;
                }
                event.span.is_added = selection.for_span;
                events.push(event);
            }
        }
    }
    for expression in &shared {
        expression.check_applies(events.iter().map(|event| &event.ty))?;
    }
    super::paths::adapt(request, &mut events)?;
    Ok(events)
}

/// The same events, with the watches that were waiting for the launched command to start.
pub fn complete(request: &Request, events: &[PlannedEvent]) -> Result<Vec<PlannedEvent>> {
    let shared = Expression::parse_all(&request.global_filters)?;
    let mut events = events.to_vec();
    for selection in &request.selections {
        for spec in &selection.events {
            let waiting = events.iter_mut().find(|it| is_pending(it) && it.ty.name == spec.label());
            if let (Some(event), Source::Watch(watch)) = (waiting, &spec.source) {
                *event =
                    PlannedEvent { span: event.span, ..plan_watch(request, spec, watch, true)? };
                let own = Expression::parse_all(&selection.filters)?;
                event.filter = filter::compile(&event.ty, &own, &shared)?;
            }
        }
    }
    Ok(events)
}

fn plan_watch(
    request: &Request,
    spec: &EventSpec,
    watch: &Watch,
    has_started: bool,
) -> Result<PlannedEvent> {
    let found = watches::plan(request, spec, watch, has_started);
    Ok(planned(request, spec, found.with_context(|| format!("cannot watch {}", spec.label()))?))
}

fn planned(request: &Request, spec: &EventSpec, (ty, origin): (EventType, Origin)) -> PlannedEvent {
    let call_graph = spec.call_graph.unwrap_or(request.call_graph);
    PlannedEvent {
        ty,
        origin,
        filter: None,
        call_graph,
        optional: false,
        span: SpanPart::default(),
    }
}

struct Resolver<'a> {
    request: &'a Request,
    /// Found when it is first needed.
    tracefs: Option<Tracefs>,
}

impl Resolver<'_> {
    fn resolve(&mut self, spec: &EventSpec) -> Result<Vec<PlannedEvent>> {
        let (request, label) = (self.request, spec.label());
        let takes_rate = matches!(spec.source, Source::Counter(_));
        ensure!(
            takes_rate || matches!(spec.rate, None | Some(Rate::Period(1))),
            "{label} reports every hit, and takes no rate"
        );
        let found = match &spec.source {
            Source::Tracepoint { system, name }
                if let Some(which) = Synthetic::named(&format!("{system}:{name}")) =>
            {
                let ty = EventType { name: label.into(), ..which.event_type() };
                vec![(ty, Origin::Synthetic(which))]
            }
            Source::Tracepoint { system, name } => return self.tracepoints(spec, system, name),
            Source::Watch(watch) => return Ok(vec![plan_watch(request, spec, watch, false)?]),
            Source::Counter(name) => probes::sampled(request, spec, name)?,
            _ => vec![
                probes::probe(request, spec).with_context(|| format!("cannot probe {label}"))?,
            ],
        };
        Ok(found.into_iter().map(|it| planned(request, spec, it)).collect())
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
        let plan = |found: tracepoint::Resolved| {
            let mut ty = found.event;
            let mut optional = false;
            if let Some(matched) = ty.kind.tracepoint() {
                optional = matched.system != system || matched.name != name;
                ty.name = spec.label_of_match(&matched.system, &matched.name);
            }
            let plain = Origin::Tracepoint { id: found.id, fixed_len: found.fixed_len };
            let origin = found.syscall.map_or(plain, Origin::Syscall);
            PlannedEvent { optional, ..planned(self.request, spec, (ty, origin)) }
        };
        Ok(tracepoint::resolve(tracefs, system, name)?.into_iter().map(plan).collect())
    }
}
