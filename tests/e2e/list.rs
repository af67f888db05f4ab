//! `tripline list` and `tripline completions`.

use serde_json::json;
use tripline_tests::{Run, Stream, tripline};

fn listed(arguments: &str) -> Stream {
    Stream::parse(&tripline(&format!("list --format json {arguments}")).run().success().stdout)
}

#[test]
fn every_kind_of_event_is_listed() {
    let all = listed("");
    for (kind, name) in
        [("tracepoint", "sched:sched_switch"), ("software", "cpu-clock"), ("pmu", "breakpoint")]
    {
        assert!(all.of_type(kind).iter().any(|it| it["name"] == name), "no {kind} {name}");
    }
}

#[test]
fn a_glob_a_word_or_a_kind_selects() {
    let names = |pattern| Vec::from_iter(listed(pattern).lines.iter().map(|it| it["name"].clone()));
    assert_eq!(names("'sched:sched_wakeup*'"), ["sched:sched_wakeup", "sched:sched_wakeup_new"]);
    assert_eq!(names("LSEEK")[..2], ["syscalls:sys_enter_lseek", "syscalls:sys_exit_lseek"]);
    let software = listed("software");
    assert_eq!(software.of_type("software").len(), software.lines.len());
    tripline("list sched:sched_swich").run().exits_with(1).says("did you mean sched:sched_switch?");
}

#[test]
fn fields_have_their_types() {
    let expected = json!([
        {"name": "dfd", "type": "s32"},
        {"name": "pathname", "type": "string"},
        {"name": "mode", "type": "u16"},
    ]);
    assert_eq!(listed("sys_enter_mkdirat --fields").lines[0]["fields"], expected);
    let text = tripline("list sys_enter_mkdirat --fields").run().success().stdout;
    assert_eq!(text.lines().nth(1), Some("    s32      dfd"));
}

#[test]
fn bash_on_host_completes_commands_and_options() {
    let script = tripline("completions bash").run().success().stdout;
    let ask = r#"COMP_WORDS=(tripline list --fi); COMP_CWORD=2; _tripline tripline --fi list; echo "${COMPREPLY[@]}""#;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script + ask).unwrap();
    assert_eq!(
        std::process::Command::new("bash").arg(file.path()).run().success().stdout,
        "--fields\n"
    );
}
