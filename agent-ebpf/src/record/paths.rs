//! Sections that list the names met on a walk up a tree: a directory's, a file's or a cgroup's.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel_str;
use tripline_common::record::{section, state};

use super::draft::Draft;
use crate::map_ptr::{get, member, set};
use crate::memory::peek;
use crate::task::cgroup_node;

const MAX_STEPS: u32 = 256;
const NAME_MAX: u32 = 255;
pub const AT_FDCWD: i32 = -100;
/// The offset of the dentry in `struct path`, after the mount.
pub const PATH_DENTRY: u32 = 8;

/// A step returns this, or the state of the finished section.
pub const MORE: u32 = u32::MAX;

/// Adds a section that `step` fills, piece by piece, from the position in the buffer.
#[inline(always)]
pub fn walk(draft: Draft, kind: u16, index: u16, from: [u64; 2], step: impl Fn(u32) -> u32) {
    if draft.begin_section(kind, index).is_none() {
        return;
    }
    move_to(draft, from);
    let outcome = (0..MAX_STEPS).map(|_| step(draft.index)).find(|&outcome| outcome != MORE);
    draft.finish_section(outcome.map_or(state::CUT, |state| state as u16));
}

#[inline(always)]
pub fn position(draft: Draft) -> [u64; 2] {
    [get(member!(draft.buffer, walk[0])), get(member!(draft.buffer, walk[1]))]
}

#[inline(always)]
pub fn move_to(draft: Draft, position: [u64; 2]) {
    set(member!(draft.buffer, walk[0]), position[0]);
    set(member!(draft.buffer, walk[1]), position[1]);
}

#[inline(always)]
fn add_name(draft: Draft, name: u64) -> u32 {
    let Some(room) = draft.room() else { return state::CUT.into() };
    // SAFETY: there is room for more than a name.
    let copied = unsafe { bpf_probe_read_kernel_str(room.raw(), NAME_MAX + 1, name as _) };
    if copied <= 0 {
        return state::UNREADABLE.into();
    }
    draft.advance(copied as usize);
    MORE
}

/// The mount and the dentry of the `struct path` at `path`.
#[inline(always)]
pub fn place(path: u64) -> [u64; 2] {
    [peek::<u64>(path, 0).wrapping_sub(setting!(kernel.mount_mnt).into()), peek(path, PATH_DENTRY)]
}

/// Adds the names from a mount and a dentry up to the root of their mount namespace.
#[inline(always)]
pub fn add_path(draft: Draft, kind: u16, index: u16, place: [u64; 2]) {
    walk(draft, kind, index, place, |draft| path_step(draft));
}

/// Adds the names up to the root of a dentry's filesystem, which are the same under every mount.
#[inline(always)]
pub fn add_names_in_filesystem(draft: Draft, index: u16, dentry: u64) {
    walk(draft, section::IN_FILESYSTEM, index, [0, dentry], |draft| dentry_step(draft));
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn dentry_step(draft: u32) -> u32 {
    let Some(draft) = Draft::at(draft) else { return state::UNREADABLE.into() };
    climb(draft, position(draft), state::WHOLE)
}

/// Adds a dentry's name and moves to its parent. Without one, the section ends in `state`.
#[inline(always)]
fn climb(draft: Draft, [mount, dentry]: [u64; 2], state: u16) -> u32 {
    let parent = peek(dentry, setting!(kernel.dentry_parent));
    if parent == dentry {
        return state.into();
    }
    move_to(draft, [mount, parent]);
    add_name(draft, peek(dentry, setting!(kernel.dentry_name)))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn path_step(draft: u32) -> u32 {
    let Some(draft) = Draft::at(draft) else { return state::UNREADABLE.into() };
    let [mount, dentry] = position(draft);
    if dentry == 0 {
        return state::UNREADABLE.into();
    }
    if dentry == peek(mount, setting!(kernel.mount_root)) {
        let parent = peek(mount, setting!(kernel.mount_parent));
        move_to(draft, [parent, peek(mount, setting!(kernel.mount_mountpoint))]);
        return if parent == mount { state::WHOLE.into() } else { MORE };
    }
    // Only a file that is in no directory has no parent below its mount's root.
    climb(draft, [mount, dentry], state::UNREADABLE)
}

/// The `struct path` at this offset in a task's `fs_struct`.
#[inline(always)]
pub fn of_task(task: u64, member: u32) -> u64 {
    peek::<u64>(task, setting!(kernel.task_fs)) + u64::from(member)
}

/// The `struct path` of a descriptor. If that is not open, the address reads as zeroes.
#[inline(always)]
pub fn of_descriptor(task: u64, descriptor: i32) -> u64 {
    let table = peek(peek(task, setting!(kernel.task_files)), setting!(kernel.files_fdt));
    if descriptor as u32 >= peek(table, setting!(kernel.fdtable_max_fds)) {
        return 0;
    }
    let slot = peek::<u64>(table, setting!(kernel.fdtable_fd)) + descriptor as u64 * 8;
    peek::<u64>(slot, 0) + u64::from(setting!(kernel.file_path))
}

#[inline(always)]
pub fn of_executable(task: u64) -> u64 {
    let file: u64 = peek(peek(task, setting!(kernel.task_mm)), setting!(kernel.mm_exe_file));
    file + u64::from(setting!(kernel.file_path))
}

#[inline(always)]
pub fn add_cgroup(draft: Draft, kind: u16, task: u64) {
    walk(draft, kind, 0, [cgroup_node(task), 0], |draft| cgroup_step(draft));
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn cgroup_step(draft: u32) -> u32 {
    let Some(draft) = Draft::at(draft) else { return state::UNREADABLE.into() };
    let [node, _] = position(draft);
    let parent = peek(node, setting!(kernel.kernfs_parent));
    if parent == 0 {
        return state::WHOLE.into();
    }
    move_to(draft, [parent, 0]);
    add_name(draft, peek(node, setting!(kernel.kernfs_name)))
}
