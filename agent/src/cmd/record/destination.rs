//! The files that `record` writes, numbered from 1.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IsTerminal};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::Access;

use crate::cmd::output;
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

    /// `a.tl`, then `a.2.tl`.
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
    pub fn check(&self, number: u32) -> Result<()> {
        if self.is_stdout() {
            if io::stdout().is_terminal() || number > 1 {
                bail!(Usage(
                    "standard output can take one recording, if it is not a terminal".into()
                ));
            }
            return Ok(());
        }
        let (path, name) = (self.path(number), self.name(number));
        let directory = path.parent().filter(|it| !it.as_os_str().is_empty());
        match path.metadata() {
            Ok(found) if found.is_dir() => bail!("{name} is a directory"),
            Ok(found) if !found.is_file() => Ok(()),
            Ok(found) if found.len() > 0 && !self.force => {
                bail!("{name} exists; choose another name, or replace it with --force")
            }
            _ => rustix::fs::access(directory.unwrap_or(".".as_ref()), Access::WRITE_OK)
                .with_context(|| format!("cannot create {name}")),
        }
    }

    /// An existing file is replaced rather than reused, since others may own it or have it open.
    pub fn create(&self, number: u32) -> Result<File> {
        if self.is_stdout() {
            return output::open(None);
        }
        self.check(number)?;
        let path = self.path(number);
        let create = || {
            if path.symlink_metadata().is_ok_and(|found| found.is_file()) {
                fs::remove_file(&path)?;
            }
            match File::options().write(true).create_new(true).mode(0o600).open(&path) {
                // A pipe, a device or a link.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)
                }
                created => created,
            }
        };
        create().with_context(|| format!("cannot create {}", path.display()))
    }
}
