//! The thread that an event is about, where that is not the one that was running.

use super::catalog::{EventKind, EventType, Field, Tracepoint};

#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    /// The field that holds the thread's id in the initial PID namespace.
    pub tid: &'a Field,
    pub comm: Option<&'a Field>,
    /// Whether the running task acts on the subject, and so would be taken for the cause.
    pub is_acted_on: bool,
}

impl EventType {
    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// Whether it is the kernel's own doing, and not a task's call or instruction.
    pub fn is_of_kernel(&self) -> bool {
        match &self.kind {
            EventKind::Tracepoint(tracepoint) => !tracepoint.system.ends_with("syscalls"),
            // A user-space function is named with its file.
            EventKind::Probe { function, .. } => !function.contains(':'),
            _ => false,
        }
    }

    pub fn can_be_in_interrupt(&self) -> bool {
        // An interrupt's own events need no mark, and a switch is never in one.
        let needs_no_mark = |tracepoint: &Tracepoint| {
            ["irq", "irq_vectors", "ipi", "nmi"].contains(&tracepoint.system.as_str())
                || tracepoint.name == "sched_switch"
        };
        self.is_of_kernel() && !self.kind.tracepoint().is_some_and(needs_no_mark)
    }

    pub fn subject(&self) -> Option<Subject<'_>> {
        let tracepoint = self.kind.tracepoint()?;
        let (prefix, is_acted_on) = match (tracepoint.system.as_str(), tracepoint.name.as_str()) {
            ("sched", "sched_switch") => ("next_", false),
            ("sched", "sched_waking" | "sched_wakeup" | "sched_wakeup_new")
            | ("sched", "sched_migrate_task")
            | ("signal", "signal_generate") => ("", true),
            ("sched", "sched_pi_setprio" | "sched_process_hang") | ("oom", "mark_victim") => {
                ("", false)
            }
            ("sched", name) if name.starts_with("sched_stat_") => ("", false),
            _ => return None,
        };
        let field = |name| self.field(&format!("{prefix}{name}"));
        Some(Subject { tid: field("pid")?, comm: field("comm"), is_acted_on })
    }
}
