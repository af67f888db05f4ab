//! Waiting for a descriptor in the runtime.

use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Whether [`readable`] would return at once. A hangup counts.
pub fn is_readable(fd: impl AsFd) -> bool {
    let mut fds = [PollFd::new(&fd, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default()))) == Ok(1)
}

/// Waits until it is readable: for a pidfd, until its process has ended.
/// A descriptor can have one waiter at a time.
pub async fn readable(fd: impl AsFd) {
    // SAFETY: the borrow keeps the descriptor open for as long as it is registered.
    match unsafe { AsyncFd::register_with_interest(fd.as_fd(), Interest::READABLE) } {
        Ok(registered) => drop(registered.readable().await),
        Err(error) => log::warn!("cannot wait for a descriptor: {error}"),
    }
}

/// Awaits a future if there is one, and otherwise never completes.
pub async fn or_never<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}
