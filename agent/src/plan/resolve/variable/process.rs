//! Variables and functions in a process's executable and libraries.

use tripline_stream::model::mapping::Mapping;

use super::dwarf::DebugInfo;
use super::route::{Start, route};
use super::{Error, Located, Wanted};
use crate::host::elf::debug::Binary;
use crate::host::elf::symbols::{Symbol, SymbolKind, Symbols, binding_of};
use crate::host::process::mapped::{MappedFile, Root};
use crate::host::process::memory::ProcessMemory;
use crate::host::process::{mapped, threads};
use crate::plan::resolve::route::Route;
use crate::plan::resolve::symbol;
use crate::plan::resolve::symbol::Listed;

/// A loaded ELF file.
struct LoadedModule {
    name: String,
    binary: Binary,
    symbols: Symbols,
    /// The load bias: what loading added to the file's addresses.
    bias: u64,
    is_executable: bool,
}

pub struct Process {
    pid: u32,
    /// One of the process's threads that has not exited.
    tid: u32,
    memory: ProcessMemory,
    root: Option<Root>,
    /// The first piece of code of each loaded file, the executable's first.
    code: Vec<Mapping>,
}

impl Process {
    pub fn open(pid: u32) -> Result<Self, Error> {
        let (tid, denied) = (threads::live(pid), |cause| Error::Process { pid, cause });
        let memory = ProcessMemory::of(pid).map_err(denied)?;
        let executable = std::fs::read_link(format!("/proc/{tid}/exe")).map_err(denied)?;
        let executable =
            tripline_stream::model::mapping::path_of(executable.as_os_str().as_encoded_bytes());
        let mut code = mapped::mappings(tid).map_err(denied)?;
        code.retain(|mapping| mapping.executable && mapping.inode != 0);
        code.dedup_by_key(|mapping| (mapping.device, mapping.inode));
        code.sort_by_key(|it| it.path != executable);
        Ok(Self { pid, tid, memory, root: Root::of(tid).ok(), code })
    }

    pub fn locate(&self, wanted: &Wanted) -> Result<Located, Error> {
        let (module, symbol) = self.find(wanted)?;
        if symbol.kind == SymbolKind::ThreadLocal {
            return Err(Error::ThreadLocal(wanted.variable.name.clone()));
        }
        let route = module.route(&symbol, wanted)?;
        let start = self.bound_address(&module, &symbol)?;
        let address = route.follow(start, |address, bytes| self.memory.read(address, bytes))?;
        Ok(Located { address, value: route.value })
    }

    /// The executable's own names hide its libraries'.
    fn find(&self, wanted: &Wanted) -> Result<(LoadedModule, Symbol), Error> {
        let name = &wanted.variable.name;
        let fits = |kind| match kind {
            SymbolKind::Function => wanted.is_code,
            SymbolKind::Variable | SymbolKind::ThreadLocal => !wanted.is_code,
            SymbolKind::Resolver => false,
        };
        let (mut found, mut hints, mut nearest) = (vec![], vec![], None);
        for (rank, mapping) in
            self.searched(wanted.variable.module.as_deref())?.into_iter().enumerate()
        {
            let module = match self.load(mapping) {
                Ok(module) => module,
                Err(error) => {
                    hints.push(format!("{} cannot be read: {error}", mapping.path.display()));
                    continue;
                }
            };
            let symbols = symbol::find(&module.symbols, name, fits);
            if symbols.is_empty() {
                let near = symbol::nearest(&module.symbols, name, fits);
                nearest =
                    [nearest, near].into_iter().rev().flatten().max_by(|a, b| a.0.total_cmp(&b.0));
                hints.extend(
                    module
                        .binary
                        .is_stripped()
                        .then(|| module.missing("is stripped"))
                        .filter(|_| rank == 0),
                );
                continue;
            }
            let is_final = module.is_executable;
            found.push((module, symbols));
            if is_final {
                break;
            }
        }
        hints.extend(nearest.map(|(_, near)| format!("did you mean `{near}`?")));
        self.only(name, found, hints)
    }

    fn only(
        &self,
        name: &str,
        mut found: Vec<(LoadedModule, Vec<Symbol>)>,
        hints: Vec<String>,
    ) -> Result<(LoadedModule, Symbol), Error> {
        let mut addresses = vec![];
        for (module, symbols) in &found {
            for symbol in symbols {
                addresses.push(self.bound_address(module, symbol)?);
            }
        }
        addresses.dedup();
        let name = name.to_owned();
        if addresses.len() > 1 {
            let candidates = found.iter().flat_map(|(module, symbols)| {
                symbol::candidates(&module.symbols, symbols)
                    .map(|it| format!("{it}@{}", module.name))
            });
            return Err(Error::Ambiguous { name, candidates: Listed(candidates.collect()) });
        }
        let (module, symbols) =
            found.pop().ok_or(Error::NotFound { name, pid: self.pid, hints: Listed(hints) })?;
        Ok((module, symbols[0]))
    }

    fn searched(&self, module: Option<&str>) -> Result<Vec<&Mapping>, Error> {
        let Some(module) = module else { return Ok(self.code.iter().collect()) };
        let found: Vec<_> =
            self.code.iter().filter(|it| mapped::answers_to(&it.path, module)).collect();
        if found.is_empty() {
            let loaded = Listed(self.code.iter().map(|it| it.path.display().to_string()).collect());
            return Err(Error::NoSuchModule { module: module.into(), pid: self.pid, loaded });
        }
        Ok(found)
    }

    fn load(&self, mapping: &Mapping) -> Result<LoadedModule, Error> {
        let file =
            mapping.open(self.tid, self.root.as_ref()).map_err(crate::host::elf::Error::Io)?;
        let binary = Binary::open(file.into(), &mapping.path, self.root.as_ref())?;
        let name = mapping.path.file_name().unwrap_or_default().to_string_lossy();
        Ok(LoadedModule {
            name: name.replace(char::is_control, "?"),
            symbols: binary.symbols()?,
            bias: binary.elf.segments.bias(mapping)?,
            is_executable: std::ptr::eq(mapping, &self.code[0]),
            binary,
        })
    }

    /// A library's exported variable is not where its symbol says when another file has it too:
    /// an executable takes a copy of each that it uses, and the original is never touched again.
    fn bound_address(&self, module: &LoadedModule, symbol: &Symbol) -> Result<u64, Error> {
        let own = module.bias.wrapping_add(symbol.address);
        if module.is_executable || !symbol.global || symbol.kind != SymbolKind::Variable {
            return Ok(own);
        }
        let mut bound = [0; 8];
        if let Some(binding) = binding_of(&module.binary.elf, symbol.address)?
            && self.memory.read(module.bias.wrapping_add(binding), &mut bound).is_ok()
            && bound != [0; 8]
        {
            return Ok(u64::from_le_bytes(bound));
        }
        let executable = self.load(&self.code[0])?;
        let exported = Symbols::exported(&executable.binary.elf)?;
        let copy = exported.all.iter().find(|it| exported.name(it) == module.symbols.name(symbol));
        Ok(copy.map_or(own, |it| executable.bias.wrapping_add(it.address)))
    }
}

impl LoadedModule {
    fn route(&self, symbol: &Symbol, wanted: &Wanted) -> Result<Route, Error> {
        let Wanted { variable, cast, is_code } = *wanted;
        let whole = Route::untyped(0, symbol.size);
        let needs_type = !variable.path.is_empty() || cast.is_some();
        if is_code && !needs_type {
            return Ok(whole);
        }
        let typed = DebugInfo::load(&self.binary).and_then(|info| {
            let info = info.ok_or_else(|| self.untyped("has no debug information"))?;
            let ty = match cast {
                Some(name) => Some(info.type_named(name)?),
                None => {
                    let linked = self.symbols.name(symbol);
                    let found = info.definition(gimli::DW_TAG_variable, symbol.address, linked)?;
                    found.map(|it| info.type_of(it)).transpose()?.flatten()
                }
            };
            let ty = ty.ok_or_else(|| self.untyped("has no debug information for it"))?;
            route(&info, &variable.name, Start::Object, ty.into(), &variable.path)
        });
        match typed {
            Ok(route) if needs_type || route.value.size > 0 => Ok(route),
            Err(error) if needs_type => Err(error),
            _ => Ok(whole),
        }
    }

    fn untyped(&self, lack: &str) -> Error {
        Error::Untyped(self.missing(lack))
    }

    fn missing(&self, lack: &str) -> String {
        let file = self.binary.expected_debug_file().map(|it| format!(" ({})", it.display()));
        format!(
            "{} {lack}: build it with -g, or install its debug file{}",
            self.name,
            file.unwrap_or_default()
        )
    }
}
