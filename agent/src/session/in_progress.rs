//! Starts the spans that were already under way when the capture began, so that a process that
//! hangs shows what it hangs in.

use std::fs;
use std::path::Path;

use tripline_common::record::{Header, flag, meta, section, state};
use tripline_stream::filter::compiled::Verdict;
use tripline_stream::model::record::{Record, RecordWriter, Section};
use tripline_stream::model::synthetic::{STATES, Synthetic};
use tripline_stream::spans::{Kind, Rule};
use zerocopy::IntoBytes;

use crate::capture::{Capture, Clock, OpenSpans};
use crate::host::process::threads;
use crate::host::process::threads::BlockedThread;
use crate::plan::event::{Origin, PlannedEvent};
use crate::plan::request::CaptureRequest;
use crate::spec::scope::Tasks;

const UNKNOWN_CPU: u32 = u32::MAX;

/// Each thread that was not running before the gate opened, with the records of its starts.
#[derive(Default)]
pub struct Blocked(Vec<(BlockedThread, Vec<u8>)>);

impl Blocked {
    /// Lists the blocked threads. Call it before the gate opens.
    pub fn survey(
        request: &CaptureRequest,
        rules: &[Rule],
        planned: &[PlannedEvent],
        capture: &Capture,
        table: Option<&OpenSpans>,
    ) -> Self {
        // Nothing tells which CPU or file a call began on.
        let is_known = request.scope.cpus.is_none() && request.paths.is_empty();
        let rules =
            rules.iter().filter(|rule| matches!(rule.kind, Kind::Syscall | Kind::Synthetic));
        let names =
            Vec::from_iter(rules.map(|rule| &planned[usize::from(rule.start.event)].ty.name));
        let starts =
            (0..).zip(capture.events()).filter(|(_, event)| names.contains(&&event.ty.name));
        let starts = Vec::from_iter(starts);
        if !is_known || starts.is_empty() {
            return Self::default();
        }
        let now = Clock::new().now();
        let describe = |thread: BlockedThread| {
            let (call, mut records) = (thread.syscall(), Vec::new());
            let (tid, pid, uid, flags) = (thread.tid, thread.pid, thread.uid, flag::IN_PROGRESS);
            let mut header =
                Header { ts: now, tid, pid, uid, cpu: UNKNOWN_CPU, flags, ..Header::default() };
            header.comm.iter_mut().zip(thread.comm()).for_each(|(to, byte)| *to = byte);
            for &(number, event) in &starts {
                header.event = number + meta::SPAN_ONLY;
                if let Some(record) = start(header, event, &thread, call)
                    && table.is_none_or(|table| table.add(number, tid).is_ok())
                {
                    records.extend(record);
                }
            }
            (thread, records)
        };
        Self(
            threads_in(&request.scope.tasks)
                .into_iter()
                .filter_map(BlockedThread::read)
                .map(describe)
                .collect(),
        )
    }

    /// Returns the records, once the gate has opened. A thread that has run meanwhile is left out,
    /// since it may have ended its call unseen.
    pub fn confirm(self) -> Vec<u8> {
        let is_still = |(thread, records): &(BlockedThread, Vec<u8>)| {
            !records.is_empty() && BlockedThread::read(thread.tid).as_ref() == Some(thread)
        };
        self.0.into_iter().filter(is_still).flat_map(|(_, records)| records).collect()
    }
}

/// Returns the event's record for this thread, if it is in that span and the filter keeps it.
fn start(
    header: Header,
    event: &PlannedEvent,
    thread: &BlockedThread,
    call: Option<(u32, [u64; 6])>,
) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    match &event.origin {
        Origin::Syscall(entry) => {
            let (_, arguments) = call.filter(|&(number, _)| number == entry.number)?;
            let payload = arguments[..entry.arguments.into()].as_bytes();
            let mut writer = RecordWriter::new(&mut bytes, header, payload);
            for &position in &entry.strings {
                let text = thread.string_at(arguments[usize::from(position)]);
                let state = if text.is_some() { state::WHOLE } else { state::UNREADABLE };
                let data = &text.unwrap_or_default();
                writer.section(Section {
                    kind: section::TEXT,
                    index: position.into(),
                    state,
                    data,
                });
            }
        }
        Origin::Synthetic(Synthetic::OffcpuEntry) => {
            let (state, _) = STATES.iter().find(|(_, letter)| *letter == thread.state)?;
            RecordWriter::new(&mut bytes, header, state.as_bytes());
        }
        // `/proc` shows no other kind of span in progress.
        _ => return None,
    }
    let verdict =
        event.filter.as_ref().zip(Record::parse(&bytes)).map(|(filter, hit)| filter.verdict(&hit));
    (verdict != Some(Verdict::Reject)).then_some(bytes)
}

fn threads_in(tasks: &Tasks) -> Vec<u32> {
    match tasks {
        Tasks::Threads(tids) => tids.clone(),
        Tasks::Processes(pids) => {
            pids.iter().flat_map(|&pid| threads::of_process(pid).unwrap_or_default()).collect()
        }
        Tasks::Cgroup(directory) => threads_under(directory),
        Tasks::All | Tasks::Command(_) => Vec::new(),
    }
}

fn threads_under(cgroup: &Path) -> Vec<u32> {
    let own = fs::read_to_string(cgroup.join("cgroup.threads")).unwrap_or_default();
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let below = children.flat_map(|child| threads_under(&child.path()));
    own.lines().filter_map(|line| line.parse().ok()).chain(below).collect()
}
