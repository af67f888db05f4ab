//! What the programs, and the choice of attach points, depend on in the running kernel.

use std::ops::Deref;
use std::sync::Arc;

use tripline_common::settings;
use tripline_common::settings::SYSCALL_ARGS;

use crate::capture::Error;
use crate::host::kernel::btf;
use crate::host::kernel::btf::KernelTypes;
use crate::host::kernel::features::Features;

const IS_X86: bool = cfg!(target_arch = "x86_64");

pub struct RunningKernel {
    pub layout: settings::KernelLayout,
    /// These take megabytes, so they are kept only while events are being attached.
    types: Option<Arc<KernelTypes>>,
    features: Features,
}

impl Deref for RunningKernel {
    type Target = Features;

    fn deref(&self) -> &Features {
        &self.features
    }
}

impl RunningKernel {
    pub fn inspect() -> Result<Self, Error> {
        let types = KernelTypes::shared()?;
        let features = Features::get()?;
        let layout = layout(&types, features.direct_loads, features.finds_registers)?;
        Ok(Self { layout, types: Some(types), features })
    }

    pub fn types(&mut self) -> Result<&KernelTypes, btf::Error> {
        let types = self.types.take().map_or_else(KernelTypes::shared, Ok)?;
        Ok(self.types.insert(types))
    }

    pub fn forget_types(&mut self) {
        self.types = None;
    }
}

fn layout(
    types: &KernelTypes,
    direct_loads: bool,
    finds_registers: bool,
) -> Result<settings::KernelLayout, btf::Error> {
    let offset = |structure, path| types.structure(structure).offset(path);
    let [task, pid, mm, fs, fdtable, dentry, mount, kernfs, regs] = [
        "task_struct",
        "pid",
        "mm_struct",
        "fs_struct",
        "fdtable",
        "dentry",
        "mount",
        "kernfs_node",
        "pt_regs",
    ]
    .map(|name| types.structure(name));
    let mut regs_arguments = [0; SYSCALL_ARGS];
    for (position, to) in regs_arguments.iter_mut().enumerate() {
        *to = match position {
            _ if IS_X86 => regs.offset(["di", "si", "dx", "r10", "r8", "r9"][position])?,
            0 => regs.offset("orig_x0")?,
            _ => regs.offset("regs")? + position as u32 * 8,
        };
    }
    let mut regs_compat_arguments = regs_arguments;
    if IS_X86 {
        for (to, name) in regs_compat_arguments.iter_mut().zip(["bx", "cx", "dx", "si", "di", "bp"])
        {
            *to = regs.offset(name)?;
        }
    }
    let [ip, fp, link] = match IS_X86 {
        true => [regs.offset("ip")?, regs.offset("bp")?, regs.offset("ip")?],
        false => [regs.offset("pc")?, regs.offset("regs")? + 29 * 8, regs.offset("regs")? + 30 * 8],
    };
    // THREAD_SIZE, unless the kernel is built with KASAN.
    let stack_len = (16 << 10).max(rustix::param::page_size() as u32);
    Ok(settings::KernelLayout {
        direct_loads: direct_loads.into(),
        is_x86: IS_X86.into(),
        task_compat: task.offset(if IS_X86 {
            "thread_info.status"
        } else {
            "thread_info.flags"
        })?,
        // TS_COMPAT, and TIF_32BIT.
        compat_mask: if IS_X86 { 2 } else { 1 << 22 },
        task_pid: task.offset("pid")?,
        task_tgid: task.offset("tgid")?,
        task_comm: task.offset("comm")?,
        task_cred: task.offset("cred")?,
        task_thread_pid: task.offset("thread_pid")?,
        task_group_leader: task.offset("group_leader")?,
        task_real_parent: task.offset("real_parent")?,
        task_mm: task.offset("mm")?,
        task_fs: task.offset("fs")?,
        task_files: task.offset("files")?,
        task_cgroups: task.offset("cgroups")?,
        task_signal: task.offset("signal")?,
        task_stack: task.offset("stack")?,
        task_utask: task.offset("utask").unwrap_or(0),
        task_perf_contexts: [task.offset("perf_event_ctxp")?, task.offset("perf_event_mutex")? - 8],
        signal_live: offset("signal_struct", "live")?,
        event_interrupts: offset("perf_event", "hw.interrupts")?,
        cred_uid: offset("cred", "uid")?,
        pid_level: pid.offset("level")?,
        pid_numbers: pid.offset("numbers")?,
        mm_exe_file: mm.offset("exe_file")?,
        mm_arg_start: mm.offset("arg_start")?,
        mm_arg_end: mm.offset("arg_end")?,
        fs_root: fs.offset("root")?,
        fs_pwd: fs.offset("pwd")?,
        files_fdt: offset("files_struct", "fdt")?,
        fdtable_max_fds: fdtable.offset("max_fds")?,
        fdtable_fd: fdtable.offset("fd")?,
        file_path: offset("file", "f_path")?,
        dentry_parent: dentry.offset("d_parent")?,
        dentry_name: dentry.offset("d_name.name")?,
        mount_mnt: mount.offset("mnt")?,
        mount_root: mount.offset("mnt.mnt_root")?,
        mount_parent: mount.offset("mnt_parent")?,
        mount_mountpoint: mount.offset("mnt_mountpoint")?,
        css_set_dfl_cgrp: offset("css_set", "dfl_cgrp")?,
        cgroup_kn: offset("cgroup", "kn")?,
        // Renamed in Linux 6.15.
        kernfs_parent: kernfs.offset("__parent").or_else(|_| kernfs.offset("parent"))?,
        kernfs_name: kernfs.offset("name")?,
        kernfs_id: kernfs.offset("id")?,
        binprm_filename: offset("linux_binprm", "filename")?,
        regs_in_stack: if finds_registers { 0 } else { stack_len - regs.size() },
        regs_unwinding: [ip, regs.offset("sp")?, fp, link],
        regs_ip: ip,
        regs_syscall: regs.offset(if IS_X86 { "orig_ax" } else { "syscallno" })?,
        regs_arguments,
        regs_compat_arguments,
    })
}
