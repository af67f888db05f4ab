//! Arms watchpoints: hardware breakpoints on data or code.
//!
//! [`Capture::attach_watchpoint`] decides where one is opened, and [`Sampler::open`] takes the
//! debug registers. One on a heap object is armed later, in [`heap`]. The program that runs at each
//! trap is in `agent-ebpf/src/source/watchpoint`.

pub mod backoff;
pub mod heap;
pub mod maintenance;
pub mod step_over;
pub mod stepping_check;
pub mod variables;

use std::os::fd::AsFd;

use tripline_common::settings::{Settings, scope};
use tripline_common::watchpoint::{MAX_HEAP_WATCHPOINTS, is};

use self::backoff::Backoff;
use self::heap::HeapWatchpoint;
use self::maintenance::MaintainedWatchpoint;
use self::step_over::StepOver;
use self::variables::{requests, value_len};
use super::sampler::maintenance::MaintainedSampler;
use super::sampler::withheld::Reach;
use super::sampler::{Sampler, SamplerScope, exec_removal};
use super::{Capture, Clock, Error};
use crate::host::process::threads;
use crate::host::process::threads::Lineage;
use crate::perf::Request;
use crate::perf::trap_rate::TrapRate;
use crate::plan::event::{Origin, PlannedEvent};
use crate::plan::resolve::watchpoint::{PlannedWatchpoint, WatchedAddress};
use crate::spec::event::Access;
use crate::spec::scope::Tasks;
use crate::sys::bpf;

const HOOKS: [(&str, &str); 3] = [
    ("tl_watch_fork", "sched_wakeup_new"),
    ("tl_watch_exec", "sched_process_exec"),
    ("tl_watch_exit", "sched_process_exit"),
];

/// Whether the program's read of the value is itself a hit that the kernel counts. x86 turns
/// breakpoints off while it handles one from kernel mode, and arm64 while it handles any.
fn counts_own_reads(watchpoint: &PlannedWatchpoint) -> bool {
    let attr = &watchpoint.request.attr;
    cfg!(target_arch = "x86_64")
        && attr.bp_type == Access::ReadWrite as u32
        && attr.exclude_kernel() == 0
}

fn inherited(watchpoint: &PlannedWatchpoint) -> Request {
    watchpoint.request.clone().with(|attr| attr.set_inherit(1))
}

fn addresses(watchpoint: &PlannedWatchpoint) -> Vec<u64> {
    match &watchpoint.address {
        &WatchedAddress::Address(address) | &WatchedAddress::Kernel(address) => vec![address],
        WatchedAddress::Processes(places) => places.iter().map(|&(_, address)| address).collect(),
        WatchedAddress::Pending | WatchedAddress::Heap { .. } => vec![],
    }
}

/// Whether another watchpoint shares a byte with this one, so that its program adds to the count.
fn overlaps_another(watchpoint: &PlannedWatchpoint, planned: &[PlannedEvent]) -> bool {
    let overlaps = |other: &PlannedWatchpoint| {
        let (own, theirs) = (watchpoint.request.attr.bp_len, other.request.attr.bp_len);
        let meet = |a: u64, b: u64| a.wrapping_sub(b) < theirs || b.wrapping_sub(a) < own;
        addresses(watchpoint).iter().any(|&a| addresses(other).iter().any(|&b| meet(a, b)))
    };
    planned
        .iter()
        .filter(|event| matches!(&event.origin, Origin::Watchpoint(other) if overlaps(other)))
        .count()
        > 1
}

impl Capture {
    /// Loads a watchpoint's program and arms it. `planned` is all of the capture's events.
    pub(super) fn attach_watchpoint(
        &mut self,
        event: &PlannedEvent,
        number: u16,
        watchpoint: &PlannedWatchpoint,
        planned: &[PlannedEvent],
    ) -> Result<(), Error> {
        if let WatchedAddress::Pending = watchpoint.address {
            return Ok(());
        }
        self.check_stepping()?;
        let heap_index = heap::triggers(planned).position(|(name, ..)| name == event.ty.name);
        if heap_index >= Some(MAX_HEAP_WATCHPOINTS) {
            return Err(Error::TooManyHeapWatchpoints);
        }
        let mut settings = self.settings_for(number, event);
        describe(watchpoint, &mut settings)?;
        settings.watchpoint.heap = heap_index.map_or(0, |index| index as u16 + 1);
        let program = self.object.instance("tl_watch", &settings, event.filter.as_ref(), None)?;
        settings.features = 0;
        let in_kernel = settings.watchpoint.flags & is::IN_KERNEL != 0;
        if cfg!(target_arch = "aarch64")
            && !in_kernel
            && watchpoint.request.attr.exclude_kernel() == 0
            && settings.watchpoint.len != 0
        {
            let name = &event.ty.name;
            log::info!("arm64 does not report the kernel's own accesses to {name}, as in read(2)");
        }
        for (hook, tracepoint) in HOOKS.into_iter().filter(|_| !in_kernel) {
            self.hook(hook, tracepoint, &settings)?;
        }

        let (mut sampler, mut heap) = (Sampler::new(number, program), None);
        let is_on_cpus = in_kernel
            || self.scope.is_per_cpu() && matches!(watchpoint.address, WatchedAddress::Address(_));
        match &watchpoint.address {
            WatchedAddress::Processes(places) => {
                for &(pid, address) in places {
                    let lineage = Lineage::of(pid, &self.scope).only_forks();
                    match self.variables()?.arm(
                        &mut sampler,
                        &watchpoint.request,
                        lineage,
                        address,
                        0,
                    ) {
                        // A worker may exit, or run another program, at any time.
                        Err(error @ Error::Unreadable { .. }) if pid != places[0].0 => {
                            log::debug!("process {pid} has left: {error}");
                        }
                        armed => armed?,
                    }
                }
            }
            WatchedAddress::Heap { route, .. } => {
                heap = heap_index
                    .map(|index| HeapWatchpoint::new(self, index, watchpoint, route))
                    .transpose()?;
            }
            // Writes on every CPU, by any task, are the next hit's `old`.
            &WatchedAddress::Kernel(address) => {
                sampler.open(&requests(&watchpoint.request, address)?, SamplerScope::Cpus(None))?;
            }
            WatchedAddress::Address(_) if is_on_cpus => {
                sampler
                    .open(std::slice::from_ref(&watchpoint.request), SamplerScope::Cpus(None))?;
            }
            WatchedAddress::Pending => return Ok(()),
            WatchedAddress::Address(_) => {
                self.notice_dropped_events(number)?;
                let request = [inherited(watchpoint)];
                for pid in threads::processes_of(self.scope.ids()) {
                    sampler.open(&request, SamplerScope::Process(Lineage::of(pid, &self.scope)))?;
                    if !matches!(self.scope.tasks, Tasks::Command(_)) {
                        self.seed(number, watchpoint, pid)?;
                    }
                }
            }
        }
        if in_kernel {
            let seed = self.object.instance("tl_watch_seed", &settings, None, None)?;
            bpf::run(seed.as_fd(), None)?;
        }
        sampler.enable()?;
        let is_countable = !(counts_own_reads(watchpoint) && overlaps_another(watchpoint, planned));
        let backoff = match self.settings.rate_limit.interval {
            0 => None,
            interval => Some(Backoff::new(&event.ty.name, self.variables()?, interval)),
        };
        // On a process it covers every thread and child, in scope or not.
        let covers_other_tasks = if is_on_cpus {
            self.settings.session.scope != scope::ALL
        } else {
            !self.scope.inherit
        };
        let reach = if covers_other_tasks { Reach::Wider } else { Reach::Scope };
        self.watchpoints.push(MaintainedWatchpoint {
            base: MaintainedSampler::new(&event.ty.name, sampler, is_countable.then_some(reach)),
            heap,
            backoff,
            trap_rate: TrapRate::new(&event.ty.name, Clock::new().now()),
            step_over: StepOver::default(),
            blind_since: None,
        });
        Ok(())
    }

    /// Arms the watchpoints that were waiting for a launched command to reach its entry point.
    /// `planned` is the capture's events, with those resolved.
    pub fn attach_at_entry(&mut self, planned: Vec<PlannedEvent>, pid: u32) -> Result<(), Error> {
        let before = std::mem::take(&mut self.events);
        for (number, (event, before)) in (0..).zip(planned.iter().zip(before)) {
            let (Origin::Watchpoint(watchpoint), Origin::Watchpoint(before)) =
                (&event.origin, before.origin)
            else {
                continue;
            };
            match before.address {
                WatchedAddress::Pending => {
                    self.attach_watchpoint(event, number, watchpoint, &planned)?
                }
                WatchedAddress::Address(_) => {
                    self.seed(number, watchpoint, pid)?;
                    self.rearm_if_dropped(number, watchpoint, pid)?;
                }
                WatchedAddress::Kernel(_)
                | WatchedAddress::Processes(_)
                | WatchedAddress::Heap { .. } => {}
            }
        }
        self.events = planned;
        Ok(())
    }

    /// A watchpoint by address is armed before the command's exec, which a setuid program's does
    /// not survive.
    fn rearm_if_dropped(
        &mut self,
        number: u16,
        watchpoint: &PlannedWatchpoint,
        pid: u32,
    ) -> Result<(), Error> {
        if let Some(armed) =
            self.watchpoints.iter_mut().find(|armed| armed.base.sampler.number == number)
            && let Some(since) = exec_removal::take(&self.shared, number)
        {
            armed.blind_since = Some(since);
            let sampler = &mut armed.base.sampler;
            sampler.close();
            sampler.open(&[inherited(watchpoint)], SamplerScope::Process(Lineage::alone(pid)))?;
            sampler.enable()?;
        }
        Ok(())
    }
}

fn describe(watchpoint: &PlannedWatchpoint, settings: &mut Settings) -> Result<(), Error> {
    let mut is_spread = matches!(watchpoint.address, WatchedAddress::Heap { .. });
    if !matches!(watchpoint.address, WatchedAddress::Address(_)) {
        for address in addresses(watchpoint) {
            is_spread |= requests(&watchpoint.request, address)?.len() > 1;
        }
    }
    let (address, place) = match watchpoint.address {
        WatchedAddress::Address(address) if address >> 63 == 0 => (address, 0),
        WatchedAddress::Address(address) | WatchedAddress::Kernel(address) => {
            (address, is::IN_KERNEL)
        }
        WatchedAddress::Processes(_) | WatchedAddress::Pending | WatchedAddress::Heap { .. } => {
            (0, is::NAMED)
        }
    };
    let flag = |flag, is_set: bool| flag * u16::from(is_set);
    settings.watchpoint.address = address;
    settings.watchpoint.len = value_len(&watchpoint.request) as u32;
    settings.watchpoint.flags =
        place | flag(is::SPREAD, is_spread) | flag(is::SELF_COUNTING, counts_own_reads(watchpoint));
    Ok(())
}
