//! Whether a task belongs to a systemd unit. Each start of a unit makes a new cgroup, so this goes
//! by name: the unit's cgroup has the unit's name, and only slices above it.

use aya_ebpf::helpers::generated::{bpf_get_current_task, bpf_probe_read_kernel_str};
use tripline_common::settings::{UNIT_NAME_WORDS, scope};

use crate::asm::opaque;
use crate::maps::CPUS;
use crate::memory::{get, load, member, peek, set};
use crate::task::{Current, cgroup_node};
use crate::writer::this_cpu;

const MAX_DEPTH: u32 = 32;
const NAME_LEN: usize = 8 * UNIT_NAME_WORDS;
const SLICE_SUFFIX: u64 = u64::from_le_bytes(*b".slice\0\0");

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
    let mut words = [0u64; UNIT_NAME_WORDS];
    // SAFETY: the length is that of `words`.
    let len =
        unsafe { bpf_probe_read_kernel_str(words.as_mut_ptr().cast(), NAME_LEN as u32, name as _) };
    let difference = (0..UNIT_NAME_WORDS).fold(0, |bits, at| bits | words[at] ^ setting!(unit[at]));
    if difference == 0 {
        return THE_UNIT;
    }
    // The length counts the NUL.
    let end: u64 = peek(name.wrapping_add(len as u64).wrapping_sub(7), 0);
    if len > 7 && end << 8 == SLICE_SUFFIX << 8 { SLICE } else { OTHER }
}
