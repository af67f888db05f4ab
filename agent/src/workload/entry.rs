//! Stops a launched command at its exec or its entry point, where its variables have addresses.

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::host::process::launch::Child;
use crate::host::process::setuid;
use crate::sys::ptrace::Tracee;

/// A command under `ptrace`. Dropping it kills the command, none of whose own code has run.
pub struct StoppedCommand {
    tracee: Option<Tracee>,
    pid: u32,
    /// A variable has to be found, so a failure to stop the command is an error.
    is_required: bool,
}

impl StoppedCommand {
    /// Releases a held command under `ptrace`. If that is impossible and not `is_required`, the
    /// command stays held and the result is `None`.
    pub fn launch(child: &mut Child, is_required: bool) -> Result<Option<Self>> {
        let pid = child.pid();
        let allowed = setuid::check_hold(Some(child.program())).map_err(std::io::Error::other);
        let tracee = match allowed.and_then(|()| Tracee::seize(pid)) {
            Err(_) if !is_required => return Ok(None),
            seized => seized.context("cannot stop the command to find its variables")?,
        };
        // A command that fails here has been reaped, so its id must not be signalled.
        child.release()?;
        Ok(Some(Self { tracee: Some(tracee), pid, is_required }))
    }

    /// Runs the command to the end of its `execve`.
    pub fn run_to_exec(&mut self) -> Result<()> {
        self.run(Tracee::run_to_exec)
    }

    /// Runs the command until its libraries are loaded.
    pub fn run_to_entry(&mut self) -> Result<()> {
        self.run(Tracee::run_to_entry)
    }

    pub fn resume(mut self) {
        self.tracee = None;
    }

    fn run(&mut self, to: fn(&mut Tracee) -> std::io::Result<bool>) -> Result<()> {
        let arrived = self.tracee.as_mut().map_or(Ok(false), to);
        if self.is_required {
            let arrived = arrived.context("cannot stop the command at its entry point")?;
            ensure!(arrived, "the command ended before its entry point");
        }
        Ok(())
    }
}

impl Drop for StoppedCommand {
    fn drop(&mut self) {
        if let Some(pid) = Pid::from_raw(self.pid as i32).filter(|_| self.tracee.is_some()) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}
