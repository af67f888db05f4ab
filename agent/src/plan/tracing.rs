//! Plans a trace: from an event of any kind to what a capture attaches.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use tripline_stream::filter;
use tripline_stream::filter::Expression;
use tripline_stream::model::catalog::EventType;

use super::event::{Origin, PlannedEvent, SpanPart};
use super::paths;
use super::request::CaptureRequest;
use super::resolve::tracepoint::ResolvedTracepoint;
use super::resolve::{Resolved, Resolver, watchpoint};
use crate::host::kernel::pmu::Pmus;
use crate::spec::event::{EventSpec, Rate, SourceSpec};

/// Resolves a request's events and compiles their filters.
pub fn plan(request: &CaptureRequest) -> Result<Vec<PlannedEvent>> {
    let shared = Expression::parse_all(&request.global_filters)?;
    let pmus = Pmus::host();
    let mut resolver = Resolver::new(&request.scope, &pmus);
    let mut events = Vec::new();
    let mut named = HashMap::new();
    for selection in &request.selections {
        let own = Expression::parse_all(&selection.filters)?;
        for spec in &selection.events {
            for mut event in plan_spec(request, &mut resolver, spec)? {
                // Two events of one name are the same event if all of this agrees.
                let meaning = (
                    event.ty.kind.clone(),
                    &selection.filters,
                    spec.name.as_ref().map(|_| &spec.text),
                );
                match named.insert(event.ty.name.clone(), meaning.clone()) {
                    None => {}
                    // Overlapping globs give an event twice.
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
    paths::adapt(request, &mut events)?;
    Ok(events)
}

/// Plans the watchpoints that were waiting for the launched command to reach its entry point.
pub fn complete(request: &CaptureRequest, events: &[PlannedEvent]) -> Result<Vec<PlannedEvent>> {
    let shared = Expression::parse_all(&request.global_filters)?;
    let mut events = events.to_vec();
    for selection in &request.selections {
        for spec in &selection.events {
            let pending =
                events.iter_mut().find(|event| event.is_pending() && event.ty.name == spec.label());
            if let (Some(event), SourceSpec::Watchpoint(watched)) = (pending, &spec.source) {
                let (ty, planned) =
                    watchpoint::plan(spec, watched, &request.scope, &request.selections, true)?;
                let own = Expression::parse_all(&selection.filters)?;
                event.filter = filter::compile(&ty, &own, &shared)?;
                event.call_graph = spec.call_graph.unwrap_or(request.call_graph);
                (event.ty, event.origin) = (ty, Origin::Watchpoint(planned));
            }
        }
    }
    Ok(events)
}

/// Plans one typed event. A glob or a hybrid CPU makes several of it.
fn plan_spec(
    request: &CaptureRequest,
    resolver: &mut Resolver,
    spec: &EventSpec,
) -> Result<Vec<PlannedEvent>> {
    let CaptureRequest { scope, selections, .. } = request;
    ensure!(
        spec.source.takes_rate() || matches!(spec.rate, None | Some(Rate::Period(1))),
        "{} reports every hit, and takes no rate",
        spec.label()
    );
    let planned = |ty, origin| PlannedEvent {
        ty,
        origin,
        filter: None,
        call_graph: spec.call_graph.unwrap_or(request.call_graph),
        optional: false,
        span: SpanPart::default(),
    };
    Ok(match resolver.resolve(spec)? {
        Resolved::Tracepoints { matches, system, is_glob } => {
            ensure!(
                system == "syscalls" || !spec.modifiers.user || spec.modifiers.kernel,
                "{} would never fire: a tracepoint is in the kernel, so leave out :u",
                spec.text
            );
            let plan = |(name, found): (String, ResolvedTracepoint)| {
                let ResolvedTracepoint { id, event, fixed_len, syscall } = found;
                let origin = syscall.map_or(Origin::Tracepoint { id, fixed_len }, Origin::Syscall);
                PlannedEvent { optional: is_glob, ..planned(EventType { name, ..event }, origin) }
            };
            matches.into_iter().map(plan).collect()
        }
        Resolved::Synthetic(which) => {
            let ty = EventType { name: spec.label().into(), ..which.event_type() };
            vec![planned(ty, Origin::Synthetic(which))]
        }
        Resolved::Watchpoint(watched) => {
            let (ty, watchpoint) = watchpoint::plan(spec, watched, scope, selections, false)?;
            vec![planned(ty, Origin::Watchpoint(watchpoint))]
        }
        Resolved::Probe(probe) => {
            let (ty, probe) = probe.plan(spec, scope, selections);
            vec![planned(ty, Origin::Probe(probe))]
        }
        Resolved::Counters(counters) => {
            let rate = spec.rate.or(request.rate);
            let sampled = counters.into_iter().map(|counter| counter.sampled(rate));
            sampled.map(|(ty, sampled)| planned(ty, Origin::Sampled(sampled))).collect()
        }
    })
}
