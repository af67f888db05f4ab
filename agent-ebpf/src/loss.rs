//! Counts the hits that the programs lose. The agent turns these counters into gaps.

use aya_log_ebpf::debug;
use tripline_common::loss::Cause;

use crate::asm::opaque;
use crate::cpu::{announce, counters, now, this_cpu};
use crate::map_ptr::{MapLookup, atomic_add, get, member, set};
use crate::maps::CPUS;

/// Counts one lost hit. `cause` is a [`Cause`], and the caller must have raised the CPU's depth.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn count_loss(number: u32, event: u32, cause: u32, ts: u64) -> u32 {
    let Some(cpu) = CPUS.at(number) else { return 0 };
    let Some(counters) = counters(number, event as u16) else { return 0 };
    if get(member!(counters, first_loss)) == 0 {
        set(member!(counters, first_loss), ts);
        debug!((), "cpu {}: began to lose hits of event {}", number, event);
    }
    set(member!(counters, last_loss), ts);
    let cause = opaque(cause as usize).min(Cause::COUNT - 1);
    atomic_add(member!(counters, lost).cast::<u64>().offset(cause), 1);
    atomic_add(member!(cpu, losses), 1);
    announce(cpu);
    0
}

/// Counts a hit that no record can describe.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn count_unobservable(event: u32) -> u32 {
    let number = this_cpu();
    let Some((cpu, counters)) = CPUS.at(number).zip(counters(number, event as u16)) else {
        return 0;
    };
    atomic_add(member!(cpu, depth), 1);
    if get(member!(cpu, open)) != 0 {
        atomic_add(member!(counters, matched.atomic), 1);
        count_loss(number, event, Cause::Unobservable as u32, now());
    }
    atomic_add(member!(cpu, depth), -1);
    0
}
