//! The table that ends a text stream.

use std::cmp::Reverse;

use crate::decode::escape::to_text;
use crate::decode::put::Put;
use crate::loss::{EventCounts, Summary};
use crate::model::catalog::Catalog;
use crate::output::table;

/// Past this many events, only the busiest and those with losses get a line of their own.
const MAX_ROWS: usize = 10;

pub fn put(out: &mut Vec<u8>, catalog: &Catalog, summary: &Summary) {
    let mut rows = vec![cells(["HITS", "FILTERED", "EMITTED", "LOST", "EVENT"])];
    let mut events: Vec<_> = catalog.events.iter().zip(&summary.events).collect();
    let mut others = Vec::new();
    if events.len() > MAX_ROWS {
        events.sort_by_cached_key(|(_, counts)| Reverse((!causes(counts).is_empty(), counts.hits)));
        let telling = events.iter().enumerate().take_while(|(row, (_, counts))| {
            *row < MAX_ROWS && counts.hits > 0 || !causes(counts).is_empty()
        });
        others = events.split_off(telling.count());
    }
    for (event, counts) in events {
        let mut row = cells(columns(counts));
        row.extend([to_text(event.name.as_bytes()), causes(counts)]);
        rows.push(row);
    }
    if !others.is_empty() {
        let sum = |column: usize| {
            others.iter().map(|(_, counts)| u128::from(columns(counts)[column])).sum::<u128>()
        };
        let mut row = cells([0, 1, 2, 3].map(sum));
        row.push(format!("({} other events)", others.len()));
        rows.push(row);
    }
    out.put(b"#\n");
    table::put(out, "# ", 4, &rows);

    if !summary.spans.is_empty() {
        let mut rows =
            vec![cells(["EMITTED", "FILTERED", "DISCARDED", "EVICTED", "UNFINISHED", "SPAN"])];
        for (name, counts) in &summary.spans {
            let mut row = cells([
                counts.emitted,
                counts.filtered,
                counts.discarded,
                counts.evicted,
                counts.unfinished,
            ]);
            row.push(to_text(name.as_bytes()));
            rows.push(row);
        }
        out.put(b"#\n");
        table::put(out, "# ", 5, &rows);
    }
    if summary.late > 0 {
        out.put_display(format_args!("# late, and so out of order: {}\n", summary.late));
    }
}

fn columns(counts: &EventCounts) -> [u64; 4] {
    [counts.hits, counts.filtered, counts.emitted, counts.total_lost()]
}

fn cells<const N: usize>(values: [impl ToString; N]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}

fn causes(counts: &EventCounts) -> String {
    let lost = counts.lost.iter().filter(|(_, count)| **count > 0);
    let lost = lost.map(|(&cause, count)| format!("{}: {count}", <&str>::from(cause)));
    let skipped = counts.skipped.filter(|&count| count > 0);
    let skipped = skipped.map(|count| format!("up to {count} more skipped by the kernel"));
    lost.chain(skipped).collect::<Vec<_>>().join(", ")
}
