//! Where a probe's arguments are when it fires.

use crate::spec::event::parse_number;

/// `base + index * scale + constant`, or what memory holds at that address. A register is given
/// as its position among the words of `pt_regs`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Operand {
    pub base: Option<u8>,
    pub index: Option<(u8, u8)>,
    pub constant: i64,
    pub is_in_memory: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "x86_64") { Self::X86_64 } else { Self::Aarch64 };

    /// The registers of a function's first integer arguments.
    pub fn arguments(self, is_go: bool) -> impl Iterator<Item = Operand> {
        let registers: &[u8] = match self {
            Self::X86_64 if is_go => &[10, 5, 11, 14, 13, 9, 8, 7, 6],
            Self::X86_64 => &[14, 13, 12, 11, 9, 8],
            Self::Aarch64 => &[0, 1, 2, 3, 4, 5, 6, 7],
        };
        registers.iter().map(|&it| Operand::register(it))
    }

    /// The position among those of the register that DWARF gives this number.
    pub fn argument_in(self, dwarf_register: u16) -> Option<u8> {
        let position = match self {
            Self::X86_64 => [5, 4, 1, 2, 8, 9].iter().position(|&it| it == dwarf_register)?,
            Self::Aarch64 => Some(dwarf_register.into()).filter(|&it| it < 8)?,
        };
        Some(position as u8)
    }

    /// How much of the stack a call takes.
    pub fn return_address_len(self) -> u8 {
        if self == Self::X86_64 { 8 } else { 0 }
    }

    /// The word at this distance from a function's first argument on the stack.
    pub fn on_stack(self, offset: u64) -> Operand {
        let constant = (offset as i64).wrapping_add(self.return_address_len().into());
        let stack_pointer = if self == Self::X86_64 { 19 } else { 31 };
        Operand { constant, is_in_memory: true, ..Operand::register(stack_pointer) }
    }

    /// The position in `pt_regs` of the register in which Go keeps the current goroutine.
    pub fn goroutine(self) -> u8 {
        if self == Self::X86_64 { 1 } else { 28 }
    }

    pub fn result(self) -> Operand {
        Operand::register(match self {
            Self::X86_64 => 10,
            Self::Aarch64 => 0,
        })
    }

    /// Reads an operand as the assembler spelled it in a USDT note. `symbol` gives a symbol's
    /// distance from the probe.
    pub fn parse(self, text: &str, symbol: impl Fn(&str) -> Option<i64>) -> Option<Operand> {
        match self {
            Self::X86_64 => x86(text, symbol),
            Self::Aarch64 => arm(text),
        }
    }
}

impl Operand {
    fn register(position: u8) -> Self {
        Self { base: Some(position), ..Self::default() }
    }

    fn constant(text: &str) -> Option<Self> {
        Some(Self { constant: number(text)?, ..Self::default() })
    }
}

fn number(text: &str) -> Option<i64> {
    match text.strip_prefix('-') {
        Some(digits) => Some((parse_number(digits)? as i64).wrapping_neg()),
        None => Some(parse_number(text)? as i64),
    }
}

/// `$5`, `%edi`, `-8(%rbp)`, `(%rax,%rdx,4)` or `8+table(%rip)`.
fn x86(text: &str, symbol: impl Fn(&str) -> Option<i64>) -> Option<Operand> {
    if let Some(constant) = text.strip_prefix('$') {
        return Operand::constant(constant);
    }
    let Some((displacement, registers)) = text.strip_suffix(')').and_then(|it| it.split_once('('))
    else {
        return x86_register(text).map(Operand::register);
    };
    let term = |it: &str| number(it).or_else(|| symbol(it).filter(|_| registers == "%rip"));
    let mut terms = displacement.split('+').filter(|it| !it.is_empty());
    let constant = terms.try_fold(0i64, |sum, it| sum.checked_add(term(it)?))?;
    let mut registers = registers.split(',');
    let base = match registers.next()? {
        "" => None,
        name => Some(x86_register(name)?),
    };
    let index = match registers.next() {
        None => None,
        Some(name) => Some((x86_register(name)?, registers.next().unwrap_or("1").parse().ok()?)),
    };
    Some(Operand { base, index, constant, is_in_memory: true })
}

/// Any width of a register, except the second bytes such as `%ah`.
fn x86_register(name: &str) -> Option<u8> {
    const IN_PT_REGS: [&str; 20] = [
        "15", "14", "13", "12", "bp", "bx", "11", "10", "9", "8", "ax", "cx", "dx", "si", "di",
        "-", "ip", "-", "-", "sp",
    ];
    let name = name.strip_prefix('%')?;
    let name = name.strip_prefix(['r', 'e']).unwrap_or(name);
    let name = match name.strip_suffix('l') {
        Some(letter) if letter.len() == 1 => format!("{letter}x"),
        Some(low) => low.into(),
        None => name.trim_end_matches(['d', 'w', 'b']).into(),
    };
    IN_PT_REGS.iter().position(|&it| it == name && it != "-").map(|it| it as u8)
}

/// `5`, `x1`, `[sp, 12]` or `[x0, x1, lsl 2]`.
fn arm(text: &str) -> Option<Operand> {
    let register = |name: &str| match name {
        "sp" => Some(31),
        _ => name.strip_prefix(['x', 'w'])?.parse().ok().filter(|&it: &u8| it <= 30),
    };
    let Some(inside) = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')) else {
        return register(text).map(Operand::register).or_else(|| Operand::constant(text));
    };
    let parts: Vec<_> = inside.split(',').map(|it| it.trim().trim_start_matches('#')).collect();
    let base = Operand { is_in_memory: true, ..Operand::register(register(parts[0])?) };
    let indexed = |name: &str, shift: u32| {
        let index = register(name).filter(|_| name.starts_with('x'))?;
        Some(Operand { index: Some((index, 1u8.checked_shl(shift)?)), ..base })
    };
    match parts[1..] {
        [] => Some(base),
        [it] => indexed(it, 0).or_else(|| Some(Operand { constant: number(it)?, ..base })),
        [it, shift] => {
            indexed(it, shift.strip_prefix("lsl ")?.trim_start_matches('#').parse().ok()?)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn memory(base: u8, index: Option<(u8, u8)>, constant: i64) -> Option<Operand> {
        Some(Operand { base: Some(base), index, constant, is_in_memory: true })
    }

    #[test]
    fn reads_x86_operands() {
        let parse = |text| Arch::X86_64.parse(text, |name| (name == "table").then_some(100));
        for (name, position) in [("%edi", 14), ("%r8d", 9), ("%al", 10), ("%sil", 13), ("%dx", 12)]
        {
            assert_eq!(parse(name), Some(Operand::register(position)), "{name}");
        }
        assert_eq!(parse("$-5").unwrap().constant, -5);
        assert_eq!(parse("-8(%rbp)"), memory(4, None, -8));
        assert_eq!(parse("(%rax,%rdx,4)"), memory(10, Some((12, 4)), 0));
        assert_eq!(parse("8+table(%rip)"), memory(16, None, 108));
        assert_eq!([parse("%xmm0"), parse("%ah"), parse("other(%rip)")], [None; 3]);
    }

    #[test]
    fn reads_arm_operands() {
        let parse = |text| Arch::Aarch64.parse(text, |_| None);
        assert_eq!(parse("x19"), Some(Operand::register(19)));
        assert_eq!(parse("-3").unwrap().constant, -3);
        assert_eq!(parse("[sp, 12]"), memory(31, None, 12));
        assert_eq!(parse("[x0, x1, lsl 2]"), memory(0, Some((1, 4)), 0));
        assert_eq!([parse("v0"), parse("x31")], [None; 2]);
    }

    proptest! {
        #[test]
        fn any_operand_names_only_real_registers(text in r"[-$%\[(]{0,2}[a-z0-9%,+# ]{0,12}[)\]]?") {
            for (arch, words) in [(Arch::X86_64, 21), (Arch::Aarch64, 32)] {
                let operand = arch.parse(&text, |_| Some(i64::MAX)).unwrap_or_default();
                prop_assert!(operand.base.max(operand.index.map(|it| it.0)) < Some(words));
            }
        }
    }
}
