//! The scheduler's events, in the form from which Perfetto builds CPU and thread-state tracks.

use foldhash::HashMap;

use super::proto::{ProtoMessage, ftrace, packet};
use crate::decode::{Value, value};
use crate::model::catalog::{EventType, Field};
use crate::model::record::Record;

/// These are in the order of their field numbers in Perfetto's messages, which start at 1.
const SWITCH_FIELDS: &[&str] =
    &["prev_comm", "prev_pid", "prev_prio", "prev_state", "next_comm", "next_pid", "next_prio"];
const WAKE_FIELDS: &[&str] = &["comm", "pid", "prio", "success", "target_cpu"];

pub struct SchedEvent {
    message: u64,
    fields: Vec<(u64, Field)>,
}

impl SchedEvent {
    pub fn of(event: &EventType) -> Option<Self> {
        let tracepoint =
            event.kind.tracepoint().filter(|tracepoint| tracepoint.system == "sched")?;
        let (message, names) = match &*tracepoint.name {
            "sched_switch" => (ftrace::SCHED_SWITCH, SWITCH_FIELDS),
            "sched_waking" => (ftrace::SCHED_WAKING, WAKE_FIELDS),
            "sched_wakeup" => (ftrace::SCHED_WAKEUP, WAKE_FIELDS),
            _ => return None,
        };
        let find = |name| event.fields.iter().find(|field| field.name == name).cloned();
        let fields = (1..).zip(names).filter_map(|(number, &name)| Some((number, find(name)?)));
        Some(Self { message, fields: fields.collect() })
    }

    fn pid(&self, number: u64, record: &Record) -> u64 {
        let field = self.fields.iter().find(|entry| entry.0 == number);
        field.and_then(|(_, field)| value(field, record).as_integer()).unwrap_or(0) as u64
    }
}

/// The time of the latest switch on each CPU, and the task that it ran.
#[derive(Default)]
pub struct Cpus(HashMap<u32, (u64, u64)>);

impl Cpus {
    pub fn put(&mut self, out: &mut ProtoMessage, event: &SchedEvent, record: &Record) {
        let (cpu, ts) = (record.header.cpu, record.header.ts);
        if event.message == ftrace::SCHED_SWITCH {
            let (prev, next) =
                (event.pid(ftrace::PREV_PID, record), event.pid(ftrace::NEXT_PID, record));
            // Some switches were out of scope or lost. Perfetto would never end the slice before
            // them.
            if let Some((since, running)) = self.0.insert(cpu, (ts, next))
                && running != prev
            {
                leave_blank(out, cpu, since, running, 0);
                leave_blank(out, cpu, ts, 0, prev);
            }
        }
        bundle(out, cpu, ts, record.header.tid.into(), event.message, |message| {
            for (number, field) in &event.fields {
                match value(field, record) {
                    Value::Text { bytes, .. } => message.escaped(*number, bytes),
                    other => message.number(*number, other.as_integer().unwrap_or(0) as u64),
                }
            }
        });
    }
}

/// Writes a switch to or from the idle task, whose time Perfetto does not draw.
fn leave_blank(out: &mut ProtoMessage, cpu: u32, ts: u64, prev: u64, next: u64) {
    if prev != next {
        bundle(out, cpu, ts, prev, ftrace::SCHED_SWITCH, |switch| {
            switch.number(ftrace::PREV_PID, prev);
            switch.number(ftrace::NEXT_PID, next);
        });
    }
}

fn bundle(
    out: &mut ProtoMessage,
    cpu: u32,
    ts: u64,
    tid: u64,
    message: u64,
    write: impl FnOnce(&mut ProtoMessage),
) {
    out.packet(|packet| {
        packet.nested(packet::FTRACE_EVENTS, |bundle| {
            bundle.number(ftrace::CPU, cpu.into());
            bundle.nested(ftrace::EVENT, |event| {
                event.number(ftrace::TIMESTAMP, ts);
                event.number(ftrace::PID, tid);
                event.nested(message, write);
            });
        });
    });
}
