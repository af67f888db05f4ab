//! A range of a process's memory, and the file behind it.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    pub range: Range<u64>,
    /// Where `range.start` is in the file.
    pub offset: u64,
    pub executable: bool,
    pub device: u64,
    /// The inode is zero when there is no file.
    pub inode: u64,
    #[serde(serialize_with = "write_path", deserialize_with = "read_path")]
    pub path: PathBuf,
}

/// serde's own way refuses a path that is not UTF-8.
fn write_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_os_str().serialize(serializer)
}

fn read_path<'a, D: Deserializer<'a>>(deserializer: D) -> Result<PathBuf, D::Error> {
    OsString::deserialize(deserializer).map(PathBuf::from)
}

/// A mapping's name as the kernel gives it, less the mark of a removed file.
pub fn path_of(name: &[u8]) -> PathBuf {
    OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)).into()
}

impl Mapping {
    /// Reads a line of `/proc/PID/maps`. A path need not be UTF-8, so the line is taken as bytes.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut columns = line.splitn(6, |&byte| byte == b' ');
        let mut column = || str::from_utf8(columns.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = column()?.split_once('-')?;
        let executable = column()?.contains('x');
        let offset = hex(column()?)?;
        let (major, minor) = column()?.split_once(':')?;
        Some(Self {
            range: hex(start)?..hex(end)?,
            offset,
            executable,
            device: rustix::fs::makedev(hex(major)? as u32, hex(minor)? as u32),
            inode: column()?.parse().ok()?,
            path: path_of(columns.next().unwrap_or_default().trim_ascii_start()),
        })
    }

    /// Where in the file a mapped address is.
    pub fn offset_of(&self, address: u64) -> u64 {
        self.offset.wrapping_add(address - self.range.start)
    }
}
