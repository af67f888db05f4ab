//! A file's functions as machine code. `.eh_frame` bounds those that stripping left without a name.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use gimli::{BaseAddresses, CfaRule, CieOrFde, EhFrame, UnwindContext, UnwindSection};
use object::elf::{R_AARCH64_RELATIVE, R_X86_64_RELATIVE, Rela64};
use object::read::elf::Rela;
use object::{LittleEndian as LE, pod};

use super::Error;
use super::instruction::{Flow, Instruction, Target, decode};
use super::operand::Arch;
use crate::host::elf::Elf;
use crate::host::elf::dwarf::{Meter, Reader};
use crate::host::elf::symbols::{Kind, Symbol, Symbols};

const MAX_FUNCTION_LEN: u64 = 8 << 20;
const STUB_SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];

pub struct Code<'a> {
    pub elf: &'a Elf,
    pub symbols: &'a Symbols,
    /// By address.
    named: Vec<Symbol>,
    /// By address, each with the offset of its entry in `frames`.
    described: OnceCell<Vec<(Range<u64>, usize)>>,
    frames: EhFrame<Reader>,
    bases: BaseAddresses,
    meter: Arc<Meter>,
    /// The slots of the global offset table that always hold an address in this file.
    fixed_slots: HashMap<u64, u64>,
}

impl<'a> Code<'a> {
    pub fn new(elf: &'a Elf, symbols: &'a Symbols) -> Result<Self, Error> {
        let is_code = |it: &Symbol| matches!(it.kind, Kind::Function | Kind::Resolver);
        let mut named: Vec<_> = symbols.all.iter().copied().filter(is_code).collect();
        named.sort_by_key(|it| (it.address, it.size));

        let meter = Arc::<Meter>::default();
        let mut frames = EhFrame::from(meter.reader(elf.read(".eh_frame")?));
        if Arch::HOST == Arch::Aarch64 {
            frames.set_vendor(gimli::Vendor::AArch64);
        }
        let start = elf.section(".eh_frame").map_or(0, |it| it.address);
        let bases = BaseAddresses::default().set_eh_frame(start);
        let (described, fixed_slots) = (OnceCell::new(), fixed_slots(elf)?);
        Ok(Self { elf, symbols, named, described, frames, bases, meter, fixed_slots })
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

    /// Every function, by address.
    pub fn extents(&self) -> Vec<Range<u64>> {
        let unnamed = self.described().iter().filter(|it| self.symbol(it.0.start).is_none());
        let mut all: Vec<_> =
            self.named.iter().map(extent_of).chain(unnamed.map(|it| it.0.clone())).collect();
        all.retain(|it| !it.is_empty() && self.stubs(it.start).is_none());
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
        let mut parts = self.named.iter().filter(|it| !it.global && self.symbols.name(it) == name);
        let part = parts.next().filter(|_| parts.next().is_none())?;
        let is_namesake = |it: &Symbol| {
            it.address != function && Some(self.symbols.name(it)) == name.strip_suffix(b".cold")
        };
        (!self.named.iter().any(is_namesake)).then(|| extent_of(part))
    }

    /// Whether the stack is known to be deeper here than at the function's entry.
    pub fn has_frame(&self, address: u64) -> bool {
        let rule = || {
            self.meter.refuel();
            let (frames, bases, offset) = (&self.frames, &self.bases, self.description(address)?.1);
            let entry =
                frames.fde_from_offset(bases, offset.into(), EhFrame::cie_from_offset).ok()?;
            let mut context = UnwindContext::new();
            let row = entry.unwind_info_for_address(frames, bases, &mut context, address).ok()?;
            Some(row.cfa().clone())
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
        let bytes = self.read(&(address..address.checked_add(8)?)).ok()?;
        Some(u64::from_le_bytes(bytes.try_into().ok()?))
    }

    /// As many as can be decoded, from the first.
    pub fn instructions(&self, range: &Range<u64>) -> Result<Vec<Instruction>, Error> {
        let mut all = decode(Arch::HOST, &self.read(range)?, range.start);
        for it in &mut all {
            if let Flow::Call(target) | Flow::Jump(target) = &mut it.flow
                && let Target::Slot(slot) = target
                && let Some(&address) = self.fixed_slots.get(slot)
            {
                *target = Target::Address(address);
            }
        }
        Ok(all)
    }

    /// The section of a procedure linkage table that an address is in.
    fn stubs(&self, address: u64) -> Option<Range<u64>> {
        let sections = STUB_SECTIONS.iter().filter_map(|it| self.elf.section(it));
        let mut ranges = sections.map(|it| it.address..it.address.saturating_add(it.len));
        ranges.find(|it| it.contains(&address))
    }

    /// The jump that ends the procedure linkage table's stub at this address.
    pub fn stub(&self, address: u64) -> Option<Instruction> {
        const MAX_LEN: u64 = 32;
        let end = self.stubs(address)?.end.min(address.saturating_add(MAX_LEN));
        let instructions = self.instructions(&(address..end)).ok()?;
        instructions.into_iter().find(|it| matches!(it.flow, Flow::Jump(_)))
    }

    /// For each stub, the addresses by which it can be entered and the slot that it jumps through.
    pub fn all_stubs(&self) -> Vec<(u64, u64)> {
        let sections =
            STUB_SECTIONS.iter().filter_map(|it| self.stubs(self.elf.section(it)?.address));
        let (mut stubs, mut slot) = (vec![], None);
        for it in sections.flat_map(|it| self.instructions(&it).unwrap_or_default()).rev() {
            match it.flow {
                Flow::Jump(Target::Slot(at)) => slot = Some(at),
                Flow::Jump(_) => slot = None,
                _ => {}
            }
            stubs.extend(slot.map(|slot| (it.address, slot)));
        }
        stubs
    }
}

/// Rust calls its own functions through such slots.
fn fixed_slots(elf: &Elf) -> Result<HashMap<u64, u64>, Error> {
    let table =
        elf.section(".got").map_or(0..0, |it| it.address..it.address.saturating_add(it.len));
    let relocations = elf.read(".rela.dyn")?;
    let relocations: &[Rela64<LE>] = pod::slice_from_all_bytes(&relocations).unwrap_or_default();
    let fixed = relocations.iter().filter(|it| {
        matches!(it.r_type(LE, false), R_X86_64_RELATIVE | R_AARCH64_RELATIVE)
            && table.contains(&it.r_offset(LE))
    });
    Ok(fixed.map(|it| (it.r_offset(LE), it.r_addend(LE) as u64)).collect())
}

fn extent_of(symbol: &Symbol) -> Range<u64> {
    symbol.address..symbol.address.saturating_add(symbol.size)
}
