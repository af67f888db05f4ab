//! The flight recorder's options and triggers.

use std::time::Duration;

use anyhow::Result;
use tripline_stream::decode::escape;
use tripline_stream::filter;
use tripline_stream::filter::Expression;
use tripline_stream::filter::compiled::Verdict;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::recording::{FlightLimits, Trigger};

use super::{CaptureArgs, Usage, selects, values};
use crate::plan::crash;
use crate::spec::event::{EventSpec, Selection};

#[derive(Clone, clap::Args)]
#[command(about = None, next_help_heading = "Flight recorder")]
pub struct FlightArgs {
    /// Keep only this much time, in memory; save it at a trigger, on SIGUSR1 or at the end
    #[arg(long, value_name = "DURATION", value_parser = values::positive_duration)]
    last: Option<Duration>,
    /// Save when a hit of the -e before it matches
    #[arg(long, value_name = "EXPR", requires = "last")]
    trigger: Vec<String>,
    /// Save when a signal, an abort or the OOM killer ends a process, with its stack
    #[arg(long, requires = "last")]
    trigger_on_crash: bool,
    /// How long to go on after a trigger
    #[arg(long, value_name = "DURATION", value_parser = values::duration, default_value = "100ms", requires = "last")]
    tail: Duration,
    /// The most memory for the compressed window
    #[arg(long, value_name = "SIZE", value_parser = values::size, default_value = "32M", requires = "last")]
    buffer_size: u64,
    /// Save up to this many times: to a.tl, a.2.tl and so on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000), default_value_t = 1, requires = "last")]
    pub snapshots: u32,
}

impl FlightArgs {
    /// `None` without `--last`.
    pub fn limits(&self) -> Option<FlightLimits> {
        Some(FlightLimits {
            window: self.last?,
            tail: self.tail,
            max_bytes: self.buffer_size as usize,
        })
    }

    pub fn add_events(&self, capture: &mut CaptureArgs) -> Result<()> {
        if self.trigger_on_crash {
            capture.events.selections = capture.selections()?;
            capture.events.selections.extend(crash::selections()?);
        }
        Ok(())
    }
}

/// From the `--trigger`s of the selections that gave the catalog. Any one of them is enough.
pub fn trigger(selections: &[Selection], catalog: &Catalog) -> Result<Trigger> {
    let usage = |error| Usage(format!("--trigger: {error}"));
    let mut by_event = Vec::new();
    for event in &catalog.events {
        let giver = |gives: &dyn Fn(&EventSpec) -> bool| {
            Vec::from_iter(selections.iter().filter(|it| it.events.iter().any(gives)))
        };
        // A glob also matches a tracepoint that another `-e` gave under a name of its own.
        let mut givers = giver(&|spec| spec.name.as_ref() == Some(&event.name));
        if givers.is_empty() {
            givers = giver(&|spec| selects(spec, event));
        }
        let compile = |text: &String| filter::compile(event, &[Expression::parse(text)?], &[]);
        let tests = givers.iter().flat_map(|selection| &selection.triggers).map(compile);
        by_event.push((event.name.clone(), tests.collect::<Result<Vec<_>, _>>().map_err(usage)?));
    }
    Ok(Box::new(move |record| {
        let (name, tests) = by_event.get(usize::from(record.header.event))?;
        let mut verdicts = tests.iter().map(|test| test.as_ref().map(|it| it.verdict(record)));
        verdicts.find(|verdict| matches!(verdict, None | Some(Verdict::Accept)))?;
        let task = format!("{} ({})", escape::to_text(record.comm()), record.header.pid);
        crash::reason(name, &task).or_else(|| Some(format!("the trigger on {name} in {task}")))
    }))
}
