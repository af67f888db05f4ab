//! Finds the instructions that a function returns to, for tail calls whose callee is unknown.

use foldhash::{HashMap, HashSet};
use object::elf::{Rela64, Sym64};
use object::read::elf::{Rela, Sym};
use object::{LittleEndian as LE, pod};
use tripline_stream::model::record::until_nul;

use super::code::Code;
use super::instruction::{BranchTarget, Flow, Instruction};
use crate::host::elf::Elf;
use crate::plan::resolve::abi::Arch;

/// No more of a file's code is searched, since that would delay the start by seconds.
const MAX_SEARCHED: u64 = 32 << 20;

/// The slots in which the dynamic linker stores the addresses of functions with a fitting name.
pub fn slots(elf: &Elf, fits: impl Fn(&[u8]) -> bool) -> Vec<u64> {
    let [symbols, names, lazy, eager] =
        [".dynsym", ".dynstr", ".rela.plt", ".rela.dyn"].map(|it| elf.read(it).unwrap_or_default());
    let symbols: &[Sym64<LE>] = pod::slice_from_all_bytes(&symbols).unwrap_or_default();
    let is_wanted = |relocation: &&Rela64<LE>| {
        let symbol = symbols.get(relocation.r_sym(LE, false) as usize);
        symbol
            .and_then(|it| names.get(it.st_name(LE) as usize..))
            .is_some_and(|it| fits(until_nul(it)))
    };
    let tables = [&lazy, &eager].map(|it| pod::slice_from_all_bytes(it).unwrap_or_default());
    tables.into_iter().flatten().filter(is_wanted).map(|it| it.r_offset(LE)).collect()
}

/// The addresses of a call and of the instruction after it.
pub type CallSite = [u64; 2];

/// The calls of `targets`, and of the functions that tail-call them.
pub fn call_sites(code: &Code, mut targets: Vec<BranchTarget>) -> Vec<CallSite> {
    let calls = Calls::new(code);
    let (mut seen, mut found) = (HashSet::default(), vec![]);
    while let Some(target) = targets.pop() {
        if seen.insert(target) {
            found.extend(calls.sites.get(&target).into_iter().flatten());
            targets.extend(calls.tail_callers.get(&target).into_iter().flatten());
        }
    }
    found
}

/// The call before this address, if a probe at the address shows its return.
pub fn call_before(code: &Code, address: u64) -> Option<CallSite> {
    let body = code.instructions(&code.extent(address)?).ok()?;
    let calls = Calls::empty(code);
    calls.sites_in(&body).map(|(_, site)| site).find(|&[_, after]| after == address)
}

struct Calls<'a> {
    code: &'a Code<'a>,
    /// Maps an address in the procedure linkage table to the slot that its stub jumps through.
    stubs: HashMap<u64, u64>,
    setjmp_slots: Vec<u64>,
    sites: HashMap<BranchTarget, Vec<CallSite>>,
    tail_callers: HashMap<BranchTarget, Vec<BranchTarget>>,
}

impl<'a> Calls<'a> {
    fn empty(code: &'a Code) -> Self {
        Self {
            code,
            stubs: code.all_stubs().into_iter().collect(),
            setjmp_slots: slots(code.elf, is_setjmp),
            sites: HashMap::default(),
            tail_callers: HashMap::default(),
        }
    }

    fn new(code: &'a Code) -> Self {
        let (mut calls, mut searched) = (Self::empty(code), 0u64);
        for function in code.extents() {
            searched = searched.saturating_add(function.end - function.start);
            if searched > MAX_SEARCHED {
                break;
            }
            let body = code.instructions(&function).unwrap_or_default();
            for (target, site) in calls.sites_in(&body).collect::<Vec<_>>() {
                calls.sites.entry(target).or_default().push(site);
            }
            for instruction in &body {
                let target = match instruction.flow {
                    Flow::Jump(target @ BranchTarget::Slot(_)) => target,
                    _ => match instruction.destination().filter(|to| !function.contains(to)) {
                        Some(to) => calls.through_stub(BranchTarget::Address(to)),
                        None => continue,
                    },
                };
                calls
                    .tail_callers
                    .entry(target)
                    .or_default()
                    .push(BranchTarget::Address(function.start));
            }
        }
        calls
    }

    fn through_stub(&self, target: BranchTarget) -> BranchTarget {
        let BranchTarget::Address(address) = target else { return target };
        self.stubs.get(&address).map_or(target, |&slot| BranchTarget::Slot(slot))
    }

    /// Each call that can be probed along with the instruction after it, and its target.
    fn sites_in(&self, body: &[Instruction]) -> impl Iterator<Item = (BranchTarget, CallSite)> {
        let calls = body.windows(2).filter_map(|pair| match pair[0].flow {
            Flow::Call(target) => Some((self.through_stub(target), pair)),
            _ => None,
        });
        // On x86 the stack after a `longjmp` looks as it does after a return, so a jump to a
        // return address would be taken for one.
        let calls_setjmp = Arch::HOST == Arch::X86_64
            && calls.clone().any(|(target, _)| match target {
                BranchTarget::Slot(slot) => self.setjmp_slots.contains(&slot),
                BranchTarget::Address(address) => self.code.name(address).is_some_and(is_setjmp),
                _ => false,
            });
        let jumps = body.iter().filter(|_| calls_setjmp);
        // Data can follow a call that never returns.
        let data = body.iter().filter_map(|instruction| instruction.reference);
        let unfit: HashSet<_> = jumps.filter_map(Instruction::destination).chain(data).collect();
        let fit = calls.filter(move |(_, pair)| {
            pair.iter().all(|it| it.can_be_probed) && !unfit.contains(&pair[1].address)
        });
        fit.map(|(target, pair)| (target, [pair[0].address, pair[1].address]))
    }
}

fn is_setjmp(name: &[u8]) -> bool {
    name.ends_with(b"setjmp")
}
