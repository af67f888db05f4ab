//! Makes paths of the names that the programs collect, and keeps the system calls on some paths.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use tripline_common::record::{flag, meta, section, state};
use tripline_stream::filter::compiled::Verdict;
use tripline_stream::loss::{LossAccount, Summary};
use tripline_stream::model::catalog::EventKind;
use tripline_stream::model::record::{Record, RecordWriter, Section};
use tripline_stream::model::stream::{Block, Sink};

use super::lookups::{Lookups, NamedFile, join};
use crate::host::files::path_pattern::PathPattern;
use crate::plan::event::{Origin, PlannedEvent};

const CONTAINER_ID_LEN: usize = 64;
/// Threads that end inside a call leave their entries behind.
const MOST_OPEN_CALLS: usize = 1 << 16;

/// What `--path` does with an event. A `call` is a system call's number.
#[derive(Clone, Copy)]
enum PathRole {
    Untouched,
    /// It has this many arguments that name files.
    Entry {
        call: u32,
        files: usize,
    },
    /// It is submitted to io_uring, and has no exit.
    Request,
    /// It shares its entry's fate. There is no `call` if that entry is not an event.
    Exit {
        call: Option<u32>,
    },
}

pub struct Paths {
    lookups: Lookups,
    roles: Vec<PathRole>,
    /// The call that each thread was last seen to enter, and what became of it.
    entered: HashMap<u32, (Option<u32>, Verdict)>,
    account: Arc<LossAccount>,
    next: Box<dyn Sink>,
}

impl Paths {
    /// `events` is empty if no file is looked up. With no patterns, everything is kept.
    pub fn new(
        events: &[PlannedEvent],
        patterns: Vec<PathPattern>,
        account: Arc<LossAccount>,
        next: Box<dyn Sink>,
    ) -> Self {
        let on_files: Vec<_> = events.iter().filter_map(PlannedEvent::call_on_files).collect();
        let role = |event: &PlannedEvent| match (&event.origin, &event.ty.kind) {
            (Origin::Syscall(call), _) if !on_files.contains(&call.number) => PathRole::Untouched,
            (Origin::Syscall(call), EventKind::SyscallEnter(_)) => {
                PathRole::Entry { call: call.number, files: call.files.len() }
            }
            (Origin::Syscall(call), _) if !patterns.is_empty() => {
                PathRole::Exit { call: call.hidden_entry.is_none().then_some(call.number) }
            }
            _ if event.submits_to_uring() => PathRole::Request,
            _ => PathRole::Untouched,
        };
        let roles = events.iter().map(role).collect();
        Self { lookups: Lookups::new(patterns), roles, entered: HashMap::default(), account, next }
    }

    fn verdict(&self, files: usize, named: &[NamedFile]) -> Verdict {
        if named.iter().any(|file| file.matches && file.is_certain) {
            Verdict::Accept
        } else if named.len() < files || named.iter().any(|file| !file.is_certain) {
            Verdict::Undecided
        } else if self.lookups.patterns.is_empty() {
            Verdict::Accept
        } else {
            Verdict::Reject
        }
    }

    fn enter(&mut self, tid: u32, call: Option<u32>, files: usize, named: &[NamedFile]) -> Verdict {
        let verdict = self.verdict(files, named);
        if self.entered.len() >= MOST_OPEN_CALLS {
            self.entered.clear();
        }
        self.entered.insert(tid, (call, verdict));
        verdict
    }

    fn judge(&mut self, record: &Record, named: &[NamedFile]) -> Verdict {
        let tid = record.header.tid;
        match self.roles.get(usize::from(record.header.event)) {
            Some(&PathRole::Entry { call, files }) => self.enter(tid, Some(call), files, named),
            Some(&PathRole::Exit { call }) => match self.entered.remove(&tid) {
                Some((entered, verdict)) if entered == call => verdict,
                // An entry that is an event was filtered, or its loss is marked.
                _ if call.is_some() => Verdict::Reject,
                _ => Verdict::Undecided,
            },
            Some(PathRole::Request) => self.verdict(0, named),
            _ => Verdict::Accept,
        }
    }
}

/// The root is the only path with a final slash.
fn path_section(kind: u16, index: u16, path: Option<&[u8]>, is_certain: bool) -> Section<'_> {
    let state = if is_certain { state::WHOLE } else { state::CUT };
    match path {
        None => Section { kind, index, state: state::UNREADABLE, data: b"" },
        Some(path) => {
            Section { kind, index, state, data: if path.is_empty() { b"/" } else { path } }
        }
    }
}

fn rewrite(record: &Record, named: &[NamedFile], out: &mut Vec<u8>) {
    let mut writer = RecordWriter::new(out, record.header, record.payload());
    let has_text = |file: &NamedFile| record.section(section::TEXT, file.position).is_some();
    // An argument that holds several requests shows one file: if possible, one that is wanted.
    let rank = |file: &&NamedFile| (!file.matches, !file.is_file, file.is_certain);
    let arguments = named.chunk_by(|a, b| a.position == b.position);
    let shown = arguments.filter_map(|files| files.iter().min_by_key(rank));
    for file in shown.filter(|file| file.is_file || has_text(file)) {
        writer.section(path_section(
            section::PATH,
            file.position,
            file.path.as_deref(),
            file.is_certain,
        ));
    }
    for old in record.sections() {
        let kind = match old.kind {
            section::LOOKUP | section::IN_FILESYSTEM | section::DIRECTORY => continue,
            section::EXECUTABLE => section::EXE,
            section::CGROUP_NAMES => section::CGROUP,
            _ => {
                writer.section(old);
                continue;
            }
        };
        let path = join(old, b"");
        writer.section(path_section(kind, old.index, path.as_deref(), true));
        if let Some(id) = path.as_deref().filter(|_| kind == section::CGROUP).and_then(container) {
            writer.section(Section::whole(section::CONTAINER, 0, id));
        }
    }
}

/// Docker, containerd, CRI-O and Podman all put the container's id in its cgroup's name.
fn container(cgroup: &[u8]) -> Option<&[u8]> {
    cgroup.rsplit(|byte| !byte.is_ascii_hexdigit()).find(|run| run.len() == CONTAINER_ID_LEN)
}

impl Sink for Paths {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        let mut out = Vec::with_capacity(block.records.len());
        if self.roles.iter().any(|role| !matches!(role, PathRole::Untouched)) {
            self.lookups.mounts.refresh();
        }
        for mut record in block.records() {
            let named = self.lookups.resolve(&record, block.wall_offset);
            if record.header.event == meta::HIDDEN_ENTRY {
                self.enter(record.header.tid, None, 1, &named);
                continue;
            }
            match self.judge(&record, &named) {
                Verdict::Accept => {}
                Verdict::Undecided => record.header.flags |= flag::UNDECIDED,
                Verdict::Reject => {
                    self.account.count_filtered(record.header.event.into());
                    continue;
                }
            }
            rewrite(&record, &named, &mut out);
        }
        self.next.write(&Block { records: out.into(), ..block.clone() })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.next.flush()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.next.finish(summary)
    }
}
