//! The agent's side of the kernel programs: loading, attaching, and collecting their records.

mod aggregation;
mod clock;
mod collector;
mod error;
mod kernel_symbolizer;
mod loader;
mod loss;
mod maintenance;
mod probe;
mod rate_limit;
mod sampled;
mod sampler;
mod scope;
mod shared;
mod syscalls;
mod tracepoint;
mod watchpoint;

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aya_log::EbpfLogger;
pub use clock::Clock;
pub use collector::{Collector, Stopper};
pub use error::Error;
use tripline_common::record::meta;
use tripline_common::settings::{Settings, feature};
use tripline_common::shared::BUFFERS_PER_CPU;
use tripline_stream::loss::LossAccount;
use zerocopy::FromZeros;

pub use self::aggregation::KernelSeries;
pub use self::aggregation::open_spans::OpenSpans;
use self::loader::dispatch::Dispatched;
use self::loader::footprint::Footprint;
pub use self::loader::footprint::kernel_memory;
use self::loader::kernel::RunningKernel;
use self::loader::object::{LoadedObject, MapSize};
pub use self::loader::template::preload;
use self::loss::SkipSource;
use self::probe::maintenance::MaintainedProbe;
pub use self::rate_limit::RateLimitRequest;
use self::sampler::maintenance::MaintainedSampler;
use self::scope::shared_marks::{MarksKey, SharedMarks};
use self::tracepoint::synthetic;
use self::watchpoint::maintenance::MaintainedWatchpoint;
use crate::capture::shared::SharedMaps;
use crate::host::cpus;
use crate::host::kernel::btf::KernelTypes;
use crate::host::kernel::{btf, features};
use crate::plan::aggregation::Aggregation;
use crate::plan::detail::Detail;
use crate::plan::event::{Origin, PlannedEvent};
use crate::spec::event::CallGraph;
use crate::spec::scope::Scope;
use crate::sys::bpf;
use crate::sys::closer::SlowToClose;

/// The reader of the programs' own diagnostics.
pub type KernelLog = EbpfLogger<&'static dyn log::Log>;

/// Programs that are attached. They record nothing until a [`Collector`] opens the gate.
pub struct Capture {
    kernel: RunningKernel,
    object: LoadedObject,
    /// What every instance's settings start from.
    settings: Box<Settings>,
    shared: Arc<SharedMaps>,
    scope: Scope,
    /// The events that were attached, by number.
    events: Vec<PlannedEvent>,
    /// The steps that their programs take.
    aggregation: Aggregation,
    skip_sources: Vec<SkipSource>,
    /// Watchpoints, sampled events and probes, until the collector takes them.
    watchpoints: Vec<MaintainedWatchpoint>,
    sampled: Vec<MaintainedSampler>,
    probes: Vec<MaintainedProbe>,
    /// Holds each program in place.
    links: Vec<OwnedFd>,
    dispatched: Dispatched,
    shared_marks: Option<Arc<SharedMarks>>,
    slow_links: SlowToClose,
}

/// Holds a capture's programs in place.
pub struct Links {
    _own: Vec<OwnedFd>,
    _dispatched: Dispatched,
    _shared_marks: Option<Arc<SharedMarks>>,
    _footprint: Arc<Footprint>,
}

impl Capture {
    /// Creates the maps, with room for these events, and starts to follow the scope's tasks.
    pub fn new(
        scope: &Scope,
        planned: &[PlannedEvent],
        details: &[Detail],
        rate_limit: RateLimitRequest,
        aggregation: Aggregation,
    ) -> Result<Self, Error> {
        features::check_age()?;
        let events = planned.len();
        if events > meta::MAX_EVENTS.into() {
            return Err(Error::TooManyEvents);
        }
        let possible_cpus = cpus::possible()?.last().map_or(1, |last| last + 1);
        let looks_up = details.contains(&Detail::Path);
        let key = MarksKey::of(scope, planned, looks_up);
        let shared_marks = key.and_then(SharedMarks::find);
        let marks = shared_marks.as_ref().map(|shared| shared.table.clone());
        let mut sizes = map_sizes(planned, possible_cpus, looks_up);
        sizes.extend(aggregation::map_sizes(&aggregation, events as u32));
        let object = LoadedObject::load(&sizes, marks)?;
        let kernel = RunningKernel::inspect()?;
        let mut settings = Box::new(Settings::new_zeroed());
        rate_limit.describe(&mut settings);
        settings.aggregation = aggregation::settings(&aggregation);
        settings.kernel = kernel.layout;
        settings.session.possible_cpus = possible_cpus;
        settings.session.events = events as u32;
        settings.features = details.iter().fold(0, |bits, detail| bits | detail.needs().feature);
        let mut capture = Self {
            shared: Arc::new(SharedMaps::map(&object, possible_cpus, events as u32)?),
            kernel,
            object,
            settings,
            scope: scope.clone(),
            events: Vec::new(),
            aggregation,
            skip_sources: Vec::new(),
            watchpoints: Vec::new(),
            sampled: Vec::new(),
            probes: Vec::new(),
            links: Vec::new(),
            dispatched: Dispatched::default(),
            shared_marks,
            slow_links: SlowToClose::default(),
        };
        if looks_up {
            capture.prepare_lookups()?;
        }
        capture.follow_scope(planned, key)?;
        Ok(capture)
    }

    /// Numbers the events in order, passing over the optional ones that the kernel refuses.
    pub fn attach(&mut self, planned: &[PlannedEvent]) -> Result<(), Error> {
        self.classify_subjects(planned)?;
        self.prepare_spans(planned)?;
        let (mut syscalls, mut refused) = (Vec::new(), Vec::new());
        for event in planned {
            let number = self.events.len() as u16;
            let attached = match &event.origin {
                &Origin::Tracepoint { id, fixed_len } => {
                    self.attach_tracepoint(event, number, id, fixed_len)
                }
                Origin::Syscall(call) => {
                    syscalls.push((number, event, call));
                    Ok(())
                }
                Origin::Watchpoint(watchpoint) => {
                    self.attach_watchpoint(event, number, watchpoint, planned)
                }
                Origin::Probe(_) => Ok(()),
                Origin::Sampled(sampled) => self.attach_sampled(event, number, sampled),
                &Origin::Synthetic(which) => self.attach_synthetic(event, number, which, planned),
            };
            match attached {
                Ok(()) => self.events.push(event.clone()),
                Err(error) if event.optional && error.concerns_one_event() => refused.push(error),
                Err(error) => return Err(error),
            }
        }
        self.attach_probes(planned)?;
        self.attach_syscalls(&syscalls)?;
        error::pass_over(refused, self.events.is_empty())
    }

    pub fn events(&self) -> &[PlannedEvent] {
        &self.events
    }

    /// A new account for the events that have been attached.
    pub fn loss_account(&self) -> LossAccount {
        let shared = self.shared.clone();
        LossAccount::new(self.events.len(), move |event| loss::counted_by_programs(&shared, event))
    }

    /// The kernel's BTF, which stays loaded until the capture starts.
    pub fn kernel_types(&mut self) -> Result<&KernelTypes, btf::Error> {
        self.kernel.types()
    }

    /// The programs' own log, if `-v` asks for it.
    pub fn kernel_log(&self) -> Option<KernelLog> {
        self.object.kernel_log(&self.settings)
    }

    /// Frees all that only attaching needs. The second links take the kernel long to close.
    pub fn into_links(mut self) -> (Links, Vec<OwnedFd>) {
        let links = Links {
            _own: self.links,
            _dispatched: self.dispatched,
            _shared_marks: self.shared_marks,
            _footprint: self.object.footprint,
        };
        (links, std::mem::take(&mut self.slow_links.0))
    }

    /// Settings for one event's own instance.
    fn settings_for(&self, number: u16, event: &PlannedEvent) -> Box<Settings> {
        let mut settings = self.settings.clone();
        settings.event.number = number;
        settings.event.filter = event.filter.is_some().into();
        settings.features |= stack_features(event);
        settings.features |= synthetic::features(event, settings.span.hardirq_mask != 0);
        settings
    }

    /// Attaches a raw-tracepoint program. A typed one needs no tracepoint's name.
    fn link(program: &OwnedFd, tracepoint: &str, typed: bool) -> Result<OwnedFd, Error> {
        let name = CString::new(tracepoint).ok().filter(|_| !typed);
        bpf::attach_raw_tracepoint(program.as_fd(), name.as_deref())
            .map_err(|source| Error::Attach { event: tracepoint.to_owned(), source })
    }

    /// Keeps a program that has no events of its own on a raw tracepoint.
    fn hook(&mut self, program: &str, tracepoint: &str, settings: &Settings) -> Result<(), Error> {
        let program = self.object.instance(program, settings, None, None)?;
        self.links.push(Self::link(&program, tracepoint, false)?);
        Ok(())
    }
}

/// The room that every capture needs in the maps, and what each kind of event adds.
fn map_sizes(planned: &[PlannedEvent], possible_cpus: u32, looks_up: bool) -> Vec<MapSize> {
    let (events, buffers) = (planned.len() as u32, possible_cpus * BUFFERS_PER_CPU);
    let page = rustix::param::page_size() as u32;
    let mut sizes = vec![
        MapSize::new("CPUS", possible_cpus),
        MapSize::new("RINGS", possible_cpus),
        MapSize::new("BUFFERS", buffers),
        MapSize::new("WALKS", if looks_up { buffers } else { 0 }),
        MapSize::new("COUNTERS", possible_cpus * events.max(1)),
        MapSize::new("DOORBELL", page),
        rate_limit::map_size(events),
    ];
    // The programs write to their log only under `-v`.
    if !log::log_enabled!(log::Level::Debug) {
        sizes.push(MapSize::new("AYA_LOGS", page));
    }
    sizes.extend(planned.iter().flat_map(|event| match &event.origin {
        Origin::Tracepoint { .. } | Origin::Syscall(_) | Origin::Sampled(_) => vec![],
        Origin::Watchpoint(_) => vec![watchpoint::variables::map_size()],
        Origin::Probe(probe) => probe::map_sizes(event, probe, events),
        &Origin::Synthetic(which) => synthetic::map_sizes(which),
    }));
    sizes
}

fn stack_features(event: &PlannedEvent) -> u32 {
    match event.call_graph {
        CallGraph::Off => 0,
        CallGraph::FramePointers => feature::STACK,
        CallGraph::Dwarf => feature::STACK | feature::STACK_COPY,
    }
}
