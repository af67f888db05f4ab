//! The options that mean the same in every command.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use super::values;
use crate::host::{cgroup_path, cpus};
use crate::launch::{self, Child, Inherited};
use crate::model::scope::{Scope, Tasks};
use crate::model::spec::{EventSpec, Selection};
use crate::spec;

/// `-e` and `--filter`, which are tied together by position. So is `--trigger`, in a command that
/// declares it as a `Vec<String>` with the id `trigger`.
#[derive(Clone, Debug, Default)]
pub struct EventArgs {
    pub selections: Vec<Selection>,
    /// Those before any `-e`. Each applies to all events that have its fields.
    pub global_filters: Vec<String>,
}

impl EventArgs {
    pub fn events(&self) -> impl Iterator<Item = &EventSpec> {
        self.selections.iter().flat_map(|selection| &selection.events)
    }
}

impl clap::Args for EventArgs {
    fn augment_args(command: Command) -> Command {
        let event = Arg::new("event").short('e').long("event").value_name("EVENT").help(
            "Events, separated by commas: sched:sched_switch, 'sched:*', mem:counter:w, cycles",
        );
        let filter = Arg::new("filter").long("filter").value_name("EXPR").help(
            "Keep only matching hits of the -e before it; before any -e, of all with those fields",
        );
        command.args([event, filter].map(|arg| arg.action(ArgAction::Append)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for EventArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for id in ["event", "filter", "trigger"] {
            if let Ok(Some(values)) = matches.try_get_many::<String>(id) {
                let positions = matches.indices_of(id).into_iter().flatten();
                given.extend(positions.zip(values).map(|(position, value)| (position, id, value)));
            }
        }
        given.sort();
        let usage = |message: String| clap::Error::raw(ErrorKind::ValueValidation, message);
        let mut args = Self::default();
        for (_, id, value) in given {
            match (id, args.selections.last_mut()) {
                ("event", _) => {
                    let events = spec::parse(value).map_err(|error| usage(error.to_string()))?;
                    args.selections.push(Selection { events, ..Default::default() });
                }
                ("filter", Some(selection)) => selection.filters.push(value.clone()),
                ("filter", None) => args.global_filters.push(value.clone()),
                (_, Some(selection)) => selection.triggers.push(value.clone()),
                (_, None) => return Err(usage("put --trigger after the -e that it tests".into())),
            }
        }
        Ok(args)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|args| *self = args)
    }
}

/// `--format`, for the commands that print a report rather than a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Form {
    #[default]
    Text,
    Json,
}

/// An alias, because clap would take a `Vec` for a repeated option.
pub type CpuList = Vec<u32>;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, next_help_heading = "Scope")]
pub struct ScopeArgs {
    /// These processes, with all their threads and later children
    #[arg(short, long, value_name = "PID", value_delimiter = ',', value_parser = task_id, group = "tasks")]
    pub pid: Vec<u32>,
    /// These threads alone
    #[arg(short, long, value_name = "TID", value_delimiter = ',', value_parser = task_id, group = "tasks")]
    pub tid: Vec<u32>,
    /// This cgroup and its descendants: /system.slice/nginx.service
    #[arg(long, value_name = "PATH", value_parser = |path: &str| cgroup_path::find(path.as_ref()), group = "tasks")]
    pub cgroup: Option<PathBuf>,
    /// Everything on the machine; the default without a command
    #[arg(short, long = "all-cpus", group = "tasks")]
    pub all: bool,
    /// Only these CPUs: 0,2-3
    #[arg(short = 'C', long = "cpu", value_name = "CPUS", value_parser = cpus::parse_list)]
    pub cpus: Option<CpuList>,
    /// Leave out children that start later
    #[arg(long)]
    pub no_inherit: bool,
    /// Stop after this long: 500ms, 10s
    #[arg(short, long, value_parser = values::duration)]
    pub duration: Option<Duration>,
    /// A command to launch; beside another scope, it only sets how long to run
    #[arg(trailing_var_arg = true, value_parser = value_parser!(OsString), value_hint = clap::ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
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
        let tasks = match (&self.cgroup, launched) {
            _ if !self.pid.is_empty() => Tasks::Processes(sorted(&self.pid)),
            _ if !self.tid.is_empty() => Tasks::Threads(sorted(&self.tid)),
            (Some(path), _) => Tasks::Cgroup(path.clone()),
            (None, Some(child)) if !whole_cpus => Tasks::Command(child.pid()),
            _ => Tasks::All,
        };
        let is_default = tasks == Tasks::All && !whole_cpus;
        let inherit = !self.no_inherit && self.tid.is_empty();
        Scope { tasks, unit: None, cpus: self.cpus.clone(), inherit, is_default }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        events: EventArgs,
        #[arg(long)]
        trigger: Vec<String>,
        #[command(flatten)]
        scope: ScopeArgs,
    }

    fn parse(line: &str) -> Result<Line, clap::Error> {
        Line::try_parse_from(["tripline"].into_iter().chain(line.split_whitespace()))
    }

    #[test]
    fn expressions_belong_to_the_event_option_before_them() {
        let line =
            parse("--filter g -e a,b --filter f1 --filter=f2 -ec --trigger t -- ls -e x").unwrap();
        let [first, second] = &line.events.selections[..] else { panic!("{:?}", line.events) };
        assert_eq!(line.events.global_filters, ["g"]);
        assert_eq!((first.events.len(), first.filters.join(" ")), (2, "f1 f2".into()));
        assert_eq!((second.filters.len(), second.triggers.join(" ")), (0, "t".into()));
        assert_eq!(line.scope.command, ["ls", "-e", "x"]);
        assert!(parse("--trigger t -e a").is_err());
    }

    #[test]
    fn a_command_is_the_scope_only_when_nothing_else_is() {
        let child = Child::disposable().unwrap();
        let tasks = |line| parse(line).unwrap().scope.scope(Some(&child)).tasks;
        assert_eq!(tasks("-- x"), Tasks::Command(child.pid()));
        assert_eq!(tasks("-C 0 -- x"), Tasks::All);
        assert_eq!(tasks("-p 7,3 -p 7 -- x"), Tasks::Processes(vec![3, 7]));
        assert!(parse("").unwrap().scope.scope(None).is_default);
        assert!(parse("-a -p 1").is_err());
    }
}
