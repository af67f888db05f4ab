//! Splits watched bytes among the CPU's debug registers, which the messages call slots.

/// x86-64 has this many debug registers, and so do most arm64 CPUs.
const MAX_SLOTS: usize = 4;
const MAX_SLOT_LEN: u64 = 8;

#[derive(Debug, thiserror::Error)]
#[error(
    "its {size} bytes need more than the CPU's {MAX_SLOTS} watch slots, of up to {MAX_SLOT_LEN} \
     aligned bytes each: name a member or an element, or give a length"
)]
pub struct TooWide {
    pub size: u64,
}

/// Returns the address and length of the fewest aligned pieces that cover exactly these bytes.
pub fn slots(mut address: u64, whole: u64) -> Result<Vec<(u64, u64)>, TooWide> {
    let mut size = whole;
    let mut slots = vec![];
    while size > 0 && slots.len() < MAX_SLOTS {
        // The largest power of two that divides the address, fits the rest and fits a register.
        let len = 1 << address.trailing_zeros().min(size.ilog2()).min(MAX_SLOT_LEN.ilog2());
        slots.push((address, len));
        (address, size) = (address.wrapping_add(len), size - len);
    }
    if size == 0 { Ok(slots) } else { Err(TooWide { size: whole }) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_are_aligned_and_cover_exactly() {
        for (start, size) in (64..80).flat_map(|start| (1..40).map(move |size| (start, size))) {
            let Ok(slots) = slots(start, size) else {
                assert!(size > 8, "every scalar fits, however it is aligned");
                continue;
            };
            assert!(slots.iter().all(|&(address, len)| address % len == 0 && len <= 8));
            let covered = slots.iter().flat_map(|&(address, len)| address..address + len);
            assert!(covered.eq(start..start + size));
        }
        assert_eq!(slots(64, 32).unwrap().len(), 4);
        assert!(slots(64, 33).is_err());
    }
}
