//! Tells the programs whose hits are wanted.

pub mod marks;
pub mod shared_marks;

use std::io::IsTerminal;
use std::os::unix::fs::MetadataExt;
use std::{fs, io, mem, process};

use tripline_common::settings::{feature, scope};
use tripline_common::shared::{Translation, task};

use self::marks::{Marks, Translator};
use self::shared_marks::{MarksKey, SharedMarks};
use super::{Capture, Error};
use crate::host::cgroup;
use crate::host::process::{consumers, threads};
use crate::plan::event::PlannedEvent;
use crate::spec::scope::Tasks;

/// The inode that the kernel gives its initial PID namespace.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

/// Raw tracepoints that run before any event about a task, and which argument is that task.
pub const SUBJECT_HOOKS: [(&str, u32); 4] =
    [("sched_waking", 0), ("sched_wakeup_new", 0), ("sched_switch", 2), ("signal_generate", 2)];

impl Capture {
    /// Fills the table of marks, unless it is another capture's already, and offers it under `key`.
    pub(super) fn follow_scope(
        &mut self,
        planned: &[PlannedEvent],
        key: Option<MarksKey>,
    ) -> Result<(), Error> {
        let marks = self.marks()?;
        self.describe_scope()?;
        if self.shared_marks.is_none() {
            let first_hook = self.links.len();
            self.mark_tasks(&marks, planned)?;
            let marks = SharedMarks {
                table: self.object.marks(),
                _hooks: self.links.split_off(first_hook),
                _footprint: self.object.footprint.clone(),
            };
            self.shared_marks = Some(marks.publish(key));
        }
        Ok(())
    }

    fn describe_scope(&mut self) -> Result<(), Error> {
        let session = &mut self.settings.session;
        session.inherit = self.scope.inherit.into();
        session.scope = match &self.scope.tasks {
            _ if let Some(name) = &self.scope.unit => {
                self.settings
                    .cgroup_names
                    .iter_mut()
                    .zip(name.bytes())
                    .for_each(|(to, byte)| *to = byte);
                scope::UNIT
            }
            Tasks::All => scope::ALL,
            Tasks::Cgroup(path) => {
                let (root, names) = cgroup::split(path)?;
                (session.cgroup_root, session.cgroup_depth) = (root, names.len() as u64);
                let bytes =
                    names.iter().flat_map(|name| name.as_encoded_bytes().iter().chain(&[0]));
                self.settings.cgroup_names.iter_mut().zip(bytes).for_each(|(to, byte)| *to = *byte);
                scope::CGROUP
            }
            Tasks::Threads(_) => {
                session.inherit = 0;
                scope::TASKS
            }
            Tasks::Command(_) | Tasks::Processes(_) => scope::TASKS,
        };
        Ok(())
    }

    /// Attaches the hooks that pass marks on to new tasks, and only then marks those that exist.
    fn mark_tasks(&mut self, marks: &Marks, planned: &[PlannedEvent]) -> Result<(), Error> {
        let mut settings = self.settings.clone();
        settings.features &= feature::FILE_LOOKUPS;
        if settings.features != 0 || planned.iter().any(PlannedEvent::has_string_arguments) {
            settings.features |= feature::STRINGS;
        }
        self.hook("tl_new_task", "sched_wakeup_new", &settings)?;
        self.hook("tl_exec", "sched_process_exec", &settings)?;

        match &self.scope.tasks {
            &Tasks::Command(pid) => marks.set_thread(pid, task::LAUNCHING)?,
            Tasks::Threads(tids) => {
                tids.iter().try_for_each(|&tid| marks.set_thread(tid, task::TRACED))?;
            }
            Tasks::Processes(pids) => {
                let inherit = self.scope.inherit;
                let newcomers = || if inherit { threads::descendants(pids, &[]) } else { vec![] };
                marks.set_processes(|| [pids.clone(), newcomers()].concat(), task::TRACED)?;
                // Under `-p $$`, the rest of the shell's pipeline is among the descendants.
                let is_descendant = |pid| {
                    threads::parent(pid).is_some_and(|parent| marks.is_traced(parent) == Some(true))
                };
                if inherit && (pids.len() > 1 || !newcomers().is_empty()) {
                    ignore_consumers(marks, is_descendant);
                }
            }
            Tasks::All | Tasks::Cgroup(_) => {}
        }
        if self.settings.session.scope == scope::ALL {
            ignore_consumers(marks, |_| true);
            if io::stdout().is_terminal() {
                self.hook("tl_waking", "sched_waking", &settings)?;
            }
        }
        marks.set_processes(|| vec![process::id()], task::IGNORED)
    }

    /// The table of marks, if the scope is some processes and whatever they start.
    pub fn inherited_marks(&mut self) -> Result<Option<Marks>, Error> {
        let is_inherited = self.scope.inherit && self.settings.session.scope == scope::TASKS;
        is_inherited.then(|| self.marks()).transpose()
    }

    fn marks(&mut self) -> Result<Marks, Error> {
        let table = self.object.mmap::<u8>("TASKS", task::LIMIT)?;
        Ok(Marks { table, translator: self.enter_namespace()? })
    }

    /// In a cgroup's scope, marks are kept only for the sake of events about other tasks.
    pub(super) fn classify_subjects(&mut self, planned: &[PlannedEvent]) -> Result<(), Error> {
        let has_subjects = (planned.iter())
            .any(|event| event.origin.traits().tracks_scheduling || event.ty.subject().is_some());
        if matches!(self.settings.session.scope, scope::CGROUP | scope::UNIT) && has_subjects {
            let mut settings = self.settings.clone();
            for (tracepoint, argument) in SUBJECT_HOOKS {
                settings.last_argument = argument;
                self.hook("tl_classify", tracepoint, &settings)?;
            }
        }
        Ok(())
    }

    /// Tells the programs which PID namespace the agent is in, unless that is the initial one.
    fn enter_namespace(&mut self) -> Result<Option<Translator>, Error> {
        let namespace = fs::metadata("/proc/self/ns/pid")?;
        if namespace.ino() == INITIAL_PID_NAMESPACE {
            return Ok(None);
        }
        let session = &mut self.settings.session;
        (session.namespace_device, session.namespace_inode) = (namespace.dev(), namespace.ino());
        session.agent_tid = rustix::thread::gettid().as_raw_pid() as u64;
        let program = self.object.instance("tl_translate", &self.settings, None, None)?;
        let translator = Translator {
            _link: Self::link(&program, "sched_process_wait", false)?,
            answer: self.object.mmap::<Translation>("TRANSLATION", 1)?,
        };
        translator.global_id(process::id()).ok_or(Error::NoThread(process::id()))?;
        let session = &mut self.settings.session;
        session.pid_level = translator.take(mem::offset_of!(Translation, level));
        session.pid_namespace = translator.take(mem::offset_of!(Translation, namespace));
        Ok(Some(translator))
    }
}

/// Their reading of the output would be events, which would be more output, without end.
fn ignore_consumers(marks: &Marks, is_meant: impl Fn(u32) -> bool) {
    let mut consumers = consumers::of_own_output();
    consumers.retain(|&pid, _| is_meant(pid));
    let _ = marks.set_processes(|| consumers.keys().copied().collect(), task::IGNORED);
    if !consumers.is_empty() {
        let names: Vec<_> = consumers.iter().map(|(pid, name)| format!("{name} ({pid})")).collect();
        log::info!("not tracing what reads this output: {}", names.join(", "));
    }
}
