//! Where a stream goes, and in what format.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::builder::ArgPredicate;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::Sink;
use tripline_stream::output;

use super::output_file;
use super::output_file::{CANNOT_WRITE, Content, Output};
use crate::options::{AnalysisArgs, Usage};

/// `--format`, for the commands that print a report rather than a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Form {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// One aligned line for each event
    #[default]
    Text,
    /// JSON Lines
    Json,
    /// Counts, rates and percentiles, at the end
    Summary,
    /// One line for each distinct stack, with its weight
    Folded,
    /// The stacks as an SVG file
    Flamegraph,
    /// A trace for the Perfetto viewer
    Perfetto,
    /// A file for perf script and perf report
    PerfData,
}

impl Format {
    /// Whether it is another tool's, and so has no place for the books.
    pub fn is_export(self) -> bool {
        !matches!(self, Self::Text | Self::Json | Self::Summary)
    }
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// What to write
    #[arg(long, value_enum, default_value_t)]
    #[arg(default_value_ifs = ["by", "hist"].map(|id| (id, ArgPredicate::IsPresent, "summary")))]
    pub format: Format,
    /// Write to FILE rather than to standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub analysis: AnalysisArgs,
}

impl OutputArgs {
    /// Whether a launched command's own output would corrupt this one.
    pub fn takes_stdout(&self) -> bool {
        self.file().is_none() && !matches!(self.format, Format::Text | Format::Summary)
    }

    /// `command` is what the run will launch.
    pub fn open(&self, command: &[OsString]) -> Result<Output> {
        Output::open(self.file(), Content::Report, command)
    }

    /// Writes the stream's opening to the output.
    pub fn sink(&self, catalog: &Catalog, output: &mut Output) -> Result<Box<dyn Sink>> {
        let pairing = self.analysis.pairing(catalog, self.format.is_export())?;
        let sink = if self.format == Format::Summary {
            Box::new(self.analysis.summarizer(catalog)?.into_sink(output.writer()?))
        } else if self.analysis.by.is_empty() && self.analysis.hist.is_empty() {
            self.stream(catalog, output)?
        } else {
            bail!(Usage("--by and --hist shape a summary: use --format summary".into()));
        };
        Ok(match pairing {
            Some(pairing) => Box::new(pairing.into_sink(sink)),
            None => sink,
        })
    }

    fn stream(&self, catalog: &Catalog, output: &mut Output) -> Result<Box<dyn Sink>> {
        let out = output.writer()?;
        if output.is_terminal() && matches!(self.format, Format::Perfetto | Format::PerfData) {
            bail!(Usage("that format is binary: give -o FILE, or a pipe".into()));
        }
        let colour =
            output.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        let boxed = || -> io::Result<Box<dyn Sink>> {
            Ok(match self.format {
                Format::Text | Format::Summary => {
                    Box::new(output::text::new(catalog, out, colour)?)
                }
                Format::Json => Box::new(output::json::new(catalog, out)?),
                Format::Folded => Box::new(output::folded::new(catalog, out)?),
                Format::Flamegraph => Box::new(output::flamegraph::new(catalog, out)?),
                Format::Perfetto => Box::new(output::perfetto::new(catalog, out)?),
                Format::PerfData => Box::new(output::perf_data::new(catalog, out)?),
            })
        };
        let sink = boxed().context(CANNOT_WRITE)?;
        Ok(if self.format.is_export() { output::gaps::announced(sink) } else { sink })
    }

    fn file(&self) -> Option<&Path> {
        self.output.as_deref().filter(|path| *path != Path::new("-"))
    }
}

/// Writes a command's whole answer to standard output. A reader that has had enough is no failure.
pub fn print(answer: &[u8]) -> Result<ExitCode> {
    match output_file::stdout()?.write_all(answer) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context(CANNOT_WRITE),
        _ => Ok(ExitCode::SUCCESS),
    }
}
