//! The options of a capture, whether `trace`, `record` or the service runs it.

use std::time::Duration;

use anyhow::{Result, bail};

use super::{EventArgs, ScopeArgs, Usage, values};
use crate::host::files::path_pattern::PathPattern;
use crate::host::process::launch::Child;
use crate::plan::detail::Detail;
use crate::plan::request::{CaptureRequest, DEFAULT_QUEUE_SIZE};
use crate::spec;
use crate::spec::event::{CallGraph, Rate, Selection};
use crate::spec::scope::Scope;

const HEARTBEAT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, clap::Args)]
#[command(about = None)]
pub struct CaptureArgs {
    #[command(flatten)]
    pub events: EventArgs,
    /// Keep the system calls on these files, however named; without -e, trace all that name one
    #[arg(long, value_name = "GLOB")]
    pub path: Vec<PathPattern>,
    /// Add these to every event
    #[arg(long, value_name = "DETAIL", value_delimiter = ',')]
    pub with: Vec<Detail>,
    /// Add a stack to every event, by frame pointers
    #[arg(short = 'g')]
    pub stacks: bool,
    /// Add stacks; dwarf copies the stack and unwinds it, for code without frame pointers
    #[arg(long, value_name = "fp|dwarf", value_parser = |text: &str| text.parse::<CallGraph>().map_err(|_| "expected fp or dwarf"))]
    pub call_graph: Option<CallGraph>,
    /// Sample cpu-clock, cycles and the like this many times a second [default: 4000]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = clap::value_parser!(u64).range(1..))]
    pub freq: Option<u64>,
    /// Or sample once in this many occurrences
    #[arg(short, long, value_name = "PERIOD", conflicts_with = "freq", value_parser = clap::value_parser!(u64).range(1..1 << 63))]
    pub count: Option<u64>,
    /// Keep at most this many hits of each event a second, and count the rest as lost; 0 for all
    #[arg(long, value_name = "HITS", value_parser = clap::value_parser!(u32).range(..=10_000_000))]
    pub rate_limit: Option<u32>,
    /// Exit with a failure if the stream has any gap
    #[arg(long)]
    pub fail_on_loss: bool,
    #[command(flatten)]
    pub scope: ScopeArgs,
    /// This systemd unit, across its restarts: nginx.service
    #[arg(long, value_name = "NAME", value_parser = values::unit, group = "tasks", help_heading = "Scope")]
    pub unit: Option<String>,
    /// Each CPU's ring: 64K, 8M, or a number of pages [default: 8M, less with over 8 CPUs]
    #[arg(short = 'm', long = "mmap-pages", value_name = "SIZE", value_parser = values::ring_size, help_heading = "Buffers")]
    pub ring_size: Option<u64>,
    /// The most that the merger holds while a CPU keeps it waiting [default: 32M]
    #[arg(long, value_name = "SIZE", value_parser = values::size, help_heading = "Buffers")]
    pub queue_size: Option<u64>,
    /// Print the merger's flushes; level 2 adds each event
    #[arg(long, value_name = "LEVEL", num_args = 0..=1, require_equals = true, default_value_t = 0, default_missing_value = "1", hide_default_value = true, help_heading = "Buffers")]
    pub queue_debug: u8,
}

impl CaptureArgs {
    /// Returns the selections of `-e`, or those that `--path` implies.
    pub fn selections(&self) -> Result<Vec<Selection>> {
        let mut selections = self.events.selections.clone();
        if selections.is_empty() && !self.path.is_empty() {
            let events = spec::parse(crate::plan::paths::default_events())?;
            selections.push(Selection { events, ..Selection::default() });
        }
        Ok(selections)
    }

    pub fn scope(&self, child: Option<&Child>) -> Scope {
        match &self.unit {
            None => self.scope.scope(child),
            unit => Scope { unit: unit.clone(), is_default: false, ..self.scope.scope(None) },
        }
    }

    pub fn request(&self, child: Option<&Child>, pace: Duration) -> Result<CaptureRequest> {
        let selections = self.selections()?;
        if selections.is_empty() {
            bail!(Usage("name some events with -e; `tripline list` shows this host's".into()));
        }
        Ok(CaptureRequest {
            selections,
            global_filters: self.events.global_filters.clone(),
            spans: self.events.spans.clone(),
            is_recorded: self.events.are_recorded,
            min_duration: self.events.min_duration,
            has_flight_recorder: self.events.has_flight_recorder,
            scope: self.scope(child),
            details: self.with.clone(),
            call_graph: self.call_graph.unwrap_or(if self.stacks {
                CallGraph::FramePointers
            } else {
                CallGraph::Off
            }),
            rate: self.freq.map(Rate::Frequency).or(self.count.map(Rate::Period)),
            paths: self.path.clone(),
            ring_size: self.ring_size.map(|size| size as usize),
            queue_size: self.queue_size.unwrap_or(DEFAULT_QUEUE_SIZE).max(1) as usize,
            queue_debug: self.queue_debug,
            pace,
            heartbeat: HEARTBEAT,
            rate_limit: self.rate_limit,
            metrics: None,
        })
    }
}
