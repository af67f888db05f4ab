//! Finds the processes in a capture's scope that outlive the ones that it started from.

use std::collections::HashSet;

use anyhow::Result;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::capture::Capture;
use crate::host::process::threads;
use crate::sys::readiness::is_readable;
use crate::workload::ending::Orphan;

/// The search is repeated when these have ended, so a limit only saves descriptors.
const MAX_ORPHANS: usize = 8;
const MAX_PASSES: usize = 16;

/// Asks the programs' table of traced tasks, which knows even a daemon whose parents have all gone.
pub fn find(capture: &mut Capture) -> Result<Vec<Orphan>> {
    let Some(marks) = capture.inherited_marks()? else { return Ok(Vec::new()) };
    let (mut orphans, mut ended) = (Vec::new(), HashSet::new());
    for _ in 0..MAX_PASSES {
        let known = ended.len();
        for pid in threads::processes()?.filter(|&pid| marks.is_traced(pid) != Some(false)) {
            let pidfd = Pid::from_raw(pid as i32).map(|pid| pidfd_open(pid, PidfdFlags::empty()));
            match pidfd {
                Some(Ok(pidfd)) if !is_readable(&pidfd) && marks.is_traced(pid) == Some(true) => {
                    orphans.push(Orphan { pid: Some(pid), ended: pidfd });
                }
                _ => _ = ended.insert(pid),
            }
            if orphans.len() == MAX_ORPHANS {
                break;
            }
        }
        // One that ended during the pass may have started another that the listing missed.
        if !orphans.is_empty() || ended.len() == known {
            break;
        }
    }
    Ok(orphans)
}
