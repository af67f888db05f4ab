//! Looks after a probe while a capture runs, on the collector's thread.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::dropped;
use super::landings::Landings;
use super::placement::Placement;
use super::shared::Shared;
use crate::model::books::Cause;

pub struct KeptProbe {
    name: String,
    pub number: u16,
    placement: Arc<Mutex<Placement>>,
    landings: Option<Landings>,
    /// The probed file and its path, until that changes.
    file: Option<(Arc<File>, PathBuf)>,
    missed: u64,
}

impl KeptProbe {
    pub fn new(
        name: &str,
        number: u16,
        placement: Arc<Mutex<Placement>>,
        landings: Option<Landings>,
        file: Option<Arc<File>>,
    ) -> Self {
        let file = file.and_then(|file| path_of(&file).map(|path| (file, path)));
        Self { name: name.into(), number, placement, landings, file, missed: 0 }
    }

    /// Returns the start of a blind interval that ends now. `polled` is the time of the last
    /// thorough look, if another is due.
    pub fn tend(&mut self, shared: &Shared, polled: Option<u64>) -> Option<(u64, Cause)> {
        self.landings.iter_mut().for_each(Landings::tend);
        if polled.is_some()
            && let Some((_, path)) =
                self.file.take_if(|(file, path)| path_of(file).as_ref() != Some(path))
        {
            log::warn!(
                "{}: {} has been replaced or moved, and programs that start from a new one have no hits",
                self.name,
                path.display()
            );
        }
        if let Some(from) = dropped::take(shared, self.number) {
            return self.recover_from_drop().then_some((from, Cause::Disarmed));
        }
        let from = polled?;
        let missed = self.placement.try_lock().ok()?.missed()?;
        (missed > std::mem::replace(&mut self.missed, missed))
            .then_some((from, Cause::Unobservable))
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

/// The kernel answers this without asking the file system.
fn path_of(file: &File) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}
