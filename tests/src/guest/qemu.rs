//! Boots a guest and follows its console.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::{Arch, Guest, KERNEL_VARIABLE, Kernel, Outcome, debugger};

const TIMEOUT: &str = "15m";

pub fn boot(guest: &Guest, initramfs: &Path, mut on_line: impl FnMut(&str)) -> Result<Outcome> {
    let sockets = tempfile::tempdir()?;
    let stub = sockets.path().join("gdb");
    let mut qemu = command(guest, initramfs, &stub).spawn().context("cannot start QEMU")?;
    let mut outcome = Outcome { status: None, console: String::new() };
    for line in BufReader::new(qemu.stdout.take().context("no console")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let line = line.trim_end_matches('\r');
        if let Some(status) = line.strip_prefix("guest exit status ") {
            outcome.status = status.parse().ok();
            kill_process(Pid::from_child(&qemu), Signal::TERM)?;
        } else if let Some(request) = line.strip_prefix(debugger::REQUEST) {
            if let Err(error) = debugger::serve(request, &stub, guest.cpus) {
                kill_process(Pid::from_child(&qemu), Signal::TERM)?;
                return Err(error.context("the debugger failed"));
            }
            qemu.stdin.as_mut().context("no console")?.write_all(b"\n")?;
        } else {
            on_line(line);
            outcome.console.extend([line, "\n"]);
        }
    }
    let ended = qemu.wait_with_output()?;
    ensure!(
        outcome.status.is_some() || ended.status.success(),
        "{}QEMU failed, or ran for {TIMEOUT}: {}",
        outcome.console,
        String::from_utf8_lossy(&ended.stderr)
    );
    Ok(outcome)
}

fn command(guest: &Guest, initramfs: &Path, stub: &Path) -> Command {
    let kernel = guest.kernel;
    // Emulated CPUs take turns on one thread. On several, QEMU keeps stale translations of code
    // that the kernel patches, and attaching a tracepoint now and then ends in "Oops: int3".
    let (machine, console) = match kernel.arch() {
        Arch::Amd64 if has_kvm() => ("qemu-system-x86_64 -accel kvm -cpu host", "ttyS0"),
        Arch::Amd64 => ("qemu-system-x86_64 -accel tcg,thread=single", "ttyS0"),
        Arch::Arm64 => {
            ("qemu-system-aarch64 -accel tcg,thread=single -M virt -cpu cortex-a72", "ttyAMA0")
        }
    };
    let special = match kernel {
        Kernel::V7_3 => "preempt=full",
        // QEMU then translates each program only once. On x86 it would also report false hits,
        // at addresses that an earlier process had watched.
        Kernel::Arm64 => "norandmaps",
        _ => "",
    };
    // A kernel that finds a fault in itself ends the guest at once, and so fails the test.
    let arguments = format!(
        "console={console} loglevel=3 panic=-1 oops=panic mitigations=off cryptomgr.notests \
         no_timer_check {KERNEL_VARIABLE}={kernel} {special} {}",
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
        .args(["-gdb", &format!("unix:{},server=on,wait=off", stub.display())])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    if guest.disk {
        qemu.args(["-blockdev", "null-co,node-name=disk,read-zeroes=on,latency-ns=200000"]);
        qemu.args(["-device", "nvme,drive=disk,serial=0,write-cache=on"]);
    }
    qemu
}

/// A /dev/kvm without the processor's support is a paravirtual one, which needs its own kernels.
fn has_kvm() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processor.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
