//! The one caller of `perf_event_open`. Every call is printed under `-vv`, and every refusal keeps
//! its request, so that `diagnose` can repeat it.

mod dump;
mod inherited;
pub mod placement;
pub mod request;
pub mod task_records;
pub mod trap_rate;

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};

pub use perf_event_open_sys::bindings as abi;
use rustix::io::Errno;

pub use self::request::{Request, Target};
pub use crate::sys::perf::Event;
use crate::sys::perf::perf_event_open;

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot open {} ({})", request.event, errno_name(*errno))]
pub struct OpenError {
    pub request: Box<Request>,
    pub errno: Errno,
    /// The members of its group that opened before it, leader first.
    pub group: Vec<Request>,
}

/// Returns an error's symbolic name, such as `EINVAL`.
pub fn errno_name(errno: Errno) -> String {
    let number = errno.raw_os_error();
    syscalls::Errno::new(number).name().map_or_else(|| format!("errno {number}"), str::to_owned)
}

pub fn open(request: &Request) -> Result<Event, OpenError> {
    dump::attribute(request);
    call(request, None)
}

/// Opens one attribute in many places, and prints it once.
pub fn open_each<'a>(
    request: &'a Request,
    places: impl IntoIterator<Item = (Target, Option<u32>)> + 'a,
) -> impl Iterator<Item = Result<Event, OpenError>> + 'a {
    dump::attribute(request);
    places.into_iter().map(|(target, cpu)| call(&request.clone().on(target, cpu), None))
}

/// Opens events that are scheduled together, leader first. `print` is false when the same
/// attributes were just printed for another CPU or thread.
pub fn open_group(requests: &[Request], print: bool) -> Result<Vec<Event>, OpenError> {
    let mut events = Vec::new();
    for request in requests {
        if print {
            dump::attribute(request);
        }
        let event = call(request, events.first())
            .map_err(|error| OpenError { group: requests[..events.len()].to_vec(), ..error })?;
        events.push(event);
    }
    Ok(events)
}

fn call(request: &Request, leader: Option<&Event>) -> Result<Event, OpenError> {
    let refused = |errno| OpenError { request: Box::new(request.clone()), errno, group: vec![] };
    let cgroup;
    let (pid, flags) = match &request.target {
        Target::Everything => (-1, 0),
        Target::Task(tid) => (i32::try_from(*tid).map_err(|_| refused(Errno::SRCH))?, 0),
        Target::Cgroup(path) => {
            cgroup = File::open(path)
                .map_err(|error| refused(Errno::from_io_error(&error).unwrap_or(Errno::NOENT)))?;
            (cgroup.as_raw_fd(), abi::PERF_FLAG_PID_CGROUP)
        }
        Target::ClosedCgroup => (i32::MAX, abi::PERF_FLAG_PID_CGROUP),
    };
    let flags = flags | abi::PERF_FLAG_FD_CLOEXEC;
    let cpu = request.cpu.map_or(-1, |cpu| i32::try_from(cpu).unwrap_or(i32::MAX));
    let group_fd = leader.map_or(-1, |leader| leader.as_fd().as_raw_fd());
    let mut attr = request.attr;
    if let Some(text) = &request.probe_text {
        attr.config1 = text.as_ptr() as u64;
    }

    logged_call(&attr, pid, cpu, group_fd, flags).map_err(refused)
}

/// Whether the call gets as far as its first check, which is of its flags.
pub fn reaches_kernel() -> bool {
    logged_call(&Default::default(), 0, -1, -1, 1 << 30).err() == Some(Errno::INVAL)
}

fn logged_call(
    attr: &abi::perf_event_attr,
    pid: i32,
    cpu: i32,
    group_fd: i32,
    flags: u32,
) -> Result<Event, Errno> {
    let result = perf_event_open(attr, pid, cpu, group_fd, flags);
    let call = format_args!(
        "sys_perf_event_open: pid {pid}  cpu {cpu}  group_fd {group_fd}  flags {flags:#x}"
    );
    match &result {
        Ok(event) => log::trace!("{call} = {}", event.as_fd().as_raw_fd()),
        Err(errno) => {
            log::trace!("{call}\nsys_perf_event_open failed, error -{}", errno.raw_os_error())
        }
    }
    result
}
