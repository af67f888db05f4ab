//! A watchpoint as a capture arms it.

use anyhow::{Context, Result, bail, ensure};
use tripline_common::record::padded;
use tripline_common::watchpoint::MAX_LEN;
use tripline_stream::model::catalog::{EventKind, EventType, Field, Place, Type};

use super::locate::{self, term};
use super::slots::TooWide;
use crate::host::process::threads;
use crate::perf::Request;
use crate::plan::resolve::probe::{self, ResolvedProbe};
use crate::plan::resolve::route::{Route, ValueLayout};
use crate::plan::resolve::variable::Wanted;
use crate::spec::event::{
    Access, EventSpec, Location, Rate, Selection, Variable, WatchpointSpec, parse_number,
};
use crate::spec::scope::{Scope, Tasks};

const TERMS: [&str; 4] = ["type", "arm", "disarm", "offset"];

#[derive(Clone, Debug)]
pub struct PlannedWatchpoint {
    /// A request for all of the watched bytes, wherever they turn out to be.
    pub request: Request,
    pub address: WatchedAddress,
}

#[derive(Clone, Debug)]
pub enum WatchedAddress {
    /// An address as typed, which is the same in every process and takes one slot.
    Address(u64),
    Kernel(u64),
    /// Each process, with the address at which it has the variable.
    Processes(Vec<(u32, u64)>),
    /// The variable is in a launched command that has yet to reach its entry point.
    Pending,
    /// The variable is in an object that one probe points at, until another probe does.
    Heap {
        route: Route,
        arm: ArmingProbe,
        disarm: Option<ArmingProbe>,
    },
}

/// A probe that arms or disarms a watchpoint, with the field that points at the object.
#[derive(Clone, Debug)]
pub struct ArmingProbe {
    pub event: String,
    pub field: u8,
}

impl PlannedWatchpoint {
    /// Whether the CPU traps after the instruction, as x86 does for data.
    pub fn fires_after(&self) -> bool {
        cfg!(target_arch = "x86_64") && self.request.attr.bp_type != Access::Execute as u32
    }
}

/// Plans a watchpoint for a capture. A launched command's variables are found once it `has_started`.
pub fn plan(
    spec: &EventSpec,
    watchpoint: &WatchpointSpec,
    scope: &Scope,
    selections: &[Selection],
    has_started: bool,
) -> Result<(EventType, PlannedWatchpoint)> {
    let found = find(spec, watchpoint, scope, selections, has_started);
    let (address, value) = found.with_context(|| format!("cannot watch {}", spec.label()))?;
    let typed = if let WatchedAddress::Address(typed) = address { typed } else { 0 };
    let request = Request::breakpoint(spec.label(), typed, value.size, watchpoint.access);
    let request = request.modifiers(spec.modifiers).rate(Rate::Period(1));
    let fields = fields(&value, watchpoint.access);
    let ty = EventType { name: spec.label().into(), kind: EventKind::Breakpoint, fields };
    Ok((ty, PlannedWatchpoint { request, address }))
}

fn find(
    spec: &EventSpec,
    watchpoint: &WatchpointSpec,
    scope: &Scope,
    selections: &[Selection],
    has_started: bool,
) -> Result<(WatchedAddress, ValueLayout)> {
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
    Ok(match &watchpoint.location {
        Location::Variable(variable) if is_on_heap => {
            on_heap(scope, selections, spec, watchpoint, variable)?
        }
        Location::Address(_) if is_on_heap => {
            bail!("with arm=, watch a field of the probe, as in mem:retval->len")
        }
        &Location::Address(address) => {
            let has_scope = !locate::lacks_scope(watchpoint, scope);
            ensure!(has_scope, "a watch on a user address needs a scope: give a command, -p or -a");
            let value = locate::locate(spec, watchpoint, None)?.value;
            (WatchedAddress::Address(address), ValueLayout { ty: None, ..value })
        }
        _ if !locate::names_a_process_variable(watchpoint) => {
            let found = locate::locate(spec, watchpoint, None)?;
            (WatchedAddress::Kernel(found.address), found.value)
        }
        _ if matches!(scope.tasks, Tasks::Command(_)) && !has_started => {
            (WatchedAddress::Pending, Route::untyped(0, 8).value)
        }
        _ => in_processes(spec, watchpoint, &threads::processes_of(scope.ids()))?,
    })
}

fn in_processes(
    spec: &EventSpec,
    watchpoint: &WatchpointSpec,
    pids: &[u32],
) -> Result<(WatchedAddress, ValueLayout)> {
    let (label, mut places) = (spec.label(), Vec::new());
    let found = locate::locate_in_each(spec, watchpoint, pids)?;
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
    Ok((WatchedAddress::Processes(places), value))
}

/// Plans a watchpoint that probes arm, such as `mem:retval->len:w/arm=made,disarm=freed.arg0/`.
fn on_heap(
    scope: &Scope,
    selections: &[Selection],
    spec: &EventSpec,
    watchpoint: &WatchpointSpec,
    variable: &Variable,
) -> Result<(WatchedAddress, ValueLayout)> {
    ensure!(watchpoint.access != Access::Execute, "a probe can arm only a watch on data");
    let (arm, probe) = arming_probe(
        scope,
        selections,
        term(spec, "arm").unwrap_or_default(),
        Some(&variable.name),
    )?;
    let disarm = term(spec, "disarm").map(|name| match name.rsplit_once('.') {
        Some((name, field)) => arming_probe(scope, selections, name, Some(field)),
        None => arming_probe(scope, selections, name, None),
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
    let value = locate::resized(route.value.clone(), watchpoint)?;
    ensure!(value.size <= MAX_LEN as u64, TooWide { size: value.size });
    Ok((WatchedAddress::Heap { route, arm, disarm }, value))
}

/// Finds the probe of this name, and its `field` or else its first.
fn arming_probe(
    scope: &Scope,
    selections: &[Selection],
    name: &str,
    field: Option<&str>,
) -> Result<(ArmingProbe, ResolvedProbe)> {
    let mut specs = selections.iter().flat_map(|selection| &selection.events);
    let named = specs.find(|spec| spec.label() == name);
    let probe = named.map(|spec| probe::resolve(spec, Some(scope)));
    let probe =
        probe.transpose()?.flatten().filter(|it| it.is_in_user_space()).with_context(|| {
            format!(
                "no uprobe, uretprobe or usdt event is named {name}: give one the term name={name}"
            )
        })?;
    let fields = probe.field_names();
    let position = fields.iter().position(|known| field.is_none_or(|field| known == field));
    let position = position.with_context(|| {
        format!("{name} has no field {}; it has: {}", field.unwrap_or_default(), fields.join(", "))
    })?;
    Ok((ArmingProbe { event: name.into(), field: position as u8 }, probe))
}

/// Lays out a hit's fields.
///
/// The value that memory holds at the trap comes first in the payload, since the other one may be
/// unknown: x86 traps after an access, and arm64 before.
fn fields(value: &ValueLayout, access: Access) -> Vec<Field> {
    let size = value.size.min(MAX_LEN as u64) as u16;
    // Untyped bytes are shown as words of the largest size, up to 8, that divides their length.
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
