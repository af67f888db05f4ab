//! The frame around everything in a recording, as `docs/recording-format.md` specifies it.

use std::io::{self, Write};

use zerocopy::little_endian::{I64, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};
use zstd::zstd_safe::{CCtx, CParameter};

use crate::loss::counter::Subtotal;

pub const MAGIC: [u8; 12] = *b"\x89TRIPLINE\r\n\x1a";
pub const VERSION: u32 = 2;
pub const FILE_HEADER_LEN: usize = MAGIC.len() + 4;

pub const SYNC: [u8; 4] = *b"TLC1";
pub const HEADER_LEN: usize = size_of::<ChunkHeader>();
/// The greatest length of a chunk's body, of its content, and of the records that it stands for.
pub const MAX_LEN: usize = 8 << 20;

pub mod kind {
    pub const CATALOG: u32 = 1;
    pub const RECORDS: u32 = 2;
    pub const SUMMARY: u32 = 3;
}

/// [`SYNC`] and a number drawn for each file, so that traced data cannot pose as a chunk.
pub type Marker = [u8; 12];

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct ChunkHeader {
    pub marker: Marker,
    pub kind: U32,
    pub body_len: U32,
    pub content_len: U32,
    /// How many records the chunks before this one hold.
    pub records_before: U64,
    pub earliest: U64,
    pub latest: U64,
    pub wall_offset: I64,
    pub records: U32,
    pub body_crc: U32,
    pub header_crc: U32,
}

const _: () = assert!(HEADER_LEN == 68);

impl ChunkHeader {
    /// The header at the start of `bytes`, if it is intact.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (header, _) = Self::read_from_prefix(bytes).ok()?;
        let within_limits = header.body_len.max(header.content_len).get() as usize <= MAX_LEN;
        (header.marker.starts_with(&SYNC) && within_limits && header.header_crc == header.crc())
            .then_some(header)
    }

    pub fn crc(&self) -> U32 {
        crc32fast::hash(&self.as_bytes()[..HEADER_LEN - 4]).into()
    }
}

/// A compressed chunk. Its header learns its marker and position when it is written to a file.
#[derive(Clone)]
pub struct Chunk {
    pub header: ChunkHeader,
    pub body: Vec<u8>,
    /// The counts are not stored, and are empty unless the encoder was counting.
    pub counts: Subtotal,
}

pub struct Compressor(CCtx<'static>);

impl Compressor {
    pub fn new() -> Self {
        let mut context = CCtx::create();
        context.set_parameter(CParameter::CompressionLevel(1)).expect("1 is a valid level");
        Self(context)
    }

    /// Each part starts a new zstd block, and so gets entropy tables of its own.
    pub fn chunk(&mut self, kind: u32, parts: &[&[u8]]) -> io::Result<Chunk> {
        let content_len: usize = parts.iter().map(|part| part.len()).sum();
        let mut encoder = zstd::Encoder::with_context(Vec::new(), &mut self.0);
        encoder.set_pledged_src_size(Some(content_len as u64))?;
        for part in parts {
            encoder.write_all(part)?;
            encoder.flush()?;
        }
        let mut body = encoder.finish()?;
        body.shrink_to_fit();
        if content_len.max(body.len()) > MAX_LEN {
            return Err(io::Error::other("a part of the recording is over its limit of 8 MiB"));
        }
        let header = ChunkHeader {
            kind: kind.into(),
            body_len: (body.len() as u32).into(),
            content_len: (content_len as u32).into(),
            body_crc: crc32fast::hash(&body).into(),
            ..ChunkHeader::default()
        };
        Ok(Chunk { header, body, counts: Subtotal::default() })
    }
}
