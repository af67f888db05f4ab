//! A lookup between its steps: where it is, and what is left of the path.

use aya_ebpf::helpers::generated::{
    bpf_probe_read_kernel, bpf_probe_read_kernel_str, bpf_probe_read_user, bpf_probe_read_user_str,
};
use tripline_common::lookup::{PATH_MAX, TEXT_LEN, Walk};
use tripline_common::settings::feature;

use crate::asm::opaque;
use crate::dcache::NameHash;
use crate::maps::WALKS;
use crate::memory::{member, peek};
use crate::settings::has;
use crate::strings;

pub const TEXT_END: usize = TEXT_LEN - 1;

#[derive(Clone, Copy)]
pub struct Lookup(pub *mut Walk);

/// Reads or sets a word of a [`Lookup`].
macro_rules! word {
    ($lookup:ident . $path:ident $([$index:literal])?) => {
        $crate::memory::get($crate::memory::member!($lookup.0, $path $([$index])?))
    };
    ($lookup:ident . $path:ident $([$index:literal])? = $value:expr) => {
        $crate::memory::set($crate::memory::member!($lookup.0, $path $([$index])?), $value)
    };
}
pub(crate) use word;

impl Lookup {
    #[inline(always)]
    pub fn of(draft: u32) -> Option<Self> {
        has(feature::DIRECTORIES).then(|| WALKS.get_ptr_mut(draft))?.map(Self)
    }

    #[inline(always)]
    pub fn text(self, offset: u64) -> *mut u8 {
        member!(self.0, text).cast::<u8>().wrapping_add(opaque(offset as usize) % TEXT_LEN)
    }

    #[inline(always)]
    pub fn byte(self, offset: u64) -> u8 {
        // SAFETY: it is inside the text.
        unsafe { self.text(offset).read_volatile() }
    }

    #[inline(always)]
    pub fn place(self) -> [u64; 2] {
        [word!(self.place[0]), word!(self.place[1])]
    }

    #[inline(always)]
    pub fn root(self) -> [u64; 2] {
        [word!(self.root[0]), word!(self.root[1])]
    }

    #[inline(always)]
    pub fn move_to(self, place: [u64; 2]) {
        word!(self.place[0] = place[0]);
        word!(self.place[1] = place[1]);
    }

    #[inline(always)]
    pub fn spare(self) -> *mut u8 {
        member!(self.0, spare).cast()
    }

    /// Copies a string to the spare text, and returns its length.
    #[inline(always)]
    pub fn fetch(self, address: u64, in_kernel: bool) -> Option<usize> {
        let (to, room) = (self.spare().cast(), PATH_MAX as u32 + 1);
        // SAFETY: the spare text has that room.
        let copied = unsafe {
            match in_kernel {
                true => bpf_probe_read_kernel_str(to, room, address as _),
                false => bpf_probe_read_user_str(to, room, address as _),
            }
        };
        strings::len_of(copied)
    }

    /// Puts the start of the spare text before an offset, and goes on from there.
    #[inline(always)]
    pub fn prepend(self, len: usize, before: u64) {
        let next = before.wrapping_sub(len as u64);
        word!(self.next = next);
        let len = opaque(len) % PATH_MAX;
        // SAFETY: a path fits after any offset.
        unsafe { bpf_probe_read_kernel(self.text(next).cast(), len as u32, self.spare().cast()) };
    }

    /// A rename or a removal changes a dentry's `d_seq`.
    #[inline(always)]
    pub fn pass(self, dentry: u64) {
        let mut route = NameHash::salted(word!(self.route));
        route.add(dentry);
        word!(self.route = route.finish(peek::<u32>(dentry, setting!(lookup.dentry_seq)).into()));
    }

    #[inline(always)]
    pub fn begin(self, index: u32, how: u32) {
        word!(self.index = index.into());
        word!(self.how = how.into());
        word!(self.next = TEXT_END as u64);
        word!(self.links = 0);
        word!(self.route = 0);
    }

    /// Copies the path of a Unix socket to the spare text. Any other address has an empty one.
    #[inline(always)]
    pub fn fetch_socket(self, address: u64, len: u32) -> Option<usize> {
        const AF_UNIX: u16 = 1;
        const MAX_LEN: usize = 110;
        let (copy, len) = (self.text(0), opaque(len as usize).min(MAX_LEN));
        // SAFETY: the text has room for an address and a NUL.
        unsafe {
            if bpf_probe_read_user(copy.cast(), len as u32, address as _) != 0 {
                return None;
            }
            copy.add(len).write(0);
            if len <= 2 || copy.cast::<u16>().read() != AF_UNIX {
                return Some(0);
            }
            self.fetch(copy.add(2) as u64, true)
        }
    }
}
