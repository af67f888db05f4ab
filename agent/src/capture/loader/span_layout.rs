//! The kernel's offsets for the synthetic events, and for telling interrupts from tasks.

use tripline_common::span::SpanLayout;

use crate::host::kernel::btf::{Error, KernelTypes};
use crate::host::kernel::kallsyms::per_cpu_offset;

/// `HARDIRQ_MASK | NMI_MASK`, which moved when `local_interrupt_disable` got bits of its own.
const HARDIRQ_MASK: u32 = 0x00ff_0000;
const MOVED_HARDIRQ_MASK: u32 = 0x7f00_0000;

pub fn add_preempt_count(layout: &mut SpanLayout, types: &KernelTypes) -> Result<(), Error> {
    let task = types.structure("task_struct");
    let [queue, count, hot, disable_state] = types.per_cpu_offsets([
        "runqueues",
        "__preempt_count",
        "pcpu_hot",
        "local_interrupt_disable_state",
    ]);
    if let Ok(offset) = task.offset("thread_info.preempt_count") {
        layout.preempt_count = offset as i32;
    } else {
        // From Linux 6.2 to 6.14, x86 keeps it in a structure.
        let in_hot = || Some(hot? + types.structure("pcpu_hot").offset("preempt_count").ok()?);
        let missing = || Error::Missing("the per-CPU preempt count".into());
        // Older kernels' BTF has no per-CPU variables.
        let listed = || per_cpu_offset("__preempt_count").zip(per_cpu_offset("runqueues"));
        let (count, queue) =
            count.or_else(in_hot).zip(queue).or_else(listed).ok_or_else(missing)?;
        layout.preempt_count = count.wrapping_sub(queue) as i32;
        layout.task_cfs_rq = task.offset("se.cfs_rq")?;
        layout.cfs_rq_rq = types.structure("cfs_rq").offset("rq")?;
    }
    layout.hardirq_mask = if disable_state.is_some() { MOVED_HARDIRQ_MASK } else { HARDIRQ_MASK };
    Ok(())
}

pub fn add_scheduler(layout: &mut SpanLayout, types: &KernelTypes) -> Result<(), Error> {
    let task = types.structure("task_struct");
    // These were renamed in Linux 5.14, and moved in 5.16.
    layout.task_state = task.offset("__state").or_else(|_| task.offset("state"))?;
    layout.task_cpu = task.offset("thread_info.cpu").or_else(|_| task.offset("cpu"))?;
    layout.task_exit_code = task.offset("exit_code")?;
    layout.task_prio = task.offset("prio")?;
    layout.task_on_cpu = task.offset("on_cpu")?;
    Ok(())
}

pub fn add_block(layout: &mut SpanLayout, types: &KernelTypes) -> Result<(), Error> {
    let [request, hctx] = ["request", "blk_mq_hw_ctx"].map(|name| types.structure(name));
    // From Linux 5.17, only a request's queue knows its disk.
    let (request_disk, queue_disk) = match request.offset("rq_disk") {
        Ok(offset) => (offset, 0),
        Err(_) => (request.offset("q")?, types.structure("request_queue").offset("disk")?),
    };
    *layout = SpanLayout {
        request_cmd_flags: request.offset("cmd_flags")?,
        request_data_len: request.offset("__data_len")?,
        request_sector: request.offset("__sector")?,
        request_bio: request.offset("bio")?,
        request_biotail: request.offset("biotail")?,
        request_tag: request.offset("tag")?,
        request_internal_tag: request.offset("internal_tag")?,
        request_mq_hctx: request.offset("mq_hctx")?,
        request_disk,
        queue_disk,
        disk_name: types.structure("gendisk").offset("disk_name")?,
        hctx_tags: hctx.offset("tags")?,
        hctx_sched_tags: hctx.offset("sched_tags")?,
        tags_static_rqs: types.structure("blk_mq_tags").offset("static_rqs")?,
        ..*layout
    };
    Ok(())
}
