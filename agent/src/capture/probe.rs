//! Attaches probes and sampled events.

use std::os::fd::AsFd;

use super::keeper::Kept;
use super::ledger::SkipSource;
use super::samplers::{Coverage, Sampler};
use super::{Capture, Error, heap};
use crate::host::cpus;
use crate::model::plan::PlannedEvent;
use crate::model::scope::Tasks;
use crate::model::sources::{Probe, Sampled};
use crate::open::{self, Target, abi};

impl Capture {
    /// `planned` is all of the capture's events.
    pub(super) fn attach_probe(
        &mut self,
        event: &PlannedEvent,
        number: u16,
        probe: &Probe,
        planned: &[PlannedEvent],
    ) -> Result<(), Error> {
        // A probe's event cannot be inherited: the kernel would fail the fork. So to cover
        // children it goes into every process that maps its file, and the program scopes it.
        let (target, cpu) = match self.scope.ids() {
            &[id] if !self.scope.inherit => (Target::Task(id), None),
            _ => (Target::Everything, cpus::online()?.first().copied()),
        };
        for (request, arguments) in &probe.sites {
            let perf_event = open::open(&request.clone().on(target.clone(), cpu))?;
            let mut settings = self.settings_for(number, event);
            settings.probe = *arguments;
            heap::assign_roles(planned, &event.ty.name, &mut settings.probe);
            let program =
                self.object.instance("tl_probe", &settings, event.filter.as_ref(), None)?;
            let attached = perf_event.set_bpf(program.as_fd());
            self.slow_links.0.push(perf_event.into());
            attached.map_err(|source| Error::Attach { event: event.ty.name.clone(), source })?;
            if self.kernel.counts_skips && probe.sites.len() == 1 {
                self.skip_sources.push(SkipSource::of_program(program, vec![number]));
            }
        }
        Ok(())
    }

    pub(super) fn attach_sampled(
        &mut self,
        event: &PlannedEvent,
        number: u16,
        sampled: &Sampled,
    ) -> Result<(), Error> {
        let settings = self.settings_for(number, event);
        let program = self.object.instance("tl_sample", &settings, event.filter.as_ref(), None)?;
        let coverages = match &self.scope.tasks {
            Tasks::Threads(tids) => tids.iter().copied().map(Coverage::Thread).collect(),
            Tasks::Command(_) | Tasks::Processes(_) => {
                self.scope.ids().iter().copied().map(Coverage::Process).collect()
            }
            Tasks::All | Tasks::Cgroup(_) => {
                let mut cpus = self.scope.cpus.clone().or(sampled.cpus.clone());
                let is_served = |cpu: &u32| sampled.cpus.as_ref().is_none_or(|it| it.contains(cpu));
                cpus.iter_mut().for_each(|it| it.retain(is_served));
                vec![Coverage::Cpus(cpus)]
            }
        };
        let inherit = self.scope.inherit && !self.scope.is_per_cpu();
        let request = [sampled.request.clone().with(|attr| attr.set_inherit(inherit.into()))];
        let mut sampler = Sampler::new(number, program);
        coverages.into_iter().try_for_each(|it| sampler.open(&request, it))?;
        sampler.enable()?;
        let attr = &request[0].attr;
        let is_every_occurrence = (attr.freq(), attr.sample_period) == (0, 1)
            && attr.type_ == abi::PERF_TYPE_SOFTWARE
            && attr.config > abi::PERF_COUNT_SW_TASK_CLOCK.into();
        self.kept.push(Kept::new(sampler, is_every_occurrence, None));
        Ok(())
    }
}
