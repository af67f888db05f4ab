//! Looks after open counters: reopens those that the kernel has ended, and marks what they missed.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::Counting;
use super::counters::Missed;
use super::execs::Execs;
use crate::capture::Clock;
use crate::host::hotplug::Arrivals;
use crate::host::starts::Starts;
use crate::perf::abi;
use crate::perf::trap_rate::TrapRate;
use crate::spec::scope::{Scope, Tasks};
use crate::sys::readiness::{or_never, readable};

/// Reading a count interrupts the thread that it is on.
const RATE_INTERVAL: u64 = 500_000_000;
const RATE_REMEDY: &str = "count for a shorter time. Its other counts and its times are inflated";

pub struct CounterMonitor {
    /// These two are for counters on CPUs, and the third for those on tasks.
    arrivals: Option<Arrivals>,
    starts: Option<Starts>,
    pub(super) execs: Option<Execs>,
    /// How often the cgroup has been announced as made and not yet been counted in. The
    /// announcement can also come after that, which takes this below zero.
    uncounted_cgroups: i64,
    /// By row, for watches.
    trap_rates: Vec<(usize, TrapRate)>,
    rates_read: u64,
    clock: Clock,
    every: Duration,
    due: Instant,
}

impl CounterMonitor {
    /// Call it before a launched command is released.
    pub fn new(counting: &Counting, scope: &Scope, every: Duration) -> Self {
        let starts = match &scope.tasks {
            Tasks::Cgroup(path) => Starts::of_cgroup(path)
                .inspect_err(|error| log::debug!("cannot listen for a new cgroup: {error}"))
                .ok(),
            _ => None,
        };
        let execs = (!scope.is_per_cpu()).then(|| Execs::follow(scope)).and_then(|followed| {
            let warn = |error: &_| {
                log::warn!("a setuid program would go uncounted, and unnoticed: {error:#}")
            };
            followed.inspect_err(warn).ok()
        });
        let (clock, rows) = (Clock::new(), counting.rows.iter().enumerate());
        let now = clock.now();
        // A watch on a named variable has no attribute yet.
        let watchpoints =
            rows.filter(|(_, row)| row.attr.is_none_or(|it| it.type_ == abi::PERF_TYPE_BREAKPOINT));
        Self {
            arrivals: scope.is_per_cpu().then(Arrivals::listen),
            starts,
            execs,
            uncounted_cgroups: 0,
            trap_rates: watchpoints.map(|(at, row)| (at, TrapRate::new(&row.name, now))).collect(),
            rates_read: now,
            clock,
            every,
            due: Instant::now() + every,
        }
    }

    /// Waits until there may be something to tend.
    pub async fn next(&mut self) {
        let arrived = self.arrivals.as_ref().map(|arrivals| async {
            while !arrivals.take() {
                or_never(arrivals.socket.as_ref().map(readable)).await;
            }
        });
        let news = self.starts.as_ref().map(|it| it.inotify.as_fd());
        let news = news.or(self.execs.as_ref().map(AsFd::as_fd));
        let either = async {
            tokio::select! {
                () = or_never(arrived) => {}
                () = or_never(news.map(readable)) => {}
            }
        };
        let _ = timeout_at(self.due, either).await;
        self.due = Instant::now() + self.every;
    }

    /// Call it after each [`Self::next`], and just before counting ends.
    pub fn tend(&mut self, counting: &mut Counting, is_last: bool) -> io::Result<()> {
        if let Some(execs) = &mut self.execs {
            execs.tend(counting, None);
        }
        let made = self.starts.as_ref().map_or(Ok(None), Starts::take)?.unwrap_or(0);
        let has_moved = counting.counters.revive()?;
        self.uncounted_cgroups += i64::from(made) - i64::from(has_moved);
        if self.uncounted_cgroups > 0 {
            counting.counters.mark(Missed::Cgroup, |_| true);
        }
        self.uncounted_cgroups = if has_moved { self.uncounted_cgroups.clamp(-1, 0) } else { 0 };

        let now = self.clock.now();
        if !self.trap_rates.is_empty() && (is_last || now >= self.rates_read + RATE_INTERVAL) {
            self.rates_read = now;
            let totals = crate::stat::tally::over_cpus(&counting.counters.read()?);
            self.trap_rates.retain_mut(|(row, rate)| {
                let Some(traps) = totals.get(&(*row, None)) else { return false };
                rate.observe(traps.value, now, RATE_REMEDY);
                !rate.has_warned()
            });
        }
        Ok(())
    }
}
