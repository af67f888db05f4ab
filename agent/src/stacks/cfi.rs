//! The call-frame information (CFI) in a module's `.eh_frame`, which says how to find a caller.
//!
//! gimli interprets the tables. They can hold programs, which run here with a limit on their steps.

use std::sync::Arc;

use foldhash::HashMap;
use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EvaluationResult, ParsedEhFrameHdr, Register,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value,
};

use crate::host::elf::dwarf::{DwarfReader, ReadMeter};
use crate::host::elf::{Elf, Error};

const MAX_EXPRESSION_STEPS: u32 = 64;
const MAX_CACHED_RULES: usize = 1 << 14;

#[cfg(target_arch = "x86_64")]
pub mod arch {
    use gimli::{Register, Vendor, X86_64};
    pub const VENDOR: Vendor = Vendor::Default;
    pub const SP: Register = X86_64::RSP;
    pub const FP: Register = X86_64::RBP;
    pub const RA: Register = X86_64::RA;
    pub const ADDRESS_MASK: u64 = u64::MAX >> 1;
}

#[cfg(target_arch = "aarch64")]
pub mod arch {
    use gimli::{AArch64, Register, Vendor};
    /// Code that signs its return addresses has an instruction of its own, `negate_ra_state`.
    pub const VENDOR: Vendor = Vendor::AArch64;
    pub const SP: Register = AArch64::SP;
    pub const FP: Register = AArch64::X29;
    pub const RA: Register = AArch64::X30;
    /// Removes the signature of an authenticated pointer.
    pub const ADDRESS_MASK: u64 = u64::MAX >> 16;
}

/// How to find the caller from one instruction.
#[derive(Clone)]
pub struct UnwindRule {
    /// The canonical frame address, which is the stack pointer that the caller had.
    pub cfa: CfaRule<usize>,
    pub fp: Option<RegisterRule<usize>>,
    pub ra: Option<RegisterRule<usize>>,
    /// Whether the "caller" was interrupted by a signal, rather than having made a call.
    pub is_signal: bool,
}

/// The rule for code without tables. Both architectures keep the caller's frame pointer and the
/// return address where the frame pointer points.
pub const BY_FRAME_POINTER: UnwindRule = UnwindRule {
    cfa: CfaRule::RegisterAndOffset { register: arch::FP, offset: 16 },
    fp: Some(RegisterRule::Offset(-16)),
    ra: Some(RegisterRule::Offset(-8)),
    is_signal: false,
};

/// The registers and stack memory of one frame, which a DWARF expression may read.
pub trait FrameState {
    fn register(&self, register: Register) -> Option<u64>;
    fn read(&self, address: u64) -> Option<u64>;
}

/// One file's call-frame information.
pub struct CallFrameInfo {
    frames: EhFrame<DwarfReader>,
    index: Option<ParsedEhFrameHdr<DwarfReader>>,
    bases: BaseAddresses,
    meter: Arc<ReadMeter>,
    cache: HashMap<u64, Option<UnwindRule>>,
}

impl CallFrameInfo {
    pub fn load(elf: &Elf, meter: &Arc<ReadMeter>) -> Result<Self, Error> {
        let address = |name| elf.section(name).map_or(0, |section| section.address);
        let bases = BaseAddresses::default()
            .set_eh_frame(address(".eh_frame"))
            .set_eh_frame_hdr(address(".eh_frame_hdr"));
        let mut frames = EhFrame::from(meter.reader(elf.read(".eh_frame")?));
        frames.set_vendor(arch::VENDOR);
        let index = EhFrameHdr::from(meter.reader(elf.read(".eh_frame_hdr")?));
        meter.refuel();
        let index = index.parse(&bases, 8).ok();
        Ok(Self { frames, index, bases, meter: meter.clone(), cache: HashMap::default() })
    }

    pub fn at(&mut self, address: u64) -> Option<UnwindRule> {
        if let Some(rule) = self.cache.get(&address) {
            return rule.clone();
        }
        if self.cache.len() >= MAX_CACHED_RULES {
            self.cache.clear();
        }
        let rule = self.find(address).ok();
        self.cache.insert(address, rule.clone());
        rule
    }

    fn find(&self, address: u64) -> gimli::Result<UnwindRule> {
        self.meter.refuel();
        let (frames, bases, cie) = (&self.frames, &self.bases, EhFrame::cie_from_offset);
        let entry = match self.index.as_ref().and_then(ParsedEhFrameHdr::table) {
            Some(table) => table.fde_for_address(frames, bases, address, cie)?,
            None => frames.fde_for_address(bases, address, cie)?,
        };
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(frames, bases, &mut context, address)?;
        let (fp, ra) = (row.register(arch::FP), row.register(arch::RA));
        Ok(UnwindRule { cfa: row.cfa().clone(), fp, ra, is_signal: entry.is_signal_trampoline() })
    }

    /// Runs one of the table's DWARF expressions. `cfa` is pushed on its stack first.
    pub fn evaluate(
        &self,
        code: &UnwindExpression<usize>,
        frame: &impl FrameState,
        cfa: Option<u64>,
    ) -> Option<u64> {
        self.meter.refuel();
        let encoding =
            gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 };
        let mut machine = code.get(&self.frames).ok()?.evaluation(encoding);
        machine.set_max_iterations(MAX_EXPRESSION_STEPS);
        if let Some(cfa) = cfa {
            machine.set_initial_value(cfa);
        }
        let mut state = machine.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory { address, .. } => {
                    machine.resume_with_memory(Value::Generic(frame.read(address)?))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    machine.resume_with_register(Value::Generic(frame.register(register)?))
                }
                _ => return None,
            };
        }
        machine.value_result()?.to_u64(u64::MAX).ok()
    }
}
