//! Experiments on a refused request.

use rustix::io::Errno;

use super::Refuser;
use crate::host::cpus;
use crate::host::kernel::pmu::{Pmu, Pmus};
use crate::host::kernel::policy::Policy;
use crate::perf::{OpenError, Request, Target, abi};

/// No PMU has this type, so only the checks before the driver can give anything but ENOENT.
pub(super) const NO_SUCH_TYPE: u32 = 0x7fff_ffff;

pub(super) struct Experiment<'a> {
    pub error: &'a OpenError,
    /// Opens a group and closes it again.
    pub open: &'a dyn Fn(&[Request]) -> Result<(), Errno>,
    pub reaches_kernel: bool,
    pub pmus: Pmus,
    pub policy: Policy,
}

impl Experiment<'_> {
    pub fn request(&self) -> &Request {
        &self.error.request
    }

    pub fn errno(&self) -> Errno {
        self.error.errno
    }

    /// Repeats the request, changed, behind the rest of its group.
    fn in_group(&self, change: impl FnOnce(&mut Request)) -> Result<(), Errno> {
        let mut request = self.request().clone();
        change(&mut request);
        (self.open)(&[&self.error.group[..], &[request]].concat())
    }

    /// Whether the request, changed, opens on its own.
    pub fn opens(&self, change: impl FnOnce(&mut Request)) -> bool {
        let mut request = self.request().clone();
        change(&mut request);
        (self.open)(&[request]).is_ok()
    }

    /// The PMU that the request is for.
    pub fn pmu(&self) -> Option<Pmu> {
        let attr = &self.request().attr;
        let only_core = || self.pmus.cores().into_iter().next();
        match (attr.type_, (attr.config >> abi::PERF_PMU_TYPE_SHIFT) as u32) {
            (abi::PERF_TYPE_HARDWARE | abi::PERF_TYPE_HW_CACHE, 0) => only_core(),
            (abi::PERF_TYPE_HARDWARE | abi::PERF_TYPE_HW_CACHE, type_) => self.pmus.of_type(type_),
            (abi::PERF_TYPE_RAW, _) => self.pmus.of_type(attr.type_).or_else(only_core),
            (type_, _) => self.pmus.of_type(type_),
        }
    }

    /// Moves a request to a whole CPU that its PMU serves.
    pub fn on_a_cpu(&self, request: &mut Request, target: Target) {
        let served = || self.pmu().and_then(|pmu| pmu.cpus()).or_else(|| cpus::online().ok());
        request.cpu = request.cpu.or_else(|| served()?.first().copied());
        request.target = target;
    }

    fn opens_only_on_a_cpu(&self) -> bool {
        !self.opens(|_| {}) && self.opens(|request| self.on_a_cpu(request, Target::Everything))
    }

    /// Whether it is an uncore event for a task, which the kernel refuses after the driver has
    /// accepted it.
    pub fn is_uncore_for_a_task(&self) -> bool {
        self.pmu().is_some_and(|pmu| pmu.is_uncore()) && self.opens_only_on_a_cpu()
    }

    /// `perf_event_open` makes generic checks, calls the driver, and makes more generic checks.
    pub fn refuser(&self) -> Refuser {
        let errno = self.errno();
        if !self.reaches_kernel || matches!(errno, Errno::MFILE | Errno::NFILE | Errno::SRCH) {
            return Refuser::Generic;
        }
        match self.in_group(|request| request.attr.type_ = NO_SUCH_TYPE) {
            Err(Errno::NOENT) => {}
            before if before == Err(errno) => return Refuser::Generic,
            _ => return Refuser::Unknown,
        }
        let Some(pmu) = self.pmu() else {
            return if errno == Errno::NOENT { Refuser::Generic } else { Refuser::Unknown };
        };
        if pmu.is_uncore() {
            // The cgroup experiment says nothing here: these PMUs take no cgroups.
            return if self.is_uncore_for_a_task() { Refuser::Generic } else { Refuser::Unknown };
        }
        if pmu.type_ == abi::PERF_TYPE_BREAKPOINT && self.is_about_the_watchpoint() {
            return Refuser::Driver(pmu.name);
        }
        match self.in_group(|request| self.on_a_cpu(request, Target::ClosedCgroup)) {
            Err(Errno::BADF) if self.in_group(|_| {}) != Err(errno) => Refuser::Unknown,
            // The experiment moved it from a task to a CPU, and only a driver can mind that.
            Err(Errno::BADF) if errno == Errno::INVAL && self.opens_only_on_a_cpu() => {
                Refuser::Driver(pmu.name)
            }
            Err(Errno::BADF) => Refuser::Generic,
            Err(driver) if driver == errno && self.cgroup_experiment_works() => {
                Refuser::Driver(pmu.name)
            }
            _ => Refuser::Unknown,
        }
    }

    /// Only the driver hands out slots, or reads a watchpoint's address, length and access. This
    /// spares the cgroup experiment, which needs a slot that no task on the machine is using.
    fn is_about_the_watchpoint(&self) -> bool {
        let plain = |Request { attr, .. }: &mut Request| {
            (attr.bp_addr, attr.bp_len, attr.bp_type) = (0x1000, 1, abi::HW_BREAKPOINT_W);
        };
        self.errno() == Errno::NOSPC || (self.opens(plain) && !self.opens(|_| {}))
    }

    /// A kernel without cgroup events answers EINVAL whatever the driver thinks.
    fn cgroup_experiment_works(&self) -> bool {
        let mut control = harmless_request();
        self.on_a_cpu(&mut control, Target::ClosedCgroup);
        (self.open)(&[control]) == Err(Errno::BADF)
    }
}

/// A request that needs the fewest privileges of all.
pub(super) fn harmless_request() -> Request {
    Request::software("dummy:u", abi::PERF_COUNT_SW_DUMMY).with(|attr| attr.set_exclude_kernel(1))
}
