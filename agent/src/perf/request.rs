//! A perf event to open, and where.

use std::ffi::CString;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use crate::spec::event::{Access, Modifiers, Rate};

#[derive(Clone, Debug)]
pub struct Request {
    /// The event's name, or what it is for, as an error should show it.
    pub event: String,
    pub attr: perf_event_attr,
    pub target: Target,
    /// `None` follows a task to any CPU.
    pub cpu: Option<u32>,
    /// What `config` stands for, where the number alone cannot tell: a tracepoint or an alias.
    pub symbol: Option<String>,
    /// A uprobe's path or a kprobe's function. `config1` points to it during the call.
    pub probe_text: Option<CString>,
    /// This keeps open the descriptor that a uprobe's path names.
    pub probed_file: Option<Arc<File>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// Whatever runs on the request's CPU.
    Everything,
    /// A thread; 0 is the caller.
    Task(u32),
    Cgroup(PathBuf),
    /// A cgroup descriptor that is not open, which the kernel notices only after the driver has
    /// accepted the event.
    ClosedCgroup,
}

impl Request {
    /// A disabled event on the calling thread.
    pub fn new(event: impl Into<String>, type_: u32, config: u64) -> Self {
        let size = size_of::<perf_event_attr>() as u32;
        let mut attr = perf_event_attr { type_, size, config, ..Default::default() };
        attr.set_disabled(1);
        let event = event.into();
        Self {
            event,
            attr,
            target: Target::Task(0),
            cpu: None,
            symbol: None,
            probe_text: None,
            probed_file: None,
        }
    }

    /// `config` is one of `abi::PERF_COUNT_SW_*`.
    pub fn software(event: impl Into<String>, config: u32) -> Self {
        Self::new(event, abi::PERF_TYPE_SOFTWARE, config.into())
    }

    /// An event that counts nothing, and needs no right to observe the kernel.
    pub fn dummy(event: impl Into<String>) -> Self {
        Self::software(event, abi::PERF_COUNT_SW_DUMMY).with(|attr| attr.set_exclude_kernel(1))
    }

    /// `name` is `system:name`.
    pub fn tracepoint(name: &str, id: u64) -> Self {
        Self { symbol: Some(name.to_owned()), ..Self::new(name, abi::PERF_TYPE_TRACEPOINT, id) }
    }

    /// A watchpoint that only counts. A program runs on its hits once it has a [`Self::rate`].
    pub fn breakpoint(event: impl Into<String>, address: u64, len: u64, access: Access) -> Self {
        let mut request = Self::new(event, abi::PERF_TYPE_BREAKPOINT, 0);
        request.attr.bp_type = access as u32;
        request.attr.bp_addr = address;
        request.attr.bp_len = len;
        request
    }

    pub fn on(self, target: Target, cpu: Option<u32>) -> Self {
        Self { target, cpu, ..self }
    }

    pub fn rate(mut self, rate: Rate) -> Self {
        let (Rate::Period(number) | Rate::Frequency(number)) = rate;
        self.attr.sample_period = number;
        self.attr.set_freq(matches!(rate, Rate::Frequency(_)).into());
        self
    }

    pub fn modifiers(mut self, modifiers: Modifiers) -> Self {
        let attr = &mut self.attr;
        if modifiers.user || modifiers.kernel || modifiers.hypervisor {
            attr.set_exclude_user((!modifiers.user).into());
            attr.set_exclude_kernel((!modifiers.kernel).into());
            attr.set_exclude_hv((!modifiers.hypervisor).into());
        }
        attr.set_exclude_host((modifiers.guest && !modifiers.host).into());
        attr.set_exclude_guest((modifiers.host && !modifiers.guest).into());
        attr.set_exclude_idle(modifiers.non_idle.into());
        attr.set_pinned(modifiers.pinned.into());
        attr.set_exclusive(modifiers.exclusive.into());
        attr.set_precise_ip(modifiers.precise.into());
        self
    }

    /// Returns the request with its attribute changed.
    pub fn with(mut self, change: impl FnOnce(&mut perf_event_attr)) -> Self {
        change(&mut self.attr);
        self
    }
}
