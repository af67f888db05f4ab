//! The visitor through which JSON, OTLP and Perfetto receive a record as a tree of values.

use crate::decode::put::Snippet;
use crate::decode::visit::{DetailShape, EventFields, details};
use crate::decode::{self, Value};
use crate::model::catalog::Field;
use crate::model::record::Record;

/// How a format spells objects, arrays and values. A visitor has no state, and a member's bytes do
/// not depend on its neighbours, so keys and whole members can be prepared once and copied.
pub trait Visitor {
    fn key(out: &mut Vec<u8>, name: &[u8]);
    /// A member of an object. `key` appends what [`Self::key`] does.
    fn entry(out: &mut Vec<u8>, key: impl FnOnce(&mut Vec<u8>), value: impl FnOnce(&mut Vec<u8>));
    fn object(out: &mut Vec<u8>, members: impl FnOnce(&mut Vec<u8>));
    fn array<T>(
        out: &mut Vec<u8>,
        items: impl Iterator<Item = T>,
        put: impl FnMut(&mut Vec<u8>, T),
    );
    fn value(out: &mut Vec<u8>, value: Value);

    /// A member whose key was prepared with [`Self::key`].
    #[inline(always)]
    fn prepared(out: &mut Vec<u8>, key: &Snippet, value: impl FnOnce(&mut Vec<u8>)) {
        Self::entry(
            out,
            #[inline(always)]
            |out| key.put(out),
            value,
        );
    }

    /// A member whose key was not prepared.
    fn member(out: &mut Vec<u8>, name: &str, value: impl FnOnce(&mut Vec<u8>)) {
        Self::entry(out, |out| Self::key(out, name.as_bytes()), value);
    }

    /// Writes a field's value, and returns whether it is a string that was cut.
    fn field(out: &mut Vec<u8>, field: &Field, record: &Record) -> bool {
        put_field::<Self>(out, field, record)
    }

    fn scalar(out: &mut Vec<u8>, name: &str, value: Value) {
        Self::member(out, name, |out| Self::value(out, value));
    }
}

pub fn text(bytes: &(impl AsRef<[u8]> + ?Sized)) -> Value<'_> {
    Value::Text { bytes: bytes.as_ref(), cut: false }
}

pub fn number(number: Option<impl Into<u64>>) -> Value<'static> {
    number.map_or(Value::Unknown, |number| Value::Unsigned(number.into()))
}

/// What [`Visitor::field`] does unless a format has a quicker way.
pub fn put_field<V: Visitor + ?Sized>(out: &mut Vec<u8>, field: &Field, record: &Record) -> bool {
    let value = decode::value(field, record);
    V::value(out, value);
    matches!(value, Value::Text { cut: true, .. })
}

/// Writes a record's details as members. The paths come first, in one object, by their fields.
pub fn put_details<V: Visitor, P>(out: &mut Vec<u8>, fields: &EventFields<P>, record: &Record) {
    let paths = details(record).filter(|detail| detail.shape == DetailShape::Path);
    let mut paths = paths.filter_map(|path| Some((fields.of_path(&path)?, path))).peekable();
    if paths.peek().is_some() {
        let put_paths = |out: &mut Vec<u8>| {
            for (field, path) in paths {
                V::scalar(out, &field.name, path.whole_text());
            }
        };
        V::member(out, "paths", |out| V::object(out, put_paths));
    }
    for detail in details(record) {
        match detail.shape {
            DetailShape::Path => {}
            DetailShape::Strings { if_cut } if !detail.is_unreadable() => {
                let strings = detail.strings().map(text);
                V::member(out, detail.name, |out| V::array(out, strings, V::value));
                if detail.is_cut() {
                    V::scalar(out, if_cut, Value::Bool(true));
                }
            }
            DetailShape::Text | DetailShape::Strings { .. } => {
                V::scalar(out, detail.name, detail.whole_text());
            }
            DetailShape::Tasks => V::member(out, detail.name, |out| {
                V::array(out, detail.tasks(), |out, (pid, comm)| {
                    V::object(out, |out| {
                        V::scalar(out, "pid", Value::Unsigned(pid.into()));
                        V::scalar(out, "comm", text(comm));
                    });
                });
            }),
        }
    }
}
