//! Probes that are defined by name in tracefs. Unlike those of the probe PMUs, tasks can inherit
//! them, and a kretprobe can follow many calls.
//!
//! A definition that no perf event has open does nothing, but it outlives an agent that is killed.
//!
//! Each event has one site, though the kernel allows several. Asked to remove such an event while
//! it is in use, `unregister_trace_uprobe` frees all sites but the last, and then the kernel crashes.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::time::Duration;

use super::Tracefs;

/// The system that all agents' definitions are in.
pub const SYSTEM: &str = "tripline";

/// The probes that this agent has defined in `uprobe_events` or `kprobe_events`.
pub struct Definitions {
    tracefs: Tracefs,
    pub file: File,
    /// The commands that remove what has been defined.
    pub removals: Vec<String>,
}

impl Definitions {
    /// Opens the file, and removes the definitions that killed agents left. The kernel refuses to
    /// remove one that is in use.
    pub fn open(name: &str) -> io::Result<Self> {
        let tracefs = Tracefs::find().map_err(io::Error::other)?;
        let mut file = tracefs.append(name)?;
        if file.try_lock().is_ok() {
            let listed = tracefs.read(name).map_err(io::Error::other)?.unwrap_or_default();
            let events: Vec<_> = listed.lines().filter_map(own_event).collect();
            for event in events.chunk_by(PartialEq::eq).filter(|sites| sites.len() == 1).flatten() {
                let _ = file.write_all(removal(event).as_bytes());
            }
            file.unlock()?;
        }
        Ok(Self { tracefs, file, removals: vec![] })
    }

    /// Defines an event of this `kind`, such as `p`, and calls `open` with its name and its id.
    pub fn define<T>(
        &mut self,
        kind: &str,
        site: &str,
        open: impl FnOnce(&str, u64) -> io::Result<T>,
    ) -> io::Result<T> {
        if !site.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let name = format!("p{}_{:x}", std::process::id(), RandomState::new().hash_one(0));
        // Until it is open, another agent would take it for a leftover.
        for _ in (0..100).take_while(|_| self.file.try_lock_shared().is_err()) {
            std::thread::sleep(Duration::from_millis(10));
        }
        self.removals.push(removal(&name));
        let opened = (self.file.write_all(format!("{kind}:{SYSTEM}/{name} {site}\n").as_bytes()))
            .and_then(|()| open(&name, self.tracefs.id(SYSTEM, &name).map_err(io::Error::other)?));
        self.file.unlock()?;
        opened
    }

    /// How often the kernel has failed to run a kprobe, for any task.
    pub fn missed(&self, name: &str) -> Option<u64> {
        let profile = self.tracefs.read("kprobe_profile").ok()??;
        let mut rows = profile.lines().map(str::split_whitespace);
        rows.find_map(|mut row| (row.next()? == name).then(|| row.nth(1)?.parse().ok())?)
    }
}

fn removal(event: &str) -> String {
    format!("-:{SYSTEM}/{event}\n")
}

/// The name in `p:tripline/NAME SITE`.
fn own_event(line: &str) -> Option<&str> {
    line.split(' ').next()?.split_once(':')?.1.strip_prefix(SYSTEM)?.strip_prefix('/')
}
