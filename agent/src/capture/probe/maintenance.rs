//! Maintains a probe while a capture runs, on the collector's thread.

use std::sync::{Arc, Mutex};

use tripline_stream::loss::Cause;

use super::placement::ProbePlacement;
use super::return_sites::ReturnSites;
use super::upgrades::UpgradeStatus;
pub use super::upgrades::{FollowedFile, Upgrades};
use crate::capture::Clock;
use crate::capture::sampler::exec_removal;
use crate::capture::shared::SharedMaps;

pub struct MaintainedProbe {
    name: String,
    pub number: u16,
    placement: Arc<Mutex<ProbePlacement>>,
    return_sites: Option<ReturnSites>,
    /// Only a probe in a file has a status and a thread that follows upgrades.
    status: Option<Arc<Mutex<UpgradeStatus>>>,
    pub upgrades: Option<Arc<Upgrades>>,
    missed: u64,
}

impl MaintainedProbe {
    pub fn new(
        name: &str,
        number: u16,
        placement: Arc<Mutex<ProbePlacement>>,
        return_sites: Option<ReturnSites>,
        followed: Option<&FollowedFile>,
    ) -> Self {
        let status = followed.map(|it| it.status.clone());
        Self {
            name: name.into(),
            number,
            placement,
            return_sites,
            status,
            upgrades: None,
            missed: 0,
        }
    }

    /// Returns the start of a blind interval that ends now. `polled` is the time of the last
    /// full check, if another is due.
    pub fn tend(
        &mut self,
        shared: &SharedMaps,
        polled: Option<u64>,
        is_last: bool,
    ) -> Option<(u64, Cause)> {
        self.return_sites.iter_mut().for_each(ReturnSites::poll);
        if let Some(from) = self.missed_upgrade(polled.is_some(), is_last) {
            return Some((from, Cause::Disarmed));
        }
        if let Some(from) = exec_removal::take(shared, self.number) {
            return self.recover_from_drop().then_some((from, Cause::Disarmed));
        }
        let from = polled?;
        let missed = self.placement.try_lock().ok()?.missed()?;
        (missed > std::mem::replace(&mut self.missed, missed))
            .then_some((from, Cause::Unobservable))
    }

    /// Whether its file has been replaced by one that only a new capture could probe.
    pub fn is_outdated(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.lock().is_ok_and(|it| it.is_outdated))
    }

    /// Returns since when an upgrade has cost hits. An interval with no end yet is marked in pieces.
    fn missed_upgrade(&self, is_due: bool, is_last: bool) -> Option<u64> {
        self.upgrades.iter().filter(|_| is_last).for_each(|it| it.finish());
        let mut status = self.status.as_ref()?.lock().ok()?;
        match status.is_missing_hits && !is_last {
            false => status.missed_since.take(),
            true if is_due && status.has_failed => status.missed_since.replace(Clock::new().now()),
            true => None,
        }
    }

    /// Returns whether the exec of a setuid program did remove the probe from a task.
    fn recover_from_drop(&self) -> bool {
        let Ok(mut placement) = self.placement.lock() else { return true };
        let was_on_tasks = placement.is_on_tasks();
        if was_on_tasks
            && let Err(error) =
                placement.widen("a setuid program has run, which removed it from its task")
        {
            log::warn!("{} has ended in a process that ran a setuid program: {error}", self.name);
        }
        was_on_tasks
    }
}
