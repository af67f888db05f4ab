//! What every output goes through to write a record: its fields, and its `--with` details.

use tripline_common::record::{COMM_LEN, section, state};

use super::{FlagDecoder, Value, decoders};
use crate::model::catalog::{EventType, Field, Place};
use crate::model::record::{Record, Section, until_nul};

/// An event's fields, each with the part `P` that an output works out once and uses for every hit.
pub struct EventFields<P>(pub Vec<PreparedField<P>>);

pub struct PreparedField<P> {
    pub field: Field,
    pub decoder: Option<FlagDecoder>,
    pub prepared: P,
}

impl<P> EventFields<P> {
    /// `prepare` is told whether the field has a decoder, which names its values.
    pub fn new(event: &EventType, arch: &str, prepare: impl Fn(&Field, bool) -> P) -> Self {
        let fields = event.fields.iter().zip(decoders(event, arch)).map(|(field, decoder)| {
            let prepared = prepare(field, decoder.is_some());
            PreparedField { field: field.clone(), decoder, prepared }
        });
        Self(fields.collect())
    }

    /// The field whose file a [`RecordDetail`] of the shape [`DetailShape::Path`] names.
    pub fn of_path(&self, path: &RecordDetail) -> Option<&Field> {
        let index = path.section.index;
        let mut fields = self.0.iter().map(|entry| &entry.field);
        let text = fields.clone().find(|field| field.place == Place::Text { index });
        text.or_else(|| fields.nth(index.into()))
    }
}

/// Something that the agent found out about a hit's task or files.
#[derive(Clone, Copy)]
pub struct RecordDetail<'a> {
    pub name: &'static str,
    pub shape: DetailShape,
    section: Section<'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum DetailShape {
    Text,
    /// Text that belongs to one field; see [`EventFields::of_path`].
    Path,
    /// [`RecordDetail::strings`], with the name of the member that says that the list was cut.
    Strings {
        if_cut: &'static str,
    },
    /// [`RecordDetail::tasks`].
    Tasks,
}

/// A record's details. A new one needs a line here, and no change to any output.
pub fn details<'a>(record: &Record<'a>) -> impl Iterator<Item = RecordDetail<'a>> + use<'a> {
    record.sections().filter_map(|section| {
        let (name, shape) = match section.kind {
            section::PATH => ("abspath", DetailShape::Path),
            section::EXE => ("exe", DetailShape::Text),
            section::ARGS => ("args", DetailShape::Strings { if_cut: "args_truncated" }),
            section::PARENTS => ("parents", DetailShape::Tasks),
            section::CGROUP => ("cgroup", DetailShape::Text),
            section::CONTAINER => ("container", DetailShape::Text),
            _ => return None,
        };
        Some(RecordDetail { name, shape, section })
    })
}

impl<'a> RecordDetail<'a> {
    pub fn is_unreadable(&self) -> bool {
        self.section.state == state::UNREADABLE
    }

    pub fn is_cut(&self) -> bool {
        self.section.state == state::CUT
    }

    pub fn text(&self) -> Value<'a> {
        Value::Text { bytes: self.section.data, cut: self.is_cut() }
    }

    /// The text only if it is whole, since part of a path would name another file.
    pub fn whole_text(&self) -> Value<'a> {
        if self.section.state == state::WHOLE { self.text() } else { Value::Unknown }
    }

    pub fn strings(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.section.data.split_inclusive(|&byte| byte == 0).map(until_nul)
    }

    /// Each task's pid and name.
    pub fn tasks(&self) -> impl Iterator<Item = (u32, &'a [u8])> + use<'a> {
        let entries = self.section.data.chunks_exact(size_of::<u32>() + COMM_LEN);
        let entries = entries.filter_map(<[u8]>::split_first_chunk);
        entries.map(|(pid, comm)| (u32::from_ne_bytes(*pid), until_nul(comm)))
    }
}
