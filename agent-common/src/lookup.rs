//! How the programs find the file that a call names, and what they say about it.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

/// The length of the longest path, with its NUL.
pub const PATH_MAX: usize = 4096;
/// Room for a path, with the content of the links in it.
pub const TEXT_LEN: usize = 2 * PATH_MAX;
/// The kernel's `MAXSYMLINKS`.
pub const MAX_LINKS: u64 = 40;
/// Added to the index of the sections that were made at a call's exit.
pub const AT_EXIT: u16 = 0x100;

/// Where the kernel keeps what a lookup reads. Offsets are named `structure_member`.
#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
pub struct LookupLayout {
    pub dentries: KernelHashTable,
    pub mounts: KernelHashTable,
    /// The agent's root directory: its mount and its dentry.
    pub agent_root: [u64; 2],
    pub uring: Uring,
    pub dentry_hash: u32,
    pub dentry_hash_len: u32,
    pub dentry_inode: u32,
    pub dentry_seq: u32,
    pub dentry_sb: u32,
    /// Zero in a kernel that salts the hash of a name with its parent's address.
    pub dentry_seed: u32,
    pub inode_len: u32,
    pub inode_mode: u32,
    pub inode_link: u32,
    pub inode_size: u32,
    pub sb_dev: u32,
    pub sb_magic: u32,
    pub sb_fs_info: u32,
    pub mount_hash: u32,
    pub mount_ns: u32,
    pub task_nsproxy: u32,
    pub task_pid_links: u32,
    pub nsproxy_mnt_ns: u32,
    pub pid_tasks: u32,
    pub pid_namespace_level: u32,
    pub proc_info_pid_ns: u32,
    pub proc_inode_vfs: u32,
    pub proc_inode_pid: u32,
    pub proc_inode_fd: u32,
    pub proc_inode_pde: u32,
    pub proc_entry_data: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default, FromZeros, IntoBytes, Immutable)]
pub struct Uring {
    /// Whether this instance's event is the submission of a request.
    pub is_traced: u32,
    /// This architecture's `O_NOFOLLOW`.
    pub no_follow: u32,
    /// These three are offsets in the payload, which a real-time kernel starts with a field of its own.
    pub ring: u16,
    pub opcode: u16,
    pub user_data: u32,
    pub ring_flags: u32,
    pub ring_sq_entries: u32,
    pub ring_cached_sq_head: u32,
    pub ring_sq_array: u32,
    pub ring_sq_sqes: u32,
    /// The array of registered files, or zero. Each element is a file, or has one at `node_file`.
    pub ring_files: u32,
    pub ring_file_count: u32,
    pub node_file: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, FromZeros, IntoBytes, Immutable)]
pub struct KernelHashTable {
    /// The address of the first bucket, or zero if the table was not found.
    pub address: u64,
    /// The table has two to this power of buckets.
    pub bits: u64,
}

impl KernelHashTable {
    /// The address of the bucket that the kernel's `d_hash` picks.
    #[inline(always)]
    pub fn bucket_of_dentry(self, hash_len: u64) -> u64 {
        self.address.wrapping_add(8 * ((hash_len & 0xffff_ffff) >> (32 - self.bits)))
    }

    /// The address of the bucket that the kernel's `m_hash` picks for a `vfsmount` and the dentry
    /// that is mounted on.
    #[inline(always)]
    pub fn bucket_of_mount(self, parent: u64, dentry: u64) -> u64 {
        const CACHE_LINE: u64 = 64;
        let sum = parent / CACHE_LINE + dentry / CACHE_LINE;
        self.address.wrapping_add(8 * ((sum + (sum >> self.bits)) & ((1 << self.bits) - 1)))
    }
}

/// Where one of the agent's own files is in those tables.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes)]
pub struct TableSample {
    /// The agent's descriptor of the file. The program fills in the other fields.
    pub descriptor: u64,
    pub mount: u64,
    pub dentry: u64,
    /// The name's hash as the programs compute it, so that no table fits a kernel that hashes
    /// otherwise.
    pub hash: u64,
    /// The addresses of the two buckets, or zero for what is in none.
    pub dentry_bucket: u64,
    pub mount_bucket: u64,
    pub mount_parent: u64,
    pub mountpoint: u64,
}

/// The state of a lookup between its steps. There is one for each buffer.
#[repr(C)]
pub struct PathWalk {
    /// These two are each a mount and a dentry.
    pub place: [u64; 2],
    pub root: [u64; 2],
    /// The offset in `text` of what is left to look up. That ends at `TEXT_LEN - 1`.
    pub next: u64,
    /// The link that has been met, and the offset of the end of its name.
    pub link: u64,
    pub link_end: u64,
    pub links: u64,
    pub route: u64,
    /// The index of the sections to write.
    pub index: u64,
    /// Bits from [`how`].
    pub how: u64,
    /// It is longer than its content so that the verifier can bound a copy.
    pub text: [u8; TEXT_LEN + PATH_MAX + 8],
    pub spare: [u8; PATH_MAX + 8],
}

pub mod how {
    /// The last name is followed if it is a link.
    pub const FOLLOW: u32 = 1;
    /// It is followed if a slash comes after it.
    pub const FOLLOW_WITH_SLASH: u32 = 1 << 1;
    pub const IN_ROOT: u32 = 1 << 2;
    pub const IN_KERNEL_MEMORY: u32 = 1 << 3;
    /// The kernel's own lookup has stopped at a name that is missing or out of reach.
    pub const FAILED: u32 = 1 << 4;
    /// The path is in a `sockaddr_un`, whose length is in the bits from [`LEN_SHIFT`].
    pub const SOCKET: u32 = 1 << 5;
    /// Set once there is a name to look up.
    pub const HAS_NAMES: u32 = 1 << 6;
    pub const LEN_SHIFT: u32 = 16;

    #[inline(always)]
    pub fn socket(len: u32) -> u32 {
        SOCKET | len.min(u8::MAX.into()) << LEN_SHIFT
    }

    /// The bits for a call that acts on what a name leads to, and may be told to stop at a link.
    #[inline(always)]
    pub fn following(follows: bool) -> u32 {
        if follows { FOLLOW } else { FOLLOW_WITH_SLASH }
    }
}

/// The start of a `LOOKUP` section. The part of the path that was not looked up follows it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct LookupAnswer {
    /// A digest of the directories and links that were passed. It changes if any is replaced.
    pub route: u64,
    /// The dentry that was reached.
    pub dentry: u64,
    /// The kernel's `dev_t` for the filesystem that was reached.
    pub device: u32,
    /// One of [`outcome`].
    pub outcome: u16,
    /// Bits from [`note`].
    pub notes: u16,
}

pub mod outcome {
    pub const FOUND: u32 = 0;
    /// The call has succeeded, and this is the file that it gave the task.
    pub const OPENED: u32 = 1;
    /// Not the answer, but a link on the way to it.
    pub const PASSED_LINK: u32 = 2;
    /// The lookup stopped at a link whose content a program cannot reach.
    pub const UNREAD_LINK: u32 = 3;
    /// It stopped at a name that is not in the cache, or at a limit.
    pub const UNFINISHED: u32 = 4;
    /// From here on, no sections follow that say where. This one is a pipe, a closed descriptor
    /// or the like.
    pub const NO_FILE: u32 = 5;
    pub const UNREADABLE: u32 = 6;
}

pub mod note {
    /// The mount is not in the caller's namespace.
    pub const FOREIGN: u16 = 1;
    pub const PASSED_LINKS: u16 = 1 << 1;
    /// The lookup had the agent's own root.
    pub const AGENT_ROOT: u16 = 1 << 2;
    pub const FOLLOWS: u16 = 1 << 3;
    /// The path was empty, or there was only a descriptor.
    pub const EMPTY: u16 = 1 << 4;
}

/// What a successful call leaves behind that shows which file it used.
pub mod proof {
    pub const NONE: u8 = 0;
    pub const DESCRIPTOR: u8 = 1;
    pub const WORKING_DIRECTORY: u8 = 2;
    pub const ROOT: u8 = 3;
}

/// The forms in which a call names a file.
pub mod form {
    pub const NONE: u32 = 0;
    pub const DESCRIPTOR: u32 = 1;
    /// The `struct iocb`s of `io_submit`, with their number before them. Each has a descriptor.
    pub const REQUESTS: u32 = 2;
    /// From here on, a call's exit has more to tell.
    pub const PATH: u32 = 3;
    /// A path whose directory descriptor is the argument before it.
    pub const PATH_AT: u32 = 4;
    /// The same, with a `struct open_how` after it.
    pub const PATH_HOW: u32 = 5;
    /// A socket address, with its length after it.
    pub const SOCKET: u32 = 6;
    /// A file handle. Only the call's result shows the file.
    pub const HANDLE: u32 = 7;
}

/// When a link in the last place is followed, or a descriptor is used.
pub mod rule {
    pub const ALWAYS: u32 = 0;
    /// The call acts on the directory's entry.
    pub const NEVER: u32 = 1;
    pub const UNLESS_FLAG: u32 = 2;
    pub const IF_FLAG: u32 = 3;
}

/// An argument that names a file, packed so that a table of all calls stays small.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, FromZeros, IntoBytes, Immutable)]
pub struct FileArgument(pub u16);

impl FileArgument {
    /// As the position of the flags: the call has none, so no flag is set.
    pub const NO_FLAGS: u32 = 7;

    /// `flag` is the position of an argument, and a mask of one of its low 32 bits.
    pub const fn new(position: u32, form: u32, rule: u32, flag: (u32, u32)) -> Self {
        let bit = flag.1.trailing_zeros() % 32;
        Self((position | form << 3 | rule << 6 | flag.0 << 8 | bit << 11) as u16)
    }

    #[inline(always)]
    pub fn position(self) -> u32 {
        u32::from(self.0) & 7
    }

    #[inline(always)]
    pub fn form(self) -> u32 {
        u32::from(self.0) >> 3 & 7
    }

    #[inline(always)]
    pub fn rule(self) -> u32 {
        u32::from(self.0) >> 6 & 3
    }

    #[inline(always)]
    pub fn flags_position(self) -> u32 {
        u32::from(self.0) >> 8 & 7
    }

    /// Whether its rule holds under these flags.
    #[inline(always)]
    pub fn holds(self, flags: u64) -> bool {
        let is_set = flags >> (self.0 >> 11) & 1 != 0;
        match self.rule() {
            rule::ALWAYS => true,
            rule::NEVER => false,
            rule::UNLESS_FLAG => !is_set,
            _ => is_set,
        }
    }
}
