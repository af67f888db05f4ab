//! Gaps that a program finds by itself.

use tripline_common::record::{GapPayload, meta};

use crate::Context;
use crate::draft::Draft;
use crate::scope::Hit;
use crate::writer::{self, Source, now};

/// Marks the start of an interval in which this instance's event is not counted.
#[inline(always)]
pub fn report(context: Context, hit: Hit, cause: u32) {
    writer::write(context, hit, meta::GAP, 0, &Blind { cause });
}

struct Blind {
    cause: u32,
}

impl Source for Blind {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        let (count, event) = (GapPayload::UNCOUNTED, setting!(event.number).into());
        let gap = GapPayload { from: now(), count, event, cause: self.cause };
        // SAFETY: the payload has room for it.
        unsafe { draft.payload().cast::<GapPayload>().write(gap) };
        draft.set_payload_len(size_of::<GapPayload>());
    }
}
