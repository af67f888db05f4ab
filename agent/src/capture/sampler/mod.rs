//! Perf events that run a program when they overflow: watches and sampled events.

pub mod exec_removal;
pub mod withheld;

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;

use super::Error;
use crate::host::cpus;
use crate::host::hotplug::Life;
use crate::host::threads::Lineage;
use crate::perf;
use crate::perf::inherited::{SwapGuard, open_on_all};
use crate::perf::{Event, Request, Target};
use crate::spec::scope::{Scope, Tasks};

#[derive(Clone, Debug)]
pub enum SamplerScope {
    /// All its threads.
    Process(Lineage),
    Thread(u32),
    /// Those of them that are online, or with `None` any.
    Cpus(Option<Vec<u32>>),
}

type Place = (Target, Option<Life>);

impl SamplerScope {
    /// One for each process or thread in the scope.
    pub fn of_tasks(scope: &Scope) -> impl Iterator<Item = Self> {
        scope.ids().iter().map(|&id| match scope.tasks {
            Tasks::Threads(_) => Self::Thread(id),
            _ => Self::Process(Lineage::of(id, scope)),
        })
    }

    fn places(&self) -> Result<Vec<Place>, Error> {
        let tids = match self {
            Self::Process(lineage) => lineage.threads()?,
            Self::Thread(tid) => vec![*tid],
            Self::Cpus(wanted) => {
                let mut cpus = cpus::online()?;
                cpus.retain(|cpu| wanted.as_ref().is_none_or(|it| it.contains(cpu)));
                return Ok(cpus
                    .into_iter()
                    .map(|cpu| (Target::Everything, Some(Life::of(cpu))))
                    .collect());
            }
        };
        Ok(tids.into_iter().map(|tid| (Target::Task(tid), None)).collect())
    }
}

/// One event of the catalog, wherever it is open.
pub struct Sampler {
    pub number: u16,
    program: OwnedFd,
    events: Vec<(Option<Life>, Event)>,
    /// What to open on a CPU that comes online.
    on_cpus: Option<(Vec<Request>, SamplerScope)>,
    /// What to open instead once an exec has removed the events from a task.
    fallback: Option<(Vec<Request>, SamplerScope)>,
    /// The count of events that have been closed, unless one could not be read.
    closed: Option<u64>,
}

impl Sampler {
    pub fn new(number: u16, program: OwnedFd) -> Self {
        Self { number, program, events: vec![], on_cpus: None, fallback: None, closed: Some(0) }
    }

    pub fn fall_back_to(&mut self, requests: Vec<Request>, scope: SamplerScope) {
        self.fallback = Some((requests, scope));
    }

    /// Replaces its events by those of its fallback, and tells whether it had one.
    pub fn fall_back(&mut self) -> Result<bool, Error> {
        let Some((requests, scope)) = self.fallback.take() else { return Ok(false) };
        let before = self.events.len();
        self.open(&requests, scope).inspect_err(|_| self.events.truncate(before))?;
        let replacements = self.events.split_off(before);
        self.close_where(|_| true);
        self.events = replacements;
        self.enable().map(|()| true)
    }

    /// Opens each request in each place. Those that tasks inherit are enabled at once.
    pub fn open(&mut self, requests: &[Request], scope: SamplerScope) -> Result<(), Error> {
        let before = self.events.len();
        let mut open = |places: &[Place]| {
            self.events.split_off(before).iter().for_each(|(_, event)| self.retire(event));
            self.open_in(requests, places)
        };
        match requests.iter().find(|it| it.attr.inherit() != 0) {
            Some(request) => open_on_all(&request.event, || scope.places(), |it| &it.0, open)?,
            None => open(&scope.places()?)?,
        }
        if let SamplerScope::Cpus(_) = scope {
            self.on_cpus = Some((requests.into(), scope));
        }
        Ok(())
    }

    fn open_in(&mut self, requests: &[Request], places: &[Place]) -> Result<(), Error> {
        for request in requests {
            let (is_inherited, mut guard) = (request.attr.inherit() != 0, SwapGuard::default());
            let each = places.iter().map(|(target, life)| (target.clone(), life.map(|it| it.cpu)));
            let each = each.inspect(|(target, _)| {
                if is_inherited {
                    guard.hold(target)
                }
            });
            for (opened, (_, life)) in perf::open_each(request, each).zip(places) {
                let event = match opened {
                    Err(error) if error.errno == Errno::SRCH => continue,
                    opened => opened?,
                };
                (event.set_bpf(self.program.as_fd()))
                    .map_err(|source| Error::Attach { event: request.event.clone(), source })?;
                if is_inherited {
                    event.enable()?;
                }
                self.events.push((*life, event));
            }
        }
        Ok(())
    }

    pub fn enable(&self) -> Result<(), Error> {
        Ok(self.events.iter().try_for_each(|(_, event)| event.enable())?)
    }

    pub fn disable(&self) {
        self.events.iter().for_each(|(_, event)| _ = event.disable());
    }

    /// Afterwards, [`Self::count`] is exact.
    pub fn close(&mut self) {
        self.on_cpus = None;
        self.close_where(|_| true);
    }

    fn close_where(&mut self, is_done: impl Fn(Option<Life>) -> bool) {
        let done = Vec::from_iter(self.events.extract_if(.., |(life, _)| is_done(*life)));
        done.iter().for_each(|(_, event)| self.retire(event));
    }

    fn retire(&mut self, event: &Event) {
        let _ = event.disable();
        self.closed = self.closed.zip(count(event)).map(|(sum, count)| sum + count);
    }

    /// The kernel's own count of hits, whether or not it ran the program for them.
    /// `None` if it cannot be read.
    pub fn count(&self) -> Option<u64> {
        self.events.iter().map(|(_, event)| count(event)).chain([self.closed]).sum()
    }

    /// For an event whose `read_format` asks for its times: the percentage of its time for which
    /// it had a hardware counter, if that was not nearly all.
    pub fn short_share(&self) -> Option<u64> {
        let times = self.events.iter().filter_map(|(_, event)| event.read::<3>().ok());
        let (enabled, running) = times.fold((0, 0), |sum, it| (sum.0 + it[1], sum.1 + it[2]));
        running.checked_div(enabled / 100).filter(|&percent| percent < 99)
    }

    /// Opens it on the CPUs that have come online since it was opened, and returns them.
    pub fn revive(&mut self) -> Vec<u32> {
        let Some((requests, scope)) = self.on_cpus.clone() else { return vec![] };
        let mut places = scope.places().unwrap_or_default();
        places.retain(|(_, life)| self.events.iter().all(|it| it.0 != *life));
        let cpus: Vec<_> = places.iter().filter_map(|(_, life)| life.map(|it| it.cpu)).collect();
        let is_there = |life: Option<Life>| life.is_some_and(|it| cpus.contains(&it.cpu));
        self.close_where(is_there);
        if !places.is_empty()
            && let Err(error) = self.open_in(&requests, &places).and_then(|()| self.enable())
        {
            log::debug!("{} is not back on every CPU yet: {error}", requests[0].event);
            self.close_where(is_there);
        }
        cpus
    }
}

fn count(event: &Event) -> Option<u64> {
    event.read::<3>().ok().map(|[count, ..]| count)
}
