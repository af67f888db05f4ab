//! The running kernel's types, from its BTF.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use btf_rs::{Backend, Btf, BtfType, Struct, Type, VarSecinfo};
use rustix::fs::{MemfdFlags, memfd_create};

use super::btf_names::NameIndex;

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the kernel's types from {VMLINUX}; it needs CONFIG_DEBUG_INFO_BTF")]
    Unreadable(#[from] btf_rs::Error),
    #[error("this kernel's types lack {0}")]
    Missing(String),
}

pub struct KernelTypes {
    pub btf: Btf,
    /// A module's types have none, and are searched by the library.
    index: Option<NameIndex>,
    /// Every capture of a service asks for the same names.
    ids_by_name: Mutex<HashMap<String, Vec<u32>>>,
}

impl KernelTypes {
    fn new(btf: Btf, index: Option<NameIndex>) -> Self {
        Self { btf, index, ids_by_name: Mutex::default() }
    }

    fn ids_named(&self, name: &str) -> Vec<u32> {
        let mut known = self.ids_by_name.lock().unwrap_or_else(PoisonError::into_inner);
        let search = || match &self.index {
            Some(index) => index.ids(name),
            None => self.btf.resolve_ids_by_name(name).unwrap_or_default(),
        };
        known.entry(name.into()).or_insert_with(search).clone()
    }

    fn types_named(&self, name: &str) -> impl Iterator<Item = Type> {
        self.ids_named(name).into_iter().filter_map(|id| self.btf.resolve_type_by_id(id).ok())
    }

    /// The types take megabytes, so they stay loaded only while someone holds them.
    pub fn shared() -> Result<Arc<Self>, Error> {
        static LOADED: Mutex<Weak<KernelTypes>> = Mutex::new(Weak::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let types = loaded.upgrade().map_or_else(|| Self::load().map(Arc::new), Ok)?;
        *loaded = Arc::downgrade(&types);
        Ok(types)
    }

    pub fn load() -> Result<Self, Error> {
        let bytes = std::fs::read(VMLINUX).map_err(btf_rs::Error::from)?;
        // The library is much the faster on a mapping, which the file allows only from Linux 6.16.
        let copy = || -> io::Result<File> {
            let mut copy = File::from(memfd_create("vmlinux", MemfdFlags::CLOEXEC)?);
            copy.write_all(&bytes)?;
            Ok(copy)
        };
        let map = |path: &str| Btf::from_file_with_backend(path, Backend::Mmap);
        let btf = map(VMLINUX).or_else(|_| match copy() {
            Ok(copy) => map(&format!("/proc/self/fd/{}", copy.as_raw_fd())),
            // `ulimit -f` limits a file in memory too.
            Err(_) => Btf::from_bytes(&bytes),
        })?;
        Ok(Self::new(btf, NameIndex::new(&bytes)))
    }

    /// The kernel's types and a module's own, if it has any.
    pub fn with_module(&self, module: impl AsRef<Path>) -> Option<Self> {
        Btf::from_split_file(Path::new(VMLINUX).with_file_name(module.as_ref()), &self.btf)
            .ok()
            .map(|btf| Self::new(btf, None))
    }

    /// As [`Self::with_module`], for each loaded module in turn.
    pub fn modules(&self) -> impl Iterator<Item = Self> {
        let files = Path::new(VMLINUX).parent().and_then(|directory| directory.read_dir().ok());
        let names = files.into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter(|name| name != "vmlinux").filter_map(|name| self.with_module(name))
    }

    /// These types if they have one of that name and kind, or else those of the one module that does.
    pub fn or_module_with(self, name: &str, is_wanted: impl Fn(&Type) -> bool) -> Self {
        let has = |types: &Self| types.types_named(name).any(|ty| is_wanted(&ty));
        if has(&self) {
            return self;
        }
        let found: Vec<_> = self.modules().filter(has).take(2).collect();
        <[Self; 1]>::try_from(found).map_or(self, |[module]| module)
    }

    /// The id of the type of a tracepoint's handlers.
    pub fn tracepoint_type(&self, tracepoint: &str) -> Result<u32, Error> {
        let name = format!("btf_trace_{tracepoint}");
        self.ids_named(&name).first().copied().ok_or(Error::Missing(name))
    }

    /// What a raw program on a tracepoint is given.
    pub fn tracepoint_parameters<'a>(
        &'a self,
        tracepoint: &'a str,
    ) -> Option<Vec<TracepointParameter<'a>>> {
        let handler = self.btf.resolve_type_by_id(self.tracepoint_type(tracepoint).ok()?).ok()?;
        let Type::FuncProto(handler) = self.btf.chained_type_iter(handler.as_btf_type()?).nth(1)?
        else {
            return None;
        };
        let describe = |parameter| {
            let chain: Vec<_> = self.btf.chained_type_iter(parameter).collect();
            let is_pointer = chain.iter().any(|ty| matches!(ty, Type::Ptr(_)));
            match chain.into_iter().find_map(body) {
                _ if !is_pointer => TracepointParameter::Value,
                None => TracepointParameter::Pointer,
                Some(body) => TracepointParameter::Structure(Structure {
                    btf: &self.btf,
                    name: tracepoint,
                    candidates: vec![body],
                }),
            }
        };
        // The first parameter is the handler's own data.
        Some(handler.parameters.iter().skip(1).map(describe).collect())
    }

    /// The values of those enum constants that have one; two enums may use the same name.
    /// With a module, only its own enums are searched.
    pub fn enumerators(&self, names: &HashSet<&str>) -> HashMap<String, i64> {
        let mut found = HashMap::new();
        let mut note = |member: &dyn BtfType, value: i64| {
            if let Ok(name) = self.btf.resolve_name(member)
                && names.contains(name.as_str())
            {
                // A name with two different values becomes `None`, and stays so.
                found.entry(name).or_insert(Some(value)).take_if(|earlier| *earlier != value);
            }
        };
        let first = self.btf.split().map_or(1, |module| module.type_id_range().0);
        for ty in (first..).map_while(|id| self.btf.resolve_type_by_id(id).ok()) {
            match ty {
                Type::Enum(body) if body.is_signed() => body
                    .members
                    .iter()
                    .for_each(|member| note(member, (member.val() as i32).into())),
                Type::Enum(body) => {
                    body.members.iter().for_each(|member| note(member, member.val().into()))
                }
                Type::Enum64(body) => {
                    body.members.iter().for_each(|member| note(member, member.val() as i64))
                }
                _ => {}
            }
        }
        found.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// Where these variables are in each CPU's area.
    pub fn per_cpu_offsets<const N: usize>(&self, names: [&str; N]) -> [Option<u32>; N] {
        let Some(Type::Datasec(section)) = self.types_named(".data..percpu").next() else {
            return [None; N];
        };
        names.map(|name| {
            let ids = self.ids_named(name);
            let is_named =
                |variable: &&VarSecinfo| variable.get_type_id().is_some_and(|id| ids.contains(&id));
            section.variables.iter().find(is_named).map(VarSecinfo::offset)
        })
    }

    pub fn structure<'a>(&'a self, name: &'a str) -> Structure<'a> {
        Structure {
            btf: &self.btf,
            name,
            candidates: self.types_named(name).filter_map(body).collect(),
        }
    }
}

fn body(ty: Type) -> Option<Struct> {
    match ty {
        Type::Struct(body) | Type::Union(body) => Some(body),
        _ => None,
    }
}

pub enum TracepointParameter<'a> {
    Value,
    /// A pointer to anything but a structure.
    Pointer,
    /// A pointer to a structure.
    Structure(Structure<'a>),
}

pub struct Structure<'a> {
    btf: &'a Btf,
    name: &'a str,
    /// Unrelated parts of the kernel may use one name.
    candidates: Vec<Struct>,
}

impl Structure<'_> {
    pub fn size(&self) -> u32 {
        self.candidates.first().map_or(0, |body| body.size() as u32)
    }

    /// The offset of a member, or of a member's member such as `d_name.name`.
    pub fn offset(&self, path: &str) -> Result<u32, Error> {
        let found = self.candidates.iter().find_map(|body| self.search(body, path, None));
        found.ok_or_else(|| Error::Missing(format!("{}.{path}", self.name)))
    }

    /// The offset of a member that has at least `len` whole bytes.
    pub fn offset_if_as_long(&self, path: &str, len: usize) -> Option<u32> {
        self.candidates.iter().find_map(|body| self.search(body, path, Some(len)))
    }

    fn size_of(&self, typed: &dyn BtfType) -> Option<usize> {
        self.btf.chained_type_iter(typed).find_map(|ty| match ty {
            Type::Int(integer) => Some(integer.size()),
            Type::Enum(body) => Some(body.size()),
            Type::Enum64(body) => Some(body.size()),
            Type::Struct(body) | Type::Union(body) => Some(body.size()),
            Type::Ptr(_) => Some(size_of::<u64>()),
            Type::Array(array) => Some(array.len() * self.size_of(&array).unwrap_or(0)),
            _ => None,
        })
    }

    fn search(&self, within: &Struct, path: &str, len: Option<usize>) -> Option<u32> {
        let (wanted, rest) = path.split_once('.').unwrap_or((path, ""));
        within.members.iter().find_map(|member| {
            let inner = || self.btf.chained_type_iter(member).find_map(body);
            let is_as_long =
                |len| member.bitfield_size().unwrap_or(0) == 0 && self.size_of(member) >= Some(len);
            let offset = match self.btf.resolve_name(member).unwrap_or_default() {
                name if name.is_empty() => self.search(&inner()?, path, len)?,
                name if name != wanted => return None,
                _ if rest.is_empty() => len.is_none_or(is_as_long).then_some(0)?,
                _ => self.search(&inner()?, rest, len)?,
            };
            Some(member.bit_offset() / 8 + offset)
        })
    }
}
