//! Watches by name: what a name can be, and what its values look like.

use serde_json::{Value, json};
use tripline_tests::guest::{self, Kernel};
use tripline_tests::{Finished, Run, fixture, tripline};

/// arm64 traps before a write, and can tell what only some instructions are about to store.
pub fn assert_change(hit: &Value, old: impl Into<Value>, new: impl Into<Value>) {
    let fields = &hit["fields"];
    assert_eq!(fields["old"], old.into(), "{hit}");
    let is_unknown = cfg!(target_arch = "aarch64") && fields["new"].is_null();
    assert!(is_unknown || fields["new"] == new.into(), "{hit}");
}

fn watch(program: &str, names: &[&str]) -> Finished {
    let events = names.iter().flat_map(|name| ["-e".into(), format!("mem:{name}:w")]);
    tripline("trace --format json").args(events).arg("--").arg(fixture(program)).run()
}

/// `changes` has `[name, old, new]` for variables that the program writes once.
fn assert_changes(program: &str, changes: Value) -> Vec<Value> {
    let changes = changes.as_array().unwrap();
    let names: Vec<_> = changes.iter().map(|it| it[0].as_str().unwrap()).collect();
    let stream = watch(program, &names).trace();
    let check = |(name, change): (&&str, &Value)| {
        let name = format!("mem:{name}:w");
        let mut hits = stream.events(&name);
        // An arm64 thread that waits for a CPU may need a second step over an atomic update.
        hits.truncate(if stream.gaps(&name).len() > 1 { 1 } else { usize::MAX });
        let [hit] = hits[..] else {
            panic!("{name} in {program} was not hit once: {:?}", stream.lines)
        };
        assert_change(hit, change[1].clone(), change[2].clone());
        hit.clone()
    };
    names.iter().zip(changes).map(check).collect()
}

#[test]
fn values_are_shown_by_their_type() {
    let scalars = json!([
        ["counter", 41, 42],
        ["small", 1, 255],
        ["flag", false, true],
        ["ratio", 0.5, -2.25]
    ]);
    let hits = assert_changes("variables", scalars);
    let source = include_str!("../fixtures/parts/variables.c");
    let line = source.lines().position(|it| it.contains("counter is written here")).unwrap() + 1;
    let [frame] = &hits[0]["stack"].as_array().unwrap()[..] else { panic!("{}", hits[0]) };
    assert_eq!((&frame["symbol"], &frame["line"]), (&json!("main"), &json!(line)));

    let others =
        json!([["colour", 3, -1], ["pointer", "0x0", "0x1234"], ["config.as_double", 0.0, 1.5]]);
    assert_eq!(assert_changes("variables", others)[0]["names"]["old"], "RED");
}

#[test]
fn members_are_found_in_each_form_of_debug_information() {
    for program in ["variables", "variables_dwarf4", "variables_linked", "variables_dwz"] {
        let members = json!([
            ["config.limits[2].max", 7, -1],
            ["config.grid[1][2]", 4, 9],
            ["config.level", 5, -300],
            ["server->conn[1].len", 200, 201],
        ]);
        assert_changes(program, members);
    }
}

#[test]
fn statics_and_library_variables_are_found_where_they_live() {
    let statics =
        json!([["calls", 10, 11], ["\"variables_other.c::twice\"", 3, 4], ["private_total", 8, 9]]);
    assert_changes("variables", statics);
    let moved = json!([["borrowed.max@libvariables.so", 5, 6], ["optind@libc.so.6", 1, 5]]);
    assert_changes("variables", moved);
    assert_changes("variables_symbols", json!([["counter", 41, 42]]));
}

#[test]
fn a_wide_or_unaligned_variable_is_hit_once_across_its_slots() {
    assert_changes("variables", json!([["packed.odd", 1, -2]]));
    assert_changes("variables", json!([["triple", [1, 2, 3], [1, 2, 30]]]));
}

#[test]
fn cpp_and_rust_names_are_written_as_in_the_source() {
    let cpp = json!([["\"ns::Box<int,2>::size\"", 2, 20], ["ns::mode", 0, 200], ["hits", 5, -1]]);
    assert_changes("variables_cpp", cpp);
    assert_changes("variables_cpp", json!([["object.hidden", 4, 40], ["object.mixed", 3, -30]]));
    let rust = json!([["variables_rust::inner::COUNT", 7, u64::MAX], ["STATE.pair.1", 2, -3]]);
    assert_changes("variables_rust", rust);
}

#[test]
fn a_name_that_cannot_be_watched_is_explained() {
    for (program, name, explanation) in [
        ("variables", "twice", "\"variables_other.c::twice\"@variables"),
        ("variables", "countre", "did you mean `counter`?"),
        ("variables", "config.limit", "has no member `limit`"),
        ("variables", "config.limits[3]", "has 3 elements"),
        ("variables", "nothing->max", "`nothing` is a null pointer"),
        ("variables", "own", "thread-local"),
        ("variables", "huge", "100 bytes"),
        ("variables", "counter@libnone.so", "libvariables.so"),
        ("variables_cpp", "size", "ns::Box<int, 3>::size"),
        ("variables_symbols", "config.level", "has no debug information"),
        ("variables_stripped", "counter", "is stripped"),
    ] {
        assert_eq!(watch(program, &[name]).exits_with(125).says(explanation).stdout, "");
    }
    assert!(tripline("trace -e mem:counter:w").run().stderr.contains("give a command or -p"));
}

#[test]
fn kernel_variables_are_watched_in_a_guest() {
    guest::on(&[Kernel::V7_3], || {
        let limit = "/proc/sys/kernel/hung_task_warnings";
        let events = "-e mem:sysctl_hung_task_warnings@kernel/4:w/name=limit/ \
                      -e mem:init_uts_ns.name.nodename[0]@kernel:w/type=uts_namespace,name=host/";
        let script = format!("echo 77 > {limit}; hostname zed");
        let stream =
            tripline(&format!("trace --format json {events} -- sh -c '{script}'")).run().trace();
        let hit = stream.events("limit")[0];
        assert_change(hit, 10, 77);
        assert_eq!(hit["stack"][0]["module"], "[kernel]", "{hit}");
        let ticks = tripline("trace --format json -e mem:jiffies@kernel:w -a -- sleep 0.1").run();
        let ticks = ticks.trace().integers("mem:jiffies@kernel:w", "old");
        assert!(ticks.len() > 1 && ticks.is_sorted(), "{ticks:?}");
        assert_eq!(stream.integers("host", "new")[0], i64::from(b'z'));
    });
}
