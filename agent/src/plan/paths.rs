//! What `--path` and `--with path` change in a plan.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use tripline_stream::model::catalog::{EventKind, Field, Place, Type};

use super::detail::Detail;
use super::event::{Origin, PlannedEvent};
use super::request::CaptureRequest;
use super::resolve::tracepoint;
use super::resolve::tracepoint::Syscall;
use crate::host::kernel::tracefs::Tracefs;

/// Returns the events that `--path` traces without `-e`.
pub fn default_events() -> &'static str {
    let has_uring = Tracefs::find().is_ok_and(|tracefs| {
        tracepoint::resolve(&tracefs, "io_uring", "io_uring_submit_*").is_ok()
    });
    match has_uring {
        true => "syscalls:sys_enter_*,io_uring:io_uring_submit_*",
        false => "syscalls:sys_enter_*",
    }
}

/// Adds the fields that `--with path` gives, and narrows the events to those that `--path` needs.
pub(super) fn adapt(request: &CaptureRequest, events: &mut Vec<PlannedEvent>) -> Result<()> {
    if request.details.contains(&Detail::Path) {
        let field = |(name, index): (&str, u16)| Field {
            name: name.into(),
            place: Place::Text { index },
            ty: Type::Text,
        };
        for event in events.iter_mut().filter(|event| event.submits_to_uring()) {
            event.ty.fields.extend([("filename", 0), ("newname", 1)].map(field));
        }
    }
    if request.paths.is_empty() { Ok(()) } else { narrow(events) }
}

/// Keeps those of a glob's system calls that name a file. Only a call's entry shows which file that
/// is, so an exit that is traced alone gets a hidden entry.
fn narrow(events: &mut Vec<PlannedEvent>) -> Result<()> {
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
        // If the exit is traced too, the agent must see every entry to know which exits to keep.
        call.needs_file = !exited.contains(&call.number);
        if let EventKind::SyscallExit(exit) = &event.ty.kind {
            let entry = entry_of(&tracefs, &exit.name)?.filter(|entry| !entry.files.is_empty());
            call.files = entry.as_ref().map(|entry| entry.files.clone()).unwrap_or_default();
            call.hidden_entry = entry.filter(|_| !entered.contains(&call.number)).map(Box::new);
        }
    }
    ensure!(
        events.iter().any(|event| event.call_on_files().is_some() || event.submits_to_uring()),
        "--path needs a system call that takes a path or a descriptor, such as syscalls:sys_enter_openat"
    );
    events.retain(|event| match &event.origin {
        Origin::Syscall(call) => !event.optional || !call.files.is_empty(),
        _ => {
            !event.optional
                || event.ty.kind.tracepoint().is_none_or(|found| found.system != "syscalls")
        }
    });
    Ok(())
}

fn entry_of(tracefs: &Tracefs, exit: &str) -> Result<Option<Syscall>> {
    let name = exit.replacen("sys_exit", "sys_enter", 1);
    Ok(tracepoint::read(tracefs, "syscalls", &name)?.and_then(|layout| layout.syscall))
}
