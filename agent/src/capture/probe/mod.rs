//! Attaches probes.

pub mod maintenance;
pub mod placement;
pub mod return_sites;
pub mod upgrades;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use tripline_common::probe::{Probe as Settings, Role, Tracking};
use tripline_stream::model::catalog::EventKind;
use zerocopy::IntoBytes;

use self::maintenance::{FollowedFile, MaintainedProbe, Upgrades};
use self::placement::ProbePlacement;
use self::return_sites::ReturnSites;
use super::loader::object::MapSize;
use super::loss::SkipSource;
use super::watchpoint::heap;
use super::{Capture, Error};
use crate::plan::event::{Origin, PlannedEvent};
use crate::plan::resolve::probe::planned::PlannedProbe;

/// How many calls can be between a tail call and its return.
const MAX_TAIL_CALLS: u32 = 1 << 15;
/// How many frames, and how many calls in them, are remembered to tell fibers' calls apart.
const MAX_FRAMES: u32 = 1 << 12;
const MAX_OPEN_CALLS: u32 = 1 << 14;

/// The maps that a probe needs, in a capture of this many events.
pub fn map_sizes(event: &PlannedEvent, probe: &PlannedProbe, events: u32) -> Vec<MapSize> {
    let has_tail_calls = probe.sites.iter().any(|(_, site)| site.role != Role::Hit);
    let is_return = call_boundary(event).is_some_and(|(_, is_return)| is_return);
    let sizes = [
        ("TAIL_CALLS", MAX_TAIL_CALLS, has_tail_calls),
        ("DISPLACED_CALLS", MAX_OPEN_CALLS, has_tail_calls),
        ("RETURN_SITES", events, has_tail_calls),
        ("FRAMES", MAX_FRAMES, is_return),
        ("OPEN_CALLS", MAX_OPEN_CALLS, is_return),
    ];
    let needed = sizes.into_iter().filter(|&(_, _, is_needed)| is_needed);
    needed.map(|(name, len, _)| MapSize::new(name, len)).collect()
}

/// The function at whose entry or return a user-space probe is, and whether it is at the return.
fn call_boundary(event: &PlannedEvent) -> Option<(&str, bool)> {
    match (&event.ty.kind, &event.origin) {
        (EventKind::Probe { function, is_return, frame: Some(_) }, Origin::Probe(probe)) => {
            probe.file.as_ref().map(|_| (&**function, *is_return))
        }
        _ => None,
    }
}

impl Capture {
    /// Attaches the probes among the numbered events. `planned` is all of the capture's events.
    ///
    /// A function's first instruction can also be its last. The kernel runs the newest probe there
    /// first, so returns are placed before entries.
    pub(super) fn attach_probes(&mut self, planned: &[PlannedEvent]) -> Result<(), Error> {
        let probes =
            (0..).zip(&self.events).filter(|(_, it)| matches!(it.origin, Origin::Probe(_)));
        let mut probes: Vec<_> = probes.map(|(number, it)| (number, it.clone())).collect();
        probes.sort_by_key(|(_, event)| {
            !matches!(event.ty.kind, EventKind::Probe { is_return: true, .. })
        });
        let mut in_files = Vec::new();
        for (number, event) in &probes {
            if let Origin::Probe(probe) = &event.origin {
                in_files.extend(self.attach_probe(event, *number, probe, planned)?);
            }
        }
        if !in_files.is_empty() {
            let upgrades = Arc::new(Upgrades::follow(in_files)?);
            self.probes.iter_mut().for_each(|it| it.upgrades = Some(upgrades.clone()));
        }
        Ok(())
    }

    fn attach_probe(
        &mut self,
        event: &PlannedEvent,
        number: u16,
        probe: &PlannedProbe,
        planned: &[PlannedEvent],
    ) -> Result<Option<FollowedFile>, Error> {
        let name = &event.ty.name;
        let mut placement = ProbePlacement::new(name, &self.scope);
        let (mut first, mut programs) = (None, Vec::new());
        let is_tracked = self.tracking(event, number).is_some();
        for sites in probe.sites.chunk_by(|one, other| one.1.as_bytes() == other.1.as_bytes()) {
            let settings = sites[0].1;
            let program = self.probe_program(event, number, &settings, planned)?;
            // Only a probe on the entry needs to know that a jump has led there.
            if is_tracked || settings.role != Role::SelfJump {
                sites.iter().try_for_each(|(site, _)| placement.place(site, program.as_fd()))?;
            }
            programs.push((settings, program.try_clone()?));
            first = first.or(Some(program));
        }
        // The kernel skips only the programs of kprobes, and each of those has one site.
        if let Some(program) = first.filter(|_| self.kernel.counts_skips) {
            self.skip_sources.push(SkipSource::of_program(program, vec![number]));
        }
        if placement.is_on_tasks() {
            self.notice_dropped_events(number)?;
        }
        let placement = Arc::new(Mutex::new(placement));
        let return_sites = probe.return_sites.as_ref().map(|source| {
            let program = |settings: &Settings| {
                let loaded = programs.iter().find(|(other, _)| other.role == settings.role);
                let load = || self.probe_program(event, number, settings, planned);
                loaded.map_or_else(load, |(_, program)| Ok(program.try_clone()?))
            };
            let programs = [program(&source.settings[0])?, program(&source.settings[1])?];
            let placed = probe.sites.iter().filter(|(_, site)| site.role == Role::ReturnSite);
            let (placed, placement) = (placed.map(|it| it.0.clone()), Arc::downgrade(&placement));
            ReturnSites::new(self, number, source, placed, programs, placement)
        });
        let followed = FollowedFile::new(name, probe, &self.scope, programs, &placement);
        let maintained = MaintainedProbe::new(
            name,
            number,
            placement,
            return_sites.transpose()?,
            followed.as_ref(),
        );
        self.probes.push(maintained);
        Ok(followed)
    }

    /// If both ends of a function are probed, gives this event's part in identifying its calls, and
    /// the return probe that they are tracked under. The probe that is placed last runs first.
    fn tracking(&self, event: &PlannedEvent, number: u16) -> Option<(Tracking, u16)> {
        let (function, is_return) = call_boundary(event)?;
        let last = |is_return| {
            let is_there = |other| call_boundary(other) == Some((function, is_return));
            self.events.iter().rposition(is_there).map(|position| position as u16)
        };
        let (entry, exit) = (last(false)?, last(true)?);
        let tracking = match is_return {
            false if number == entry => Tracking::Entry,
            true if number == exit => Tracking::Return,
            _ => Tracking::Repeat,
        };
        Some((tracking, exit))
    }

    fn probe_program(
        &self,
        event: &PlannedEvent,
        number: u16,
        site: &Settings,
        planned: &[PlannedEvent],
    ) -> Result<OwnedFd, Error> {
        let mut settings = self.settings_for(number, event);
        settings.probe = *site;
        if !site.role.reports() {
            return self.object.instance("tl_tail_call", &settings, None, None);
        }
        // A goroutine's stack is its own, and moves.
        if let Some(tracking) = self.tracking(event, number).filter(|_| site.goroutine == 0) {
            (settings.probe.tracking, settings.probe.return_event) = tracking;
        }
        heap::assign_roles(planned, &event.ty.name, &mut settings.probe);
        self.object.instance("tl_probe", &settings, event.filter.as_ref(), None)
    }
}
