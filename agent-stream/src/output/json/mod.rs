//! JSON Lines, as `docs/output.md` specifies them.

mod fields;

use std::io::{self, Write};
use std::sync::Arc;

use tripline_common::record::flag;

use self::fields::{Fields, Keys};
use super::cache::{Frames, SECOND, Second, Tasks, known, utc};
use super::lines::{Layout, Lines};
use crate::decode::put::{Put, Snippet};
use crate::decode::{context, escape};
use crate::loss::{Gap, Summary};
use crate::model::catalog::Catalog;
use crate::model::record::Record;
use crate::model::span::{Span, Unfinished};
use crate::model::stream::{Block, Frame, Sink};

const SCHEMA: u32 = 1;

const EVENT: Keys =
    Keys { fields: br#","fields":{"#, names: br#","names":{"#, truncated: br#","truncated":["# };
const START: Keys = Keys {
    fields: br#","start":{"#,
    names: br#","start_names":{"#,
    truncated: br#","start_truncated":["#,
};
const END: Keys = Keys {
    fields: br#","end":{"#,
    names: br#","end_names":{"#,
    truncated: br#","end_truncated":["#,
};

const FLAGS: [(u16, &[u8]); 6] = [
    (flag::HARDIRQ, br#","context":"hardirq""#),
    (flag::SOFTIRQ, br#","context":"softirq""#),
    (flag::IN_PROGRESS, br#","began_earlier":true"#),
    (flag::LATE, br#","late":true"#),
    (flag::UNDECIDED, br#","undecided":true"#),
    (flag::KERNEL_MODE, br#","kernel_mode":true"#),
];

/// Writes and flushes the `start` line.
pub fn new<W: Write + Send>(catalog: &Catalog, out: W) -> io::Result<impl Sink + use<W>> {
    Lines::new(layout(&Arc::new(catalog.clone())), out)
}

fn layout(catalog: &Arc<Catalog>) -> Json {
    let events = catalog.events.iter().map(|event| Event {
        name: Snippet::new(|out| put_member(out, "event", &event.name)),
        fields: Fields::new(event, &catalog.arch),
    });
    Json {
        catalog: catalog.clone(),
        events: events.collect(),
        origin: Origin { show_uid: catalog.show_uid, ..Origin::default() },
        frames: Frames::default(),
        scratch: Vec::new(),
    }
}

struct Json {
    catalog: Arc<Catalog>,
    events: Vec<Event>,
    origin: Origin,
    frames: Frames,
    scratch: Vec<u8>,
}

struct Event {
    name: Snippet,
    fields: Fields,
}

/// When and where a record was made.
#[derive(Default)]
struct Origin {
    show_uid: bool,
    monotonic: Second,
    wall: Second,
    tasks: Tasks,
}

impl Origin {
    #[inline(always)]
    fn put(&mut self, out: &mut Vec<u8>, record: &Record, wall_offset: i64) {
        let header = &record.header;
        if header.ts < SECOND {
            out.put_display(header.ts);
        } else {
            let nanoseconds = self.monotonic.put(out, header.ts, Put::put_unsigned);
            out.put_digits::<9>(nanoseconds);
        }
        if wall_offset == 0 {
            out.put(br#","time":null"#);
        } else {
            let wall = header.ts.saturating_add_signed(wall_offset);
            let nanoseconds = self.wall.put(out, wall, |out, seconds| {
                out.put_display(utc(seconds).strftime(r#","time":"%Y-%m-%dT%H:%M:%S."#));
            });
            out.put_digits::<9>(nanoseconds);
            out.put(b"Z\"");
        }
        self.tasks.put(out, header, |out| {
            put_serialized(out, br#","cpu":"#, &known(header.cpu));
            put_number(out, "pid", header.pid.into());
            put_number(out, "tid", header.tid.into());
            if self.show_uid {
                put_serialized(out, br#","uid":"#, &known(header.uid));
            }
            out.put(br#","comm":"#);
            escape::json(out, record.comm());
        });
    }
}

impl Json {
    /// What few records have.
    fn put_extras(&mut self, out: &mut Vec<u8>, record: &Record, flags: u16, block: &Block) {
        self.events[usize::from(record.header.event)].fields.put_context(out, record);
        if let Some(stack) = context::frames(record) {
            out.put(br#","stack":["#);
            out.put_joined(b",", stack, |out, index| self.frames.put(out, block, index, put_frame));
            let cut = context::stack_is_cut(record);
            out.put(if cut { br#"],"stack_truncated":true"# } else { b"]" });
        }
        FLAGS.iter().filter(|(bit, _)| flags & bit != 0).for_each(|(_, member)| out.put(member));
    }
}

impl Layout for Json {
    const FOR_WORKER: Option<fn(&Self) -> Self> = Some(|it| layout(&it.catalog));

    fn opening(&mut self, out: &mut Vec<u8>) {
        out.put_display(format_args!(r#"{{"type":"start","schema":{SCHEMA}"#));
        put_member(out, "host", &self.catalog.host);
        put_member(out, "boot_id", &self.catalog.boot_id);
        put_member(out, "kernel", &self.catalog.kernel);
        out.put(br#","events":["#);
        out.put_joined(b",", &self.catalog.events, |out, it| escape::json(out, it.name.as_bytes()));
        out.put(b"]}\n");
    }

    fn block(&mut self, block: &Block) {
        self.frames.reset(block);
    }

    #[inline(always)]
    fn event(&mut self, out: &mut Vec<u8>, record: &Record, block: &Block) {
        let Some(event) = self.events.get(usize::from(record.header.event)) else { return };
        out.put(br#"{"type":"event","ts":"#);
        self.origin.put(out, record, block.wall_offset);
        event.name.put(out);
        event.fields.put(out, record, &EVENT, &mut self.scratch);
        if record.header.flags != 0 || record.sections().next().is_some() {
            self.put_extras(out, record, record.header.flags, block);
        }
        out.put(b"}\n");
    }

    fn span(&mut self, out: &mut Vec<u8>, record: &Record, span: &Span, block: &Block) {
        let event = |record: Record| self.events.get(usize::from(record.header.event));
        let Some((start, end)) = event(span.start).zip(event(span.end)) else { return };
        out.put(br#"{"type":"span","ts":"#);
        self.origin.put(out, record, block.wall_offset);
        put_number(out, "duration", span.duration());
        out.put(br#","span":"#);
        escape::json(out, span.name);
        start.fields.put(out, &span.start, &START, &mut self.scratch);
        end.fields.put(out, &span.end, &END, &mut self.scratch);
        self.put_extras(out, &span.start, record.header.flags, block);
        out.put(b"}\n");
    }

    fn unfinished(&mut self, out: &mut Vec<u8>, record: &Record, span: &Unfinished, block: &Block) {
        let Some(start) = self.events.get(usize::from(span.start.header.event)) else { return };
        out.put(br#"{"type":"unfinished","ts":"#);
        self.origin.put(out, record, block.wall_offset);
        put_number(out, "duration", span.duration);
        out.put(br#","span":"#);
        escape::json(out, span.name);
        start.fields.put(out, &span.start, &START, &mut self.scratch);
        self.put_extras(out, &span.start, record.header.flags, block);
        out.put(if span.has_exited { &br#","exited":true"#[..] } else { b"" });
        out.put(b"}\n");
    }

    fn gap(&mut self, out: &mut Vec<u8>, gap: &Gap) {
        let Some(event) = self.events.get(usize::from(gap.event)) else { return };
        out.put(br#"{"type":"lost""#);
        put_number(out, "ts", gap.ts);
        put_number(out, "from", gap.from);
        put_serialized(out, br#","cpu":"#, &gap.cpu);
        event.name.put(out);
        put_serialized(out, br#","count":"#, &gap.count);
        put_member(out, "cause", gap.cause.into());
        out.put(b"}\n");
    }

    fn closing(&mut self, out: &mut Vec<u8>, summary: &Summary) {
        out.put(br#"{"type":"summary""#);
        put_number(out, "late", summary.late);
        let names = self.catalog.events.iter().map(|it| &it.name);
        put_accounts(out, br#","events":{"#, names.zip(&summary.events));
        if !summary.spans.is_empty() {
            put_accounts(out, br#","spans":{"#, summary.spans.iter().map(|(name, it)| (name, it)));
        }
        out.put(b"}\n");
    }
}

fn put_accounts<'a>(
    out: &mut Vec<u8>,
    key: &[u8],
    accounts: impl Iterator<Item = (&'a String, impl serde::Serialize)>,
) {
    out.put(key);
    out.put_joined(b",", accounts, |out, (name, counts)| {
        escape::json(out, name.as_bytes());
        put_serialized(out, b":", &counts);
    });
    out.push(b'}');
}

fn put_frame(out: &mut Vec<u8>, frame: &Frame) {
    out.put(br#"{"ip":""#);
    out.put_hex(frame.ip);
    out.push(b'"');
    frame.symbol.iter().for_each(|symbol| put_member(out, "symbol", symbol));
    put_number(out, "offset", frame.offset);
    frame.module.iter().for_each(|module| put_member(out, "module", module));
    frame.file.iter().for_each(|file| put_member(out, "file", file));
    frame.line.iter().for_each(|&line| put_number(out, "line", line.into()));
    out.put(if frame.inlined { br#","inlined":true"# } else { b"" });
    out.put(if frame.kernel { br#","kernel":true}"# } else { b"}" });
}

#[inline(always)]
fn put_key(out: &mut Vec<u8>, key: &str) {
    out.put(b",\"");
    out.put(key.as_bytes());
    out.put(b"\":");
}

fn put_member(out: &mut Vec<u8>, key: &str, text: &str) {
    put_key(out, key);
    escape::json(out, text.as_bytes());
}

fn put_number(out: &mut Vec<u8>, key: &str, number: u64) {
    put_key(out, key);
    out.put_unsigned(number);
}

fn put_serialized(out: &mut Vec<u8>, before: &[u8], value: &impl serde::Serialize) {
    out.put(before);
    serde_json::to_writer(out, value).expect("numbers and maps of them are valid JSON");
}
