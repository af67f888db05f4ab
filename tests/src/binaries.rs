//! Finds the workspace's programs, built with the same profile as the running one.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use crate::guest;

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the package is inside the workspace")
}

/// Cargo's output directory for the running program, such as `target/debug`.
pub fn directory() -> PathBuf {
    let mut directory = env::current_exe().expect("the running program has a path");
    directory.pop();
    if directory.ends_with("deps") {
        directory.pop();
    }
    directory
}

/// Where `scripts/fetch-debian` unpacks kernels and peers.
pub fn cache() -> PathBuf {
    let home = || env::home_dir().expect("there is a home directory").join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("tripline")
}

/// A program that runs Cargo. `ring`'s build script watches the variables that describe the running
/// package, so a build that inherited them would undo the outer one.
pub fn builder(program: impl AsRef<OsStr>) -> Command {
    let mut builder = Command::new(program);
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|it| name.to_string_lossy().starts_with(it))
        {
            builder.env_remove(name);
        }
    }
    builder
}

/// Builds the binaries and the end-to-end suite with the running program's profile. Naming the
/// suite keeps the dependencies' features as `cargo test --workspace` has them.
pub fn cargo_build() -> Command {
    let mut cargo = builder("cargo");
    cargo.current_dir(workspace()).args(["build", "--workspace", "--bins", "--test", "e2e"]);
    let directory = directory();
    if let Some(profile) = directory.file_name().filter(|name| *name != "debug") {
        cargo.arg("--profile").arg(profile);
    }
    cargo
}

pub fn tripline_path() -> PathBuf {
    assert!(
        rustix::process::geteuid().is_root(),
        "the end-to-end tests need root: sudo -E env PATH=\"$PATH\" scripts/test"
    );
    // `cargo test` does not build another package's binary, and would test a stale one.
    static BUILD: Once = Once::new();
    if env::var_os("CARGO").is_some() {
        BUILD.call_once(|| {
            let status = cargo_build().arg("--quiet").status().expect("cargo runs");
            assert!(status.success(), "tripline does not build");
        });
    }
    directory().join("tripline")
}

pub fn workload_path() -> PathBuf {
    directory().join("workload")
}

/// The current `perf` or `bpftrace` that `scripts/setup` fetched.
pub fn peer_path(name: &str) -> PathBuf {
    if guest::current().is_some() { directory() } else { cache().join("bin") }.join(name)
}

/// A current `perf`, with arguments as for [`tripline`]. It mounts tracefs if it finds none, so it
/// gets a mount namespace of its own.
pub fn perf(arguments: &str) -> Command {
    command("unshare".into(), &format!("-m '{}' {arguments}", peer_path("perf").display()))
}

/// `tripline` with these arguments, split as a shell would split them. The word `workload` stands
/// for that program's path.
pub fn tripline(arguments: &str) -> Command {
    command(tripline_path(), arguments)
}

/// `workload` with these arguments, split as a shell would split them.
pub fn workload(arguments: &str) -> Command {
    command(workload_path(), arguments)
}

fn command(program: PathBuf, arguments: &str) -> Command {
    let mut command = Command::new(program);
    for word in shlex::split(arguments).expect("the quotes are balanced") {
        command.arg(if word == "workload" { workload_path() } else { word.into() });
    }
    command
}
