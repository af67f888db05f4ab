//! What each signal means to `trace`, `record` and `stat`.

use std::ffi::c_int;
use std::io;

use libc::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU};
use rustix::process::{Pid, Signal, getpgid, getpgrp, getpid, getsid};

use crate::sys::process::is_ignored;
use crate::sys::signals::{Catcher, Caught};

/// These ask for a stop. The kernel sends `SIGXCPU` shortly before it kills for using CPU time.
const STOPS: [c_int; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGALRM, SIGXCPU];
/// These would kill by default, like the real-time signals, and mean nothing here.
const IGNORED: [c_int; 7] = [
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGSTKFLT,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGIO,
    libc::SIGPWR,
];

/// Once this exists, only `SIGKILL` and the signals of a crash end the process.
pub struct Signals {
    catcher: Catcher,
    taken: Option<Signal>,
}

/// A signal that asks for a stop.
#[derive(Clone, Copy)]
pub struct StopSignal(Caught);

impl Signals {
    /// `taken` is a signal that the caller handles itself. One that was ignored at the start, as
    /// under `nohup`, stays so, except that a script can still interrupt its background job.
    pub fn catch(taken: Option<Signal>) -> io::Result<Self> {
        let all = STOPS.into_iter().chain(IGNORED).chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
        let wanted =
            all.filter(|&signal| matches!(signal, SIGINT | SIGTERM) || !is_ignored(signal));
        Ok(Self { catcher: Catcher::new(wanted)?, taken })
    }

    pub async fn next(&self) -> StopSignal {
        loop {
            let caught @ Caught { number, .. } = self.catcher.next().await;
            if STOPS.contains(&number) {
                return StopSignal(caught);
            } else if self.taken.map(Signal::as_raw) != Some(number) {
                log::warn!("ignoring signal {number}; SIGINT or SIGTERM stops Tripline");
            }
        }
    }
}

impl StopSignal {
    /// Returns the signal to pass on to a launched command. Tripline's own CPU limit is not passed on.
    pub fn for_command(self) -> Option<Signal> {
        match self.0.number {
            SIGXCPU => None,
            SIGALRM => Some(Signal::TERM),
            number => Signal::from_named_raw(number),
        }
    }

    /// Whether a terminal has sent it to this process too. Keys signal the whole foreground group
    /// (`__isig` in `n_tty.c`), but a hangup only the session's leader (`tty_signal_session_leader`).
    pub fn has_reached(self, pid: u32) -> bool {
        let is_for_group = match self.0.number {
            SIGINT | SIGQUIT => true,
            SIGHUP => getsid(None) != Ok(getpid()),
            _ => false,
        };
        self.0.is_from_kernel && is_for_group && getpgid(Pid::from_raw(pid as i32)) == Ok(getpgrp())
    }
}
