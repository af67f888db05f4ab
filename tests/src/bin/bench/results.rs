//! Measures, their targets, and the values found for them.

use crate::machine::Baseline;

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
    /// What untraced runs differ by, in the measure's unit.
    noise: Series,
}

/// One tool's values over the runs, sorted.
#[derive(Default)]
pub struct Series {
    pub tool: &'static str,
    pub values: Vec<f64>,
}

/// What a ratio of two figures comes to.
pub enum Ratio {
    /// With the least and the greatest that the runs allow, and the best peer.
    Measured { ratio: f64, range: [f64; 2], peer: &'static str },
    /// This tool's figure cannot be told from zero.
    Noise(&'static str),
}

impl Results {
    fn row(&mut self, measure: Measure) -> &mut Row {
        let new = Row { measure, tools: Vec::new(), noise: Series::default() };
        find_or_push(&mut self.rows, |row| row.measure.name == measure.name, new)
    }

    /// A figure that could not be read is a NaN, and fails the run.
    pub fn add(&mut self, measure: Measure, tool: &'static str, value: f64) {
        assert!(value.is_finite(), "{} was not measured for {tool}", measure.name);
        let new = Series { tool, values: Vec::new() };
        find_or_push(&mut self.row(measure).tools, |series| series.tool == tool, new).push(value);
    }

    /// Adds how much longer than `bare` a traced run took, in units of `per` nanoseconds.
    pub fn add_excess(
        &mut self,
        measure: Measure,
        tool: &'static str,
        traced: f64,
        bare: Baseline,
        per: f64,
    ) {
        self.add(measure, tool, (traced - bare.fastest) / per);
        self.add_noise(measure, bare.noise / per);
    }

    fn add_noise(&mut self, measure: Measure, value: f64) {
        self.row(measure).noise.push(value);
    }

    pub fn merge(&mut self, other: Self) {
        for Row { measure, tools, noise } in other.rows {
            for Series { tool, values } in tools {
                values.into_iter().for_each(|value| self.add(measure, tool, value));
            }
            noise.values.into_iter().for_each(|value| self.add_noise(measure, value));
        }
    }
}

fn find_or_push<T>(items: &mut Vec<T>, matches: impl Fn(&T) -> bool, new: T) -> &mut T {
    match items.iter().position(matches) {
        Some(index) => &mut items[index],
        None => items.push_mut(new),
    }
}

impl Series {
    fn push(&mut self, value: f64) {
        self.values.push(value);
        self.values.sort_by(f64::total_cmp);
    }

    /// The least and the greatest, without the outer quarters.
    fn middle(&self) -> [f64; 2] {
        let outer = self.values.len() / 4;
        [self.values[outer], self.values[self.values.len() - 1 - outer]]
    }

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

    /// Tripline's median over that of the best of `peers`.
    pub fn ratio(&self, peers: &[&'static str]) -> Ratio {
        let theirs = peers.iter().map(|peer| self.series(peer));
        let theirs = theirs.min_by(|a, b| a.median().total_cmp(&b.median())).expect("one is named");
        let ours = self.series(TRIPLINE);
        let noise = if self.noise.values.is_empty() { 0.0 } else { self.noise.median() };
        let is_noise = |series: &&Series| {
            let [low, high] = series.middle();
            low <= 0.0 || series.median() <= (high - low).max(2.0 * noise)
        };
        if let Some(series) = [ours, theirs].into_iter().find(is_noise) {
            return Ratio::Noise(series.tool);
        }
        let ([our_low, our_high], [low, high]) = (ours.middle(), theirs.middle());
        let range = [our_low / high, our_high / low];
        Ratio::Measured { ratio: ours.median() / theirs.median(), range, peer: theirs.tool }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(ours: &[f64], theirs: &[f64], noise: f64) -> String {
        let measure = Measure { name: "x", unit: "%", targets: &[Target::Ratio(0.5, &["peer"])] };
        let mut results = Results::default();
        ours.iter().for_each(|&it| results.add(measure, TRIPLINE, it));
        theirs.iter().for_each(|&it| results.add(measure, "peer", it));
        results.add_noise(measure, noise);
        let has_bar = !crate::plot::bars(&results).is_empty();
        let line = crate::table::lines(&results);
        assert_eq!(has_bar, line.contains(" of peer"));
        line
    }

    #[test]
    fn no_ratio_comes_from_noise() {
        let peer = [9.0, 10.0, 11.0];
        assert!(line(&[-3.4, -1.2, 0.6], &peer, 0.0).contains("no ratio: Tripline"));
        assert!(line(&[0.9, 1.0, 1.1], &peer, 0.8).contains("no ratio: Tripline"));
        assert!(line(&peer, &[0.1, 1.0, 4.0], 0.0).contains("no ratio: peer"));
        assert!(line(&[1.9, 2.0, 2.1], &peer, 0.1).contains("met: 0.20 of peer"));
        assert!(line(&[4.6, 4.9, 5.2], &peer, 0.1).contains("unclear: 0.49 of peer"));
        assert!(line(&[7.9, 8.0, 8.1], &peer, 0.1).contains("**missed:** 0.80 of peer"));
    }
}
