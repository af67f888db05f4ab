//! Watches, probes and sampled events, resolved.

use tripline_common::probe::Probe as ProbeSettings;

use super::request::Request;
use super::variable::Route;

#[derive(Clone, Debug)]
pub struct Watch {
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

#[derive(Clone, Debug)]
pub struct Probe {
    pub sites: Vec<(Request, ProbeSettings)>,
}

#[derive(Clone, Debug)]
pub struct Sampled {
    pub request: Request,
    /// The only CPUs that its PMU serves.
    pub cpus: Option<Vec<u32>>,
}
