//! The objects that probes choose for watchpoints. Choosing asks the agent to arm a watchpoint,
//! which takes time; releasing the object silences it at once.

use tripline_common::watchpoint::HeapObject;

use crate::map_ptr::{MapLookup, MapPtr, atomic_add, get, member, set};
use crate::maps::HEAP_OBJECTS;

/// The state of this watchpoint's object, if probes arm it.
#[inline(always)]
fn own() -> Option<MapPtr<HeapObject>> {
    HEAP_OBJECTS.at(u32::from(setting!(watchpoint.heap)).checked_sub(1)?)
}

/// Whether a variable that was armed for this object is still to be watched.
#[inline(always)]
pub fn holds(serial: u64) -> bool {
    own().is_none_or(|state| get(member!(state, live)) == serial)
}

#[inline(always)]
pub fn release_process(pid: u32) {
    if let Some(state) = own().filter(|&state| get(member!(state, pid)) == pid.into()) {
        set(member!(state, live), 0);
    }
}

/// Gives a watchpoint an object, unless it still has another.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn choose_object(watchpoint: u32, object: u64, pid: u32, ts: u64) -> u32 {
    let Some(state) = HEAP_OBJECTS.at(watchpoint).filter(|_| object != 0) else { return 0 };
    atomic_add(member!(state, claims), 1);
    if get(member!(state, claims)) == 1 && get(member!(state, live)) == 0 {
        set(member!(state, object), object);
        set(member!(state, pid), pid.into());
        atomic_add(member!(state, serial), 1);
        set(member!(state, live), get(member!(state, serial)));
        if get(member!(state, unseen_since)) == 0 {
            set(member!(state, unseen_since), ts);
        }
    }
    atomic_add(member!(state, claims), -1);
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn release_object(watchpoint: u32, object: u64, pid: u32) -> u32 {
    if let Some(state) = HEAP_OBJECTS.at(watchpoint)
        && (get(member!(state, object)), get(member!(state, pid))) == (object, pid.into())
    {
        set(member!(state, live), 0);
    }
    0
}
