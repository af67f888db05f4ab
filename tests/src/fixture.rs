//! The programs in `tests/fixtures`, which `make` builds on the host.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use crate::Run;
use crate::binaries::{directory, workspace};

/// The path of a program or library that `tests/fixtures/Makefile` builds.
pub fn fixture(name: &str) -> PathBuf {
    let out = directory().join("fixtures");
    fs::create_dir_all(&out).expect("the target directory is writable");
    let lock = File::open(&out).expect("the directory was just made");
    lock.lock().expect("the directory can be locked");
    let path = out.join(name);
    let mut make = Command::new("make");
    make.current_dir(workspace().join("tests/fixtures"))
        .env("OUT", &out)
        .arg(&path)
        .run()
        .success();
    path
}
