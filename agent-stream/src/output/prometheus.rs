//! Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Family {
    pub name: &'static str,
    /// `counter`, `gauge` or `histogram`.
    pub kind: &'static str,
    pub help: &'static str,
}

/// Labels, already as text.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(String);

impl Labels {
    pub fn with(&self, name: &str, value: &str) -> Self {
        let comma = if self.0.is_empty() { "" } else { "," };
        let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Self(format!("{}{comma}{name}=\"{value}\"", self.0))
    }
}

/// Takes samples in any order, and keeps each family's together as the format requires.
#[derive(Default)]
pub struct Exposition(BTreeMap<Family, String>);

impl Exposition {
    pub fn add(&mut self, family: Family, labels: &Labels, value: impl Display) {
        self.sample(family, "", labels, value);
    }

    /// `buckets` has each upper bound, with the count between it and the one before. `rest` lie
    /// above them all.
    pub fn histogram(
        &mut self,
        family: Family,
        labels: &Labels,
        buckets: impl Iterator<Item = (f64, u64)>,
        rest: u64,
        sum: f64,
    ) {
        let mut total = 0;
        for (bound, count) in buckets {
            total += count;
            self.sample(family, "_bucket", &labels.with("le", &bound.to_string()), total);
        }
        self.sample(family, "_bucket", &labels.with("le", "+Inf"), total + rest);
        self.sample(family, "_sum", labels, sum);
        self.sample(family, "_count", labels, total + rest);
    }

    fn sample(&mut self, family: Family, suffix: &str, labels: &Labels, value: impl Display) {
        let Family { name, kind, help } = family;
        let heading = || format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        let text = self.0.entry(family).or_insert_with(heading);
        let _ = match labels.0.as_str() {
            "" => writeln!(text, "{name}{suffix} {value}"),
            labels => writeln!(text, "{name}{suffix}{{{labels}}} {value}"),
        };
    }

    pub fn into_text(self) -> String {
        self.0.into_values().collect()
    }
}
