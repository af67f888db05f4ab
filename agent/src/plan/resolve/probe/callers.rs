//! Finds the instructions that a function returns to, for tail calls whose callee is unknown.

use foldhash::{HashMap, HashSet};
use object::elf::{Rela64, Sym64};
use object::read::elf::{Rela, Sym};
use object::{LittleEndian as LE, pod};
use tripline_stream::model::record::until_nul;

use super::code::Code;
use super::instruction::{Flow, Instruction, Target};
use super::operand::Arch;
use crate::host::elf::Elf;

/// Of a file's code, no more is searched: it would delay the start by seconds.
const MAX_SEARCHED: u64 = 32 << 20;

/// The slots in which the dynamic linker stores the addresses of functions with a fitting name.
pub fn slots(elf: &Elf, fits: impl Fn(&[u8]) -> bool) -> Vec<u64> {
    let [symbols, names, lazy, eager] =
        [".dynsym", ".dynstr", ".rela.plt", ".rela.dyn"].map(|it| elf.read(it).unwrap_or_default());
    let symbols: &[Sym64<LE>] = pod::slice_from_all_bytes(&symbols).unwrap_or_default();
    let is_wanted = |it: &&Rela64<LE>| {
        let symbol = symbols.get(it.r_sym(LE, false) as usize);
        symbol
            .and_then(|it| names.get(it.st_name(LE) as usize..))
            .is_some_and(|it| fits(until_nul(it)))
    };
    let tables = [&lazy, &eager].map(|it| pod::slice_from_all_bytes(it).unwrap_or_default());
    tables.into_iter().flatten().filter(is_wanted).map(|it| it.r_offset(LE)).collect()
}

/// The return addresses of the calls of `targets`, and of the functions that tail-call them.
pub fn return_addresses(code: &Code, mut targets: Vec<Target>) -> Vec<u64> {
    let calls = Calls::new(code);
    let (mut seen, mut found) = (HashSet::default(), vec![]);
    while let Some(target) = targets.pop() {
        if seen.insert(target) {
            found.extend(calls.return_addresses.get(&target).into_iter().flatten());
            targets.extend(calls.tail_callers.get(&target).into_iter().flatten());
        }
    }
    found
}

/// Whether a probe at this address shows the return of the call before it.
pub fn follows_a_call(code: &Code, address: u64) -> bool {
    let body = code.extent(address).and_then(|it| code.instructions(&it).ok()).unwrap_or_default();
    Calls::empty(code).landings(&body).any(|(_, it)| it == address)
}

struct Calls<'a> {
    code: &'a Code<'a>,
    /// From an address in the procedure linkage table to its slot.
    stubs: HashMap<u64, u64>,
    setjmp_slots: Vec<u64>,
    return_addresses: HashMap<Target, Vec<u64>>,
    tail_callers: HashMap<Target, Vec<Target>>,
}

impl<'a> Calls<'a> {
    fn empty(code: &'a Code) -> Self {
        Self {
            code,
            stubs: code.all_stubs().into_iter().collect(),
            setjmp_slots: slots(code.elf, is_setjmp),
            return_addresses: HashMap::default(),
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
            for (target, address) in calls.landings(&body).collect::<Vec<_>>() {
                calls.return_addresses.entry(target).or_default().push(address);
            }
            for it in &body {
                let target = match it.flow {
                    Flow::Jump(target @ Target::Slot(_)) => target,
                    _ => match it.destination().filter(|it| !function.contains(it)) {
                        Some(to) => calls.through_stub(Target::Address(to)),
                        None => continue,
                    },
                };
                calls.tail_callers.entry(target).or_default().push(Target::Address(function.start));
            }
        }
        calls
    }

    fn through_stub(&self, target: Target) -> Target {
        let Target::Address(address) = target else { return target };
        self.stubs.get(&address).map_or(target, |&slot| Target::Slot(slot))
    }

    /// Each call's target, and the instruction after it if that can be probed.
    fn landings(&self, body: &[Instruction]) -> impl Iterator<Item = (Target, u64)> {
        let calls = body.windows(2).filter_map(|pair| match pair[0].flow {
            Flow::Call(target) => Some((self.through_stub(target), pair[1])),
            _ => None,
        });
        // On x86 the stack after a `longjmp` looks as it does after a return, so a jump to a
        // return address would be taken for one.
        let calls_setjmp = Arch::HOST == Arch::X86_64
            && calls.clone().any(|(target, _)| match target {
                Target::Slot(slot) => self.setjmp_slots.contains(&slot),
                Target::Address(address) => self.code.name(address).is_some_and(is_setjmp),
                _ => false,
            });
        let jumps = body.iter().filter(|_| calls_setjmp);
        let labels: HashSet<_> = jumps.filter_map(Instruction::destination).collect();
        let fit =
            calls.filter(move |(_, next)| next.can_be_probed && !labels.contains(&next.address));
        fit.map(|(target, next)| (target, next.address))
    }
}

fn is_setjmp(name: &[u8]) -> bool {
    name.ends_with(b"setjmp")
}
