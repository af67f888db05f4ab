//! The way from an object to a value in it, through members and pointers, and that value's layout.

use tripline_stream::model::catalog::Type;

#[derive(Debug, thiserror::Error)]
pub enum Unreachable {
    #[error(
        "`{0}` is a null pointer now; to watch an object made later, arm the watch from a probe"
    )]
    Null(String),
    #[error("cannot read `{name}` at {address:#x}: {cause}")]
    Unreadable { name: String, address: u64, cause: std::io::Error },
}

/// The size and type of what is at the end of a path.
#[derive(Clone, Debug, PartialEq)]
pub struct ValueLayout {
    /// The size in bytes. For a bit-field, it counts the bytes that hold the bits.
    pub size: u64,
    /// This is `None` when its bytes have no single meaning, as in a structure.
    pub ty: Option<Type>,
    /// A bit-field's first bit within its first byte, and its width.
    pub bits: Option<(u8, u8)>,
}

/// The way from an object's address to a value.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub hops: Vec<Hop>,
    /// The value's offset from where the last hop leads.
    pub offset: u64,
    pub value: ValueLayout,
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
    /// Describes a whole object of an unknown type. One that fits a register is taken for an integer.
    pub fn untyped(offset: u64, size: u64) -> Self {
        let ty = matches!(size, 1 | 2 | 4 | 8).then_some(Type::Int { signed: true });
        Self { hops: vec![], offset, value: ValueLayout { size, ty, bits: None } }
    }

    /// Follows the pointers from the object at `address`, and returns the value's address.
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
