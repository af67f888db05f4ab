//! Waiting for a descriptor in the runtime.

use std::os::fd::AsFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// For a pidfd, when its process has ended. A descriptor can have one waiter at a time.
pub async fn readable(fd: impl AsFd) {
    // SAFETY: the borrow keeps the descriptor open for as long as it is registered.
    match unsafe { AsyncFd::register_with_interest(fd.as_fd(), Interest::READABLE) } {
        Ok(registered) => drop(registered.readable().await),
        Err(error) => log::warn!("cannot wait for a descriptor: {error}"),
    }
}
