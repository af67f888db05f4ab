//! Attaches a tracepoint through its perf event.

use std::os::fd::{AsFd, OwnedFd};

use tripline_common::settings::{self, DynamicField, SUBJECT_REACH, feature, scope};

use super::ledger::SkipSource;
use super::scope::SUBJECT_HOOKS;
use super::{Capture, Error};
use crate::model::catalog::{EventType, Place, TRACEPOINT_PREFIX};
use crate::model::plan::PlannedEvent;
use crate::open::{self, Request};

const PREFIX: u16 = TRACEPOINT_PREFIX as u16;

/// Where the id of the thread that an event is about lies in the kernel's entry.
fn subject(event: &EventType) -> Option<u32> {
    match event.subject()?.tid.place {
        Place::Fixed { offset, size: 4 } => {
            Some((offset + PREFIX).into()).filter(|&offset| offset < SUBJECT_REACH)
        }
        _ => None,
    }
}

pub fn describe(event: &EventType, fixed_len: u16, layout: &mut settings::Tracepoint) {
    layout.fixed_end = (fixed_len + PREFIX).into();
    layout.subject = subject(event).unwrap_or(0);
    let dynamic = event.fields.iter().rev().filter_map(|field| match field.place {
        Place::DataLoc { offset } => Some(DynamicField { offset: offset + PREFIX, base: 0 }),
        Place::RelLoc { offset } => {
            Some(DynamicField { offset: offset + PREFIX, base: offset + PREFIX + 4 })
        }
        _ => None,
    });
    layout.dynamic.iter_mut().zip(dynamic).for_each(|(to, field)| *to = field);
}

impl Capture {
    pub(super) fn attach_tracepoint(
        &mut self,
        event: &PlannedEvent,
        number: u16,
        id: u32,
        fixed_len: u16,
    ) -> Result<(), Error> {
        let Some(tracepoint) = event.ty.kind.tracepoint() else { return Ok(()) };
        if self.attach_by_recipe(event, number, fixed_len)? {
            return Ok(());
        }
        let request = Request {
            event: event.ty.name.clone(),
            ..Request::tracepoint(&format!("{}:{}", tracepoint.system, tracepoint.name), id.into())
        };
        let mut settings = self.settings_for(number, event);
        describe(&event.ty, fixed_len, &mut settings.tracepoint);
        if settings.features & feature::DIRECTORIES != 0 && event.submits_to_uring() {
            settings.lookup.uring = super::uring::layout(self.kernel.types()?, &event.ty)?;
        }
        // Programs run in the order that anyone first opened their kind of attachment.
        if tracepoint.name == "sched_process_exec" {
            settings.features |= feature::AT_EXEC;
        }
        let is_witnessed = !self.kernel.counts_skips || settings.session.scope != scope::ALL;
        if is_witnessed {
            settings.features |= feature::WITNESSED;
        }
        let program =
            self.object.instance("tl_tracepoint", &settings, event.filter.as_ref(), None)?;
        self.link_through_perf(&program, &request)?;

        if let Some(&(_, argument)) = SUBJECT_HOOKS.iter().find(|it| it.0 == tracepoint.name) {
            settings.features |= feature::SUBJECT_ARGUMENT;
            settings.last_argument = argument;
        }
        // Events that are not true tracepoints have no raw form.
        let has_witness = is_witnessed
            && match self.hook("tl_witness", &tracepoint.name, &settings) {
                Err(error) if !error.concerns_one_event() => return Err(error),
                hooked => hooked.is_ok(),
            };
        let program = self.kernel.counts_skips.then_some(program);
        self.skip_sources.extend(SkipSource::of_tracepoint(number, program, has_witness));
        Ok(())
    }

    /// The program runs for every task and CPU whatever the event covers, so that stays disabled.
    pub(super) fn link_through_perf(
        &mut self,
        program: &OwnedFd,
        request: &Request,
    ) -> Result<(), Error> {
        let perf_event = open::open(request)?;
        let attached = perf_event.set_bpf(program.as_fd());
        self.slow_links.0.push(perf_event.into());
        attached.map_err(|source| Error::Attach { event: request.event.clone(), source })
    }
}
