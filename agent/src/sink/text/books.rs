//! The table that ends a text stream.

use crate::decode::escape::to_text;
use crate::decode::put::Put;
use crate::model::books::{Books, Summary};
use crate::model::catalog::Catalog;
use crate::sink::table;

/// Past this many events, those that never fired share one line.
const MAX_IDLE_ROWS: usize = 8;

pub fn put(out: &mut Vec<u8>, catalog: &Catalog, summary: &Summary) {
    let mut rows = vec![cells(["HITS", "FILTERED", "EMITTED", "LOST", "EVENT"])];
    let mut idle = 0;
    for (event, books) in catalog.events.iter().zip(&summary.events) {
        let fired = books.hits > 0 || books.skipped.is_some_and(|it| it > 0);
        if fired || catalog.events.len() <= MAX_IDLE_ROWS {
            let mut row = cells([books.hits, books.filtered, books.emitted, books.total_lost()]);
            row.extend([to_text(event.name.as_bytes()), causes(books)]);
            rows.push(row);
        } else {
            idle += 1;
        }
    }
    if idle > 0 {
        rows.push(cells(["0", "0", "0", "0", &format!("({idle} other events)")]));
    }
    out.put(b"#\n");
    table::put(out, "# ", 4, &rows);

    if !summary.spans.is_empty() {
        let mut rows =
            vec![cells(["EMITTED", "FILTERED", "DISCARDED", "EVICTED", "UNFINISHED", "SPAN"])];
        for (name, it) in &summary.spans {
            let mut row = cells([it.emitted, it.filtered, it.discarded, it.evicted, it.unfinished]);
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

fn cells<const N: usize>(values: [impl ToString; N]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}

fn causes(books: &Books) -> String {
    let lost = books.lost.iter().filter(|(_, count)| **count > 0);
    let lost = lost.map(|(&cause, count)| format!("{}: {count}", <&str>::from(cause)));
    let skipped = books.skipped.filter(|&count| count > 0);
    let skipped = skipped.map(|count| format!("up to {count} more skipped by the kernel"));
    lost.chain(skipped).collect::<Vec<_>>().join(", ")
}
