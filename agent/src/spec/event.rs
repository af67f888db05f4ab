//! An event as the user spelled it, before anything is looked up on the host.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub struct EventSpec {
    /// As typed, without surrounding space.
    pub text: String,
    pub source: Source,
    /// Its own and its group's.
    pub modifiers: Modifiers,
    /// `/name=…/`
    pub name: Option<String>,
    /// `/call-graph=…/`
    pub call_graph: Option<CallGraph>,
    /// `/period=…/` or `/freq=…/`
    pub rate: Option<Rate>,
    /// Every other term, in order. Whoever resolves the event must use or refuse each.
    /// A tracepoint has none.
    pub terms: Vec<Term>,
    pub grouping: Grouping,
}

impl EventSpec {
    /// Its name in the output, unless it is a glob.
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.text)
    }

    /// The term that says how a uprobe's function is seen to return.
    pub fn return_term(&self) -> Option<&Term> {
        self.terms.iter().find(|it| it.key == "return")
    }

    /// The name of one tracepoint that this event's glob matched.
    pub fn label_of_match(&self, system: &str, name: &str) -> String {
        match (&self.name, &self.source) {
            (None, Source::Tracepoint { system: typed_system, name: typed_name }) => {
                let suffix = &self.text[typed_system.len() + 1 + typed_name.len()..];
                format!("{system}:{name}{suffix}")
            }
            _ => self.label().to_owned(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// Either part may be a glob.
    Tracepoint {
        system: String,
        name: String,
    },
    Watchpoint(Watchpoint),
    Uprobe {
        path: String,
        function: Function,
        is_return: bool,
    },
    Usdt {
        path: String,
        provider: String,
        name: String,
    },
    Kprobe {
        function: Function,
        is_return: bool,
    },
    /// `cycles`, `r101`, or the `msr` of `msr/tsc/`: only the host can tell a PMU from an event.
    Counter(String),
}

/// `SYMBOL[+OFFSET]`
#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    pub symbol: String,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Watchpoint {
    pub location: Location,
    /// In bytes, if given.
    pub len: Option<u64>,
    pub access: Access,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Address(u64),
    Variable(Variable),
}

/// `server->conns[2].len@libapp.so`
#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    /// Unquoted, with any `::`.
    pub name: String,
    pub path: Vec<Step>,
    /// A file's name or path, or `kernel`.
    pub module: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Member(String),
    Index(u64),
    Arrow(String),
}

/// The values are the kernel's `HW_BREAKPOINT_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[repr(u32)]
pub enum Access {
    #[strum(to_string = "r")]
    Read = 1,
    #[strum(to_string = "w")]
    Write = 2,
    #[strum(to_string = "rw")]
    ReadWrite = 3,
    #[strum(to_string = "x")]
    Execute = 4,
}

impl Access {
    /// The length of a watch by address that gives none.
    pub fn default_len(self) -> u64 {
        if self == Self::Execute && cfg!(target_arch = "x86_64") { 8 } else { 4 }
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
pub struct Term {
    pub key: String,
    /// Unquoted. `None` for a bare term, as in `msr/tsc/`.
    pub value: Option<String>,
}

/// A member belongs to the nearest leader before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    Alone,
    Leader,
    Member,
}

/// The events of one `-e`, with the expressions that follow it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub events: Vec<EventSpec>,
    /// All of them must hold.
    pub filters: Vec<String>,
    pub triggers: Vec<String>,
    /// A `--span` needs it, and no `-e` asked for it.
    pub for_span: bool,
}

/// A decimal or `0x` number, as events and sysfs spell them.
pub fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Member(name) => write!(f, ".{name}"),
            Self::Index(index) => write!(f, "[{index}]"),
            Self::Arrow(name) => write!(f, "->{name}"),
        }
    }
}
