//! Closing descriptors after this process has gone.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;

/// The last close of a tracepoint's perf event waits tens of milliseconds for the kernel. Dropping
/// these leaves that to a detached process, which holds nothing else and does nothing else.
#[derive(Default)]
pub struct SlowToClose(pub Vec<OwnedFd>);

impl Drop for SlowToClose {
    fn drop(&mut self) {
        close_then_write(std::mem::take(&mut self.0), None);
    }
}

/// A file, and lines to write to it that it refuses while the descriptors are open.
pub type Commands = (OwnedFd, Vec<String>);

pub fn close_then_write(descriptors: Vec<OwnedFd>, commands: Option<Commands>) {
    if let Err(error) = close_in_background(descriptors, commands.as_ref()) {
        log::debug!("detached in the foreground: {error}");
        commands.iter().for_each(write);
    }
}

/// Allocates nothing, so that a forked child can call it.
fn write((file, lines): &Commands) {
    // Any other fork of the agent has the descriptors too, for a moment.
    let mut pauses = 0..1000;
    for line in lines {
        while rustix::io::write(file, line.as_bytes()) == Err(Errno::BUSY)
            && pauses.next().is_some()
        {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn close_in_background(descriptors: Vec<OwnedFd>, commands: Option<&Commands>) -> io::Result<()> {
    if descriptors.is_empty() {
        commands.into_iter().for_each(write);
        return Ok(());
    }
    // The pipe ends once our copies are closed, so that the child's are the last.
    let (ours_closed, writer) = io::pipe()?;
    let mut kept: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    kept.push(ours_closed.as_raw_fd());
    kept.extend(commands.map(|(file, _)| file.as_raw_fd()));
    kept.sort_unstable();
    // SAFETY: the child makes only system calls, and never returns to its descriptors' owners.
    unsafe {
        match libc::fork() {
            0 => {}
            ..0 => return Err(io::Error::last_os_error()),
            child => {
                libc::waitpid(child, std::ptr::null_mut(), 0);
                drop((descriptors, writer));
                return Ok(());
            }
        }
        // An orphan leaves no zombie with a service that goes on running.
        if libc::fork() != 0 {
            libc::_exit(0);
        }
        libc::setsid();
        libc::chdir(c"/".as_ptr());
        libc::prctl(libc::PR_SET_NAME, c"tripline-close".as_ptr());
        let mut first = 0;
        for &fd in kept.iter().chain(&[i32::MAX]) {
            if first < fd {
                libc::syscall(libc::SYS_close_range, first, fd - 1, 0);
            }
            first = fd.saturating_add(1);
        }
        // A sandbox may forbid close_range, and the read must still end.
        libc::close(writer.as_raw_fd());
        libc::read(ours_closed.as_raw_fd(), (&raw mut first).cast(), 1);
        if let Some(commands) = commands {
            descriptors.iter().for_each(|it| _ = libc::close(it.as_raw_fd()));
            write(commands);
        }
        libc::_exit(0)
    }
}
