//! Decides which file an argument named, from the lookups at its call's entry and exit.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use tripline_common::lookup::{AT_EXIT, LookupAnswer, note, outcome};
use tripline_common::record::{section, state};
use tripline_stream::model::record::{Record, Section};
use zerocopy::FromBytes;

use super::unread_links::{Question, UnreadLinks};
use crate::host::files::mounts::Mounts;
use crate::host::files::path_pattern::PathPattern;

/// A file's times come from a clock that may be a tick behind, and a tick is at most 10 ms.
const FILE_CLOCK_LAG: i64 = 20_000_000;

/// One `LOOKUP` section, and those that say where it had come to.
struct RecordedLookup<'a> {
    index: u16,
    answer: LookupAnswer,
    rest: &'a [u8],
    is_whole: bool,
    in_filesystem: Option<Section<'a>>,
    directory: Option<Section<'a>>,
}

impl RecordedLookup<'_> {
    fn is(&self, outcome: u32) -> bool {
        u32::from(self.answer.outcome) == outcome
    }

    fn has(&self, note: u16) -> bool {
        self.answer.notes & note != 0
    }

    /// The file's path in the namespace of its mount.
    fn path(&self) -> Option<Vec<u8>> {
        join(self.directory?, self.rest)
    }

    fn took_same_route(&self, other: &Self) -> bool {
        self.answer.route == other.answer.route && self.path() == other.path()
    }
}

fn lookups<'a>(record: &Record<'a>) -> Vec<RecordedLookup<'a>> {
    let mut found: Vec<RecordedLookup> = Vec::new();
    for section in record.sections() {
        match (section.kind, found.last_mut()) {
            (section::LOOKUP, _) => {
                let Ok((answer, rest)) = LookupAnswer::read_from_prefix(section.data) else {
                    break;
                };
                let (index, is_whole) = (section.index, section.state == state::WHOLE);
                let (in_filesystem, directory) = (None, None);
                found.push(RecordedLookup {
                    index,
                    answer,
                    rest,
                    is_whole,
                    in_filesystem,
                    directory,
                });
            }
            (section::IN_FILESYSTEM, Some(last)) => last.in_filesystem = Some(section),
            (section::DIRECTORY, Some(last)) => last.directory = Some(section),
            _ => {}
        }
    }
    found
}

/// Joins names that are listed leaf first, and a path below them. The result has no final slash,
/// so the root's is empty. A `..` stays, since it follows a name that could not be looked up.
pub fn join(names: Section, below: &[u8]) -> Option<Vec<u8>> {
    let mut path = Vec::with_capacity(names.data.len() + below.len() + 1);
    for name in names.data.rsplit(|&byte| byte == 0).chain(below.split(|&byte| byte == b'/')) {
        if !matches!(name, b"" | b".") {
            path.push(b'/');
            path.extend_from_slice(name);
        }
    }
    (names.state == state::WHOLE).then_some(path)
}

/// The lookup that says best which file the kernel used, and whether that is beyond doubt.
fn choose<'a, 'b>(
    entry: &'a RecordedLookup<'b>,
    exit: Option<&'a RecordedLookup<'b>>,
) -> (&'a RecordedLookup<'b>, bool) {
    let Some(exit) = exit else { return (entry, true) };
    let is_found = entry.is(outcome::FOUND);
    match u32::from(exit.answer.outcome) {
        // Another task may have renamed the file since.
        outcome::OPENED if is_found && entry.answer.dentry == exit.answer.dentry => {
            (if entry.rest.is_empty() { entry } else { exit }, true)
        }
        outcome::OPENED => (exit, true),
        // The call did not take the empty path for its directory.
        outcome::NO_FILE if entry.has(note::EMPTY) => (exit, true),
        _ if entry.answer.outcome == exit.answer.outcome => (entry, entry.took_same_route(exit)),
        _ if is_found => (entry, !entry.has(note::PASSED_LINKS)),
        _ => (exit, true),
    }
}

/// What one argument named.
#[derive(Default)]
pub struct NamedFile {
    pub position: u16,
    pub is_file: bool,
    pub path: Option<Vec<u8>>,
    pub is_certain: bool,
    pub matches: bool,
}

#[derive(Default)]
pub struct Lookups {
    pub patterns: Vec<PathPattern>,
    pub mounts: Mounts,
    unread_links: UnreadLinks,
}

impl Lookups {
    pub fn new(patterns: Vec<PathPattern>) -> Self {
        Self { patterns, ..Self::default() }
    }

    fn is_wanted(&self, path: &[u8]) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(path))
    }

    /// The arguments that a record has an answer for.
    pub fn resolve(&mut self, record: &Record, wall_offset: i64) -> Vec<NamedFile> {
        let lookups = lookups(record);
        let answers = || lookups.iter().filter(|lookup| !lookup.is(outcome::PASSED_LINK));
        let time = (record.header.ts as i64).saturating_add(wall_offset);
        let resolve = |entry: &RecordedLookup| {
            let exit = answers().find(|lookup| lookup.index == entry.index | AT_EXIT);
            let (chosen, is_certain) = choose(entry, exit);
            let mut named = self.name(chosen, time);
            named.position = entry.index;
            named.is_certain &= is_certain && entry.is_whole && chosen.is_whole;
            // A link that is wanted stands for what it leads to.
            let is_wanted_link = |link: &RecordedLookup| {
                link.index & !AT_EXIT == entry.index
                    && link.is(outcome::PASSED_LINK)
                    && !link.rest.split(|&byte| byte == b'/').any(|name| name == b"..")
                    && self.wanted_name(link).is_some()
            };
            named.matches = named.matches || lookups.iter().any(is_wanted_link);
            // A file that was made or opened under a wanted name may have been moved at once.
            if !named.matches && entry.is(outcome::FOUND) && !std::ptr::eq(chosen, entry) {
                named.is_certain &= !named.is_file || self.wanted_name(entry).is_none();
            }
            named
        };
        answers().filter(|lookup| lookup.index & AT_EXIT == 0).map(resolve).collect()
    }

    /// A name that the agent's own mounts give the file.
    fn own_name(&self, lookup: &RecordedLookup, wanted: impl Fn(&[u8]) -> bool) -> Option<Vec<u8>> {
        lookup.directory.filter(|directory| directory.state == state::WHOLE)?;
        self.mounts.name(lookup.answer.device, &join(lookup.in_filesystem?, lookup.rest)?, wanted)
    }

    fn wanted_name(&self, lookup: &RecordedLookup) -> Option<Vec<u8>> {
        if self.patterns.is_empty() {
            return None;
        }
        (lookup.path().filter(|path| !lookup.has(note::FOREIGN) && self.is_wanted(path)))
            .or_else(|| self.own_name(lookup, |path| self.is_wanted(path)))
    }

    fn name(&mut self, lookup: &RecordedLookup, time: i64) -> NamedFile {
        if lookup.is(outcome::NO_FILE) {
            return NamedFile { is_certain: true, ..NamedFile::default() };
        }
        if let Some(named) = self.finish(lookup, time) {
            return named;
        }
        let wanted = self.wanted_name(lookup);
        let matches = wanted.is_some();
        let path = wanted.or_else(|| match lookup.has(note::FOREIGN) {
            true => self.own_name(lookup, |_| true),
            false => lookup.path(),
        });
        let is_certain =
            path.is_some() && (lookup.is(outcome::FOUND) || lookup.is(outcome::OPENED));
        NamedFile {
            is_file: true,
            path: path.or_else(|| lookup.path()),
            is_certain,
            matches,
            position: 0,
        }
    }

    /// Goes on from a link that the program could not read. That is certain only if nothing on the
    /// way has changed since before the call.
    fn finish(&mut self, lookup: &RecordedLookup, time: i64) -> Option<NamedFile> {
        if !lookup.is(outcome::UNREAD_LINK)
            || !lookup.has(note::AGENT_ROOT)
            || lookup.has(note::FOREIGN)
        {
            return None;
        }
        let directory = [&join(lookup.directory?, b"")?[..], b"/"].concat();
        let found = self.unread_links.follow(Question {
            directory: OsStr::from_bytes(&directory).into(),
            rest: OsStr::from_bytes(lookup.rest).into(),
            follows_last: lookup.has(note::FOLLOWS),
        })?;
        // The link must still be there.
        let first = found.spellings.first()?.as_os_str().as_bytes();
        let is_certain = Some(first) == lookup.path().as_deref()
            && found.since.is_some_and(|since| since < time.saturating_sub(FILE_CLOCK_LAG));
        let is_wanted = |path: &PathBuf| {
            !path.iter().any(|name| name == "..") && self.is_wanted(path.as_os_str().as_bytes())
        };
        let matches = found.spellings.iter().chain([&found.path]).any(is_wanted);
        let path = Some(found.path.into_os_string().into_vec());
        Some(NamedFile { is_file: true, path, is_certain, matches, position: 0 })
    }
}
