//! One pair of events, and what ties a start to its end.

use crate::decode::Key;
use crate::model::catalog::{Catalog, Field};

#[derive(Clone, Debug)]
pub struct Rule {
    pub name: String,
    pub start: Side,
    pub end: Side,
    pub kind: Kind,
    /// This is set if the span belongs to the thread that its start is about.
    pub subject: Option<SubjectFields>,
    /// Whether its end can come while a task outside the scope is running.
    pub ends_anywhere: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Side {
    pub event: u16,
    /// With no keys, hits are paired by their thread.
    pub keys: Vec<Key>,
}

/// The start's fields that name a thread.
#[derive(Clone, Debug)]
pub struct SubjectFields {
    pub tid: Field,
    pub comm: Option<Field>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// `START..END`, as a user wrote it.
    Between,
    /// A tracepoint's entry and exit, during which the thread stays on its CPU.
    Section,
    /// A pair of synthetic events.
    Synthetic,
    Syscall,
    /// A call that gives its thread the id of the process if it succeeds.
    Exec,
    /// A call whose exit the kernel never traces.
    Final,
    /// A function whose probes say which frame they are in.
    Function,
    /// A function whose probes do not, so that only nesting tells its calls apart.
    NestedFunction,
}

/// What it means for a span that a filter, or a choice of CPUs, leaves out a hit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selecting {
    /// The span is left out, whichever end the hit was.
    BothEnds,
    /// One event makes both ends, and its filter speaks of the start.
    Start,
    /// The span is the time between an event's hits, of which only the chosen ones count.
    Hits,
}

impl Rule {
    pub fn selecting(&self) -> Selecting {
        match self.start.event == self.end.event {
            false => Selecting::BothEnds,
            true if self.start.keys == self.end.keys => Selecting::Hits,
            true => Selecting::Start,
        }
    }

    pub fn is_of_function(&self) -> bool {
        matches!(self.kind, Kind::Function | Kind::NestedFunction)
    }

    /// Whether it can outlive its thread with nothing to end it.
    pub fn dies_with_thread(&self) -> bool {
        self.is_of_function() || self.kind == Kind::Between && self.start.keys.is_empty()
    }

    /// Returns a text that is the same for every spelling of the rule.
    pub fn signature(&self, catalog: &Catalog) -> String {
        let side = |side: &Side| {
            let name = |key: &Key| match key {
                Key::Field(_, field) => field.name.clone(),
                Key::Task(field) => format!("task.{field:?}").to_lowercase(),
            };
            let keys: Vec<_> = side.keys.iter().map(name).collect();
            format!("{}({})", catalog.events[usize::from(side.event)].name, keys.join(","))
        };
        format!("{}..{}", side(&self.start), side(&self.end))
    }

    /// Whether the capture left out hits that could have ended this span.
    pub fn lacks_ends(&self, catalog: &Catalog) -> bool {
        let narrowing = &catalog.narrowing;
        let end = &catalog.events[usize::from(self.end.event)].name;
        let is_narrowed = narrowing.cpus
            || narrowing.filtered.contains(end)
            || narrowing.tasks && self.ends_anywhere;
        is_narrowed
            && self.selecting() != Selecting::Hits
            && !narrowing.followed.contains(&self.signature(catalog))
    }
}
