//! A group of counters that the kernel schedules together, opened across a scope.

use std::ffi::CString;
use std::io;

use super::reading::{Reading, Readings};
use crate::host::cpus;
use crate::host::cpus::hotplug::OnlinePeriod;
use crate::host::process::threads::Lineage;
use crate::perf;
use crate::perf::placement::{EventPlacement, Opener, Placed};
use crate::perf::{Event, OpenError, Request, Target, abi};
use crate::spec::scope::{Scope, Tasks};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the kernel refused an event")]
    Refused(#[from] OpenError),
    #[error("this kernel cannot filter a count of {event} by {filter:?}")]
    Filter { position: usize, event: String, filter: CString },
    #[error("{0} is counted only on CPUs {1}, which are not in scope")]
    NoCpu(String, String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// Returns the position in its group of the member that failed.
    pub(super) fn position(&self) -> usize {
        match self {
            Self::Refused(refusal) => refusal.group.len(),
            Self::Filter { position, .. } => *position,
            Self::NoCpu(..) | Self::Io(_) => 0,
        }
    }
}

/// One event of a group. Those with the same `row` are added up.
#[derive(Clone, Debug)]
pub struct GroupMember {
    pub row: usize,
    pub request: Request,
    /// The only CPUs that its PMU serves.
    pub cpus: Option<Vec<u32>>,
    pub filter: Option<CString>,
}

/// A group's events in one place.
pub(super) struct GroupEvents {
    /// The members' events, leader first.
    pub events: Vec<Event>,
    /// A task's event that is tied to a CPU is "enabled" while the task runs on any other too.
    /// This event runs whenever the task is on that CPU, which is the time to scale by.
    on_cpu_clock: Option<Event>,
}

impl GroupEvents {
    /// Returns the events that have to be enabled or disabled. Members follow their leader.
    pub fn leaders(&self) -> impl Iterator<Item = &Event> {
        [&self.events[0]].into_iter().chain(&self.on_cpu_clock)
    }
}

pub(super) struct CounterGroup {
    pub members: Vec<GroupMember>,
    pub scope: Scope,
    /// The members' requests, set up for counting in this scope.
    requests: Vec<Request>,
    /// What the events that have been closed had counted.
    pub retired: Readings,
}

impl CounterGroup {
    pub fn open(
        members: &[GroupMember],
        scope: &Scope,
        lineages: &[Lineage],
    ) -> Result<(Self, Placed<GroupEvents>), Error> {
        let requests = members.iter().enumerate();
        let requests = requests.map(|(at, member)| for_counting(&member.request, scope, at == 0));
        let (requests, retired) = (requests.collect(), Readings::new());
        let mut group = Self { members: members.into(), scope: scope.clone(), requests, retired };
        let placed = group.open_everywhere(|| placements(scope, lineages, &members[0]))?;
        // An attempt that had to be repeated counted before the run began.
        group.retired.clear();
        Ok((group, placed))
    }

    /// Whether the group belongs on this CPU, in a scope of CPUs.
    pub fn wants_cpu(&self, cpu: u32) -> bool {
        let lists = [&self.scope.cpus, &self.members[0].cpus];
        lists.into_iter().flatten().all(|cpus| cpus.contains(&cpu))
    }

    /// Adds what the group has counted in one place to `readings`.
    pub fn read(
        &self,
        place: &EventPlacement,
        open: &GroupEvents,
        readings: &mut Readings,
    ) -> io::Result<()> {
        let cpu = place.cpu().filter(|_| open.on_cpu_clock.is_none());
        for (member, event) in self.members.iter().zip(&open.events) {
            let [value, mut enabled, running] = event.read()?;
            if let Some(clock) = &open.on_cpu_clock {
                let [_, _, on_cpu] = clock.read()?;
                enabled = on_cpu.max(running);
            }
            *readings.entry((member.row, cpu)).or_default() +=
                Reading { value, enabled, running, ..Reading::default() };
        }
        Ok(())
    }
}

impl Opener for CounterGroup {
    type Events = GroupEvents;
    type Error = Error;

    fn requests(&self) -> &[Request] {
        &self.requests
    }

    fn open(&self, place: &EventPlacement, is_first: bool) -> Result<GroupEvents, Error> {
        let here = |request: Request| request.on(place.target.clone(), place.cpu());
        let requests = Vec::from_iter(self.requests.iter().cloned().map(here));
        let events = perf::open_group(&requests, is_first)?;
        for (position, (member, event)) in self.members.iter().zip(&events).enumerate() {
            if let Some(filter) =
                member.filter.clone().filter(|text| event.set_filter(text).is_err())
            {
                return Err(Error::Filter {
                    position,
                    event: member.request.event.clone(),
                    filter,
                });
            }
        }
        let on_cpu_clock = (!self.scope.is_per_cpu() && place.cpu().is_some()).then(|| {
            perf::open(&here(for_counting(&Request::dummy(&requests[0].event), &self.scope, true)))
        });
        Ok(GroupEvents { events, on_cpu_clock: on_cpu_clock.transpose()? })
    }

    fn enable(&self, open: &GroupEvents) -> Result<(), Error> {
        Ok(open.leaders().try_for_each(Event::enable)?)
    }

    fn retire(&mut self, place: &EventPlacement, open: &GroupEvents) -> Result<(), Error> {
        let mut retired = std::mem::take(&mut self.retired);
        let result = self.read(place, open, &mut retired);
        self.retired = retired;
        Ok(result?)
    }

    fn refusal(error: &Error) -> Option<&OpenError> {
        if let Error::Refused(refusal) = error { Some(refusal) } else { None }
    }
}

fn for_counting(request: &Request, scope: &Scope, is_leader: bool) -> Request {
    request.clone().with(|attr| {
        attr.read_format =
            (abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
        attr.set_inherit((!scope.is_per_cpu() && scope.inherit).into());
        // Members follow their leader, and `perf_event_open` lets only it be pinned or exclusive.
        let leads = u64::from(is_leader);
        attr.set_disabled(leads);
        attr.set_enable_on_exec(leads & u64::from(matches!(scope.tasks, Tasks::Command(_))));
        attr.set_pinned(leads & attr.pinned());
        attr.set_exclusive(leads & attr.exclusive());
    })
}

/// Lists the threads and CPUs on which a scope needs a group. `lineages` stand for its processes.
fn placements(
    scope: &Scope,
    lineages: &[Lineage],
    leader: &GroupMember,
) -> Result<Vec<EventPlacement>, Error> {
    let targets = match &scope.tasks {
        Tasks::All => vec![Target::Everything],
        Tasks::Cgroup(path) => vec![Target::Cgroup(path.clone())],
        Tasks::Command(_) | Tasks::Threads(_) => {
            scope.ids().iter().copied().map(Target::Task).collect()
        }
        Tasks::Processes(pids) => {
            let threads = lineages.iter().map(Lineage::threads);
            let mut tids = threads.collect::<io::Result<Vec<_>>>()?.concat();
            // With none left, the kernel refuses the first, and that is explained like any refusal.
            tids.extend(pids.first().filter(|_| tids.is_empty()));
            tids.into_iter().map(Target::Task).collect()
        }
    };
    let cpus = match (&scope.cpus, &leader.cpus) {
        (None, _) if !scope.is_per_cpu() => None,
        (Some(cpus), None) | (None, Some(cpus)) => Some(cpus.clone()),
        (Some(asked), Some(served)) => {
            Some(asked.iter().copied().filter(|cpu| served.contains(cpu)).collect())
        }
        (None, None) => Some(cpus::online()?),
    };
    let periods =
        cpus.map_or(vec![None], |cpus| cpus.into_iter().map(OnlinePeriod::of).map(Some).collect());
    if periods.is_empty() {
        let served = cpus::format_list(leader.cpus.as_deref().unwrap_or_default());
        return Err(Error::NoCpu(leader.request.event.clone(), served));
    }
    let may_vanish = matches!(scope.tasks, Tasks::Processes(_));
    let on_each_cpu = |target: Target| {
        periods.iter().map(move |&period| EventPlacement {
            target: target.clone(),
            period,
            may_vanish,
        })
    };
    Ok(targets.into_iter().flat_map(on_each_cpu).collect())
}
