//! This CPU's number, clock and counters, and its way to wake the agent.

use aya_ebpf::bindings::BPF_RB_FORCE_WAKEUP;
use aya_ebpf::helpers::generated::{bpf_get_smp_processor_id, bpf_ktime_get_ns};
use tripline_common::shared::{CpuState, EventCounters};

use crate::map_ptr::{MapLookup, MapPtr, get, member, set};
use crate::maps::{COUNTERS, DOORBELL};

#[inline(always)]
pub fn this_cpu() -> u32 {
    // SAFETY: it has no preconditions, and programs do not migrate.
    unsafe { bpf_get_smp_processor_id() }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: it has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

/// An event's counters on a CPU. Meta records have none.
#[inline(always)]
pub fn counters(cpu: u32, event: u16) -> Option<MapPtr<EventCounters>> {
    let events = setting!(session.events);
    (u32::from(event) < events).then(|| COUNTERS.at(cpu * events + u32::from(event)))?
}

/// Tells the agent that there is something to collect.
#[inline(always)]
pub fn announce(cpu: MapPtr<CpuState>) {
    set(member!(cpu, news), 1);
    if get(member!(cpu, armed)) != 0 {
        set(member!(cpu, armed), 0);
        // It fails only if the doorbell is ringing already, or its lock is taken in an NMI. The
        // next writer then tries again.
        if DOORBELL.output::<u64>(0, BPF_RB_FORCE_WAKEUP.into()).is_err() {
            set(member!(cpu, armed), 1);
        }
    }
}
