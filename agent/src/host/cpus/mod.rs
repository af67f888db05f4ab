//! Which CPUs exist, and lists of them such as `0,2-3`.

pub mod hotplug;

use std::path::Path;
use std::{fs, io};

/// This is above the largest `NR_CPUS` that Linux can be built with.
const MAX_CPUS: u32 = 1 << 14;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a CPU number below {MAX_CPUS} or a rising range; a list looks like 0,2-3")]
pub struct BadCpuList(String);

/// The CPUs of a list, sorted and without repeats.
pub fn parse_list(list: &str) -> Result<Vec<u32>, BadCpuList> {
    let mut listed = vec![false; MAX_CPUS as usize];
    for part in list.split(',') {
        let number = |text: &str| text.trim().parse().ok().filter(|&cpu| cpu < MAX_CPUS as usize);
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (number(first), number(last)) {
            (Some(first), Some(last)) if first <= last => listed[first..=last].fill(true),
            _ => return Err(BadCpuList(part.trim().to_owned())),
        }
    }
    Ok((0..MAX_CPUS).filter(|&cpu| listed[cpu as usize]).collect())
}

/// The shortest list of these sorted CPUs.
pub fn format_list(cpus: &[u32]) -> String {
    let ranges = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(",")
}

pub fn read_list(path: &Path) -> io::Result<Vec<u32>> {
    let named = |kind, error: &dyn std::fmt::Display| {
        io::Error::new(kind, format!("cannot read {}: {error}", path.display()))
    };
    match fs::read_to_string(path).map_err(|error| named(error.kind(), &error))?.trim() {
        "" => Ok(Vec::new()),
        list => parse_list(list).map_err(|error| named(io::ErrorKind::InvalidData, &error)),
    }
}

pub fn online() -> io::Result<Vec<u32>> {
    read_list(Path::new("/sys/devices/system/cpu/online"))
}

/// The CPUs that are plugged in, online or not.
pub fn present() -> io::Result<Vec<u32>> {
    read_list(Path::new("/sys/devices/system/cpu/present"))
}

/// The CPUs that could ever come online.
pub fn possible() -> io::Result<Vec<u32>> {
    read_list(Path::new("/sys/devices/system/cpu/possible"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn lists_are_sorted_and_bad_parts_named() {
        assert_eq!(parse_list(" 4, 0-2 ,1\n"), Ok(vec![0, 1, 2, 4]));
        for bad in ["3-1", "x", "", "-1", "0-99999999"] {
            assert_eq!(parse_list(&format!("0,{bad}")), Err(BadCpuList(bad.to_owned())));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_written_list_reads_back(cpus in prop::collection::btree_set(0..40u32, 1..30)) {
            let cpus = Vec::from_iter(cpus);
            prop_assert_eq!(parse_list(&format_list(&cpus)), Ok(cpus));
        }
    }
}
