//! Catching signals together with their origin, which tokio does not pass on.

use std::ffi::c_int;
use std::io;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use rustix::net::{SendFlags, send};

#[derive(Clone, Copy, Debug)]
pub struct Caught {
    pub number: c_int,
    /// The kernel sent it, as it does for a key at a terminal, rather than a process.
    pub is_from_kernel: bool,
}

pub struct Catcher(tokio::net::UnixDatagram);

impl Catcher {
    /// Catches them for the rest of the process's life. Must be called inside the runtime.
    pub fn new(numbers: impl IntoIterator<Item = c_int>) -> io::Result<Self> {
        let (reader, writer) = UnixDatagram::pair()?;
        reader.set_nonblocking(true)?;
        let writer = Arc::new(writer);
        for number in numbers {
            let writer = writer.clone();
            let handler = move |info: &libc::siginfo_t| {
                let message = [number as u8, (info.si_code == libc::SI_KERNEL).into()];
                let _ = send(&writer, &message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            };
            // SAFETY: the handler makes one system call, and neither allocates nor takes a lock.
            unsafe { signal_hook_registry::register_sigaction(number, handler) }?;
        }
        tokio::net::UnixDatagram::from_std(reader).map(Self)
    }

    /// Waits for the next signal. Cancelling the wait loses none.
    pub async fn next(&self) -> Caught {
        let mut message = [0; 2];
        if let Err(error) = self.0.recv(&mut message).await {
            log::warn!("cannot wait for signals: {error}");
            return std::future::pending().await;
        }
        Caught { number: message[0].into(), is_from_kernel: message[1] != 0 }
    }
}
