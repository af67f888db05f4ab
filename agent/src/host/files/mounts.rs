//! Tables of mounts, and the names that the agent's own give a file.

use std::fs::File;
use std::io::{Read, Seek};

use foldhash::HashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The kernel's own `dev_t` has the major number above this many bits.
const MINOR_BITS: u32 = 20;

/// One mount. Its paths have no final slash, so the root's is empty.
#[derive(Debug, PartialEq)]
pub(super) struct Mount {
    id: u32,
    parent: u32,
    /// The directory of the filesystem that it shows.
    root: Vec<u8>,
    pub point: Vec<u8>,
    /// The type of its filesystem, and the options of that.
    pub kind: String,
    pub options: Vec<u8>,
}

#[derive(Default)]
pub struct Mounts {
    file: Option<File>,
    by_device: HashMap<u32, Vec<Mount>>,
    /// The mount points on each mount.
    covered: HashMap<u32, Vec<Vec<u8>>>,
}

/// What a path has after a directory that holds it: nothing, or a slash and more.
pub fn below<'a>(path: &'a [u8], directory: &[u8]) -> Option<&'a [u8]> {
    path.strip_prefix(directory).filter(|rest| matches!(rest, [] | [b'/', ..]))
}

impl Mounts {
    /// Reads the table, unless it has not changed.
    pub fn refresh(&mut self) {
        // The kernel's `mounts_poll` reports a change of the table as a priority event.
        let has_changed = |file: &File| {
            poll(&mut [PollFd::new(file, PollFlags::PRI)], Some(&Timespec::default())) != Ok(0)
        };
        if self.file.as_ref().is_some_and(|file| !has_changed(file)) {
            return;
        }
        let mut text = Vec::new();
        let file = self.file.take().map_or_else(|| File::open("/proc/self/mountinfo"), Ok);
        if let Ok(mut file) = file
            && file.rewind().and_then(|()| file.read_to_end(&mut text)).is_ok()
        {
            *self = Self { file: Some(file), ..Self::parse(&text) };
        }
    }

    fn parse(text: &[u8]) -> Self {
        let mut mounts = Self::default();
        for (device, mount) in parse_table(text) {
            if mount.parent != mount.id {
                mounts.covered.entry(mount.parent).or_default().push(mount.point.clone());
            }
            mounts.by_device.entry(device).or_default().push(mount);
        }
        mounts
    }

    /// The first name that is `wanted`, of the file that has this path within its filesystem.
    pub fn name(
        &self,
        device: u32,
        path: &[u8],
        wanted: impl Fn(&[u8]) -> bool,
    ) -> Option<Vec<u8>> {
        self.by_device.get(&device)?.iter().find_map(|mount| {
            let name = [&mount.point, below(path, &mount.root)?].concat();
            let mut points = self.covered.get(&mount.id).into_iter().flatten();
            (wanted(&name) && !points.any(|point| below(&name, point).is_some())).then_some(name)
        })
    }
}

/// The mounts that a thread sees, each with its device as the kernel numbers it.
pub(super) fn of_thread(tid: u32) -> std::io::Result<Vec<(u32, Mount)>> {
    Ok(parse_table(&std::fs::read(format!("/proc/{tid}/mountinfo"))?))
}

pub(super) fn kernel_device(device: u64) -> u32 {
    rustix::fs::major(device) << MINOR_BITS | rustix::fs::minor(device)
}

pub(super) fn parse_table(text: &[u8]) -> Vec<(u32, Mount)> {
    text.split(|&byte| byte == b'\n').filter_map(parse_line).collect()
}

fn parse_line(line: &[u8]) -> Option<(u32, Mount)> {
    let number = |text: &str| text.parse::<u32>().ok();
    let mut columns = line.split(|&byte| byte == b' ');
    let mut word = || str::from_utf8(columns.next()?).ok();
    let (id, parent) = (number(word()?)?, number(word()?)?);
    let (major, minor) = word()?.split_once(':')?;
    let (root, point) = (unescape(columns.next()?), unescape(columns.next()?));
    let mut filesystem = columns.skip_while(|&column| column != b"-").skip(1);
    let kind = String::from_utf8_lossy(filesystem.next().unwrap_or_default()).into();
    let options = unescape(filesystem.nth(1).unwrap_or_default());
    let mount = Mount { id, parent, root, point, kind, options };
    Some((number(major)? << MINOR_BITS | number(minor)?, mount))
}

/// The kernel's `show_mountinfo` writes white space and backslashes in octal.
fn unescape(text: &[u8]) -> Vec<u8> {
    let mut pieces = text.strip_suffix(b"/").unwrap_or(text).split(|&byte| byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend_from_slice(rest);
    }
    path
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_file_has_a_name_under_each_mount_that_shows_it() {
        let mounts = Mounts::parse(
            b"1 1 8:1 / / rw - ext4 x rw\n2 1 8:1 /srv/a\\040b /mnt rw\n3 1 0:9 / /tmp rw\n",
        );
        let name = |path: &[u8], start: &[u8]| {
            mounts.name(8 << MINOR_BITS | 1, path, |name| name.starts_with(start))
        };
        assert_eq!(name(b"/srv/a b/f", b"/srv").unwrap(), b"/srv/a b/f");
        assert_eq!(name(b"/srv/a b/f", b"/mnt").unwrap(), b"/mnt/f");
        assert_eq!(name(b"/srv/a bc", b"/mnt"), None);
        assert_eq!(name(b"/tmp/hidden", b""), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_table_gives_names_that_end_as_the_path_does(text in r"([01] [01] 0:[01] [/\\a07]{0,2} [/\\a07]{0,6}\n){0,5}") {
            let name = Mounts::parse(text.as_bytes()).name(0, b"/a/file", |_| true);
            prop_assert!(name.is_none_or(|name| name.ends_with(b"/file")));
        }
    }
}
