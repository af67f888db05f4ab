//! Whether a task is in the traced cgroup or systemd unit. A restart makes a new cgroup in place of
//! the old one, so this goes by names.

use aya_ebpf::helpers::generated::bpf_get_current_task;
use tripline_common::settings::{CGROUP_NAME_LEN, CGROUP_PATH_LEN, scope};

use crate::asm::opaque;
use crate::cpu::this_cpu;
use crate::map_ptr::{MapLookup, get, member, set};
use crate::maps::CPUS;
use crate::memory::{load, peek};
use crate::task::{TaskPtr, cgroup_node};

/// How far a unit's cgroups can be from the root, and a cgroup's descendants from it.
const MAX_UNIT_DEPTH: u32 = 32;
const MAX_DEPTH: u32 = 256;
const SLICE_SUFFIX: u64 = u64::from_be_bytes(*b".slice\0\0");

/// The bits of [`compare_name`]'s answer.
const IS_SLICE: u32 = 1;
const IS_EQUAL: u32 = 2;
const NEXT_SHIFT: u32 = 2;

#[inline(always)]
fn is_scoped_by_names() -> bool {
    matches!(setting!(session.scope), scope::CGROUP | scope::UNIT)
}

/// Each CPU remembers its last answer, which holds since a v2 cgroup cannot be renamed or moved.
#[inline(always)]
pub fn holds_current() -> bool {
    let Some(cpu) = CPUS.at(this_cpu()) else { return false };
    let cgroups = load(TaskPtr::current().0, setting!(kernel.task_cgroups));
    let cgroup = load(cgroups, setting!(kernel.css_set_dfl_cgrp));
    let id: u64 = load(load(cgroup, setting!(kernel.cgroup_kn)), setting!(kernel.kernfs_id));
    let mut answer = get(member!(cpu, cgroup_answer));
    if answer >> 1 != id {
        // SAFETY: it has no preconditions.
        answer = id << 1 | u64::from(cgroup_holds(unsafe { bpf_get_current_task() }) & 1);
        set(member!(cpu, cgroup_answer), answer);
    }
    answer & 1 != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn cgroup_holds(task: u64) -> u32 {
    match setting!(session.scope) {
        scope::UNIT => is_in_unit(cgroup_node(task)),
        scope::CGROUP => is_under_path(cgroup_node(task)),
        _ => 0,
    }
}

#[inline(always)]
fn parent(node: u64) -> u64 {
    peek(node, setting!(kernel.kernfs_parent))
}

#[inline(always)]
fn compare(node: u64, start: u32) -> u32 {
    opaque(compare_name(peek(node, setting!(kernel.kernfs_name)), start) as usize) as u32
}

/// A unit's cgroup has the unit's name, and only slices above it.
#[inline(always)]
fn is_in_unit(mut node: u64) -> u32 {
    let mut holds = 0;
    for _ in 0..MAX_UNIT_DEPTH {
        let parent = parent(node);
        if parent == 0 {
            return holds;
        }
        let answer = compare(node, 0);
        (node, holds) = (parent, holds & answer | (answer & IS_EQUAL) >> 1);
    }
    0
}

/// Finds the ancestor that is as far below the mount's root as the traced cgroup, and compares the
/// names from there up.
#[inline(always)]
fn is_under_path(mut node: u64) -> u32 {
    let mut root = node;
    for _ in 0..setting!(session.cgroup_depth) {
        root = parent(root);
    }
    for _ in 0..MAX_DEPTH {
        if root == 0 {
            break;
        }
        if peek::<u64>(root, setting!(kernel.kernfs_id)) == setting!(session.cgroup_root) {
            let mut start = 0;
            for _ in 0..setting!(session.cgroup_depth) {
                let answer = compare(node, start);
                if answer & IS_EQUAL == 0 {
                    return 0;
                }
                (node, start) = (parent(node), answer >> NEXT_SHIFT);
            }
            return 1;
        }
        (node, root) = (parent(node), parent(root));
    }
    0
}

/// Compares a cgroup's name with the one at `start` in the settings. If they are equal, the answer
/// also says where the next one starts.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn compare_name(name: u64, start: u32) -> u32 {
    if !is_scoped_by_names() {
        return 0;
    }
    // A copy of the name would not fit on the stack of a watchpoint's program.
    let (mut word, mut end, mut difference, mut next) = (0u64, 0u64, 0, start as usize);
    for at in 0..opaque(CGROUP_NAME_LEN) {
        word = if at % 8 == 0 { peek(name, at as u32) } else { word >> 8 };
        difference |= word as u8 ^ setting!(cgroup_names[opaque(next) % CGROUP_PATH_LEN]);
        next += 1;
        if word as u8 == 0 {
            break;
        }
        end = end << 8 | word & 0xff;
    }
    match (difference, end << 16) {
        (0, _) => IS_EQUAL | (next as u32) << NEXT_SHIFT,
        (_, SLICE_SUFFIX) => IS_SLICE,
        _ => 0,
    }
}
