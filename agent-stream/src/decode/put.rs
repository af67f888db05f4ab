//! Appending numbers and prepared text to a line.
//!
//! At millions of lines a second, a call to `memcpy` for each piece is most of the cost. So a piece
//! is copied at a size known to the compiler, and the excess is cut off again.

use std::fmt::Display;
use std::io::Write;

const ZEROS: u64 = u64::from_ne_bytes([b'0'; 8]);
const EIGHT_DIGITS: u64 = 100_000_000;

/// The eight decimal digits of a number below 10^8, one in each byte, the first in the lowest.
#[inline(always)]
fn spread_digits(number: u32) -> u64 {
    // Each step splits all lanes of the word at once: into fours, pairs and then single digits.
    // Multiplying by 10,486 / 2^20 divides a lane by 100, and by 103 / 2^10 divides it by 10.
    let fours = u64::from(number / 10_000) | u64::from(number % 10_000) << 32;
    let high_pairs = ((fours * 10_486) >> 20) & 0x7f_0000_007f;
    let pairs = high_pairs | (fours - 100 * high_pairs) << 16;
    let tens = ((pairs * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | (pairs - 10 * tens) << 8
}

pub trait Put {
    fn put(&mut self, bytes: &[u8]);
    /// Appends the first `len` of `bytes`.
    fn put_part<const N: usize>(&mut self, bytes: &[u8; N], len: usize);
    fn put_unsigned(&mut self, number: u64);
    fn put_signed(&mut self, number: i64);
    /// Appends exactly `N` digits, for a number below 10^N and an `N` up to 9.
    fn put_digits<const N: usize>(&mut self, number: u32);
    /// Appends the number in hexadecimal, after `0x`.
    fn put_hex(&mut self, number: u64);
    fn put_hex_digits(&mut self, number: u64);
    fn put_hex_byte(&mut self, byte: u8);
    /// This is slow, so it is for what is rare or cached.
    fn put_display(&mut self, value: impl Display);
    fn put_joined<T>(
        &mut self,
        separator: &[u8],
        items: impl IntoIterator<Item = T>,
        put: impl FnMut(&mut Self, T),
    );
}

impl Put for Vec<u8> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    #[inline(always)]
    fn put_part<const N: usize>(&mut self, bytes: &[u8; N], len: usize) {
        let end = self.len() + len;
        self.extend_from_slice(bytes);
        self.truncate(end);
    }

    #[inline(always)]
    fn put_unsigned(&mut self, number: u64) {
        if number < 10 {
            self.push(b'0' + number as u8);
        } else if number < EIGHT_DIGITS {
            let digits = spread_digits(number as u32);
            let zeros = digits.trailing_zeros() / 8;
            self.put_part(&((digits | ZEROS) >> (8 * zeros)).to_le_bytes(), 8 - zeros as usize);
        } else {
            put_large(self, number);
        }
    }

    #[inline(always)]
    fn put_signed(&mut self, number: i64) {
        if number < 0 {
            self.push(b'-');
        }
        self.put_unsigned(number.unsigned_abs());
    }

    #[inline(always)]
    fn put_digits<const N: usize>(&mut self, mut number: u32) {
        if N > 8 {
            self.push(b'0' + (number / EIGHT_DIGITS as u32) as u8);
            number %= EIGHT_DIGITS as u32;
        }
        let digits = (spread_digits(number) | ZEROS) >> (8 * 8usize.saturating_sub(N));
        self.put_part(&digits.to_le_bytes(), N.min(8));
    }

    #[inline]
    fn put_hex(&mut self, number: u64) {
        self.put(b"0x");
        self.put_hex_digits(number);
    }

    #[inline]
    fn put_hex_digits(&mut self, number: u64) {
        let zeros = (number | 1).leading_zeros() / 4;
        let aligned = number << (4 * zeros);
        let digits: [u8; 16] =
            std::array::from_fn(|at| hex_digit((aligned >> (60 - 4 * at)) as u8));
        self.put_part(&digits, 16 - zeros as usize);
    }

    fn put_hex_byte(&mut self, byte: u8) {
        self.put(&[hex_digit(byte >> 4), hex_digit(byte)]);
    }

    fn put_display(&mut self, value: impl Display) {
        write!(self, "{value}").expect("a Vec accepts every write");
    }

    #[inline]
    fn put_joined<T>(
        &mut self,
        separator: &[u8],
        items: impl IntoIterator<Item = T>,
        mut put: impl FnMut(&mut Self, T),
    ) {
        for (position, item) in items.into_iter().enumerate() {
            if position > 0 {
                self.put(separator);
            }
            put(self, item);
        }
    }
}

#[inline(never)]
fn put_large(out: &mut Vec<u8>, number: u64) {
    out.put_unsigned(number / EIGHT_DIGITS);
    out.put_digits::<8>((number % EIGHT_DIGITS) as u32);
}

#[inline(always)]
fn hex_digit(nibble: u8) -> u8 {
    b"0123456789abcdef"[usize::from(nibble & 15)]
}

/// Text that is prepared once and appended many times.
#[derive(Clone, Debug)]
pub struct Snippet {
    head: [u8; 64],
    whole: Vec<u8>,
}

impl Default for Snippet {
    fn default() -> Self {
        Self { head: [0; _], whole: Vec::new() }
    }
}

impl Snippet {
    pub fn new(write: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut snippet = Self::default();
        snippet.rewrite(write);
        snippet
    }

    pub fn rewrite(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.whole.clear();
        write(&mut self.whole);
        let len = self.whole.len().min(self.head.len());
        self.head[..len].copy_from_slice(&self.whole[..len]);
    }

    pub fn is_empty(&self) -> bool {
        self.whole.is_empty()
    }

    #[inline(always)]
    pub fn put(&self, out: &mut Vec<u8>) {
        match (self.whole.len(), self.head.first_chunk::<16>()) {
            (len @ ..=16, Some(short)) => out.put_part(short, len),
            (len @ ..=64, _) => out.put_part(&self.head, len),
            _ => out.put(&self.whole),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_as_the_standard_library_writes_them() {
        let powers = (0..20)
            .map(|exponent| 10u64.pow(exponent))
            .chain((0..64).map(|exponent| 1 << exponent));
        let edges = powers.flat_map(|power| [power - 1, power, !power]);
        // The last run of numbers has every value of each group of four digits.
        for number in edges.chain((0..10_000).map(|group| group * 10_001)) {
            let (signed, nine, six) = (number as i64, number % 1_000_000_000, number % 1_000_000);
            let mut out = Vec::new();
            out.put_unsigned(number);
            out.put_signed(signed);
            out.put_digits::<9>(nine as u32);
            out.put_digits::<6>(six as u32);
            out.put_hex(number);
            assert_eq!(out, format!("{number}{signed}{nine:09}{six:06}{number:#x}").as_bytes());
        }
    }
}
