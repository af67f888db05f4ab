//! The part of an event that says where its hits come from.

use std::fmt;

use super::cursor::{Parsed, SpecCursor};

const MAX_STEPS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub enum SourceSpec {
    /// Either part may be a glob.
    Tracepoint {
        system: String,
        name: String,
    },
    Watchpoint(WatchpointSpec),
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

impl SourceSpec {
    /// Whether it is sampled at a rate. Every other source reports each hit.
    pub fn takes_rate(&self) -> bool {
        match self {
            Self::Counter(_) => true,
            Self::Tracepoint { .. } | Self::Watchpoint(_) => false,
            Self::Uprobe { .. } | Self::Usdt { .. } | Self::Kprobe { .. } => false,
        }
    }

    pub fn is_probe(&self) -> bool {
        matches!(self, Self::Uprobe { .. } | Self::Usdt { .. } | Self::Kprobe { .. })
    }

    pub fn is_return_probe(&self) -> bool {
        matches!(self, Self::Uprobe { is_return: true, .. } | Self::Kprobe { is_return: true, .. })
    }

    /// Returns the probe on the same function's return, or on its entry, if this probes a function.
    pub fn at_return(&self, at_return: bool) -> Option<Self> {
        let mut other = self.clone();
        let (Self::Uprobe { is_return, .. } | Self::Kprobe { is_return, .. }) = &mut other else {
            return None;
        };
        *is_return = at_return;
        Some(other)
    }
}

/// A place in code, spelled `SYMBOL[+OFFSET]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    pub symbol: String,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WatchpointSpec {
    pub location: Location,
    /// The length in bytes, if one is given.
    pub len: Option<u64>,
    pub access: Access,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Address(u64),
    Variable(Variable),
}

/// A variable or a part of one, such as `server->conns[2].len@libapp.so`.
#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    /// The unquoted name, with any `::`.
    pub name: String,
    pub path: Vec<PathStep>,
    /// A file's name or path, or `kernel`.
    pub module: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PathStep {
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
    /// Returns the length of a watchpoint by address that gives none.
    pub fn default_len(self) -> u64 {
        if self == Self::Execute && cfg!(target_arch = "x86_64") { 8 } else { 4 }
    }
}

impl fmt::Display for PathStep {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Member(name) => write!(f, ".{name}"),
            Self::Index(index) => write!(f, "[{index}]"),
            Self::Arrow(name) => write!(f, "->{name}"),
        }
    }
}

pub(super) fn is_modifier(c: char) -> bool {
    "ukhGHIDep".contains(c)
}

fn in_identifier(c: char) -> bool {
    c.is_alphanumeric() || "_$".contains(c)
}

fn in_event_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.*?[]!".contains(c)
}

pub(super) fn source(cursor: &mut SpecCursor) -> Parsed<SourceSpec> {
    let first = cursor.word("an event, such as sched:sched_switch or cycles", in_event_name)?;
    let before_colon = *cursor;
    if !cursor.eat(":") {
        return Ok(SourceSpec::Counter(first.to_owned()));
    }
    Ok(match first {
        "mem" => SourceSpec::Watchpoint(watchpoint(cursor)?),
        "uprobe" | "uretprobe" => {
            let path = path(cursor, "`:` and a function, as in uprobe:PATH:SYMBOL")?;
            SourceSpec::Uprobe {
                path,
                function: function(cursor)?,
                is_return: first == "uretprobe",
            }
        }
        "kprobe" | "kretprobe" => {
            SourceSpec::Kprobe { function: function(cursor)?, is_return: first == "kretprobe" }
        }
        "usdt" => {
            let path = path(cursor, "`:` and a provider, as in usdt:PATH:PROVIDER:NAME")?;
            let provider = cursor.word("a provider", in_event_name)?.to_owned();
            cursor.expect(":", "`:` and a probe's name, as in usdt:PATH:PROVIDER:NAME")?;
            let name = cursor.word("a probe's name", in_event_name)?.to_owned();
            SourceSpec::Usdt { path, provider, name }
        }
        _ => {
            let name = cursor.word("a tracepoint's name or a modifier", in_event_name)?;
            // No tracepoint has a name this short, so `cycles:z` is a mistyped modifier.
            let is_short = name.len() <= 2 && name.chars().all(char::is_alphabetic);
            if is_short || name.chars().all(is_modifier) {
                *cursor = before_colon;
                return Ok(SourceSpec::Counter(first.to_owned()));
            }
            SourceSpec::Tracepoint { system: first.to_owned(), name: name.to_owned() }
        }
    })
}

fn path(cursor: &mut SpecCursor, what_follows: &str) -> Parsed<String> {
    let path = cursor.quoted_or_word("a file's path", |c| !":,".contains(c) && !c.is_control())?;
    cursor.expect(":", what_follows)?;
    Ok(path.to_owned())
}

fn function(cursor: &mut SpecCursor) -> Parsed<Function> {
    let symbol = cursor.symbol("a function's name", |c| in_identifier(c) || ".@".contains(c))?;
    let offset = if cursor.eat("+") { cursor.number("an offset")? } else { 0 };
    Ok(Function { symbol: symbol.to_owned(), offset })
}

fn watchpoint(cursor: &mut SpecCursor) -> Parsed<WatchpointSpec> {
    let starts_with_digit = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
    let location = if starts_with_digit(cursor.rest()) {
        Location::Address(cursor.number("an address")?)
    } else {
        Location::Variable(variable(cursor)?)
    };
    let mut len = None;
    if cursor.rest().strip_prefix('/').is_some_and(starts_with_digit) {
        cursor.eat("/");
        let start = cursor.at;
        len = Some(cursor.number("a length")?);
        if len == Some(0) {
            return Err(cursor.error_since(start, "a watch covers at least one byte"));
        }
    }
    Ok(WatchpointSpec { location, len, access: access(cursor)? })
}

fn variable(cursor: &mut SpecCursor) -> Parsed<Variable> {
    let start = cursor.at;
    let name = cursor.symbol("an address or a variable's name", in_identifier)?.to_owned();
    let mut path = Vec::new();
    loop {
        path.push(if cursor.eat(".") {
            PathStep::Member(cursor.word("a member's name", in_identifier)?.to_owned())
        } else if cursor.eat("->") {
            PathStep::Arrow(cursor.word("a member's name", in_identifier)?.to_owned())
        } else if cursor.eat("[") {
            let index = cursor.number("an index")?;
            cursor.expect("]", "`]`")?;
            PathStep::Index(index)
        } else {
            break;
        });
        if path.len() > MAX_STEPS {
            return Err(cursor.error_since(start, format!("a path has at most {MAX_STEPS} steps")));
        }
    }
    let mut module = None;
    if cursor.eat("@") {
        // After a bare file name, a slash starts the length or the terms.
        let ends = if cursor.rest().starts_with(['/', '.']) { ":,}" } else { ":,}/" };
        let keep = |c: char| !ends.contains(c) && !c.is_whitespace() && !c.is_control();
        module = Some(cursor.quoted_or_word("a library's name or `kernel`", keep)?.to_owned());
    }
    Ok(Variable { name, path, module })
}

/// Leaves any modifiers that follow the access letters, as in `:wu`.
fn access(cursor: &mut SpecCursor) -> Parsed<Access> {
    let Some(after_colon) = cursor.rest().strip_prefix(':') else { return Ok(Access::ReadWrite) };
    if after_colon.starts_with(is_modifier) {
        return Ok(Access::ReadWrite);
    }
    cursor.eat(":");
    let start = cursor.at;
    match cursor.word("an access: w, rw, r or x", |c| "rwx".contains(c))? {
        "r" => Ok(Access::Read),
        "w" => Ok(Access::Write),
        "rw" | "wr" => Ok(Access::ReadWrite),
        "x" => Ok(Access::Execute),
        _ => Err(cursor.error_since(start, "an access is one of w, rw, r and x")),
    }
}
