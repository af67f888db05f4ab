//! Looks after a probe while a capture runs, on the collector's thread.

use std::sync::{Arc, Mutex};

use tripline_stream::loss::Cause;

use super::placement::Placement;
use super::return_sites::Landings;
use super::upgrades::Sight;
pub use super::upgrades::{Followed, Upgrades};
use crate::capture::Clock;
use crate::capture::sampler::exec_removal;
use crate::capture::shared::SharedMaps;

pub struct MaintainedProbe {
    name: String,
    pub number: u16,
    placement: Arc<Mutex<Placement>>,
    landings: Option<Landings>,
    /// These two are for a probe in a file.
    sight: Option<Arc<Mutex<Sight>>>,
    pub upgrades: Option<Arc<Upgrades>>,
    missed: u64,
}

impl MaintainedProbe {
    pub fn new(
        name: &str,
        number: u16,
        placement: Arc<Mutex<Placement>>,
        landings: Option<Landings>,
        followed: Option<&Followed>,
    ) -> Self {
        let sight = followed.map(|it| it.sight.clone());
        Self { name: name.into(), number, placement, landings, sight, upgrades: None, missed: 0 }
    }

    /// Returns the start of a blind interval that ends now. `polled` is the time of the last
    /// thorough look, if another is due.
    pub fn tend(
        &mut self,
        shared: &SharedMaps,
        polled: Option<u64>,
        is_last: bool,
    ) -> Option<(u64, Cause)> {
        self.landings.iter_mut().for_each(Landings::tend);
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
        self.sight.as_ref().is_some_and(|it| it.lock().is_ok_and(|it| it.is_outdated))
    }

    /// An interval that has no end in sight is marked piece by piece.
    fn missed_upgrade(&self, is_due: bool, is_last: bool) -> Option<u64> {
        self.upgrades.iter().filter(|_| is_last).for_each(|it| it.finish());
        let mut sight = self.sight.as_ref()?.lock().ok()?;
        match sight.is_blind && !is_last {
            false => sight.blind_since.take(),
            true if is_due && sight.has_failed => sight.blind_since.replace(Clock::new().now()),
            true => None,
        }
    }

    /// Returns whether the exec of a setuid program did remove it from a task.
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
