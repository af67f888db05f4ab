//! The commands of `docs/cookbook.md`, as they are written there.

use std::process::Command;

use tripline_tests::{Run, fixture, tripline};

#[test]
fn every_recipe_answers_its_question_on_host() {
    let page = include_str!("../../docs/cookbook.md");
    let recipes: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("tripline ")).collect();
    let [slow, busy, opens, corrupts, crashes, replay, refused] = recipes[..] else {
        panic!("each recipe needs a test: {recipes:#?}")
    };
    let directory = tempfile::tempdir().unwrap();
    let start =
        |recipe: &str, app| tripline(&recipe.replace("./app", app)).current_dir(&directory).start();
    let shows = |text: String, answer| assert!(text.contains(answer), "no {answer} in {text}");

    shows(start(slow, "workload nap 30").finish().success().stdout, "nanosleep(");

    start(busy, "workload lseek --count 2000000").finish().success();
    shows(std::fs::read_to_string(directory.path().join("cpu.svg")).unwrap(), "lseek");

    shows(
        start(opens, "sh -c 'cd /etc; cat passwd >/dev/null'").finish().success().stdout,
        r#"args=["cat","passwd"]"#,
    );

    let shop = Command::new(fixture("shop")).start().ready();
    let mut hunt = start(&corrupts.replace("4211", &format!("{} -v", shop.pid())), "");
    hunt.wait_for_stderr("armed");
    shop.finish().success();
    shows(hunt.finish().success().stdout, "rename_user");

    start(crashes, "sh -c 'ulimit -c 0; kill -SEGV $$'").finish().exits_with(128 + 11);
    shows(start(replay, "").finish().success().stdout, "sys_enter_kill");

    let refusal = start(refused, "").finish().exits_with(1);
    shows(refusal.stdout + &refusal.stderr, "must be aligned");
}
