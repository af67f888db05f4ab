//! Modules: the symbols, source lines and call-frame information of each mapped ELF file.

use std::sync::Arc;

use foldhash::HashMap;
use gimli::Reader as _;
use log::Level;
use tripline_stream::model::stream::Frame;

use super::address_space::Region;
use super::cfi::CallFrameInfo;
use super::files::{Backing, FileVersion, MappingOrigin};
use super::missing::{NoSymbols, Warnings};
use crate::host::available;
use crate::host::elf::debug::Binary;
use crate::host::elf::dwarf::{DwarfReader, Loading, ReadMeter};
use crate::host::elf::symbols::{MAX_NAME_LEN, Symbol, SymbolKind, Symbols, demangle};
use crate::host::elf::{Error, Segments};

/// Past this many bytes of symbols and debug information, the least recently used are dropped.
const MAX_MEMORY: usize = 1 << 30;
/// What a module costs besides its sections.
const MODULE_MEMORY: usize = 256 << 10;
pub const MAX_INLINED: usize = 64;

pub struct Module {
    segments: Segments,
    build_id: Vec<u8>,
    symbols: Symbols,
    lines: Option<addr2line::Context<DwarfReader>>,
    meter: Arc<ReadMeter>,
    pub cfi: Option<CallFrameInfo>,
}

impl Module {
    fn load(binary: &Binary, unwinds: bool) -> Result<Self, Error> {
        let mut symbols = binary.symbols()?;
        symbols.all.retain(|symbol| {
            matches!(symbol.kind, SymbolKind::Function | SymbolKind::Resolver) && symbol.size > 0
        });
        // Of a function's aliases, the one that callers write is exported and least decorated.
        let mut all = std::mem::take(&mut symbols.all);
        all.sort_by_cached_key(|symbol| {
            let name = symbols.name(symbol);
            (
                symbol.address,
                !symbol.global,
                name.iter().take_while(|&&byte| byte == b'_').count(),
                name.len(),
            )
        });
        all.dedup_by_key(|symbol| symbol.address);
        symbols.all = all;
        let meter = Arc::<ReadMeter>::default();
        let lines = binary
            .dwarf(&meter, Loading::AtOnce)
            .and_then(|dwarf| Ok(dwarf.map(addr2line::Context::from_dwarf).transpose()?));
        let lines = lines.inspect_err(|error| {
            let level =
                if matches!(error, Error::TooLarge(_)) { Level::Warn } else { Level::Debug };
            log::log!(level, "a program's frames have no source lines: {error}");
        });
        let cfi = unwinds.then(|| CallFrameInfo::load(&binary.elf, &meter).ok()).flatten();
        let segments = binary.elf.segments.clone();
        let build_id = binary.elf.build_id().unwrap_or_default();
        Ok(Self { segments, build_id, symbols, lines: lines.ok().flatten(), meter, cfi })
    }

    fn memory(&self) -> usize {
        self.symbols.memory() + self.meter.size()
    }

    pub fn address_of(&self, file_offset: u64) -> Option<u64> {
        self.segments.address_of_offset(file_offset)
    }

    /// The frames of the instruction at `address`, innermost first. `unnamed` is what is known
    /// without this file, and its `ip` is `past` bytes after `address`.
    pub fn frames(&self, address: u64, past: u64, mut unnamed: Frame) -> Vec<Frame> {
        unnamed.build_id.clone_from(&self.build_id);
        let mut frames = self.source_frames(address, &unnamed);
        let mut outer = frames.pop().unwrap_or(unnamed);
        outer.inlined = false;
        match self.symbol_at(address) {
            Some(symbol) => {
                outer.symbol = Some(demangle(self.symbols.name(symbol)).into_owned());
                outer.offset = address - symbol.address + past;
            }
            None => {
                outer.symbol = None;
                frames.clear();
            }
        }
        frames.iter_mut().for_each(|inlined| inlined.offset = outer.offset);
        frames.push(outer);
        frames
    }

    fn symbol_at(&self, address: u64) -> Option<&Symbol> {
        let after = self.symbols.all.partition_point(|symbol| symbol.address <= address);
        Some(&self.symbols.all[after.checked_sub(1)?])
            .filter(|symbol| address - symbol.address < symbol.size)
    }

    fn source_frames(&self, address: u64, unnamed: &Frame) -> Vec<Frame> {
        self.meter.refuel();
        let found = self.lines.as_ref().map(|lines| lines.find_frames(address).skip_all_loads());
        let Some(Ok(mut found)) = found else { return vec![] };
        let frame = |source: addr2line::Frame<DwarfReader>| {
            let location = source.location.as_ref();
            let file = location
                .and_then(|location| location.file)
                .filter(|file| file.len() <= MAX_NAME_LEN);
            Frame {
                inlined: true,
                symbol: source.function.and_then(|function| {
                    Some(demangle(&function.name.to_slice().ok()?).into_owned())
                }),
                file: file.map(str::to_owned),
                line: location.and_then(|location| location.line),
                ..unnamed.clone()
            }
        };
        let mut frames = vec![];
        while let Ok(Some(source)) = found.next() {
            frames.truncate(MAX_INLINED);
            frames.push(frame(source));
        }
        frames
    }
}

struct CachedModule {
    /// The module is `None` if its file cannot be read, so that the file is tried only once.
    module: Option<Module>,
    /// The value of [`Modules::clock`] at its last use.
    used: u64,
}

/// The modules in use, each loaded when a frame first needs it.
pub struct Modules {
    entries: HashMap<FileVersion, CachedModule>,
    memory: usize,
    limit: usize,
    /// It ticks at each use of a module.
    clock: u64,
    unwinds: bool,
    pub warnings: Warnings,
}

impl Modules {
    pub fn new(unwinds: bool) -> Self {
        let limit = MAX_MEMORY.min(available::memory() as usize / 4);
        Self {
            entries: HashMap::default(),
            memory: 0,
            limit,
            clock: 0,
            unwinds,
            warnings: Warnings::default(),
        }
    }

    pub fn of(&mut self, region: &Region) -> Option<&mut Module> {
        let version = self.load(region).inspect_err(|&cause| {
            // A recording of another host's is expected to name files that are not here.
            if matches!(region.origin, MappingOrigin::Live { .. }) {
                self.warnings.note(&region.mapping.path, cause);
            }
        });
        let entry = self.entries.get_mut(&version.ok()??)?;
        self.clock += 1;
        entry.used = self.clock;
        entry.module.as_mut()
    }

    /// Gives the region's file an entry, if it has a file. Another mapping may yet lead to a file
    /// that this one cannot reach, so only what is wrong with the file itself is remembered.
    fn load(&mut self, region: &Region) -> Result<Option<FileVersion>, NoSymbols> {
        let (backing, unwinds) = (region.file(), self.unwinds);
        let version = match &backing {
            Backing::Local(file) => file.version,
            Backing::Remote(file) => file.version()?,
            &Backing::Lost(cause) => return Err(cause),
            Backing::Unopened | Backing::Nothing => return Ok(None),
        };
        if self.entries.contains_key(&version) {
            return Ok(Some(version));
        }
        let load = |binary: Result<Binary, Error>| match binary
            .and_then(|binary| Module::load(&binary, unwinds))
        {
            Ok(module) => Ok(Some(module)),
            Err(error) => {
                log::debug!("no symbols from {:?}: {error}", region.mapping.path);
                match error {
                    Error::NotElf => Ok(None),
                    Error::TooLarge(_) => Err(NoSymbols::TooLarge),
                    _ => Err(NoSymbols::Damaged),
                }
            }
        };
        let loaded = match backing {
            Backing::Local(file) => file.read(&region.mapping.path, load).flatten(),
            Backing::Remote(file) => {
                file.copies().and_then(|copies| load(Binary::of_files(copies)))
            }
            _ => Ok(None),
        };
        let cause = loaded.as_ref().err().copied();
        if !matches!(cause, Some(NoSymbols::Hung | NoSymbols::NoDescriptor)) {
            let entry = CachedModule { module: loaded.ok().flatten(), used: 0 };
            self.make_room(entry.memory());
            self.entries.insert(version, entry);
        }
        cause.map_or(Ok(Some(version)), Err)
    }

    fn make_room(&mut self, needed: usize) {
        self.memory += needed;
        // One module may be over the limit by itself, and the small ones beside it must not then
        // take turns with it.
        let largest =
            self.entries.values().map(CachedModule::memory).max().unwrap_or(0).max(needed);
        while self.memory > self.limit.max(largest + self.limit / 4)
            && let Some((&version, _)) = self.entries.iter().min_by_key(|(_, entry)| entry.used)
        {
            self.memory -= self.entries.remove(&version).map_or(0, |entry| entry.memory());
        }
    }
}

impl CachedModule {
    fn memory(&self) -> usize {
        MODULE_MEMORY + self.module.as_ref().map_or(0, Module::memory)
    }
}
