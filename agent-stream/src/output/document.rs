//! The members of each record, as `docs/output.md` specifies them for JSON lines and OTLP bodies.

use std::marker::PhantomData;
use std::sync::Arc;

use tripline_common::record::flag;

use super::cache::{FrameCache, SecondCache, TaskCache};
use super::lines::RecordLayout;
use super::visitor::{Visitor, number, put_details, text};
use crate::decode::put::{Put, Snippet};
use crate::decode::visit::{EventFields, PreparedField};
use crate::decode::{self, Integer, Value, stack};
use crate::loss::{Gap, Summary};
use crate::model::catalog::{Catalog, EventType, Type};
use crate::model::record::{Record, known};
use crate::model::span::{Span, Unfinished};
use crate::model::stream::{Block, Frame};

/// The keys of a record's values, of their names, and of the list of the strings that were cut.
type FieldKeys = [Snippet; 3];

const FLAGS: [(u16, &str, Value); 6] = [
    (flag::HARDIRQ, "context", Value::Text { bytes: b"hardirq", cut: false }),
    (flag::SOFTIRQ, "context", Value::Text { bytes: b"softirq", cut: false }),
    (flag::IN_PROGRESS, "began_earlier", Value::Bool(true)),
    (flag::LATE, "late", Value::Bool(true)),
    (flag::UNDECIDED, "undecided", Value::Bool(true)),
    (flag::KERNEL_MODE, "kernel_mode", Value::Bool(true)),
];

/// What a format adds to its [`Visitor`] to write a whole stream.
pub trait DocumentFormat: Visitor + Send + 'static {
    /// Follows each record's object.
    const TERMINATOR: &[u8];

    /// Writes a record's object, which starts with `type`, `ts` and `time`, and its terminator.
    fn record(out: &mut Vec<u8>, head: RecordHead, members: impl FnOnce(&mut Vec<u8>));
    fn opening(_: &mut Vec<u8>, _: &Catalog) {}
    fn closing(_: &mut Vec<u8>, _: &Catalog, _: &Summary) {}
}

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum RecordKind {
    Event,
    Span,
    Unfinished,
}

pub struct RecordHead<'a> {
    pub kind: RecordKind,
    pub ts: u64,
    /// In Unix nanoseconds, if the stream has dates.
    pub time: Option<u64>,
    /// The format's own text of the latest second of `ts`, and of `time`.
    pub seconds: &'a mut [SecondCache; 2],
}

pub struct Document<F> {
    catalog: Arc<Catalog>,
    events: Vec<DocumentEvent>,
    event_keys: FieldKeys,
    start_keys: FieldKeys,
    end_keys: FieldKeys,
    /// The keys `duration` and `span`.
    span_keys: [Snippet; 2],
    seconds: [SecondCache; 2],
    caches: MemberCaches,
    format: PhantomData<F>,
}

#[derive(Default)]
struct MemberCaches {
    show_uid: bool,
    tasks: TaskCache,
    frames: FrameCache,
    /// Holds a value's name until it is escaped.
    scratch: Vec<u8>,
}

struct DocumentEvent {
    /// The whole member `event`.
    name: Snippet,
    /// Each with its key, and with a quick reader if its value is a plain integer.
    fields: EventFields<(Snippet, Option<Integer>)>,
    has_names: bool,
}

impl<F: DocumentFormat> Document<F> {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        let events =
            catalog.events.iter().map(|event| DocumentEvent::new::<F>(event, &catalog.arch));
        let (events, show_uid) = (events.collect(), catalog.show_uid);
        let caches = MemberCaches { show_uid, ..MemberCaches::default() };
        Self {
            catalog,
            events,
            event_keys: keys::<F, _>(["fields", "names", "truncated"]),
            start_keys: keys::<F, _>(["start", "start_names", "start_truncated"]),
            end_keys: keys::<F, _>(["end", "end_names", "end_truncated"]),
            span_keys: keys::<F, _>(["duration", "span"]),
            seconds: Default::default(),
            caches,
            format: PhantomData,
        }
    }

    /// Writes a span, or with no `end` an unfinished one.
    fn put_span(
        &mut self,
        out: &mut Vec<u8>,
        record: &Record,
        span: &Unfinished,
        end: Option<&Record>,
        block: &Block,
    ) {
        let event = |record: &Record| self.events.get(usize::from(record.header.event));
        let (Some(start), caches) = (event(&span.start), &mut self.caches) else { return };
        let end = match end.map(|end| event(end).map(|event| (event, end))) {
            Some(None) => return,
            known => known.flatten(),
        };
        let kind = if end.is_some() { RecordKind::Span } else { RecordKind::Unfinished };
        F::record(out, head(kind, record, block, &mut self.seconds), |out| {
            caches.put_task::<F>(out, record);
            let [duration, name] = &self.span_keys;
            F::prepared(out, duration, |out| F::value(out, Value::Unsigned(span.duration)));
            F::prepared(out, name, |out| F::value(out, text(span.name)));
            start.put_fields::<F>(out, &span.start, &self.start_keys, &mut caches.scratch);
            if let Some((event, end)) = end {
                event.put_fields::<F>(out, end, &self.end_keys, &mut caches.scratch);
            }
            caches.put_extras::<F>(out, start, &span.start, record.header.flags, block);
            if span.has_exited {
                F::scalar(out, "exited", Value::Bool(true));
            }
        });
    }
}

impl<F: DocumentFormat> RecordLayout for Document<F> {
    const FOR_WORKER: Option<fn(&Self) -> Self> = Some(|this| Self::new(this.catalog.clone()));

    fn opening(&mut self, out: &mut Vec<u8>) {
        F::opening(out, &self.catalog);
    }

    fn block(&mut self, block: &Block) {
        self.caches.frames.reset(block);
    }

    #[inline(always)]
    fn event(&mut self, out: &mut Vec<u8>, record: &Record, block: &Block) {
        let Some(event) = self.events.get(usize::from(record.header.event)) else { return };
        let caches = &mut self.caches;
        F::record(
            out,
            head(RecordKind::Event, record, block, &mut self.seconds),
            #[inline(always)]
            |out| {
                caches.put_task::<F>(out, record);
                event.name.put(out);
                event.put_fields::<F>(out, record, &self.event_keys, &mut caches.scratch);
                if record.header.flags != 0 || record.sections().next().is_some() {
                    caches.put_extras::<F>(out, event, record, record.header.flags, block);
                }
            },
        );
    }

    fn span(&mut self, out: &mut Vec<u8>, record: &Record, span: &Span, block: &Block) {
        let (name, start, duration) = (span.name, span.start, span.duration());
        let opened = Unfinished { name, start, duration, has_exited: false };
        self.put_span(out, record, &opened, Some(&span.end), block);
    }

    fn unfinished(&mut self, out: &mut Vec<u8>, record: &Record, span: &Unfinished, block: &Block) {
        self.put_span(out, record, span, None, block);
    }

    fn gap(&mut self, out: &mut Vec<u8>, gap: &Gap) {
        let Some(event) = self.events.get(usize::from(gap.event)) else { return };
        F::object(out, |out| {
            F::scalar(out, "type", text("lost"));
            F::scalar(out, "ts", Value::Unsigned(gap.ts));
            F::scalar(out, "from", Value::Unsigned(gap.from));
            F::scalar(out, "cpu", number(gap.cpu));
            event.name.put(out);
            F::scalar(out, "count", number(gap.count));
            F::scalar(out, "cause", text(<&str>::from(gap.cause)));
        });
        out.put(F::TERMINATOR);
    }

    fn closing(&mut self, out: &mut Vec<u8>, summary: &Summary) {
        F::closing(out, &self.catalog, summary);
    }
}

fn keys<V: Visitor, const N: usize>(names: [&str; N]) -> [Snippet; N] {
    names.map(|name| Snippet::new(|out| V::key(out, name.as_bytes())))
}

#[inline(always)]
fn head<'a>(
    kind: RecordKind,
    record: &Record,
    block: &Block,
    seconds: &'a mut [SecondCache; 2],
) -> RecordHead<'a> {
    let ts = record.header.ts;
    let time = (block.wall_offset != 0).then(|| ts.saturating_add_signed(block.wall_offset));
    RecordHead { kind, ts, time, seconds }
}

impl MemberCaches {
    #[inline(always)]
    fn put_task<V: Visitor>(&mut self, out: &mut Vec<u8>, record: &Record) {
        let header = &record.header;
        self.tasks.put(out, header, |out| {
            V::scalar(out, "cpu", number(known(header.cpu)));
            V::scalar(out, "pid", Value::Unsigned(header.pid.into()));
            V::scalar(out, "tid", Value::Unsigned(header.tid.into()));
            if self.show_uid {
                V::scalar(out, "uid", number(known(header.uid)));
            }
            V::scalar(out, "comm", text(record.comm()));
        });
    }

    /// Writes what few records have: details, a stack and flags.
    fn put_extras<V: Visitor>(
        &mut self,
        out: &mut Vec<u8>,
        event: &DocumentEvent,
        record: &Record,
        flags: u16,
        block: &Block,
    ) {
        put_details::<V, _>(out, &event.fields, record);
        if let Some(frames) = stack::frames(record) {
            V::member(out, "stack", |out| {
                V::array(out, frames, |out, index| {
                    self.frames.put(out, block, index, put_frame::<V>)
                });
            });
            if stack::is_cut(record) {
                V::scalar(out, "stack_truncated", Value::Bool(true));
            }
        }
        for &(_, name, value) in FLAGS.iter().filter(|(bit, ..)| flags & bit != 0) {
            V::scalar(out, name, value);
        }
    }
}

impl DocumentEvent {
    fn new<V: Visitor>(event: &EventType, arch: &str) -> Self {
        let fields = EventFields::new(event, arch, |field, _| {
            let is_plain = !matches!(field.ty, Type::Pointer | Type::Bool | Type::Float);
            let key = Snippet::new(|out| V::key(out, field.name.as_bytes()));
            (key, Integer::of(field).filter(|_| is_plain))
        });
        let name = Snippet::new(|out| V::scalar(out, "event", text(&event.name)));
        Self { name, has_names: fields.0.iter().any(|field| field.decoder.is_some()), fields }
    }

    #[inline(always)]
    fn put_fields<V: Visitor>(
        &self,
        out: &mut Vec<u8>,
        record: &Record,
        [values, names, truncated]: &FieldKeys,
        scratch: &mut Vec<u8>,
    ) {
        let mut any_cut = false;
        V::prepared(
            out,
            values,
            #[inline(always)]
            |out| {
                V::object(
                    out,
                    #[inline(always)]
                    |out| any_cut = self.put_values::<V>(out, record),
                );
            },
        );
        if self.has_names {
            self.put_names::<V>(out, record, names, scratch);
        }
        if any_cut {
            self.put_truncated::<V>(out, record, truncated);
        }
    }

    /// Returns whether any value is a string that was cut.
    #[inline(always)]
    fn put_values<V: Visitor>(&self, out: &mut Vec<u8>, record: &Record) -> bool {
        let (payload, mut any_cut) = (record.payload(), false);
        for PreparedField { field, prepared: (key, integer), .. } in &self.fields.0 {
            let bits = integer.and_then(|integer| Some((integer.bits(payload)?, integer.signed)));
            V::prepared(
                out,
                key,
                #[inline(always)]
                |out| match bits {
                    Some((bits, true)) => V::value(out, Value::Signed(bits as i64)),
                    Some((bits, false)) => V::value(out, Value::Unsigned(bits)),
                    None => any_cut |= V::field(out, field, record),
                },
            );
        }
        any_cut
    }

    /// Leaves the member out if no value has a name.
    #[inline(always)]
    fn put_names<V: Visitor>(
        &self,
        out: &mut Vec<u8>,
        record: &Record,
        key: &Snippet,
        name: &mut Vec<u8>,
    ) {
        let mut fields = self.fields.0.iter();
        let mut next_named = |name: &mut Vec<u8>| {
            fields.find_map(|PreparedField { decoder, prepared: (key, _), .. }| {
                let decoder = decoder.as_ref()?;
                name.clear();
                decoder.put(name, record).then_some(key)
            })
        };
        let mut named = next_named(name);
        if named.is_none() {
            return;
        }
        let members = |out: &mut Vec<u8>| {
            while let Some(key) = named {
                V::prepared(out, key, |out| V::value(out, text(name.trim_ascii())));
                named = next_named(name);
            }
        };
        V::prepared(out, key, |out| V::object(out, members));
    }

    fn put_truncated<V: Visitor>(&self, out: &mut Vec<u8>, record: &Record, key: &Snippet) {
        let fields = self.fields.0.iter().map(|entry| &entry.field);
        let cut = fields
            .filter(|field| matches!(decode::value(field, record), Value::Text { cut: true, .. }));
        V::prepared(out, key, |out| V::array(out, cut.map(|field| text(&field.name)), V::value));
    }
}

fn put_frame<V: Visitor>(out: &mut Vec<u8>, frame: &Frame) {
    let members = [
        ("ip", Some(Value::Pointer(frame.ip))),
        ("symbol", frame.symbol.as_ref().map(text)),
        ("offset", Some(Value::Unsigned(frame.offset))),
        ("module", frame.module.as_ref().map(text)),
        ("file", frame.file.as_ref().map(text)),
        ("line", frame.line.map(|line| Value::Unsigned(line.into()))),
        ("inlined", frame.inlined.then_some(Value::Bool(true))),
        ("kernel", frame.kernel.then_some(Value::Bool(true))),
    ];
    let present = members.into_iter().filter_map(|(name, value)| Some((name, value?)));
    V::object(out, |out| present.for_each(|(name, value)| V::scalar(out, name, value)));
}
