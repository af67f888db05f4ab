//! Reads a USDT marker's operands, as the assembler spelled them in its note.

use crate::plan::resolve::abi::{Arch, ValueSource};
use crate::spec::event::parse_number;

/// `symbol` gives a symbol's distance from the probe.
pub fn parse(arch: Arch, text: &str, symbol: impl Fn(&str) -> Option<i64>) -> Option<ValueSource> {
    match arch {
        Arch::X86_64 => x86(text, symbol),
        Arch::Aarch64 => arm(text),
    }
}

fn constant_operand(text: &str) -> Option<ValueSource> {
    Some(ValueSource { constant: number(text)?, ..ValueSource::default() })
}

fn number(text: &str) -> Option<i64> {
    match text.strip_prefix('-') {
        Some(digits) => Some((parse_number(digits)? as i64).wrapping_neg()),
        None => Some(parse_number(text)? as i64),
    }
}

/// `$5`, `%edi`, `-8(%rbp)`, `(%rax,%rdx,4)` or `8+table(%rip)`.
fn x86(text: &str, symbol: impl Fn(&str) -> Option<i64>) -> Option<ValueSource> {
    if let Some(constant) = text.strip_prefix('$') {
        return constant_operand(constant);
    }
    let Some((displacement, registers)) = text.strip_suffix(')').and_then(|it| it.split_once('('))
    else {
        return x86_register(text).map(ValueSource::register);
    };
    let term = |term: &str| number(term).or_else(|| symbol(term).filter(|_| registers == "%rip"));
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
    Some(ValueSource { base, index, constant, is_in_memory: true })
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
    IN_PT_REGS.iter().position(|&known| known == name && known != "-").map(|it| it as u8)
}

/// `5`, `x1`, `[sp, 12]` or `[x0, x1, lsl 2]`.
fn arm(text: &str) -> Option<ValueSource> {
    let register = |name: &str| match name {
        "sp" => Some(31),
        _ => name.strip_prefix(['x', 'w'])?.parse().ok().filter(|&number: &u8| number <= 30),
    };
    let Some(inside) = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')) else {
        return register(text).map(ValueSource::register).or_else(|| constant_operand(text));
    };
    let parts: Vec<_> = inside.split(',').map(|it| it.trim().trim_start_matches('#')).collect();
    let base = ValueSource { is_in_memory: true, ..ValueSource::register(register(parts[0])?) };
    let indexed = |name: &str, shift: u32| {
        let index = register(name).filter(|_| name.starts_with('x'))?;
        Some(ValueSource { index: Some((index, 1u8.checked_shl(shift)?)), ..base })
    };
    match parts[1..] {
        [] => Some(base),
        [it] => indexed(it, 0).or_else(|| Some(ValueSource { constant: number(it)?, ..base })),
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

    fn memory(base: u8, index: Option<(u8, u8)>, constant: i64) -> Option<ValueSource> {
        Some(ValueSource { base: Some(base), index, constant, is_in_memory: true })
    }

    #[test]
    fn reads_x86_operands() {
        let parse =
            |text| super::parse(Arch::X86_64, text, |name| (name == "table").then_some(100));
        for (name, position) in [("%edi", 14), ("%r8d", 9), ("%al", 10), ("%sil", 13), ("%dx", 12)]
        {
            assert_eq!(parse(name), Some(ValueSource::register(position)), "{name}");
        }
        assert_eq!(parse("$-5").unwrap().constant, -5);
        assert_eq!(parse("-8(%rbp)"), memory(4, None, -8));
        assert_eq!(parse("(%rax,%rdx,4)"), memory(10, Some((12, 4)), 0));
        assert_eq!(parse("8+table(%rip)"), memory(16, None, 108));
        assert_eq!([parse("%xmm0"), parse("%ah"), parse("other(%rip)")], [None; 3]);
    }

    #[test]
    fn reads_arm_operands() {
        let parse = |text| super::parse(Arch::Aarch64, text, |_| None);
        assert_eq!(parse("x19"), Some(ValueSource::register(19)));
        assert_eq!(parse("-3").unwrap().constant, -3);
        assert_eq!(parse("[sp, 12]"), memory(31, None, 12));
        assert_eq!(parse("[x0, x1, lsl 2]"), memory(0, Some((1, 4)), 0));
        assert_eq!([parse("v0"), parse("x31")], [None; 2]);
    }

    proptest! {
        #[test]
        fn any_operand_names_only_real_registers(text in r"[-$%\[(]{0,2}[a-z0-9%,+# ]{0,12}[)\]]?") {
            for (arch, words) in [(Arch::X86_64, 21), (Arch::Aarch64, 32)] {
                let operand = parse(arch, &text, |_| Some(i64::MAX)).unwrap_or_default();
                prop_assert!(operand.base.max(operand.index.map(|it| it.0)) < Some(words));
            }
        }
    }
}
