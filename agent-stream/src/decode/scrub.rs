//! Clears the stale bytes of a record before it is stored or exported.
//!
//! The kernel does not initialise the holes between an event's fields, or what follows the NUL of
//! a string in a fixed array. Those bytes hold whatever an earlier event left there.

use std::ops::Range;

use crate::model::catalog::{EventKind, EventType, Place, TRACEPOINT_PREFIX, Type};
use crate::model::record::scrub_text;

/// Knows which bytes of one event's payload belong to a field.
#[derive(Clone, Debug, Default)]
pub struct Scrubber {
    /// The bits that fixed fields cover. `None` when the payload has no holes.
    mask: Option<Vec<u8>>,
    texts: Vec<Range<usize>>,
    dynamic: Vec<Dynamic>,
}

#[derive(Clone, Debug)]
struct Dynamic {
    locator: usize,
    relative: bool,
    is_text: bool,
}

impl Dynamic {
    fn range(&self, payload: &[u8]) -> Option<Range<usize>> {
        let locator = u32::from_le_bytes(*payload.get(self.locator..)?.first_chunk()?) as usize;
        let start = match self.relative {
            true => self.locator + 4 + (locator & 0xffff),
            false => (locator & 0xffff).checked_sub(TRACEPOINT_PREFIX)?,
        };
        Some(clamp(start..start + (locator >> 16), payload.len()))
    }
}

fn clamp(range: Range<usize>, len: usize) -> Range<usize> {
    range.start.min(len)..range.end.min(len)
}

impl Scrubber {
    pub fn new(event: &EventType) -> Self {
        if matches!(event.kind, EventKind::SyscallEnter(_) | EventKind::SyscallExit(_)) {
            return Self::default();
        }
        let (mut mask, mut texts, mut dynamic) = (Vec::new(), Vec::new(), Vec::new());
        let mut keep = |offset: u16, bits: Range<usize>| {
            let start = usize::from(offset);
            mask.resize(mask.len().max(start + bits.end.div_ceil(8)), 0u8);
            if bits.start == 0 && bits.end.is_multiple_of(8) {
                mask[start..][..bits.end / 8].fill(0xff);
            } else {
                bits.for_each(|bit| mask[start + bit / 8] |= 1 << (bit % 8));
            }
        };
        if let EventKind::Probe { frame: Some(offset), .. } = event.kind {
            keep(offset, 0..u64::BITS as usize);
        }
        for field in &event.fields {
            let is_text = field.ty == Type::Text;
            match field.place {
                Place::Fixed { offset, size } => {
                    keep(offset, 0..usize::from(size) * 8);
                    if is_text {
                        texts.push(offset.into()..usize::from(offset) + usize::from(size));
                    }
                }
                Place::Bits { offset, shift, width } => {
                    keep(offset, shift.into()..usize::from(shift) + usize::from(width));
                }
                Place::DataLoc { offset } | Place::RelLoc { offset } => {
                    keep(offset, 0..32);
                    let relative = matches!(field.place, Place::RelLoc { .. });
                    dynamic.push(Dynamic { locator: offset.into(), relative, is_text });
                }
                Place::Text { .. } => {}
            }
        }
        Self { mask: Some(mask), texts, dynamic }
    }

    /// Where the fixed fields end, unless the whole payload is fixed.
    pub fn fixed_len(&self) -> Option<usize> {
        self.mask.as_ref().map(Vec::len)
    }

    /// `payload` with every stale byte zeroed, in `scratch` if it had to be copied.
    #[inline]
    pub fn scrub<'a>(&self, payload: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let Some(mask) = &self.mask else { return payload };
        scratch.clear();
        scratch.extend(payload.iter().zip(mask).map(|(byte, mask)| byte & mask));
        scratch.resize(payload.len(), 0);
        for text in &self.texts {
            scrub_text(&mut scratch[clamp(text.clone(), payload.len())]);
        }
        for field in &self.dynamic {
            let Some(range) = field.range(payload) else { continue };
            scratch[range.clone()].copy_from_slice(&payload[range.clone()]);
            if field.is_text {
                scrub_text(&mut scratch[range]);
            }
        }
        scratch
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::catalog::Field;

    #[test]
    fn keeps_fields_and_nothing_else() {
        let int = Type::Int { signed: false };
        let fields = [
            (Place::Fixed { offset: 0, size: 1 }, int.clone()),
            (Place::Bits { offset: 2, shift: 6, width: 4 }, int),
            (Place::Fixed { offset: 4, size: 4 }, Type::Text),
            (Place::DataLoc { offset: 8 }, Type::Text),
            (Place::RelLoc { offset: 12 }, Type::Array { element_size: 1, signed: false }),
        ];
        let fields = fields.map(|(place, ty)| Field { name: String::new(), place, ty }).into();
        let event = EventType { name: String::new(), kind: EventKind::Sampled, fields };
        let stale = b"1?\xff\xffab\0?\x19\0\x04\0\x06\0\x02\0?xy\0??\0z?";
        let clean = b"1\0\xc0\x03ab\0\0\x19\0\x04\0\x06\0\x02\0\0xy\0\0\0\0z\0";
        for len in 0..=stale.len() {
            assert_eq!(Scrubber::new(&event).scrub(&stale[..len], &mut Vec::new()), &clean[..len]);
        }
    }
}
