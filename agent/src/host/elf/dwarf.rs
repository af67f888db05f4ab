//! DWARF sections behind a reader that bounds the work they can cause.
//!
//! A small crafted file can make a parser reread one table for every unit, or recurse once for
//! every byte. Metering the reads stops both, whichever library does the parsing.

use std::borrow::Cow;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use gimli::{AbbreviationsCacheStrategy, LittleEndian, ReaderOffsetId, SectionId};

use super::pages::SectionPages;
use super::{Elf, Error, MAX_DEBUG_LEN};

/// One job may read every byte this many times, and [`BASE_FUEL`] more.
const PASSES: usize = 8;
const BASE_FUEL: usize = 16 << 20;
const MAX_STACK: usize = 1 << 20;

/// Bounds the bytes that one job may read from a file's sections, and the stack that it may use.
#[derive(Debug, Default)]
pub struct ReadMeter {
    /// The bytes in all sections.
    size: AtomicUsize,
    fuel: AtomicUsize,
    stack_limit: AtomicUsize,
}

impl ReadMeter {
    /// Starts a job on this thread.
    pub fn refuel(&self) {
        self.fuel.store(self.size() * PASSES + BASE_FUEL, Relaxed);
        self.stack_limit.store(stack_pointer().saturating_sub(MAX_STACK), Relaxed);
    }

    pub fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    pub fn reader(self: &Arc<Self>, bytes: Vec<u8>) -> DwarfReader {
        self.reader_of(SectionPages::whole(bytes))
    }

    fn reader_of(self: &Arc<Self>, pages: SectionPages) -> DwarfReader {
        self.size.fetch_add(pages.len, Relaxed);
        DwarfReader { start: 0, end: pages.len, section: Arc::new((pages, self.clone())) }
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

#[derive(Clone, Copy, PartialEq)]
pub enum Loading {
    /// Sections are read at once, for a lasting holder that must not keep the file open or see it
    /// change. Such a holder symbolizes frames, so the locations of variables are left out.
    AtOnce,
    OnDemand,
}

/// Reads what names, types and lines need from a debug file and the one that it shares.
pub fn load(
    elf: &Elf,
    shared: Option<&Elf>,
    meter: &Arc<ReadMeter>,
    loading: Loading,
) -> Result<gimli::Dwarf<DwarfReader>, Error> {
    let load = |elf: &Elf| {
        let mut dwarf = gimli::Dwarf::load(|id| {
            use SectionId::*;
            let unused = matches!(id, DebugMacinfo | DebugMacro | DebugNames)
                || matches!(id, DebugLoc | DebugLocLists) && loading == Loading::AtOnce;
            let room = MAX_DEBUG_LEN.min(elf.room).saturating_sub(meter.size() as u64);
            match elf.section(id.name()).filter(|_| !unused) {
                None => Ok(meter.reader(vec![])),
                Some(section)
                    if loading == Loading::OnDemand
                        && !section.compressed
                        && section.len <= room =>
                {
                    Ok(meter.reader_of(SectionPages::on_demand(
                        elf.file.clone(),
                        section.offset,
                        section.len as usize,
                    )))
                }
                Some(section) => elf.read_at_most(section, room).map(|bytes| meter.reader(bytes)),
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
pub struct DwarfReader {
    section: Arc<(SectionPages, Arc<ReadMeter>)>,
    start: usize,
    end: usize,
}

impl DwarfReader {
    /// Searches the whole section for a word, as [`SectionPages::places_of`] does.
    pub fn places_of(&self, word: [u8; 8]) -> impl Iterator<Item = usize> {
        self.section.0.places_of(word)
    }

    pub fn is(&self, bytes: &[u8]) -> bool {
        self.end - self.start == bytes.len() && self.metered_bytes().is_ok_and(|own| own == bytes)
    }

    /// Its bytes from `at` on, as far as they lie together. `at` is before its end.
    #[inline]
    fn run(&self, at: usize) -> gimli::Result<&[u8]> {
        let run = self.section.0.run(at).ok_or(gimli::Error::Io)?;
        Ok(&run[..run.len().min(self.end - at)])
    }

    #[inline]
    fn copy_to(&self, mut buffer: &mut [u8]) -> gimli::Result<()> {
        let mut at = self.start;
        while !buffer.is_empty() {
            at += buffer.write(self.run(at)?)?;
        }
        Ok(())
    }

    #[inline]
    fn need(&self, len: usize) -> gimli::Result<()> {
        if len > self.end - self.start {
            return Err(gimli::Error::UnexpectedEof(gimli::Reader::offset_id(self)));
        }
        Ok(())
    }

    fn metered_bytes(&self) -> gimli::Result<Cow<'_, [u8]>> {
        let len = self.end - self.start;
        self.section.1.spend(len)?;
        match self.run(self.start)? {
            run if run.len() == len => Ok(run.into()),
            _ => {
                let mut joined = vec![0; len];
                self.copy_to(&mut joined).map(|()| joined.into())
            }
        }
    }
}

impl gimli::Reader for DwarfReader {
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
        ReaderOffsetId(self.start as u64)
    }

    /// Only error messages that we do not print would use it.
    fn lookup_offset_id(&self, _: ReaderOffsetId) -> Option<usize> {
        None
    }

    #[inline]
    fn find(&self, byte: u8) -> gimli::Result<usize> {
        let mut at = self.start;
        while at < self.end {
            let run = self.run(at)?;
            let found = memchr::memchr(byte, run);
            // Searching is far cheaper for each byte than parsing.
            self.section.1.spend(found.unwrap_or(run.len()) / 16)?;
            match found {
                Some(found) => return Ok(at + found - self.start),
                None => at += run.len(),
            }
        }
        Err(gimli::Error::UnexpectedEof(self.offset_id()))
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
        self.metered_bytes()
    }

    fn to_string(&self) -> gimli::Result<Cow<'_, str>> {
        let text = String::from_utf8(self.metered_bytes()?.into_owned());
        text.map(Cow::Owned).map_err(|_| gimli::Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> gimli::Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(&self.metered_bytes()?).into_owned().into())
    }

    #[inline]
    fn read_slice(&mut self, buffer: &mut [u8]) -> gimli::Result<()> {
        self.need(buffer.len())?;
        self.section.1.spend(buffer.len())?;
        // The bytes nearly always lie in one page, and then the compiler knows the copy's length.
        match self.section.0.run(self.start).and_then(|run| run.get(..buffer.len())) {
            Some(bytes) => buffer.copy_from_slice(bytes),
            None => self.copy_to(buffer)?,
        }
        self.start += buffer.len();
        Ok(())
    }
}
