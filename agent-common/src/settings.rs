//! The constants of one program instance. They are frozen before it loads, so the verifier drops
//! the code that they rule out.

use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::aggregation::AggregationSettings;
use crate::lookup::{self, FileArgument};
use crate::probe::Probe;
use crate::rate_limit::RateLimit;
use crate::watchpoint::WatchpointSettings;

pub const MAX_SYSCALLS: usize = 1024;
/// The length of the longest name of a cgroup, with its NUL.
pub const CGROUP_NAME_LEN: usize = 256;
pub const CGROUP_PATH_LEN: usize = 4096;
pub const SYSCALL_ARGS: usize = 6;
/// Of a tracepoint's dynamic fields, the last this many are examined to find its length.
pub const MAX_DYNAMIC_FIELDS: usize = 8;
pub const MAX_FIELD_MAPPINGS: usize = 8;
/// The most field mappings for a raw tracepoint that reads only a task.
pub const MAX_TASK_FIELD_MAPPINGS: usize = 6;

#[repr(C)]
#[derive(Clone, FromZeros, IntoBytes, Immutable)]
pub struct Settings {
    pub session: CaptureSettings,
    pub rate_limit: RateLimit,
    /// Whether the programs hold events to that limit. If not, the agent does.
    pub sheds: u64,
    pub aggregation: AggregationSettings,
    /// A unit's name, or those in a cgroup's path, leaf first. Each ends in NUL.
    pub cgroup_names: [u8; CGROUP_PATH_LEN],
    pub lookup: lookup::LookupLayout,
    pub kernel: KernelLayout,
    pub span: crate::span::SpanLayout,
    /// Bits from [`feature`].
    pub features: u32,
    /// The position of the last argument that a raw program needs. For a hook, that is the task.
    pub last_argument: u32,
    pub event: EventSettings,
    pub tracepoint: EntryLayout,
    pub field_mappings: [FieldMapping; MAX_FIELD_MAPPINGS],
    pub watchpoint: WatchpointSettings,
    pub probe: Probe,
    /// Indexed by the system call's number.
    pub syscalls: [EventSettings; MAX_SYSCALLS],
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct CaptureSettings {
    /// The address of the agent's PID namespace, and how deep it is; zero for the initial one.
    pub pid_namespace: u64,
    pub pid_level: u64,
    /// That namespace as `stat` names it, and the agent's thread in it.
    pub namespace_device: u64,
    pub namespace_inode: u64,
    pub agent_tid: u64,
    /// The id of the cgroup that the traced one's path starts from, and how many names it has.
    pub cgroup_root: u64,
    pub cgroup_depth: u64,
    /// One of [`scope`].
    pub scope: u32,
    pub inherit: u32,
    pub possible_cpus: u32,
    pub events: u32,
}

pub mod scope {
    pub const ALL: u32 = 0;
    pub const TASKS: u32 = 1;
    pub const CGROUP: u32 = 2;
    pub const UNIT: u32 = 3;
}

pub mod feature {
    pub const FILTER: u32 = 1;
    pub const STRINGS: u32 = 1 << 1;
    /// The files that arguments name are looked up.
    pub const FILE_LOOKUPS: u32 = 1 << 2;
    pub const EXECUTABLE: u32 = 1 << 3;
    pub const ARGUMENTS: u32 = 1 << 4;
    pub const PARENTS: u32 = 1 << 5;
    pub const CGROUP: u32 = 1 << 6;
    /// The `--with` details that a program reads from the hit's task.
    pub const TASK_DETAILS: u32 = EXECUTABLE | ARGUMENTS | PARENTS | CGROUP;
    /// A second program, the miss counter, counts the hits for which this one is skipped.
    pub const COUNTS_MISSES: u32 = 1 << 7;
    /// The event is `sched_process_exec`, whose program may run before the hook on it.
    pub const AT_EXEC: u32 = 1 << 8;
    /// A sampled event is on whole CPUs, and a hook tells whether its throttling touches the scope.
    pub const SHARES_CPUS: u32 = 1 << 14;
    /// The task that the event is about is the raw tracepoint's `last_argument`.
    pub const SUBJECT_ARGUMENT: u32 = 1 << 15;
    pub const STACK: u32 = 1 << 16;
    /// The user's part of that stack is copied, to be unwound by the agent.
    pub const STACK_COPY: u32 = 1 << 17;
    /// A hit outside the scope may end a span that is in it.
    pub const ENDS_SPANS: u32 = 1 << 24;
    /// The event can happen in an interrupt.
    pub const IN_INTERRUPTS: u32 = 1 << 25;
    /// The event is a wakeup or the like, of which an interrupted task is not the cause.
    pub const ACTS_ON_SUBJECT: u32 = 1 << 26;
    /// Records have a `SUBJECT` section.
    pub const NAMES_SUBJECT: u32 = 1 << 27;
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct EventSettings {
    pub number: u16,
    /// One more than the index of its filter's first test, or zero.
    pub filter: u16,
    /// For a system call, whether it is traced.
    pub traced: u8,
    pub arguments: u8,
    /// A mask of argument positions.
    pub strings: u8,
    /// Whether a new task's first return to user mode can be an exit from this call.
    pub starts_tasks: u8,
    pub files: [FileArgument; 2],
    /// One of [`lookup::proof`].
    pub proof: u8,
    /// Whether a hit is filtered if it has only descriptors, and none is of a file.
    pub needs_file: u8,
    /// About the 32-bit call that has this number: one of the marks in [`compat`], or zero.
    pub compat: u16,
}

pub mod compat {
    /// The low bits are the number of the traced call that it stands for.
    pub const ROUTED: u16 = 1 << 15;
    /// Beside `ROUTED`: it is recorded as that call, and not just counted as lost.
    pub const SHOWN: u16 = 1 << 14;
    /// Its first argument picks the call. Added to the low bits, that gives the number to go by.
    pub const MULTIPLEXED: u16 = 1 << 13;
    /// No real call has a number from here on.
    pub const FIRST_OPERATION: u16 = 960;
    pub const OPERATIONS: u16 = 32;
}

/// Offsets count from the start of the kernel's entry.
#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct EntryLayout {
    pub fixed_end: u32,
    /// The thread id that the event is about, or zero.
    pub subject: u32,
    /// The fields of varying length. The list ends at the first with a zero offset.
    pub dynamic: [DynamicField; MAX_DYNAMIC_FIELDS],
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct DynamicField {
    pub offset: u16,
    /// What the offset stored in the field counts from.
    pub base: u16,
}

/// How one field is made of a raw tracepoint's arguments.
#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct FieldMapping {
    /// The offset of a member in what the argument points at.
    pub offset: u32,
    /// One of [`field_mapping`].
    pub kind: u8,
    pub argument: u8,
    /// Where the field is in the payload.
    pub field: u8,
    pub size: u8,
}

pub mod field_mapping {
    pub const END: u8 = 0;
    pub const ARGUMENT: u8 = 1;
    /// What the argument points at.
    pub const MEMBER: u8 = 2;
    /// A dynamic field: the string there, or the one that a pointer there points at.
    pub const STRING: u8 = 3;
    pub const STRING_POINTER: u8 = 4;
    pub const JIFFIES: u8 = 5;
    pub const ONE: u8 = 6;
}

/// Facts about the running kernel. All but the first two are offsets, named `structure_member`.
#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct KernelLayout {
    /// Whether programs can load from the current task without a helper (Linux 5.11).
    pub direct_loads: u16,
    pub is_x86: u16,
    /// A word of the task, and its bit that marks a 32-bit system call.
    pub task_compat: u32,
    pub compat_mask: u32,
    pub task_pid: u32,
    pub task_tgid: u32,
    pub task_comm: u32,
    pub task_cred: u32,
    pub task_thread_pid: u32,
    pub task_group_leader: u32,
    pub task_real_parent: u32,
    pub task_mm: u32,
    pub task_fs: u32,
    pub task_files: u32,
    pub task_cgroups: u32,
    pub task_signal: u32,
    pub task_stack: u32,
    /// This is zero in a kernel without uprobes.
    pub task_utask: u32,
    /// The offsets of a task's first and last perf contexts. From Linux 6.2 there is only one.
    pub task_perf_contexts: [u32; 2],
    pub signal_live: u32,
    pub event_interrupts: u32,
    pub cred_uid: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub mm_exe_file: u32,
    pub mm_arg_start: u32,
    pub mm_arg_end: u32,
    pub fs_root: u32,
    pub fs_pwd: u32,
    pub files_fdt: u32,
    pub fdtable_max_fds: u32,
    pub fdtable_fd: u32,
    pub file_path: u32,
    pub dentry_parent: u32,
    pub dentry_name: u32,
    pub mount_mnt: u32,
    pub mount_root: u32,
    pub mount_parent: u32,
    pub mount_mountpoint: u32,
    pub css_set_dfl_cgrp: u32,
    pub cgroup_kn: u32,
    pub kernfs_parent: u32,
    pub kernfs_name: u32,
    pub kernfs_id: u32,
    pub binprm_filename: u32,
    /// Where a task's stack has its user-mode registers, or zero if a helper finds them (Linux
    /// 5.15).
    pub regs_in_stack: u32,
    pub regs_ip: u32,
    /// The offsets of the registers in a `USER_REGS` section.
    pub regs_unwinding: [u32; 4],
    pub regs_syscall: u32,
    /// These hold a system call's arguments from its entry to its exit.
    pub regs_arguments: [u32; SYSCALL_ARGS],
    pub regs_compat_arguments: [u32; SYSCALL_ARGS],
}
