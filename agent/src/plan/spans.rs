//! What a capture must do so that its spans pair rightly, live and on replay.

use anyhow::Result;
use tripline_stream::filter::Expression;
use tripline_stream::model::catalog::{Catalog, Narrowing};
use tripline_stream::spans::{Kind, Pairing, Rule, Selecting};
use tripline_stream::{filter, spans};

use super::event::PlannedEvent;
use super::request::CaptureRequest;
use crate::spec::event::CallGraph;
use crate::spec::scope::Tasks;

#[derive(Default)]
pub struct Spans {
    /// The rules of the spans that the request names.
    pub named: Vec<Rule>,
    /// The rules that the kernel must follow, because the capture leaves out hits that close them.
    pub followed: Vec<Rule>,
    pub narrowing: Narrowing,
    /// Whether some span is chosen only at its end, and the kernel cannot hold its start until then.
    pub is_chosen_by_agent: bool,
}

/// Lets the kernel hold a span's start back, if nothing else wants the hits of either end.
fn hold_if_possible(
    request: &CaptureRequest,
    rule: &Rule,
    all: &[Rule],
    events: &mut [PlannedEvent],
) {
    let only_ends = events[usize::from(rule.end.event)].span.only_ends;
    let is_at_start =
        |other: &&Rule| [other.start.event, other.end.event].contains(&rule.start.event);
    let start = &mut events[usize::from(rule.start.event)];
    // A copied stack is too large, and an exec unmaps the code that its stack is in.
    start.span.is_held = only_ends
        && start.span.is_added
        && all.iter().filter(is_at_start).count() == 1
        && start.call_graph != CallGraph::Dwarf
        && rule.kind != Kind::Exec;
    start.span.is_large = start.call_graph != CallGraph::Off
        || request.details.iter().any(|detail| detail.needs().feature != 0);
}

/// Fills in each event's [`SpanPart`](super::event::SpanPart).
pub fn plan(request: &CaptureRequest, events: &mut [PlannedEvent]) -> Result<Spans> {
    if request.spans.is_empty() && !request.is_recorded {
        return Ok(Spans::default());
    }
    let types = events.iter().map(|event| event.ty.clone()).collect();
    let catalog = Catalog { events: types, ..Catalog::default() };
    // A span that does not fit its events is refused when the output is made.
    let pairing = Pairing::new(&request.spans, spans::Options::default(), &catalog);
    let named = pairing.map(Pairing::into_rules).unwrap_or_default();
    for (number, event) in (0..).zip(events.iter_mut()) {
        event.span.is_unsettled = event.is_pending();
        event.span.names_subject =
            request.is_recorded && event.ty.subject().is_some_and(|subject| subject.is_acted_on);
        if let Some(starts) = spans::starts_ended_by(&named, number).filter(|_| event.span.is_added)
        {
            // A filter for all events tests a span's start if it can, and otherwise its end.
            let mut own = Expression::parse_all(&request.global_filters)?;
            own.retain(|filter| {
                !starts.iter().any(|&start| filter.applies_to(&catalog.events[start]))
            });
            if !event.span.is_unsettled {
                event.filter = filter::compile(&event.ty, &[], &own)?;
            }
            // A span shows its start's stack.
            (event.call_graph, event.span.only_ends) = (CallGraph::Off, starts.len() == 1);
        }
    }

    // A rate limit must not shed a start before its end has shown whether the span is wanted.
    let is_limited = request.rate_limit > Some(0)
        && !request.metrics.as_ref().is_some_and(|metrics| metrics.alone);
    let mut is_chosen_by_agent = false;
    for rule in &named {
        let has_end_filter = events[usize::from(rule.end.event)].filter.is_some()
            && rule.selecting() == Selecting::BothEnds;
        if request.min_duration > 0 || is_limited && has_end_filter {
            if !request.is_recorded && request.paths.is_empty() {
                hold_if_possible(request, rule, &named, events);
            }
            let is_held = events[usize::from(rule.start.event)].span.is_held;
            // Execs are few, and must not take a whole `syscalls:*` out of the kernel's hands.
            is_chosen_by_agent |= !is_held && rule.kind != Kind::Exec;
        }
    }

    // The agent pairs a span by itself only if it sees every hit that could open or close it.
    let cpus = request.scope.cpus.is_some();
    let is_filtered = |event: &PlannedEvent| event.filter.is_some() || event.span.is_unsettled;
    let mut implied = if request.is_recorded { spans::implied(&catalog) } else { Vec::new() };
    implied.retain(|rule| named.iter().all(|other| other.name != rule.name));
    let mut followed = Vec::new();
    for (position, rule) in named.iter().chain(&implied).enumerate() {
        let [start, end] = [&rule.start, &rule.end].map(|side| usize::from(side.event));
        // A call that is left out disturbs no other, unless it takes over an abandoned frame.
        let needs_every_start = position < named.len() || rule.is_of_function();
        let is_narrowed = cpus
            || rule.ends_anywhere
            || events[start].span.is_held
            || is_filtered(&events[end])
            || needs_every_start && is_filtered(&events[start]);
        if is_narrowed && rule.selecting() != Selecting::Hits {
            followed.push(rule.clone());
        }
        events[start].span.names_subject |= rule.subject.is_some();
        events[start].span.dies_with_thread |= rule.dies_with_thread();
        events[end].span.ends_anywhere |= rule.ends_anywhere;
    }
    let filtered = events.iter().filter(|event| is_filtered(event));
    let narrowing = Narrowing {
        tasks: request.scope.tasks != Tasks::All || request.scope.unit.is_some(),
        cpus,
        filtered: filtered.map(|event| event.ty.name.clone()).collect(),
        followed: followed.iter().map(|rule| rule.signature(&catalog)).collect(),
    };
    Ok(Spans { named, followed, narrowing, is_chosen_by_agent })
}
