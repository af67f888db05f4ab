//! Sets up the naming of stacks.

use anyhow::Result;

use crate::capture::Clock;
use crate::enrich::stacks::{KernelNames, Sideband, Stacks};
use crate::host::threads;
use crate::model::catalog::EventKind;
use crate::model::plan::{Origin, PlannedEvent};
use crate::model::scope::Scope;
use crate::model::spec::{Access, CallGraph};

/// Starts to follow the scope's memory mappings, if any event has a frame.
pub fn follow(events: &[PlannedEvent], scope: &Scope) -> Result<Option<Stacks<Sideband>>> {
    let has_stacks = events.iter().any(|it| it.call_graph != CallGraph::Off);
    if !has_stacks
        && !events.iter().any(|it| matches!(it.origin, Origin::Watch(_) | Origin::Sampled(_)))
    {
        return Ok(None);
    }
    let pids = (!scope.is_per_cpu()).then(|| threads::processes_of(scope.ids()));
    let clock = Clock::new();
    let sideband = Sideband::start(pids.as_deref(), move || clock.now())?;
    let fires_after = events.iter().map(fires_after).collect();
    Ok(Some(Stacks::new(sideband, KernelNames::running(), fires_after, has_stacks)))
}

/// Whether its first address is that of the instruction after the one that caused it.
fn fires_after(event: &PlannedEvent) -> bool {
    match &event.origin {
        Origin::Watch(watch) => {
            cfg!(target_arch = "x86_64") && watch.request.attr.bp_type != Access::Execute as u32
        }
        Origin::Syscall(_) => true,
        _ => matches!(event.ty.kind, EventKind::Probe { is_return: true, .. }),
    }
}
