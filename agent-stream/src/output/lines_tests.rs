//! The line formats, on a stream with one of everything that a kernel rarely gives on demand.

use std::io::{Read, Seek};

use serde_json::{Value, json};
use tripline_common::record::{Header, flag, section, state};
use zerocopy::IntoBytes;

use super::protobuf;
use crate::loss::{Cause, EventCounts, Gap, Summary};
use crate::model::catalog::{Catalog, EventKind, EventType, Field, Place, Type};
use crate::model::record::{RecordWriter, Section};
use crate::model::stream::{Block, Frame, Sink};

fn catalog() -> Catalog {
    let field = |name: &str, place, ty| Field { name: name.into(), place, ty };
    let state = Type::Enum { signed: true, variants: vec![(-1, "DEAD".into())] };
    let fields = vec![
        field("new", Place::Fixed { offset: 0, size: 4 }, state),
        field("ratio", Place::Fixed { offset: 4, size: 4 }, Type::Float),
        field("from", Place::Text { index: 0 }, Type::Text),
        field("to", Place::Text { index: 1 }, Type::Text),
    ];
    let events = vec![EventType { name: "probe".into(), kind: EventKind::Sampled, fields }];
    Catalog { events, show_uid: true, ..Catalog::default() }
}

fn block() -> Block {
    let (mut records, mut comm) = (Vec::new(), [0; 16]);
    comm[..3].copy_from_slice(b"a\x1b\xff");
    let (ts, flags) = (489_000_000_123, flag::LATE | flag::UNDECIDED);
    let header = Header { ts, flags, cpu: 1, pid: 70, tid: 71, uid: 9, comm, ..Header::default() };
    RecordWriter::new(&mut records, header, [u32::MAX, 0.1f32.to_bits()].as_bytes())
        .section(Section { kind: section::TEXT, index: 0, state: state::CUT, data: b"lo\"ng" })
        .section(Section { kind: section::TEXT, index: 1, state: state::UNREADABLE, data: b"" })
        .section(Section::whole(section::PATH, 0, b"/srv/x"))
        .section(Section::whole(section::ARGS, 0, b"rm\0\0"))
        .section(Section::whole(section::PARENTS, 0, b"\x01\0\0\0init\0\0\0\0\0\0\0\0\0\0\0\0"))
        .section(Section {
            state: state::CUT,
            ..Section::whole(section::FRAMES, 0, [1u32, 0].as_bytes())
        });
    let gap =
        Gap { from: ts, ts: ts + 7, cpu: None, event: 0, count: Some(3), cause: Cause::RingFull };
    gap.write(&mut records);
    let unnamed = Frame { ip: 0x20, offset: 0x10, module: Some("/app".into()), ..Frame::default() };
    let (symbol, file) = (Some("bump".into()), Some("app.c".into()));
    let named = Frame { symbol, file, line: Some(12), ..unnamed.clone() };
    let frames = vec![unnamed.into(), named.into()];
    Block { records: records.into(), wall_offset: 1_800_000_000_999_999_877, frames }
}

fn written<S: Sink>(new: impl FnOnce(&Catalog, std::fs::File) -> std::io::Result<S>) -> String {
    String::from_utf8(written_bytes(new)).unwrap()
}

fn written_bytes<S: Sink>(
    new: impl FnOnce(&Catalog, std::fs::File) -> std::io::Result<S>,
) -> Vec<u8> {
    let (mut file, mut bytes) = (tempfile::tempfile().unwrap(), Vec::new());
    let mut sink = new(&catalog(), file.try_clone().unwrap()).unwrap();
    sink.write(&block()).unwrap();
    let counts = EventCounts {
        hits: 4,
        emitted: 1,
        lost: [(Cause::RingFull, 3)].into(),
        ..EventCounts::default()
    };
    sink.finish(&Summary { late: 1, events: vec![counts], ..Summary::default() }).unwrap();
    file.rewind().unwrap();
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn json_follows_its_schema() {
    let text = written(super::json::new);
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let expected = [
        json!({"type": "start", "schema": 1, "host": "", "boot_id": "", "kernel": "", "events": ["probe"]}),
        json!({
            "type": "event", "ts": 489_000_000_123_u64, "time": "2027-01-15T08:08:10.000000000Z",
            "cpu": 1, "pid": 70, "tid": 71, "uid": 9, "comm": "a\u{1b}\\xff", "event": "probe",
            "fields": {"new": -1, "ratio": 0.1, "from": "lo\"ng", "to": null},
            "names": {"new": "DEAD"}, "truncated": ["from"], "paths": {"from": "/srv/x"},
            "args": ["rm", ""], "parents": [{"pid": 1, "comm": "init"}],
            "stack": [
                {"ip": "0x20", "symbol": "bump", "offset": 16, "module": "/app", "file": "app.c", "line": 12},
                {"ip": "0x20", "offset": 16, "module": "/app"},
            ],
            "stack_truncated": true, "late": true, "undecided": true,
        }),
        json!({
            "type": "lost", "ts": 489_000_000_130_u64, "from": 489_000_000_123_u64, "cpu": null,
            "event": "probe", "count": 3, "cause": "ring_full",
        }),
        json!({"type": "summary", "late": 1, "events": {
            "probe": {"hits": 4, "filtered": 0, "emitted": 1, "lost": {"ring_full": 3}, "skipped": null},
        }}),
    ];
    assert_eq!(lines, expected);
}

#[test]
fn text_is_aligned_and_ends_with_the_counts() {
    let expected = r#"
# UTC           MONOTONIC     CPU            COMM     PID/TID       UID EVENT
08:08:10.000000 489.000000123   1       a\x1b\xff      70/71          9 probe new=DEAD ratio=0.1 from="lo\"ng"... to=<unreadable> abspath="/srv/x" args=["rm",""] parents=init(1) [filter undecided] [late]
        bump+0x10 app.c:12 (/app)
        /app+0x10
        ...
08:08:10.000000 489.000000130   -                          LOST 3 probe since 489.000000123 (ring_full)
#
# HITS  FILTERED  EMITTED  LOST  EVENT
#    4         0        1     3  probe  ring_full: 3
# late, and so out of order: 1
"#;
    assert_eq!(written(|catalog, out| super::text::new(catalog, out, false)), expected[1..]);
}

/// All the messages or strings at the end of a path of field numbers.
fn nested<'a>(message: &'a [u8], path: &[u64]) -> Vec<&'a [u8]> {
    path.iter().fold(vec![message], |messages, &number| {
        let fields = messages.into_iter().flat_map(protobuf::fields);
        let wanted = fields.filter_map(|(found, value)| match value {
            protobuf::WireValue::Bytes(bytes) if found == number => Some(bytes),
            _ => None,
        });
        wanted.collect()
    })
}

#[test]
fn perfetto_has_the_details() {
    let trace = written_bytes(super::perfetto::new);
    let (name, string, entries, items) = (10, 6, 11, 12);
    // `Trace.packet`, `TracePacket.track_event`, `TrackEvent.debug_annotations`.
    let annotations = nested(&trace, &[1, 11, 4]);
    let details = annotations.iter().find(|entry| nested(entry, &[name]) == [b"details"]).unwrap();
    let texts = |path: &[u64]| nested(details, path).join(&b' ');
    assert_eq!(texts(&[entries, name]), b"paths args parents");
    assert_eq!(texts(&[entries, entries, name]), b"from");
    assert_eq!(texts(&[entries, entries, string]), b"/srv/x");
    assert_eq!(texts(&[entries, items, string]), b"rm ");
    assert_eq!(texts(&[entries, items, entries, string]), b"init");
}

/// Reads an OTLP `AnyValue`.
fn any_value(message: &[u8]) -> Value {
    let text = |bytes| str::from_utf8(bytes).unwrap();
    let member = |pair| (text(nested(pair, &[1])[0]), any_value(nested(pair, &[2])[0]));
    match protobuf::fields(message).next() {
        None => Value::Null,
        Some((1, protobuf::WireValue::Bytes(bytes))) => text(bytes).into(),
        Some((2, protobuf::WireValue::Number(truth))) => (truth != 0).into(),
        Some((3, protobuf::WireValue::Number(number))) => (number as i64).into(),
        Some((4, protobuf::WireValue::Bytes(bits))) => {
            f64::from_le_bytes(bits.try_into().unwrap()).into()
        }
        Some((5, _)) => nested(message, &[5, 1]).into_iter().map(any_value).collect(),
        Some(_) => nested(message, &[6, 1]).into_iter().map(member).collect(),
    }
}

#[test]
fn an_otlp_body_is_the_json_line() {
    let mut batch = super::otlp::Batch::new("test", &catalog(), usize::MAX);
    batch.add(&block(), |_, _| {});
    let parts = batch.take_parts();
    let request = batch.request(&parts[0]);
    let bodies = Vec::from_iter(nested(&request, &[1, 2, 2, 5]).into_iter().map(any_value));
    let text = written(super::json::new);
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(bodies, lines[1..3]);
}

/// A sink that is flushed after each block never uses its workers.
#[test]
fn the_workers_write_what_one_thread_would() {
    fn check<S: Sink>(new: impl Fn(&Catalog, std::fs::File) -> std::io::Result<S>) {
        let numbered = |n: i64, copies| {
            let Block { records, wall_offset, frames } = block();
            Block {
                records: records.repeat(copies).into(),
                wall_offset: wall_offset + n * 1000,
                frames,
            }
        };
        let mut blocks: Vec<_> = (0..20).map(|n| numbered(n, 100 * n as usize)).collect();
        // This block makes too much text for one job.
        let long = Frame { symbol: Some("x".repeat(4000)), ..Frame::default() };
        blocks.push(Block { frames: vec![long.into(); 2], ..numbered(20, 1500) });
        blocks.push(numbered(21, 3000));
        let [alone, spread] = [true, false].map(|pauses| {
            let file = tempfile::NamedTempFile::new().unwrap();
            let mut sink = new(&catalog(), file.reopen().unwrap()).unwrap();
            for block in &blocks {
                sink.write(block)
                    .and_then(|()| if pauses { sink.flush() } else { Ok(()) })
                    .unwrap();
            }
            sink.finish(&Summary::default()).unwrap();
            std::fs::read(file).unwrap()
        });
        assert!(alone.len() > 16 << 20 && alone == spread);
    }
    check(super::json::new);
    check(|catalog, out| super::text::new(catalog, out, true));
}
