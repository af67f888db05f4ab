//! The types of what a function takes and returns in integer registers.

use btf_rs::{Btf, BtfType};

use super::dwarf::DebugInfo;
use super::route::{self, Shape, Start, Types};
use super::{Error, Wanted};
use crate::host::btf::KernelTypes;
use crate::host::elf::debug::Binary;
use crate::model::catalog::Type;
use crate::model::variable::{Route, Value};

pub struct Signature<T: Types> {
    types: T,
    /// One for each register, as far as that can be told.
    arguments: Vec<T::Id>,
    is_complete: bool,
    result: Option<T::Id>,
}

/// What a probe needs of a signature.
#[derive(Default)]
pub struct Registers {
    pub arguments: Vec<Value>,
    /// Whether those are all.
    pub is_complete: bool,
    pub result: Option<Value>,
}

impl<T: Types> Signature<T> {
    /// Stops at a parameter without a type, and at a structure: which registers that takes depends
    /// on the language and on its members.
    fn new(types: T, result: Option<T::Id>, parameters: Vec<Option<T::Id>>) -> Self {
        let is_integer = |ty| match types.shape(ty) {
            Ok(Shape::Scalar { ty: Type::Float, .. }) => Some(false),
            Ok(Shape::Scalar { size: ..=8, .. } | Shape::Pointer { .. }) => Some(true),
            _ => None,
        };
        // A structure may be returned through a hidden first argument.
        let is_known = result.is_none_or(|it| is_integer(it).is_some());
        let known =
            parameters.iter().map_while(|&it| Some((it?, is_integer(it?).filter(|_| is_known)?)));
        let known: Vec<_> = known.collect();
        Self {
            // An assembler describes no parameters, whatever the function takes.
            is_complete: !known.is_empty() && known.len() == parameters.len(),
            arguments: known
                .into_iter()
                .filter_map(|(ty, is_integer)| is_integer.then_some(ty))
                .collect(),
            result: result.filter(|&it| is_integer(it) == Some(true)),
            types,
        }
    }

    pub fn registers(&self) -> Registers {
        let value = |&ty: &T::Id| route::value(&self.types, ty).ok();
        Registers {
            arguments: self.arguments.iter().map_while(value).collect(),
            is_complete: self.is_complete,
            result: self.result.as_ref().and_then(value),
        }
    }
}

impl Signature<Btf> {
    /// `None` when BTF lacks it, or has several functions of that name.
    pub fn in_kernel(name: &str) -> Option<Self> {
        let btf = KernelTypes::load().ok()?.0;
        let mut functions = btf.resolve_types_by_name(name).ok()?;
        functions.retain(|it| matches!(it, btf_rs::Type::Func(_)));
        let [btf_rs::Type::Func(function)] = &functions[..] else { return None };
        let btf_rs::Type::FuncProto(it) = btf.resolve_chained_type(function).ok()? else {
            return None;
        };
        let unless_void = |id: u32| (id != 0).then_some(id);
        let parameters = it.parameters.iter().map(|it| unless_void(it.get_type_id()?)).collect();
        Some(Self::new(btf, unless_void(it.return_type_id()), parameters))
    }
}

impl Signature<DebugInfo> {
    /// `None` when the file has no debug information.
    pub fn load(binary: &Binary, address: u64) -> Result<Option<Self>, Error> {
        let Some(info) = DebugInfo::load(binary)? else { return Ok(None) };
        let (mut result, mut parameters) = (None, vec![]);
        if let Some(function) = info.definition(gimli::DW_TAG_subprogram, address, b"")? {
            result = info.type_of(function)?.map(Into::into);
            let tags = [gimli::DW_TAG_formal_parameter, gimli::DW_TAG_unspecified_parameters];
            for (at, _) in
                info.children(function)?.into_iter().filter(|(_, it)| tags.contains(&it.tag()))
            {
                parameters.push(info.type_of(at)?.map(Into::into));
            }
        }
        Ok(Some(Self::new(info, result, parameters)))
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
