//! The integers and pointers that a function takes and returns, and where they are.

use btf_rs::{Btf, BtfType};

use super::Arch;
use super::convention::{Allocator, ArgumentPlace, Language, TypeKinds, TypeLayout};
use crate::host::elf::debug::Binary;
use crate::host::kernel::btf::KernelTypes;
use crate::plan::resolve::route::{Route, ValueLayout};
use crate::plan::resolve::variable::dwarf::{DebugInfo, Ref};
use crate::plan::resolve::variable::route::{Start, TypeShape, Types};
use crate::plan::resolve::variable::{Error, Wanted, route};

/// A function as debug information describes it.
pub struct FunctionDeclaration<Id> {
    pub language: Language,
    /// Whether the compiler has changed what it takes or returns.
    pub is_altered: bool,
    /// Whether the compiler is GCC, which does not say when a function has another convention.
    pub may_be_ms_abi: bool,
    pub result: Option<Id>,
    pub parameters: Vec<DeclaredParameter<Id>>,
}

pub struct DeclaredParameter<Id> {
    /// `None` for the `...` of a variadic function.
    pub ty: Option<Id>,
    pub described: DwarfLocation,
}

/// Where the compiler says that a parameter's words are.
pub enum DwarfLocation {
    AtEntry(Vec<Option<ArgumentPlace>>),
    /// These places hold for the whole function, but perhaps not yet in its prologue.
    InBody(Vec<Option<ArgumentPlace>>),
    /// It is in the caller's frame, at this distance from the first argument on the stack.
    InCaller(u64),
    /// It is in memory, or the compiler does not say.
    Elsewhere,
    /// It is unused, and callers may leave anything in its register.
    Nowhere,
}

/// What a probe needs of a signature. The default is that of a function without one.
#[derive(Clone, Default)]
pub struct Passing {
    /// Each integer or pointer argument, or `None` if it cannot be read.
    pub arguments: Vec<Option<(ArgumentPlace, ValueLayout)>>,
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
    /// It holds part of a structure, or a result that the compiler may have removed.
    Doubtful,
    /// The function returns nothing, or a float.
    Nothing,
}

pub struct Signature<T: Types> {
    types: T,
    function: Option<Ref>,
    /// The arguments' types, in the order of [`Passing::arguments`].
    arguments: Vec<T::Id>,
    result: Option<T::Id>,
    pub passing: Passing,
}

impl<T: TypeKinds> Signature<T> {
    fn new(types: T, declaration: Option<FunctionDeclaration<T::Id>>) -> Self {
        let passing = Passing::default();
        let mut signature =
            Self { types, function: None, arguments: vec![], result: None, passing };
        if let Some(declaration) = declaration {
            signature.passing.is_known = true;
            let mut allocator = Allocator::new(Arch::HOST, declaration.language);
            signature.place_result(&declaration, &mut allocator);
            let is_ms_abi = signature.is_ms_abi(&declaration, allocator.clone());
            let ms_abi = || signature.ms_abi_allocator(&declaration);
            let mut allocator = is_ms_abi.then(ms_abi).unwrap_or(allocator);
            signature.place_arguments(&declaration, &mut allocator);
        }
        signature
    }

    fn ms_abi_allocator(&self, declaration: &FunctionDeclaration<T::Id>) -> Allocator {
        Allocator::ms_abi(
            declaration.result.and_then(|ty| TypeLayout::of(&self.types, ty)).as_ref(),
        )
    }

    /// Whether the compiler puts a parameter where Microsoft's convention does and the usual one
    /// does not, and none the other way round.
    fn is_ms_abi(&self, declaration: &FunctionDeclaration<T::Id>, mut usual: Allocator) -> bool {
        if !declaration.may_be_ms_abi || declaration.is_altered {
            return false;
        }
        let (mut microsoft, mut has_evidence) = (self.ms_abi_allocator(declaration), false);
        for DeclaredParameter { ty, described } in &declaration.parameters {
            let layout = ty.and_then(|ty| TypeLayout::of(&self.types, ty));
            // That convention gives each argument a stack slot, where the callee may store it.
            let slot = microsoft.stack.map(ArgumentPlace::Stack);
            let (theirs, ours) = (microsoft.take(layout.as_ref()), usual.take(layout.as_ref()));
            let found = match described {
                DwarfLocation::AtEntry(words) | DwarfLocation::InBody(words) => {
                    words.first().copied().flatten()
                }
                DwarfLocation::InCaller(offset) => Some(ArgumentPlace::Stack(*offset)),
                _ => None,
            };
            let fits_theirs = found == theirs || found == slot;
            if found.is_some() && found == ours && !fits_theirs {
                return false;
            }
            has_evidence |= found.is_some() && ours.is_some() && found != ours && fits_theirs;
        }
        has_evidence
    }

    fn place_result(
        &mut self,
        declaration: &FunctionDeclaration<T::Id>,
        allocator: &mut Allocator,
    ) {
        self.passing.result = Returned::Nothing;
        let Some(ty) = declaration.result else { return };
        let layout = TypeLayout::of(&self.types, ty);
        allocator.take_result(layout.as_ref());
        self.result =
            layout.as_ref().and_then(|it| it.arguments(declaration.language).first().copied());
        self.passing.result = match self.result.and_then(|it| route::value(&self.types, it).ok()) {
            _ if layout.is_some_and(|layout| layout.is_float() || layout.is_empty()) => {
                Returned::Nothing
            }
            Some(value) if !declaration.is_altered => Returned::Integer(value),
            _ => Returned::Doubtful,
        };
    }

    fn place_arguments(
        &mut self,
        declaration: &FunctionDeclaration<T::Id>,
        allocator: &mut Allocator,
    ) {
        let &FunctionDeclaration { language, is_altered, .. } = declaration;
        allocator.register.take_if(|_| is_altered);
        for DeclaredParameter { ty, described } in &declaration.parameters {
            let Some(ty) = ty else {
                self.passing.next_register = allocator.register.filter(|_| !allocator.is_ms_abi);
                return;
            };
            let layout = TypeLayout::of(&self.types, *ty);
            let first = allocator.take(layout.as_ref());
            // Go counts only what is in registers.
            let layout = layout.filter(|_| language != Language::Go || first.is_some());
            for (word, ty) in layout.iter().flat_map(|it| it.arguments(language)).enumerate() {
                let by_convention = match first {
                    Some(ArgumentPlace::Register(first)) => {
                        Some(ArgumentPlace::Register(first + word as u8))
                    }
                    other => other.filter(|_| word == 0),
                };
                let location = match described {
                    DwarfLocation::InBody(_) if language == Language::C && first.is_some() => {
                        by_convention
                    }
                    DwarfLocation::AtEntry(words) | DwarfLocation::InBody(words) => {
                        words.get(word).copied().flatten()
                    }
                    DwarfLocation::InCaller(_) | DwarfLocation::Elsewhere => by_convention,
                    DwarfLocation::Nowhere => None,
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

impl TypeKinds for Btf {}

impl Signature<Btf> {
    /// Returns `None` if BTF lacks the function, or has several of that name.
    pub fn in_kernel(name: &str) -> Option<Self> {
        let is_function = |ty: &btf_rs::Type| matches!(ty, btf_rs::Type::Func(_));
        let btf = KernelTypes::load().ok()?.or_module_with(name, is_function).btf;
        let mut functions = btf.resolve_types_by_name(name).ok()?;
        functions.retain(is_function);
        let [btf_rs::Type::Func(function)] = &functions[..] else { return None };
        let btf_rs::Type::FuncProto(it) = btf.resolve_chained_type(function).ok()? else {
            return None;
        };
        let unless_void = |id: u32| (id != 0).then_some(id);
        let types = it.parameters.iter().map(|it| unless_void(it.get_type_id()?));
        let declaration = FunctionDeclaration {
            language: Language::C,
            is_altered: false,
            may_be_ms_abi: false,
            result: unless_void(it.return_type_id()),
            parameters: types
                .map(|ty| DeclaredParameter { ty, described: DwarfLocation::Elsewhere })
                .collect(),
        };
        Some(Self::new(btf, Some(declaration)))
    }
}

impl Signature<DebugInfo> {
    /// Returns `None` if the file has no debug information.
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
            (None, Some(TypeShape::Pointer { target: Some(ty), .. })) => ty,
            _ => {
                let lack = format!("what `{name}` points at is unknown: name it with `type=NAME`");
                return Err(Error::Untyped(lack));
            }
        };
        route::route(&self.types, name, Start::Pointee, ty, &wanted.variable.path)
    }
}
