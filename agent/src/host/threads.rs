//! The threads of a process.

use std::{fs, io};

/// Their ids, in rising order. A process that has gone gives `NotFound`.
pub fn of_process(pid: u32) -> io::Result<Vec<u32>> {
    let entries =
        fs::read_dir(format!("/proc/{pid}/task")).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                io::Error::new(error.kind(), format!("there is no process {pid}"))
            }
            kind => {
                io::Error::new(kind, format!("cannot list the threads of process {pid}: {error}"))
            }
        })?;
    let mut tids: Vec<u32> =
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    tids.sort_unstable();
    Ok(tids)
}

/// The processes that these threads belong to, in rising order.
pub fn processes_of(tids: &[u32]) -> Vec<u32> {
    let process = |&tid: &u32| {
        let status = fs::read(format!("/proc/{tid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("Tgid:"))?.trim().parse().ok()
    };
    Vec::from_iter(std::collections::BTreeSet::from_iter(tids.iter().filter_map(process)))
}

/// Starts a thread that must keep up with the kernel. At normal priority it would lose a fifth of
/// a flood to eight busy ones.
pub fn spawn_urgent(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    const NICE: i32 = -19;
    let spawned = std::thread::Builder::new().name(name.into()).spawn(|| {
        // On Linux this is the calling thread's own value. Without the right, it stays as it is.
        let _ = rustix::process::setpriority_process(None, NICE);
        work();
    });
    spawned.map(drop)
}
