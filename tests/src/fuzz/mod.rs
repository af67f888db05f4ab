//! What `scripts/fuzz` drives. A target takes any bytes, and panics if the agent mishandles them.

mod binary;
mod files;
mod outputs;
mod ring;
mod text;

use std::fs;

use crate::binaries::workspace;

pub struct Target {
    pub name: &'static str,
    /// Says whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that are accepted, for the fuzzer to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: &[Target] = &[
    Target { name: "events", run: text::events, seeds: text::event_seeds },
    Target { name: "filter", run: text::filter, seeds: text::filter_seeds },
    Target { name: "format", run: text::format, seeds: text::format_seeds },
    Target { name: "ring", run: ring::ring, seeds: ring::seeds },
    Target { name: "recording", run: files::recording, seeds: files::recording_seeds },
    Target { name: "perf-data", run: files::perf_data, seeds: files::perf_data_seeds },
    Target { name: "elf", run: binary::elf, seeds: binary::elf_seeds },
];

impl Target {
    /// The inputs that once made it fail, by name.
    pub fn findings(&self) -> Vec<(String, Vec<u8>)> {
        let directory = workspace().join("tests/findings").join(self.name);
        let files = fs::read_dir(directory).into_iter().flatten().flatten();
        let read =
            |it: fs::DirEntry| (it.file_name().display().to_string(), fs::read(it.path()).unwrap());
        files.map(read).collect()
    }
}

/// The parts before and after the first NUL.
fn split(input: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = input.splitn(2, |&byte| byte == 0);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}
