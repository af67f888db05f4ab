//! Arms a watchpoint on each object that its probe chooses.

use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;

use tripline_common::probe::Probe;
use tripline_common::watchpoint::{HeapObject, MAX_HEAP_WATCHPOINTS};

use super::variables::Variables;
use crate::capture::sampler::Sampler;
use crate::capture::{Capture, Error};
use crate::host::process::memory::ProcessMemory;
use crate::host::process::threads::Lineage;
use crate::perf;
use crate::perf::{Event, Request, abi};
use crate::plan::event::{Origin, PlannedEvent};
use crate::plan::resolve::route::Route;
use crate::plan::resolve::watchpoint::{ArmingProbe, PlannedWatchpoint, WatchedAddress};
use crate::sys::mapping::SharedMemory;

/// The name and triggers of each watchpoint that probes arm, in the order of their [`HeapObject`].
pub fn triggers(
    planned: &[PlannedEvent],
) -> impl Iterator<Item = (&str, &ArmingProbe, Option<&ArmingProbe>)> {
    planned.iter().filter_map(|event| match &event.origin {
        Origin::Watchpoint(PlannedWatchpoint {
            address: WatchedAddress::Heap { arm, disarm, .. },
            ..
        }) => Some((&*event.ty.name, arm, disarm.as_ref())),
        _ => None,
    })
}

/// Tells a probe which watchpoints it arms and disarms.
pub fn assign_roles(planned: &[PlannedEvent], probe: &str, settings: &mut Probe) {
    let role = |trigger: Option<&ArmingProbe>| {
        trigger.filter(|trigger| trigger.event == probe).map_or(0, |trigger| trigger.field + 1)
    };
    for (index, (_, arm, disarm)) in triggers(planned).take(MAX_HEAP_WATCHPOINTS).enumerate() {
        (settings.arms[index], settings.disarms[index]) = (role(Some(arm)), role(disarm));
    }
}

pub struct HeapWatchpoint {
    table: SharedMemory,
    index: usize,
    request: Request,
    route: Route,
    variables: Variables,
    /// The object that it last tried to arm for, or zero.
    serial: u64,
    is_armed: bool,
    blind_since: Option<u64>,
    has_warned: bool,
    /// The first event on any task makes the kernel patch its scheduler, which takes milliseconds.
    _warm: Event,
}

impl HeapWatchpoint {
    pub fn new(
        capture: &Capture,
        index: usize,
        watchpoint: &PlannedWatchpoint,
        route: &Route,
    ) -> Result<Self, Error> {
        Ok(Self {
            table: capture
                .object
                .mmap::<HeapObject>("HEAP_OBJECTS", MAX_HEAP_WATCHPOINTS as u32)?,
            index,
            request: watchpoint.request.clone(),
            route: route.clone(),
            variables: capture.variables()?,
            serial: 0,
            is_armed: false,
            blind_since: None,
            has_warned: false,
            _warm: perf::open(&Request::software(
                &watchpoint.request.event,
                abi::PERF_COUNT_SW_DUMMY,
            ))?,
        })
    }

    /// Catches up with the probes. Returns the start of a blind interval that ends now.
    pub fn tend(&mut self, sampler: &mut Sampler, is_last: bool) -> Option<u64> {
        let word = |offset| self.table.word(self.index * size_of::<HeapObject>() + offset);
        let live = word(offset_of!(HeapObject, live)).load(SeqCst);
        let object = word(offset_of!(HeapObject, object)).load(SeqCst);
        let pid = word(offset_of!(HeapObject, pid)).load(SeqCst) as u32;
        let chosen = word(offset_of!(HeapObject, unseen_since)).swap(0, SeqCst);
        let is_current = live == word(offset_of!(HeapObject, live)).load(SeqCst);
        self.blind_since = self.blind_since.or((chosen != 0).then_some(chosen));
        if live != self.serial && is_current && !is_last {
            sampler.close();
            self.serial = live;
            self.is_armed = live != 0 && self.arm(sampler, pid, object);
        }
        let is_blind = !is_current || live != 0 && !self.is_armed;
        self.blind_since.take_if(|_| is_last || !is_blind)
    }

    fn arm(&mut self, sampler: &mut Sampler, pid: u32, object: u64) -> bool {
        let armed = ProcessMemory::of(pid).map_err(Error::from).and_then(|memory| {
            let address = self.route.follow(object, |at, bytes| memory.read(at, bytes))?;
            self.variables.arm(sampler, &self.request, Lineage::alone(pid), address, self.serial)
        });
        if let Err(error) = &armed
            && ProcessMemory::of(pid).is_ok()
            && !std::mem::replace(&mut self.has_warned, true)
        {
            let cause = std::error::Error::source(error).unwrap_or(error);
            log::warn!("cannot arm {} for the object at {object:#x}: {cause}", self.request.event);
        }
        armed.is_ok()
    }
}
