//! From `uprobe:…`, `usdt:…` and `kprobe:…` to what to open, and where the arguments are.

pub mod operand;
mod usdt;
mod user;

use std::ffi::CString;

use operand::{Arch, Operand};
use tripline_common::probe::{self as shared, ARGUMENTS_OFFSET, MAX_ARGUMENTS};
use user::Probed;
use zerocopy::FromZeros;

use super::symbol::Listed;
use super::variable::{self, Registers, Signature, Wanted};
use crate::host::elf;
use crate::host::kallsyms::Kallsyms;
use crate::host::pmu::Pmus;
use crate::model::catalog::{EventKind, Field, Place, Type};
use crate::model::spec::{EventSpec, Function, Source};
use crate::model::variable::{Route, Value};
use crate::open::Request;

const RESULT: &str = "retval";
const TYPES: &str = "u8, u16, u32, u64, s8, s16, s32, s64, bool, ptr and str";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open {path}: {cause}")]
    CannotOpen { path: String, cause: std::io::Error },
    #[error("cannot read the file: {0}")]
    Elf(#[from] elf::Error),
    #[error("only 64-bit programs can be probed")]
    Not64Bit,
    #[error("a return probe would crash this Go program, whose stacks move: use uprobe")]
    GoReturn,
    #[error("there is no function `{0}`{1}")]
    NoSuchFunction(String, Listed),
    #[error("`{0}` is ambiguous; name one of these:{1}")]
    Ambiguous(String, Listed),
    #[error("`{0}` only picks one of several implementations at load time: probe the one it picks")]
    Resolver(String),
    #[error("the offset is past the function's {0} bytes")]
    PastEnd(u64),
    #[error("a return probe goes on a function's start, and takes no offset")]
    ReturnOffset,
    #[error("the file has nothing at {0:#x}")]
    NotInFile(u64),
    #[error("the file has no USDT probes")]
    NoUsdt,
    #[error("there is no probe {0}; the file has:{1}")]
    NoSuchUsdt(String, Listed),
    #[error("the probe is in {count} places, and the limit is {limit}")]
    TooManySites { count: usize, limit: usize },
    #[error("this kernel has no {0}s: it lacks CONFIG_{config}_EVENTS", config = .0.to_uppercase())]
    Unsupported(&'static str),
    #[error("it has no field or term `{0}`; its fields are: {1}")]
    NoSuchField(String, String),
    #[error("`{0}=` takes one of {TYPES}")]
    NoSuchType(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    /// `None` when it is where a program cannot read it.
    pub operand: Option<Operand>,
    /// The bytes of the operand that count.
    pub size: u8,
    /// `Text` is the string that the operand points at.
    pub ty: Type,
}

/// One instruction to probe.
#[derive(Clone, Debug)]
pub struct Site {
    pub request: Request,
    pub arguments: Vec<Argument>,
}

pub struct Probe {
    /// The same for an entry probe and its return probe.
    pub function: String,
    pub is_return: bool,
    /// Whether it is at a function's entry or return.
    has_frame: bool,
    /// Several only for USDT.
    pub sites: Vec<Site>,
    /// A user-space probe's file, and its address there.
    probed: Option<(Probed, u64)>,
}

impl Site {
    pub fn settings(&self) -> shared::Probe {
        let mut settings = shared::Probe::new_zeroed();
        // The kernel's return probes run after x86's `ret` has popped the return address.
        let has_returned = self.request.attr.config & 1 != 0;
        settings.popped = if has_returned && cfg!(target_arch = "x86_64") { 8 } else { 0 };
        for (position, Argument { operand, size, ty }) in self.arguments.iter().enumerate() {
            settings.strings |= u32::from(*ty == Type::Text) << position;
            let Some(operand) = operand.filter(|_| settings.readable as usize == position) else {
                continue;
            };
            settings.readable += 1;
            settings.operands[position] = shared::Operand {
                constant: operand.constant,
                base: operand.base.map_or(0, |it| it + 1),
                index: operand.index.map_or(0, |(it, _)| it + 1),
                scale: operand.index.map_or(0, |(_, it)| it),
                is_in_memory: operand.is_in_memory.into(),
                size: (*size).into(),
                is_signed: (*ty == Type::Int { signed: true }).into(),
            };
        }
        settings
    }
}

impl Probe {
    pub fn kind(&self) -> EventKind {
        let (function, is_return) = (self.function.clone(), self.is_return);
        EventKind::Probe { function, is_return, frame: self.has_frame.then_some(0) }
    }

    pub fn is_in_user_space(&self) -> bool {
        self.probed.is_some()
    }

    /// Where its sites disagree, a field has the widest of their types.
    pub fn fields(&self) -> Vec<Field> {
        let field = |(position, name): (usize, String)| {
            let arguments = self.sites.iter().filter_map(|it| it.arguments.get(position));
            let Argument { size, ty, .. } = arguments.max_by_key(|it| it.size)?;
            let place = match ty {
                Type::Text => Place::Text { index: position as u16 },
                _ => Place::Fixed {
                    offset: (ARGUMENTS_OFFSET + position * 8) as u16,
                    size: (*size).into(),
                },
            };
            Some(Field { name, place, ty: ty.clone() })
        };
        self.field_names().into_iter().enumerate().filter_map(field).collect()
    }

    /// The route from the object that one of its fields points at.
    pub fn route(&self, field: usize, wanted: &Wanted) -> Result<Route, variable::Error> {
        let signature =
            self.probed.as_ref().and_then(|(probed, address)| probed.signature(*address));
        let lack = "the probed file has no debug information: give a length and offset= instead";
        let signature = signature.ok_or_else(|| variable::Error::Untyped(lack.into()))?;
        signature.route((!self.is_return).then_some(field), wanted)
    }

    pub fn field_names(&self) -> Vec<String> {
        let count = self.sites.iter().map(|it| it.arguments.len()).max().unwrap_or(0);
        let name = |position| if self.is_return { RESULT.into() } else { format!("arg{position}") };
        (0..count).map(name).collect()
    }
}

/// `None` when the event is not a probe. Paths are looked up as `pid` sees them.
pub fn resolve(spec: &EventSpec, pid: Option<u32>) -> Result<Option<Probe>, Error> {
    let mut probe = match &spec.source {
        Source::Uprobe { function, is_return: true, .. }
        | Source::Kprobe { function, is_return: true }
            if function.offset > 0 =>
        {
            return Err(Error::ReturnOffset);
        }
        Source::Uprobe { path, function, is_return } => {
            uprobe(spec, Probed::open(path, pid)?, function, *is_return)?
        }
        Source::Usdt { path, provider, name } => {
            let probed = Probed::open(path, pid)?;
            let (function, sites) =
                (format!("{provider}:{name}"), probed.usdt_sites(spec, provider, name)?);
            Probe {
                function,
                is_return: false,
                has_frame: false,
                sites,
                probed: Some((probed, u64::MAX)),
            }
        }
        Source::Kprobe { function, is_return } => kprobe(spec, function, *is_return)?,
        _ => return Ok(None),
    };
    apply_terms(spec, &mut probe)?;
    Ok(Some(probe))
}

fn uprobe(
    spec: &EventSpec,
    probed: Probed,
    function: &Function,
    is_return: bool,
) -> Result<Probe, Error> {
    let symbol = probed.function(function, is_return)?;
    // A Go function's name starts with its package's; one without is C that was linked in.
    let is_go = probed.is_go() && function.symbol.contains('.');
    let signature =
        (function.offset == 0 && !is_go).then(|| probed.signature(symbol.address)).flatten();
    let arguments = arguments(spec, is_return, is_go, signature.map(|it| it.registers()));
    let address = symbol.address.wrapping_add(function.offset);
    let sites = vec![probed.site(spec, address, is_return.into(), arguments)?];
    let has_frame = function.offset == 0;
    let function = format!("{}:{}", probed.path.display(), function.symbol);
    Ok(Probe { function, is_return, has_frame, sites, probed: Some((probed, address)) })
}

fn kprobe(spec: &EventSpec, function: &Function, is_return: bool) -> Result<Probe, Error> {
    let Function { symbol, offset } = function;
    let request = request(spec, "kprobe", is_return.into(), symbol, *offset)?;
    let table = Kallsyms::load("/proc".as_ref()).unwrap_or_default();
    if !table.is_empty() && !table.named(symbol).any(|it| it.is_code) {
        let hint = "it may have been inlined, or be in a module that is not loaded";
        return Err(Error::NoSuchFunction(symbol.clone(), Listed(vec![hint.into()])));
    }
    let signature = (*offset == 0).then(|| Signature::in_kernel(symbol)).flatten();
    let arguments = arguments(spec, is_return, false, signature.map(|it| it.registers()));
    let sites = vec![Site { request, arguments }];
    Ok(Probe { function: symbol.clone(), is_return, has_frame: *offset == 0, sites, probed: None })
}

fn request(
    spec: &EventSpec,
    pmu: &'static str,
    config: u64,
    text: &str,
    offset: u64,
) -> Result<Request, Error> {
    let type_ = Pmus::host().named(pmu).ok_or(Error::Unsupported(pmu))?.type_;
    let request = Request::new(spec.label(), type_, config).with(|it| it.config2 = offset);
    Ok(Request { probe_text: CString::new(text).ok(), ..request })
}

/// A function's arguments or its result, typed by its signature as far as that is known.
fn arguments(
    spec: &EventSpec,
    is_return: bool,
    is_go: bool,
    known: Option<Registers>,
) -> Vec<Argument> {
    let known = known.unwrap_or_default();
    let argument = |operand, value: Option<Value>| {
        let typed = value.and_then(|it| Some((it.size as u8, it.ty?)));
        let (size, ty) = typed.unwrap_or((8, Type::Int { signed: true }));
        Argument { operand: Some(operand), size, ty }
    };
    if is_return {
        return vec![argument(Arch::HOST.result(), known.result)];
    }
    let is_wanted = |position: usize| {
        let is_typed = spec.terms.iter().any(|it| it.key == format!("arg{position}"));
        is_typed || position < known.arguments.len() || !known.is_complete
    };
    let count = (0..MAX_ARGUMENTS).rfind(|&it| is_wanted(it)).map_or(0, |last| last + 1);
    let registers = Arch::HOST.arguments(is_go).take(count).enumerate();
    registers
        .map(|(position, operand)| argument(operand, known.arguments.get(position).cloned()))
        .collect()
}

fn apply_terms(spec: &EventSpec, probe: &mut Probe) -> Result<(), Error> {
    let names = probe.field_names();
    for term in &spec.terms {
        let position = names.iter().position(|it| *it == term.key);
        let position =
            position.ok_or_else(|| Error::NoSuchField(term.key.clone(), names.join(", ")))?;
        let (size, ty) = term
            .value
            .as_deref()
            .and_then(named_type)
            .ok_or_else(|| Error::NoSuchType(term.key.clone()))?;
        for argument in probe.sites.iter_mut().filter_map(|it| it.arguments.get_mut(position)) {
            (argument.size, argument.ty) = (size, ty.clone());
        }
    }
    Ok(())
}

fn named_type(name: &str) -> Option<(u8, Type)> {
    match name {
        "str" => Some((8, Type::Text)),
        "ptr" => Some((8, Type::Pointer)),
        "bool" => Some((1, Type::Bool)),
        _ => {
            let bits: u8 = name.strip_prefix(['u', 's'])?.parse().ok()?;
            [8, 16, 32, 64]
                .contains(&bits)
                .then(|| (bits / 8, Type::Int { signed: name.starts_with('s') }))
        }
    }
}
