//! Forking a child that waits, and the process state that it should start with.

use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::ptr::null;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{
    Pid, Resource, Rlimit, getpriority_process, getrlimit, setpriority_process, setrlimit,
};

const RAISED: [Resource; 2] = [Resource::Nofile, Resource::Memlock];
const SIGNALS: std::ops::RangeInclusive<c_int> = 1..=64;

/// Before `main`, Rust's runtime ignores `SIGPIPE` and opens `/dev/null` as each standard
/// descriptor that is closed. A constructor runs earlier, and notes what the parent chose.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = note_start;
static WAS_SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);
static WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

extern "C" fn note_start() {
    WAS_SIGPIPE_IGNORED.store(is_ignored(libc::SIGPIPE), Relaxed);
    for (fd, was_closed) in (0..).zip(&WAS_CLOSED) {
        was_closed.store(!survives_exec(fd), Relaxed);
    }
}

fn survives_exec(fd: RawFd) -> bool {
    // SAFETY: the call only reads the flags, and fails if the descriptor is not open.
    unsafe { libc::fcntl(fd, libc::F_GETFD) == 0 }
}

/// A copy of a descriptor that the agent was started with.
pub fn inherited_descriptor(fd: RawFd) -> io::Result<OwnedFd> {
    if !survives_exec(fd)
        || WAS_CLOSED.get(fd as usize).is_some_and(|was_closed| was_closed.load(Relaxed))
    {
        return Err(io::Error::other(format!("descriptor {fd} is closed")));
    }
    // SAFETY: it is open, and nothing here closes it: the agent's own all close on exec.
    unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()
}

/// The state that the agent was started with, and that a launched command gets back.
#[derive(Clone, Copy)]
pub struct Inherited {
    limits: [Rlimit; 2],
    nice: i32,
    blocked: libc::sigset_t,
    /// Bit N - 1 is signal N.
    ignored: u64,
}

impl Inherited {
    /// Notes the state, then raises the soft limits on descriptors and locked memory.
    /// Call it before installing any signal handler.
    pub fn take() -> Self {
        let limits = RAISED.map(getrlimit);
        for (resource, limit) in RAISED.into_iter().zip(limits) {
            // A limit that stays low is explained if it is ever reached.
            let _ = setrlimit(resource, Rlimit { current: limit.maximum, ..limit });
        }
        let ignored = SIGNALS.filter(|&signal| match signal {
            libc::SIGPIPE => WAS_SIGPIPE_IGNORED.load(Relaxed),
            _ => is_ignored(signal),
        });
        let ignored = ignored.fold(0, |bits, signal| bits | 1 << (signal - 1));
        let mut blocked = MaybeUninit::zeroed();
        // SAFETY: a zeroed set is valid, and no call installs code of ours.
        let blocked = unsafe {
            // While SIGCHLD is ignored, the kernel discards children's exit statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            // A write past `ulimit -f` then fails like any other, rather than killing.
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::pthread_sigmask(libc::SIG_BLOCK, null(), blocked.as_mut_ptr());
            blocked.assume_init()
        };
        Self { limits, nice: getpriority_process(None).unwrap_or(0), blocked, ignored }
    }

    /// Makes only system calls, so it may run between fork and exec.
    fn restore(&self) {
        for (resource, limit) in RAISED.into_iter().zip(self.limits) {
            let _ = setrlimit(resource, limit);
        }
        let _ = setpriority_process(None, self.nice);
        for signal in SIGNALS {
            let is_ignored = self.ignored >> (signal - 1) & 1 == 1;
            // SAFETY: neither disposition runs code of ours.
            unsafe { libc::signal(signal, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
        }
        set_blocked(&self.blocked);
    }
}

pub fn is_ignored(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: a zeroed action is valid, and the call only fills it in.
    unsafe {
        libc::sigaction(signal, null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Returns the mask that it replaced.
fn set_blocked(mask: &libc::sigset_t) -> libc::sigset_t {
    let mut before = *mask;
    // SAFETY: both pointers are to valid sets.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, mask, &mut before) };
    before
}

pub struct Exec<'a> {
    pub inherited: &'a Inherited,
    pub program: &'a CStr,
    pub arguments: &'a [CString],
    pub stdout_to_stderr: bool,
    /// Whether `/bin/sh` should run it if the kernel cannot.
    pub is_text: bool,
}

/// Forks a child that waits for one byte on the returned socket, and exits if the socket closes
/// first. Then it executes the program, which closes the socket, or sends back the errno.
pub fn fork_held(exec: Option<Exec>) -> io::Result<(Pid, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let arguments = exec.iter().flat_map(|exec| exec.arguments).map(|argument| argument.as_ptr());
    let argv: Vec<_> = arguments.chain([null()]).collect();
    let mut everything = MaybeUninit::zeroed();
    // SAFETY: a zeroed set is valid, and the call only fills it in.
    let everything = unsafe {
        libc::sigfillset(everything.as_mut_ptr());
        everything.assume_init()
    };
    // Our signal handlers must not run in the child.
    let before = set_blocked(&everything);
    // SAFETY: the child neither allocates nor takes a lock, and never returns.
    let forked = match unsafe { libc::fork() } {
        0 => hold_then_exec(ours.as_raw_fd(), theirs.as_raw_fd(), exec, &argv),
        pid => Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error),
    };
    set_blocked(&before);
    Ok((forked?, ours))
}

fn hold_then_exec(
    parents_end: RawFd,
    gate: RawFd,
    exec: Option<Exec>,
    argv: &[*const c_char],
) -> ! {
    if let Some(exec) = &exec {
        exec.inherited.restore();
    }
    let mut byte = 0u8;
    // SAFETY: this process never returns to the owners of these descriptors. `argv` ends with a
    // null pointer, and its strings and both buffers outlive the calls.
    unsafe {
        libc::close(parents_end);
        for (fd, _) in (0..).zip(&WAS_CLOSED).filter(|(_, was_closed)| was_closed.load(Relaxed)) {
            libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        }
        if exec.as_ref().is_some_and(|exec| exec.stdout_to_stderr) {
            libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO);
        }
        if let (1, Some(exec)) = (libc::read(gate, (&raw mut byte).cast(), 1), exec) {
            let execute = if exec.is_text { libc::execvp } else { libc::execv };
            execute(exec.program.as_ptr(), argv.as_ptr());
            libc::write(gate, libc::__errno_location().cast(), size_of::<c_int>());
        }
        libc::_exit(125)
    }
}

/// How a child ended, and the CPU time that it and its children used.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    pub status: ExitStatus,
    pub user: Duration,
    pub system: Duration,
}

impl Exit {
    /// As a shell reports it: 128 + N after signal N.
    pub fn code(&self) -> u8 {
        self.status.code().unwrap_or_else(|| 128 + self.status.signal().unwrap_or(0)) as u8
    }
}

/// Waits until a child has ended.
pub fn reap(pid: Pid) -> io::Result<Exit> {
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    loop {
        let (mut status, mut usage) = (0, MaybeUninit::zeroed());
        // SAFETY: a zeroed `rusage` is valid, and the call only fills in the two values.
        let (result, usage) = unsafe {
            (libc::wait4(pid.as_raw_pid(), &mut status, 0, usage.as_mut_ptr()), usage.assume_init())
        };
        if result > 0 && !libc::WIFSTOPPED(status) {
            let status = ExitStatus::from_raw(status);
            return Ok(Exit { status, user: time(usage.ru_utime), system: time(usage.ru_stime) });
        }
        let error = io::Error::last_os_error();
        if result < 0 && error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
}
