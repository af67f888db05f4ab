//! Tripline's kernel programs. One object serves every architecture and kernel: what differs
//! between them arrives in [`settings`].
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
mod aggregate;
mod asm;
mod block;
mod budget;
mod cgroup;
mod context;
mod dcache;
mod dispatch;
mod draft;
mod files;
mod filter;
mod frame_pointers;
mod gap;
mod hooks;
mod interrupt;
mod links;
mod lookup;
mod maps;
mod memory;
mod open_spans;
mod paths;
mod probe;
mod raw_tracepoint;
mod sample;
mod sched;
mod scope;
mod stack;
mod strings;
mod syscall;
mod tail_call;
mod task;
mod tracepoint;
mod uring;
mod watchpoint;
mod writer;

/// What the kernel hands a program.
type Context = *mut core::ffi::c_void;

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier would refuse a program that could get here.
    loop {}
}
