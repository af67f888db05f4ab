//! Attaches a tracepoint through its perf event.

pub mod raw;
pub mod synthetic;
pub mod uring;

use tripline_common::settings::{self, DynamicField, MAX_DYNAMIC_FIELDS, feature, scope};
use tripline_common::shared::MAX_PIECE;
use tripline_stream::model::catalog::{EventType, Field, Place, TRACEPOINT_PREFIX};

use super::loss::SkipSource;
use super::scope::SUBJECT_HOOKS;
use super::{Capture, Error};
use crate::perf::Request;
use crate::plan::event::PlannedEvent;

const PREFIX: u16 = TRACEPOINT_PREFIX as u16;

/// Refuses an entry that the programs would read wrongly.
pub fn describe(
    event: &EventType,
    fixed_len: u16,
    layout: &mut settings::EntryLayout,
) -> Result<(), Error> {
    let refuse = |cause| Err(Error::Layout { event: event.name.clone(), cause });
    if usize::from(fixed_len) > MAX_PIECE {
        return refuse(format!("its fields take more than {MAX_PIECE} bytes"));
    }
    layout.fixed_end = (fixed_len + PREFIX).into();
    layout.subject = match event.subject().map(|subject| subject.tid) {
        None => 0,
        Some(&Field { place: Place::Fixed { offset, size: 4 }, .. }) => (offset + PREFIX).into(),
        Some(tid) => return refuse(format!("its field {} is not a 32-bit thread id", tid.name)),
    };
    let dynamic = event.fields.iter().rev().filter_map(|field| match field.place {
        Place::DataLoc { offset } => Some(DynamicField { offset: offset + PREFIX, base: 0 }),
        Place::RelLoc { offset } => {
            Some(DynamicField { offset: offset + PREFIX, base: offset + PREFIX + 4 })
        }
        _ => None,
    });
    // The kernel lays these out in order, so the last tell where the entry ends. A program that
    // writes a user event may use any order.
    let is_from_user = event
        .kind
        .tracepoint()
        .is_some_and(|tracepoint| tracepoint.system.starts_with("user_events"));
    if is_from_user && dynamic.clone().count() > MAX_DYNAMIC_FIELDS {
        return refuse(format!("it has more than {MAX_DYNAMIC_FIELDS} fields of varying length"));
    }
    layout.dynamic.iter_mut().zip(dynamic).for_each(|(to, field)| *to = field);
    Ok(())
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
        if self.attach_raw(event, number, fixed_len)? {
            return Ok(());
        }
        let request = Request {
            event: event.ty.name.clone(),
            ..Request::tracepoint(&format!("{}:{}", tracepoint.system, tracepoint.name), id.into())
        };
        let mut settings = self.settings_for(number, event);
        describe(&event.ty, fixed_len, &mut settings.tracepoint)?;
        if settings.features & feature::FILE_LOOKUPS != 0 && event.submits_to_uring() {
            settings.lookup.uring = self::uring::layout(self.kernel.types()?, &event.ty)?;
        }
        // Programs run in the order that anyone first opened their kind of attachment.
        if tracepoint.name == "sched_process_exec" {
            settings.features |= feature::AT_EXEC;
        }
        let counts_misses = !self.kernel.counts_skips || settings.session.scope != scope::ALL;
        if counts_misses {
            settings.features |= feature::COUNTS_MISSES;
        }
        let program =
            self.object.instance("tl_tracepoint", &settings, event.filter.as_ref(), None)?;
        let program = self.link_through_perf(program, &request)?;

        if let Some(&(_, argument)) = SUBJECT_HOOKS.iter().find(|hook| hook.0 == tracepoint.name) {
            settings.features |= feature::SUBJECT_ARGUMENT;
            settings.last_argument = argument;
        }
        // Events that are not true tracepoints have no raw form.
        let has_miss_counter = counts_misses
            && match self.hook("tl_count_misses", &tracepoint.name, &settings) {
                Err(error) if !error.concerns_one_event() => return Err(error),
                hooked => hooked.is_ok(),
            };
        let program = self.kernel.counts_skips.then_some(program);
        self.skip_sources.extend(SkipSource::of_tracepoint(number, program, has_miss_counter));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tripline_stream::model::catalog::{EventKind, Tracepoint, Type};
    use zerocopy::FromZeros;

    use super::*;

    fn layout(name: &str, fields: &[(&str, Place)], fixed_len: u16) -> Result<(u32, u16), String> {
        let (system, short) = name.split_once(':').unwrap();
        let tracepoint =
            Tracepoint { system: system.into(), name: short.into(), format: String::new() };
        let field =
            |&(name, place): &(&str, Place)| Field { name: name.into(), place, ty: Type::Text };
        let (kind, fields) =
            (EventKind::Tracepoint(tracepoint), fields.iter().map(field).collect());
        let mut layout = settings::EntryLayout::new_zeroed();
        describe(&EventType { name: name.into(), kind, fields }, fixed_len, &mut layout)
            .map(|()| (layout.subject, layout.dynamic[0].offset))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn an_entry_is_described_whole_or_refused() {
        let next = |offset, size| [("next_pid", Place::Fixed { offset, size })];
        assert_eq!(layout("sched:sched_switch", &next(200, 4), 204), Ok((208, 0)));
        assert!(layout("sched:sched_switch", &next(8, 8), 16).unwrap_err().contains("next_pid"));
        assert!(layout("a:b", &[], 9000).unwrap_err().contains("8192 bytes"));

        let strings = Vec::from_iter((0..9).map(|at| ("s", Place::DataLoc { offset: 4 * at })));
        assert_eq!(layout("nfs:b", &strings, 36), Ok((0, 40)));
        assert!(layout("user_events:b", &strings, 36).unwrap_err().contains("more than 8"));
    }
}
