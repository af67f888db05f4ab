//! Runs a program with fewer privileges, in ways that a guest's busybox cannot.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, Uid};

const NOBODY: u32 = 65534;

#[derive(clap::Args)]
pub struct Options {
    /// Become the user nobody, keeping these capabilities: PERFMON,BPF
    #[arg(long, num_args = 0.., value_delimiter = ',')]
    nobody: Option<Vec<String>>,
    /// Become root of a new user namespace
    #[arg(long)]
    user_namespace: bool,
    /// Fail this system call with EPERM, as a container's seccomp profile does
    #[arg(long, value_parser = ["perf_event_open", "bpf", "sched_setaffinity"])]
    deny: Option<String>,
    /// Fail it with this error number instead
    #[arg(long, default_value_t = libc::EPERM as u32)]
    errno: u32,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<()> {
    if let Some(call) = &options.deny {
        deny(
            match call.as_str() {
                "bpf" => libc::SYS_bpf,
                "sched_setaffinity" => libc::SYS_sched_setaffinity,
                _ => libc::SYS_perf_event_open,
            },
            options.errno,
        )?;
    }
    if options.user_namespace {
        // SAFETY: this process has one thread, and its descriptors stay shared.
        unsafe { thread::unshare_unsafe(thread::UnshareFlags::NEWUSER) }?;
        std::fs::write("/proc/self/uid_map", "0 0 1")?;
    }
    if let Some(names) = &options.nobody {
        let named =
            names.iter().map(|name| CapabilitySet::from_name(name).context("no such capability"));
        become_nobody(named.collect::<Result<_>>()?)?;
    }
    Err(Command::new(&options.command[0]).args(&options.command[1..]).exec().into())
}

fn become_nobody(kept: CapabilitySet) -> Result<()> {
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw(NOBODY))?;
    thread::set_thread_uid(Uid::from_raw(NOBODY))?;
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: kept },
    )?;
    Ok(kept.iter().try_for_each(|one| thread::configure_capability_in_ambient_set(one, true))?)
}

fn deny(call: libc::c_long, errno: u32) -> Result<()> {
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | errno, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which outlives the call.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    ensure!(result == 0, "cannot install the filter: {}", io::Error::last_os_error());
    Ok(())
}
