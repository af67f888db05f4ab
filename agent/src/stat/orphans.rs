//! Tells whether any task that inherited a scope's counters is still running.

use std::os::fd::AsFd;

use anyhow::Result;
use rustix::io::Errno;

use crate::host::cpus;
use crate::host::process::threads;
use crate::perf;
use crate::perf::{Event, Request, Target};
use crate::spec::scope::Scope;
use crate::sys::mapping::SharedMemory;
use crate::sys::readiness::is_readable;
use crate::workload::ending::Orphan;

/// An event on each thread, which counts nothing. It hangs up once that thread and all that
/// inherited from it have exited (`is_event_hup`).
#[derive(Default)]
pub struct Orphans {
    events: Vec<Event>,
    /// An event that is not mapped always polls as hung up (`perf_poll`).
    mapping: Option<SharedMemory>,
}

impl Orphans {
    pub fn follow(scope: &Scope) -> Result<Self> {
        if !scope.inherit || scope.is_per_cpu() {
            return Ok(Self::default());
        }
        let request = Request::dummy("the end of all children").with(|attr| attr.set_inherit(1));
        // `perf_mmap` takes an inherited event only if it is tied to a CPU.
        let cpu = cpus::online()?.first().copied();
        let pids = [scope.ids(), &threads::descendants(scope.ids(), &[])].concat();
        let tids = pids.into_iter().flat_map(threads::of_process).flatten();
        let opened = perf::open_each(&request, tids.map(|tid| (Target::Task(tid), cpu)));
        let opened = opened.filter(|result| {
            !result.as_ref().is_err_and(|error| matches!(error.errno, Errno::SRCH | Errno::ACCESS))
        });
        Ok(Self { events: opened.collect::<Result<_, _>>()?, mapping: None })
    }

    /// Returns at most one that is still running, since each mapping is locked memory.
    pub fn find(&mut self) -> Result<Vec<Orphan>> {
        while let Some(event) = self.events.last() {
            self.mapping = Some(SharedMemory::of(event.as_fd(), rustix::param::page_size())?);
            if !is_readable(event) {
                return Ok(vec![Orphan { pid: None, ended: event.as_fd().try_clone_to_owned()? }]);
            }
            self.events.pop();
        }
        Ok(Vec::new())
    }
}
