//! Reading a perf ring buffer.

use std::io;
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Release};

use perf_event_open_sys::bindings::perf_event_mmap_page;
use rustix::param::page_size;

use super::mapping::SharedMemory;

const HEAD: usize = offset_of!(perf_event_mmap_page, data_head);
const TAIL: usize = offset_of!(perf_event_mmap_page, data_tail);
const HEADER_LEN: usize = 8;

pub struct PerfRecord<'a> {
    /// One of `PERF_RECORD_*`.
    pub kind: u32,
    pub misc: u16,
    pub body: &'a [u8],
}

/// Positions count the bytes ever written, and never wrap.
pub struct Ring {
    mapping: SharedMemory,
    size: usize,
    tail: u64,
    /// Holds a record that wraps around the end.
    joined: Vec<u8>,
}

impl Ring {
    /// `size` is a power of two, and at least a page.
    pub fn map(event: BorrowedFd, size: usize) -> io::Result<Self> {
        Ok(Self::over(SharedMemory::of(event, page_size() + size)?, size))
    }

    fn over(mapping: SharedMemory, size: usize) -> Self {
        Self { mapping, size, tail: 0, joined: Vec::new() }
    }

    /// Where the finished records end.
    #[inline]
    pub fn head(&self) -> u64 {
        self.mapping.word(HEAD).load(Acquire)
    }

    #[inline]
    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// Visits each record that starts before `position`, and then gives their room back.
    pub fn read_to(&mut self, position: u64, mut visit: impl FnMut(PerfRecord)) {
        let (head, first) = (self.head(), self.tail);
        while self.tail < position.min(head) {
            let (data, at) = (page_size(), self.tail as usize % self.size);
            let available = (head - self.tail).min(self.size as u64) as usize;
            // SAFETY: the kernel does not write between the published tail and the head. The
            // second slice is empty unless those bytes wrap.
            let (near, wrapped) = unsafe {
                let near = available.min(self.size - at);
                let bytes = |start, len| self.mapping.bytes(data + start..data + start + len);
                (bytes(at, near), bytes(0, available - near))
            };
            // Records are aligned, so a header never wraps.
            let header = near.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
            let len = (header >> 48) as usize;
            if !(HEADER_LEN..=available).contains(&len) {
                self.tail = head;
                break;
            }
            let record = near.get(..len).unwrap_or_else(|| {
                self.joined.clear();
                self.joined.extend_from_slice(near);
                self.joined.extend_from_slice(&wrapped[..len - near.len()]);
                &self.joined
            });
            let body = &record[HEADER_LEN..];
            visit(PerfRecord { kind: header as u32, misc: (header >> 32) as u16, body });
            self.tail += len as u64;
        }
        if self.tail != first {
            self.mapping.word(TAIL).store(self.tail, Release);
        }
    }
}

#[cfg(test)]
impl Ring {
    /// A ring in plain memory.
    pub fn anonymous(size: usize) -> Self {
        Self::over(SharedMemory::anonymous(page_size() + size), size)
    }

    /// Appends bytes, as the kernel would.
    pub fn produce(&self, bytes: &[u8]) {
        let head = self.head() as usize;
        for (position, &byte) in (head..).zip(bytes) {
            self.mapping.byte(page_size() + position % self.size).store(byte, Release);
        }
        self.mapping.word(HEAD).store((head + bytes.len()) as u64, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SIZE: usize = 512;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn records_come_out_whole_across_the_wrap(
            rounds in prop::collection::vec(prop::collection::vec(0..15usize, 0..5), 1..30),
        ) {
            let (mut ring, mut serial) = (Ring::anonymous(SIZE), 0u8);
            for words in rounds {
                let mut sent = Vec::new();
                for words in words {
                    serial = serial.wrapping_add(1);
                    let body: Vec<u8> = (0..words * 8).map(|at| at as u8 ^ serial).collect();
                    let header = u64::from(serial) | ((body.len() + HEADER_LEN) as u64) << 48;
                    ring.produce(&[&header.to_le_bytes()[..], &body].concat());
                    sent.push((u32::from(serial), body));
                }
                let mut received = Vec::new();
                ring.read_to(u64::MAX, |record| received.push((record.kind, record.body.to_vec())));
                prop_assert_eq!(received, sent);
                prop_assert_eq!(ring.mapping.word(TAIL).load(Relaxed), ring.head());
            }
        }

        #[test]
        fn junk_is_passed_over(junk in prop::collection::vec(prop_oneof![Just(0), 0..40u8], 0..900)) {
            let mut ring = Ring::anonymous(SIZE);
            ring.produce(&junk);
            ring.read_to(u64::MAX, |record| assert!(record.body.len() < SIZE));
            prop_assert_eq!(ring.tail(), ring.head());
        }
    }
}
