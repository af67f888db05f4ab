//! The programs in `tests/fixtures`, which `make` builds on the host.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::binaries::{directory, workspace};
use crate::{Run, guest};

/// The path of a program or library that `tests/fixtures/Makefile` builds.
pub fn fixture(name: &str) -> PathBuf {
    let out = directory().join("fixtures");
    let path = out.join(name);
    // A guest is given all of them, ready built.
    if guest::current().is_none() {
        make(&out, [&path]);
    }
    assert!(path.exists(), "{name} is missing from FIXTURES");
    path
}

pub(crate) fn make(out: &Path, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) {
    fs::create_dir_all(out).expect("the target directory is writable");
    let lock = File::open(out).expect("the directory was just made");
    lock.lock().expect("the directory can be locked");
    let mut make = Command::new("make");
    make.current_dir(workspace().join("tests/fixtures")).env("OUT", out).args(arguments);
    make.run().success();
}
