//! Why the breakpoint PMU refuses a hardware watchpoint.

use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use crate::diagnose::experiment::Experiment;
use crate::diagnose::{Finding, privilege};
use crate::perf::Target;
use crate::spec::event::Access;

const IS_X86: bool = cfg!(target_arch = "x86_64");
const ARCH: &str = if IS_X86 { "x86" } else { "arm64" };
/// No CPU has more watchpoint slots than this.
const MAX_SLOTS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
struct BreakpointAttr {
    address: u64,
    len: u64,
    access: Access,
}

impl std::fmt::Display for BreakpointAttr {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "mem:{:#x}/{}:{}", self.address, self.len, self.access)
    }
}

impl BreakpointAttr {
    fn opens(self, experiment: &Experiment) -> bool {
        experiment.opens(|request| {
            (request.attr.bp_addr, request.attr.bp_len) = (self.address, self.len);
            request.attr.bp_type = self.access as u32;
        })
    }

    fn aligned(self, len: u64) -> Self {
        Self { address: self.address & !(len - 1), len, ..self }
    }
}

pub(super) fn explain(experiment: &Experiment) -> Option<Finding> {
    let attr = &experiment.request().attr;
    let watchpoint = BreakpointAttr {
        address: attr.bp_addr,
        len: attr.bp_len,
        access: Access::from_repr(attr.bp_type)?,
    };
    let policy = &experiment.policy;
    match experiment.errno() {
        Errno::NOSPC => Some(out_of_slots(experiment)),
        Errno::PERM if !policy.grants(CapabilitySet::SYS_ADMIN) => Some(Finding::shown(
            format!(
                "a watch on a kernel address needs CAP_SYS_ADMIN, {}",
                privilege::lacking(policy)
            ),
            privilege::grant(&["CAP_SYS_ADMIN"], policy),
        )),
        _ => shape(experiment, watchpoint).or_else(|| kernel_address(experiment, watchpoint)),
    }
}

/// Corrects the access, the length and the alignment together, since each fault can hide the next.
fn shape(experiment: &Experiment, asked: BreakpointAttr) -> Option<Finding> {
    let (mut watchpoint, mut causes) = (asked, Vec::new());
    if watchpoint.access == Access::Read && IS_X86 {
        causes.push("x86 cannot watch reads alone".to_owned());
        watchpoint.access = Access::ReadWrite;
    }
    let mut choices = vec![watchpoint];
    if watchpoint.access == Access::Execute {
        let len = Access::Execute.default_len();
        causes.push(format!(
            "on {ARCH} an execute watch has length {len} and is at an instruction's start"
        ));
        choices = vec![BreakpointAttr { len, ..watchpoint }, watchpoint.aligned(len)];
        choices.truncate(if IS_X86 { 1 } else { 2 });
    } else if ![1, 2, 4, 8].contains(&watchpoint.len)
        || !watchpoint.address.is_multiple_of(watchpoint.len)
    {
        let (len, article) = (watchpoint.len, if watchpoint.len == 8 { "an" } else { "a" });
        causes.push(match len {
            2 | 4 | 8 if IS_X86 => {
                format!("{article} {len}-byte watch must be aligned to {len} bytes on x86")
            }
            _ if IS_X86 => format!("a watch is 1, 2, 4 or 8 bytes long on x86, not {len}"),
            _ => "a watch must lie within one aligned 8-byte word on arm64".to_owned(),
        });
        // This is the longest length within the one asked for to which the address is aligned.
        let narrow = 1 << len.clamp(1, 8).ilog2().min(watchpoint.address.trailing_zeros());
        choices =
            vec![watchpoint.aligned(len.min(8).next_power_of_two()), watchpoint.aligned(narrow)];
    }
    choices.dedup();
    let choices = choices.iter().filter(|&&choice| choice != asked && choice.opens(experiment));
    let choices: Vec<_> = choices.map(BreakpointAttr::to_string).collect();
    (!choices.is_empty())
        .then(|| Finding::shown(causes.join(", and "), format!("watch {}", choices.join(", or "))))
}

fn kernel_address(experiment: &Experiment, watchpoint: BreakpointAttr) -> Option<Finding> {
    if watchpoint.address >> 63 == 0
        || !(BreakpointAttr { address: 0x1000, ..watchpoint }).opens(experiment)
    {
        return None;
    } else if !IS_X86 && matches!(experiment.request().target, Target::Task(_)) {
        let cause = "on arm64 a kernel address can be watched only on whole CPUs";
        return Some(Finding::shown(cause, "use -a or -C"));
    }
    Some(match experiment.opens(|request| request.attr.set_exclude_kernel(0)) {
        true => Finding::shown(
            "a kernel address cannot be watched in user mode alone",
            "drop the u modifier",
        ),
        false => Finding::shown(
            format!(
                "this kernel allows no such watch at {:#x}, though it does at a user address",
                watchpoint.address
            ),
            "watch another address; what handles traps is always off limits, and some kernels protect more",
        ),
    })
}

fn out_of_slots(experiment: &Experiment) -> Finding {
    let fit = |count: &usize| {
        (experiment.open)(&vec![experiment.request().clone(); *count]) != Err(Errno::NOSPC)
    };
    let free = (1..=MAX_SLOTS).take_while(fit).count();
    let others = || match holders(experiment).join(", ") {
        names if names.is_empty() => "another process holds the rest".to_owned(),
        names => format!("another process holds the rest, probably {names}"),
    };
    match free {
        0 => Finding::shown(
            format!("no watch slot is free: {}", others().replace("the rest", "them all")),
            "end that process's watches, then try again",
        ),
        _ if IS_X86 && free < 4 => Finding::shown(
            format!("only {free} of the CPU's 4 watch slots are free: {}", others()),
            format!("use at most {free}, or end that process's watches"),
        ),
        _ => Finding::shown(
            format!("the CPU has {free} watch slots, and these watches need more"),
            format!("use at most {free} at once; a variable takes one for each aligned 8 bytes"),
        ),
    }
}

/// The target's debugger, and the processes that have perf events of any kind open.
fn holders(experiment: &Experiment) -> Vec<String> {
    use procfs::process::{FDTarget, Process, all_processes};
    let debugger = match experiment.request().target {
        Target::Task(tid) => Process::new(tid as i32)
            .and_then(|process| process.status())
            .ok()
            .map(|status| status.tracerpid),
        _ => None,
    };
    let has_events = |process: &Process| {
        let mut descriptors = process.fd().into_iter().flatten().flatten();
        descriptors
            .any(|fd| matches!(fd.target, FDTarget::AnonInode(kind) if kind == "[perf_event]"))
    };
    let others = all_processes()
        .into_iter()
        .flatten()
        .flatten()
        .filter(|process| process.pid as u32 != std::process::id());
    let holders = others.filter(|process| Some(process.pid) == debugger || has_events(process));
    let name = |process: Process| {
        Some(format!("{} (pid {})", process.stat().ok()?.comm.escape_debug(), process.pid))
    };
    holders.filter_map(name).take(5).collect()
}
