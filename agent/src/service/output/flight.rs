//! The flight recorder as an output.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::{Block, Sink};
use tripline_stream::recording::{Coverage, Flight, FlightLimits, Snapshots, Timed, Trigger};

use super::{Output, Queue, Retention};
use crate::capture::Clock;

pub struct FlightOutput {
    flight: Flight<SnapshotStore>,
    /// When the window last took a block, if it has since the last commit.
    fresh: Option<Instant>,
}

struct SnapshotStore {
    capture: String,
    retention: Retention,
    path: PathBuf,
    left: u32,
}

impl FlightOutput {
    pub fn new(
        capture: &str,
        catalog: &Catalog,
        (limits, mut trigger, snapshots): (FlightLimits, Trigger, u32),
        retention: Retention,
    ) -> Self {
        // A storm of triggers would otherwise push its own first snapshot out of the quota.
        let mut quiet_until = 0;
        let spaced: Trigger = Box::new(move |record| {
            let ts = record.header.ts;
            let reason = (ts >= quiet_until).then(|| trigger(record))??;
            quiet_until = ts.saturating_add(limits.window.as_nanos() as u64);
            Some(reason)
        });
        let store = SnapshotStore {
            capture: capture.into(),
            retention,
            path: PathBuf::new(),
            left: snapshots,
        };
        let clock = Clock::new();
        Self {
            flight: Flight::new(catalog, limits, spaced, store, move || clock.now()),
            fresh: None,
        }
    }
}

impl Snapshots for SnapshotStore {
    fn wants_more(&self) -> bool {
        self.left > 0
    }

    fn create(&mut self) -> io::Result<Box<dyn Write>> {
        let (file, path) =
            self.retention.create().map_err(|error| io::Error::other(format!("{error:#}")))?;
        self.path = path;
        Ok(Box::new(file))
    }

    fn written(&mut self, Coverage { reason, before, .. }: &Coverage) {
        self.left -= 1;
        let (capture, path) = (&self.capture, self.path.display());
        log::info!("{capture}: wrote {path}; it covers {before:.1?} before {reason}");
        let len = self.path.metadata().map_or(0, |file| file.len());
        if let Err(error) = self.retention.make_room(&self.path, len) {
            log::warn!("{capture}: {error:#}");
        }
    }
}

/// It has no `close`: that the service stops is no reason for a snapshot.
impl Output for FlightOutput {
    fn write(&mut self, block: &Block) -> Result<()> {
        self.fresh = Some(Instant::now());
        Ok(self.flight.write(block)?)
    }

    fn deadline(&self) -> Option<Instant> {
        self.fresh.or(self.flight.deadline())
    }

    fn commit(&mut self, queue: &Queue) -> Result<()> {
        self.fresh = None;
        let is_ending = !queue.pause(std::time::Duration::ZERO);
        match self.flight.deadline() {
            Some(_) if is_ending && queue.bytes() == 0 => self.flight.finish(&Default::default())?,
            _ => self.flight.flush()?,
        }
        Ok(())
    }

    fn trigger(&mut self) {
        self.flight.trigger_now("SIGUSR1");
    }
}
