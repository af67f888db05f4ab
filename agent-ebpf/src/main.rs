//! Tripline's kernel programs. One object serves every architecture and kernel: what differs
//! between them arrives in [`settings`].
//!
//! A hit begins in one of the programs in [`source`]. If [`scope`] wants it, [`writer`] builds its
//! [`record`], passes it through [`aggregation`] and the [`rate_limit`], and sends it or counts
//! its [`loss`].
//!
//! Entry points are written by hand because aya's macros return 0, and a tracepoint program that
//! returns 0 hides the hit from every other perf user on the host.
//!
//! A function marked `no_mangle` that is not an entry point is *global*: the verifier checks it
//! once, by itself, rather than at each call. Linux 5.10 allows it only scalar arguments.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

#[macro_use]
mod settings;
mod aggregation;
mod asm;
mod cpu;
mod hooks;
mod lookup;
mod loss;
mod map_ptr;
mod maps;
mod memory;
mod rate_limit;
mod record;
mod scope;
mod source;
mod task;
mod writer;

/// What the kernel hands a program.
type BpfContext = *mut core::ffi::c_void;

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier would refuse a program that could get here.
    loop {}
}
