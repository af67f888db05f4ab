//! Watchpoints (`mem:…`): where their bytes are, and the debug registers that cover them.

mod locate;
mod planned;
mod slots;

use anyhow::{Context, Result, bail, ensure};

pub use self::locate::{Error, locate, locate_in_each, names_a_process_variable, term};
pub use self::planned::{ArmingProbe, PlannedWatchpoint, WatchedAddress, plan};
pub use self::slots::{TooWide, slots};
use super::variable::Located;
use crate::perf::Request;
use crate::spec::Usage;
use crate::spec::event::{Access, EventSpec, Location, WatchpointSpec};
use crate::spec::scope::Scope;

/// Returns the requests that count a watchpoint, or none if it must be located in each process.
pub fn counters(spec: &EventSpec, watched: &WatchpointSpec, scope: &Scope) -> Result<Vec<Request>> {
    if let Some(term) = spec.terms.iter().find(|term| term.key != "type") {
        bail!(Usage(format!("a counted watch takes the terms name and type, not {}", term.key)));
    } else if names_a_process_variable(watched) && !scope.is_per_cpu() {
        return Ok(Vec::new());
    }
    ensure!(
        !locate::lacks_scope(watched, scope),
        Usage(format!("{} is an address in some process: give a command, -p or -a", spec.label()))
    );
    let located = locate(spec, watched, None);
    let requests = located.and_then(|located| requests(spec, watched, &located));
    requests.with_context(|| format!("cannot watch {}", spec.label()))
}

/// Returns a counting request for each slot. An address stays as typed, for the kernel to judge.
pub fn requests(
    spec: &EventSpec,
    watched: &WatchpointSpec,
    located: &Located,
) -> Result<Vec<Request>, Error> {
    let (address, size) = (located.address, located.value.size);
    let slots = match (&watched.location, watched.access) {
        (Location::Address(_), _) | (_, Access::Execute) => vec![(address, size)],
        _ => slots(address, size)?,
    };
    let request = |(address, len)| {
        Request::breakpoint(spec.label(), address, len, watched.access).modifiers(spec.modifiers)
    };
    Ok(slots.into_iter().map(request).collect())
}
