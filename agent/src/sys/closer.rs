//! Closing descriptors after this process has gone.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;

use super::detached;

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

fn close_in_background(
    mut descriptors: Vec<OwnedFd>,
    commands: Option<&Commands>,
) -> io::Result<()> {
    if descriptors.is_empty() {
        commands.into_iter().for_each(write);
        return Ok(());
    }
    // The pipe ends once our copies are closed, so that the child's are the last.
    let (ours_closed, writer) = io::pipe()?;
    let mut open_fds: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    open_fds.push(ours_closed.as_raw_fd());
    open_fds.extend(commands.map(|(file, _)| file.as_raw_fd()));
    detached::run(c"tripline-close", open_fds, || {
        let _ = rustix::io::retry_on_intr(|| rustix::io::read(&ours_closed, &mut [0]));
        descriptors.clear();
        commands.into_iter().for_each(write);
    })?;
    drop((descriptors, writer));
    Ok(())
}
