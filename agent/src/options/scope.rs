//! The options that say whose events are wanted, and for how long.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;

use super::values;
use crate::host::process::launch::{Child, Inherited};
use crate::host::process::{launch, threads};
use crate::host::{cgroup, cpus};
use crate::spec::scope::{Scope, Tasks};

/// This is an alias because clap would take a `Vec` for a repeated option.
pub type CpuList = Vec<u32>;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, next_help_heading = "Scope")]
pub struct ScopeArgs {
    /// These processes, with all their threads and descendants
    #[arg(short, long, value_name = "PID", value_delimiter = ',', value_parser = task_id, group = "tasks")]
    pub pid: Vec<u32>,
    /// These threads alone
    #[arg(short, long, value_name = "TID", value_delimiter = ',', value_parser = task_id, group = "tasks")]
    pub tid: Vec<u32>,
    /// This cgroup and its descendants: /system.slice/nginx.service
    #[arg(long, value_name = "PATH", value_parser = cgroup, group = "tasks")]
    pub cgroup: Option<PathBuf>,
    /// Everything on the machine; the default without a command
    #[arg(short, long = "all-cpus", group = "tasks")]
    pub all: bool,
    /// Only these CPUs: 0,2-3
    #[arg(short = 'C', long = "cpu", value_name = "CPUS", value_parser = cpus::parse_list)]
    pub cpus: Option<CpuList>,
    /// Leave out child processes, and threads that start later
    #[arg(long)]
    pub no_inherit: bool,
    /// Stop after this long: 500ms, 10s
    #[arg(short, long, value_parser = values::positive_duration)]
    pub duration: Option<Duration>,
    /// A command to launch; beside another scope, it only sets how long to run
    #[arg(trailing_var_arg = true, value_parser = value_parser!(OsString), value_hint = clap::ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

/// An unset shell variable would otherwise name the root cgroup, which is the whole machine.
fn cgroup(path: &str) -> std::io::Result<PathBuf> {
    match path {
        "" => Err(std::io::Error::other("expected a cgroup's path; / is the root")),
        _ => cgroup::find(path.as_ref()),
    }
}

fn task_id(text: &str) -> Result<u32, &'static str> {
    let id = text.trim().parse::<i32>().ok().filter(|&id| id > 0);
    id.map(|id| id as u32).ok_or("expected ids above zero, separated by commas")
}

impl ScopeArgs {
    pub fn launches(&self) -> bool {
        !self.command.is_empty()
    }

    /// Forks the command, if there is one, and holds it.
    pub fn hold(
        &self,
        inherited: &Inherited,
        stdout_to_stderr: bool,
    ) -> Result<Option<Child>, launch::Error> {
        self.launches().then(|| Child::hold(&self.command, inherited, stdout_to_stderr)).transpose()
    }

    pub fn scope(&self, launched: Option<&Child>) -> Scope {
        let sorted = |ids: &[u32]| {
            Vec::from_iter(std::collections::BTreeSet::from_iter(ids.iter().copied()))
        };
        let whole_cpus = self.all || self.cpus.is_some();
        let inherit = !self.no_inherit && self.tid.is_empty();
        let tasks = match (&self.cgroup, launched) {
            _ if !self.pid.is_empty() => {
                let mut pids = sorted(&self.pid);
                pids.extend(if inherit { threads::descendants(&pids, &[]) } else { Vec::new() });
                Tasks::Processes(pids)
            }
            _ if !self.tid.is_empty() => Tasks::Threads(sorted(&self.tid)),
            (Some(path), _) => Tasks::Cgroup(path.clone()),
            (None, Some(child)) if !whole_cpus => Tasks::Command(child.pid()),
            _ => Tasks::All,
        };
        let is_default = tasks == Tasks::All && !whole_cpus;
        let command = launched.filter(|_| matches!(tasks, Tasks::Command(_)));
        let program = command.map(|child| child.program().into());
        Scope { tasks, unit: None, cpus: self.cpus.clone(), inherit, is_default, program }
    }
}
