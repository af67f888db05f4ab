//! Measures, their targets, and the values found for them.

/// The tool that the targets are about.
pub const TRIPLINE: &str = "Tripline";

/// One line of the table. Less is better.
#[derive(Clone, Copy)]
pub struct Measure {
    pub name: &'static str,
    pub unit: &'static str,
    pub targets: &'static [Target],
}

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    /// At most this share of the best of the named peers.
    Ratio(f64, &'static [&'static str]),
    /// At most this much more than a peer.
    Above(f64, &'static str),
}

#[derive(Default)]
pub struct Results {
    pub rows: Vec<Row>,
}

pub struct Row {
    pub measure: Measure,
    pub tools: Vec<Series>,
}

/// One tool's values over the runs, sorted.
pub struct Series {
    pub tool: &'static str,
    pub values: Vec<f64>,
}

impl Results {
    pub fn add(&mut self, measure: Measure, tool: &'static str, value: f64) {
        let is_row = |row: &Row| row.measure.name == measure.name;
        let row = find_or_push(&mut self.rows, is_row, Row { measure, tools: Vec::new() });
        let is_tool = |series: &Series| series.tool == tool;
        let series = find_or_push(&mut row.tools, is_tool, Series { tool, values: Vec::new() });
        series.values.push(value);
        series.values.sort_by(f64::total_cmp);
    }
}

fn find_or_push<T>(items: &mut Vec<T>, matches: impl Fn(&T) -> bool, new: T) -> &mut T {
    match items.iter().position(matches) {
        Some(index) => &mut items[index],
        None => items.push_mut(new),
    }
}

impl Series {
    pub fn median(&self) -> f64 {
        let len = self.values.len();
        self.values[(len - 1) / 2].midpoint(self.values[len / 2])
    }
}

impl Row {
    pub fn series(&self, tool: &str) -> &Series {
        let found = self.tools.iter().find(|series| series.tool == tool);
        found.unwrap_or_else(|| panic!("{} was not measured for {tool}", self.measure.name))
    }

    /// Tripline's median over that of the best of `peers`, and that peer.
    pub fn ratio(&self, peers: &[&'static str]) -> (f64, &'static str) {
        let medians = peers.iter().map(|&peer| (self.series(peer).median(), peer));
        let (best, peer) = medians.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a peer is named");
        // Where noise puts a peer's cost below zero, no ratio can be claimed.
        (if best > 0.0 { self.series(TRIPLINE).median() / best } else { f64::INFINITY }, peer)
    }
}
