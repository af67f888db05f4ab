//! Bounds-checked views of records, and a way to write them.

use tripline_common::record::{
    COMM_LEN, GapPayload, HEADER_LEN, Header, MAX_RECORD_LEN, SECTION_HEADER_LEN, SectionHeader,
    meta, padded, state,
};
use zerocopy::{FromBytes, IntoBytes};

use super::counts::{Cause, Gap};

const ANY_CPU: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub header: Header,
    /// The whole record, its header included.
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Section<'a> {
    pub kind: u16,
    pub index: u16,
    pub state: u16,
    pub data: &'a [u8],
}

impl<'a> Section<'a> {
    pub fn whole(kind: u16, index: u16, data: &'a [u8]) -> Self {
        Self { kind, index, state: state::WHOLE, data }
    }
}

/// Returns `None` for a CPU or an id that an imported file did not give.
#[inline]
pub fn known(number: u32) -> Option<u32> {
    Some(number).filter(|&number| number != u32::MAX)
}

/// The bytes before the first NUL.
#[inline]
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// Zeroes all that follows the first NUL.
#[inline]
pub fn scrub_text(text: &mut [u8]) {
    if let Some(end) = text.iter().position(|&byte| byte == 0) {
        text[end..].fill(0);
    }
}

impl<'a> Record<'a> {
    /// The record at the start of `bytes`, unless its sizes contradict each other.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        let bytes = bytes.get(..header.size.into())?;
        (HEADER_LEN + padded(header.payload_len.into()) <= bytes.len())
            .then_some(Self { header, bytes })
    }

    #[inline]
    pub fn is_meta(&self) -> bool {
        self.header.event >= meta::SPAN_ONLY
    }

    #[inline]
    pub fn comm(&self) -> &[u8] {
        until_nul(&self.header.comm)
    }

    /// The task's name with zeroes after its NUL, so that equal names compare equal.
    #[inline]
    pub fn padded_comm(&self) -> [u8; COMM_LEN] {
        let mut comm = self.header.comm;
        scrub_text(&mut comm);
        comm
    }

    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        &self.bytes[HEADER_LEN..][..self.header.payload_len.into()]
    }

    #[inline]
    pub fn sections(&self) -> impl Iterator<Item = Section<'a>> + use<'a> {
        let mut rest = &self.bytes[HEADER_LEN + padded(self.header.payload_len.into())..];
        std::iter::from_fn(move || {
            let (SectionHeader { kind, index, state, len }, body) =
                SectionHeader::read_from_prefix(rest).ok()?;
            let data = body.get(..len.into())?;
            rest = body.get(padded(data.len())..).unwrap_or_default();
            Some(Section { kind, index, state, data })
        })
    }

    #[inline]
    pub fn section(&self, kind: u16, index: u16) -> Option<Section<'a>> {
        self.sections().find(|section| section.kind == kind && section.index == index)
    }

    /// The gap that ends here.
    pub fn gap(&self) -> Option<Gap> {
        self.gap_payload(meta::GAP)
    }

    /// The gap that starts here. Its own record follows at its end.
    pub fn gap_ahead(&self) -> Option<Gap> {
        self.gap_payload(meta::GAP_AHEAD).map(|gap| Gap { from: gap.ts, ts: gap.from, ..gap })
    }

    fn gap_payload(&self, event: u16) -> Option<Gap> {
        if self.header.event != event {
            return None;
        }
        let payload = GapPayload::read_from_bytes(self.payload()).ok()?;
        Some(Gap {
            from: payload.from,
            ts: self.header.ts,
            cpu: Some(self.header.cpu).filter(|&cpu| cpu != ANY_CPU),
            event: payload.event.try_into().ok()?,
            count: Some(payload.count).filter(|&count| count != GapPayload::UNCOUNTED),
            cause: Cause::from_repr(payload.cause)?,
        })
    }
}

/// Walks records laid end to end, and stops at the first malformed one.
#[derive(Clone)]
pub struct Records<'a>(&'a [u8]);

impl<'a> Records<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Record<'a>;

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let record = Record::parse(self.0)?;
        self.0 = &self.0[record.bytes.len()..];
        Some(record)
    }
}

/// Appends one record to a buffer, and keeps its sizes right.
pub struct RecordWriter<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
    header: Header,
}

impl<'a> RecordWriter<'a> {
    pub fn new(out: &'a mut Vec<u8>, mut header: Header, payload: &[u8]) -> Self {
        let payload = &payload[..payload.len().min(MAX_RECORD_LEN - HEADER_LEN)];
        header.payload_len = payload.len() as u16;
        let mut writer = Self { start: out.len(), out, header };
        writer.append(header.as_bytes(), payload);
        writer
    }

    /// Data that would outgrow the record is cut, and marked so.
    pub fn section(&mut self, section: Section) -> &mut Self {
        let used = usize::from(self.header.size) + SECTION_HEADER_LEN;
        if let Some(room) = MAX_RECORD_LEN.checked_sub(used) {
            let data = &section.data[..section.data.len().min(room)];
            let state = if data.len() < section.data.len() { state::CUT } else { section.state };
            let (kind, index, len) = (section.kind, section.index, data.len() as u16);
            self.append(SectionHeader { kind, index, state, len }.as_bytes(), data);
        }
        self
    }

    fn append(&mut self, head: &[u8], data: &[u8]) {
        self.out.extend_from_slice(head);
        self.out.extend_from_slice(data);
        let size = padded(self.out.len() - self.start);
        self.out.resize(self.start + size, 0);
        self.header.size = size as u16;
        self.out[self.start..][..HEADER_LEN].copy_from_slice(self.header.as_bytes());
    }
}

impl Gap {
    pub fn write(&self, out: &mut Vec<u8>) {
        self.write_as(meta::GAP, out);
    }

    pub fn write_ahead(&self, out: &mut Vec<u8>) {
        Self { from: self.ts, ts: self.from, ..*self }.write_as(meta::GAP_AHEAD, out);
    }

    fn write_as(&self, event: u16, out: &mut Vec<u8>) {
        let cpu = self.cpu.unwrap_or(ANY_CPU);
        let header = Header { ts: self.ts, event, cpu, ..Header::default() };
        let payload = GapPayload {
            from: self.from,
            count: self.count.unwrap_or(GapPayload::UNCOUNTED),
            event: self.event.into(),
            cause: self.cause as u32,
        };
        RecordWriter::new(out, header, payload.as_bytes());
    }
}
