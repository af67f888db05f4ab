//! Puts a stream through every output, and checks that traced text stayed text.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use tripline_stream::loss::Summary;
use tripline_stream::loss::counter::StreamCounter;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::{Block, Sink};
use tripline_stream::output::summary::Summarizer;
use tripline_stream::output::{flamegraph, folded, json, otlp, perf_data, perfetto, text};
use tripline_stream::recording::{Input, Reader, Replay, Writer};
use tripline_stream::spans;
use tripline_stream::spans::Pairing;

/// A sink's output, which can be read after the sink has gone.
#[derive(Clone, Default)]
pub struct Page(Arc<Mutex<Vec<u8>>>);

impl Write for Page {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn counts(catalog: &Catalog, blocks: &[Block]) -> Summary {
    let mut counter = StreamCounter::new(catalog.events.len());
    blocks.iter().flat_map(Block::records).for_each(|record| counter.pass(&record));
    counter.summary()
}

/// Empty if the format has no way to say this stream.
pub fn written<S: Sink>(
    (catalog, blocks): (&Catalog, &[Block]),
    new: impl FnOnce(&Catalog, Page) -> io::Result<S>,
) -> Vec<u8> {
    let page = Page::default();
    let Ok(mut sink) = new(catalog, page.clone()) else { return Vec::new() };
    blocks.iter().for_each(|block| sink.write(block).unwrap());
    sink.finish(&counts(catalog, blocks)).unwrap();
    std::mem::take(&mut page.0.lock().unwrap())
}

fn printable(output: Vec<u8>) -> Vec<u8> {
    let text = str::from_utf8(&output).unwrap();
    assert!(!text.contains(|it: char| it.is_control() && it != '\n'), "{text:?}");
    output
}

/// Returns what they wrote, as do the others.
pub fn check_lines(catalog: &Catalog, blocks: &[Block]) -> [Vec<u8>; 2] {
    let text = printable(written((catalog, blocks), |catalog, out| text::new(catalog, out, false)));
    let json = printable(written((catalog, blocks), json::new));
    for line in json.split_inclusive(|&byte| byte == b'\n') {
        serde_json::from_slice::<serde::de::IgnoredAny>(line).unwrap();
    }
    [text, json]
}

pub fn check_all(catalog: &Catalog, blocks: &[Block]) -> Vec<Vec<u8>> {
    let mut outputs = check_exports(catalog, blocks);
    let options = spans::Options { min_duration: 0, keep_ends: true };
    if let Ok(mut pairing) = Pairing::new(&["syscalls:*".parse().unwrap()], options, catalog) {
        let paired = Vec::from_iter(blocks.iter().map(|it| pairing.pair(it)));
        outputs.extend(check_exports(catalog, &paired));
    }
    // It has the time of its making, so it cannot be compared.
    let mut batch = otlp::Batch::new("fuzz", catalog, 4096);
    blocks.iter().for_each(|block| batch.add(block, |_, _| {}));
    batch.take_parts().iter().for_each(|part| _ = batch.request(part));
    outputs
}

fn check_exports(catalog: &Catalog, blocks: &[Block]) -> Vec<Vec<u8>> {
    let stream = (catalog, blocks);
    let mut outputs = Vec::from(check_lines(catalog, blocks));
    outputs.extend([
        printable(written(stream, folded::new)),
        printable(written(stream, flamegraph::new)),
        written(stream, perfetto::new),
        written(stream, perf_data::new),
    ]);
    let fields = catalog.events.iter().flat_map(|event| &event.fields);
    let by = Vec::from_iter(fields.take(2).map(|field| field.name.clone()));
    for (by, histograms) in [(&by[..], &[][..]), (&[], &by)] {
        if let Ok(summarizer) = Summarizer::new(catalog, by, histograms) {
            outputs.push(printable(written(stream, |_, out| Ok(summarizer.into_sink(out)))));
        }
    }
    outputs
}

/// Asserts that a recording of the stream is whole and has every hit, and returns its records.
pub fn check_recording(catalog: &Catalog, blocks: &[Block]) -> Vec<u8> {
    let file = written((catalog, blocks), Writer::new);
    let mut reader = Reader::open(Input::new(io::Cursor::new(file)).unwrap()).unwrap();
    let replayed = read_all(&mut reader);
    assert_eq!(reader.faults().listed, [""; 0]);
    assert_eq!(counts(catalog, &replayed), counts(catalog, blocks));
    replayed.into_iter().flat_map(|block| block.records).collect()
}

pub fn read_all(replay: &mut impl Replay) -> Vec<Block> {
    std::iter::from_fn(|| replay.next_block().ok()?).collect()
}
