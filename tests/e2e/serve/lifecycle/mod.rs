mod reload;

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use tripline_tests::service::{Service, Target, get};
use tripline_tests::{Run, lseek, tripline};

use super::{free_address, read_whole, seeks};

#[test]
fn check_tells_a_bad_file_from_a_lacking_host() {
    let (target, directory) = (Target::start("true"), tempfile::tempdir().unwrap());
    let check = |config: String| {
        fs::write(directory.path().join("a.toml"), config).unwrap();
        tripline("serve --check --config a.toml").current_dir(&directory).run()
    };
    let good = seeks("good", &target) + "json.directory = 'out'\n";
    assert_eq!(
        check(good.clone()).success().stdout,
        "good: ok: 1 event; metrics in the kernel, json\n"
    );
    assert!(!directory.path().join("out").exists());

    let typo = "a.toml:5:3: unknown key `ratelimit`; the nearest valid one here is `rate-limit`";
    check(good.clone() + "  ratelimit = 5").exits_with(1).says(typo);
    let mixed = check(good + "[capture.other]\nevent = 'nosuch:event'").exits_with(1);
    assert!(mixed.says("other: ").says("1 of its 2 captures").stdout.starts_with("good: ok"));
}

#[test]
fn what_a_host_lacks_disables_only_that_capture() {
    let mut target = Target::start("$W lseek --count 7");
    let lacking = "[capture.event]\nevent = 'nosuch:event'\n\
                   [capture.cgroup]\nevent = 'sched:sched_switch'\ncgroup = '/no/such.slice'\n";
    let mut service = Service::start(&(seeks("good", &target) + lacking));
    target.go();
    assert_eq!(service.metric("tripline_events_total capture=good"), 7.0);
    assert_eq!(service.metric("tripline_capture_state state=disabled"), 2.0);
    assert!(service.process.stderr().contains("error: event: disabled: "));
    let health = "cgroup: disabled\nevent: disabled\ngood: running\n";
    assert_eq!(get(&service.address, "/healthz"), (200, health.into()));
    service.reload(lacking);
    assert_eq!(get(&service.address, "/healthz").0, 503);
}

#[test]
fn an_unchanged_capture_loses_nothing_to_reloads_or_the_stop() {
    let mut target = Target::start("$W lseek --count 4000 --rate 4000");
    let kept = seeks("kept", &target) + "json = true\nrecording = true\n";
    let mut service = Service::start(&(kept.clone() + &seeks("other", &target)));
    target.0.send_line();
    service.wait_for_metric("tripline_emitted_total capture=kept", |it| it > 0.0);

    service.reload(&(kept.clone() + &seeks("new", &target)));
    assert!(service.metric("tripline_hits_total capture=other").is_nan());
    service.reload(&(kept.clone() + "evnt = 1"));
    assert!(service.process.stderr().contains("not reloading: a.toml:10:1: unknown key"));
    assert_eq!(service.metric("tripline_config_last_reload_successful"), 0.0);
    assert_eq!(service.metric("tripline_capture_state state=running"), 2.0);
    assert!(!service.process.stderr().contains("ordered_events_flush"));
    service.reload(&(kept + "queue-debug = true"));

    target.0.wait_for_stdout("finished");
    let left = service.stop();
    assert!(left.log.contains("ordered_events_flush FINAL"), "{}", left.log);
    for ending in [".jsonl", ".tl"] {
        assert_eq!(left.files(ending).len(), 1);
        let offsets = read_whole(&left.files(ending)).integers(lseek::EVENT, "offset");
        assert_eq!(offsets, Vec::from_iter(0..4000));
    }
}

#[test]
fn reloads_leak_no_descriptors() {
    let target = Target::start("true");
    let config =
        |round| seeks("a", &target) + &format!("json = true\ncounter = 'cs'\nrate-limit = {round}");
    let mut service = Service::start(&config(1));
    let first = service.metric("process_open_fds");
    (2..5).for_each(|round| service.reload(&config(round)));
    service.wait_for_metric("process_open_fds", |count| count <= first);
}

/// A socket with a timeout is never restarted after a signal, such as another test's SIGCHLD.
fn next_message(socket: &UnixDatagram) -> String {
    let mut message = [0; 512];
    let receive = || rustix::net::recv(socket, &mut message[..], rustix::net::RecvFlags::empty());
    let (len, _) = rustix::io::retry_on_intr(receive).unwrap();
    String::from_utf8_lossy(&message[..len]).into_owned()
}

#[test]
fn systemd_hears_of_readiness_progress_and_the_stop() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    let hear = |wanted: &str| loop {
        let message = next_message(&socket);
        if message.contains(wanted) {
            break message;
        }
    };
    let mut target = Target::start("$W lseek --count 300");
    let config = seeks("a", &target) + "json = true\nrate-limit = 1";
    // The shell's pid becomes the service's.
    let mut service = Service::start_with(&config, |command| {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", r#"WATCHDOG_PID=$$ exec "$@""#, "sh"]).arg(command.get_program());
        shell.args(command.get_args()).current_dir(command.get_current_dir().unwrap());
        shell.env("NOTIFY_SOCKET", &path).env("WATCHDOG_USEC", "5000000");
        *command = shell;
    });
    assert!(hear("READY=1").contains("STATUS=1 of 1 captures running"));
    target.go();
    let lost = service.metric("tripline_lost_total");
    assert!(lost > 0.0 && hear(&format!("events/s, {lost} lost")).starts_with("STATUS="));
    hear("WATCHDOG=1");
    service.reload(&config);
    hear("RELOADING=1");
    hear("READY=1");
    service.process.signal(tripline_tests::Signal::TERM);
    hear("STOPPING=1");
}

/// Its diagnostics go to a pipe that nobody reads, which hangs the merger and nothing else.
#[test]
fn a_hung_pipeline_starves_the_watchdog() {
    let directory = tempfile::tempdir().unwrap();
    let mut target = Target::start("$W lseek --count 5000");
    let config =
        seeks("a", &target) + "json.directory = 'out'\nqueue-debug = 2\n[metrics]\nlisten = 0";
    fs::write(directory.path().join("a.toml"), config).unwrap();
    let socket = UnixDatagram::bind(directory.path().join("notify")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    let (_unread, stderr) = std::io::pipe().unwrap();
    let _service = std::process::Command::new("sh")
        .args(["-c", r#"WATCHDOG_PID=$$ exec "$0" serve --config a.toml 2>&1"#])
        .arg(tripline_tests::tripline_path())
        .env("NOTIFY_SOCKET", directory.path().join("notify"))
        .env("WATCHDOG_USEC", "1000000")
        .current_dir(&directory)
        .start_into(stderr);
    let is_fed = || next_message(&socket).contains("WATCHDOG=1");
    while !is_fed() {}
    target.go();
    assert!((0..200).any(|_| !is_fed()), "the watchdog is still fed");
}

#[test]
fn a_capture_ends_with_its_duration_and_starts_again_at_a_reload() {
    let mut target = Target::start("$W lseek --count 7");
    let mut service = Service::start(&(seeks("a", &target) + "duration = '1ms'"));
    service.wait_for_metric("tripline_capture_state state=ended", |it| it == 1.0);
    target.go();
    assert_eq!(service.metric("tripline_events_total"), 0.0);
    service.reload(&seeks("a", &target));
    target.go();
    assert_eq!(service.metric("tripline_events_total"), 7.0);
}

#[test]
fn a_reload_moves_the_listener_or_keeps_it() {
    let (target, directory) = (Target::start("true"), tempfile::tempdir().unwrap());
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (first, second, path) = (free_address(), free_address(), directory.path().join("a.toml"));
    let configure = |address: &str| {
        fs::write(&path, format!("metrics.listen = '{address}'\n{}", seeks("a", &target))).unwrap();
    };
    configure(&first);
    let mut service = tripline("serve --config").arg(&path).start();
    service.wait_for_stderr("ready: ");
    for (address, said, answering) in [
        (&taken.local_addr().unwrap().to_string(), "not reloading: cannot listen on", &first),
        (&second, "reloaded: ", &second),
    ] {
        configure(address);
        service.signal(tripline_tests::Signal::HUP);
        service.wait_for_stderr(said);
        assert_eq!(get(answering, "/healthz").0, 200);
    }
}
