//! Where a function's arguments and its result are: the registers of each architecture, its calling
//! conventions, and what debug information adds to those.

mod convention;
mod dwarf;
mod signature;

pub use self::convention::ArgumentPlace;
pub use self::signature::{Passing, Returned, Signature};

/// `base + index * scale + constant`, or what memory holds at that address. A register is given
/// as its position among the words of `pt_regs`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ValueSource {
    pub base: Option<u8>,
    pub index: Option<(u8, u8)>,
    pub constant: i64,
    pub is_in_memory: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "x86_64") { Self::X86_64 } else { Self::Aarch64 };

    /// Lists the registers of a function's first integer arguments, by their positions in `pt_regs`.
    pub fn arguments(self, is_go: bool) -> impl Iterator<Item = ValueSource> {
        let registers: &[u8] = match self {
            Self::X86_64 if is_go => &[10, 5, 11, 14, 13, 9, 8, 7, 6],
            Self::X86_64 => &[14, 13, 12, 11, 9, 8],
            Self::Aarch64 => &[0, 1, 2, 3, 4, 5, 6, 7],
        };
        registers.iter().map(|&it| ValueSource::register(it))
    }

    /// Finds a register's position among the argument registers, by its DWARF number.
    pub fn argument_in(self, dwarf_register: u16) -> Option<u8> {
        let position = match self {
            Self::X86_64 => [5, 4, 1, 2, 8, 9].iter().position(|&it| it == dwarf_register)?,
            Self::Aarch64 => Some(dwarf_register.into()).filter(|&it| it < 8)?,
        };
        Some(position as u8)
    }

    /// How many bytes a call instruction pushes.
    pub fn return_address_len(self) -> u8 {
        if self == Self::X86_64 { 8 } else { 0 }
    }

    /// The word at this distance from a function's first argument on the stack.
    pub fn on_stack(self, offset: u64) -> ValueSource {
        let constant = (offset as i64).wrapping_add(self.return_address_len().into());
        let stack_pointer = if self == Self::X86_64 { 19 } else { 31 };
        ValueSource { constant, is_in_memory: true, ..ValueSource::register(stack_pointer) }
    }

    /// The position in `pt_regs` of the register in which Go keeps the current goroutine.
    pub fn goroutine(self) -> u8 {
        if self == Self::X86_64 { 1 } else { 28 }
    }

    pub fn result(self) -> ValueSource {
        ValueSource::register(match self {
            Self::X86_64 => 10,
            Self::Aarch64 => 0,
        })
    }
}

impl ValueSource {
    pub fn register(position: u8) -> Self {
        Self { base: Some(position), ..Self::default() }
    }
}
