//! From the events and filters that a request spells to what a capture attaches.

pub mod aggregation;
pub mod crash;
pub mod event;
pub mod metrics;
pub mod paths;
pub mod probes;
pub mod request;
pub mod resolve;
pub mod sources;
pub mod spans;
pub mod variable;
pub mod watchpoints;

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use tripline_stream::filter;
use tripline_stream::filter::Expression;
use tripline_stream::model::catalog::EventType;
use tripline_stream::model::synthetic::Synthetic;

use self::event::{Origin, PlannedEvent, SpanPart};
use self::request::Request;
use self::resolve::tracepoint;
use crate::host::tracefs::Tracefs;
use crate::spec::event::{EventSpec, Rate, Source, Watchpoint};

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
                if !event.is_pending() {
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
    self::paths::adapt(request, &mut events)?;
    Ok(events)
}

/// The same events, with the watches that were waiting for the launched command to start.
pub fn complete(request: &Request, events: &[PlannedEvent]) -> Result<Vec<PlannedEvent>> {
    let shared = Expression::parse_all(&request.global_filters)?;
    let mut events = events.to_vec();
    for selection in &request.selections {
        for spec in &selection.events {
            let waiting =
                events.iter_mut().find(|it| it.is_pending() && it.ty.name == spec.label());
            if let (Some(event), Source::Watchpoint(watchpoint)) = (waiting, &spec.source) {
                *event = PlannedEvent {
                    span: event.span,
                    ..plan_watchpoint(request, spec, watchpoint, true)?
                };
                let own = Expression::parse_all(&selection.filters)?;
                event.filter = filter::compile(&event.ty, &own, &shared)?;
            }
        }
    }
    Ok(events)
}

fn plan_watchpoint(
    request: &Request,
    spec: &EventSpec,
    watchpoint: &Watchpoint,
    has_started: bool,
) -> Result<PlannedEvent> {
    let found = watchpoints::plan(request, spec, watchpoint, has_started);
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
            Source::Watchpoint(watchpoint) => {
                return Ok(vec![plan_watchpoint(request, spec, watchpoint, false)?]);
            }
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
