use tripline_common::record::{Header, section};
use zerocopy::IntoBytes;

use super::*;
use crate::decode::stack;
use crate::loss::{Cause, Gap};
use crate::model::catalog::{EventKind, EventType, Field, Place, Type};
use crate::model::record::{RecordWriter, Section};
use crate::model::stream::Frame;

const OPEN: u16 = 0;
const CLOSE: u16 = 1;
const OTHER: u16 = 2;
const KEYED: &str = "uprobe:app:f(id)..close(id)";

fn pairing(span: &str, min_duration: u64) -> Pairing {
    let event = |name: &str, is_return| EventType {
        name: name.into(),
        kind: EventKind::Probe { function: "f".into(), is_return, frame: None },
        fields: vec![Field {
            name: "id".into(),
            place: Place::Fixed { offset: 0, size: 8 },
            ty: Type::Int { signed: false },
        }],
    };
    let events = vec![event("uprobe:app:f", false), event("close", true), event("other", false)];
    let options = Options { min_duration, keep_ends: false };
    Pairing::new(&[span.parse().unwrap()], options, &Catalog { events, ..Catalog::default() })
        .unwrap()
}

#[derive(Default)]
struct Input(Vec<u8>);

impl Input {
    fn hits(mut self, hits: impl IntoIterator<Item = (u64, u16, u64)>) -> Self {
        for (ts, event, id) in hits {
            let header = Header { ts, event, tid: 7, ..Header::default() };
            RecordWriter::new(&mut self.0, header, id.as_bytes());
        }
        self
    }

    fn gap(mut self, event: u16, from: u64, ts: u64) -> Self {
        Gap { from, ts, cpu: None, event, count: None, cause: Cause::RingFull }.write(&mut self.0);
        self
    }

    /// The start and end times of the spans that come out.
    fn through(self, pairing: &mut Pairing) -> Vec<(u64, u64)> {
        let block = pairing.pair(&Block { records: self.0.into(), ..Block::default() });
        let spans = block.records().filter_map(|it| it.span());
        spans.map(|span| (span.start.header.ts, span.end.header.ts)).collect()
    }
}

fn counts(pairing: &mut Pairing) -> SpanCounts {
    pairing.finish(None);
    pairing.counts(&[]).remove(0).1
}

#[test]
fn keys_pair_across_one_another_and_every_start_is_counted() {
    let mut pairing = pairing(KEYED, 10);
    let input = Input::default()
        .hits([
            (1, CLOSE, 1),
            (2, OPEN, 1),
            (3, OPEN, 2),
            (4, OPEN, 3),
            (5, OPEN, 2),
            (6, CLOSE, 3),
        ])
        .hits([(20, CLOSE, 1), (30, CLOSE, 2), (31, CLOSE, 2), (40, OPEN, 4)]);
    assert_eq!(input.through(&mut pairing), [(2, 20), (5, 30)]);
    let expected = SpanCounts { emitted: 2, filtered: 1, unfinished: 2, ..SpanCounts::default() };
    assert_eq!(counts(&mut pairing), expected);
}

#[test]
fn a_gap_in_either_event_discards_what_is_open() {
    for (lossy, spans) in [(OPEN, 1), (CLOSE, 1), (OTHER, 2)] {
        let mut pairing = pairing(KEYED, 0);
        let input = Input::default().hits([(1, OPEN, 1)]).gap(lossy, 2, 3);
        let found = input.hits([(4, OPEN, 2), (5, CLOSE, 1), (6, CLOSE, 2)]).through(&mut pairing);
        assert_eq!((found.len(), found.last()), (spans, Some(&(4, 6))));
        assert_eq!(counts(&mut pairing).discarded, 2 - spans as u64);
    }
}

#[test]
fn a_span_that_ends_inside_a_gap_is_discarded_before_the_gap_is_over() {
    let (mut pairing, mut input) = (pairing(KEYED, 0), Input::default().hits([(1, OPEN, 1)]));
    let gap = Gap { from: 2, ts: 9, cpu: None, event: CLOSE, count: None, cause: Cause::Skipped };
    gap.write_ahead(&mut input.0);
    let found = input.hits([(3, CLOSE, 1), (4, OPEN, 1), (5, CLOSE, 1)]).through(&mut pairing);
    assert_eq!((found.len(), counts(&mut pairing).discarded), (0, 2));
}

#[test]
fn recursive_calls_return_innermost_first() {
    let input = Input::default().hits([(1, OPEN, 0), (2, OPEN, 0), (3, CLOSE, 0), (4, CLOSE, 0)]);
    assert_eq!(input.through(&mut pairing("uprobe:app:f", 0)), [(2, 3), (1, 4)]);
}

#[test]
fn one_event_can_end_a_span_and_start_the_next() {
    let input = Input::default().hits([(1, OTHER, 0), (3, OTHER, 0), (7, OTHER, 0)]);
    assert_eq!(input.through(&mut pairing("other..other", 0)), [(1, 3), (3, 7)]);
}

#[test]
fn starts_that_never_end_take_bounded_memory() {
    let (mut pairing, starts) = (pairing(KEYED, 0), 100_000);
    let input = Input::default().hits((0..starts).map(|id| (id, OPEN, id)));
    let found = input.hits([(starts, CLOSE, 0), (starts, CLOSE, starts - 1)]).through(&mut pairing);
    assert_eq!(found, [(starts - 1, starts)]);
    assert!(pairing.work.used <= MEMORY);
    let counts = counts(&mut pairing);
    assert!(counts.evicted > 0);
    assert_eq!(counts.evicted + counts.unfinished, starts - 1);
}

#[test]
fn a_large_start_keeps_its_stack_in_a_later_block() {
    let (mut pairing, mut records) = (pairing(KEYED, 0), Vec::new());
    RecordWriter::new(&mut records, Header::default(), 1u64.as_bytes())
        .section(Section::whole(section::ARGS, 0, &[b'x'; 60_000]))
        .section(Section::whole(section::FRAMES, 0, [1u32].as_bytes()));
    let frames =
        |ips: &[u64]| ips.iter().map(|&ip| Frame { ip, ..Frame::default() }.into()).collect();
    pairing.pair(&Block { records: records.into(), frames: frames(&[10, 11]), wall_offset: 0 });

    let records = Input::default().hits([(5, CLOSE, 1)]).0.into();
    let block = pairing.pair(&Block { records, frames: frames(&[20, 21]), wall_offset: 0 });
    let span = block.records().next().unwrap().span().unwrap();
    let stack = stack::frames(&span.start).unwrap().map(|index| block.frames[index].ip);
    assert_eq!(stack.collect::<Vec<_>>(), [11]);
}
