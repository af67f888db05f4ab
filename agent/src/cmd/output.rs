//! Where a stream goes, and in what format.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::model::catalog::Catalog;
use crate::model::stream::Sink;
use crate::sink;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// One aligned line for each event
    #[default]
    Text,
    /// JSON Lines
    Json,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// What to write
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
    /// Write to FILE rather than to standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

impl OutputArgs {
    /// Whether a launched command's own output would corrupt this one.
    pub fn takes_stdout(&self) -> bool {
        self.file().is_none() && self.format != Format::Text
    }

    /// Creates the output, and writes the stream's opening to it.
    pub fn sink(&self, catalog: &Catalog) -> Result<Box<dyn Sink>> {
        let out = open(self.file())?;
        let colour =
            out.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        let boxed = || -> io::Result<Box<dyn Sink>> {
            Ok(match self.format {
                Format::Text => Box::new(sink::text::new(catalog, out, colour)?),
                Format::Json => Box::new(sink::json::new(catalog, out)?),
            })
        };
        boxed().context("cannot write the output")
    }

    fn file(&self) -> Option<&Path> {
        self.output.as_deref().filter(|path| *path != Path::new("-"))
    }
}

/// Standard output without its line buffer, or a file that only its owner can read.
pub fn open(path: Option<&Path>) -> Result<File> {
    let Some(path) = path else {
        let stdout = io::stdout().as_fd().try_clone_to_owned();
        return Ok(stdout.context("cannot use standard output")?.into());
    };
    (File::options().write(true).create(true).truncate(true).mode(0o600).open(path))
        .with_context(|| format!("cannot create {}", path.display()))
}
