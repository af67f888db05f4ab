//! Follows control flow through a function, to tell its instructions from data among them.
//!
//! Hand-written code can keep constants inside its symbol's size, and a breakpoint there would
//! change them. So an instruction counts only if a path leads to it: by falling through, by a
//! jump, by a jump table, or as the landing pad of an exception.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::Error;
use super::code::Code;
use super::instruction::{BranchTarget, Flow, Instruction};
use crate::plan::resolve::abi::Arch;

/// The most entries that are read from one function's jump tables.
const MAX_CASES: usize = 1 << 17;
/// The most bytes that are decoded anew when a path leaves the instructions decoded so far.
const MAX_REDECODED: u64 = 64;

/// A function's code, with its cold part if that has a name.
pub struct Body {
    parts: Vec<Range<u64>>,
    /// Every known instruction, and data that decodes like one, by address.
    decoded: BTreeMap<u64, Instruction>,
    /// The addresses that those read or compute, which may be of data.
    referenced: BTreeSet<u64>,
    reached: BTreeSet<u64>,
    /// Entries that have yet to be followed.
    pending: Vec<u64>,
    pub has_computed_jump: bool,
    /// Where its jump tables seem to lead outside it, as into a cold part that has no name.
    pub foreign_cases: Vec<u64>,
}

/// What one entry into a function leads to, less what earlier ones did.
#[derive(Default)]
pub struct Reached {
    pub instructions: Vec<Instruction>,
    /// The end of a part, if control runs past it into whatever follows.
    pub overrun: Option<u64>,
    /// A place that control reaches, and that holds no known instruction.
    pub undecodable: Option<u64>,
}

impl Body {
    pub fn new(code: &Code, extent: Range<u64>, is_go: bool) -> Result<Self, Error> {
        let cold_part = code.cold_part(extent.start);
        let parts = Vec::from_iter([extent].into_iter().chain(cold_part));
        let (mut decoded, mut pending) = (BTreeMap::new(), vec![]);
        for part in &parts {
            decoded.extend(
                code.instructions(part)?
                    .into_iter()
                    .map(|instruction| (instruction.address, instruction)),
            );
            pending.extend(code.landing_pads(part.start));
        }
        let referenced = decoded.values().filter_map(|it| it.reference).collect();
        let (reached, has_computed_jump, foreign_cases) = Default::default();
        let mut body =
            Self { parts, decoded, referenced, reached, pending, has_computed_jump, foreign_cases };
        // After a recovered panic, Go resumes at code that only its runtime's tables lead to.
        if is_go {
            body.pending.extend(body.before_data());
        }
        Ok(body)
    }

    pub fn start(&self) -> u64 {
        self.parts[0].start
    }

    pub fn contains(&self, address: u64) -> bool {
        self.parts.iter().any(|part| part.contains(&address))
    }

    pub fn is_unreached_instruction(&self, address: u64) -> bool {
        self.decoded.contains_key(&address) && !self.reached.contains(&address)
    }

    pub fn enter(&mut self, code: &Code, entry: u64) -> Reached {
        let mut found = Reached::default();
        self.pending.push(entry);
        while let Some(address) = self.pending.pop() {
            if self.contains(address) {
                self.follow(code, address, &mut found);
            }
        }
        found
    }

    /// Goes straight on from an address, and leaves the jumps' destinations pending.
    fn follow(&mut self, code: &Code, mut address: u64, found: &mut Reached) {
        // A callee may never return, and then data or the next function can follow its call.
        let mut follows_call = false;
        loop {
            if !self.contains(address) {
                found.overrun = found.overrun.or((!follows_call).then_some(address));
                return;
            } else if follows_call && self.referenced.contains(&address) {
                return;
            }
            let Some(instruction) = self.decode(code, address) else {
                found.undecodable = found.undecodable.or((!follows_call).then_some(address));
                return;
            };
            if !self.reached.insert(address) {
                return;
            }
            found.instructions.push(instruction);
            self.pending.extend(instruction.destination());
            address = instruction.end();
            match instruction.flow {
                Flow::Return
                | Flow::Trap
                | Flow::Jump(BranchTarget::Address(_) | BranchTarget::Slot(_)) => {
                    return;
                }
                Flow::Jump(target) => return self.add_cases(code, &instruction, target),
                // A call of a label may only push the address of the data after it.
                Flow::Call(BranchTarget::Address(label))
                    if self.contains(label) && label != self.start() && label != address =>
                {
                    return;
                }
                Flow::Call(_) => follows_call = true,
                Flow::Next | Flow::Branch(_) => follows_call = false,
                Flow::Nop => {}
            }
        }
    }

    /// Data can put a linear decoding out of step with the instructions after it.
    fn decode(&mut self, code: &Code, address: u64) -> Option<Instruction> {
        if !self.decoded.contains_key(&address) {
            let part = self.parts.iter().find(|part| part.contains(&address))?;
            let end = part.end.min(address.saturating_add(MAX_REDECODED));
            for instruction in code.instructions(&(address..end)).ok()? {
                self.referenced.extend(instruction.reference);
                self.decoded.entry(instruction.address).or_insert(instruction);
            }
        }
        self.decoded.get(&address).copied()
    }

    /// Leaves pending every place that the function's computed jumps can lead to.
    fn add_cases(&mut self, code: &Code, jump: &Instruction, target: BranchTarget) {
        let is_arm = Arch::HOST == Arch::Aarch64;
        let is_tail_call = is_arm && target != BranchTarget::Case && !code.has_frame(jump.address);
        if is_tail_call || std::mem::replace(&mut self.has_computed_jump, true) {
            return;
        }
        // Nothing marks the end of arm64's tables of bytes, but its instructions have one length.
        let cases = if is_arm { self.before_data() } else { self.table_entries(code) };
        self.foreign_cases = cases.iter().copied().filter(|&case| !self.contains(case)).collect();
        self.pending.extend(cases);
    }

    /// The instructions that come before the first address in the function that it refers to.
    fn before_data(&self) -> Vec<u64> {
        let Range { start, end } = self.parts[0];
        let data = self.referenced.iter().copied().find(|&address| address > start);
        let code = self.decoded.range(..data.map_or(end, |data| data.min(end)));
        let cold = self.parts[1..].iter().flat_map(|part| self.decoded.range(part.clone()));
        code.chain(cold).filter(|(_, it)| it.flow != Flow::Nop).map(|(&at, _)| at).collect()
    }

    /// Takes each address that the function refers to for a table, of addresses or of distances
    /// from the table, and reads on while the entries lead into the function.
    fn table_entries(&self, code: &Code) -> Vec<u64> {
        let may_be_case = |&case: &u64| {
            // An impossible case leads to the function's end, and a rare one to its cold part.
            let is_unnamed = || code.name(case).is_none() && code.extent(case).is_some();
            self.parts.iter().any(|part| (part.start..=part.end).contains(&case))
                || code.is_cold(case)
                || is_unnamed()
        };
        // Constants inside the function are no table, unless a jump by one comes just after their use.
        let is_table = |&&table: &&u64| {
            let mut users = self.decoded.values().filter(|it| it.reference == Some(table));
            !self.contains(table) || users.any(|user| self.leads_to_table_jump(user))
        };
        let entries = self.referenced.iter().filter(is_table).flat_map(|&table| {
            let next = self.referenced.range(table.saturating_add(1)..).next();
            let places = table..next.copied().unwrap_or(u64::MAX);
            let addresses = places.clone().step_by(8).map_while(|at| code.word(at));
            let distances = places.step_by(4).map_while(|at| code.word(at));
            let relative = distances.map(move |it| table.wrapping_add_signed((it as i32).into()));
            let cases = addresses.take_while(may_be_case).chain(relative.take_while(may_be_case));
            cases.map(move |case| (table, case))
        });
        // Reading past a table's end gives addresses inside instructions.
        let is_instruction = |&(table, case): &(u64, u64)| {
            let is_judged_here = self.contains(case) && !self.contains(table);
            case != table && (!is_judged_here || self.decoded.contains_key(&case))
        };
        entries.take(MAX_CASES).filter(is_instruction).map(|(_, case)| case).collect()
    }

    fn leads_to_table_jump(&self, user: &Instruction) -> bool {
        let mut flows = self.decoded.range(user.address..).take(4).map(|(_, it)| it.flow);
        flows.any(|flow| matches!(flow, Flow::Jump(BranchTarget::Case | BranchTarget::Table(_))))
    }

    /// The first place that no path reaches, and that would leave the function if it were code.
    pub fn unreached_exit(&self, code: &Code) -> Option<u64> {
        let leaves = |instruction: &Instruction| match instruction.flow {
            Flow::Return | Flow::Jump(BranchTarget::Slot(_) | BranchTarget::Computed) => true,
            _ => instruction.destination().is_some_and(|to| !self.contains(to)),
        };
        self.parts.iter().find_map(|part| {
            let reached = self.reached.range(part.clone()).map(|address| &self.decoded[address]);
            let starts = [part.start].into_iter().chain(reached.clone().map(Instruction::end));
            let ends = reached.map(|instruction| instruction.address).chain([part.end]);
            let gaps = starts.zip(ends).filter(|(start, end)| start < end);
            let mut unreached =
                gaps.flat_map(|(start, end)| code.instructions(&(start..end)).unwrap_or_default());
            unreached.find(leaves).map(|exit| exit.address)
        })
    }
}
