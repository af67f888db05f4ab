//! Sets up a capture's symbolization.

use anyhow::Result;

use crate::capture::{Capture, Clock};
use crate::host::process::threads;
use crate::spec::event::CallGraph;
use crate::spec::scope::Scope;
use crate::stacks::{KernelSymbols, Sideband, StackResolver};

/// Starts to follow the scope's memory mappings, if any event has a frame.
pub fn follow(capture: &Capture, scope: &Scope) -> Result<Option<StackResolver<Sideband>>> {
    let events = capture.events();
    let has_stacks = events.iter().any(|event| event.call_graph != CallGraph::Off);
    if !has_stacks && !events.iter().any(|event| event.origin.traits().has_address) {
        return Ok(None);
    }
    let pids = (!scope.is_per_cpu()).then(|| threads::processes_of(scope.ids()));
    let clock = Clock::new();
    let sideband = Sideband::start(pids.as_deref(), move || clock.now())?;
    let fires_after = events.iter().map(|event| event.origin.traits().fires_after).collect();
    Ok(Some(StackResolver::new(sideband, kernel_names(capture)?, fires_after, has_stacks)))
}

pub fn kernel_names(capture: &Capture) -> Result<KernelSymbols> {
    Ok(match capture.kernel_symbolizer()? {
        Some(symbolizer) => KernelSymbols::Asked(Box::new(move |address| symbolizer.name(address))),
        None => KernelSymbols::Listed(None),
    })
}
