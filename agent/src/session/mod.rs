//! The life of one capture: plan, attach, open the gate, stream, and settle the books.

pub mod ending;

mod plan;

mod pump;

use std::fs;
use std::time::Duration;

use anyhow::Result;
use globset::GlobSet;
pub use pump::Stream;

use crate::capture::{Capture, Collector};
use crate::enrich::Mapped;
use crate::enrich::paths::Paths;
use crate::enrich::pointees::Pointees;
use crate::enrich::reread::Reread;
use crate::merge::Merger;
use crate::model::catalog::Catalog;
use crate::model::plan::{Detail, Origin};
use crate::model::scope::Scope;
use crate::model::spec::Selection;
use crate::model::stream::Sink;
use crate::resolve::tracepoint;

pub const DEFAULT_QUEUE_SIZE: u64 = 32 << 20;

/// Everything that decides what a capture emits.
#[derive(Clone, Debug)]
pub struct Request {
    pub selections: Vec<Selection>,
    /// Each applies to all events that have its fields.
    pub global_filters: Vec<String>,
    pub scope: Scope,
    pub details: Vec<Detail>,
    /// If there are any, system calls on other paths are filtered.
    pub paths: GlobSet,
    pub ring_size: Option<usize>,
    pub queue_size: usize,
    pub queue_debug: u8,
    /// How long events may gather before they are collected; a few times that in a flood.
    pub pace: Duration,
}

/// A capture whose gate is open. Its records wait in the kernel until it streams.
pub struct Session {
    pub capture: Capture,
    pub catalog: Catalog,
    pub collector: Collector,
    request: Request,
}

impl Session {
    pub fn arm(mut request: Request) -> Result<Self> {
        if !request.paths.is_empty() {
            request.details.push(Detail::Path);
        }
        let events = plan::plan(&request)?;
        let mut capture = Capture::new(&request.scope, events.len(), &request.details)?;
        capture.attach(&events)?;
        let collector = capture.start(request.ring_size, request.queue_size)?;
        Ok(Self { catalog: catalog(&capture, &request), capture, collector, request })
    }

    /// Runs the capture into a sink, on threads of its own. The capture comes back, since
    /// dropping it is what detaches.
    pub fn stream(self, sink: Box<dyn Sink>) -> Result<(Stream, Capture)> {
        let sink = self.enriching(sink);
        let merger = Merger::new(self.request.queue_size, self.request.queue_debug);
        Ok((Stream::start(self.collector, merger, self.request.pace, sink)?, self.capture))
    }

    /// Puts the stages that this capture needs before the sink, last first.
    fn enriching(&self, mut next: Box<dyn Sink>) -> Box<dyn Sink> {
        let events = self.capture.events();
        if let Some(mut pointees) = Pointees::new(&self.catalog) {
            next = Box::new(Mapped { change: move |block| pointees.apply(block), next });
        }
        let has_names = |it: &Detail| matches!(it, Detail::Exe | Detail::Cgroup | Detail::Path);
        if self.request.details.iter().any(has_names) {
            next = Box::new(Paths::new(events, self.request.paths.clone(), next));
        }
        if events
            .iter()
            .any(|it| matches!(&it.origin, Origin::Syscall(call) if !call.strings.is_empty()))
        {
            next = Box::new(Reread::new(events.iter().map(|it| it.filter.clone()).collect(), next));
        }
        next
    }
}

fn catalog(capture: &Capture, request: &Request) -> Catalog {
    let mut events: Vec<_> = capture.events().iter().map(|event| event.ty.clone()).collect();
    tracepoint::define_constants(&mut events);
    let system = rustix::system::uname();
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Catalog {
        host: system.nodename().to_string_lossy().into(),
        boot_id: boot_id.trim().into(),
        kernel: system.release().to_string_lossy().into(),
        arch: system.machine().to_string_lossy().into(),
        show_uid: request.details.contains(&Detail::Uid),
        stacks: false,
        events,
    }
}
