//! Disarms and arms a watchpoint again while a capture runs.

use std::mem::offset_of;

use tripline_common::shared::EventCounters;

use super::backoff::Backoff;
use super::heap::HeapWatchpoint;
use super::step_over::StepOver;
use crate::capture::sampler::maintenance::{MaintainedSampler, MaintenancePass};
use crate::perf::trap_rate::TrapRate;

const RATE_REMEDY: &str =
    "give --rate-limit, which disarms it while it is hot. A filter does not spare the trap";

pub struct MaintainedWatchpoint {
    pub base: MaintainedSampler,
    pub heap: Option<HeapWatchpoint>,
    pub backoff: Option<Backoff>,
    pub trap_rate: TrapRate,
    pub step_over: StepOver,
    /// The start of a gap that is over, and has yet to be marked.
    pub blind_since: Option<u64>,
}

impl MaintainedWatchpoint {
    /// When it is to be armed again, if it is disarmed for a while.
    pub fn disarmed_until(&self) -> Option<u64> {
        self.step_over.ends.or(self.backoff.as_ref().and_then(Backoff::disarmed_until))
    }

    pub fn tend(&mut self, pass: &mut MaintenancePass) {
        let &mut MaintenancePass { shared, clock, is_last, .. } = pass;
        let event = self.base.sampler.number;
        let runs = || shared.total(event, offset_of!(EventCounters, runs));
        pass.report_disarmed(event, self.blind_since.take());
        pass.report_disarmed(event, self.base.recover_from_drop(shared));
        if pass.is_due {
            self.trap_rate.observe(runs(), clock.now(), RATE_REMEDY);
        }
        let sampler = &mut self.base.sampler;
        if let Some(heap) = &mut self.heap {
            pass.report_disarmed(event, heap.tend(sampler, is_last));
        }
        if let Some(backoff) = &mut self.backoff {
            pass.report_disarmed(event, backoff.tend(sampler, runs(), clock.now(), is_last));
        }
        let stepped_over = self.step_over.tend(sampler, shared, clock.now(), is_last);
        if self.disarmed_until().is_some() {
            return pass.report_disarmed(event, stepped_over);
        }
        if stepped_over.is_some()
            && let Err(error) = self.base.sampler.enable()
        {
            log::warn!("cannot arm a watch again: {error}");
        }
        pass.report_disarmed(event, stepped_over);
        self.base.poll(pass);
    }
}
