//! The results as a Markdown table.

use anyhow::{Context, Result};

use crate::results::{Results, Row, Series, TRIPLINE, Target};

const BEGIN: &str = "<!-- scripts/bench writes from here -->\n";
const END: &str = "<!-- to here -->\n";

pub fn markdown(results: &Results) -> String {
    let mut table = "| measure | Tripline | peers | target |\n|---|---|---|---|\n".to_owned();
    for row in &results.rows {
        let peers = row.tools.iter().filter(|series| series.tool != TRIPLINE);
        let peers: Vec<_> = peers.map(|peer| format!("{} {}", peer.tool, spread(peer))).collect();
        let targets: Vec<_> = row.measure.targets.iter().map(|&aim| verdict(row, aim)).collect();
        table += &format!(
            "| {}, {} | {} | {} | {} |\n",
            row.measure.name,
            row.measure.unit,
            spread(row.series(TRIPLINE)),
            peers.join("; "),
            targets.join("; ")
        );
    }
    table
}

/// `page` with `table` between its two markers.
pub fn replace_in(page: &str, table: &str) -> Result<String> {
    let (before, rest) = page.split_once(BEGIN).context("the page has no opening marker")?;
    let (_, after) = rest.split_once(END).context("the page has no closing marker")?;
    Ok([before, BEGIN, table, "\n", END, after].concat())
}

fn verdict(row: &Row, target: Target) -> String {
    let ours = row.series(TRIPLINE).median();
    let (met, text) = match target {
        Target::AtMost(limit) => (ours <= limit, format!("≤ {limit}")),
        Target::Ratio(limit, peers) => {
            let (ratio, peer) = row.ratio(peers);
            (ratio <= limit, format!("{ratio:.2} of {peer} (≤ {limit})"))
        }
        Target::Above(limit, peer) => {
            let excess = ours - row.series(peer).median();
            (excess <= limit, format!("{} above {peer} (≤ {limit})", number(excess)))
        }
    };
    format!("{} {text}", if met { "met:" } else { "**missed:**" })
}

/// The median, and the range if there is one.
fn spread(series: &Series) -> String {
    let (least, most) = (series.values[0], series.values[series.values.len() - 1]);
    let median = number(series.median());
    if least == most { median } else { format!("{median} ({}–{})", number(least), number(most)) }
}

fn number(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 20.0.. => 0,
        1.0.. => 1,
        0.01.. => 2,
        _ => 4,
    };
    format!("{value:.decimals$}")
}
