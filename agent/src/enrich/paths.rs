//! Makes paths of the names that the programs collect, and keeps the system calls on some paths.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use foldhash::HashMap;
use globset::GlobSet;
use tripline_common::record::{flag, section, state};

use super::Filtered;
use crate::model::books::Summary;
use crate::model::catalog::EventKind;
use crate::model::plan::{Origin, PlannedEvent};
use crate::model::record::{Record, RecordWriter, Section};
use crate::model::stream::{Block, Sink};

const CONTAINER_ID_LEN: usize = 64;
/// Threads that end inside a call leave their entries behind.
const MOST_OPEN_CALLS: usize = 1 << 16;

/// What `--path` does with an event. The numbers are those of system calls.
#[derive(Clone, Copy)]
enum Role {
    Untouched,
    Entry(u32),
    /// It shares its entry's fate.
    Exit(u32),
}

pub struct Paths {
    globs: GlobSet,
    roles: Vec<Role>,
    /// The call that each thread was last seen to enter, if that was kept.
    kept_calls: HashMap<u32, u32>,
    filtered: Filtered,
    path: Vec<u8>,
    next: Box<dyn Sink>,
}

impl Paths {
    /// With no globs, everything is kept.
    pub fn new(
        events: &[PlannedEvent],
        globs: GlobSet,
        filtered: Filtered,
        next: Box<dyn Sink>,
    ) -> Self {
        let on_paths: Vec<_> = events.iter().filter_map(PlannedEvent::call_on_paths).collect();
        let role = |event: &PlannedEvent| match &event.origin {
            Origin::Syscall(call) if !globs.is_empty() && on_paths.contains(&call.number) => {
                let is_exit = matches!(event.ty.kind, EventKind::SyscallExit(_));
                if is_exit { Role::Exit(call.number) } else { Role::Entry(call.number) }
            }
            _ => Role::Untouched,
        };
        let roles = events.iter().map(role).collect();
        Self { globs, roles, kept_calls: HashMap::default(), filtered, path: Vec::new(), next }
    }

    /// `None` if the record has a path that is not known, and none that matches.
    fn matches(&mut self, record: &Record) -> Option<bool> {
        let mut verdict = Some(false);
        for directory in record.sections().filter(|it| it.kind == section::DIRECTORY) {
            match resolve(record, directory, &mut self.path) {
                Resolved::Path if self.globs.is_match(OsStr::from_bytes(&self.path)) => {
                    return Some(true);
                }
                Resolved::Path | Resolved::NoFile => {}
                Resolved::Unknown => verdict = None,
            }
        }
        verdict
    }

    fn keeps(&mut self, record: &mut Record) -> bool {
        let tid = record.header.tid;
        match self.roles.get(usize::from(record.header.event)) {
            Some(&Role::Entry(call)) => {
                let verdict = self.matches(record);
                if verdict.is_none() {
                    record.header.flags |= flag::UNDECIDED;
                }
                if self.kept_calls.len() >= MOST_OPEN_CALLS {
                    self.kept_calls.clear();
                }
                match verdict {
                    Some(false) => self.kept_calls.remove(&tid),
                    _ => self.kept_calls.insert(tid, call),
                };
                verdict != Some(false)
            }
            Some(&Role::Exit(call)) => self.kept_calls.remove(&tid) == Some(call),
            _ => true,
        }
    }

    fn rewrite(&mut self, record: &Record, out: &mut Vec<u8>) {
        let mut writer = RecordWriter::new(out, record.header, record.payload());
        let path = &mut self.path;
        for old in record.sections() {
            let (kind, is_known) = match old.kind {
                section::DIRECTORY => (section::PATH, resolve(record, old, path) == Resolved::Path),
                section::EXECUTABLE => (section::EXE, join(old, b"", path)),
                section::CGROUP_NAMES => (section::CGROUP, join(old, b"", path)),
                _ => {
                    writer.section(old);
                    continue;
                }
            };
            let (state, data) =
                if is_known { (state::WHOLE, &path[..]) } else { (state::UNREADABLE, &[][..]) };
            writer.section(Section { kind, index: old.index, state, data });
            if let Some(id) = container(data).filter(|_| kind == section::CGROUP) {
                writer.section(Section::whole(section::CONTAINER, 0, id));
            }
        }
    }
}

#[derive(PartialEq)]
enum Resolved {
    Path,
    /// Its descriptor is closed, or is a pipe or the like.
    NoFile,
    Unknown,
}

fn resolve(record: &Record, directory: Section, path: &mut Vec<u8>) -> Resolved {
    let pointer = record.payload().chunks(8).nth(directory.index.into()).unwrap_or_default();
    let text = match record.section(section::TEXT, directory.index) {
        Some(text) if text.state == state::WHOLE => text.data,
        // To calls such as `utimensat`, a null path means the descriptor's own file.
        _ if pointer == [0; 8] => b"",
        _ => return Resolved::Unknown,
    };
    match directory.state {
        state::UNREADABLE => Resolved::NoFile,
        _ if join(directory, text, path) => Resolved::Path,
        _ => Resolved::Unknown,
    }
}

/// Joins names that are listed leaf first, and a path below them, without `.` and `..`.
fn join(names: Section, below: &[u8], path: &mut Vec<u8>) -> bool {
    path.clear();
    for name in names.data.rsplit(|&byte| byte == 0).chain(below.split(|&byte| byte == b'/')) {
        match name {
            b"" | b"." => {}
            b".." => path.truncate(memchr::memrchr(b'/', path).unwrap_or(0)),
            _ => [b"/", name].iter().for_each(|part| path.extend_from_slice(part)),
        }
    }
    if path.is_empty() {
        path.push(b'/');
    }
    names.state == state::WHOLE
}

/// Docker, containerd, CRI-O and Podman all put the container's id in its cgroup's name.
fn container(cgroup: &[u8]) -> Option<&[u8]> {
    cgroup.rsplit(|byte| !byte.is_ascii_hexdigit()).find(|run| run.len() == CONTAINER_ID_LEN)
}

impl Sink for Paths {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        let mut out = Vec::with_capacity(block.records.len());
        for mut record in block.records() {
            if self.keeps(&mut record) {
                self.rewrite(&record, &mut out);
            } else {
                self.filtered.count(record.header.event.into());
            }
        }
        self.next.write(&Block { records: out.into(), ..block.clone() })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.next.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.next.finish(&self.filtered.settle(summary))
    }
}
