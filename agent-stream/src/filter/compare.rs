//! Turns every comparison of numbers into tests of the form "these bits lie in this range".

use tripline_common::filter::{Test, kind};
use tripline_common::record::HEADER_LEN;
use zerocopy::FromZeros;

use super::logic::Logic;
use super::operand::FilterOperand;
use super::parse::FilterOperator;
use crate::decode::c_type;
use crate::model::catalog::{EventKind, EventType, Place, Type};
use crate::suggest;

/// Where a number's bits are in a record.
#[derive(Clone, Copy, PartialEq)]
pub struct Bits {
    offset: u16,
    shift: u32,
    width: u32,
    signed: bool,
}

impl Bits {
    pub fn of(operand: &FilterOperand) -> Option<Self> {
        let signed = match operand.ty {
            Type::Int { signed } | Type::Enum { signed, .. } => signed,
            Type::SyscallResult => true,
            Type::Bool | Type::Float | Type::Pointer => false,
            Type::Text | Type::Array { .. } | Type::CpuMask => return None,
        };
        let (offset, shift, width) = match operand.place {
            Place::Fixed { offset, size } => (offset, 0, u32::from(size) * 8),
            Place::Bits { offset, shift, width } => (offset, shift.into(), width.into()),
            _ => return None,
        };
        let offset = offset.checked_add(operand.base).filter(|&offset| offset < u16::MAX - 8)?;
        (width > 0 && shift + width <= 64).then_some(Self { offset, shift, width, signed })
    }

    fn limits(self) -> (i128, i128) {
        let values = 1i128 << self.width;
        if self.signed { (-values / 2, values / 2 - 1) } else { (0, values - 1) }
    }

    fn place(self, value: i128) -> u64 {
        (value as u64 & u64::MAX >> (64 - self.width)) << self.shift
    }

    fn test(self, kind: u16) -> Test {
        let end = self.offset + (self.shift + self.width).div_ceil(8) as u16;
        let payload_len = end.saturating_sub(HEADER_LEN as u16);
        Test { kind, offset: self.offset, mask: self.place(-1), payload_len, ..Test::new_zeroed() }
    }

    fn within(self, low: i128, high: i128) -> Logic {
        let (low, span) = (self.place(low), self.place(high - low));
        Logic::Test(Test { low, span, ..self.test(kind::RANGE) })
    }

    fn holds(self, value: i128, as_bits: bool) -> Result<(), String> {
        let (least, most) = self.limits();
        let fits = (least..=if as_bits { (1 << self.width) - 1 } else { most }).contains(&value);
        fits.then_some(()).ok_or(format!("it holds {least} to {most}, and {value} is outside that"))
    }

    pub fn compare(self, operator: FilterOperator, value: i128) -> Result<Logic, String> {
        self.holds(value, operator == FilterOperator::AnyBit)?;
        let (least, most) = self.limits();
        let never = |side| format!("it holds {least} to {most}, so it is never {side} {value}");
        Ok(match operator {
            FilterOperator::Equal => self.within(value, value),
            FilterOperator::NotEqual => self.within(value, value).not(),
            FilterOperator::Less if value == least => return Err(never("below")),
            FilterOperator::Less => self.within(least, value - 1),
            FilterOperator::AtMost => self.within(least, value),
            FilterOperator::Greater if value == most => return Err(never("above")),
            FilterOperator::Greater => self.within(value + 1, most),
            FilterOperator::AtLeast => self.within(value, most),
            FilterOperator::AnyBit => self.compare_masked(value, FilterOperator::NotEqual, 0)?,
            FilterOperator::Matches => return Err("it is a number, and ~ matches text".into()),
        })
    }

    pub fn compare_masked(
        self,
        mask: i128,
        operator: FilterOperator,
        value: i128,
    ) -> Result<Logic, String> {
        self.holds(mask, true).and(self.holds(value, true))?;
        let test =
            Test { mask: self.place(mask), low: self.place(value), ..self.test(kind::RANGE) };
        match operator {
            _ if mask == 0 => Err("& 0 is never true; test for clear bits as in `& 3 == 0`".into()),
            _ if test.low & !test.mask != 0 => {
                Err(format!("{value:#x} has bits that the mask {mask:#x} leaves out"))
            }
            FilterOperator::Equal => Ok(Logic::Test(test)),
            FilterOperator::NotEqual => Ok(Logic::Test(test).not()),
            _ => Err("its bits under a mask take == or !=".into()),
        }
    }

    pub fn compare_fields(self, operator: FilterOperator, other: Self) -> Result<Logic, String> {
        if self != (Self { offset: self.offset, ..other }) {
            return Err("two fields must have the same type to be compared".into());
        } else if self == other {
            return Err("both sides are the same field".into());
        }
        let less = |left: Self, right: Self| {
            let later = Self { offset: left.offset.max(right.offset), ..self }.test(kind::LESS);
            let low = self.place(self.limits().0);
            Logic::Test(Test { offset: left.offset, other: right.offset, low, ..later })
        };
        let differ = || Logic::Any(vec![less(self, other), less(other, self)]);
        Ok(match operator {
            FilterOperator::Equal => differ().not(),
            FilterOperator::NotEqual => differ(),
            FilterOperator::Less => less(self, other),
            FilterOperator::AtMost => less(other, self).not(),
            FilterOperator::Greater => less(other, self),
            FilterOperator::AtLeast => less(self, other).not(),
            FilterOperator::AnyBit | FilterOperator::Matches => {
                return Err("& and ~ take a constant".into());
            }
        })
    }

    /// Floats of one sign are ordered like their bits, so a range of them is two of integers.
    pub fn compare_float(self, operator: FilterOperator, value: f64) -> Result<Logic, String> {
        let (magnitude, value, below, above): (fn(f64) -> i128, _, _, _) = match self.width {
            32 => {
                let (typed, value) = (value, value as f32);
                if !value.is_finite() || (value == 0.0) != (typed == 0.0) {
                    return Err(format!("it is a float of 4 bytes, which cannot hold {typed:e}"));
                }
                let bits = |float: f64| (float as f32).abs().to_bits().into();
                (bits, value.into(), value.next_down().into(), value.next_up().into())
            }
            64 => (|float| float.abs().to_bits().into(), value, value.next_down(), value.next_up()),
            _ => return Err("only floats of 4 and 8 bytes can be compared".into()),
        };
        let (low, high) = match operator {
            FilterOperator::Equal | FilterOperator::NotEqual => (value, value),
            FilterOperator::Less => (f64::NEG_INFINITY, below),
            FilterOperator::AtMost => (f64::NEG_INFINITY, value),
            FilterOperator::Greater => (above, f64::INFINITY),
            FilterOperator::AtLeast => (value, f64::INFINITY),
            FilterOperator::AnyBit | FilterOperator::Matches => return Err("it is a float".into()),
        };
        let sign = 1 << (self.width - 1);
        let positive = (high >= 0.0).then(|| self.within(magnitude(low.max(0.0)), magnitude(high)));
        let negative = (low <= 0.0)
            .then(|| self.within(sign + magnitude(high.min(0.0)), sign + magnitude(low)));
        let inside = Logic::Any(positive.into_iter().chain(negative).collect());
        Ok(if operator == FilterOperator::NotEqual { inside.not() } else { inside })
    }
}

/// Reads an integer as C and the kernel do, or the name of one of the type's values.
pub fn integer(text: &str, ty: &Type) -> Option<i128> {
    let (sign, unsigned) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let named = || match ty {
        Type::Bool => text.parse::<bool>().ok().map(i128::from),
        Type::Enum { variants, signed } => {
            let &(value, _) = variants.iter().find(|(_, name)| name == text)?;
            Some(if *signed { value.into() } else { (value as u64).into() })
        }
        Type::SyscallResult | Type::Int { signed: true } if sign < 0 => {
            errno(unsigned).map(|number| -number)
        }
        _ => None,
    };
    c_type::constant(unsigned).map(|(value, _)| sign * i128::from(value)).or_else(named)
}

fn errno(name: &str) -> Option<i128> {
    (1..4096).find(|&number| syscalls::Errno::new(number).name() == Some(name)).map(i128::from)
}

/// Among a system call's arguments, -1 and 4294967295 are the same `int`: a user id may be either.
pub fn as_argument(
    event: &EventType,
    operand: &FilterOperand,
    operator: FilterOperator,
    value: i128,
) -> i128 {
    let is_int = matches!(
        (&event.kind, operand.place, &operand.ty),
        (EventKind::SyscallEnter(_), Place::Fixed { size: 4, .. }, Type::Int { signed: true })
    );
    match u32::try_from(value) {
        Ok(bits)
            if is_int && matches!(operator, FilterOperator::Equal | FilterOperator::NotEqual) =>
        {
            bits.cast_signed().into()
        }
        _ => value,
    }
}

/// Why [`integer`] does not read `text`.
pub fn no_integer(text: &str, ty: &Type) -> String {
    let unsigned = text.trim_start_matches('-');
    let name = unsigned.to_ascii_uppercase();
    let hint = match ty {
        Type::SyscallResult if errno(&name).is_some() => format!("; a call fails with -{name}"),
        Type::Enum { variants, .. } if !variants.is_empty() => {
            let nearest = suggest::nearest(&name, variants.iter().map(|(_, variant)| variant));
            nearest.map(|name| format!("; its nearest name is {name}")).unwrap_or_default()
        }
        _ if unsigned.starts_with('0') && unsigned.bytes().all(|byte| byte.is_ascii_digit()) => {
            "; a leading 0 means octal".into()
        }
        _ if text.parse::<f64>().is_ok() => {
            return format!("it is an integer, and {text:?} is not");
        }
        _ => String::new(),
    };
    format!("it is a number, and {text:?} is not{hint}")
}
