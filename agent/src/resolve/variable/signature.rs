//! The types of what a function takes and returns in integer registers.

use super::dwarf::{DebugInfo, Ref};
use super::route::{self, Route, Shape, Start, Types};
use super::{Error, Wanted};
use crate::host::elf::debug::Binary;
use crate::model::catalog::Type;
use crate::resolve::variable::Value;

pub struct Signature {
    info: DebugInfo,
    /// One for each register, as far as that can be told.
    arguments: Vec<Ref>,
    /// Whether those are all.
    pub is_complete: bool,
    result: Option<Ref>,
}

impl Signature {
    /// `None` when the file has no debug information.
    pub fn load(binary: &Binary, address: u64) -> Result<Option<Self>, Error> {
        let Some(info) = DebugInfo::load(binary)? else { return Ok(None) };
        let function = info.definition(gimli::DW_TAG_subprogram, address, b"")?;
        let mut it = Self { info, arguments: vec![], is_complete: false, result: None };
        if let Some(function) = function {
            it.read(function)?;
        }
        Ok(Some(it))
    }

    /// Stops at a structure: which registers it takes depends on the language and its members.
    fn read(&mut self, function: Ref) -> Result<(), Error> {
        if let Some(result) = self.info.type_of(function)? {
            match self.info.shape(result.into())? {
                Shape::Scalar { ty: Type::Float, .. } => {}
                Shape::Scalar { size: ..=8, .. } | Shape::Pointer { .. } => {
                    self.result = Some(result)
                }
                _ => return Ok(()),
            }
        }
        for (at, entry) in self.info.children(function)? {
            if entry.tag() == gimli::DW_TAG_unspecified_parameters {
                return Ok(());
            } else if entry.tag() == gimli::DW_TAG_formal_parameter {
                let Some(ty) = self.info.type_of(at)? else { return Ok(()) };
                match self.info.shape(ty.into())? {
                    Shape::Scalar { ty: Type::Float, .. } => {}
                    Shape::Scalar { size: ..=8, .. } | Shape::Pointer { .. } => {
                        self.arguments.push(ty)
                    }
                    _ => return Ok(()),
                }
            }
        }
        // An assembler describes no parameters, whatever the function takes.
        self.is_complete = !self.arguments.is_empty();
        Ok(())
    }

    /// The type of an argument, or with no position, of the result.
    pub fn value(&self, position: Option<usize>) -> Option<Value> {
        route::value(&self.info, self.type_of(position)?.into()).ok()
    }

    fn type_of(&self, position: Option<usize>) -> Option<Ref> {
        position.map_or(self.result, |it| self.arguments.get(it).copied())
    }

    /// The route from the object that an argument, or the result, points at.
    pub fn route(&self, position: Option<usize>, wanted: &Wanted) -> Result<Route, Error> {
        let name = &wanted.variable.name;
        let own = self.type_of(position).map(|it| self.info.shape(it.into())).transpose()?;
        let ty = match (wanted.cast, own) {
            (Some(cast), _) => self.info.type_named(cast)?.into(),
            (None, Some(Shape::Pointer { target: Some(ty), .. })) => ty,
            _ => {
                let lack = format!("what `{name}` points at is unknown: name it with `type=NAME`");
                return Err(Error::Untyped(lack));
            }
        };
        route::route(&self.info, name, Start::Pointee, ty, &wanted.variable.path)
    }
}
