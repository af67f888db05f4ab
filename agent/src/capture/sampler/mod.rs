//! Perf events that run a program when they overflow: watchpoints and sampled events.

pub mod exec_removal;
pub mod maintenance;
pub mod withheld;

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;

use super::Error;
use crate::host::process::threads::Lineage;
use crate::perf;
use crate::perf::placement::{EventPlacement, Opener, Placed, online_cpus};
use crate::perf::{Event, OpenError, Request, Target};
use crate::spec::scope::{Scope, Tasks};

/// Where a sampler's events are opened.
#[derive(Clone, Debug)]
pub enum SamplerScope {
    /// On all the threads of a process.
    Process(Lineage),
    Thread(u32),
    /// On those of these CPUs that are online, or with `None` on all that are.
    Cpus(Option<Vec<u32>>),
}

impl SamplerScope {
    /// Returns one for each process or thread in a capture's scope.
    pub fn of_tasks(scope: &Scope) -> impl Iterator<Item = Self> {
        scope.ids().iter().map(|&id| match scope.tasks {
            Tasks::Threads(_) => Self::Thread(id),
            _ => Self::Process(Lineage::of(id, scope)),
        })
    }

    fn placements(&self) -> Result<Vec<EventPlacement>, Error> {
        Ok(match self {
            Self::Process(lineage) => {
                lineage.threads()?.into_iter().map(EventPlacement::running_thread).collect()
            }
            Self::Thread(tid) => vec![EventPlacement::running_thread(*tid)],
            Self::Cpus(wanted) => (online_cpus()?.into_iter())
                .filter(|period| wanted.as_ref().is_none_or(|cpus| cpus.contains(&period.cpu)))
                .map(|period| EventPlacement::on_cpu(Target::Everything, period))
                .collect(),
        })
    }
}

/// One event of the catalog, wherever it is open.
pub struct Sampler {
    pub number: u16,
    program: OwnedFd,
    /// A watchpoint has an event for each of its debug registers in each place.
    placed: Placed<Vec<Event>>,
    /// What to open on a CPU that comes online.
    on_cpus: Option<(Vec<Request>, SamplerScope)>,
    /// What to open instead once an exec has removed the events from a task.
    fallback: Option<(Vec<Request>, SamplerScope)>,
    /// The sum of the closed events' counts, or `None` if one could not be read.
    closed: Option<u64>,
}

impl Sampler {
    pub fn new(number: u16, program: OwnedFd) -> Self {
        Self { number, program, placed: vec![], on_cpus: None, fallback: None, closed: Some(0) }
    }

    pub fn fall_back_to(&mut self, requests: Vec<Request>, scope: SamplerScope) {
        self.fallback = Some((requests, scope));
    }

    /// Replaces its events by those of its fallback, and tells whether it had one.
    pub fn fall_back(&mut self) -> Result<bool, Error> {
        let Some((requests, scope)) = self.fallback.take() else { return Ok(false) };
        let old = self.placed.len();
        self.open(&requests, scope)?;
        self.close_first(old);
        self.enable().map(|()| true)
    }

    /// Opens each request in each place. Those that tasks inherit are enabled at once.
    pub fn open(&mut self, requests: &[Request], scope: SamplerScope) -> Result<(), Error> {
        let mut opener =
            SamplerOpener { requests, program: &self.program, closed: &mut self.closed };
        match opener.open_everywhere(|| scope.placements()) {
            Err(Error::Open(refusal)) if refusal.errno == Errno::SRCH => {}
            opened => self.placed.extend(opened?),
        }
        if let SamplerScope::Cpus(_) = scope {
            self.on_cpus = Some((requests.into(), scope));
        }
        Ok(())
    }

    pub fn enable(&self) -> Result<(), Error> {
        Ok(self.events().try_for_each(Event::enable)?)
    }

    pub fn disable(&self) {
        self.events().for_each(|event| _ = event.disable());
    }

    /// Closes every event, after which [`Self::count`] is exact.
    pub fn close(&mut self) {
        self.on_cpus = None;
        self.close_first(self.placed.len());
    }

    /// Returns the kernel's own count of hits, whether or not it ran the program for them, or
    /// `None` if that cannot be read.
    pub fn count(&self) -> Option<u64> {
        self.events().map(count).chain([self.closed]).sum()
    }

    /// Returns the percentage of its time for which it had a hardware counter, if that was not
    /// nearly all. Its `read_format` must ask for the times.
    pub fn short_share(&self) -> Option<u64> {
        let (mut enabled, mut running) = (0, 0);
        for [_, was_enabled, ran] in self.events().filter_map(|event| event.read().ok()) {
            (enabled, running) = (enabled + was_enabled, running + ran);
        }
        running.checked_div(enabled / 100).filter(|&percent| percent < 99)
    }

    /// Opens it on the CPUs that have come online since it was opened, and returns them.
    pub fn revive(&mut self) -> Vec<u32> {
        let Some((requests, scope)) = &self.on_cpus else { return vec![] };
        let online = scope.placements().into_iter().flatten().filter_map(|place| place.period);
        let mut opener =
            SamplerOpener { requests, program: &self.program, closed: &mut self.closed };
        let revival = opener.revive(&mut self.placed, &Target::Everything, online, false);
        revival.map(|done| [done.reopened, done.refused].concat()).unwrap_or_default()
    }

    fn events(&self) -> impl Iterator<Item = &Event> {
        self.placed.iter().flat_map(|(_, events)| events)
    }

    /// All are disabled before any is closed, since closing takes long.
    fn close_first(&mut self, places: usize) {
        let done = Vec::from_iter(self.placed.drain(..places));
        done.iter().for_each(|(_, events)| retire(events, &mut self.closed));
    }
}

struct SamplerOpener<'a> {
    requests: &'a [Request],
    program: &'a OwnedFd,
    closed: &'a mut Option<u64>,
}

impl Opener for SamplerOpener<'_> {
    type Events = Vec<Event>;
    type Error = Error;

    fn requests(&self) -> &[Request] {
        self.requests
    }

    fn open(&self, place: &EventPlacement, is_first: bool) -> Result<Vec<Event>, Error> {
        let open = |request: &Request| {
            let placed = request.clone().on(place.target.clone(), place.cpu());
            let event = perf::open_group(&[placed], is_first)?.remove(0);
            let attached = event.set_bpf(self.program.as_fd());
            attached.map_err(|source| Error::Attach { event: request.event.clone(), source })?;
            Ok(event)
        };
        self.requests.iter().map(open).collect()
    }

    fn enable(&self, events: &Vec<Event>) -> Result<(), Error> {
        Ok(events.iter().try_for_each(Event::enable)?)
    }

    fn retire(&mut self, _: &EventPlacement, events: &Vec<Event>) -> Result<(), Error> {
        retire(events, self.closed);
        Ok(())
    }

    fn refusal(error: &Error) -> Option<&OpenError> {
        if let Error::Open(refusal) = error { Some(refusal) } else { None }
    }
}

/// Disables the events, and adds their final counts to `closed`.
fn retire(events: &[Event], closed: &mut Option<u64>) {
    for event in events {
        let _ = event.disable();
        *closed = closed.zip(count(event)).map(|(sum, count)| sum + count);
    }
}

fn count(event: &Event) -> Option<u64> {
    event.read::<3>().ok().map(|[count, ..]| count)
}
