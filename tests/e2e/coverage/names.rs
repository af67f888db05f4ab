//! A frame is never named from another program's file, and a lost name is reported.

use std::fs;

use tripline_tests::Signal;

use super::*;

/// The copy keeps the inode, and is given the old time of modification.
#[test]
fn a_binary_that_is_rewritten_in_place_lends_no_names() {
    for was_held in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        let app = directory.path().join("app");
        let script = format!("cp {:?} {app:?}; touch -t 202001010000 {app:?}", fixture("toil"));
        Command::new("sh").args(["-ec", &script]).run().success();
        let start = if was_held { "" } else { "echo 'workload: ready' >&2; read line;" };
        let steps = if was_held { "wait work" } else { "work" };
        let line = format!("{start} exec {app:?} {steps}");
        let mut target = Command::new("sh").args(["-c", &line]).start().ready();
        let agent = trace(&format!("-g -e {EVENT} -p {}", target.pid())).start().armed();
        crate::stacks::stop(&agent);
        target.send_line();
        target.finish().success();
        let before = fs::metadata(&app).unwrap();
        fs::write(&app, fs::read(fixture("watched")).unwrap()).unwrap();
        let file = fs::File::options().write(true).open(&app).unwrap();
        file.set_modified(before.modified().unwrap()).unwrap();
        agent.signal(Signal::CONT);
        let stream = agent.finish().says("it was written to").trace();
        let frames =
            stream.events(EVENT).into_iter().flat_map(|it| it["stack"].as_array().unwrap());
        let own = Vec::from_iter(frames.filter(|it| it["module"] == *app.to_string_lossy()));
        assert!(own.len() >= SEEKS && own.iter().all(|it| it["symbol"].is_null()), "{own:?}");
    }
}

#[test]
fn the_limit_on_mappings_is_reported() {
    let mut target = Command::new(fixture("toil")).args(["map", "wait", "work"]).start().ready();
    let agent = trace(&format!("-g -e {EVENT} -p {}", target.pid())).start().armed();
    target.send_line();
    target.finish().success();
    assert_eq!(seeks(&agent.finish().says("more code mappings than are kept").trace()), SEEKS);
}
