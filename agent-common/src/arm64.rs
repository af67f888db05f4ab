//! What an arm64 instruction is about to write. That CPU traps before an access, so a watchpoint's
//! new value is not in memory yet.

/// The little-endian `len` bytes of `value`, for `address`. A load has a `len` of zero.
#[derive(Debug, PartialEq)]
pub struct DecodedStore {
    pub address: u64,
    pub len: u64,
    pub value: u64,
}

/// Decodes the loads and stores of one integer register, and gives `None` for all else.
/// `register` reads `x0` to `x30`, and for 31 the stack pointer.
#[inline(always)]
pub fn store(instruction: u32, register: impl Fn(u64) -> u64) -> Option<DecodedStore> {
    let bits = |first: u32, count: u32| u64::from(instruction >> first & ((1 << count) - 1));
    let or_zero = |number| if number == 31 { 0 } else { register(number) };
    let scale = bits(30, 2);
    let offset = if instruction & 0x3f00_0000 == 0x3900_0000 {
        bits(10, 12) << scale
    } else if instruction & 0x3f20_0000 == 0x3800_0000 {
        let is_post_indexed = bits(10, 2) == 1;
        if is_post_indexed { 0 } else { ((bits(12, 9) << 55) as i64 >> 55) as u64 }
    } else if instruction & 0x3f20_0c00 == 0x3820_0800 {
        let index = or_zero(bits(16, 5));
        let extended = match bits(13, 3) {
            0b010 => u64::from(index as u32),
            0b110 => index as i32 as u64,
            _ => index,
        };
        extended << (scale * bits(12, 1))
    } else if instruction & 0x3fff_fc00 == 0x089f_fc00 {
        // A store with release ordering.
        let (address, value) = (register(bits(5, 5)), or_zero(bits(0, 5)));
        return Some(DecodedStore { address, len: 1 << scale, value });
    } else {
        return None;
    };
    let len = if bits(22, 2) == 0 { 1 << scale } else { 0 };
    Some(DecodedStore {
        address: register(bits(5, 5)).wrapping_add(offset),
        len,
        value: or_zero(bits(0, 5)),
    })
}

/// Either half of an atomic update that is made of a load and a store, and that starts again if
/// anything, a trap too, comes between them.
#[inline(always)]
pub fn is_exclusive(instruction: u32) -> bool {
    let is_compare_and_swap = instruction & 0x8020_0000 == 0x0020_0000;
    instruction & 0x3f80_0000 == 0x0800_0000 && !is_compare_and_swap
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decodes_what_the_assembler_encodes() {
        let decode = |instruction| {
            store(instruction, |number| number * 1000)
                .map(|store| (store.address, store.len, store.value))
        };
        for (source, instruction, expected) in [
            ("str x1, [x2, 16]", 0xf900_0841, Some((2016, 8, 1000))),
            ("strb wzr, [sp, 3]", 0x3900_0fff, Some((31003, 1, 0))),
            ("stur w1, [x2, -4]", 0xb81f_c041, Some((1996, 4, 1000))),
            ("strh w1, [x2], 2", 0x7800_2441, Some((2000, 2, 1000))),
            ("str x1, [x2, -8]!", 0xf81f_8c41, Some((1992, 8, 1000))),
            ("str w1, [x2, x3, lsl 2]", 0xb823_7841, Some((14000, 4, 1000))),
            ("stlr w1, [x2]", 0x889f_fc41, Some((2000, 4, 1000))),
            ("ldr x1, [x2, 8]", 0xf940_0441, Some((2008, 0, 1000))),
            ("stp x1, x2, [x3]", 0xa900_0861, None),
            ("str d0, [x1]", 0xfd00_0020, None),
            ("ldadd x1, x2, [x3]", 0xf821_0062, None),
            ("stxr w1, x2, [x3]", 0xc801_7c62, None),
            ("stxrb w1, w2, [x3]", 0x0801_7c62, None),
            ("stxp w1, x2, x4, [x3]", 0xc821_1062, None),
            ("ldxr x2, [x3]", 0xc85f_7c62, None),
            ("casp x0, x1, x2, x3, [x4]", 0x4820_7c82, None),
            ("cas x1, x2, [x3]", 0xc8a1_7c62, None),
        ] {
            assert_eq!(decode(instruction), expected, "{source}");
            let is_half = source.starts_with("stx") || source.starts_with("ldx");
            assert_eq!(is_exclusive(instruction), is_half, "{source}");
        }
    }
}
