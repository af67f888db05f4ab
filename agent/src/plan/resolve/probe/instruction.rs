//! Decodes machine code as far as probes need: where instructions start, and where they lead.

use iced_x86::{Decoder, DecoderOptions, EncodingKind, FlowControl, Mnemonic, OpKind, Register};
use tripline_common::arm64;

use crate::plan::resolve::abi::Arch;

/// How many instructions before a computed jump are searched for the one that made its target.
const LOOK_BACK: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Instruction {
    pub address: u64,
    pub len: u8,
    pub flow: Flow,
    /// An address that it reads, writes or computes, other than by jumping there.
    pub reference: Option<u64>,
    /// Whether the kernel both accepts a uprobe on it and then runs it correctly.
    pub can_be_probed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Next,
    Nop,
    Trap,
    Return,
    Call(BranchTarget),
    Jump(BranchTarget),
    /// A conditional jump.
    Branch(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BranchTarget {
    Address(u64),
    /// The target is the address that is stored at this one.
    Slot(u64),
    /// The target is one of the addresses in the table that starts here.
    Table(u64),
    /// The target is a case of a `switch` whose table holds distances.
    Case,
    Computed,
}

impl Instruction {
    pub fn end(&self) -> u64 {
        self.address.wrapping_add(self.len.into())
    }

    /// Where it jumps, if it names the place.
    pub fn destination(&self) -> Option<u64> {
        match self.flow {
            Flow::Jump(BranchTarget::Address(to)) | Flow::Branch(to) => Some(to),
            _ => None,
        }
    }
}

/// Decodes bytes that are at `address`, and stops at the first that are no instruction.
pub fn decode(arch: Arch, bytes: &[u8], address: u64) -> Vec<Instruction> {
    match arch {
        Arch::X86_64 => x86(bytes, address),
        Arch::Aarch64 => arm(bytes, address),
    }
}

fn x86(bytes: &[u8], start: u64) -> Vec<Instruction> {
    let decoder = Decoder::with_ip(64, bytes, start, DecoderOptions::NONE);
    let all: Vec<_> = decoder.into_iter().take_while(|it| !it.is_invalid()).collect();
    let describe = |(index, instruction): (usize, &iced_x86::Instruction)| {
        let target = || x86_target(instruction, &all[index.saturating_sub(LOOK_BACK)..index]);
        let flow = match instruction.flow_control() {
            _ if instruction.mnemonic() == Mnemonic::Nop => Flow::Nop,
            _ if matches!(instruction.mnemonic(), Mnemonic::Hlt | Mnemonic::Int3) => Flow::Trap,
            _ if instruction.mnemonic() == Mnemonic::Syscall => Flow::Next,
            FlowControl::Exception => Flow::Trap,
            FlowControl::Return => Flow::Return,
            FlowControl::Call | FlowControl::IndirectCall => Flow::Call(target()),
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => Flow::Jump(target()),
            FlowControl::ConditionalBranch => Flow::Branch(instruction.near_branch_target()),
            _ => Flow::Next,
        };
        let own = &bytes[instruction.ip().wrapping_sub(start) as usize..][..instruction.len()];
        let can_be_probed = x86_can_be_probed(instruction, own);
        let reference = x86_reference(instruction);
        Instruction {
            address: instruction.ip(),
            len: instruction.len() as u8,
            flow,
            reference,
            can_be_probed,
        }
    };
    all.iter().enumerate().map(describe).collect()
}

/// Code that is not position-independent has addresses as displacements and immediates.
fn x86_reference(instruction: &iced_x86::Instruction) -> Option<u64> {
    /// Linux maps nothing below this address (`vm.mmap_min_addr`).
    const MIN_ABSOLUTE: u64 = 1 << 16;
    if instruction.is_ip_rel_memory_operand() {
        return Some(instruction.ip_rel_memory_address());
    }
    let is_move = instruction.mnemonic() == Mnemonic::Mov;
    let immediate = instruction.try_immediate(1).ok().filter(|_| is_move);
    let displacement = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    let absolute = displacement.then(|| instruction.memory_displacement64()).or(immediate);
    absolute.filter(|&address| address >= MIN_ABSOLUTE)
}

fn x86_target(it: &iced_x86::Instruction, before: &[iced_x86::Instruction]) -> BranchTarget {
    let is_sum = || {
        let writes = |other: &&iced_x86::Instruction| other.op0_register() == it.op0_register();
        before.iter().rfind(writes).is_some_and(|writer| match writer.mnemonic() {
            Mnemonic::Add => writer.op1_kind() == OpKind::Register,
            Mnemonic::Lea => writer.memory_index() != Register::None,
            _ => false,
        })
    };
    match it.op0_kind() {
        OpKind::NearBranch64 => BranchTarget::Address(it.near_branch_target()),
        OpKind::Register if is_sum() => BranchTarget::Case,
        OpKind::Memory if it.is_ip_rel_memory_operand() => {
            BranchTarget::Slot(it.ip_rel_memory_address())
        }
        OpKind::Memory if it.memory_base() == Register::None && it.memory_index_scale() == 8 => {
            BranchTarget::Table(it.memory_displacement64())
        }
        _ => BranchTarget::Computed,
    }
}

/// The kernel's `is_prefix_bad` refuses these prefixes. Its `uprobe_init_insn` and
/// `branch_setup_xol_ops` take a vector instruction's opcode for a one-byte one, so they refuse
/// `vpxor` as `out`, and run `vzeroupper` as `ja`.
fn x86_can_be_probed(it: &iced_x86::Instruction, bytes: &[u8]) -> bool {
    let is_ordinary = |instruction: &iced_x86::Instruction| {
        !instruction.is_invalid()
            && !instruction.is_privileged()
            && instruction.flow_control() != FlowControl::Interrupt
    };
    if it.encoding() == EncodingKind::Legacy {
        let segments = [Register::ES, Register::CS, Register::DS, Register::SS];
        let has_bad_prefix = it.has_lock_prefix() || segments.contains(&it.segment_prefix());
        return !has_bad_prefix && is_ordinary(it);
    }
    let opcode = match bytes {
        [0xc5, _, opcode, ..] | [0xc4, _, _, opcode, ..] | [0x62, _, _, _, opcode, ..] => *opcode,
        _ => return false,
    };
    let mut misread = [0; 15];
    misread[0] = opcode;
    let misread = Decoder::new(64, &misread, DecoderOptions::NONE).decode();
    is_ordinary(&misread)
        && misread.flow_control() == FlowControl::Next
        && misread.mnemonic() != Mnemonic::Nop
        && !matches!(opcode, 0x0f | 0x26 | 0x2e | 0x36 | 0x3e)
}

fn arm(bytes: &[u8], start: u64) -> Vec<Instruction> {
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)).collect();
    let describe = |(index, &word): (usize, &u32)| {
        let address = start.wrapping_add(index as u64 * 4);
        let relative = |first, count| address.wrapping_add_signed(signed(word, first, count) * 4);
        let computed = || arm_target(word, &words[index.saturating_sub(LOOK_BACK)..index], address);
        let is_through_register = word & 0xfe00_0000 == 0xd600_0000;
        let is_exception = word >> 24 == 0xd4;
        let flow = match word >> 26 {
            0b000101 => Flow::Jump(BranchTarget::Address(relative(0, 26))),
            0b100101 => Flow::Call(BranchTarget::Address(relative(0, 26))),
            _ if word >> 24 == 0x54 || word >> 25 & 0x3f == 0x1a => Flow::Branch(relative(5, 19)),
            _ if word >> 25 & 0x3f == 0x1b => Flow::Branch(relative(5, 14)),
            _ if is_through_register => match word >> 21 & 7 {
                0 => Flow::Jump(computed()),
                1 => Flow::Call(computed()),
                _ => Flow::Return,
            },
            _ if word == 0xd503_201f => Flow::Nop,
            _ if word >> 16 == 0 || is_exception && word >> 21 & 7 == 1 => Flow::Trap,
            _ => Flow::Next,
        };
        // The kernel's `arm_probe_decode_insn` can neither step nor simulate these.
        let authenticates = is_through_register && word & 1 << 11 != 0;
        let can_be_probed = !(authenticates || is_exception || arm64::is_exclusive(word));
        let is_literal_load = word & 0x3b00_0000 == 0x1800_0000;
        // An `adr` just before a `br` is the base of a jump table's distances.
        let is_br = |later: &u32| later & 0xffff_fc1f == 0xd61f_0000;
        let is_adr = word & 0x9f00_0000 == 0x1000_0000 && !words[index..].iter().take(5).any(is_br);
        let reference = (is_literal_load || is_adr).then(|| relative(5, 19));
        Instruction { address, len: 4, flow, reference, can_be_probed }
    };
    words.iter().enumerate().map(describe).collect()
}

/// `before` holds the instructions that end at `address`.
fn arm_target(jump: u32, before: &[u32], address: u64) -> BranchTarget {
    let writer =
        |reader: u32, end| before[..end].iter().rposition(|it| it & 31 == reader >> 5 & 31);
    let slot = |at: usize| {
        let load = Some(before[at]).filter(|it| it & 0xffc0_0000 == 0xf940_0000)?;
        let at = writer(load, at).filter(|&it| before[it] & 0x9f00_0000 == 0x9000_0000)?;
        let pages = signed(before[at], 5, 19) << 2 | i64::from(before[at] >> 29 & 3);
        let page = address.wrapping_sub((before.len() - at) as u64 * 4) & !0xfff;
        let offset = u64::from(load >> 10 & 0xfff) * 8;
        Some(BranchTarget::Slot(page.wrapping_add_signed(pages << 12).wrapping_add(offset)))
    };
    match writer(jump, before.len()) {
        // This is an `add` of two registers.
        Some(at) if before[at] >> 24 == 0x8b => BranchTarget::Case,
        at => at.and_then(slot).unwrap_or(BranchTarget::Computed),
    }
}

fn signed(word: u32, first: u32, count: u32) -> i64 {
    ((word << (32 - first - count)) as i32 >> (32 - count)).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn decodes_what_the_x86_assembler_encodes() {
        use BranchTarget::*;
        use Flow::*;
        for (source, bytes, flow, can_be_probed) in [
            ("rep ret", &b"\xf3\xc3"[..], Return, true),
            ("jne .+18", b"\x75\x10", Branch(0x1012), true),
            ("call .", b"\xe8\xfb\xff\xff\xff", Call(Address(0x1000)), true),
            ("jmp *16(%rip)", b"\xff\x25\x10\0\0\0", Jump(Slot(0x1016)), true),
            ("jmp *64(,%rax,8)", b"\xff\x24\xc5\x40\0\0\0", Jump(Table(64)), true),
            ("add %rdx, %rax; notrack jmp *%rax", b"\x48\x01\xd0\x3e\xff\xe0", Jump(Case), false),
            ("mov (%rdi), %rax; jmp *%rax", b"\x48\x8b\x07\xff\xe0", Jump(Computed), true),
            ("lock incl (%rdi)", b"\xf0\xff\x07", Next, false),
            ("vzeroupper", b"\xc5\xf8\x77", Next, false),
            ("vaddsd %xmm0, %xmm0, %xmm0", b"\xc5\xfb\x58\xc0", Next, true),
        ] {
            let last = decode(Arch::X86_64, bytes, 0x1000).pop().unwrap();
            assert_eq!((last.flow, last.can_be_probed), (flow, can_be_probed), "{source}");
        }
    }

    #[test]
    fn decodes_what_the_arm_assembler_encodes() {
        use BranchTarget::*;
        use Flow::*;
        let stub = [0xb000_0010, 0xf940_0611, 0x9100_2210, 0xd61f_0220];
        for (source, words, flow, can_be_probed) in [
            ("ret", &[0xd65f_03c0u32][..], Return, true),
            ("retaa", &[0xd65f_0bff], Return, false),
            ("b .-4", &[0x17ff_ffff], Jump(Address(0xffc)), true),
            ("bl .+8", &[0x9400_0002], Call(Address(0x1008)), true),
            ("b.ne .+8", &[0x5400_0041], Branch(0x1008), true),
            ("cbz x0, .+8", &[0xb400_0040], Branch(0x1008), true),
            ("tbnz w0, 31, .-4", &[0x37ff_ffe0], Branch(0xffc), true),
            ("blr x1", &[0xd63f_0020], Call(Computed), true),
            ("add x0, x1, w0, sxtb 2; br x0", &[0x8b20_8820, 0xd61f_0000], Jump(Case), true),
            ("adrp x16, .+4096; ldr x17, [x16, 8]; add; br x17", &stub, Jump(Slot(0x2008)), true),
            ("brk 0", &[0xd420_0000], Trap, false),
        ] {
            let bytes: Vec<_> = words.iter().flat_map(|it| it.to_le_bytes()).collect();
            let last = decode(Arch::Aarch64, &bytes, 0x1000).pop().unwrap();
            assert_eq!((last.flow, last.can_be_probed), (flow, can_be_probed), "{source}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn instructions_follow_one_another_within_the_bytes(bytes: Vec<u8>, start: u64) {
            for arch in [Arch::X86_64, Arch::Aarch64] {
                let mut next = start;
                for instruction in decode(arch, &bytes, start) {
                    prop_assert_eq!(std::mem::replace(&mut next, instruction.end()), instruction.address);
                }
                prop_assert!(next.wrapping_sub(start) <= bytes.len() as u64);
            }
        }
    }
}
