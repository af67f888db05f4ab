//! Access to the values of maps, which other CPUs, nested programs and the agent change meanwhile.

use core::arch::asm;
use core::ffi::c_void;

use aya_ebpf::maps::{Array, HashMap, LruHashMap};
use tripline_common::FromBytes;

/// An address inside a map's value.
///
/// It can come only from a lookup in a map and never yields a reference, so it cannot alias memory
/// that Rust believes it owns. Its offsets are checked when the program loads: the verifier refuses
/// a program that could reach outside the value (`check_map_access`).
pub struct MapPtr<T>(*mut T);

impl<T> Clone for MapPtr<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for MapPtr<T> {}

impl<T> MapPtr<T> {
    /// # Safety
    /// The address must be derived from a lookup in a map whose values are never borrowed.
    #[inline(always)]
    pub unsafe fn new(address: *mut T) -> Self {
        Self(address)
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut T {
        self.0
    }

    /// The address, as a helper takes it.
    #[inline(always)]
    pub fn raw(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    pub fn cast<U>(self) -> MapPtr<U> {
        MapPtr(self.0.cast())
    }

    #[inline(always)]
    pub fn offset(self, elements: usize) -> Self {
        Self(self.0.wrapping_add(elements))
    }

    #[inline(always)]
    pub fn byte_offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_byte_add(bytes))
    }

    /// A plain load, for a buffer that this writer has claimed. [`get`] is for shared words.
    #[inline(always)]
    pub fn read(self) -> T
    where
        T: FromBytes,
    {
        // SAFETY: it is inside a map's value, and both architectures allow any alignment.
        unsafe { self.0.read() }
    }

    /// A plain store, for a buffer that this writer has claimed. [`set`] is for shared words.
    #[inline(always)]
    pub fn write(self, value: T) {
        // SAFETY: as for `read`.
        unsafe { self.0.write(value) }
    }
}

/// A load that the compiler may neither drop nor repeat.
#[inline(always)]
pub fn get<T: FromBytes>(word: MapPtr<T>) -> T {
    // SAFETY: as for `MapPtr::read`.
    unsafe { word.0.read_volatile() }
}

/// A store that the compiler may neither drop nor move across another.
#[inline(always)]
pub fn set<T>(word: MapPtr<T>, value: T) {
    // SAFETY: as for `MapPtr::read`.
    unsafe { word.0.write_volatile(value) }
}

/// The atomic add that Linux 5.10 has: it returns nothing. The compiler moves no access across it.
#[inline(always)]
pub fn atomic_add(word: MapPtr<u64>, amount: i64) {
    // SAFETY: it is inside a map's value.
    unsafe {
        asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) word.0, in(reg) amount, options(nostack))
    }
}

/// The [`MapPtr`] to a member of what a [`MapPtr`] points at.
macro_rules! member {
    ($value:expr, $($path:tt)+) => {{
        let value = $crate::map_ptr::MapPtr::as_ptr($value);
        #[allow(unused_unsafe)]
        // SAFETY: this only computes an address inside the value.
        let address = unsafe { $crate::map_ptr::MapPtr::new(&raw mut (*value).$($path)+) };
        address
    }};
}
pub(crate) use member;

/// A map in which a key finds a [`MapPtr`].
pub trait MapLookup<K, V> {
    fn at(&self, key: K) -> Option<MapPtr<V>>;
}

impl<V> MapLookup<u32, V> for Array<V> {
    #[inline(always)]
    fn at(&self, index: u32) -> Option<MapPtr<V>> {
        self.get_ptr_mut(index).map(MapPtr)
    }
}

impl<K, V> MapLookup<K, V> for HashMap<K, V> {
    #[inline(always)]
    fn at(&self, key: K) -> Option<MapPtr<V>> {
        self.get_ptr_mut(key).map(MapPtr)
    }
}

impl<K, V> MapLookup<&K, V> for LruHashMap<K, V> {
    #[inline(always)]
    fn at(&self, key: &K) -> Option<MapPtr<V>> {
        self.get_ptr_mut(key).map(MapPtr)
    }
}
