//! Searches of the kernel's hash tables of names and mounts. They take no lock, so one that races
//! with a change may miss.

use tripline_common::lookup::TableSample;
use tripline_common::settings::feature;

use crate::BpfContext;
use crate::map_ptr::{MapLookup, get, member};
use crate::maps::SAMPLE;
use crate::memory::peek;
use crate::record::paths;
use crate::settings::has;
use crate::task::TaskPtr;

const MAX_CHAIN: u32 = 64;
/// The offset of `pprev` in a node of a hash list.
const NODE_PREVIOUS: u32 = 8;
/// The low bit of a bucket of dentries is its lock.
const UNLOCKED: u64 = !1;

/// The state of the kernel's `full_name_hash`, which takes a name a word at a time.
pub struct NameHash(u64, u64);

impl NameHash {
    #[inline(always)]
    pub fn salted(salt: u64) -> Self {
        Self(0, salt)
    }

    #[inline(always)]
    pub fn under(parent: u64) -> Self {
        match setting!(lookup.dentry_seed) {
            0 => Self::salted(parent),
            seed => Self::salted(peek(parent, seed)),
        }
    }

    #[inline(always)]
    pub fn add(&mut self, word: u64) {
        let first = self.0 ^ word;
        let second = self.1 ^ first;
        *self = Self(first.rotate_left(12).wrapping_add(second), second.rotate_left(45));
        self.1 = self.1.wrapping_mul(9);
    }

    /// Returns the hash. `tail` has the name's last zero to seven bytes.
    #[inline(always)]
    pub fn finish(self, tail: u64) -> u64 {
        const GOLDEN_RATIO: u64 = 0x61c8_8646_80b5_83eb;
        (self.1 ^ (self.0 ^ tail).wrapping_mul(GOLDEN_RATIO)).wrapping_mul(GOLDEN_RATIO) >> 32
    }
}

/// Up to seven bytes of a dentry's name.
#[inline(always)]
pub fn short_name(dentry: u64) -> u64 {
    let len = peek::<u64>(dentry, setting!(lookup.dentry_hash_len)) >> 32;
    peek::<u64>(peek(dentry, setting!(kernel.dentry_name)), 0) & !(u64::MAX << (8 * len.min(7)))
}

/// The first structure in a bucket that has these two words at these offsets, or zero.
#[inline(always)]
fn search(bucket: u64, node_offset: u32, key: [(u32, u64); 2]) -> u64 {
    let mut node = bucket;
    for _ in 0..MAX_CHAIN {
        node = peek::<u64>(node, 0) & UNLOCKED;
        if node == 0 {
            break;
        }
        let found = node.wrapping_sub(node_offset.into());
        if peek::<u64>(found, key[0].0) == key[0].1 && peek::<u64>(found, key[1].0) == key[1].1 {
            return found;
        }
    }
    0
}

/// As the kernel's `__d_lookup`, but it takes a name's hash and length for the name.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_child(parent: u64, hash_len: u64) -> u64 {
    if !has(feature::FILE_LOOKUPS) {
        return 0;
    }
    let key =
        [(setting!(lookup.dentry_hash_len), hash_len), (setting!(kernel.dentry_parent), parent)];
    search(setting!(lookup.dentries).bucket_of_dentry(hash_len), setting!(lookup.dentry_hash), key)
}

/// The mount on a dentry, as the kernel's `__lookup_mnt` finds it.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_mount(parent: u64, dentry: u64) -> u64 {
    if !has(feature::FILE_LOOKUPS) {
        return 0;
    }
    let key =
        [(setting!(kernel.mount_mountpoint), dentry), (setting!(kernel.mount_parent), parent)];
    let bucket = setting!(lookup.mounts).bucket_of_mount(vfsmount(parent), dentry);
    search(bucket, setting!(lookup.mount_hash), key)
}

#[inline(always)]
fn vfsmount(mount: u64) -> u64 {
    mount.wrapping_add(setting!(kernel.mount_mnt).into())
}

/// Goes back along a hash list to its bucket, which is the first thing that nothing points back to.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn bucket_of(mut node: u64) -> u64 {
    for _ in 0..MAX_CHAIN {
        node = peek(node, NODE_PREVIOUS);
        if peek::<u64>(peek(node, NODE_PREVIOUS), 0) & UNLOCKED != node {
            return node;
        }
    }
    0
}

/// Run by the agent on files of its own, from which it works out where the tables are. Many
/// kernels list no symbols for data.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_sample_tables(_: BpfContext) -> u32 {
    let Some(sample) = SAMPLE.at(0) else { return 0 };
    let descriptor = get(member!(sample, descriptor));
    let [mount, dentry] =
        paths::place(paths::of_descriptor(TaskPtr::current().0, descriptor as i32));
    let found = TableSample {
        descriptor,
        mount,
        dentry,
        hash: NameHash::under(peek(dentry, setting!(kernel.dentry_parent)))
            .finish(short_name(dentry)),
        dentry_bucket: bucket_of(dentry.wrapping_add(setting!(lookup.dentry_hash).into())),
        mount_bucket: bucket_of(mount.wrapping_add(setting!(lookup.mount_hash).into())),
        mount_parent: vfsmount(peek(mount, setting!(kernel.mount_parent))),
        mountpoint: peek(mount, setting!(kernel.mount_mountpoint)),
    };
    sample.write(found);
    0
}
