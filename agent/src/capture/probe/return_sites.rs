//! Probes the return addresses that a function's tail calls turn out to need.

use std::collections::HashSet;
use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, Weak};

use tripline_common::probe::{Landings as Table, PAGE_OFFSETS, WANTED_LANDINGS};

use super::placement::Placement;
use crate::capture::{Capture, Error};
use crate::perf::Request;
use crate::plan::resolve::probe::planned;
use crate::sys::mapping::SharedMemory;

/// No more return addresses are examined while a capture runs.
const MAX_EXAMINED: usize = 1024;

/// One event's entry in the table.
#[derive(Clone)]
struct Entry {
    table: Arc<SharedMemory>,
    start: usize,
}

impl Entry {
    fn mark_placed(&self, site: &Request) {
        let offset = offset_of!(Table, placed) + site.attr.config2 as usize % PAGE_OFFSETS;
        self.table.byte(self.start + offset).store(1, SeqCst);
    }
}

pub struct Landings {
    entry: Entry,
    /// Each a process and an address.
    asked: HashSet<(u32, u64)>,
    finder: Sender<(u32, u64)>,
}

impl Landings {
    /// `sites` are those that have been placed already.
    pub fn new(
        capture: &Capture,
        number: u16,
        source: &planned::Landings,
        sites: &[Request],
        program: OwnedFd,
        placement: Weak<Mutex<Placement>>,
    ) -> Result<Self, Error> {
        let table = capture.object.mmap::<Table>("LANDINGS", capture.settings.session.events)?;
        let entry =
            Entry { table: Arc::new(table), start: usize::from(number) * size_of::<Table>() };
        sites.iter().for_each(|it| entry.mark_placed(it));
        let (finder, wanted) = channel();
        let (source, marks) = (source.clone(), entry.clone());
        // Reading a program's file can take long, or for ever, so the collector does not.
        std::thread::Builder::new().name("tripline-probe".into()).spawn(move || {
            for (pid, address) in wanted {
                let Some(site) = (source.find)(&source.like, pid, address) else { continue };
                let Some(placement) = placement.upgrade() else { return };
                let Ok(mut placement) = placement.lock() else { return };
                placement.include(pid);
                match placement.place(std::slice::from_ref(&site), program.as_fd()) {
                    Ok(()) => marks.mark_placed(&site),
                    Err(error) => {
                        log::debug!("cannot probe the return address {address:#x}: {error}")
                    }
                }
            }
        })?;
        Ok(Self { entry, asked: HashSet::new(), finder })
    }

    /// Passes on what the programs have asked for.
    pub fn tend(&mut self) {
        for slot in 0..WANTED_LANDINGS {
            let at = self.entry.start + offset_of!(Table, wanted) + slot * size_of::<[u64; 2]>();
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
