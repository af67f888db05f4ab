//! Probes on a function of an executable or a library.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use foldhash::HashSet;
use tripline_common::probe::Role;

use super::callers::CallSite;
use super::code::Code;
use super::flow::Body;
use super::instruction::{BranchTarget, Flow, Instruction};
use super::user::{Probed, is_clone, site_request};
use super::{Error, KERNEL_RETURN, ResolvedProbe, Site, arguments, callers, locate, returns};
use crate::host::elf::Elf;
use crate::host::elf::symbols::{Symbol, Symbols};
use crate::host::process::mapped::{MappedFile, Root};
use crate::host::process::{mapped, threads};
use crate::perf::request::Request;
use crate::spec::event::{EventSpec, Function};
use crate::spec::scope::Scope;

/// No more return sites are probed at the start. The others are probed when a call needs them.
const MAX_RETURN_SITES: usize = 64;

pub fn resolve(
    spec: &EventSpec,
    scope: Option<&Scope>,
    probed: Probed,
    function: &Function,
    is_return: bool,
) -> Result<ResolvedProbe, Error> {
    let symbol = probed.function(function)?;
    let name = probed.symbols.name(&symbol);
    // A Go function's name starts with its package's; one without is C that was linked in.
    let is_go = probed.is_go() && name.contains(&b'.');
    // A generic Go function takes a dictionary that is not among its parameters.
    let is_clone = is_clone(name) || is_go && name.contains(&b'[');
    let signature =
        (function.offset == 0).then(|| probed.signature(symbol.address, is_clone)).flatten();
    let passing = match signature.as_ref().map(|it| &it.passing).filter(|it| it.is_known) {
        Some(passing) => passing.clone(),
        None if is_clone || function.offset > 0 => arguments::only_on_request(),
        None => Default::default(),
    };
    let arguments = arguments::of_function(spec, is_return, is_go, &passing);

    let mut probe =
        ResolvedProbe::new(format!("{}:{}", probed.path.display(), function.symbol), is_return);
    (probe.has_frame, probe.is_go) = (function.offset == 0, is_go);
    // Go's and OCaml's conventions have no callee-saved registers.
    probe.preserves_registers = !is_go && !name.starts_with(b"caml");
    let code = Code::new(&probed.binary.elf, &probed.symbols)?;
    let site = |role, address, config| {
        Ok::<_, Error>(Site {
            request: probed.request(spec, address, config)?,
            role,
            arguments: arguments.clone(),
        })
    };
    if is_return && !wants_kernel_return(spec)? {
        let returns = returns::find(&code, symbol.address, is_go)?;
        probe.sites = (returns.sites.iter().map(|&(role, address)| site(role, address, 0)))
            .collect::<Result<_, _>>()?;
        probe.has_conditional_tail_call = returns.is_conditional;
        if let Some(address) = returns.unreached {
            log::warn!(
                "{}: the bytes at {address:#x} look like a return, but no known path leads there, \
                 so they may be data and are not probed",
                spec.label()
            );
        }
        if returns.need_return_sites() {
            let like = probe.sites[0].request.clone();
            let found = return_sites(&like, scope, &probed, &code, &symbol);
            for (side, role) in [Role::CallSite, Role::ReturnSite].into_iter().enumerate() {
                let site = |request| Site { request, role, arguments: arguments.clone() };
                probe.sites.extend(found.iter().map(|pair| site(pair[side].clone())));
                probe.later_sites.push(site(like.clone()));
            }
        }
    } else if is_return && probed.is_go() {
        return Err(Error::GoReturn);
    } else {
        let body = code.extent(symbol.address).map(|it| code.instructions(&it)).transpose()?;
        let body = body.unwrap_or_default();
        let address = match function.offset {
            0 if is_go => after_stack_check(&body).unwrap_or(symbol.address),
            offset => symbol.address.wrapping_add(offset),
        };
        if function.offset == 0 || code.is_cold(address) {
            check_instruction(&body, address, function.offset)?;
        } else {
            let extent = code.extent(symbol.address).ok_or(Error::Undecodable(address))?;
            let reached = Body::new(&code, extent, is_go)?.enter(&code, symbol.address);
            check_instruction(&reached.instructions, address, function.offset)?;
        }
        probe.loops_to_entry =
            function.offset == 0 && body.iter().any(|it| it.destination() == Some(address));
        probe.sites = vec![site(Role::Hit, address, u64::from(is_return) * KERNEL_RETURN)?];
    }
    probe.arguments = arguments;
    (probe.symbol, probe.signature) = (Some(symbol), signature);
    probe.is_untyped = !passing.is_known;
    probe.probed = Some(probed);
    Ok(probe)
}

fn wants_kernel_return(spec: &EventSpec) -> Result<bool, Error> {
    match spec.return_term() {
        None => Ok(false),
        Some(term) if term.value.as_deref() == Some("kernel") => Ok(true),
        Some(_) => Err(Error::NoSuchReturn),
    }
}

/// A breakpoint inside an instruction, or in data, would change what the program does.
fn check_instruction(body: &[Instruction], address: u64, offset: u64) -> Result<(), Error> {
    match body
        .iter()
        .find(|instruction| (instruction.address..instruction.end()).contains(&address))
    {
        Some(it) if it.address != address => {
            let start = offset.saturating_sub(address - it.address);
            Err(Error::InsideInstruction { start, next: start.saturating_add(it.len.into()) })
        }
        Some(it) if !it.can_be_probed => {
            Err(Error::Unprobeable { next: offset.saturating_add(it.len.into()) })
        }
        None if offset > 0 => Err(Error::Unreached),
        _ => Ok(()),
    }
}

/// Finds the end of a Go function's stack check. A call whose stack is too small has it moved and
/// starts again, so a probe before the check would fire twice.
fn after_stack_check(body: &[Instruction]) -> Option<u64> {
    const MAX_CHECK_LEN: usize = 8;
    let start = body.first()?.address;
    let grows_stack = |to: u64| {
        let from_there = body.iter().skip_while(|it| it.address != to);
        let mut flows =
            from_there.map(|it| it.flow).filter(|it| !matches!(it, Flow::Next | Flow::Nop));
        matches!(flows.next(), Some(Flow::Call(_)))
            && flows.next() == Some(Flow::Jump(BranchTarget::Address(start)))
    };
    let mut check = body.iter().take(MAX_CHECK_LEN);
    check.rfind(|it| matches!(it.flow, Flow::Branch(to) if grows_stack(to))).map(Instruction::end)
}

/// The requests for a call and for the instruction after it.
fn call_requests(
    like: &Request,
    file: &Arc<File>,
    elf: &Elf,
    site: CallSite,
) -> Option<[Request; 2]> {
    let [call, after] = site.map(|address| site_request(like, file, elf, address).ok());
    Some([call?, after?])
}

/// The function's calls in its own file, and in the scope's other files.
fn return_sites(
    like: &Request,
    scope: Option<&Scope>,
    probed: &Probed,
    code: &Code,
    symbol: &Symbol,
) -> Vec<[Request; 2]> {
    let exported = Symbols::exported(code.elf).unwrap_or_default();
    let aliases = exported.all.iter().filter(|it| it.address == symbol.address);
    let names: HashSet<_> = aliases.map(|it| exported.name(it)).collect();
    let slots = |elf: &Elf| {
        Vec::from_iter(
            callers::slots(elf, |it| names.contains(it)).into_iter().map(BranchTarget::Slot),
        )
    };
    let requests = |file: &Arc<File>, code: &Code, targets| {
        let sites = callers::call_sites(code, targets).into_iter();
        Vec::from_iter(sites.filter_map(|site| call_requests(like, file, code.elf, site)))
    };
    let in_other_file = |file: File| {
        let file = Arc::new(file);
        let elf = Elf::parse(file.clone()).ok().filter(|it| it.is_64)?;
        let targets = Some(slots(&elf)).filter(|it| !it.is_empty())?;
        let symbols = Symbols::best(&elf, None).ok()?;
        Some(requests(&file, &Code::new(&elf, &symbols).ok()?, targets))
    };
    let others = scope.filter(|_| !names.is_empty()).map(|it| other_files(it, &probed.file));
    let in_others = others.into_iter().flatten().filter_map(in_other_file).flatten();
    let own = [slots(code.elf), vec![BranchTarget::Address(symbol.address)]].concat();
    let in_own = std::iter::once_with(|| requests(&probed.file, code, own)).flatten();
    in_others.chain(in_own).take(MAX_RETURN_SITES).collect()
}

/// Opens the launched program, or else the files that the running processes have loaded.
fn other_files(scope: &Scope, probed: &File) -> Vec<File> {
    let identity =
        |file: &File| file.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let mut files =
        Vec::from_iter(scope.program.as_ref().and_then(|it| mapped::open_regular(it).ok()));
    let mut seen = HashSet::default();
    for (tid, mappings) in locate::running(scope) {
        let root = Root::of(tid).ok();
        let unseen = mappings.iter().filter(|mapping| seen.insert((mapping.device, mapping.inode)));
        files.extend(unseen.filter_map(|it| it.open(tid, root.as_ref()).ok()));
    }
    files.retain(|it| identity(it) != identity(probed));
    files
}

/// The probes for a return address in a running process, if that is after a call in a file.
pub fn return_site_at(like: &Request, pid: u32, address: u64) -> Option<[Request; 2]> {
    let tid = threads::live(pid);
    let mapping = locate::code_of(tid).into_iter().find(|it| it.range.contains(&address))?;
    let file = Arc::new(mapping.open(tid, Root::of(tid).ok().as_ref()).ok()?);
    let elf = Elf::parse(file.clone()).ok().filter(|it| it.is_64)?;
    let address = elf.segments.address_of_offset(mapping.offset_of(address))?;
    let symbols = Symbols::best(&elf, None).ok()?;
    let site = callers::call_before(&Code::new(&elf, &symbols).ok()?, address)?;
    call_requests(like, &file, &elf, site)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::resolve::abi::Arch;
    use crate::plan::resolve::probe::instruction::decode;

    #[test]
    fn a_go_function_is_entered_after_its_stack_check() {
        // cmp 16(%r14), %rsp; jbe 1f; test %rax, %rax; je 2f; 2: ret; 1: call; jmp start
        let bytes = b"\x49\x3b\x66\x10\x76\x06\x48\x85\xc0\x74\x00\xc3\xe8\0\x01\0\0\xeb\xed";
        let body = decode(Arch::X86_64, bytes, 0x1000);
        assert_eq!(after_stack_check(&body), Some(0x1006));
        assert_eq!(after_stack_check(&body[2..]), None);
    }
}
