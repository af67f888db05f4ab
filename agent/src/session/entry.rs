//! Holds a launched command at its entry point, where its variables have their addresses.

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::Session;
use crate::host::launch::Child;
use crate::host::setuid;
use crate::plan;
use crate::plan::event::PlannedEvent;
use crate::plan::sources::Whereabouts;
use crate::spec::scope::Tasks;
use crate::sys::ptrace::Tracee;

/// Dropping it kills the command, none of whose own code has run.
pub struct AtEntry {
    tracee: Option<Tracee>,
    pid: u32,
}

impl AtEntry {
    pub fn resume(mut self) {
        self.tracee = None;
    }
}

impl Drop for AtEntry {
    fn drop(&mut self) {
        if let Some(pid) = Pid::from_raw(self.pid as i32).filter(|_| self.tracee.is_some()) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

impl Session {
    /// If a watch needs it, runs the command as far as its entry point, with all other events
    /// recording, and completes the watches there.
    pub fn run_to_entry(&mut self, child: &mut Child) -> Result<Option<AtEntry>> {
        let (pid, events) = (child.pid(), self.capture.events());
        let has_names = events.iter().any(PlannedEvent::is_pending);
        // These want only their first `old`, and can do without.
        let has_addresses = events
            .iter()
            .any(|it| matches!(it.whereabouts(), Some(Whereabouts::Address(at)) if at >> 63 == 0));
        if self.request.scope.tasks != Tasks::Command(pid) || !(has_names || has_addresses) {
            return Ok(None);
        }
        let allowed = setuid::check_hold(self.request.scope.program.as_deref());
        let tracee = match allowed.map_err(std::io::Error::other).and_then(|()| Tracee::seize(pid))
        {
            Err(_) if !has_names => return Ok(None),
            seized => seized.context("cannot stop the command to find its variables")?,
        };
        let mut at_entry = AtEntry { tracee: Some(tracee), pid };
        if let Err(error) = child.release() {
            at_entry.resume();
            return Err(error.into());
        }
        let arrived = at_entry.tracee.as_mut().map_or(Ok(false), Tracee::run_to_entry);
        if has_names {
            let arrived = arrived.context("cannot stop the command at its entry point")?;
            ensure!(arrived, "the command ended before its entry point");
        }
        let events = plan::complete(&self.request, events)?;
        for (known, event) in self.catalog.events.iter_mut().zip(&events) {
            known.fields.clone_from(&event.ty.fields);
        }
        self.capture.attach_at_entry(events, pid)?;
        Ok(Some(at_entry))
    }
}
