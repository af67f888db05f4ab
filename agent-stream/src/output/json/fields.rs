//! An event's values, their names and the task's context, as JSON members.

use tripline_common::record::{section, state};

use crate::decode;
use crate::decode::put::{Put, Snippet};
use crate::decode::{FlagDecoder, Integer, Value, context, escape, plain};
use crate::model::catalog::{EventType, Field, Place, Type};
use crate::model::record::{Record, Section};

/// The keys under which one record's values go.
pub struct Keys {
    pub fields: &'static [u8],
    pub names: &'static [u8],
    pub truncated: &'static [u8],
}

pub struct Fields {
    members: Vec<Member>,
    /// Each with its key and a colon.
    decoders: Vec<(Snippet, FlagDecoder)>,
}

struct Member {
    /// With a comma before all but the first, and a colon.
    key: Snippet,
    /// Set when the value is a plain number.
    number: Option<Integer>,
    field: Field,
}

impl Fields {
    pub fn new(event: &EventType, arch: &str) -> Self {
        let key = |before: &[u8], field: &Field| {
            Snippet::new(|out| {
                out.put(before);
                escape::json(out, field.name.as_bytes());
                out.push(b':');
            })
        };
        let members = event.fields.iter().enumerate().map(|(position, field)| Member {
            key: key(if position > 0 { b"," } else { b"" }, field),
            number: Integer::of(field)
                .filter(|_| !matches!(field.ty, Type::Pointer | Type::Bool | Type::Float)),
            field: field.clone(),
        });
        let decoders = event.fields.iter().zip(decode::decoders(event, arch));
        let decoders =
            decoders.filter_map(|(field, decoder)| Some((key(b"", field), decoder?))).collect();
        Self { members: members.collect(), decoders }
    }

    #[inline(always)]
    pub fn put(&self, out: &mut Vec<u8>, record: &Record, keys: &Keys, scratch: &mut Vec<u8>) {
        out.put(keys.fields);
        let (payload, mut any_cut) = (record.payload(), false);
        for member in &self.members {
            member.key.put(out);
            match member.number.and_then(|it| Some((it.bits(payload)?, it.signed))) {
                Some((bits, true)) => out.put_signed(bits as i64),
                Some((bits, false)) => out.put_unsigned(bits),
                None => any_cut |= put_field(out, &member.field, record),
            }
        }
        out.push(b'}');
        if !self.decoders.is_empty() {
            self.put_names(out, record, keys.names, scratch);
        }
        if any_cut {
            self.put_truncated(out, record, keys.truncated);
        }
    }

    fn put_names(&self, out: &mut Vec<u8>, record: &Record, key: &[u8], name: &mut Vec<u8>) {
        let start = out.len();
        for (field, decoder) in &self.decoders {
            name.clear();
            if decoder.put(name, record) {
                out.put(if out.len() == start { key } else { b"," });
                field.put(out);
                escape::json(out, name.trim_ascii());
            }
        }
        if out.len() > start {
            out.push(b'}');
        }
    }

    fn put_truncated(&self, out: &mut Vec<u8>, record: &Record, key: &[u8]) {
        let fields = self.members.iter().map(|it| &it.field);
        let cut =
            fields.filter(|it| matches!(decode::value(it, record), Value::Text { cut: true, .. }));
        out.put(key);
        out.put_joined(b",", cut, |out, field| escape::json(out, field.name.as_bytes()));
        out.push(b']');
    }

    /// What the agent found out about the record's paths and its task.
    pub fn put_context(&self, out: &mut Vec<u8>, record: &Record) {
        let mut paths = (record.sections().filter(|it| it.kind == section::PATH))
            .filter_map(|path| {
                let place = Place::Text { index: path.index };
                let text = self.members.iter().find(|it| it.field.place == place);
                Some((text.or(self.members.get(usize::from(path.index)))?, path))
            })
            .peekable();
        if paths.peek().is_some() {
            out.put(br#","paths":{"#);
            out.put_joined(b",", paths, |out, (member, path)| {
                escape::json(out, member.field.name.as_bytes());
                out.push(b':');
                put_whole(out, path);
            });
            out.push(b'}');
        }
        record.sections().for_each(|section| put_task_section(out, section));
    }
}

/// Returns whether the value is a string that was cut.
fn put_field(out: &mut Vec<u8>, field: &Field, record: &Record) -> bool {
    if let Some(text) = decode::short_text(field, record) {
        out.push(b'"');
        if escape::short_and_plain(out, text) {
            out.push(b'"');
            return false;
        }
        out.pop();
    }
    let value = decode::value(field, record);
    put_value(out, value);
    matches!(value, Value::Text { cut: true, .. })
}

fn put_value(out: &mut Vec<u8>, value: Value) {
    match value {
        Value::Unknown => out.put(b"null"),
        Value::Text { bytes, .. } => escape::json(out, bytes),
        Value::CpuMask(mask) => {
            out.push(b'[');
            out.put_joined(b",", mask.cpus(), Put::put_unsigned);
            out.push(b']');
        }
        Value::Float(number) if number.is_finite() => plain::put(out, value),
        Value::Pointer(_) | Value::Float(_) => {
            out.push(b'"');
            plain::put(out, value);
            out.push(b'"');
        }
        Value::Signed(_) | Value::Unsigned(_) | Value::Bool(_) | Value::Array(_) => {
            plain::put(out, value);
        }
    }
}

/// Part of a path would name another file.
fn put_whole(out: &mut Vec<u8>, section: Section) {
    if section.state == state::WHOLE { escape::json(out, section.data) } else { out.put(b"null") }
}

fn put_task_section(out: &mut Vec<u8>, section: Section) {
    match section.kind {
        section::EXE => out.put(br#","exe":"#),
        section::CGROUP => out.put(br#","cgroup":"#),
        section::CONTAINER => out.put(br#","container":"#),
        section::ARGS if section.state == state::UNREADABLE => out.put(br#","args":"#),
        section::ARGS => {
            out.put(br#","args":["#);
            out.put_joined(b",", context::arguments(section.data), escape::json);
            let cut = section.state == state::CUT;
            return out.put(if cut { br#"],"args_truncated":true"# } else { b"]" });
        }
        section::PARENTS => {
            out.put(br#","parents":["#);
            out.put_joined(b",", context::parents(section.data), |out, (pid, comm)| {
                out.put(br#"{"pid":"#);
                out.put_unsigned(pid.into());
                out.put(br#","comm":"#);
                escape::json(out, comm);
                out.push(b'}');
            });
            return out.push(b']');
        }
        _ => return,
    }
    put_whole(out, section);
}
