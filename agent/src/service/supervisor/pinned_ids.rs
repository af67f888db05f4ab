//! Pins the pids and tids that a capture names to their owners, since the kernel reuses ids.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use procfs::process::Process;
use rustix::time::{ClockId, clock_gettime};

use crate::host::process::threads;
use crate::options::ScopeArgs;
use crate::service::config;

/// Files' times are coarse, and the wall clock is adjusted.
const SLACK: f64 = 1.0;

#[derive(Debug, thiserror::Error)]
#[error("its processes have ended; to mean new ones with the same ids, rename the capture")]
pub struct AllEnded;

/// When the owner of each id started, in clock ticks since boot. It is `None` if the id had no
/// owner.
#[derive(Clone, Default)]
pub struct PinnedIds(BTreeMap<u32, Option<u64>>);

fn started(id: u32) -> Option<u64> {
    Process::new(id as i32).and_then(|process| process.stat()).ok().map(|stat| stat.starttime)
}

/// When a file last changed, in clock ticks since boot.
pub fn last_change(file: &Path) -> Result<u64> {
    let now = |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_secs_f64();
    let status = file.metadata()?;
    let age = now(ClockId::Realtime) - (status.ctime() as f64 + status.ctime_nsec() as f64 / 1e9);
    Ok(((now(ClockId::Boottime) - age + SLACK) * procfs::ticks_per_second() as f64) as u64)
}

impl PinnedIds {
    /// An id keeps the meaning that it has here. A new one cannot mean a task that started after
    /// the file was `written`, which is what it would after a restart of the service or the host.
    pub fn updated(&self, config: &config::CaptureConfig, written: u64) -> Self {
        let ScopeArgs { pid, tid, .. } = &config.options.capture.scope;
        let owner =
            |id| self.0.get(id).copied().unwrap_or(started(*id).filter(|&start| start <= written));
        Self(pid.iter().chain(tid).map(|id| (*id, owner(id))).collect())
    }

    /// Leaves out the ids whose owners have ended.
    pub fn narrow(&self, scope: &mut ScopeArgs) -> Result<()> {
        if let Some((id, _)) = self.0.iter().find(|(_, owner)| owner.is_none()) {
            let kind = if scope.tid.is_empty() { "process" } else { "thread" };
            match started(*id) {
                None => bail!("there is no {kind} {id}"),
                Some(_) => bail!(
                    "{kind} {id} started after the file named it; to mean it, rename the capture"
                ),
            }
        }
        scope.pid.retain(|&id| self.is_same(id) && threads::is_alive(threads::live(id)));
        scope.tid.retain(|&id| self.is_same(id) && threads::is_alive(id));
        if !self.0.is_empty() && scope.pid.is_empty() && scope.tid.is_empty() {
            bail!(AllEnded);
        }
        Ok(())
    }

    /// Fails if an id has changed hands since the scope was narrowed.
    pub fn confirm(&self, scope: &ScopeArgs) -> Result<()> {
        let is_reused = |id: &&u32| started(**id).is_some() && !self.is_same(**id);
        match scope.pid.iter().chain(&scope.tid).find(is_reused) {
            Some(id) => bail!("the owner of the id {id} ended while the capture was being armed"),
            None => Ok(()),
        }
    }

    fn is_same(&self, id: u32) -> bool {
        self.0.get(&id) == Some(&started(id))
    }
}
