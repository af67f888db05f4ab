//! The one numbering of the causes of loss, for the programs' counters, gap records and recordings.

/// Why hits are missing from the stream. Recordings store these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(
    feature = "names",
    derive(
        serde::Serialize,
        serde::Deserialize,
        strum::FromRepr,
        strum::IntoStaticStr,
        strum::EnumIter
    ),
    serde(rename_all = "snake_case"),
    strum(serialize_all = "snake_case")
)]
#[repr(u32)]
pub enum Cause {
    /// The CPU's ring had no room.
    RingFull = 0,
    /// More writers were nested on one CPU than it has buffers.
    Nesting = 1,
    /// The event was over its rate limit.
    RateLimit = 2,
    /// A watchpoint fired and the kernel did not run its program.
    Withheld = 3,
    /// The kernel did not run a program. The count precedes scoping, so it is an upper bound,
    /// which is reported in `skipped` rather than `lost`.
    Skipped = 4,
    /// A watchpoint was not armed.
    Disarmed = 5,
    /// The CPU had no working ring.
    CpuOffline = 6,
    /// An output could not keep up or could not be written.
    Output = 7,
    /// Part of a recording is damaged.
    Damaged = 8,
    /// The kernel throttled a sampled event.
    Throttled = 9,
    /// A task in scope did something that this kernel gives no way to see.
    Unobservable = 10,
}

impl Cause {
    /// One more than the highest number that a program counts under.
    pub const COUNT: usize = Self::Unobservable as usize + 1;
    /// The causes that the programs count in
    /// [`EventCounters::lost`](crate::shared::EventCounters::lost).
    pub const COUNTED_BY_PROGRAMS: [Self; 5] =
        [Self::RingFull, Self::Nesting, Self::CpuOffline, Self::RateLimit, Self::Unobservable];
}
