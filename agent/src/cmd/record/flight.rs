//! `record --last`: the flight recorder's options, triggers and snapshots.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::crash;
use super::destination::Destination;
use crate::capture::{Clock, Stopper};
use crate::cmd::analysis::selects;
use crate::cmd::capturing::CaptureArgs;
use crate::cmd::exit::Usage;
use crate::cmd::values;
use crate::decode::{escape, plain};
use crate::filter::{self, Expression};
use crate::model::catalog::Catalog;
use crate::model::filter::Verdict;
use crate::model::spec::{EventSpec, Selection};
use crate::model::stream::Sink;
use crate::recording::{Coverage, Flight, FlightLimits, Snapshots, Timer, Trigger};

#[derive(Clone, clap::Args)]
#[command(about = None, next_help_heading = "Flight recorder")]
pub struct FlightArgs {
    /// Keep only this much time, in memory; save it at a trigger, on SIGUSR1 or at the end
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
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

pub struct Prepared {
    limits: FlightLimits,
    selections: Vec<Selection>,
    destination: Destination,
    snapshots: u32,
    /// Stopping the capture would end a launched command, which has done nothing to deserve it.
    stops_when_done: bool,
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

    /// Adds the events that it needs to the capture. `None` without `--last`.
    pub fn prepare(
        self,
        capture: &mut CaptureArgs,
        destination: &Destination,
    ) -> Result<Option<Prepared>> {
        let Some(limits) = self.limits() else { return Ok(None) };
        (2..=self.snapshots).try_for_each(|number| destination.check(number))?;
        self.add_events(capture)?;
        Ok(Some(Prepared {
            limits,
            selections: capture.events.selections.clone(),
            destination: destination.clone(),
            snapshots: self.snapshots,
            stops_when_done: !capture.scope.launches(),
        }))
    }
}

impl Prepared {
    /// Must be called inside the runtime, which then listens for `SIGUSR1`.
    pub fn sink(self, catalog: &Catalog, stopper: Stopper) -> Result<Box<dyn Sink>> {
        let trigger = trigger(&self.selections, catalog)?;
        let files = Files {
            destination: self.destination,
            written: 0,
            wanted: self.snapshots,
            stopper: self.stops_when_done.then_some(stopper),
        };
        let clock = Clock::new();
        let sink =
            Timer::new(Flight::new(catalog, self.limits, trigger, files, move || clock.now()))?;
        let (remote, mut requests) = (sink.remote(), signal(SignalKind::user_defined1())?);
        tokio::spawn(async move {
            while requests.recv().await.is_some() {
                remote.tell(|flight| flight.trigger_now("SIGUSR1"));
            }
        });
        let (window, pid) = (duration(self.limits.window), std::process::id());
        log::info!("recording the last {window}; to save it now: kill -USR1 {pid}");
        Ok(Box::new(sink))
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

fn duration(duration: Duration) -> String {
    let mut text = Vec::new();
    plain::put_duration(&mut text, duration.as_nanos() as u64);
    String::from_utf8_lossy(&text).into()
}

struct Files {
    destination: Destination,
    written: u32,
    wanted: u32,
    stopper: Option<Stopper>,
}

impl Snapshots for Files {
    fn wants_more(&self) -> bool {
        self.written < self.wanted
    }

    fn create(&mut self) -> io::Result<Box<dyn Write>> {
        let file = self.destination.create(self.written + 1);
        Ok(Box::new(file.map_err(|error| io::Error::other(format!("{error:#}")))?))
    }

    fn written(&mut self, Coverage { reason, before, capped, summary }: &Coverage) {
        self.written += 1;
        let (events, name) = (super::events(summary), self.destination.name(self.written));
        log::info!("wrote {events} to {name}; it covers {} before {reason}", duration(*before));
        if *capped {
            log::warn!(
                "the window was cut short for lack of memory; a larger --buffer-size holds more"
            );
        }
        if !self.wants_more() {
            self.stopper.iter().for_each(Stopper::stop);
        }
    }
}
