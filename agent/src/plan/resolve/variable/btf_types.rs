//! The shapes of the kernel's types.

use btf_rs::{Btf, BtfType, Type as Btype};
use tripline_stream::model::catalog::Type;

use super::Error;
use super::route::{MAX_DEPTH, TypeMember, TypeShape, Types};

impl From<btf_rs::Error> for Error {
    fn from(error: btf_rs::Error) -> Self {
        Self::Kernel(format!("cannot read the kernel's types: {error}"))
    }
}

impl Types for Btf {
    type Id = u32;

    fn shape(&self, mut id: u32) -> Result<TypeShape<u32>, Error> {
        let inner = |ty: &dyn BtfType| ty.get_type_id().ok_or(Error::DanglingType);
        let name = |ty: &dyn BtfType| self.resolve_name(ty).ok().filter(|it| !it.is_empty());
        let scalar = |size: usize, ty| Ok(TypeShape::Scalar { size: size as u64, ty });
        for _ in 0..MAX_DEPTH {
            return match self.resolve_type_by_id(id)? {
                Btype::Int(it) if it.is_bool() => scalar(it.size(), Type::Bool),
                Btype::Int(it) => scalar(it.size(), Type::Int { signed: it.is_signed() }),
                Btype::Float(it) => scalar(it.size(), Type::Float),
                Btype::Enum64(it) => scalar(it.size(), Type::Int { signed: it.is_signed() }),
                Btype::Enum(it) => {
                    let signed = it.is_signed();
                    let value = |raw: u32| if signed { i64::from(raw as i32) } else { raw.into() };
                    let variants = it
                        .members
                        .iter()
                        .filter_map(|variant| Some((value(variant.val()), name(variant)?)));
                    scalar(it.size(), Type::Enum { signed, variants: variants.collect() })
                }
                Btype::Ptr(it) => Ok(TypeShape::Pointer {
                    size: 8,
                    target: it.get_type_id().filter(|&id| id != 0),
                }),
                Btype::Array(it) => {
                    Ok(TypeShape::Array { element: inner(&it)?, len: Some(it.len() as u64) })
                }
                Btype::Struct(it) | Btype::Union(it) => {
                    let member = |member: &btf_rs::Member| {
                        let bit_width = member.bitfield_size().filter(|&it| it > 0).map(u64::from);
                        let bit_offset = member.bit_offset().into();
                        Ok(TypeMember {
                            name: name(member),
                            ty: inner(member)?,
                            bit_offset,
                            bit_width,
                        })
                    };
                    let members = it.members.iter().map(member).collect::<Result<_, Error>>()?;
                    Ok(TypeShape::Record { size: it.size() as u64, members })
                }
                other => {
                    id = inner(other.as_btf_type().ok_or(Error::DanglingType)?)?;
                    continue;
                }
            };
        }
        Err(Error::Overflow)
    }
}
