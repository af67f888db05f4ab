//! Rows of text in aligned columns.

use crate::decode::put::Put;

/// The first `numbers` columns are aligned to the right, and the others to the left.
pub fn put(out: &mut Vec<u8>, indent: &str, numbers: usize, rows: &[Vec<String>]) {
    let columns = rows.iter().map(Vec::len).max().unwrap_or_default();
    let width = |column| {
        rows.iter().filter_map(|row| Some(row.get::<usize>(column)?.chars().count())).max()
    };
    let widths: Vec<_> = (0..columns).filter_map(width).collect();
    for row in rows {
        out.put(indent.as_bytes());
        out.put_joined(
            b"  ",
            row.iter().zip(&widths).enumerate(),
            |out, (column, (cell, width))| {
                let padding = " ".repeat(width - cell.chars().count());
                let [first, second] =
                    if column < numbers { [&padding, cell] } else { [cell, &padding] };
                out.put_display(format_args!("{first}{second}"));
            },
        );
        while out.pop_if(|byte| *byte == b' ').is_some() {}
        out.push(b'\n');
    }
}
