//! One line for each distinct stack: `process;outer;inner WEIGHT`.

use std::io::{self, Write};

use super::gaps::CAVEAT;
use super::stacks::{Profile, StackSink};
use crate::model::catalog::Catalog;
use crate::model::stream::Sink;

pub fn new<W: Write + Send>(catalog: &Catalog, out: W) -> io::Result<impl Sink + use<W>> {
    Ok(StackSink::new(catalog, draw, out))
}

fn draw(out: &mut dyn Write, profiles: &[Profile]) -> io::Result<()> {
    // The format has no way to escape its separator.
    let frame = |name: &str| name.replace(';', ":");
    if profiles.len() > 1 {
        log::warn!(
            target: CAVEAT,
            "the events' weights are in different units, so do not add them up; -e selects one"
        );
    }
    for profile in profiles {
        if let Some(sentence) = profile.approximation() {
            log::warn!(target: CAVEAT, "{sentence}");
        }
        let mut path = Vec::new();
        if profiles.len() > 1 {
            path.extend(profile.lone_name().map(frame));
        }
        let above = path.len();
        for visit in profile.visits() {
            path.truncate(above + visit.depth);
            path.push(frame(&visit.label.text));
            if visit.own > 0 {
                writeln!(out, "{} {}", path.join(";"), visit.own)?;
            }
        }
    }
    Ok(())
}
