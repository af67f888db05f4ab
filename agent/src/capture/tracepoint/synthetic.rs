//! Attaches the synthetic events, and the hooks that spans need.

use std::os::fd::OwnedFd;

use tripline_common::settings::{Settings, feature};
use tripline_common::span::cause;
use tripline_stream::model::synthetic::Synthetic;

use crate::capture::loader::object::MapSize;
use crate::capture::loader::span_layout;
use crate::capture::loss::SkipSource;
use crate::capture::{Capture, Error};
use crate::host::kernel::btf;
use crate::plan::event::{Origin, PlannedEvent};

/// How many bios and requests are remembered. The least recently used gives way to a new one.
const MAX_REQUESTERS: u32 = 32 << 10;

pub fn map_sizes(which: Synthetic) -> Vec<MapSize> {
    Vec::from_iter((!which.is_of_scheduler()).then(|| MapSize::new("REQUESTERS", MAX_REQUESTERS)))
}

/// The features that an event needs for its spans, and to tell an interrupt from a task.
pub fn features(event: &PlannedEvent, sees_interrupts: bool) -> u32 {
    let is_acted_on = event.ty.subject().is_some_and(|subject| subject.is_acted_on);
    let wanted = [
        (feature::ENDS_SPANS, event.span.ends_anywhere),
        (feature::NAMES_SUBJECT, event.span.names_subject),
        (feature::IN_INTERRUPTS, sees_interrupts && event.ty.can_be_in_interrupt()),
        (feature::ACTS_ON_SUBJECT, sees_interrupts && is_acted_on),
    ];
    wanted.iter().filter(|(_, is_wanted)| *is_wanted).map(|(bit, _)| bit).sum()
}

impl Capture {
    /// Attaches the hooks that spans need. This must come before any event is attached.
    pub(crate) fn prepare_spans(&mut self, planned: &[PlannedEvent]) -> Result<(), Error> {
        if planned.iter().any(|event| event.ty.can_be_in_interrupt())
            && let Err(error) =
                span_layout::add_preempt_count(&mut self.settings.span, self.kernel.types()?)
        {
            log::warn!("{error}, so a hit in an interrupt shows the task that was interrupted");
        }
        let is_recorded = self.settings.aggregation.unrecorded == 0;
        if is_recorded && planned.iter().any(|event| event.span.dies_with_thread) {
            let mut settings = self.settings.clone();
            for (tracepoint, features) in
                [("sched_process_exit", 0), ("sched_process_exec", feature::AT_EXEC)]
            {
                settings.features = features;
                self.hook("tl_departure", tracepoint, &settings)?;
            }
        }
        Ok(())
    }

    pub(crate) fn attach_synthetic(
        &mut self,
        event: &PlannedEvent,
        number: u16,
        which: Synthetic,
        planned: &[PlannedEvent],
    ) -> Result<(), Error> {
        let (mut settings, types) = (self.settings_for(number, event), self.kernel.types()?);
        match which.is_of_scheduler() {
            true => span_layout::add_scheduler(&mut settings.span, types)?,
            false => span_layout::add_block(&mut settings.span, types)?,
        }
        settings.event.traced = 1;
        const BIOS: [(&str, &str, u32); 2] =
            [("tl_block_bio", "block_getrq", 0), ("tl_block_bio", "block_bio_frontmerge", 0)];
        const ISSUE: (&str, &str, u32) = ("tl_block_issue", "block_rq_issue", 0);
        let programs: &[_] = match which {
            Synthetic::RunqueueEntry => &[
                ("tl_switch_out", "sched_switch", cause::PREEMPTION),
                ("tl_runnable", "sched_wakeup", cause::WAKEUP),
                ("tl_runnable", "sched_wakeup_new", cause::NEW),
            ],
            Synthetic::OffcpuEntry => &[("tl_switch_out", "sched_switch", 0)],
            Synthetic::RunqueueExit | Synthetic::OffcpuExit => {
                &[("tl_switch_in", "sched_switch", 0)]
            }
            Synthetic::ThreadKilled => &[("tl_killed", "sched_process_exit", 0)],
            Synthetic::RequestEntry => &[BIOS[0], BIOS[1], ISSUE],
            Synthetic::RequestExit => &[("tl_block_complete", "block_rq_complete", 0)],
        };
        let mut attached = Vec::new();
        for &program in programs {
            attached.push(self.attach_part(program, &mut settings, event)?);
        }
        let is_entry = |event: &PlannedEvent| {
            matches!(event.origin, Origin::Synthetic(Synthetic::RequestEntry))
        };
        if which == Synthetic::RequestExit && !planned.iter().any(is_entry) {
            settings.event.traced = 0;
            for program in [BIOS[0], BIOS[1], ISSUE] {
                attached.push(self.attach_part(program, &mut settings, event)?);
            }
        }
        let sources =
            attached.into_iter().map(|program| SkipSource::of_program(program, vec![number]));
        self.skip_sources.extend(sources);
        Ok(())
    }

    fn attach_part(
        &mut self,
        (program, tracepoint, variant): (&str, &str, u32),
        settings: &mut Settings,
        event: &PlannedEvent,
    ) -> Result<OwnedFd, Error> {
        let types = self.kernel.types()?;
        let parameters = types.tracepoint_parameters(tracepoint);
        let count = parameters.ok_or_else(|| btf::Error::Missing(tracepoint.into()))?.len() as u32;
        // In Linux 5.10, `block_getrq` has one more argument after the bio.
        settings.last_argument = if tracepoint == "block_getrq" { count.min(2) } else { count } - 1;
        settings.span.variant = variant;
        let is_typed = tracepoint.starts_with("sched_");
        let type_id = is_typed.then(|| types.tracepoint_type(tracepoint)).transpose()?;
        let program = self.object.instance(program, settings, event.filter.as_ref(), type_id)?;
        self.links.push(Self::link(&program, tracepoint, is_typed)?);
        Ok(program)
    }
}
