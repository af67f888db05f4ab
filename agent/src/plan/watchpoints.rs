//! Plans watches.

use anyhow::{Context, Result, bail, ensure};
use tripline_common::record::padded;
use tripline_common::watchpoint::MAX_LEN;
use tripline_stream::model::catalog::{EventKind, EventType, Field, Place, Type};

use super::event::Origin;
use super::request::Request;
use super::resolve::probe::Probe;
use super::resolve::variable::Wanted;
use super::resolve::watchpoint::term;
use super::resolve::{probe, watchpoint};
use super::sources;
use super::sources::{Trigger, Whereabouts};
use super::variable::{Route, TooWide, Value};
use crate::host::threads;
use crate::perf;
use crate::spec::event::{Access, EventSpec, Location, Rate, Variable, Watchpoint, parse_number};
use crate::spec::scope::Tasks;

const TERMS: [&str; 4] = ["type", "arm", "disarm", "offset"];

/// A launched command's variables are found only once it `has_started`.
pub fn plan(
    request: &Request,
    spec: &EventSpec,
    watchpoint: &Watchpoint,
    has_started: bool,
) -> Result<(EventType, Origin)> {
    let is_on_heap = term(spec, "arm").is_some();
    for term in &spec.terms {
        let key = term.key.as_str();
        ensure!(
            TERMS.contains(&key),
            "it has no term {key}; it has name, call-graph, {}",
            TERMS.join(", ")
        );
        ensure!(term.value.is_some(), "its term {key} needs a value");
        ensure!(is_on_heap || key == "type", "its term {key} goes with arm=PROBE");
    }
    let scope = &request.scope;
    let (whereabouts, value) = match &watchpoint.location {
        Location::Variable(variable) if is_on_heap => on_heap(request, spec, watchpoint, variable)?,
        Location::Address(_) if is_on_heap => {
            bail!("with arm=, watch a field of the probe, as in mem:retval->len")
        }
        &Location::Address(address) => {
            let has_scope = address >> 63 == 1 || !scope.is_default;
            ensure!(has_scope, "a watch on a user address needs a scope: give a command, -p or -a");
            let value = watchpoint::locate(spec, watchpoint, None)?.value;
            (Whereabouts::Address(address), Value { ty: None, ..value })
        }
        _ if !watchpoint::names_a_process_variable(watchpoint) => {
            let found = watchpoint::locate(spec, watchpoint, None)?;
            (Whereabouts::Kernel(found.address), found.value)
        }
        _ if matches!(scope.tasks, Tasks::Command(_)) && !has_started => {
            (Whereabouts::Pending, Route::untyped(0, 8).value)
        }
        _ => in_processes(spec, watchpoint, &threads::processes_of(scope.ids()))?,
    };
    let address = if let Whereabouts::Address(address) = whereabouts { address } else { 0 };
    let request = perf::Request::breakpoint(spec.label(), address, value.size, watchpoint.access);
    let request = request.modifiers(spec.modifiers).rate(Rate::Period(1));
    let fields = fields(&value, watchpoint.access);
    let ty = EventType { name: spec.label().into(), kind: EventKind::Breakpoint, fields };
    Ok((ty, Origin::Watchpoint(sources::Watchpoint { request, whereabouts })))
}

fn in_processes(
    spec: &EventSpec,
    watchpoint: &Watchpoint,
    pids: &[u32],
) -> Result<(Whereabouts, Value)> {
    let (label, mut places) = (spec.label(), Vec::new());
    let found = watchpoint::locate_in_each(spec, watchpoint, pids)?;
    let (first, value) = (found[0].0, found[0].1.value.clone());
    for (pid, at) in found {
        log::debug!("process {pid} has {label} at {:#x}", at.address);
        if at.value == value {
            places.push((pid, at.address));
        } else {
            log::warn!(
                "{label} is not watched in process {pid}: it has another type than in {first}"
            );
        }
    }
    Ok((Whereabouts::Processes(places), value))
}

/// `mem:retval->len:w/arm=made,disarm=freed.arg0/`
fn on_heap(
    request: &Request,
    spec: &EventSpec,
    watchpoint: &Watchpoint,
    variable: &Variable,
) -> Result<(Whereabouts, Value)> {
    ensure!(watchpoint.access != Access::Execute, "a probe can arm only a watch on data");
    let (arm, probe) =
        trigger(request, term(spec, "arm").unwrap_or_default(), Some(&variable.name))?;
    let disarm = term(spec, "disarm").map(|name| match name.rsplit_once('.') {
        Some((name, field)) => trigger(request, name, Some(field)),
        None => trigger(request, name, None),
    });
    let disarm = disarm.transpose()?.map(|(trigger, _)| trigger);
    let wanted = Wanted { variable, cast: term(spec, "type"), is_code: false };
    let mut route = match watchpoint.len {
        Some(len) if variable.path.is_empty() && wanted.cast.is_none() => Route::untyped(0, len),
        _ => probe.route(arm.field.into(), &wanted)?,
    };
    let offset =
        term(spec, "offset").map_or(Some(0), parse_number).context("offset= takes a number")?;
    route.offset = route.offset.wrapping_add(offset);
    let value = watchpoint::resized(route.value.clone(), watchpoint)?;
    ensure!(value.size <= MAX_LEN as u64, TooWide { size: value.size });
    Ok((Whereabouts::Heap { route, arm, disarm }, value))
}

/// With no `field`, the probe's first.
fn trigger(request: &Request, name: &str, field: Option<&str>) -> Result<(Trigger, Probe)> {
    let mut specs = request.selections.iter().flat_map(|it| &it.events);
    let named = specs.find(|it| it.label() == name);
    let probe = named.map(|it| probe::resolve(it, Some(&request.scope)));
    let probe =
        probe.transpose()?.flatten().filter(|it| it.is_in_user_space()).with_context(|| {
            format!(
                "no uprobe, uretprobe or usdt event is named {name}: give one the term name={name}"
            )
        })?;
    let fields = probe.field_names();
    let position = fields.iter().position(|it| field.is_none_or(|field| it == field));
    let position = position.with_context(|| {
        format!("{name} has no field {}; it has: {}", field.unwrap_or_default(), fields.join(", "))
    })?;
    Ok((Trigger { event: name.into(), field: position as u8 }, probe))
}

/// The value that memory holds at the trap comes first in the payload, since the other one may be
/// unknown: x86 traps after an access, and arm64 before.
fn fields(value: &Value, access: Access) -> Vec<Field> {
    let size = value.size.min(MAX_LEN as u64) as u16;
    let ty = value.ty.clone().unwrap_or(match 1 << size.trailing_zeros().min(3) {
        word if word == size => Type::Int { signed: false },
        word => Type::Array { element_size: word as u8, signed: false },
    });
    let field = |name: &str, comes_first: bool| {
        let offset = 8 + if comes_first { 0 } else { padded(size.into()) as u16 };
        let place = match value.bits {
            Some((shift, width)) => Place::Bits { offset, shift, width },
            None => Place::Fixed { offset, size },
        };
        Field { name: name.into(), place, ty: ty.clone() }
    };
    let place = Place::Fixed { offset: 0, size: 8 };
    let mut fields = vec![Field { name: "addr".into(), place, ty: Type::Pointer }];
    if access != Access::Execute {
        let traps_after = cfg!(target_arch = "x86_64");
        fields.extend([field("old", !traps_after), field("new", traps_after)]);
    }
    fields
}
