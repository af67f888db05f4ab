//! Looks after watchpoints, sampled events and probes while a capture runs, on the collector's
//! thread.

use tripline_stream::loss::Gap;

use super::clock::Clock;
use super::probe::maintenance::MaintainedProbe;
use super::sampler::maintenance::{MaintainedSampler, MaintenancePass};
use super::shared::SharedMaps;
use super::watchpoint::maintenance::MaintainedWatchpoint;

/// Reading a perf event's count interrupts the thread that it is on, so it is done only this often.
const POLL_INTERVAL: u64 = 500_000_000;

pub struct Maintenance {
    pub watchpoints: Vec<MaintainedWatchpoint>,
    pub sampled: Vec<MaintainedSampler>,
    pub probes: Vec<MaintainedProbe>,
    /// The last two times that the counts were read, the earlier first.
    polled: [u64; 2],
}

impl Maintenance {
    pub fn new(now: u64) -> Self {
        Self { watchpoints: vec![], sampled: vec![], probes: vec![], polled: [now; 2] }
    }

    /// When a watchpoint is next to be armed again, or a probe's file to be asked after.
    pub fn next_due(&self) -> Option<u64> {
        let has_files = self.probes.iter().any(|probe| probe.upgrades.is_some());
        let poll = has_files.then_some(self.polled[1] + 2 * POLL_INTERVAL);
        self.watchpoints.iter().filter_map(MaintainedWatchpoint::disarmed_until).chain(poll).min()
    }

    /// Returns the gaps that have ended since the last call.
    pub fn tend(
        &mut self,
        shared: &SharedMaps,
        clock: &Clock,
        cpu_arrived: bool,
        is_last: bool,
    ) -> Vec<Gap> {
        if self.watchpoints.is_empty() && self.sampled.is_empty() && self.probes.is_empty() {
            return vec![];
        }
        let (started, polled) = (clock.now(), self.polled);
        let is_due = is_last || started >= polled[1] + POLL_INTERVAL;
        let mut pass =
            MaintenancePass { shared, clock, polled, is_due, cpu_arrived, is_last, gaps: vec![] };
        for probe in &mut self.probes {
            if let Some((from, cause)) = probe.tend(shared, is_due.then_some(polled[1]), is_last) {
                pass.report(probe.number, from, None, None, cause);
            }
        }
        self.watchpoints.iter_mut().for_each(|watchpoint| watchpoint.tend(&mut pass));
        for sampled in &mut self.sampled {
            pass.report_disarmed(sampled.sampler.number, sampled.recover_from_drop(shared));
            sampled.poll(&mut pass);
        }
        if is_due {
            self.polled = [polled[1], started];
        }
        pass.gaps
    }

    /// Fills in, by event, the hits that no program saw and that may have been in scope.
    pub fn add_skipped(&self, skipped: &mut [Option<u64>]) {
        for event in self.watchpoints.iter().map(|watchpoint| &watchpoint.base).chain(&self.sampled)
        {
            if let Some(withheld) = &event.withheld {
                skipped[usize::from(event.sampler.number)] = withheld.skipped;
            }
        }
    }
}
