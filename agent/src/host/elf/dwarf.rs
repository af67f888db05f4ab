//! DWARF sections behind a reader that bounds the work they can cause.
//!
//! A small crafted file can make a parser reread one table for every unit, or recurse once for
//! every byte. Metering the reads stops both, whichever library does the parsing.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gimli::{AbbreviationsCacheStrategy, LittleEndian, ReaderOffsetId, SectionId};

use super::{Elf, Error, MAX_DEBUG_LEN};

/// One job may read every byte this many times, and [`BASE_FUEL`] more.
const PASSES: usize = 8;
const BASE_FUEL: usize = 16 << 20;
const MAX_STACK: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Meter {
    /// The bytes in all sections.
    size: AtomicUsize,
    fuel: AtomicUsize,
    stack_limit: AtomicUsize,
}

impl Meter {
    /// Starts a job on this thread.
    pub fn refuel(&self) {
        self.fuel.store(self.size() * PASSES + BASE_FUEL, Relaxed);
        self.stack_limit.store(stack_pointer().saturating_sub(MAX_STACK), Relaxed);
    }

    pub fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    pub fn reader(self: &Arc<Self>, bytes: Vec<u8>) -> Reader {
        self.size.fetch_add(bytes.len(), Relaxed);
        Reader { start: 0, end: bytes.len(), section: Arc::new((bytes, self.clone())) }
    }

    #[inline]
    fn spend(&self, bytes: usize) -> gimli::Result<()> {
        let fuel = self.fuel.load(Relaxed).saturating_sub(bytes);
        self.fuel.store(fuel, Relaxed);
        if fuel == 0 || stack_pointer() < self.stack_limit.load(Relaxed) {
            return Err(gimli::Error::TooManyIterations);
        }
        Ok(())
    }
}

#[inline(always)]
fn stack_pointer() -> usize {
    let local = 0u8;
    (&raw const local).addr()
}

/// Reads what names, types and lines need from a debug file and the one that it shares.
pub fn load(
    elf: &Elf,
    shared: Option<&Elf>,
    meter: &Arc<Meter>,
) -> Result<gimli::Dwarf<Reader>, Error> {
    let load = |elf: &Elf| {
        let mut dwarf = gimli::Dwarf::load(|id| {
            use SectionId::*;
            let unused =
                matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames);
            let room = MAX_DEBUG_LEN.min(elf.room).saturating_sub(meter.size() as u64);
            match elf.section(id.name()).filter(|_| !unused) {
                None => Ok(meter.reader(vec![])),
                Some(section) => elf.read_at_most(section, room).map(|it| meter.reader(it)),
            }
        })?;
        meter.refuel();
        dwarf.populate_abbreviations_cache(AbbreviationsCacheStrategy::Duplicates);
        Ok::<_, Error>(dwarf)
    };
    let mut dwarf = load(elf)?;
    if let Some(shared) = shared {
        dwarf.set_sup(load(shared)?);
    }
    Ok(dwarf)
}

#[derive(Clone, Debug)]
pub struct Reader {
    section: Arc<(Vec<u8>, Arc<Meter>)>,
    start: usize,
    end: usize,
}

impl Reader {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.section.0[self.start..self.end]
    }

    #[inline]
    fn need(&self, len: usize) -> gimli::Result<()> {
        if len > self.end - self.start {
            return Err(gimli::Error::UnexpectedEof(gimli::Reader::offset_id(self)));
        }
        Ok(())
    }

    fn metered_bytes(&self) -> gimli::Result<&[u8]> {
        self.section.1.spend(self.end - self.start).map(|()| self.bytes())
    }
}

impl gimli::Reader for Reader {
    type Endian = LittleEndian;
    type Offset = usize;

    #[inline]
    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    #[inline]
    fn len(&self) -> usize {
        self.end - self.start
    }

    fn empty(&mut self) {
        self.end = self.start;
    }

    #[inline]
    fn truncate(&mut self, len: usize) -> gimli::Result<()> {
        self.need(len).map(|()| self.end = self.start + len)
    }

    #[inline]
    fn offset_from(&self, base: &Self) -> usize {
        self.start - base.start
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.bytes().as_ptr().addr() as u64)
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        (id.0 as usize).checked_sub(self.bytes().as_ptr().addr()).filter(|&at| at <= self.len())
    }

    #[inline]
    fn find(&self, byte: u8) -> gimli::Result<usize> {
        let found = memchr::memchr(byte, self.bytes());
        // Searching is far cheaper for each byte than parsing.
        self.section.1.spend(found.unwrap_or(self.len()) / 16)?;
        found.ok_or_else(|| gimli::Error::UnexpectedEof(self.offset_id()))
    }

    #[inline]
    fn skip(&mut self, len: usize) -> gimli::Result<()> {
        self.need(len).map(|()| self.start += len)
    }

    #[inline]
    fn split(&mut self, len: usize) -> gimli::Result<Self> {
        let start = self.start;
        self.skip(len)?;
        Ok(Self { section: self.section.clone(), start, end: self.start })
    }

    fn to_slice(&self) -> gimli::Result<Cow<'_, [u8]>> {
        self.metered_bytes().map(Cow::Borrowed)
    }

    fn to_string(&self) -> gimli::Result<Cow<'_, str>> {
        str::from_utf8(self.metered_bytes()?).map(Cow::Borrowed).map_err(|_| gimli::Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> gimli::Result<Cow<'_, str>> {
        self.metered_bytes().map(String::from_utf8_lossy)
    }

    #[inline]
    fn read_slice(&mut self, buffer: &mut [u8]) -> gimli::Result<()> {
        self.need(buffer.len())?;
        self.section.1.spend(buffer.len())?;
        buffer.copy_from_slice(&self.section.0[self.start..][..buffer.len()]);
        self.start += buffer.len();
        Ok(())
    }
}
