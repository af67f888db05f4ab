//! What comes before the samples: attributes, names, the host, and tracepoints' formats.

use std::collections::BTreeMap;

use perf_event_open_sys::bindings as abi;
use zerocopy::IntoBytes;

use super::{ExportedEvent, put_record, put_string};
use crate::model::catalog::Catalog;
use crate::perf_format::{MAGIC, PIPE_HEADER_LEN, TRACING_MAGIC, UPDATE_NAME, feature, record};

const SAMPLE_ID_ALL: u64 = 1 << 18;
/// Stops perf report from warning that it cannot name kernel frames, whose names are in the file.
const EXCLUDE_KERNEL: u64 = 1 << 5;
const RING_PAGE: &str = "\
\tfield: u64 timestamp;\toffset:0;\tsize:8;\tsigned:0;
\tfield: local_t commit;\toffset:8;\tsize:8;\tsigned:1;
\tfield: int overwrite;\toffset:8;\tsize:1;\tsigned:1;
\tfield: char data;\toffset:16;\tsize:4080;\tsigned:0;
";

pub fn put(out: &mut Vec<u8>, catalog: &Catalog, events: &[ExportedEvent]) {
    out.extend(MAGIC);
    out.extend(PIPE_HEADER_LEN.to_le_bytes());
    for event in events {
        put_record(out, record::ATTR, 0, |out| put_attribute(out, event));
    }
    for (feature, text) in [
        (feature::HOSTNAME, &catalog.host),
        (feature::OS_RELEASE, &catalog.kernel),
        (feature::ARCH, &catalog.arch),
    ] {
        let mut padded = Vec::new();
        put_string(&mut padded, text.as_bytes());
        put_record(out, record::FEATURE, 0, |out| {
            out.extend(feature.to_le_bytes());
            out.extend((padded.len() as u32).to_le_bytes());
            out.extend(padded);
        });
    }
    for (event, described) in events.iter().zip(&catalog.events) {
        put_record(out, record::EVENT_UPDATE, 0, |out| {
            out.extend([UPDATE_NAME, event.id].as_bytes());
            put_string(out, described.name.as_bytes());
        });
    }
    if events.iter().any(|event| event.entry.is_some()) {
        let formats = tracing_data(events);
        put_record(out, record::TRACING_DATA, 0, |out| {
            out.extend((formats.len() as u32).to_le_bytes());
        });
        out.extend(formats);
    }
}

/// The first, 64-byte version of `perf_event_attr`, and then the event's id.
fn put_attribute(out: &mut Vec<u8>, event: &ExportedEvent) {
    let (kind, config) = match &event.entry {
        Some(entry) => (abi::PERF_TYPE_TRACEPOINT, entry.id.into()),
        None => (abi::PERF_TYPE_RAW, 0),
    };
    let (period, read_format, flags) = (1, 0, SAMPLE_ID_ALL | EXCLUDE_KERNEL);
    out.extend([kind, abi::PERF_ATTR_SIZE_VER0].as_bytes());
    out.extend([config, period, event.sample_type(), read_format, flags].as_bytes());
    out.extend([0, 0, event.id].as_bytes());
}

fn tracing_data(events: &[ExportedEvent]) -> Vec<u8> {
    let mut systems: BTreeMap<&str, BTreeMap<u16, &str>> = BTreeMap::new();
    for entry in events.iter().filter_map(|event| event.entry.as_ref()) {
        let tracepoint = &entry.tracepoint;
        systems.entry(&tracepoint.system).or_default().insert(entry.id, &tracepoint.format);
    }
    let (big_endian, long_size, page_size) = (0, 8, 4096u32);
    let mut out =
        [&TRACING_MAGIC[..], b"0.6\0", &[big_endian, long_size], page_size.as_bytes()].concat();
    // Samples have no part in ftrace's ring, but perf insists on the layout of its pages.
    let page_len = RING_PAGE.len() as u64;
    out.extend([b"header_page\0", page_len.as_bytes(), RING_PAGE.as_bytes()].concat());
    out.extend([&b"header_event\0"[..], &[0; 8], &[0; 4]].concat());
    out.extend((systems.len() as u32).to_le_bytes());
    for (system, formats) in systems {
        out.extend([system.as_bytes(), b"\0", (formats.len() as u32).as_bytes()].concat());
        for format in formats.into_values() {
            out.extend([(format.len() as u64).as_bytes(), format.as_bytes()].concat());
        }
    }
    // Three zero lengths say that there are no kernel symbols, printk formats or saved names.
    out.resize((out.len() + 4 + 4 + 8).next_multiple_of(8), 0);
    out
}
