//! Prints the commonest values of a field in a recording, among the hits that pass some filters:
//! `cargo run --example top_values app.tl filename 'flags & 0x40'`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;

use tripline_stream::decode::{self, plain};
use tripline_stream::loss::EventCounts;
use tripline_stream::recording::{Input, Reader, Replay};
use tripline_stream::select::{Criteria, Selector};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [path, name, filters @ ..] = &args[..] else {
        return Err("usage: top_values FILE FIELD [FILTER]...".into());
    };
    let mut reader = Reader::open(Input::new(File::open(path)?)?)?;
    let criteria = Criteria { filters, ..Criteria::default() };
    let mut selector = Selector::new(criteria, reader.catalog().clone())?;

    let mut counts = BTreeMap::<Vec<u8>, u64>::new();
    while let Some(block) = reader.next_block()? {
        for record in selector.apply(block).records() {
            // A record that is not a hit, such as a gap, has no entry in the catalog.
            let event = selector.catalog.events.get(usize::from(record.header.event));
            if let Some(field) = event.and_then(|event| event.field(name)) {
                let mut text = Vec::new();
                plain::put(&mut text, decode::value(field, &record));
                *counts.entry(text).or_default() += 1;
            }
        }
    }

    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    for (text, count) in counts.iter().take(10) {
        println!("{count:8} {}", String::from_utf8_lossy(text));
    }
    let summary = selector.summary(reader.summary());
    let lost: u64 = summary.events.iter().map(EventCounts::total_lost).sum();
    println!("{} gaps, {lost} hits lost", summary.gaps);
    Ok(())
}
