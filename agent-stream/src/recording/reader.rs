//! Replays a recording, and every intact part of a damaged one.

use std::ops::{Range, RangeInclusive};
use std::{fmt, io};

use super::chunk::{ChunkHeader, FILE_HEADER_LEN, MAGIC, MAX_LEN, VERSION, kind};
use super::decode::ChunkDecoder;
use super::input::Input;
use super::scanner::Scanner;
use super::{Error, Replay, Seconds, schema};
use crate::loss::{Cause, Gap, Summary};
use crate::model::catalog::Catalog;
use crate::model::stream::Block;

pub struct Reader {
    scanner: Scanner,
    decoder: ChunkDecoder,
    catalog: Catalog,
    summary: Option<Summary>,
    wanted: RangeInclusive<u64>,
    /// Where the latest good chunk ended: in the file, in records, and in time.
    good_until: u64,
    records: u64,
    latest: Option<(u64, i64)>,
    /// The block that follows the gaps just returned.
    waiting: Option<Block>,
    faults: super::Faults,
    ended: bool,
}

impl Reader {
    pub fn open(mut input: Input) -> Result<Self, Error> {
        let head = input.peek(FILE_HEADER_LEN)?;
        let unknown_format = Error::for_unknown_format(head);
        let version = head.strip_prefix(&MAGIC).and_then(|rest| rest.try_into().ok());
        let version = version.map(u32::from_le_bytes).filter(|&version| version != 0);
        if let Some(version) = version.filter(|&version| version > VERSION) {
            return Err(Error::Newer(version));
        }
        let good_until = if version.is_some() { FILE_HEADER_LEN as u64 } else { 0 };
        input.skip(good_until)?;
        let mut scanner = Scanner::new(input);
        if version.is_none() && scanner.header(MAX_LEN as u64)?.is_none() {
            return Err(unknown_format);
        }
        let mut decoder = ChunkDecoder::default();
        let catalog = find_catalog(&mut scanner, &mut decoder)?.ok_or(Error::NoCatalog)?;
        if scanner.input.position() != good_until && scanner.input.size().is_some() {
            scanner.input.seek(good_until)?;
        }
        Ok(Self {
            scanner,
            decoder,
            catalog,
            summary: None,
            wanted: 0..=u64::MAX,
            good_until,
            records: 0,
            latest: None,
            waiting: None,
            faults: super::Faults::default(),
            ended: false,
        })
    }

    fn wants(&self, from: u64, to: u64) -> bool {
        from <= *self.wanted.end() && to >= *self.wanted.start()
    }

    /// Whether the chunk is good. Its records, if they are wanted, are left in `waiting`.
    fn read_chunk(&mut self, header: &ChunkHeader) -> io::Result<bool> {
        if header.records_before < self.records {
            return Ok(false);
        }
        if header.kind == kind::RECORDS && !self.wants(header.earliest.get(), header.latest.get()) {
            return Ok(true);
        }
        let Some(body) = self.scanner.body(header)? else { return Ok(false) };
        Ok(match header.kind.get() {
            kind::RECORDS => {
                self.waiting = self.decoder.block(header, body, self.catalog.events.len());
                self.waiting.is_some()
            }
            kind::SUMMARY => {
                let json = self.decoder.content(header, body);
                self.summary = json.and_then(|json| schema::read_summary(json, &self.catalog));
                self.summary.is_some()
            }
            _ => true,
        })
    }

    /// Notes what lies between the latest good chunk and `next`, which starts at `position`, and
    /// returns gaps if records may have been there.
    fn account(&mut self, position: u64, next: Option<&ChunkHeader>) -> Option<Block> {
        let following = next.filter(|header| header.kind == kind::RECORDS);
        let first = self.waiting.as_ref().and_then(|block| block.records().next());
        let before =
            first.map(|record| record.header.ts).or(following.map(|chunk| chunk.earliest.get()));
        let damage = Damage {
            bytes: self.good_until..position,
            records: match next {
                Some(header) => Some(header.records_before.get() - self.records),
                None => self.summary.as_ref().map(|_| 0),
            },
            after: self.latest.map(|(ts, _)| ts),
            before,
        };
        let is_whole = damage.bytes.is_empty() && damage.records == Some(0);
        if is_whole || !self.wants(damage.after.unwrap_or(0), before.unwrap_or(u64::MAX)) {
            return None;
        }
        self.faults.add(&damage);
        let from = damage.after.or(before).filter(|_| damage.records != Some(0))?;
        let (ts, mut records) = (before.unwrap_or(from), Vec::new());
        let from = from.min(ts);
        for event in 0..self.catalog.events.len() as u16 {
            Gap { from, ts, cpu: None, event, count: None, cause: Cause::Damaged }
                .write(&mut records);
        }
        let wall_offset = following
            .map(|chunk| chunk.wall_offset.get())
            .or(self.latest.map(|latest| latest.1))?;
        Some(Block { records: records.into(), wall_offset, frames: Vec::new() })
    }
}

impl Replay for Reader {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn skip_outside(&mut self, wanted: RangeInclusive<u64>) {
        self.wanted = wanted;
    }

    fn next_block(&mut self) -> Result<Option<Block>, Error> {
        while self.waiting.is_none() && !self.ended {
            let header = self.scanner.header(u64::MAX)?;
            let position = self.scanner.input.position();
            let Some(header) = header else {
                self.ended = true;
                return Ok(self.account(position, None));
            };
            if !self.read_chunk(&header)? {
                self.scanner.skip_damaged_chunk()?;
                continue;
            }
            let gaps = self.account(position, Some(&header));
            self.scanner.skip_chunk(&header)?;
            self.good_until = self.scanner.input.position();
            self.records = header.records_before.get().saturating_add(header.records.get().into());
            if header.kind == kind::RECORDS {
                self.latest = Some((header.latest.get(), header.wall_offset.get()));
            }
            if gaps.is_some() {
                return Ok(gaps);
            }
        }
        Ok(self.waiting.take())
    }

    fn input(&self) -> &Input {
        &self.scanner.input
    }

    fn summary(&self) -> Option<&Summary> {
        self.summary.as_ref()
    }

    fn faults(&self) -> &super::Faults {
        &self.faults
    }
}

/// Stops at the first catalog that can be read, without consuming it.
fn find_catalog(scanner: &mut Scanner, decoder: &mut ChunkDecoder) -> io::Result<Option<Catalog>> {
    while let Some(header) = scanner.header(u64::MAX)? {
        let Some(body) = scanner.body(&header)? else {
            scanner.skip_damaged_chunk()?;
            continue;
        };
        if header.kind == kind::CATALOG
            && let Some(catalog) = decoder.content(&header, body).and_then(schema::read_catalog)
        {
            return Ok(Some(catalog));
        }
        scanner.skip_chunk(&header)?;
    }
    Ok(None)
}

struct Damage {
    bytes: Range<u64>,
    /// `None` at the end of a file that has no summary.
    records: Option<u64>,
    after: Option<u64>,
    before: Option<u64>,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Range { start, end } = self.bytes;
        match self.records {
            None => write!(f, "it was cut short: the summary and any events are missing")?,
            Some(0) => return write!(f, "bytes {start} to {end} are damaged; they held no event"),
            Some(records) if start == end => {
                write!(f, "a part was removed at byte {start}: {records} records are missing")?;
            }
            Some(records) => {
                write!(f, "bytes {start} to {end} are damaged: {records} records are missing")?;
            }
        }
        match (self.after.map(Seconds), self.before.map(Seconds)) {
            (Some(after), Some(before)) => write!(f, " between {after} and {before}"),
            (Some(after), None) => write!(f, " after {after}"),
            (None, Some(before)) => write!(f, " before {before}"),
            (None, None) => Ok(()),
        }
    }
}
