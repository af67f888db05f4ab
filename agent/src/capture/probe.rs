//! Attaches probes.

use std::os::fd::AsFd;

use super::ledger::SkipSource;
use super::{Capture, Error, heap};
use crate::host::cpus;
use crate::model::plan::PlannedEvent;
use crate::model::sources::Probe;
use crate::open::{self, Target};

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
}
