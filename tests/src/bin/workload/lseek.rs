//! The cheapest system call that carries a sequence number: gaps, repeats and disorder all show.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tripline_tests::lseek::{FIRST_FD, WORD_ADDRESS, monotonic_ns};

#[derive(clap::Args)]
pub struct Options {
    /// Calls made by each thread
    #[arg(long, default_value_t = 1000)]
    count: u64,
    /// Threads, the main one included. Thread N uses descriptor 1000 + N
    #[arg(long, default_value_t = 1)]
    threads: i32,
    /// Move to the next CPU after each call
    #[arg(long)]
    hop: bool,
    /// After each call, store its offset plus one at 0x10000000
    #[arg(long)]
    write: bool,
    /// Calls a second, for each thread
    #[arg(long)]
    rate: Option<f64>,
    /// Seek to the time, in nanoseconds of CLOCK_MONOTONIC, instead
    #[arg(long)]
    stamp: bool,
    /// Start the threads, say "workload: ready", and wait for a line of input
    #[arg(long)]
    wait: bool,
    /// Before exiting, say "workload: done" and wait for a line of input
    #[arg(long)]
    linger: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let word = options.write.then(map_word).transpose()?;
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let start = Barrier::new(options.threads.try_into()?);
    let seek = |thread| {
        start.wait();
        seek(options, FIRST_FD + thread, word, &cpus);
    };
    let began = thread::scope(|scope| -> Result<_> {
        for thread in 1..options.threads {
            scope.spawn(move || seek(thread));
        }
        if options.wait {
            crate::pause("ready")?;
        }
        let began = Instant::now();
        seek(0);
        Ok(began)
    })?;
    eprintln!("workload: elapsed_ns {}", began.elapsed().as_nanos());
    if options.linger {
        crate::pause("done")?;
    }
    Ok(())
}

fn seek(options: &Options, fd: i32, word: Option<&AtomicU64>, cpus: &[usize]) {
    let began = Instant::now();
    for offset in 0..options.count {
        if let Some(rate) = options.rate {
            let due = Duration::from_secs_f64(offset as f64 / rate);
            thread::sleep(due.saturating_sub(began.elapsed()));
        }
        let target = if options.stamp { monotonic_ns() } else { offset };
        // SAFETY: the call takes no pointer, and the descriptor is not open.
        unsafe { libc::lseek(fd, target as i64, libc::SEEK_SET) };
        if let Some(word) = word {
            word.store(offset + 1, Ordering::Relaxed);
        }
        if options.hop {
            let mut next = CpuSet::new();
            next.set(cpus[offset as usize % cpus.len()]);
            // A CPU may have been taken offline; the thread then stays where it is.
            let _ = sched_setaffinity(None, &next);
        }
    }
}

fn map_word() -> Result<&'static AtomicU64> {
    let (protection, flags) = (
        ProtFlags::READ | ProtFlags::WRITE,
        MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE | MapFlags::POPULATE,
    );
    // SAFETY: FIXED_NOREPLACE fails rather than replace a mapping.
    let page = unsafe { mmap_anonymous(WORD_ADDRESS as *mut _, 8, protection, flags) };
    let page = page.context("cannot map the watched word")?;
    // SAFETY: the page is aligned, zeroed, never unmapped and reached only through this atomic.
    Ok(unsafe { AtomicU64::from_ptr(page.cast()) })
}
