//! The flight recorder's options.

use std::time::Duration;

use anyhow::Result;
use tripline_stream::recording::FlightLimits;

use super::capture::CaptureArgs;
use super::values;
use crate::plan::flight;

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
    /// Returns `None` without `--last`.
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
            capture.events.selections.extend(flight::crash_selections()?);
        }
        Ok(())
    }
}
