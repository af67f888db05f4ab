//! Looks after watches and sampled events while a capture runs, on the collector's thread.

use std::mem::offset_of;

use tripline_common::shared::Counters;
use tripline_stream::loss::{Cause, EventCounts, Gap};

use super::loader::shared::Shared;
use super::loss;
use super::probe::maintenance::MaintainedProbe;
use super::sampler::withheld::{Reach, Withheld};
use super::sampler::{Sampler, exec_removal};
use super::watchpoint::backoff::Backoff;
use super::watchpoint::heap::HeapWatchpoint;
use super::watchpoint::step_over::StepOver;
use crate::perf::trap_rate::TrapRate;

/// Reading an event's count interrupts the thread that it is on.
const POLL_INTERVAL: u64 = 500_000_000;
const RATE_REMEDY: &str =
    "give --rate-limit, which disarms it while it is hot. A filter does not spare the trap";

pub struct MaintainedSampler {
    name: String,
    pub sampler: Sampler,
    withheld: Option<Withheld>,
    pub heap: Option<HeapWatchpoint>,
    pub backoff: Option<Backoff>,
    pub trap_rate: Option<TrapRate>,
    step_over: StepOver,
    /// The start of a blind interval that is over, and has yet to be marked.
    pub blind_since: Option<u64>,
    after_drop: AfterDrop,
}

/// What has come of execs that removed the event from a task.
#[derive(PartialEq)]
enum AfterDrop {
    NoneYet,
    Warned,
    /// It is now where no exec can remove it.
    FellBack,
}

impl MaintainedSampler {
    pub fn of(name: &str, sampler: Sampler) -> Self {
        Self {
            name: name.into(),
            sampler,
            withheld: None,
            heap: None,
            backoff: None,
            trap_rate: None,
            step_over: StepOver::default(),
            blind_since: None,
            after_drop: AfterDrop::NoneYet,
        }
    }

    /// With a reach, each unit of the kernel's count should have run the program.
    pub fn counting(self, reach: Option<Reach>) -> Self {
        Self { withheld: reach.map(Withheld::new), ..self }
    }

    fn rests_until(&self) -> Option<u64> {
        self.step_over.ends.or(self.backoff.as_ref().and_then(Backoff::rests_until))
    }

    /// Returns when an exec removed the event from a task, if that has to be marked.
    fn recover_from_drop(&mut self, shared: &Shared) -> Option<u64> {
        const CAUSE: &str =
            "the kernel removes perf events from a process that runs a setuid program";
        let from = exec_removal::take(shared, self.sampler.number)?;
        match self.after_drop {
            AfterDrop::FellBack => return None,
            AfterDrop::Warned => return Some(from),
            AfterDrop::NoneYet => self.after_drop = AfterDrop::Warned,
        }
        let name = &self.name;
        match self.sampler.fall_back() {
            Ok(true) => {
                self.after_drop = AfterDrop::FellBack;
                self.withheld.iter_mut().for_each(|it| it.reach = Reach::Wider);
                log::info!("{name} has a gap, since {CAUSE}. It now covers those too");
            }
            Ok(false) => log::warn!("{name} has ended in a process and its children: {CAUSE}"),
            Err(error) => log::warn!("{name} cannot be opened again, though {CAUSE}: {error}"),
        }
        Some(from)
    }
}

pub struct Maintenance {
    pub kept: Vec<MaintainedSampler>,
    pub probes: Vec<MaintainedProbe>,
    /// The last two times that it looked at the events, the earlier first.
    polled: [u64; 2],
}

impl Maintenance {
    pub fn new(now: u64) -> Self {
        Self { kept: Vec::new(), probes: Vec::new(), polled: [now; 2] }
    }

    /// When a watchpoint is next to be armed again, or a probe's file to be asked after.
    pub fn next_due(&self) -> Option<u64> {
        let has_files = self.probes.iter().any(|probe| probe.upgrades.is_some());
        let poll = has_files.then_some(self.polled[1] + 2 * POLL_INTERVAL);
        self.kept.iter().filter_map(MaintainedSampler::rests_until).chain(poll).min()
    }

    pub fn tend(
        &mut self,
        shared: &Shared,
        now: impl Fn() -> u64,
        cpu_arrived: bool,
        is_last: bool,
    ) -> Vec<Gap> {
        let mut gaps = vec![];
        if self.kept.is_empty() && self.probes.is_empty() {
            return gaps;
        }
        let started = now();
        let is_due = is_last || started >= self.polled[1] + POLL_INTERVAL;
        for probe in &mut self.probes {
            if let Some((from, cause)) =
                probe.tend(shared, is_due.then_some(self.polled[1]), is_last)
            {
                gaps.push(Gap {
                    from,
                    ts: now(),
                    cpu: None,
                    event: probe.number,
                    count: None,
                    cause,
                });
            }
        }
        for kept in &mut self.kept {
            let event = kept.sampler.number;
            let mut report = |from, cpu, count, cause| {
                gaps.push(Gap { from, ts: now(), cpu, event, count, cause });
            };
            let runs = || loss::total(shared, event, offset_of!(Counters, runs));
            for from in
                [kept.blind_since.take(), kept.recover_from_drop(shared)].into_iter().flatten()
            {
                report(from, None, None, Cause::Disarmed);
            }
            if let Some(rate) = kept.trap_rate.as_mut().filter(|_| is_due) {
                rate.observe(runs(), started, RATE_REMEDY);
            }
            if let Some(from) =
                kept.heap.as_mut().and_then(|it| it.tend(&mut kept.sampler, is_last))
            {
                report(from, None, None, Cause::Disarmed);
            }
            if let Some(backoff) = &mut kept.backoff
                && let Some(from) = backoff.tend(&kept.sampler, runs(), now(), is_last)
            {
                report(from, None, None, Cause::Disarmed);
            }
            if let Some(from) = kept.step_over.tend(&kept.sampler, shared, now(), is_last) {
                if kept.rests_until().is_none()
                    && let Err(error) = kept.sampler.enable()
                {
                    log::warn!("cannot arm a watch again: {error}");
                }
                report(from, None, None, Cause::Disarmed);
            }
            if !(is_due || cpu_arrived) || kept.rests_until().is_some() {
                continue;
            }
            for cpu in kept.sampler.revive() {
                report(self.polled[1], Some(cpu), None, Cause::CpuOffline);
                if let Some(Withheld { reach: Reach::Checked(check), .. }) = &mut kept.withheld {
                    check.invalidate();
                }
            }
            if is_last {
                if let Some(percent) = kept.sampler.short_share() {
                    let name = &kept.name;
                    log::warn!(
                        "{name} had a counter, and was sampled, for only {percent}% of the time"
                    );
                }
                kept.sampler.close();
            }
            if let Some(withheld) = kept.withheld.as_mut().filter(|_| is_due)
                && let Some((count, cause)) = withheld.poll(&kept.sampler, shared, is_last)
            {
                report(self.polled[0], None, count, cause);
            }
        }
        if is_due {
            self.polled = [self.polled[1], started];
        }
        gaps
    }

    /// Adds the hits that no program saw.
    pub fn settle(&self, counts: &mut [EventCounts]) {
        for kept in &self.kept {
            let counts = &mut counts[usize::from(kept.sampler.number)];
            kept.withheld.iter().for_each(|it| it.settle(counts));
        }
    }
}
