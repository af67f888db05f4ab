//! A watch that slows its target says so.

use super::*;

#[test]
fn a_hot_watch_is_reported_once_while_it_runs_and_a_calm_one_never() {
    for command in ["trace -e mem:counter:w --filter 'new < 0'", "stat -e mem:counter:w"] {
        let start =
            |steps| tripline(&format!("{command} -- {:?} {steps}", fixture("toil"))).start();
        let mut agent = start("hot");
        agent.wait_for_stderr("mem:counter:w traps ");
        assert_eq!(agent.finish().success().stderr.matches(" times a second").count(), 1);
        assert!(!start("work").finish().success().stderr.contains("traps"));
    }
}
