//! Builds the programs that a guest runs, cross-compiling for arm64.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use super::Arch;
use crate::Stream;
use crate::binaries::{cargo_build, directory};
use crate::fixture::make;

const ARM64: &str = "aarch64-unknown-linux-gnu";

pub struct Programs {
    pub(super) tripline: PathBuf,
    pub(super) workload: PathBuf,
    pub(super) e2e: PathBuf,
    pub(super) fixtures: PathBuf,
}

impl Programs {
    pub fn build(arch: Arch) -> Result<Self> {
        let mut cargo = cargo_build();
        if arch == Arch::Arm64 {
            // The standard library is compiled from rust-src, so no second toolchain is needed.
            cargo.args(["--target", ARM64, "-Zbuild-std=std,panic_abort,test"]);
            // Build scripts watch this variable: in a shared directory, each build would undo the other.
            cargo.env("RUSTC_BOOTSTRAP", "1");
            cargo.env("CARGO_TARGET_DIR", directory().with_file_name("arm64"));
        }
        cargo.args(["--quiet", "--message-format=json-render-diagnostics"]);
        let output = cargo.stderr(Stdio::inherit()).output().context("cannot run cargo")?;
        ensure!(output.status.success(), "the build for {arch} failed");
        let messages = Stream::parse(std::str::from_utf8(&output.stdout)?).lines;
        let artifact = |name: &str, pointer: &str| {
            let named = messages.iter().filter(|message| message["target"]["name"] == name);
            let path = named.filter_map(|message| message.pointer(pointer)?.as_str()).next();
            path.map(PathBuf::from).with_context(|| format!("cargo did not build {name}"))
        };

        let tripline = artifact("tripline", "/executable")?;
        let fixtures = tripline.with_file_name("fixtures");
        let mut variables = Vec::new();
        if arch == Arch::Arm64 {
            let libraries = tripline.with_file_name("deps");
            variables.push("CROSS=aarch64-linux-gnu-".to_owned());
            variables.push(format!(
                "RUSTC=RUSTC_BOOTSTRAP=1 rustc --target {ARM64} -C linker=$(CC) -L '{}'",
                libraries.display()
            ));
        } else {
            ensure!(tripline.parent() == Some(&directory()), "cargo built another profile");
        }
        make(&fixtures, variables);
        Ok(Self {
            tripline,
            workload: artifact("workload", "/executable")?,
            e2e: artifact("e2e", "/executable")?,
            fixtures,
        })
    }
}
