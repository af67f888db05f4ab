//! Probes the return addresses that a function's tail calls turn out to need.

use std::collections::HashSet;
use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, Weak};

use tripline_common::probe::{PAGE_OFFSETS, ReturnSiteTable, WANTED_SITES};

use super::placement::ProbePlacement;
use crate::capture::{Capture, Error};
use crate::perf::Request;
use crate::plan::resolve::probe::planned;
use crate::sys::mapping::SharedMemory;

/// No more return addresses are examined while a capture runs.
const MAX_EXAMINED: usize = 1024;

/// One event's entry in the table.
#[derive(Clone)]
struct EventEntry {
    table: Arc<SharedMemory>,
    start: usize,
}

impl EventEntry {
    fn mark_placed(&self, site: &Request) {
        let offset =
            offset_of!(ReturnSiteTable, placed) + site.attr.config2 as usize % PAGE_OFFSETS;
        self.table.byte(self.start + offset).store(1, SeqCst);
    }
}

pub struct ReturnSites {
    entry: EventEntry,
    /// The processes and return addresses that have been passed on already.
    asked: HashSet<(u32, u64)>,
    finder: Sender<(u32, u64)>,
}

impl ReturnSites {
    /// `sites` have been placed already. `programs` serve a call, and the instruction after it.
    pub fn new(
        capture: &Capture,
        number: u16,
        source: &planned::LaterReturnSites,
        sites: impl Iterator<Item = Request>,
        programs: [OwnedFd; 2],
        placement: Weak<Mutex<ProbePlacement>>,
    ) -> Result<Self, Error> {
        let events = capture.settings.session.events;
        let table = Arc::new(capture.object.mmap::<ReturnSiteTable>("RETURN_SITES", events)?);
        let entry = EventEntry { table, start: usize::from(number) * size_of::<ReturnSiteTable>() };
        sites.for_each(|site| entry.mark_placed(&site));
        let (finder, wanted) = channel();
        let (source, marks) = (source.clone(), entry.clone());
        // Reading a program's file can take long, or for ever, so the collector does not.
        std::thread::Builder::new().name("tripline-probe".into()).spawn(move || {
            for (pid, address) in wanted {
                let Some(sites) = (source.find)(&source.like, pid, address) else { continue };
                let Some(placement) = placement.upgrade() else { return };
                let Ok(mut placement) = placement.lock() else { return };
                placement.include(pid);
                let mut each = sites.iter().zip(&programs);
                match each.try_for_each(|(site, program)| placement.place(site, program.as_fd())) {
                    Ok(()) => marks.mark_placed(&sites[1]),
                    Err(error) => {
                        log::debug!("cannot probe the return address {address:#x}: {error}")
                    }
                }
            }
        })?;
        Ok(Self { entry, asked: HashSet::new(), finder })
    }

    /// Passes the return addresses that the programs have asked for to the thread that probes them.
    pub fn poll(&mut self) {
        for slot in 0..WANTED_SITES {
            let at = self.entry.start
                + offset_of!(ReturnSiteTable, wanted)
                + slot * size_of::<[u64; 2]>();
            let [address, pid] = [at, at + 8].map(|it| self.entry.table.word(it));
            let wanted = (address.swap(0, SeqCst), pid.load(SeqCst) as u32);
            if let (address @ 1.., pid) = wanted
                && self.asked.len() < MAX_EXAMINED
                && self.asked.insert((pid, address))
            {
                let _ = self.finder.send((pid, address));
            }
        }
    }
}
