//! What `--path` changes in a plan.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use crate::host::tracefs::Tracefs;
use crate::model::catalog::EventKind;
use crate::model::plan::{Origin, PlannedEvent, Syscall};
use crate::resolve::tracepoint;

/// Of a glob's system calls, leaves those that name a file. Only an entry shows which file that is,
/// so an exit that is traced alone gets a hidden one.
pub fn narrow(events: &mut Vec<PlannedEvent>) -> Result<()> {
    let numbers = |is_exit| -> HashSet<_> {
        let number = |event: &PlannedEvent| match (&event.origin, &event.ty.kind) {
            (Origin::Syscall(call), kind) => {
                (matches!(kind, EventKind::SyscallExit(_)) == is_exit).then_some(call.number)
            }
            _ => None,
        };
        events.iter().filter_map(number).collect()
    };
    let (entered, exited, tracefs) = (numbers(false), numbers(true), Tracefs::find()?);
    for event in events.iter_mut() {
        let Origin::Syscall(call) = &mut event.origin else { continue };
        // An exit must be told the fate of each entry.
        call.needs_file = !exited.contains(&call.number);
        if let EventKind::SyscallExit(exit) = &event.ty.kind {
            let entry = entry_of(&tracefs, &exit.name)?.filter(|it| !it.files.is_empty());
            call.files = entry.as_ref().map(|it| it.files.clone()).unwrap_or_default();
            call.hidden_entry = entry.filter(|_| !entered.contains(&call.number)).map(Box::new);
        }
    }
    ensure!(
        events.iter().any(|it| it.call_on_files().is_some()),
        "--path needs a system call that takes a path or a descriptor, such as syscalls:sys_enter_openat"
    );
    events.retain(|event| match &event.origin {
        Origin::Syscall(call) => !event.optional || !call.files.is_empty(),
        _ => !event.optional || event.ty.kind.tracepoint().is_none_or(|it| it.system != "syscalls"),
    });
    Ok(())
}

fn entry_of(tracefs: &Tracefs, exit: &str) -> Result<Option<Syscall>> {
    let name = exit.replacen("sys_exit", "sys_enter", 1);
    Ok(tracepoint::read(tracefs, "syscalls", &name)?.and_then(|it| it.syscall))
}
