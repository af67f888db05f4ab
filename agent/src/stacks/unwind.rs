//! Unwinds a copy of a user stack by the modules' call-frame information.

use gimli::{CfaRule, Register, RegisterRule};
use tripline_common::record::MAX_FRAMES;
use zerocopy::FromBytes;

use super::EXACT;
use super::address_space::AddressSpace;
use super::cfi::{BY_FRAME_POINTER, CallFrameInfo, FrameState, UnwindRule, arch};
use super::module::Modules;

/// A thread's registers in one frame, and the copy of its stack.
pub struct Unwinder<'a> {
    pc: u64,
    sp: u64,
    fp: u64,
    ra: u64,
    stack: &'a [u8],
    stack_start: u64,
}

fn rule_at<'a>(
    pc: u64,
    space: &AddressSpace,
    modules: &'a mut Modules,
) -> Option<(UnwindRule, &'a CallFrameInfo)> {
    let region = space.region_at(pc)?;
    let module = modules.of(region)?;
    let address = module.address_of(region.mapping.offset_of(pc))?;
    let cfi = module.cfi.as_mut()?;
    Some((cfi.at(address)?, cfi))
}

fn word(bytes: &[u8], at: usize) -> Option<u64> {
    bytes.get(at..)?.first_chunk().copied().map(u64::from_ne_bytes)
}

impl<'a> Unwinder<'a> {
    pub fn new(registers: &[u8], stack: &'a [u8]) -> Option<Self> {
        let [pc, sp, fp, ra] = <[u64; 4]>::read_from_bytes(registers).ok()?;
        Some(Self { pc, sp, fp, ra, stack, stack_start: sp })
    }

    /// Appends the stack's addresses to `out`, and tells whether it reached the outermost frame.
    pub fn unwind(
        mut self,
        space: &AddressSpace,
        modules: &mut Modules,
        out: &mut Vec<u8>,
    ) -> bool {
        let mut exact = true;
        out.extend_from_slice(&self.pc.to_ne_bytes());
        for _ in 1..MAX_FRAMES {
            let pc = self.pc.wrapping_sub(u64::from(!exact));
            let (rule, cfi) = rule_at(pc, space, modules).unzip();
            let rule = rule.unwrap_or(BY_FRAME_POINTER);
            if rule.ra == Some(RegisterRule::Undefined) || cfi.is_none() && self.fp == 0 {
                return true;
            }
            if self.step(&rule, cfi).is_none() || self.pc == 0 {
                return self.pc == 0;
            }
            exact = rule.is_signal;
            out.extend_from_slice(&(self.pc | if exact { EXACT } else { 0 }).to_ne_bytes());
        }
        false
    }

    /// Appends addresses that were found by frame pointers, with the caller that they skip when
    /// the innermost function has not set one up.
    pub fn add_skipped_caller(
        mut self,
        found: &[u8],
        space: &AddressSpace,
        modules: &mut Modules,
        out: &mut Vec<u8>,
    ) {
        let (first, rest) = found.split_at(found.len().min(8));
        out.extend_from_slice(first);
        if word(first, 0) == Some(self.pc)
            && let Some((rule, cfi)) = rule_at(self.pc, space, modules)
            && matches!(rule.cfa, CfaRule::RegisterAndOffset { register: arch::SP, .. })
            && self.step(&rule, Some(cfi)).is_some()
            && word(rest, 0) != Some(self.pc)
        {
            out.extend_from_slice(&self.pc.to_ne_bytes());
        }
        out.extend_from_slice(rest);
    }

    /// Moves to the caller's frame.
    fn step(&mut self, rule: &UnwindRule, cfi: Option<&CallFrameInfo>) -> Option<()> {
        let cfa = match &rule.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.register(*register)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(expression) => cfi?.evaluate(expression, self, None)?,
        };
        let recover = |rule: &Option<RegisterRule<usize>>, current| match rule {
            None | Some(RegisterRule::SameValue) => Some(current),
            Some(RegisterRule::Offset(offset)) => self.read(cfa.wrapping_add_signed(*offset)),
            Some(RegisterRule::Expression(expression)) => {
                self.read(cfi?.evaluate(expression, self, Some(cfa))?)
            }
            Some(_) => None,
        };
        // In an epilogue the rule still names the slot that the frame pointer was popped from.
        let fp = recover(&rule.fp, self.fp).unwrap_or(self.fp);
        let ra = recover(&rule.ra, self.ra)? & arch::ADDRESS_MASK;
        // A step that goes down the stack, or nowhere, would never end.
        if cfa < self.sp || (cfa, ra) == (self.sp, self.pc) {
            return None;
        }
        (self.pc, self.sp, self.fp, self.ra) = (ra, cfa, fp, ra);
        Some(())
    }
}

impl FrameState for Unwinder<'_> {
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
}
