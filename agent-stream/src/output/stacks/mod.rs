//! A stream's stacks, merged from the root: what the folded and flame graph formats both show.

#[cfg(test)]
mod tests;
mod tree;

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::path::Path;

pub use self::tree::{FrameKind, FrameLabel, Visit};
use self::tree::{SortedTree, StackTree};
use super::gaps::Gaps;
use super::weight::{WeightUnit, Weights};
use crate::decode::plain::put_duration;
use crate::decode::{escape, stack};
use crate::loss::Summary;
use crate::model::catalog::Catalog;
use crate::model::record::Record;
use crate::model::stream::{Block, Frame, Sink};

/// This holds about 800,000 frames.
const MEMORY: usize = 64 << 20;

/// The roots of the tree. Each sampled event has its own after these.
const SPANS: u32 = 0;
const HITS: u32 = 1;

/// The stacks of one unit.
pub struct Profile<'a> {
    sorted: &'a SortedTree<'a>,
    root: u32,
    top: u32,
    /// The names of its events or spans.
    pub names: Vec<&'a str>,
    pub total: u64,
    /// What the weights count; `None` for nanoseconds.
    counted: Option<String>,
    /// The most that a frame lacks, since the tree was pruned.
    error: u64,
    /// What the stream lacks, as a sentence.
    pub gaps: Option<String>,
}

impl Profile<'_> {
    /// Visits parents before their children, and siblings by name.
    pub fn visits(&self) -> impl Iterator<Item = Visit<'_>> {
        self.sorted.walk(self.top)
    }

    /// The name of its only event or span, which [`Self::visits`] leaves out.
    pub fn lone_name(&self) -> Option<&str> {
        self.names.first().copied().filter(|_| self.top != self.root)
    }

    pub fn share(&self, weight: u64) -> f64 {
        weight as f64 / self.total.max(1) as f64
    }

    /// A weight as text, with its unit.
    pub fn amount(&self, weight: u64) -> String {
        match self.counted.as_deref() {
            Some("events") if weight == 1 => "1 event".into(),
            Some(counted) => format!("{weight} {counted}"),
            None => {
                let mut text = Vec::new();
                put_duration(&mut text, weight);
                String::from_utf8_lossy(&text).into()
            }
        }
    }

    /// What pruning cost, as a sentence.
    pub fn approximation(&self) -> Option<String> {
        (self.error > 0).then(|| {
            format!(
                "Too many stacks to keep: the lightest are merged into [other], \
                 and any frame may lack up to {} ({:.4}%).",
                self.amount(self.error),
                (1e6 * self.share(self.error)).ceil() / 1e4,
            )
        })
    }
}

/// Writes the profiles of a whole stream. There is at least one.
pub type Draw = fn(&mut dyn Write, &[Profile]) -> io::Result<()>;

pub struct StackSink<W> {
    catalog: Catalog,
    weights: Weights,
    tree: StackTree,
    gaps: Gaps,
    has_spans: bool,
    /// The labels of events, spans and processes.
    groups: HashMap<Vec<u8>, u32>,
    /// The label of each frame of the current block, once a stack has used it.
    frames: Vec<Option<u32>>,
    stack: Vec<u32>,
    draw: Draw,
    out: W,
}

impl<W> StackSink<W> {
    pub fn new(catalog: &Catalog, draw: Draw, out: W) -> Self {
        Self {
            catalog: catalog.clone(),
            weights: Weights::new(catalog),
            tree: StackTree::new(
                root(WeightUnit::Sampled(0)) as usize + catalog.events.len(),
                MEMORY,
            ),
            gaps: Gaps::default(),
            has_spans: false,
            groups: HashMap::new(),
            frames: Vec::new(),
            stack: Vec::new(),
            draw,
            out,
        }
    }

    fn take(&mut self, record: &Record, block: &Block) {
        self.gaps.note(record);
        let event = record.header.event;
        let finished = record.span().map(|span| (span.name, span.start, span.duration()));
        let unfinished = || record.unfinished().map(|span| (span.name, span.start, span.duration));
        if let Some((name, start, duration)) = finished.or_else(unfinished) {
            self.has_spans = true;
            let name = group(&mut self.groups, &mut self.tree, name);
            self.add(SPANS, name, &start, block, duration);
        } else if let Some(ty) = self.catalog.events.get(usize::from(event))
            && !self.has_spans
        {
            let name = group(&mut self.groups, &mut self.tree, ty.name.as_bytes());
            self.add(root(self.weights.unit(event)), name, record, block, self.weights.of(record));
        }
    }

    fn add(&mut self, root: u32, name: u32, record: &Record, block: &Block, weight: u64) {
        self.stack.extend([name, group(&mut self.groups, &mut self.tree, record.comm())]);
        for at in stack::frames(record).into_iter().flatten().rev() {
            if let Some(known) = self.frames.get_mut(at) {
                let label = || self.tree.label(frame_label(&block.frames[at]));
                self.stack.push(*known.get_or_insert_with(label));
            }
        }
        self.tree.add(root, self.stack.drain(..), weight);
        while self.tree.is_full() {
            self.tree.prune();
            self.groups.clear();
            self.frames.fill(None);
        }
    }

    /// Counts and nanoseconds cannot share a graph; whoever asked for spans wants the latter.
    fn profiles<'a>(&self, sorted: &'a SortedTree, summary: &Summary) -> Vec<Profile<'a>> {
        let errors = self.tree.error();
        let profile = |root: u32, counted, gaps| {
            let branches = Vec::from_iter(sorted.branches(root));
            let total = self.tree.total(root);
            // A lone event or span would be a frame that says nothing.
            let top = match branches[..] {
                [(only, _)] if self.tree.total(only) == total => only,
                _ => root,
            };
            let names = branches.iter().map(|(_, label)| &*label.text).collect();
            Profile { sorted, root, top, names, total, counted, error: errors[root as usize], gaps }
        };
        if !summary.spans.is_empty() {
            return vec![profile(SPANS, None, self.gaps.of_spans(summary))];
        }
        let sampled = (0..self.catalog.events.len() as u16).map(WeightUnit::Sampled);
        let units = [WeightUnit::Hits].into_iter().chain(sampled);
        let units = units.filter(|&unit| sorted.branches(root(unit)).next().is_some());
        let mut profiles = Vec::from_iter(units.map(|unit| {
            let counted = unit.name(&self.catalog).unwrap_or("events".into());
            let gaps = self.gaps.of_events(summary, |event| self.weights.unit(event) == unit);
            profile(root(unit), Some(counted).filter(|_| !unit.is_time(&self.catalog)), gaps)
        }));
        if profiles.is_empty() {
            profiles.push(profile(HITS, Some("events".into()), self.gaps.of_spans(summary)));
        }
        profiles
    }
}

fn root(unit: WeightUnit) -> u32 {
    match unit {
        WeightUnit::Hits => HITS,
        WeightUnit::Sampled(event) => HITS + 1 + u32::from(event),
    }
}

fn label(text: &[u8], kind: FrameKind) -> FrameLabel {
    FrameLabel { text: escape::to_text(text).into(), kind }
}

fn group(known: &mut HashMap<Vec<u8>, u32>, tree: &mut StackTree, name: &[u8]) -> u32 {
    known.get(name).copied().unwrap_or_else(|| {
        let label =
            tree.label(label(if name.is_empty() { b"[unknown]" } else { name }, FrameKind::Group));
        known.insert(name.to_vec(), label);
        label
    })
}

/// Frames without a symbol merge by module, since an offset differs with every sample.
fn frame_label(frame: &Frame) -> FrameLabel {
    let kind = if frame.kernel { FrameKind::Kernel } else { FrameKind::User };
    if let Some(symbol) = &frame.symbol {
        return label(symbol.as_bytes(), kind);
    }
    let file = frame.module.as_deref().and_then(|path| Path::new(path).file_name()?.to_str());
    label(format!("[{}]", file.unwrap_or("unknown").trim_matches(['[', ']'])).as_bytes(), kind)
}

impl<W: Write + Send> Sink for StackSink<W> {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        self.frames.clear();
        self.frames.resize(block.frames.len(), None);
        block.records().for_each(|record| self.take(&record, block));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        let sorted = self.tree.sorted();
        let profiles = self.profiles(&sorted, summary);
        // The text can be a hundred times the size of the tree, so it is never held whole.
        let mut out = BufWriter::with_capacity(256 << 10, &mut self.out);
        (self.draw)(&mut out, &profiles)?;
        out.flush()
    }
}
