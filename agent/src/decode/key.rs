//! Something to pair or group records by: one of their fields, or their task or CPU.

use super::put::Put;
use super::{Value, value};
use crate::model::catalog::{EventType, Field};
use crate::model::record::Record;

pub const TASK_KEYS: &str = "task.pid, task.tid, task.comm, task.uid, cpu";

#[derive(Clone, Debug, PartialEq)]
pub enum Key {
    /// With its position in the event.
    Field(usize, Field),
    Pid,
    Tid,
    Uid,
    Comm,
    Cpu,
}

impl Key {
    /// As in a filter, `task.` may be left off when the event has no field of that name.
    pub fn named(name: &str, event: &EventType) -> Option<Self> {
        if let Some(position) = event.fields.iter().position(|it| it.name == name) {
            return Some(Self::Field(position, event.fields[position].clone()));
        }
        Some(match name.strip_prefix("task.").unwrap_or(name) {
            "pid" => Self::Pid,
            "tid" => Self::Tid,
            "uid" => Self::Uid,
            "comm" => Self::Comm,
            "cpu" => Self::Cpu,
            _ => return None,
        })
    }

    #[inline]
    pub fn value<'a>(&self, record: &'a Record) -> Value<'a> {
        let header = &record.header;
        match self {
            Self::Field(_, field) => value(field, record),
            Self::Pid => Value::Unsigned(header.pid.into()),
            Self::Tid => Value::Unsigned(header.tid.into()),
            Self::Uid => Value::Unsigned(header.uid.into()),
            Self::Cpu => Value::Unsigned(header.cpu.into()),
            Self::Comm => Value::Text { bytes: record.comm(), cut: false },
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
            other => *other != Self::Comm,
        }
    }
}
