//! Watches, probes and sampled events, resolved.

use std::fs::File;
use std::sync::Arc;

use tripline_common::probe::Probe as ProbeSettings;

use super::variable::Route;
use crate::perf::request::Request;

#[derive(Clone, Debug)]
pub struct Watchpoint {
    /// For all of its bytes, wherever they turn out to be.
    pub request: Request,
    pub whereabouts: Whereabouts,
}

#[derive(Clone, Debug)]
pub enum Whereabouts {
    /// As typed: the same in every process, and one slot.
    Address(u64),
    Kernel(u64),
    /// Each process, and where it has the variable.
    Processes(Vec<(u32, u64)>),
    /// In a launched command that has yet to reach its entry point.
    Pending,
    Heap {
        route: Route,
        arm: Trigger,
        disarm: Option<Trigger>,
    },
}

/// A probe, by name, and its field that points at an object.
#[derive(Clone, Debug)]
pub struct Trigger {
    pub event: String,
    pub field: u8,
}

/// In a probe's `config`: the bit that asks for the kernel's return probe, and where the offset of
/// a USDT semaphore starts.
pub const KERNEL_RETURN: u64 = 1;
pub const SEMAPHORE_SHIFT: u32 = 32;

#[derive(Clone, Debug)]
pub struct Probe {
    /// In the order in which they are placed.
    pub sites: Vec<(Request, ProbeSettings)>,
    /// For a function whose tail calls can be seen to return only in its callers.
    pub landings: Option<Landings>,
    /// `None` in the kernel.
    pub file: Option<Arc<File>>,
    pub versions: Option<Arc<dyn Versions>>,
}

/// The files that take the place of a probed one, as at an upgrade.
pub trait Versions: std::fmt::Debug + Send + Sync {
    fn path(&self) -> &std::path::Path;

    /// The one that a program would load if it started now.
    fn current(&self) -> Option<File>;

    /// The probe in that one, if it has the same fields there.
    fn resolve(&self) -> Result<Probe, String>;
}

#[derive(Clone, Debug)]
pub struct Landings {
    pub like: Request,
    pub settings: ProbeSettings,
    /// Makes a request like that one for a return address in a process.
    pub find: fn(&Request, u32, u64) -> Option<Request>,
}

#[derive(Clone, Debug)]
pub struct Sampled {
    pub request: Request,
    /// The only CPUs that its PMU serves.
    pub cpus: Option<Vec<u32>>,
}
