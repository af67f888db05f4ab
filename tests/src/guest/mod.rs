//! QEMU guests: other kernels, and a whole machine that a test may change or watch.

mod build;
mod debugger;
mod initramfs;
mod kernel;
mod qemu;

use std::env;
use std::path::{Path, PathBuf};

pub use build::Programs;
pub use debugger::{patch_kernel, stall_cpu};
pub use kernel::{Arch, Kernel};

/// Holds the kernel's name inside a guest.
const KERNEL_VARIABLE: &str = "TRIPLINE_GUEST";

/// Part of the name of each test that boots guests of its own, so that the matrix can leave it out.
pub const TEST_MARK: &str = "guest";

/// The guest kernel that this process runs on, or `None` on the host.
pub fn current() -> Option<Kernel> {
    env::var(KERNEL_VARIABLE).ok().map(|name| name.parse().expect("the guest knows its kernel"))
}

/// Runs `body` in a fresh guest on each of `kernels`. See [`Guest::test`].
pub fn on(kernels: &[Kernel], body: impl FnOnce()) {
    if current().is_some() {
        return body();
    }
    for &kernel in kernels {
        Guest::new(kernel).rerun_this_test();
    }
}

/// A machine with busybox, `tripline`, `workload` and the fixtures, and tracefs mounted.
pub struct Guest {
    kernel: Kernel,
    cpus: u32,
    boot_arguments: String,
    perf: bool,
    disk: bool,
    files: Vec<PathBuf>,
}

/// How a guest's command ended.
pub struct Outcome {
    /// `None` if the guest crashed or hung.
    pub status: Option<u8>,
    pub console: String,
}

impl Guest {
    pub fn new(kernel: Kernel) -> Self {
        Self {
            kernel,
            cpus: 4,
            boot_arguments: String::new(),
            perf: false,
            disk: false,
            files: Vec::new(),
        }
    }

    pub fn cpus(self, cpus: u32) -> Self {
        Self { cpus, ..self }
    }

    /// Adds to the kernel's command line, for example `maxcpus=2`.
    pub fn boot_arguments(self, arguments: &str) -> Self {
        Self { boot_arguments: arguments.to_owned(), ..self }
    }

    /// Puts a current perf on the guest's PATH. x86-64 only.
    pub fn with_perf(self) -> Self {
        Self { perf: true, ..self }
    }

    /// Adds `/dev/nvme0n1`, which forgets what is written to it.
    pub fn with_disk(self) -> Self {
        Self { disk: true, ..self }
    }

    /// Copies a file or directory of the host to the same path in the guest.
    pub fn with_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.files.push(path.into());
        self
    }

    /// On the host, boots the guest and runs the calling test again there, where this call runs
    /// `body`. So call it once in a test, and put all the test's work in `body`.
    pub fn test(&self, body: impl FnOnce()) {
        if current().is_some() { body() } else { self.rerun_this_test() }
    }

    fn rerun_this_test(&self) {
        let thread = std::thread::current();
        let test = thread.name().expect("a test's thread has its name");
        assert!(test.contains(TEST_MARK), "{test} needs `{TEST_MARK}` in its name");
        let programs = Programs::build(self.kernel.arch()).expect("the guest's programs build");
        let script = format!("e2e --exact {test} --nocapture");
        let Outcome { status, console } = self.run(&programs, &script, |_| {}).expect("QEMU runs");
        let passed = status == Some(0) && console.contains("test result: ok. 1 passed");
        assert!(passed, "failed on {}:\n{console}", self.kernel);
    }

    /// Boots Debian 11 under systemd instead, with these files of the host at these paths. The
    /// script must end by printing `guest exit status N`.
    pub fn run_debian(self, script: &str, files: &[(&Path, &str)]) -> anyhow::Result<Outcome> {
        let init = "rdinit=/lib/systemd/systemd systemd.unit=script.service systemd.show_status=0";
        let archive = initramfs::pack_debian(script, files)?;
        qemu::boot(&self.boot_arguments(init), archive.path(), |_| {})
    }

    /// Boots, and runs a shell script as root. `on_line` sees the console as it goes.
    pub fn run(
        &self,
        programs: &Programs,
        script: &str,
        on_line: impl FnMut(&str),
    ) -> anyhow::Result<Outcome> {
        qemu::boot(self, initramfs::pack(self, programs, script)?.path(), on_line)
    }
}
