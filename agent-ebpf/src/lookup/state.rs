//! A lookup between its steps: where it is, and what is left of the path.

use aya_ebpf::helpers::generated::{
    bpf_probe_read_kernel, bpf_probe_read_kernel_str, bpf_probe_read_user, bpf_probe_read_user_str,
};
use tripline_common::lookup::{PATH_MAX, PathWalk, TEXT_LEN};
use tripline_common::settings::feature;

use super::dcache::NameHash;
use crate::asm::opaque;
use crate::map_ptr::{MapLookup, MapPtr, get, member};
use crate::maps::WALKS;
use crate::memory::peek;
use crate::record::strings;
use crate::settings::has;

pub const TEXT_END: usize = TEXT_LEN - 1;

#[derive(Clone, Copy)]
pub struct PathLookup(pub MapPtr<PathWalk>);

/// Reads or sets a word of a [`PathLookup`].
macro_rules! word {
    ($lookup:ident . $path:ident $([$index:literal])?) => {
        $crate::map_ptr::get($crate::map_ptr::member!($lookup.0, $path $([$index])?))
    };
    ($lookup:ident . $path:ident $([$index:literal])? = $value:expr) => {
        $crate::map_ptr::set($crate::map_ptr::member!($lookup.0, $path $([$index])?), $value)
    };
}
pub(crate) use word;

impl PathLookup {
    #[inline(always)]
    pub fn of(draft: u32) -> Option<Self> {
        has(feature::FILE_LOOKUPS).then(|| WALKS.at(draft))?.map(Self)
    }

    #[inline(always)]
    pub fn text(self, offset: u64) -> MapPtr<u8> {
        member!(self.0, text).cast::<u8>().offset(opaque(offset as usize) % TEXT_LEN)
    }

    #[inline(always)]
    pub fn byte(self, offset: u64) -> u8 {
        get(self.text(offset))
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
    pub fn spare(self) -> MapPtr<u8> {
        member!(self.0, spare).cast()
    }

    /// Copies a string to the spare text, and returns its length.
    #[inline(always)]
    pub fn fetch(self, address: u64, in_kernel: bool) -> Option<usize> {
        let (to, room) = (self.spare().raw(), PATH_MAX as u32 + 1);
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
        unsafe { bpf_probe_read_kernel(self.text(next).raw(), len as u32, self.spare().raw()) };
    }

    /// Adds a dentry to the route's digest. A rename or a removal changes its `d_seq`.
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
        // SAFETY: the text has room for an address.
        if unsafe { bpf_probe_read_user(copy.raw(), len as u32, address as _) } != 0 {
            return None;
        }
        copy.offset(len).write(0);
        if len <= 2 || copy.cast::<u16>().read() != AF_UNIX {
            return Some(0);
        }
        self.fetch(copy.offset(2).raw() as u64, true)
    }
}
