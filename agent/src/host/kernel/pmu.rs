//! The PMUs in sysfs, with their formats and named events.

use std::cell::OnceCell;
use std::fs;
use std::path::{Path, PathBuf};

use crate::host::cpus;

pub struct Pmus {
    root: PathBuf,
    cores: OnceCell<Vec<Pmu>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pmu {
    pub name: String,
    /// Its `perf_event_attr.type`.
    pub type_: u32,
    directory: PathBuf,
}

/// An event that a PMU's driver has named.
#[derive(Clone, Debug, PartialEq)]
pub struct Alias {
    /// Its terms, such as `event=0x3c,umask=0`.
    pub terms: String,
    pub unit: String,
    pub scale: f64,
    /// Its value is a level, not a running total.
    pub is_snapshot: bool,
}

/// The bits of one `config` word that a term fills, lowest first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TermFormat {
    /// The word is 0 for `config`, 1 for `config1`, and so on.
    pub word: usize,
    pub mask: u64,
}

fn read(path: PathBuf) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    names.sort();
    names
}

impl Pmus {
    pub fn host() -> Self {
        Self::at("/sys/bus/event_source/devices")
    }

    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), cores: OnceCell::new() }
    }

    pub fn named(&self, name: &str) -> Option<Pmu> {
        let directory = self.root.join(name);
        let type_ = read(directory.join("type"))?.parse().ok()?;
        Some(Pmu { name: name.to_owned(), type_, directory })
    }

    pub fn all(&self) -> Vec<Pmu> {
        names_in(&self.root).iter().filter_map(|name| self.named(name)).collect()
    }

    pub fn of_type(&self, type_: u32) -> Option<Pmu> {
        self.all().into_iter().find(|pmu| pmu.type_ == type_)
    }

    /// The PMUs inside the CPUs: one, or one for each kind of core on a hybrid machine.
    pub fn cores(&self) -> Vec<Pmu> {
        let is_core = |name: &&String| *name == "cpu" || self.root.join(name).join("cpus").exists();
        let find = || {
            names_in(&self.root)
                .iter()
                .filter(is_core)
                .filter_map(|name| self.named(name))
                .collect()
        };
        self.cores.get_or_init(find).clone()
    }
}

impl Pmu {
    /// The only CPUs on which its events may be opened, if it names any.
    pub fn cpus(&self) -> Option<Vec<u32>> {
        ["cpumask", "cpus"].iter().find_map(|file| cpus::read_list(&self.directory.join(file)).ok())
    }

    /// Whether it counts for a package or a device rather than for a CPU's tasks.
    pub fn is_uncore(&self) -> bool {
        self.directory.join("cpumask").exists()
    }

    pub fn alias_names(&self) -> Vec<String> {
        let mut names = names_in(&self.directory.join("events"));
        let describes_another = [".unit", ".scale", ".per-pkg", ".snapshot"];
        names.retain(|name| !describes_another.iter().any(|suffix| name.ends_with(suffix)));
        names
    }

    pub fn alias(&self, name: &str) -> Option<Alias> {
        let file = |suffix: &str| read(self.directory.join(format!("events/{name}{suffix}")));
        Some(Alias {
            terms: file("")?,
            unit: file(".unit").unwrap_or_default(),
            scale: file(".scale").and_then(|scale| scale.parse().ok()).unwrap_or(1.0),
            is_snapshot: file(".snapshot").is_some(),
        })
    }

    pub fn format_names(&self) -> Vec<String> {
        names_in(&self.directory.join("format"))
    }

    pub fn format(&self, term: &str) -> Option<TermFormat> {
        TermFormat::parse(&read(self.directory.join("format").join(term))?)
    }
}

impl TermFormat {
    /// Reads `config1:0-7,32-35`. A word's name alone is all of its bits.
    pub fn parse(text: &str) -> Option<Self> {
        let (word, bits) = text.split_once(':').unwrap_or((text, "0-63"));
        let words = ["config", "config1", "config2", "config3", "config4"];
        let word = words.iter().position(|&name| name == word)?;
        let bits = cpus::parse_list(bits).ok()?;
        let mask = bits.iter().try_fold(0, |mask, &bit| Some(mask | 1u64.checked_shl(bit)?))?;
        Some(Self { word, mask })
    }

    pub fn max(self) -> u64 {
        u64::MAX >> (64 - self.mask.count_ones())
    }

    /// `word` with this term's bits replaced by those of `value`.
    pub fn deposit(self, word: u64, value: u64) -> u64 {
        let places = (0..64).filter(|bit| self.mask >> bit & 1 == 1).enumerate();
        places.fold(word & !self.mask, |word, (from, to)| word | (value >> from & 1) << to)
    }
}
