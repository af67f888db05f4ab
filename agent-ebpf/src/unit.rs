//! Whether a task belongs to a systemd unit. Each start of a unit makes a new cgroup, so this goes
//! by name: the unit's cgroup has the unit's name, and only slices above it.

use aya_ebpf::helpers::generated::bpf_get_current_task;
use tripline_common::settings::{UNIT_NAME_LEN, scope};

use crate::asm::opaque;
use crate::maps::CPUS;
use crate::memory::{get, load, member, peek, set};
use crate::task::{Current, cgroup_node};
use crate::writer::this_cpu;

const MAX_DEPTH: u32 = 32;
const SLICE_SUFFIX: u64 = u64::from_be_bytes(*b".slice\0\0");

const OTHER: u32 = 0;
const SLICE: u32 = 1;
const THE_UNIT: u32 = 2;

/// Each CPU remembers its last answer.
#[inline(always)]
pub fn holds_current() -> bool {
    let Some(cpu) = CPUS.get_ptr_mut(this_cpu()) else { return false };
    let cgroups = load(Current::get().0, setting!(kernel.task_cgroups));
    let cgroup = load(cgroups, setting!(kernel.css_set_dfl_cgrp));
    let id: u64 = load(load(cgroup, setting!(kernel.cgroup_kn)), setting!(kernel.kernfs_id));
    let mut answer = get(member!(cpu, unit_answer));
    if answer >> 1 != id {
        // SAFETY: it has no preconditions.
        answer = id << 1 | u64::from(unit_holds(unsafe { bpf_get_current_task() }) & 1);
        set(member!(cpu, unit_answer), answer);
    }
    answer & 1 != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn unit_holds(task: u64) -> u32 {
    if setting!(session.scope) != scope::UNIT {
        return 0;
    }
    let (mut node, mut holds) = (cgroup_node(task), 0);
    for _ in 0..MAX_DEPTH {
        let parent = peek(node, setting!(kernel.kernfs_parent));
        if parent == 0 {
            return holds;
        }
        let kind = opaque(kind_of_cgroup(peek(node, setting!(kernel.kernfs_name))) as usize) as u32;
        (node, holds) = (parent, holds & kind | kind >> 1);
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn kind_of_cgroup(name: u64) -> u32 {
    if setting!(session.scope) != scope::UNIT {
        return OTHER;
    }
    // A copy of the name would not fit on the stack of a watch's program.
    let (mut word, mut end, mut difference) = (0u64, 0u64, 0);
    for at in (0..opaque(UNIT_NAME_LEN)).map(|at| at % UNIT_NAME_LEN) {
        word = if at % 8 == 0 { peek(name, at as u32) } else { word >> 8 };
        difference |= word as u8 ^ setting!(unit[at]);
        if word as u8 == 0 {
            break;
        }
        end = end << 8 | word & 0xff;
    }
    match (difference, end << 16) {
        (0, _) => THE_UNIT,
        (_, SLICE_SUFFIX) => SLICE,
        _ => OTHER,
    }
}
