//! A bar for each measure with a ratio for a target: Tripline's cost as a share of the best peer's.

use serde::{Deserialize, Serialize};

use crate::results::{Ratio, Results, Target};

const LEFT: f64 = 470.0;
const TOP: f64 = 50.0;
const LINE: f64 = 22.0;
/// The width of a ratio of 1.
const SCALE: f64 = 240.0;
const LONGEST: f64 = 1.25;

#[derive(Serialize, Deserialize)]
pub struct Bar {
    name: String,
    ratio: f64,
    limit: f64,
    peer: String,
}

pub fn bars(results: &Results) -> Vec<Bar> {
    let mut bars = Vec::new();
    for row in &results.rows {
        for &target in row.measure.targets {
            if let Target::Ratio(limit, peers) = target
                && let Ratio::Measured { ratio, peer, .. } = row.ratio(peers)
            {
                bars.push(Bar { name: row.measure.name.into(), ratio, limit, peer: peer.into() });
            }
        }
    }
    bars
}

pub fn svg<'a>(bars: impl Iterator<Item = &'a Bar>) -> String {
    let mut body = String::new();
    let mut y = TOP;
    for Bar { name, ratio, limit, peer } in bars {
        let width = ratio.clamp(0.0, LONGEST) * SCALE;
        let colour = if ratio <= limit { "#2a78b8" } else { "#d9662b" };
        let name = name.replace('`', "").replace('&', "&amp;").replace('<', "&lt;");
        let (baseline, mark) = (y + 12.0, LEFT + limit * SCALE);
        let (name_end, label) = (LEFT - 8.0, LEFT + LONGEST * SCALE + 8.0);
        body += &format!(
            r#"<text x="{name_end}" y="{baseline}" text-anchor="end">{name}</text>
<rect x="{LEFT}" y="{y}" width="{width:.1}" height="16" fill="{colour}"/>
<path d="M{mark:.1} {y}v16" stroke="black" stroke-width="2"/>
<text x="{label}" y="{baseline}">{ratio:.2} of {peer}</text>
"#
        );
        y += LINE;
    }
    let (height, peer) = (y + 10.0, LEFT + SCALE);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 {height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="480" y="20" text-anchor="middle" font-size="14">Tripline's cost as a share of its peer's. Shorter is better; a black mark is the target, and orange misses it.</text>
<text x="{peer}" y="42" text-anchor="middle">peer</text>
<path d="M{peer} 46V{y}" stroke="gray" stroke-dasharray="3"/>
{body}</svg>
"#
    )
}
