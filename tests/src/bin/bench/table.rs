//! The results as a Markdown table.

use crate::results::{Ratio, Results, Row, Series, TRIPLINE, Target};

pub const HEADING: &str = "| measure | Tripline | peers | target | runs |\n|---|---|---|---|---|\n";

pub fn lines(results: &Results) -> String {
    let mut table = String::new();
    for row in &results.rows {
        let peers = row.tools.iter().filter(|series| series.tool != TRIPLINE);
        let peers: Vec<_> = peers.map(|peer| format!("{} {}", peer.tool, spread(peer))).collect();
        let targets: Vec<_> = row.measure.targets.iter().map(|&aim| verdict(row, aim)).collect();
        table += &format!(
            "| {}, {} | {} | {} | {} | {} |\n",
            row.measure.name,
            row.measure.unit,
            spread(row.series(TRIPLINE)),
            peers.join("; "),
            targets.join("; "),
            row.series(TRIPLINE).values.len(),
        );
    }
    table
}

fn verdict(row: &Row, target: Target) -> String {
    let ours = row.series(TRIPLINE).median();
    let (met, text) = match target {
        Target::AtMost(limit) => (ours <= limit, format!("≤ {limit}")),
        Target::Ratio(limit, peers) => match row.ratio(peers) {
            Ratio::Noise(tool) => return format!("no ratio: {tool} is within the noise"),
            Ratio::Measured { ratio, range: [low, high], peer } => {
                let text = format!("{ratio:.2} of {peer} (≤ {limit})");
                if low <= limit && limit < high {
                    return format!("unclear: {text}");
                }
                (ratio <= limit, text)
            }
        },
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
