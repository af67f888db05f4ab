//! Walks a copied stack by the call-frame information in `.eh_frame`.
//!
//! gimli interprets the tables. They can hold programs, which run here with a limit on their steps.

use std::sync::Arc;

use foldhash::HashMap;
use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EvaluationResult, ParsedEhFrameHdr, Register,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value,
};
use tripline_common::record::MAX_FRAMES;
use zerocopy::FromBytes;

use super::EXACT;
use super::layout::Layout;
use super::module::Modules;
use crate::host::elf::dwarf::{Meter, Reader};
use crate::host::elf::{Elf, Error};

const MAX_EXPRESSION_STEPS: u32 = 64;
const MAX_CACHED_RULES: usize = 1 << 14;

#[cfg(target_arch = "x86_64")]
mod arch {
    use gimli::{Register, Vendor, X86_64};
    pub const VENDOR: Vendor = Vendor::Default;
    pub const SP: Register = X86_64::RSP;
    pub const FP: Register = X86_64::RBP;
    pub const RA: Register = X86_64::RA;
    pub const ADDRESS_MASK: u64 = u64::MAX >> 1;
}

#[cfg(target_arch = "aarch64")]
mod arch {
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
struct Rule {
    cfa: CfaRule<usize>,
    fp: Option<RegisterRule<usize>>,
    ra: Option<RegisterRule<usize>>,
    /// The "caller" was interrupted by a signal, rather than having made a call.
    is_signal: bool,
}

/// For code without tables: both architectures keep the caller's frame pointer and the return
/// address where the frame pointer points.
const BY_FRAME_POINTER: Rule = Rule {
    cfa: CfaRule::RegisterAndOffset { register: arch::FP, offset: 16 },
    fp: Some(RegisterRule::Offset(-16)),
    ra: Some(RegisterRule::Offset(-8)),
    is_signal: false,
};

/// One file's call-frame information.
pub struct Rules {
    frames: EhFrame<Reader>,
    index: Option<ParsedEhFrameHdr<Reader>>,
    bases: BaseAddresses,
    meter: Arc<Meter>,
    cache: HashMap<u64, Option<Rule>>,
}

impl Rules {
    pub fn load(elf: &Elf, meter: &Arc<Meter>) -> Result<Self, Error> {
        let address = |name| elf.section(name).map_or(0, |it| it.address);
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

    fn at(&mut self, address: u64) -> Option<Rule> {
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

    fn find(&self, address: u64) -> gimli::Result<Rule> {
        self.meter.refuel();
        let (frames, bases, cie) = (&self.frames, &self.bases, EhFrame::cie_from_offset);
        let entry = match self.index.as_ref().and_then(ParsedEhFrameHdr::table) {
            Some(table) => table.fde_for_address(frames, bases, address, cie)?,
            None => frames.fde_for_address(bases, address, cie)?,
        };
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(frames, bases, &mut context, address)?;
        let (fp, ra) = (row.register(arch::FP), row.register(arch::RA));
        Ok(Rule { cfa: row.cfa().clone(), fp, ra, is_signal: entry.is_signal_trampoline() })
    }
}

/// A thread's registers in one frame, and the copy of its stack.
pub struct Walk<'a> {
    pc: u64,
    sp: u64,
    fp: u64,
    ra: u64,
    stack: &'a [u8],
    stack_start: u64,
}

fn rule_at<'a>(pc: u64, layout: &Layout, modules: &'a mut Modules) -> Option<(Rule, &'a Rules)> {
    let region = layout.region_at(pc)?;
    let module = modules.of(region)?;
    let address = module.address_of(region.mapping.offset_of(pc))?;
    let rules = module.rules.as_mut()?;
    Some((rules.at(address)?, rules))
}

fn word(bytes: &[u8], at: usize) -> Option<u64> {
    bytes.get(at..)?.first_chunk().copied().map(u64::from_ne_bytes)
}

impl<'a> Walk<'a> {
    pub fn new(registers: &[u8], stack: &'a [u8]) -> Option<Self> {
        let [pc, sp, fp, ra] = <[u64; 4]>::read_from_bytes(registers).ok()?;
        Some(Self { pc, sp, fp, ra, stack, stack_start: sp })
    }

    /// Appends the stack's addresses to `out`, and tells whether it reached the outermost frame.
    pub fn unwind(mut self, layout: &Layout, modules: &mut Modules, out: &mut Vec<u8>) -> bool {
        let mut exact = true;
        out.extend_from_slice(&self.pc.to_ne_bytes());
        for _ in 1..MAX_FRAMES {
            let pc = self.pc.wrapping_sub(u64::from(!exact));
            let (rule, rules) = rule_at(pc, layout, modules).unzip();
            let rule = rule.unwrap_or(BY_FRAME_POINTER);
            if rule.ra == Some(RegisterRule::Undefined) || rules.is_none() && self.fp == 0 {
                return true;
            }
            if self.step(&rule, rules).is_none() || self.pc == 0 {
                return self.pc == 0;
            }
            exact = rule.is_signal;
            out.extend_from_slice(&(self.pc | if exact { EXACT } else { 0 }).to_ne_bytes());
        }
        false
    }

    /// Appends addresses that were found by frame pointers, with the caller that they skip when
    /// the innermost function has not set one up.
    pub fn mend(mut self, found: &[u8], layout: &Layout, modules: &mut Modules, out: &mut Vec<u8>) {
        let (first, rest) = found.split_at(found.len().min(8));
        out.extend_from_slice(first);
        if word(first, 0) == Some(self.pc)
            && let Some((rule, rules)) = rule_at(self.pc, layout, modules)
            && matches!(rule.cfa, CfaRule::RegisterAndOffset { register: arch::SP, .. })
            && self.step(&rule, Some(rules)).is_some()
            && word(rest, 0) != Some(self.pc)
        {
            out.extend_from_slice(&self.pc.to_ne_bytes());
        }
        out.extend_from_slice(rest);
    }

    fn step(&mut self, rule: &Rule, rules: Option<&Rules>) -> Option<()> {
        let cfa = match &rule.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.register(*register)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(expression) => self.evaluate(expression, rules?, None)?,
        };
        let recover = |rule: &Option<RegisterRule<usize>>, current| match rule {
            None | Some(RegisterRule::SameValue) => Some(current),
            Some(RegisterRule::Offset(offset)) => self.read(cfa.wrapping_add_signed(*offset)),
            Some(RegisterRule::Expression(it)) => {
                self.read(self.evaluate(it, rules?, Some(cfa))?)
            }
            Some(_) => None,
        };
        // In an epilogue the rule still names the slot that the frame pointer was popped from.
        let fp = recover(&rule.fp, self.fp).unwrap_or(self.fp);
        let ra = recover(&rule.ra, self.ra)? & arch::ADDRESS_MASK;
        if cfa < self.sp || (cfa, ra) == (self.sp, self.pc) {
            return None;
        }
        (self.pc, self.sp, self.fp, self.ra) = (ra, cfa, fp, ra);
        Some(())
    }

    fn register(&self, register: Register) -> Option<u64> {
        match register {
            arch::SP => Some(self.sp),
            arch::FP => Some(self.fp),
            arch::RA => Some(self.ra),
            _ => None,
        }
    }

    fn read(&self, address: u64) -> Option<u64> {
        word(self.stack, address.checked_sub(self.stack_start)? as usize)
    }

    fn evaluate(
        &self,
        code: &UnwindExpression<usize>,
        rules: &Rules,
        cfa: Option<u64>,
    ) -> Option<u64> {
        rules.meter.refuel();
        let encoding =
            gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 1 };
        let mut machine = code.get(&rules.frames).ok()?.evaluation(encoding);
        machine.set_max_iterations(MAX_EXPRESSION_STEPS);
        if let Some(cfa) = cfa {
            machine.set_initial_value(cfa);
        }
        let mut state = machine.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory { address, .. } => {
                    machine.resume_with_memory(Value::Generic(self.read(address)?))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    machine.resume_with_register(Value::Generic(self.register(register)?))
                }
                _ => return None,
            };
        }
        machine.value_result()?.to_u64(u64::MAX).ok()
    }
}
