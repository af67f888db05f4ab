//! A watched variable: the way to it, what it holds, and the hardware slots that cover it.

use tripline_stream::model::catalog::Type;

/// What x86-64 has, and most arm64 CPUs.
const MAX_SLOTS: usize = 4;
const MAX_SLOT_LEN: u64 = 8;

#[derive(Debug, thiserror::Error)]
pub enum Unreachable {
    #[error(
        "`{0}` is a null pointer now; to watch an object made later, arm the watch from a probe"
    )]
    Null(String),
    #[error("cannot read `{name}` at {address:#x}: {cause}")]
    Unreadable { name: String, address: u64, cause: std::io::Error },
}

#[derive(Debug, thiserror::Error)]
#[error(
    "its {size} bytes need more than the CPU's {MAX_SLOTS} watch slots, of up to {MAX_SLOT_LEN} \
     aligned bytes each: name a member or an element, or give a length"
)]
pub struct TooWide {
    pub size: u64,
}

/// What is at the end of a path.
#[derive(Clone, Debug, PartialEq)]
pub struct Value {
    /// In bytes. For a bit-field, those that hold it.
    pub size: u64,
    /// `None` when its bytes have no single meaning, as in a structure.
    pub ty: Option<Type>,
    /// A bit-field's first bit within its first byte, and its width.
    pub bits: Option<(u8, u8)>,
}

/// The way from an object's address to a value.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub hops: Vec<Hop>,
    /// From where the last hop leads.
    pub offset: u64,
    pub value: Value,
}

/// A pointer to follow.
#[derive(Clone, Debug, PartialEq)]
pub struct Hop {
    pub offset: u64,
    pub size: u64,
    /// The path that names it.
    pub name: String,
}

impl Route {
    /// A whole object whose type is unknown. One that fits a register is taken for an integer.
    pub fn untyped(offset: u64, size: u64) -> Self {
        let ty = matches!(size, 1 | 2 | 4 | 8).then_some(Type::Int { signed: true });
        Self { hops: vec![], offset, value: Value { size, ty, bits: None } }
    }

    pub fn follow(
        &self,
        mut address: u64,
        read: impl Fn(u64, &mut [u8]) -> std::io::Result<()>,
    ) -> Result<u64, Unreachable> {
        for Hop { offset, size, name } in &self.hops {
            let mut bytes = [0; 8];
            address = address.wrapping_add(*offset);
            read(address, &mut bytes[..(*size).min(8) as usize])
                .map_err(|cause| Unreachable::Unreadable { name: name.clone(), address, cause })?;
            address = u64::from_le_bytes(bytes);
            if address == 0 {
                return Err(Unreachable::Null(name.clone()));
            }
        }
        Ok(address.wrapping_add(self.offset))
    }
}

/// The fewest aligned pieces that cover exactly these bytes.
pub fn slots(mut address: u64, whole: u64) -> Result<Vec<(u64, u64)>, TooWide> {
    let mut size = whole;
    let mut slots = vec![];
    while size > 0 && slots.len() < MAX_SLOTS {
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
