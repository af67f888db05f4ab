//! A flame graph, as one SVG file that needs nothing else.

use std::io::{self, Write};

use super::stacks::{FrameKind, FrameLabel, Profile, StackSink, Visit};
use crate::model::catalog::Catalog;
use crate::model::stream::Sink;

const ROW: usize = 18;
const HEADING: usize = 24;
const NOTE: usize = 20;
const BELOW: usize = 28;
/// Narrower frames could not be seen, and would make the file too large to open.
const MIN_SHARE: f64 = 0.0001;

pub fn new<W: Write + Send>(catalog: &Catalog, out: W) -> io::Result<impl Sink + use<W>> {
    Ok(StackSink::new(catalog, draw, out))
}

/// One profile's part of the picture. Each unit has its own, since their shares cannot be compared.
struct Graph<'a> {
    profile: &'a Profile<'a>,
    notes: Vec<String>,
    rows: usize,
}

fn shown<'a>(profile: &'a Profile) -> impl Iterator<Item = Visit<'a>> {
    profile.visits().filter(|visit| profile.share(visit.total) >= MIN_SHARE)
}

impl<'a> Graph<'a> {
    fn new(profile: &'a Profile) -> Self {
        let total = profile.amount(profile.total);
        let usage = format!("{total}. Click a frame to zoom, and the bottom one to go back.");
        let notes = [Some(usage), profile.gaps.clone(), profile.approximation()];
        let rows = shown(profile).map(|visit| visit.depth + 2).max().unwrap_or(1);
        Self { profile, notes: notes.into_iter().flatten().collect(), rows }
    }

    fn height(&self) -> usize {
        HEADING + self.notes.len() * NOTE + (self.rows + 1) * ROW + BELOW
    }

    fn draw(&self, out: &mut dyn Write, top: usize) -> io::Result<()> {
        let profile = self.profile;
        let title = xml(&match profile.names[..] {
            [] => "No events".to_owned(),
            [first, second, _, _, ..] => {
                format!("{first}, {second} and {} more", profile.names.len() - 2)
            }
            ref few => few.join(", "),
        });
        writeln!(
            out,
            "<svg class=\"graph\" y=\"{top}\" height=\"{height}\">\n\
             <text class=\"heading\" x=\"1%\" y=\"{HEADING}\">{title}</text>\n\
             <text class=\"search\" x=\"99%\" y=\"{HEADING}\">Search</text>\n\
             <text class=\"details\" x=\"1%\" y=\"{details}\"/>",
            height = self.height(),
            details = self.height() - 10,
        )?;
        for (line, note) in self.notes.iter().enumerate() {
            let (class, y) =
                (if line == 0 { "note" } else { "caveat" }, HEADING + (line + 1) * NOTE);
            writeln!(out, "<text class=\"{class}\" x=\"1%\" y=\"{y}\">{}</text>", xml(note))?;
        }
        writeln!(out, "<svg class=\"frames\" x=\"1%\" width=\"98%\">")?;
        let all = FrameLabel { text: "all".into(), kind: FrameKind::Group };
        let all = Visit { label: &all, depth: 0, start: 0, total: profile.total, own: 0 };
        let frames = shown(profile).map(|visit| (visit.depth + 1, visit));
        for (row, visit) in [(0, all)].into_iter().chain(frames) {
            writeln!(
                out,
                "<svg x=\"{x:.6}%\" y=\"{y}\" width=\"{width:.6}%\" height=\"{ROW}\">\
                 <title>{name} ({weight}, {width:.2}%)</title>\
                 <rect width=\"100%\" height=\"100%\" fill=\"{fill}\"/>\
                 <text x=\"4\" y=\"13\">{name}</text></svg>",
                x = 100.0 * profile.share(visit.start),
                y = self.height() - BELOW - (row + 1) * ROW,
                width = 100.0 * profile.share(visit.total),
                name = xml(&visit.label.text),
                weight = xml(&profile.amount(visit.total)),
                fill = colour(visit.label),
            )?;
        }
        writeln!(out, "</svg>\n</svg>")
    }
}

fn draw(out: &mut dyn Write, profiles: &[Profile]) -> io::Result<()> {
    let graphs = Vec::from_iter(profiles.iter().map(Graph::new));
    writeln!(
        out,
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
         <svg xmlns=\"http://www.w3.org/2000/svg\" width=\"100%\" height=\"{height}\">\n\
         <style>\n{style}</style>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>",
        height = graphs.iter().map(Graph::height).sum::<usize>(),
        style = include_str!("style.css"),
    )?;
    let mut top = 0;
    for graph in graphs {
        graph.draw(out, top)?;
        top += graph.height();
    }
    writeln!(out, "<script><![CDATA[\n{}]]></script>\n</svg>", include_str!("zoom.js"))
}

/// A name keeps its shade from one graph to the next.
fn colour(label: &FrameLabel) -> String {
    let shade = crc32fast::hash(label.text.as_bytes());
    let (hue, saturation) = match label.kind {
        FrameKind::Group => (220, 10),
        FrameKind::User => (15 + shade % 35, 90),
        FrameKind::Kernel => (190 + shade % 30, 60),
    };
    format!("hsl({hue},{saturation}%,{}%)", 66 + (shade >> 8) % 12)
}

/// Labels hold no control characters, which leaves two more that XML forbids.
fn xml(text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
