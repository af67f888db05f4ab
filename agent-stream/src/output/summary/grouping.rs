//! From a record or a span to its row.

use super::Error;
use super::number::Number;
use crate::decode;
use crate::decode::put::Put;
use crate::decode::{FlagDecoder, Key, Value, escape, plain};
use crate::model::catalog::{Catalog, EventType};
use crate::model::record::Record;
use crate::model::task_field::TaskField;

/// Groups by the name of the event, or of the span.
pub const EVENT: &str = "event";

/// An event, which is both ends, or a span.
#[derive(Clone, Copy)]
pub struct Item<'a> {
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
        let fields = catalog.events.iter().flat_map(|it| &it.fields).map(|it| it.name.as_str());
        let mut known = Vec::from_iter(std::collections::BTreeSet::from_iter(fields));
        known.extend([TaskField::NAMES, EVENT]);
        Err(Error::NoField { name: name.into(), known: known.join(", ") })
    }

    pub fn has_numbers(&self) -> bool {
        self.0.iter().flatten().any(|(key, _)| key.is_number())
    }

    /// A span's start is asked first.
    #[inline]
    fn find<'a>(&self, item: Item<'a>) -> Option<(&(Key, Option<FlagDecoder>), &'a Record<'a>)> {
        [item.start, item.end].into_iter().find_map(|record| {
            Some((self.0.get(usize::from(record.header.event))?.as_ref()?, record))
        })
    }

    /// `None` if the item has no such field, and `Some(None)` if it holds no number.
    #[inline]
    pub fn number(&self, item: Item) -> Option<Option<Number>> {
        let ((key, _), record) = self.find(item)?;
        key.is_number().then(|| Number::of(key.value(record)))
    }

    fn label(&self, item: Item) -> String {
        let Some(((key, decoder), record)) = self.find(item) else { return "-".into() };
        let (mut out, mut name) = (Vec::new(), Vec::new());
        match key.value(record) {
            Value::Text { bytes: bytes @ [_, ..], cut: false } => escape::text(&mut out, bytes),
            value => plain::put(&mut out, value),
        }
        if decoder.as_ref().is_some_and(|it| it.put(&mut name, record)) {
            out.extend(b" (".iter().chain(&name).chain(b")"));
        }
        String::from_utf8_lossy(&out).into_owned()
    }
}

/// The columns of `--by`.
pub struct Grouping {
    pub titles: Vec<String>,
    /// `None` is [`EVENT`].
    columns: Vec<Option<Column>>,
}

impl Grouping {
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
    pub fn identify(&self, key: &mut Vec<u8>, item: Item) {
        key.clear();
        for column in &self.columns {
            match column.as_ref().map(|it| it.find(item)) {
                Some(Some(((it, _), record))) => _ = it.put_identity(key, record),
                Some(None) => key.push(u8::MAX),
                None => {
                    key.put(item.name);
                    key.push(0);
                }
            }
        }
    }

    pub fn labels(&self, item: Item) -> Vec<String> {
        let label = |column: &Option<Column>| match column {
            Some(column) => column.label(item),
            None => escape::to_text(item.name),
        };
        self.columns.iter().map(label).collect()
    }
}
