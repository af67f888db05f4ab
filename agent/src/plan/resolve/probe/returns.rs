//! Finds the instructions at which a function's calls end.
//!
//! The kernel's return probe replaces the return address, which aborts an unwinder and misleads a
//! coroutine. A probe on `ret` changes nothing. A tail call returns from its callee, at the same
//! stack pointer: a probe on the jump notes that, and the callee's `ret` reports only such calls.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use foldhash::HashSet;
use tripline_common::probe::Role;

use super::Error;
use super::code::Code;
use super::instruction::{Flow, Instruction, Target};

/// Once it has this many sites, a search follows no more tail calls than it must.
const PLENTY_OF_SITES: usize = 128;
const MAX_SITES: usize = 1024;
/// Of all the code that one search decodes.
const MAX_LEN: u64 = 32 << 20;
/// The most padding between two functions.
const MAX_ALIGNMENT: u64 = 64;

#[derive(Default)]
pub struct Returns {
    /// In the order in which they must be placed.
    pub sites: BTreeSet<(Role, u64)>,
    /// Whether a site that notes a tail call is also reached when none follows.
    pub is_conditional: bool,
}

impl Returns {
    /// Whether a tail call leads where only the caller's side can show the return.
    pub fn escape(&self) -> bool {
        self.sites.iter().any(|(role, _)| matches!(role, Role::Escape | Role::CalleeEscape))
    }
}

pub fn find(code: &Code, function: u64, is_go: bool) -> Result<Returns, Error> {
    let extent = code.extent(function).ok_or(Error::Undecodable(function))?;
    let mut search = Search {
        code,
        is_go,
        start: function,
        found: Returns::default(),
        own: VecDeque::new(),
        callees: VecDeque::new(),
        entries: vec![],
        reentered: HashSet::default(),
        callees_call: false,
    };
    search.own.extend([extent].into_iter().chain(code.cold_part(function)));
    let (mut seen, mut room) = (HashSet::default(), MAX_LEN);
    while let Some((part, is_own)) = search.next_part() {
        if seen.insert(part.start) {
            room = room.checked_sub(part.end - part.start).ok_or(Error::Undecodable(part.start))?;
            search.examine(&part, is_own)?;
        }
        if let count @ MAX_SITES.. = search.found.sites.len().max(seen.len()) {
            return Err(Error::TooManySites { count, limit: MAX_SITES });
        }
    }
    Ok(search.finish())
}

struct Search<'a> {
    code: &'a Code<'a>,
    is_go: bool,
    start: u64,
    found: Returns,
    /// Parts of the function that are yet to be examined, and parts of those that it jumps to.
    own: VecDeque<Range<u64>>,
    callees: VecDeque<Range<u64>>,
    /// Where the function's own tail calls lead.
    entries: Vec<u64>,
    /// Where the callees' jumps lead.
    reentered: HashSet<u64>,
    /// Whether a callee can be left by an exception or a `longjmp`.
    callees_call: bool,
}

impl Search<'_> {
    /// The function's own come first, so that none is taken for a callee's.
    fn next_part(&mut self) -> Option<(Range<u64>, bool)> {
        let own = self.own.pop_front().map(|it| (it, true));
        own.or_else(|| Some((self.callees.pop_front()?, false)))
    }

    fn examine(&mut self, part: &Range<u64>, is_own: bool) -> Result<(), Error> {
        let instructions = self.code.instructions(part)?;
        let decoded = instructions.last().map_or(part.start, Instruction::end);
        if decoded != part.end {
            return Err(Error::Undecodable(decoded));
        }
        for it in &instructions {
            if !is_own {
                self.reentered.extend(it.destination());
                self.callees_call |= matches!(it.flow, Flow::Call(_));
            }
            match it.flow {
                Flow::Return => {
                    self.add(if is_own { Role::Return } else { Role::CalleeReturn }, it)?
                }
                Flow::Jump(Target::Address(to)) | Flow::Branch(to) if !part.contains(&to) => {
                    self.jump(it, to, is_own)?;
                }
                Flow::Jump(target) if self.is_tail_call(it, target, part) => {
                    self.escape(it, is_own)?
                }
                _ => {}
            }
        }
        // Code that was written in assembly can run on into the next function.
        let last = instructions.iter().rfind(|it| it.flow != Flow::Nop);
        if last.is_some_and(|it| matches!(it.flow, Flow::Next | Flow::Branch(_))) {
            let mut following = part.end..part.end.saturating_add(MAX_ALIGNMENT);
            if let Some(next) = following.find_map(|it| self.code.extent(it)) {
                self.share(next, is_own);
            }
        }
        Ok(())
    }

    fn is_tail_call(&self, jump: &Instruction, target: Target, part: &Range<u64>) -> bool {
        let is_label = |to: u64| part.contains(&to) || self.is_cold(to);
        let may_be = match target {
            Target::Address(_) | Target::Case => false,
            Target::Table(table) => !self.code.word(table).is_some_and(is_label),
            Target::Slot(_) | Target::Computed => !self.is_go,
        };
        may_be && !self.code.has_frame(jump.address)
    }

    fn is_cold(&self, address: u64) -> bool {
        self.code.name(address).is_some_and(|it| memchr::memmem::find(it, b".cold").is_some())
    }

    fn jump(&mut self, jump: &Instruction, to: u64, is_own: bool) -> Result<(), Error> {
        let is_certain = matches!(jump.flow, Flow::Jump(_));
        let stub = self.code.stub(to);
        let callee = self.code.extent(to).filter(|_| stub.is_none());
        let has_frame = self.code.has_frame(jump.address);
        match (callee, stub) {
            (Some(callee), _) if callee.contains(&self.start) => return Ok(()),
            (Some(part), _) if self.is_cold(to) || has_frame && self.code.name(to).is_none() => {
                if is_own { &mut self.own } else { &mut self.callees }.push_back(part);
                return Ok(());
            }
            (Some(callee), _) if has_frame => {
                self.share(callee, is_own);
                return Ok(());
            }
            (Some(callee), _) if !is_certain || self.found.sites.len() < PLENTY_OF_SITES => {
                self.entries.extend(Some(to).filter(|&it| is_own && it == callee.start));
                self.callees.extend([callee].into_iter().chain(self.code.cold_part(to)));
            }
            _ if is_certain => return self.escape(jump, is_own),
            // Only the stub can tell that the branch was taken.
            (_, Some(stub)) => self.escape(&stub, false)?,
            _ => return Err(Error::Undecodable(to)),
        }
        if is_own {
            self.found.is_conditional |= !is_certain;
            self.add(Role::Jump, jump)?;
        }
        Ok(())
    }

    /// Follows into code that another function has too, where no tail call shows the way in.
    fn share(&mut self, part: Range<u64>, is_own: bool) {
        if is_own {
            self.found.is_conditional = true;
            self.found.sites.insert((Role::Jump, self.start));
        }
        self.reentered.insert(part.start);
        self.callees.push_back(part);
    }

    fn escape(&mut self, jump: &Instruction, is_own: bool) -> Result<(), Error> {
        self.callees_call |= !is_own;
        self.add(if is_own { Role::Escape } else { Role::CalleeEscape }, jump)
    }

    fn add(&mut self, role: Role, at: &Instruction) -> Result<(), Error> {
        if !at.can_be_probed {
            return Err(Error::UnprobeableExit(at.address));
        }
        self.found.sites.insert((role, at.address));
        Ok(())
    }

    fn finish(mut self) -> Returns {
        let sites = &mut self.found.sites;
        if sites.iter().all(|&(role, _)| role == Role::Return) {
            *sites = sites.iter().map(|&(_, address)| (Role::Hit, address)).collect();
        }
        for entry in self.entries.into_iter().filter(|_| self.callees_call) {
            let first = self.code.instructions(&(entry..entry.saturating_add(16)));
            let can_be_probed = first.is_ok_and(|it| it.first().is_some_and(|it| it.can_be_probed));
            if can_be_probed && !self.reentered.contains(&entry) {
                sites.insert((Role::CalleeEntry, entry));
            }
        }
        self.found
    }
}
