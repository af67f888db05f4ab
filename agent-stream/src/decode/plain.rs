//! A value as a person reads it.

use super::put::Put;
use super::{CpuMask, Value, escape};

pub fn put(out: &mut Vec<u8>, value: Value) {
    match value {
        Value::Unknown => out.put(b"<unreadable>"),
        Value::Signed(number) => out.put_signed(number),
        Value::Unsigned(number) => out.put_unsigned(number),
        Value::Bool(truth) => out.put(if truth { b"true" } else { b"false" }),
        // A `float` that was widened would otherwise show digits that it never had.
        Value::Float(number) if f64::from(number as f32) == number => {
            out.put_display(format_args!("{:?}", number as f32));
        }
        Value::Float(number) => out.put_display(format_args!("{number:?}")),
        Value::Pointer(address) => out.put_hex(address),
        Value::Text { bytes, cut } => {
            escape::quoted(out, bytes);
            if cut {
                out.put(b"...");
            }
        }
        Value::Array(array) => {
            out.push(b'[');
            out.put_joined(b",", array.elements(), put);
            out.push(b']');
        }
        Value::CpuMask(mask) => put_cpu_list(out, mask),
    }
}

/// Writes a set of CPUs as `0-2,5`.
pub fn put_cpu_list(out: &mut Vec<u8>, mask: CpuMask) {
    let mut cpus = mask.cpus().peekable();
    let ranges = std::iter::from_fn(|| {
        let first = cpus.next()?;
        let last = (first..).find(|last| cpus.next_if_eq(&(last + 1)).is_none())?;
        Some((first, last))
    });
    out.put_joined(b",", ranges, |out, (first, last)| {
        out.put_unsigned(first);
        if last > first {
            out.push(b'-');
            out.put_unsigned(last);
        }
    });
}

/// Writes a time in the largest unit that it fills, as `51.200us`. It is never rounded up.
pub fn put_duration(out: &mut Vec<u8>, nanoseconds: u64) {
    let (thousandths, unit): (_, &[u8]) = match nanoseconds {
        0..1_000 => {
            out.put_unsigned(nanoseconds);
            return out.put(b"ns");
        }
        1_000..1_000_000 => (nanoseconds, b"us"),
        1_000_000..1_000_000_000 => (nanoseconds / 1_000, b"ms"),
        _ => (nanoseconds / 1_000_000, b"s"),
    };
    out.put_unsigned(thousandths / 1_000);
    out.push(b'.');
    out.put_digits::<3>((thousandths % 1_000) as u32);
    out.put(unit);
}

/// Fills what was written from `start` on up to `width` bytes, on its left.
pub fn align_right(out: &mut Vec<u8>, start: usize, width: usize, fill: u8) {
    let missing = width.saturating_sub(out.len() - start);
    out.resize(out.len() + missing, fill);
    out[start..].rotate_right(missing);
}
