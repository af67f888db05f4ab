//! One line for each distinct stack: `process;outer;inner WEIGHT`.

use std::io::{self, Write};

use super::lines::Lines;
use super::stack_tree::{Profile, StackTree};
use crate::decode::put::Put;
use crate::model::catalog::Catalog;
use crate::model::stream::Sink;

pub fn new<W: Write + Send>(catalog: &Catalog, out: W) -> io::Result<impl Sink + use<W>> {
    Lines::new(StackTree::new(catalog, draw), out)
}

fn draw(out: &mut Vec<u8>, profile: &Profile) {
    let mut path = Vec::new();
    for visit in &profile.visits {
        path.truncate(visit.depth);
        // The format has no way to escape its separator.
        path.push(visit.label.text.replace(';', ":"));
        if visit.own > 0 {
            out.put_joined(b";", &path, |out, name| out.put(name.as_bytes()));
            out.put_display(format_args!(" {}\n", visit.own));
        }
    }
}
