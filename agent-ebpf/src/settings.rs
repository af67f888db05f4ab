//! This program instance's constants, which the agent fills in before it loads.

use tripline_common::settings::Settings;

// SAFETY: all zeroes are valid `Settings`.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".rodata.settings")]
pub static SETTINGS: Settings = unsafe { core::mem::zeroed() };

/// Reads a setting. The compiler must not assume the zero that it sees in the source.
macro_rules! setting {
    ($($path:tt)+) => {
        $crate::settings::read(&$crate::settings::SETTINGS.$($path)+)
    };
}

#[inline(always)]
pub fn read<T: Copy>(setting: &'static T) -> T {
    // SAFETY: it comes from a reference.
    unsafe { core::ptr::read_volatile(setting) }
}

/// Whether this instance has any of these features.
#[inline(always)]
pub fn has(features: u32) -> bool {
    setting!(features) & features != 0
}

#[inline(always)]
pub fn is_x86() -> bool {
    setting!(kernel.is_x86) != 0
}
