//! `record --last`: the flight recorder, saving to files.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tripline_stream::decode::plain;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::Sink;
use tripline_stream::recording::{Coverage, Flight, FlightLimits, Snapshots, Timer};

use super::destination::Destination;
use crate::capture::{Clock, Stopper};
use crate::options::{CaptureArgs, FlightArgs};
use crate::plan::flight::trigger;
use crate::spec::event::Selection;

pub struct FlightSetup {
    limits: FlightLimits,
    selections: Vec<Selection>,
    destination: Destination,
    snapshots: u32,
}

impl FlightSetup {
    /// Adds the events that the flight recorder needs to the capture. Returns `None` without
    /// `--last`.
    pub fn new(
        args: &FlightArgs,
        capture: &mut CaptureArgs,
        destination: &Destination,
    ) -> Result<Option<Self>> {
        let Some(limits) = args.limits() else { return Ok(None) };
        (1..=args.snapshots)
            .try_for_each(|number| destination.check(number, &capture.scope.command))?;
        args.add_events(capture)?;
        Ok(Some(Self {
            limits,
            selections: capture.events.selections.clone(),
            destination: destination.clone(),
            snapshots: args.snapshots,
        }))
    }

    /// Must be called inside the runtime, which then listens for `SIGUSR1`.
    pub fn sink(self, catalog: &Catalog, stopper: Stopper) -> Result<Box<dyn Sink>> {
        let trigger = trigger(&self.selections, catalog)?;
        let files = SnapshotFiles {
            destination: self.destination,
            written: 0,
            wanted: self.snapshots,
            stopper,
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

fn duration(duration: Duration) -> String {
    let mut text = Vec::new();
    plain::put_duration(&mut text, duration.as_nanos() as u64);
    String::from_utf8_lossy(&text).into()
}

struct SnapshotFiles {
    destination: Destination,
    written: u32,
    wanted: u32,
    stopper: Stopper,
}

impl Snapshots for SnapshotFiles {
    fn wants_more(&self) -> bool {
        self.written < self.wanted
    }

    fn create(&mut self) -> io::Result<Box<dyn Write>> {
        let describe = |error| io::Error::other(format!("{error:#}"));
        let mut output = self.destination.open(self.written + 1, &[]).map_err(describe)?;
        output.begin()?;
        Ok(Box::new(output.writer().map_err(describe)?))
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
            self.stopper.stop();
        }
    }
}
