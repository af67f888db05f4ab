//! The value of a numeric field: an integer of either sign, or a float.

use std::fmt;

use crate::decode::{Value, plain};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quantity {
    Integer(i128),
    /// Never a NaN, unless it is the sum of both infinities.
    Float(f64),
}

impl Default for Quantity {
    fn default() -> Self {
        Self::Integer(0)
    }
}

impl From<u64> for Quantity {
    fn from(number: u64) -> Self {
        Self::Integer(number.into())
    }
}

impl Quantity {
    #[inline]
    pub fn of(value: Value) -> Option<Self> {
        match value {
            Value::Float(number) => (!number.is_nan()).then_some(Self::Float(number)),
            other => other.as_integer().map(Self::Integer),
        }
    }

    #[inline]
    pub fn as_float(self) -> f64 {
        match self {
            // The conversion from 128 bits is a library call.
            Self::Integer(number) => {
                i64::try_from(number).map_or_else(|_| number as f64, |number| number as f64)
            }
            Self::Float(number) => number,
        }
    }

    #[inline]
    pub fn is_below(self, other: Self) -> bool {
        match (self, other) {
            (Self::Integer(this), Self::Integer(other)) => this < other,
            _ => self.as_float() < other.as_float(),
        }
    }

    /// `self + other * times`; a float if 128 bits cannot hold it.
    #[inline]
    pub fn plus(self, other: Self, times: u64) -> Self {
        if let (Self::Integer(this), Self::Integer(other)) = (self, other)
            && let Some(sum) =
                other.checked_mul(times.into()).and_then(|product| product.checked_add(this))
        {
            return Self::Integer(sum);
        }
        Self::Float(self.as_float() + other.as_float() * times as f64)
    }

    /// Rounds towards zero, to this many leading bits.
    #[inline]
    pub fn leading(self, bits: u32) -> f64 {
        let number = match self {
            // A float rounds to the nearest, so what it cannot hold is dropped first.
            Self::Integer(number) if number.unsigned_abs() >> f64::MANTISSA_DIGITS != 0 => {
                (number / 2048 * 2048) as f64
            }
            other => other.as_float(),
        };
        // Adding zero turns -0.0 into 0.0.
        f64::from_bits(number.to_bits() & (!0 << (f64::MANTISSA_DIGITS - bits))) + 0.0
    }

    /// A float keeps six digits, which spares the reader the noise of sums and buckets.
    pub fn brief(self) -> Self {
        match self {
            Self::Float(number) => Self::Float(format!("{number:.5e}").parse().unwrap_or(number)),
            integer => integer,
        }
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Integer(number) => number.fmt(out),
            Self::Float(number) => {
                let mut text = Vec::new();
                plain::put(&mut text, Value::Float(number));
                out.write_str(&String::from_utf8_lossy(&text))
            }
        }
    }
}
