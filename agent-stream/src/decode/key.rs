//! Something to pair or group records by: one of their fields, or their task or CPU.

use super::put::Put;
use super::{Value, value};
use crate::model::catalog::{EventType, Field};
use crate::model::record::{Record, known};
use crate::model::task_field::TaskField;

#[derive(Clone, Debug, PartialEq)]
pub enum Key {
    /// A field, with its position in the event.
    Field(usize, Field),
    Task(TaskField),
}

impl Key {
    pub fn named(name: &str, event: &EventType) -> Option<Self> {
        if let Some(position) = event.fields.iter().position(|field| field.name == name) {
            return Some(Self::Field(position, event.fields[position].clone()));
        }
        TaskField::named(name).map(Self::Task)
    }

    #[inline]
    pub fn value<'a>(&self, record: &'a Record) -> Value<'a> {
        let header = &record.header;
        let id = |number| known(number).map_or(Value::Unknown, |id| Value::Unsigned(id.into()));
        match self {
            Self::Field(_, field) => value(field, record),
            Self::Task(TaskField::Pid) => id(header.pid),
            Self::Task(TaskField::Tid) => id(header.tid),
            Self::Task(TaskField::Uid) => id(header.uid),
            Self::Task(TaskField::Cpu) => id(header.cpu),
            Self::Task(TaskField::Comm) => Value::Text { bytes: record.comm(), cut: false },
        }
    }

    /// Appends bytes that are equal exactly when values are, and says whether the value is known.
    #[inline]
    pub fn put_identity(&self, out: &mut Vec<u8>, record: &Record) -> bool {
        let number = match self.value(record) {
            Value::Unknown => {
                out.push(0);
                return false;
            }
            Value::Signed(number) => number as u64,
            Value::Unsigned(number) | Value::Pointer(number) => number,
            Value::Bool(truth) => truth.into(),
            Value::Float(number) => number.to_bits(),
            Value::Text { bytes, .. }
            | Value::Array(super::Array { bytes, .. })
            | Value::CpuMask(super::CpuMask(bytes)) => {
                out.push(2);
                out.put(&(bytes.len() as u16).to_ne_bytes());
                out.put(bytes);
                return true;
            }
        };
        out.push(1);
        out.put(&number.to_ne_bytes());
        true
    }

    pub fn is_number(&self) -> bool {
        match self {
            Self::Field(_, field) => super::Integer::of(field).is_some(),
            other => *other != Self::Task(TaskField::Comm),
        }
    }
}
