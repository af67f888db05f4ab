//! Perfetto's own trace format: events as instants on their threads, spans and gaps as slices,
//! watched values as counters, and context switches as CPU tracks.

mod details;
mod proto;
mod sched;
mod tracks;

use std::io::{self, Write};

use self::details::{annotate, put_details, put_fields, put_stack};
use self::proto::{ProtoMessage, annotation, clock, event, packet, system};
use self::sched::{Cpus, SchedEvent};
use self::tracks::Tracks;
use super::lines::{LayoutSink, RecordLayout};
use super::visitor::number;
use crate::decode::visit::{self, EventFields};
use crate::decode::{Value, stack, value};
use crate::loss::{Gap, Summary};
use crate::model::catalog::{Catalog, EventKind, EventType, Field};
use crate::model::record::Record;
use crate::model::span::{Span, Unfinished};
use crate::model::stream::{Block, Sink};

pub fn new<W: Write + Send>(catalog: &Catalog, out: W) -> io::Result<impl Sink + use<W>> {
    let perfetto = Perfetto {
        kernel: catalog.kernel.clone(),
        arch: catalog.arch.clone(),
        events: catalog
            .events
            .iter()
            .map(|event| PerfettoEvent::new(event, &catalog.arch))
            .collect(),
        tracks: Tracks::default(),
        cpus: Cpus::default(),
        wall_offset: 0,
    };
    LayoutSink::new(perfetto, out)
}

struct PerfettoEvent {
    name: String,
    fields: EventFields<()>,
    sched: Option<SchedEvent>,
    /// The fields with a data watchpoint's address and new value.
    watched: Option<(Field, Field)>,
}

impl PerfettoEvent {
    fn new(event: &EventType, arch: &str) -> Self {
        let field = |name| event.fields.iter().find(|field| field.name == name).cloned();
        Self {
            name: event.name.clone(),
            fields: EventFields::new(event, arch, |_, _| ()),
            sched: SchedEvent::of(event),
            watched: field("addr")
                .zip(field("new"))
                .filter(|_| event.kind == EventKind::Breakpoint),
        }
    }
}

struct Perfetto {
    kernel: String,
    arch: String,
    events: Vec<PerfettoEvent>,
    tracks: Tracks,
    cpus: Cpus,
    wall_offset: i64,
}

fn track_event(
    out: &mut ProtoMessage,
    ts: u64,
    track: u64,
    kind: u64,
    write: impl FnOnce(&mut ProtoMessage),
) {
    out.packet(|packet| {
        packet.number(packet::TIMESTAMP, ts);
        packet.nested(packet::TRACK_EVENT, |event| {
            event.number(event::TYPE, kind);
            event.number(event::TRACK, track);
            write(event);
        });
    });
}

impl Perfetto {
    /// `ends` are a span's start, and its end if it has one.
    fn put_slice(
        &mut self,
        out: &mut Vec<u8>,
        name: &[u8],
        ends: &[Record],
        duration: u64,
        block: &Block,
    ) {
        let out = &mut ProtoMessage(out);
        let (start, end) = (ends[0].header.ts, ends[0].header.ts + duration);
        let thread = self.tracks.thread(out, &ends[0]);
        let lane = self.tracks.lane(out, Some(thread), "spans", (start, end));
        track_event(out, start, lane, event::SLICE_BEGIN, |slice| {
            slice.escaped(event::NAME, name);
            for (name, record) in ["start", "end"].into_iter().zip(ends) {
                slice.nested(event::ANNOTATIONS, |group| {
                    group.text(annotation::NAME, name);
                    let fields = &self.events[usize::from(record.header.event)].fields;
                    put_fields(group, annotation::ENTRIES, fields, record);
                });
            }
            put_details(slice, &self.events[usize::from(ends[0].header.event)].fields, &ends[0]);
            put_stack(slice, &ends[0], block);
        });
        track_event(out, end, lane, event::SLICE_END, |_| {});
    }
}

impl RecordLayout for Perfetto {
    /// The meaning of `prev_state`'s bits depends on the kernel's release.
    fn opening(&mut self, out: &mut Vec<u8>) {
        ProtoMessage(out).packet(|packet| {
            packet.nested(packet::SYSTEM_INFO, |info| {
                info.nested(system::UTSNAME, |name| {
                    name.text(system::SYSNAME, "Linux");
                    name.text(system::RELEASE, &self.kernel);
                    name.text(system::MACHINE, &self.arch);
                });
            });
        });
    }

    /// Scheduler events can only be on Perfetto's boot clock, so ours stands in for it.
    fn heading(&mut self, out: &mut Vec<u8>, block: &Block) {
        let first = block.records().next().filter(|_| block.wall_offset != self.wall_offset);
        let Some(ts) = first.map(|record| record.header.ts) else { return };
        self.wall_offset = block.wall_offset;
        let wall = ts.wrapping_add_signed(block.wall_offset);
        ProtoMessage(out).packet(|packet| {
            packet.nested(packet::CLOCK_SNAPSHOT, |snapshot| {
                for (id, time) in
                    [(clock::BOOTTIME, ts), (clock::MONOTONIC, ts), (clock::REALTIME, wall)]
                {
                    snapshot.nested(clock::CLOCKS, |clock| {
                        clock.number(clock::ID, id);
                        clock.number(clock::TIMESTAMP, time);
                    });
                }
            });
        });
    }

    fn event(&mut self, out: &mut Vec<u8>, record: &Record, block: &Block) {
        let (out, header) = (&mut ProtoMessage(out), &record.header);
        let event = &self.events[usize::from(header.event)];
        let thread = self.tracks.thread(out, record);
        if let Some(sched) = &event.sched {
            self.cpus.put(out, sched, record);
            // The CPU's track shows the fields, but has no place for a stack or for details.
            if stack::frames(record).is_none() && visit::details(record).next().is_none() {
                return;
            }
        }
        track_event(out, header.ts, thread, event::INSTANT, |instant| {
            instant.text(event::NAME, &event.name);
            put_fields(instant, event::ANNOTATIONS, &event.fields, record);
            put_details(instant, &event.fields, record);
            put_stack(instant, record, block);
        });
        let Some((address, new)) = &event.watched else { return };
        let in_kernel =
            value(address, record).as_integer().is_some_and(|address| (address as i64) < 0);
        let owner = if in_kernel { 0 } else { header.pid };
        let track = self.tracks.counter(out, owner, header.event, &event.name);
        let new = value(new, record);
        let whole = new.as_integer().and_then(|number| i64::try_from(number).ok());
        let real = if let Value::Float(number) = new {
            Some(number)
        } else {
            new.as_integer().map(|number| number as f64)
        };
        if let Some(real) = real {
            track_event(out, header.ts, track, event::COUNTER, |counter| match whole {
                Some(whole) => counter.number(event::COUNTER_VALUE, whole as u64),
                None => counter.double(event::DOUBLE_COUNTER_VALUE, real),
            });
        }
    }

    fn span(&mut self, out: &mut Vec<u8>, _: &Record, span: &Span, block: &Block) {
        self.put_slice(out, span.name, &[span.start, span.end], span.duration(), block);
    }

    fn unfinished(&mut self, out: &mut Vec<u8>, _: &Record, span: &Unfinished, block: &Block) {
        let name = [span.name, b" (unfinished)"].concat();
        self.put_slice(out, &name, &[span.start], span.duration, block);
    }

    fn gap(&mut self, out: &mut Vec<u8>, gap: &Gap) {
        let (out, start) = (&mut ProtoMessage(out), gap.from.min(gap.ts));
        let lane = self.tracks.lane(out, None, "gaps", (start, gap.ts));
        let (event, cause) = (&self.events[usize::from(gap.event)].name, <&str>::from(gap.cause));
        track_event(out, start, lane, event::SLICE_BEGIN, |slice| {
            slice.text(event::NAME, &format!("lost {event} ({cause})"));
            annotate(slice, event::ANNOTATIONS, "count", number(gap.count));
            annotate(slice, event::ANNOTATIONS, "cpu", number(gap.cpu));
        });
        track_event(out, gap.ts, lane, event::SLICE_END, |_| {});
    }

    fn closing(&mut self, _: &mut Vec<u8>, _: &Summary) {}
}
