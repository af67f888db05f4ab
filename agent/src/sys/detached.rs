//! Work in a process of its own, which the agent's exit does not wait for.

use std::ffi::CStr;
use std::io;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `work` in an orphan that has only the descriptors in `open_fds`, and may use no others of
/// the agent's. It may allocate, since the C library's `fork` takes care of the allocator's locks,
/// but any other lock may be held for ever by a thread that was left behind.
pub fn run(name: &CStr, mut open_fds: Vec<RawFd>, work: impl FnOnce()) -> io::Result<()> {
    open_fds.sort_unstable();
    // SAFETY: the child never returns to its descriptors' owners.
    unsafe {
        match libc::fork() {
            0 => {}
            ..0 => return Err(io::Error::last_os_error()),
            child => {
                let mut status = 0;
                libc::waitpid(child, &mut status, 0);
                return if status == 0 { Ok(()) } else { Err(io::Error::other("cannot fork")) };
            }
        }
        // An orphan leaves no zombie with a service that goes on running.
        match libc::fork() {
            0 => {}
            child => libc::_exit((child < 0).into()),
        }
        libc::setsid();
        libc::chdir(c"/".as_ptr());
        libc::prctl(libc::PR_SET_NAME, name.as_ptr());
        let mut first = 0;
        for &fd in open_fds.iter().chain(&[i32::MAX]) {
            // A sandbox may forbid close_range.
            if first < fd && libc::syscall(libc::SYS_close_range, first, fd - 1, 0) != 0 {
                let end = libc::sysconf(libc::_SC_OPEN_MAX).min(fd.into()) as i32;
                (first..end).for_each(|other| _ = libc::close(other));
            }
            first = fd.saturating_add(1);
        }
        log::set_max_level(log::LevelFilter::Off);
        let _ = catch_unwind(AssertUnwindSafe(work));
        libc::_exit(0)
    }
}
