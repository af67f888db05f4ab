//! A stream's stacks, merged from the root: what the folded and flame graph formats both show.

use std::collections::HashMap;
use std::path::Path;

use super::lines::Layout;
use crate::decode::{context, escape};
use crate::model::books::{Gap, Summary};
use crate::model::catalog::Catalog;
use crate::model::record::Record;
use crate::model::span::Span;
use crate::model::stream::{Block, Frame};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// An event, a span or a process.
    Group,
    User,
    Kernel,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Label {
    /// Escaped for a terminal.
    pub text: String,
    pub kind: Kind,
}

/// A node, as a walk from the root meets it.
pub struct Visit<'a> {
    pub label: &'a Label,
    pub depth: usize,
    /// The weight of all that lies to its left.
    pub start: u64,
    pub total: u64,
    /// The weight of the stacks that end here.
    pub own: u64,
}

pub struct Profile<'a> {
    /// Parents before their children, and siblings by name.
    pub visits: Vec<Visit<'a>>,
    /// Whether the weights are the nanoseconds of spans rather than counts of events.
    pub timed: bool,
    pub names: Vec<&'a str>,
    pub total: u64,
    pub has_gaps: bool,
}

#[derive(Default)]
struct Node {
    label: usize,
    total: u64,
    children: Vec<usize>,
}

const EVENTS: usize = 0;
const SPANS: usize = 1;

pub struct StackTree {
    draw: fn(&mut Vec<u8>, &Profile),
    events: Vec<usize>,
    nodes: Vec<Node>,
    /// By parent and label. The numbers are our own, so the fast hash is safe.
    edges: foldhash::HashMap<(usize, usize), usize>,
    labels: Vec<Label>,
    label_numbers: HashMap<Label, usize>,
    group_labels: HashMap<Vec<u8>, usize>,
    /// For each frame of the current block.
    frame_labels: Vec<usize>,
    stack: Vec<usize>,
    has_gaps: bool,
}

impl StackTree {
    pub fn new(catalog: &Catalog, draw: fn(&mut Vec<u8>, &Profile)) -> Self {
        let mut tree = Self {
            draw,
            events: Vec::new(),
            nodes: vec![Node::default(), Node::default()],
            edges: Default::default(),
            labels: Vec::new(),
            label_numbers: HashMap::new(),
            group_labels: HashMap::new(),
            frame_labels: Vec::new(),
            stack: Vec::new(),
            has_gaps: false,
        };
        tree.events = catalog.events.iter().map(|it| tree.group(it.name.as_bytes())).collect();
        tree
    }

    fn label(&mut self, text: &[u8], kind: Kind) -> usize {
        let label = Label { text: escape::to_text(text), kind };
        *self.label_numbers.entry(label).or_insert_with_key(|label| {
            self.labels.push(label.clone());
            self.labels.len() - 1
        })
    }

    fn group(&mut self, name: &[u8]) -> usize {
        self.group_labels.get(name).copied().unwrap_or_else(|| {
            let label = self.label(if name.is_empty() { b"[unknown]" } else { name }, Kind::Group);
            self.group_labels.insert(name.to_vec(), label);
            label
        })
    }

    /// Frames without a symbol merge by module, since an offset differs with every sample.
    fn frame(&mut self, frame: &Frame) -> usize {
        let kind = if frame.kernel { Kind::Kernel } else { Kind::User };
        if let Some(symbol) = &frame.symbol {
            return self.label(symbol.as_bytes(), kind);
        }
        let file = frame.module.as_deref().and_then(|path| Path::new(path).file_name()?.to_str());
        self.label(
            format!("[{}]", file.unwrap_or("unknown").trim_matches(['[', ']'])).as_bytes(),
            kind,
        )
    }

    fn add(&mut self, root: usize, group: usize, record: &Record, weight: u64) {
        let process = self.group(record.comm());
        let frames = context::frames(record).into_iter().flatten();
        self.stack.extend(frames.filter_map(|index| self.frame_labels.get(index)));
        self.stack.extend([process, group]);
        let mut node = root;
        while let Some(label) = self.stack.pop() {
            node = *self.edges.entry((node, label)).or_insert_with(|| {
                let child = self.nodes.len();
                self.nodes.push(Node { label, ..Node::default() });
                self.nodes[node].children.push(child);
                child
            });
            self.nodes[node].total = self.nodes[node].total.saturating_add(weight);
        }
    }

    fn profile(&mut self, timed: bool) -> Profile<'_> {
        for node in 0..self.nodes.len() {
            let mut children = std::mem::take(&mut self.nodes[node].children);
            children.sort_by_key(|&child| &self.labels[self.nodes[child].label]);
            self.nodes[node].children = children;
        }
        let groups = &self.nodes[if timed { SPANS } else { EVENTS }].children;
        // A lone event or span would be a root that says nothing.
        let roots = if let [only] = groups[..] { &self.nodes[only].children } else { groups };
        let mut pending = Vec::new();
        let queue = |pending: &mut Vec<_>, children: &[usize], depth, start: u64| {
            let (first, mut total) = (pending.len(), 0u64);
            for &child in children {
                pending.push((child, depth, start.saturating_add(total)));
                total = total.saturating_add(self.nodes[child].total);
            }
            pending[first..].reverse();
            total
        };
        let total = queue(&mut pending, roots, 0, 0);
        let mut visits = Vec::new();
        while let Some((node, depth, start)) = pending.pop() {
            let Node { label, total, ref children } = self.nodes[node];
            let own = total.saturating_sub(queue(&mut pending, children, depth + 1, start));
            visits.push(Visit { label: &self.labels[label], depth, start, total, own });
        }
        let names = groups.iter().map(|&it| &*self.labels[self.nodes[it].label].text).collect();
        Profile { visits, timed, names, total, has_gaps: self.has_gaps }
    }
}

impl Layout for StackTree {
    fn opening(&mut self, _: &mut Vec<u8>) {}

    fn block(&mut self, block: &Block) {
        self.frame_labels = block.frames.iter().map(|frame| self.frame(frame)).collect();
    }

    fn event(&mut self, _: &mut Vec<u8>, record: &Record, _: &Block) {
        self.add(EVENTS, self.events[usize::from(record.header.event)], record, 1);
    }

    fn span(&mut self, _: &mut Vec<u8>, _: &Record, span: &Span, _: &Block) {
        let group = self.group(span.name);
        self.add(SPANS, group, &span.start, span.duration());
    }

    fn gap(&mut self, _: &mut Vec<u8>, _: &Gap) {
        self.has_gaps = true;
    }

    /// Counts and nanoseconds cannot share a graph; whoever asked for spans wants the latter.
    fn closing(&mut self, out: &mut Vec<u8>, summary: &Summary) {
        let draw = self.draw;
        draw(out, &self.profile(!summary.spans.is_empty()));
    }
}
