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
