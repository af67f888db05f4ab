//! What the running kernel can do. Distributions backport features and rename releases, so each is
//! found by asking the verifier, by looking in the kernel's types, or by trial.

use std::sync::OnceLock;

use aya_obj::generated::bpf_func_id;
use rustix::io::Errno;

use super::btf;
use super::btf::KernelTypes;
use crate::sys::{bpf_probe, preemption};

/// Set to [`RAW_SYSCALLS`], it selects the path of a kernel that preempts, to test or measure that.
const WITHOUT: &str = "TRIPLINE_WITHOUT";
const RAW_SYSCALLS: &str = "raw-syscalls";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "Tripline needs the eBPF of Linux 5.10 or later, and this kernel, {}, lacks it\n  \
         fix: use a newer kernel, built with CONFIG_BPF_SYSCALL and CONFIG_BPF_EVENTS",
        rustix::system::uname().release().to_string_lossy()
    )]
    TooOld,
    #[error("cannot ask the kernel what it supports: {0}")]
    Refused(Errno),
    #[error(transparent)]
    Types(#[from] btf::Error),
}

#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// Programs can load from the current task without a helper.
    pub direct_loads: bool,
    /// Programs have `bpf_task_pt_regs`.
    pub finds_registers: bool,
    /// Programs have `bpf_snprintf`.
    pub formats_text: bool,
    /// The kernel counts the runs of perf-attached programs that it skips.
    pub counts_skips: bool,
    /// A perf event can end when its task calls exec.
    pub removes_on_exec: bool,
    /// Preemption is left on around raw programs.
    exposes_raw_programs: bool,
}

/// One feature, and what Tripline does about it.
pub struct FeatureStatus {
    pub name: &'static str,
    pub is_present: bool,
    pub path: &'static str,
}

/// Fails only on a kernel that is certainly too old. It needs no BTF, which such a kernel may lack.
pub fn check_age() -> Result<(), Error> {
    static IS_TOO_OLD: OnceLock<bool> = OnceLock::new();
    // This is the last helper that Linux 5.10 added for tracing.
    let probe = || bpf_probe::has_helper(bpf_func_id::BPF_FUNC_this_cpu_ptr) == Ok(false);
    if *IS_TOO_OLD.get_or_init(probe) { Err(Error::TooOld) } else { Ok(()) }
}

/// Whether maps and programs count against the locked-memory limit. It needs no privileges, since
/// it explains a refusal.
pub fn charges_locked_memory() -> bool {
    KernelTypes::shared().is_ok_and(|types| types.structure("bpf_map").offset("memory").is_ok())
}

impl Features {
    /// The kernel is probed until one call succeeds, and that result is kept.
    pub fn get() -> Result<Self, Error> {
        static FOUND: OnceLock<Features> = OnceLock::new();
        if let Some(found) = FOUND.get() {
            return Ok(*found);
        }
        check_age()?;
        let found = Self::probe(&*KernelTypes::shared()?)?;
        if FOUND.set(found).is_ok() && log::log_enabled!(log::Level::Debug) {
            for FeatureStatus { name, is_present, path } in found.findings() {
                let verb = if is_present { "has" } else { "lacks" };
                log::debug!("the kernel {verb} {name}: {path}");
            }
        }
        Ok(found)
    }

    fn probe(types: &KernelTypes) -> Result<Self, Error> {
        let helper = |id| bpf_probe::has_helper(id).map_err(Error::Refused);
        let member = |structure, path| types.structure(structure).offset(path).is_ok();
        // Either SRCU-fast guards tracepoints, or programs on system calls may even sleep.
        let has_fast_srcu = types.structure("srcu_ctr").size() != 0
            && types.per_cpu_offsets(["tracepoint_srcu_srcu_data"]) != [None];
        let may_sleep = |name| bpf_probe::may_sleep_on(types.tracepoint_type(name).ok()?).ok();
        // An old verifier ignores that flag, which shows on a tracepoint that can never sleep.
        let is_faultable =
            || may_sleep("sys_enter") != Some(false) && may_sleep("sched_switch") != Some(true);
        Ok(Self {
            direct_loads: helper(bpf_func_id::BPF_FUNC_get_current_task_btf)?,
            finds_registers: helper(bpf_func_id::BPF_FUNC_task_pt_regs)?,
            formats_text: helper(bpf_func_id::BPF_FUNC_snprintf)?,
            // This came in one series with the count in `trace_call_bpf`.
            counts_skips: member("bpf_link_info", "perf_event.kprobe.missed"),
            removes_on_exec: member("perf_event_attr", "remove_on_exec"),
            exposes_raw_programs: has_fast_srcu || is_faultable(),
        })
    }

    /// While a raw program is preempted, the kernel skips it for every other task on that CPU.
    pub fn preempts_raw_programs(&self) -> bool {
        !self.raw_syscalls().is_present
    }

    /// The trial moves a thread between CPUs, so it waits until something depends on it.
    fn raw_syscalls(&self) -> FeatureStatus {
        static PREEMPTS: OnceLock<Option<bool>> = OnceLock::new();
        let (is_present, path) =
            if std::env::var_os(WITHOUT).is_some_and(|value| value == RAW_SYSCALLS) {
                (false, "system calls go through perf, as TRIPLINE_WITHOUT asks")
            } else if !self.exposes_raw_programs {
                (true, "system calls use raw tracepoints, which run with preemption off")
            } else {
                match PREEMPTS.get_or_init(preemption::kernel_preempts) {
                    Some(false) => {
                        (true, "system calls use raw tracepoints, since it does not preempt")
                    }
                    Some(true) => (false, "system calls go through perf, since it preempts"),
                    None => (false, "system calls go through perf, since it may preempt"),
                }
            };
        FeatureStatus { name: RAW_SYSCALLS, is_present, path }
    }

    pub fn findings(&self) -> Vec<FeatureStatus> {
        let finding = |name, is_present, [with, without]: [&'static str; 2]| FeatureStatus {
            name,
            is_present,
            path: if is_present { with } else { without },
        };
        vec![
            self.raw_syscalls(),
            finding(
                "direct-loads",
                self.direct_loads,
                ["programs load from a task directly", "programs read a task through a helper"],
            ),
            finding(
                "task-registers",
                self.finds_registers,
                ["a helper finds user registers", "user registers are read from the task's stack"],
            ),
            finding(
                "symbol-printing",
                self.formats_text,
                ["the kernel names its own addresses", "kernel names come from /proc/kallsyms"],
            ),
            finding(
                "skip-counts",
                self.counts_skips,
                ["the kernel counts skipped hits", "a second program counts skipped hits"],
            ),
            finding(
                "remove-on-exec",
                self.removes_on_exec,
                ["a named watch ends at exec", "a named watch outlives an exec"],
            ),
        ]
    }
}
