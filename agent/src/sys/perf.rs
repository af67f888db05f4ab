//! `perf_event_open` and the calls on its descriptors.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use perf_event_open_sys::bindings::{PERF_IOC_FLAG_GROUP, perf_event_attr};
use perf_event_open_sys::ioctls;
use rustix::io::Errno;
use zerocopy::IntoBytes;

/// An open perf event.
#[derive(Debug)]
pub struct Event(OwnedFd);

/// The bare system call. Everything else goes through `open`, which prints it.
pub fn perf_event_open(
    attr: &perf_event_attr,
    pid: c_int,
    cpu: c_int,
    group_fd: c_int,
    flags: u32,
) -> Result<Event, Errno> {
    let mut attr = perf_event_attr { size: attr.size.min(size_of_val(attr) as u32), ..*attr };
    // SAFETY: the kernel touches at most `size` bytes of our copy, and only reads through any
    // pointer in it, with its own checks.
    let fd = unsafe {
        perf_event_open_sys::perf_event_open(&mut attr, pid, cpu, group_fd, flags.into())
    };
    let fd = check(fd).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(Event(unsafe { OwnedFd::from_raw_fd(fd) }))
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

impl Event {
    /// Enables the event, with its whole group and the copies that children inherited.
    pub fn enable(&self) -> io::Result<()> {
        // SAFETY: the argument is a plain integer.
        check(unsafe { ioctls::ENABLE(self.0.as_raw_fd(), PERF_IOC_FLAG_GROUP) }).map(drop)
    }

    pub fn disable(&self) -> io::Result<()> {
        // SAFETY: the argument is a plain integer.
        check(unsafe { ioctls::DISABLE(self.0.as_raw_fd(), PERF_IOC_FLAG_GROUP) }).map(drop)
    }

    pub fn set_bpf(&self, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: the argument is a plain integer.
        check(unsafe { ioctls::SET_BPF(self.0.as_raw_fd(), program.as_raw_fd() as u32) }).map(drop)
    }

    /// Sends this event's records to the ring of another.
    pub fn set_output(&self, ring: BorrowedFd) -> io::Result<()> {
        // SAFETY: the argument is a plain integer.
        check(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), ring.as_raw_fd()) }).map(drop)
    }

    /// Has the kernel's own evaluator filter a tracepoint.
    pub fn set_filter(&self, filter: &CStr) -> io::Result<()> {
        // SAFETY: the kernel only reads the string, up to its NUL.
        check(unsafe { ioctls::SET_FILTER(self.0.as_raw_fd(), filter.as_ptr().cast_mut()) })
            .map(drop)
    }

    pub fn id(&self) -> io::Result<u64> {
        let mut id = 0;
        // SAFETY: the kernel writes one `u64`.
        check(unsafe { ioctls::ID(self.0.as_raw_fd(), &mut id) })?;
        Ok(id)
    }

    /// The count, then the words that `read_format` asks for. All are zero for a pinned event
    /// that lost its counter.
    pub fn read<const WORDS: usize>(&self) -> io::Result<[u64; WORDS]> {
        let mut words = [0; WORDS];
        rustix::io::read(&self.0, words.as_mut_bytes())?;
        Ok(words)
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<Event> for OwnedFd {
    fn from(event: Event) -> Self {
        event.0
    }
}
