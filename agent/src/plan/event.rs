//! What to attach, and what to record of each hit.

use tripline_common::lookup::FileArgument;
use tripline_stream::filter::compiled::Filter;
use tripline_stream::model::catalog::EventType;
use tripline_stream::model::synthetic::Synthetic;

use super::sources::{Probe, Sampled, Watchpoint, Whereabouts};
use crate::spec::event::CallGraph;

#[derive(Clone, Debug)]
pub struct PlannedEvent {
    pub ty: EventType,
    pub origin: Origin,
    pub filter: Option<Filter>,
    pub call_graph: CallGraph,
    /// A glob matched it, so it is passed over if the kernel refuses it.
    pub optional: bool,
    pub span: SpanPart,
}

/// What the spans that an event starts or ends need of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpanPart {
    /// It is traced only because a span needs it.
    pub is_added: bool,
    /// Its hits are wanted only if they end a span.
    pub only_ends: bool,
    /// Its hits outside the scope may end one.
    pub ends_anywhere: bool,
    /// It starts one that belongs to the thread that it is about.
    pub names_subject: bool,
    /// It starts one that its thread can leave open by exiting.
    pub dies_with_thread: bool,
    /// It starts one that the kernel keeps to itself until it has lasted for `--min`.
    pub is_held: bool,
    /// Its records have stacks or details.
    pub is_large: bool,
    /// Its fields and filter are not known yet.
    pub is_unsettled: bool,
}

impl PlannedEvent {
    pub fn has_string_arguments(&self) -> bool {
        matches!(&self.origin, Origin::Syscall(call) if !call.strings.is_empty())
    }

    /// Where its variable is, if it is a watchpoint.
    pub fn whereabouts(&self) -> Option<&Whereabouts> {
        if let Origin::Watchpoint(watchpoint) = &self.origin {
            Some(&watchpoint.whereabouts)
        } else {
            None
        }
    }

    /// Whether it has to wait for the launched command to reach its entry point.
    pub fn is_pending(&self) -> bool {
        matches!(self.whereabouts(), Some(Whereabouts::Pending))
    }

    /// Older kernels have the second name.
    pub fn submits_to_uring(&self) -> bool {
        let name = self.ty.kind.tracepoint().map(|it| it.name.as_str());
        matches!(name, Some("io_uring_submit_req" | "io_uring_submit_sqe"))
    }

    /// The call's number, if it is known to name a file.
    pub fn call_on_files(&self) -> Option<u32> {
        let Origin::Syscall(call) = &self.origin else { return None };
        (!call.files.is_empty()).then_some(call.number)
    }
}

#[derive(Clone, Debug)]
pub enum Origin {
    Tracepoint {
        /// The `config` of its perf event.
        id: u32,
        /// Where the payload's last fixed field ends.
        fixed_len: u16,
    },
    Syscall(Syscall),
    Watchpoint(Watchpoint),
    Probe(Probe),
    Sampled(Sampled),
    Synthetic(Synthetic),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Syscall {
    /// For this architecture's 64-bit tasks.
    pub number: u32,
    /// Zero for an exit.
    pub arguments: u8,
    /// The positions of its string arguments. Empty for an exit.
    pub strings: Vec<u8>,
    /// For an exit, these are known only under `--path`.
    pub files: Vec<FileArgument>,
    /// One of `lookup::proof`.
    pub proof: u8,
    /// Whether the kernel may filter a hit that names no file.
    pub needs_file: bool,
    /// For an exit under `--path`: its entry, if that is not an event.
    pub hidden_entry: Option<Box<Syscall>>,
    /// Whether a new task can begin by returning from it.
    pub starts_tasks: bool,
}

/// Something that every event carries on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Detail {
    /// The real user id
    Uid,
    /// The executable's path
    Exe,
    /// The command line
    Args,
    /// The chain of parents
    Parents,
    /// The cgroup, and the container if it names one
    Cgroup,
    /// The file that each path or descriptor names
    Path,
}
