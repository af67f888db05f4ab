//! Which event each system call of a 32-bit task belongs to. Their numbers are other calls'.

use syscalls::Sysno;
#[cfg(target_arch = "aarch64")]
use syscalls::arm::Sysno as Compat;
#[cfg(target_arch = "x86_64")]
use syscalls::x86::Sysno as Compat;
use tripline_common::lookup::form;
use tripline_common::settings::{Settings, compat, feature};

/// Calls that a 64-bit task makes under another name, or lacks on arm64. Their arguments differ.
const OTHER_NAMES: &str = "_llseek=lseek _newselect=select _newselect=pselect6 access=faccessat \
    arm_fadvise64_64=fadvise64 arm_sync_file_range=sync_file_range chmod=fchmodat chown=fchownat \
    creat=openat dup2=dup3 epoll_create=epoll_create1 epoll_wait=epoll_pwait eventfd=eventfd2 \
    fadvise64_64=fadvise64 fork=clone futimesat=utimensat getdents=getdents64 getpgrp=getpgid \
    inotify_init=inotify_init1 lchown=fchownat link=linkat lstat=fstatat mkdir=mkdirat \
    mknod=mknodat mmap2=mmap nice=setpriority oldfstat=fstat oldlstat=lstat oldolduname=uname \
    oldstat=stat olduname=uname open=openat pause=ppoll pipe=pipe2 poll=ppoll readdir=getdents \
    readlink=readlinkat recv=recvfrom rename=renameat2 rmdir=unlinkat send=sendto \
    sgetmask=rt_sigprocmask sigaction=rt_sigaction signal=rt_sigaction signalfd=signalfd4 \
    sigpending=rt_sigpending sigprocmask=rt_sigprocmask sigreturn=rt_sigreturn \
    sigsuspend=rt_sigsuspend ssetmask=rt_sigprocmask stat=fstatat stime=settimeofday \
    symlink=symlinkat ugetrlimit=getrlimit umount=umount2 unlink=unlinkat utimes=utimensat \
    vfork=clone waitpid=wait4";

/// Calls on files that split a number over two registers, need its sign, or pass an array of
/// pointers.
const OTHER_ARGUMENTS: &str = "fadvise64 fallocate fanotify_mark fstatfs64 ftruncate64 io_submit \
    lseek mmap pread64 pwrite64 readahead statfs64 sync_file_range truncate64";

/// x86's `socketcall` and `ipc`, and the calls that their first argument picks, from 1.
const MULTIPLEXED: [(&str, u16, &str); 2] = [
    (
        "socketcall",
        compat::FIRST_OPERATION,
        "socket bind connect listen accept getsockname getpeername socketpair sendto recvfrom \
        sendto recvfrom shutdown setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg",
    ),
    (
        "ipc",
        compat::FIRST_OPERATION + compat::OPERATIONS,
        "semop semget semctl semtimedop - - - - - - msgsnd msgrcv msgget msgctl - - - - - - shmat \
        shmdt shmget shmctl",
    ),
];

/// The 64-bit call, and whether it has the same arguments.
fn counterpart(name: &str) -> Option<(usize, bool)> {
    let native = |name: &str| {
        let name =
            if cfg!(target_arch = "x86_64") && name == "fstatat" { "newfstatat" } else { name };
        name.parse::<Sysno>().ok().map(|call| call.id() as usize)
    };
    let stem =
        ["_time64", "64", "32"].iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
    if let Some(number) = native(name).or_else(|| native(stem)) {
        return Some((number, !OTHER_ARGUMENTS.split(' ').any(|other| other == name)));
    }
    let pairs = OTHER_NAMES.split(' ').filter_map(|pair| pair.split_once('='));
    let mut others = pairs.filter(|&(old, _)| old == name || old == stem);
    others.find_map(|(_, new)| Some((native(new)?, false)))
}

/// Fills in the 32-bit numbers of the calls that an instance traces. A hit is recorded if its files
/// are wanted and its arguments are those of the event, and is otherwise counted as a loss.
pub fn route(settings: &mut Settings) {
    let (looks_up, table) =
        (settings.features & feature::FILE_LOOKUPS != 0, &mut settings.syscalls);
    for call in (0..compat::FIRST_OPERATION).filter_map(|number| Compat::new(number.into())) {
        let slot = call.id() as usize;
        if let Some(&(_, first, names)) = MULTIPLEXED.iter().find(|entry| entry.0 == call.name()) {
            for (operation, name) in (usize::from(first) + 1..).zip(names.split(' ')) {
                if let Some((number, _)) =
                    counterpart(name).filter(|found| table[found.0].traced != 0)
                {
                    table[operation].compat = compat::ROUTED | number as u16;
                    table[slot].compat = compat::MULTIPLEXED | first;
                }
            }
        } else if let Some((number, is_alike)) = counterpart(call.name())
            && table[number].traced != 0
        {
            let is_shown = is_alike && looks_up && table[number].files[0].form() != form::NONE;
            table[slot].compat =
                compat::ROUTED | number as u16 | if is_shown { compat::SHOWN } else { 0 };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_call_that_the_kernel_implements_has_an_event() {
        let unimplemented = "_sysctl bdflush break ftime gtty idle lock mpx pciconfig_iobase \
            pciconfig_read pciconfig_write prof profil stty sysfs ulimit uselib ustat vm86 vm86old \
            vserver";
        let names = Compat::iter().map(|call| call.name().trim_start_matches("r#"));
        let lacking: Vec<_> = names
            .filter(|name| {
                counterpart(name).is_none() && MULTIPLEXED.iter().all(|call| call.0 != *name)
            })
            .filter(|name| !unimplemented.split(' ').any(|known| known == *name))
            .collect();
        assert_eq!(lacking, [""; 0]);
    }
}
