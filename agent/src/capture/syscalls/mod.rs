//! Attaches any number of system-call events through `sys_enter` and `sys_exit`.

pub mod compat;
pub mod dcache;

use std::os::fd::OwnedFd;

use tripline_common::lookup::form;
use tripline_common::record::meta;
use tripline_common::settings::{self, MAX_SYSCALLS, Settings, feature};
use tripline_stream::decode::format;
use tripline_stream::filter::compiled::Filter;
use tripline_stream::model::catalog::EventKind;
use zerocopy::FromZeros;

use super::loss::SkipSource;
use super::{Capture, Error, stack_features};
use crate::host::kernel::tracefs::Tracefs;
use crate::perf::Request;
use crate::plan::event::PlannedEvent;
use crate::plan::resolve::tracepoint::Syscall;

/// One program instance. It has one event for each call, so a call that is traced under two names
/// needs two.
struct SyscallProgram<'a> {
    is_exit: bool,
    settings: Box<Settings>,
    filters: Filter,
    /// The filters that it has, and where each starts.
    placed: Vec<(&'a Filter, u16)>,
    events: Vec<u16>,
}

impl<'a> SyscallProgram<'a> {
    fn place(&mut self, filter: &'a Filter) -> Result<u16, Error> {
        if let Some(&(_, start)) = self.placed.iter().find(|(placed, _)| *placed == filter) {
            return Ok(start);
        }
        let start = self.filters.append(filter).ok_or(Error::TooManyFilters)? + 1;
        self.placed.push((filter, start));
        Ok(start)
    }
}

fn entry(number: u16, call: &Syscall) -> settings::EventSettings {
    let mut entry = settings::EventSettings::new_zeroed();
    (entry.number, entry.traced, entry.arguments) = (number, 1, call.arguments);
    entry.starts_tasks = call.starts_tasks.into();
    entry.strings = call.strings.iter().fold(0, |mask, position| mask | 1 << position);
    entry.files.iter_mut().zip(&call.files).for_each(|(to, file)| *to = *file);
    entry.proof = call.proof;
    entry
}

/// The programs load a call's number from the start of the entry, and its result from the next
/// word.
fn perf_request(tracepoint: &str) -> Result<Request, Error> {
    let (tracefs, event) = (Tracefs::find()?, format!("raw_syscalls:{tracepoint}"));
    let id = tracefs.id("raw_syscalls", tracepoint)?;
    let text = tracefs.format("raw_syscalls", tracepoint)?.unwrap_or_default();
    let fields = format::parse(&text).map(|format| format.fields).unwrap_or_default();
    if !fields.iter().map(|field| field.offset).eq([8, 16]) {
        return Err(Error::Layout {
            event,
            cause: "its fields are not at offsets 8 and 16".into(),
        });
    }
    Ok(Request::tracepoint(&event, id))
}

impl Capture {
    pub(super) fn attach_syscalls(
        &mut self,
        events: &[(u16, &PlannedEvent, &Syscall)],
    ) -> Result<(), Error> {
        let mut instances: Vec<SyscallProgram> = Vec::new();
        let mut rereader = self.settings.clone();
        rereader.features = 0;
        let looks_up = self.settings.features & feature::FILE_LOOKUPS;
        let mut hidden = rereader.clone();
        for &(number, event, call) in events {
            let is_exit = matches!(event.ty.kind, EventKind::SyscallExit(_));
            let slot = call.number as usize % MAX_SYSCALLS;
            let stacks = stack_features(event);
            let has_room = |instance: &SyscallProgram| {
                instance.is_exit == is_exit
                    && instance.settings.features & (feature::STACK | feature::STACK_COPY) == stacks
                    && instance.settings.syscalls[slot].traced == 0
            };
            let index = instances.iter().position(has_room).unwrap_or_else(|| {
                let (mut settings, filters) = (self.settings.clone(), Filter::default());
                settings.features |= stacks;
                let (placed, events) = (Vec::new(), Vec::new());
                instances.push(SyscallProgram { is_exit, settings, filters, placed, events });
                instances.len() - 1
            });
            let instance = &mut instances[index];
            let mut entry = entry(number, call);
            entry.filter = event.filter.as_ref().map_or(Ok(0), |filter| instance.place(filter))?;
            entry.needs_file = call.needs_file.into();
            instance.settings.syscalls[slot] = entry;
            instance.events.push(number);
            if entry.strings != 0 {
                instance.settings.features |= feature::STRINGS;
            }
            if let Some(call) = &call.hidden_entry {
                entry = self::entry(meta::HIDDEN_ENTRY, call);
                hidden.features = feature::STRINGS | looks_up;
                hidden.syscalls[slot] = entry;
            }
            let has_lookup = entry.files.iter().any(|file| file.form() >= form::PATH);
            if entry.strings != 0 || looks_up != 0 && has_lookup {
                rereader.features = feature::STRINGS | looks_up;
                rereader.syscalls[slot] = entry;
            }
        }

        let raw = !events.is_empty() && !self.kernel.preempts_raw_programs();
        if rereader.features != 0 {
            self.attach_to_calls("reread", "sys_exit", raw, &rereader, None)?;
        }
        if hidden.features != 0 {
            self.attach_to_calls("enter", "sys_enter", raw, &hidden, None)?;
        }
        for SyscallProgram { is_exit, settings, filters, placed, events } in instances {
            let (name, tracepoint) =
                if is_exit { ("exit", "sys_exit") } else { ("enter", "sys_enter") };
            let filters = (!placed.is_empty()).then_some(&filters);
            let program = self.attach_to_calls(name, tracepoint, raw, &settings, filters)?;
            self.skip_sources.push(SkipSource::of_program(program, events));
        }
        Ok(())
    }

    fn attach_to_calls(
        &mut self,
        program: &str,
        tracepoint: &str,
        raw: bool,
        settings: &Settings,
        filters: Option<&Filter>,
    ) -> Result<OwnedFd, Error> {
        let settings = &mut Box::new(settings.clone());
        compat::route(settings);
        if raw {
            let type_id = self.kernel.types()?.tracepoint_type(tracepoint)?;
            let name = format!("tl_{program}_raw");
            let program = self.object.instance(&name, settings, filters, Some(type_id))?;
            self.links.push(Self::link(&program, tracepoint, true)?);
            return Ok(program);
        }
        let request = perf_request(tracepoint)?;
        let program =
            self.object.instance(&format!("tl_{program}_perf"), settings, filters, None)?;
        self.link_through_perf(program, &request)
    }
}
