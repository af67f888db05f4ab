use proptest::prelude::*;

use super::*;
use crate::loss::Cause;
use crate::recording::chunk::{FILE_HEADER_LEN, HEADER_LEN, MAGIC, SYNC};

/// Where each chunk starts, and where the file ends. Chunk 0 is the catalog.
fn boundaries(file: &[u8]) -> Vec<usize> {
    memchr::memmem::find_iter(file, &SYNC).chain([file.len()]).collect()
}

/// The times in those chunks of [`ten_chunks`] that lie wholly outside `harmed`.
fn survivors(file: &[u8], harmed: std::ops::Range<usize>) -> Vec<u64> {
    let at = boundaries(file);
    let intact = (0..10).filter(|n| at[n + 2] <= harmed.start || at[n + 1] >= harmed.end);
    intact.flat_map(|n| n as u64 * 100..n as u64 * 100 + 100).collect()
}

#[test]
fn a_file_cut_anywhere_yields_its_whole_chunks() {
    let file = ten_chunks();
    let catalog_end = boundaries(&file)[1];
    for len in 1..file.len() {
        match open(&file[..len]) {
            Ok(reader) => {
                let replayed = replay(reader);
                assert_eq!(replayed.times(), survivors(&file, len..file.len()));
                assert!(replayed.faults[0].contains("cut short"), "{:?}", replayed.faults);
            }
            Err(error) => assert!(len < catalog_end && matches!(error, Error::NoCatalog)),
        }
    }
}

#[test]
fn a_flipped_bit_anywhere_costs_at_most_its_chunk() {
    let file = ten_chunks();
    for at in (0..MAGIC.len()).chain(FILE_HEADER_LEN..file.len()) {
        let mut damaged = file.clone();
        damaged[at] ^= 1 << (at % 8);
        let replayed = replay(open(&damaged).unwrap());
        assert_eq!(replayed.times(), survivors(&file, at..at + 1));
        assert_eq!(replayed.faults.len(), 1);
    }
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn bytes_removed_or_replaced_cost_only_their_chunks(
        start in 0..1000usize, len in 1..400usize, filler in 0..400usize,
    ) {
        let file = ten_chunks();
        let harmed = FILE_HEADER_LEN + start..(FILE_HEADER_LEN + start + len).min(boundaries(&file)[11]);
        let damaged = [&file[..harmed.start], &vec![0xa5; filler], &file[harmed.end..]].concat();
        let replayed = replay(open(&damaged).unwrap());
        let times = replayed.times();
        prop_assert!(survivors(&file, harmed).iter().all(|ts| times.binary_search(ts).is_ok()));
        prop_assert!(times.len() == 1000 || !replayed.faults.is_empty());
    }
}

#[test]
fn damage_is_described_and_marked_in_the_stream() {
    let mut file = ten_chunks();
    let at = boundaries(&file);
    file[at[3] + HEADER_LEN] ^= 1;
    let replayed = replay(open(&file).unwrap());
    let expected = format!(
        "bytes {} to {} are damaged: 100 records are missing between 0.000000199 and 0.000000300",
        at[3], at[4]
    );
    assert_eq!(replayed.faults, [expected]);
    let gap =
        |event| Gap { from: 199, ts: 300, cpu: None, event, count: None, cause: Cause::Damaged };
    assert_eq!(replayed.gaps(), [gap(CALL), gap(HOLED)]);
}

#[test]
fn whole_chunks_removed_repeated_or_from_another_file_are_noticed() {
    let (file, other) = (ten_chunks(), ten_chunks());
    let at = boundaries(&file);
    for (parts, events) in [
        ([&file[..at[3]], &[], &file[at[4]..]], 900),
        ([&file[..at[4]], &file[at[3]..at[4]], &file[at[4]..]], 1000),
        ([&file[..at[3]], &other[at[3]..at[4]], &file[at[4]..]], 900),
        ([&file, &[], &other], 1000),
    ] {
        let replayed = replay(open(&parts.concat()).unwrap());
        assert_eq!((replayed.times().len(), replayed.faults.len()), (events, 1));
    }
}

#[test]
fn other_files_are_named() {
    let mut newer = ten_chunks();
    newer[MAGIC.len()] = 99;
    for (file, name) in [
        (&newer[..], "format version 99"),
        (b"", "empty"),
        (b"{\"type\":\"start\"}", "JSON"),
        (b"some notes, longer than a header", "another kind of file"),
    ] {
        assert!(open(file).err().unwrap().to_string().contains(name));
    }
}
