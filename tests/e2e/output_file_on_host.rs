//! What `-o` does to whatever has that name already. No kernel differs in that, so guests are spared.

use std::fs::{self, File};
use std::io::read_to_string;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown, symlink};
use std::path::PathBuf;
use std::process::Command;

use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::TempDir;
use tripline_tests::lseek::EVENT;
use tripline_tests::{Finished, Run, tripline, tripline_path, wait_until, workload_path};

/// Puts something where the output will be.
type Plant<'a> = &'a dyn Fn(&PathBuf) -> std::io::Result<()>;

const STRANGER: Option<u32> = Some(4242);
const OLD: &str = "precious\n";
const STAT: &str = "stat -e cs";
const TRACE: &str = "trace -e syscalls:sys_enter_lseek --format json";
const RECORD: &str = "record -e syscalls:sys_enter_lseek --force";

struct Directory(TempDir);

impl Directory {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, mode: u32) -> PathBuf {
        let path = self.path(name);
        fs::write(&path, OLD).unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
        path
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).into()
    }

    fn run(&self, line: &str) -> Finished {
        tripline(line).current_dir(&self.0).run()
    }

    fn shell(&self, script: &str) -> Finished {
        Command::new("sh")
            .args(["-ec", script])
            .env("T", tripline_path())
            .current_dir(&self.0)
            .run()
    }

    #[track_caller]
    fn assert_private(&self, name: &str) {
        let found = self.path(name).symlink_metadata().unwrap();
        assert_eq!((found.mode(), found.uid(), found.nlink()), (libc::S_IFREG | 0o600, 0, 1));
        assert!(found.len() > 0 && !self.read(name).contains(OLD));
    }
}

#[test]
fn data_lands_in_a_private_file_whatever_was_there() {
    let here = Directory::new();
    here.run(&format!("{RECORD} -o in.tl -- true")).success();
    let victim = here.write("victim", 0o600);
    let (link, hard_link) =
        (|out: &_| symlink(&victim, out), |out: &_| fs::hard_link(&victim, out));
    let dangling = |out: &_| symlink("missing", out);
    let strangers = |_: &_| chown(here.write("out", 0o600), STRANGER, STRANGER);
    let readable = |_: &_| fs::exists(here.write("out", 0o644)).map(drop);
    let strangers_link = |out: &_| symlink("/dev/null", out).and(lchown(out, STRANGER, None));
    let plants: [Plant; _] = [&link, &hard_link, &dangling, &strangers, &readable, &strangers_link];
    let check = |line: &str, plant: Plant| {
        plant(&here.path("out")).unwrap();
        let spy = File::open(here.path("out"));
        here.run(line).success();
        here.assert_private("out");
        assert_eq!((here.read("victim"), here.path("missing").exists()), (OLD.into(), false));
        spy.into_iter().for_each(|it| assert!(OLD.starts_with(&read_to_string(it).unwrap())));
        fs::remove_file(here.path("out")).unwrap();
    };
    for plant in plants {
        check(&format!("{STAT} -o out -- true"), plant);
    }
    check(&format!("{TRACE} -o out -- true"), &strangers);
    check(&format!("{RECORD} -o out -- true"), &link);
    check(
        &format!("{RECORD} -o out --last 1s --trigger 'fd > 0' -- workload lseek --count 1"),
        &link,
    );
    check("report in.tl -o out", &hard_link);
}

#[test]
fn a_strangers_fifo_or_link_to_a_directory_is_refused() {
    let here = Directory::new();
    fs::set_permissions(&here.0, PermissionsExt::from_mode(0o1777)).unwrap();
    mkfifoat(CWD, here.path("fifo"), Mode::RWXU).unwrap();
    chown(here.path("fifo"), STRANGER, None).unwrap();
    here.run(&format!("{STAT} -o fifo -- true")).exits_with(125).says("user 4242 put it");

    here.write("victim", 0o644);
    symlink(".", here.path("link")).unwrap();
    here.run(&format!("{STAT} -o link/new -- true")).success();
    here.assert_private("new");
    lchown(here.path("link"), STRANGER, None).unwrap();
    here.run(&format!("{STAT} -o link/victim -- true")).exits_with(125).says("user 4242's link");
    assert_eq!(here.read("victim"), OLD);
}

#[test]
fn a_program_or_the_commands_own_file_is_spared() {
    let here = Directory::new();
    here.shell(&format!("cp {} app; echo true > script", workload_path().display())).success();
    for line in [TRACE, RECORD, STAT] {
        here.run(&format!("{line} -o app -- ./app nap 1")).exits_with(2).says("is a program");
        here.run(&format!("{line} -o script -- sh script")).exits_with(2).says("uses script");
    }
    here.run("trace -e uprobe:./app:main -o app -- true").exits_with(2).says("is a program");
    assert!(fs::read(here.path("app")).unwrap() == fs::read(workload_path()).unwrap());
    assert_eq!(here.read("script"), "true\n");
}

#[test]
fn a_command_that_cannot_start_changes_no_file() {
    let here = Directory::new();
    here.shell("echo '#!/no/such/interpreter' > bad; chmod +x bad").success();
    for (line, mode) in [(TRACE, 0o600), (RECORD, 0o600), (STAT, 0o644)] {
        here.write("old", mode);
        here.run(&format!("{line} -o old -- ./bad")).exits_with(127);
        assert_eq!(here.read("old"), OLD);
    }
    here.run(&format!("{TRACE} -o new -- ./bad")).exits_with(127);
    assert!(!here.path("new").exists());
}

#[test]
fn fifos_devices_and_descriptors_are_written_as_they_are() {
    let here = Directory::new();
    let stat = format!("$T {STAT} -x,");
    here.shell(&format!(
        "mkfifo fifo; cat fifo > piped & {stat} -o fifo -- true; wait
        ln -s /dev/null null; {stat} -o null -- true; test -L null
        ln -s /proc/self/fd fd; echo first > log; {stat} -o fd/7 -- true 7>> log
        ln -s /proc/self/fd/1 stdout; {stat} -o stdout -- true | cat >> log"
    ))
    .success();
    assert_eq!(here.read("piped").matches(",cs,").count(), 1);
    assert!(here.read("log").starts_with("first\n"));
    assert_eq!(here.read("log").matches(",cs,").count(), 2);
    here.shell(&format!("{stat} -- true >&-")).exits_with(125).says("descriptor 1 is closed");
}

#[test]
fn a_reader_of_the_last_runs_file_follows_this_one() {
    let here = Directory::new();
    let follower = File::open(here.write("out", 0o600)).unwrap();
    let line = format!("{TRACE} -o out -- workload lseek --count 3 --linger");
    let agent = tripline(&line).current_dir(&here.0).start();
    wait_until("the events are in the file", || here.read("out").contains(r#""offset":2"#));
    let seen = read_to_string(follower).unwrap();
    assert!(seen.starts_with(r#"{"type":"start""#) && seen.matches(EVENT).count() > 3, "{seen}");
    agent.finish().success();
}
