//! The kernel's variables and functions, from kallsyms and BTF.

use std::fs::File;
use std::io;

use btf_rs::Type;

use super::route::{Start, route};
use super::{Error, Located, Wanted};
use crate::host::elf::Elf;
use crate::host::kernel::btf::KernelTypes;
use crate::host::kernel::kallsyms::{Kallsyms, KernelSymbol};
use crate::plan::resolve::route::Route;
use crate::plan::resolve::symbol::Listed;

pub fn locate(wanted: &Wanted) -> Result<Located, Error> {
    let name = &wanted.variable.name;
    let table = Kallsyms::load("/proc".as_ref())
        .map_err(|error| Error::Kernel(format!("cannot read /proc/kallsyms: {error}")))?;
    let symbol = only(&table, name, wanted.is_code)?;
    let per_cpu = ["__per_cpu_start", "__per_cpu_end"].map(|it| table.named(it).next());
    if let [start, Some(end)] = per_cpu
        && (start.map_or(0, |it| it.address)..end.address).contains(&symbol.address)
    {
        return Err(Error::Kernel(format!("`{name}` is per-CPU, so it has no one address")));
    }
    let route = match typed(wanted, symbol.module)? {
        Some(route) => route,
        None if wanted.variable.path.is_empty() => {
            // The widest word that fits before the next symbol.
            let alignment = symbol.address.trailing_zeros();
            Route::untyped(0, 1 << symbol.room.ilog2().min(alignment).min(3))
        }
        None => {
            let lack = format!("the kernel's BTF lacks that of `{name}`: name it with `type=NAME`");
            return Err(Error::Untyped(lack));
        }
    };
    Ok(Located { address: route.follow(symbol.address, read)?, value: route.value })
}

fn only<'a>(table: &'a Kallsyms, name: &'a str, is_code: bool) -> Result<KernelSymbol<'a>, Error> {
    // The linker script defines a few variables, such as `jiffies`, and they pass for code.
    let text_end = table.named("_etext").next().map_or(u64::MAX, |it| it.address);
    let could_be_data = |symbol: &KernelSymbol| {
        !symbol.is_code || symbol.module.is_none() && symbol.address > text_end
    };
    let fits = |symbol: &KernelSymbol| if is_code { symbol.is_code } else { could_be_data(symbol) };
    let found: Vec<_> = table.named(name).filter(fits).collect();
    let cause = match found[..] {
        [symbol] => return Ok(symbol),
        [_, _, ..] => {
            let place = |symbol: &KernelSymbol| format!("{:#x} (in {})", symbol.address, symbol.module.unwrap_or("the kernel"));
            let candidates = Listed(found.iter().map(place).collect());
            return Err(Error::Ambiguous { name: name.into(), candidates });
        }
        [] if table.is_empty() => {
            "/proc/kallsyms hides its addresses: that takes CAP_SYSLOG, and kernel.kptr_restrict below 2".into()
        }
        [] if !is_code && table.named("init_task").next().is_none() => {
            "this kernel lists no variables in /proc/kallsyms: it lacks CONFIG_KALLSYMS_ALL".into()
        }
        [] => format!("the kernel has no {} `{name}`", if is_code { "function" } else { "variable" }),
    };
    Err(Error::Kernel(cause))
}

/// BTF has every type, but usually no variables other than per-CPU ones.
fn typed(wanted: &Wanted, module: Option<&str>) -> Result<Option<Route>, Error> {
    let Wanted { variable, cast, .. } = *wanted;
    let types = match KernelTypes::load() {
        Err(_) if cast.is_none() => return Ok(None),
        loaded => loaded.map_err(|error| Error::Kernel(error.to_string()))?,
    };
    let is_type = |ty: &Type| !matches!(ty, Type::Var(_) | Type::Func(_) | Type::Fwd(_));
    let KernelTypes { btf, .. } = match (module.and_then(|it| types.with_module(it)), cast) {
        (Some(of_module), _) => of_module,
        (None, Some(name)) => types.or_module_with(name, is_type),
        (None, None) => types,
    };
    let mut ids = btf.resolve_ids_by_name(cast.unwrap_or(&variable.name)).unwrap_or_default();
    ids.retain(|&id| match btf.resolve_type_by_id(id) {
        Ok(Type::Var(_)) => cast.is_none(),
        other => cast.is_some() && other.is_ok_and(|it| is_type(&it)),
    });
    match (&ids[..], cast) {
        (&[id], _) => route(&btf, &variable.name, Start::Object, id, &variable.path).map(Some),
        ([], Some(name)) => Err(Error::NoSuchType(name.into())),
        (_, Some(name)) => Err(Error::AmbiguousType(name.into())),
        (_, None) => Ok(None),
    }
}

fn read(address: u64, bytes: &mut [u8]) -> io::Result<()> {
    let explain = |cause: &dyn std::fmt::Display| io::Error::other(format!("/proc/kcore: {cause}"));
    let file = File::open("/proc/kcore").map_err(|error| explain(&error))?;
    let core = Elf::parse(file.into()).map_err(|error| explain(&error))?;
    let offset =
        core.segments.offset_of_address(address).ok_or_else(|| explain(&"no such address"))?;
    bytes.copy_from_slice(
        &core.read_at(offset, bytes.len() as u64).map_err(|error| explain(&error))?,
    );
    Ok(())
}
