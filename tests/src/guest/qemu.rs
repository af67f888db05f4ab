//! Boots a guest and follows its console.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::{Arch, Guest, KERNEL_VARIABLE, Kernel, Outcome};

const TIMEOUT: &str = "10m";

pub fn boot(guest: &Guest, initramfs: &Path, mut on_line: impl FnMut(&str)) -> Result<Outcome> {
    let mut qemu = command(guest, initramfs).spawn().context("cannot start QEMU")?;
    let mut outcome = Outcome { status: None, console: String::new() };
    for line in BufReader::new(qemu.stdout.take().context("no console")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let line = line.trim_end_matches('\r');
        if let Some(status) = line.strip_prefix("guest exit status ") {
            outcome.status = status.parse().ok();
        } else {
            on_line(line);
            outcome.console.extend([line, "\n"]);
        }
    }
    let ended = qemu.wait()?;
    ensure!(ended.success(), "QEMU failed or ran for {TIMEOUT} ({ended}):\n{}", outcome.console);
    Ok(outcome)
}

fn command(guest: &Guest, initramfs: &Path) -> Command {
    let kernel = guest.kernel;
    let (machine, console) = match kernel.arch() {
        Arch::Amd64 if has_kvm() => ("qemu-system-x86_64 -accel kvm -cpu host", "ttyS0"),
        Arch::Amd64 => ("qemu-system-x86_64 -accel tcg,thread=single", "ttyS0"),
        Arch::Arm64 => ("qemu-system-aarch64 -machine virt -cpu cortex-a72", "ttyAMA0"),
    };
    let preempt = if kernel == Kernel::V7_3 { "preempt=full" } else { "" };
    // A kernel that finds a fault in itself ends the guest at once, and so fails the test.
    let arguments = format!(
        "console={console} loglevel=3 panic=-1 oops=panic mitigations=off cryptomgr.notests \
         no_timer_check {KERNEL_VARIABLE}={kernel} {preempt} {}",
        guest.boot_arguments
    );
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", TIMEOUT])
        .args(machine.split(' '))
        .args(["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio", "-m", "2G"])
        .args(["-smp", &guest.cpus.to_string(), "-append", &arguments])
        .arg("-kernel")
        .arg(kernel.image())
        .arg("-initrd")
        .arg(initramfs)
        .stdin(Stdio::null())
        .stdout(Stdio::piped());
    qemu
}

/// A /dev/kvm without the processor's support is a paravirtual one, which needs its own kernels.
fn has_kvm() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processor.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
