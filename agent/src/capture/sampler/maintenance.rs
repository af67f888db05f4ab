//! Looks after a sampler while a capture runs: execs that remove it, CPUs that come online, and
//! hits for which the kernel ran no program.

use tripline_stream::loss::{Cause, Gap};

use super::withheld::{Reach, Withheld};
use super::{Sampler, exec_removal};
use crate::capture::Clock;
use crate::capture::shared::SharedMaps;

/// One pass of maintenance over all of a capture's events, and the gaps that it finds.
pub struct MaintenancePass<'a> {
    pub shared: &'a SharedMaps,
    pub clock: &'a Clock,
    /// The last two times that the perf events' counts were read, the earlier first.
    pub polled: [u64; 2],
    /// Whether they are to be read again now.
    pub is_due: bool,
    pub cpu_arrived: bool,
    /// Whether the capture is stopping.
    pub is_last: bool,
    pub gaps: Vec<Gap>,
}

impl MaintenancePass<'_> {
    /// Reports a gap that ends now.
    pub fn report(
        &mut self,
        event: u16,
        from: u64,
        cpu: Option<u32>,
        count: Option<u64>,
        cause: Cause,
    ) {
        self.gaps.push(Gap { from, ts: self.clock.now(), cpu, event, count, cause });
    }

    /// Reports that an event has not been armed since this time, if there is one.
    pub fn report_disarmed(&mut self, event: u16, since: Option<u64>) {
        if let Some(from) = since {
            self.report(event, from, None, None, Cause::Disarmed);
        }
    }
}

pub struct MaintainedSampler {
    name: String,
    pub sampler: Sampler,
    pub withheld: Option<Withheld>,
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
    /// Give a `reach` if each unit of the kernel's count should have run the program.
    pub fn new(name: &str, sampler: Sampler, reach: Option<Reach>) -> Self {
        let withheld = reach.map(Withheld::new);
        Self { name: name.into(), sampler, withheld, after_drop: AfterDrop::NoneYet }
    }

    /// Returns when an exec removed the event from a task, if that has to be marked.
    pub fn recover_from_drop(&mut self, shared: &SharedMaps) -> Option<u64> {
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
                self.withheld.iter_mut().for_each(|withheld| withheld.reach = Reach::Wider);
                log::info!("{name} has a gap, since {CAUSE}. It now covers those too");
            }
            Ok(false) => log::warn!("{name} has ended in a process and its children: {CAUSE}"),
            Err(error) => log::warn!("{name} cannot be opened again, though {CAUSE}: {error}"),
        }
        Some(from)
    }

    /// Opens it on the CPUs that have come online, and checks the kernel's count. It must be armed.
    pub fn poll(&mut self, pass: &mut MaintenancePass) {
        if !(pass.is_due || pass.cpu_arrived) {
            return;
        }
        let (name, event) = (&self.name, self.sampler.number);
        for cpu in self.sampler.revive() {
            pass.report(event, pass.polled[1], Some(cpu), None, Cause::CpuOffline);
            if let Some(Withheld { reach: Reach::Checked(check), .. }) = &mut self.withheld {
                check.invalidate();
            }
        }
        if pass.is_last {
            if let Some(percent) = self.sampler.short_share() {
                log::warn!(
                    "{name} had a counter, and was sampled, for only {percent}% of the time"
                );
            }
            self.sampler.close();
        }
        if let Some(withheld) = self.withheld.as_mut().filter(|_| pass.is_due)
            && let Some((count, cause)) = withheld.poll(&self.sampler, pass.shared, pass.is_last)
        {
            pass.report(event, pass.polled[0], None, count, cause);
        }
    }
}
