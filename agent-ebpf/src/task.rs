//! Reads a task's ids, name, cgroup and registers.

use aya_ebpf::helpers::generated::{
    bpf_get_current_task, bpf_get_current_task_btf, bpf_task_pt_regs,
};
use tripline_common::FromBytes;
use tripline_common::record::Header;

use crate::map_ptr::{MapPtr, member};
use crate::memory::{load, peek};

/// The layout of `struct upid`.
const UPID_LEN: u32 = 16;
const UPID_NAMESPACE: u32 = 8;

/// The current task, or a tracepoint's typed argument: a pointer that [`load`] accepts.
#[derive(Clone, Copy)]
pub struct TaskPtr(pub u64);

impl TaskPtr {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: neither helper has preconditions.
        Self(unsafe {
            match setting!(kernel.direct_loads) {
                0 => bpf_get_current_task(),
                _ => bpf_get_current_task_btf() as u64,
            }
        })
    }

    /// The thread's id in the initial PID namespace.
    #[inline(always)]
    pub fn global_tid(self) -> u32 {
        load(self.0, setting!(kernel.task_pid))
    }

    #[inline(always)]
    pub fn in_32_bit_syscall(self) -> bool {
        load::<u32>(self.0, setting!(kernel.task_compat)) & setting!(kernel.compat_mask) != 0
    }

    /// The ids of its process and of itself, in the agent's PID namespace.
    #[inline(always)]
    pub fn ids(self) -> (u32, u32) {
        match setting!(session.pid_level) {
            0 => (load(self.0, setting!(kernel.task_tgid)), self.global_tid()),
            _ => (local_pid(self.0), local_tid(self.0)),
        }
    }

    #[inline(always)]
    pub fn uid(self) -> u32 {
        load(load(self.0, setting!(kernel.task_cred)), setting!(kernel.cred_uid))
    }

    #[inline(always)]
    pub fn identify(self, header: MapPtr<Header>) {
        let (pid, tid) = self.ids();
        member!(header, pid).write(pid);
        member!(header, tid).write(tid);
        member!(header, uid).write(self.uid());
        set_name(header, name_of(self.0));
    }
}

#[inline(always)]
fn set_name(header: MapPtr<Header>, name: [u64; 2]) {
    member!(header, comm).cast().write(name);
}

/// The task's `comm`. `task` must be a pointer that [`load`] accepts.
#[inline(always)]
pub fn name_of(task: u64) -> [u64; 2] {
    let offset = setting!(kernel.task_comm);
    [load(task, offset), load(task, offset + 8)]
}

/// The id in a `struct pid` at one level of namespaces, and that namespace.
#[inline(always)]
pub fn id_at_level(pid: u64, level: u32) -> (u32, u64) {
    let upid = setting!(kernel.pid_numbers) + level * UPID_LEN;
    (peek(pid, upid), peek(pid, upid + UPID_NAMESPACE))
}

/// The thread's id in the agent's PID namespace, or zero for a task outside it.
#[inline(always)]
pub fn local_tid(task: u64) -> u32 {
    if setting!(session.pid_level) == 0 {
        return peek(task, setting!(kernel.task_pid));
    }
    let pid = peek(task, setting!(kernel.task_thread_pid));
    let level = setting!(session.pid_level) as u32;
    let (id, namespace) = id_at_level(pid, level);
    let inside = peek::<u32>(pid, setting!(kernel.pid_level)) >= level
        && namespace == setting!(session.pid_namespace);
    if inside { id } else { 0 }
}

#[inline(always)]
pub fn local_pid(task: u64) -> u32 {
    match setting!(session.pid_level) {
        0 => peek(task, setting!(kernel.task_tgid)),
        _ => local_tid(peek(task, setting!(kernel.task_group_leader))),
    }
}

/// The `kernfs_node` of the task's cgroup in the v2 hierarchy.
#[inline(always)]
pub fn cgroup_node(task: u64) -> u64 {
    let cgroup = peek(peek(task, setting!(kernel.task_cgroups)), setting!(kernel.css_set_dfl_cgrp));
    peek(cgroup, setting!(kernel.cgroup_kn))
}

/// Names a task other than the running one in a record's header.
#[inline(always)]
pub fn set_identity(header: MapPtr<Header>, [pid, tid, uid]: [u32; 3], name: [u64; 2]) {
    member!(header, tid).write(tid);
    member!(header, pid).write(pid);
    member!(header, uid).write(uid);
    set_name(header, name);
}

/// The registers that a task had when it last left user mode.
pub struct UserRegisters(u64);

impl UserRegisters {
    #[inline(always)]
    pub fn of(task: u64) -> Self {
        Self(match setting!(kernel.regs_in_stack) {
            // SAFETY: on a kernel that has this helper, the task is a typed pointer.
            0 => unsafe { bpf_task_pt_regs(task as _) as u64 },
            offset => peek::<u64>(task, setting!(kernel.task_stack)) + u64::from(offset),
        })
    }

    #[inline(always)]
    pub fn get<T: FromBytes>(&self, offset: u32) -> T {
        if setting!(kernel.regs_in_stack) == 0 {
            load(self.0, offset)
        } else {
            peek(self.0, offset)
        }
    }
}
