//! Stores a stream in a file and replays it. `docs/recording-format.md` specifies the file.

mod chunk;
mod decode;
mod encode;
mod flight;
mod frames;
mod input;
pub mod perf;
mod reader;
mod scanner;
mod schema;
#[cfg(test)]
mod tests;
mod timer;
mod writer;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::Path;

pub use self::flight::{Coverage, Flight, FlightLimits, Snapshots, Trigger};
pub use self::input::Input;
pub use self::reader::Reader;
pub use self::timer::{Timed, Timer};
pub use self::writer::Writer;
use crate::loss::Summary;
use crate::model::catalog::Catalog;
use crate::model::stream::Block;

/// Whether `path` is a regular file that starts like a recording.
pub fn is_recording(path: &Path) -> bool {
    let mut head = [0; chunk::MAGIC.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut head)).is_ok()
        && head == chunk::MAGIC
}

/// A stored stream that is being read.
pub trait Replay {
    fn catalog(&self) -> &Catalog;

    /// Allows blocks that hold nothing between these times to be passed over unread.
    fn skip_outside(&mut self, wanted: RangeInclusive<u64>);

    /// Damage is not an error: it leaves gaps in the stream and an entry in [`Self::faults`].
    fn next_block(&mut self) -> Result<Option<Block>, Error>;

    fn input(&self) -> &Input;

    /// The capture's own counts, after the last block, if the file has them.
    fn summary(&self) -> Option<&Summary>;

    fn faults(&self) -> &Faults;
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is {0}, not a Tripline recording or a perf.data file")]
    Stranger(&'static str),
    #[error(
        "it has format version {0}, and this Tripline reads up to version {known}; \
         read it with a newer Tripline",
        known = chunk::VERSION
    )]
    Newer(u32),
    #[error("its catalog of events is cut short or damaged, and nothing can be decoded without it")]
    NoCatalog,
    #[error("it is a perf.data file, but {0}")]
    Perf(&'static str),
}

impl Error {
    /// Names what people are likely to pass by mistake.
    fn for_unknown_format(head: &[u8]) -> Self {
        Self::Stranger(match head {
            [] => "empty",
            [b'{', ..] => "JSON",
            [0x1f, 0x8b, ..] => "a gzip file",
            [0x28, 0xb5, 0x2f, 0xfd, ..] => "a zstd file",
            [0x7f, b'E', b'L', b'F', ..] => "an ELF file",
            [b'2', b'E', b'L', b'I', ..] => return Self::Perf("it is from a big-endian machine"),
            [0x17, 0x08, 0x44, ..] => "a trace-cmd file",
            _ if head.iter().zip(&chunk::MAGIC).all(|(a, b)| a == b) => return Self::NoCatalog,
            _ => "another kind of file",
        })
    }
}

/// What is wrong with a file that could be read in part.
#[derive(Debug, Default)]
pub struct Faults {
    pub listed: Vec<String>,
    pub unlisted: u64,
}

impl Faults {
    const MAX_LISTED: usize = 20;

    pub fn add(&mut self, fault: impl fmt::Display) {
        if self.listed.len() < Self::MAX_LISTED {
            self.listed.push(fault.to_string());
        } else {
            self.unlisted += 1;
        }
    }
}

/// A timestamp, as the text output shows it.
pub struct Seconds(pub u64);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{:09}", self.0 / 1_000_000_000, self.0 % 1_000_000_000)
    }
}
