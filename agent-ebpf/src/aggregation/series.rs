//! The maps of counts and of histograms, by series and labels.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated::{bpf_map_lookup_elem, bpf_map_update_elem};
use tripline_common::aggregation::{AggregationStep, BUCKETS, Histogram, bucket, scratch};

use super::gather::{clear, word};
use crate::asm::opaque;
use crate::map_ptr::{MapPtr, atomic_add, set};
use crate::maps::{COUNTS, HISTOGRAMS, raw};
use crate::record::draft::Draft;

#[unsafe(no_mangle)]
static EMPTY: Histogram = Histogram { sum: 0, buckets: [0; BUCKETS] };

#[inline(always)]
pub fn lookup<M>(map: &'static M, key: MapPtr<u64>) -> Option<MapPtr<u64>> {
    // SAFETY: the verifier checks the key's room.
    let value = unsafe { bpf_map_lookup_elem(raw(map), key.raw()) };
    // SAFETY: it comes from a lookup, and nothing borrows these maps' values.
    (!value.is_null()).then_some(unsafe { MapPtr::new(value.cast()) })
}

#[inline(always)]
pub fn insert<M, T>(map: &'static M, key: MapPtr<u64>, value: *const T, flags: u32) -> i64 {
    // SAFETY: the verifier checks the room of both.
    unsafe { bpf_map_update_elem(raw(map), key.raw(), value.cast(), flags.into()) as i32 as i64 }
}

/// This CPU's value for the labels in the scratch area; for the overflow, if the map is full.
#[inline(always)]
fn cell<M>(draft: Draft, map: &'static M, step: &AggregationStep) -> Option<MapPtr<u64>> {
    let key = word(draft, scratch::SERIES);
    set(key, step.series.into());
    if let Some(cell) = lookup(map, key) {
        return Some(cell);
    }
    insert(map, key, &raw const EMPTY, BPF_NOEXIST);
    if let Some(cell) = lookup(map, key) {
        return Some(cell);
    }
    clear(draft, scratch::SERIES, setting!(aggregation.label_words));
    set(key, u64::from(step.series) | 1 << 32);
    lookup(map, key)
}

#[inline(always)]
pub fn measure(draft: Draft, step: &AggregationStep, value: u64, size: u64) {
    if let Some(cell) = cell(draft, &HISTOGRAMS, step) {
        atomic_add(cell, value as i64);
        atomic_add(cell.offset(1 + opaque(bucket(size)).min(BUCKETS - 1)), 1);
    }
}

#[inline(always)]
pub fn count(draft: Draft, step: &AggregationStep) {
    if let Some(count) = cell(draft, &COUNTS, step) {
        atomic_add(count, 1);
    }
}
