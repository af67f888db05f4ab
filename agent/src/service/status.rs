//! The state of every capture, which the supervisors write and the endpoints and watchdog read.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::pipeline::stats::{Losses, PipelineStats};
use crate::stat::cumulative::CumulativeCounters;

#[derive(Clone, Copy, Default, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum CaptureState {
    Running,
    /// It waits for a process of its unit.
    #[default]
    Waiting,
    /// It cannot run on this host as it is now.
    Disabled,
    /// Its `duration` is over, or its processes have ended.
    Ended,
}

#[derive(Clone, Default)]
pub struct CaptureStatus {
    pub state: CaptureState,
    /// Why it is not running.
    pub reason: String,
    /// The statistics of the current run, or of the last once it has ended.
    pub stats: Option<Arc<PipelineStats>>,
    pub counters: Option<Arc<CumulativeCounters>>,
    pub fails_on_loss: bool,
    /// Whether its watermark has stopped moving.
    pub stalled: bool,
}

impl CaptureStatus {
    pub fn running(&self) -> Option<&Arc<PipelineStats>> {
        self.stats.as_ref().filter(|_| self.state == CaptureState::Running)
    }

    /// Counts the gaps in its stream, and the times that its counters have missed something.
    pub fn gaps(&self) -> u64 {
        let in_stream = self.stats.as_ref().map_or(0, |stats| stats.counts().gaps);
        in_stream + self.counters.as_ref().map_or(0, |counters| counters.gaps())
    }
}

#[derive(Clone, Default)]
pub struct ServiceStatus {
    pub captures: BTreeMap<String, CaptureStatus>,
    pub reloads: u64,
    /// Whether the last reload was refused.
    pub refused: bool,
    /// The losses of the runs that no capture shows any longer.
    retired: Losses,
}

impl ServiceStatus {
    /// The losses since the service started.
    pub fn losses(&self) -> Losses {
        let all_stats = self.captures.values().filter_map(|status| status.stats.as_ref());
        all_stats.map(|stats| stats.losses()).fold(self.retired, Losses::plus)
    }

    /// Shows another run of a capture, or none, once the last has ended.
    pub fn show(&mut self, name: &str, stats: Option<Arc<PipelineStats>>) {
        let status = self.captures.entry(name.into()).or_default();
        if let Some(last) = std::mem::replace(&mut status.stats, stats) {
            self.retired = self.retired.plus(last.losses());
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.show(name, None);
        self.captures.remove(name);
    }
}

#[derive(Clone, Default)]
pub struct SharedStatus(Arc<Mutex<ServiceStatus>>);

impl SharedStatus {
    pub fn lock(&self) -> MutexGuard<'_, ServiceStatus> {
        self.0.lock().expect("nothing panics while it holds the overview")
    }

    /// Takes a copy, which can be read without holding the lock.
    pub fn overview(&self) -> ServiceStatus {
        self.lock().clone()
    }
}
