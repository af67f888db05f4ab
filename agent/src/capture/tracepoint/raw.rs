//! Attaches the tracepoints that fire in interrupts through their raw form.
//!
//! The kernel skips a perf-attached program that fires inside another, and hides that hit from
//! other perf users too. It runs a raw program regardless, but hands it arguments, not fields.

use tripline_common::record::COMM_LEN;
use tripline_common::settings::{
    FieldMapping, MAX_FIELD_MAPPINGS, MAX_TASK_FIELD_MAPPINGS, Settings, field_mapping,
};
use tripline_stream::model::catalog::{EventType, Field, Place, TRACEPOINT_PREFIX, Type};
use zerocopy::FromZeros;

use crate::capture::loss::SkipSource;
use crate::capture::{Capture, Error, tracepoint};
use crate::host::kernel::btf::{KernelTypes, TracepointParameter};
use crate::plan::event::PlannedEvent;

/// How many of a tracepoint's arguments the programs can read.
const MAX_ARGUMENTS: usize = 3;

/// Where a field comes from.
#[derive(Clone, Copy)]
enum FieldSource {
    Argument(u8),
    /// A member of the structure that an argument points at, under any of these names.
    Member(u8, &'static [&'static str]),
    /// A member that points at a string.
    StringAt(u8, &'static str),
    Jiffies,
    One,
}

/// These all fire with preemption off, which a raw program needs from Linux 7.0 on. A field that
/// is not known here sends its tracepoint through a perf event instead.
fn source(system: &str, name: &str, field: &str) -> Option<FieldSource> {
    use FieldSource::{Argument, Jiffies, Member, One, StringAt};
    let is_edge = name.ends_with("_entry") || name.ends_with("_exit");
    let (object, action) = name.split_once('_')?;
    let is_timer_action = ["start", "cancel", "expire_entry", "expire_exit"].contains(&action);
    let is_about_task =
        ["waking", "wakeup", "wakeup_new", "migrate_task", "stat_runtime"].contains(&action);
    Some(match (system, object, field) {
        ("irq_vectors", _, "vector") | ("ipi", _, "reason") if is_edge => Argument(0),
        ("irq", _, "vec" | "irq" | "tasklet") => Argument(0),
        ("irq", "irq", "name") => StringAt(1, "name"),
        ("irq", "irq", "ret") => Argument(2),
        ("irq", "tasklet", "func") => Argument(1),
        ("timer", "hrtimer", "next_event") | ("timer", "timer", "is_idle") => Argument(0),
        ("timer", "hrtimer", "deferred") | ("timer", "timer", "cpu") => Argument(1),
        ("timer", "hrtimer" | "timer", _) if is_timer_action => match (object, field) {
            (_, "hrtimer" | "timer") => Argument(0),
            (_, "function") => Member(0, &["function"]),
            (_, "expires") => Member(0, &["node.expires", "expires"]),
            ("hrtimer", "softexpires") => Member(0, &["_softexpires"]),
            ("hrtimer", "mode" | "now") | ("timer", "baseclk" | "bucket_expiry") => Argument(1),
            ("hrtimer", "was_armed") => Argument(2),
            ("timer", "now") => Jiffies,
            ("timer", "flags") => Member(0, &["flags"]),
            _ => return None,
        },
        ("sched", _, "cpu") if action == "wake_idle_without_ipi" => Argument(0),
        ("sched", _, _) if is_about_task => match field {
            "comm" => Member(0, &["comm"]),
            "pid" => Member(0, &["pid"]),
            "prio" => Member(0, &["prio"]),
            "target_cpu" | "orig_cpu" => Member(0, &["thread_info.cpu", "cpu"]),
            "dest_cpu" | "runtime" => Argument(1),
            "vruntime" => Argument(2),
            "success" => One,
            _ => return None,
        },
        _ => return None,
    })
}

/// Checks a source against this kernel's types.
fn field_mapping(
    field: &Field,
    source: FieldSource,
    parameters: &[TracepointParameter],
) -> Option<FieldMapping> {
    let (offset, size, is_string) = match field.place {
        Place::Fixed { offset, size } => (offset, size, false),
        Place::DataLoc { offset } if field.ty == Type::Text => (offset, 4, true),
        _ => return None,
    };
    let parameter = |position: u8| parameters.iter().take(MAX_ARGUMENTS).nth(position.into());
    // A field that is wider than its member would take in the next one.
    let member = |position, paths: &[&str]| match parameter(position)? {
        TracepointParameter::Structure(body) => {
            paths.iter().find_map(|path| body.offset_if_as_long(path, size.into()))
        }
        _ => None,
    };
    let (kind, argument, member) = match source {
        FieldSource::Member(at, paths) if is_string => {
            (field_mapping::STRING, at, member(at, paths)?)
        }
        FieldSource::StringAt(at, path) if is_string => {
            (field_mapping::STRING_POINTER, at, member(at, &[path])?)
        }
        FieldSource::Member(at, paths) => (field_mapping::MEMBER, at, member(at, paths)?),
        _ if is_string || ![1, 4, 8].contains(&size) => return None,
        FieldSource::Argument(at) => match (parameter(at)?, &field.ty) {
            (TracepointParameter::Value, _) | (_, Type::Pointer) => {
                (field_mapping::ARGUMENT, at, 0)
            }
            (TracepointParameter::Pointer, _) => (field_mapping::MEMBER, at, 0),
            (TracepointParameter::Structure(_), _) => return None,
        },
        FieldSource::Jiffies => (field_mapping::JIFFIES, 0, 0),
        FieldSource::One => (field_mapping::ONE, 0, 0),
        FieldSource::StringAt(..) => return None,
    };
    // The programs keep the entry's fixed length in a byte too.
    u8::try_from(usize::from(offset) + usize::from(size) + TRACEPOINT_PREFIX).ok()?;
    let (field, size) = (offset.try_into().ok()?, size.try_into().ok()?);
    Some(FieldMapping { offset: member, kind, argument, field, size })
}

pub fn of(event: &EventType, types: &KernelTypes) -> Option<[FieldMapping; MAX_FIELD_MAPPINGS]> {
    let tracepoint = event.kind.tracepoint()?;
    let source = |field: &Field| source(&tracepoint.system, &tracepoint.name, &field.name);
    let sources: Vec<_> = event.fields.iter().map(source).collect::<Option<_>>()?;
    // A second string might start past the offsets that the programs can reach.
    let strings = event.fields.iter().filter(|field| matches!(field.place, Place::DataLoc { .. }));
    if !(1..=MAX_FIELD_MAPPINGS).contains(&sources.len()) || strings.count() > 1 {
        return None;
    }
    let parameters = types.tracepoint_parameters(&tracepoint.name)?;
    let mut field_mappings = [FieldMapping::new_zeroed(); MAX_FIELD_MAPPINGS];
    for ((to, field), source) in field_mappings.iter_mut().zip(&event.fields).zip(sources) {
        *to = field_mapping(field, source, &parameters)?;
    }
    Some(field_mappings)
}

/// Whether all that the field mappings read of their task is the name and 32-bit members.
fn loads_directly(Settings { field_mappings, kernel, .. }: &Settings) -> bool {
    let is_plain = |mapping: &FieldMapping| match (
        mapping.kind,
        mapping.argument,
        usize::from(mapping.size),
    ) {
        (field_mapping::MEMBER, 0, COMM_LEN) | (field_mapping::STRING, 0, _) => {
            mapping.offset == kernel.task_comm
        }
        (field_mapping::MEMBER, 0, 4)
        | (field_mapping::ARGUMENT | field_mapping::ONE | field_mapping::END, ..) => true,
        _ => false,
    };
    kernel.direct_loads != 0
        && field_mappings[MAX_TASK_FIELD_MAPPINGS].kind == field_mapping::END
        && field_mappings.iter().all(is_plain)
}

impl Capture {
    /// Attaches the event if all its fields can be mapped on this kernel, and says whether it did.
    pub(crate) fn attach_raw(
        &mut self,
        event: &PlannedEvent,
        number: u16,
        fixed_len: u16,
    ) -> Result<bool, Error> {
        let Some(tracepoint) = event.ty.kind.tracepoint() else { return Ok(false) };
        let Some(field_mappings) = of(&event.ty, self.kernel.types()?) else { return Ok(false) };
        let mut settings = self.settings_for(number, event);
        tracepoint::describe(&event.ty, fixed_len, &mut settings.tracepoint)?;
        settings.field_mappings = field_mappings;
        settings.last_argument =
            field_mappings.iter().fold(0, |last, mapping| last.max(mapping.argument.into()));
        let (name, type_id) = match settings.tracepoint.subject != 0 && loads_directly(&settings) {
            true => (
                "tl_raw_task_fields",
                Some(self.kernel.types()?.tracepoint_type(&tracepoint.name)?),
            ),
            false => ("tl_raw_fields", None),
        };
        let program = self.object.instance(name, &settings, event.filter.as_ref(), type_id)?;
        self.links.push(Self::link(&program, &tracepoint.name, type_id.is_some())?);
        self.skip_sources.push(SkipSource::of_program(program, vec![number]));
        log::debug!("{} is attached as a raw tracepoint", event.ty.name);
        Ok(true)
    }
}
