//! `-e` and `--filter`, and the events that they name.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};
use tripline_stream::spans;

use crate::spec;
use crate::spec::event::{EventSpec, Selection};

/// `-e` and `--filter`, which are tied together by position. So is `--trigger`, in a command that
/// declares it as a `Vec<String>` with the id `trigger`.
#[derive(Clone, Debug, Default)]
pub struct EventArgs {
    pub selections: Vec<Selection>,
    /// The filters before any `-e`. Each applies to all events that have its fields.
    pub global_filters: Vec<String>,
    /// The spans whose events have been added to the selections.
    pub spans: Vec<spans::Spec>,
    /// The shortest of those spans that is wanted, in nanoseconds.
    pub min_duration: u64,
    /// Whether the events go into a recording, and whether that is a flight recorder's.
    pub are_recorded: bool,
    pub has_flight_recorder: bool,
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
