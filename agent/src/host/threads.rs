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
