//! Extends probes to the files that take the place of theirs. A uprobe belongs to one inode.
//!
//! Looking at a file can take long, or for ever, so it has a thread of its own.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;
use std::{io, thread};

use tripline_common::probe::Probe as Settings;
use zerocopy::IntoBytes;

use super::placement::ProbePlacement;
use crate::capture::Clock;
use crate::host::process::{mapped, threads};
use crate::plan::resolve::probe::planned::{PlannedProbe, Versions};
use crate::spec::scope::{Scope, Tasks};

const POLL: Duration = Duration::from_millis(250);
/// How long the end of a capture waits for the last check of the files.
const LAST_CHECK_TIMEOUT: Duration = Duration::from_secs(1);

/// What the thread tells the collector of one probe.
#[derive(Default)]
pub struct UpgradeStatus {
    /// The start of a blind interval that has yet to be marked.
    pub missed_since: Option<u64>,
    /// Whether that interval is still going on.
    pub is_missing_hits: bool,
    /// Whether it will go on until the file changes again or the capture is armed anew.
    pub has_failed: bool,
    /// Whether the failure came after the capture was armed, so that a new capture may do better.
    pub is_outdated: bool,
}

/// Tells one state of a file from another.
#[derive(Clone, Copy, PartialEq)]
struct FileStamp {
    inode: (u64, u64),
    contents: (u64, i64, i64),
}

impl FileStamp {
    fn of(file: &File) -> Option<Self> {
        let it = file.metadata().ok()?;
        Some(Self {
            inode: (it.dev(), it.ino()),
            contents: (it.len(), it.mtime(), it.mtime_nsec()),
        })
    }
}

/// One file that has the probe. It is held open, so no other gets its inode's number.
struct ProbedVersion {
    stamp: FileStamp,
    probe: PlannedProbe,
    placement: Weak<Mutex<ProbePlacement>>,
    /// Keeps the placement alive. The first version's belongs to the capture instead.
    _owned: Option<Arc<Mutex<ProbePlacement>>>,
}

fn is_removed(probe: &PlannedProbe) -> bool {
    probe.file.as_ref().is_some_and(|file| file.metadata().is_ok_and(|it| it.nlink() == 0))
}

impl ProbedVersion {
    /// Whether no process runs it, and none can.
    fn is_unused(&self) -> bool {
        let maps_it = |pid| {
            let mappings = mapped::mappings(threads::live(pid)).unwrap_or_default();
            mappings.iter().any(|it| it.inode == self.stamp.inode.1)
        };
        is_removed(&self.probe) && threads::processes().is_ok_and(|mut all| !all.any(maps_it))
    }

    fn has_sites_of(&self, other: &PlannedProbe) -> bool {
        let sites = |probe: &PlannedProbe| {
            let sites = probe.sites.iter();
            Vec::from_iter(
                sites.map(|(at, it)| (at.attr.config, at.attr.config2, it.as_bytes().to_vec())),
            )
        };
        sites(&self.probe) == sites(other)
    }
}

pub struct FollowedFile {
    name: String,
    source: Arc<dyn Versions>,
    /// The scope of later versions. Only the programs know which tasks are in scope by then.
    scope: Scope,
    /// Each program serves the sites that have its settings.
    programs: Vec<(Settings, OwnedFd)>,
    versions: Vec<ProbedVersion>,
    /// The file that it could not be extended to.
    refused: Option<FileStamp>,
    /// When the file was last checked.
    checked: u64,
    pub status: Arc<Mutex<UpgradeStatus>>,
}

impl FollowedFile {
    /// Returns `None` for a probe in the kernel.
    pub fn new(
        name: &str,
        probe: &PlannedProbe,
        scope: &Scope,
        programs: Vec<(Settings, OwnedFd)>,
        placement: &Arc<Mutex<ProbePlacement>>,
    ) -> Option<Self> {
        let (source, probed) = (probe.versions.clone()?, FileStamp::of(probe.file.as_ref()?)?);
        let current = source.current().as_ref().and_then(FileStamp::of);
        // An overlay shows a file under other numbers than a process's mapping of it does.
        let same = current.filter(|it| it.contents == probed.contents && !is_removed(probe));
        let (stamp, placement) = (same.unwrap_or(probed), Arc::downgrade(placement));
        let mut this = Self {
            name: name.into(),
            source,
            scope: Scope { tasks: Tasks::All, unit: None, ..scope.clone() },
            programs,
            versions: vec![ProbedVersion { stamp, probe: probe.clone(), placement, _owned: None }],
            refused: None,
            checked: 0,
            status: Arc::default(),
        };
        // A process may run a file that was replaced long ago. Nothing has been missed yet.
        let now = Clock::new().now();
        this.check(current, now, false);
        this.update_status(|status| {
            (status.missed_since, status.is_outdated) =
                (status.is_missing_hits.then_some(now), false)
        });
        Some(this)
    }

    fn update_status(&self, change: impl FnOnce(&mut UpgradeStatus)) {
        change(&mut self.status.lock().expect("nothing panics while it holds this"));
    }

    /// `current` is the file that was there at the time `now`, or just after.
    fn check(&mut self, current: Option<FileStamp>, now: u64, is_last: bool) {
        let checked = std::mem::replace(&mut self.checked, now);
        let Some(stamp) = current.filter(|&stamp| self.versions.iter().all(|it| it.stamp != stamp))
        else {
            // What was started from a refused file may still be running.
            return;
        };
        if self.refused == Some(stamp) {
            return;
        }
        self.update_status(|status| {
            (status.missed_since, status.is_missing_hits) =
                (status.missed_since.or(Some(checked)), true)
        });
        let (name, path) = (self.name.clone(), self.source.path().display().to_string());
        if is_last {
            return log::warn!("{name}: {path} was replaced just before the end");
        }
        match self.extend(stamp) {
            Ok(true) => {
                log::info!("{name}: {path} has been replaced, and the new one is probed too");
                self.update_status(|status| {
                    (status.is_missing_hits, status.has_failed) = (false, false)
                });
            }
            Ok(false) => {}
            Err(cause) => {
                log::warn!(
                    "{name}: {path} has been replaced, and the new one has no hits: {cause}"
                );
                self.refused = Some(stamp);
                self.update_status(|status| (status.has_failed, status.is_outdated) = (true, true));
            }
        }
    }

    /// Returns false if it has to be called again.
    fn extend(&mut self, stamp: FileStamp) -> Result<bool, String> {
        let resolved = self.source.resolve();
        if let Some(at) = self.versions.iter().position(|it| it.stamp.inode == stamp.inode) {
            if resolved.is_ok_and(|it| self.versions[at].has_sites_of(&it)) {
                self.versions[at].stamp = stamp;
                return Ok(true);
            }
            // It was overwritten in place, so the old sites may be inside instructions now.
            let placement = self.versions.remove(at).placement.upgrade();
            if let Some(mut placement) = placement.as_ref().and_then(|it| it.lock().ok()) {
                *placement = ProbePlacement::new(&self.name, &self.scope);
            }
            return Ok(false);
        }
        let probe = resolved?;
        if probe.file.as_deref().and_then(FileStamp::of) != Some(stamp) {
            return Ok(false);
        } else if probe.return_sites.is_some() {
            return Err("its function has tail calls, which only a new capture can follow".into());
        }
        let mut placement = ProbePlacement::new(&self.name, &self.scope);
        for (site, settings) in &probe.sites {
            let program = self.programs.iter().find(|it| it.0.as_bytes() == settings.as_bytes());
            let (_, program) = program.ok_or("only a new capture can read its values there")?;
            let placed = placement.place(site, program.as_fd());
            placed.map_err(|error| error.to_string())?;
        }
        self.update_status(|it| it.is_missing_hits = false);
        self.versions.retain(|it| !it.is_unused());
        let owned = Arc::new(Mutex::new(placement));
        let placement = Arc::downgrade(&owned);
        self.versions.push(ProbedVersion { stamp, probe, placement, _owned: Some(owned) });
        Ok(true)
    }
}

/// A handle to the thread that follows upgrades, which ends when this is dropped.
pub struct Upgrades {
    last_check: Sender<Sender<()>>,
    finished: Once,
}

impl Upgrades {
    /// Starts the thread, which extends the probes in their order.
    pub fn follow(probes: Vec<FollowedFile>) -> io::Result<Self> {
        let (last_check, asked) = channel();
        thread::Builder::new()
            .name("tripline-files".into())
            .spawn(move || poll_files(probes, asked))?;
        Ok(Self { last_check, finished: Once::new() })
    }

    /// Has the thread check the files once more.
    pub fn finish(&self) {
        self.finished.call_once(|| {
            let (done, answer) = channel();
            let _ = self.last_check.send(done);
            let _ = answer.recv_timeout(LAST_CHECK_TIMEOUT);
        });
    }
}

fn poll_files(mut probes: Vec<FollowedFile>, asked: Receiver<Sender<()>>) {
    let clock = Clock::new();
    loop {
        let asker = match asked.recv_timeout(POLL) {
            Err(RecvTimeoutError::Disconnected) => return,
            asker => asker.ok(),
        };
        let (now, mut files) = (clock.now(), HashMap::new());
        for probe in &mut probes {
            let current = || probe.source.current().as_ref().and_then(FileStamp::of);
            let current = *files.entry(probe.source.path().to_owned()).or_insert_with(current);
            probe.check(current, now, asker.is_some());
        }
    }
}
