//! What a `perf.data` file says of itself: its events, their formats and the host.

use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;

use super::records::RawRecords;
use super::sample::Attribute;
use crate::model::record::until_nul;
use crate::perf_format::{PIPE_HEADER_LEN, TRACING_MAGIC, UPDATE_NAME, feature, record};
use crate::recording::{Error, Input};
use crate::wire::ByteCursor;

const FILE_HEADER_LEN: usize = 104;
/// The formats, with the kernel's symbols beside them in old files, are the largest.
const MAX_SECTION_LEN: u64 = 32 << 20;
const DAMAGED: Error = Error::Perf("its description of its events is cut short or damaged");
/// This `misc` bit of a build id's record says that the id's length follows it.
const HAS_LENGTH: u16 = 1 << 15;

#[derive(Default)]
pub struct PerfMetadata {
    pub attributes: Vec<Attribute>,
    /// The position in `attributes` of each id that samples carry.
    pub ids: HashMap<u64, usize>,
    pub names: HashMap<usize, String>,
    /// Each tracepoint's system and format, by its id.
    pub formats: HashMap<u64, (String, String)>,
    pub build_ids: HashMap<Vec<u8>, Vec<u8>>,
    pub host: String,
    pub kernel: String,
    pub arch: String,
    /// The offset is zero unless the file was recorded with `-k`.
    pub wall_offset: i64,
    is_from_simpleperf: bool,
    /// Whether the file ends before something that it promises.
    is_cut_short: bool,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(until_nul(bytes)).into()
}

fn sized_text(from: &mut ByteCursor) -> Option<String> {
    let len = from.u32()?;
    from.take(len as usize).map(text)
}

/// Reads a section, or returns `None` if the input ends first.
fn section(input: &mut Input, offset: u64, len: u64) -> Result<Option<Vec<u8>>, Error> {
    if len > MAX_SECTION_LEN || offset.saturating_add(len) > input.size().unwrap_or(0) {
        return Ok(None);
    }
    input.seek(offset)?;
    Ok(Some(input.peek(len as usize)?.to_vec()))
}

impl PerfMetadata {
    /// Leaves the records at the first that the kernel wrote.
    pub fn read(mut input: Input) -> Result<(Self, RawRecords), Error> {
        let mut metadata = Self::default();
        let header_len =
            input.peek(16)?.get(8..).and_then(|bytes| ByteCursor(bytes).u64()).ok_or(DAMAGED)?;
        let records = if header_len == PIPE_HEADER_LEN {
            input.skip(PIPE_HEADER_LEN)?;
            let mut records = RawRecords::new(input, None)?;
            metadata.read_preamble(&mut records)?;
            records
        } else {
            let end = metadata.read_sections(&mut input)?;
            RawRecords::new(input, Some(end))?
        };
        if metadata.attributes.is_empty() { Err(DAMAGED) } else { Ok((metadata, records)) }
    }

    fn read_preamble(&mut self, records: &mut RawRecords) -> Result<(), Error> {
        // The file counts as cut short until a record of the kernel's shows that the preamble is
        // whole.
        self.is_cut_short = true;
        loop {
            match ByteCursor(records.after()?.peek(4)?).u32() {
                Some(record::COMPRESSED | record::COMPRESSED2 | ..record::ATTR) => {
                    self.is_cut_short = false;
                    return Ok(());
                }
                None => return Ok(()),
                _ => {}
            }
            let Some(mut raw) = records.next()? else { return Ok(()) };
            let body = &mut raw.body;
            let understood = match raw.kind {
                record::ATTR => Attribute::read(body).map(|attribute| self.add(attribute, body.0)),
                record::FEATURE => body.u64().and_then(|feature| self.feature(feature, body)),
                record::BUILD_ID => self.build_id(raw.misc, body),
                record::EVENT_UPDATE => self.update(body),
                record::TRACING_DATA => {
                    let len = u64::from(body.u32().ok_or(DAMAGED)?);
                    let input = records.after()?;
                    let read = self
                        .tracing(&mut ByteCursor(input.peek(len.min(MAX_SECTION_LEN) as usize)?));
                    input.skip(len)?;
                    read
                }
                _ => Some(()),
            };
            understood.ok_or(DAMAGED)?;
        }
    }

    /// Returns where the records end.
    fn read_sections(&mut self, input: &mut Input) -> Result<u64, Error> {
        if input.size().is_none() {
            return Err(Error::Perf("it was not written for a pipe; name the file itself"));
        }
        let mut header = ByteCursor(input.peek(FILE_HEADER_LEN)?);
        let [_, _, entry_len, entries_at, entries_len, data_at, data_len, _, _, features, _, own] =
            header.words().ok_or(DAMAGED)?;
        // simpleperf numbers its own sections from 128, which perf's do not reach.
        self.is_from_simpleperf = own != 0;
        if data_len == 0 {
            return Err(Error::Perf("perf record is still writing it, or was killed"));
        } else if features >> feature::DIR_FORMAT & 1 == 1 {
            return Err(Error::Perf("it is from perf record --threads; merge it with perf inject"));
        }
        let entries = section(input, entries_at, entries_len)?.ok_or(DAMAGED)?;
        for entry in entries.chunks((entry_len as usize).max(1)) {
            let (attribute, ids) = entry.split_last_chunk::<16>().ok_or(DAMAGED)?;
            let [ids_at, ids_len] = ByteCursor(ids).words().ok_or(DAMAGED)?;
            let known = self.ids.len();
            let ids = section(input, ids_at, ids_len)?.ok_or(DAMAGED)?;
            self.add(Attribute::read(&mut ByteCursor(attribute)).ok_or(DAMAGED)?, &ids);
            // Ids are unique, which also bounds how much of them is read.
            (self.ids.len() == known + ids.len() / 8).then_some(()).ok_or(DAMAGED)?;
        }
        let end = data_at.saturating_add(data_len);
        let table = section(input, end, 16 * u64::from(features.count_ones()))?.unwrap_or_default();
        self.is_cut_short = features != 0 && table.is_empty();
        let present = (0..64).filter(|bit| features >> bit & 1 == 1);
        for (feature, place) in present.zip(table.chunks(16)) {
            let [offset, len] = ByteCursor(place).words().ok_or(DAMAGED)?;
            match section(input, offset, len)? {
                Some(bytes) => self.feature(feature, &mut ByteCursor(&bytes)).ok_or(DAMAGED)?,
                None => self.is_cut_short |= len <= MAX_SECTION_LEN,
            }
        }
        input.seek(data_at.min(input.size().unwrap_or(0)))?;
        Ok(end)
    }

    fn add(&mut self, attribute: Attribute, ids: &[u8]) {
        let ids = ids.as_chunks().0.iter().map(|&id| u64::from_le_bytes(id));
        self.ids.extend(ids.map(|id| (id, self.attributes.len())));
        self.attributes.push(attribute);
    }

    fn update(&mut self, body: &mut ByteCursor) -> Option<()> {
        if let [UPDATE_NAME, id] = body.words()? {
            self.names.insert(*self.ids.get(&id)?, text(body.0));
        }
        Some(())
    }

    fn feature(&mut self, feature: u64, body: &mut ByteCursor) -> Option<()> {
        match feature {
            _ if body.0.is_empty() => {}
            feature::TRACING_DATA => self.tracing(body)?,
            feature::HOSTNAME => self.host = sized_text(body)?,
            feature::OS_RELEASE => self.kernel = sized_text(body)?,
            feature::ARCH => self.arch = sized_text(body)?,
            feature::BUILD_ID => {
                while let Some((_, misc, size)) =
                    (|| Some((body.u32()?, body.u16()?, body.u16()?)))()
                {
                    self.build_id(misc, &mut ByteCursor(body.take(size.checked_sub(8)?.into())?))?;
                }
            }
            feature::EVENT_DESC => {
                let (events, attribute_len) = (body.u32()?, body.u32()?);
                for position in 0..events as usize {
                    body.take(attribute_len as usize)?;
                    let ids = body.u32()?;
                    self.names.insert(position, sized_text(body)?);
                    body.take(8 * ids as usize)?;
                }
            }
            feature::CLOCK_DATA => {
                let [_, wall, clock] = body.words()?;
                self.wall_offset = wall.wrapping_sub(clock) as i64;
            }
            _ => {}
        }
        Some(())
    }

    fn build_id(&mut self, misc: u16, body: &mut ByteCursor) -> Option<()> {
        let (_pid, id) = (body.u32()?, body.array::<24>()?);
        let len = if misc & HAS_LENGTH != 0 { id[20].min(20) } else { 20 };
        self.build_ids.insert(until_nul(body.0).to_vec(), id[..len.into()].to_vec());
        Some(())
    }

    fn tracing(&mut self, body: &mut ByteCursor) -> Option<()> {
        (body.array()? == TRACING_MAGIC).then_some(())?;
        let (_version, _byte_order_and_sizes) = (body.string()?, body.take(6)?);
        for _ring_header in 0..2 {
            body.string()?;
            body.sized()?;
        }
        for _ftrace_format in 0..body.u32()? {
            body.sized()?;
        }
        for _ in 0..body.u32()? {
            let system = text(body.string().filter(|name| name.len() < 256)?);
            for _ in 0..body.u32()? {
                let format = text(body.sized()?);
                if let Ok(parsed) = crate::decode::format::parse(&format) {
                    self.formats.insert(parsed.id.into(), (system.clone(), format));
                }
            }
        }
        Some(())
    }

    pub fn why_no_format(&self) -> &'static str {
        if self.is_from_simpleperf {
            "it is from simpleperf, whose tracepoint formats Tripline does not read; use simpleperf report"
        } else if self.is_cut_short {
            "it is cut short before its tracepoints' formats"
        } else {
            "it holds no readable format for one of its tracepoints"
        }
    }

    pub fn format_of(&self, attribute: &Attribute) -> Option<&(String, String)> {
        self.formats.get(&attribute.config).filter(|_| attribute.kind == abi::PERF_TYPE_TRACEPOINT)
    }
}
