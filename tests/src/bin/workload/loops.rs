//! Tight loops around one kernel path each.

use std::fs::File;
use std::io::{self, Read, Write};
use std::thread;

use anyhow::{Result, ensure};
use rustix::process::{WaitOptions, wait};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use tripline_tests::lseek::FIRST_FD;

pub fn open_missing(count: u32) -> Result<()> {
    for _ in 0..count {
        ensure!(File::open("/usr/share/tripline/no-such-file.conf").is_err(), "the file exists");
    }
    Ok(())
}

pub fn ping_pong(count: u32) -> Result<()> {
    // Across CPUs, waking an idle one would cost more than the events, and vary more.
    let mut here = CpuSet::new();
    here.set(sched_getcpu());
    sched_setaffinity(None, &here)?;
    let ((mut pings, mut ping), (mut pongs, mut pong)) = (io::pipe()?, io::pipe()?);
    thread::spawn(move || while pings.read_exact(&mut [0]).and(pong.write_all(&[0])).is_ok() {});
    for _ in 0..count {
        ping.write_all(&[0])?;
        pongs.read_exact(&mut [0])?;
    }
    Ok(())
}

/// Child N seeks once, to offset N.
pub fn fork_storm(count: u32) -> Result<()> {
    for child in 0..count {
        // SAFETY: this process has one thread, and the child makes only system calls.
        unsafe {
            if libc::fork() == 0 {
                libc::lseek(FIRST_FD, child.into(), libc::SEEK_SET);
                libc::_exit(0);
            }
        }
        wait(WaitOptions::empty())?;
    }
    Ok(())
}
