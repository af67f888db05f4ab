//! Sets up the naming of stacks.

use anyhow::Result;

use crate::capture::{Capture, Clock};
use crate::host::threads;
use crate::plan::event::{Origin, PlannedEvent};
use crate::plan::sources::KERNEL_RETURN;
use crate::spec::event::{Access, CallGraph};
use crate::spec::scope::Scope;
use crate::stacks::{KernelNames, Sideband, Stacks};

/// Starts to follow the scope's memory mappings, if any event has a frame.
pub fn follow(capture: &Capture, scope: &Scope) -> Result<Option<Stacks<Sideband>>> {
    let events = capture.events();
    let has_stacks = events.iter().any(|it| it.call_graph != CallGraph::Off);
    if !has_stacks
        && !events.iter().any(|it| matches!(it.origin, Origin::Watchpoint(_) | Origin::Sampled(_)))
    {
        return Ok(None);
    }
    let pids = (!scope.is_per_cpu()).then(|| threads::processes_of(scope.ids()));
    let clock = Clock::new();
    let sideband = Sideband::start(pids.as_deref(), move || clock.now())?;
    let fires_after = events.iter().map(fires_after).collect();
    Ok(Some(Stacks::new(sideband, kernel_names(capture)?, fires_after, has_stacks)))
}

pub fn kernel_names(capture: &Capture) -> Result<KernelNames> {
    Ok(match capture.namer()? {
        Some(namer) => KernelNames::Asked(Box::new(move |address| namer.name(address))),
        None => KernelNames::Listed(None),
    })
}

/// Whether its first address is that of the instruction after the one that caused it.
fn fires_after(event: &PlannedEvent) -> bool {
    match &event.origin {
        Origin::Watchpoint(watchpoint) => {
            cfg!(target_arch = "x86_64")
                && watchpoint.request.attr.bp_type != Access::Execute as u32
        }
        Origin::Syscall(_) => true,
        Origin::Probe(probe) => {
            probe.sites.iter().any(|(it, _)| it.attr.config & KERNEL_RETURN != 0)
        }
        _ => false,
    }
}
