//! `--queue-debug`, in the words of perf's ordered-events diagnostics.

use std::fmt;

use log::info;

use super::Flush;
use crate::model::record::Records;

struct Time(u64);

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "\t[{:13}.{:06}]", self.0 / 1_000_000_000, self.0 % 1_000_000_000 / 1000)
    }
}

#[cold]
pub fn growth(allocated: usize, capacity: usize) {
    info!("alloc size {allocated}B, max {capacity}B");
}

#[cold]
pub fn queued(records: &[u8], held: usize) {
    for (record, held) in Records::new(records).zip(held + 1..) {
        info!("{} queue_event nr_events {held}", Time(record.header.ts));
    }
}

#[cold]
pub fn before_flush(flush: Flush, held: usize, limit: u64, newest: u64) {
    let kind = match flush {
        Flush::Round { .. } => "ROUND",
        Flush::Half => "HALF",
        Flush::Final => "FINAL",
    };
    info!("ordered_events_flush {kind}, nr_events {held}");
    info!("{} next_flush", Time(if flush == Flush::Final { newest } else { limit }));
    info!("{} max_timestamp", Time(newest));
    if let Flush::Round { watermark, held_by } = flush {
        info!("{} watermark, held by cpu {held_by}", Time(watermark));
    }
}

#[cold]
pub fn after_flush(held: usize, newest: u64, last_flushed: u64) {
    info!("ordered_events_flush nr_events {held}");
    info!("{} next_flush", Time(newest));
    info!("{} last_flush", Time(last_flushed));
}
