//! An event as the user spelled it, before anything is looked up on the host.

pub use super::cursor::parse_number;
pub use super::source::{
    Access, Function, Location, PathStep, SourceSpec, Variable, WatchpointSpec,
};

#[derive(Clone, Debug, PartialEq)]
pub struct EventSpec {
    /// The event as typed, without surrounding space.
    pub text: String,
    pub source: SourceSpec,
    /// The event's own modifiers, with its group's.
    pub modifiers: Modifiers,
    /// The value of `/name=…/`.
    pub name: Option<String>,
    /// The value of `/call-graph=…/`.
    pub call_graph: Option<CallGraph>,
    /// The value of `/period=…/` or `/freq=…/`.
    pub rate: Option<Rate>,
    /// Every other term, in order. Whoever resolves the event must use or refuse each.
    /// A tracepoint has none.
    pub terms: Vec<EventTerm>,
    pub grouping: GroupRole,
}

impl EventSpec {
    /// Returns its name in the output, unless it is a glob.
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.text)
    }

    /// Returns the term that says how a uprobe's function is seen to return.
    pub fn return_term(&self) -> Option<&EventTerm> {
        self.terms.iter().find(|term| term.key == "return")
    }

    /// Returns the name in the output of one tracepoint that this event's glob matched.
    pub fn label_of_match(&self, system: &str, name: &str) -> String {
        match (&self.name, &self.source) {
            (None, SourceSpec::Tracepoint { system: typed_system, name: typed_name }) => {
                let suffix = &self.text[typed_system.len() + 1 + typed_name.len()..];
                format!("{system}:{name}{suffix}")
            }
            _ => self.label().to_owned(),
        }
    }
}

/// perf's modifier letters. With none of `u`, `k` and `h`, every mode counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Modifiers {
    pub user: bool,
    pub kernel: bool,
    pub hypervisor: bool,
    pub guest: bool,
    pub host: bool,
    pub non_idle: bool,
    pub pinned: bool,
    pub exclusive: bool,
    /// How many times `p` was given.
    pub precise: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
pub enum CallGraph {
    #[strum(serialize = "no")]
    Off,
    #[strum(serialize = "fp")]
    FramePointers,
    #[strum(serialize = "dwarf")]
    Dwarf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    Period(u64),
    Frequency(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct EventTerm {
    pub key: String,
    /// The unquoted value, or `None` for a bare term, as in `msr/tsc/`.
    pub value: Option<String>,
}

/// A member belongs to the nearest leader before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupRole {
    Alone,
    Leader,
    Member,
}

/// The events of one `-e`, with the expressions that follow it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub events: Vec<EventSpec>,
    /// A hit is kept only if it passes all of these.
    pub filters: Vec<String>,
    pub triggers: Vec<String>,
    /// A `--span` needs it, and no `-e` asked for it.
    pub for_span: bool,
}
