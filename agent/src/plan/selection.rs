//! Which events a typed event selects, and which ones a `--span` adds.

use globset::Glob;
use tripline_stream::model::catalog::EventType;
use tripline_stream::model::synthetic::Synthetic;
use tripline_stream::spans;

use super::resolve::tracepoint;
use crate::spec;
use crate::spec::SpecError;
use crate::spec::event::{EventSpec, Selection, SourceSpec};

/// Whether an event of a stream is one that `spec` names.
pub fn selects(spec: &EventSpec, event: &EventType) -> bool {
    if let SourceSpec::Tracepoint { system, name } = &spec.source
        && let (Some(found), None) = (event.kind.tracepoint(), &spec.name)
    {
        return spec.text == event.name
            || matches(system, &found.system) && matches(name, &found.name);
    }
    spec.label() == event.name
}

/// Adds the events that a span needs and that no selection gives yet.
pub fn add_for_span(selections: &mut Vec<Selection>, span: &spans::Spec) -> Result<(), SpecError> {
    for text in span.events() {
        let given = || selections.iter().flat_map(|selection| &selection.events);
        let mut needed = match given().find(|event| event.label() == text) {
            Some(event) => vec![event.clone()],
            None => spec::parse(&text)?,
        };
        if span.form == spans::Form::Call {
            needed.extend(needed.first().and_then(return_probe));
        }
        needed.retain(|event| !given().any(|given| covers(given, event)));
        if !needed.is_empty() {
            selections.push(Selection { events: needed, for_span: true, ..Selection::default() });
        }
    }
    Ok(())
}

fn matches(pattern: &str, name: &str) -> bool {
    let glob_matches =
        || Glob::new(pattern).is_ok_and(|glob| glob.compile_matcher().is_match(name));
    pattern == name || tracepoint::is_glob(pattern) && glob_matches()
}

/// Whether asking for `given` yields `needed` too.
fn covers(given: &EventSpec, needed: &EventSpec) -> bool {
    match (&given.source, &needed.source) {
        // No glob matches a synthetic event.
        _ if Synthetic::named(&needed.text).is_some() => given.label() == needed.label(),
        (
            SourceSpec::Tracepoint { system, name },
            SourceSpec::Tracepoint { system: needed_system, name: needed_name },
        ) => matches(system, needed_system) && matches(name, needed_name),
        _ if given.source.is_return_probe() => given.source == needed.source,
        _ => given.label() == needed.label(),
    }
}

/// Returns the return probe of an entry probe, without the terms that type the entry's arguments.
fn return_probe(entry: &EventSpec) -> Option<EventSpec> {
    Some(EventSpec {
        source: entry.source.at_return(true)?,
        name: entry.name.as_ref().map(|name| format!("{name}.return")),
        terms: entry.return_term().into_iter().cloned().collect(),
        text: entry.text.replacen("probe:", "retprobe:", 1),
        ..entry.clone()
    })
}
