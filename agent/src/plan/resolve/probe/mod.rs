//! From `uprobe:…`, `usdt:…` and `kprobe:…` to what to open, and where the arguments are.

mod arguments;
mod callers;
mod code;
mod flow;
mod function;
mod instruction;
mod locate;
mod operand;
pub mod planned;
mod returns;
mod usdt;
mod user;
mod versions;
mod warnings;

use std::ffi::CString;
use std::path::PathBuf;

use tripline_common::probe as shared;
use tripline_common::probe::{ARGUMENTS_OFFSET, Role};
use tripline_stream::model::catalog::{EventKind, Field, Place, Type};
use zerocopy::FromZeros;

use self::arguments::{Argument, TYPES};
use self::planned::KERNEL_RETURN;
use self::user::Probed;
use super::abi::{Arch, Signature};
use super::route::Route;
use super::symbol::Listed;
use super::variable;
use super::variable::{DebugInfo, Wanted};
use crate::host::elf;
use crate::host::elf::symbols::Symbol;
use crate::host::kernel::kallsyms::Kallsyms;
use crate::host::kernel::pmu::Pmus;
use crate::perf::Request;
use crate::spec::event::{EventSpec, Function, SourceSpec};
use crate::spec::scope::Scope;

const BY_KERNEL: &str = "the term return=kernel uses the kernel's return probe, which aborts a program that unwinds through it";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open {path}: {cause}")]
    CannotOpen { path: String, cause: std::io::Error },
    #[error("cannot read the file: {0}")]
    Elf(#[from] elf::Error),
    #[error("only 64-bit programs can be probed")]
    Not64Bit,
    #[error("`{0}` may mean ./{0} or {path}: write the path", path = .1.display())]
    AmbiguousFile(String, PathBuf),
    #[error("the kernel's return probe would crash this Go program, whose stacks move")]
    GoReturn,
    #[error("`return=` takes only `kernel`")]
    NoSuchReturn,
    #[error("the offset is inside an instruction: one starts at +{start}, and the next at +{next}")]
    InsideInstruction { start: u64, next: u64 },
    #[error("no known path through the function leads to the offset, so it may be data")]
    Unreached,
    #[error("the kernel cannot probe the instruction there; the next is at +{next}")]
    Unprobeable { next: u64 },
    #[error("the kernel cannot probe the instruction at {0:#x}, by which calls end; {BY_KERNEL}")]
    UnprobeableExit(u64),
    #[error("the file's instructions cannot be told apart at {0:#x}")]
    Undecodable(u64),
    #[error(
        "only a trace can count the returns of a function with conditional tail calls, or of one \
         that never returns: use `trace --format summary`"
    )]
    Uncountable,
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

/// One instruction to probe.
#[derive(Clone, Debug)]
struct Site {
    request: Request,
    role: Role,
    arguments: Vec<Argument>,
}

#[derive(Default)]
pub struct ResolvedProbe {
    /// The function's name, which is the same for an entry probe and its return probe.
    function: String,
    is_return: bool,
    /// Whether it is at a function's entry or return.
    has_frame: bool,
    is_go: bool,
    sites: Vec<Site>,
    /// The event's fields, each with the widest type that any site gives it.
    arguments: Vec<Argument>,
    /// The models for a call site and a return site that are found while the capture runs.
    later_sites: Vec<Site>,
    /// Whether the calling convention has callee-saved registers.
    preserves_registers: bool,
    has_conditional_tail_call: bool,
    loops_to_entry: bool,
    /// Whether its fields are whatever the registers hold.
    is_untyped: bool,
    kernel_clones: Vec<String>,
    /// A user-space probe has its file, and its function's symbol and signature there.
    probed: Option<Probed>,
    symbol: Option<Symbol>,
    signature: Option<Signature<DebugInfo>>,
}

impl ResolvedProbe {
    fn new(function: String, is_return: bool) -> Self {
        Self { function, is_return, ..Self::default() }
    }

    pub fn kind(&self) -> EventKind {
        let (function, is_return) = (self.function.clone(), self.is_return);
        EventKind::Probe { function, is_return, frame: self.has_frame.then_some(0) }
    }

    pub fn is_in_user_space(&self) -> bool {
        self.probed.is_some()
    }

    pub fn fields(&self) -> Vec<Field> {
        let field = |(position, argument): (usize, &Argument)| {
            let offset = (ARGUMENTS_OFFSET + position * 8) as u16;
            let place = match argument.ty {
                Type::Text => Place::Text { index: position as u16 },
                _ => Place::Fixed { offset, size: argument.size.into() },
            };
            Field { name: argument.name(), place, ty: argument.ty.clone() }
        };
        self.arguments.iter().enumerate().map(field).collect()
    }

    pub fn field_names(&self) -> Vec<String> {
        self.arguments.iter().map(Argument::name).collect()
    }

    /// The route from the object that one of its fields points at.
    pub fn route(&self, field: usize, wanted: &Wanted) -> Result<Route, variable::Error> {
        let of_marker = || self.probed.as_ref()?.signature(u64::MAX, false);
        let loaded = self.signature.is_none().then(of_marker).flatten();
        let lack = "the probed file has no debug information: give a length and offset= instead";
        let signature = self.signature.as_ref().or(loaded.as_ref());
        let signature = signature.ok_or_else(|| variable::Error::Untyped(lack.into()))?;
        signature.route(self.arguments.get(field).and_then(|it| it.number), wanted)
    }

    /// Returns the sites in the form that a capture attaches.
    pub fn source(&self) -> planned::PlannedProbe {
        let site = |site: &Site| (site.request.clone(), self.settings(site));
        let later = <&[Site; 2]>::try_from(&self.later_sites[..]).ok();
        let return_sites = later.map(|sites| planned::LaterReturnSites {
            like: sites[0].request.clone(),
            settings: sites.each_ref().map(|site| self.settings(site)),
            find: function::return_site_at,
        });
        let file = self.probed.as_ref().map(|it| it.file.clone());
        planned::PlannedProbe {
            sites: self.sites.iter().map(site).collect(),
            return_sites: return_sites.map(Box::new),
            file,
            versions: None,
        }
    }

    /// Events whose counts add up to its hits. With no program to follow it, a tail call counts
    /// when it is made.
    pub fn counters(&self) -> Result<Vec<Request>, Error> {
        let ends_a_call = |site: &&Site| {
            matches!(site.role, Role::Hit | Role::Return | Role::Jump | Role::UnknownJump)
        };
        let requests =
            Vec::from_iter(self.sites.iter().filter(ends_a_call).map(|it| it.request.clone()));
        if self.has_conditional_tail_call || requests.is_empty() {
            return Err(Error::Uncountable);
        }
        Ok(requests)
    }

    fn settings(&self, site: &Site) -> shared::Probe {
        let mut settings = shared::Probe::new_zeroed();
        settings.role = site.role;
        let pushed = i16::from(Arch::HOST.return_address_len());
        if matches!(site.role, Role::CallSite | Role::ReturnSite)
            || site.request.attr.config & KERNEL_RETURN != 0
        {
            settings.to_entry = -pushed;
        }
        settings.preserves_registers = self.preserves_registers.into();
        if self.is_go {
            settings.goroutine = u16::from(Arch::HOST.goroutine()) + 1;
        }
        arguments::describe(&site.arguments, &mut settings);
        settings
    }

    fn apply_terms(&mut self, spec: &EventSpec) -> Result<(), Error> {
        let names = self.field_names();
        let is_function = matches!(spec.source, SourceSpec::Uprobe { .. });
        for term in spec.terms.iter().filter(|&it| !is_function || Some(it) != spec.return_term()) {
            if !names.contains(&term.key) {
                let known = if names.is_empty() { "none".into() } else { names.join(", ") };
                return Err(Error::NoSuchField(term.key.clone(), known));
            }
            let sites = self.sites.iter_mut().chain(&mut self.later_sites);
            let mut lists = sites.map(|it| &mut it.arguments).chain([&mut self.arguments]);
            lists.try_for_each(|it| arguments::retype(term, it))?;
        }
        Ok(())
    }
}

/// Returns `None` if the event is no probe. Paths are looked up as the scope's processes see them.
pub fn resolve(spec: &EventSpec, scope: Option<&Scope>) -> Result<Option<ResolvedProbe>, Error> {
    resolve_in(spec, scope, |path| Probed::open(path, scope))
}

fn resolve_in(
    spec: &EventSpec,
    scope: Option<&Scope>,
    open: impl Fn(&str) -> Result<Probed, Error>,
) -> Result<Option<ResolvedProbe>, Error> {
    let mut probe = match &spec.source {
        SourceSpec::Uprobe { function, is_return: true, .. }
        | SourceSpec::Kprobe { function, is_return: true }
            if function.offset > 0 =>
        {
            return Err(Error::ReturnOffset);
        }
        SourceSpec::Uprobe { path, function, is_return } => {
            function::resolve(spec, scope, open(path)?, function, *is_return)?
        }
        SourceSpec::Usdt { path, provider, name } => marker(spec, open(path)?, provider, name)?,
        SourceSpec::Kprobe { function, is_return } => kprobe(spec, function, *is_return)?,
        _ => return Ok(None),
    };
    probe.apply_terms(spec)?;
    Ok(Some(probe))
}

fn marker(
    spec: &EventSpec,
    probed: Probed,
    provider: &str,
    name: &str,
) -> Result<ResolvedProbe, Error> {
    let sites = probed.usdt_sites(spec, provider, name)?;
    let widest = |position: usize| {
        sites.iter().filter_map(|it| it.arguments.get(position)).max_by_key(|it| it.size).cloned()
    };
    let arguments = (0..).map_while(widest).collect();
    Ok(ResolvedProbe {
        sites,
        arguments,
        probed: Some(probed),
        ..ResolvedProbe::new(format!("{provider}:{name}"), false)
    })
}

fn kprobe(spec: &EventSpec, function: &Function, is_return: bool) -> Result<ResolvedProbe, Error> {
    let Function { symbol, offset } = function;
    let request = request(spec, "kprobe", u64::from(is_return) * KERNEL_RETURN)?;
    let request = Request {
        probe_text: CString::new(&**symbol).ok(),
        ..request.with(|it| it.config2 = *offset)
    };
    let table = Kallsyms::load("/proc".as_ref()).unwrap_or_default();
    if !table.is_empty() && !table.named(symbol).any(|it| it.is_code) {
        let hint = "it may have been inlined, or be in a module that is not loaded";
        return Err(Error::NoSuchFunction(symbol.clone(), Listed(vec![hint.into()])));
    }
    let passing = match *offset > 0 || user::is_clone(symbol.as_bytes()) {
        true => arguments::only_on_request(),
        false => Signature::in_kernel(symbol).map(|it| it.passing).unwrap_or_default(),
    };
    let arguments = arguments::of_function(spec, is_return, false, &passing);
    Ok(ResolvedProbe {
        has_frame: *offset == 0,
        sites: vec![Site { request, role: Role::Hit, arguments: arguments.clone() }],
        arguments,
        is_untyped: !passing.is_known,
        kernel_clones: warnings::clones_among(
            symbol.as_bytes(),
            table.starting_with(symbol).map(|it| it.name.as_bytes()),
        ),
        ..ResolvedProbe::new(symbol.clone(), is_return)
    })
}

fn request(spec: &EventSpec, pmu: &'static str, config: u64) -> Result<Request, Error> {
    let type_ = Pmus::host().named(pmu).ok_or(Error::Unsupported(pmu))?.type_;
    Ok(Request::new(spec.label(), type_, config))
}
