//! The records of a `perf.data` file, with those that `perf record -z` packed taken out again.

use std::io;

use zstd::stream::raw::{Decoder, InBuffer, Operation, OutBuffer};

use crate::perf_format::record;
use crate::recording::Input;
use crate::wire::ByteCursor;

const HEADER_LEN: usize = 8;
/// How much is unpacked at a time, however much a compressed record stands for.
const UNPACK_LEN: usize = 256 << 10;

pub struct RawRecord<'a> {
    pub kind: u32,
    pub misc: u16,
    pub body: ByteCursor<'a>,
}

impl<'a> RawRecord<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut body = ByteCursor(bytes);
        let (kind, misc, _size) = (body.u32()?, body.u16()?, body.u16()?);
        Some(Self { kind, misc, body })
    }
}

fn size(bytes: &[u8]) -> Option<usize> {
    ByteCursor(bytes.get(6..)?).u16().map(usize::from)
}

pub struct RawRecords {
    pub input: Input,
    /// Where the records end, unless that is wherever the input does.
    end: Option<u64>,
    /// One zstd stream runs through all compressed records, and so may a record inside them.
    zstd: Decoder<'static>,
    packed: Vec<u8>,
    packed_used: usize,
    unpacked: Vec<u8>,
    unpacked_used: usize,
    /// The size of the record last taken from the input, which is still there.
    lent: u64,
    has_hardware_trace: bool,
    /// Why the records ended early.
    pub fault: Option<String>,
}

impl RawRecords {
    pub fn new(input: Input, end: Option<u64>) -> io::Result<Self> {
        Ok(Self {
            input,
            end,
            zstd: Decoder::new()?,
            packed: Vec::new(),
            packed_used: 0,
            unpacked: Vec::new(),
            unpacked_used: 0,
            lent: 0,
            has_hardware_trace: false,
            fault: None,
        })
    }

    /// The input, just past the latest record.
    pub fn after(&mut self) -> io::Result<&mut Input> {
        self.input.skip(std::mem::take(&mut self.lent))?;
        Ok(&mut self.input)
    }

    /// perf's records have no marker to resume at, so the first damage ends them.
    pub fn next(&mut self) -> io::Result<Option<RawRecord<'_>>> {
        while self.fault.is_none() {
            let position = self.after()?.position();
            let held = &self.unpacked[self.unpacked_used..];
            match size(held) {
                Some(..HEADER_LEN) => return Ok(self.fail("is damaged", position)),
                Some(size) if size <= held.len() => {
                    self.unpacked_used += size;
                    return Ok(RawRecord::parse(
                        &self.unpacked[self.unpacked_used - size..][..size],
                    ));
                }
                _ => match self.unpack() {
                    Ok(true) => continue,
                    Ok(false) => {}
                    Err(_) => return Ok(self.fail("is damaged", position)),
                },
            }
            let header = self.input.peek(HEADER_LEN)?;
            if self.end.map_or(header.is_empty(), |end| position >= end) {
                let is_whole = self.unpacked.is_empty();
                return Ok(if is_whole { None } else { self.fail("is cut short", position) });
            }
            let size = size(header).unwrap_or(HEADER_LEN);
            let bytes = self.input.peek(size)?;
            let Some(mut raw) = RawRecord::parse(bytes).filter(|_| bytes.len() == size) else {
                let what = if size < HEADER_LEN { "is damaged" } else { "is cut short" };
                return Ok(self.fail(what, position));
            };
            self.lent = size as u64;
            let packed = match raw.kind {
                record::COMPRESSED => Some(raw.body.0),
                record::COMPRESSED2 => raw.body.u64().and_then(|len| raw.body.take(len as usize)),
                record::AUXTRACE => {
                    if !std::mem::replace(&mut self.has_hardware_trace, true) {
                        log::warn!(
                            "the file's hardware trace is not read; perf inject --itrace makes samples of it"
                        );
                    }
                    self.lent = self.lent.saturating_add(raw.body.u64().unwrap_or(0));
                    continue;
                }
                _ => return Ok(RawRecord::parse(self.input.peek(size)?)),
            };
            let Some(packed) = packed else { return Ok(self.fail("is damaged", position)) };
            packed.clone_into(&mut self.packed);
            self.packed_used = 0;
        }
        Ok(None)
    }

    /// Unpacks some more, and returns whether it got any further.
    fn unpack(&mut self) -> io::Result<bool> {
        if self.packed.is_empty() {
            return Ok(false);
        }
        self.unpacked.drain(..std::mem::take(&mut self.unpacked_used));
        let held = self.unpacked.len();
        self.unpacked.reserve(UNPACK_LEN);
        let mut packed = InBuffer::around(&self.packed[self.packed_used..]);
        self.zstd.run(&mut packed, &mut OutBuffer::around_pos(&mut self.unpacked, held))?;
        self.packed_used += packed.pos;
        let progressed = packed.pos > 0 || self.unpacked.len() > held;
        if !progressed {
            self.packed.clear();
        }
        Ok(progressed)
    }

    fn fail(&mut self, what: &str, position: u64) -> Option<RawRecord<'_>> {
        self.fault = Some(format!("it {what} at byte {position}: all after that is missing"));
        None
    }
}
