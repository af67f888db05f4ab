//! Where a stream goes, and in what format.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::builder::{ArgPredicate, PossibleValue, PossibleValuesParser, TypedValueParser};
use strum::{EnumMessage, IntoEnumIterator};
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::Sink;
use tripline_stream::output::OutputFormat;

use super::output_file;
use super::output_file::{CANNOT_WRITE, OutputContent, OutputFile};
use crate::options::{AnalysisArgs, Usage};

/// `--format`, for the commands that print a report rather than a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum AnswerFormat {
    #[default]
    Text,
    Json,
}

/// Accepts the name of each format, and shows its doc comment as its help.
fn format_parser() -> impl TypedValueParser<Value = OutputFormat> {
    let values = OutputFormat::iter()
        .map(|format| PossibleValue::new(<&str>::from(format)).help(format.get_documentation()));
    PossibleValuesParser::new(values).try_map(|name| name.parse::<OutputFormat>())
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// What to write
    #[arg(long, value_parser = format_parser(), default_value = "text")]
    #[arg(default_value_ifs = ["by", "hist"].map(|id| (id, ArgPredicate::IsPresent, "summary")))]
    pub format: OutputFormat,
    /// Write to FILE rather than to standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub analysis: AnalysisArgs,
}

impl OutputArgs {
    /// Whether a launched command's own output would corrupt this one.
    pub fn takes_stdout(&self) -> bool {
        self.file().is_none() && !matches!(self.format, OutputFormat::Text | OutputFormat::Summary)
    }

    /// `command` is what the run will launch.
    pub fn open(&self, command: &[OsString]) -> Result<OutputFile> {
        OutputFile::open(self.file(), OutputContent::Report, command)
    }

    /// Writes the stream's opening to the output.
    pub fn sink(&self, catalog: &Catalog, output: &mut OutputFile) -> Result<Box<dyn Sink>> {
        let pairing = self.analysis.pairing(catalog, self.format.is_export())?;
        let sink = if self.format == OutputFormat::Summary {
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

    fn stream(&self, catalog: &Catalog, output: &mut OutputFile) -> Result<Box<dyn Sink>> {
        let out = output.writer()?;
        if output.is_terminal() && self.format.is_binary() {
            bail!(Usage("that format is binary: give -o FILE, or a pipe".into()));
        }
        let colour = output.is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        self.format.sink(catalog, out, colour).context(CANNOT_WRITE)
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
