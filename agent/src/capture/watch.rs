//! Attaches a hardware breakpoint.

use std::collections::HashSet;
use std::os::fd::AsFd;

use rustix::io::Errno;

use super::{Capture, Error};
use crate::host::{cpus, threads};
use crate::model::plan::{Origin, PlannedEvent};
use crate::model::scope::Tasks;
use crate::model::spec::{Access, Rate};
use crate::open::{self, Request, Target};

impl Capture {
    pub(super) fn attach_watch(&mut self, event: &PlannedEvent, number: u16) -> Result<(), Error> {
        let Origin::Watch { address, len, access, modifiers } = event.origin else { return Ok(()) };
        let mut settings = self.settings_for(number, event.filter.as_ref());
        settings.watch.address = address;
        settings.watch.len = if access == Access::Execute { 0 } else { len.min(8) };
        let program =
            self.object.instance("tl_breakpoint", &settings, event.filter.as_ref(), None)?;
        let request = Request::breakpoint(&event.ty.name, address, len, access)
            .modifiers(modifiers)
            .rate(Rate::Period(1))
            .with(|attr| attr.set_inherit(self.settings.session.inherit.into()));

        let mut seen = HashSet::new();
        loop {
            let mut places = self.places()?;
            places.retain(|(target, cpu)| seen.insert(format!("{target:?}{cpu:?}")));
            if places.is_empty() {
                return Ok(());
            }
            for opened in open::open_each(&request, places) {
                let breakpoint = match opened {
                    Err(error) if error.errno == Errno::SRCH => continue,
                    opened => opened?,
                };
                (breakpoint.set_bpf(program.as_fd()).and_then(|()| breakpoint.enable()))
                    .map_err(|source| Error::Attach { event: event.ty.name.clone(), source })?;
                self.links.push(breakpoint.into());
            }
        }
    }

    fn places(&self) -> Result<Vec<(Target, Option<u32>)>, Error> {
        let tids = match &self.scope.tasks {
            &Tasks::Command(pid) => vec![pid],
            Tasks::Threads(tids) => tids.clone(),
            Tasks::Processes(pids) => {
                pids.iter().flat_map(|&pid| threads::of_process(pid).unwrap_or_default()).collect()
            }
            Tasks::All | Tasks::Cgroup(_) => {
                let cpus = cpus::online()?.into_iter();
                return Ok(cpus.map(|cpu| (Target::Everything, Some(cpu))).collect());
            }
        };
        Ok(tids.into_iter().map(|tid| (Target::Task(tid), None)).collect())
    }
}
