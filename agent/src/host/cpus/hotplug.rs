//! CPU hotplug. The perf events of a CPU that has been offline stay dead when it returns.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};

/// Identifies one unbroken period for which a CPU is online. Take it before opening an event there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OnlinePeriod {
    pub cpu: u32,
    inodes: [Option<u64>; 2],
}

impl OnlinePeriod {
    /// The kernel makes these directories anew each time, however short the absence; `cache` even
    /// if it gave up half way. Unlike a read of an event, a look at them interrupts no CPU.
    pub fn of(cpu: u32) -> Self {
        let inode = |name| fs::metadata(format!("/sys/devices/system/cpu/cpu{cpu}/{name}"));
        Self {
            cpu,
            inodes: ["topology", "cache"].map(|name| inode(name).ok().map(|status| status.ino())),
        }
    }
}

/// Listens for the kernel's uevents. There are none on a resume from suspend, and a sandbox may
/// forbid the socket, so callers also compare [`OnlinePeriod`]s now and then.
pub struct HotplugMonitor {
    pub socket: Option<OwnedFd>,
}

impl HotplugMonitor {
    pub fn listen() -> Self {
        const FROM_KERNEL: u32 = 1;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT))
                .and_then(|socket| {
                    bind(&socket, &SocketAddrNetlink::new(0, FROM_KERNEL)).map(|()| socket)
                })
                .inspect_err(|error| {
                    log::debug!("cannot listen for CPUs that come online: {error}")
                });
        Self { socket: socket.ok() }
    }

    /// Whether a CPU may have come online since the last call.
    pub fn take(&self) -> bool {
        const SUBJECT: &[u8] = b"online@/devices/system/cpu/";
        let Some(socket) = &self.socket else { return false };
        let (mut start, mut any) = ([0; SUBJECT.len()], false);
        loop {
            match rustix::io::read(socket, &mut start) {
                Ok(_) => any |= start == SUBJECT,
                // Some announcements were dropped.
                Err(Errno::NOBUFS) => any = true,
                Err(_) => return any,
            }
        }
    }
}
