//! What every record says of its task, by the names that filters, spans and summaries give it.

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum TaskField {
    Pid,
    // These further names are those of the kernel's own filters.
    #[strum(serialize = "tid", serialize = "common_pid")]
    Tid,
    Uid,
    #[strum(serialize = "comm", serialize = "COMM")]
    Comm,
    #[strum(serialize = "cpu", serialize = "CPU", serialize = "common_cpu")]
    Cpu,
}

impl TaskField {
    pub const NAMES: &str = "task.pid, task.tid, task.comm, task.uid, cpu";

    /// `task.` may be left off, so callers look for an event's own field first.
    pub fn named(name: &str) -> Option<Self> {
        name.strip_prefix("task.").unwrap_or(name).parse().ok()
    }
}
