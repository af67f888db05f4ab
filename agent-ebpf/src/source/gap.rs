//! Gaps that a program finds by itself.

use tripline_common::loss::Cause;
use tripline_common::record::{GapPayload, meta};

use crate::cpu::now;
use crate::record::draft::Draft;
use crate::scope::Hit;
use crate::writer::HitSource;
use crate::{BpfContext, writer};

/// Marks the start of an interval in which this instance's event is not counted.
#[inline(always)]
pub fn report(context: BpfContext, hit: Hit, cause: Cause) {
    writer::write(context, hit, meta::GAP, 0, &Blind { cause });
}

struct Blind {
    cause: Cause,
}

impl HitSource for Blind {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        let (count, event) = (GapPayload::UNCOUNTED, setting!(event.number).into());
        let gap = GapPayload { from: now(), count, event, cause: self.cause as u32 };
        draft.payload().cast::<GapPayload>().write(gap);
        draft.set_payload_len(size_of::<GapPayload>());
    }
}
