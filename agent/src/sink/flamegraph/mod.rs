//! A flame graph, as one SVG file that needs nothing else.

use std::io::{self, Write};

use super::lines::Lines;
use super::stack_tree::{Kind, Label, Profile, StackTree, Visit};
use crate::decode::plain::put_duration;
use crate::decode::put::Put;
use crate::model::catalog::Catalog;
use crate::model::stream::Sink;

const ROW: usize = 18;
const ABOVE: usize = 58;
const BELOW: usize = 28;
/// Narrower frames could not be seen, and would make the file too large to open.
const MIN_SHARE: f64 = 0.0001;

pub fn new<W: Write + Send>(catalog: &Catalog, out: W) -> io::Result<impl Sink + use<W>> {
    Lines::new(StackTree::new(catalog, draw), out)
}

fn draw(out: &mut Vec<u8>, profile: &Profile) {
    let total = profile.total;
    let all = Label { text: "all".into(), kind: Kind::Group };
    let all = Visit { label: &all, depth: 0, start: 0, total, own: 0 };
    let shown = || profile.visits.iter().filter(|it| share(it.total, total) >= MIN_SHARE);
    let rows = shown().map(|visit| visit.depth + 2).max().unwrap_or(1);
    let height = ABOVE + rows * ROW + BELOW;
    let title = match profile.names[..] {
        [] => "No events".to_owned(),
        [first, second, _, _, ..] => {
            format!("{first}, {second} and {} more", profile.names.len() - 2)
        }
        ref few => few.join(", "),
    };
    out.put_display(format_args!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
         <svg xmlns=\"http://www.w3.org/2000/svg\" width=\"100%\" height=\"{height}\">\n\
         <style>\n{style}</style>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n\
         <text id=\"heading\" x=\"1%\" y=\"24\">{title}</text>\n\
         <text class=\"note\" x=\"1%\" y=\"44\">{weight}{gaps}. \
         Click a frame to zoom, and the bottom one to go back.</text>\n\
         <text id=\"search\" x=\"99%\" y=\"24\">Search</text>\n\
         <text id=\"details\" x=\"1%\" y=\"{details}\"/>\n\
         <svg id=\"frames\" x=\"1%\" width=\"98%\">\n",
        style = include_str!("style.css"),
        title = xml(&title),
        weight = weight(total, profile.timed),
        gaps = if profile.has_gaps { "; the stream has gaps, so some may be missing" } else { "" },
        details = height - 10,
    ));
    let frames = shown().map(|visit| (visit, visit.depth + 1));
    for (visit, row) in [(&all, 0)].into_iter().chain(frames) {
        out.put_display(format_args!(
            "<svg x=\"{x:.6}%\" y=\"{y}\" width=\"{width:.6}%\" height=\"{ROW}\">\
             <title>{name} ({weight}, {width:.2}%)</title>\
             <rect width=\"100%\" height=\"100%\" fill=\"{fill}\"/>\
             <text x=\"4\" y=\"13\">{name}</text></svg>\n",
            x = 100.0 * share(visit.start, total),
            y = ABOVE + (rows - 1 - row) * ROW,
            width = 100.0 * share(visit.total, total),
            name = xml(&visit.label.text),
            weight = weight(visit.total, profile.timed),
            fill = colour(visit.label),
        ));
    }
    let script = include_str!("zoom.js");
    out.put_display(format_args!("</svg>\n<script><![CDATA[\n{script}]]></script>\n</svg>\n"));
}

fn share(part: u64, total: u64) -> f64 {
    part as f64 / total.max(1) as f64
}

fn weight(amount: u64, timed: bool) -> String {
    if !timed {
        return format!("{amount} event{}", if amount == 1 { "" } else { "s" });
    }
    let mut text = Vec::new();
    put_duration(&mut text, amount);
    String::from_utf8_lossy(&text).into()
}

/// A name keeps its shade from one graph to the next.
fn colour(label: &Label) -> String {
    let shade = crc32fast::hash(label.text.as_bytes());
    let (hue, saturation) = match label.kind {
        Kind::Group => (220, 10),
        Kind::User => (15 + shade % 35, 90),
        Kind::Kernel => (190 + shade % 30, 60),
    };
    format!("hsl({hue},{saturation}%,{}%)", 66 + (shade >> 8) % 12)
}

/// Labels hold no control characters, which leaves two more that XML forbids.
fn xml(text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
