//! What DWARF says of a function: its parameters, where they are at its entry, and its inlined copies.

use foldhash::HashMap;
use gimli::constants::*;
use gimli::{AttributeValue as Attribute, Operation};

use super::Arch;
use super::convention::{ArgumentPlace, Language, TypeKind, TypeKinds};
use super::signature::{DeclaredParameter, DwarfLocation, FunctionDeclaration};
use crate::host::elf::dwarf::DwarfReader;
use crate::plan::resolve::variable::Error;
use crate::plan::resolve::variable::dwarf::{DebugInfo, DwarfEntry, Ref};
use crate::plan::resolve::variable::dwarf_types::Id;
use crate::plan::resolve::variable::route::MAX_DEPTH;

/// In larger debug information, only a function's own unit is searched for its inlined copies.
const MAX_SEARCHED: usize = 64 << 20;

impl DebugInfo {
    /// `None` when it gives the function no types, as an assembler and `-g1` do. A clone lists the
    /// parameters that it has lost last, so their order is taken from the original.
    pub fn declaration(
        &self,
        function: Ref,
        address: u64,
        is_clone: bool,
    ) -> Result<Option<FunctionDeclaration<Id>>, Error> {
        let original = *self.origins(function, DW_AT_abstract_origin)?.last().unwrap_or(&function);
        let language = self.language(original)?;
        let mut instances = vec![];
        for parameter in self.parameters(function)? {
            instances.push((self.origins(parameter, DW_AT_abstract_origin)?, parameter));
        }
        let is_described = !instances.is_empty()
            || self.type_of(function)?.is_some()
            || self.has_types(original)?;
        let convention = self.inherited(function, DW_AT_calling_convention)?;
        let mut declaration = FunctionDeclaration {
            language,
            is_altered: is_clone
                || matches!(convention, Some(Attribute::CallingConvention(it)) if it != DW_CC_normal),
            may_be_ms_abi: Arch::HOST == Arch::X86_64 && self.is_from_gcc(function)?,
            result: self.type_of(function)?.map(Id::from),
            parameters: vec![],
        };
        for at in
            self.parameters(if is_clone || language == Language::Go { original } else { function })?
        {
            let ty = self.type_of(at)?.map(Id::from);
            // Go lists results among the parameters.
            if let Some(Attribute::Flag(true)) = self.inherited(at, DW_AT_variable_parameter)? {
                declaration.result = declaration.result.or(ty);
                continue;
            }
            let described = match instances.iter().find(|(origins, _)| origins.contains(&at)) {
                _ if language == Language::Go => DwarfLocation::Elsewhere,
                Some(&(_, instance)) => self.described(instance, address)?,
                None => DwarfLocation::Nowhere,
            };
            declaration.parameters.push(DeclaredParameter { ty, described });
        }
        Ok(is_described.then_some(declaration))
    }

    /// Whether an entry's unit describes types at all.
    fn has_types(&self, at: Ref) -> Result<bool, Error> {
        let tags = [DW_TAG_base_type, DW_TAG_pointer_type, DW_TAG_imported_unit];
        Ok(self.children(self.root(at)?)?.iter().any(|(_, it)| tags.contains(&it.tag())))
    }

    fn is_from_gcc(&self, at: Ref) -> Result<bool, Error> {
        let unit = self.root(at)?;
        let producer = self.text(unit, &self.entry(unit)?, DW_AT_producer);
        Ok(producer.is_some_and(|producer| producer.starts_with("GNU ")))
    }

    fn language(&self, at: Ref) -> Result<Language, Error> {
        Ok(match self.entry(self.root(at)?)?.attr_value(DW_AT_language) {
            Some(Attribute::Language(it)) if it == DW_LANG_Rust => Language::Rust,
            Some(Attribute::Language(it)) if it == DW_LANG_Go => Language::Go,
            _ => Language::C,
        })
    }

    /// Lists the parameters, including the `...` of a variadic function, which has no type.
    fn parameters(&self, function: Ref) -> Result<Vec<Ref>, Error> {
        let mut all = vec![];
        for (at, entry) in self.children(function)? {
            if entry.tag() == DW_TAG_GNU_formal_parameter_pack {
                all.extend(self.children(at)?.into_iter().map(|(at, _)| at));
            } else if [DW_TAG_formal_parameter, DW_TAG_unspecified_parameters]
                .contains(&entry.tag())
            {
                all.push(at);
            }
        }
        Ok(all)
    }

    /// Lists an entry, and those that `link` leads to from it.
    fn origins(&self, mut at: Ref, link: DwAt) -> Result<Vec<Ref>, Error> {
        let mut all = vec![at];
        while let Some(next) =
            self.reference(at, &self.entry(at)?, link)?.filter(|_| all.len() < MAX_DEPTH)
        {
            all.push(next);
            at = next;
        }
        Ok(all)
    }

    /// Lists an entry, its abstract instance and its declaration.
    fn ancestry(&self, at: Ref) -> Result<Vec<Ref>, Error> {
        let mut all = self.origins(at, DW_AT_abstract_origin)?;
        let last = all.pop().unwrap_or(at);
        all.extend(self.origins(last, DW_AT_specification)?);
        Ok(all)
    }

    fn inherited(&self, at: Ref, name: DwAt) -> Result<Option<Attribute<DwarfReader>>, Error> {
        Ok(self.ancestry(at)?.into_iter().find_map(|it| self.entry(it).ok()?.attr_value(name)))
    }

    fn described(&self, at: Ref, address: u64) -> Result<DwarfLocation, Error> {
        let entry = self.entry(at)?;
        if let Some(value) = entry.attr(DW_AT_const_value) {
            let value = value.udata_value().map(|it| it as i64).or(value.sdata_value());
            return Ok(DwarfLocation::AtEntry(vec![value.map(ArgumentPlace::Constant)]));
        }
        let Some(location) = entry.attr(DW_AT_location) else { return Ok(DwarfLocation::Nowhere) };
        let (file, unit) = self.file_and_unit(at)?;
        if let Some(expression) = location.exprloc_value() {
            // GCC's frame base is the canonical frame address, where the stack's arguments start.
            if let Ok(Some(Operation::FrameOffset { offset: offset @ 0.. })) =
                expression.clone().operations(unit.encoding()).next()
            {
                return Ok(DwarfLocation::InCaller(offset as u64));
            }
            return Ok(words(expression, unit.encoding())
                .map_or(DwarfLocation::Elsewhere, DwarfLocation::InBody));
        }
        let Some(mut list) = file.attr_locations(&unit, location.value())? else {
            return Ok(DwarfLocation::Elsewhere);
        };
        while let Some(it) = list.next()? {
            // GCC gives the entry an empty range when the value is lost before the first instruction.
            if it.range.begin == address || (it.range.begin..it.range.end).contains(&address) {
                return Ok(words(it.data, unit.encoding())
                    .map_or(DwarfLocation::Elsewhere, DwarfLocation::AtEntry));
            }
        }
        Ok(DwarfLocation::Nowhere)
    }

    /// Counts the places where the compiler put the function's body instead of a call.
    pub fn inlined_copies(&self, function: Ref) -> Result<usize, Error> {
        // Each unit describes a function that it inlines anew, so the linker's name identifies it.
        let identity = |at: Ref| {
            let declared = *self.ancestry(at).ok()?.last()?;
            let is_shared = |name| self.inherited(at, name).ok().flatten().is_some();
            let name = [DW_AT_linkage_name, DW_AT_name].into_iter().find_map(|name| {
                let mut ancestry = self.ancestry(at).ok()?.into_iter().rev();
                ancestry.find_map(|origin| self.text(origin, &self.entry(origin).ok()?, name))
            });
            let is_shared = is_shared(DW_AT_external) || is_shared(DW_AT_linkage_name);
            Some((name?, (!is_shared).then_some(declared)))
        };
        let Some(wanted) = identity(function) else { return Ok(0) };
        let mut count = 0;
        for unit in self.units_from(function, MAX_SEARCHED) {
            let mut origins = HashMap::<_, usize>::default();
            for origin in
                self.references_in(unit, DW_TAG_inlined_subroutine, DW_AT_abstract_origin)?
            {
                *origins.entry(origin).or_default() += 1;
            }
            origins.retain(|&origin, _| identity(origin).as_ref() == Some(&wanted));
            count += origins.values().sum::<usize>();
        }
        Ok(count)
    }

    /// Whether the Itanium C++ ABI passes this class by reference for what it declares itself.
    fn is_non_trivial(&self, class: Ref, entry: &DwarfEntry) -> Result<bool, Error> {
        if let Some(Attribute::CallingConvention(it)) = entry.attr_value(DW_AT_calling_convention) {
            return Ok(it == DW_CC_pass_by_reference);
        }
        let name = self.name(class, entry).unwrap_or_default();
        let (mut can_be_copied, mut declares_copy) = (false, false);
        for (at, member) in self.children(class)? {
            if member.has_attr(DW_AT_virtuality) {
                return Ok(true);
            }
            let own = self.name(at, &member).filter(|_| member.tag() == DW_TAG_subprogram);
            let Some(own) = own.filter(|_| !member.has_attr(DW_AT_artificial)) else { continue };
            let copies = name.split('<').next() == Some(&own) && self.takes_only(at, &name)?;
            let is_deleted = member.has_attr(DW_AT_deleted);
            let defaulted = member.attr(DW_AT_defaulted).and_then(|it| it.udata_value());
            let is_provided = !is_deleted && defaulted != Some(DW_DEFAULTED_in_class.0.into());
            if is_provided && (copies || own.starts_with('~')) {
                return Ok(true);
            }
            declares_copy |= copies;
            can_be_copied |= copies && !is_deleted;
        }
        Ok(declares_copy && !can_be_copied)
    }

    /// Whether a method's only parameter beside `this` is a reference to the named class.
    fn takes_only(&self, method: Ref, class: &str) -> Result<bool, Error> {
        let [_, only] = self.parameters(method)?[..] else { return Ok(false) };
        let inner =
            |at| Ok::<_, Error>(self.type_of(at)?.map(|it| self.bare(it)).transpose()?.flatten());
        let Some((reference, entry)) = inner(only)? else { return Ok(false) };
        Ok([DW_TAG_reference_type, DW_TAG_rvalue_reference_type].contains(&entry.tag())
            && inner(reference)?.and_then(|(at, it)| self.name(at, &it)).as_deref() == Some(class))
    }
}

impl TypeKinds for DebugInfo {
    fn kind_of(&self, id: Id) -> TypeKind {
        let Ok((at, entry)) = self.complete(id.0) else { return TypeKind::Unusual };
        let number = |name| entry.attr(name).and_then(|it| it.udata_value()).unwrap_or(0);
        let size = number(DW_AT_byte_size);
        #[allow(non_upper_case_globals)]
        match (entry.tag(), entry.attr_value(DW_AT_encoding)) {
            (DW_TAG_base_type, Some(Attribute::Encoding(encoding))) => match encoding {
                DW_ATE_float if size == 4 || size == 8 => TypeKind::Plain,
                DW_ATE_float | DW_ATE_complex_float | DW_ATE_decimal_float if size <= 16 => {
                    TypeKind::SpecialFloat
                }
                _ if size > 8 => TypeKind::Unusual,
                _ => TypeKind::Plain,
            },
            (DW_TAG_structure_type | DW_TAG_class_type | DW_TAG_union_type, _) => {
                match self.is_non_trivial(at, &entry) {
                    Ok(true) => TypeKind::NonTrivial,
                    Ok(false) if number(DW_AT_alignment) <= 8 => TypeKind::Plain,
                    _ => TypeKind::Unusual,
                }
            }
            (DW_TAG_array_type, _) if entry.has_attr(DW_AT_GNU_vector) => TypeKind::Unusual,
            (DW_TAG_unspecified_type, _) if !self.is_nullptr(at, &entry) => TypeKind::Unusual,
            _ => TypeKind::Plain,
        }
    }
}

/// Where each piece of a value is. `None` unless any is in an argument's register or is constant.
fn words(
    expression: gimli::Expression<DwarfReader>,
    encoding: gimli::Encoding,
) -> Option<Vec<Option<ArgumentPlace>>> {
    let register =
        |register: gimli::Register| Arch::HOST.argument_in(register.0).map(ArgumentPlace::Register);
    let (mut operations, mut pieces) = (expression.operations(encoding), vec![vec![]]);
    while let Some(operation) = operations.next().ok()? {
        match operation {
            Operation::Piece { .. } => pieces.push(vec![]),
            other => pieces.last_mut()?.push(other),
        }
    }
    let word = |piece: &Vec<Operation<DwarfReader>>| match &piece[..] {
        [Operation::Register { register: it }] => register(*it),
        [Operation::EntryValue { expression }, Operation::StackValue] => {
            match gimli::Expression(expression.clone()).operations(encoding).next().ok()?? {
                Operation::Register { register: it } => register(it),
                _ => None,
            }
        }
        [Operation::UnsignedConstant { value }, Operation::StackValue] => {
            Some(ArgumentPlace::Constant(*value as i64))
        }
        [Operation::SignedConstant { value }, Operation::StackValue] => {
            Some(ArgumentPlace::Constant(*value))
        }
        _ => None,
    };
    let words: Vec<_> = pieces.iter().map(word).collect();
    words.iter().any(Option::is_some).then_some(words)
}
