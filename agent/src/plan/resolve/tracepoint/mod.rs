//! From a tracepoint's name or glob to its layout.

mod constants;
mod fields;
mod files;
#[cfg(test)]
mod print_tests;
mod syscall;

use globset::{Glob, GlobMatcher};
use tripline_stream::decode::format;
use tripline_stream::decode::format::Format;
use tripline_stream::model::catalog::{EventKind, EventType, TRACEPOINT_PREFIX, Tracepoint};
use tripline_stream::suggest;

pub use self::constants::define_constants;
pub use self::syscall::Syscall;
use crate::host::kernel::tracefs;
use crate::host::kernel::tracefs::Tracefs;

/// This system holds the layouts of ftrace's own entries, which are not tracepoints.
const FTRACE_SYSTEM: &str = "ftrace";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Tracefs(#[from] tracefs::Error),
    #[error(
        "no tracepoint matches {pattern}{}",
        .nearest.as_ref().map(|it| format!("; did you mean {it}?")).unwrap_or_default()
    )]
    Unknown { pattern: String, nearest: Option<String> },
    #[error(transparent)]
    Glob(#[from] globset::Error),
    #[error("cannot read the format of {event}: {cause}")]
    Format { event: String, cause: format::Error },
}

#[derive(Clone, Debug, PartialEq)]
pub struct ResolvedTracepoint {
    /// The `config` of its perf event.
    pub id: u32,
    /// The event, which is named `system:name`.
    pub event: EventType,
    /// Where the payload's last fixed field ends. It need not be a multiple of 8.
    pub fixed_len: u16,
    /// This is set exactly for the kinds `SyscallEnter` and `SyscallExit`.
    pub syscall: Option<Syscall>,
}

/// Returns the tracepoints that match, sorted, and fails if none does. Either part may be a glob.
pub fn resolve(
    tracefs: &Tracefs,
    system: &str,
    name: &str,
) -> Result<Vec<ResolvedTracepoint>, Error> {
    let mut found = Vec::new();
    for (system, name) in candidates(tracefs, system, name)? {
        found.extend(read(tracefs, &system, &name)?);
    }
    if found.is_empty() {
        let pattern = format!("{system}:{name}");
        return Err(Error::Unknown { nearest: nearest(tracefs, &pattern), pattern });
    }
    Ok(found)
}

/// Reads one tracepoint, if it exists.
pub fn read(
    tracefs: &Tracefs,
    system: &str,
    name: &str,
) -> Result<Option<ResolvedTracepoint>, Error> {
    let Some(text) = tracefs.format(system, name)? else { return Ok(None) };
    let bad = |cause| Error::Format { event: format!("{system}:{name}"), cause };
    let format = format::parse(&text).map_err(bad)?;
    Ok(Some(match system {
        "syscalls" => syscall::describe(&format, &text),
        _ => describe(system, &format, &text),
    }))
}

/// Describes a tracepoint whose payload is the kernel's whole entry, as in a `perf.data` file.
pub fn from_format(system: &str, text: &str) -> Result<ResolvedTracepoint, format::Error> {
    Ok(describe(system, &format::parse(text)?, text))
}

/// Lists every tracepoint's system and name, sorted.
pub fn all(tracefs: &Tracefs) -> Result<Vec<(String, String)>, Error> {
    candidates(tracefs, "*", "*")
}

/// The tracepoint that a mistyped `system:name`, or a bare name, most likely meant.
pub fn nearest(tracefs: &Tracefs, typed: &str) -> Option<String> {
    let typed = typed.to_lowercase();
    let (typed_system, typed_name) = typed.split_once(':').unwrap_or(("", &typed));
    let typed_name = typed_name.trim_matches('*');
    let suffix = format!("_{typed_name}");
    let distance = |(system, name): &(String, String)| {
        // `syscalls:openat` and `sched:switch` leave out a prefix.
        let edits = suggest::edits(typed_name, name);
        let edits = if name.ends_with(&suffix) { edits.min(1) } else { edits };
        let system_edits = suggest::edits(typed_system, system);
        (edits + system_edits.min(2), system_edits, name.starts_with("sys_exit"), name.len())
    };
    let (system, name) = all(tracefs).ok()?.into_iter().min_by_key(distance)?;
    Some(format!("{system}:{name}"))
}

/// Lists only the directories that a glob needs; a plain name is not checked.
fn candidates(tracefs: &Tracefs, system: &str, name: &str) -> Result<Vec<(String, String)>, Error> {
    let systems = match glob(system)? {
        Some(glob) => (tracefs.systems()?.into_iter())
            .filter(|system| system != FTRACE_SYSTEM && glob.is_match(system))
            .collect(),
        None => vec![system.to_owned()],
    };
    let name_glob = glob(name)?;
    let mut found = Vec::new();
    for system in systems {
        let names = match &name_glob {
            Some(glob) => {
                tracefs.events(&system)?.into_iter().filter(|it| glob.is_match(it)).collect()
            }
            None => vec![name.to_owned()],
        };
        found.extend(names.into_iter().map(|name| (system.clone(), name)));
    }
    Ok(found)
}

pub fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?', '[', '{'])
}

fn glob(pattern: &str) -> Result<Option<GlobMatcher>, globset::Error> {
    is_glob(pattern).then(|| Ok(Glob::new(pattern)?.compile_matcher())).transpose()
}

fn describe(system: &str, format: &Format, text: &str) -> ResolvedTracepoint {
    let end = format.fields.iter().map(|field| field.offset + field.size).max().unwrap_or_default();
    let tracepoint =
        Tracepoint { system: system.into(), name: format.name.into(), format: text.into() };
    let fields = match system {
        "syscalls" => {
            format.fields.iter().filter_map(|field| syscall::in_place(format.name, field)).collect()
        }
        _ => format.fields.iter().filter_map(|field| fields::field(field, format.print)).collect(),
    };
    let mut event = EventType {
        name: format!("{system}:{}", format.name),
        kind: EventKind::Tracepoint(tracepoint),
        fields,
    };
    fields::find_binary_chars(&mut event, format.print);
    ResolvedTracepoint {
        id: format.id,
        event,
        fixed_len: end.saturating_sub(TRACEPOINT_PREFIX as u16),
        syscall: None,
    }
}

#[cfg(test)]
mod tests;
