//! Counting: perf events opened across a scope, read, scaled and printed.

mod places;
mod revive;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use strum::EnumCount;

use self::places::Place;
pub use self::revive::Missed;
use crate::host::cgroup_path;
use crate::host::hotplug::Life;
use crate::host::threads::Lineage;
use crate::perf;
use crate::perf::inherited::{SwapGuard, open_on_all};
use crate::perf::{Event, OpenError, Request, Target, abi};
use crate::spec::scope::{Scope, Tasks};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the kernel refused an event")]
    Refused(#[from] OpenError),
    #[error("this kernel cannot filter a count of {event} by {filter:?}")]
    Filter { event: String, filter: CString },
    #[error("{0} is counted only on CPUs {1}, which are not in scope")]
    NoCpu(String, String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// One event of a group. Those with the same `row` are added up.
#[derive(Clone, Debug)]
pub struct Member {
    pub row: usize,
    pub request: Request,
    /// The only CPUs that its PMU serves.
    pub cpus: Option<Vec<u32>>,
    pub filter: Option<CString>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    pub value: u64,
    /// Nanoseconds for which it should have counted.
    pub enabled: u64,
    /// Nanoseconds for which it did.
    pub running: u64,
    /// For each [`Missed`], how often that was noticed.
    pub missed: [u64; Missed::COUNT],
}

impl std::ops::AddAssign for Reading {
    fn add_assign(&mut self, other: Self) {
        self.value = self.value.wrapping_add(other.value);
        self.enabled = self.enabled.saturating_add(other.enabled);
        self.running = self.running.saturating_add(other.running);
        self.missed.iter_mut().zip(other.missed).for_each(|(sum, more)| *sum += more);
    }
}

/// By row, and by CPU where counting is per CPU.
pub type Readings = BTreeMap<(usize, Option<u32>), Reading>;

/// A group in one place.
struct Opened {
    origin: usize,
    place: Place,
    life: Option<Life>,
    /// The process that it was opened on after the start.
    added_for: Option<u32>,
    /// With their rows, leader first.
    events: Vec<(usize, Event)>,
    /// A task's event that is tied to a CPU is "enabled" while the task runs on any other too.
    /// This event runs whenever the task is on that CPU, which is the time to scale by.
    presence: Option<Event>,
}

#[derive(Default)]
pub struct Counters {
    groups: Vec<Opened>,
    /// What to open on a CPU that comes online. [`Opened::origin`] indexes it.
    origins: Vec<(Vec<Member>, Scope)>,
    /// What the groups that have been closed had counted.
    retired: Readings,
    /// What the groups that were enabled as they opened had counted at the start.
    early: Option<Readings>,
    /// The id of the cgroup that they count in.
    cgroup: Option<u64>,
    /// By row.
    missed: BTreeMap<usize, [u64; Missed::COUNT]>,
}

impl Counters {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Opens as much of a group as it can, and returns the rows that it could not.
    pub fn add(&mut self, members: Vec<Member>, scope: &Scope) -> Vec<(usize, Error)> {
        let lineages = Vec::from_iter(scope.ids().iter().map(|&pid| Lineage::of(pid, scope)));
        self.add_in(members, scope, &lineages)
    }

    /// In a scope of processes, opens it in these alone.
    pub fn add_in(
        &mut self,
        mut members: Vec<Member>,
        scope: &Scope,
        lineages: &[Lineage],
    ) -> Vec<(usize, Error)> {
        let mut failures = Vec::new();
        if let Tasks::Cgroup(path) = &scope.tasks {
            self.cgroup = self.cgroup.or_else(|| cgroup_path::id(path));
        }
        while !members.is_empty() {
            match open_everywhere(&members, scope, lineages) {
                Ok(opened) => {
                    let origin = self.origins.len();
                    self.groups.extend(opened.into_iter().map(|it| Opened { origin, ..it }));
                    self.origins.push((members, scope.clone()));
                    break;
                }
                Err((position, error)) => {
                    let row = members[position].row;
                    members.retain(|member| member.row != row);
                    failures.push((row, error));
                }
            }
        }
        failures
    }

    /// Enables all but those that wait for a launched command's `execve`.
    pub fn enable(&mut self) -> io::Result<()> {
        if self.early.is_none() {
            let mut early = Readings::new();
            let mut running = self.groups.iter().filter(|it| it.place.may_vanish);
            running.try_for_each(|it| it.add_to(&mut early))?;
            self.early = Some(early);
        }
        let waiting = self.groups.iter().filter(|group| !group.place.starts_at_exec);
        waiting.flat_map(Opened::switches).try_for_each(Event::enable)
    }

    pub fn disable(&self) -> io::Result<()> {
        self.groups.iter().flat_map(Opened::switches).try_for_each(Event::disable)
    }

    pub fn read(&self) -> io::Result<Readings> {
        let mut readings = self.retired.clone();
        self.groups.iter().try_for_each(|group| group.add_to(&mut readings))?;
        for (key @ (row, _), reading) in &mut readings {
            if let Some(early) = self.early.as_ref().and_then(|it| it.get(key)) {
                reading.value = reading.value.wrapping_sub(early.value);
                reading.enabled = reading.enabled.saturating_sub(early.enabled);
                reading.running = reading.running.saturating_sub(early.running);
            }
            reading.missed = self.missed.get(row).copied().unwrap_or_default();
        }
        Ok(readings)
    }

    /// Takes out the groups whose events are all of this `PERF_TYPE`.
    pub fn take_of_type(&mut self, type_: u32) -> Vec<OwnedFd> {
        let is_of_type = |it: &Member| it.request.attr.type_ == type_;
        let taken =
            self.groups.extract_if(.., |it| self.origins[it.origin].0.iter().all(is_of_type));
        taken.flat_map(|group| group.events).map(|(_, event)| event.into()).collect()
    }
}

impl Opened {
    fn add_to(&self, readings: &mut Readings) -> io::Result<()> {
        let cpu = self.place.cpu.filter(|_| self.presence.is_none());
        for (row, event) in &self.events {
            let [value, mut enabled, running] = event.read()?;
            if let Some(presence) = &self.presence {
                enabled = presence.read::<3>()?[2].max(running);
            }
            *readings.entry((*row, cpu)).or_default() +=
                Reading { value, enabled, running, ..Reading::default() };
        }
        Ok(())
    }

    fn switches(&self) -> impl Iterator<Item = &Event> {
        [&self.events[0].1].into_iter().chain(&self.presence)
    }
}

/// An error, and the position of the member that it is about.
type Failure = (usize, Error);

fn open_everywhere(
    members: &[Member],
    scope: &Scope,
    lineages: &[Lineage],
) -> Result<Vec<Opened>, Failure> {
    let event = &members[0].request.event;
    let list = || places::of(scope, lineages, &members[0]).map_err(|error| (0, error));
    let open = |places: &[Place]| {
        let (mut opened, mut refusal, mut denied) = (Vec::new(), None, Vec::new());
        let mut guard = SwapGuard::default();
        for place in places {
            // These threads are running, and may be starting others.
            let is_early = scope.inherit && place.may_vanish;
            if is_early {
                guard.hold(&place.target);
            }
            match open_in(place, members, scope, opened.is_empty()) {
                Ok(group) => {
                    let mut switches = group.switches().filter(|_| is_early);
                    switches.try_for_each(Event::enable).map_err(|error| (0, error.into()))?;
                    drop(switches);
                    opened.push(group);
                }
                // A descendant may have gone, or may be another user's.
                Err((at, Error::Refused(error)))
                    if matches!(error.errno, Errno::SRCH | Errno::ACCESS) && place.may_vanish =>
                {
                    if let (Errno::ACCESS, Target::Task(tid)) = (error.errno, &place.target) {
                        denied.push(tid.to_string());
                    }
                    refusal =
                        refusal.filter(|_| error.errno == Errno::SRCH).or(Some((at, error.into())));
                }
                Err(failure) => return Err(failure),
            }
        }
        refusal.filter(|_| opened.is_empty()).map_or(Ok((opened, denied)), Err)
    };
    let (opened, denied) = if scope.inherit {
        open_on_all(event, list, |it| &it.target, open)
    } else {
        open(&list()?)
    }?;
    if !denied.is_empty() {
        log::warn!(
            "{event} leaves out threads that this user may not observe: {}",
            denied.join(", ")
        );
    }
    Ok(opened)
}

fn open_in(
    place: &Place,
    members: &[Member],
    scope: &Scope,
    print: bool,
) -> Result<Opened, Failure> {
    let is_task = matches!(place.target, Target::Task(_));
    let life = place.cpu.map(Life::of);
    let prepare = |(position, request): (usize, &Request)| {
        request.clone().on(place.target.clone(), place.cpu).with(|attr| {
            attr.read_format =
                (abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
            attr.set_inherit((is_task && scope.inherit).into());
            // Members follow their leader, and only it may be pinned.
            let leads = u64::from(position == 0);
            attr.set_disabled(leads);
            attr.set_enable_on_exec(leads & u64::from(place.starts_at_exec));
            attr.set_pinned(leads & attr.pinned());
            attr.set_exclusive(leads & attr.exclusive());
        })
    };
    let requests: Vec<_> = members.iter().map(|it| &it.request).enumerate().map(prepare).collect();
    let events =
        perf::open_group(&requests, print).map_err(|error| (error.group.len(), error.into()))?;
    for (position, (member, event)) in members.iter().zip(&events).enumerate() {
        if let Some(filter) = member.filter.clone().filter(|it| event.set_filter(it).is_err()) {
            let event = member.request.event.clone();
            return Err((position, Error::Filter { event, filter }));
        }
    }
    let presence = (is_task && place.cpu.is_some()).then(|| {
        let dummy = Request::software(&members[0].request.event, abi::PERF_COUNT_SW_DUMMY);
        perf::open(&prepare((0, &dummy.with(|attr| attr.set_exclude_kernel(1)))))
    });
    let presence = presence.transpose().map_err(|error| (0, error.into()))?;
    let events = members.iter().map(|member| member.row).zip(events).collect();
    Ok(Opened { origin: 0, life, added_for: None, place: place.clone(), events, presence })
}
