use clap::Parser;

use super::{EventArgs, ScopeArgs};
use crate::host::process::launch::Child;
use crate::spec::scope::Tasks;

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    events: EventArgs,
    #[arg(long)]
    trigger: Vec<String>,
    #[command(flatten)]
    scope: ScopeArgs,
}

fn parse(line: &str) -> Result<Line, clap::Error> {
    Line::try_parse_from(["tripline"].into_iter().chain(line.split_whitespace()))
}

#[test]
fn expressions_belong_to_the_event_option_before_them() {
    let line =
        parse("--filter g -e a,b --filter f1 --filter=f2 -ec --trigger t -- ls -e x").unwrap();
    let [first, second] = &line.events.selections[..] else { panic!("{:?}", line.events) };
    assert_eq!(line.events.global_filters, ["g"]);
    assert_eq!((first.events.len(), first.filters.join(" ")), (2, "f1 f2".into()));
    assert_eq!((second.filters.len(), second.triggers.join(" ")), (0, "t".into()));
    assert_eq!(line.scope.command, ["ls", "-e", "x"]);
    assert!(parse("--trigger t -e a").is_err());
}

#[test]
fn a_command_is_the_scope_only_when_nothing_else_is() {
    let child = Child::disposable().unwrap();
    let tasks = |line| parse(line).unwrap().scope.scope(Some(&child)).tasks;
    assert_eq!(tasks("-- x"), Tasks::Command(child.pid()));
    assert_eq!(tasks("-C 0 -- x"), Tasks::All);
    assert_eq!(tasks("--no-inherit -p 7,3 -p 7 -- x"), Tasks::Processes(vec![3, 7]));
    assert!(parse("").unwrap().scope.scope(None).is_default);
    assert!(parse("-a -p 1").is_err());
    assert!(parse("--cgroup=").is_err());
}
