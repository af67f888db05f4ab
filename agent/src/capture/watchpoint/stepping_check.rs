//! Detects the arm64 kernels on which a breakpoint with a program traps its thread for ever.
//!
//! That CPU traps before the instruction, and the kernel must then step over it. Before Linux 6.6
//! and its backports it does not if a program is attached.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::capture::{Capture, Error};
use crate::perf;
use crate::perf::Request;
use crate::spec::event::{Access, Rate};

impl Capture {
    /// Tries it on this thread, with another standing by to remove the breakpoint.
    pub(crate) fn check_stepping(&mut self) -> Result<(), Error> {
        if cfg!(target_arch = "x86_64") || !self.watchpoints.is_empty() {
            return Ok(());
        }
        let word = AtomicU64::new(0);
        let address = word.as_ptr().addr() as u64;
        let request = Request::breakpoint("a trial watch", address, 8, Access::Write);
        let event = perf::open(&request.rate(Rate::Period(1)))?;
        event
            .set_bpf(self.object.instance("tl_watch_trial", &self.settings, None, None)?.as_fd())?;
        event.enable()?;
        let hits = || event.read::<1>().map_or(u64::MAX, |[count]| count);
        std::thread::scope(|threads| {
            threads.spawn(|| {
                while word.load(SeqCst) == 0 && hits() < 2 {
                    std::thread::sleep(Duration::from_micros(200));
                }
                event.disable()
            });
            word.store(1, SeqCst);
        });
        if hits() < 2 { Ok(()) } else { Err(Error::NoStepping) }
    }
}
