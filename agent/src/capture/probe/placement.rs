//! Puts probes into the processes in scope, and into no others where the kernel allows that.
//!
//! A uprobe is a breakpoint in each process that any of its perf events is open on, whether or not
//! that event is enabled (`uprobe_perf_filter`). Its program belongs to all of those events.

use std::collections::HashSet;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;

use crate::capture::Error;
use crate::host::cpus;
use crate::host::kernel::tracefs::dynamic::Definitions;
use crate::host::process::setuid;
use crate::host::process::threads::Lineage;
use crate::perf;
use crate::perf::{Request, Target, abi};
use crate::plan::resolve::probe::planned::{KERNEL_RETURN, SEMAPHORE_SHIFT};
use crate::spec::scope::{Scope, Tasks};
use crate::sys::closer;

/// How often to look again for tasks that started while events were being opened.
const MAX_PASSES: usize = 16;
/// The most unfinished calls that the kernel lets a kretprobe follow.
const MAX_ACTIVE: u32 = 4096;

/// The perf events of one probe.
pub struct ProbePlacement {
    name: String,
    scope: Scope,
    /// Whether it is in every process that maps its file.
    is_everywhere: bool,
    definitions: Option<Definitions>,
    /// The requests that are open on single tasks.
    on_tasks: Vec<Request>,
    /// A kretprobe's name in tracefs.
    kretprobe: Option<String>,
    events: Vec<OwnedFd>,
}

impl ProbePlacement {
    pub fn new(name: &str, scope: &Scope) -> Self {
        Self {
            name: name.into(),
            scope: scope.clone(),
            is_everywhere: matches!(scope.tasks, Tasks::All) && scope.unit.is_none(),
            definitions: None,
            on_tasks: vec![],
            kretprobe: None,
            events: vec![],
        }
    }

    pub fn is_on_tasks(&self) -> bool {
        !self.is_everywhere && !self.on_tasks.is_empty()
    }

    /// Later sites go into this process too, which is in scope but may have lost its parent.
    pub fn include(&mut self, pid: u32) {
        if self.is_on_tasks() && self.scope.inherit {
            let mut pids = self.scope.ids().to_vec();
            pids.retain(|&it| it != pid);
            pids.push(pid);
            self.scope.tasks = Tasks::Processes(pids);
        }
    }

    pub fn place(&mut self, site: &Request, program: BorrowedFd) -> Result<(), Error> {
        if site.probed_file.is_some() && !self.is_everywhere {
            let Err(cause) = self.place_on_tasks(site, program) else { return Ok(()) };
            self.place_everywhere(site, program)?;
            return self.widen(&cause);
        }
        if site.probed_file.is_none() && site.attr.config & KERNEL_RETURN != 0 {
            let Err(cause) = self.place_kretprobe(site, program) else { return Ok(()) };
            self.place_everywhere(site, program)?;
            log::warn!(
                "{}: without tracefs ({cause}), the kernel follows only a few unfinished calls, and \
                 misses the returns of others unnoticed",
                self.name
            );
            return Ok(());
        }
        self.place_everywhere(site, program)
    }

    /// Extends the probe to every process, and says why.
    pub fn widen(&mut self, cause: &str) -> Result<(), Error> {
        self.is_everywhere = true;
        for request in std::mem::take(&mut self.on_tasks) {
            self.events.push(perf::open(&everywhere(request)?)?.into());
        }
        log::info!(
            "{}: processes outside the scope pay for the probe too, since {cause}",
            self.name
        );
        Ok(())
    }

    /// How many returns a kretprobe has missed.
    pub fn missed(&self) -> Option<u64> {
        self.definitions.as_ref()?.missed(self.kretprobe.as_ref()?)
    }

    /// Opens the site through a probe PMU, which also gives the reason for a refusal.
    fn place_everywhere(&mut self, site: &Request, program: BorrowedFd) -> Result<(), Error> {
        let event = perf::open(&everywhere(site.clone())?)?;
        let attached = event.set_bpf(program);
        self.events.push(event.into());
        attached.map_err(|source| Error::Attach { event: self.name.clone(), source })
    }

    /// Confines the site to the scope, or fails with the reason why it has to be in every process.
    fn place_on_tasks(&mut self, site: &Request, program: BorrowedFd) -> Result<(), String> {
        let scope = &self.scope;
        if scope.is_per_cpu() || scope.unit.is_some() {
            return Err("the kernel cannot confine one to a cgroup".into());
        } else if scope.program.as_deref().is_some_and(setuid::may_drop_events)
            || scope.inherit && setuid::may_drop_events(text(site).as_ref())
        {
            return Err("the kernel removes one from a setuid program's task".into());
        } else if scope.inherit && !can_inherit() {
            return Err(
                "before Linux 6.12 one cannot follow new tasks; --no-inherit confines it".into()
            );
        }
        let kind = if site.attr.config & KERNEL_RETURN != 0 { "r" } else { "p" };
        let open = |_: &str, id| {
            let request = Request::tracepoint(&self.name, id);
            // An inherited event would take the program away from all the others when its task
            // exits (`perf_event_detach_bpf_prog`), so one that is not inherited has it.
            let mut events =
                open_on_tasks(&request, scope, if scope.inherit { 1 } else { usize::MAX })?;
            events.first().map(|it| it.set_bpf(program)).transpose()?;
            if scope.inherit {
                events.extend(open_on_tasks(&inherited(request.clone()), scope, usize::MAX)?);
            }
            Ok((request, events))
        };
        let defined = definitions(&mut self.definitions, "uprobe_events")
            .and_then(|it| it.define(kind, &uprobe_site(site), open));
        let (request, events) =
            defined.map_err(|cause| format!("cause cannot be defined in tracefs: {cause}"))?;
        self.on_tasks.extend(Some(request).filter(|_| !events.is_empty()));
        self.events.extend(events.into_iter().map(OwnedFd::from));
        Ok(())
    }

    /// The PMU's kretprobe follows as few as 10 unfinished calls (`register_kretprobe`).
    fn place_kretprobe(&mut self, site: &Request, program: BorrowedFd) -> io::Result<()> {
        let open = |name: &str, id| {
            let event = perf::open(&everywhere(Request::tracepoint(&self.name, id))?);
            let event = event.map_err(|it| it.errno)?;
            event.set_bpf(program).map(|()| (name.to_owned(), event))
        };
        let definitions = definitions(&mut self.definitions, "kprobe_events")?;
        let (name, event) = definitions.define(&format!("r{MAX_ACTIVE}"), &text(site), open)?;
        self.kretprobe = Some(name);
        self.events.push(event.into());
        Ok(())
    }
}

impl Drop for ProbePlacement {
    fn drop(&mut self) {
        let removals = self
            .definitions
            .take()
            .map(|definitions| (definitions.file.into(), definitions.removals));
        closer::close_then_write(std::mem::take(&mut self.events), removals);
    }
}

fn definitions<'a>(
    slot: &'a mut Option<Definitions>,
    name: &str,
) -> io::Result<&'a mut Definitions> {
    let definitions = slot.take().map_or_else(|| Definitions::open(name), Ok)?;
    Ok(slot.insert(definitions))
}

/// An event on any one CPU runs its program on all.
fn everywhere(request: Request) -> io::Result<Request> {
    Ok(request.on(Target::Everything, cpus::online()?.first().copied()))
}

fn text(site: &Request) -> String {
    site.probe_text.as_deref().unwrap_or_default().to_string_lossy().into()
}

fn uprobe_site(site: &Request) -> String {
    let place = format!("{}:{:#x}", text(site), site.attr.config2);
    match site.attr.config >> SEMAPHORE_SHIFT {
        0 => place,
        semaphore => format!("{place}({semaphore:#x})"),
    }
}

/// `perf_event_context_sched_out` swaps the events of tasks that inherited the same ones. A task
/// that exits then takes the other's with it, and that one's process loses its breakpoints. Only
/// an inherited event that reads its count into samples is never swapped.
fn inherited(request: Request) -> Request {
    request.with(|attr| {
        attr.set_inherit(1);
        attr.sample_type = (abi::PERF_SAMPLE_READ | abi::PERF_SAMPLE_TID).into();
    })
}

fn can_inherit() -> bool {
    let request = inherited(Request::software("a test of inheritance", abi::PERF_COUNT_SW_DUMMY));
    !perf::open(&request).is_err_and(|it| it.errno == Errno::INVAL)
}

/// A second event on a task that has inherited one does no harm: the program still runs once.
fn open_on_tasks(request: &Request, scope: &Scope, most: usize) -> io::Result<Vec<perf::Event>> {
    let (mut seen, mut events) = (HashSet::new(), vec![]);
    for _ in 0..MAX_PASSES {
        let mut tids = scope.ids().to_vec();
        if !matches!(scope.tasks, Tasks::Threads(_)) {
            let each = tids.iter().map(|&pid| Lineage::of(pid, scope).threads());
            tids = each.collect::<io::Result<Vec<_>>>()?.concat();
        }
        tids.retain(|&it| seen.insert(it));
        if tids.is_empty() {
            break;
        }
        for opened in perf::open_each(request, tids.into_iter().map(|it| (Target::Task(it), None)))
        {
            match opened {
                Err(error) if error.errno == Errno::SRCH => {}
                opened => events.push(opened.map_err(|it| it.errno)?),
            }
            if events.len() == most {
                return Ok(events);
            }
        }
    }
    Ok(events)
}
