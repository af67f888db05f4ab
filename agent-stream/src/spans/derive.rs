//! Makes the scheduler's synthetic events of its plain tracepoints, for a file that has only those.

use foldhash::{HashMap, HashSet};
use tripline_common::record::{Header, flag, section};
use tripline_common::span::{Runnable, SwitchIn, SwitchOut, cause, task_state};
use zerocopy::IntoBytes;

use super::owner::Threads;
use super::rule::SubjectFields;
use super::{Spec, bind};
use crate::decode::value;
use crate::loss::{Cause, Gap};
use crate::model::catalog::{Catalog, Field};
use crate::model::record::{Record, RecordWriter};
use crate::model::stream::Block;
use crate::model::synthetic::Synthetic;

/// The bits of `prev_state` that say why a thread is not runnable, and those of a dead one.
const ASLEEP: u32 = 0xff;
const DEAD: u32 = 0x30;

/// A scheduler tracepoint in the file.
struct SwitchSource {
    event: u16,
    subject: SubjectFields,
    /// `prev_pid` and `prev_state`, for a switch.
    previous: Option<[Field; 2]>,
    prio: Field,
    cpu: Option<Field>,
    cause: u32,
}

pub struct Derivation {
    sources: Vec<SwitchSource>,
    /// The numbers of each span's entry, which its exit follows.
    runqueue: Option<u16>,
    offcpu: Option<u16>,
    /// Whether records say which of their tasks were in scope.
    is_scoped: bool,
    threads: Threads,
    /// The thread that runs on each CPU, and all threads that run or were preempted.
    current: HashMap<u32, u32>,
    runnable: HashSet<u32>,
}

fn as_event(event: u16, task: Header) -> Header {
    Header { event, ..task }
}

impl Derivation {
    /// Adds to the catalog what these spans lack and the file can give.
    pub fn new(specs: &[Spec], catalog: &mut Catalog) -> Option<Self> {
        let source = |name: &str, cause| {
            let (number, event) = bind::find(&format!("sched:{name}"), catalog)?;
            let is_whole =
                !catalog.narrowing.cpus && !catalog.narrowing.filtered.contains(&event.name);
            let (subject, field) =
                (event.subject().filter(|_| is_whole)?, |name| event.field(name).cloned());
            Some(SwitchSource {
                event: number,
                subject: SubjectFields { tid: subject.tid.clone(), comm: subject.comm.cloned() },
                previous: field("prev_pid").zip(field("prev_state")).map(Into::into),
                prio: field("prio").or(field("prev_prio"))?,
                cpu: field("target_cpu"),
                cause,
            })
        };
        let mut sources = vec![source("sched_switch", cause::PREEMPTION)?];
        sources.extend(
            ["sched_wakeup", "sched_waking"].iter().find_map(|it| source(it, cause::WAKEUP)),
        );
        let has_wakeups = sources.len() > 1;
        sources.extend(source("sched_wakeup_new", cause::NEW));
        let mut add = |pair: [Synthetic; 2]| {
            let is_wanted = specs.iter().any(|spec| spec.events()[0] == pair[0].name());
            (is_wanted && bind::find(pair[0].name(), catalog).is_none()).then(|| {
                catalog.events.extend(pair.map(Synthetic::event_type));
                catalog.events.len() as u16 - 2
            })
        };
        let offcpu = add([Synthetic::OffcpuEntry, Synthetic::OffcpuExit]);
        let runqueue =
            has_wakeups.then(|| add([Synthetic::RunqueueEntry, Synthetic::RunqueueExit])).flatten();
        let (threads, current, runnable) = Default::default();
        let is_scoped = catalog.narrowing.tasks;
        offcpu.or(runqueue).map(|_| Self {
            sources,
            runqueue,
            offcpu,
            is_scoped,
            threads,
            current,
            runnable,
        })
    }

    pub fn apply(&mut self, block: Block) -> Block {
        let mut out = Vec::with_capacity(2 * block.records.len());
        for record in block.records() {
            out.extend_from_slice(record.bytes);
            let source = |event| self.sources.iter().position(|it| it.event == event);
            if let Some(gap) = record.gap().filter(|gap| source(gap.event).is_some()) {
                self.gaps(gap).for_each(|gap| gap.write(&mut out));
                self.runnable.clear();
            } else if let Some(gap) = record.gap_ahead().filter(|gap| source(gap.event).is_some()) {
                self.gaps(gap).for_each(|gap| gap.write_ahead(&mut out));
            } else if let Some(source) = source(record.header.event) {
                self.derive(source, &record, &mut out);
            }
        }
        Block { records: out.into(), ..block }
    }

    fn gaps(&self, gap: Gap) -> impl Iterator<Item = Gap> {
        let events = self.runqueue.into_iter().chain(self.offcpu);
        events.map(move |event| Gap { event, count: None, ..gap })
    }

    fn derive(&mut self, source: usize, record: &Record, out: &mut Vec<u8>) {
        let (source, header) = (&self.sources[source], record.header);
        let number = |field: &Field| value(field, record).as_integer().unwrap_or(0) as u32;
        let (tid, prio) = (number(&source.subject.tid), number(&source.prio) as i32);
        let subject = Header { tid, flags: 0, ..self.threads.header_of(&source.subject, record) };
        let has_subject = tid != 0 && header.flags & flag::SUBJECT_OUTSIDE == 0;
        let runnable = Runnable { cause: source.cause, prio };
        let Some([prev, state]) = source.previous.as_ref().map(|it| it.each_ref().map(number))
        else {
            if let Some(event) =
                self.runqueue.filter(|_| has_subject && !self.runnable.contains(&tid))
            {
                let cpu = source.cpu.as_ref().map_or(header.cpu, number);
                RecordWriter::new(out, Header { event, cpu, ..subject }, runnable.as_bytes());
            }
            return;
        };
        // A file of some tasks alone has the switches of others only in part.
        if self.current.insert(header.cpu, tid).is_some_and(|last| last != prev) && !self.is_scoped
        {
            let (ts, cause) = (header.ts, Cause::Unobservable);
            let gap = Gap { from: ts, ts, cpu: Some(header.cpu), event: 0, count: None, cause };
            self.gaps(gap).for_each(|gap| gap.write(out));
        }
        let task = Header { tid: prev, flags: 0, ..header };
        self.threads.note(&task);
        let is_preempted = state & ASLEEP == task_state::RUNNING;
        if !is_preempted {
            self.runnable.remove(&prev);
        }
        let mut start = |event: Option<u16>, payload: &[u8]| {
            if let Some(event) =
                event.filter(|_| prev != 0 && header.flags & flag::TASK_OUTSIDE == 0)
            {
                let mut writer = RecordWriter::new(out, as_event(event, task), payload);
                record.section(section::FRAMES, 0).map(|stack| writer.section(stack));
            }
        };
        start(self.runqueue.filter(|_| is_preempted), runnable.as_bytes());
        start(
            self.offcpu.filter(|_| state & DEAD == 0),
            SwitchOut { state: state & ASLEEP }.as_bytes(),
        );
        if has_subject {
            self.runnable.insert(tid);
            let prev_comm = zerocopy::transmute!(record.padded_comm());
            let switch = SwitchIn { prev_comm, prev_pid: prev, reserved: 0 };
            for entry in self.runqueue.into_iter().chain(self.offcpu) {
                RecordWriter::new(out, as_event(entry + 1, subject), switch.as_bytes());
            }
        }
    }
}
