//! The life of one capture: plan it, attach it, open its gate, and stream its records into a sink.
//! The gate is the flag that lets the attached programs record, so that all events start together.

mod held_starts;
pub mod import;
mod in_progress;
mod live;
pub mod orphans;
mod stacks;
mod streaming;

use std::fs;
use std::sync::Arc;

use anyhow::Result;
pub use live::{LiveState, MergerStatus};
pub use streaming::Stream;
use tripline_stream::merge::Merger;
use tripline_stream::model::catalog::{Catalog, Narrowing};
use tripline_stream::model::stream::{Block, Mapped, Sink};

use self::held_starts::HeldStarts;
use self::in_progress::Blocked;
use crate::capture::{Capture, Collector, RateLimitRequest};
use crate::enrich::ended::Ended;
use crate::enrich::paths::Paths;
use crate::enrich::pointees::Pointees;
use crate::enrich::rate_limit::Limiter;
use crate::enrich::reread::Reread;
use crate::host::process::launch::Child;
use crate::plan::capture::CapturePlan;
use crate::plan::detail::Detail;
use crate::plan::event::{Origin, PlannedEvent};
use crate::plan::request::CaptureRequest;
use crate::plan::resolve::tracepoint;
use crate::plan::resolve::watchpoint::WatchedAddress;
use crate::plan::tracing;
use crate::spec::event::CallGraph;
use crate::spec::scope::Tasks;
use crate::stacks::{Sideband, StackResolver};
use crate::workload::entry::StoppedCommand;

/// A capture whose gate is open. Its records wait in the kernel until it streams.
pub struct Session {
    pub capture: Capture,
    pub catalog: Catalog,
    pub collector: Collector,
    pub live: Arc<LiveState>,
    /// The rate limit, if it is the agent that applies it.
    pub late_limit: Option<u32>,
    stacks: Option<StackResolver<Sideband>>,
    pointees: Option<Pointees>,
    /// The starts of the spans that were under way before the gate opened.
    in_progress: Vec<u8>,
    request: CaptureRequest,
}

impl Session {
    /// Plans the request, attaches its events and opens the gate.
    pub fn arm(mut request: CaptureRequest) -> Result<Self> {
        let CapturePlan {
            events,
            spans,
            metrics,
            has_metrics_in_kernel,
            aggregation,
            is_limited_by_agent,
        } = CapturePlan::new(&mut request)?;
        let late_limit = request.rate_limit.filter(|&limit| limit > 0 && is_limited_by_agent);
        let rate_limit = RateLimitRequest {
            per_second: request.rate_limit.unwrap_or(0),
            is_applied_by_agent: is_limited_by_agent,
        };
        let (is_unrecorded, defers) = (aggregation.alone, aggregation.defers);
        let mut capture =
            Capture::new(&request.scope, &events, &request.details, rate_limit, aggregation)?;
        capture.attach(&events)?;
        let live = Arc::new(LiveState {
            merger: Arc::new(MergerStatus {
                debug: request.queue_debug.into(),
                ..MergerStatus::default()
            }),
            kernel_series: capture.aggregate()?,
            plan: metrics,
            in_kernel: has_metrics_in_kernel,
            open_spans: capture.open_spans()?,
            loss: Arc::new(capture.loss_account()),
        });
        let stacks = stacks::follow(&capture, &request.scope)?;
        // A capture that records nothing gets the smallest rings there are.
        let ring_size = if is_unrecorded && !defers { Some(0) } else { request.ring_size };
        let catalog = catalog(&mut capture, &request, spans.narrowing)?;
        let mut pointees = Pointees::new(&catalog);
        if let Some(pointees) = &mut pointees {
            pointees.kernel = stacks::kernel_names(&capture)?;
        }
        let rules = if is_unrecorded { &[][..] } else { &spans.named };
        let blocked = Blocked::survey(&request, rules, &events, &capture, live.open_spans.as_ref());
        let collector = capture.start(ring_size, request.queue_size)?;
        let in_progress = blocked.confirm();
        Ok(Self {
            catalog,
            capture,
            collector,
            live,
            late_limit,
            stacks,
            pointees,
            in_progress,
            request,
        })
    }

    /// If a watchpoint needs it, runs the command as far as its entry point, with all other events
    /// recording, and arms the watchpoints there.
    pub fn run_to_entry(&mut self, child: &mut Child) -> Result<Option<StoppedCommand>> {
        let (pid, events) = (child.pid(), self.capture.events());
        let has_names = events.iter().any(PlannedEvent::is_pending);
        // A watchpoint on a user address stops there only to read its first `old` value.
        let has_addresses = (events.iter().filter_map(PlannedEvent::watched_address))
            .any(|address| matches!(address, WatchedAddress::Address(at) if at >> 63 == 0));
        if self.request.scope.tasks != Tasks::Command(pid) || !(has_names || has_addresses) {
            return Ok(None);
        }
        let Some(mut command) = StoppedCommand::launch(child, has_names)? else { return Ok(None) };
        command.run_to_entry()?;
        let events = tracing::complete(&self.request, events)?;
        for (known, event) in self.catalog.events.iter_mut().zip(&events) {
            known.fields.clone_from(&event.ty.fields);
        }
        self.capture.attach_at_entry(events, pid)?;
        Ok(Some(command))
    }

    /// Runs the capture into a sink, on threads of its own. The capture comes back, since
    /// dropping it is what detaches.
    pub fn stream(mut self, mut sink: Box<dyn Sink>) -> Result<(Stream, Capture)> {
        if !self.in_progress.is_empty() {
            let records = std::mem::take(&mut self.in_progress).into();
            let wall_offset = self.collector.clock.wall_offset();
            sink.write(&Block { records, wall_offset, frames: Vec::new() })?;
        }
        let sink = self.enriching(sink);
        self.collector.maintain(&mut self.capture);
        let merger = Merger::new(self.request.queue_size, self.request.queue_debug);
        let CaptureRequest { pace, heartbeat, .. } = self.request;
        let backlog =
            if self.catalog.stacks { streaming::BACKLOG_WITH_STACKS } else { streaming::BACKLOG };
        let intervals =
            streaming::PollIntervals { pace, heartbeat, backlog, live: self.live.clone() };
        Ok((Stream::start(self.collector, merger, intervals, sink)?, self.capture))
    }

    /// Puts the stages that this capture needs before the sink. Records pass them from the bottom up.
    fn enriching(&mut self, mut next: Box<dyn Sink>) -> Box<dyn Sink> {
        let account = || self.live.loss.clone();
        // The service has a limit for each kind of output.
        let is_plain = self.request.metrics.is_none() && !self.request.has_flight_recorder;
        if let Some(limit) = self.late_limit.filter(|_| is_plain) {
            let mut limiter = Limiter::new(limit, account());
            next = Box::new(Mapped { change: move |block| limiter.apply(&block), next });
        }
        next = Box::new(account().into_stage(next));
        let events = self.capture.events();
        if let Some(mut stacks) = self.stacks.take() {
            next = Box::new(Mapped { change: move |block| stacks.apply(block), next });
        }
        if events.iter().any(|event| matches!(event.origin, Origin::Watchpoint(_))) {
            let mut ended = Ended::new(&self.catalog);
            next = Box::new(Mapped { change: move |block| ended.apply(block), next });
        }
        if let Some(mut pointees) = self.pointees.take() {
            next = Box::new(Mapped { change: move |block| pointees.apply(block), next });
        }
        if self.request.details.iter().any(|detail| detail.needs().joins_path) {
            let looked_up = if self.request.details.contains(&Detail::Path) { events } else { &[] };
            next = Box::new(Paths::new(looked_up, self.request.paths.clone(), account(), next));
        }
        if self.request.details.contains(&Detail::Path)
            || events.iter().any(PlannedEvent::has_string_arguments)
        {
            next = Box::new(Reread::new(
                events.iter().map(|event| event.filter.clone()).collect(),
                account(),
                next,
            ));
        }
        if self.live.open_spans.as_ref().is_some_and(|table| table.holds_starts()) {
            let dies_with_thread = events.iter().map(|event| event.span.dies_with_thread);
            let mut held = HeldStarts::new(self.live.clone(), dies_with_thread.collect());
            next = Box::new(Mapped { change: move |block| held.apply(block), next });
        }
        next
    }
}

fn catalog(
    capture: &mut Capture,
    request: &CaptureRequest,
    narrowing: Narrowing,
) -> Result<Catalog> {
    let mut events: Vec<_> = capture.events().iter().map(|event| event.ty.clone()).collect();
    tracepoint::define_constants(&mut events, capture.kernel_types()?);
    let system = rustix::system::uname();
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Ok(Catalog {
        host: system.nodename().to_string_lossy().into(),
        boot_id: boot_id.trim().into(),
        kernel: system.release().to_string_lossy().into(),
        arch: system.machine().to_string_lossy().into(),
        show_uid: request.details.contains(&Detail::Uid),
        stacks: capture.events().iter().any(|event| event.call_graph != CallGraph::Off),
        events,
        narrowing,
    })
}
