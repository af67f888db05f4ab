//! The files of one output, named by their time of creation and kept within a quota.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use rustix::fs::{Access, AtFlags, CWD};

use crate::service::config::FileOptions;

const STAMP: &str = "%Y%m%dT%H%M%S%.6fZ";
const STAMP_LEN: usize = "20270102T065107.803700Z".len();

#[derive(Clone)]
pub struct Retention {
    pub limits: FileOptions,
    capture: String,
    extension: &'static str,
}

impl Retention {
    pub fn new(limits: &FileOptions, capture: &str, extension: &'static str) -> Self {
        Self { limits: limits.clone(), capture: capture.into(), extension }
    }

    /// Whether files can be created, found out without creating anything.
    pub fn check(&self) -> Result<()> {
        let directory = std::path::absolute(&self.limits.directory)?;
        let existing =
            directory.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(&directory);
        // Without `EACCESS` the kernel would leave out a user's capabilities.
        rustix::fs::accessat(CWD, existing.join("."), Access::WRITE_OK, AtFlags::EACCESS)
            .with_context(|| format!("cannot create files in {}", directory.display()))
    }

    /// Creates a new file, which only the owner and the group can read.
    pub fn create(&self) -> Result<(File, PathBuf)> {
        let (directory, stamp) = (&self.limits.directory, Timestamp::now().strftime(STAMP));
        let path = directory.join(format!("{}.{stamp}.{}", self.capture, self.extension));
        let file = (DirBuilder::new().recursive(true).mode(0o750).create(directory))
            .and_then(|()| File::options().append(true).create_new(true).mode(0o640).open(&path));
        Ok((file.with_context(|| format!("cannot create {}", path.display()))?, path))
    }

    fn owns(&self, name: &str) -> bool {
        let stamp = name.strip_prefix(&self.capture).and_then(|rest| rest.strip_prefix('.'));
        let stamp = stamp.and_then(|rest| rest.strip_suffix(self.extension)?.strip_suffix('.'));
        stamp.is_some_and(|stamp| stamp.len() == STAMP_LEN && stamp.ends_with('Z'))
    }

    /// Deletes the oldest of its files other than `current`, until that one has `room` bytes.
    pub fn make_room(&self, current: &Path, room: u64) -> Result<()> {
        let directory = &self.limits.directory;
        let entries = fs::read_dir(directory);
        let entries = entries.with_context(|| format!("cannot list {}", directory.display()))?;
        let mut files: Vec<_> = (entries.flatten())
            .filter(|entry| entry.file_name().to_str().is_some_and(|name| self.owns(name)))
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len())))
            .filter(|(path, _)| path != current)
            .collect();
        files.sort_unstable();
        let mut total = room;
        for (path, len) in files.into_iter().rev() {
            total += len;
            if total > self.limits.quota
                && let Err(error) = fs::remove_file(&path)
                && error.kind() != ErrorKind::NotFound
            {
                return Err(error).with_context(|| format!("cannot delete {}", path.display()));
            }
        }
        Ok(())
    }
}
