//! Attaches probes.

pub mod maintenance;
pub mod placement;
pub mod return_sites;
pub mod upgrades;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use tripline_common::probe::{Probe as Settings, Role};
use tripline_stream::model::catalog::EventKind;
use zerocopy::IntoBytes;

use self::maintenance::{Followed, MaintainedProbe, Upgrades};
use self::placement::Placement;
use self::return_sites::Landings;
use super::loader::object::MapSize;
use super::loss::SkipSource;
use super::watchpoint::heap;
use super::{Capture, Error};
use crate::plan::event::{Origin, PlannedEvent};
use crate::plan::resolve::probe::planned::PlannedProbe;

/// How many calls can be between a tail call and its return.
const MAX_TAIL_CALLS: u32 = 1 << 15;

/// The maps that a probe needs, in a capture of this many events.
pub fn map_sizes(probe: &PlannedProbe, events: u32) -> Vec<MapSize> {
    match probe.sites.iter().any(|(_, site)| site.role != Role::Hit) {
        true => vec![MapSize::new("TAIL_CALLS", MAX_TAIL_CALLS), MapSize::new("LANDINGS", events)],
        false => vec![],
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
        probes
            .sort_by_key(|(_, it)| !matches!(it.ty.kind, EventKind::Probe { is_return: true, .. }));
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
    ) -> Result<Option<Followed>, Error> {
        let name = &event.ty.name;
        let mut placement = Placement::new(name, &self.scope);
        let (mut landing, mut first, mut programs) = (None, None, Vec::new());
        for sites in probe.sites.chunk_by(|one, other| one.1.as_bytes() == other.1.as_bytes()) {
            let program = self.probe_program(event, number, &sites[0].1, planned)?;
            let requests: Vec<_> = sites.iter().map(|(request, _)| request.clone()).collect();
            placement.place(&requests, program.as_fd())?;
            programs.push((sites[0].1, program.try_clone()?));
            match sites[0].1.role {
                Role::Landing => landing = Some((requests, program)),
                _ => first = first.or(Some(program)),
            }
        }
        // The kernel skips only the programs of kprobes, and each of those has one site.
        if let Some(program) = first.filter(|_| self.kernel.counts_skips) {
            self.skip_sources.push(SkipSource::of_program(program, vec![number]));
        }
        if placement.is_on_tasks() {
            self.notice_dropped_events(number)?;
        }
        let placement = Arc::new(Mutex::new(placement));
        let landings = probe.landings.as_ref().map(|source| {
            let unplaced = || {
                self.probe_program(event, number, &source.settings, planned).map(|it| (vec![], it))
            };
            let (sites, program) = landing.map_or_else(unplaced, Ok)?;
            Landings::new(self, number, source, &sites, program, Arc::downgrade(&placement))
        });
        let followed = Followed::new(name, probe, &self.scope, programs, &placement);
        let kept =
            MaintainedProbe::new(name, number, placement, landings.transpose()?, followed.as_ref());
        self.probes.push(kept);
        Ok(followed)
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
        heap::assign_roles(planned, &event.ty.name, &mut settings.probe);
        self.object.instance("tl_probe", &settings, event.filter.as_ref(), None)
    }
}
