//! Aligned text, one event a line.

pub(super) mod counts;
mod fields;

use std::io::{self, Write};
use std::sync::Arc;

use anstyle::{AnsiColor, Style};
use tripline_common::record::flag;

use self::fields::TextFields;
use super::cache::{FrameCache, SECOND, SecondCache, TaskCache, utc};
use super::lines::{LayoutSink, RecordLayout};
use crate::decode::put::{Put, Snippet};
use crate::decode::{escape, plain, stack};
use crate::loss::{Cause, Gap, Summary};
use crate::model::catalog::{Catalog, EventKind};
use crate::model::record::{Record, known};
use crate::model::span::{Span, Unfinished};
use crate::model::stream::{Block, Frame, Sink};

/// A longer name pushes its own fields aside, rather than those of every event.
const MAX_NAME_WIDTH: usize = 32;
/// The width of the columns of the comm, the pid and the tid.
const TASK_WIDTH: usize = 15 + 1 + 7 + 1 + 7;
const DURATION_WIDTH: usize = "999.999us".len();

const EVENT_COLOURS: [AnsiColor; 5] =
    [AnsiColor::Cyan, AnsiColor::Green, AnsiColor::Yellow, AnsiColor::Magenta, AnsiColor::Blue];
const LOSS: Style = AnsiColor::Red.on_default().bold();
const HEADING: Style = Style::new().bold();

const FLAGS: [(u16, &[u8]); 6] = [
    (flag::HARDIRQ, b" [in hardirq]"),
    (flag::SOFTIRQ, b" [in softirq]"),
    (flag::IN_PROGRESS, b" [began before the trace]"),
    (flag::KERNEL_MODE, b" [kernel mode]"),
    (flag::UNDECIDED, b" [filter undecided]"),
    (flag::LATE, b" [late]"),
];

pub fn new<W: Write + Send>(
    catalog: &Catalog,
    out: W,
    colour: bool,
) -> io::Result<impl Sink + use<W>> {
    LayoutSink::new(layout(&Arc::new(catalog.clone()), colour), out)
}

fn layout(catalog: &Arc<Catalog>, colour: bool) -> TextLayout {
    let paint = |style| if colour { style } else { Style::new() };
    let lengths = catalog.events.iter().map(|event| event.name.len());
    let width = lengths.max().unwrap_or_default().min(MAX_NAME_WIDTH);
    let events = catalog.events.iter().zip(EVENT_COLOURS.iter().cycle()).map(|(event, colour)| {
        let (style, name) = (paint(colour.on_default()), escape::to_text(event.name.as_bytes()));
        let width = if event.fields.is_empty() { 0 } else { width };
        TextEvent {
            name: Snippet::new(|out| {
                out.put_display(format_args!("{style}{name:width$}{style:#}"))
            }),
            fields: TextFields::new(event, &catalog.arch),
            is_call: matches!(event.kind, EventKind::SyscallEnter(_) | EventKind::SyscallExit(_)),
        }
    });
    TextLayout {
        catalog: catalog.clone(),
        events: events.collect(),
        origin: OriginColumns { show_uid: catalog.show_uid, ..OriginColumns::default() },
        frames: FrameCache::default(),
        heading: Some(paint(HEADING)),
        loss: paint(LOSS),
    }
}

struct TextLayout {
    catalog: Arc<Catalog>,
    events: Vec<TextEvent>,
    origin: OriginColumns,
    frames: FrameCache,
    /// The heading's style, until the heading has been written.
    heading: Option<Style>,
    loss: Style,
}

struct TextEvent {
    name: Snippet,
    fields: TextFields,
    is_call: bool,
}

/// The columns that say when and where a record was made.
#[derive(Default)]
struct OriginColumns {
    show_uid: bool,
    wall_offset: i64,
    wall: SecondCache,
    monotonic: SecondCache,
    tasks: TaskCache,
}

impl OriginColumns {
    fn put_heading(&self, out: &mut Vec<u8>, first_ts: u64) {
        let width = (first_ts / SECOND).to_string().len() + ".123456789".len();
        out.put_display(format_args!("{:15} {:width$} CPU ", "# UTC", "MONOTONIC"));
        out.put_display(format_args!("{:>15} {:>7}/{:7} ", "COMM", "PID", "TID"));
        out.put(if self.show_uid { b"  UID EVENT" } else { b"EVENT" });
    }

    #[inline(always)]
    fn put_clocks(&mut self, out: &mut Vec<u8>, ts: u64) {
        if self.wall_offset == 0 {
            out.put(b"-              ");
        } else {
            let wall = ts.saturating_add_signed(self.wall_offset);
            let nanoseconds = self.wall.put(out, wall, |out, seconds| {
                out.put_display(utc(seconds).strftime("%H:%M:%S."));
            });
            out.put_digits::<6>(nanoseconds / 1_000);
        }
        let nanoseconds = self
            .monotonic
            .put(out, ts, |out, seconds| out.put_display(format_args!(" {seconds}.")));
        out.put_digits::<9>(nanoseconds);
    }

    #[inline(always)]
    fn put(&mut self, out: &mut Vec<u8>, record: &Record) {
        let header = &record.header;
        self.put_clocks(out, header.ts);
        self.tasks.put(out, header, |out| {
            out.push(b' ');
            put_column(out, known(header.cpu), 3);
            let start = out.len();
            escape::text(out, record.comm());
            // UTF-8's continuation bytes take no column.
            let continuations = out[start..].iter().filter(|&&byte| byte & 0xc0 == 0x80).count();
            plain::align_right(out, start, 15 + continuations, b' ');
            out.put_display(format_args!(" {:7}/{:<7} ", header.pid, header.tid));
            if self.show_uid {
                put_column(out, known(header.uid), 5);
            }
        });
    }

    /// Writes these columns, and then a span's duration and name.
    #[inline]
    fn put_span(&mut self, out: &mut Vec<u8>, record: &Record, name: &[u8], duration: u64) {
        self.put(out, record);
        let column = out.len();
        plain::put_duration(out, duration);
        plain::align_right(out, column, DURATION_WIDTH, b' ');
        out.push(b' ');
        escape::text(out, name);
    }
}

impl TextLayout {
    /// Writes what few records have: details, flags and a stack. A lone frame stays on the line.
    fn put_extras(&mut self, out: &mut Vec<u8>, record: &Record, flags: u16, block: &Block) {
        fields::put_details(out, record);
        FLAGS.iter().filter(|(bit, _)| flags & bit != 0).for_each(|(_, mark)| out.put(mark));
        if let Some(stack) = stack::frames(record) {
            let before: &[u8] = if stack.len() == 1 { b" at " } else { b"\n        " };
            for index in stack {
                out.put(before);
                self.frames.put(out, block, index, put_frame);
            }
            if stack::is_cut(record) {
                out.put(before);
                out.put(b"...");
            }
        }
    }
}

impl RecordLayout for TextLayout {
    const FOR_WORKER: Option<fn(&Self) -> Self> =
        Some(|this| layout(&this.catalog, this.loss == LOSS));

    fn opening(&mut self, _: &mut Vec<u8>) {}

    fn block(&mut self, block: &Block) {
        self.frames.reset(block);
        self.origin.wall_offset = block.wall_offset;
    }

    /// The heading waits for the first line, whose time gives the width of a column.
    fn heading(&mut self, out: &mut Vec<u8>, block: &Block) {
        if let Some(style) = self.heading
            && let Some(first) = block.records().find(|record| {
                !record.is_meta()
                    || record.span().is_some()
                    || record.unfinished().is_some()
                    || record.gap().is_some()
            })
        {
            self.heading = None;
            out.put_display(style);
            self.origin.put_heading(out, first.header.ts);
            out.put_display(format_args!("{style:#}\n"));
        }
    }

    #[inline(always)]
    fn event(&mut self, out: &mut Vec<u8>, record: &Record, block: &Block) {
        let Some(event) = self.events.get(usize::from(record.header.event)) else { return };
        self.origin.put(out, record);
        event.name.put(out);
        event.fields.put(out, record);
        if record.header.flags != 0 || record.sections().next().is_some() {
            self.put_extras(out, record, record.header.flags, block);
        }
        out.push(b'\n');
    }

    fn span(&mut self, out: &mut Vec<u8>, record: &Record, span: &Span, block: &Block) {
        let event = |record: Record| self.events.get(usize::from(record.header.event));
        let Some((start, end)) = event(span.start).zip(event(span.end)) else { return };
        self.origin.put_span(out, record, span.name, span.duration());
        if start.is_call && end.is_call && !span.name.contains(&b'(') {
            start.fields.put_as_arguments(out, &span.start);
            end.fields.put_as_result(out, &span.end);
        } else {
            start.fields.put(out, &span.start);
            out.put(b" ..");
            end.fields.put(out, &span.end);
        }
        self.put_extras(out, &span.start, record.header.flags, block);
        out.push(b'\n');
    }

    fn unfinished(&mut self, out: &mut Vec<u8>, record: &Record, span: &Unfinished, block: &Block) {
        let Some(start) = self.events.get(usize::from(span.start.header.event)) else { return };
        self.origin.put_span(out, record, span.name, span.duration);
        match start.is_call && !span.name.contains(&b'(') {
            true => start.fields.put_as_arguments(out, &span.start),
            false => start.fields.put(out, &span.start),
        }
        out.put(if span.has_exited { &b" <unfinished: exited>"[..] } else { b" <unfinished>" });
        self.put_extras(out, &span.start, record.header.flags, block);
        out.push(b'\n');
    }

    fn gap(&mut self, out: &mut Vec<u8>, gap: &Gap) {
        let Some(event) = self.catalog.events.get(usize::from(gap.event)) else { return };
        self.origin.put_clocks(out, gap.ts);
        out.push(b' ');
        put_column(out, gap.cpu, 3);
        let lost = match (gap.count, gap.cause) {
            (Some(count), Cause::Skipped) => format!("LOST up to {count}"),
            (Some(count), _) => format!("LOST {count}"),
            (None, _) => "LOST an unknown number".into(),
        };
        let (style, name) = (self.loss, escape::to_text(event.name.as_bytes()));
        out.put_display(format_args!(
            "{style}{lost:>TASK_WIDTH$} {name} since {}.{:09} ({}){style:#}\n",
            gap.from / SECOND,
            gap.from % SECOND,
            <&str>::from(gap.cause),
        ));
    }

    fn closing(&mut self, out: &mut Vec<u8>, summary: &Summary) {
        counts::put(out, &self.catalog, summary);
    }
}

fn put_column(out: &mut Vec<u8>, number: Option<u32>, width: usize) {
    match number {
        Some(number) => out.put_display(format_args!("{number:width$} ")),
        None => out.put_display(format_args!("{:>width$} ", "-")),
    }
}

/// Writes a frame as `bump+0x7 app.c:12 (/usr/bin/app)`.
fn put_frame(out: &mut Vec<u8>, frame: &Frame) {
    match frame.symbol.as_ref().or(frame.module.as_ref()) {
        Some(name) => {
            escape::text(out, name.as_bytes());
            if !frame.inlined {
                out.push(b'+');
                out.put_hex(frame.offset);
            }
        }
        None => out.put_hex(frame.ip),
    }
    if let Some(file) = &frame.file {
        out.push(b' ');
        escape::text(out, file.as_bytes());
        frame.line.iter().for_each(|line| out.put_display(format_args!(":{line}")));
    }
    let place = match (&frame.symbol, &frame.module) {
        _ if frame.inlined => "inlined",
        (Some(_), Some(module)) => module,
        _ => return,
    };
    out.put(b" (");
    escape::text(out, place.as_bytes());
    out.push(b')');
}
