//! Monitors open counters: it reopens those that the kernel has ended, and marks what they missed.

use std::os::fd::AsFd;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::counters::{Error, Missed};
use super::counting::Counting;
use super::execs::ExecMonitor;
use super::results;
use crate::capture::Clock;
use crate::host::cgroup::monitor::CgroupMonitor;
use crate::host::cpus::hotplug::HotplugMonitor;
use crate::perf::abi;
use crate::perf::trap_rate::TrapRate;
use crate::spec::scope::{Scope, Tasks};
use crate::sys::readiness::{or_never, readable};

/// Reading a count interrupts the thread that it is on.
const RATE_INTERVAL: u64 = 500_000_000;
const RATE_REMEDY: &str = "count for a shorter time. Its other counts and its times are inflated";

pub struct CounterMonitor {
    /// Counters on CPUs have `hotplug` and `cgroups`, and counters on tasks have `execs`.
    hotplug: Option<HotplugMonitor>,
    cgroups: Option<CgroupMonitor>,
    pub(super) execs: Option<ExecMonitor>,
    /// How often the cgroup has been announced as made and not yet been counted in. The
    /// announcement can also come after that, which takes this below zero.
    uncounted_cgroups: i64,
    /// The row and the trap rate of each watchpoint.
    trap_rates: Vec<(usize, TrapRate)>,
    rates_read: u64,
    clock: Clock,
    every: Duration,
    due: Instant,
}

impl CounterMonitor {
    /// Call it before a launched command is released.
    pub fn new(counting: &Counting, scope: &Scope, every: Duration) -> Self {
        let cgroups = match &scope.tasks {
            Tasks::Cgroup(path) => CgroupMonitor::of_cgroup(path)
                .inspect_err(|error| log::debug!("cannot listen for a new cgroup: {error}"))
                .ok(),
            _ => None,
        };
        let execs =
            (!scope.is_per_cpu()).then(|| ExecMonitor::follow(scope)).and_then(|followed| {
                let warn = |error: &_| {
                    log::warn!("a setuid program would go uncounted, and unnoticed: {error:#}")
                };
                followed.inspect_err(warn).ok()
            });
        let (clock, rows) = (Clock::new(), counting.rows.iter().enumerate());
        let now = clock.now();
        // A watchpoint on a named variable has no attribute yet.
        let watchpoints = rows
            .filter(|(_, row)| row.attr.is_none_or(|attr| attr.type_ == abi::PERF_TYPE_BREAKPOINT));
        Self {
            hotplug: scope.is_per_cpu().then(HotplugMonitor::listen),
            cgroups,
            execs,
            uncounted_cgroups: 0,
            trap_rates: watchpoints.map(|(at, row)| (at, TrapRate::new(&row.name, now))).collect(),
            rates_read: now,
            clock,
            every,
            due: Instant::now() + every,
        }
    }

    /// Waits until there may be something for [`Self::poll`] to do.
    pub async fn next(&mut self) {
        let arrived = self.hotplug.as_ref().map(|hotplug| async {
            while !hotplug.take() {
                or_never(hotplug.socket.as_ref().map(readable)).await;
            }
        });
        let news = self.cgroups.as_ref().map(|cgroups| cgroups.inotify.as_fd());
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
    pub fn poll(&mut self, counting: &mut Counting, is_last: bool) -> Result<(), Error> {
        if let Some(execs) = &mut self.execs {
            execs.poll(&mut counting.counters, &counting.variable_rows, None);
        }
        let made = self.cgroups.as_ref().map_or(Ok(None), CgroupMonitor::take)?.unwrap_or(0);
        let has_moved = counting.counters.revive()?;
        self.uncounted_cgroups += i64::from(made) - i64::from(has_moved);
        if self.uncounted_cgroups > 0 {
            counting.counters.mark(Missed::Cgroup, |_| true);
        }
        self.uncounted_cgroups = if has_moved { self.uncounted_cgroups.clamp(-1, 0) } else { 0 };

        let now = self.clock.now();
        if !self.trap_rates.is_empty() && (is_last || now >= self.rates_read + RATE_INTERVAL) {
            self.rates_read = now;
            let totals = results::over_cpus(&counting.counters.read()?);
            self.trap_rates.retain_mut(|(row, rate)| {
                let Some(traps) = totals.get(&(*row, None)) else { return false };
                rate.observe(traps.value, now, RATE_REMEDY);
                !rate.has_warned()
            });
        }
        Ok(())
    }
}
