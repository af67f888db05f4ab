//! Weighted stacks merged from the root, in bounded memory.
//!
//! This is lossy counting on a trie. When the tree is full, its lighter half is merged into the
//! parents. A node that is made later may have been among those, so it starts with a `slack`: the
//! most that it could have weighed. Nodes are judged by weight plus slack, so one that is heavy
//! stays however late it appears, and no weight is ever short by more than [`StackTree::error`].

use std::collections::HashMap;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FrameKind {
    /// An event, a span or a process.
    Group,
    User,
    Kernel,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrameLabel {
    /// The name, escaped for a terminal.
    pub text: Arc<str>,
    pub kind: FrameKind,
}

/// A node, as a walk from the root meets it.
pub struct Visit<'a> {
    pub label: &'a FrameLabel,
    pub depth: usize,
    /// The weight of all that lies to its left.
    pub start: u64,
    pub total: u64,
    /// The weight of the stacks that end here.
    pub own: u64,
}

#[derive(Clone, Copy, Default)]
struct StackNode {
    /// A parent comes before its children in the list. A root is its own parent.
    parent: u32,
    label: u32,
    total: u64,
    /// The part of `total` that belongs to children which were pruned.
    merged: u64,
    slack: u64,
    /// The slack of any child that is made from now on.
    floor: u64,
}

/// The bytes that a node takes, with its edge and its part of what pruning and sorting need.
const NODE_COST: usize = size_of::<StackNode>() + 40;
/// The bytes that a label takes besides its text.
const LABEL_COST: usize = 128;

pub struct StackTree {
    memory: usize,
    /// How many of the first nodes are roots.
    roots: usize,
    nodes: Vec<StackNode>,
    /// Each child, by its parent and label. The numbers are our own, so the fast hash is safe.
    edges: foldhash::HashMap<(u32, u32), u32>,
    labels: Vec<FrameLabel>,
    label_numbers: HashMap<FrameLabel, u32>,
    label_bytes: usize,
}

impl StackTree {
    /// Weights under different roots are never compared.
    pub fn new(roots: usize, memory: usize) -> Self {
        let root = |parent| StackNode { parent, ..StackNode::default() };
        Self {
            memory,
            roots,
            nodes: (0..roots as u32).map(root).collect(),
            edges: Default::default(),
            labels: Vec::new(),
            label_numbers: HashMap::new(),
            label_bytes: 0,
        }
    }

    /// Returns the label's number, which holds until the tree is next pruned.
    pub fn label(&mut self, label: FrameLabel) -> u32 {
        *self.label_numbers.entry(label).or_insert_with_key(|label| {
            self.label_bytes += LABEL_COST + label.text.len();
            self.labels.push(label.clone());
            self.labels.len() as u32 - 1
        })
    }

    /// `stack` has the outermost label first.
    pub fn add(&mut self, root: u32, stack: impl IntoIterator<Item = u32>, weight: u64) {
        let mut stack = stack.into_iter();
        let mut at = root;
        loop {
            let node = &mut self.nodes[at as usize];
            node.total = node.total.saturating_add(weight);
            let (Some(label), floor, parent) = (stack.next(), node.floor, at) else { return };
            at = *self.edges.entry((parent, label)).or_insert_with(|| {
                self.nodes.push(StackNode {
                    parent,
                    label,
                    slack: floor,
                    floor,
                    ..StackNode::default()
                });
                self.nodes.len() as u32 - 1
            });
        }
    }

    pub fn is_full(&self) -> bool {
        (self.nodes.len() - self.roots) * NODE_COST + self.label_bytes > self.memory
    }

    fn root_of_each(&self) -> Vec<u32> {
        let mut roots = Vec::from_iter(0..self.roots as u32);
        self.nodes[self.roots..].iter().for_each(|node| roots.push(roots[node.parent as usize]));
        roots
    }

    /// Merges the half of the nodes that have the least share of their root into their parents.
    #[cold]
    pub fn prune(&mut self) {
        let most = |node: &StackNode| node.total.saturating_add(node.slack);
        let share = |(node, root): (&StackNode, u32)| {
            most(node) as f32 / self.nodes[root as usize].total.max(1) as f32
        };
        let shares = Vec::from_iter(self.nodes.iter().zip(self.root_of_each()).map(share));
        let mut sorted = shares[self.roots..].to_vec();
        let middle = sorted.len() / 2;
        let median = *sorted.select_nth_unstable_by(middle, f32::total_cmp).1;

        let old_labels = std::mem::take(&mut self.labels);
        self.label_numbers.clear();
        self.label_bytes = 0;
        self.edges.clear();
        let mut new_labels = vec![None; old_labels.len()];
        let mut moved_to = Vec::from_iter((0..self.roots as u32).map(Some));
        let mut kept = self.roots;
        for (at, share) in shares.into_iter().enumerate().skip(self.roots) {
            let node = self.nodes[at];
            let parent = moved_to[node.parent as usize];
            moved_to.push(parent.filter(|_| share > median).map(|_| kept as u32));
            let Some(parent) = parent else { continue };
            if share > median {
                let old = node.label as usize;
                let label =
                    *new_labels[old].get_or_insert_with(|| self.label(old_labels[old].clone()));
                self.edges.insert((parent, label), kept as u32);
                self.nodes[kept] = StackNode { parent, label, ..node };
                kept += 1;
            } else {
                let parent = &mut self.nodes[parent as usize];
                parent.merged = parent.merged.saturating_add(node.total);
                parent.floor = parent.floor.max(most(&node));
            }
        }
        self.nodes.truncate(kept);
    }

    pub fn total(&self, root: u32) -> u64 {
        self.nodes[root as usize].total
    }

    /// For each root, the most that any frame under it, shown or not, lacks of its true weight.
    pub fn error(&self) -> Vec<u64> {
        let mut errors = vec![0; self.roots];
        for (node, root) in self.nodes.iter().zip(self.root_of_each()) {
            errors[root as usize] = node.floor.max(errors[root as usize]);
        }
        errors
    }

    pub fn sorted(&self) -> SortedTree<'_> {
        let mut order = Vec::from_iter(self.roots as u32..self.nodes.len() as u32);
        order.sort_unstable_by_key(|&at| {
            let node = &self.nodes[at as usize];
            (node.parent, &self.labels[node.label as usize])
        });
        SortedTree {
            tree: self,
            order,
            other: FrameLabel { text: "[other]".into(), kind: FrameKind::Group },
        }
    }
}

pub struct SortedTree<'a> {
    tree: &'a StackTree,
    /// The nodes, sorted by parent and then by name.
    order: Vec<u32>,
    /// Stands for the children that were pruned.
    other: FrameLabel,
}

impl SortedTree<'_> {
    fn children(&self, parent: u32) -> &[u32] {
        let parent_of = |at: &u32| self.tree.nodes[*at as usize].parent;
        let rest = &self.order[self.order.partition_point(|node| parent_of(node) < parent)..];
        &rest[..rest.iter().take_while(|node| parent_of(node) == parent).count()]
    }

    /// Each child with its name.
    pub fn branches(&self, parent: u32) -> impl Iterator<Item = (u32, &FrameLabel)> {
        let label = |at: u32| &self.tree.labels[self.tree.nodes[at as usize].label as usize];
        self.children(parent).iter().map(move |&at| (at, label(at)))
    }

    /// What lies under `top`: parents before their children, and siblings by name.
    pub fn walk(&self, top: u32) -> impl Iterator<Item = Visit<'_>> {
        let mut pending = Vec::new();
        self.queue(&mut pending, top, 0, 0);
        std::iter::from_fn(move || {
            let (node, mut visit) = pending.pop()?;
            if let Some(node) = node {
                let below = self.queue(&mut pending, node, visit.depth + 1, visit.start);
                visit.own = visit.total.saturating_sub(below);
            }
            Some(visit)
        })
    }

    /// Returns the weight of the children that it queued.
    fn queue<'a>(
        &'a self,
        pending: &mut Vec<(Option<u32>, Visit<'a>)>,
        parent: u32,
        depth: usize,
        start: u64,
    ) -> u64 {
        let merged = self.tree.nodes[parent as usize].merged;
        let children =
            self.branches(parent).map(|(at, label)| (Some(at), label, self.tree.total(at)));
        let (first, mut sum) = (pending.len(), 0u64);
        for (node, label, total) in
            children.chain((merged > 0).then_some((None, &self.other, merged)))
        {
            let start = start.saturating_add(sum);
            pending.push((node, Visit { label, depth, start, total, own: total }));
            sum = sum.saturating_add(total);
        }
        pending[first..].reverse();
        sum
    }
}
