//! Opens events on every thread or CPU that needs them, and again on a CPU that comes online.
//! Counters and samplers both go through here.

use std::collections::BTreeMap;
use std::io;

use rustix::io::Errno;

use super::inherited::{SwapGuard, open_on_all};
use super::{OpenError, Request, Target};
use crate::host::cpus;
use crate::host::cpus::hotplug::OnlinePeriod;

/// One place where an event is opened: the `pid` and `cpu` arguments of `perf_event_open`.
#[derive(Clone, Debug)]
pub struct EventPlacement {
    pub target: Target,
    /// The CPU that the event is tied to, with the period online that it was opened in.
    pub period: Option<OnlinePeriod>,
    /// The target is a running thread, whose exit is no error.
    pub may_vanish: bool,
}

impl EventPlacement {
    pub fn running_thread(tid: u32) -> Self {
        Self { target: Target::Task(tid), period: None, may_vanish: true }
    }

    pub fn on_cpu(target: Target, period: OnlinePeriod) -> Self {
        Self { target, period: Some(period), may_vanish: false }
    }

    pub fn cpu(&self) -> Option<u32> {
        self.period.map(|period| period.cpu)
    }
}

pub fn online_cpus() -> io::Result<Vec<OnlinePeriod>> {
    Ok(cpus::online()?.into_iter().map(OnlinePeriod::of).collect())
}

/// The events that are open in each place.
pub type Placed<Events> = Vec<(EventPlacement, Events)>;

/// What [`Opener::revive`] did.
pub struct Revival<Events> {
    /// The CPUs on which the events are open again.
    pub reopened: Vec<u32>,
    /// The CPUs that refused them, which the next call tries again.
    pub refused: Vec<u32>,
    /// The events that were replaced. Closing the last of a kind is slow, so they are closed last.
    pub replaced: Placed<Events>,
}

/// Opens a fixed list of requests in one place at a time.
pub trait Opener {
    type Events;
    type Error: std::fmt::Display;

    /// Returns the requests, of which there is at least one.
    fn requests(&self) -> &[Request];

    /// Opens them disabled. `-vv` shows their attributes only for the place that `is_first`.
    fn open(&self, place: &EventPlacement, is_first: bool) -> Result<Self::Events, Self::Error>;

    fn enable(&self, events: &Self::Events) -> Result<(), Self::Error>;

    /// Takes the final counts of events that are about to be closed.
    fn retire(&mut self, place: &EventPlacement, events: &Self::Events) -> Result<(), Self::Error>;

    /// Returns the kernel's refusal, if that is what an error is.
    fn refusal(error: &Self::Error) -> Option<&OpenError>;

    /// Opens the events in each place that `list` gives. Inherited events on running threads are
    /// enabled at once. A thread that has exited or is another user's is left out, unless all are.
    fn open_everywhere(
        &mut self,
        list: impl Fn() -> Result<Vec<EventPlacement>, Self::Error>,
    ) -> Result<Placed<Self::Events>, Self::Error> {
        let event = self.requests()[0].event.clone();
        let is_inherited = self.requests().iter().any(|request| request.attr.inherit() != 0);
        let (mut opened, mut denied) = (Placed::new(), Vec::new());
        let mut attempt = |places: &[EventPlacement]| {
            opened.drain(..).try_for_each(|(place, events)| self.retire(&place, &events))?;
            denied.clear();
            let (mut refusal, mut guard) = (None, SwapGuard::default());
            for place in places {
                let may_be_forking = is_inherited && place.may_vanish;
                if may_be_forking {
                    guard.hold(&place.target);
                }
                match self.open(place, opened.is_empty()) {
                    Ok(events) => {
                        if may_be_forking {
                            self.enable(&events)?;
                        }
                        opened.push((place.clone(), events));
                    }
                    Err(error) => match (Self::refusal(&error).map(|it| it.errno), &place.target) {
                        (Some(Errno::SRCH), _) if place.may_vanish => {
                            _ = refusal.get_or_insert(error)
                        }
                        // A denial explains more than an exit, so it is the one to report.
                        (Some(Errno::ACCESS), Target::Task(tid)) if place.may_vanish => {
                            denied.push(tid.to_string());
                            refusal = Some(error);
                        }
                        _ => return Err(error),
                    },
                }
            }
            refusal.filter(|_| opened.is_empty()).map_or(Ok(()), Err)
        };
        let result = match is_inherited {
            true => open_on_all(&event, list, |place| &place.target, attempt),
            false => attempt(&list()?),
        };
        if let Err(error) = result {
            opened.iter().try_for_each(|(place, events)| self.retire(place, events))?;
            return Err(error);
        }
        if !denied.is_empty() {
            let denied = denied.join(", ");
            log::warn!("{event} leaves out threads that this user may not observe: {denied}");
        }
        Ok(opened)
    }

    /// Opens and enables the events on each of the `online` CPUs that has no live ones. A CPU's
    /// events die when it goes offline (`perf_event_exit_cpu`). With `replace_all`, none is live.
    fn revive(
        &mut self,
        placed: &mut Placed<Self::Events>,
        target: &Target,
        online: impl Iterator<Item = OnlinePeriod>,
        replace_all: bool,
    ) -> Result<Revival<Self::Events>, Self::Error> {
        let mut missing = BTreeMap::from_iter(online.map(|period| (period.cpu, period)));
        let is_dead = |(place, _): &mut (EventPlacement, _)| {
            let has_rebooted =
                |then: OnlinePeriod| missing.get(&then.cpu).is_some_and(|&now| now != then);
            replace_all || place.period.is_some_and(has_rebooted)
        };
        let mut replaced = Vec::from_iter(placed.extract_if(.., is_dead));
        replaced.iter().try_for_each(|(place, events)| self.retire(place, events))?;
        // A watchpoint needs its debug registers back before it can be opened again.
        if self.requests().iter().any(|request| request.attr.bp_type != 0) {
            replaced.clear();
        }
        placed.iter().filter_map(|(place, _)| place.cpu()).for_each(|cpu| _ = missing.remove(&cpu));
        let mut revival = Revival { reopened: Vec::new(), refused: Vec::new(), replaced };
        for (cpu, period) in missing {
            let place = EventPlacement::on_cpu(target.clone(), period);
            match self.open(&place, false).and_then(|events| self.enable(&events).map(|()| events))
            {
                Ok(events) => {
                    placed.push((place, events));
                    revival.reopened.push(cpu);
                }
                Err(error) => {
                    log::debug!(
                        "{} is not back on every CPU yet: {error}",
                        self.requests()[0].event
                    );
                    revival.refused.push(cpu);
                }
            }
        }
        Ok(revival)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Opens nothing. A place's events are the number of its thread or CPU.
    struct Fake {
        request: [Request; 1],
        refusals: Vec<(u32, Errno)>,
        retired: Vec<u32>,
    }

    fn refusing(refusals: &[(u32, Errno)]) -> Fake {
        Fake { request: [Request::dummy("test")], refusals: refusals.into(), retired: vec![] }
    }

    impl Opener for Fake {
        type Events = u32;
        type Error = OpenError;

        fn requests(&self) -> &[Request] {
            &self.request
        }

        fn open(&self, place: &EventPlacement, _: bool) -> Result<u32, OpenError> {
            let id = if let Target::Task(tid) = place.target { tid } else { place.cpu().unwrap() };
            let request = Box::new(self.request[0].clone());
            let refusal = self.refusals.iter().find(|&&(refused, _)| refused == id);
            refusal.map_or(Ok(id), |&(_, errno)| Err(OpenError { request, errno, group: vec![] }))
        }

        fn enable(&self, _: &u32) -> Result<(), OpenError> {
            Ok(())
        }

        fn retire(&mut self, _: &EventPlacement, &id: &u32) -> Result<(), OpenError> {
            self.retired.push(id);
            Ok(())
        }

        fn refusal(error: &OpenError) -> Option<&OpenError> {
            Some(error)
        }
    }

    #[test]
    fn threads_that_are_gone_or_denied_are_left_out_unless_all_are() {
        let open = |fake: &mut Fake| {
            let placed =
                fake.open_everywhere(|| Ok([1, 2].map(EventPlacement::running_thread).into()));
            placed.map(|placed| placed.len()).map_err(|error| error.errno)
        };
        assert_eq!(open(&mut refusing(&[(1, Errno::SRCH)])), Ok(1));
        assert_eq!(
            open(&mut refusing(&[(1, Errno::ACCESS), (2, Errno::SRCH)])),
            Err(Errno::ACCESS)
        );
        let mut full = refusing(&[(2, Errno::NOSPC)]);
        assert_eq!((open(&mut full), full.retired), (Err(Errno::NOSPC), vec![1]));
    }

    #[test]
    fn a_cpu_that_refuses_is_tried_again_and_disturbs_no_other() {
        let (mut fake, mut placed) = (refusing(&[(1, Errno::NODEV)]), Vec::new());
        let online = [0, 1].map(OnlinePeriod::of);
        let mut revive = |fake: &mut Fake, replace_all| {
            let done =
                fake.revive(&mut placed, &Target::Everything, online.into_iter(), replace_all);
            done.map(|done| (done.reopened, done.refused)).unwrap()
        };
        assert_eq!(revive(&mut fake, false), (vec![0], vec![1]));
        fake.refusals.clear();
        assert_eq!(revive(&mut fake, false), (vec![1], vec![]));
        assert_eq!(revive(&mut fake, true), (vec![0, 1], vec![]));
        assert_eq!(fake.retired, [0, 1]);
    }
}
