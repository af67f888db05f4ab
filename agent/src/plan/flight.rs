//! What makes a flight recorder save its window: `--trigger` and `--trigger-on-crash`.
//!
//! No one tracepoint says that a process was killed. A signal that dumps core is delivered as
//! itself. Any other fatal signal is delivered to every thread as `SIGKILL` (`complete_signal`),
//! just as when one thread exits normally, and only the status that each exits with tells the two
//! apart. The parent need not be told at all (`do_notify_parent`).

use anyhow::Result;
use tripline_stream::decode::escape;
use tripline_stream::filter;
use tripline_stream::filter::Expression;
use tripline_stream::filter::compiled::Verdict;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::recording::Trigger;

use super::selection::selects;
use crate::spec;
use crate::spec::Usage;
use crate::spec::event::{EventSpec, Selection};

const ALWAYS: &str = "cpu >= 0";

/// The events that show a crash, each with its filter and its trigger.
const CRASH_EVENTS: [(&str, Option<&str>, &str); 3] = [
    // Signals 17 to 23 and 28 are ignored, or stop or continue the process.
    (
        r#"signal:signal_deliver/name="crash:signal",call-graph=dwarf/"#,
        Some("sa_handler == 0 && (sig < 17 || sig > 23) && sig != 28"),
        "sig != 9",
    ),
    (r#"sched:thread_killed/name="crash:death"/"#, None, ALWAYS),
    (r#"oom:mark_victim/name="crash:oom"/"#, None, ALWAYS),
];

/// Returns the selections that `--trigger-on-crash` stands for.
pub fn crash_selections() -> Result<Vec<Selection>> {
    let selection = |(event, filter, trigger): (&str, Option<&str>, &str)| {
        let (filters, triggers) = (Vec::from_iter(filter.map(String::from)), vec![trigger.into()]);
        Ok(Selection { events: spec::parse(event)?, filters, triggers, for_span: false })
    };
    CRASH_EVENTS.into_iter().map(selection).collect()
}

/// Compiles the triggers of the selections that gave the catalog. Any one of them is enough.
pub fn trigger(selections: &[Selection], catalog: &Catalog) -> Result<Trigger> {
    let usage = |error| Usage(format!("--trigger: {error}"));
    let having = |is_match: &dyn Fn(&EventSpec) -> bool| {
        Vec::from_iter(selections.iter().filter(|selection| selection.events.iter().any(is_match)))
    };
    let mut by_event = Vec::new();
    for event in &catalog.events {
        // A name comes first, since a glob also matches a tracepoint that another `-e` has renamed.
        let mut owners = having(&|spec| spec.name.as_ref() == Some(&event.name));
        if owners.is_empty() {
            owners = having(&|spec| selects(spec, event));
        }
        let compile = |text: &String| filter::compile(event, &[Expression::parse(text)?], &[]);
        let tests = owners.iter().flat_map(|selection| &selection.triggers).map(compile);
        by_event.push((event.name.clone(), tests.collect::<Result<Vec<_>, _>>().map_err(usage)?));
    }
    Ok(Box::new(move |record| {
        let (name, tests) = by_event.get(usize::from(record.header.event))?;
        // A test that compiled to no filter accepts every hit.
        let mut verdicts = tests.iter().map(|test| Some(test.as_ref()?.verdict(record)));
        verdicts.find(|verdict| matches!(verdict, None | Some(Verdict::Accept)))?;
        let task = format!("{} ({})", escape::to_text(record.comm()), record.header.pid);
        Some(match name.strip_prefix("crash:") {
            // The OOM killer runs in a task other than its victim.
            Some("oom") => "an OOM kill".into(),
            Some(_) => format!("the crash of {task}"),
            None => format!("the trigger on {name} in {task}"),
        })
    }))
}
