//! The processes that this one's output flows through: pipes' readers and terminals' owners.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{major, minor};

use super::threads;

const PTY_SLAVE_MAJOR: u32 = 136;
const PTY_MASTER: (u32, u32) = (5, 2);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Channel {
    Pipe { device: u64, inode: u64 },
    Terminal(u32),
}

#[derive(Default)]
struct Ends {
    reads: Vec<Channel>,
    writes: Vec<Channel>,
}

/// The pids and names of all processes downstream of standard output and standard error.
pub fn of_own_output() -> BTreeMap<u32, String> {
    let mut flowing: HashSet<_> = ends(Path::new("/proc/self")).writes.into_iter().collect();
    let mut consumers = BTreeMap::new();
    if flowing.is_empty() {
        return consumers;
    }
    let others =
        threads::processes().into_iter().flatten().filter(|&pid| pid != std::process::id());
    let mut others = Vec::from_iter(others.map(|pid| (pid, ends(format!("/proc/{pid}").as_ref()))));
    while let Some(index) = others
        .iter()
        .position(|(_, ends)| ends.reads.iter().any(|channel| flowing.contains(channel)))
    {
        let (pid, ends) = others.swap_remove(index);
        flowing.extend(ends.writes);
        let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        consumers.insert(pid, name.trim_ascii_end().escape_ascii().to_string());
    }
    consumers
}

fn ends(process: &Path) -> Ends {
    let mut ends = Ends::default();
    let mut terminals = Vec::new();
    for entry in fs::read_dir(process.join("fd")).into_iter().flatten().flatten() {
        // Looking at an ordinary file could hang on a dead network mount.
        let target = fs::read_link(entry.path()).unwrap_or_default();
        if !target.starts_with("/dev") && !target.to_string_lossy().starts_with("pipe:") {
            continue;
        }
        let (Ok(link), Ok(file)) = (entry.metadata(), fs::metadata(entry.path())) else { continue };
        let is_output = entry.file_name() == "1" || entry.file_name() == "2";
        let device = (major(file.rdev()), minor(file.rdev()));
        if file.file_type().is_fifo() {
            let pipe = Channel::Pipe { device: file.dev(), inode: file.ino() };
            // The link's permissions show how the descriptor was opened.
            match link.permissions().mode() & 0o400 {
                0 if is_output => ends.writes.push(pipe),
                0 => {}
                _ => ends.reads.push(pipe),
            }
        } else if device.0 == PTY_SLAVE_MAJOR {
            let list = if is_output { &mut ends.writes } else { &mut terminals };
            list.push(Channel::Terminal(device.1));
        } else if device == PTY_MASTER {
            let info = fs::read_to_string(process.join("fdinfo").join(entry.file_name()));
            let index = |info: String| {
                info.lines().find_map(|line| line.strip_prefix("tty-index:")?.trim().parse().ok())
            };
            ends.reads.extend(info.ok().and_then(index).map(Channel::Terminal));
        }
    }
    // A multiplexer such as tmux draws on terminals that are not its standard output.
    if ends.reads.iter().any(|channel| matches!(channel, Channel::Terminal(_))) {
        ends.writes.extend(terminals);
    }
    ends
}
