//! The integers and strings that recordings, `perf.data` files and protobuf messages are made of.

/// Unsigned LEB128.
#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Maps differences near zero, of either sign, to small numbers.
#[inline]
pub fn zigzag(difference: u64) -> u64 {
    (difference << 1) ^ ((difference as i64 >> 63) as u64)
}

#[inline]
pub fn unzigzag(value: u64) -> u64 {
    (value >> 1) ^ (value & 1).wrapping_neg()
}

/// Reads from the front of a slice. `None` means that the bytes ran out.
#[derive(Clone, Copy)]
pub struct ByteCursor<'a>(pub &'a [u8]);

impl<'a> ByteCursor<'a> {
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    #[inline]
    pub fn u8(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    #[inline]
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn words<const N: usize>(&mut self) -> Option<[u64; N]> {
        let words = self.take(8 * N)?.as_chunks().0;
        Some(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
    }

    /// Bytes after their length, a `u64`.
    pub fn sized(&mut self) -> Option<&'a [u8]> {
        self.u64().and_then(|len| self.take(len as usize))
    }

    /// Bytes up to a NUL, and that too.
    pub fn string(&mut self) -> Option<&'a [u8]> {
        self.take(memchr::memchr(0, self.0)? + 1)
    }

    #[inline]
    pub fn varint(&mut self) -> Option<u64> {
        take_varint(&mut self.0)
    }
}
