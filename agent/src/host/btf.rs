//! The running kernel's types.

use std::collections::{HashMap, HashSet};

use btf_rs::{Backend, Btf, BtfType, Struct, Type};

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the kernel's types from {VMLINUX}; it needs CONFIG_DEBUG_INFO_BTF")]
    Unreadable(#[from] btf_rs::Error),
    #[error("this kernel's types lack {0}")]
    Missing(String),
}

pub struct KernelTypes(pub Btf);

impl KernelTypes {
    pub fn load() -> Result<Self, Error> {
        // Mapping is much the faster, but the file allows it only from Linux 6.16.
        let mapped = Btf::from_file_with_backend(VMLINUX, Backend::Mmap);
        Ok(Self(mapped.or_else(|_| Btf::from_file(VMLINUX))?))
    }

    pub fn typedef_id(&self, name: &str) -> Result<u32, Error> {
        let is_typedef = |&id: &u32| matches!(self.0.resolve_type_by_id(id), Ok(Type::Typedef(_)));
        let ids = self.0.resolve_ids_by_name(name).unwrap_or_default();
        ids.into_iter().find(is_typedef).ok_or_else(|| Error::Missing(name.into()))
    }

    /// The values of those enum constants that have one; two enums may use the same name.
    pub fn enumerators(&self, names: &HashSet<&str>) -> HashMap<String, i64> {
        let mut found = HashMap::new();
        let mut note = |member: &dyn BtfType, value: i64| {
            if let Ok(name) = self.0.resolve_name(member)
                && names.contains(name.as_str())
            {
                found.entry(name).or_insert(Some(value)).take_if(|earlier| *earlier != value);
            }
        };
        for ty in (1..).map_while(|id| self.0.resolve_type_by_id(id).ok()) {
            match ty {
                Type::Enum(it) if it.is_signed() => {
                    it.members.iter().for_each(|it| note(it, (it.val() as i32).into()))
                }
                Type::Enum(it) => it.members.iter().for_each(|it| note(it, it.val().into())),
                Type::Enum64(it) => it.members.iter().for_each(|it| note(it, it.val() as i64)),
                _ => {}
            }
        }
        found.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    pub fn structure<'a>(&'a self, name: &'a str) -> Structure<'a> {
        let types = self.0.resolve_types_by_name(name).unwrap_or_default();
        Structure { btf: &self.0, name, candidates: types.into_iter().filter_map(body).collect() }
    }
}

fn body(ty: Type) -> Option<Struct> {
    match ty {
        Type::Struct(body) | Type::Union(body) => Some(body),
        _ => None,
    }
}

pub struct Structure<'a> {
    btf: &'a Btf,
    name: &'a str,
    /// Unrelated parts of the kernel may use one name.
    candidates: Vec<Struct>,
}

impl Structure<'_> {
    /// Of a member, or of a member's member: `d_name.name`.
    pub fn offset(&self, path: &str) -> Result<u32, Error> {
        let found = self.candidates.iter().find_map(|body| self.search(body, path));
        found.ok_or_else(|| Error::Missing(format!("{}.{path}", self.name)))
    }

    fn search(&self, within: &Struct, path: &str) -> Option<u32> {
        let (wanted, rest) = path.split_once('.').unwrap_or((path, ""));
        within.members.iter().find_map(|member| {
            let inner = || self.btf.chained_type_iter(member).find_map(body);
            let offset = match self.btf.resolve_name(member).unwrap_or_default() {
                name if name.is_empty() => self.search(&inner()?, path)?,
                name if name != wanted => return None,
                _ if rest.is_empty() => 0,
                _ => self.search(&inner()?, rest)?,
            };
            Some(member.bit_offset() / 8 + offset)
        })
    }
}
