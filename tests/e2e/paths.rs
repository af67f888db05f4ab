//! `--path` answers for the file, however it was named.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tempfile::TempDir;
use tripline_tests::{Run, Stream, fixture, tripline, wait_until};

const CHMOD: &str = "-e syscalls:sys_enter_*chmod*";

struct Tree {
    root: PathBuf,
    _directory: TempDir,
}

impl Tree {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        for name in ["data", "data/sub", "other", "jail/data", "br[1]"] {
            fs::create_dir_all(root.join(name)).unwrap();
            fs::write(root.join(name).join("f"), "").unwrap();
        }
        for (name, content) in [
            ("link", "data"),
            ("elsewhere", "other"),
            ("other/deep", &format!("{}/data/sub", root.display())),
            ("other/last", "../link/f"),
            ("other/loop", "loop"),
            ("jail/link", "/data"),
            // No filesystem keeps this much in the inode.
            ("long", &format!("{}data", "./".repeat(200))),
        ] {
            symlink(content, root.join(name)).unwrap();
        }
        Self { root, _directory: directory }
    }

    fn tripline(&self, arguments: &str) -> Command {
        let mut command = tripline(&arguments.replace("ROOT", self.root.to_str().unwrap()));
        command.current_dir(&self.root).env("TOUCH", fixture("touch"));
        command
    }

    fn trace(&self, options: &str, script: &str) -> Stream {
        self.tripline(&format!("trace --format json {options} -- sh -c '{script}'")).run().trace()
    }

    /// Each event's paths from the root, with `?` for an unknown one and after an undecided event.
    fn paths(&self, trace: &Stream) -> Vec<String> {
        let root = format!("{}/", self.root.display());
        let describe = |event: &Value| {
            let paths = event["paths"].as_object().into_iter().flat_map(|it| it.values());
            let paths = paths.map(|it| it.as_str().unwrap_or("?").replace(&root, ""));
            paths.collect::<Vec<_>>().join(" ") + if event["undecided"] == true { "?" } else { "" }
        };
        trace.of_type("event").into_iter().map(describe).collect()
    }
}

fn calls(trace: &Stream) -> Vec<&str> {
    let names = trace.of_type("event").into_iter().map(|it| it["event"].as_str().unwrap());
    names.map(|it| it.trim_start_matches("syscalls:sys_enter_")).collect()
}

#[test]
fn a_path_is_the_one_that_the_kernel_finds() {
    let tree = Tree::new();
    let names = [
        "link/f",
        "other/last",
        "other/deep/../f",
        "ROOT//./other/../link///sub/",
        "/../proc/../ROOT/elsewhere/f",
        "/proc/self/cwd/link/f",
        "/proc/thread-self/root/ROOT/link/.",
        "/proc/self/fd/3",
        "/proc/self/fd/4/../f",
    ];
    let script = format!("chmod 700 {} 3<data/f 4<data/sub", names.join(" "));
    let root = tree.root.to_str().unwrap();
    let oracle =
        format!("exec 3<data/f 4<data/sub; realpath {}", names.join(" ").replace("ROOT", root));
    let real = Command::new("sh").args(["-c", &oracle]).current_dir(root).run().success().stdout;
    let real: Vec<_> = real.lines().map(|it| it.replace(&format!("{root}/"), "")).collect();
    assert_eq!(real.len(), names.len());
    assert_eq!(tree.paths(&tree.trace(&format!("{CHMOD} --with path"), &script)), real);
}

#[test]
fn every_spelling_of_a_glob_finds_the_file_on_host() {
    let tree = Tree::new();
    let script = "chmod 600 data/f other/f br?1?/f other/deep/../f";
    for glob in ["link/*", "ROOT//./other/deep/../?", "link/", "ROOT/other/last"] {
        let trace = tree.trace(&format!("{CHMOD} --path {glob}"), script);
        assert_eq!(tree.paths(&trace), ["data/f"; 2], "{glob}");
    }
    let trace = tree.trace(&format!("{CHMOD} --path br[1]/* --path other"), script);
    assert_eq!(tree.paths(&trace), ["other/f", "br[1]/f"]);
}

#[test]
fn a_link_is_followed_only_by_the_calls_that_follow_it() {
    let tree = Tree::new();
    let events =
        "-e syscalls:sys_enter_*chown*,syscalls:sys_enter_unlink*,syscalls:sys_enter_openat";
    let script = "chown 0 other/last; chown -h 0 other/last; rm other/last; \
        cat link/missing other/loop link/missing/../f; true > link/brief; rm link/brief";
    let trace = tree.trace(&format!("{events} --path ROOT/*"), script);
    let (missing, brief) = ("data/missing", "data/brief");
    let expected = [
        "data/f",
        "other/last",
        "other/last",
        missing,
        "other/loop",
        "data/missing/../f",
        brief,
        brief,
    ];
    assert_eq!(tree.paths(&trace), expected);
}

#[test]
fn a_link_that_a_program_cannot_read_is_certain_only_if_it_has_not_changed_on_host() {
    let tree = Tree::new();
    let made = SystemTime::now();
    wait_until("the link is older than a tick", || {
        made.elapsed().unwrap() > Duration::from_millis(50)
    });
    let options = format!("{CHMOD} --path data");
    assert_eq!(tree.paths(&tree.trace(&options, "chmod 600 long/f other/f")), ["data/f"]);
    // Whether or not the agent gets there first, the call is not lost.
    let paths = tree.paths(&tree.trace(&options, "chmod 600 long/f; ln -sfn other long"));
    assert!(paths == ["data/f"] || paths == ["??"], "{paths:?}");
}

#[test]
fn a_new_root_is_where_paths_start_and_dots_end() {
    let tree = Tree::new();
    let options = format!("{CHMOD},syscalls:sys_enter_openat2 --with path");
    let paths = tree.paths(&tree.trace(&options, "$TOUCH roots"));
    assert_eq!(paths, ["jail/data/f", "jail/data/missing", "jail/data/f"]);
}

#[test]
fn a_file_is_found_through_another_namespaces_mounts() {
    let tree = Tree::new();
    let script = "unshare -m sh -c \"mount -o bind data other; mount -t tmpfs none jail; \
        chmod 600 elsewhere/f; true > jail/f; chmod 600 jail/f jail/../other/sub/f\"";
    let trace = tree.trace(&format!("{CHMOD} --path data --path jail"), script);
    assert_eq!(tree.paths(&trace), ["data/f", "jail/f", "data/sub/f"]);
}

#[test]
fn links_and_handles_work_in_an_overlay_on_host() {
    let tree = Tree::new();
    let script = "mkdir upper work merged; unshare -m sh -c \"\
        mount -t overlay -o lowerdir=other,upperdir=upper,workdir=work none merged; \
        ln -s last merged/new; chmod 600 merged/last merged/new\"; $TOUCH handle";
    let trace = tree.trace(&format!("{CHMOD},syscalls:sys_enter_*handle_at --path data"), script);
    assert_eq!(tree.paths(&trace), ["data/f"; 4]);
}

#[test]
fn descriptors_and_sockets_name_files() {
    let tree = Tree::new();
    let command = format!("exec {} descriptors", fixture("touch").display());
    let script = format!("exec 3>>data/f; echo ready; read line; {command}");
    let mut target = Command::new("sh").args(["-c", &script]).current_dir(&tree.root).start();
    target.wait_for_stdout("ready");
    let scope = format!("--path link -p {}", target.pid());
    let live = tree.tripline(&format!("trace --format json {scope}")).start().armed();
    target.finish().success();
    let live = live.finish().trace();
    let expected =
        ["ftruncate", "fchmod", "fchown", "write", "fsync", "io_submit", "bind", "connect"];
    assert_eq!(calls(&live), expected);
    assert_eq!(tree.paths(&live), [&["data/f"; 6][..], &["data/socket"; 2]].concat());
}

#[test]
fn a_recording_keeps_the_files_on_host() {
    let tree = Tree::new();
    let events = "-e syscalls:sys_enter_write,syscalls:sys_enter_bind,syscalls:sys_exit_write";
    let record =
        format!("record -o out {events} --path link -- sh -c '$TOUCH descriptors 3>>data/f'");
    tree.tripline(&record).run().success();
    let replay = tree.tripline("report --format json out").run().trace();
    assert_eq!(tree.paths(&replay), ["data/f", "", "data/socket"]);
}

#[test]
fn an_empty_path_is_readable_and_names_no_file() {
    let tree = Tree::new();
    let trace = tree.trace(&format!("{CHMOD} --with path"), "$TOUCH empty");
    assert_eq!(trace.of_type("event")[0]["fields"]["filename"], "");
    assert_eq!(tree.paths(&trace), ["?"]);
}

#[test]
fn an_exit_alone_is_narrowed_by_its_entry() {
    let tree = Tree::new();
    let [open, write] = ["syscalls:sys_exit_openat", "syscalls:sys_exit_write"];
    let script = "echo one > other/f; echo three > link/f; cat link/missing other/missing";
    let trace = tree.trace(&format!("-e {open},{write} --path data"), &format!("{script}; true"));
    assert_eq!((trace.integers(open, "ret"), trace.integers(write, "ret")), (vec![3, -2], vec![6]));
    assert_eq!(tree.paths(&trace), [""; 3]);
}

#[test]
fn a_certain_path_is_right_while_its_link_is_being_swapped() {
    let tree = Tree::new();
    let events = "-e syscalls:sys_enter_openat,syscalls:sys_enter_newfstatat";
    let options = format!("{events} --filter 'filename == link/f' --with path");
    let paths = tree.paths(&tree.trace(&options, "$TOUCH race > truth"));
    let truth = fs::read_to_string(tree.root.join("truth")).unwrap();
    assert_eq!(paths.len(), truth.split_whitespace().count());
    for (number, (path, directory)) in paths.iter().zip(truth.split_whitespace()).enumerate() {
        let is_open = number % 2 == 0;
        assert!(*path == format!("{directory}/f") || !is_open && path == "??", "{number}: {path}");
    }
}

#[test]
fn io_uring_requests_name_their_files() {
    let tree = Tree::new();
    let trace = tree.trace("--path link/f", "exec 3<data/f; $TOUCH uring");
    let is_request =
        |it: &Value| it["event"].as_str().is_some_and(|it| it.starts_with("io_uring:"));
    let requests = Stream { lines: trace.lines.into_iter().filter(is_request).collect() };
    let numbers = requests.lines.iter().map(|it| &it["fields"]["user_data"]);
    assert_eq!(json!(numbers.collect::<Vec<_>>()), json!([2, 3, 4, 5]));
    assert_eq!(tree.paths(&requests), ["data/f", "data/f", "data/f", "other/f data/f"]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_call_is_shown_or_marked_as_lost() {
    let tree = Tree::new();
    let lost = |trace: &Stream, call: &str| {
        let event = format!("syscalls:sys_enter_{call}");
        let gaps = trace.gaps(&event);
        assert!(gaps.iter().all(|it| it["cause"] == "unobservable"), "{gaps:?}");
        assert_eq!(gaps.len() as u64, trace.lost(&event));
        gaps.len()
    };
    let trace = tree.trace("--path data", "$TOUCH compat");
    assert_eq!((calls(&trace), tree.paths(&trace)), (vec!["unlink"], vec!["data/f".into()]));
    assert_eq!((lost(&trace, "truncate"), trace.of_type("lost").len()), (1, 1));

    let trace = tree.trace("-e syscalls:sys_enter_*", "true > data/f; $TOUCH compat");
    let calls = ["unlink", "truncate", "getpid", "listen"];
    assert_eq!((calls.map(|it| lost(&trace, it)), trace.of_type("lost").len()), ([1; 4], 4));
}

#[test]
fn descriptors_and_ids_are_signed_on_host() {
    const EVENT: &str = "syscalls:sys_enter_fchown";
    let (tree, program) = (Tree::new(), fixture("touch"));
    let run =
        |options: &str| tree.tripline(&format!("{options} -- {} signs", program.display())).run();
    let trace = run(&format!("trace --format json -e {EVENT} --filter 'fd < 0'")).trace();
    assert_eq!(trace.integers(EVENT, "fd"), [-1, -1, -5]);
    assert_eq!(trace.integers(EVENT, "user"), [-1, -1, 3]);
    run(&format!("record -o out -e {EVENT}")).success();
    for (filter, count) in [("fd == -1", 2), ("fd > -3", 3), ("user == 4294967295", 2)] {
        let report = format!("report --format json out --filter '{filter}'");
        assert_eq!(tree.tripline(&report).run().trace().events(EVENT).len(), count, "{filter}");
        let stat = run(&format!("stat --format json -e {EVENT} --filter '{filter}'")).success();
        assert_eq!(Stream::parse(&stat.stdout).of_type("count")[0]["value"], count, "{filter}");
    }
}
