//! Rounds over plain memory, in which the tests play the programs' part.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tripline_common::record::Header;
use tripline_common::shared::EventCounters;
use tripline_stream::loss::{Cause, Gap};
use tripline_stream::model::record::{RecordWriter, Records};

use super::cpu::{CLOCK_MARGIN, CpuReader};
use super::round::{Round, RoundReader};
use crate::capture::loss::{self, LossMonitor};
use crate::capture::shared::SharedMaps;
use crate::perf::abi;
use crate::sys::ring::Ring;

const START: u64 = 10_000;
/// The room that one record of these tests takes in a ring.
const SAMPLE_LEN: u64 = 64;

/// Two CPUs and two events. A turn reads two records of a ring.
fn reader() -> RoundReader {
    let shared = Arc::new(SharedMaps::anonymous(2, 2));
    let mut cpus = vec![CpuReader::new(0, START), CpuReader::new(1, START)];
    cpus.iter_mut().for_each(|cpu| cpu.ring = Some(Ring::anonymous(4096)));
    let losses = LossMonitor::new(shared.clone(), 2, vec![], START);
    let slice = 2 * SAMPLE_LEN;
    RoundReader { shared, cpus, losses, slice, barrier: None, scratch: vec![], behind: false }
}

fn records(times: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &ts in times {
        RecordWriter::new(&mut bytes, Header { ts, ..Header::default() }, &[]);
    }
    bytes
}

/// Sends one record through a CPU's ring. With `is_proof`, no older one can follow it.
fn send(reader: &RoundReader, cpu: usize, ts: u64, is_proof: bool) {
    let header = u64::from(abi::PERF_RECORD_SAMPLE) | SAMPLE_LEN << 48;
    let words = [header, u64::from(is_proof) << 32].map(u64::to_le_bytes);
    reader.cpus[cpu].ring.as_ref().unwrap().produce(&[words.concat(), records(&[ts])].concat());
}

/// Runs a round that can prove the time `now`. Returns it, with its hits' times and its gaps.
fn round(reader: &mut RoundReader, now: u64) -> (Round, Vec<u64>, Vec<Gap>) {
    let (mut times, mut gaps) = (Vec::new(), Vec::new());
    let mut deliver = |_, bytes: &[u8]| {
        let records = Records::new(bytes);
        times.extend(records.clone().filter(|hit| !hit.is_meta()).map(|hit| hit.header.ts));
        gaps.extend(records.clone().filter_map(|record| record.gap()));
        records.last().map(|record| record.header.ts)
    };
    let round = reader.run(now + CLOCK_MARGIN, false, false, &mut deliver, |_, _, _| {});
    (round, times, gaps)
}

#[test]
fn idle_cpus_do_not_hold_the_watermark_back() {
    let (round, times, _) = round(&mut reader(), 20_000);
    assert_eq!((round.watermark, times), (20_000, vec![]));
    assert!(!round.active && !round.behind && !round.stuck);
}

#[test]
fn a_partial_batch_is_taken_once_and_after_the_ring() {
    let mut reader = reader();
    send(&reader, 1, 11_000, true);
    reader.shared.fill_batch(1, &records(&[12_000, 13_000]));
    reader.shared.cpu(1).news.store(1, SeqCst);
    let (first, times, _) = round(&mut reader, 20_000);
    assert_eq!(
        (first.watermark, first.active, times),
        (20_000, true, vec![11_000, 12_000, 13_000])
    );
    assert_eq!(reader.shared.cpu(1).depth.load(SeqCst), 0, "the batch is given back");

    let (second, times, _) = round(&mut reader, 30_000);
    assert_eq!((second.watermark, second.active, times), (30_000, false, vec![]));
}

#[test]
fn a_backlog_is_read_in_turns_while_other_cpus_wait() {
    let mut reader = reader();
    for (ts, is_proof) in [(12_000, true), (13_000, true), (14_000, true), (15_000, false)] {
        send(&reader, 0, ts, is_proof);
    }
    send(&reader, 0, 14_500, true);
    let (first, times, _) = round(&mut reader, 20_000);
    assert_eq!(times, [12_000, 13_000]);
    assert_eq!((first.watermark, first.held_by, first.behind), (13_000 - CLOCK_MARGIN, 0, true));

    send(&reader, 1, 25_000, true);
    let (second, times, _) = round(&mut reader, 30_000);
    assert_eq!(times, [14_000, 15_000]);
    assert_eq!(second.watermark, 14_000 - CLOCK_MARGIN, "a nested writer's record proves nothing");

    let (third, times, _) = round(&mut reader, 40_000);
    assert_eq!((third.watermark, third.held_by, times), (20_000, 1, vec![14_500]));
    let (last, times, _) = round(&mut reader, 50_000);
    assert_eq!((last.watermark, last.behind, times), (50_000, false, vec![25_000]));
}

#[test]
fn a_writer_at_work_holds_the_watermark_until_it_leaves() {
    let mut reader = reader();
    reader.shared.fill_batch(1, &records(&[11_000]));
    reader.shared.cpu(1).depth.store(1, SeqCst);
    send(&reader, 1, 15_000, false);
    let (held, times, _) = round(&mut reader, 20_000);
    assert_eq!((held.watermark, held.held_by, times), (START, 1, vec![15_000]));
    assert!(held.stuck && held.active);

    reader.shared.cpu(1).depth.store(0, SeqCst);
    let (freed, times, _) = round(&mut reader, 30_000);
    assert_eq!((freed.watermark, freed.stuck, times), (30_000, false, vec![11_000]));
}

#[test]
fn each_loss_is_marked_once_and_never_before_the_last_watermark() {
    let mut reader = reader();
    let (shared, cause) = (reader.shared.clone(), Cause::RingFull);
    let lose = |count, first, last| {
        shared.counter(1, 1, offset_of!(EventCounters, matched)).fetch_add(count, SeqCst);
        shared.counter(1, 1, loss::lost_offset(cause)).fetch_add(count, SeqCst);
        shared.counter(1, 1, offset_of!(EventCounters, first_loss)).store(first, SeqCst);
        shared.counter(1, 1, offset_of!(EventCounters, last_loss)).store(last, SeqCst);
        shared.cpu(1).losses.fetch_add(count, SeqCst);
    };
    let gap = |count, from, ts| Gap { from, ts, cpu: Some(1), event: 1, count: Some(count), cause };
    lose(3, 11_000, 12_000);
    assert_eq!(round(&mut reader, 20_000).2, [gap(3, 11_000, 12_000)]);
    lose(2, 19_000, 21_000);
    assert_eq!(round(&mut reader, 30_000).2, [gap(2, 20_000, 21_000)]);
    assert_eq!(round(&mut reader, 40_000).2, []);

    let counts = loss::counted_by_programs(&shared, 1);
    assert_eq!((counts.hits, counts.lost), (5, [(cause, 5)].into()));
}
