//! The finished rows of each experiment. They are kept on disk, so that a later run can add to them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::plot::{self, Bar};
use crate::results::Results;
use crate::{experiments, table};

const BEGIN: &str = "<!-- scripts/bench writes from here -->\n";
const END: &str = "<!-- to here -->\n";

#[derive(Default, Serialize, Deserialize)]
pub struct Page {
    /// By experiment: its lines of the table, and its bars.
    parts: BTreeMap<String, (String, Vec<Bar>)>,
}

fn store() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_extension("json"))
}

impl Page {
    pub fn of_last_run() -> Result<Self> {
        let text = fs::read_to_string(store()?).context("there is no earlier run to keep")?;
        Ok(serde_json::from_str(&text)?)
    }

    pub fn set(&mut self, experiment: &str, results: &Results) -> Result<()> {
        self.parts.insert(experiment.into(), (table::lines(results), plot::bars(results)));
        Ok(fs::write(store()?, serde_json::to_string(self)?)?)
    }

    fn in_order(&self) -> impl Iterator<Item = &(String, Vec<Bar>)> {
        experiments::ALL.concat().into_iter().filter_map(|it| self.parts.get(it.name))
    }

    pub fn table(&self) -> String {
        self.in_order().fold(table::HEADING.into(), |table, (lines, _)| table + lines)
    }

    /// Replaces the table in `performance.md`, and the plot beside it.
    pub fn write(&self, directory: &Path, setting: &str) -> Result<()> {
        let path = directory.join("performance.md");
        let page = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        let (before, rest) = page.split_once(BEGIN).context("the page has no opening marker")?;
        let (_, after) = rest.split_once(END).context("the page has no closing marker")?;
        let names = experiments::ALL.concat().into_iter().map(|it| it.name);
        let missing = match &Vec::from_iter(names.filter(|it| !self.parts.contains_key(*it)))[..] {
            [] => String::new(),
            names => format!("Not measured: {}.\n\n", names.join(", ")),
        };
        let table = self.table();
        fs::write(&path, format!("{before}{BEGIN}{setting}\n\n{table}\n{missing}{END}{after}"))?;
        let bars = self.in_order().flat_map(|(_, bars)| bars);
        Ok(fs::write(directory.join("performance.svg"), plot::svg(bars))?)
    }
}
