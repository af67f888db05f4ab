//! In-kernel aggregation: the steps by which the programs count a hit, measure it, or pair it.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The most steps that one event can have.
pub const MAX_STEPS: u32 = 8;
/// The most values that one step can copy.
pub const MAX_PIECES: usize = 10;
/// The room of a string of no fixed length, its NUL included.
pub const TEXT_LEN: usize = 64;
/// What is cut from a longer string is told by a digest of this much of it, in one more word.
pub const MAX_DIGESTED_LEN: usize = 4096;
/// Stands in a digest's place for a string that could not be read. A digest is odd.
pub const UNREADABLE_TEXT: u32 = 2;
/// The longest record of a start that the kernel holds for `--min`.
pub const MAX_HELD_LEN: usize = 2048;
/// The most that a series' labels take, and a span's key.
pub const MAX_KEY_LEN: usize = 240;
/// Bucket `i` of a histogram holds the values above those before it, up to 2 to the power `i`.
/// The last holds the rest.
pub const BUCKETS: usize = 41;

/// Adds a byte to the digest of what is cut from a string. No digest of some bytes is zero.
#[inline(always)]
pub fn digest(state: u32, byte: u8) -> u32 {
    const FNV_PRIME: u32 = 0x0100_0193;
    let mixed = (state.rotate_right(1) ^ u32::from(byte)).wrapping_mul(FNV_PRIME);
    (mixed ^ mixed >> 15) << 1 | 1
}

/// What a capture's programs are told about aggregation.
#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct AggregationSettings {
    /// In nanoseconds: a span whose start is held is dropped if it is shorter.
    pub min_duration: u64,
    /// The longest record of a start that is held, or zero if none is.
    pub held_len: u32,
    /// Whether hits are only counted, and none is recorded.
    pub unrecorded: u32,
    /// Whether a hit with a string that cannot be read yet is left for the agent to aggregate.
    pub defers: u32,
    /// The most steps that any event has.
    pub steps: u32,
    /// Whether any step starts a span.
    pub spans: u32,
    pub label_words: u32,
    pub key_words: u32,
    pub reserved: u32,
}

/// Where a step assembles its keys: offsets into a buffer's `scratch`.
pub mod scratch {
    /// A word for the series, then the span's key.
    pub const SPAN: usize = 0;
    /// The number that is measured.
    pub const VALUE: usize = 248;
    /// A [`SeriesKey`](super::SeriesKey) or a start's time, then the labels, then a record that is
    /// held.
    pub const SERIES: usize = 256;
    /// Pieces start before this.
    pub const REACH: usize = 512;
    pub const LEN: usize = REACH + super::MAX_HELD_LEN + super::TEXT_LEN;
}

/// The start of a key in the maps of counts and of histograms.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct SeriesKey {
    pub number: u32,
    /// Set, with no labels, for whatever found no room in the map.
    pub overflow: u32,
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Histogram {
    pub sum: u64,
    pub buckets: [u64; BUCKETS],
}

pub mod action {
    /// The event has no more steps.
    pub const NONE: u16 = 0;
    pub const COUNT: u16 = 1;
    /// Adds the value to a histogram.
    pub const MEASURE: u16 = 2;
    pub const MEASURE_SIGNED: u16 = 3;
    pub const START: u16 = 4;
    pub const END: u16 = 5;
}

/// Bits that qualify the start or the end of a span.
pub mod step_flag {
    /// The span's duration goes into a histogram. Otherwise it is only followed for the stream.
    pub const MEASURED: u16 = 1;
    /// The span belongs to the thread that its start is about.
    pub const OF_SUBJECT: u16 = 1 << 1;
    /// The event's filter speaks only of the start.
    pub const UNFILTERED_END: u16 = 1 << 2;
    /// A hit that the filter or the scope leaves out neither starts nor ends the span.
    pub const CHOSEN_HITS: u16 = 1 << 3;
    /// Nobody wants a hit of this event that ends no span.
    pub const ONLY_ENDS: u16 = 1 << 4;
    /// The key cannot be made in the kernel, so any hit may close a span.
    pub const UNKEYED: u16 = 1 << 5;
    /// The start's record stays in the kernel until the span proves long enough.
    pub const HELD: u16 = 1 << 6;
    /// The span is a function's call, whose hits can be marked as unpaired.
    pub const OF_CALL: u16 = 1 << 7;
}

/// The top bit of a start's time, set if its record was sent. A time of zero is not known.
pub const START_IS_RECORDED: u64 = 1 << 63;

/// One thing that is done with each hit of an event. An event's steps start at `event * MAX_STEPS`.
#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct AggregationStep {
    pub series: u32,
    pub action: u16,
    /// Bits from [`step_flag`].
    pub flags: u16,
    pub pieces: [StepPiece; MAX_PIECES],
}

impl AggregationStep {
    #[inline(always)]
    pub fn event_at(index: u32) -> u16 {
        (index / MAX_STEPS) as u16
    }
}

pub mod piece {
    /// The step has no more pieces.
    pub const NONE: u8 = 0;
    /// The word at `offset`, shifted `up` and then `down`.
    pub const UNSIGNED: u8 = 1;
    pub const SIGNED: u8 = 2;
    /// The string at `offset`, of at most `base` bytes.
    pub const TEXT: u8 = 3;
    /// The word at `offset` holds a string's position, which counts from `base`.
    pub const LOCATED_TEXT: u8 = 4;
    /// The thread's id, or its task's address if it has none here.
    pub const THREAD: u8 = 5;
    /// The task's address, which is the same after an exec.
    pub const TASK: u8 = 6;
    /// The bytes at `offset`.
    pub const BYTES: u8 = 7;
    /// The `TEXT` section whose index is `base`.
    pub const SECTION_TEXT: u8 = 8;
}

/// Copies one value from a record to the scratch area.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromZeros, IntoBytes, Immutable)]
pub struct StepPiece {
    pub offset: u16,
    pub base: u16,
    /// A record with a shorter payload lacks the value.
    pub payload_len: u16,
    pub to: u16,
    pub kind: u8,
    pub up: u8,
    pub down: u8,
    /// The room that it takes.
    pub len: u8,
}

/// The index of the bucket that holds a value.
#[inline(always)]
pub fn bucket(value: u64) -> usize {
    // A search without branches: eBPF has no instruction that counts leading zeroes, and the
    // verifier would follow every branch.
    let (mut rest, mut bits) = (value.saturating_sub(1), 0);
    for shift in [32, 16, 8, 4, 2, 1] {
        let step = ((rest >> shift).wrapping_neg() >> 63) * shift;
        (rest, bits) = (rest >> step, bits + step);
    }
    ((bits + rest) as usize).min(BUCKETS - 1)
}

#[test]
fn a_bucket_ends_at_its_power_of_two() {
    assert_eq!([0, 1, u64::MAX].map(bucket), [0, 0, BUCKETS - 1]);
    for power in 0..BUCKETS - 1 {
        assert_eq!([1 << power, (1 << power) + 1].map(bucket), [power, power + 1]);
    }
}
