//! A file's functions as machine code. `.eh_frame` bounds those that stripping left without a name.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EndianSlice, FrameDescriptionEntry, LittleEndian,
    Pointer, Reader as _, UnwindContext, UnwindSection,
};
use object::elf::{R_AARCH64_RELATIVE, R_X86_64_RELATIVE, Rela64};
use object::read::elf::Rela;
use object::{LittleEndian as LE, pod};

use super::Error;
use super::instruction::{BranchTarget, Flow, Instruction, decode};
use crate::host::elf::Elf;
use crate::host::elf::dwarf::{DwarfReader, ReadMeter};
use crate::host::elf::symbols::{Symbol, SymbolKind, Symbols};
use crate::plan::resolve::abi::Arch;

const MAX_FUNCTION_LEN: u64 = 8 << 20;
const STUB_SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];

pub struct Code<'a> {
    pub elf: &'a Elf,
    pub symbols: &'a Symbols,
    /// The functions that have symbols, by address.
    named: Vec<Symbol>,
    /// The functions in `frames`, by address, each with the offset of its entry there.
    described: OnceCell<Vec<(Range<u64>, usize)>>,
    frames: EhFrame<DwarfReader>,
    bases: BaseAddresses,
    meter: Arc<ReadMeter>,
    /// The words in which the dynamic linker stores an address in this file.
    relocated: HashMap<u64, u64>,
}

impl<'a> Code<'a> {
    pub fn new(elf: &'a Elf, symbols: &'a Symbols) -> Result<Self, Error> {
        let is_code =
            |symbol: &Symbol| matches!(symbol.kind, SymbolKind::Function | SymbolKind::Resolver);
        let mut named: Vec<_> = symbols.all.iter().copied().filter(is_code).collect();
        named.sort_by_key(|symbol| (symbol.address, symbol.size));

        let meter = Arc::<ReadMeter>::default();
        let mut frames = EhFrame::from(meter.reader(elf.read(".eh_frame")?));
        if Arch::HOST == Arch::Aarch64 {
            frames.set_vendor(gimli::Vendor::AArch64);
        }
        let start = elf.section(".eh_frame").map_or(0, |it| it.address);
        let bases = BaseAddresses::default().set_eh_frame(start);
        let (described, relocated) = (OnceCell::new(), relative_relocations(elf)?);
        Ok(Self { elf, symbols, named, described, frames, bases, meter, relocated })
    }

    fn described(&self) -> &[(Range<u64>, usize)] {
        self.described.get_or_init(|| {
            let (mut all, mut entries) = (vec![], self.frames.entries(&self.bases));
            self.meter.refuel();
            while let Ok(Some(entry)) = entries.next() {
                if let CieOrFde::Fde(entry) = entry
                    && let Ok(entry) = entry.parse(EhFrame::cie_from_offset)
                {
                    all.push((entry.initial_address()..entry.end_address(), entry.offset()));
                }
                self.meter.refuel();
            }
            all.sort_by_key(|(range, _)| range.start);
            all
        })
    }

    /// The function, or the part of one, that an address is in.
    pub fn extent(&self, address: u64) -> Option<Range<u64>> {
        let named = self.symbol(address).map(extent_of);
        named.or_else(|| Some(self.description(address)?.0.clone()))
    }

    /// Lists every function's extent, in order of address.
    pub fn extents(&self) -> Vec<Range<u64>> {
        let unnamed = self.described().iter().filter(|it| self.symbol(it.0.start).is_none());
        let mut all: Vec<_> =
            self.named.iter().map(extent_of).chain(unnamed.map(|it| it.0.clone())).collect();
        all.retain(|extent| !extent.is_empty() && self.stubs(extent.start).is_none());
        all.sort_by_key(|it| it.start);
        all.dedup_by(|next, kept| next.start < kept.end);
        all
    }

    fn symbol(&self, address: u64) -> Option<&Symbol> {
        let before = &self.named[..self.named.partition_point(|it| it.address <= address)];
        before.last().filter(|it| extent_of(it).contains(&address))
    }

    fn description(&self, address: u64) -> Option<&(Range<u64>, usize)> {
        let after = self.described().partition_point(|it| it.0.start <= address);
        self.described()[..after].last().filter(|it| it.0.contains(&address))
    }

    pub fn name(&self, address: u64) -> Option<&[u8]> {
        self.symbol(address).map(|it| self.symbols.name(it))
    }

    /// The unlikely paths that GCC moved out of a function, if only one part has that name.
    pub fn cold_part(&self, function: u64) -> Option<Range<u64>> {
        let name = [self.name(function)?, b".cold"].concat();
        let mut parts =
            self.named.iter().filter(|symbol| !symbol.global && self.symbols.name(symbol) == name);
        let part = parts.next().filter(|_| parts.next().is_none())?;
        let is_namesake = |symbol: &Symbol| {
            symbol.address != function
                && Some(self.symbols.name(symbol)) == name.strip_suffix(b".cold")
        };
        (!self.named.iter().any(is_namesake)).then(|| extent_of(part))
    }

    pub fn is_cold(&self, address: u64) -> bool {
        self.name(address).is_some_and(|name| memchr::memmem::find(name, b".cold").is_some())
    }

    fn unwind_entry(&self, address: u64) -> Option<FrameDescriptionEntry<DwarfReader>> {
        let offset = self.description(address)?.1;
        self.meter.refuel();
        self.frames.fde_from_offset(&self.bases, offset.into(), EhFrame::cie_from_offset).ok()
    }

    /// Where the unwinder resumes the function at this address, to catch or to clean up.
    pub fn landing_pads(&self, function: u64) -> Vec<u64> {
        let pads = || {
            let entry = self.unwind_entry(function)?;
            let Pointer::Direct(table) = entry.lsda()? else { return None };
            let section = self.elf.section(".gcc_except_table")?;
            let end = section.address.saturating_add(section.len);
            // A call site takes fewer than 16 bytes for each byte of its code.
            let most = table.saturating_add(entry.len().saturating_add(2).saturating_mul(16));
            let offsets = landing_pad_offsets(&self.read(&(table..end.min(most))).ok()?)?;
            Some(offsets.into_iter().map(|it| entry.initial_address().wrapping_add(it)).collect())
        };
        pads().unwrap_or_default()
    }

    /// Whether the stack is known to be deeper here than at the function's entry.
    pub fn has_frame(&self, address: u64) -> bool {
        let rule = || {
            let (entry, mut context) = (self.unwind_entry(address)?, UnwindContext::new());
            let row =
                entry.unwind_info_for_address(&self.frames, &self.bases, &mut context, address);
            Some(row.ok()?.cfa().clone())
        };
        let register = match Arch::HOST {
            Arch::X86_64 => gimli::X86_64::RSP,
            Arch::Aarch64 => gimli::AArch64::SP,
        };
        let offset = Arch::HOST.return_address_len().into();
        rule().is_some_and(|it| it != CfaRule::RegisterAndOffset { register, offset })
    }

    fn read(&self, range: &Range<u64>) -> Result<Vec<u8>, Error> {
        let offset = self.elf.segments.offset_of_address(range.start);
        let len = range.end.saturating_sub(range.start).min(MAX_FUNCTION_LEN);
        Ok(self.elf.read_at(offset.ok_or(Error::NotInFile(range.start))?, len)?)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        if let Some(&relocated) = self.relocated.get(&address) {
            return Some(relocated);
        }
        let bytes = self.read(&(address..address.checked_add(8)?)).ok()?;
        Some(u64::from_le_bytes(bytes.try_into().ok()?))
    }

    /// Decodes a range from its start, up to the first bytes that are no instruction.
    pub fn instructions(&self, range: &Range<u64>) -> Result<Vec<Instruction>, Error> {
        let mut all = decode(Arch::HOST, &self.read(range)?, range.start);
        // Rust calls its own functions through slots of the global offset table, which never change.
        let fixed = self
            .elf
            .section(".got")
            .map(|section| section.address..section.address.saturating_add(section.len));
        for instruction in &mut all {
            if let Flow::Call(target) | Flow::Jump(target) = &mut instruction.flow
                && let BranchTarget::Slot(slot) = target
                && fixed.as_ref().is_some_and(|table| table.contains(slot))
                && let Some(&address) = self.relocated.get(slot)
            {
                *target = BranchTarget::Address(address);
            }
        }
        Ok(all)
    }

    /// The section of a procedure linkage table that an address is in.
    fn stubs(&self, address: u64) -> Option<Range<u64>> {
        let sections = STUB_SECTIONS.iter().filter_map(|it| self.elf.section(it));
        let mut ranges =
            sections.map(|section| section.address..section.address.saturating_add(section.len));
        ranges.find(|it| it.contains(&address))
    }

    /// The jump that ends the procedure linkage table's stub at this address.
    pub fn stub(&self, address: u64) -> Option<Instruction> {
        const MAX_LEN: u64 = 32;
        let end = self.stubs(address)?.end.min(address.saturating_add(MAX_LEN));
        let instructions = self.instructions(&(address..end)).ok()?;
        instructions.into_iter().find(|it| matches!(it.flow, Flow::Jump(_)))
    }

    /// Lists each address by which a stub can be entered, with the slot that the stub jumps through.
    pub fn all_stubs(&self) -> Vec<(u64, u64)> {
        let sections =
            STUB_SECTIONS.iter().filter_map(|it| self.stubs(self.elf.section(it)?.address));
        let (mut stubs, mut slot) = (vec![], None);
        for instruction in sections.flat_map(|it| self.instructions(&it).unwrap_or_default()).rev()
        {
            match instruction.flow {
                Flow::Jump(BranchTarget::Slot(at)) => slot = Some(at),
                Flow::Jump(_) => slot = None,
                _ => {}
            }
            stubs.extend(slot.map(|slot| (instruction.address, slot)));
        }
        stubs
    }
}

fn relative_relocations(elf: &Elf) -> Result<HashMap<u64, u64>, Error> {
    let relocations = elf.read(".rela.dyn")?;
    let relocations: &[Rela64<LE>] = pod::slice_from_all_bytes(&relocations).unwrap_or_default();
    let relative = relocations.iter().filter(|relocation| {
        matches!(relocation.r_type(LE, false), R_X86_64_RELATIVE | R_AARCH64_RELATIVE)
    });
    Ok(relative
        .map(|relocation| (relocation.r_offset(LE), relocation.r_addend(LE) as u64))
        .collect())
}

/// Reads the call sites of a language-specific data area, as GCC and LLVM lay it out. Each landing
/// pad is given by its distance from the function's start.
fn landing_pad_offsets(area: &[u8]) -> Option<Vec<u64>> {
    let mut area = EndianSlice::new(area, LittleEndian);
    let [has_own_base, has_types] =
        [area.read_u8().ok()?, area.read_u8().ok()?].map(|it| it != gimli::DW_EH_PE_omit.0);
    if has_own_base {
        return None;
    } else if has_types {
        area.read_uleb128().ok()?;
    }
    let (encoding, len) = (gimli::DwEhPe(area.read_u8().ok()?), area.read_uleb128().ok()?);
    let (mut sites, mut pads) = (area.split(len as usize).ok()?, vec![]);
    while !sites.is_empty() {
        let mut number = || match encoding {
            gimli::DW_EH_PE_uleb128 => sites.read_uleb128().ok(),
            gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => sites.read_u32().ok().map(u64::from),
            _ => None,
        };
        let [_start, _len, pad] = [number()?, number()?, number()?];
        let _action = sites.read_uleb128().ok()?;
        pads.extend(Some(pad).filter(|&pad| pad != 0));
    }
    Some(pads)
}

fn extent_of(symbol: &Symbol) -> Range<u64> {
    symbol.address..symbol.address.saturating_add(symbol.size)
}
