//! Programs at whose exec the kernel removes a task's perf events.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, Mode};
use rustix::process::{getegid, geteuid, getgid, getuid};
use rustix::thread::{CapabilitySet, capabilities};

/// Whether the agent's child may lose its perf events when it runs this program. `begin_new_exec`
/// removes them from a task that is not dumpable: one that gains ids or capabilities, or cannot
/// read its program.
pub fn may_drop_events(program: &Path) -> bool {
    let Ok(file) = fs::metadata(program) else { return false };
    let mode = Mode::from_raw_mode(file.mode());
    let user = if mode.contains(Mode::SUID) { file.uid() } else { geteuid().as_raw() };
    let group =
        if mode.contains(Mode::SGID | Mode::XGRP) { file.gid() } else { getegid().as_raw() };
    let has_capabilities =
        || rustix::fs::getxattr(program, "security.capability", &mut [0; 0]).is_ok();
    (user, group) != (getuid().as_raw(), getgid().as_raw())
        || user != 0 && has_capabilities()
        || rustix::fs::access(program, Access::READ_OK).is_err()
}

#[derive(Debug, thiserror::Error)]
#[error(
    "without CAP_SYS_PTRACE, stopping a setuid program to find its variables would take its privileges away"
)]
pub struct CannotHold;

/// Refuses a program that `ptrace` would change, as `cap_bprm_creds_from_file` has it.
pub fn check_hold(program: Option<&Path>) -> Result<(), CannotHold> {
    let may_trace =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
    if may_trace || !program.is_some_and(may_drop_events) { Ok(()) } else { Err(CannotHold) }
}
