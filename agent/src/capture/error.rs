//! Why a capture could not start.

use std::io;

use rustix::io::Errno;

use crate::host::kernel::{btf, features};
use crate::perf::OpenError;
use crate::plan::resolve::route::Unreachable;
use crate::plan::resolve::watchpoint::TooWide;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot create the eBPF map {name}")]
    Map { name: String, source: io::Error },
    #[error("cannot load the eBPF program {name}{verifier}")]
    Load { name: String, verifier: String, source: io::Error },
    #[error("cannot attach a program to {event}")]
    Attach { event: String, source: io::Error },
    #[error("the kernel refused an event")]
    Open(#[from] OpenError),
    #[error("cannot map a ring of {size} bytes for CPU {cpu}")]
    Ring { cpu: u32, size: usize, source: io::Error },
    #[error("the rings would take {} MiB, over half of the {} MiB that are available: use a smaller -m", total >> 20, available >> 20)]
    RingsTooLarge { total: u64, available: u64 },
    #[error(transparent)]
    Types(#[from] btf::Error),
    #[error(transparent)]
    Tracefs(#[from] crate::host::kernel::tracefs::Error),
    #[error(transparent)]
    Features(#[from] features::Error),
    #[error("cannot trace {event} on this kernel: {cause}")]
    Layout { event: String, cause: String },
    #[error("a capture can have at most {} events", tripline_common::record::meta::MAX_EVENTS)]
    TooManyEvents,
    #[error("the system calls' filters are too large together")]
    TooManyFilters,
    #[error("cannot read {event} at {address:#x}")]
    Unreadable { event: String, address: u64, source: io::Error },
    #[error(transparent)]
    Unreachable(#[from] Unreachable),
    #[error("cannot arm a watch")]
    TooWide(#[from] TooWide),
    #[error("probes can arm at most {} watches", tripline_common::watchpoint::MAX_HEAP_WATCHPOINTS)]
    TooManyHeapWatchpoints,
    #[error(
        "on this kernel a watch would hang the program that hits it: arm64 needs Linux 6.6, or a \
         recent stable release of an older one"
    )]
    NoStepping,
    #[error("there is no thread {0}")]
    NoThread(u32),
    #[error("there is no CPU {cpu}; this machine can have {possible}")]
    NoCpu { cpu: u32, possible: String },
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// Whether the kernel objects to this event, rather than to the agent or for lack of room.
    pub(super) fn concerns_one_event(&self) -> bool {
        let errno = match self {
            Self::Open(error) => Some(error.errno),
            Self::Attach { source, .. } => Errno::from_io_error(source),
            Self::Layout { .. } => return true,
            _ => None,
        };
        errno.is_some_and(|errno| ![Errno::MFILE, Errno::NFILE, Errno::NOMEM].contains(&errno))
    }

    fn event(&self) -> &str {
        match self {
            Self::Open(error) => &error.request.event,
            Self::Attach { event, .. } | Self::Layout { event, .. } => event,
            _ => "",
        }
    }
}

/// Says which of a glob's events the kernel refused, and fails if that left none.
pub(super) fn pass_over(mut refused: Vec<Error>, none_left: bool) -> Result<(), Error> {
    const NAMED: usize = 8;
    match refused.len() {
        0 => {}
        _ if none_left => return Err(refused.swap_remove(0)),
        count => {
            let named = if log::log_enabled!(log::Level::Debug) { count } else { NAMED };
            let names: Vec<_> = refused.iter().take(named).map(Error::event).collect();
            let more = if count > named { ", ... (-v names them all)" } else { "" };
            let names = names.join(", ");
            log::info!("passing over {count} that the kernel will not attach: {names}{more}");
        }
    }
    Ok(())
}
