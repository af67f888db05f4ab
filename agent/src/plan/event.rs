//! A planned event: what to attach, and what to record of each hit. A hit is one firing of an
//! event's source, whether or not it is recorded.

use tripline_stream::filter::compiled::Filter;
use tripline_stream::model::catalog::EventType;
use tripline_stream::model::synthetic::Synthetic;

use super::resolve::counter::Sampled;
use super::resolve::probe::planned::PlannedProbe;
use super::resolve::tracepoint::Syscall;
use super::resolve::watchpoint::{PlannedWatchpoint, WatchedAddress};
use crate::spec::event::CallGraph;

#[derive(Clone, Debug)]
pub struct PlannedEvent {
    pub ty: EventType,
    pub origin: Origin,
    pub filter: Option<Filter>,
    pub call_graph: CallGraph,
    /// A glob matched the event, so it is skipped if the kernel refuses it.
    pub optional: bool,
    pub span: SpanPart,
}

/// The source of an event's hits, with all that attaching it needs.
#[derive(Clone, Debug)]
pub enum Origin {
    Tracepoint {
        /// The `config` of its perf event.
        id: u32,
        /// The offset at which the payload's last fixed field ends.
        fixed_len: u16,
    },
    Syscall(Syscall),
    Watchpoint(PlannedWatchpoint),
    Probe(PlannedProbe),
    Sampled(Sampled),
    Synthetic(Synthetic),
}

/// What the rest of the agent needs to know about a kind of source.
pub struct OriginTraits {
    /// Each hit has a code address to symbolize, even without a stack.
    pub has_address: bool,
    /// A hit's first address is that of the instruction after the one that caused it.
    pub fires_after: bool,
    /// Its programs run in the scheduler, and test and mark tasks other than the current one.
    pub tracks_scheduling: bool,
}

impl Origin {
    pub fn traits(&self) -> OriginTraits {
        let (has_address, fires_after, tracks_scheduling) = match self {
            Self::Tracepoint { .. } => (false, false, false),
            Self::Syscall(_) => (false, true, false),
            Self::Watchpoint(watchpoint) => (true, watchpoint.fires_after(), false),
            Self::Probe(probe) => (false, probe.uses_kernel_return(), false),
            Self::Sampled(_) => (true, false, false),
            Self::Synthetic(which) => (false, false, which.is_of_scheduler()),
        };
        OriginTraits { has_address, fires_after, tracks_scheduling }
    }
}

/// An event's role in the spans that it starts or ends.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpanPart {
    /// The event is traced only because a span needs it.
    pub is_added: bool,
    /// Its hits are wanted only if they end a span.
    pub only_ends: bool,
    /// Its hits outside the scope may end a span.
    pub ends_anywhere: bool,
    /// It starts a span of the thread that its fields name, rather than of the current one.
    pub names_subject: bool,
    /// It starts a span that its thread can leave open by exiting.
    pub dies_with_thread: bool,
    /// The kernel holds each of its hits back until that hit's span has lasted for `--min`.
    pub is_held: bool,
    /// Its records have stacks or details.
    pub is_large: bool,
    /// Its fields and filter are not known until the command reaches its entry point.
    pub is_unsettled: bool,
}

impl PlannedEvent {
    pub fn has_string_arguments(&self) -> bool {
        matches!(&self.origin, Origin::Syscall(call) if !call.strings.is_empty())
    }

    /// Returns where its variable is, if it is a watchpoint.
    pub fn watched_address(&self) -> Option<&WatchedAddress> {
        let Origin::Watchpoint(watchpoint) = &self.origin else { return None };
        Some(&watchpoint.address)
    }

    /// Whether it has to wait for the launched command to reach its entry point.
    pub fn is_pending(&self) -> bool {
        matches!(self.watched_address(), Some(WatchedAddress::Pending))
    }

    /// Whether it is io_uring's submission tracepoint, which older kernels call `…_sqe`.
    pub fn submits_to_uring(&self) -> bool {
        let name = self.ty.kind.tracepoint().map(|tracepoint| tracepoint.name.as_str());
        matches!(name, Some("io_uring_submit_req" | "io_uring_submit_sqe"))
    }

    /// Returns the system call's number, if the call is known to name a file.
    pub fn call_on_files(&self) -> Option<u32> {
        let Origin::Syscall(call) = &self.origin else { return None };
        (!call.files.is_empty()).then_some(call.number)
    }
}
