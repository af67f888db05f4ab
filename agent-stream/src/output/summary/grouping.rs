//! Finds the row of a record or a span.

use super::Error;
use super::number::Quantity;
use crate::decode;
use crate::decode::put::Put;
use crate::decode::{FlagDecoder, Key, Value, escape, plain};
use crate::model::catalog::{Catalog, EventType};
use crate::model::record::Record;
use crate::model::task_field::TaskField;

/// Groups by the name of the event, or of the span.
pub const EVENT: &str = "event";

/// A span, or a hit, which is then both `start` and `end`.
#[derive(Clone, Copy)]
pub struct RowItem<'a> {
    pub name: &'a [u8],
    pub start: &'a Record<'a>,
    pub end: &'a Record<'a>,
}

/// One name, looked up in each event of the catalog.
pub struct Column(Vec<Option<(Key, Option<FlagDecoder>)>>);

impl Column {
    pub fn new(name: &str, catalog: &Catalog) -> Result<Self, Error> {
        let bind = |event: &EventType| {
            let key = Key::named(name, event)?;
            let decoder = match key {
                Key::Field(position, _) => {
                    decode::decoders(event, &catalog.arch).swap_remove(position)
                }
                _ => None,
            };
            Some((key, decoder))
        };
        let keys: Vec<_> = catalog.events.iter().map(bind).collect();
        if keys.iter().any(Option::is_some) {
            return Ok(Self(keys));
        }
        let fields =
            catalog.events.iter().flat_map(|event| &event.fields).map(|field| field.name.as_str());
        let mut known = Vec::from_iter(std::collections::BTreeSet::from_iter(fields));
        known.extend([TaskField::NAMES, EVENT]);
        Err(Error::NoField { name: name.into(), known: known.join(", ") })
    }

    pub fn has_numbers(&self) -> bool {
        self.0.iter().flatten().any(|(key, _)| key.is_number())
    }

    /// A span's start is asked first.
    #[inline]
    fn find<'a>(&self, item: RowItem<'a>) -> Option<(&(Key, Option<FlagDecoder>), &'a Record<'a>)> {
        [item.start, item.end].into_iter().find_map(|record| {
            Some((self.0.get(usize::from(record.header.event))?.as_ref()?, record))
        })
    }

    /// `None` if the item has no such field, and `Some(None)` if it holds no number.
    #[inline]
    pub fn number(&self, item: RowItem) -> Option<Option<Quantity>> {
        let ((key, _), record) = self.find(item)?;
        key.is_number().then(|| Quantity::of(key.value(record)))
    }

    fn label(&self, item: RowItem) -> String {
        let Some(((key, decoder), record)) = self.find(item) else { return "-".into() };
        let (mut out, mut name) = (Vec::new(), Vec::new());
        match key.value(record) {
            Value::Text { bytes: bytes @ [_, ..], cut: false } => escape::text(&mut out, bytes),
            value => plain::put(&mut out, value),
        }
        if decoder.as_ref().is_some_and(|decoder| decoder.put(&mut name, record)) {
            out.extend(b" (".iter().chain(&name).chain(b")"));
        }
        String::from_utf8_lossy(&out).into_owned()
    }
}

/// The columns of `--by`.
pub struct GroupColumns {
    pub titles: Vec<String>,
    /// `None` is [`EVENT`].
    columns: Vec<Option<Column>>,
}

impl GroupColumns {
    pub fn new(names: &[impl AsRef<str>], catalog: &Catalog) -> Result<Self, Error> {
        let names = names.iter().map(|name| name.as_ref().trim());
        let title = |name: &str| {
            escape::to_text(name.trim_start_matches("task.").to_uppercase().as_bytes())
        };
        let column = |name| (name != EVENT).then(|| Column::new(name, catalog)).transpose();
        Ok(Self {
            titles: names.clone().map(title).collect(),
            columns: names.map(column).collect::<Result<_, _>>()?,
        })
    }

    #[inline]
    pub fn identify(&self, key: &mut Vec<u8>, item: RowItem) {
        key.clear();
        for column in &self.columns {
            match column.as_ref().map(|column| column.find(item)) {
                Some(Some(((source, _), record))) => _ = source.put_identity(key, record),
                Some(None) => key.push(u8::MAX),
                None => {
                    key.put(item.name);
                    key.push(0);
                }
            }
        }
    }

    pub fn labels(&self, item: RowItem) -> Vec<String> {
        let label = |column: &Option<Column>| match column {
            Some(column) => column.label(item),
            None => escape::to_text(item.name),
        };
        self.columns.iter().map(label).collect()
    }
}
