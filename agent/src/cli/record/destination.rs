//! The files that `record` writes, numbered from 1.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::cli::output_file::{OutputContent, OutputFile};
use crate::options::Usage;

#[derive(Clone, clap::Args)]
#[command(about = None)]
pub struct Destination {
    /// The recording to write; - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Replace FILE if it exists
    #[arg(long)]
    force: bool,
}

impl Destination {
    pub fn is_stdout(&self) -> bool {
        self.output == Path::new("-")
    }

    /// The first file is `a.tl`, and the second `a.2.tl`.
    fn path(&self, number: u32) -> PathBuf {
        let extension = self.output.extension();
        match number {
            1 => self.output.clone(),
            _ => (self.output.with_extension(number.to_string()))
                .with_added_extension(extension.unwrap_or_default()),
        }
    }

    pub fn name(&self, number: u32) -> String {
        if self.is_stdout() {
            "standard output".into()
        } else {
            self.path(number).display().to_string()
        }
    }

    /// Finds out before the capture whether the file can be written, perhaps days later.
    pub fn check(&self, number: u32, command: &[OsString]) -> Result<()> {
        // To open a FIFO and close it again would end its reader.
        let is_stream =
            self.path(number).metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
        if is_stream { Ok(()) } else { self.open(number, command).map(drop) }
    }

    /// `command` is what the capture will launch.
    pub fn open(&self, number: u32, command: &[OsString]) -> Result<OutputFile> {
        if self.is_stdout() && (io::stdout().is_terminal() || number > 1) {
            bail!(Usage("standard output can take one recording, if it is not a terminal".into()));
        }
        let (path, name) = (self.path(number), self.name(number));
        let output = OutputFile::open(Some(&path), OutputContent::Recording, command)?;
        let is_taken = !output.is_stream() && path.metadata().is_ok_and(|found| found.len() > 0);
        if is_taken && !self.force {
            bail!("{name} exists; choose another name, or replace it with --force");
        }
        Ok(output)
    }
}
