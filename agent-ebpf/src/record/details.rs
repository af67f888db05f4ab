//! What a record says about its task on request. Read at the hit, it is right for a process that
//! is gone before the agent could look.

use aya_ebpf::helpers::generated::{bpf_probe_read_kernel, bpf_probe_read_user};
use tripline_common::record::{COMM_LEN, flag, section, state};
use tripline_common::settings::feature;

use super::draft::Draft;
use super::paths;
use super::paths::MORE;
use crate::asm::opaque;
use crate::map_ptr::{get, member};
use crate::memory::peek;
use crate::settings::has;
use crate::task::local_pid;

const MAX_ARGUMENTS_LEN: usize = 4096;

#[inline(always)]
pub fn is_wanted() -> bool {
    has(feature::TASK_DETAILS)
}

#[inline(always)]
pub fn add(draft: Draft) {
    if is_wanted() {
        add_task_details(draft.index);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_task_details(draft: u32) -> u32 {
    let Some(draft) = Draft::at(draft) else { return 0 };
    let (task, flags) = (get(member!(draft.buffer, task)), draft.flags());
    if task == 0 || flags & flag::ANONYMOUS != 0 {
        return 0;
    }
    let mm = peek(task, setting!(kernel.task_mm));
    if has(feature::EXECUTABLE) {
        paths::add_path(draft, section::EXECUTABLE, 0, paths::place(paths::of_executable(task)));
    }
    if has(feature::PARENTS) {
        paths::walk(draft, section::PARENTS, 0, [task, 0], |draft| parent_step(draft));
    }
    if has(feature::CGROUP) {
        paths::add_cgroup(draft, section::CGROUP_NAMES, task);
    }
    if has(feature::ARGUMENTS) {
        // Only the running task's memory can be read.
        add_arguments(draft, if flags & flag::NOT_RUNNING == 0 { mm } else { 0 });
    }
    0
}

#[inline(always)]
fn add_arguments(draft: Draft, mm: u64) {
    let start: u64 = peek(mm, setting!(kernel.mm_arg_start));
    let whole = peek::<u64>(mm, setting!(kernel.mm_arg_end)).wrapping_sub(start) as usize;
    let Some(room) = draft.begin_section(section::ARGS, 0) else { return };
    let len = opaque(whole).min(MAX_ARGUMENTS_LEN);
    // SAFETY: the section has room for `len` bytes.
    if len == 0 || unsafe { bpf_probe_read_user(room.raw(), len as u32, start as _) } != 0 {
        return draft.finish_section(state::UNREADABLE);
    }
    draft.advance(len);
    draft.finish_section(if len < whole { state::CUT } else { state::WHOLE });
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn parent_step(draft: u32) -> u32 {
    let Some(draft) = Draft::at(draft) else { return state::UNREADABLE.into() };
    let thread = peek(paths::position(draft)[0], setting!(kernel.task_real_parent));
    let parent = peek(thread, setting!(kernel.task_group_leader));
    let pid = local_pid(parent);
    if pid == 0 {
        return state::WHOLE.into();
    }
    let Some(room) = draft.room() else { return state::CUT.into() };
    let comm = parent + u64::from(setting!(kernel.task_comm));
    room.cast().write(pid);
    // SAFETY: there is room for a name after the pid.
    unsafe {
        bpf_probe_read_kernel(room.offset(size_of::<u32>()).raw(), COMM_LEN as u32, comm as _)
    };
    draft.advance(size_of::<u32>() + COMM_LEN);
    paths::move_to(draft, [parent, 0]);
    MORE
}
