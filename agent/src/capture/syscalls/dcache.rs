//! Finds the kernel's tables of names and mounts, in which the programs look paths up.

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{Mode, OFlags};
use tripline_common::lookup::{KernelHashTable, LookupLayout, TableSample, Uring};
use zerocopy::FromBytes;

use crate::capture::{Capture, Error};
use crate::host::kernel::btf;
use crate::host::kernel::btf::KernelTypes;
use crate::sys::bpf;

/// The root comes first. Between them, they have several mounts, and several names of under
/// eight bytes.
const SAMPLED: [&str; 9] = [
    "/",
    "/proc/self",
    "/proc/self/fd",
    "/proc/self/stat",
    "/sys/kernel",
    "/sys/kernel/btf",
    "/sys/fs/cgroup",
    "/dev/null",
    "/dev/pts",
];
/// A list may change while it is sampled.
const ATTEMPTS: usize = 3;

impl Capture {
    pub(crate) fn prepare_lookups(&mut self) -> Result<(), Error> {
        self.settings.lookup = layout(self.kernel.types()?)?;
        let program = self.object.instance("tl_sample_tables", &self.settings, None, None)?;
        let memory = self.object.mmap::<TableSample>("SAMPLE", 1)?;
        let sample = |path: &&str| {
            let file =
                rustix::fs::open(*path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
            memory.word(offset_of!(TableSample, descriptor)).store(file.as_raw_fd() as u64, SeqCst);
            bpf::run(program.as_fd(), None).ok()?;
            let mut bytes = Vec::new();
            memory.copy_to(0..size_of::<TableSample>(), &mut bytes);
            TableSample::read_from_bytes(&bytes).ok()
        };
        for _ in 0..ATTEMPTS {
            let samples: Vec<_> = SAMPLED.iter().filter_map(sample).collect();
            let dentry = |table: KernelHashTable, sample: &TableSample| {
                (sample.dentry_bucket, table.bucket_of_dentry(sample.hash))
            };
            let mount = |table: KernelHashTable, sample: &TableSample| {
                (sample.mount_bucket, table.bucket_of_mount(sample.mount_parent, sample.mountpoint))
            };
            if let Some(tables) = fit(&samples, dentry).zip(fit(&samples, mount)) {
                let lookup = &mut self.settings.lookup;
                (lookup.dentries, lookup.mounts) = tables;
                lookup.agent_root = [samples[0].mount, samples[0].dentry];
                return Ok(());
            }
        }
        log::warn!("cannot find this kernel's cache of names, so many paths will be undecided");
        Ok(())
    }
}

/// The only table that puts every sample where it was found. `buckets` gives that place, which is
/// zero for a sample in no list, and the place that a table would give it.
fn fit(
    samples: &[TableSample],
    buckets: impl Fn(KernelHashTable, &TableSample) -> (u64, u64),
) -> Option<KernelHashTable> {
    let table_of = |bits| {
        let at_zero = KernelHashTable { address: 0, bits };
        let places =
            samples.iter().map(|sample| buckets(at_zero, sample)).filter(|place| place.0 != 0);
        let mut addresses = places.map(|(found, offset)| found.wrapping_sub(offset));
        let address = addresses.next()?;
        addresses.all(|other| other == address).then_some(KernelHashTable { address, bits })
    };
    // Mounts that were all made at boot lie close together, and then fit larger tables too. Those
    // have odd addresses: `alloc_large_system_hash` gives that table whole pages, and aligns it to
    // its size unless it spreads it over NUMA nodes.
    let mut tables = Vec::from_iter((1..32).filter_map(table_of));
    let alignments: [fn(&KernelHashTable) -> u64; 2] = [|_| 4096, |table| 8 << table.bits];
    for alignment in alignments {
        if tables.len() > 1 {
            tables.retain(|table| table.address % alignment(table) == 0);
        }
    }
    tables.pop().filter(|_| tables.is_empty())
}

fn layout(types: &KernelTypes) -> Result<LookupLayout, btf::Error> {
    let offset = |structure, path| types.structure(structure).offset(path);
    let [dentry, inode, sb, mount, task, proc_inode] =
        ["dentry", "inode", "super_block", "mount", "task_struct", "proc_inode"]
            .map(|name| types.structure(name));
    Ok(LookupLayout {
        dentries: KernelHashTable::default(),
        mounts: KernelHashTable::default(),
        agent_root: [0; 2],
        uring: Uring::default(),
        dentry_hash: dentry.offset("d_hash")?,
        dentry_hash_len: dentry.offset("d_name.hash_len")?,
        dentry_inode: dentry.offset("d_inode")?,
        dentry_seq: dentry.offset("d_seq")?,
        dentry_sb: dentry.offset("d_sb")?,
        dentry_seed: dentry.offset("d_seed").unwrap_or(0),
        inode_len: inode.size(),
        inode_mode: inode.offset("i_mode")?,
        inode_link: inode.offset("i_link")?,
        inode_size: inode.offset("i_size")?,
        sb_dev: sb.offset("s_dev")?,
        sb_magic: sb.offset("s_magic")?,
        sb_fs_info: sb.offset("s_fs_info")?,
        mount_hash: mount.offset("mnt_hash")?,
        mount_ns: mount.offset("mnt_ns")?,
        task_nsproxy: task.offset("nsproxy")?,
        task_pid_links: task.offset("pid_links")?,
        nsproxy_mnt_ns: offset("nsproxy", "mnt_ns")?,
        pid_tasks: offset("pid", "tasks")?,
        pid_namespace_level: offset("pid_namespace", "level")?,
        proc_info_pid_ns: offset("proc_fs_info", "pid_ns")?,
        proc_inode_vfs: proc_inode.offset("vfs_inode")?,
        proc_inode_pid: proc_inode.offset("pid")?,
        proc_inode_fd: proc_inode.offset("fd")?,
        proc_inode_pde: proc_inode.offset("pde")?,
        proc_entry_data: offset("proc_dir_entry", "data")?,
    })
}

#[test]
fn mounts_that_lie_close_together_give_their_own_table() {
    let real = KernelHashTable { address: 0xffff_8963_0028_0000, bits: 16 };
    let samples = [(0x81_56e0, 0x40_6480), (0x97_dc20, 0x5f_26c0), (0x97_c020, 0x40_c0c0)];
    let samples = samples.map(|(parent, dentry): (u64, u64)| {
        let [mount_parent, mountpoint] = [parent, dentry].map(|low| 0xffff_8963_0000_0000 | low);
        TableSample { mount_parent, mountpoint, ..TableSample::default() }
    });
    let bucket = |table: KernelHashTable, at: &TableSample| {
        table.bucket_of_mount(at.mount_parent, at.mountpoint)
    };
    let found = fit(&samples, |table, at| (bucket(real, at), bucket(table, at)));
    assert_eq!(found.map(|table| (table.address, table.bits)), Some((real.address, 16)));
}
