//! ELF files that a traced process chose, and so cannot be trusted.
//!
//! Sections are copied out rather than mapped: a mapped file that its owner truncates would kill
//! the agent with `SIGBUS`.

pub mod debug;
pub mod dwarf;
mod pages;
pub mod symbols;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{
    CompressionHeader, FileHeader, NoteIterator, ProgramHeader, SectionHeader,
};
use object::{LittleEndian as LE, Pod, pod};
use tripline_stream::model::mapping::Mapping;
use tripline_stream::model::record::until_nul;

use super::available;

/// The most that is read from one file's debug information, after decompression.
pub const MAX_DEBUG_LEN: u64 = 2 << 30;
/// The most that is read from any other section.
const MAX_SECTION_LEN: u64 = 512 << 20;
/// The most that is read of section names and notes.
const MAX_METADATA_LEN: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not a little-endian ELF file")]
    NotElf,
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("a section is larger than the {} MiB that there is room for", .0 >> 20)]
    TooLarge(u64),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<object::Error> for Error {
    fn from(error: object::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl From<gimli::Error> for Error {
    fn from(error: gimli::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

/// The loadable segments. Addresses are those of the file, before any load bias.
#[derive(Clone, Debug, Default)]
pub struct Segments(Vec<Segment>);

#[derive(Clone, Copy, Debug)]
struct Segment {
    address: u64,
    offset: u64,
    file_len: u64,
    is_code: bool,
}

impl Segments {
    /// What loading added to the file's addresses, given a mapping of its code.
    pub fn bias(&self, code: &Mapping) -> Result<u64, Error> {
        // Segments can share a page of the file, so the mapping may begin inside another.
        let end = code.offset_of(code.range.end);
        let overlaps = |segment: &&Segment| {
            segment.offset < end && code.offset < segment.offset.saturating_add(segment.file_len)
        };
        let segment = self.0.iter().filter(|segment| segment.is_code).find(overlaps);
        let segment = segment.ok_or_else(|| Error::Damaged("its code is in no segment".into()))?;
        let start = code.range.start.wrapping_sub(code.offset).wrapping_add(segment.offset);
        Ok(start.wrapping_sub(segment.address))
    }

    pub fn address_of_offset(&self, offset: u64) -> Option<u64> {
        self.0.iter().find_map(|segment| {
            let within =
                offset.checked_sub(segment.offset).filter(|&within| within < segment.file_len)?;
            segment.address.checked_add(within)
        })
    }

    pub fn offset_of_address(&self, address: u64) -> Option<u64> {
        self.0.iter().find_map(|segment| {
            let within =
                address.checked_sub(segment.address).filter(|&within| within < segment.file_len)?;
            segment.offset.checked_add(within)
        })
    }
}

#[derive(Clone, Debug)]
pub struct ElfSection {
    name: usize,
    pub address: u64,
    offset: u64,
    pub len: u64,
    link: usize,
    compressed: bool,
}

pub struct Elf {
    file: Arc<File>,
    pub is_64: bool,
    pub segments: Segments,
    /// The sections in the file's order. One that has no bytes in the file is `None`.
    sections: Vec<Option<ElfSection>>,
    names: Vec<u8>,
    /// No limit is above this, so that a sparse or compressed section cannot exhaust memory.
    room: u64,
}

impl Elf {
    pub fn parse(file: Arc<File>) -> Result<Self, Error> {
        let mut ident = [0; 6];
        file.read_exact_at(&mut ident, 0).map_err(|_| Error::NotElf)?;
        let mut elf = Self {
            file,
            is_64: ident[4] == 2,
            segments: Segments::default(),
            sections: vec![],
            names: vec![],
            room: available::memory() / 2,
        };
        match &ident {
            b"\x7fELF\x01\x01" => elf.read_headers::<FileHeader32<LE>>()?,
            b"\x7fELF\x02\x01" => elf.read_headers::<FileHeader64<LE>>()?,
            _ => return Err(Error::NotElf),
        }
        Ok(elf)
    }

    fn read_headers<H: FileHeader<Endian = LE>>(&mut self) -> Result<(), Error> {
        let header: H = self.table(0, 1)?[0];
        let segments: Vec<H::ProgramHeader> =
            self.table(header.e_phoff(LE).into(), header.e_phnum(LE))?;
        self.segments.0 = (segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD))
            .map(|segment| Segment {
                address: segment.p_vaddr(LE).into(),
                offset: segment.p_offset(LE).into(),
                file_len: segment.p_filesz(LE).into(),
                is_code: segment.p_flags(LE).contains(elf::PF_X),
            })
            .collect();
        let sections: Vec<H::SectionHeader> =
            self.table(header.e_shoff(LE).into(), header.e_shnum(LE))?;
        let section = |section: &H::SectionHeader| {
            section.file_range(LE).map(|(offset, len)| ElfSection {
                name: section.sh_name(LE) as usize,
                address: section.sh_addr(LE).into(),
                offset,
                len,
                link: section.sh_link(LE) as usize,
                compressed: section.sh_flags(LE).contains(elf::SHF_COMPRESSED),
            })
        };
        self.sections = sections.iter().map(section).collect();
        if let Some(Some(names)) = self.sections.get(usize::from(header.e_shstrndx(LE).0)) {
            self.names = self.read_at_most(names, MAX_METADATA_LEN)?;
        }
        Ok(())
    }

    fn table<T: Pod>(&self, offset: u64, count: u16) -> Result<Vec<T>, Error> {
        let bytes = self.read_at(offset, u64::from(count) * size_of::<T>() as u64)?;
        Ok(pod::slice_from_all_bytes(&bytes).map_err(|()| Error::NotElf)?.to_vec())
    }

    pub fn read_at(&self, offset: u64, len: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; len as usize];
        match self.file.read_exact_at(&mut bytes, offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(Error::Damaged("it ends early".into()))
            }
            result => Ok(result.map(|()| bytes)?),
        }
    }

    pub fn section(&self, name: &str) -> Option<&ElfSection> {
        self.sections.iter().flatten().find(|section| {
            let rest =
                self.names.get(section.name..).and_then(|rest| rest.strip_prefix(name.as_bytes()));
            rest.is_some_and(|rest| rest.first() == Some(&0))
        })
    }

    /// A section's bytes, decompressed. They are empty if there is no such section.
    pub fn read(&self, name: &str) -> Result<Vec<u8>, Error> {
        self.section(name).map_or(Ok(vec![]), |section| self.read_at_most(section, MAX_SECTION_LEN))
    }

    fn read_at_most(&self, section: &ElfSection, limit: u64) -> Result<Vec<u8>, Error> {
        let limit = limit.min(self.room);
        if section.len > limit {
            return Err(Error::TooLarge(limit));
        }
        let bytes = self.read_at(section.offset, section.len)?;
        match (section.compressed, self.is_64) {
            (false, _) => Ok(bytes),
            (true, true) => decompress::<elf::CompressionHeader64<LE>>(&bytes, limit),
            (true, false) => decompress::<elf::CompressionHeader32<LE>>(&bytes, limit),
        }
    }

    /// The body of each note in a section.
    pub fn notes(&self, section: &str) -> Result<Vec<Vec<u8>>, Error> {
        let Some(section) = self.section(section) else { return Ok(vec![]) };
        let bytes = self.read_at_most(section, MAX_METADATA_LEN)?;
        let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, 4, &bytes)?;
        let mut bodies = vec![];
        while let Some(note) = notes.next()? {
            bodies.push(note.desc().to_vec());
        }
        Ok(bodies)
    }

    pub fn build_id(&self) -> Option<Vec<u8>> {
        self.notes(".note.gnu.build-id").ok()?.pop().filter(|id| (2..=64).contains(&id.len()))
    }

    /// Reads a section that holds a file's name and then something that identifies the file.
    fn link(&self, section: &str) -> Option<(Vec<u8>, Vec<u8>)> {
        let bytes = self.read_at_most(self.section(section)?, MAX_METADATA_LEN).ok()?;
        let name = until_nul(&bytes);
        Some((name.to_vec(), bytes.get(name.len() + 1..)?.to_vec()))
    }
}

fn decompress<H: CompressionHeader<Endian = LE>>(
    bytes: &[u8],
    limit: u64,
) -> Result<Vec<u8>, Error> {
    let (header, data) = pod::from_bytes::<H>(bytes).map_err(|()| Error::NotElf)?;
    let uncompressed_size = header.ch_size(LE).into();
    if uncompressed_size > limit {
        return Err(Error::TooLarge(limit));
    }
    let mut whole = vec![0; uncompressed_size as usize];
    match header.ch_type(LE) {
        elf::ELFCOMPRESS_ZSTD => zstd::Decoder::with_buffer(data)?.read_exact(&mut whole)?,
        _ => flate2::bufread::ZlibDecoder::new(data).read_exact(&mut whole)?,
    }
    Ok(whole)
}
