//! Finds the address and the type of what a watchpoint covers.

use super::slots::TooWide;
use crate::host::process::{mapped, threads};
use crate::plan::resolve::route::{Route, ValueLayout};
use crate::plan::resolve::variable;
use crate::plan::resolve::variable::{KERNEL, Located, Process, Wanted};
use crate::spec::event::{Access, EventSpec, Location, WatchpointSpec};
use crate::spec::scope::Scope;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Variable(#[from] variable::Error),
    #[error("a variable is in one process: give a command or -p, or add @kernel for the kernel's")]
    NoProcess,
    #[error("its size is unknown: give a length, as in mem:NAME/8")]
    NoSize,
    #[error(transparent)]
    TooWide(#[from] TooWide),
}

/// Returns the value of one of an event's terms.
pub fn term<'a>(spec: &'a EventSpec, key: &str) -> Option<&'a str> {
    spec.terms.iter().find(|term| term.key == key).and_then(|term| term.value.as_deref())
}

/// Whether it can only be located in a process that has reached its entry point.
pub fn names_a_process_variable(watchpoint: &WatchpointSpec) -> bool {
    matches!(&watchpoint.location, Location::Variable(variable) if variable.module.as_deref() != Some(KERNEL))
}

/// Finds what a watchpoint covers in a process. The term `type=` overrides a variable's type.
pub fn locate(
    spec: &EventSpec,
    watchpoint: &WatchpointSpec,
    pid: Option<u32>,
) -> Result<Located, Error> {
    let variable = match &watchpoint.location {
        Location::Variable(variable) => variable,
        &Location::Address(address) => {
            let value =
                Route::untyped(0, watchpoint.len.unwrap_or(watchpoint.access.default_len())).value;
            return Ok(Located { address, value });
        }
    };
    let is_code = watchpoint.access == Access::Execute;
    let wanted = Wanted { variable, cast: term(spec, "type"), is_code };
    let Located { address, value } = match names_a_process_variable(watchpoint) {
        true => Process::open(pid.ok_or(Error::NoProcess)?)?.locate(&wanted)?,
        false => variable::locate_in_kernel(&wanted)?,
    };
    Ok(Located { address, value: resized(value, watchpoint)? })
}

/// Finds where each of these processes has a variable. A scope takes in descendants that run other
/// programs, so this fails only if none has it, with the first one's error.
pub fn locate_in_each(
    spec: &EventSpec,
    watchpoint: &WatchpointSpec,
    pids: &[u32],
) -> Result<Vec<(u32, Located)>, Error> {
    let (label, mut found, mut failures) = (spec.label(), Vec::new(), Vec::new());
    for &pid in pids {
        match locate(spec, watchpoint, Some(pid)) {
            Ok(at) => found.push((pid, at)),
            Err(error) => failures.push((pid, error)),
        }
    }
    if found.is_empty() {
        return Err(failures.into_iter().next().map_or(Error::NoProcess, |(_, error)| error));
    }
    if found.iter().any(|(pid, at)| mapped::is_shared(threads::live(*pid), at.address)) {
        log::warn!(
            "{label} is in shared memory: accesses by processes outside the scope are unseen"
        );
    }
    let mut without = Vec::new();
    for (pid, error) in
        failures.into_iter().filter(|&(pid, _)| threads::is_alive(threads::live(pid)))
    {
        match error {
            Error::Variable(
                variable::Error::NotFound { .. } | variable::Error::NoSuchModule { .. },
            ) => {
                without.push(pid.to_string());
            }
            error => log::warn!("{label} is not watched in process {pid}: {error}"),
        }
    }
    if !without.is_empty() {
        log::info!("{label} is not watched in processes that lack it: {}", without.join(", "));
    }
    Ok(found)
}

/// Cuts or stretches a value to the length that the watchpoint gives.
pub fn resized(value: ValueLayout, watchpoint: &WatchpointSpec) -> Result<ValueLayout, Error> {
    let is_code = watchpoint.access == Access::Execute;
    match watchpoint.len.or(is_code.then(|| watchpoint.access.default_len())) {
        Some(len) if len != value.size => Ok(Route::untyped(0, len).value),
        _ if value.size == 0 => Err(Error::NoSize),
        _ => Ok(value),
    }
}

/// Whether it is on a user address, though the user has not said in which processes.
pub fn lacks_scope(watchpoint: &WatchpointSpec, scope: &Scope) -> bool {
    scope.is_default && matches!(watchpoint.location, Location::Address(at) if at >> 63 == 0)
}
