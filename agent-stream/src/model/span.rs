//! A pair of events, carried in a block as one record.

use tripline_common::record::{Header, flag, meta};
use zerocopy::{FromBytes, IntoBytes};

pub use super::counts::SpanCounts;
use super::record::{Record, RecordWriter, Section};

/// The event number of a span's record. Its header is the start's, with the end's time.
pub const SPAN: u16 = meta::FIRST + 16;
/// The event number of a span with no end. Its payload is its duration, and whether it exited.
pub const UNFINISHED: u16 = SPAN + 1;
/// The event number of a record that adds to one `--span`'s counts.
const COUNTS: u16 = SPAN + 2;
/// The largest record that can be an end of a span.
pub const MAX_END_LEN: usize = 32_000;

const NAME: u16 = 32;
const START: u16 = 33;
const END: u16 = 34;

#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub name: &'a [u8],
    /// Its `FRAMES`, like the end's, index the block that holds the span.
    pub start: Record<'a>,
    pub end: Record<'a>,
}

impl Span<'_> {
    pub fn duration(&self) -> u64 {
        self.end.header.ts.saturating_sub(self.start.header.ts)
    }

    /// Whether its start was seen. If not, it lasted longer than its duration says.
    pub fn is_whole(&self) -> bool {
        self.start.header.flags & flag::IN_PROGRESS == 0
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let (start, end) = (self.start.header, self.end.header);
        let flags = start.flags | end.flags & (flag::LATE | flag::UNDECIDED | flag::KERNEL_MODE);
        let header = Header { ts: end.ts, event: SPAN, flags, ..start };
        RecordWriter::new(out, header, &[])
            .section(Section::whole(START, 0, self.start.bytes))
            .section(Section::whole(END, 0, self.end.bytes))
            .section(Section::whole(NAME, 0, self.name));
    }
}

/// A span that was open when its stream ended, or that its thread left behind.
#[derive(Clone, Copy, Debug)]
pub struct Unfinished<'a> {
    pub name: &'a [u8],
    pub start: Record<'a>,
    pub duration: u64,
    /// Its thread exited or ran a new program, and `duration` counts up to then.
    pub has_exited: bool,
}

impl Unfinished<'_> {
    pub fn write(&self, ts: u64, out: &mut Vec<u8>) {
        let header = Header { ts, event: UNFINISHED, ..self.start.header };
        RecordWriter::new(out, header, [self.duration, self.has_exited.into()].as_bytes())
            .section(Section::whole(START, 0, self.start.bytes))
            .section(Section::whole(NAME, 0, self.name));
    }
}

impl<'a> Record<'a> {
    /// The hit that this stands for, if it is in the stream only to start or end a span.
    #[inline]
    pub fn span_only(&self) -> Option<Self> {
        let event = meta::span_only(self.header.event)?;
        Some(Self { header: Header { event, ..self.header }, ..*self })
    }

    pub fn unfinished(&self) -> Option<Unfinished<'a>> {
        (self.header.event == UNFINISHED).then_some(())?;
        let [duration, exited] = <[u64; 2]>::read_from_bytes(self.payload()).ok()?;
        let mut sections = self.sections();
        let start = Record::parse(sections.next()?.data)?;
        Some(Unfinished { start, name: sections.next()?.data, duration, has_exited: exited != 0 })
    }

    pub fn span(&self) -> Option<Span<'a>> {
        if self.header.event != SPAN {
            return None;
        }
        let mut sections = self.sections();
        let start = Record::parse(sections.next()?.data)?;
        let end = Record::parse(sections.next()?.data)?;
        Some(Span { start, end, name: sections.next()?.data })
    }
}

impl SpanCounts {
    fn counts(&self) -> [u64; 5] {
        [self.emitted, self.filtered, self.discarded, self.evicted, self.unfinished]
    }

    /// Writes what has been added since `earlier`.
    pub fn write_since(&self, earlier: &Self, name: &str, ts: u64, out: &mut Vec<u8>) {
        let added: [_; 5] = std::array::from_fn(|at| self.counts()[at] - earlier.counts()[at]);
        RecordWriter::new(out, Header { ts, event: COUNTS, ..Header::default() }, added.as_bytes())
            .section(Section::whole(NAME, 0, name.as_bytes()));
    }

    /// Reads the span's name and the counts from a record that [`Self::write_since`] wrote.
    pub fn read<'a>(record: &Record<'a>) -> Option<(&'a [u8], Self)> {
        (record.header.event == COUNTS).then_some(())?;
        let [emitted, filtered, discarded, evicted, unfinished] =
            FromBytes::read_from_bytes(record.payload()).ok()?;
        let name = record.section(NAME, 0)?.data;
        Some((name, Self { emitted, filtered, discarded, evicted, unfinished }))
    }
}
