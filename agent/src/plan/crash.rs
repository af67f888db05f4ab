//! The events behind `--trigger-on-crash`.
//!
//! No one tracepoint says that a process was killed. A signal that dumps core is delivered as
//! itself. Any other fatal signal is delivered to every thread as `SIGKILL`, just as when one
//! thread exits normally, and only the status that each exits with tells the two apart. The parent
//! need not be told at all (`do_notify_parent`).

use anyhow::Result;

use crate::spec;
use crate::spec::event::Selection;

struct Sign {
    event: &'static str,
    filter: Option<&'static str>,
    trigger: &'static str,
}

const ALWAYS: &str = "cpu >= 0";
const OOM: &str = "crash:oom";

const SIGNS: [Sign; 3] = [
    // Signals 17 to 23 and 28 are ignored, or stop or continue the process.
    Sign {
        event: r#"signal:signal_deliver/name="crash:signal",call-graph=dwarf/"#,
        filter: Some("sa_handler == 0 && (sig < 17 || sig > 23) && sig != 28"),
        trigger: "sig != 9",
    },
    Sign { event: r#"sched:thread_killed/name="crash:death"/"#, filter: None, trigger: ALWAYS },
    Sign { event: r#"oom:mark_victim/name="crash:oom"/"#, filter: None, trigger: ALWAYS },
];

pub fn selections() -> Result<Vec<Selection>> {
    let selection = |sign: &Sign| {
        let filters = sign.filter.into_iter().map(String::from).collect();
        Ok(Selection {
            for_span: false,
            events: spec::parse(sign.event)?,
            filters,
            triggers: vec![sign.trigger.into()],
        })
    };
    SIGNS.iter().map(selection).collect()
}

/// What a hit of one of these events means. The OOM killer runs in a task other than its victim.
pub fn reason(event: &str, task: &str) -> Option<String> {
    match event {
        OOM => Some("an OOM kill".into()),
        _ => event.starts_with("crash:").then(|| format!("the crash of {task}")),
    }
}
