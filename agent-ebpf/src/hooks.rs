//! Programs that keep the table of tasks true, and serve the agent.

use aya_ebpf::bindings::bpf_pidns_info;
use aya_ebpf::helpers::generated::{bpf_get_ns_current_pid_tgid, bpf_snprintf};
use aya_log_ebpf::debug;
use tripline_common::lookup::{AT_EXIT, how};
use tripline_common::record::meta;
use tripline_common::settings::feature;
use tripline_common::shared::task::{IGNORED, LAUNCHING, SERVING, TRACED};
use tripline_common::shared::{Naming, Translation};

use crate::BpfContext;
use crate::asm::context_u64;
use crate::cpu::this_cpu;
use crate::lookup::look_up;
use crate::map_ptr::{MapLookup, get, member};
use crate::maps::{CPUS, NAMING, TRANSLATION};
use crate::memory::peek;
use crate::record::draft::Draft;
use crate::record::paths::AT_FDCWD;
use crate::record::strings;
use crate::record::strings::add_text;
use crate::scope::cgroup::cgroup_holds;
use crate::scope::{Hit, Mark};
use crate::settings::has;
use crate::source::syscall::take_reread_mark;
use crate::task::{TaskPtr, id_at_level};
use crate::writer::{self, HitSource};

#[inline(always)]
fn mark_of(task: u64) -> Option<Mark> {
    Mark::of(peek(task, setting!(kernel.task_pid)))
}

/// On `sched_wakeup_new`, which the parent runs with interrupts off: unlike the fork
/// tracepoints, it cannot be preempted and so skipped.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_new_task(context: BpfContext) -> u32 {
    let (parent, child) = (TaskPtr::current(), context_u64::<0>(context));
    let Some(child_mark) = mark_of(child) else { return 0 };
    let Some(parent_mark) = Mark::of(parent.global_tid()) else { return 0 };
    let tid: u32 = peek(child, setting!(kernel.task_pid));
    let is_thread = tid != peek(child, setting!(kernel.task_tgid));
    let inherited = if is_thread { IGNORED } else { 0 }
        | if setting!(session.inherit) != 0 { TRACED } else { 0 };
    child_mark.set(parent_mark.get() & inherited);
    if child_mark.get() & TRACED != 0 {
        debug!((), "following new task {}", tid);
    }
    0
}

/// On `sched_process_exec(task, old_pid, binprm)`. A thread that execs takes its leader's id.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_exec(context: BpfContext) -> u32 {
    let task = TaskPtr::current();
    let Some(before) = Mark::of(context_u64::<8>(context) as u32) else { return 0 };
    let Some(after) = Mark::of(task.global_tid()) else { return 0 };
    if before.get() & LAUNCHING != 0 {
        after.set(TRACED);
        debug!((), "the command has started as task {}", task.global_tid());
    } else {
        after.set(before.get());
    }
    if has(feature::STRINGS) && take_reread_mark(task) {
        let name = ExecName(peek(context_u64::<16>(context), setting!(kernel.binprm_filename)));
        writer::write(context, Hit::new(task, false), meta::REREAD, 0, &name);
    }
    0
}

/// The first argument of an `execve` that has replaced the memory that held it.
struct ExecName(u64);

impl HitSource for ExecName {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        draft.set_payload_len(0);
        add_text(draft.index, 0, self.0, strings::KERNEL);
        let how = how::FOLLOW | how::IN_KERNEL_MEMORY;
        look_up(draft.index, AT_EXIT.into(), AT_FDCWD as u32, self.0, how);
    }
}

/// On `sched_process_exit` and `sched_process_exec`, after which a thread cannot finish its spans.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_departure(context: BpfContext) -> u32 {
    if let Some(hit) = Hit::of_current_task() {
        writer::write(context, hit, meta::DEPARTURE, 0, &TaskDeparture);
    }
    0
}

struct TaskDeparture;

impl HitSource for TaskDeparture {
    #[inline(always)]
    fn describe(&self, draft: Draft) {
        draft.payload().write(has(feature::AT_EXEC).into());
        draft.set_payload_len(1);
    }
}

/// On `sched_waking`. A terminal passes the agent's output on through a kernel worker, whose events
/// must not wake the agent in turn.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_waking(context: BpfContext) -> u32 {
    let task = context_u64::<0>(context);
    if peek::<u64>(task, setting!(kernel.task_mm)) == 0
        && let Some(waker) = Mark::of(TaskPtr::current().global_tid())
        && let Some(woken) = mark_of(task)
    {
        woken.update(SERVING, waker.get() & IGNORED != 0);
    }
    0
}

/// An event names its subject only by id. This runs before it, on a tracepoint that has the task
/// itself, and notes whether that is in the traced cgroup.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_classify(context: BpfContext) -> u32 {
    let task = crate::source::raw_tracepoint::last_argument(context);
    if let Some(mark) = mark_of(task)
        && mark.get() & IGNORED == 0
    {
        mark.update(TRACED, cgroup_holds(task) != 0);
    }
    0
}

/// On `sched_process_wait`, which shows the `struct pid` of any id that the agent waits for. It
/// is how an agent in a PID namespace learns the ids that tracepoints use.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_translate(context: BpfContext) -> u32 {
    let mut caller = bpf_pidns_info { pid: 0, tgid: 0 };
    let (device, inode) = (setting!(session.namespace_device), setting!(session.namespace_inode));
    // SAFETY: the size is that of `caller`.
    unsafe { bpf_get_ns_current_pid_tgid(device, inode, &mut caller, size_of_val(&caller) as u32) };
    if u64::from(caller.pid) != setting!(session.agent_tid) {
        return 0;
    }
    let own_pid = peek(TaskPtr::current().0, setting!(kernel.task_thread_pid));
    let level: u32 = peek(own_pid, setting!(kernel.pid_level));
    let translation = Translation {
        global_id: id_at_level(context_u64::<0>(context), 0).0.into(),
        level: level.into(),
        namespace: id_at_level(own_pid, level).1,
    };
    if let Some(answer) = TRANSLATION.at(0) {
        answer.write(translation);
    }
    0
}

/// Run by the agent, to have the kernel name one of its addresses. Returns the text's length with
/// its NUL.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_name_address(_: BpfContext) -> u32 {
    #[unsafe(link_section = ".rodata")]
    static FORMAT: [u8; 4] = *b"%pS\0";
    let Some(naming) = NAMING.at(0) else { return 0 };
    let (address, text) = (member!(naming, address), member!(naming, text));
    // SAFETY: the lengths are those of the text and of the one argument.
    let len = unsafe {
        bpf_snprintf(
            text.raw().cast(),
            Naming::TEXT_LEN as u32,
            FORMAT.as_ptr().cast(),
            address.as_ptr(),
            8,
        )
    };
    len.max(0) as u32
}

/// Run on a CPU for the sake of the interrupt, which is a full memory barrier there. Returns the
/// CPU's depth.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn tl_barrier(_: BpfContext) -> u32 {
    CPUS.at(this_cpu()).map_or(u32::MAX, |cpu| get(member!(cpu, depth)) as u32)
}
