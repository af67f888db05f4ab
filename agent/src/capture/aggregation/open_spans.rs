//! The kernel's table of open spans.

use std::collections::HashMap;
use std::io;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tripline_common::aggregation::{START_IS_RECORDED, action, piece};
use tripline_common::shared::EventCounters;
use tripline_stream::model::record::Record;
use tripline_stream::model::span::SpanCounts;
use zerocopy::IntoBytes;

use crate::capture::shared::SharedMaps;
use crate::capture::{Capture, Error};
use crate::sys::bpf::RawMap;

pub struct OpenSpans {
    table: RawMap,
    capacity: usize,
    shared: Arc<SharedMaps>,
    events: u16,
    /// For each span's number in a key: its start event, and whether it is keyed by its thread.
    starts: HashMap<u32, (u16, bool)>,
    /// Where a value has the record of a start that is held.
    held_at: Option<usize>,
    /// Whether the table was full at the last call of [`Self::make_room`].
    was_full: AtomicBool,
    /// By event: the held starts that were evicted, of which the stream never hears.
    evicted_held: Box<[AtomicU64]>,
}

impl Capture {
    /// The table of open spans, unless the kernel follows none.
    pub fn open_spans(&self) -> Result<Option<OpenSpans>, Error> {
        let (all, mut starts) = (&self.aggregation, HashMap::new());
        for (number, event) in (0..).zip(&self.events) {
            let steps = all.steps.get(&event.ty.name).into_iter().flatten();
            for step in steps.filter(|step| step.action == action::START) {
                starts.insert(step.series, (number, step.pieces[0].kind == piece::THREAD));
            }
        }
        if starts.is_empty() {
            return Ok(None);
        }
        Ok(Some(OpenSpans {
            table: RawMap::new(self.object.map("STARTS").try_clone_to_owned()?)?,
            capacity: all.open_spans() as usize,
            shared: self.shared.clone(),
            events: self.events.len() as u16,
            starts,
            was_full: false.into(),
            evicted_held: self.events.iter().map(|_| 0.into()).collect(),
            held_at: (all.held_len > 0).then_some(size_of::<u64>() + all.labels_len),
        }))
    }
}

fn series(key: &[u8]) -> u32 {
    key.first_chunk().copied().map_or(0, u32::from_ne_bytes)
}

impl OpenSpans {
    /// Tells the kernel that a thread is already in the spans that this event starts.
    pub fn add(&self, event: u16, tid: u32) -> io::Result<()> {
        let mut spans = self.starts.iter().filter(|(_, start)| **start == (event, true));
        spans.try_for_each(|(&series, _)| {
            self.table
                .insert([u64::from(series), tid.into()].as_bytes(), START_IS_RECORDED.as_bytes())
        })
    }

    pub fn holds_starts(&self) -> bool {
        self.held_at.is_some()
    }

    /// Removes and returns those of the starts that the stream has not seen which are wanted.
    pub fn take_held(&self, is_wanted: impl Fn(&Record) -> bool) -> io::Result<Vec<u8>> {
        let (Some(at), mut found) = (self.held_at, Vec::new()) else { return Ok(Vec::new()) };
        self.table.for_each_sum(|key, words| {
            let is_held = words[0] & START_IS_RECORDED == 0;
            let start = Record::parse(&words.as_bytes()[at..]);
            let start = start.filter(|start| is_held && is_wanted(start));
            found.extend(start.map(|start| (key.to_vec(), start.bytes.to_vec())));
        })?;
        // One that cannot be removed has ended meanwhile.
        found.retain(|(key, _)| self.table.remove(key).is_ok());
        Ok(found.into_iter().flat_map(|(_, start)| start).collect())
    }

    /// By event: what the kernel did with spans that the stream does not tell of.
    pub fn counts(&self) -> Vec<SpanCounts> {
        let of_event = |event| {
            let total = |offset| self.shared.total(event, offset);
            SpanCounts {
                filtered: total(offset_of!(EventCounters, spans_filtered)),
                unfinished: total(offset_of!(EventCounters, spans_replaced)),
                evicted: self.evicted_held[usize::from(event)].load(SeqCst),
                discarded: total(offset_of!(EventCounters, spans_discarded)),
                emitted: 0,
            }
        };
        (0..self.events).map(of_event).collect()
    }

    /// The starts of this event that the kernel's histograms lack, for want of room.
    pub fn unmeasured(&self, event: u16) -> u64 {
        self.shared.total(event, offset_of!(EventCounters, spans_evicted))
    }

    fn start_event(&self, key: &[u8]) -> u16 {
        self.starts.get(&series(key)).map_or(0, |&(event, _)| event)
    }

    /// Counts the open spans by their start events.
    pub fn open(&self) -> io::Result<HashMap<u16, u64>> {
        let mut open = HashMap::new();
        self.table.for_each_sum(|key, _| *open.entry(self.start_event(key)).or_default() += 1)?;
        Ok(open)
    }

    /// Starts that never end would keep the table full for good. So if it is full at two calls in
    /// a row, this evicts the older half. A burst that passes costs no open span its place.
    pub fn make_room(&self) -> io::Result<()> {
        let mut open = Vec::new();
        self.table.for_each_sum(|key, words| open.push((words[0], key.to_vec())))?;
        let is_full = open.len() > self.capacity / 16 * 15;
        if !(self.was_full.swap(is_full, SeqCst) && is_full) {
            return Ok(());
        }
        open.sort_unstable_by_key(|(start, _)| start & !START_IS_RECORDED);
        open.truncate(open.len() / 2);
        // One that cannot be removed has ended meanwhile.
        for (start, key) in open.iter().filter(|(_, key)| self.table.remove(key).is_ok()) {
            let event = self.start_event(key);
            self.shared
                .counter(0, event, offset_of!(EventCounters, spans_evicted))
                .fetch_add(1, SeqCst);
            let was_held = self.holds_starts() && start & START_IS_RECORDED == 0;
            self.evicted_held[usize::from(event)].fetch_add(was_held.into(), SeqCst);
        }
        self.was_full.store(false, SeqCst);
        Ok(())
    }
}
