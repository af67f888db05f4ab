//! Why the kernel refused an eBPF map, a program, an attachment or a ring.

use std::fmt::Display;
use std::io;
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use super::{Explanation, Finding, Refuser, generic, privilege};
use crate::host::cpus;
use crate::host::kernel::policy::Policy;
use crate::host::kernel::{features, policy};
use crate::perf::errno_name;
use crate::sys::bpf;

pub enum FailedStep<'a> {
    CreateMap,
    /// Loading a program, with the end of the verifier's log.
    LoadProgram(&'a str),
    Attach,
    /// Mapping the rings, with the size of each.
    MapRing(usize),
}

const RAISE_MEMLOCK: &str = "raise the limit with `ulimit -l` or LimitMEMLOCK=";

/// `what` is the failure in the user's terms.
pub fn explain(what: impl Display, step: FailedStep, error: &io::Error) -> Option<Explanation> {
    let errno = Errno::from_io_error(error)?;
    let policy = &Policy::read();
    let known = match (&step, errno) {
        (_, Errno::MFILE) => Some(generic::descriptor_limit()),
        (&FailedStep::MapRing(size), Errno::PERM) => ring_above_limit(size, policy),
        (FailedStep::MapRing(_), Errno::NOMEM) => {
            Some(Finding::shown("the kernel cannot allocate a ring that large", "use a smaller -m"))
        }
        (_, Errno::NOMEM) => Some(Finding::likely(
            "the memory cgroup or the machine is full",
            "raise MemoryMax=, or trace fewer events",
        )),
        (FailedStep::Attach, Errno::TOOBIG) => Some(Finding::shown(
            "the kernel's limit of 64 programs on this event is reached",
            "end another tracer",
        )),
        (FailedStep::LoadProgram(_), Errno::INVAL) if policy.is_locked_down == Some(true) => {
            privilege::lockdown("programs that read the kernel's memory", policy)
        }
        (_, Errno::PERM | Errno::NOSYS)
        | (FailedStep::CreateMap, Errno::ACCESS)
        | (FailedStep::LoadProgram(""), Errno::ACCESS) => Some(denied(policy)),
        _ => None,
    };
    let refuser = if known.is_some() { Refuser::Generic } else { Refuser::Unknown };
    let finding = known.or_else(|| match step {
        FailedStep::LoadProgram(log) => Some(Finding::shown(
            format!("this kernel's verifier rejects the program{}", log.replace('\n', "\n  ")),
            "report it as a fault in Tripline, with the output of -v and `uname -a`",
        )),
        FailedStep::Attach => Some(Finding::likely(
            "the kernel allows no eBPF program on this event",
            "count it with `tripline stat`",
        )),
        _ => None,
    })?;
    Some(finding.explains(format!("{what} ({})", errno_name(errno)), refuser))
}

fn denied(policy: &Policy) -> Finding {
    let needed = [(CapabilitySet::BPF, "CAP_BPF"), (CapabilitySet::PERFMON, "CAP_PERFMON")];
    let missing: Vec<_> = needed
        .iter()
        .filter(|(capability, _)| !policy.grants(*capability))
        .map(|&(_, name)| name)
        .collect();
    if !missing.is_empty() {
        let cause =
            format!("tracing needs {}, {}", missing.join(" and "), privilege::lacking(policy));
        // At Debian's level, those two would only lead to the next refusal.
        let enough: &[_] = if policy.paranoid >= Some(3) {
            &["CAP_SYS_ADMIN"]
        } else {
            &needed.map(|(_, name)| name)
        };
        return Finding::shown(cause, privilege::grant(enough, policy));
    }
    // Standard error is no map, which the kernel says only if the call gets that far.
    let answer = bpf::freeze(io::stderr().as_fd()).err();
    if answer.and_then(|error| Errno::from_io_error(&error)) != Some(Errno::INVAL) {
        return privilege::unreachable_call("bpf", policy);
    }
    match getrlimit(Resource::Memlock).current {
        Some(limit) if features::charges_locked_memory() => Finding::likely(
            format!(
                "the locked-memory limit of {} KiB is reached: before Linux 5.11 eBPF counts against it",
                limit >> 10
            ),
            RAISE_MEMLOCK,
        ),
        _ => privilege::security_module(),
    }
}

/// Each user may lock `perf_event_mlock_kb` for each CPU, and the rest counts against the limit.
fn ring_above_limit(size: usize, policy: &Policy) -> Option<Finding> {
    let limit = getrlimit(Resource::Memlock).current;
    let Some(limit) = limit.filter(|_| !policy.capabilities.contains(CapabilitySet::IPC_LOCK))
    else {
        return Some(privilege::security_module());
    };
    let cpus = cpus::online().ok()?.len() as u64;
    let share = (policy::sysctl::<u64>("perf_event_mlock_kb")? << 10) + limit / cpus;
    let room = share.saturating_sub(rustix::param::page_size() as u64).min(size as u64 / 2);
    let smaller = room
        .checked_ilog2()
        .map_or(String::new(), |bits| format!("use -m {}K, or ", 1u64 << bits >> 10));
    Some(Finding::shown(
        format!("rings on {cpus} CPUs exceed the locked-memory limit of {} KiB", limit >> 10),
        format!("{smaller}{RAISE_MEMLOCK}, or grant CAP_IPC_LOCK"),
    ))
}
