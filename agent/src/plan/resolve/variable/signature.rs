//! The integers and pointers that a function takes and returns, and where they are.

use btf_rs::{Btf, BtfType};

use super::abi::{Allocator, Language, Layout, Location, Traits};
use super::dwarf::{DebugInfo, Ref};
use super::route::{Shape, Start, Types};
use super::{Error, Wanted, route};
use crate::host::btf::KernelTypes;
use crate::host::elf::debug::Binary;
use crate::plan::resolve::probe::operand::Arch;
use crate::plan::resolve::route::{Route, ValueLayout};

/// A function as debug information describes it.
pub struct Declaration<Id> {
    pub language: Language,
    /// Whether the compiler has changed what it takes or returns.
    pub is_altered: bool,
    pub result: Option<Id>,
    pub parameters: Vec<Parameter<Id>>,
}

pub struct Parameter<Id> {
    /// `None` for the `...` of a variadic function.
    pub ty: Option<Id>,
    pub tracked: Tracked,
}

/// Where the compiler says that a parameter's words are.
pub enum Tracked {
    AtEntry(Vec<Option<Location>>),
    /// For the whole function, which may not include its prologue.
    InBody(Vec<Option<Location>>),
    /// In memory, or it does not say.
    Elsewhere,
    /// It is unused, and callers may leave anything in its register.
    Nowhere,
}

/// What a probe needs of a signature. The default is that of a function without one.
#[derive(Clone, Default)]
pub struct Passing {
    /// Each integer or pointer argument, or `None` if it cannot be read.
    pub arguments: Vec<Option<(Location, ValueLayout)>>,
    pub is_known: bool,
    /// The register that a term for the argument after those reads, if there can be one.
    pub next_register: Option<u8>,
    pub result: Returned,
}

/// What the register for results holds.
#[derive(Clone, Default)]
pub enum Returned {
    #[default]
    Undescribed,
    Integer(ValueLayout),
    /// Part of a structure, or a result that the compiler may have removed.
    Doubtful,
    /// The function returns nothing, or a float.
    Nothing,
}

pub struct Signature<T: Types> {
    types: T,
    function: Option<Ref>,
    /// In the order of [`Passing::arguments`].
    arguments: Vec<T::Id>,
    result: Option<T::Id>,
    pub passing: Passing,
}

impl<T: Traits> Signature<T> {
    fn new(types: T, declaration: Option<Declaration<T::Id>>) -> Self {
        let passing = Passing::default();
        let mut signature =
            Self { types, function: None, arguments: vec![], result: None, passing };
        if let Some(declaration) = declaration {
            signature.passing.is_known = true;
            let mut allocator = Allocator::new(Arch::HOST, declaration.language);
            signature.place_result(&declaration, &mut allocator);
            signature.place_arguments(&declaration, &mut allocator);
        }
        signature
    }

    fn place_result(&mut self, declaration: &Declaration<T::Id>, allocator: &mut Allocator) {
        self.passing.result = Returned::Nothing;
        let Some(ty) = declaration.result else { return };
        let layout = Layout::of(&self.types, ty);
        allocator.take_result(layout.as_ref());
        self.result =
            layout.as_ref().and_then(|it| it.arguments(declaration.language).first().copied());
        self.passing.result = match self.result.and_then(|it| route::value(&self.types, it).ok()) {
            _ if layout.is_some_and(|it| it.is_float() || it.is_empty()) => Returned::Nothing,
            Some(value) if !declaration.is_altered => Returned::Integer(value),
            _ => Returned::Doubtful,
        };
    }

    fn place_arguments(&mut self, declaration: &Declaration<T::Id>, allocator: &mut Allocator) {
        let &Declaration { language, is_altered, .. } = declaration;
        allocator.register.take_if(|_| is_altered);
        for Parameter { ty, tracked } in &declaration.parameters {
            let Some(ty) = ty else {
                self.passing.next_register = allocator.register;
                return;
            };
            let layout = Layout::of(&self.types, *ty);
            let first = allocator.take(layout.as_ref());
            // Go counts only what is in registers.
            let layout = layout.filter(|_| language != Language::Go || first.is_some());
            for (word, ty) in layout.iter().flat_map(|it| it.arguments(language)).enumerate() {
                let by_convention = match first {
                    Some(Location::Register(first)) => Some(Location::Register(first + word as u8)),
                    other => other.filter(|_| word == 0),
                };
                let location = match tracked {
                    Tracked::InBody(_) if language == Language::C && first.is_some() => {
                        by_convention
                    }
                    Tracked::AtEntry(words) | Tracked::InBody(words) => {
                        words.get(word).copied().flatten()
                    }
                    Tracked::Elsewhere => by_convention,
                    Tracked::Nowhere => None,
                };
                self.passing.arguments.push(location.zip(route::value(&self.types, ty).ok()));
                self.arguments.push(ty);
            }
        }
        if allocator.register.is_none() {
            self.passing.next_register = Some(self.arguments.len().min(u8::MAX.into()) as u8);
        }
    }
}

impl Traits for Btf {}

impl Signature<Btf> {
    /// `None` when BTF lacks it, or has several functions of that name.
    pub fn in_kernel(name: &str) -> Option<Self> {
        let is_function = |it: &btf_rs::Type| matches!(it, btf_rs::Type::Func(_));
        let btf = KernelTypes::load().ok()?.or_module_with(name, is_function).btf;
        let mut functions = btf.resolve_types_by_name(name).ok()?;
        functions.retain(is_function);
        let [btf_rs::Type::Func(function)] = &functions[..] else { return None };
        let btf_rs::Type::FuncProto(it) = btf.resolve_chained_type(function).ok()? else {
            return None;
        };
        let unless_void = |id: u32| (id != 0).then_some(id);
        let types = it.parameters.iter().map(|it| unless_void(it.get_type_id()?));
        let declaration = Declaration {
            language: Language::C,
            is_altered: false,
            result: unless_void(it.return_type_id()),
            parameters: types.map(|ty| Parameter { ty, tracked: Tracked::Elsewhere }).collect(),
        };
        Some(Self::new(btf, Some(declaration)))
    }
}

impl Signature<DebugInfo> {
    /// `None` when the file has no debug information.
    pub fn load(binary: &Binary, address: u64, is_clone: bool) -> Result<Option<Self>, Error> {
        let Some(info) = DebugInfo::load(binary)? else { return Ok(None) };
        let function = info.definition(gimli::DW_TAG_subprogram, address, b"")?;
        let declaration = function.map(|it| info.declaration(it, address, is_clone)).transpose()?;
        Ok(Some(Self { function, ..Self::new(info, declaration.flatten()) }))
    }

    pub fn inlined_copies(&self) -> Result<usize, Error> {
        self.function.map_or(Ok(0), |it| self.types.inlined_copies(it))
    }

    /// The route from the object that an argument, or the result, points at.
    pub fn route(&self, position: Option<usize>, wanted: &Wanted) -> Result<Route, Error> {
        let name = &wanted.variable.name;
        let own = position.map_or(self.result, |it| self.arguments.get(it).copied());
        let own = own.map(|it| self.types.shape(it)).transpose()?;
        let ty = match (wanted.cast, own) {
            (Some(cast), _) => self.types.type_named(cast)?.into(),
            (None, Some(Shape::Pointer { target: Some(ty), .. })) => ty,
            _ => {
                let lack = format!("what `{name}` points at is unknown: name it with `type=NAME`");
                return Err(Error::Untyped(lack));
            }
        };
        route::route(&self.types, name, Start::Pointee, ty, &wanted.variable.path)
    }
}
