//! The shapes of the kernel's types.

use btf_rs::{Btf, BtfType, Type as Btype};
use tripline_stream::model::catalog::Type;

use super::Error;
use super::route::{MAX_DEPTH, Member, Shape, Types};

impl From<btf_rs::Error> for Error {
    fn from(error: btf_rs::Error) -> Self {
        Self::Kernel(format!("cannot read the kernel's types: {error}"))
    }
}

impl Types for Btf {
    type Id = u32;

    fn shape(&self, mut id: u32) -> Result<Shape<u32>, Error> {
        let inner = |it: &dyn BtfType| it.get_type_id().ok_or(Error::DanglingType);
        let name = |it: &dyn BtfType| self.resolve_name(it).ok().filter(|it| !it.is_empty());
        let scalar = |size: usize, ty| Ok(Shape::Scalar { size: size as u64, ty });
        for _ in 0..MAX_DEPTH {
            return match self.resolve_type_by_id(id)? {
                Btype::Int(it) if it.is_bool() => scalar(it.size(), Type::Bool),
                Btype::Int(it) => scalar(it.size(), Type::Int { signed: it.is_signed() }),
                Btype::Float(it) => scalar(it.size(), Type::Float),
                Btype::Enum64(it) => scalar(it.size(), Type::Int { signed: it.is_signed() }),
                Btype::Enum(it) => {
                    let signed = it.is_signed();
                    let value = |raw: u32| if signed { i64::from(raw as i32) } else { raw.into() };
                    let variants =
                        it.members.iter().filter_map(|it| Some((value(it.val()), name(it)?)));
                    scalar(it.size(), Type::Enum { signed, variants: variants.collect() })
                }
                Btype::Ptr(it) => {
                    Ok(Shape::Pointer { size: 8, target: it.get_type_id().filter(|&id| id != 0) })
                }
                Btype::Array(it) => {
                    Ok(Shape::Array { element: inner(&it)?, len: Some(it.len() as u64) })
                }
                Btype::Struct(it) | Btype::Union(it) => {
                    let member = |it: &btf_rs::Member| {
                        let bit_width = it.bitfield_size().filter(|&it| it > 0).map(u64::from);
                        let bit_offset = it.bit_offset().into();
                        Ok(Member { name: name(it), ty: inner(it)?, bit_offset, bit_width })
                    };
                    let members = it.members.iter().map(member).collect::<Result<_, Error>>()?;
                    Ok(Shape::Record { size: it.size() as u64, members })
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
