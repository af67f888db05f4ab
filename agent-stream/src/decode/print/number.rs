//! Integer expressions, with C's conversions.

use crate::decode;
use crate::decode::{Integer, Value};
use crate::model::catalog::Field;
use crate::model::record::Record;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CType {
    pub width: u8,
    pub signed: bool,
}

impl CType {
    pub const INT: Self = Self { width: 32, signed: true };
    pub const UNSIGNED_LONG: Self = Self { width: 64, signed: false };

    /// Values are kept in 64 bits, extended by their type's sign.
    #[inline]
    pub fn wrap(self, bits: u64) -> u64 {
        let spare = 64 - self.width;
        if self.signed { ((bits << spare) as i64 >> spare) as u64 } else { bits << spare >> spare }
    }

    pub fn promoted(self) -> Self {
        if self.width < 32 { Self::INT } else { self }
    }

    /// The type in which an operator sees two promoted operands.
    pub fn common(self, other: Self) -> Self {
        if self.width == other.width {
            Self { signed: self.signed && other.signed, ..self }
        } else {
            std::cmp::max_by_key(self, other, |ty| ty.width)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum COperator {
    Multiply,
    Divide,
    Remainder,
    Add,
    Subtract,
    ShiftLeft,
    ShiftRight,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Equal,
    NotEqual,
    BitAnd,
    BitXor,
    BitOr,
    And,
    Or,
}

impl COperator {
    /// Returns the operator with its precedence. A higher one binds more tightly.
    pub fn parse(mark: &str) -> Option<(Self, u8)> {
        Some(match mark {
            "*" => (Self::Multiply, 10),
            "/" => (Self::Divide, 10),
            "%" => (Self::Remainder, 10),
            "+" => (Self::Add, 9),
            "-" => (Self::Subtract, 9),
            "<<" => (Self::ShiftLeft, 8),
            ">>" => (Self::ShiftRight, 8),
            "<" => (Self::Less, 7),
            "<=" => (Self::LessOrEqual, 7),
            ">" => (Self::Greater, 7),
            ">=" => (Self::GreaterOrEqual, 7),
            "==" => (Self::Equal, 6),
            "!=" => (Self::NotEqual, 6),
            "&" => (Self::BitAnd, 5),
            "^" => (Self::BitXor, 4),
            "|" => (Self::BitOr, 3),
            "&&" => (Self::And, 2),
            "||" => (Self::Or, 1),
            _ => return None,
        })
    }

    fn apply(self, ty: CType, left: u64, right: u64) -> Option<u64> {
        let wide =
            |bits| if ty.signed { (ty.wrap(bits) as i64).into() } else { ty.wrap(bits).into() };
        let (a, b): (i128, i128) = (wide(left), wide(right));
        Some(ty.wrap(match self {
            Self::Multiply => left.wrapping_mul(right),
            Self::Divide => a.checked_div(b)? as u64,
            Self::Remainder => a.checked_rem(b)? as u64,
            Self::Add => left.wrapping_add(right),
            Self::Subtract => left.wrapping_sub(right),
            Self::ShiftLeft => left.checked_shl(right.try_into().ok()?)?,
            Self::ShiftRight => a.checked_shr(right.try_into().ok()?)? as u64,
            Self::Less => (a < b).into(),
            Self::LessOrEqual => (a <= b).into(),
            Self::Greater => (a > b).into(),
            Self::GreaterOrEqual => (a >= b).into(),
            Self::Equal => (a == b).into(),
            Self::NotEqual => (a != b).into(),
            Self::BitAnd => left & right,
            Self::BitXor => left ^ right,
            Self::BitOr => left | right,
            Self::And => (left != 0 && right != 0).into(),
            Self::Or => (left != 0 || right != 0).into(),
        }))
    }
}

#[derive(Clone, Debug)]
pub struct IntExpr {
    pub ty: CType,
    pub node: IntNode,
}

#[derive(Clone, Debug)]
pub enum IntNode {
    Constant(u64),
    /// A field, with its position in the event.
    Field(usize, Integer),
    /// `REC->field & CONSTANT`, which is what most expressions are.
    Masked(usize, Integer, u64),
    Element(Field, Box<IntExpr>),
    /// A field's length in bytes.
    Length(Field),
    Cast(CType, Box<IntExpr>),
    Binary(COperator, CType, Box<[IntExpr; 2]>),
    /// A condition and its two results.
    Choice(Box<[IntExpr; 3]>),
}

impl IntExpr {
    pub fn constant(bits: u64, ty: CType) -> Self {
        Self { ty: ty.promoted(), node: IntNode::Constant(ty.wrap(bits)) }
    }

    pub fn as_constant(&self) -> Option<u64> {
        if let IntNode::Constant(bits) = self.node { Some(bits) } else { None }
    }

    pub fn cast(self, ty: CType) -> Self {
        match self.node {
            IntNode::Constant(bits) => Self::constant(bits, ty),
            _ if ty == self.ty => self,
            _ => Self { ty: ty.promoted(), node: IntNode::Cast(ty, self.into()) },
        }
    }

    pub fn binary(self, operator: COperator, right: Self) -> Option<Self> {
        use COperator::*;
        let common = self.ty.common(right.ty);
        let (operands, ty) = match operator {
            ShiftLeft | ShiftRight => (self.ty, self.ty),
            Less | LessOrEqual | Greater | GreaterOrEqual | Equal | NotEqual | And | Or => {
                (common, CType::INT)
            }
            _ => (common, common),
        };
        let node = match (&self.node, right.as_constant()) {
            (&IntNode::Constant(left), Some(right)) => {
                IntNode::Constant(operator.apply(operands, left, right)?)
            }
            (&IntNode::Field(position, integer), Some(mask)) if operator == BitAnd => {
                IntNode::Masked(position, integer, ty.wrap(mask))
            }
            _ => IntNode::Binary(operator, operands, [self, right].into()),
        };
        Some(Self { ty, node })
    }

    pub fn choose(self, then: Self, otherwise: Self) -> Self {
        let ty = then.ty.common(otherwise.ty);
        match self.as_constant() {
            Some(0) => otherwise.cast(ty),
            Some(_) => then.cast(ty),
            None => {
                Self { ty, node: IntNode::Choice([self, then.cast(ty), otherwise.cast(ty)].into()) }
            }
        }
    }

    #[inline(always)]
    pub fn evaluate(&self, record: &Record) -> Option<u64> {
        match &self.node {
            IntNode::Constant(bits) => Some(*bits),
            IntNode::Field(_, integer) => integer.bits(record.payload()),
            IntNode::Masked(_, integer, mask) => {
                Some(self.ty.wrap(integer.bits(record.payload())? & mask))
            }
            _ => self.evaluate_compound(record),
        }
    }

    #[inline(never)]
    fn evaluate_compound(&self, record: &Record) -> Option<u64> {
        match &self.node {
            IntNode::Constant(_) | IntNode::Field(..) | IntNode::Masked(..) => {
                self.evaluate(record)
            }
            IntNode::Element(field, index) => {
                let index = usize::try_from(index.evaluate(record)?).ok()?;
                match decode::value(field, record) {
                    Value::Array(array) => Some(array.elements().nth(index)?.as_integer()? as u64),
                    _ => decode::bytes(field, record)?.get(index).map(|&byte| byte.into()),
                }
            }
            IntNode::Length(field) => Some(decode::bytes(field, record)?.len() as u64),
            IntNode::Cast(ty, inner) => Some(ty.wrap(inner.evaluate(record)?)),
            IntNode::Binary(operator, ty, operands) => {
                operator.apply(*ty, operands[0].evaluate(record)?, operands[1].evaluate(record)?)
            }
            IntNode::Choice(parts) => {
                parts[if parts[0].evaluate(record)? != 0 { 1 } else { 2 }].evaluate(record)
            }
        }
    }

    /// The field that this is, but for casts.
    pub fn as_field(&self) -> Option<usize> {
        match &self.node {
            IntNode::Field(position, _) => Some(*position),
            IntNode::Cast(_, inner) => inner.as_field(),
            _ => None,
        }
    }

    /// The field that this reads, if it reads exactly one.
    pub fn subject(&self) -> Option<usize> {
        let parts: &[Self] = match &self.node {
            IntNode::Field(position, _) | IntNode::Masked(position, ..) => return Some(*position),
            IntNode::Constant(_) | IntNode::Element(..) | IntNode::Length(..) => return None,
            IntNode::Cast(_, inner) => return inner.subject(),
            IntNode::Binary(_, _, operands) => &**operands,
            IntNode::Choice(parts) => &**parts,
        };
        let mut subjects =
            parts.iter().filter(|part| part.as_constant().is_none()).map(Self::subject);
        let first = subjects.next()?;
        first.filter(|_| subjects.all(|other| other == first))
    }
}
