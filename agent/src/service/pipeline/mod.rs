//! One run of a capture, from arming to the end of its stream.

mod fanout;
mod series;
pub mod stats;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tripline_stream::model::catalog::Catalog;

use self::fanout::Fanout;
use self::series::StreamSeries;
use self::stats::PipelineStats;
use super::config::CaptureOptions;
use super::output::{
    FileFormat, FlightOutput, OtlpOutput, Output, Queue, Retention, RotatingFiles,
};
use super::{config, output};
use crate::capture::Links;
use crate::host::cpus;
use crate::plan::flight;
use crate::plan::metrics::MetricsRequest;
use crate::plan::request::CaptureRequest;
use crate::session::{Session, Stream};
use crate::spec::scope::Scope;

/// Nobody reads the events live, so they may gather for a while.
const PACE: Duration = Duration::from_millis(100);
const DEFAULT_RATE_LIMIT: u32 = 10_000;
/// The bytes of a capture's rings on all CPUs. They hold several seconds of an event at the default
/// limit.
const DEFAULT_RINGS: usize = 4 << 20;
/// Past 16 captures, their rings shrink to stay within this, down to the size below.
const ALL_DEFAULT_RINGS: usize = 64 << 20;
const LEAST_DEFAULT_RING: usize = 128 << 10;
/// Past this many captures with outputs, each ring is halved.
const MANY_STREAMS: usize = 128;

type NamedOutput = (&'static str, Box<dyn Output>);

/// A pipeline whose events are armed, and whose outputs have not started.
pub struct ArmedPipeline {
    session: Session,
    outputs: Vec<NamedOutput>,
    stream_series: Option<StreamSeries>,
    fanout: Fanout,
}

pub struct RunningPipeline {
    pub stats: Arc<PipelineStats>,
    pub stream: Stream,
    links: Links,
    slow_links: Vec<OwnedFd>,
}

fn request(
    config: &config::CaptureConfig,
    scope: Scope,
    heartbeat: Duration,
) -> Result<CaptureRequest> {
    let CaptureOptions { capture, analysis, max_series, .. } = &config.options;
    let request = capture.request(None, PACE)?;
    let rings = DEFAULT_RINGS.min(ALL_DEFAULT_RINGS / config.streams.max(1));
    let share = (rings / cpus::online()?.len()).max(LEAST_DEFAULT_RING);
    let share = if config.streams > MANY_STREAMS { share / 2 } else { share };
    let metrics = MetricsRequest {
        by: analysis.by.iter().map(|name| name.trim().into()).collect(),
        hist: analysis.hist.iter().map(|name| name.trim().into()).collect(),
        spans: analysis.span.clone(),
        max_series: *max_series,
        alone: config.outputs.is_empty(),
    };
    Ok(CaptureRequest {
        scope,
        heartbeat,
        has_flight_recorder: config.outputs.flight.is_some(),
        min_duration: if config.outputs.is_empty() { 0 } else { request.min_duration },
        is_recorded: config.outputs.recording.is_some() || config.outputs.flight.is_some(),
        ring_size: request.ring_size.or(Some(1 << share.ilog2())),
        rate_limit: request.rate_limit.or(Some(DEFAULT_RATE_LIMIT)),
        metrics: Some(metrics),
        ..request
    })
}

fn outputs(
    name: &str,
    config: &config::CaptureConfig,
    catalog: &Catalog,
) -> Result<Vec<NamedOutput>> {
    let (wanted, options) = (&config.outputs, &config.options);
    let retention = |files, extension| {
        let retention = Retention::new(files, name, extension);
        retention.check().map(|()| retention)
    };
    let mut outputs = Vec::<NamedOutput>::new();
    if let Some(files) = &wanted.json {
        let rotation = RotatingFiles::new(catalog, FileFormat::Json, retention(files, "jsonl")?);
        outputs.push(("json", Box::new(rotation)));
    }
    if let Some(files) = &wanted.recording {
        let rotation = RotatingFiles::new(catalog, FileFormat::Recording, retention(files, "tl")?);
        outputs.push(("recording", Box::new(rotation)));
    }
    if let (Some(files), Some(limits)) = (&wanted.flight, options.flight.limits()) {
        let trigger = flight::trigger(&options.capture.events.selections, catalog)?;
        let (recorder, retention) =
            ((limits, trigger, options.flight.snapshots), retention(files, "snapshot.tl")?);
        outputs.push(("flight", Box::new(FlightOutput::new(name, catalog, recorder, retention))));
    }
    if let Some(settings) = &wanted.otlp {
        outputs.push(("otlp", Box::new(OtlpOutput::new(name, catalog, settings)?)));
    }
    Ok(outputs)
}

impl ArmedPipeline {
    /// Finds every fault that can be found without writing or sending anything.
    pub fn new(
        name: &str,
        config: &config::CaptureConfig,
        scope: Scope,
        heartbeat: Duration,
    ) -> Result<Self> {
        let analysis = &config.options.analysis;
        let session = Session::arm(request(config, scope, heartbeat)?)?;
        let (catalog, live) = (&session.catalog, &session.live);
        let plan = live.plan.clone().filter(|plan| !live.in_kernel || plan.awaits_strings());
        let (stream_series, counting) =
            plan.map(|plan| StreamSeries::new(plan, live.in_kernel, catalog)).transpose()?.unzip();
        let fanout = Fanout::new(name, &session, counting, analysis.pairing(catalog, false)?);
        Ok(Self { outputs: outputs(name, config, catalog)?, session, stream_series, fanout })
    }

    pub fn describe(&self) -> String {
        let events = self.session.catalog.events.len();
        let place = if self.session.live.in_kernel { "in the kernel" } else { "in the agent" };
        let outputs: String = self.outputs.iter().map(|(name, _)| format!(", {name}")).collect();
        format!("{events} event{}; metrics {place}{outputs}", if events == 1 { "" } else { "s" })
    }

    /// `blind_since` is the end of the run that this one continues.
    pub fn start(self, blind_since: Option<u64>) -> Result<RunningPipeline> {
        let Self { mut session, outputs, stream_series, mut fanout } = self;
        session.collector.blind_since = blind_since;
        let events: Vec<_> =
            session.catalog.events.iter().map(|event| event.name.clone()).collect();
        let mut queues = Vec::new();
        for (name, output) in outputs {
            let queue = Arc::new(Queue::new(name, events.len()));
            fanout.add(queue.clone());
            output::spawn(&fanout.capture, queue.clone(), output)?;
            queues.push(queue);
        }
        let (live, pairing) = (session.live.clone(), fanout.pairing.clone());
        let stats = Arc::new(PipelineStats { events, live, pairing, stream_series, queues });
        let (stream, capture) = session.stream(Box::new(fanout))?;
        let (links, slow_links) = capture.into_links();
        Ok(RunningPipeline { stats, stream, links, slow_links })
    }
}

impl RunningPipeline {
    /// Detaches all but what takes the kernel long to close, and returns that.
    pub fn detach(self) -> Vec<OwnedFd> {
        drop(self.links);
        self.slow_links
    }
}
