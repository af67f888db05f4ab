//! The start and end of `block:request`, as hits of the task that asked for the request. A kernel
//! worker may issue it and an interrupt completes it, so that task is remembered from its bio.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel_str;
use tripline_common::record::{Header, flag};
use tripline_common::settings::scope;
use tripline_common::span::{Completion, DISK_NAME_LEN, Issue, Requester};

use super::raw_tracepoint::last_argument;
use crate::asm::context_u64;
use crate::map_ptr::MapPtr;
use crate::maps::REQUESTERS;
use crate::memory::peek;
use crate::record::draft::Draft;
use crate::scope::{Hit, Mark};
use crate::task::{TaskPtr, name_of, set_identity};
use crate::writer::HitSource;
use crate::{BpfContext, writer};

/// These are from `enum req_op`. From `REQ_OP_DRV_IN` on, a request is a driver's own command.
const OP_MASK: u32 = 0xff;
const OP_FLUSH: u32 = 2;
const FIRST_PASSTHROUGH: u32 = 32;

/// Stands for a task outside the scope.
const OUT_OF_SCOPE: u64 = u64::MAX;

/// Notes under an address who the running task is.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn note_requester(address: u64) -> u32 {
    let mut requester =
        Requester { task: OUT_OF_SCOPE, global_tid: 0, tid: 0, pid: 0, uid: 0, comm: [0; 2] };
    if let Some(Hit { task, .. }) = Hit::of_current_task() {
        let (pid, tid) = task.ids();
        requester = Requester {
            task: task.0,
            global_tid: task.global_tid(),
            tid,
            pid,
            uid: task.uid(),
            comm: name_of(task.0),
        };
    } else if setting!(session.scope) != scope::ALL {
        return REQUESTERS.remove(address).is_ok().into();
    }
    REQUESTERS.insert(address, requester, 0).is_ok().into()
}

/// On `block_getrq` and `block_bio_frontmerge`, which run in the submitter's context for the bio
/// that becomes a request's first.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_block_bio(context: BpfContext) -> u32 {
    note_requester(last_argument(context));
    0
}

/// A flush has no bio. `blk_kick_flush` lends it the tag of the first request that waits for it,
/// whose only bio stays in `biotail`.
#[inline(always)]
fn bio_behind_flush(flush: u64) -> u64 {
    let hctx = peek(flush, setting!(span.request_mq_hctx));
    let (tags, tag) = match peek::<u32>(flush, setting!(span.request_internal_tag)) {
        u32::MAX => (setting!(span.hctx_tags), peek(flush, setting!(span.request_tag))),
        tag => (setting!(span.hctx_sched_tags), tag),
    };
    let requests = peek(peek(hctx, tags), setting!(span.tags_static_rqs));
    peek(peek(requests, tag.wrapping_mul(8)), setting!(span.request_biotail))
}

/// Passes the requester on from a request's bio to the request, whose bios are gone by its end.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn assign_request(request: u64) -> u32 {
    let bio: u64 = match operation(request) {
        FIRST_PASSTHROUGH.. => return note_requester(request),
        OP_FLUSH => bio_behind_flush(request),
        _ => peek(request, setting!(span.request_bio)),
    };
    match REQUESTERS.get_ptr(bio) {
        // SAFETY: it points at the map's value.
        Some(requester) => REQUESTERS.insert(request, unsafe { *requester }, 0).is_ok().into(),
        // Its bio is older than the capture.
        None if setting!(session.scope) == scope::ALL => note_requester(request),
        None => REQUESTERS.remove(request).is_ok().into(),
    }
}

#[inline(always)]
fn operation(request: u64) -> u32 {
    peek::<u32>(request, setting!(span.request_cmd_flags)) & OP_MASK
}

/// On `block_rq_issue`. It notes the requester even if only completions are traced.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_block_issue(context: BpfContext) -> u32 {
    let request = last_argument(context);
    assign_request(request);
    if setting!(event.traced) != 0 {
        write(context, request, None);
    }
    0
}

/// On `block_rq_complete(request, error, bytes)`, which a driver may call for each part.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_block_complete(context: BpfContext) -> u32 {
    let request = context_u64::<0>(context);
    if context_u64::<16>(context) as u32 >= peek(request, setting!(span.request_data_len)) {
        write(context, request, Some(context_u64::<8>(context) as u8));
        // A request in a flush sequence is traced as complete a second time.
        let _ = REQUESTERS.remove(request);
    }
    0
}

#[inline(always)]
fn write(context: BpfContext, request: u64, error: Option<u8>) {
    // SAFETY: it points at the map's value.
    let requester = REQUESTERS.get_ptr(request).map(|value| unsafe { &*value });
    let Some(requester) = requester.filter(|requester| requester.task != OUT_OF_SCOPE) else {
        return;
    };
    let task = TaskPtr::current();
    let is_running = error.is_none() && task.global_tid() == requester.global_tid;
    let flags = if is_running { 0 } else { flag::NOT_RUNNING };
    let hit =
        Hit { task, echo: Mark::of(requester.global_tid).is_some_and(Mark::is_serving), flags };
    let (event, filter) = (setting!(event.number), setting!(event.filter));
    writer::write(context, hit, event, filter, &BlockRequest { request, requester, error });
}

struct BlockRequest<'a> {
    request: u64,
    requester: &'a Requester,
    /// The request's status, which it has only at its completion.
    error: Option<u8>,
}

impl HitSource for BlockRequest<'_> {
    #[inline(always)]
    fn identify(&self, _: TaskPtr, header: MapPtr<Header>) {
        let &Requester { tid, pid, uid, comm, .. } = self.requester;
        set_identity(header, [pid, tid, uid], comm);
    }

    #[inline(always)]
    fn task(&self, _: TaskPtr) -> u64 {
        let &Requester { task, global_tid, .. } = self.requester;
        if peek::<u32>(task, setting!(kernel.task_pid)) == global_tid { task } else { 0 }
    }

    #[inline(always)]
    fn describe(&self, draft: Draft) {
        let request = self.request;
        if let Some(error) = self.error {
            // SAFETY: this writer has the buffer, and nothing else touches the payload meanwhile.
            let completion = unsafe { &mut *draft.payload().cast::<Completion>().as_ptr() };
            (completion.request, completion.failed) = (request, (error != 0).into());
            return draft.set_payload_len(size_of::<Completion>());
        }
        // SAFETY: as above.
        let issue = unsafe { &mut *draft.payload().cast::<Issue>().as_ptr() };
        (issue.request, issue.op) = (request, operation(request));
        issue.bytes = peek(request, setting!(span.request_data_len));
        issue.sector =
            if issue.bytes == 0 { 0 } else { peek(request, setting!(span.request_sector)) };
        let mut disk: u64 = peek(request, setting!(span.request_disk));
        if setting!(span.queue_disk) != 0 {
            disk = peek(disk, setting!(span.queue_disk));
        }
        let name = disk + u64::from(setting!(span.disk_name));
        // SAFETY: the length is that of the field.
        unsafe {
            bpf_probe_read_kernel_str(
                issue.disk.as_mut_ptr().cast(),
                DISK_NAME_LEN as u32,
                name as _,
            )
        };
        draft.set_payload_len(size_of::<Issue>());
    }
}
