//! The objects that probes choose for watches. Choosing asks the agent to arm a watch, which takes
//! time; letting go silences it at once.

use tripline_common::watchpoint::Held;

use crate::asm::atomic_add;
use crate::maps::HELD;
use crate::memory::{get, member, set};

/// This watch's, if probes arm it.
#[inline(always)]
fn own() -> Option<*mut Held> {
    HELD.get_ptr_mut(u32::from(setting!(watchpoint.heap)).checked_sub(1)?)
}

/// Whether a variable that was armed for this object is still to be watched.
#[inline(always)]
pub fn holds(serial: u64) -> bool {
    own().is_none_or(|held| get(member!(held, live)) == serial)
}

#[inline(always)]
pub fn let_go_of_process(pid: u32) {
    if let Some(held) = own().filter(|&held| get(member!(held, pid)) == pid.into()) {
        set(member!(held, live), 0);
    }
}

/// Does nothing while the watch has another object.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn choose_object(watchpoint: u32, object: u64, pid: u32, ts: u64) -> u32 {
    let Some(held) = HELD.get_ptr_mut(watchpoint).filter(|_| object != 0) else { return 0 };
    atomic_add(member!(held, claims), 1);
    if get(member!(held, claims)) == 1 && get(member!(held, live)) == 0 {
        set(member!(held, object), object);
        set(member!(held, pid), pid.into());
        atomic_add(member!(held, serial), 1);
        set(member!(held, live), get(member!(held, serial)));
        if get(member!(held, unseen_since)) == 0 {
            set(member!(held, unseen_since), ts);
        }
    }
    atomic_add(member!(held, claims), -1);
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn let_go_of_object(watchpoint: u32, object: u64, pid: u32) -> u32 {
    if let Some(held) = HELD.get_ptr_mut(watchpoint)
        && (get(member!(held, object)), get(member!(held, pid))) == (object, pid.into())
    {
        set(member!(held, live), 0);
    }
    0
}
