//! The shapes of DWARF's types.

use gimli::constants::*;
use tripline_stream::model::catalog::Type;

use super::Error;
use super::dwarf::{DebugInfo, DwarfEntry, Ref};
use super::route::{MAX_DEPTH, TypeMember, TypeShape, Types};

/// A type, less this many leading dimensions if it is an array. A pointer to a method counts as an
/// array of two words.
#[derive(Clone, Copy)]
pub struct Id(pub Ref, usize);

impl From<Ref> for Id {
    fn from(at: Ref) -> Self {
        Self(at, 0)
    }
}

fn number(entry: &DwarfEntry, name: DwAt) -> Option<u64> {
    entry.attr(name)?.udata_value()
}

impl Types for DebugInfo {
    type Id = Id;

    fn shape(&self, Id(at, dimension): Id) -> Result<TypeShape<Id>, Error> {
        let (at, entry) = self.complete(at)?;
        let size = number(&entry, DW_AT_byte_size);
        let inner = self.reference(at, &entry, DW_AT_type)?;
        #[allow(non_upper_case_globals)]
        Ok(match entry.tag() {
            DW_TAG_base_type => {
                let size = size.unwrap_or(0);
                TypeShape::Scalar { size, ty: base_type(&entry, size) }
            }
            DW_TAG_pointer_type | DW_TAG_reference_type | DW_TAG_rvalue_reference_type => {
                let target = inner.filter(|&it| !matches!(self.bare(it), Ok(None)));
                TypeShape::Pointer { size: self.address_size(at), target: target.map(Id::from) }
            }
            DW_TAG_unspecified_type if self.is_nullptr(at, &entry) => {
                TypeShape::Pointer { size: self.address_size(at), target: None }
            }
            // The Itanium C++ ABI makes it an offset, or for a method an address and an adjustment.
            DW_TAG_ptr_to_member_type => match inner.map(|it| self.bare(it)).transpose()?.flatten()
            {
                Some((_, member)) if member.tag() == DW_TAG_subroutine_type && dimension == 0 => {
                    TypeShape::Array { element: Id(at, 1), len: Some(2) }
                }
                _ => TypeShape::Scalar {
                    size: self.address_size(at),
                    ty: Type::Int { signed: true },
                },
            },
            DW_TAG_enumeration_type => {
                TypeShape::Scalar { size: size.unwrap_or(0), ty: self.enumeration(at, inner)? }
            }
            DW_TAG_array_type => {
                let ranges = self.children(at)?;
                let len = ranges.get(dimension).and_then(|(_, range)| {
                    number(range, DW_AT_count)
                        .or_else(|| number(range, DW_AT_upper_bound)?.checked_add(1))
                });
                let element = match dimension + 1 < ranges.len() {
                    true => Id(at, dimension + 1),
                    false => inner.ok_or(Error::DanglingType)?.into(),
                };
                TypeShape::Array { element, len }
            }
            _ => TypeShape::Record { size: size.unwrap_or(0), members: self.members(at)? },
        })
    }
}

impl DebugInfo {
    /// The type with this qualified name. Source files can each have their own, which must agree.
    pub fn type_named(&self, qualified: &str) -> Result<Ref, Error> {
        if let Some(&known) = self.named.borrow().get(qualified) {
            return Ok(known);
        }
        let outside_brackets = qualified.split('<').next().unwrap_or_default();
        let last = &qualified[outside_brackets.rfind("::").map_or(0, |at| at + 2)..];
        let mut found = vec![];
        for at in self.types_named(last)? {
            if self.qualified_name(at)? == qualified {
                found.extend(self.bare(at)?.filter(|(_, it)| !it.has_attr(DW_AT_declaration)));
            }
        }
        let layout = |(at, entry): &(Ref, DwarfEntry)| {
            let members =
                self.members(*at)?.into_iter().map(|member| (member.name, member.bit_offset));
            Ok::<_, Error>((number(entry, DW_AT_byte_size), members.collect::<Vec<_>>()))
        };
        let name = qualified.replace(char::is_control, "?");
        let first = found.first().ok_or_else(|| Error::NoSuchType(name.clone()))?;
        let expected = layout(first)?;
        for other in &found[1..] {
            if layout(other)? != expected {
                return Err(Error::AmbiguousType(name));
            }
        }
        self.named.borrow_mut().insert(qualified.into(), first.0);
        Ok(first.0)
    }

    pub fn is_nullptr(&self, at: Ref, entry: &DwarfEntry) -> bool {
        self.name(at, entry).is_some_and(|name| name == "decltype(nullptr)")
    }

    /// A type without its typedefs and qualifiers; `None` for `void`.
    pub fn bare(&self, mut at: Ref) -> Result<Option<(Ref, DwarfEntry)>, Error> {
        const TRANSPARENT: [DwTag; 5] = [
            DW_TAG_typedef,
            DW_TAG_const_type,
            DW_TAG_volatile_type,
            DW_TAG_restrict_type,
            DW_TAG_atomic_type,
        ];
        for _ in 0..MAX_DEPTH {
            let entry = self.entry(at)?;
            let link = match entry.has_attr(DW_AT_signature) {
                true => DW_AT_signature,
                false if TRANSPARENT.contains(&entry.tag()) => DW_AT_type,
                false => return Ok(Some((at, entry))),
            };
            let Some(next) = self.reference(at, &entry, link)? else { return Ok(None) };
            at = next;
        }
        Err(Error::Overflow)
    }

    /// Like [`Self::bare`], but finds the definition, since a source file may know only the name.
    pub fn complete(&self, at: Ref) -> Result<(Ref, DwarfEntry), Error> {
        let (at, entry) = self.bare(at)?.ok_or(Error::DanglingType)?;
        if !entry.has_attr(DW_AT_declaration) {
            return Ok((at, entry));
        }
        let at = self.type_named(&self.qualified_name(at)?)?;
        Ok((at, self.entry(at)?))
    }

    fn members(&self, record: Ref) -> Result<Vec<TypeMember<Id>>, Error> {
        let mut members = vec![];
        for (at, entry) in self.children(record)? {
            let is_stored = [DW_TAG_member, DW_TAG_inheritance].contains(&entry.tag())
                && !entry.has_attr(DW_AT_declaration);
            let Some(bit_offset) = bit_offset(&entry).filter(|_| is_stored) else { continue };
            let Some(ty) = self.reference(at, &entry, DW_AT_type)? else { continue };
            let (name, bit_width) = (self.name(at, &entry), number(&entry, DW_AT_bit_size));
            members.push(TypeMember { name, ty: ty.into(), bit_offset, bit_width });
        }
        Ok(members)
    }

    fn enumeration(&self, at: Ref, underlying: Option<Ref>) -> Result<Type, Error> {
        let mut variants = vec![];
        for (at, entry) in self.children(at)? {
            let value = entry.attr(DW_AT_const_value);
            // Compilers give a negative value the signed form, and any other an unsigned one.
            let value = value.and_then(|constant| {
                constant.udata_value().map(|it| it as i64).or(constant.sdata_value())
            });
            variants.extend(value.zip(self.name(at, &entry)));
        }
        let signed = match underlying.map(|it| self.bare(it)).transpose()?.flatten() {
            Some((_, base)) => base_type(&base, 0) == Type::Int { signed: true },
            None => variants.iter().any(|&(value, _)| value < 0),
        };
        Ok(Type::Enum { signed, variants })
    }
}

/// Returns `None` for a virtual base class, whose place depends on the object.
fn bit_offset(member: &DwarfEntry) -> Option<u64> {
    if let Some(bits) = number(member, DW_AT_data_bit_offset) {
        return Some(bits);
    }
    let bytes = member.attr(DW_AT_data_member_location).map_or(Some(0), |it| it.udata_value())?;
    // Before version 5, a bit-field is placed from the high end of its storage.
    let within = match member.attr(DW_AT_bit_offset) {
        None => 0,
        Some(from_top) => {
            let from_top = from_top.udata_value().map(|it| it as i64).or(from_top.sdata_value())?;
            let storage = number(member, DW_AT_byte_size)?.checked_mul(8)?;
            storage.checked_sub_signed(from_top)?.checked_sub(number(member, DW_AT_bit_size)?)?
        }
    };
    bytes.checked_mul(8)?.checked_add(within)
}

fn base_type(entry: &DwarfEntry, size: u64) -> Type {
    let Some(gimli::AttributeValue::Encoding(encoding)) = entry.attr_value(DW_AT_encoding) else {
        return Type::Int { signed: false };
    };
    #[allow(non_upper_case_globals)]
    match encoding {
        DW_ATE_boolean => Type::Bool,
        DW_ATE_float if size == 4 || size == 8 => Type::Float,
        _ => Type::Int { signed: [DW_ATE_signed, DW_ATE_signed_char].contains(&encoding) },
    }
}
