//! Finds the instructions at which a function's calls end.
//!
//! The kernel's return probe replaces the return address, which aborts an unwinder and misleads a
//! coroutine. A probe on `ret` changes nothing. A tail call returns from its callee, at the same
//! stack pointer: a probe on the jump notes that, and the callee's `ret` reports only such calls.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashSet;
use tripline_common::probe::Role;

use super::Error;
use super::code::Code;
use super::flow::Body;
use super::instruction::{BranchTarget, Flow, Instruction};

/// Once it has this many sites, a search follows no more tail calls than it must.
const PLENTY_OF_SITES: usize = 128;
const MAX_SITES: usize = 1024;
/// The most bytes of code that one search decodes.
const MAX_LEN: u64 = 32 << 20;
/// The most padding between two functions.
const MAX_ALIGNMENT: u64 = 64;

#[derive(Default)]
pub struct Returns {
    /// The instructions to probe, in the order in which they must be placed.
    pub sites: BTreeSet<(Role, u64)>,
    /// Whether a site that notes a tail call is also reached when none follows.
    pub is_conditional: bool,
    /// Bytes that look like a way out of the function, but that may be data.
    pub unreached: Option<u64>,
}

impl Returns {
    /// Whether a tail call leads where only the caller's side can show the return.
    pub fn need_return_sites(&self) -> bool {
        let mut roles = self.sites.iter().map(|(role, _)| role);
        roles.any(|role| matches!(role, Role::UnknownJump | Role::CalleeUnknownJump))
    }
}

pub fn find(code: &Code, function: u64, is_go: bool) -> Result<Returns, Error> {
    let mut search = ReturnSearch {
        code,
        is_go,
        start: function,
        found: Returns::default(),
        bodies: vec![],
        room: MAX_LEN,
        own: VecDeque::from([function]),
        callees: VecDeque::new(),
        entries: HashSet::default(),
        callee_jumps: vec![],
        shared: HashSet::default(),
        callees_call: false,
    };
    while let Some((entry, is_own)) = search.next_entry() {
        search.examine(entry, is_own)?;
        if let count @ MAX_SITES.. = search.found.sites.len().max(search.bodies.len()) {
            return Err(Error::TooManySites { count, limit: MAX_SITES });
        }
    }
    Ok(search.finish())
}

struct ReturnSearch<'a> {
    code: &'a Code<'a>,
    is_go: bool,
    start: u64,
    found: Returns,
    /// The code that has been entered, and whether it is the function's own or a callee's.
    bodies: Vec<(Body, bool)>,
    /// How many more bytes may be decoded.
    room: u64,
    /// Entries that are yet to be examined: into the function, and into those that it jumps to.
    own: VecDeque<u64>,
    callees: VecDeque<u64>,
    /// The starts of the functions that tail calls lead to.
    entries: HashSet<u64>,
    /// The callees' jumps to the start of any function.
    callee_jumps: Vec<Instruction>,
    /// Places that control reaches by no jump that can be probed.
    shared: HashSet<u64>,
    /// Whether a callee can be left by an exception or a `longjmp`.
    callees_call: bool,
}

impl ReturnSearch<'_> {
    /// The function's own entries come first, so that none is taken for a callee's.
    fn next_entry(&mut self) -> Option<(u64, bool)> {
        let own = self.own.pop_front().or_else(|| self.cold_case()).map(|entry| (entry, true));
        own.or_else(|| Some((self.callees.pop_front()?, false)))
    }

    /// A place in one of the function's parts that only another part's jump table leads to.
    fn cold_case(&self) -> Option<u64> {
        let own = self.bodies.iter().filter(|(_, is_own)| *is_own).map(|(body, _)| body);
        let mut cases = own.flat_map(|body| &body.foreign_cases).copied();
        cases.find(|&case| {
            let body = self.body_at(case).map(|index| &self.bodies[index]);
            body.is_some_and(|(body, is_own)| *is_own && body.is_unreached_instruction(case))
        })
    }

    fn body_at(&self, address: u64) -> Option<usize> {
        self.bodies.iter().position(|(body, _)| body.contains(address))
    }

    fn examine(&mut self, entry: u64, is_own: bool) -> Result<(), Error> {
        let index = self.body_at(entry).unwrap_or(self.bodies.len());
        if index == self.bodies.len() {
            let extent = self.code.extent(entry).ok_or(Error::Undecodable(entry))?;
            let room = self.room.checked_sub(extent.end - extent.start);
            self.room = room.ok_or(Error::Undecodable(extent.start))?;
            self.bodies.push((Body::new(self.code, extent, self.is_go)?, is_own));
        }
        let (body, is_own) = &mut self.bodies[index];
        let (reached, start, is_own) = (body.enter(self.code, entry), body.start(), *is_own);
        if let Some(address) = reached.undecodable {
            return Err(Error::Undecodable(address));
        }
        for instruction in &reached.instructions {
            self.callees_call |= !is_own && matches!(instruction.flow, Flow::Call(_));
            let body = &self.bodies[index].0;
            match (instruction.flow, instruction.destination()) {
                (Flow::Return, _) => {
                    self.add(if is_own { Role::Return } else { Role::CalleeReturn }, instruction)?
                }
                (_, Some(to)) if to == self.start || to == start && !is_own => {
                    self.restart(instruction, to, is_own)
                }
                (_, Some(to)) if !body.contains(to) => self.jump(instruction, to, is_own)?,
                (Flow::Jump(target), _) if self.is_tail_call(instruction, target, body) => {
                    self.jump_to_unknown(instruction, is_own)?
                }
                _ => {}
            }
        }
        // Code that was written in assembly can run on into the next function.
        let mut following =
            reached.overrun.into_iter().flat_map(|end| end..end.saturating_add(MAX_ALIGNMENT));
        if let Some(next) = following.find(|&address| self.code.extent(address).is_some()) {
            self.share(next, is_own);
        }
        Ok(())
    }

    fn is_tail_call(&self, jump: &Instruction, target: BranchTarget, body: &Body) -> bool {
        let is_label = |to: u64| body.contains(to) || self.code.is_cold(to);
        let may_be = match target {
            BranchTarget::Address(_) | BranchTarget::Case => false,
            BranchTarget::Table(table) => !self.code.word(table).is_some_and(is_label),
            BranchTarget::Slot(_) | BranchTarget::Computed => !self.is_go,
        };
        may_be && !self.code.has_frame(jump.address)
    }

    /// Examines a jump to the start of the probed function, or of the callee that it is in.
    fn restart(&mut self, jump: &Instruction, to: u64, is_own: bool) {
        if !jump.can_be_probed || self.is_go && to == self.start {
            self.shared.insert(to);
        } else if is_own {
            self.found.sites.insert((Role::SelfJump, jump.address));
        } else {
            self.callee_jumps.push(*jump);
        }
    }

    /// Examines a jump out of the function or the callee that it is in.
    fn jump(&mut self, jump: &Instruction, to: u64, is_own: bool) -> Result<(), Error> {
        let is_certain = matches!(jump.flow, Flow::Jump(_));
        let stub = self.code.stub(to);
        let callee = self.code.extent(to).filter(|_| stub.is_none());
        let has_frame = self.code.has_frame(jump.address);
        // A cold part jumps back into the middle of its function.
        let rejoins = self
            .body_at(to)
            .map(|index| &self.bodies[index])
            .is_some_and(|(body, is_body_own)| to != body.start() && (*is_body_own || !is_own));
        let is_cold = self.code.is_cold(to) || has_frame && self.code.name(to).is_none();
        match (callee, stub) {
            (Some(_), _) if rejoins || is_cold => {
                if is_own { &mut self.own } else { &mut self.callees }.push_back(to);
                return Ok(());
            }
            (Some(_), _) if has_frame => {
                self.share(to, is_own);
                return Ok(());
            }
            (Some(callee), _) if !is_certain || self.found.sites.len() < PLENTY_OF_SITES => {
                self.callees.push_back(to);
                if to == callee.start {
                    self.entries.insert(to);
                    if !is_own {
                        self.restart(jump, to, false);
                    }
                }
            }
            _ if is_certain => return self.jump_to_unknown(jump, is_own),
            // Only the stub can tell that the branch was taken.
            (_, Some(stub)) => self.jump_to_unknown(&stub, false)?,
            _ => return Err(Error::Undecodable(to)),
        }
        if is_own {
            self.found.is_conditional |= !is_certain;
            self.add(Role::Jump, jump)?;
        }
        Ok(())
    }

    /// Follows into code that another function has too, where no tail call shows the way in.
    fn share(&mut self, entry: u64, is_own: bool) {
        if is_own {
            self.found.is_conditional = true;
            self.found.sites.insert((Role::Jump, self.start));
        }
        self.shared.insert(entry);
        self.callees.push_back(entry);
    }

    fn jump_to_unknown(&mut self, jump: &Instruction, is_own: bool) -> Result<(), Error> {
        self.callees_call |= !is_own;
        self.add(if is_own { Role::UnknownJump } else { Role::CalleeUnknownJump }, jump)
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
        // Only a callee that can be abandoned needs its new calls told from the tail calls.
        self.entries.retain(|&entry| {
            let first = || self.code.instructions(&(entry..entry.saturating_add(16))).ok();
            self.callees_call
                && !self.shared.contains(&entry)
                && first().is_some_and(|all| all.first().is_some_and(|it| it.can_be_probed))
        });
        sites.extend(self.entries.iter().map(|&entry| (Role::CalleeEntry, entry)));
        let is_watched = |to: u64| to == self.start || self.entries.contains(&to);
        let jumps = self.callee_jumps.iter().filter(|it| it.destination().is_some_and(is_watched));
        sites.extend(jumps.map(|jump| (Role::CalleeJump, jump.address)));
        // A callee may be entered in its middle, which leaves the rest of it unreached.
        let mut whole = self.bodies.iter().filter(|(body, own)| *own || body.has_computed_jump);
        self.found.unreached = whole.find_map(|(body, _)| body.unreached_exit(self.code));
        self.found
    }
}
