//! Where calling conventions put a function's integer arguments: System V's for x86-64, AAPCS64,
//! and what Rust's and Go's have in common with those.

use tripline_stream::model::catalog::Type;

use super::Arch;
use crate::plan::resolve::variable::route;
use crate::plan::resolve::variable::route::{MAX_DEPTH, TypeShape, Types};

/// No more of a type's scalars are looked at.
const MAX_SCALARS: usize = 4096;
const FLOAT_REGISTERS: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Language {
    C,
    Rust,
    Go,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ArgumentPlace {
    /// It is at this position among the registers for integer arguments.
    Register(u8),
    /// It is at this distance from the first argument on the stack.
    Stack(u64),
    Constant(i64),
}

/// What matters to a calling convention about a type, beyond its shape.
#[derive(Clone, Copy, PartialEq)]
pub enum TypeKind {
    Plain,
    /// `long double`, a complex number or a short vector: it takes no integer register.
    SpecialFloat,
    /// The type is aligned to more than a word, or is of a kind that is not understood.
    Unusual,
    /// A C++ class that cannot be copied by its bytes.
    NonTrivial,
}

pub trait TypeKinds: Types {
    fn kind_of(&self, _: Self::Id) -> TypeKind {
        TypeKind::Plain
    }
}

#[derive(Clone, Copy)]
pub struct Scalar<Id> {
    pub ty: Id,
    offset: u64,
    size: u64,
    pub is_float: bool,
}

/// A type, flattened into its scalars.
pub struct TypeLayout<Id> {
    size: u64,
    /// The type's own kind, or for a plain type that of the member that matters most.
    kind: TypeKind,
    is_scalar: bool,
    has_array: bool,
    starts_with_data_ptr: bool,
    pub scalars: Vec<Scalar<Id>>,
}

impl<Id: Copy> TypeLayout<Id> {
    pub fn of<T: TypeKinds<Id = Id>>(types: &T, ty: Id) -> Option<Self> {
        let shape = types.shape(ty).ok()?;
        let first_name = match &shape {
            TypeShape::Record { members, .. } => members.first().and_then(|it| it.name.as_deref()),
            _ => None,
        };
        let mut layout = Self {
            size: route::size(types, ty).ok()?,
            kind: TypeKind::Plain,
            is_scalar: matches!(shape, TypeShape::Scalar { .. } | TypeShape::Pointer { .. }),
            has_array: false,
            starts_with_data_ptr: first_name == Some("data_ptr"),
            scalars: vec![],
        };
        let mut pending = vec![(ty, 0u64, 0, false)];
        for _ in 0..MAX_SCALARS {
            let Some((ty, offset, depth, is_bits)) = pending.pop() else { return Some(layout) };
            let depth = Some(depth + 1).filter(|&it| it < MAX_DEPTH)?;
            match types.kind_of(ty) {
                TypeKind::Plain => {}
                kind if depth == 1 || kind == TypeKind::NonTrivial => {
                    return Some(Self { kind, scalars: vec![], ..layout });
                }
                _ => layout.kind = TypeKind::Unusual,
            }
            let mut scalar = |size, is_float| {
                let size = if is_bits { 1 } else { size };
                layout.scalars.push(Scalar { ty, offset, size, is_float });
            };
            match types.shape(ty).ok()? {
                TypeShape::Scalar { size, ty } => scalar(size, ty == Type::Float),
                TypeShape::Pointer { size, .. } => scalar(size, false),
                TypeShape::Array { element, len } => {
                    // Past 16 elements, a type is in memory whatever they are.
                    let (size, len) = (route::size(types, element).ok()?, len.unwrap_or(0).min(17));
                    layout.has_array |= len > 1;
                    let at = |index: u64| offset.saturating_add(index.saturating_mul(size));
                    pending.extend((0..len).rev().map(|it| (element, at(it), depth, false)));
                }
                TypeShape::Record { members, .. } => {
                    pending.extend(members.iter().rev().map(|member| {
                        (
                            member.ty,
                            offset.saturating_add(member.bit_offset / 8),
                            depth,
                            member.bit_width.is_some(),
                        )
                    }))
                }
            }
        }
        None
    }

    /// The integers and pointers in it that count as arguments.
    pub fn arguments(&self, language: Language) -> Vec<Id> {
        let counts = match language {
            Language::C => self.is_scalar,
            Language::Rust => self.is_scalar || self.is_slice(),
            Language::Go => !self.has_array,
        };
        let integers =
            self.scalars.iter().filter(|scalar| counts && !scalar.is_float && scalar.size <= 8);
        integers.map(|it| it.ty).collect()
    }

    /// Whether it is a Rust reference to a slice or a string: a pointer and a length.
    fn is_slice(&self) -> bool {
        self.starts_with_data_ptr && self.scalars.len() == 2
    }

    pub fn is_float(&self) -> bool {
        self.kind == TypeKind::SpecialFloat
            || !self.scalars.is_empty() && self.scalars.iter().all(|it| it.is_float)
    }

    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    fn class(&self, arch: Arch, language: Language) -> Class {
        let count =
            |is_float| self.scalars.iter().filter(|it| it.is_float == is_float).count() as u8;
        let each_in_a_register = Class::Registers { integers: count(false), floats: count(true) };
        match (language, self.kind) {
            _ if self.size == 0 => Class::Registers { integers: 0, floats: 0 },
            (Language::Go, _) if self.has_array || self.scalars.len() > 32 => Class::Memory,
            (Language::Go, _) if self.scalars.is_empty() => Class::Unknown,
            (Language::Go, _) => each_in_a_register,
            (_, TypeKind::SpecialFloat) => Class::SpecialFloat,
            (_, TypeKind::Plain) if self.is_scalar && self.size <= 8 => each_in_a_register,
            (Language::Rust, _) if self.is_slice() => each_in_a_register,
            (Language::Rust, _) | (_, TypeKind::Unusual) => Class::Unknown,
            (_, TypeKind::NonTrivial) => Class::Reference,
            _ if arch == Arch::X86_64 => self.system_v(),
            _ => self.aapcs(),
        }
    }

    /// Each word goes in an integer register if it holds any integer, and else in a float's.
    fn system_v(&self) -> Class {
        if self.size > 16
            || self.scalars.iter().any(|scalar| scalar.offset % scalar.size.max(1) != 0)
        {
            return Class::Memory;
        }
        let (mut integers, mut floats) = (0, 0);
        for word in 0..2 {
            let inside = self.scalars.iter().filter(|it| it.offset / 8 == word);
            match inside.map(|it| it.is_float).min() {
                Some(false) => integers += 1,
                Some(true) => floats += 1,
                None => {}
            }
        }
        Class::Registers { integers, floats }
    }

    fn aapcs(&self) -> Class {
        let Some(first) = self.scalars.first() else { return Class::Unknown };
        let is_homogeneous =
            self.scalars.iter().all(|scalar| scalar.is_float && scalar.size == first.size);
        match self.size / first.size.max(1) {
            floats @ ..=4 if is_homogeneous => {
                Class::Registers { integers: 0, floats: floats as u8 }
            }
            _ if self.size > 16 => Class::Reference,
            _ => Class::Registers { integers: self.size.div_ceil(8) as u8, floats: 0 },
        }
    }
}

enum Class {
    Registers {
        integers: u8,
        floats: u8,
    },
    /// The value is copied onto the stack.
    Memory,
    /// The value is replaced by a pointer to a copy.
    Reference,
    SpecialFloat,
    Unknown,
}

/// Hands out registers and stack slots to a function's parameters, in order.
#[derive(Clone)]
pub struct Allocator {
    /// Whether it follows Microsoft's x64 convention, which GCC calls `ms_abi`.
    pub is_ms_abi: bool,
    arch: Arch,
    language: Language,
    /// The next integer register and the next stack slot, while those are known.
    pub register: Option<u8>,
    pub stack: Option<u64>,
    floats: u8,
}

impl Allocator {
    pub fn new(arch: Arch, language: Language) -> Self {
        let stack = (language != Language::Go).then_some(0);
        Self { is_ms_abi: false, arch, language, register: Some(0), stack, floats: 0 }
    }

    /// A result that fits no register takes the first position for its address.
    pub fn ms_abi<Id: Copy>(result: Option<&TypeLayout<Id>>) -> Self {
        let is_in_memory = result.is_some_and(|result| {
            ![0, 1, 2, 4, 8].contains(&result.size) || result.kind == TypeKind::NonTrivial
        });
        let stack = Some(if is_in_memory { 8 } else { 0 });
        Self { is_ms_abi: true, stack, ..Self::new(Arch::X86_64, Language::C) }
    }

    /// Each parameter takes one position, whatever its type. The first four are in registers.
    fn take_position(&mut self) -> Option<ArgumentPlace> {
        const RCX_RDX_R8_R9: [u8; 4] = [3, 2, 4, 5];
        let offset = self.stack?;
        self.stack = Some(offset + 8);
        let register = RCX_RDX_R8_R9.get(offset as usize / 8);
        Some(
            register.map_or(ArgumentPlace::Stack(offset), |&register| {
                ArgumentPlace::Register(register)
            }),
        )
    }

    /// On x86, a result in memory takes the first register for its address.
    pub fn take_result<Id: Copy>(&mut self, result: Option<&TypeLayout<Id>>) {
        if self.arch == Arch::Aarch64 || self.language == Language::Go {
            return;
        }
        self.register = result.and_then(|layout| match layout.class(self.arch, self.language) {
            Class::Registers { .. } | Class::SpecialFloat => Some(0),
            Class::Memory | Class::Reference => Some(1),
            // Rust's way with two words has changed from version to version.
            Class::Unknown
                if self.language == Language::Rust && !(9..=16).contains(&layout.size) =>
            {
                Some((layout.size > 16).into())
            }
            Class::Unknown => None,
        });
    }

    /// Where the parameter's first word is, if in an integer register or on the stack.
    pub fn take<Id: Copy>(&mut self, parameter: Option<&TypeLayout<Id>>) -> Option<ArgumentPlace> {
        if self.is_ms_abi {
            return self.take_position();
        }
        let size = parameter.map_or(0, |it| it.size);
        match parameter.map_or(Class::Unknown, |it| it.class(self.arch, self.language)) {
            Class::Registers { integers, floats } => self.take_registers(integers, floats, size),
            Class::Reference => self.take_registers(1, 0, 8),
            Class::Memory => self.take_stack(size),
            Class::SpecialFloat => self.stack.take().and(None),
            Class::Unknown => self.register.take().and(None),
        }
    }

    fn take_registers(&mut self, integers: u8, floats: u8, size: u64) -> Option<ArgumentPlace> {
        let is_go = self.language == Language::Go;
        let (first, all) = (self.register?, self.arch.arguments(is_go).count() as u8);
        let all_floats = if is_go { 15 } else { FLOAT_REGISTERS };
        if first + integers <= all && self.floats + floats <= all_floats {
            (self.register, self.floats) = (Some(first + integers), self.floats + floats);
            return Some(ArgumentPlace::Register(first));
        }
        match (self.arch, self.language) {
            // Rust splits a pair between the last register and the stack.
            (_, Language::Rust) if integers > 1 => self.register = None,
            (Arch::Aarch64, Language::C) if integers > 0 => self.register = Some(all),
            (Arch::Aarch64, Language::C) => self.floats = all_floats,
            _ => {}
        }
        self.take_stack(size)
    }

    fn take_stack(&mut self, size: u64) -> Option<ArgumentPlace> {
        let offset = self.register.and(self.stack)?;
        self.stack = size.checked_next_multiple_of(8).and_then(|it| offset.checked_add(it));
        Some(ArgumentPlace::Stack(offset))
    }
}
